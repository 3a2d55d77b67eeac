package settings

import (
	"cmp"
	"reflect"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/image"
	"github.com/berth/berth/session/internal/login"
	"github.com/berth/berth/session/internal/network"
	"github.com/berth/berth/session/internal/ports"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/toolconfig"
)

var networks = []protocol.Network{protocol.NetworkProxy, protocol.NetworkNone, protocol.NetworkDirect}

// The least limits under which the guest itself has room to run a command.
const (
	minPids   = 40
	minMemory = 32 << 20
	minCPUs   = 0.01
)

// Settings are all the choices that an instance is made from.
type Settings struct {
	protocol.Options
	// Files are those that the settings were read from, and Config is what they say together.
	Files    *Files
	Config   layered
	Provider backends.Backend
	Services []agent.Service
	// Recipe is set if Image is the tag of one. ImageAgents are the agents that the built-in one installs.
	Recipe      *image.Recipe
	ImageAgents []string
	// SetupHooks has the config's commands and the flags'.
	SetupHooks, StartHooks []store.Hook
	// Deps lacks the digests, which depend on the backend.
	Deps store.Deps
	// KeepTools is as in backends.Request.
	KeepTools bool
}

// Resolve returns the settings of a sandbox that is about to be made. It fails if any of them waits for trust.
// agents is called for the agents that a built-in image should have, if one is needed.
func (l *Loader) Resolve(caller hostguard.Caller, flags protocol.Options, agents func() []string) (Settings, error) {
	c, err := l.Read(caller)
	if err != nil {
		return Settings{}, err
	}
	o, err := c.resolve(flags, agents)
	return o, cmp.Or(o.Config.untrusted(), err)
}

// Accept is called when a sandbox is about to get the settings. From then on, dropping one of their guards needs trust.
func (o Settings) Accept(caller hostguard.Caller) error {
	for _, note := range o.Config.notes {
		caller.Warn(note)
	}
	return o.Files.KeepGuards()
}

// DropProjectEnv leaves only the variables of the user's own config and of the flags.
func (o *Settings) DropProjectEnv(flags []string) {
	o.Env, o.Config.Derived = append(config.Merge(o.Files.user).Env, flags...), nil
}

// Sources lists the files that the settings come from.
func (o Settings) Sources() (files []string) {
	for _, s := range o.Config.layer {
		files = append(files, s.Source)
	}
	return config.Union(nil, files)
}

// resolve lays flags over the config, trusted or not, and over the defaults. It checks that the backend can honour them all.
func (c *Files) resolve(flags protocol.Options, agents func() []string) (o Settings, err error) {
	if o.Config, err = c.layers(flags); err != nil {
		return o, err
	}
	if flags.Image != "" && flags.Dockerfile != "" {
		return o, protocol.Errorf(protocol.KindInvalidParams, "a sandbox has an image or a Dockerfile, not both")
	}
	if o.Config.Mounts, err = c.caller.AbsoluteMounts(o.Config.Mounts); err != nil {
		return o, err
	}
	o.Config.Repos = c.caller.AbsoluteRepos(o.Config.Repos)
	o.Files, o.Options = c, o.Config.Under(flags)
	o.Backend = cmp.Or(o.Backend, c.loader.BackendNames()[0])
	if err := cleanOptions(&o.Options, c.caller); err != nil {
		return o, err
	}
	if err := o.resolveNetwork(c.caller, flags); err != nil {
		return o, err
	}
	if o.Provider, err = c.loader.Backend(o.Backend); err != nil {
		return o, err
	}
	for _, command := range flags.Setup {
		o.Config.Setup = append(o.Config.Setup, config.Hook{Run: command})
	}
	o.SetupHooks, o.StartHooks = timedHooks(o.Config.File, o.Config.Setup), timedHooks(o.Config.File, o.Config.Hooks.Start)
	if o.Deps, err = resolveDeps(o.Config.File); err != nil {
		return o, err
	}
	// A config serves every backend, so a value there that this one cannot use is ignored. The same value in a flag is an error.
	can := o.Provider.Properties()
	if !can.Images {
		o.Image = flags.Image
	}
	if !can.Runtimes {
		o.Runtime = flags.Runtime
	}
	if !Builds(o.Provider) {
		o.Dockerfile = flags.Dockerfile
	} else if o.Dockerfile != "" || !can.OwnRoot {
		err = o.chooseRecipe(agents)
	}
	return o, cmp.Or(err, o.checkBackend())
}

// ForBackend is the caller with what the config says to backends.
func (o Settings) ForBackend(host backends.Caller) backends.Caller {
	if o.Files == nil {
		return host
	}
	host.Settings = backends.Settings{Runtime: o.Runtime, Tables: o.Config.Tables}
	for _, table := range reflect.ValueOf(&host.Settings.Tables).Elem().Fields() {
		for field, value := range table.Fields() {
			if field.Tag.Get("path") != "" && !value.IsZero() {
				value.SetString(o.Files.caller.Absolute(value.String()))
			}
		}
	}
	return host
}

// cleanOptions checks all that needs no backend, and fills in the defaults.
func cleanOptions(o *protocol.Options, caller hostguard.Caller) error {
	o.Profile = cmp.Or(o.Profile, protocol.DefaultProfile)
	o.Checkout = cmp.Or(o.Checkout, protocol.CheckoutWorktree)
	o.Network = cmp.Or(o.Network, protocol.NetworkProxy)
	var reach []string
	var errs [10]error
	for i, globs := range []*[]string{&o.Copy, &o.Hide, &o.Private} {
		*globs, errs[i] = fileset.Clean(*globs)
	}
	_, errs[3] = ports.Parse(o.Ports)
	_, errs[4] = egress.ParseHostPorts(o.HostPorts)
	o.Dotfiles, errs[5] = hostguard.CleanDotfiles(o.Dotfiles, caller.Env.Get("HOME"))
	o.GitCredentials, reach, errs[6] = network.CleanCredentialHosts(o.GitCredentials)
	if o.Allow != nil {
		o.Allow, errs[7] = network.CleanRules(append(o.Allow, reach...))
	}
	o.Deny, errs[8] = network.CleanRules(o.Deny)
	o.RegistryCredentials, errs[9] = toolconfig.CleanHosts(o.RegistryCredentials)
	tooSmall := func(what, least string) error {
		return protocol.Errorf(protocol.KindInvalidParams, "the %s limit must be at least %s", what, least)
	}
	switch {
	case !slices.Contains(checkout.Kinds, o.Checkout):
		return config.ErrChoice("checkout", o.Checkout, checkout.Kinds)
	case !slices.Contains(networks, o.Network):
		return config.ErrChoice("network", o.Network, networks)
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
func checkValues(one config.File, caller hostguard.Caller) error {
	options := one.Under(protocol.Options{})
	caller.Dir = "/"
	_, mountErr := caller.AbsoluteMounts(one.Mounts)
	_, loopErr := ResolvePlan(one, protocol.StartRunParams{Label: one.Label})
	_, depsErr := resolveDeps(one)
	err := cmp.Or(mountErr, loopErr, depsErr, cleanOptions(&options, caller), agent.Agent{Model: one.Model, Effort: one.Effort}.Check())
	variables := slices.Concat(one.Env, one.Derived, one.Build.Args)
	for _, own := range one.Agents {
		err, variables = cmp.Or(err, agent.Agent{Model: own.Model, Effort: own.Effort}.Check()), append(variables, own.Env...)
	}
	for _, entry := range variables {
		err = cmp.Or(err, hostguard.CheckVariable(entry))
	}
	switch {
	case slices.ContainsFunc(one.Args, func(arg string) bool { return strings.Index(arg, "=") < 1 }):
		return protocol.Errorf(protocol.KindInvalidParams, "an argument is written KEY=VALUE")
	case strings.ContainsAny(one.Image, " \t\n"):
		return protocol.Errorf(protocol.KindInvalidParams, "%q is not an image name", one.Image)
	}
	return err
}

func (o *Settings) resolveNetwork(caller hostguard.Caller, flags protocol.Options) (err error) {
	// Rules in the config need not stand in the way of a sandbox that reaches less than they allow.
	if o.Network == protocol.NetworkDirect && (o.Allow != nil || len(o.Deny) > 0) ||
		o.Network == protocol.NetworkNone && len(flags.Allow) > 0 {
		return network.ErrNoRules(o.Network)
	}
	if o.Network != protocol.NetworkProxy {
		if len(flags.RegistryCredentials) > 0 {
			return protocol.Errorf(protocol.KindUnsupported, "a registry's credential is added by the proxy, which the network %q lacks", o.Network)
		}
		o.RegistryCredentials = nil
	}
	o.Services, err = configuredServices(o.Config.File, caller.Env)
	return err
}

func (o *Settings) checkBackend() error {
	switch can := o.Provider.Properties(); {
	case o.Image+o.Dockerfile != "" && !can.Images:
		return ErrUnsupported(can, "images")
	case o.Dockerfile != "" && !Builds(o.Provider):
		return ErrUnsupported(can, "way to build a Dockerfile")
	case o.Runtime != "" && !can.Runtimes:
		return ErrUnsupported(can, "choice of runtime")
	case o.Network == protocol.NetworkDirect && !can.DirectNetwork:
		return ErrUnsupported(can, "direct network")
	case len(store.AsRoot(slices.Concat(o.SetupHooks, o.StartHooks))) > 0 && !can.Root:
		return ErrUnsupported(can, "root user, which a hook asks for")
	}
	return nil
}

// ErrUnsupported is the error for something that a backend does not have.
func ErrUnsupported(can backends.Properties, what string) error {
	return protocol.Errorf(protocol.KindUnsupported, "the %s backend has no %s", can.Name, what).
		WithHint("do without, or create the sandbox with --backend docker")
}

// Anchor makes the paths in a request mean the same from any directory.
func Anchor(caller hostguard.Caller, params protocol.CreateParams) (_ protocol.CreateParams, err error) {
	params.Repos = caller.AbsoluteRepos(params.Repos)
	if params.Dockerfile != "" {
		params.Dockerfile = caller.Absolute(params.Dockerfile)
	}
	params.Mounts, err = caller.AbsoluteMounts(params.Mounts)
	return params, err
}

func timedHooks(file config.File, hooks []config.Hook) (timed []store.Hook) {
	for _, hook := range hooks {
		timeout := cmp.Or(hook.Timeout.Duration, file.Hooks.Timeout.Duration, store.DefaultHookTimeout)
		timed = append(timed, store.Hook{Run: hook.Run, Root: hook.Root, Timeout: timeout})
	}
	return timed
}

func resolveDeps(file config.File) (store.Deps, error) {
	inputs, err := fileset.Clean(file.Deps.Inputs)
	return store.Deps{
		Install: timedHooks(file, file.Deps.Install), Build: timedHooks(file, file.Deps.Build), Inputs: inputs,
		Reuse: file.Deps.Reuse == nil || *file.Deps.Reuse,
		Limits: store.DepsLimits{
			MaxSize: cmp.Or(int64(file.Deps.MaxSize), defaultDepsSize), Keep: cmp.Or(file.Prune.KeepDeps.Duration, DefaultKeepDeps),
		},
	}, err
}

// ReadyHooks are the host's hooks for a new checkout.
func (o Settings) ReadyHooks() hostguard.Hooks {
	return hostguard.PlanHooks("host_ready", timedHooks(o.Config.File, o.Config.Hooks.HostReady), o.Files.caller)
}
