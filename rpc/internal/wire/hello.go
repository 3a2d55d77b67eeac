package wire

import (
	"os"
	"strings"

	"golang.org/x/mod/semver"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// Kind says what a connection carries after the Welcome.
type Kind string

// The kinds of connection.
const (
	// KindRPC carries JSON-RPC. Its end cancels what is under way.
	KindRPC Kind = "rpc"
	// KindStdio carries a JSON-RPC server as a process, so that the end of its
	// input differs from the death of the client, and it has an exit status.
	KindStdio Kind = "stdio"
	// KindExec carries a reply, then a process in a sandbox.
	KindExec Kind = "exec"
	// KindSSH carries a reply, then the SSH protocol.
	KindSSH Kind = "ssh"
)

// Hello opens a connection. Every version must be able to read every other's,
// so fields are only ever added.
type Hello struct {
	Kind Kind `json:"kind"`
	// Build is set by a client that would take over from an older host.
	Build *Build `json:"build,omitempty"`

	Dir        string         `json:"dir"`
	Env        stream.Strings `json:"env"`
	ConfigFile string         `json:"configFile"`

	Exec    *Exec  `json:"exec,omitempty"`
	SSHHost string `json:"sshHost,omitempty"`
}

// Exec is the request of a KindExec connection. Args takes the place of the params' command.
type Exec struct {
	Params protocol.StartParams `json:"params"`
	Args   stream.Strings       `json:"args"`
	// Progress lets the host send messages of progress, as text, before its reply.
	Progress bool `json:"progress,omitempty"`
}

// Welcome answers a Hello.
type Welcome struct {
	Build Build `json:"build"`
	// Retiring says that the host is making way for the client's newer build.
	Retiring bool `json:"retiring,omitempty"`
}

// Build identifies a berth program.
type Build struct {
	Version string `json:"version"`
	// Time is when its file was written, in Unix nanoseconds.
	Time int64 `json:"time"`
}

// BuildOf identifies the program at executable.
func BuildOf(executable, version string) Build {
	build := Build{Version: version}
	if info, err := os.Stat(executable); err == nil {
		build.Time = info.ModTime().UnixNano()
	}
	return build
}

// Newer goes by version, and by time for builds of uncommitted source.
func (b Build) Newer(other Build) bool {
	exact := func(version string) bool { return semver.IsValid(version) && !strings.HasSuffix(version, "+dirty") }
	if exact(b.Version) && exact(other.Version) {
		return semver.Compare(b.Version, other.Version) > 0
	}
	return b.Time > other.Time
}
