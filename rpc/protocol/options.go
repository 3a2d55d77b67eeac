package protocol

import "reflect"

// Limits bounds what a sandbox may use. Zero means no limit.
type Limits struct {
	CPUs   float64 `json:"cpus,omitempty" toml:"cpus"`
	Memory Size    `json:"memory,omitempty" toml:"memory"`
	Pids   int64   `json:"pids,omitempty" toml:"pids"`
}

// Options are the choices that shape a sandbox. Each is also a flag of
// `berth create` and a config key; one left out takes the config's value.
type Options struct {
	Backend  string   `json:"backend,omitempty" toml:"backend"`
	Checkout Checkout `json:"checkout,omitempty" toml:"checkout"`
	Image    string   `json:"image,omitempty" toml:"image"`
	// Dockerfile is a host path, and takes the place of Image.
	Dockerfile string  `json:"dockerfile,omitempty" toml:"dockerfile"`
	Env        Env     `json:"env,omitempty" toml:"env"`
	Network    Network `json:"network,omitempty" toml:"-"`
	// Runtime is the engine's OCI runtime, such as runsc.
	Runtime string `json:"runtime,omitempty" toml:"runtime"`
	// Setup are shell commands to run inside after creation.
	Setup []string `json:"setup,omitempty" toml:"-"`
	// Cache gives the project's sandboxes one package cache.
	Cache *bool `json:"cache,omitempty" toml:"cache"`
	// Mounts are written PATH[:TARGET][:ro].
	Mounts []string `json:"mounts,omitempty" toml:"mounts"`
	// Copy, Hide and Private are globs, from the top of the project.
	Copy    []string `json:"copy,omitempty" toml:"copy"`
	Hide    []string `json:"hide,omitempty" toml:"hide"`
	Private []string `json:"private,omitempty" toml:"private"`
	// GitGuard is on unless it is false.
	GitGuard *bool `json:"gitGuard,omitempty" toml:"git_guard"`
	// Allow, if it is there, closes all hosts that its rules do not match. Deny beats it.
	Allow []string `json:"allow,omitzero" toml:"-"`
	Deny  []string `json:"deny,omitempty" toml:"-"`
	// GitCredentials are the hosts for which the user's git credential is lent.
	GitCredentials []string `json:"gitCredentials,omitempty" toml:"git_credentials"`
	// RegistryCredentials are the package registries from which the sandbox downloads with the user's credentials.
	RegistryCredentials []string `json:"registryCredentials,omitempty" toml:"registry_credentials"`
	// HostPorts are written [HOST:]PORT. Each is relayed from that port on the sandbox's loopback.
	HostPorts Ports `json:"hostPorts,omitempty" toml:"-"`
	// Ports are published, and written [HOSTPORT:]PORT.
	Ports Ports `json:"ports,omitempty" toml:"-"`
	// SSHAgent lets the sandbox sign with the keys in the user's SSH agent.
	SSHAgent *bool `json:"sshAgent,omitempty" toml:"ssh_agent"`
	// Profile names the logins that the sandbox shares, or is "none".
	Profile string `json:"profile,omitempty" toml:"profile"`
	// ShareConfig copies in the user's set-up for all agents, or for none. Without it, an agent gets its own when it is chosen.
	ShareConfig *bool `json:"shareConfig,omitempty" toml:"share_config"`
	// Dotfiles are paths in the user's home to copy in.
	Dotfiles []string `json:"dotfiles,omitempty" toml:"dotfiles"`
	Limits
}

// OptionSpec describes one field of Options. Its flag, its config key, its schema, how a flag is laid over
// the config, whether it needs trust and whether a change to it is drift all derive from this.
type OptionSpec struct {
	// Key is the field's toml tag. If that is "-", the config reads the key into a field of its own, which has another type or place.
	Field, Key string
	// Usage is the flag's help, in which a word in backquotes names the value. Doc describes the key.
	Flag, Shorthand, Usage, Doc string
	// Trust says what the key lets a project's config do. A Harmless one needs no trust; any other does.
	Trust    string
	Harmless bool
	// NoDrift marks an option that a sandbox gets once or keeps for life, or whose effect another option shows.
	NoDrift bool
	// OnByDefault is for a switch that is on unless it is false.
	OnByDefault bool
}

// In returns the option's field in o.
func (s OptionSpec) In(o *Options) reflect.Value {
	return reflect.ValueOf(o).Elem().FieldByName(s.Field)
}

// OptionSpecs has an entry for each field of Options.
var OptionSpecs = []OptionSpec{{
	Field: "Backend", Key: "backend", Flag: "backend", NoDrift: true, Usage: "how to isolate",
	Doc: "How to isolate a sandbox.", Trust: "chooses what isolates the sandbox",
}, {
	Field: "Checkout", Key: "checkout", Flag: "checkout", NoDrift: true,
	Usage: "where the code lives: worktree (the default), shared, clone or mountless",
	Doc:   "Where the code lives.",
}, {
	Field: "Image", Key: "image", Flag: "image",
	Usage: "the Linux image, or a template for sbx (default the project's, or the backend's own)",
	Doc:   "The Linux image, for backends that have images.", Trust: "has the engine fetch this image, which no network rule limits",
}, {
	Field: "Dockerfile", Key: "dockerfile", Flag: "dockerfile", NoDrift: true, Usage: "build the image from this `FILE`",
	Doc: "A Dockerfile to build the image from.", Trust: "has the engine build this, with its own network and the project's files",
}, {
	Field: "Runtime", Key: "runtime", Flag: "runtime", Usage: "the engine's OCI `RUNTIME`, such as runsc for gVisor",
	Doc: "The OCI runtime of the docker backend, such as runsc for gVisor.", Trust: "chooses what isolates the sandbox",
}, {
	Field: "Env", Key: "env", Flag: "env", Shorthand: "e", Usage: "set `NAME[=VALUE]` for every command; a bare name passes yours",
	Doc: "NAME=VALUE, or NAME to pass your value.",
}, {
	Field: "Setup", Key: "setup", Flag: "setup", Usage: "run this shell `COMMAND` inside after creation",
	Doc: "Shell commands to run inside, once, after creation.",
}, {
	Field: "Cache", Key: "cache", Flag: "cache", Usage: "start with a copy of the package cache that set-up has filled",
	Doc: "Whether a new sandbox starts with a copy of the package cache that set-up has filled.", Harmless: true,
}, {
	Field: "Mounts", Key: "mounts", Flag: "mount", Usage: "show a host path inside: `PATH[:TARGET][:ro]`",
	Doc: "Host paths to show inside, as PATH[:TARGET][:ro].", Trust: "shows this path of your machine inside",
}, {
	Field: "Copy", Key: "copy", Flag: "copy", NoDrift: true, Usage: "copy untracked files that match `GLOB` into the checkout",
	Doc: "Globs of untracked files to copy into a new checkout.", Trust: "copies files that git does not track into the sandbox",
}, {
	Field: "Hide", Key: "hide", Flag: "hide", Harmless: true, Usage: "keep untracked files that match `GLOB` from the sandbox",
	Doc: "Globs of untracked files to keep from the sandbox.",
}, {
	Field: "Private", Key: "private", Flag: "private", Harmless: true,
	Usage: "give the sandbox its own directories at `GLOB`, such as **/node_modules",
	Doc:   "Globs of directories that each sandbox has for itself.",
}, {
	Field: "GitGuard", Key: "git_guard", Flag: "git-guard", OnByDefault: true,
	Usage: "keep the hooks and config of writable repositories read-only; =false turns that off",
	Doc:   "Whether the hooks and config of writable repositories are read-only.",
}, {
	Field: "Network", Key: "network.mode", Flag: "network",
	Usage: "proxy (the default: public addresses, through the host), none or direct",
	Doc:   "How a sandbox reaches the outside.",
}, {
	Field: "Allow", Key: "network.allow", Flag: "allow",
	Usage: "close all hosts but the agent's own and those of such a `RULE`, as in @packages or *.example.com:443",
	Doc:   "Rules such as @packages or *.example.com:443. With a list, all else is closed.",
	Trust: "opens this destination, also on a private network",
}, {
	Field: "Deny", Key: "network.deny", Flag: "deny", Harmless: true, Usage: "close the hosts of this `RULE`",
	Doc: "Rules for what is closed.",
}, {
	Field: "HostPorts", Key: "network.host_ports", Flag: "host-port",
	Usage: "relay `[HOST:]PORT` from the same port on the sandbox's loopback",
	Doc:   "[HOST:]PORT to relay to the sandbox's loopback.", Trust: "lets the sandbox reach this port from your machine",
}, {
	Field: "Ports", Key: "ports", Flag: "port", Usage: "publish `[HOSTPORT:]PORT` on your loopback",
	Doc: "[HOSTPORT:]PORT to publish on your loopback.", Trust: "opens a port on your machine",
}, {
	Field: "GitCredentials", Key: "git_credentials", Flag: "git-credential", Usage: "lend git and gh your credential for `HOST`",
	Doc: "Hosts for which git and gh may use your credential.", Trust: "lends your git credential for this host",
}, {
	Field: "RegistryCredentials", Key: "registry_credentials", Flag: "registry-credential",
	Usage: "download from the package registry at `HOST` with your token, which stays outside",
	Doc:   "Package registries, as HOST[:PORT], from which a sandbox downloads with your tokens.",
	Trust: "lets the sandbox download from this registry with your token",
}, {
	Field: "SSHAgent", Key: "ssh_agent", Flag: "ssh-agent", Usage: "let the sandbox sign with the keys in your SSH agent",
	Doc: "Whether a sandbox may sign with your SSH agent.", Trust: "lets the sandbox sign with your SSH keys",
}, {
	Field: "Profile", Key: "profile", Flag: "profile", NoDrift: true,
	Usage: "share the agents' logins of this `PROFILE`, or none (default \"default\")",
	Doc:   "Whose logins a sandbox shares, or none.", Trust: "shares the logins of this profile",
}, {
	Field: "ShareConfig", Key: "share_config", Flag: "share-config",
	Usage: "copy in your set-up for all agents, not only the chosen one; =false copies none",
	Doc:   "Whether your instructions, skills and settings are copied in for all agents or for none. By default, only for chosen ones.",
	Trust: "copies in your instructions, skills and settings for all agents",
}, {
	Field: "Dotfiles", Key: "dotfiles", Flag: "dotfile", Usage: "copy in this `PATH` of your home",
	Doc: "Files and directories of your home to copy in.", Trust: "copies this in from your home",
}, {
	Field: "CPUs", Key: "cpus", Flag: "cpus", Usage: "use at most `N` cpus",
	Doc: "The most cpus that a sandbox may use.",
}, {
	Field: "Memory", Key: "memory", Flag: "memory", Usage: "use at most `SIZE` of memory, such as 4g",
	Doc: "The most memory that a sandbox may use, such as 4g.",
}, {
	Field: "Pids", Key: "pids", Flag: "pids", Usage: "run at most `N` processes and threads",
	Doc: "The most processes and threads that a sandbox may run.",
}}
