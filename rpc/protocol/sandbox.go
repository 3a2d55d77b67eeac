package protocol

import "time"

// State is where a sandbox is in its life.
type State string

// The states.
const (
	StateCreating State = "creating"
	StateRunning  State = "running"
	StateStopped  State = "stopped"
	StateBroken   State = "broken"
	StateRemoved  State = "removed"
)

// Checkout says where a sandbox's code lives.
type Checkout string

// The checkouts.
const (
	CheckoutShared    Checkout = "shared"
	CheckoutWorktree  Checkout = "worktree"
	CheckoutClone     Checkout = "clone"
	CheckoutMountless Checkout = "mountless"
)

// Network says how a sandbox reaches the outside.
type Network string

// The networks.
const (
	NetworkProxy  Network = "proxy"
	NetworkNone   Network = "none"
	NetworkDirect Network = "direct"
)

// Sandbox describes one sandbox.
type Sandbox struct {
	ID       string   `json:"id"`
	Name     string   `json:"name"`
	Project  string   `json:"project"`
	Backend  string   `json:"backend"`
	Checkout Checkout `json:"checkout"`
	State    State    `json:"state"`
	// Problem says why the state is broken.
	Problem string `json:"problem,omitempty"`
	// Branch is the one that it was made on or, while it runs, the one checked out in it. Head is then that commit.
	Branch string `json:"branch,omitempty"`
	Head   string `json:"head,omitempty"`
	// Overlaps are the first few, as last worked out. changes/list has all.
	Overlaps []Overlap `json:"overlaps,omitempty"`
	// Ports are published on the host. Listening are those inside that accept TCP connections.
	Ports     []Port   `json:"ports,omitempty"`
	Listening []uint16 `json:"listening,omitempty"`
	// Detached are the commands whose output is kept, oldest first.
	Detached []Detached `json:"detached,omitempty"`
	// Target is the branch that merge and update use.
	Target string `json:"target,omitempty"`
	// Remote is the host repository's remote that reaches a clone.
	Remote string `json:"remote,omitempty"`
	// Workspace is the code's path inside the sandbox.
	Workspace string `json:"workspace"`
	// HostPath is the same directory on the host, if it is there.
	HostPath string  `json:"hostPath,omitempty"`
	SSHHost  string  `json:"sshHost"`
	Image    string  `json:"image,omitempty"`
	Runtime  string  `json:"runtime,omitempty"`
	Network  Network `json:"network"`
	Profile  string  `json:"profile,omitempty"`
	Limits   Limits  `json:"limits,omitzero"`
	// SpecHash stands for what it was made from. Drift says that the config now gives another, and Changed how.
	SpecHash string   `json:"specHash,omitempty"`
	Drift    bool     `json:"drift"`
	Changed  []string `json:"changed,omitempty"`
	Pinned   bool     `json:"pinned,omitempty"`
	// Temporary marks the sandbox of a run that was given no name. It is stopped when idle, and removed once its work has landed.
	Temporary bool `json:"temporary,omitempty"`
	// Size is the bytes of its files, in a listing that asks for them.
	Size       int64     `json:"size,omitempty"`
	CreatedAt  time.Time `json:"createdAt"`
	LastUsedAt time.Time `json:"lastUsedAt"`
	RemovedAt  time.Time `json:"removedAt,omitzero"`
}

// Limits bounds what a sandbox may use. Zero means no limit.
type Limits struct {
	CPUs   float64 `json:"cpus,omitempty"`
	Memory Size    `json:"memory,omitempty"`
	Pids   int64   `json:"pids,omitempty"`
}

// Options are the choices that shape a sandbox. Each is also a flag of
// `berth create` and a config key; one left out takes the config's value.
type Options struct {
	Backend  string   `json:"backend,omitempty"`
	Checkout Checkout `json:"checkout,omitempty"`
	Image    string   `json:"image,omitempty"`
	// Dockerfile is a host path, and takes the place of Image.
	Dockerfile string  `json:"dockerfile,omitempty"`
	Env        Env     `json:"env,omitempty"`
	Network    Network `json:"network,omitempty"`
	// Runtime is the engine's OCI runtime, such as runsc.
	Runtime string `json:"runtime,omitempty"`
	// Setup are shell commands to run inside after creation.
	Setup []string `json:"setup,omitempty"`
	// Cache gives the project's sandboxes one package cache.
	Cache *bool `json:"cache,omitempty"`
	// Mounts are written PATH[:TARGET][:ro].
	Mounts []string `json:"mounts,omitempty"`
	// Copy, Hide and Private are globs, from the top of the project.
	Copy    []string `json:"copy,omitempty"`
	Hide    []string `json:"hide,omitempty"`
	Private []string `json:"private,omitempty"`
	// GitGuard is on unless it is false.
	GitGuard *bool `json:"gitGuard,omitempty"`
	// Allow, if it is there, closes all hosts that its rules do not match. Deny beats it.
	Allow []string `json:"allow,omitzero"`
	Deny  []string `json:"deny,omitempty"`
	// GitCredentials are the hosts for which the user's git credential is lent.
	GitCredentials []string `json:"gitCredentials,omitempty"`
	// HostPorts are written [HOST:]PORT. Each is relayed from that port on the sandbox's loopback.
	HostPorts Ports `json:"hostPorts,omitempty"`
	// Ports are published, and written [HOSTPORT:]PORT.
	Ports Ports `json:"ports,omitempty"`
	// SSHAgent lets the sandbox sign with the keys in the user's SSH agent.
	SSHAgent *bool `json:"sshAgent,omitempty"`
	// Profile names the logins that the sandbox shares, or is "none".
	Profile string `json:"profile,omitempty"`
	// ShareConfig copies in the user's instructions and skills for agents.
	ShareConfig *bool `json:"shareConfig,omitempty"`
	// Dotfiles are paths in the user's home to copy in.
	Dotfiles []string `json:"dotfiles,omitempty"`
	Limits
}

// CreateParams asks for a new sandbox. Without a name it gets a generated one.
type CreateParams struct {
	Name string `json:"name,omitempty"`
	Source
	Options
}

// Source says what a new sandbox starts with.
type Source struct {
	// Branch is new or existing. The default is berth/NAME.
	Branch string `json:"branch,omitempty"`
	// Base is where a new branch starts. The default is HEAD.
	Base string `json:"base,omitempty"`
	// IncludeDirty brings the caller's uncommitted changes along.
	IncludeDirty *bool `json:"includeDirty,omitempty"`
	// Repos are cloned into a mountless sandbox.
	Repos []string `json:"repos,omitempty"`
	// SkipHooks leaves out setup and the other hooks, this once.
	SkipHooks bool `json:"skipHooks,omitempty"`
}

// RecreateParams asks for a new instance of a sandbox.
type RecreateParams struct {
	Sandbox string `json:"sandbox"`
	// DryRun only says what would be lost.
	DryRun    bool `json:"dryRun,omitempty"`
	SkipHooks bool `json:"skipHooks,omitempty"`
}

// RecreateResult is the sandbox, with what went with its old instance besides /tmp.
type RecreateResult struct {
	Sandbox
	Lost []string `json:"lost,omitempty"`
}

// SandboxParams names a sandbox by its name in the project, or by its id.
type SandboxParams struct {
	Sandbox string `json:"sandbox"`
}

// ListParams selects sandboxes.
type ListParams struct {
	// All lists every project's sandboxes.
	All bool `json:"all,omitempty"`
	// Removed lists those that can be restored instead of the others.
	Removed bool `json:"removed,omitempty"`
	// Size measures their files, which takes time.
	Size bool `json:"size,omitempty"`
}

// ListResult holds sandboxes, oldest first.
type ListResult struct {
	Sandboxes []Sandbox `json:"sandboxes"`
}

// RemoveParams asks to set a sandbox aside, or with Force to delete it for good.
type RemoveParams struct {
	Sandbox string `json:"sandbox"`
	Force   bool   `json:"force,omitempty"`
}

// RemoveResult says what became of a sandbox. It is empty if there was none.
type RemoveResult struct {
	Sandbox *Sandbox `json:"sandbox,omitempty"`
	Purged  bool     `json:"purged,omitempty"`
	// KeptBranch is the host branch that stays, because its commits are not merged.
	KeptBranch string `json:"keptBranch,omitempty"`
	// Lacks describes the work that is only in what was set aside.
	Lacks []string `json:"lacks,omitempty"`
}

// RestoreParams asks to bring a removed sandbox back, under Name if given.
type RestoreParams struct {
	Sandbox string `json:"sandbox"`
	Name    string `json:"name,omitempty"`
}

// SandboxChange carries a sandbox whose state, HEAD, ports or overlaps have changed.
type SandboxChange struct {
	Sandbox Sandbox `json:"sandbox"`
}
