package guest

import (
	"context"
	"io"
	"path"
	"slices"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// Process is a command running in a sandbox. Its owner must call Wait or Close.
type Process struct {
	*stream.Process
	client *Client
}

// Start starts a command; ctx bounds only the starting. A program that cannot
// be started is no error: as in a shell, it exits 126 or 127 with a message.
func (c *Client) Start(ctx context.Context, cmd Command) (*Process, error) {
	s, err := c.open(ctx, wire.Request{Op: wire.OpExec, Command: &cmd})
	if err != nil {
		return nil, err
	}
	return &Process{stream.NewProcess(stream.New(s)), c}, nil
}

// Probe reports whether a command's program is there, and whether the terminal that it would hold is.
func (c *Client) Probe(ctx context.Context, cmd Command) (found, held bool, err error) {
	var probe wire.Probe
	err = c.call(ctx, wire.Request{Op: wire.OpProbe, Command: &cmd}, &probe)
	return probe.Found, probe.Held, err
}

// Variables returns those of the named variables that a command with env of its own would have, the image's among them.
func (c *Client) Variables(ctx context.Context, env protocol.Env, names ...string) (protocol.Env, error) {
	var probe wire.Probe
	err := c.call(ctx, wire.Request{Op: wire.OpProbe, Command: &Command{Args: []string{"/"}, Env: env}, Paths: names}, &probe)
	return probe.Env, err
}

// ClearStale removes the sockets, pid files and locks that an earlier start has left in /tmp and /run.
// It stays out of hostDirs, the places inside at which directories of the host are mounted.
func (c *Client) ClearStale(ctx context.Context, hostDirs []string) error {
	own := slices.DeleteFunc([]string{"/run", "/tmp", "/var/tmp"}, func(dir string) bool {
		return slices.Contains(hostDirs, dir) || slices.Contains(hostDirs, path.Dir(dir))
	})
	return c.call(ctx, wire.Request{Op: wire.OpClearStale, Paths: own}, nil)
}

// HookVariable names the hook that a process comes from.
const HookVariable = "BERTH_HOOK"

// Processes names the first few programs that run, apart from berth's own. Those that have HookVariable count only withHooks.
func (c *Client) Processes(ctx context.Context, withHooks bool) ([]string, error) {
	return c.names(ctx, wire.Request{Op: wire.OpProcesses, Hooks: withHooks})
}

// Terminals names the first few held terminals whose programs still run.
func (c *Client) Terminals(ctx context.Context) ([]string, error) {
	return c.names(ctx, wire.Request{Op: wire.OpTerminals})
}

func (c *Client) names(ctx context.Context, request wire.Request) (names []string, err error) {
	err = c.call(ctx, request, &names)
	names = names[:min(len(names), 10)]
	for i, name := range names {
		names[i] = name[:min(len(name), 64)]
	}
	return names, err
}

// Log is part of a detached command's output.
type Log = wire.Log

// maxLogPart bounds the output that one ReadLog returns.
const maxLogPart = 256 << 10

// ReadLog reads on from offset in the Log of a Command.
func (c *Client) ReadLog(ctx context.Context, path string, offset int64) (part Log, err error) {
	err = c.call(ctx, wire.Request{Op: wire.OpLog, Path: path, Offset: offset, Length: maxLogPart}, &part)
	return part, err
}

// KillLogged ends the Command with that Log, and all that it started.
func (c *Client) KillLogged(ctx context.Context, path string) error {
	return c.call(ctx, wire.Request{Op: wire.OpLog, Path: path, Kill: true}, nil)
}

// Wait copies the command's output until it ends.
func (p *Process) Wait(stdout, stderr io.Writer) (protocol.ExitStatus, error) {
	status, err := p.Process.Wait(stdout, stderr)
	switch {
	case err != nil:
		return protocol.ExitStatus{}, p.client.explain(context.Background(), err)
	case status.ExitCode < 0 || status.ExitCode > 255:
		return protocol.ExitStatus{}, protocol.Errorf(protocol.KindFailed, "the sandbox reported exit code %d", status.ExitCode)
	}
	return status, nil
}
