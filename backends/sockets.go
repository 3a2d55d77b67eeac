package backends

import (
	"errors"
	"net"
	"os"
	"syscall"
)

// SocketPair returns a connection, and its other end for a program to be started with. The caller closes both.
func SocketPair() (ours *net.UnixConn, theirs *os.File, err error) {
	// Not every system can make them close-on-exec in one step.
	syscall.ForkLock.RLock()
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(pair[0])
		syscall.CloseOnExec(pair[1])
	}
	if syscall.ForkLock.RUnlock(); err != nil {
		return nil, nil, err
	}
	near, theirs := os.NewFile(uintptr(pair[0]), "ours"), os.NewFile(uintptr(pair[1]), "theirs")
	defer near.Close()
	conn, err := net.FileConn(near)
	if err != nil {
		return nil, nil, errors.Join(err, theirs.Close())
	}
	return conn.(*net.UnixConn), theirs, nil
}
