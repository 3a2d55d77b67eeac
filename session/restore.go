package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
)

// Restore brings a removed sandbox back and starts it. A temporary one is no longer so, since the user wants it to stay.
func (r *Registry) Restore(ctx context.Context, caller Caller, params protocol.RestoreParams) (*Sandbox, error) {
	notRemoved := protocol.Errorf(protocol.KindNotFound, "there is no removed sandbox %q in %s", params.Sandbox, caller.Project()).
		WithHint("`berth ls --removed` lists those that can be restored")
	s := r.find(caller, params.Sandbox, true)
	if s == nil {
		return nil, cmp.Or(checkName(params.Sandbox), error(notRemoved))
	}
	defer s.mendDeps(ctx, caller)
	l, err := s.lock(ctx, caller)
	if err != nil {
		return nil, err
	}
	defer l.unlock(ctx)
	if !l.Record().IsRemoved() {
		return nil, notRemoved
	}
	if err := l.restore(ctx, cmp.Or(params.Name, l.Record().Name)); err != nil {
		return nil, err
	}
	return s, l.record.Update(func(r *store.Record) { r.Temporary = false })
}

// Reopen restores the sandbox if it has been removed, under a new name if its own is taken.
// With temporary it comes back as a temporary one, which follows its branch wherever the user has moved that.
func (s *Sandbox) Reopen(ctx context.Context, caller Caller, temporary bool) error {
	if s.Record().Phase == store.Live {
		return nil
	}
	l, err := s.lock(ctx, caller)
	if err != nil {
		return err
	}
	defer l.unlock(ctx)
	record, r := l.Record(), s.registry
	if !record.IsRemoved() {
		return l.checkLive()
	}
	if temporary {
		l.record.Stage(func(r *store.Record) { r.Temporary, r.BranchReleased = true, r.HasOwnBranch() })
	}
	if r.checkFree(record.Project, record.Name) != nil {
		record.Name = r.freeName(record.Project)
	}
	return l.restore(ctx, record.Name)
}

func (l *locked) restore(ctx context.Context, name string) error {
	oldName := l.Record().Name
	if err := l.takeName(name); err != nil {
		return err
	}
	if err := l.reattach(ctx); err != nil {
		return fmt.Errorf("restore %s: %w", oldName, errors.Join(err, l.undoRestore(ctx, oldName)))
	}
	l.leases.Touch(now())
	return nil
}

// reattach gives a removed sandbox its checkout and an instance like its last, or recreates it if that one's image has gone.
func (l *locked) reattach(ctx context.Context) error {
	if err := l.record.Update(func(r *store.Record) { r.Phase = store.Restoring }); err != nil {
		return err
	}
	if err := l.registry.markNameReused(l.Record()); err != nil {
		return err
	}
	secrets, err := l.Secrets()
	if err != nil {
		return err
	}
	record, c := l.Record(), l.checkout(l.caller)
	if err := c.Reattach(ctx, record.Expired, record.PrivateDirs()); err != nil {
		return err
	}
	check := cmp.Or(record.RemovalCheck, &store.RemovalCheck{})
	if check.KeepsInstance {
		status, err := l.Backend.Status(ctx, record.Spec)
		if err != nil {
			return err
		}
		if status != backends.Missing {
			return l.resumeInstance(ctx, secrets)
		}
	}
	files, err := l.removalFiles(ctx, c, check.Checkpoint)
	if err != nil {
		return err
	}
	if err := l.renew(ctx, l.caller, secrets, files); !protocol.IsKind(err, protocol.KindImageMissing) {
		return err
	}
	return l.recreate(ctx, recreation{restoring: true, files: files})
}

// removalFiles returns the checkpoint that a restore takes files from. It is nil for a sandbox that has to do with its volumes.
func (l *locked) removalFiles(ctx context.Context, c *checkout.Host, id string) (*checkpoint.Source, error) {
	if id == "" {
		return nil, nil
	}
	entry, err := l.History.Verify(ctx, c, id)
	files := &checkpoint.Source{History: l.History, Checkout: c, Entry: entry, Extent: checkpoint.AllButHostFiles}
	if l.Record().Expired {
		files.Extent = checkpoint.Everything
		return files, err
	}
	if err != nil {
		l.warn(l.caller, "%s comes back without its /tmp: %v", l.Record().Name, err)
		return nil, nil
	}
	return files, nil
}

// resumeInstance makes a removed sandbox live with the instance that it has kept.
func (l *locked) resumeInstance(ctx context.Context, secrets store.Secrets) error {
	if err := l.record.Update(func(r *store.Record) { r.Phase = store.Live }); err != nil {
		return err
	}
	// A worktree that had been deleted gets its files as a new instance is filled.
	if checkout.AwaitsRefill(l.record.Dir) {
		return l.renew(ctx, l.caller, secrets, nil)
	}
	return l.start(ctx)
}

func (l *locked) undoRestore(ctx context.Context, name string) error {
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	// Each step is tried even if another fails, since the sandbox is removed either way.
	leftErr := l.discardLeftovers(ctx)
	_, detachErr := l.checkout(hostguard.Unattended(l.Record())).Detach(ctx)
	saveErr := l.record.Update(func(r *store.Record) { r.Name, r.Phase, r.RemovedAt = name, store.Removed, now() })
	err := errors.Join(leftErr, detachErr, saveErr)
	if err == nil && l.Record().Expired {
		return l.free(ctx)
	}
	return err
}
