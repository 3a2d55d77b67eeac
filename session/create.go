package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/store"
)

// Create makes a sandbox and starts it. If it fails or is cancelled, nothing is left.
func (r *Registry) Create(ctx context.Context, caller Caller, params protocol.CreateParams) (*Sandbox, error) {
	return r.create(ctx, caller, params, "")
}

// create is Create for an agent, which the built-in image then has.
func (r *Registry) create(ctx context.Context, caller Caller, params protocol.CreateParams, agent string) (*Sandbox, error) {
	if params.Name != "" {
		if err := checkName(params.Name); err != nil {
			return nil, err
		}
	}
	params, err := caller.anchor(params)
	if err != nil {
		return nil, err
	}
	options, err := r.options(caller, params.Options, func() []string { return append(r.installedAgents(caller), agent) })
	if err == nil {
		err = options.adopt(caller)
	}
	if err != nil {
		return nil, err
	}
	secrets, err := r.gatherSecrets(caller, options, store.Secrets{FlagEnv: params.Env})
	if err != nil {
		return nil, err
	}
	record := store.Record{
		ID: newID(), Name: params.Name, Project: caller.Project(), Phase: store.Creating,
		Backend: options.Backend, Profile: options.Profile, Flags: params.Options, CreatedAt: now(),
		ConfigFile: caller.configFile, ImageAgents: options.agents,
	}
	record.Flags.Env, record.LastUsedAt, record.Checkout = nil, record.CreatedAt, options.Checkout
	record.Spec.ID, record.Image, record.Network = record.ID, options.Image, options.Network
	s, err := r.admit(options.backend, record)
	if err != nil {
		return nil, err
	}
	defer s.release()
	source := options.file.UnderSource(params.Source, options.Checkout)
	source.Branch = strings.ReplaceAll(source.Branch, "{name}", s.snapshot().Name)
	if err := s.build(ctx, caller, source, options, secrets); err != nil {
		return nil, s.undoCreate(ctx, err)
	}
	s.touch()
	nudge(r.upkeepDue)
	return s, nil
}

// adopt is for settings that a sandbox is about to get.
func (o settings) adopt(caller Caller) error {
	for _, note := range o.file.notes {
		caller.warn(note)
	}
	return o.configs.keepGuards()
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

func (s *Sandbox) build(ctx context.Context, caller Caller, source protocol.Source, options settings, secrets store.Secrets) error {
	ready := planHostHooks("host_ready", options.file.File, options.file.Hooks.HostReady, options.configs.caller)
	c, instance, err := s.prepare(ctx, caller, source, options, &secrets)
	if err != nil {
		return err
	}
	// Nothing is made before the record says what.
	if err := s.amend(func(r *store.Record) { r.Instance = instance }); err != nil {
		return err
	}
	if err := s.registry.store.SaveSecrets(s.ID(), secrets); err != nil {
		return err
	}
	// Both go on in the background, and must have ended before a failure is undone.
	ctx, stop := context.WithCancel(ctx)
	written, err := c.Attach(ctx, instance.Wishes)
	survey := c.Survey(ctx)
	defer func() {
		stop()
		_, _ = survey()
		_ = written()
	}()
	if err != nil {
		return err
	}
	s.noteSynced(c.Stamp(), nil)
	instance, covered, err := s.layOut(c, instance)
	if err == nil {
		err = s.createInstance(ctx, caller, instance)
	}
	if err == nil {
		err = s.boot(ctx, instance, secrets)
	}
	if err == nil {
		err = written()
	}
	if err != nil {
		return err
	}
	live := c.With(s.link) // only the holder of the turn sets it
	if err := live.Populate(ctx, source, options.Options, survey); err != nil {
		return err
	}
	if err := cmp.Or(s.shareConfig(ctx, caller, live.Guest, options.Options), live.IgnorePaths(ctx, covered)); err != nil {
		return err
	}
	if err := s.configurePorts(options.Ports); err != nil {
		return err
	}
	if s.startDue = false; !source.SkipHooks {
		err = s.registry.runHostHooks(ctx, ready, caller.reporter, s.snapshot())
		if err == nil {
			err = s.setUp(ctx, caller, instance, secrets)
		}
		if err != nil {
			return err
		}
	}
	if err := s.amend(func(r *store.Record) { r.State, r.Instance, r.Phase = c.State, instance, store.Live }); err != nil {
		return err
	}
	// The two sides agree on the files that were brought along, until one of them changes.
	if s.postSentry(ctx, live.Guest); protocol.On(source.IncludeDirty) {
		s.tally.stale.Store(true)
		<-s.recount()
	}
	return nil
}

// prepare settles the checkout and the instance, and makes nothing.
func (s *Sandbox) prepare(ctx context.Context, caller Caller, source protocol.Source, options settings, secrets *store.Secrets) (*checkout.Host, store.Instance, error) {
	c := s.checkout(caller)
	show := func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.record.State = c.State
	}
	if err := c.Place(options.Checkout, caller.location, source); err != nil {
		return nil, store.Instance{}, err
	}
	show()
	s.announce(true)
	planned := make(chan error)
	go func() { planned <- c.Plan(ctx, caller.location, source) }()
	instance, err := s.plan(ctx, caller, options, secrets)
	if err = cmp.Or(err, <-planned); err == nil {
		err = errors.Join(c.CheckUntracked(ctx, instance.Wishes), s.registry.noteReuse(s))
	}
	show()
	return c, instance, err
}

func (s *Sandbox) createInstance(ctx context.Context, caller Caller, instance store.Instance) error {
	if err := ctx.Err(); err != nil {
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
	if _, err := s.destroy(ctx, s.unattended()); err != nil {
		s.setProblem(err)
		s.keepTrying()
		return fmt.Errorf("%w (and what was made could not be removed: %s)", cause, err.Error())
	}
	return cause
}
