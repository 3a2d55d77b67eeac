// Package piped makes a connection of a program's input and output. It knows nothing of what they carry.
package piped

import (
	"cmp"
	"errors"
	"io"
	"net"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/berth/berth/backends"
)

// Error is that of a connection whose program has failed. Reason is the last line of its error output.
type Error struct{ Reason string }

func (e Error) Error() string { return e.Reason }

// Start starts cmd, which is ended when the connection is closed.
func Start(cmd *exec.Cmd) (*Conn, error) {
	ours, theirs, err := backends.SocketPair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	c := &Conn{UnixConn: ours, cmd: cmd, ended: make(chan struct{})}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = theirs, theirs, &c.said
	cmd.WaitDelay = exitTimeout // a daemon that it starts may keep the pipe
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(Error{err.Error()}, ours.Close())
	}
	go func() {
		_ = cmd.Wait() // explain reads its status
		close(c.ended)
	}()
	return c, nil
}

// exitTimeout is how long a program may take to exit once its output has ended.
const exitTimeout = time.Second

// Conn is a connection to a program's standard input and output.
type Conn struct {
	*net.UnixConn
	cmd   *exec.Cmd
	said  lastLine
	ended chan struct{}
	// failure is set once a read or a write has found that the program failed.
	failure atomic.Pointer[Error]
}

// Failure is the Error that has ended the connection, or nil.
func (c *Conn) Failure() error {
	if failure := c.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.UnixConn.Read(p)
	return n, c.explain(err)
}

func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.UnixConn.Write(p)
	return n, c.explain(err)
}

func (c *Conn) explain(err error) error {
	if !errors.Is(err, io.EOF) && !errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, syscall.EPIPE) {
		return err
	}
	select {
	case <-c.ended:
		if !c.cmd.ProcessState.Success() {
			c.failure.Store(&Error{cmp.Or(c.said.String(), filepath.Base(c.cmd.Path)+": "+c.cmd.ProcessState.String())})
			return c.Failure()
		}
	case <-time.After(2 * exitTimeout):
	}
	return err
}

// Close also ends the program.
func (c *Conn) Close() error {
	_ = c.cmd.Process.Signal(syscall.SIGTERM) // it may have ended
	return c.UnixConn.Close()
}

// lastLine keeps the end of what is written to it.
type lastLine struct{ text []byte }

func (l *lastLine) Write(p []byte) (int, error) {
	l.text = append(l.text, p...)
	l.text = l.text[max(0, len(l.text)-1024):]
	return len(p), nil
}

func (l *lastLine) String() string {
	text := strings.TrimSpace(string(l.text))
	return text[strings.LastIndexByte(text, '\n')+1:]
}
