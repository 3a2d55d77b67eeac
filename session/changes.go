package session

import (
	"cmp"
	"context"
	"path"
	"path/filepath"
	"slices"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/store"
)

// layout returns the sandbox's checkout for saying where things are, which runs nothing.
func (s *Sandbox) layout() *checkout.Host {
	record := s.snapshot()
	return &checkout.Host{
		State: record.State, ID: record.ID, Name: record.Name, Dir: s.registry.store.Dir(record.ID), Unguarded: !record.Wishes.GitGuard,
	}
}

// checkout returns the sandbox's checkout for one operation on the host alone.
func (s *Sandbox) checkout(caller Caller) *checkout.Host {
	r, record := s.registry, s.snapshot()
	c := s.layout()
	c.Caller, c.Unmade = r.onHost(caller), record.Phase == store.Creating
	c.Save = func(state checkout.State) error {
		defer s.stir() // the base may have moved
		return s.amend(func(r *store.Record) { r.State = state })
	}
	c.Others = checkout.Others{Worktrees: r.worktrees(), UploadPack: r.config.UploadPack, Sharing: r.sharing}
	for _, other := range r.all() {
		if o := other.snapshot(); other != s && holdsName(o) && o.Checkout == protocol.CheckoutWorktree && o.CommonDir == record.CommonDir {
			c.Branches = append(c.Branches, git.Heads+o.Branch)
		}
		for _, mount := range other.snapshot().Spec.Mounts {
			c.Mounted = append(c.Mounted, mount.Source)
		}
	}
	return c
}

// unattended stands for the user in work that no request is waiting for.
func (s *Sandbox) unattended() Caller {
	record := s.snapshot()
	return Caller{env: record.HostEnv, configFile: record.ConfigFile}
}

func (r *Registry) worktrees() string { return filepath.Join(r.config.StateDir, "worktrees") }

func (r *Registry) sharing(tree string) *guest.Client {
	for _, s := range r.all() {
		if record := s.snapshot(); record.Checkout == protocol.CheckoutShared && record.HostPath == tree && s.connected() != nil {
			return s.connected()
		}
	}
	return nil
}

// withGit runs one operation on the checkout, after any other has ended.
func (s *Sandbox) withGit(ctx context.Context, caller Caller, client *guest.Client, operate func(*checkout.Live) error) error {
	select {
	case s.gitTurn <- struct{}{}:
		defer func() { <-s.gitTurn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	c := s.checkout(caller)
	return operate(c.With(client))
}

// onCheckout is withGit for a request, with the sandbox running and its commits where they belong.
func onCheckout[R any](ctx context.Context, s *Sandbox, caller Caller, operate func(*checkout.Live) (R, error)) (result R, err error) {
	ctx, done := context.WithCancel(ctx)
	defer done()
	client, err := s.Guest(ctx)
	if err != nil {
		return result, err
	}
	s.settle(ctx, client)
	defer s.settle(ctx, client)
	err = s.withGit(ctx, caller, client, func(c *checkout.Live) (err error) {
		if err = s.reviseBase(ctx, c); err == nil {
			result, err = operate(c)
		}
		return err
	})
	return result, err
}

// reviseBase is for the holder of gitTurn.
func (s *Sandbox) reviseBase(ctx context.Context, c *checkout.Live) error {
	if stamp := c.BaseStamp(); stamp != s.baseStamp {
		if err := cmp.Or(c.ReviseBase(ctx), c.ReviseHooks(ctx)); err != nil {
			return err
		}
		s.baseStamp = stamp
	}
	return nil
}

// Changes lists the sandbox's work since its base.
func (s *Sandbox) Changes(ctx context.Context, caller Caller) (protocol.ChangesResult, error) {
	others := s.registry.recountOthers(s.snapshot().Project, s)
	result, err := onCheckout(ctx, s, caller, func(c *checkout.Live) (protocol.ChangesResult, error) {
		s.tally.stale.Store(false)
		s.noteCounted()
		work, err := c.Changes(ctx)
		if err != nil {
			return protocol.ChangesResult{}, err
		}
		if err := s.setTouched(ctx, c, work.Touched); err != nil {
			work.Notes = append(work.Notes, "could not compare with your own tree: "+err.Error())
		}
		return work.ChangesResult, nil
	})
	await(ctx, statusPatience, others)
	result.Alerts = s.withLostGuards(result.Alerts)
	s.mu.Lock()
	defer s.mu.Unlock()
	result.Notes, result.Overlaps = slices.Concat(result.Notes, s.syncNotes), s.tally.overlaps
	return result, err
}

// ReadBase reads part of a file as it was at the base.
func (s *Sandbox) ReadBase(ctx context.Context, caller Caller, params protocol.ReadParams) (protocol.ReadResult, error) {
	return onCheckout(ctx, s, caller, func(c *checkout.Live) (protocol.ReadResult, error) {
		return c.ReadBase(ctx, path.Clean(s.Path(params.Path)), params.Offset, params.Length)
	})
}

// Diff returns that work as a patch.
func (s *Sandbox) Diff(ctx context.Context, caller Caller, params protocol.PathsParams) (protocol.DiffResult, error) {
	return onCheckout(ctx, s, caller, func(c *checkout.Live) (protocol.DiffResult, error) { return c.Diff(ctx, params.Paths) })
}

// Fetch brings the sandbox's commits to the host.
func (s *Sandbox) Fetch(ctx context.Context, caller Caller) (protocol.FetchResult, error) {
	return onCheckout(ctx, s, caller, func(c *checkout.Live) (protocol.FetchResult, error) { return c.Fetch(ctx) })
}

// Apply puts the sandbox's work in the caller's tree, uncommitted.
func (s *Sandbox) Apply(ctx context.Context, caller Caller, params protocol.PathsParams) (protocol.ApplyResult, error) {
	return onCheckout(ctx, s, caller, func(c *checkout.Live) (protocol.ApplyResult, error) {
		result, err := c.Apply(ctx, caller.location, params.Paths)
		if result.Alerts = s.withLostGuards(result.Alerts); len(result.Paths) > 0 {
			s.logFailure("note which files the two sides agree on", s.count(ctx, c))
		}
		return result, err
	})
}

// Update brings the target branch's new commits into the sandbox.
func (s *Sandbox) Update(ctx context.Context, caller Caller, params protocol.UpdateParams) (protocol.UpdateResult, error) {
	return onCheckout(ctx, s, caller, func(c *checkout.Live) (protocol.UpdateResult, error) { return c.Update(ctx, params.Rebase) })
}

// Merge merges the sandbox's commits into a branch on the host.
func (s *Sandbox) Merge(ctx context.Context, caller Caller, params protocol.MergeParams) (protocol.MergeResult, error) {
	result, err := onCheckout(ctx, s, caller, func(c *checkout.Live) (protocol.MergeResult, error) {
		return c.Merge(ctx, params)
	})
	if result.Alerts = s.withLostGuards(result.Alerts); err != nil || !params.Remove {
		return result, err
	}
	removal, err := s.registry.Remove(ctx, caller, protocol.RemoveParams{Sandbox: s.ID()})
	result.Removal = &removal
	return result, err
}
