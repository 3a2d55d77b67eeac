package git

import (
	"context"
	"io"
	"slices"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// ErrNotInside is the error of any command in a sandbox that lacks git.
var ErrNotInside error = protocol.Errorf(protocol.KindUnavailable, "the sandbox has no git").WithHint("use an image that has it")

// Inside returns the repository whose work tree is dir in a sandbox. All that it says is untrusted.
func Inside(client *guest.Client, dir string) Repo {
	return Repo{start: func(ctx context.Context, cmd command) (int, error) {
		// A monitor that git started would outlive the command.
		args := slices.Concat([]string{"git", "-c", "core.fsmonitor=false", "-c", "gc.auto=0", "-c", "maintenance.auto=false"}, cmd.args)
		p, err := client.Start(ctx, guest.Command{Args: args, Dir: dir, Env: cmd.env})
		if err != nil {
			return 0, err
		}
		// SIGTERM lets git remove its lock files.
		defer context.AfterFunc(ctx, func() {
			defer p.Close()
			_ = p.Signal("SIGTERM")
			_ = p.Hangup()
		})()
		// This ends with the process, or with the input's own source.
		go func() {
			if cmd.stdin != nil {
				_, _ = io.Copy(p.Stdin(), cmd.stdin)
			}
			_ = p.Stdin().Close()
		}()
		status, err := p.Wait(cmd.stdout, cmd.stderr)
		switch {
		case ctx.Err() != nil:
			return 0, ctx.Err()
		case status.ExitCode == 127:
			return 0, ErrNotInside
		}
		return status.ExitCode, err
	}}
}
