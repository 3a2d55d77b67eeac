package store

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/berth/berth/rpc/protocol"
)

// RunRecord is all that is known of a run, apart from its events. It holds neither the prompt nor a secret.
type RunRecord struct {
	Format int `json:"format"`
	protocol.Run
	// Allowed are the rules that a new run must be given in order to reach what this one could. It is set with Refused.
	Allowed []string `json:"allowed,omitempty"`
	// Owned is only read. It marks a run that removed its own sandbox as it ended, with its work on a branch.
	Owned bool `json:"owned,omitempty"`
	// Dir is where the agent works, inside.
	Dir string `json:"dir"`
	// Task is the branch of the git worktree inside that the run has to itself, if it has one.
	Task string `json:"task,omitempty"`
	// Workspace is where the sandbox's code was then, which a fork or a move changes.
	Workspace    string `json:"workspace,omitempty"`
	Effort       string `json:"effort,omitempty"`
	Conversation string `json:"conversation,omitempty"`
	// AgentArgs are the user's arguments for the agent, with a mark in place of each secret.
	AgentArgs []string `json:"agentArgs,omitempty"`
	// Tally is the conversation's usage so far, for an agent that reports only running totals.
	Tally protocol.Usage `json:"tally,omitzero"`
	// Marks hold the HEAD that each work tree had at the start.
	Marks map[string]string `json:"marks,omitempty"`
	// Accompanied says that another run has been at work in the sandbox meanwhile.
	Accompanied bool `json:"accompanied,omitempty"`
	// LastSeq is that of the finished event, and zero until that is written.
	LastSeq int64 `json:"lastSeq,omitempty"`
}

const runFile = "run.json"

// Runs is a directory of runs.
type Runs string

// Dir is a run's own directory.
func (r Runs) Dir(id string) string { return Store(r).Dir(id) }

// Events is the file of a run's events.
func (r Runs) Events(id string) string { return filepath.Join(r.Dir(id), "events.jsonl") }

// Load returns every run that can be read, and an error for each that cannot.
func (r Runs) Load() ([]RunRecord, []error) {
	return load(Store(r), runFile, func(id string, record RunRecord) bool { return record.ID == id })
}

// Save writes a run's record.
func (r Runs) Save(record RunRecord) error {
	record.Format = Format
	return Store(r).write(record.ID, runFile, record)
}

// LogSize is the size of a run's events, and zero without any.
func (r Runs) LogSize(id string) int64 {
	info, err := os.Stat(r.Events(id))
	if err != nil {
		return 0
	}
	return info.Size()
}

// Delete deletes a run, its record last, so that a crash leaves no log that nothing names.
func (r Runs) Delete(id string) error {
	if err := os.Remove(r.Events(id)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.RemoveAll(r.Dir(id))
}
