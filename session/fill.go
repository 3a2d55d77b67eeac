package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/guard/keeper"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// saveOldInstance takes a checkpoint of the instance that p replaces, from which the new one gets its temporary files.
// If the old one has gone, or has lost a mount, those come from the last checkpoint that there is.
func (l *locked) saveOldInstance(ctx context.Context, p *provisioning) error {
	old, name := l.Record().Instance, l.Record().Name
	p.files = &checkpoint.Source{History: l.History, Checkout: p.checkout, Extent: checkpoint.InstanceFiles}
	canStart, seesItsFiles := canStartAgain(l.Record()), l.lostFiles() == nil
	if l.guest() != nil && canStart && seesItsFiles {
		if err := l.silence(ctx); err != nil {
			return err
		}
	}
	var err error
	if l.guest() == nil && canStart {
		err = l.startAsRecorded(ctx)
	}
	var taken checkpoint.Taken
	if l.guest() != nil {
		// What the new instance hides must not get into a checkpoint on the way.
		old.Spec.Mounts = slices.Concat(old.Spec.Mounts, p.instance.Spec.Mounts)
		taken, err = l.takeCheckpoint(ctx, old, checkpoint.About{Reason: protocol.CheckpointBeforeRecreate, EndsInstance: true})
	}
	if err == nil && taken.ID != "" {
		p.files.Entry, p.saved = taken.Entry, seesItsFiles
		err = refuseLoss(taken, p)
	} else if last, none := l.History.Last(); none == nil {
		p.files.Entry = last
	} else {
		p.files = nil
	}
	// The old instance may be unable to take a guard that the host's files now call for.
	_, isUnguarded := errors.AsType[*keeper.Failure](err)
	switch {
	case err == nil || ctx.Err() != nil || errors.Is(err, backends.ErrMissing):
		return ctx.Err()
	case isUnguarded:
		l.warn(p.caller, "%s gets its temporary files from its last checkpoint: %v", name, err)
		return nil
	case p.force || errors.Is(err, checkpoint.ErrNoGit):
		l.warn(p.caller, "%s may lose files: %v", name, err)
		return nil
	}
	return protocol.Errorf(protocol.KindRefused, "%s needs a new instance, and could lose files: %v", name, err).
		WithHint("`berth recreate --force %s` goes ahead", name)
}

// refuseLoss fails if a file that the checkpoint lacks would end with the instance, or set-up could overwrite one.
func refuseLoss(taken checkpoint.Taken, p *provisioning) error {
	if lost := taken.LostWithInstance(); len(lost) > 0 {
		return fmt.Errorf("no checkpoint can hold %s", fileset.Summary(lost))
	}
	runsSetUp := p.settings != nil && !p.keepsSetUp && !p.skipHooks && p.instance.HasUserSetUp()
	if large := taken.TooLarge([]string{"/"}); runsSetUp && len(large) > 0 {
		return fmt.Errorf("set-up runs again, and no checkpoint can hold %s", fileset.Summary(large))
	}
	return nil
}

// canStartAgain is false if a mount has lost its source, or its place among the user's files, which a start would make again.
func canStartAgain(record store.Record) bool {
	isGone := func(target string) bool { return backends.Within(target, record.HostPath) && !fileset.Exists(target) }
	return !slices.ContainsFunc(record.Spec.Mounts, func(m backends.Mount) bool { return !fileset.Exists(m.Source) || isGone(m.Target) }) &&
		!slices.ContainsFunc(record.Spec.Volumes, func(v backends.Volume) bool { return isGone(v.Target) })
}

// filling is the work on an instance between its boot and its first use.
type filling struct {
	l       *locked
	p       *provisioning
	live    *checkout.Live
	history checkpoint.Live
	// restored is set if the instance has got files from a checkpoint.
	restored *checkpoint.Restoration
}

// fillInstance gives a booted instance its files, and runs its hooks.
func (l *locked) fillInstance(ctx context.Context, p *provisioning, covered []string) error {
	live := p.checkout.With(l.conn.Load().client)
	history := l.checkpoints(p.caller, live)
	history.Instance, history.OwnSystem = p.instance, !settings.ShowsHostTools(l.Backend, p.instance.Image)
	f := &filling{l: l, p: p, live: live, history: history}
	if err := f.withUserGit(ctx, func() error { return f.placeFiles(ctx, covered) }); err != nil {
		return err
	}
	if err := f.setUp(ctx); err != nil {
		return err
	}
	if err := f.copyAgentSetups(ctx); err != nil {
		l.warn(p.caller, "could not %v", err) // an error would lock the user's work in, and an agent's start tries again
	}
	if f.isFork() {
		if err := f.takeOwnBranch(ctx); err != nil {
			return err
		}
	}
	if from := cmp.Or(p.formerWorkspace, l.Record().FormerWorkspace); from != "" {
		if err := agent.MoveConversations(ctx, live.Guest, from, live.Workspace); err != nil {
			l.warn(p.caller, "in %s, could not %v", l.Record().Name, err)
		}
	}
	// Those of an instance like the last run when the operation ends, as at any other start.
	if p.settings == nil {
		return nil
	}
	return f.runHooks(ctx, "start", p.instance.Start, nil)
}

func (f *filling) isFirst() bool { return f.p.populate != nil }

func (f *filling) isFork() bool { return f.isFirst() && f.p.files != nil }

func (f *filling) placeFiles(ctx context.Context, covered []string) (err error) {
	p, l := f.p, f.l
	if f.isFirst() {
		err = p.populate(f.live)
	} else {
		err = f.live.Refill(ctx)
	}
	if err == nil && f.isFork() {
		err = f.history.NoteCreated(ctx)
	}
	if err == nil && p.files != nil {
		p.caller.Progress("restoring the files of " + l.Record().Name)
		f.restored, err = f.history.Restore(ctx, *p.files)
	}
	if err == nil && !f.isFirst() {
		err = f.history.RemoveNewlyHidden(ctx, l.Record().Layout.Hide)
	}
	if err == nil {
		err = f.live.IgnorePaths(ctx, covered)
	}
	if err == nil && f.live.FilesOnHost() {
		err = f.live.IgnoreGlobs(ctx, p.instance.Layout.HiddenGlobs())
	}
	if err == nil && f.overwrites() {
		err = f.saveBeforeSetUp(ctx)
	}
	if err == nil && p.settings != nil {
		err = f.installTools(ctx)
	}
	if err == nil && p.settings != nil && !f.isRebuilt() {
		err = l.registry.Guard.CopyDotfiles(ctx, p.caller, f.live.Guest, p.settings.Options)
	}
	if err == nil && f.isFirst() && !f.isFork() {
		err = f.history.NoteCreated(ctx)
	}
	return err
}

// isRebuilt reports whether the home or the workspace has come from a checkpoint, and so lacks its dependencies.
func (f *filling) isRebuilt() bool { return f.restored != nil && f.restored.Rebuilt }

// setsUpAsUser reports whether the whole set-up is due, and not only root's part.
func (f *filling) setsUpAsUser() bool {
	return !f.p.instance.NeverSetUp && (f.isRebuilt() || f.p.settings != nil && !f.p.keepsSetUp)
}

// setupHooks are those that have to run. What root has set up goes with every instance.
func (f *filling) setupHooks() []store.Hook {
	if f.p.instance.NeverSetUp {
		return nil
	}
	if f.setsUpAsUser() {
		return f.p.instance.Setup
	}
	return store.AsRoot(f.p.instance.Setup)
}

// overwrites reports whether hooks or dotfiles could overwrite files that no checkpoint holds.
func (f *filling) overwrites() bool {
	p := f.p
	hasHooks := f.setsUpAsUser() && p.instance.HasUserSetUp() && !p.skipHooks
	switch {
	case p.saved:
		return false
	case f.isFirst() || f.l.Record().Expired:
		return hasHooks && f.live.SharesUserTree()
	}
	return hasHooks || p.settings != nil
}

func (f *filling) saveBeforeSetUp(ctx context.Context) error {
	_, err := f.history.Take(ctx, checkpoint.About{Reason: protocol.CheckpointBeforeOverwrite, Label: "set-up", BeforeSetUp: f.isFirst()})
	switch {
	case err == nil || ctx.Err() != nil:
		return ctx.Err()
	case f.p.force || errors.Is(err, checkpoint.ErrNoGit):
		return nil
	case f.p.tolerateHooks:
		// An error would keep the sandbox from being restored, and so lock the user's work in.
		f.l.warn(f.p.caller, "set-up is not run in %s: %v", f.l.Record().Name, err)
		f.p.skipHooks = true
		return nil
	}
	return err
}

// setUp provides the dependencies and runs the setup hooks.
// After a restore they are only to bring the dependencies back, so the rest of what they do is undone.
func (f *filling) setUp(ctx context.Context) error {
	var after func(context.Context) error
	if f.isRebuilt() {
		after = f.restored.UndoSetUp
	}
	// If this instance fails, or the host dies, the old one goes on with what is half installed.
	if !f.isFirst() && f.setsUpAsUser() && f.p.instance.HasUserSetUp() && !f.p.skipHooks {
		if err := f.l.record.Update(func(r *store.Record) { r.Installed.Unfinished = true }); err != nil {
			return err
		}
	}
	job, err := f.provideDeps(ctx)
	if err == nil && f.p.onlyDeps != "" {
		err = errDepsPrepared
	}
	if err != nil {
		return err
	}
	if err := f.runHooks(ctx, "setup", f.setupHooks(), after); err != nil {
		return err
	}
	if job != nil {
		if err := job.Finish(ctx); err != nil {
			return err
		}
		f.p.installed = &job.Installed
	}
	if err := f.history.NoteSystemSetUp(ctx); err != nil || f.restored == nil {
		return err
	}
	if err := f.restored.Finish(ctx); err != nil {
		return err
	}
	return f.live.Guest.ClearStale(ctx, hostDirsOf(f.p.instance))
}

// runHooks notes what they write, which is not the sandbox's work. after may be nil.
func (f *filling) runHooks(ctx context.Context, kind string, hooks []store.Hook, after func(context.Context) error) error {
	p, l := f.p, f.l
	if len(hooks) == 0 || p.skipHooks {
		return nil
	}
	return f.noteSetUp(ctx, func() error {
		err := l.runHooks(ctx, p.caller, p.instance, p.secrets, kind, hooks)
		if err != nil && ctx.Err() == nil && (p.tolerateHooks || f.isFork()) {
			l.warn(p.caller, "in %s, %v", l.Record().Name, err)
			err = nil
		}
		if err != nil || after == nil {
			return err
		}
		return after(ctx)
	})
}
