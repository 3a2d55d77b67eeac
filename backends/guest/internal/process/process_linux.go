// Package process runs the guest's commands, each below a subreaper so that all its descendants can be found and ended.
// It knows nothing of how requests arrive.
package process

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/backends/internal/oom"
	"github.com/berth/berth/rpc/protocol"
)

// outputGrace is how long after a command's end its output is still passed on,
// if a background process holds it open: long enough for a `tee` to finish.
const outputGrace = 200 * time.Millisecond

// Start runs a command whose Args, Dir and Env are complete. The caller must Serve the process, or Wait for it.
func (p *Pool) Start(cmd wire.Command) (*Process, error) {
	stdio, err := openStdio(&cmd)
	if err != nil {
		return nil, err
	}
	defer stdio.closeChild()
	if stdio.terminal && cmd.TerminalVariable != "" {
		cmd.Env = cmd.Env.With(cmd.TerminalVariable + "=" + stdio.child[0].Name())
	}
	l := launch{Args: cmd.Args, Env: stream.Strings(cmd.Env), Dir: cmd.Dir, Login: cmd.Login, Terminal: stdio.terminal, Log: cmd.Log}
	kills := oom.CountKills()
	sub, started, err := p.launch(l, stdio.child)
	switch {
	case err != nil:
	case started.Pid != 0:
		p.scores.start()
		return &Process{
			cmd: cmd, pid: started.Pid, pool: p, subreaper: sub, stdio: stdio, sweep: cmd.Sweep, kills: kills, abandoned: make(chan struct{}),
		}, nil
	case l.Log == "":
		p.put(sub)
	default:
		sub.dismiss()
	}
	stdio.hangup()
	return nil, cmp.Or(err, error(StartError{started.Failure, started.Code}))
}

// StartError says why a program could not be started, with the exit code that a shell would give.
type StartError struct {
	Reason string
	Code   int
}

func (e StartError) Error() string { return e.Reason }

// Process is a running command. It implements stream.Controls.
type Process struct {
	cmd       wire.Command
	pool      *Pool
	pid       int
	subreaper *subreaper
	stdio     *stdio
	// kills is the count at the command's start. note is what Wait has to add to the output.
	kills oom.Kills
	note  string
	// abandoned is closed when nobody wants the rest of the output.
	abandoned chan struct{}

	// mu is held while signalling, so that a subreaper that has moved on to another
	// command is never hit.
	mu       sync.Mutex
	ended    bool
	sweep    bool // kill the survivors when the command ends
	killed   bool // the host has sent SIGKILL
	released bool // spare the command when the stream ends
}

// Serve runs the exchange with the host until it has read the exit status or has gone. A detached command is left to run.
func (p *Process) Serve(conn *stream.Conn) {
	if p.cmd.Detach {
		if p.cmd.Log == "" {
			p.subreaper.dismiss()
		} else {
			p.subreaper.release()
		}
		_ = conn.Reply(protocol.ExitStatus{}, nil)
		return
	}
	var serving sync.WaitGroup
	defer serving.Wait()
	serving.Go(func() {
		_ = conn.Serve(p.stdio, p) // whatever the cause, the host is no longer there
		p.hostGone()
	})
	flush := p.CopyOutput(conn.Stdout(), conn.Stderr())
	status := p.Wait()
	flush()
	_ = conn.Reply(status, nil)
}

// Input writes to the command's terminal or standard input.
func (p *Process) Input() io.Writer { return p.stdio.input }

// CloseInput ends that input.
func (p *Process) CloseInput() error { return p.stdio.Close() }

// CopyOutput passes on the command's output in the background. A terminal has only the first of the two streams.
// flush is for after Wait: it returns when the rest has been passed on, and closes the input.
func (p *Process) CopyOutput(stdout, stderr io.Writer) (flush func()) {
	var flushing sync.WaitGroup
	for i, src := range p.stdio.outputs {
		flushing.Add(1)
		go pump([]io.Writer{stdout, stderr}[i], src, flushing.Done)
	}
	flushed := make(chan struct{})
	go func() {
		flushing.Wait()
		close(flushed)
	}()
	return func() {
		if p.cmd.AwaitOutput && !p.stdio.terminal {
			select {
			case <-flushed:
			case <-p.abandoned:
			}
		}
		for _, src := range p.stdio.outputs {
			_ = src.SetReadDeadline(time.Now().Add(outputGrace)) // fails if src has ended
		}
		<-flushed
		if p.note != "" && p.stdio.terminal {
			_, _ = fmt.Fprintf(stdout, "\r\nberth: %s\r\n", p.note)
		} else if p.note != "" {
			_, _ = fmt.Fprintf(stderr, "berth: %s\n", p.note)
		}
		_ = p.stdio.input.Close()
	}
}

// Wait waits for the command's end, and gives up its subreaper.
func (p *Process) Wait() protocol.ExitStatus {
	var end ended
	err := p.subreaper.conn.Receive(&end)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ended = true
	if err != nil {
		// The subreaper was killed, so the command's status can never be known.
		_ = unix.Kill(-p.pid, unix.SIGKILL)
		end = ended{Status: syscall.WaitStatus(unix.SIGKILL), Survivors: true}
	} else if end.Survivors && p.sweep {
		killDescendants(p.subreaper.process.Pid)
	}
	if end.Survivors {
		p.subreaper.dismiss()
	} else {
		p.pool.put(p.subreaper)
	}
	if !p.killed {
		p.note = memoryNote(end.Status, p.kills)
	}
	if sig := end.Status.Signal(); end.Status.Signaled() {
		return protocol.ExitStatus{ExitCode: 128 + int(sig), Signal: cmp.Or(unix.SignalName(sig), fmt.Sprintf("SIG%d", sig))}
	}
	return protocol.ExitStatus{ExitCode: end.Status.ExitStatus()}
}

// hostGone kills the command, unless the host has hung up on it first.
func (p *Process) hostGone() {
	p.mu.Lock()
	released := p.released
	p.mu.Unlock()
	if !released {
		_ = p.Cancel("SIGKILL")
	}
	close(p.abandoned)
}

// Resize implements stream.Controls.
func (p *Process) Resize(size protocol.TerminalSize) error { return p.stdio.resize(size) }

// Signal implements stream.Controls.
func (p *Process) Signal(name string) error { return p.signal(name, false) }

// IsStopped reports whether a signal has stopped the command itself.
func (p *Process) IsStopped() bool {
	stat, ok := readStat(strconv.Itoa(p.pid))
	return ok && stat.state == 'T'
}

// Cancel implements stream.Controls.
func (p *Process) Cancel(name string) error { return p.signal(name, true) }

func (p *Process) signal(name string, sweep bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	sig := unix.SignalNum(name)
	if p.ended || sig == 0 {
		return nil
	}
	p.sweep = p.sweep || sweep
	p.killed = p.killed || sig == unix.SIGKILL
	if sweep && sig == unix.SIGKILL {
		// A stopped subreaper would never report the end.
		_ = p.subreaper.process.Signal(unix.SIGCONT)
	}
	return unix.Kill(-p.pid, sig)
}

// CloseOutput implements stream.OutputCloser.
func (p *Process) CloseOutput() error {
	if p.stdio.terminal {
		return nil
	}
	return p.stdio.outputs[0].Close()
}

// Hangup implements stream.Controls.
func (p *Process) Hangup() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.released = true
	p.stdio.hangup()
	return nil
}
