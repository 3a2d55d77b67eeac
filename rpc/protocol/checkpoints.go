package protocol

import "time"

// CheckpointReason says why a checkpoint was taken.
type CheckpointReason string

// The reasons. All but the first are automatic. A pause is one in the edits of an agent on its own interface.
const (
	CheckpointManual          CheckpointReason = "manual"
	CheckpointBeforeTurn      CheckpointReason = "beforeTurn"
	CheckpointAfterTurn       CheckpointReason = "afterTurn"
	CheckpointPause           CheckpointReason = "pause"
	CheckpointBeforeRewind    CheckpointReason = "beforeRewind"
	CheckpointBeforeOverwrite CheckpointReason = "beforeOverwrite"
	CheckpointBeforeRecreate  CheckpointReason = "beforeRecreate"
	CheckpointFork            CheckpointReason = "fork"
	CheckpointIdle            CheckpointReason = "idle"
	CheckpointRemoval         CheckpointReason = "removal"
)

// Checkpoint is all that a sandbox had written at one moment.
type Checkpoint struct {
	ID        string           `json:"id"`
	CreatedAt time.Time        `json:"createdAt"`
	Reason    CheckpointReason `json:"reason"`
	// Label is the user's, or says what berth was about to do.
	Label string `json:"label,omitempty"`
	// Run and Prompt are those of the turn. Prompt is only the start of a long one.
	Run    string `json:"run,omitempty"`
	Prompt string `json:"prompt,omitempty"`
	// Head is the commit that the workspace was at, if it is a repository.
	Head string `json:"head"`
	// Changed counts the workspace's files that differ from the checkpoint that came before, and Paths has the first few.
	Changed int      `json:"changed"`
	Paths   []string `json:"paths,omitempty"`
	// NotTaken has the first few files that were too large, or could not be read.
	NotTaken []string `json:"notTaken,omitempty"`
}

// CheckpointParams asks for a checkpoint.
type CheckpointParams struct {
	Sandbox string `json:"sandbox"`
	Label   string `json:"label,omitempty"`
}

// Checkpoints holds those of one sandbox, oldest first.
type Checkpoints struct {
	Checkpoints []Checkpoint `json:"checkpoints"`
}

// RewindParams asks to put a sandbox back as it was.
type RewindParams struct {
	Sandbox string `json:"sandbox"`
	// Checkpoint is an id or a label. The default is the one before the latest turn.
	Checkpoint string `json:"checkpoint,omitempty"`
	// Paths are files or directories, as for fs/read. None means everything.
	Paths []string `json:"paths,omitempty"`
	// DryRun only says what would change.
	DryRun bool `json:"dryRun,omitempty"`
}

// RewindResult says what a rewind changed.
type RewindResult struct {
	To string `json:"to"`
	// Undo is the checkpoint that holds what was overwritten. It is empty after a dry run.
	Undo string `json:"undo"`
	// Changes are the first thousand files, without git's own. Changed counts them all.
	Changes []Change `json:"changes"`
	Changed int      `json:"changed"`
	// Git says that git's own state differs too. Refs describes how those of a shared sandbox move.
	Git  bool     `json:"git,omitempty"`
	Refs []string `json:"refs,omitempty"`
	// Notes name what could not be put back.
	Notes []string `json:"notes,omitempty"`
}

// ForkParams asks for a new sandbox that starts as another is, or was.
type ForkParams struct {
	Sandbox string `json:"sandbox"`
	// Name is the new sandbox's. Without it, it gets a generated one.
	Name string `json:"name,omitempty"`
	// From is a checkpoint's id or label. The default is the present state.
	From    string `json:"from,omitempty"`
	Backend string `json:"backend,omitempty"`
}

// ForkOrigin says where a fork came from.
type ForkOrigin struct {
	// Sandbox is the name that its source had then.
	Sandbox    string `json:"sandbox"`
	SandboxID  string `json:"sandboxId"`
	Checkpoint string `json:"checkpoint"`
}
