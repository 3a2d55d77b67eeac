package cli

import (
	"io"
	"syscall"

	"golang.org/x/sys/unix"
)

// end is a pipe or a socket.
type end interface {
	io.ReadWriter
	syscall.Conn
}

// copyPipe copies until either end closes. Between a pipe and a socket the kernel moves the bytes itself.
func copyPipe(dst, src end) {
	const size = 1 << 20
	var fds [2]int
	for i, e := range []end{src, dst} {
		if raw, err := e.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { fds[i] = int(fd) })
		}
		// Each of these fails for the other kind, and it works without them.
		_, _ = unix.FcntlInt(uintptr(fds[i]), unix.F_SETPIPE_SZ, size)
		_ = unix.SetsockoptInt(fds[i], unix.SOL_SOCKET, unix.SO_SNDBUF, size)
	}
	for {
		switch n, err := unix.Splice(fds[0], nil, fds[1], nil, size, 0); {
		case err == unix.EAGAIN:
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fds[0]), Events: unix.POLLIN}}, -1)
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fds[1]), Events: unix.POLLOUT}}, -1)
		case err == unix.EINVAL:
			_, _ = io.Copy(dst, src)
			return
		case err != unix.EINTR && n <= 0:
			return
		}
	}
}
