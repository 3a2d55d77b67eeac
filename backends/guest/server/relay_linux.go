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

func isRelay(conn net.Conn) bool {
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return false
	}
	var peer *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) {
		peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	return controlErr == nil && err == nil && peer.Uid == guest.RelayUID
}
