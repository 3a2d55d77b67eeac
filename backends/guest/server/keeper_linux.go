package server

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// A keeper is a process that runs one command at a time as its subreaper, so
// that every descendant stays below it, whatever sessions they start. The guest
// sends one byte with the three standard descriptors, then a launch; the keeper
// answers with a launched and, if the command started, an ended.

type launch struct {
	Args     stream.Strings
	Env      stream.Strings
	Dir      string
	Login    bool
	Terminal bool
	// Log makes this the keeper's last command.
	Log string
}

type launched struct {
	Pid int
	// Failure says why there is no Pid, and Code is the exit code for that.
	Failure string
	Code    int
}

type ended struct {
	Status syscall.WaitStatus
	// Survivors says that descendants live on, so the keeper cannot be used again.
	Survivors bool
}

const keeperSocket = 3

func runKeeper() error {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("become a subreaper: %w", err)
	}
	catchSignals()
	unix.CloseOnExec(keeperSocket)
	conn := stream.New(os.NewFile(keeperSocket, "guest"))
	for {
		stdio, err := receiveStdio()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		var l launch
		if err := conn.Receive(&l); err != nil {
			return err
		}
		if l.Log != "" {
			return l.keepLog(stdio[0], func(started launched) error { return conn.Send(started) })
		}
		started := l.start(stdio)
		for _, fd := range stdio {
			_ = unix.Close(int(fd))
		}
		if err := conn.Send(started); err != nil {
			return err
		}
		if started.Pid != 0 {
			if err := conn.Send(awaitCommand(started.Pid)); err != nil {
				return err
			}
		}
	}
}

func receiveStdio() ([]uintptr, error) {
	control := make([]byte, unix.CmsgSpace(3*4))
	n, size, _, _, err := unix.Recvmsg(keeperSocket, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	switch {
	case errors.Is(err, unix.EINTR):
		return receiveStdio()
	case err != nil:
		return nil, err
	case n == 0:
		return nil, io.EOF
	}
	messages, err := unix.ParseSocketControlMessage(control[:size])
	if err != nil || len(messages) != 1 {
		return nil, errors.Join(err, errors.New("no descriptors came with the command"))
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil || len(fds) != 3 {
		return nil, errors.Join(err, errors.New("a command needs three descriptors"))
	}
	return []uintptr{uintptr(fds[0]), uintptr(fds[1]), uintptr(fds[2])}, nil
}

func (l launch) start(stdio []uintptr) launched {
	name := l.Args[0]
	if info, err := os.Stat(l.Dir); err != nil || !info.IsDir() {
		return launched{Code: 126, Failure: fmt.Sprintf("cannot run %s in %s: no such directory", name, l.Dir)}
	}
	path := l.find(name)
	if path == "" {
		return launched{Code: 127, Failure: name + ": command not found"}
	}
	if l.Login {
		l.Args[0] = "-" + filepath.Base(name)
	}
	attr := &syscall.ProcAttr{
		Dir: l.Dir, Env: l.Env, Files: stdio,
		Sys: &syscall.SysProcAttr{Setsid: true, Setctty: l.Terminal},
	}
	pid, err := syscall.ForkExec(path, l.Args, attr)
	if errors.Is(err, unix.ENOEXEC) {
		// As execvp does for a script without a #! line.
		pid, err = syscall.ForkExec("/bin/sh", append([]string{"sh", path}, l.Args[1:]...), attr)
	}
	switch {
	case errors.Is(err, unix.ENOENT):
		return launched{Code: 127, Failure: fmt.Sprintf("%s: %v", name, err)}
	case err != nil:
		return launched{Code: 126, Failure: fmt.Sprintf("%s: %v", name, err)}
	}
	return launched{Pid: pid}
}

// find searches the command's own PATH. A file that is not executable is the
// last resort, so that the failure names the true cause.
func (l launch) find(name string) string {
	if strings.Contains(name, "/") {
		return name
	}
	fallback := ""
	for _, dir := range filepath.SplitList(protocol.Env(l.Env).Get("PATH")) {
		if !filepath.IsAbs(dir) {
			dir = filepath.Join(l.Dir, dir)
		}
		path := filepath.Join(dir, name)
		if info, err := os.Stat(path); err == nil && !info.IsDir() {
			if info.Mode()&0o111 != 0 {
				return path
			}
			fallback = path
		}
	}
	return fallback
}

// awaitCommand reaps descendants until the command itself ends.
func awaitCommand(command int) ended {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, unix.WALL, nil)
		if pid == command || errors.Is(err, unix.ECHILD) {
			return ended{Status: status, Survivors: reapEnded()}
		}
	}
}
