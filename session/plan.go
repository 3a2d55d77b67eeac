package session

import (
	"cmp"
	"context"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/store"
)

// plan resolves options into the sandbox's next instance, apart from its layout, and completes its secrets.
// It makes nothing that belongs to the sandbox.
func (s *Sandbox) plan(ctx context.Context, caller Caller, o settings, secrets *store.Secrets) (store.Instance, error) {
	r, record := s.registry, s.snapshot()
	next := store.Instance{Image: o.Image, Runtime: o.Runtime, Network: o.Network, HostPorts: o.HostPorts, Guarded: r.guarded(caller), Spec: record.Spec}
	next.Listed, next.Rules, next.Services, next.GitCredentials = o.Allow != nil, store.Rules{Allow: o.Allow, Deny: o.Deny}, o.services, o.GitCredentials
	if next.Listed && o.file.Agent != "" {
		chosen, _ := r.chooseAgent(caller.Reporting(nil), o.file.File, protocol.AgentChoice{}) // a fault shows when it is started
		next.Rules.Allow = union(next.Rules.Allow, chosen.Hosts(nil))
	}
	next.Spec.DirectNetwork, next.Spec.Limits = o.Network == protocol.NetworkDirect, o.Limits
	if next.Setup, next.Start = o.setup, o.start; protocol.On(o.Cache) {
		next.Cache = cacheName(record.Project)
	}
	if protocol.On(o.SSHAgent) {
		if next.SSHAgent = cmp.Or(caller.env.Get(agentVariable), record.SSHAgent); next.SSHAgent == "" {
			return next, protocol.Errorf(protocol.KindUnavailable, "there is no SSH agent to lend, since %s is not set", agentVariable).
				WithHint("start one with `eval $(ssh-agent)`, or use --ssh-agent=false")
		}
	}
	mounts, err := r.resolveMounts(o.Mounts)
	if err != nil {
		return next, err
	}
	next.Wishes = checkout.LayoutOptions{Mounts: mounts, Hide: o.Hide, Private: o.Private, GitGuard: o.GitGuard == nil || *o.GitGuard}
	if len(r.config.UploadPack) > 0 {
		next.Wishes.Program = whereItLeads(r.config.UploadPack[0])
	}
	if s.backend.Properties().Boots {
		if err := r.config.Guests.CheckBootable(); err != nil {
			return next, err
		}
	}
	if o.recipe != nil {
		if _, err := r.ensureBuilt(ctx, caller, o, record.Spec.Placement); err != nil {
			return next, err
		}
	}
	resolved, err := s.backend.Resolve(ctx, o.forBackend(r.onHost(caller)), backends.Request{
		KeepTools: o.keepTools,
		Image:     o.Image, Previous: record.Spec.Placement, Secret: secretPaths(next.Guarded), Project: record.Project,
	})
	if err != nil {
		return next, err
	}
	for _, socket := range resolved.Sockets {
		next.Guarded = append(next.Guarded, store.Guarded{Path: socket, What: engineSocket})
	}
	r.builds.forget()
	secrets.Facets = facetsOf(o, resolved.ImageID)
	next.Spec.Placement, next.ImageID, next.SpecHash = resolved.Placement, resolved.ImageID, specHash(secrets.Facets)
	around := config.Surroundings{HostEnv: caller.env, ImageEnv: resolved.ImageEnv.With(secrets.Env...), Tree: record.Tree, Workspace: record.Workspace, ID: record.ID}
	for _, entry := range o.file.Derived {
		secrets.Env = secrets.Env.With(around.Expand(entry))
	}
	// This comes before anything is read from or made in a directory that will be refused.
	if record.Checkout == protocol.CheckoutShared {
		mounts = append([]backends.Mount{{Source: record.HostPath}}, mounts...)
	}
	if err := checkMounts(mounts, next.Guarded); err != nil {
		return next, err
	}
	next.Spec.Guest, err = r.config.Guests.Install(resolved.Arch)
	return numbered(next, record), err
}

// layOut gives an instance the mounts and volumes that the host calls for now,
// and checks them. It returns the paths that they cover.
func (s *Sandbox) layOut(c *checkout.Host, instance store.Instance) (store.Instance, []string, error) {
	// What the layout is worked out from must itself still be in place.
	sources := slices.Clone(instance.Wishes.Mounts)
	if c.HostPath != "" {
		sources = append(sources, backends.Mount{Source: c.HostPath})
	}
	if err := checkMounts(sources, nil); err != nil {
		return instance, nil, err
	}
	layout, err := c.Layout(instance.Wishes)
	if err != nil {
		return instance, nil, err
	}
	instance.Spec.Mounts, instance.Spec.Volumes, instance.Sentinels = layout.Mounts, append(layout.Volumes, cacheVolumes(instance)...), layout.Sentinels
	own := []string{c.Dir}
	if c.Checkout == protocol.CheckoutWorktree {
		own = append(own, c.HostPath)
	}
	foreign := slices.DeleteFunc(slices.Clone(layout.Mounts), func(m backends.Mount) bool { return backends.WithinAny(m.Source, own) })
	return instance, layout.Covered, checkMounts(foreign, instance.Guarded)
}

// numbered gives next a number that no instance of the sandbox has, and the sandbox's current name.
func numbered(next store.Instance, record store.Record) store.Instance {
	next.Spec.Instance, next.Rooted = record.Spec.Instance+1, false
	for _, leftover := range record.Leftovers {
		next.Spec.Instance = max(next.Spec.Instance, leftover.Instance+1)
	}
	next.Spec.Hostname = hostLabel(record.Name, maxName)
	next.Spec.Labels = map[string]string{"name": record.Name, "project": record.Project}
	return next
}
