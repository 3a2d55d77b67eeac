package server

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/privilege"
)

const (
	// roleMovingIn gives up root, and becomes roleLodging, which has its listening socket as descriptor 3.
	roleMovingIn, roleLodging = "moving-in", "lodging"
	// lodgerPidFile is root's, since RoleEvict trusts it.
	lodgerPidFile = "/.berth-guest.pid"
)

// lodge has the roles for a container whose process 1 is not berth's.
func lodge(role string) error {
	var home unix.Stat_t
	if os.Args[0] != guest.Path || unix.Stat(guest.Home, &home) != nil {
		return errors.New("this role is for a sandbox")
	}
	// Only the sandbox's maker knows whose the host's files are inside.
	user := privilege.User{UID: int(home.Uid), GID: int(home.Gid)}
	switch role {
	case guest.RoleLodger:
		if err := startLodger(user); err != nil {
			return fmt.Errorf("start the guest: %w", err)
		}
		return become(privilege.User{UID: guest.RelayUID, GID: guest.RelayUID}, guest.RoleRelay)
	case guest.RoleEvict:
		return evict()
	case roleMovingIn:
		return become(user, roleLodging)
	}
	socket := os.NewFile(3, "listener")
	listener, err := net.FileListener(socket)
	if err := errors.Join(err, socket.Close(), unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)); err != nil {
		return err
	}
	return runInit(listener, isRelay)
}

// startLodger does nothing if a guest has the socket, so of two at once only one starts it.
func startLodger(user privilege.User) error {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: containerSocket})
	if errors.Is(err, unix.EADDRINUSE) {
		return nil
	} else if err != nil {
		return err
	}
	defer listener.Close()
	socket, err := listener.File()
	if err := errors.Join(err, prepareImage(guest.ContainerSetup{UID: user.UID, GID: user.GID})); err != nil {
		return err
	}
	defer socket.Close()
	// In a session of its own, it outlives the relay.
	cmd := exec.Command(guest.Path, guest.Verb, roleMovingIn)
	cmd.Dir, cmd.ExtraFiles, cmd.SysProcAttr = "/", []*os.File{socket}, &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	return os.WriteFile(lodgerPidFile, []byte(strconv.Itoa(cmd.Process.Pid)), 0o600)
}

func evict() error {
	isThere := func() bool {
		conn, err := net.Dial("unix", containerSocket)
		return err == nil && conn.Close() == nil
	}
	if !isThere() {
		return nil
	}
	text, err := os.ReadFile(lodgerPidFile)
	pid, parseErr := strconv.ParseUint(string(text), 10, 31)
	if err := errors.Join(err, parseErr); err != nil {
		return err
	}
	if err := unix.Kill(int(pid), unix.SignalNum(guest.StopSignal)); err != nil {
		return err
	}
	for deadline := time.Now().Add(2 * stopGrace); isThere() && time.Now().Before(deadline); {
		time.Sleep(20 * time.Millisecond)
	}
	return nil
}
