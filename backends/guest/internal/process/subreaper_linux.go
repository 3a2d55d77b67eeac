package process

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// RoleSubreaper is the role in which the guest program must call RunSubreaper.
const RoleSubreaper = "keeper"

// A subreaper is a process that runs one command at a time and adopts its orphans, so
// that every descendant stays below it, whatever sessions they start. The guest
// sends one byte with the three standard descriptors, then a launch; the subreaper
// answers with a launched and, if the command started, an ended.

type launch struct {
	Args     stream.Strings
	Env      stream.Strings
	Dir      string
	Login    bool
	Terminal bool
	// Log makes this the subreaper's last command.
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
	// Survivors says that descendants live on, so the subreaper cannot be used again.
	Survivors bool
}

const subreaperSocket = 3

// RunSubreaper serves the guest that started this process, until that closes its socket.
func RunSubreaper() error {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("become a subreaper: %w", err)
	}
	CatchSignals()
	unix.CloseOnExec(subreaperSocket)
	conn := stream.New(os.NewFile(subreaperSocket, "guest"))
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
	n, size, _, _, err := unix.Recvmsg(subreaperSocket, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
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
	path := LookPath(name, l.Dir, protocol.Env(l.Env))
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

// LookPath searches the command's own PATH. A file that is not executable is the
// last resort, so that the failure names the true cause.
func LookPath(name, workDir string, env protocol.Env) string {
	if strings.Contains(name, "/") {
		return name
	}
	fallback := ""
	for _, dir := range filepath.SplitList(env.Get("PATH")) {
		if !filepath.IsAbs(dir) {
			dir = filepath.Join(workDir, dir)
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

// CatchSignals makes fatal signals harmless. They are caught and not ignored,
// because children inherit an ignored signal.
func CatchSignals() {
	signal.Notify(make(chan os.Signal, 1),
		unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGILL, unix.SIGTRAP, unix.SIGABRT, unix.SIGBUS,
		unix.SIGFPE, unix.SIGSEGV, unix.SIGPIPE, unix.SIGTERM, unix.SIGSTKFLT, unix.SIGSYS,
		unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU)
	// Go leaves these two to the C library, and whatever make starts has them ignored.
	var byDefault [4]uint64
	for _, reserved := range []uintptr{32, 34} {
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, reserved, uintptr(unsafe.Pointer(&byDefault)), 0, 8, 0, 0)
	}
}

// ReapChildren collects subreapers and orphans for as long as the process lives,
// and nudges childless whenever none is left. Nothing else in a guest may wait
// for a child: subreapers report on commands over their sockets.
func ReapChildren(childless chan<- struct{}) {
	died := make(chan os.Signal, 1)
	signal.Notify(died, unix.SIGCHLD)
	for range died {
		if !reapEnded() {
			select {
			case childless <- struct{}{}:
			default:
			}
		}
	}
}

// reapEnded collects the children that have ended, and reports whether others are left.
func reapEnded() bool {
	for {
		pid, err := syscall.Wait4(-1, nil, unix.WNOHANG|unix.WALL, nil)
		if pid <= 0 && !errors.Is(err, unix.EINTR) {
			return err == nil
		}
	}
}

// HasChildren reports whether the guest has a child, running or not yet collected.
func HasChildren() bool {
	var info unix.Siginfo
	err := unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT|unix.WALL, nil)
	return !errors.Is(err, unix.ECHILD)
}
