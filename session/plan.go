package session

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/login"
	"github.com/berth/berth/session/internal/store"
)

var networks = []protocol.Network{protocol.NetworkProxy, protocol.NetworkNone, protocol.NetworkDirect}

// The least limits under which the guest itself has room to run a command.
const (
	minPids   = 40
	minMemory = 32 << 20
	minCPUs   = 0.01
)

func errChoice[T ~string](what string, got T, choices []T) error {
	names := make([]string, len(choices))
	for i, choice := range choices {
		names[i] = string(choice)
	}
	return protocol.Errorf(protocol.KindInvalidParams, "there is no %s %q", what, got).WithHint("choose one of: %s", strings.Join(names, ", "))
}

func (r *Registry) loadConfig(caller Caller) (config.File, error) {
	choices := config.Choices{Backends: r.backendNames(), Checkouts: checkout.Kinds, Networks: networks, Adapters: agentNames(config.File{})}
	for _, service := range agent.Services(nil) {
		choices.Services = append(choices.Services, service.Name)
	}
	return config.Load(caller.configFile, choices)
}

// settings are all the choices that an instance is made from.
type settings struct {
	protocol.Options
	file     config.File
	backend  backends.Backend
	services []agent.Service
}

// options lays flags over the caller's config and the defaults, and checks that the backend can honour them all.
func (r *Registry) options(caller Caller, flags protocol.Options) (o settings, err error) {
	if o.file, err = r.loadConfig(caller); err != nil {
		return o, err
	}
	if o.file.Mounts, err = absoluteMounts(o.file.Mounts, caller.location.Tree, caller); err != nil {
		return o, err
	}
	o.Options = o.file.Under(flags)
	for _, globs := range []*[]string{&o.Copy, &o.Hide, &o.Private} {
		if *globs, err = checkout.CleanGlobs(*globs); err != nil {
			return o, err
		}
	}
	o.Profile = cmp.Or(o.Profile, protocol.DefaultProfile)
	o.Backend = cmp.Or(o.Backend, r.backendNames()[0])
	o.Checkout = cmp.Or(o.Checkout, protocol.CheckoutWorktree)
	o.Network = cmp.Or(o.Network, protocol.NetworkProxy)
	_, publishErr := parsePorts(o.Ports)
	o.Dotfiles, err = cleanDotfiles(o.Dotfiles, caller.env.Get("HOME"))
	if err := cmp.Or(err, o.settleNetwork(caller, flags), publishErr, login.CheckName(o.Profile)); err != nil {
		return o, err
	}
	if o.backend, err = r.backend(o.Backend); err != nil {
		return o, err
	}
	// An image in the config is for whichever backend has use for one.
	if !o.backend.Properties().Images && flags.Image == "" {
		o.Image = ""
	}
	return o, checkOptions(o.Options, o.backend.Properties())
}

func (o *settings) settleNetwork(caller Caller, flags protocol.Options) error {
	// Rules in the config need not stand in the way of a sandbox that reaches less than they allow.
	if o.Network == protocol.NetworkDirect && (o.Allow != nil || len(o.Deny) > 0) || o.Network == protocol.NetworkNone && len(flags.Allow) > 0 {
		return errNoRules(o.Network)
	}
	var reach []string
	var errs [5]error
	_, errs[0] = egress.ParseHostPorts(o.HostPorts)
	o.GitCredentials, reach, errs[1] = cleanCredentialHosts(o.GitCredentials)
	if o.Allow != nil {
		o.Allow, errs[2] = cleanRules(append(o.Allow, reach...))
	}
	o.Deny, errs[3] = cleanRules(o.Deny)
	o.services, errs[4] = configuredServices(o.file, caller.env)
	return cmp.Or(errs[:]...)
}

func checkOptions(o protocol.Options, can backends.Properties) error {
	tooSmall := func(what, least string) error {
		return protocol.Errorf(protocol.KindInvalidParams, "the %s limit must be at least %s", what, least)
	}
	switch {
	case !slices.Contains(checkout.Kinds, o.Checkout):
		return errChoice("checkout", o.Checkout, checkout.Kinds)
	case !slices.Contains(networks, o.Network):
		return errChoice("network", o.Network, networks)
	case o.CPUs != 0 && !(o.CPUs >= minCPUs):
		return tooSmall("cpu", "0.01")
	case o.Memory != 0 && o.Memory < minMemory:
		return tooSmall("memory", "32m")
	case o.Pids != 0 && o.Pids < minPids:
		return tooSmall("pid", "40, since it counts berth's own threads too")
	case o.Image != "" && !can.Images:
		return errLacks(can, "images")
	case o.Limits != (protocol.Limits{}) && !can.Limits:
		return errLacks(can, "cpu, memory or pid limits")
	case o.Network == protocol.NetworkDirect && !can.DirectNetwork:
		return errLacks(can, "direct network")
	}
	return nil
}

func errLacks(can backends.Properties, what string) error {
	return protocol.Errorf(protocol.KindUnsupported, "the %s backend has no %s", can.Name, what).
		WithHint("do without, or create the sandbox with --backend docker")
}

// plan resolves options into the sandbox's next instance, apart from its layout. It makes nothing that belongs to the sandbox.
func (s *Sandbox) plan(ctx context.Context, caller Caller, o settings) (store.Instance, error) {
	r, record := s.registry, s.snapshot()
	next := store.Instance{Image: o.Image, Network: o.Network, HostPorts: o.HostPorts, Guarded: r.guarded(caller), Spec: record.Spec}
	next.Listed, next.Rules, next.Services, next.GitCredentials = o.Allow != nil, store.Rules{Allow: o.Allow, Deny: o.Deny}, o.services, o.GitCredentials
	if next.Listed && o.file.Agent != "" {
		chosen, _ := r.chooseAgent(caller.Reporting(nil), o.file, protocol.AgentChoice{}) // a fault shows when it is started
		next.Rules.Allow = union(next.Rules.Allow, chosen.Hosts(nil))
	}
	next.Spec.DirectNetwork, next.Spec.Limits = o.Network == protocol.NetworkDirect, o.Limits
	if o.SSHAgent != nil && *o.SSHAgent {
		if next.SSHAgent = cmp.Or(caller.env.Get(agentVariable), record.SSHAgent); next.SSHAgent == "" {
			return next, protocol.Errorf(protocol.KindUnavailable, "there is no SSH agent to lend, since %s is not set", agentVariable).
				WithHint("start one with `eval $(ssh-agent)`, or use --ssh-agent=false")
		}
	}
	mounts, err := r.resolveMounts(o.Mounts)
	if err != nil {
		return next, err
	}
	next.Wishes = checkout.Wishes{Mounts: mounts, Hide: o.Hide, Private: o.Private, GitGuard: o.GitGuard == nil || *o.GitGuard}
	if len(r.config.UploadPack) > 0 {
		next.Wishes.Program = whereItLeads(r.config.UploadPack[0])
	}
	resolved, err := s.backend.Resolve(ctx, r.onHost(caller), backends.Request{
		Image: o.Image, Previous: record.Spec.Placement, Secret: secretPaths(next.Guarded), Project: record.Project,
	})
	if err != nil {
		return next, err
	}
	for _, socket := range resolved.Sockets {
		next.Guarded = append(next.Guarded, store.Guarded{Path: socket, What: engineSocket})
	}
	next.Spec.Placement = resolved.Placement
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
func (s *Sandbox) layOut(c *checkout.Checkout, instance store.Instance) (store.Instance, []string, error) {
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
	instance.Spec.Mounts, instance.Spec.Volumes, instance.Sentinels = layout.Mounts, layout.Volumes, layout.Sentinels
	own := []string{c.Dir}
	if c.Checkout == protocol.CheckoutWorktree {
		own = append(own, c.HostPath)
	}
	foreign := slices.DeleteFunc(slices.Clone(layout.Mounts), func(m backends.Mount) bool { return backends.WithinAny(m.Source, own) })
	return instance, layout.Covered, checkMounts(foreign, instance.Guarded)
}

// numbered gives next a number that no instance of the sandbox has, and the sandbox's current name.
func numbered(next store.Instance, record store.Record) store.Instance {
	next.Spec.Instance = record.Spec.Instance + 1
	for _, leftover := range record.Leftovers {
		next.Spec.Instance = max(next.Spec.Instance, leftover.Instance+1)
	}
	next.Spec.Hostname = hostLabel(record.Name, maxName)
	next.Spec.Labels = map[string]string{"name": record.Name, "project": record.Project}
	return next
}
