package session

import (
	"cmp"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/image"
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

// settings are all the choices that an instance is made from.
type settings struct {
	protocol.Options
	configs  *configs
	file     layered
	backend  backends.Backend
	services []agent.Service
	// recipe is set if Image is the tag of one. agents are those that the built-in one has.
	recipe *image.Recipe
	agents []string
	// setup has the config's commands and the flags'.
	setup, start []store.Hook
	// keepTools is as in backends.Request.
	keepTools bool
}

// options are the settings of a sandbox that is about to be made. agents gives those that it is for.
func (r *Registry) options(caller Caller, flags protocol.Options, agents func() []string) (settings, error) {
	c, err := r.readConfigs(caller)
	if err != nil {
		return settings{}, err
	}
	o, err := c.settings(flags, agents)
	return o, cmp.Or(o.file.untrusted(), err)
}

// settings lays flags over the config, trusted or not, and over the defaults. It checks that the backend can honour them all.
func (c *configs) settings(flags protocol.Options, agents func() []string) (o settings, err error) {
	if o.file, err = c.layOver(flags); err != nil {
		return o, err
	}
	if flags.Image != "" && flags.Dockerfile != "" {
		return o, protocol.Errorf(protocol.KindInvalidParams, "a sandbox has an image or a Dockerfile, not both")
	}
	if o.file.Mounts, err = absoluteMounts(o.file.Mounts, c.caller.dir, c.caller); err != nil {
		return o, err
	}
	o.file.Repos = absoluteRepos(o.file.Repos, c.caller)
	o.configs, o.Options = c, o.file.Under(flags)
	o.Backend = cmp.Or(o.Backend, c.registry.backendNames()[0])
	if err := cmp.Or(cleanOptions(&o.Options, c.caller), o.settleNetwork(c.caller, flags)); err != nil {
		return o, err
	}
	if o.backend, err = c.registry.backend(o.Backend); err != nil {
		return o, err
	}
	for _, command := range flags.Setup {
		o.file.Setup = append(o.file.Setup, config.Hook{Run: command})
	}
	o.setup, o.start = timedHooks(o.file.File, o.file.Setup), timedHooks(o.file.File, o.file.Hooks.Start)
	// What is in the config is for whichever backend has use for it.
	can := o.backend.Properties()
	if !can.Images {
		o.Image = flags.Image
	}
	if !can.Runtimes {
		o.Runtime = flags.Runtime
	}
	if can.OwnLocks {
		o.Cache = flags.Cache
	}
	if !builds(o.backend) {
		o.Dockerfile = flags.Dockerfile
	} else if o.Dockerfile != "" || !can.OwnRoot {
		err = o.settleImage(agents)
	}
	return o, cmp.Or(err, o.checkBackend())
}

// forBackend is the caller with what the config says to backends.
func (o settings) forBackend(host backends.Caller) backends.Caller {
	if o.configs == nil {
		return host
	}
	vm, at := o.file.MicroVM, o.configs.caller
	for _, path := range []*string{&vm.Kernel, &vm.Modules} {
		if *path != "" {
			*path = at.absolute(*path, at.dir)
		}
	}
	host.Settings = backends.Settings{
		Runtime: o.Runtime, MicroVM: backends.MicroVMSettings{Kernel: vm.Kernel, Modules: vm.Modules, Accel: vm.Accel, BootTimeout: vm.BootTimeout.Duration},
	}
	return host
}

// cleanOptions checks all that needs no backend, and fills in the defaults.
func cleanOptions(o *protocol.Options, caller Caller) error {
	o.Profile = cmp.Or(o.Profile, protocol.DefaultProfile)
	o.Checkout = cmp.Or(o.Checkout, protocol.CheckoutWorktree)
	o.Network = cmp.Or(o.Network, protocol.NetworkProxy)
	var reach []string
	var errs [9]error
	for i, globs := range []*[]string{&o.Copy, &o.Hide, &o.Private} {
		*globs, errs[i] = checkout.CleanGlobs(*globs)
	}
	_, errs[3] = parsePorts(o.Ports)
	_, errs[4] = egress.ParseHostPorts(o.HostPorts)
	o.Dotfiles, errs[5] = cleanDotfiles(o.Dotfiles, caller.env.Get("HOME"))
	o.GitCredentials, reach, errs[6] = cleanCredentialHosts(o.GitCredentials)
	if o.Allow != nil {
		o.Allow, errs[7] = cleanRules(append(o.Allow, reach...))
	}
	o.Deny, errs[8] = cleanRules(o.Deny)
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
	case slices.ContainsFunc(o.Setup, func(command string) bool { return strings.ContainsRune(command, 0) }):
		return protocol.Errorf(protocol.KindInvalidParams, "a command cannot hold a NUL byte")
	}
	return cmp.Or(cmp.Or(errs[:]...), login.CheckName(o.Profile))
}

// checkValues finds, in a config of one setting, what would be refused as a flag.
func checkValues(one config.File, caller Caller) error {
	options := one.Under(protocol.Options{})
	_, mountErr := absoluteMounts(one.Mounts, "/", caller)
	_, loopErr := planLoop(one, protocol.StartRunParams{Label: one.Label})
	err := cmp.Or(mountErr, loopErr, cleanOptions(&options, caller), agent.Agent{Model: one.Model, Effort: one.Effort}.Check())
	variables := slices.Concat(one.Env, one.Derived, one.Build.Args)
	for _, own := range one.Agents {
		err, variables = cmp.Or(err, agent.Agent{Model: own.Model, Effort: own.Effort}.Check()), append(variables, own.Env...)
	}
	for _, entry := range variables {
		err = cmp.Or(err, checkVariable(entry))
	}
	switch {
	case slices.ContainsFunc(one.Args, func(arg string) bool { return strings.Index(arg, "=") < 1 }):
		return protocol.Errorf(protocol.KindInvalidParams, "an argument is written KEY=VALUE")
	case strings.ContainsAny(one.Image, " \t\n"):
		return protocol.Errorf(protocol.KindInvalidParams, "%q is not an image name", one.Image)
	}
	return err
}

func (o *settings) settleNetwork(caller Caller, flags protocol.Options) (err error) {
	// Rules in the config need not stand in the way of a sandbox that reaches less than they allow.
	if o.Network == protocol.NetworkDirect && (o.Allow != nil || len(o.Deny) > 0) || o.Network == protocol.NetworkNone && len(flags.Allow) > 0 {
		return errNoRules(o.Network)
	}
	o.services, err = configuredServices(o.file.File, caller.env)
	return err
}

func (o *settings) checkBackend() error {
	switch can := o.backend.Properties(); {
	case o.Image+o.Dockerfile != "" && !can.Images:
		return errLacks(can, "images")
	case o.Dockerfile != "" && !builds(o.backend):
		return errLacks(can, "way to build a Dockerfile")
	case o.Runtime != "" && !can.Runtimes:
		return errLacks(can, "choice of runtime")
	case protocol.On(o.Cache) && can.OwnLocks:
		return errNoCache(can)
	case o.Limits != (protocol.Limits{}) && !can.Limits:
		return errLacks(can, "cpu, memory or pid limits")
	case o.Network == protocol.NetworkDirect && !can.DirectNetwork:
		return errLacks(can, "direct network")
	case len(asRoot(slices.Concat(o.setup, o.start))) > 0 && !can.Root:
		return errLacks(can, "root user, which a hook asks for")
	}
	return nil
}

func errLacks(can backends.Properties, what string) error {
	return protocol.Errorf(protocol.KindUnsupported, "the %s backend has no %s", can.Name, what).
		WithHint("do without, or create the sandbox with --backend docker")
}

// anchor makes the paths in a request mean the same from any directory.
func (c Caller) anchor(params protocol.CreateParams) (_ protocol.CreateParams, err error) {
	if params.Repos = absoluteRepos(params.Repos, c); params.Dockerfile != "" {
		params.Dockerfile = c.absolute(params.Dockerfile, c.dir)
	}
	params.Mounts, err = absoluteMounts(params.Mounts, c.dir, c)
	return params, err
}
