package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/internal/spool"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

const (
	outputWindow = 1 << 20
	// maxQueuedInput bounds the input that a client has sent and the command has
	// not read. Each message counts as at least messageWeight.
	maxQueuedInput = 64 << 20
	messageWeight  = 256
	maxExecs       = 1024
	// maxRunOutput bounds each output of exec/run, so that both fit in a frame even if every byte needs escaping.
	maxRunOutput = 4 << 20
)

var errExecEnded = protocol.Errorf(protocol.KindNotFound, "no such command is running on this connection")

var execRoutes = []route{
	concurrent(protocol.ExecLogs, func(c *call, params protocol.DetachedParams) (protocol.LogsResult, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Logs)
	}),
	concurrent(protocol.ExecKill, func(c *call, params protocol.DetachedParams) (protocol.Empty, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Kill)
	}),
	withInput(protocol.ExecRun, "stdin", func(params *protocol.RunParams) io.WriterTo {
		stdin := strings.NewReader(params.Stdin)
		params.Stdin = ""
		return stdin
	}, runExec),
	concurrent(protocol.ExecStart, startExec),
	inOrder(protocol.ExecInput, inputExec),
	inOrder(protocol.ExecAck, func(c *call, params protocol.AckParams) (protocol.Empty, error) {
		// The last acknowledgement usually crosses the exit.
		if e, err := c.execution(params.Exec); err == nil {
			e.window.Free(params.Bytes)
		}
		return protocol.Empty{}, nil
	}),
	inOrder(protocol.ExecResize, func(c *call, params protocol.ResizeParams) (protocol.Empty, error) {
		return protocol.Empty{}, c.control(params.Exec, func(p *session.Process) error { return p.Resize(params.TerminalSize) })
	}),
	inOrder(protocol.ExecSignal, signalExec),
}

func runExec(c *call, params protocol.RunParams, stdin io.Reader) (protocol.RunResult, error) {
	return onSandbox(c, params.Sandbox, func(s *session.Sandbox) (protocol.RunResult, error) {
		stdout, stderr := &runOutput{kept: c.attach("stdout", asText)}, &runOutput{kept: c.attach("stderr", asText)}
		streams := session.RunStreams{Stdin: stdin, Stdout: stdout, Stderr: stderr}
		result, err := s.Run(c.ctx, c.as(), params, c.Runs.TaskOf(c.caller, params.Sandbox), streams)
		result.Truncated = stdout.cut || stderr.cut
		return result, err
	})
}

// runOutput keeps the start of an output, and drops the rest.
type runOutput struct {
	kept *spool.Buffer
	cut  bool
}

func (o *runOutput) Write(p []byte) (int, error) {
	room := int(maxRunOutput - o.kept.Size())
	o.cut = o.cut || len(p) > room
	_, err := o.kept.Write(p[:min(len(p), room)])
	return len(p), err
}

// execution is a command started with exec/start.
type execution struct {
	process *session.Process
	kill    context.CancelFunc
	window  *stream.Window
	// Controls have a lane of their own, so that they pass input that the command is not reading.
	input, controls lane
}

func startExec(c *call, params protocol.StartParams) (protocol.StartResult, error) {
	// The command outlives this request, but not the connection.
	life, kill := context.WithCancel(c.connection.ctx)
	outliveRequest := context.AfterFunc(c.ctx, kill)
	process, err := c.Runs.Exec(life, c.as(), params)
	outliveRequest()
	if err != nil {
		kill()
		return protocol.StartResult{}, err
	}
	e := &execution{process: process, kill: kill, window: stream.NewWindow(outputWindow)}
	context.AfterFunc(life, e.window.Close)

	c.mu.Lock()
	defer c.mu.Unlock()
	c.execSeq++
	name := "x" + strconv.Itoa(c.execSeq)
	if len(c.execs) >= maxExecs {
		kill()
		c.streams.Go(func() { _, _ = e.wait(c.connection, name) })
		return protocol.StartResult{}, protocol.Errorf(protocol.KindBusy, "%d commands are running on this connection", maxExecs)
	}
	c.execs[name] = e
	c.afterReply = func() { c.streams.Go(func() { c.relay(name, e) }) }
	return protocol.StartResult{Exec: name, Window: outputWindow}, nil
}

func (c *connection) relay(name string, e *execution) {
	exit := protocol.ExitParams{Exec: name}
	var err error
	if exit.ExitStatus, err = e.wait(c, name); err != nil {
		exit.ExitStatus, exit.Error = protocol.ExitStatus{ExitCode: protocol.ExitOwnFailure}, protocol.AsError(err)
	}
	c.mu.Lock()
	delete(c.execs, name)
	c.mu.Unlock()
	notify(c, protocol.ExecExit, exit)
}

func (e *execution) wait(c *connection, name string) (protocol.ExitStatus, error) {
	defer e.kill()
	return e.process.Wait(outputWriter{c, e.window, name, "stdout"}, outputWriter{c, e.window, name, "stderr"})
}

type outputWriter struct {
	c            *connection
	window       *stream.Window
	exec, stream string
}

func (w outputWriter) Write(p []byte) (int, error) {
	return w.window.Send(p, func(data []byte) error {
		notify(w.c, protocol.ExecOutput, protocol.OutputParams{Exec: w.exec, Stream: w.stream, Data: data})
		return nil
	})
}

func (c *connection) execution(name string) (*execution, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.execs[name]; e != nil {
		return e, nil
	}
	return nil, errExecEnded
}

func (c *connection) killExecutions() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range c.execs {
		e.kill()
	}
}

// inputExec answers once the input is on its way to the command, which is how a client paces itself.
func inputExec(c *call, params protocol.InputParams) (protocol.Empty, error) {
	e, err := c.execution(params.Exec)
	if err != nil {
		return protocol.Empty{}, err
	}
	data, err := c.setAside("data", bytes.NewReader(params.Data))
	if err == nil {
		err = c.hold(queuedWeight)
	}
	eof := params.EOF
	if err == nil && !e.input.add(max(len(params.Data), messageWeight), maxQueuedInput, func() {
		err := copyAll(e.process.Stdin(), data)
		if err == nil && eof {
			err = e.process.Stdin().Close()
		}
		c.finishExec(err)
	}) {
		err = errors.New("it fell 64 MiB behind")
	}
	if err != nil {
		// Going on would give the command input with a hole in it.
		e.kill()
		return protocol.Empty{}, protocol.Errorf(protocol.KindBusy, "the command was killed, since its input could not be kept: %v", err).
			WithHint("send exec/input as a request, and wait for the answer")
	}
	return protocol.Empty{}, errLater
}

func signalExec(c *call, params protocol.SignalParams) (protocol.Empty, error) {
	name := "SIG" + strings.TrimPrefix(strings.ToUpper(params.Signal), "SIG")
	if unix.SignalNum(name) == 0 {
		return protocol.Empty{}, protocol.Errorf(protocol.KindInvalidParams, "there is no signal %q", params.Signal).
			WithHint("use a name such as SIGTERM")
	}
	return protocol.Empty{}, c.control(params.Exec, func(p *session.Process) error {
		if name == "SIGKILL" {
			return p.Cancel(name)
		}
		return p.Signal(name)
	})
}

func (c *call) control(name string, act func(*session.Process) error) error {
	e, err := c.execution(name)
	if err != nil {
		return err
	}
	if err := c.hold(queuedWeight); err != nil {
		return err
	}
	if !e.controls.add(messageWeight, maxQueuedInput, func() { c.finishExec(act(e.process)) }) {
		return protocol.Errorf(protocol.KindBusy, "the sandbox is not taking signals")
	}
	return errLater
}

// finishExec answers a call whose only way to fail is that the command's stream has closed.
func (c *call) finishExec(err error) {
	if err != nil {
		err = fmt.Errorf("%w: it has ended", errExecEnded)
	}
	c.finish(protocol.Empty{}, err)
}
