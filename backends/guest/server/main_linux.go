package server

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/internal/boot"
	"github.com/berth/berth/backends/guest/internal/environ"
	"github.com/berth/berth/backends/guest/internal/githelper"
	"github.com/berth/berth/backends/guest/internal/mirror"
	"github.com/berth/berth/backends/guest/internal/ports"
	"github.com/berth/berth/backends/guest/internal/process"
	"github.com/berth/berth/backends/guest/internal/terminal"
	"github.com/berth/berth/backends/internal/jail"
	"github.com/berth/berth/backends/internal/oom"
	"github.com/berth/berth/backends/internal/privilege"
)

// roleResident is guest.RoleContainer once it has given up root.
const roleResident = "resident"

// oomScores are those of the roles that all other processes of a sandbox descend from.
var oomScores = map[string]int{guest.RoleInit: oom.Guest, guest.RoleContainer: oom.Guest, process.RoleSubreaper: oom.Command}

// Main runs the guest in the role that args name.
func Main(args []string) error {
	if len(args) == 0 {
		return errors.New("the guest needs a role")
	}
	// This comes first, since the next step takes the process's own files in /proc from it. Not every runtime keeps a score.
	if score, set := oomScores[args[0]]; set {
		_ = oom.Raise("self", score)
	}
	// The sandbox's processes have the same uid, and could otherwise read this
	// one's memory and descriptors.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fmt.Errorf("protect the guest's memory: %w", err)
	}
	role, args := args[0], args[1:]
	if (role == guest.RoleInit || role == guest.RoleContainer || role == roleResident) && os.Getpid() != 1 {
		return errors.New("this role is for process 1 of a sandbox")
	}
	switch role {
	case guest.RoleInit:
		listener, err := backends.InheritedListener()
		if err != nil {
			return err
		}
		return runInit(listener, func(net.Conn) bool { return true }, args)
	case guest.RoleContainer, guest.RolePrepare:
		setup, err := boot.Prepare(args)
		if err != nil || role == guest.RolePrepare {
			return err
		}
		return boot.Become(privilege.User{UID: setup.UID, GID: setup.GID}, roleResident, setup.Args...)
	case roleResident:
		listener, err := net.Listen("unix", boot.Socket)
		if err != nil {
			return err
		}
		return runInit(listener, boot.IsRelay, args)
	case guest.RoleStartDaemon, guest.RoleStopDaemon, boot.RoleDaemonSetup, boot.RoleDaemon:
		return runDaemonRole(role)
	case guest.RoleRelay:
		return boot.Relay()
	case guest.RoleOnce:
		return runOnce(args)
	case guest.RoleCover:
		return jail.CoverMain(args)
	case guest.RoleJoin:
		return jail.JoinMain(args)
	case guest.RoleConnect:
		return githelper.Connect(args)
	case guest.RoleCredential:
		return githelper.Credential(args)
	case guest.RoleGH:
		return githelper.GH(args)
	case guest.RoleReport:
		return terminal.Report(args)
	case guest.RoleMirror:
		return mirror.Main()
	case environ.RoleRestore:
		return environ.Restore(args)
	case process.RoleSubreaper:
		return process.RunSubreaper()
	default:
		return fmt.Errorf("the guest has no role %q", role)
	}
}

// runDaemonRole has the roles for a container whose process 1 is not berth's.
func runDaemonRole(role string) error {
	user, err := boot.DaemonUser()
	if err != nil {
		return err
	}
	switch role {
	case guest.RoleStartDaemon:
		if err := boot.StartDaemon(user); err != nil {
			return fmt.Errorf("start the guest: %w", err)
		}
		return boot.Become(privilege.User{UID: guest.RelayUID, GID: guest.RelayUID}, guest.RoleRelay)
	case guest.RoleStopDaemon:
		return boot.StopDaemon()
	case boot.RoleDaemonSetup:
		return boot.Become(user, boot.RoleDaemon)
	}
	listener, err := backends.InheritedListener()
	if err := errors.Join(err, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)); err != nil {
		return err
	}
	return runInit(listener, boot.IsRelay, nil)
}

func runOnce(args []string) error {
	s, err := newServer(args)
	if err != nil {
		return err
	}
	defer s.processes.Close()
	process.CatchSignals()
	go process.ReapChildren(nil)
	return s.serve(boot.Stdio)
}

// runInit serves every admitted connection until guest.StopSignal arrives.
func runInit(listener net.Listener, admit func(net.Conn) bool, args []string) error {
	s, err := newServer(args)
	if err != nil {
		return err
	}
	boot.ReserveThreads(2, 6)
	process.CatchSignals()
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, unix.SignalNum(guest.StopSignal))
	childless := make(chan struct{}, 1)
	go process.ReapChildren(childless)

	go ports.AcceptAll(listener, func(conn net.Conn) {
		if !admit(conn) {
			_ = conn.Close()
			return
		}
		// The host learns of a failure from the end of its connection.
		_ = s.serve(conn)
	})

	<-stop
	s.jobs.Stopping.Store(true)
	s.processes.Close()
	// Paused processes get no time to end in good order, in which they could use what a guard has left open.
	if s.guards.Paused() {
		process.KillAll()
		return nil
	}
	deadline := time.After(process.StopGrace)
	if !process.EndAll(childless, deadline) {
		return nil
	}
	// The host is still to be sent the exit status of each attached command.
	select {
	case <-s.commands.idle():
	case <-deadline:
	}
	return nil
}
