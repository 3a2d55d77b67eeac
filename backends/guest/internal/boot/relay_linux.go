package boot

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
)

// Socket is where a guest in a container listens. It is abstract, so it needs no writable directory in the image.
const Socket = "@berth-guest"

// Stdio is this program's standard input and output as one stream.
var Stdio = struct {
	io.Reader
	io.WriteCloser
}{os.Stdin, os.Stdout}

// relayTimeout is how long a relay waits for a guest that is still starting.
const relayTimeout = 10 * time.Second

// Relay joins its standard streams to the guest at Socket.
func Relay() error {
	ReserveThreads(1, 2)
	conn, err := net.Dial("unix", Socket)
	for deadline := time.Now().Add(relayTimeout); errors.Is(err, unix.ECONNREFUSED) && time.Now().Before(deadline); {
		time.Sleep(2 * time.Millisecond)
		conn, err = net.Dial("unix", Socket)
	}
	if err == nil {
		self := unix.UnixCredentials(&unix.Ucred{Pid: int32(os.Getpid()), Uid: uint32(os.Getuid()), Gid: uint32(os.Getgid())})
		_, _, err = conn.(*net.UnixConn).WriteMsgUnix([]byte{0}, self, nil)
	}
	if err != nil {
		return fmt.Errorf("reach the guest: %w", err)
	}
	return stream.Join(conn, Stdio)
}

// IsRelay reads the byte with which a relay says who it is. The kernel vouches for that, and gVisor's SO_PEERCRED does not.
func IsRelay(conn net.Conn) bool {
	socket := conn.(*net.UnixConn)
	raw, err := socket.SyscallConn()
	if err != nil {
		return false
	}
	controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PASSCRED, 1) })
	if errors.Join(controlErr, err, conn.SetReadDeadline(time.Now().Add(relayTimeout))) != nil {
		return false
	}
	// There is no room for descriptors, so the kernel closes any that were sent.
	control := make([]byte, unix.CmsgSpace(unix.SizeofUcred))
	_, length, _, _, err := socket.ReadMsgUnix(make([]byte, 1), control)
	messages, parseErr := unix.ParseSocketControlMessage(control[:length])
	if errors.Join(err, parseErr, conn.SetReadDeadline(time.Time{})) != nil || len(messages) != 1 {
		return false
	}
	peer, err := unix.ParseUnixCredentials(&messages[0])
	return err == nil && peer.Uid == guest.RelayUID
}

// ReserveThreads starts n threads and leaves them idle. The Go runtime dies if
// it cannot start a thread, which is what a fork flood under a pid limit brings about.
func ReserveThreads(procs, n int) {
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
