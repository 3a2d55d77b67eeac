package session

import (
	"context"
	"errors"
	"fmt"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
)

// Create makes a sandbox and starts it. If it fails or is cancelled, nothing is left.
func (r *Registry) Create(ctx context.Context, caller Caller, params protocol.CreateParams) (*Sandbox, error) {
	if params.Name != "" {
		if err := checkName(params.Name); err != nil {
			return nil, err
		}
	}
	options, backend, err := r.options(caller, params.Options)
	if err != nil {
		return nil, err
	}
	env, err := caller.resolveEnv(options.Env, nil)
	if err != nil {
		return nil, err
	}
	record := store.Record{
		ID: newID(), Name: params.Name, Project: caller.Project(), Phase: store.Creating,
		Backend: options.Backend, Checkout: options.Checkout, Flags: params.Options, CreatedAt: now(),
	}
	record.Flags.Env, record.LastUsedAt = nil, record.CreatedAt
	record.Spec.ID, record.Image, record.Network = record.ID, options.Image, options.Network
	if err := layOut(&record, caller); err != nil {
		return nil, err
	}
	if err := checkMounts(store.Instance{Spec: record.Spec, Guarded: r.guarded(caller)}); err != nil {
		return nil, err
	}
	s, err := r.admit(backend, record)
	if err != nil {
		return nil, err
	}
	defer s.release()
	s.announce(true)
	if err := s.build(ctx, caller, options, store.Secrets{FlagEnv: params.Env, Env: env}); err != nil {
		return nil, s.undoCreate(ctx, err)
	}
	return s, nil
}

// admit takes the record's name, or makes one up. The sandbox's turn is the caller's.
func (r *Registry) admit(backend backends.Backend, record store.Record) (*Sandbox, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if record.Name == "" {
		record.Name = r.freeName(record.Project)
	}
	if err := r.checkFree(record.Project, record.Name); err != nil {
		return nil, err
	}
	record.ProjectLabel = r.projectLabel(record.Project)
	s := newSandbox(r, backend, record)
	close(s.settled)
	r.sandboxes = append(r.sandboxes, s)
	return s, nil
}

func (s *Sandbox) build(ctx context.Context, caller Caller, options protocol.Options, secrets store.Secrets) error {
	instance, err := s.plan(ctx, caller, options)
	if err == nil {
		err = s.registry.noteReuse(s)
	}
	if err != nil {
		return err
	}
	if err := s.amend(func(r *store.Record) { r.Instance = instance }); err != nil {
		return err
	}
	if err := s.registry.store.SaveSecrets(s.ID(), secrets); err != nil {
		return err
	}
	if err := s.createInstance(ctx, caller, instance); err != nil {
		return err
	}
	if err := s.boot(ctx, instance, secrets.Env); err != nil {
		return err
	}
	return s.setPhase(store.Live)
}

func (s *Sandbox) createInstance(ctx context.Context, caller Caller, instance store.Instance) error {
	if err := errors.Join(ctx.Err(), checkMounts(instance)); err != nil {
		return err
	}
	host := s.registry.onHost(caller)
	host.Progress("starting "+s.snapshot().Name, 0)
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	return s.backend.Create(ctx, host, instance.Spec)
}

// undoCreate returns cause, and says so if something could not be cleared up.
func (s *Sandbox) undoCreate(ctx context.Context, cause error) error {
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	if err := s.destroy(ctx); err != nil {
		s.setProblem(err)
		return fmt.Errorf("%w (and what was made could not be removed: %s)", cause, err.Error())
	}
	return cause
}
