package server

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest"
)

// relayPatience is how long a relay waits for a guest that is still starting.
const relayPatience = 10 * time.Second

func runRelay() error {
	reserveThreads(1, 2)
	conn, err := net.Dial("unix", containerSocket)
	for deadline := time.Now().Add(relayPatience); errors.Is(err, unix.ECONNREFUSED) && time.Now().Before(deadline); {
		time.Sleep(2 * time.Millisecond)
		conn, err = net.Dial("unix", containerSocket)
	}
	if err == nil {
		self := unix.UnixCredentials(&unix.Ucred{Pid: int32(os.Getpid()), Uid: uint32(os.Getuid()), Gid: uint32(os.Getgid())})
		_, _, err = conn.(*net.UnixConn).WriteMsgUnix([]byte{0}, self, nil)
	}
	if err != nil {
		return fmt.Errorf("reach the guest: %w", err)
	}
	// The end of either direction ends the connection.
	ended := make(chan error, 2)
	pour := func(dst io.Writer, src io.Reader) {
		_, err := io.CopyBuffer(struct{ io.Writer }{dst}, struct{ io.Reader }{src}, make([]byte, 128<<10))
		ended <- err
	}
	go pour(conn, os.Stdin)
	go pour(os.Stdout, conn)
	return <-ended
}

// isRelay reads the byte with which a relay says who it is. The kernel vouches for that, and gVisor's SO_PEERCRED does not.
func isRelay(conn net.Conn) bool {
	socket := conn.(*net.UnixConn)
	raw, err := socket.SyscallConn()
	if err != nil {
		return false
	}
	controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PASSCRED, 1) })
	if errors.Join(controlErr, err, conn.SetReadDeadline(time.Now().Add(relayPatience))) != nil {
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
