// Package wire is what host and guest agree on: the multiplexer's settings and
// the requests that open its streams. It holds no behaviour of either side.
package wire

import (
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/watch"
)

// Version numbers the guest protocol. A sandbox keeps its guest for as long as it runs, and a host cannot reach a guest
// of another version. So raise this only for a change that an older guest would misread, and not for a new Op.
const Version = 1

// TooOld begins the error with which a guest of any age answers an Op that it does not know.
const TooOld = "the sandbox's guest is too old for"

// MaxInbound bounds the request of a stream that the guest opens, since it may
// open many without being asked.
const MaxInbound = 4 << 10

// MaxListening bounds the ports that a guest tells of.
const MaxListening = 1000

// Op names what a stream is for. Each stream opens with one Request.
type Op string

// The operations, with what follows the request.
const (
	OpHello      Op = "hello"      // reply Info
	OpExec       Op = "exec"       // reply, then a process
	OpDial       Op = "dial"       // reply, then raw bytes
	OpListen     Op = "listen"     // reply
	OpSFTP       Op = "sftp"       // reply, then raw bytes
	OpStat       Op = "stat"       // reply FileInfo
	OpList       Op = "list"       // reply DirListing
	OpRead       Op = "read"       // a body from the guest
	OpWrite      Op = "write"      // a body to the guest, reply FileInfo
	OpRename     Op = "rename"     // reply
	OpMerge      Op = "merge"      // reply
	OpRemove     Op = "remove"     // reply
	OpPack       Op = "pack"       // a body from the guest
	OpUnpack     Op = "unpack"     // a body to the guest, reply CopyResult
	OpNotify     Op = "notify"     // reply, then a message for each change
	OpMkdir      Op = "mkdir"      // reply
	OpWatch      Op = "watch"      // reply, then a message for each watch.Batch
	OpWatchRisks Op = "watcher"    // reply watch.RiskReport, then a message for each later one
	OpScan       Op = "scan"       // reply watch.Findings
	OpProbe      Op = "probe"      // reply Probe
	OpBind       Op = "bind"       // reply the address, which is listened on until the stream ends
	OpPorts      Op = "ports"      // reply the ports that are listened on, then a message for each change
	OpLog        Op = "log"        // reply Log
	OpProcesses  Op = "processes"  // reply the names of those that a user has started
	OpTerminals  Op = "terminals"  // reply the names of the held terminals whose programs run
	OpScanTrees  Op = "scanTrees"  // a body of entries from the guest, which ends in snapshot.Scanned
	OpReadFiles  Op = "readFiles"  // a body of entries to the guest, and one with their contents back
	OpStatFiles  Op = "statFiles"  // a body of entries to the guest, and one of entries back
	OpWriteFiles Op = "writeFiles" // a body of entries and contents to the guest, reply snapshot.Applied
	OpGuard      Op = "guard"      // reply GuardReport
	OpGuardLoss  Op = "guardLoss"  // reply, then a message whenever the guest pauses the sandbox by itself
	OpClearStale Op = "clearStale" // reply
	OpStartJob   Op = "startJob"   // a body to the guest, reply
	OpFollowJob  Op = "followJob"  // reply the offset, then a process
	OpEndJob     Op = "endJob"     // reply
	OpInbound    Op = "inbound"    // from the guest: a connection to a listener, as raw bytes

	OpWatchTerminals Op = "watchTerminals" // reply a TerminalStatus for each held terminal, then a message with them all for each change
)

// Request opens a stream. Op decides which other fields count.
type Request struct {
	Op Op `json:"op"`

	// Env is added to the environment of every command on this connection.
	Env     protocol.Env `json:"env,omitempty"`
	Command *Command     `json:"command,omitempty"`
	Guards  *Guards      `json:"guards,omitempty"`
	Job     JobID        `json:"job,omitzero"`

	Network string `json:"network,omitempty"`
	Address string `json:"address,omitempty"`

	Path  string   `json:"path,omitempty"`
	Paths []string `json:"paths,omitempty"`
	// Mode is for a written file. Without it, the file keeps its own.
	Mode uint32 `json:"mode,omitempty"`
	// Hash asks a read for one. IfHash and IfAbsent are as in protocol.WriteParams.
	Hash     bool           `json:"hash,omitempty"`
	IfHash   string         `json:"ifHash,omitempty"`
	IfAbsent bool           `json:"ifAbsent,omitempty"`
	Watch    watch.Spec     `json:"watch,omitzero"`
	Trees    *snapshot.Spec `json:"trees,omitempty"`
	// To is the new path of a rename; Name is that of what is unpacked or bound, or an inbound connection's origin.
	To        string `json:"to,omitempty"`
	Name      string `json:"name,omitempty"`
	Offset    int64  `json:"offset,omitempty"`
	Length    int64  `json:"length,omitempty"`
	Overwrite bool   `json:"overwrite,omitempty"`
	Recursive bool   `json:"recursive,omitempty"`
	// Kill ends the command that writes a log.
	Kill bool `json:"kill,omitempty"`
	// Hooks also asks for the processes that hooks have started.
	Hooks bool `json:"hooks,omitempty"`
}

// Info is a guest's account of itself.
type Info struct {
	Version int    `json:"version"`
	Home    string `json:"home"`
	Shell   string `json:"shell"`
	// Boot is random, and new at each start.
	Boot string `json:"boot,omitempty"`
	// ConfinesSockets says that its commands cannot connect to the host's sockets in mounted directories.
	ConfinesSockets bool `json:"confinesSockets,omitempty"`
}

// Command is a program for the guest to run.
type Command struct {
	// Args is the argument vector. Empty means the user's shell.
	Args stream.Strings `json:"args,omitempty"`
	// Login starts the program as a login shell.
	Login bool `json:"login,omitempty"`
	// Dir is the working directory. Empty means the home.
	Dir string       `json:"dir,omitempty"`
	Env protocol.Env `json:"env,omitempty"`
	// Terminal gives the program a terminal of that size instead of pipes.
	Terminal *protocol.TerminalSize `json:"terminal,omitempty"`
	// Modes set the terminal up, and are encoded as in RFC 4254, section 8. TerminalVariable gets its path.
	Modes            []byte `json:"modes,omitempty"`
	TerminalVariable string `json:"terminalVariable,omitempty"`
	// Terminfo has compiled descriptions of terminals by name, for a sandbox that lacks the one of TERM.
	Terminfo map[string][]byte `json:"terminfo,omitempty"`
	// ForeignLocale says that the locale in Env is a remote client's, which counts only where it suits the sandbox.
	ForeignLocale bool `json:"foreignLocale,omitempty"`
	// Detach ends the exchange once the program has started. Its output goes to the new file Log, if that is named.
	Detach bool   `json:"detach,omitempty"`
	Log    string `json:"log,omitempty"`
	// AwaitOutput holds the exit status back until background processes have
	// closed the output too, as OpenSSH does.
	AwaitOutput bool `json:"awaitOutput,omitempty"`
	// Sweep kills what the program leaves running when it ends.
	Sweep bool `json:"sweep,omitempty"`
	// Hold names a terminal that outlives the exchange. If one has that name already,
	// the exchange takes it over, beginning with its screen, and no program is started.
	Hold string `json:"hold,omitempty"`
	// Label is kept with a new held terminal, for its status. Reports says that its program tells what it does.
	Label   string `json:"label,omitempty"`
	Reports bool   `json:"reports,omitempty"`
}

// JobID names one of the jobs that an owner runs in turn.
type JobID struct {
	Owner  string `json:"owner"`
	Number int    `json:"number"`
}

// Log is part of a detached command's output.
type Log struct {
	// Offset is past the one that was asked for if the output in between is no longer kept.
	Offset int64  `json:"offset"`
	Data   []byte `json:"data"`
	// Running says that more may follow.
	Running bool `json:"running"`
}

// Probe says what would become of a Command.
type Probe struct {
	// Found says that its program is there, and Held that its terminal is.
	Found bool `json:"found"`
	Held  bool `json:"held"`
	// Env has its values of the variables that the request's Paths name.
	Env protocol.Env `json:"env,omitempty"`
}

// Guards are the mounts that a sandbox must have in order to run. While it lacks one, its guest pauses its
// processes and holds requests back.
type Guards struct {
	Mounts []GuardedMount `json:"mounts,omitempty"`
	// Pause pauses the sandbox even if it has them all.
	Pause bool `json:"pause,omitempty"`
	// NeedsHost pauses it whenever no host follows OpGuardLoss, because only the host can tell when it needs more.
	NeedsHost bool `json:"needsHost,omitempty"`
}

// GuardedMount is a mount point. If it is ReadOnly, so is every mount below it that is not listed itself.
type GuardedMount struct {
	Path     string `json:"path"`
	ReadOnly bool   `json:"readOnly,omitempty"`
	// Optional says that nothing is revealed if there is no mount at Path.
	Optional bool `json:"optional,omitempty"`
}

// GuardReport is what a guest has found. Only a report with nothing Missing, to Guards without Pause, ends a pause.
type GuardReport struct {
	// Missing has the indexes of the mounts that are not as they should be.
	Missing []int `json:"missing,omitempty"`
	// Unpaused says that the guest has no right to pause some process, which is root's.
	Unpaused bool `json:"unpaused,omitempty"`
}
