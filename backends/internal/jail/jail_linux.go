// Package jail runs a program as process 1 in namespaces and a root of its own,
// with a seccomp filter, no capabilities and no way to gain any. It needs no
// privileges and no other program, and it knows nothing of what it runs.
//
// Start runs berth again inside the new namespaces. That process calls Main,
// which builds the root, gives up its rights and execs the program.
package jail

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
)

// Verb is the argument with which a berth program must call Main.
const Verb = "__jail"

// ID is the uid and gid inside. It maps to the host's user, even if that is root.
const ID = 1000

// Config describes a jail. Besides what it lists, the root has only /proc and /dev.
type Config struct {
	// Scratch is a host directory over which the root is built, unseen by the host.
	Scratch  string
	Hostname string
	// Files are made in the root, by path.
	Files map[string]string
	Links []backends.Link
	Binds []Bind
	// Masks are paths to cover with something empty and read-only, if they exist.
	Masks []string
	// Args and Env are the program's; Args[0] is its path inside.
	Args []string
	Env  []string
}

// Bind shows a host path inside.
type Bind struct {
	backends.Mount
	// Optional binds are left out if their source has gone or become a link.
	Optional bool
}

// The descriptors that Start passes to Main. The first stays open for the program.
const (
	programFD = 3 + iota
	configFD
	failureFD
)

// Launch is how to start a jail.
type Launch struct {
	// Berth is the host path of a berth program.
	Berth string
	// Log takes the program's error output, and File is its descriptor 3.
	Log, File *os.File
	// Record is called with the host pid before the jail does anything. If it
	// fails, or the caller dies first, the jail ends.
	Record func(pid int) error
}

// Start returns once the program is running. The caller must reap the process,
// which is in a session of its own and does not end with the caller.
func Start(config Config, l Launch) (*os.Process, error) {
	configR, configW, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer configW.Close()
	failureR, failureW, err := os.Pipe()
	if err != nil {
		return nil, errors.Join(err, configR.Close())
	}
	defer failureR.Close()
	process, err := spawn(l, configR, failureW)
	if err != nil {
		return nil, explain(fmt.Errorf("create namespaces: %w", err), readSysctl)
	}
	if err = l.Record(process.Pid); err == nil {
		sendErr := json.NewEncoder(configW).Encode(config)
		// The pipe closes at the exec, or carries the reason why there was none.
		reason, readErr := io.ReadAll(failureR)
		if err = errors.Join(sendErr, readErr); len(reason) > 0 {
			err = explain(decodeFailure(reason), readSysctl)
		}
	}
	if err != nil {
		_ = process.Kill() // it has usually ended by itself
		_, _ = process.Wait()
		return nil, err
	}
	return process, nil
}

func spawn(l Launch, config, failure *os.File) (*os.Process, error) {
	defer config.Close()
	defer failure.Close()
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	isRoot := os.Geteuid() == 0
	return os.StartProcess(l.Berth, []string{l.Berth, Verb}, &os.ProcAttr{
		Dir:   "/",
		Env:   []string{},
		Files: []*os.File{null, null, l.Log, l.File, config, failure},
		Sys: &syscall.SysProcAttr{
			Setsid: true,
			Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET |
				unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP,
			UidMappings: []syscall.SysProcIDMap{{ContainerID: ID, HostID: os.Geteuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{ContainerID: ID, HostID: os.Getegid(), Size: 1}},
			// Only root can shed supplementary groups.
			GidMappingsEnableSetgroups: isRoot,
			Credential:                 &syscall.Credential{Uid: ID, Gid: ID, NoSetGroups: !isRoot},
			// A uid other than 0 would lose these at the exec.
			AmbientCaps: []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_SETPCAP, unix.CAP_SYS_RESOURCE},
		},
	})
}

// failure is an error of Main on its way to Start.
type failure struct {
	Message string
	// Denied is set if the new namespaces turned out to give no rights.
	Denied bool
}

func (f *failure) Error() string { return f.Message }

func decodeFailure(reason []byte) error {
	f := &failure{}
	if json.Unmarshal(reason, f) != nil {
		f.Message = string(reason)
	}
	return f
}
