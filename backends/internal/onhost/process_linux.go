package onhost

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// process is a pidfd: a handle on a process, child or not, that outlasts its pid.
type process struct {
	*os.File
	fd int
}

func openProcess(pid int) (*process, error) {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if err != nil {
		return nil, err
	}
	return &process{os.NewFile(uintptr(fd), "pidfd"), fd}, nil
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

func (p *process) end(signal unix.Signal, patience time.Duration) error {
	if err := unix.PidfdSendSignal(p.fd, signal, nil, 0); err != nil && !errors.Is(err, unix.ESRCH) {
		return err
	}
	return p.await(time.Now().Add(patience))
}
