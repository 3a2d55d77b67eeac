package jail

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/internal/privilege"
)

// Main is the inside of Start. It returns only if it fails.
func Main() error {
	if os.Getpid() != 1 {
		return errors.New("this command is for berth's own use")
	}
	// Capabilities and filters belong to a thread, and this one does the exec.
	runtime.LockOSThread()
	err := enter()
	f := &failure{}
	errors.As(err, &f)
	reason := failure{Message: err.Error(), Denied: f.Denied}
	return errors.Join(err, json.NewEncoder(os.NewFile(failureFD, "failure")).Encode(reason))
}

func enter() error {
	var config Config
	if err := json.NewDecoder(os.NewFile(configFD, "config")).Decode(&config); err != nil {
		return fmt.Errorf("read the jail's config: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return &failure{Message: "use the new mount namespace: " + err.Error(), Denied: true}
	}
	unix.Umask(0o022)
	if err := unix.Sethostname([]byte(config.Hostname)); err != nil {
		return fmt.Errorf("set the host name: %w", err)
	}
	if err := RaiseLoopback(); err != nil {
		return fmt.Errorf("bring up loopback: %w", err)
	}
	if err := buildRoot(config); err != nil {
		return err
	}
	// The host may have inherited descriptors from an editor or a shell.
	if err := unix.CloseRange(programFD+1, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return fmt.Errorf("close inherited descriptors: %w", err)
	}
	if err := privilege.Drop(nil, config.kept()...); err != nil {
		return err
	}
	if err := loadFilter(config.FileServer); err != nil {
		return fmt.Errorf("load the seccomp filter: %w", err)
	}
	return fmt.Errorf("run %s: %w", config.Args[0], syscall.Exec(config.Args[0], config.Args, config.Env))
}

// RaiseLoopback brings up the loopback of the present network namespace.
func RaiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	req, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	req.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, req)
}
