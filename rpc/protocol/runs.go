package protocol

import "time"

// RunStatus is where a run stands.
type RunStatus string

// The statuses. A waiting run sits out a rate limit or an outage. An interrupted one lost its host.
const (
	RunRunning     RunStatus = "running"
	RunWaiting     RunStatus = "waiting"
	RunSucceeded   RunStatus = "succeeded"
	RunFailed      RunStatus = "failed"
	RunCancelled   RunStatus = "cancelled"
	RunInterrupted RunStatus = "interrupted"
)

// Run is an agent's unattended work on one prompt.
type Run struct {
	ID string `json:"id"`
	// Sandbox is its name.
	Sandbox   string    `json:"sandbox"`
	SandboxID string    `json:"sandboxId"`
	Project   string    `json:"project"`
	Agent     string    `json:"agent"`
	Model     string    `json:"model,omitempty"`
	Label     string    `json:"label,omitempty"`
	Status    RunStatus `json:"status"`
	// Iterations counts those that have begun.
	Iterations    int `json:"iterations"`
	MaxIterations int `json:"maxIterations"`
	// CompletionSignal is the one that the agent gave, if it did.
	CompletionSignal string `json:"completionSignal,omitempty"`
	// Text is the agent's last message.
	Text string `json:"text"`
	// Commits are those made during the run, oldest first.
	Commits []Commit `json:"commits"`
	Branch  string   `json:"branch"`
	Usage   Usage    `json:"usage"`
	// Error says why the run did not succeed, in the agent's own words if it gave any, and Hint what to do.
	Error string `json:"error,omitempty"`
	Hint  string `json:"hint,omitempty"`
	// WaitingUntil is when a waiting run tries again.
	WaitingUntil time.Time `json:"waitingUntil,omitzero"`
	// PreservedPath is set if the run made its own sandbox and kept it: the
	// workspace on the host if it is there, and else inside.
	PreservedPath string `json:"preservedPath,omitempty"`
	// Removed says that the run made its own sandbox and removed it.
	Removed bool `json:"removed,omitempty"`
	// Lacks describes the work that is in no commit on the host, for which a sandbox was kept.
	Lacks []string `json:"lacks,omitempty"`
	// Dropped describes the commits and the uncommitted files that were there before the run and are gone.
	// Undo is the checkpoint from before it.
	Dropped []string `json:"dropped,omitempty"`
	Undo    string   `json:"undo,omitempty"`
	// Refused is set if the sandbox was kept from a destination during the run.
	Refused *RunRefusals `json:"refused,omitempty"`
	// Resumable says that the agent named a conversation, which a later run can go on with.
	Resumable bool         `json:"resumable,omitempty"`
	Merge     *MergeResult `json:"merge,omitempty"`
	// LogPath is the file on the host that holds the events, one to a line.
	LogPath   string    `json:"logPath"`
	StartedAt time.Time `json:"startedAt"`
	EndedAt   time.Time `json:"endedAt,omitzero"`
}

// RunRefusals are the destinations that a run's sandbox was kept from.
type RunRefusals struct {
	// Entries are the first 20, and More counts the others.
	Entries []NetEntry `json:"entries"`
	More    int        `json:"more,omitempty"`
	// Commands are the arguments of the berth commands that allow those entries which no rule denies: `net allow` for each, or,
	// if the sandbox is gone, one `run` that still lacks its prompt.
	Commands [][]string `json:"commands,omitempty"`
}

// Usage counts tokens, as the agent reports them. InputTokens leaves out those of the cache.
type Usage struct {
	InputTokens      int64 `json:"inputTokens"`
	OutputTokens     int64 `json:"outputTokens"`
	CacheReadTokens  int64 `json:"cacheReadTokens,omitempty"`
	CacheWriteTokens int64 `json:"cacheWriteTokens,omitempty"`
	// CostUSD is the agent's own estimate, if it makes one.
	CostUSD float64 `json:"costUsd,omitempty"`
}

// AgentChoice says which agent works, and how hard. What is left out comes from the config.
type AgentChoice struct {
	Agent  string `json:"agent,omitempty"`
	Model  string `json:"model,omitempty"`
	Effort string `json:"effort,omitempty"`
}

// StartRunParams starts a run. It takes one of Prompt, Template and PromptFile, or else the config's.
type StartRunParams struct {
	// Sandbox is used, or created with that name. Without it the run makes its own.
	Sandbox string `json:"sandbox,omitempty"`
	AgentChoice
	// AgentArgs are added to the agent's command line. A resumed run has the earlier one's, unless it is given its own.
	AgentArgs []string `json:"agentArgs,omitempty"`
	// Prompt is sent as it is.
	Prompt string `json:"prompt,omitempty"`
	// Template is the text of a prompt file, and PromptFile the host path of one.
	Template   string `json:"template,omitempty"`
	PromptFile string `json:"promptFile,omitempty"`
	// Args are the values of a template's keys.
	Args  Env    `json:"args,omitempty"`
	Label string `json:"label,omitempty"`
	// Cwd is as for a command.
	Cwd               string   `json:"cwd,omitempty"`
	MaxIterations     int      `json:"maxIterations,omitempty"`
	CompletionSignals []string `json:"completionSignals,omitempty"`
	IdleTimeoutMs     int64    `json:"idleTimeoutMs,omitempty"`
	TimeoutMs         int64    `json:"timeoutMs,omitempty"`
	// MaxWaitMs bounds the wait for one rate limit or outage to pass. Zero fails at once.
	MaxWaitMs *int64 `json:"maxWaitMs,omitempty"`
	// Merge merges into the target branch if the run succeeds.
	Merge *bool `json:"merge,omitempty"`
	// Resume is the id of a run whose conversation and sandbox this one goes on with.
	Resume string `json:"resume,omitempty"`
	Source
	Options
}

// RunIDParams names a run.
type RunIDParams struct {
	Run string `json:"run"`
}

// SubscribeRunParams asks for a run's events after Since, and for all of them without it.
type SubscribeRunParams struct {
	Run   string `json:"run"`
	Since int64  `json:"since,omitempty"`
}

// SubscribeRunResult is the run as it stands, with the seq of its latest event.
type SubscribeRunResult struct {
	Run
	Seq int64 `json:"seq"`
}

// ListRunsParams selects runs.
type ListRunsParams struct {
	// All lists every project's runs.
	All bool `json:"all,omitempty"`
}

// Runs holds runs, newest first.
type Runs struct {
	Runs []Run `json:"runs"`
}

// RunChange carries a run that has begun, or whose status or iteration has changed.
type RunChange struct {
	Run Run `json:"run"`
}

// EventType says what a RunEvent tells of.
type EventType string

// The types. A log is what the agent printed beside its own words, and a notice comes from berth.
const (
	EventIteration EventType = "iteration"
	EventText      EventType = "text"
	EventToolCall  EventType = "toolCall"
	EventUsage     EventType = "usage"
	EventRetry     EventType = "retry"
	EventError     EventType = "error"
	EventLog       EventType = "log"
	EventNotice    EventType = "notice"
	EventFinished  EventType = "finished"
)

// RunEvent is one step of a run. Seq counts from 1, without gaps.
type RunEvent struct {
	Run       string    `json:"run"`
	Seq       int64     `json:"seq"`
	Type      EventType `json:"type"`
	Iteration int       `json:"iteration"`
	Time      time.Time `json:"time"`
	// Text is one or more lines, without a final newline. For a toolCall it sums up the input.
	Text  string `json:"text,omitempty"`
	Tool  string `json:"tool,omitempty"`
	Usage *Usage `json:"usage,omitempty"`
	// Result comes with finished, which is the last event.
	Result *Run `json:"result,omitempty"`
}
