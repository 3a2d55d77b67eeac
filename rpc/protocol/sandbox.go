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
	Activity Activity `json:"activity"`
	// Title is that of its latest task.
	Title string `json:"title,omitempty"`
	// Problem says why the state is broken.
	Problem string `json:"problem,omitempty"`
	// Branch is the one that it was made on or, while it runs, the one checked out in it. Head is then that commit.
	Branch string `json:"branch,omitempty"`
	Head   string `json:"head,omitempty"`
	// Operation is what git had left unfinished in it, when berth last looked.
	Operation *Operation `json:"operation,omitempty"`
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
	Temporary  bool        `json:"temporary,omitempty"`
	ForkedFrom *ForkOrigin `json:"forkedFrom,omitempty"`
	// Expired marks a removed sandbox of which only the last checkpoint is left. It can still be restored.
	Expired bool `json:"expired,omitempty"`
	// Size is the bytes of its files, in a listing that asks for them.
	Size       int64     `json:"size,omitempty"`
	CreatedAt  time.Time `json:"createdAt"`
	LastUsedAt time.Time `json:"lastUsedAt"`
	RemovedAt  time.Time `json:"removedAt,omitzero"`
}

// CreateParams asks for a new sandbox. Without a name it gets a generated one.
type CreateParams struct {
	Name string `json:"name,omitempty"`
	// Agent is chosen for the sandbox, which gets that agent's login once it is set up.
	Agent string `json:"agent,omitempty"`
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
	// Force goes ahead even if no checkpoint can hold what would be lost.
	Force bool `json:"force,omitempty"`
}

// RecreateResult is the sandbox, with what went with its old instance.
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
	// Prepared is given with sizes.
	Prepared []Prepared `json:"prepared,omitempty"`
}

// Prepared is a set of dependencies that new sandboxes start from. Size is that of one copy, and each of its Spares is another.
type Prepared struct {
	ID         string    `json:"id"`
	Project    string    `json:"project"`
	What       string    `json:"what"`
	Size       int64     `json:"size"`
	Spares     int       `json:"spares"`
	LastUsedAt time.Time `json:"lastUsedAt"`
}

// RemoveParams asks to set a sandbox aside, or with Force to delete it for good.
type RemoveParams struct {
	Sandbox string `json:"sandbox"`
	Force   bool   `json:"force,omitempty"`
}

// RemoveResult says what became of a sandbox. It is empty if there was none.
type RemoveResult struct {
	Sandbox *Sandbox `json:"sandbox,omitempty"`
	// Task is the branch of a run's own worktree, if only that has gone.
	Task   string `json:"task,omitempty"`
	Purged bool   `json:"purged,omitempty"`
	// KeptBranch is the host branch that stays, because its commits are not merged.
	KeptBranch string `json:"keptBranch,omitempty"`
	// Lacks describes the work that is only in the sandbox's last checkpoint, or that has been deleted with it.
	Lacks []string `json:"lacks,omitempty"`
}

// RestoreParams asks to bring a removed sandbox back, under Name if given.
type RestoreParams struct {
	Sandbox string `json:"sandbox"`
	Name    string `json:"name,omitempty"`
}

// SandboxChange carries a sandbox whose state, activity, HEAD, ports or overlaps have changed.
type SandboxChange struct {
	Sandbox Sandbox `json:"sandbox"`
}
