package server

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest"
)

// Roles that only the guest itself starts.
const (
	roleKeeper = "keeper"
	// roleResident is guest.RoleContainer once it has given up root.
	roleResident = "resident"
)

// containerSocket is abstract, so it needs no writable directory in the image.
const containerSocket = "@berth-guest"

// Main runs the guest in the role that args name.
func Main(args []string) error {
	if len(args) == 0 {
		return errors.New("the guest needs a role")
	}
	// The sandbox's processes have the same uid, and could otherwise read this
	// one's memory and descriptors.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fmt.Errorf("protect the guest's memory: %w", err)
	}
	if (args[0] == guest.RoleInit || args[0] == roleResident) && os.Getpid() != 1 {
		return errors.New("this role is for process 1 of a sandbox")
	}
	switch args[0] {
	case guest.RoleInit:
		socket := os.NewFile(3, "listener")
		listener, err := net.FileListener(socket)
		if err := errors.Join(err, socket.Close()); err != nil {
			return err
		}
		return runInit(listener, func(net.Conn) bool { return true })
	case guest.RoleContainer:
		return enterContainer(args[1:])
	case guest.RolePrepare:
		_, err := prepareFor(args[1:])
		return err
	case roleResident:
		listener, err := net.Listen("unix", containerSocket)
		if err != nil {
			return err
		}
		return runInit(listener, isRelay)
	case guest.RoleLodger, guest.RoleEvict, roleMovingIn, roleLodging:
		return lodge(args[0])
	case guest.RoleRelay:
		return runRelay()
	case guest.RoleOnce:
		return runOnce()
	case guest.RoleConnect:
		return runConnect(args[1:])
	case guest.RoleCredential:
		return runCredential(args[1:])
	case guest.RoleGH:
		return runGH(args[1:])
	case roleKeeper:
		return runKeeper()
	default:
		return fmt.Errorf("the guest has no role %q", args[0])
	}
}

func runOnce() error {
	s := newServer()
	catchSignals()
	go reapChildren(nil)
	err := s.serve(struct {
		io.Reader
		io.WriteCloser
	}{os.Stdin, os.Stdout})
	s.keepers.close()
	return err
}

// reserveThreads starts n threads and leaves them idle. The Go runtime dies if
// it cannot start a thread, which is what a fork flood under a pid limit brings about.
func reserveThreads(procs, n int) {
	runtime.GOMAXPROCS(procs)
	var locked sync.WaitGroup
	release := make(chan struct{})
	for range n {
		locked.Add(1)
		go func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			<-release
		}()
	}
	locked.Wait()
	close(release)
}
