package protocol

import "time"

// RunStatus is where a run stands.
type RunStatus string

// The statuses. A queued run waits for others to end, and a waiting one for a rate limit, an outage or a key. The other five are final.
// A run that needs input has ended in a question, and an interrupted one has lost its agent, as at a reboot.
const (
	RunQueued      RunStatus = "queued"
	RunRunning     RunStatus = "running"
	RunWaiting     RunStatus = "waiting"
	RunSucceeded   RunStatus = "succeeded"
	RunNeedsInput  RunStatus = "needsInput"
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
	// Title names the task, and a run that goes on with a conversation keeps it. Prompt is the start of what this run was asked.
	Title  string `json:"title"`
	Prompt string `json:"prompt"`
	// Follows is the run that this one goes on from.
	Follows string `json:"follows,omitempty"`
	// Iterations counts those that have begun.
	Iterations    int `json:"iterations"`
	MaxIterations int `json:"maxIterations"`
	// CompletionSignal is the one that the agent gave, if it did.
	CompletionSignal string `json:"completionSignal,omitempty"`
	// Text is the agent's last message.
	Text string `json:"text"`
	// Question is the one that the agent ended with.
	Question string `json:"question,omitempty"`
	// Checks are those of the last revision that was checked. Fixes counts the failures that went back to the agent.
	Checks []CheckResult `json:"checks"`
	Fixes  int           `json:"fixes,omitempty"`
	// Work is what would land, as the run ended. Landed says that the run's work has been merged or pushed since.
	Work   *RunWork `json:"work,omitempty"`
	Landed bool     `json:"landed,omitempty"`
	// Queued counts the messages that the agent has not been given yet.
	Queued int `json:"queued,omitempty"`
	// Commits are those made during the run, oldest first.
	Commits []Commit `json:"commits"`
	Branch  string   `json:"branch"`
	Usage   Usage    `json:"usage"`
	// Error says why the run did not succeed, in the agent's own words if it gave any, and Hint what to do.
	Error string `json:"error,omitempty"`
	Hint  string `json:"hint,omitempty"`
	// WaitingFor says why a run is queued or waiting, and WaitingUntil when it tries again, if that is known.
	WaitingFor   string    `json:"waitingFor,omitempty"`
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

// RunWork sums up the work of a run's sandbox or branch.
type RunWork struct {
	// Files counts those that landing would change, and Added and Removed their lines. Paths are the first few.
	Files   int      `json:"files"`
	Added   int      `json:"added"`
	Removed int      `json:"removed"`
	Paths   []string `json:"paths,omitempty"`
	// Uncommitted counts those of the files that are not committed.
	Uncommitted int `json:"uncommitted,omitempty"`
	// Ignored are the first few files that the run wrote and git ignores. They do not land.
	Ignored []string `json:"ignored,omitempty"`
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

// Tokens counts all of them, those of the cache too.
func (u Usage) Tokens() int64 {
	return u.InputTokens + u.OutputTokens + u.CacheReadTokens + u.CacheWriteTokens
}

// Plus adds two counts.
func (u Usage) Plus(more Usage) Usage {
	return Usage{
		InputTokens: u.InputTokens + more.InputTokens, OutputTokens: u.OutputTokens + more.OutputTokens, CostUSD: u.CostUSD + more.CostUSD,
		CacheReadTokens: u.CacheReadTokens + more.CacheReadTokens, CacheWriteTokens: u.CacheWriteTokens + more.CacheWriteTokens,
	}
}

// AgentChoice says which agent works, and how hard. What is left out comes from the config.
type AgentChoice struct {
	Agent  string `json:"agent,omitempty"`
	Model  string `json:"model,omitempty"`
	Effort string `json:"effort,omitempty"`
}

// StartRunParams starts a run. It takes a Task or one of Prompt, Template and PromptFile, or else the config's.
type StartRunParams struct {
	// Sandbox is used, or created with that name. Without it the run makes its own.
	Sandbox string `json:"sandbox,omitempty"`
	AgentChoice
	// AgentArgs are added to the agent's command line. A resumed run has the earlier one's, unless it is given its own.
	AgentArgs []string `json:"agentArgs,omitempty"`
	// Task is the value of TASK in the template or the prompt file, the config's too, if that has such a key. Otherwise it is the prompt.
	Task string `json:"task,omitempty"`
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
	// Checks are shell commands that the work must pass, beside the config's.
	Checks []string `json:"checks,omitempty"`
	// MaxFixes is how often a failed check or a conflict goes back to the agent.
	MaxFixes *int `json:"maxFixes,omitempty"`
	// MaxTokens ends a run that has used more.
	MaxTokens int64 `json:"maxTokens,omitempty"`
	// Attach has the host paths of images and other files that go with the prompt.
	Attach []string `json:"attach,omitempty"`
	// Merge merges into the target branch if the run succeeds.
	Merge *bool `json:"merge,omitempty"`
	// Resume is the id of a run whose conversation and sandbox this one goes on with.
	Resume string `json:"resume,omitempty"`
	Source
	Options
}

// SendParams goes on with the conversation of a run, or of a sandbox's latest. It takes Text, Comments or both.
type SendParams struct {
	// Run is a run's id or a sandbox's name. Sandbox may be given in its place.
	Run      string    `json:"run,omitempty"`
	Sandbox  string    `json:"sandbox,omitempty"`
	Text     string    `json:"text,omitempty"`
	Comments []Comment `json:"comments,omitempty"`
	// Attach is as for a new run.
	Attach []string `json:"attach,omitempty"`
	// Now interrupts an agent that is at work. Otherwise the message waits for the end of its turn.
	Now bool `json:"now,omitempty"`
}

// Comment is about a line of a file as the sandbox has it. Path is as changes/list gives it. Without Line it is about the file.
type Comment struct {
	Path string `json:"path"`
	Line int    `json:"line,omitempty"`
	Text string `json:"text"`
}

// RunIDParams names a run, or a sandbox for its latest.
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
	EventIteration  EventType = "iteration"
	EventPrompt     EventType = "prompt"
	EventText       EventType = "text"
	EventToolCall   EventType = "toolCall"
	EventToolResult EventType = "toolResult"
	EventChecking   EventType = "checking"
	EventCheck      EventType = "check"
	EventUsage      EventType = "usage"
	EventRetry      EventType = "retry"
	EventError      EventType = "error"
	EventLog        EventType = "log"
	EventNotice     EventType = "notice"
	EventFinished   EventType = "finished"
)

// RunEvent is one step of a run. Seq counts from 1, without gaps.
type RunEvent struct {
	Run       string    `json:"run"`
	Seq       int64     `json:"seq"`
	Type      EventType `json:"type"`
	Iteration int       `json:"iteration"`
	Time      time.Time `json:"time"`
	// Text is one or more lines, without a final newline. For a toolCall it sums up the input.
	Text string `json:"text,omitempty"`
	Tool string `json:"tool,omitempty"`
	// Call pairs a toolResult with its toolCall, if the agent numbers them.
	Call string `json:"call,omitempty"`
	// Failed marks a toolResult that is an error. ExitCode is its command's, where the agent tells that.
	Failed   bool         `json:"failed,omitempty"`
	ExitCode *int         `json:"exitCode,omitempty"`
	Usage    *Usage       `json:"usage,omitempty"`
	Check    *CheckResult `json:"check,omitempty"`
	// Offset is where the event ends in the output of one start of the agent. berth's own events have none.
	Offset int64 `json:"offset,omitempty"`
	// Result comes with finished, which is the last event.
	Result *Run `json:"result,omitempty"`
}
