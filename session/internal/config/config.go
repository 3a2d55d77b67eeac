// Package config reads config files, lays them over each other, and says which
// of a project's settings need trust. It knows the keys and their types, and
// nothing of what a backend makes of them.
package config

import (
	"cmp"
	"slices"

	"github.com/berth/berth/rpc/protocol"
)

// File is the contents of a config file, or of several together. The doc tags are the schema's descriptions.
// A list adds to that of the layer below, unless it is tagged whole.
type File struct {
	Backend      string            `toml:"backend" doc:"How to isolate a sandbox."`
	Checkout     protocol.Checkout `toml:"checkout" doc:"Where the code lives."`
	Image        string            `toml:"image" doc:"The Linux image, for backends that have images."`
	Dockerfile   string            `toml:"dockerfile" doc:"A Dockerfile to build the image from."`
	Build        Build             `toml:"build" doc:"How an image is built."`
	Devcontainer *bool             `toml:"devcontainer" doc:"Whether to use the project's devcontainer.json. By default it is used where the project names no image."`
	Env          []string          `toml:"env" doc:"NAME=VALUE, or NAME to pass your value."`
	// Derived are a devcontainer's variables whose values name others.
	Derived  []string      `toml:"-"`
	Mounts   []string      `toml:"mounts" doc:"Host paths to show inside, as PATH[:TARGET][:ro]."`
	Copy     []string      `toml:"copy" doc:"Globs of untracked files to copy into a new checkout."`
	Hide     []string      `toml:"hide" doc:"Globs of untracked files to keep from the sandbox."`
	Private  []string      `toml:"private" doc:"Globs of directories that each sandbox has for itself."`
	GitGuard *bool         `toml:"git_guard" doc:"Whether the hooks and config of writable repositories are read-only."`
	Setup    []Hook        `toml:"setup" doc:"Shell commands to run inside, once, after creation."`
	Hooks    Hooks         `toml:"hooks" doc:"Commands for other moments."`
	Cache    *bool         `toml:"cache" doc:"Whether the project's sandboxes share one package cache."`
	CPUs     float64       `toml:"cpus" doc:"The most cpus that a sandbox may use."`
	Memory   protocol.Size `toml:"memory" doc:"The most memory that a sandbox may use, such as 4g."`
	Pids     int64         `toml:"pids" doc:"The most processes and threads that a sandbox may run."`
	Network  struct {
		Mode      protocol.Network `toml:"mode" doc:"How a sandbox reaches the outside."`
		HostPorts []word           `toml:"host_ports" doc:"[HOST:]PORT to relay to the sandbox's loopback."`
		Allow     []string         `toml:"allow" doc:"Rules such as *.example.com:443. With a list, all else is closed."`
		Deny      []string         `toml:"deny" doc:"Rules for what is closed."`
		CACerts   []string         `toml:"ca_certs" doc:"Files of authorities to trust, in PEM."`
	} `toml:"network" doc:"The way out of a sandbox."`
	Runtime string `toml:"runtime" doc:"The OCI runtime of the docker backend, such as runsc for gVisor."`
	MicroVM struct {
		Kernel      string   `toml:"kernel" doc:"The Linux kernel to boot."`
		Modules     string   `toml:"modules" doc:"The directory of its modules, if that is in no usual place."`
		Accel       string   `toml:"accel" doc:"kvm, or tcg for slow emulation."`
		BootTimeout Duration `toml:"boot_timeout" doc:"How long a boot may take."`
	} `toml:"microvm" doc:"The machines of the microvm backend."`
	Services       map[string]Service `toml:"services" doc:"APIs whose keys stay on the host."`
	GitCredentials []string           `toml:"git_credentials" doc:"Hosts for which git and gh may use your credential."`
	Ports          []word             `toml:"ports" doc:"[HOSTPORT:]PORT to publish on your loopback."`
	SSHAgent       *bool              `toml:"ssh_agent" doc:"Whether a sandbox may sign with your SSH agent."`
	Editor         string             `toml:"editor" doc:"The program for berth open."`
	Profile        string             `toml:"profile" doc:"Whose logins a sandbox shares, or none."`
	ShareConfig    *bool              `toml:"share_config" doc:"Whether your instructions and skills for agents are copied in."`
	Dotfiles       []string           `toml:"dotfiles" doc:"Files and directories of your home to copy in."`

	Branch       string   `toml:"branch" doc:"The branch of a new sandbox, with {name} for its name."`
	Base         string   `toml:"base" doc:"Where a new branch starts."`
	IncludeDirty *bool    `toml:"include_dirty" doc:"Whether your uncommitted changes come along."`
	Repos        []string `toml:"repos" doc:"URLs or paths to clone into a mountless sandbox."`

	Agent             string           `toml:"agent" doc:"The agent that works when none is named."`
	Model             string           `toml:"model" doc:"The model, as the agent names it."`
	Effort            string           `toml:"effort" doc:"How hard the model thinks, as the agent names it."`
	Prompt            string           `toml:"prompt" doc:"The task of a run that is given none."`
	PromptFile        string           `toml:"prompt_file" doc:"The prompt file of a run that is given no task."`
	Args              []string         `toml:"args" doc:"KEY=VALUE for prompt files."`
	Label             string           `toml:"label" doc:"A note that tells runs from others."`
	Workdir           string           `toml:"workdir" doc:"Where a run's agent works: absolute, or relative to the workspace."`
	Merge             *bool            `toml:"merge" doc:"Whether a run that succeeds is merged into the target branch."`
	MaxIterations     int              `toml:"max_iterations" doc:"How often the agent may start afresh."`
	CompletionSignals []string         `toml:"completion_signals" whole:"" doc:"Texts by which the agent ends the loop."`
	IdleTimeout       Duration         `toml:"idle_timeout" doc:"How long the agent may print nothing."`
	Timeout           Duration         `toml:"timeout" doc:"How long a whole run may take."`
	MaxWait           *Duration        `toml:"max_wait" doc:"How long to wait for one rate limit or outage to pass."`
	Agents            map[string]Agent `toml:"agents" doc:"Agents of your own, and changes to built-in ones."`

	Prune Prune `toml:"prune" doc:"When old sandboxes go."`
}

// Build says how a Dockerfile, or the built-in one, is built.
type Build struct {
	Context string   `toml:"context" doc:"The directory that COPY reads."`
	Target  string   `toml:"target" doc:"The stage to build."`
	Args    []string `toml:"args" doc:"Build arguments: NAME=VALUE, or NAME to pass your value."`
	Agents  []string `toml:"agents" whole:"" doc:"The agents to install in the built-in image."`
}

// Hooks are the commands beside setup.
type Hooks struct {
	Start      []Hook   `toml:"start" doc:"Run inside at every start."`
	HostReady  []Hook   `toml:"host_ready" doc:"Run on the host once a new checkout is ready."`
	HostRunEnd []Hook   `toml:"host_run_end" doc:"Run on the host when a run ends."`
	Timeout    Duration `toml:"timeout" doc:"How long each command may take, unless it says."`
}

// Prune has the rules of pruning.
type Prune struct {
	Idle        Duration `toml:"idle" doc:"Remove a sandbox that has not been used for this long."`
	MaxAge      Duration `toml:"max_age" doc:"Remove a sandbox that was created this long ago."`
	Merged      *bool    `toml:"merged" doc:"Remove a sandbox whose work is all merged."`
	Automatic   *bool    `toml:"automatic" doc:"Whether the host prunes by itself. By default it does once one of the three rules is set."`
	KeepRemoved Duration `toml:"keep_removed" doc:"How long a removed sandbox can be restored."`
	KeepRuns    Duration `toml:"keep_runs" doc:"How long a run's log is kept."`
}

// Agent adds an agent, or changes a built-in one.
type Agent struct {
	Command     []string `toml:"command" whole:"" doc:"The program and its arguments."`
	Interactive []string `toml:"interactive" whole:"" doc:"The command for berth agent, if that is another."`
	Adapter     string   `toml:"adapter" doc:"The built-in agent that this one speaks like."`
	Env         []string `toml:"env" doc:"Variables for this agent alone."`
	Model       string   `toml:"model" doc:"Its default model."`
	Effort      string   `toml:"effort" doc:"Its default effort."`
}

// Service is an API whose key stays on the host.
type Service struct {
	URL    string `toml:"url" doc:"The upstream."`
	Header string `toml:"header" doc:"The header that carries the key, with {key} for it."`
	KeyEnv string `toml:"key_env" doc:"The variable for the key."`
	URLEnv string `toml:"url_env" doc:"The variable for the base URL inside."`
}

// Under returns flags with the file's value for each option that they leave out. Lists add up.
// Setup stays the flags' own, since the file's commands have more to them.
func (f File) Under(flags protocol.Options) protocol.Options {
	// An allow list that is there and empty allows nothing.
	allow := slices.Concat(f.Network.Allow, flags.Allow)
	if allow == nil && (f.Network.Allow != nil || flags.Allow != nil) {
		allow = []string{}
	}
	if flags.Image != "" || flags.Dockerfile != "" {
		f.Image, f.Dockerfile = flags.Image, flags.Dockerfile
	}
	return protocol.Options{
		Allow:          allow,
		Deny:           slices.Concat(f.Network.Deny, flags.Deny),
		GitCredentials: slices.Concat(f.GitCredentials, flags.GitCredentials),
		Backend:        cmp.Or(flags.Backend, f.Backend),
		Checkout:       cmp.Or(flags.Checkout, f.Checkout),
		Image:          f.Image,
		Dockerfile:     f.Dockerfile,
		Runtime:        cmp.Or(flags.Runtime, f.Runtime),
		Env:            protocol.Env(f.Env).With(flags.Env...),
		Network:        cmp.Or(flags.Network, f.Network.Mode),
		Setup:          flags.Setup,
		Cache:          cmp.Or(flags.Cache, f.Cache),
		Mounts:         slices.Concat(f.Mounts, flags.Mounts),
		Copy:           slices.Concat(f.Copy, flags.Copy),
		Hide:           slices.Concat(f.Hide, flags.Hide),
		Private:        slices.Concat(f.Private, flags.Private),
		GitGuard:       cmp.Or(flags.GitGuard, f.GitGuard),
		HostPorts:      slices.Concat(texts(f.Network.HostPorts), flags.HostPorts),
		Ports:          slices.Concat(texts(f.Ports), flags.Ports),
		SSHAgent:       cmp.Or(flags.SSHAgent, f.SSHAgent),
		Profile:        cmp.Or(flags.Profile, f.Profile),
		ShareConfig:    cmp.Or(flags.ShareConfig, f.ShareConfig),
		Dotfiles:       slices.Concat(f.Dotfiles, flags.Dotfiles),
		Limits: protocol.Limits{
			CPUs: cmp.Or(flags.CPUs, f.CPUs), Memory: cmp.Or(flags.Memory, f.Memory), Pids: cmp.Or(flags.Pids, f.Pids),
		},
	}
}

// UnderSource is Under for what a sandbox starts with. It passes over the keys that the checkout has no use for.
func (f File) UnderSource(flags protocol.Source, checkout protocol.Checkout) protocol.Source {
	switch checkout {
	case protocol.CheckoutMountless:
		flags.Repos = slices.Concat(f.Repos, flags.Repos)
	case protocol.CheckoutWorktree, protocol.CheckoutClone:
		// A branch or a base that is named for one sandbox says where it starts, whatever the rule is for others.
		if flags.Branch == "" && flags.Base == "" {
			flags.IncludeDirty = cmp.Or(flags.IncludeDirty, f.IncludeDirty)
		}
		if flags.Branch == "" {
			flags.Branch = f.Branch
			if !protocol.On(flags.IncludeDirty) {
				flags.Base = cmp.Or(flags.Base, f.Base)
			}
		}
	}
	return flags
}
