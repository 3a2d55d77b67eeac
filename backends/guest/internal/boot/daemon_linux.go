package boot

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/internal/process"
	"github.com/berth/berth/backends/internal/privilege"
)

// Where process 1 is not berth's, the guest runs beside it as a daemon. A relay starts it as RoleDaemonSetup, which gives
// up root and becomes RoleDaemon. Both have the listening socket as descriptor 3.
const (
	RoleDaemonSetup = "moving-in"
	RoleDaemon      = "lodging"
)

// daemonPidFile belongs to root, since StopDaemon trusts it.
const daemonPidFile = "/.berth-guest.pid"

// DaemonUser returns the owner of the home. Only the program that made the sandbox knows whose the host's files are in it.
func DaemonUser() (privilege.User, error) {
	var home unix.Stat_t
	if os.Args[0] != guest.Path || unix.Stat(guest.Home, &home) != nil {
		return privilege.User{}, errors.New("this role is for a sandbox")
	}
	return privilege.User{UID: int(home.Uid), GID: int(home.Gid)}, nil
}

// StartDaemon does nothing if a guest has the socket, so of two at once only one starts it.
func StartDaemon(user privilege.User) error {
	socket, err := backends.ListenFile(Socket)
	if errors.Is(err, unix.EADDRINUSE) {
		return nil
	} else if err != nil {
		return err
	}
	defer socket.Close()
	if err := prepareImage(guest.ContainerSetup{UID: user.UID, GID: user.GID}); err != nil {
		return err
	}
	// In a session of its own, it outlives the relay.
	cmd := exec.Command(guest.Path, guest.Verb, RoleDaemonSetup)
	cmd.Dir, cmd.ExtraFiles, cmd.SysProcAttr = "/", []*os.File{socket}, &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	return os.WriteFile(daemonPidFile, []byte(strconv.Itoa(cmd.Process.Pid)), 0o600)
}

// StopDaemon stops the guest that StartDaemon has started, if there is one, and waits for it.
func StopDaemon() error {
	isThere := func() bool {
		conn, err := net.Dial("unix", Socket)
		return err == nil && conn.Close() == nil
	}
	if !isThere() {
		return nil
	}
	text, err := os.ReadFile(daemonPidFile)
	pid, parseErr := strconv.ParseUint(string(text), 10, 31)
	if err := errors.Join(err, parseErr); err != nil {
		return err
	}
	if err := unix.Kill(int(pid), unix.SignalNum(guest.StopSignal)); err != nil {
		return err
	}
	for deadline := time.Now().Add(2 * process.StopGrace); isThere() && time.Now().Before(deadline); {
		time.Sleep(20 * time.Millisecond)
	}
	return nil
}
