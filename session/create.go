package session

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// Purpose says what a new sandbox is for.
type Purpose struct {
	// Holder is that of its first lease.
	Holder string
	// Agent is installed in the built-in image, if the sandbox gets that.
	Agent string
	// Title is that of its task, after which a sandbox without a name is named.
	Title string
	// Temporary makes it stop when it is idle, and go once its work has landed.
	Temporary bool
	// ForLogin keeps out the project's variables, with which it could choose what the agent loads.
	ForLogin bool

	// onlyDeps is the key of prepared dependencies, if the sandbox is made just to install those. Its image then has imageAgents.
	onlyDeps    string
	imageAgents []string
}

// Create makes a sandbox and starts it, and returns its first lease. If it fails or is cancelled, nothing is left.
func (r *Registry) Create(ctx context.Context, caller Caller, params protocol.CreateParams, purpose Purpose) (*Lease, error) {
	if params.Name != "" {
		if err := checkName(params.Name); err != nil {
			return nil, err
		}
	}
	params, err := settings.Anchor(caller, params)
	if err != nil {
		return nil, err
	}
	var chosen settings.Agent
	if params.Agent != "" {
		if chosen, err = r.Settings.NamedAgent(caller, params.Agent); err != nil {
			return nil, err
		}
		purpose.Agent = chosen.Name
	}
	o, err := r.Settings.Resolve(caller, params.Options, func() []string {
		return slices.Concat(r.Settings.InstalledAgents(caller), []string{purpose.Agent}, purpose.imageAgents)
	})
	if err == nil {
		err = o.Accept(caller)
	}
	if err != nil {
		return nil, err
	}
	if purpose.ForLogin {
		o.DropProjectEnv(params.Env)
		o.Deps = store.Deps{}
	}
	p := &provisioning{caller: caller, settings: &o, skipHooks: params.SkipHooks, neverSetUp: params.SkipHooks, onlyDeps: purpose.onlyDeps}
	if p.secrets, err = o.Secrets(caller, store.Secrets{FlagEnv: params.Env}); err != nil {
		return nil, err
	}
	record := store.Record{Name: params.Name, Temporary: purpose.Temporary, ForLogin: purpose.ForLogin, Flags: params.Options}
	if chosen.Adapter != nil {
		record.FlagAgent, record.AgentHosts = chosen.Adapter.Name, chosen.UsualHosts()
	}
	return r.createFrom(ctx, record, p, purpose, func(l *locked) error {
		source := o.Config.UnderSource(params.Source, o.Checkout)
		source.Branch = strings.ReplaceAll(source.Branch, "{name}", l.Record().Name)
		return l.create(ctx, p, source)
	})
}

// createFrom completes a new record from p's settings, and has build make the sandbox.
func (r *Registry) createFrom(
	ctx context.Context, record store.Record, p *provisioning, purpose Purpose, build func(*locked) error,
) (*Lease, error) {
	o, caller := p.settings, p.caller
	record.ID, record.Project, record.Phase, record.CreatedAt = NewID(), caller.Project(), store.Creating, now()
	record.Backend, record.Profile, record.ConfigFile, record.ImageAgents = o.Backend, o.Profile, caller.ConfigFile, o.ImageAgents
	record.Flags.Env, record.LastUsedAt, record.Checkout = nil, record.CreatedAt, o.Checkout
	record.Spec.ID, record.Image, record.Network = record.ID, o.Image, o.Network
	if record.FlagAgent != "" {
		record.Agents = []string{record.FlagAgent}
	}
	// A project that has moved goes on with its store. A fork needs that of its source.
	for _, other := range r.records() {
		isSource := len(record.Ancestry) > 0 && other.ID == record.Ancestry[0].SandboxID
		if isSource || len(record.Ancestry) == 0 && other.Project == record.Project && other.CheckpointStore != "" {
			record.CheckpointStore = other.CheckpointStore
		}
	}
	l, err := r.addNamed(o.Provider, record, purpose.Title, caller)
	if err != nil {
		return nil, err
	}
	defer l.unlock(ctx)
	first := l.Acquire(Passively(ctx, false), caller, purpose.Holder)
	if err := build(l); err != nil {
		first.Release()
		return nil, l.undoCreate(ctx, err)
	}
	r.Pruner.due.Notify()
	return first, nil
}

// create makes the checkout, which later instances only reuse, and provisions the first instance around it.
func (l *locked) create(ctx context.Context, p *provisioning, source protocol.Source) error {
	readyHooks := p.settings.ReadyHooks()
	p.includesDirty = protocol.On(source.IncludeDirty)
	if err := l.planFirst(ctx, p, source); err != nil {
		return err
	}
	// Nothing is made before the record says what.
	c := p.checkout
	c.Target = cmp.Or(p.target, c.Target)
	if err := l.record.Update(func(r *store.Record) { r.State, r.Instance = c.State, p.instance }); err != nil {
		return err
	}
	// Both of these go on in the background, and must have ended before a failure is undone.
	ctx, stop := context.WithCancel(ctx)
	written, err := c.Attach(ctx, p.instance.Layout)
	survey := c.Survey(ctx)
	defer func() {
		stop()
		_, _ = survey()
		_ = written()
	}()
	if err != nil {
		return err
	}
	l.monitor.MarkSynced(c.Stamp(), nil)
	p.populate = func(live *checkout.Live) error {
		if err := written(); err != nil {
			return err
		}
		if p.files != nil {
			l.configureForkPorts(p)
			return nil
		}
		if err := live.Populate(ctx, source, p.settings.Options, survey); err != nil || p.onlyDeps != "" {
			return err
		}
		if err := l.Ports.Configure(p.settings.Ports); err != nil || p.skipHooks {
			return err
		}
		// Nothing of the project's has run in this sandbox yet, so what it can write is still the user's own.
		return l.registry.guardExcept(l.Sandbox).RunHooks(ctx, readyHooks, p.caller.Reporter, l.Record())
	}
	if err := l.provision(ctx, p); err != nil {
		return err
	}
	// The two sides agree on the files that were brought along, until one of them changes.
	if protocol.On(source.IncludeDirty) {
		l.monitor.Reindex(ctx, stepTimeout)
	}
	return nil
}

// planFirst decides on the checkout and the instance side by side, and makes nothing.
func (l *locked) planFirst(ctx context.Context, p *provisioning, source protocol.Source) error {
	c := l.checkout(p.caller)
	p.checkout = c
	workspace, err := l.chooseWorkspace(p)
	if err != nil {
		return err
	}
	if err := c.Place(p.settings.Checkout, p.caller.Location, source, workspace); err != nil {
		return err
	}
	l.record.Stage(func(r *store.Record) { r.State = c.State })
	l.announce()
	planned := make(chan error)
	go func() { planned <- c.Plan(ctx, p.caller.Location, source) }()
	err = l.plan(ctx, p)
	if err = cmp.Or(err, <-planned); err != nil {
		return err
	}
	if err := c.CheckGlobs(ctx, p.instance.Layout); err != nil {
		return err
	}
	return l.registry.markNameReused(l.Record())
}

// undoCreate returns cause, and says so if something could not be cleared up.
func (l *locked) undoCreate(ctx context.Context, cause error) error {
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	l.caller = hostguard.Unattended(l.Record())
	if _, err := l.purge(ctx); err != nil {
		l.health.set(err)
		l.retryInBackground()
		return fmt.Errorf("%w (and what was made could not be removed: %s)", cause, err.Error())
	}
	return cause
}

// FindOrCreate leases the sandbox with that name or id, as Join does, or makes it if there is none.
func (r *Registry) FindOrCreate(
	ctx context.Context, caller Caller, params protocol.CreateParams, purpose Purpose,
) (l *Lease, made bool, err error) {
	s := r.find(caller, params.Name, false)
	if s == nil {
		if l, err = r.Create(ctx, caller, params, purpose); err == nil {
			return l, true, nil
		}
		// Another request may have taken the name meanwhile.
		if s = r.find(caller, params.Name, false); s == nil || !protocol.IsKind(err, protocol.KindAlreadyExists) {
			return nil, false, err
		}
	}
	l, err = s.Join(ctx, caller, params, purpose.Holder)
	return l, false, err
}

// Join brings the sandbox up to date, leases it and starts it. It fails unless the sandbox has the options in params.
func (s *Sandbox) Join(ctx context.Context, caller Caller, params protocol.CreateParams, holder string) (*Lease, error) {
	s.mendDelay.set(0) // an agent's whole turn is worth another try
	s.Freshen(ctx, caller)
	l := s.Acquire(Passively(ctx, false), caller, holder)
	_, err := l.Guest(ctx)
	if err == nil {
		err = checkFits(caller, params, s.Record())
	}
	if err != nil {
		l.Release()
		return nil, err
	}
	return l, nil
}

// checkFits ignores env, which goes to the agent, and the options that only say where the code first came from.
func checkFits(caller Caller, params protocol.CreateParams, record store.Record) (err error) {
	if params, err = settings.Anchor(caller, params); err != nil {
		return err
	}
	has := protocol.CreateParams{Source: protocol.Source{Branch: record.Branch}, Options: record.Flags}
	has.Backend, has.Checkout, has.Image = record.Backend, record.Checkout, record.Image
	has.Network, has.Profile = record.Network, record.Profile
	params.Name, params.Env, params.Source = "", nil, protocol.Source{Branch: params.Branch}
	var asked, got map[string]any
	for members, from := range map[*map[string]any]protocol.CreateParams{&asked: params, &got: has} {
		if err := json.Unmarshal([]byte(config.Show(from)), members); err != nil {
			return err
		}
	}
	for _, option := range slices.Sorted(maps.Keys(asked)) {
		if !reflect.DeepEqual(asked[option], got[option]) {
			return protocol.Errorf(protocol.KindAlreadyExists, "%s exists already, and differs in the option %q", record.Name, option).
				WithHint("leave that out, or name another sandbox")
		}
	}
	return nil
}

// Abandon deletes a sandbox that was made for work which cannot start, unless anyone else has used it meanwhile.
func (l *Lease) Abandon(ctx context.Context) {
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	_, err := l.Sandbox.whenIdle(ctx, l.Caller, l.held, func(locked *locked) (err error) {
		if locked.leases.Granted() == 1 {
			_, err = locked.remove(ctx, true)
		}
		return err
	})
	l.Sandbox.logFailure("remove an unused sandbox", err)
}
