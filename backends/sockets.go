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
	syscall.ForkLock.RUnlock()
	if err != nil {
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

// ListenFile returns a listening Unix socket for a program to be started with. Its file stays when the socket is closed.
func ListenFile(path string) (*os.File, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	defer listener.Close()
	return listener.File()
}

// InheritedListener takes over the listening socket that this program was started with, as descriptor 3.
func InheritedListener() (net.Listener, error) {
	socket := os.NewFile(3, "listener")
	defer socket.Close()
	return net.FileListener(socket)
}
