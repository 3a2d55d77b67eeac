package protocol

// PruneParams says which sandboxes to remove. With none of IdleMs, MaxAgeMs and Merged, the config says.
type PruneParams struct {
	IdleMs   int64 `json:"idleMs,omitempty"`
	MaxAgeMs int64 `json:"maxAgeMs,omitempty"`
	Merged   bool  `json:"merged,omitempty"`
	// All takes in every project.
	All    bool `json:"all,omitempty"`
	DryRun bool `json:"dryRun,omitempty"`
	// Force also deletes files that no record accounts for.
	Force bool `json:"force,omitempty"`
}

// PrunedKind says what prune has found.
type PrunedKind string

// The kinds. A sandbox is removed and can be restored; the others are deleted.
const (
	PrunedSandbox  PrunedKind = "sandbox"
	PrunedExpired  PrunedKind = "expired"
	PrunedRun      PrunedKind = "run"
	PrunedDeps     PrunedKind = "deps"
	PrunedLeftover PrunedKind = "leftover"
)

// Pruned is one thing that is due, and why it went or stayed.
type Pruned struct {
	Kind    PrunedKind `json:"kind"`
	Name    string     `json:"name"`
	ID      string     `json:"id,omitempty"`
	Project string     `json:"project,omitempty"`
	Reason  string     `json:"reason"`
	// KeptBranch and Lacks are as in RemoveResult.
	KeptBranch string   `json:"keptBranch,omitempty"`
	Lacks      []string `json:"lacks,omitempty"`
}

// PruneResult lists what went, or would in a dry run; what was due and is kept; and what could not be removed.
type PruneResult struct {
	Pruned []Pruned `json:"pruned"`
	Kept   []Pruned `json:"kept"`
	Failed []Pruned `json:"failed"`
}

// PinParams keeps a sandbox from prune and expiry, or no longer.
type PinParams struct {
	Sandbox string `json:"sandbox"`
	Pinned  bool   `json:"pinned"`
}
