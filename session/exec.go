package session

import (
	"context"
	"errors"
	"io"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
)

const (
	// killPatience is how long a cancelled command's guest has to confirm its end.
	killPatience = 10 * time.Second
	// maxRunOutput bounds each of Run's outputs, so that both fit in a frame even if every byte needs escaping.
	maxRunOutput = 4 << 20
	maxTimeoutMs = int64(10 * 365 * 24 * time.Hour / time.Millisecond)
)

var errTimedOut = errors.New("the command timed out")

// Process is a command that runs in a sandbox. Its owner must call Wait.
type Process struct {
	*guest.Process
	ctx     context.Context
	release func()
	// held says that the command outlives ctx and its client.
	held bool
	// delivering is set while output waits for the client, and not for the guest.
	delivering atomic.Bool
}

// ExecOptions says how a command is attached.
type ExecOptions struct {
	Terminal *protocol.TerminalSize
	Detach   bool
	// log is where a detached command's output goes.
	log string
	// Agent and Login are as in protocol.StartParams.
	Agent string
	Login bool
}

// Exec starts a command. When ctx ends or the command times out, it is killed with all its descendants.
func (s *Sandbox) Exec(ctx context.Context, caller Caller, cmd protocol.Command, options ExecOptions) (*Process, error) {
	env, err := caller.resolveEnv(cmd.Env, nil)
	if err := errors.Join(err, checkCommand(cmd, options)); err != nil {
		return nil, err
	}
	if options.Terminal != nil {
		env = protocol.Env{"TERM=xterm-256color"}.With(env...)
	}
	// The sandbox is idle again before the client hears of the command's end.
	using, used := context.WithCancel(ctx)
	client, done, err := s.guestFor(using, caller, cmd.Root)
	if err != nil {
		used()
		return nil, err
	}
	s.followAgent(caller)
	// A commit that builds on a stale tip would part the two sides.
	s.catchUp(ctx, s.connected())
	cancel := context.CancelFunc(func() {})
	if cmd.TimeoutMs > 0 {
		ctx, cancel = context.WithTimeoutCause(ctx, time.Duration(cmd.TimeoutMs)*time.Millisecond, errTimedOut)
	}
	end := func() {
		cancel()
		done()
		used()
	}
	command := guest.Command{Args: cmd.Command, Dir: s.workDir(ctx, client, caller, cmd.Cwd), Env: env, Terminal: options.Terminal, Detach: options.Detach, Log: options.log}
	if options.Agent != "" {
		if err := s.agentCommand(ctx, caller, client, &command, options); err != nil {
			end()
			return nil, err
		}
	}
	return s.start(ctx, caller, client, command, end)
}

// start calls end once the command is over or has failed to start.
func (s *Sandbox) start(ctx context.Context, caller Caller, client *guest.Client, cmd guest.Command, end func()) (*Process, error) {
	p, err := startProcess(ctx, client, cmd)
	if err != nil {
		end()
		return nil, err
	}
	spare := p.release
	p.release = func() {
		spare()
		end()
		s.Edited()
		for _, note := range s.settle(s.registry.ctx, s.connected()) {
			caller.warn(note)
		}
	}
	return p, nil
}

func startProcess(ctx context.Context, client *guest.Client, cmd guest.Command) (*Process, error) {
	started, err := client.Start(ctx, cmd)
	if err != nil {
		return nil, err
	}
	p := &Process{Process: started, ctx: ctx, held: cmd.Hold != ""}
	spare := context.AfterFunc(ctx, func() {
		if p.held {
			_ = p.Close()
			return
		}
		time.AfterFunc(killPatience, p.giveUp)
		_ = p.Cancel("SIGKILL") // fails if the command has just ended
	})
	p.release = func() { spare() }
	return p, nil
}

// Signal signals the command's process group. To an agent's interface, SIGHUP means only that this client leaves.
func (p *Process) Signal(name string) error {
	if p.held && name == "SIGHUP" {
		return p.Hangup()
	}
	return p.Process.Signal(name)
}

// giveUp stops waiting for a guest that has not confirmed the kill. A client that is slow to read is not that.
func (p *Process) giveUp() {
	if p.delivering.Load() {
		time.AfterFunc(killPatience, p.giveUp)
		return
	}
	_ = p.Close()
}

type delivery struct {
	io.Writer
	underWay *atomic.Bool
}

func (d delivery) Write(p []byte) (int, error) {
	d.underWay.Store(true)
	defer d.underWay.Store(false)
	return d.Writer.Write(p)
}

func checkCommand(cmd protocol.Command, options ExecOptions) error {
	invalid := func(message string) error { return protocol.Errorf(protocol.KindInvalidParams, "%s", message) }
	switch {
	case len(cmd.Command) > 0 && cmd.Command[0] == "":
		return invalid("the command's name is empty")
	case slices.ContainsFunc(cmd.Command, func(arg string) bool { return strings.ContainsRune(arg, 0) }):
		return invalid("an argument cannot hold a NUL byte")
	case cmd.TimeoutMs < 0 || cmd.TimeoutMs > maxTimeoutMs:
		return invalid("the timeout must be between zero and ten years")
	case options.Login && options.Agent == "":
		return invalid("a login needs an agent")
	case options.Agent != "" && (cmd.Root || cmd.TimeoutMs > 0 || options.Terminal == nil):
		return invalid("an agent's interface needs a terminal, and can have neither root nor a timeout")
	case options.Detach && (cmd.TimeoutMs > 0 || options.Terminal != nil):
		return invalid("a detached command can have neither a timeout nor a terminal")
	}
	return nil
}

// guestFor returns the guest to run a command in, and what to call after the command.
func (s *Sandbox) guestFor(ctx context.Context, caller Caller, root bool) (*guest.Client, func(), error) {
	if can := s.backend.Properties(); root && !can.Root {
		return nil, nil, errLacks(can, "root user")
	}
	client, err := s.Use(ctx, caller)
	if err != nil || !root {
		return client, func() {}, err
	}
	secrets, err := s.registry.store.Secrets(s.ID())
	if err == nil && !s.snapshot().Rooted {
		err = s.amend(func(r *store.Record) { r.Rooted = true })
	}
	if err == nil {
		client, err = s.connectRoot(ctx, s.snapshot().Instance, secrets)
	}
	if err != nil {
		return nil, nil, err
	}
	return client, func() { _ = client.Close() }, nil
}

func (s *Sandbox) connectRoot(ctx context.Context, instance store.Instance, secrets store.Secrets) (*guest.Client, error) {
	client, err := s.backend.ConnectRoot(ctx, instance.Spec, commandEnv(instance, secrets, rootBundle))
	if err != nil {
		return nil, err
	}
	if err := installCertificates(ctx, client, secrets, rootBundle); err != nil {
		return nil, errors.Join(err, client.Close())
	}
	return client, nil
}

// workDir is by default the sandbox's own copy of the directory that the caller is in.
func (s *Sandbox) workDir(ctx context.Context, client *guest.Client, caller Caller, cwd string) string {
	record := s.snapshot()
	top := record.HostPath
	if !backends.Within(caller.dir, top) && record.Checkout != protocol.CheckoutMountless {
		if top = record.Tree; caller.Project() == record.Project {
			top = caller.location.Tree
		}
	}
	if cwd == "" && caller.dir != top && backends.Within(caller.dir, top) {
		dir := path.Join(record.Workspace, caller.dir[len(top):])
		if info, err := client.Stat(ctx, dir); err == nil && info.Type == protocol.FileDirectory {
			return dir
		}
	}
	return path.Clean(s.Path(cwd))
}

// Wait copies the command's output until it ends. A timeout is part of the
// status; any other end of the context is an error.
func (p *Process) Wait(stdout, stderr io.Writer) (protocol.ExitStatus, error) {
	defer p.release()
	status, err := p.Process.Wait(delivery{stdout, &p.delivering}, delivery{stderr, &p.delivering})
	switch cause := context.Cause(p.ctx); {
	case errors.Is(cause, errTimedOut):
		status.TimedOut = status.Signal == "SIGKILL"
	case cause != nil:
		err = p.ctx.Err()
	}
	return status, err
}

// Run runs a command to its end and returns its output.
func (s *Sandbox) Run(ctx context.Context, caller Caller, params protocol.RunParams) (protocol.RunResult, error) {
	if len(params.Command.Command) == 0 {
		return protocol.RunResult{}, protocol.Errorf(protocol.KindInvalidParams, "the command is empty")
	}
	if params.Detach {
		return s.detach(ctx, caller, params.Command)
	}
	return s.run(ctx, caller, params, ExecOptions{})
}

func (s *Sandbox) run(ctx context.Context, caller Caller, params protocol.RunParams, options ExecOptions) (protocol.RunResult, error) {
	p, err := s.Exec(ctx, caller, params.Command, options)
	if err != nil {
		return protocol.RunResult{}, err
	}
	// This ends with Wait, and a command need not read its input.
	go func() {
		_, _ = io.WriteString(p.Stdin(), params.Stdin)
		_ = p.Stdin().Close()
	}()
	stdout, stderr := stream.NewCapped(maxRunOutput), stream.NewCapped(maxRunOutput)
	status, err := p.Wait(stdout, stderr)
	return protocol.RunResult{
		ExitStatus: status, Stdout: stdout.String(), Stderr: stderr.String(), Truncated: stdout.Cut || stderr.Cut,
	}, err
}
