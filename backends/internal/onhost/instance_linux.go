package onhost

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/cgroup"
	"github.com/berth/berth/backends/internal/jail"
)

const killTimeout = 30 * time.Second

// Instance is the directory of an instance. A jail sees only what is mounted of it.
type Instance string

// Path returns the path of a file in the directory.
func (in Instance) Path(name string) string { return filepath.Join(string(in), name) }

// Scratch is the directory over which the jail's root is built. Without it the instance is missing.
func (in Instance) Scratch() string { return in.Path("root") }

// Log has the error output of the jail's process 1, since its last start.
func (in Instance) Log() string { return in.Path("guest.log") }

// Start runs berth with args in a jail. It gets the socket that Dial reaches as descriptor 3.
// complete is as in jail.Launch. It and groups may be nil.
func (in Instance) Start(
	ctx context.Context, berth string, config jail.Config, complete func(*jail.Config) error, groups *cgroup.Plan, args ...string,
) error {
	if err := in.removeCgroups(); err != nil {
		return err
	}
	socket, err := in.listen()
	if err != nil {
		return fmt.Errorf("make the guest's socket: %w", err)
	}
	defer socket.Close()
	log, err := os.Create(in.Log())
	if err != nil {
		return err
	}
	defer log.Close()
	launch := jail.Launch{Berth: berth, Log: log, File: socket, Record: in.record}
	launch.Complete = func(config *jail.Config) (err error) {
		if complete != nil {
			err = complete(config)
		}
		*config = withProgram(berth, *config, in.Scratch(), args)
		return err
	}
	if groups != nil {
		launch.Confine = func(pid int) ([]backends.Mount, error) { return in.joinCgroups(ctx, groups, pid) }
	}
	process, err := jail.Start(config, launch)
	if err != nil {
		return errors.Join(err, in.removeCgroups())
	}
	// This ends with the sandbox or the host. Waiting on a pidfd first holds no thread.
	go func() {
		if handle, err := openProcess(process.Pid); err == nil {
			_ = handle.await(time.Time{})
			_ = handle.Close()
		}
		_, _ = process.Wait()
		_ = in.removeCgroups() // the next stop or start tries again, and reports a failure
	}()
	return nil
}

// withSocket gives use a name for the guest's socket that is short however long the directory's is.
func (in Instance) withSocket(use func(path string) error) error {
	dir, err := os.Open(string(in))
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(fmt.Sprintf("/proc/self/fd/%d/guest.sock", dir.Fd()))
}

func (in Instance) listen() (socket *os.File, err error) {
	err = in.withSocket(func(path string) error {
		_ = os.Remove(path) // if it is still there, listening fails
		socket, err = backends.ListenFile(path)
		return err
	})
	return socket, err
}

// Dial reaches the socket of a running instance.
func (in Instance) Dial(ctx context.Context) (conn net.Conn, err error) {
	err = in.withSocket(func(path string) error {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", path)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("reach the sandbox's guest: %w", err)
	}
	return conn, nil
}

// identify describes a process in a way that no later one with its pid can match.
func identify(pid int) ([]byte, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, err
	}
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return nil, err
	}
	const startTime = 19 // counted from the field after the program's name
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) <= startTime {
		return nil, unix.ESRCH
	}
	return fmt.Appendf(nil, "%d %s %s", pid, fields[startTime], boot), nil
}

// record needs no atomic write: a partial one matches no process, and then the jail never went ahead.
func (in Instance) record(pid int) error {
	identity, err := identify(pid)
	if err != nil {
		return err
	}
	return os.WriteFile(in.Path("process"), identity, 0o600)
}

// process returns the instance's process 1, or nil if that is not running.
func (in Instance) process() (*process, error) {
	gone := func(err error) error {
		// EINVAL is the answer for a pid that now names a thread.
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) {
			return nil
		}
		return err
	}
	recorded, err := os.ReadFile(in.Path("process"))
	var pid int
	if n, _ := fmt.Sscan(string(recorded), &pid); err != nil || n == 0 {
		return nil, gone(err)
	}
	p, err := openProcess(pid)
	if err != nil {
		return nil, gone(err)
	}
	if identity, err := identify(pid); err != nil || !bytes.Equal(identity, recorded) || p.ended() {
		return nil, errors.Join(gone(err), p.Close())
	}
	return p, nil
}

var errStopped = errors.New("the sandbox has stopped")

func (in Instance) namespaces() (jail.Namespaces, error) {
	p, err := in.process()
	if p == nil {
		return jail.Namespaces{}, cmp.Or(err, errStopped)
	}
	defer p.Close()
	namespaces, err := jail.OpenNamespaces(p.pid)
	// Once the process has ended, its pid may be another's.
	if err == nil && p.ended() {
		return jail.Namespaces{}, errors.Join(errStopped, namespaces.Close())
	}
	return namespaces, err
}

// Stop ends the instance's processes, and removes its cgroups.
func (in Instance) Stop(grace time.Duration) error {
	if err := in.endProcesses(grace); err != nil {
		return err
	}
	return in.removeCgroups()
}

// endProcesses ends process 1, and kills it after grace. The kernel reports that only when the rest of its namespace is dead.
func (in Instance) endProcesses(grace time.Duration) error {
	p, err := in.process()
	if p == nil {
		return err
	}
	defer p.Close()
	if grace > 0 && p.end(unix.SignalNum(guest.StopSignal), grace) == nil {
		return nil
	}
	if err := p.end(unix.SIGKILL, killTimeout); err != nil {
		return fmt.Errorf("end the sandbox's processes: %w", err)
	}
	return nil
}

// process is a pidfd: a handle on a process, child or not, that outlasts its pid.
type process struct {
	*os.File
	fd, pid int
}

func openProcess(pid int) (*process, error) {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if err != nil {
		return nil, err
	}
	return &process{os.NewFile(uintptr(fd), "pidfd"), fd, pid}, nil
}

func (p *process) ended() bool {
	n, err := unix.Poll([]unix.PollFd{{Fd: int32(p.fd), Events: unix.POLLIN}}, 0)
	if errors.Is(err, unix.EINTR) {
		return p.ended()
	}
	return n > 0
}

func (p *process) await(deadline time.Time) error {
	raw, err := p.SyscallConn()
	if err := errors.Join(err, p.SetReadDeadline(deadline)); err != nil {
		return err
	}
	return raw.Read(func(uintptr) bool { return p.ended() })
}

func (p *process) end(signal unix.Signal, timeout time.Duration) error {
	if err := unix.PidfdSendSignal(p.fd, signal, nil, 0); err != nil && !errors.Is(err, unix.ESRCH) {
		return err
	}
	return p.await(time.Now().Add(timeout))
}
