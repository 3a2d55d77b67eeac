package protocol

import "time"

// Command is a program to run in a sandbox, which is started if need be.
type Command struct {
	Sandbox string `json:"sandbox"`
	// Command is an argument vector; no shell reads it.
	Command []string `json:"command"`
	// Cwd is absolute, or relative to the workspace. The default is the caller's
	// own directory if the workspace holds it, and else the workspace.
	Cwd       string `json:"cwd,omitempty"`
	Env       Env    `json:"env,omitempty"`
	Root      bool   `json:"root,omitempty"`
	TimeoutMs int64  `json:"timeoutMs,omitempty"`
}

// ExitStatus is how a command ended. ExitCode is 128+N after signal N, and 126
// or 127 if the command could not be started.
type ExitStatus struct {
	ExitCode int `json:"exitCode"`
	// Signal is a name such as SIGTERM.
	Signal   string `json:"signal,omitempty"`
	TimedOut bool   `json:"timedOut,omitempty"`
	// Detached says that an agent's interface goes on without this client.
	Detached bool `json:"detached,omitempty"`
}

// RunParams runs a command to its end.
type RunParams struct {
	Command
	Stdin string `json:"stdin,omitempty"`
	// Detach answers as soon as the command has started, and leaves it running.
	Detach bool `json:"detach,omitempty"`
}

// RunResult is a finished command with its output as text.
type RunResult struct {
	ExitStatus
	Stdout    string `json:"stdout"`
	Stderr    string `json:"stderr"`
	Truncated bool   `json:"truncated,omitempty"`
	// Exec names a detached command.
	Exec string `json:"exec,omitempty"`
}

// Detached is a command that was left running.
type Detached struct {
	Exec      string    `json:"exec"`
	Program   string    `json:"program"`
	Root      bool      `json:"root,omitempty"`
	StartedAt time.Time `json:"startedAt"`
}

// DetachedParams names one. Offset is where to read its output from.
type DetachedParams struct {
	Sandbox string `json:"sandbox"`
	Exec    string `json:"exec"`
	Offset  int64  `json:"offset,omitempty"`
}

// LogsResult is part of a detached command's output, both streams as one.
type LogsResult struct {
	Exec string `json:"exec"`
	// Offset is past the one that was asked for if the output in between is no longer kept.
	Offset int64  `json:"offset"`
	Data   []byte `json:"data"`
	// More says that more may follow.
	More bool `json:"more"`
}

// TerminalSize is a terminal's size in characters.
type TerminalSize struct {
	Rows uint16 `json:"rows"`
	Cols uint16 `json:"cols"`
}

// StartParams starts a command whose input and output are streamed. An empty
// command is the sandbox user's shell.
type StartParams struct {
	Command
	// Terminal runs the command on a terminal of that size.
	Terminal *TerminalSize `json:"terminal,omitempty"`
	// Agent opens that agent's own interface, with Command as more arguments. It needs a
	// terminal and outlives the client. If it is running already, this client takes it over.
	Agent string `json:"agent,omitempty"`
	// Login runs the agent's login instead, as an ordinary command.
	Login bool `json:"login,omitempty"`
	// Resume is the id of a run, or a sandbox for its latest. The agent opens that conversation, with its model and directory.
	Resume string `json:"resume,omitempty"`
}

// StartResult names a started command. The name holds on this connection only.
type StartResult struct {
	Exec string `json:"exec"`
	// Window is how many bytes of output the host sends ahead of exec/ack.
	Window int `json:"window"`
}

// InputParams writes to a command's input, then closes it if EOF is set.
type InputParams struct {
	Exec string `json:"exec"`
	Data []byte `json:"data,omitempty"`
	EOF  bool   `json:"eof,omitempty"`
}

// AckParams says that the client has dealt with that many more bytes of output.
type AckParams struct {
	Exec  string `json:"exec"`
	Bytes int    `json:"bytes"`
}

// ResizeParams changes the size of a command's terminal.
type ResizeParams struct {
	Exec string `json:"exec"`
	TerminalSize
}

// SignalParams signals a command's process group. SIGKILL ends every descendant.
// To an agent's interface, SIGHUP means that this client leaves.
type SignalParams struct {
	Exec   string `json:"exec"`
	Signal string `json:"signal"`
}

// OutputParams is a piece of a command's output.
type OutputParams struct {
	Exec string `json:"exec"`
	// Stream is stdout or stderr.
	Stream string `json:"stream"`
	Data   []byte `json:"data"`
}

// ExitParams follows a command's last output. Error is set if berth lost the command.
type ExitParams struct {
	Exec string `json:"exec"`
	ExitStatus
	Error *Error `json:"error,omitempty"`
}

// ExitOwnFailure is the exit code that stands for a failure of berth itself.
const ExitOwnFailure = 125
