package server

import (
	"errors"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest"
)

const (
	// stopGrace is how long processes get to end when the sandbox stops.
	stopGrace = 3 * time.Second
	// acceptPause spaces out retries while descriptors have run out.
	acceptPause = 50 * time.Millisecond
)

// runInit serves every admitted connection until guest.StopSignal arrives.
func runInit(listener net.Listener, admit func(net.Conn) bool) error {
	reserveThreads(2, 6)
	catchSignals()
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, unix.SignalNum(guest.StopSignal))
	childless := make(chan struct{}, 1)
	go reapChildren(childless)

	s := newServer()
	go acceptAll(listener, func(conn net.Conn) {
		if !admit(conn) {
			_ = conn.Close()
			return
		}
		// The host learns of a failure from the end of its connection.
		_ = s.serve(conn)
	})

	<-stop
	s.keepers.close()
	// These fail only if there is nobody to signal.
	if os.Getpid() == 1 {
		_ = unix.Kill(-1, unix.SIGTERM)
	} else {
		killRound(os.Getpid(), unix.SIGTERM)
	}
	for _, p := range ownProcesses() {
		// An interactive shell ignores SIGTERM.
		if p.leadsTerminal {
			_ = unix.Kill(p.pid, unix.SIGHUP)
		}
	}
	deadline := time.After(stopGrace)
	for hasChildren() {
		select {
		case <-childless:
		case <-deadline:
			return nil
		}
	}
	select {
	case <-s.commands.idle():
	case <-deadline:
	}
	return nil
}

// acceptAll hands each connection to its own goroutine until the listener is closed.
func acceptAll(listener net.Listener, handle func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(acceptPause)
		default:
			go handle(conn)
		}
	}
}

// catchSignals makes fatal signals harmless. They are caught and not ignored,
// because children inherit an ignored signal.
func catchSignals() {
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

// reapChildren collects keepers and orphans for as long as the process lives,
// and nudges childless whenever none is left. Nothing else in a guest may wait
// for a child: keepers report on commands over their sockets.
func reapChildren(childless chan<- struct{}) {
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

func hasChildren() bool {
	var info unix.Siginfo
	err := unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT|unix.WALL, nil)
	return !errors.Is(err, unix.ECHILD)
}
