package session

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/layout"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/network"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/toolconfig"
)

// provisioning is the making of one instance. Create, recreate and restore differ only in how they fill it in.
type provisioning struct {
	caller   Caller
	checkout *checkout.Host
	instance store.Instance
	secrets  store.Secrets
	// settings is nil for an instance like the last, whose home and workspace are set up already.
	settings *settings.Settings
	// seeds are the files that the host's tools need inside.
	seeds []backends.Seed
	// populate gives a new sandbox's workspace its files. It is nil for a later instance.
	populate func(*checkout.Live) error
	// files is the checkpoint that the instance gets files from, if any. saved says that it holds the old instance as that ended.
	files *checkpoint.Source
	saved bool
	// formerWorkspace is where the agents' conversations were held, if that is another place. target is a fork's, if that is not planned.
	formerWorkspace, target string
	// keepsSetUp says that what setup did as the sandbox's user still stands. force lets the old instance go without a checkpoint.
	keepsSetUp, force bool
	// skipHooks leaves the hooks out. With tolerateHooks one that fails only warns, where a failure would lock the user's work in.
	skipHooks, tolerateHooks bool
	// neverSetUp says that the user has left set-up out, so that there is nothing of it for the instance to get back.
	neverSetUp bool
	// includesDirty says that a new sandbox gets the user's uncommitted files, and onlyDeps is as in Purpose.
	includesDirty bool
	onlyDeps      string
	// installed is set if the instance's set-up has seen to the dependencies.
	installed *store.Installed
}

// plan resolves p.settings into p.instance, apart from its layout, and completes p.secrets. It makes nothing that belongs to the sandbox.
func (l *locked) plan(ctx context.Context, p *provisioning) error {
	r, record, o, caller := l.registry, l.Record(), p.settings, p.caller
	next := store.Instance{
		Image: o.Image, Runtime: o.Runtime, Network: o.Network, HostPorts: o.HostPorts, Services: o.Services, GitCredentials: o.GitCredentials,
		Listed: o.Allow != nil, Rules: store.Rules{Allow: o.Allow, Deny: o.Deny}, Setup: o.SetupHooks, Start: o.StartHooks,
		Guarded: r.Guard.Protected(caller), Spec: record.Spec, NeverSetUp: p.neverSetUp,
	}
	next.Spec.DirectNetwork, next.Spec.Limits = o.Network == protocol.NetworkDirect, o.Limits
	if next.Listed && o.Config.Agent != "" {
		chosen, _ := r.Settings.ChooseAgent(caller.Reporting(nil), o.Config.File, protocol.AgentChoice{}) // a fault shows when it is started
		next.Rules.Allow = config.Union(next.Rules.Allow, chosen.UsualHosts())
	}
	if protocol.On(o.Cache) {
		next.Cache = cacheVolume
	}
	if protocol.On(o.SSHAgent) {
		if next.SSHAgent = cmp.Or(caller.Env.Get(network.AgentVariable), record.SSHAgent); next.SSHAgent == "" {
			return protocol.Errorf(protocol.KindUnavailable, "there is no SSH agent to lend, since %s is not set", network.AgentVariable).
				WithHint("start one with `eval $(ssh-agent)`, or use --ssh-agent=false")
		}
	}
	mounts, err := r.Guard.ResolveMounts(o.Mounts)
	if err != nil {
		return err
	}
	mounts = withSiblings(caller, record, mounts, o.Mounts)
	isSocket := func(m backends.Mount) bool { return hostguard.IsSocket(m.Source) }
	if can := l.Backend.Properties(); can.OwnKernel && slices.ContainsFunc(mounts, isSocket) {
		return settings.ErrUnsupported(can, "way to mount a socket")
	}
	next.Layout = layout.Options{Mounts: mounts, Hide: o.Hide, Private: l.privateDirs(p), GitGuard: o.GitGuard == nil || *o.GitGuard}
	if len(r.UploadPack) > 0 {
		next.Layout.Program = hostguard.RealPath(r.UploadPack[0])
	}
	if l.Backend.Properties().Boots {
		if err := r.Guests.CheckBootable(); err != nil {
			return err
		}
	}
	if o.Recipe != nil {
		if _, err := r.images.Ensure(ctx, caller, imageJob(*o, record.Spec.Placement)); err != nil {
			return err
		}
	}
	host := o.ForBackend(r.Guard.Host(caller))
	host.Env = toolconfig.WithoutSecretLocators(host.Env)
	code := l.codeOf(p)
	resolved, err := l.Backend.Resolve(ctx, host, backends.Request{
		Image: o.Image, Previous: record.Spec.Placement, KeepTools: o.KeepTools,
		Secret: hostguard.SecretPaths(next.Guarded), Code: code,
	})
	if err != nil {
		return err
	}
	r.images.ForgetIDs()
	p.seeds, next.RegistryCredentials = resolved.Seeds, o.RegistryCredentials
	withoutImages(&p.secrets.Tools, resolved.ImageEnv)
	for _, socket := range resolved.Sockets {
		next.Guarded = append(next.Guarded, store.Guarded{Path: socket, What: hostguard.EngineSocket})
	}
	p.secrets.Facets = o.Facets(resolved.ImageID)
	next.Spec.Placement, next.ImageID, next.SpecHash = resolved.Placement, resolved.ImageID, settings.SpecHash(p.secrets.Facets)
	next.Deps = l.planDeps(p, resolved, code)
	around := config.Surroundings{
		HostEnv: caller.Env, ImageEnv: resolved.ImageEnv.With(p.secrets.Env...), Tree: record.Tree, Workspace: record.Workspace, ID: record.ID,
	}
	for _, entry := range o.Config.Derived {
		p.secrets.Env = p.secrets.Env.With(around.Expand(entry))
	}
	// This comes before anything is read from or made in a directory that will be refused.
	if record.SharesUserTree() {
		mounts = append([]backends.Mount{{Source: record.HostPath}}, mounts...)
	}
	if err := hostguard.CheckMounts(mounts, next.Guarded); err != nil {
		return err
	}
	next.Spec.Guest, err = r.Guests.Install(resolved.Arch)
	p.instance = numbered(next, record)
	return err
}

// numbered gives next a number that no instance of the sandbox has, and the sandbox's current name.
func numbered(next store.Instance, record store.Record) store.Instance {
	next.Spec.Instance, next.Rooted = record.Spec.Instance+1, false
	for _, leftover := range record.Leftovers {
		next.Spec.Instance = max(next.Spec.Instance, leftover.Instance+1)
	}
	next.Spec.Hostname = project.Label(record.Name, maxName)
	next.Spec.Labels = map[string]string{"name": record.Name, "project": record.Project}
	return next
}

// layOut gives an instance the mounts, volumes and guards that the host calls for now, and checks them.
func layOut(ctx context.Context, c *checkout.Host, instance store.Instance) (_ store.Instance, laid layout.Layout, err error) {
	// The directories that the layout is worked out from must themselves still be in place.
	sources := slices.Clone(instance.Layout.Mounts)
	if c.FilesOnHost() {
		sources = append(sources, backends.Mount{Source: c.HostPath})
	}
	if err := hostguard.CheckMounts(sources, nil); err != nil {
		return instance, laid, err
	}
	if laid, err = c.Layout(ctx, instance.Layout); err != nil {
		return instance, laid, err
	}
	instance.Spec.Mounts, instance.Spec.Volumes = laid.Mounts, append(laid.Volumes, cacheVolumes(instance)...)
	instance.GuardRules = laid.Guards
	return instance, laid, checkMounts(c, instance)
}

// checkMounts checks those mounts of an instance that are not the sandbox's own.
func checkMounts(c *checkout.Host, instance store.Instance) error {
	own := []string{c.Dir}
	if c.HasWorktree() {
		own = append(own, c.HostPath)
	}
	foreign := slices.DeleteFunc(slices.Clone(instance.Spec.Mounts), func(m backends.Mount) bool { return backends.WithinAny(m.Source, own) })
	return hostguard.CheckMounts(foreign, instance.Guarded)
}

// provision makes p.instance the sandbox's, and leaves the sandbox live and running. If that fails, the old one is kept.
//
// The new instance is recorded before it exists, so its writable directories are distrusted from the start. One write of the
// record then swaps it with the old. Whichever of the two is not the sandbox's is a leftover, so a crash leaves exactly one.
func (l *locked) provision(ctx context.Context, p *provisioning) (err error) {
	first, wasRunning := l.Record().Phase == store.Creating, l.guest() != nil
	l.leases.SetBlocked(true)
	if err := p.checkout.AdoptPools(ctx); err != nil {
		return err
	}
	var laid layout.Layout
	if p.instance, laid, err = layOut(ctx, p.checkout, p.instance); err != nil {
		return err
	}
	if first {
		// The saved record has this instance already, which is all that the next host needs to undo it.
		l.record.Stage(func(r *store.Record) { r.Instance = p.instance })
	} else if err := l.record.Update(func(r *store.Record) { r.Leftovers = append(slices.Clone(r.Leftovers), p.instance.Spec) }); err != nil {
		return err
	}
	if err = l.createInstance(ctx, p, first); err == nil {
		if err = l.setUpInstance(ctx, p, laid.Covered); err != nil {
			l.disconnect()
		}
	}
	cleanup, cancel := uncancelled(ctx)
	defer cancel()
	if err := l.discardLeftovers(cleanup); err != nil {
		p.caller.Warn(fmt.Sprintf("an unused instance is left until the next host starts: %v", err))
	}
	if err != nil && wasRunning && l.guest() == nil {
		l.health.set(l.start(cleanup))
		l.retryInBackground()
	}
	if err == nil {
		conn := l.conn.Load()
		l.monitor.WatchFiles(conn.life, conn.client)
	}
	if err == nil && p.settings != nil {
		for _, note := range laid.Notes {
			p.caller.Warn(note)
		}
	}
	return err
}

// createInstance has the backend make the instance, and then stops the old one, since two must not write the same volumes.
func (l *locked) createInstance(ctx context.Context, p *provisioning, first bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := l.record.SaveSecrets(p.instance.Spec.Instance, p.secrets); err != nil {
		return err
	}
	p.caller.Progress("starting " + l.Record().Name)
	caller := l.registry.Guard.Host(p.caller)
	if p.files != nil {
		caller.Reporter = nil // a volume that has gone will not start empty
	}
	step, cancel := uncancelled(ctx)
	defer cancel()
	if err := l.Backend.Create(step, caller, p.instance.Spec); err != nil || first {
		return err
	}
	if l.Record().Phase == store.Live {
		if err := l.saveOldInstance(ctx, p); err != nil {
			return err
		}
	}
	step, cancel = uncancelled(ctx)
	defer cancel()
	return l.halt(step)
}

// setUpInstance boots the instance, fills it, runs its hooks and swaps it in.
func (l *locked) setUpInstance(ctx context.Context, p *provisioning, covered []string) error {
	if err := l.boot(ctx, p.instance, p.secrets); err != nil {
		return err
	}
	if err := l.fillInstance(ctx, p, covered); err != nil {
		return err
	}
	l.drift.set(settings.Drift{})
	return l.record.Update(func(r *store.Record) {
		if r.Phase == store.Creating {
			r.State = p.checkout.State
		} else {
			isNew := func(spec backends.Spec) bool { return spec.Instance == p.instance.Spec.Instance }
			r.Leftovers = append(slices.DeleteFunc(slices.Clone(r.Leftovers), isNew), r.Spec)
		}
		if p.settings != nil {
			r.HostEnv, r.ConfigFile = git.Essentials(p.caller.Env), p.caller.ConfigFile
		}
		r.Instance, r.Phase, r.StartHooksDue = p.instance, store.Live, p.settings == nil && len(p.instance.Start) > 0
		if p.installed != nil {
			r.Installed = *p.installed
		}
		r.Detached = nil // their output was in the old instance
		r.Expired, r.FormerWorkspace = false, ""
	})
}

func (l *locked) discardLeftovers(ctx context.Context) error {
	leftovers := l.Record().Leftovers
	if len(leftovers) == 0 {
		return nil
	}
	for _, spec := range leftovers {
		if err := l.Backend.Discard(ctx, spec); err != nil {
			return err
		}
	}
	if err := l.record.DropUnusedSecrets(); err != nil {
		return err
	}
	return l.record.Update(func(r *store.Record) { r.Leftovers = nil })
}
