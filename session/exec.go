package session

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

const (
	// killTimeout is how long a cancelled command's guest has to confirm its end.
	killTimeout = 10 * time.Second
)

// ErrTimedOut is a cause for the end of a command's context that shows in its status, and not as an error.
var ErrTimedOut = errors.New("the command timed out")

// Process is a command that runs in a sandbox. Its owner must call Wait.
type Process struct {
	*guest.Process
	ctx context.Context
	// afterExit are called in order at the end of Wait.
	afterExit []func()
	// held says that the command outlives ctx and its client.
	held bool
	// delivering is set while output waits for the client, and not for the guest.
	delivering atomic.Bool
}

// ExecOptions says how a command is attached.
type ExecOptions struct {
	Terminal *protocol.TerminalSize
	Detach   bool
	// Task is the branch of the task in whose worktree the command starts, or "".
	Task string
	// log is where a detached command's output goes.
	log string
	// Agent names the agent whose interface or login this is. Prepare then turns the command into that agent's.
	Agent   string
	Prepare func(context.Context, *Lease, *guest.Command) error
	// Ended, if set, is called once a prepared command is over or has failed to start, while it still has its lease.
	Ended func()
}

// Exec starts a command under a lease of its own. When ctx ends or the command times out, it is killed with all its descendants.
func (s *Sandbox) Exec(ctx context.Context, caller Caller, cmd protocol.Command, options ExecOptions) (*Process, error) {
	l, cmd, err := s.acquireForCommand(ctx, caller, cmd, options)
	if err != nil {
		return nil, err
	}
	return l.exec(ctx, cmd, options, l.Release)
}

// acquireForCommand checks a command and resolves its variables, brings the sandbox up to date, and leases it.
func (s *Sandbox) acquireForCommand(
	ctx context.Context, caller Caller, cmd protocol.Command, options ExecOptions,
) (_ *Lease, _ protocol.Command, err error) {
	cmd.Env, err = caller.ResolveEnv(cmd.Env, nil)
	if err := errors.Join(err, checkCommand(cmd, options)); err != nil {
		return nil, cmd, err
	}
	if can := s.Backend.Properties(); cmd.Root && !can.Root {
		return nil, cmd, settings.ErrUnsupported(can, "root user")
	}
	holder := "a shell"
	if options.Agent != "" {
		holder = "the agent " + options.Agent
	} else if len(cmd.Command) > 0 {
		holder = fmt.Sprintf("the command %.40s", path.Base(cmd.Command[0]))
	}
	s.Freshen(ctx, caller)
	l := s.Acquire(ctx, caller, holder)
	l.Task = options.Task
	return l, cmd, nil
}

// exec calls ended once the command is over or has failed to start, before its client hears of that.
func (l *Lease) exec(ctx context.Context, cmd protocol.Command, options ExecOptions, ended func()) (p *Process, err error) {
	client, disconnect, err := l.guestAs(ctx, cmd.Root)
	if err != nil {
		ended()
		return nil, err
	}
	l.CatchUp(ctx)
	cancel := context.CancelFunc(func() {})
	if cmd.TimeoutMs > 0 {
		ctx, cancel = context.WithTimeoutCause(ctx, time.Duration(cmd.TimeoutMs)*time.Millisecond, ErrTimedOut)
	}
	end := func() {
		cancel()
		disconnect()
		if options.Ended != nil {
			options.Ended()
		}
		ended()
	}
	workDir := l.WorkDir
	if options.Agent != "" {
		workDir = l.AgentDir
	}
	command := guest.Command{
		Args: cmd.Command, Dir: workDir(ctx, client, cmd.Cwd), Env: cmd.Env,
		Terminal: options.Terminal, Detach: options.Detach, Log: options.log,
	}
	if options.Terminal != nil {
		command.Env = protocol.Env{"TERM=" + guest.DefaultTerm}.With(cmd.Env...)
		command.Terminfo = guest.Terminfo(l.Caller.Env, command.Env.Get("TERM"))
	}
	if l.Task != "" {
		var moved protocol.Env
		moved, err = l.TaskEnv(ctx)
		command.Dir, command.Env = path.Clean(l.Path(cmd.Cwd)), moved.With(command.Env...)
	}
	if err == nil && options.Prepare != nil {
		err = options.Prepare(ctx, l, &command)
	}
	if err == nil {
		p, err = l.Start(ctx, client, command)
	}
	if err != nil {
		end()
		return nil, err
	}
	p.afterExit = append(p.afterExit, end)
	return p, nil
}

// CatchUp comes before a command. It brings in the host's commits, and the caller's SSH agent if the old one has gone.
func (l *Lease) CatchUp(ctx context.Context) {
	l.Sandbox.Network.FollowSSHAgent(l.Caller)
	l.Sandbox.monitor.CatchUp(ctx)
}

// Start starts a command that is ready for the guest. When it has ended, its commits are brought to the host.
func (l *Lease) Start(ctx context.Context, client *guest.Client, cmd guest.Command) (*Process, error) {
	p, err := startProcess(ctx, client, cmd)
	if err != nil {
		return nil, err
	}
	p.afterExit = append(p.afterExit, l.CommandEnded)
	return p, nil
}

// CommandEnded brings a command's commits to the host.
func (l *Lease) CommandEnded() {
	l.Edited()
	for _, note := range l.Sandbox.monitor.Sync(l.Sandbox.registry.Workers.Ctx) {
		l.Caller.Warn(note)
	}
}

func startProcess(ctx context.Context, client *guest.Client, cmd guest.Command) (*Process, error) {
	started, err := client.Start(ctx, cmd)
	if err != nil {
		return nil, err
	}
	p := &Process{Process: started, ctx: ctx, held: cmd.Hold != ""}
	stopWatching := context.AfterFunc(ctx, func() {
		if p.held {
			_ = p.Close()
			return
		}
		time.AfterFunc(killTimeout, p.giveUp)
		_ = p.Cancel("SIGKILL") // fails if the command has just ended
	})
	p.afterExit = []func(){func() { stopWatching() }}
	return p, nil
}

// Signal signals the command's process group. To an agent's interface, SIGHUP means only that this client leaves.
func (p *Process) Signal(name string) error {
	if p.held && name == "SIGHUP" {
		return p.Hangup()
	}
	return p.Process.Signal(name)
}

// giveUp stops waiting for a guest that has not confirmed the kill. It waits on while the delay is the client's, which is slow to read.
func (p *Process) giveUp() {
	if p.delivering.Load() {
		time.AfterFunc(killTimeout, p.giveUp)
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
	case cmd.TimeoutMs < 0 || cmd.TimeoutMs > settings.MaxTimeoutMs:
		return invalid("the timeout must be between zero and ten years")
	case options.Agent != "" && (cmd.Root || cmd.TimeoutMs > 0 || options.Terminal == nil):
		return invalid("an agent's interface needs a terminal, and can have neither root nor a timeout")
	case options.Detach && (cmd.TimeoutMs > 0 || options.Terminal != nil):
		return invalid("a detached command can have neither a timeout nor a terminal")
	}
	return nil
}

// guestAs returns the guest to run a command in, and what to call after the command.
func (l *Lease) guestAs(ctx context.Context, root bool) (client *guest.Client, disconnect func(), err error) {
	if client, err = l.Guest(ctx); err != nil || !root {
		return client, func() {}, err
	}
	s := l.Sandbox
	secrets, err := s.Secrets()
	if err == nil && !s.Record().Rooted {
		err = s.record.Update(func(r *store.Record) { r.Rooted = true })
	}
	if err == nil {
		client, err = s.connectRoot(ctx, s.Record().Instance, secrets)
	}
	return client, func() { _ = client.Close() }, err
}

// WorkDir makes cwd absolute. If it is "", the result is the sandbox's own copy of the directory that the caller is in.
func (l *Lease) WorkDir(ctx context.Context, client *guest.Client, cwd string) string {
	record, caller := l.Sandbox.Record(), l.Caller
	top := record.HostPath
	if !backends.Within(caller.Dir, top) && record.ComesFromProject() {
		top = record.Tree
		if caller.Project() == record.Project {
			top = caller.Location.Tree
		}
	}
	if cwd == "" && caller.Dir != top && backends.Within(caller.Dir, top) {
		dir := path.Join(record.Workspace, caller.Dir[len(top):])
		if info, err := client.Stat(ctx, dir); err == nil && info.Type == protocol.FileDirectory {
			return dir
		}
	}
	return path.Clean(l.Sandbox.Path(cwd))
}

// AgentDir is WorkDir for an agent, which starts in a mountless sandbox's only repository if that is still there.
func (l *Lease) AgentDir(ctx context.Context, client *guest.Client, cwd string) string {
	if record := l.Sandbox.Record(); cwd == "" && !record.ComesFromProject() {
		return startDir(ctx, client, record)
	}
	return l.WorkDir(ctx, client, cwd)
}

func startDir(ctx context.Context, client *guest.Client, record store.Record) string {
	if _, err := client.Stat(ctx, record.StartDir()); err != nil {
		return record.Workspace
	}
	return record.StartDir()
}

// Wait copies the command's output until it ends. A timeout is part of the
// status; any other end of the context is an error.
func (p *Process) Wait(stdout, stderr io.Writer) (protocol.ExitStatus, error) {
	for _, after := range slices.Backward(p.afterExit) {
		defer after()
	}
	status, err := p.Process.Wait(delivery{stdout, &p.delivering}, delivery{stderr, &p.delivering})
	switch cause := context.Cause(p.ctx); {
	case errors.Is(cause, ErrTimedOut):
		status.TimedOut = status.Signal == "SIGKILL"
	case cause != nil:
		err = p.ctx.Err()
	}
	return status, err
}

// RunStreams are the input and the output of a command that is run to its end.
type RunStreams struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
}

// Run runs a command to its end. streams take the place of the input in params, and of the output in the result.
// task is as in ExecOptions.
func (s *Sandbox) Run(
	ctx context.Context, caller Caller, params protocol.RunParams, task string, streams RunStreams,
) (protocol.RunResult, error) {
	if len(params.Command.Command) == 0 {
		return protocol.RunResult{}, protocol.Errorf(protocol.KindInvalidParams, "the command is empty")
	}
	l, cmd, err := s.acquireForCommand(ctx, caller, params.Command, ExecOptions{Detach: params.Detach, Task: task})
	if err != nil {
		return protocol.RunResult{}, err
	}
	defer l.Release()
	if params.Detach {
		return l.detach(ctx, cmd, streams)
	}
	return l.run(ctx, cmd, streams, ExecOptions{})
}

func (l *Lease) run(ctx context.Context, cmd protocol.Command, streams RunStreams, options ExecOptions) (protocol.RunResult, error) {
	p, err := l.exec(ctx, cmd, options, func() {})
	if err != nil {
		return protocol.RunResult{}, err
	}
	// This ends with Wait, and a command need not read its input.
	go func() {
		_, _ = io.Copy(p.Stdin(), streams.Stdin)
		_ = p.Stdin().Close()
	}()
	status, err := p.Wait(streams.Stdout, streams.Stderr)
	return protocol.RunResult{ExitStatus: status}, err
}
