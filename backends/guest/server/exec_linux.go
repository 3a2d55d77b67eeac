package server

import (
	"cmp"
	"fmt"
	"io"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// outputGrace is how long after a command's end its output is still passed on,
// if a background process holds it open: long enough for a `tee` to finish.
const outputGrace = 200 * time.Millisecond

func (c *connection) exec(conn *stream.Conn, cmd *wire.Command) {
	defer c.commands.begin()()
	if cmd != nil && cmd.Hold != "" {
		c.view(conn, cmd)
		return
	}
	p, started, err := c.launch(cmd)
	_ = conn.Reply(nil, err)
	switch {
	case err != nil:
	case started.Pid == 0:
		replyUnstarted(conn, started)
	case cmd.Detach:
		if cmd.Log == "" {
			p.keeper.dismiss()
		} else {
			p.keeper.release()
		}
		_ = conn.Reply(protocol.ExitStatus{}, nil)
	default:
		p.attend(conn, &c.keepers, cmd.AwaitOutput)
	}
}

func replyUnstarted(conn *stream.Conn, started launched) {
	_, _ = fmt.Fprintf(conn.Stderr(), "berth: %s\n", started.Failure)
	_ = conn.Reply(protocol.ExitStatus{ExitCode: started.Code}, nil)
}

var errNoCommand = protocol.Errorf(protocol.KindInvalidParams, "no command was given")

func (c *connection) probe(cmd *wire.Command) (wire.Probe, error) {
	if cmd == nil || len(cmd.Args) == 0 {
		return wire.Probe{}, errNoCommand
	}
	program := launch{Dir: cmd.Dir, Env: stream.Strings(c.commandEnv(cmd.Env))}.find(cmd.Args[0])
	if program != "" && !filepath.IsAbs(program) {
		program = filepath.Join(cmd.Dir, program)
	}
	return wire.Probe{Found: unix.Access(program, unix.F_OK) == nil, Held: c.held.has(cmd.Hold)}, nil
}

// launch returns no process for a command that could not be started.
func (c *connection) launch(cmd *wire.Command) (*process, launched, error) {
	if cmd == nil {
		return nil, launched{}, errNoCommand
	}
	stdio, err := openStdio(cmd)
	if err != nil {
		return nil, launched{}, err
	}
	defer stdio.closeChild()
	l := launch{Args: cmd.Args, Dir: cmp.Or(cmd.Dir, c.env.Get("HOME")), Login: cmd.Login, Terminal: stdio.terminal, Log: cmd.Log}
	env := c.commandEnv(cmd.Env).With("PWD=" + l.Dir)
	if stdio.terminal && cmd.TerminalVariable != "" {
		env = env.With(cmd.TerminalVariable + "=" + stdio.child[0].Name())
	}
	if env.Get(pathVariable) != "" {
		env = env.With(pathVariable + "=" + env.Get("PATH"))
	}
	l.Env = stream.Strings(env)
	select {
	case c.launched <- struct{}{}:
	default:
	}
	if len(l.Args) == 0 {
		l.Args = stream.Strings{c.env.Get("SHELL")}
	}
	k, started, err := c.keepers.launch(l, stdio.child)
	if err != nil || started.Pid == 0 {
		if stdio.hangup(); err == nil && l.Log == "" {
			c.keepers.put(k)
		} else if err == nil {
			k.dismiss()
		}
		return nil, started, err
	}
	return &process{pid: started.Pid, keeper: k, stdio: stdio, sweep: cmd.Sweep, abandoned: make(chan struct{})}, started, nil
}

// process is an attached command.
type process struct {
	pid    int
	keeper *keeper
	stdio  *stdio
	// abandoned is closed when nobody wants the rest of the output.
	abandoned chan struct{}
	abandon   sync.Once

	// mu is held while signalling, so that a keeper that has moved on to another
	// command is never hit.
	mu       sync.Mutex
	ended    bool
	sweep    bool // kill the survivors when the command ends
	released bool // spare the command when the stream ends
}

// attend runs the exchange with the host until it has read the exit status or has gone.
func (p *process) attend(conn *stream.Conn, pool *keeperPool, awaitOutput bool) {
	hostGone := make(chan struct{})
	go func() {
		defer close(hostGone)
		_ = conn.Serve(p.stdio, p) // whatever the cause, the host is no longer there
		p.lose()
	}()
	var flushing sync.WaitGroup
	for i, src := range p.stdio.outputs {
		flushing.Add(1)
		go pump([]io.Writer{conn.Stdout(), conn.Stderr()}[i], src, flushing.Done)
	}
	flushed := make(chan struct{})
	go func() {
		flushing.Wait()
		close(flushed)
	}()

	status := p.await(pool)
	if awaitOutput && !p.stdio.terminal {
		select {
		case <-flushed:
		case <-p.abandoned:
		}
	}
	for _, src := range p.stdio.outputs {
		_ = src.SetReadDeadline(time.Now().Add(outputGrace)) // fails if src has ended
	}
	<-flushed
	_ = p.stdio.input.Close()
	_ = conn.Reply(status, nil)
	<-hostGone
}

// await waits for the command's end, and gives up its keeper.
func (p *process) await(pool *keeperPool) protocol.ExitStatus {
	var end ended
	err := p.keeper.conn.Receive(&end)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ended = true
	if err != nil {
		// The keeper was killed, so the command's status can never be known.
		_ = unix.Kill(-p.pid, unix.SIGKILL)
		end = ended{Status: syscall.WaitStatus(unix.SIGKILL), Survivors: true}
	} else if end.Survivors && p.sweep {
		killDescendants(p.keeper.process.Pid)
	}
	if end.Survivors {
		p.keeper.dismiss()
	} else {
		pool.put(p.keeper)
	}
	if sig := end.Status.Signal(); end.Status.Signaled() {
		return protocol.ExitStatus{ExitCode: 128 + int(sig), Signal: cmp.Or(unix.SignalName(sig), fmt.Sprintf("SIG%d", sig))}
	}
	return protocol.ExitStatus{ExitCode: end.Status.ExitStatus()}
}

// lose kills a command whose host has gone, unless it was let go first.
func (p *process) lose() {
	p.mu.Lock()
	released := p.released
	p.mu.Unlock()
	if !released {
		_ = p.Cancel("SIGKILL")
	}
	p.abandon.Do(func() { close(p.abandoned) })
}

func (p *process) Resize(size protocol.TerminalSize) error { return p.stdio.resize(size) }

func (p *process) Signal(name string) error { return p.signal(name, false) }

func (p *process) Cancel(name string) error { return p.signal(name, true) }

func (p *process) signal(name string, sweep bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	sig := unix.SignalNum(name)
	if p.ended || sig == 0 {
		return nil
	}
	p.sweep = p.sweep || sweep
	if sweep && sig == unix.SIGKILL {
		// A stopped keeper would never report the end.
		_ = p.keeper.process.Signal(unix.SIGCONT)
	}
	return unix.Kill(-p.pid, sig)
}

// CloseOutput implements stream.OutputCloser.
func (p *process) CloseOutput() error {
	if p.stdio.terminal {
		return nil
	}
	return p.stdio.outputs[0].Close()
}

func (p *process) Hangup() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.released = true
	p.stdio.hangup()
	return nil
}
