package session

import (
	"context"
	"maps"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/usergit"
)

func gitAccess(instance store.Instance, shared bool) usergit.Access {
	hidden := instance.Layout.HiddenGlobs()
	return usergit.Access{
		Secret: hostguard.SecretPaths(instance.Guarded), SSHAgent: instance.SSHAgent, ReadOnlyConfig: shared && instance.Layout.GitGuard,
		IsHidden: func(name string) bool { return fileset.Covers(hidden, name) },
	}
}

// gitEnv is what git needs among the variables of the sandbox's commands.
func gitEnv(record store.Record) protocol.Env {
	if record.SharesUserTree() {
		return usergit.SharedEnv
	}
	return nil
}

// withUserGit calls placeFiles with the user's git settings in place, and then brings their hooks and rules up to date.
// Only a new sandbox fails for these, since an error would lock the work of another in.
func (f *filling) withUserGit(ctx context.Context, placeFiles func() error) error {
	setup, gitErr := f.live.UserGit(ctx, gitAccess(f.p.instance, f.live.SharesUserTree()))
	if setup != nil {
		gitErr = f.live.InstallUserGit(ctx, setup, f.isFirst() && (f.p.files == nil || f.p.files.Checkout.SharesUserTree()))
	}
	// A new sandbox may have to clone by way of an alias, and has to know what is ignored.
	if gitErr == nil && setup != nil && f.isFirst() && !f.isFork() {
		gitErr = setup.MissingInHome(ctx).Write(ctx, f.live.Guest)
	}
	if gitErr == nil || !f.isFirst() {
		if err := placeFiles(); err != nil {
			return err
		}
	}
	if gitErr == nil && setup != nil && f.p.settings != nil {
		gitErr = f.updateGitFiles(ctx, setup)
	}
	if gitErr != nil && !f.isFirst() && ctx.Err() == nil {
		f.l.warn(f.p.caller, "git in %s may lack your settings and hooks: %v", f.l.Record().Name, gitErr)
		return nil
	}
	return gitErr
}

func (f *filling) updateGitFiles(ctx context.Context, setup *usergit.Setup) error {
	update, err := setup.PlanUpdate(ctx)
	if err != nil {
		return err
	}
	if len(update.Files)+len(update.Outdated) > 0 {
		if err := f.writeGitFiles(ctx, update); err != nil {
			return err
		}
	}
	return f.live.NoteUserGit(setup, update.Given)
}

func (f *filling) writeGitFiles(ctx context.Context, update usergit.Update) error {
	write := func() error {
		for _, name := range update.Outdated {
			if err := f.live.Guest.Remove(ctx, name, false); err != nil {
				return err
			}
		}
		if err := update.Files.Write(ctx, f.live.Guest); err != nil {
			return err
		}
		if err := f.live.IgnorePaths(ctx, update.Untracked); err != nil {
			return err
		}
		return f.live.NoteCopiedHooks(ctx, slices.Collect(maps.Keys(update.Files)))
	}
	if !f.isFirst() || f.isFork() {
		return f.history.NoteSetUp(ctx, write)
	}
	// All that a new sandbox has is berth's, which is quicker to note than what has changed.
	if err := write(); err != nil {
		return err
	}
	return f.history.NoteCreated(ctx)
}

// noteSetUp calls run, whose files then count neither as the sandbox's work nor as risks.
func (f *filling) noteSetUp(ctx context.Context, run func() error) error {
	return f.history.NoteSetUp(ctx, func() error { return f.live.NoteSetUpRisks(ctx, run) })
}

// takeOwnBranch has git rewrite a fork's config. If set-up has written that too, as husky does, it is known only by its stamp.
func (f *filling) takeOwnBranch(ctx context.Context) error {
	take := func() error {
		f.live.TakeOwnBranch(ctx)
		return nil
	}
	if len(f.setupHooks())+len(f.p.instance.Deps.Install) == 0 {
		return take()
	}
	return f.history.NoteSetUp(ctx, take)
}

// GitDifferences compares git in the user's own tree with git in the sandbox: hooks, signing, filters, settings and remotes.
// Each difference is a warning, with what mends it in its Hint. It starts the sandbox, and changes nothing.
func (l *Lease) GitDifferences(ctx context.Context) (differences []protocol.Check, err error) {
	err = l.WithCheckoutAsItIs(ctx, func(c *checkout.Live) error {
		setup, err := c.UserGit(ctx, gitAccess(l.Sandbox.Record().Instance, c.SharesUserTree()))
		if setup != nil {
			differences, err = setup.Differences(ctx)
		}
		return err
	})
	return differences, err
}
