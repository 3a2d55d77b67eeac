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

// Restore brings a removed sandbox back and starts it.
func (r *Registry) Restore(ctx context.Context, caller Caller, params protocol.RestoreParams) (*Sandbox, error) {
	s := r.find(caller, params.Sandbox, true)
	if s == nil {
		return nil, cmp.Or(checkName(params.Sandbox), errNotRemoved(params.Sandbox, caller))
	}
	return r.restore(ctx, caller, s, params)
}

func errNotRemoved(name string, caller Caller) error {
	return protocol.Errorf(protocol.KindNotFound, "there is no removed sandbox %q in %s", name, caller.Project()).
		WithHint("`berth ls --removed` lists those that can be restored")
}

func (r *Registry) restore(ctx context.Context, caller Caller, s *Sandbox, params protocol.RestoreParams) (*Sandbox, error) {
	if err := s.take(ctx); err != nil {
		return nil, err
	}
	defer s.release()
	removed := s.snapshot()
	if removed.Phase != store.Removed {
		return nil, errNotRemoved(params.Sandbox, caller)
	}
	if err := r.reclaim(s, cmp.Or(params.Name, removed.Name)); err != nil {
		return nil, err
	}
	err := errors.Join(s.setPhase(store.Restoring), r.noteReuse(s))
	if err == nil {
		err = s.revive(ctx, caller)
	}
	if err != nil {
		return nil, fmt.Errorf("restore %s: %w", removed.Name, errors.Join(err, s.undoRestore(ctx, removed.Name)))
	}
	s.finishStart(ctx, caller)
	s.touch()
	return s, nil
}

func (s *Sandbox) undoRestore(ctx context.Context, name string) error {
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	leftErr := s.discardLeftovers(ctx)
	_, err := s.checkout(s.unattended()).Detach(ctx)
	return errors.Join(leftErr, err, s.amend(func(r *store.Record) { r.Name, r.Phase, r.RemovedAt = name, store.Removed, now() }))
}

// reclaim takes a name for a removed sandbox.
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

// revive gives a removed sandbox an instance like its last, or recreates it if that one's image has gone.
func (s *Sandbox) revive(ctx context.Context, caller Caller) error {
	record := s.snapshot()
	secrets, err := s.registry.store.Secrets(record.ID)
	if err != nil {
		return err
	}
	if err := s.checkout(caller).Reattach(ctx); err != nil {
		return err
	}
	err = s.renew(ctx, caller, numbered(record.Instance, record), secrets)
	if !protocol.IsKind(err, protocol.KindImageMissing) {
		return err
	}
	return s.recreate(ctx, caller, recreation{forgiving: true})
}
