package store

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/moby/sys/atomicwriter"

	"github.com/berth/berth/rpc/protocol"
)

// RunRecord is all that is known of a run, apart from its events and its inputs. It holds no secret.
type RunRecord struct {
	Format int `json:"format"`
	protocol.Run
	// Plan is what a follow-up takes over. Progress is zero once the run has ended.
	Plan     RunPlan     `json:"plan,omitzero"`
	Progress RunProgress `json:"progress,omitzero"`
	// Outbox has the events that go with the last change. They are saved with it, and then added to the log after the event
	// OutboxAfter, so that a crash between the two neither loses nor repeats one.
	Outbox      []protocol.RunEvent `json:"outbox,omitempty"`
	OutboxAfter int64               `json:"outboxAfter,omitempty"`
	// Dismissed says that its failure or its question no longer needs the user.
	Dismissed bool `json:"dismissed,omitempty"`
	// Unmerged says that all it lacks is a merge by the user.
	Unmerged bool `json:"unmerged,omitempty"`
	// ClearedAt is when its work was first seen to be gone. A later landing is of other work.
	ClearedAt time.Time `json:"clearedAt,omitzero"`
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

// RunPlan says how often and for how long a run's agent works, and what follows.
type RunPlan struct {
	Signals    []string      `json:"signals,omitempty"`
	Iterations int           `json:"iterations,omitempty"`
	Idle       time.Duration `json:"idle,omitempty"`
	Timeout    time.Duration `json:"timeout,omitempty"`
	MaxWait    time.Duration `json:"maxWait,omitempty"`
	MaxFixes   int           `json:"maxFixes,omitempty"`
	MaxTokens  int64         `json:"maxTokens,omitempty"`
	MaxRuns    int           `json:"maxRuns,omitempty"`
	Merge      bool          `json:"merge,omitempty"`
	SkipHooks  bool          `json:"skipHooks,omitempty"`
	// Checks are the run's own.
	Checks []string `json:"checks,omitempty"`
	// AwaitsSignal says that a prompt of the conversation has asked for a completion signal, which no earlier run has given.
	AwaitsSignal bool `json:"awaitsSignal,omitempty"`
	// Passed are the request's variables, as NAME or NAME=VALUE. Withheld names those whose value was a secret, and is not kept.
	Passed   []string `json:"passed,omitempty"`
	Withheld []string `json:"withheld,omitempty"`
}

// RunStep is what a run does next. Each can be done again from its start by the next host.
type RunStep string

// The steps. docs/architecture.md shows how they follow each other.
const (
	StepQueue  RunStep = "queue"
	StepPrompt RunStep = "prompt"
	StepAgent  RunStep = "agent"
	StepRetry  RunStep = "retry"
	StepDecide RunStep = "decide"
	StepCheck  RunStep = "check"
	StepEnd    RunStep = "end"
)

// RunProgress is where an unfinished run stands.
type RunProgress struct {
	Step RunStep `json:"step"`
	Turn RunTurn `json:"turn,omitzero"`
	// Inputs counts the messages that have been stored. Messages are the numbers of those that wait for the agent, and
	// Interrupt says that they do not wait for the end of its turn.
	Inputs    int   `json:"inputs,omitempty"`
	Messages  []int `json:"messages,omitempty"`
	Interrupt bool  `json:"interrupt,omitempty"`
	// Verdict is how the run is to end, from the moment that this is known.
	Verdict *RunVerdict `json:"verdict,omitempty"`
	// Checkpoint is the start of the prompt, from the checkpoint before a turn until the one after it.
	Checkpoint string `json:"checkpoint,omitempty"`
	// Offer says that the question only offers more.
	Offer bool `json:"offer,omitempty"`
	// Updating says that the agent has been given the conflicts of an update to solve.
	Updating bool `json:"updating,omitempty"`
	// Merging is the result of the run's merge, from just before the target moves.
	Merging *protocol.MergeResult `json:"merging,omitempty"`
	// OutageSince is when the model last began to fail, and Retries counts the starts of the agent since its prompt.
	OutageSince time.Time `json:"outageSince,omitzero"`
	Retries     int       `json:"retries,omitempty"`
	// FirstBranch is the one that the agent started on.
	FirstBranch string `json:"firstBranch,omitempty"`
	// RequestedAt comes before the set-up of a sandbox that is made for the run. Deadline is set once it has left the queue.
	RequestedAt time.Time `json:"requestedAt,omitzero"`
	Deadline    time.Time `json:"deadline,omitzero"`
}

// RunTurn is one start of an agent.
type RunTurn struct {
	// Number counts them, and names the job in the guest.
	Number int `json:"number"`
	// Input is the number of its message, and Conversation the one that it resumes.
	Input        int    `json:"input"`
	Conversation string `json:"conversation,omitempty"`
	// Boot is that of the guest which has been asked to start it. After is the last event from before that.
	Boot  string `json:"boot,omitempty"`
	After int64  `json:"after,omitempty"`
	// TokensBefore is what the run had used by then, less what its conversation had.
	TokensBefore int64 `json:"tokensBefore,omitempty"`
	// Signal is the completion signal, if the agent has given it, and Answered says that the model has.
	Signal   string `json:"signal,omitempty"`
	Answered bool   `json:"answered,omitempty"`
}

// RunVerdict is the end of a run.
type RunVerdict struct {
	Status protocol.RunStatus `json:"status"`
	Reason string             `json:"reason,omitempty"`
	Hint   string             `json:"hint,omitempty"`
	// Unmerged is as in RunRecord.
	Unmerged bool `json:"unmerged,omitempty"`
}

func (v RunVerdict) Error() string { return v.Reason }

const runFile, inputsDir = "run.json", "inputs"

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

// SaveInput writes one of the files that a run needs only until it ends. Its record must have been saved.
func (r Runs) SaveInput(id, name string, text []byte) error {
	dir := filepath.Join(r.Dir(id), inputsDir)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return atomicwriter.WriteFile(filepath.Join(dir, name), text, 0o600)
}

// Input reads what SaveInput wrote.
func (r Runs) Input(id, name string) ([]byte, error) {
	return os.ReadFile(filepath.Join(r.Dir(id), inputsDir, name))
}

// DeleteInputs deletes all of them.
func (r Runs) DeleteInputs(id string) error { return os.RemoveAll(filepath.Join(r.Dir(id), inputsDir)) }

// LogSize is the size of a run's events, and zero without any.
func (r Runs) LogSize(id string) int64 {
	info, err := os.Stat(r.Events(id))
	if err != nil {
		return 0
	}
	return info.Size()
}

// LastLogged is when the latest of a run's events was written.
func (r Runs) LastLogged(id string) (time.Time, error) {
	info, err := os.Stat(r.Events(id))
	if err != nil {
		return time.Time{}, err
	}
	return info.ModTime(), nil
}

// Delete deletes a run, its record last, so that a crash leaves no log that nothing names.
func (r Runs) Delete(id string) error {
	if err := os.Remove(r.Events(id)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := r.DeleteInputs(id); err != nil {
		return err
	}
	return os.RemoveAll(r.Dir(id))
}
