package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
)

// Remove stops a sandbox, discards its instance and sets its volumes aside for
// Restore. With Force it deletes them, also for a sandbox that was removed before.
func (r *Registry) Remove(ctx context.Context, caller Caller, params protocol.RemoveParams) (protocol.RemoveResult, error) {
	s, err := r.Get(caller, params.Sandbox)
	if protocol.IsKind(err, protocol.KindNotFound) {
		return protocol.RemoveResult{}, nil
	}
	if err == nil {
		err = s.take(ctx)
	}
	if err != nil {
		return protocol.RemoveResult{}, err
	}
	defer s.release()
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	switch phase := s.snapshot().Phase; {
	case s.isPurged() || phase == store.Removed && !params.Force:
		return protocol.RemoveResult{}, nil
	case phase == store.Removed && s.snapshot().NameReused && params.Sandbox != s.ID():
		// Repeating the removal of a later sandbox must not reach this one.
		r.onHost(caller).Warn(fmt.Sprintf("an earlier %s is kept; `berth rm --force %s` deletes it", params.Sandbox, s.ID()))
		return protocol.RemoveResult{}, nil
	case params.Force || phase == store.Creating || phase == store.Purging:
		err = s.attempt(ctx, store.Purging, s.destroy)
	default:
		err = s.attempt(ctx, store.Removing, s.setAside)
	}
	if err != nil {
		return protocol.RemoveResult{}, fmt.Errorf("remove %s: %w", s.snapshot().Name, err)
	}
	return protocol.RemoveResult{Sandbox: new(s.describe()), Purged: s.isPurged()}, nil
}

// attempt records an intent and acts on it. If the backend refuses, the intent
// is withdrawn, so that the next host does not do what the user was told had failed.
func (s *Sandbox) attempt(ctx context.Context, intent store.Phase, act func(context.Context) error) error {
	before := s.snapshot().Phase
	if err := s.setPhase(intent); err != nil {
		return err
	}
	err := act(ctx)
	if err != nil {
		err = errors.Join(err, s.setPhase(before))
		if before == store.Live && s.connected() == nil {
			s.setProblem(s.rejoin(ctx))
		}
	}
	return err
}

func (s *Sandbox) setAside(ctx context.Context) error {
	spec := s.snapshot().Spec
	if err := s.halt(ctx, spec); err != nil {
		return err
	}
	if err := s.backend.Discard(ctx, spec); err != nil {
		return err
	}
	if err := s.discardLeftovers(ctx); err != nil {
		return err
	}
	s.registry.feeds.end(s)
	return s.amend(func(r *store.Record) { r.Phase, r.RemovedAt, r.NameReused = store.Removed, now(), false })
}

// destroy deletes everything of the sandbox, the record last.
func (s *Sandbox) destroy(ctx context.Context) error {
	if err := s.erase(ctx); err != nil {
		return err
	}
	s.registry.forget(s)
	return nil
}

func (s *Sandbox) erase(ctx context.Context) error {
	// Without a placement, the backend was never asked to make anything.
	if spec := s.snapshot().Spec; spec.Placement != nil {
		if err := s.backend.Purge(ctx, spec); err != nil {
			return err
		}
	}
	s.disconnect()
	s.registry.feeds.end(s)
	s.saving.Lock()
	defer s.saving.Unlock()
	if err := s.registry.store.Delete(s.ID()); err != nil {
		return err
	}
	s.mu.Lock()
	s.purged, s.record.Phase = true, store.Purging
	s.mu.Unlock()
	return nil
}

// Restore brings a removed sandbox back and starts it.
func (r *Registry) Restore(ctx context.Context, caller Caller, params protocol.RestoreParams) (*Sandbox, error) {
	s := r.find(caller, params.Sandbox, true)
	errNone := protocol.Errorf(protocol.KindNotFound, "there is no removed sandbox %q in %s", params.Sandbox, caller.Project()).
		WithHint("`berth ls --removed` lists those that can be restored")
	if s == nil {
		return nil, cmp.Or(checkName(params.Sandbox), error(errNone))
	}
	if err := s.take(ctx); err != nil {
		return nil, err
	}
	defer s.release()
	removed := s.snapshot()
	if removed.Phase != store.Removed {
		return nil, errNone
	}
	if err := r.reclaim(s, cmp.Or(params.Name, removed.Name)); err != nil {
		return nil, err
	}
	err := r.noteReuse(s)
	if err == nil {
		err = s.revive(ctx, caller)
	}
	if err != nil {
		undone := s.amend(func(r *store.Record) { r.Name, r.RemovedAt = removed.Name, removed.RemovedAt })
		return nil, fmt.Errorf("restore %s: %w", removed.Name, errors.Join(err, undone))
	}
	return s, nil
}

// reclaim takes a name for a removed sandbox. The record on disk stays in the
// phase Removed until the sandbox runs.
func (r *Registry) reclaim(s *Sandbox, name string) error {
	if err := checkName(name); err != nil {
		return err
	}
	s.saving.Lock()
	defer s.saving.Unlock()
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.checkFree(s.snapshot().Project, name); err != nil {
		return protocol.AsError(err).WithHint("restore this one under another name, with --as NAME")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.record.Name, s.record.RemovedAt = name, time.Time{}
	return nil
}
