package server

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
)

const (
	// Starting a keeper costs several times what a small command does, so a few
	// are kept for a while after use.
	maxIdleKeepers = 3
	keeperIdleTime = 30 * time.Second
)

// keeper is the guest's handle on a keeper process.
type keeper struct {
	process *os.Process
	socket  *net.UnixConn
	conn    *stream.Conn
	expiry  *time.Timer // runs while the keeper is idle
}

func startKeeper() (*keeper, error) {
	socket, theirs, err := backends.SocketPair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	defer null.Close()
	process, err := os.StartProcess(guest.Path, []string{guest.Path, guest.Verb, roleKeeper}, &os.ProcAttr{
		Dir: "/", Env: []string{"GOMAXPROCS=1"}, Files: []*os.File{null, null, null, theirs},
		Sys: &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	return &keeper{process: process, socket: socket, conn: stream.New(socket)}, nil
}

// launch puts stdio into blocking mode, as programs expect it.
func (k *keeper) launch(l launch, stdio [3]*os.File) (launched, error) {
	var started launched
	rights := unix.UnixRights(int(stdio[0].Fd()), int(stdio[1].Fd()), int(stdio[2].Fd()))
	if _, _, err := k.socket.WriteMsgUnix([]byte{0}, rights, nil); err != nil {
		return started, errKeeperGone
	}
	err := k.conn.Send(l)
	if err == nil {
		err = k.conn.Receive(&started)
	}
	switch {
	case errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET):
		return started, errKeeperGone
	case errors.Is(err, io.ErrUnexpectedEOF):
		// It had read the launch, so the command may have run, and be what killed it.
		return launched{Code: 128 + int(unix.SIGKILL), Failure: "the command was killed as it started"}, nil
	}
	return started, err
}

// errKeeperGone says that a keeper ended before it had read a launch.
var errKeeperGone = errors.New("the keeper process has ended")

// dismiss ends the keeper. What lives below it passes to process 1.
func (k *keeper) dismiss() {
	_ = k.process.Kill() // it may have ended already
	k.release()
}

// release leaves the keeper to end by itself.
func (k *keeper) release() {
	_ = k.process.Release()
	_ = k.socket.Close()
}

type keeperPool struct {
	warming sync.Once

	mu     sync.Mutex
	idle   []*keeper
	closed bool
}

// launch runs l under a keeper, which the caller must put back or dismiss.
func (p *keeperPool) launch(l launch, stdio [3]*os.File) (*keeper, launched, error) {
	for {
		k := p.take()
		used := k != nil
		var started launched
		var err error
		if !used {
			k, err = startKeeper()
		}
		if err == nil {
			if started, err = k.launch(l, stdio); err == nil {
				return k, started, nil
			}
			k.dismiss()
		}
		// Anything in the sandbox may have killed an idle keeper.
		if !used || !errors.Is(err, errKeeperGone) {
			return nil, started, fmt.Errorf("start a process in the sandbox, which may be at its pid or memory limit: %w", err)
		}
	}
}

// warm starts the first keeper ahead of the first command.
func (p *keeperPool) warm() {
	p.warming.Do(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		// The first command reports a failure.
		if k, err := startKeeper(); err == nil {
			p.keep(k)
		}
	})
}

func (p *keeperPool) take() *keeper {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == 0 {
		return nil
	}
	k := p.idle[len(p.idle)-1]
	p.idle = p.idle[:len(p.idle)-1]
	k.expiry.Stop()
	return k
}

func (p *keeperPool) put(k *keeper) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.keep(k)
}

// keep needs mu.
func (p *keeperPool) keep(k *keeper) {
	if p.closed || len(p.idle) == maxIdleKeepers {
		k.dismiss()
		return
	}
	p.idle = append(p.idle, k)
	k.expiry = time.AfterFunc(keeperIdleTime, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if i := slices.Index(p.idle, k); i >= 0 {
			p.idle = slices.Delete(p.idle, i, i+1)
			k.dismiss()
		}
	})
}

func (p *keeperPool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, k := range p.idle {
		k.dismiss()
	}
	p.idle, p.closed = nil, true
}
