package runs

import (
	"context"
	"path"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

// workDir is where a run's agent works. Given a branch, that is in a git worktree of its own, to which the lease is then tied.
func workDir(ctx context.Context, l *session.Lease, client *guest.Client, branch string, params protocol.StartRunParams) (string, error) {
	if branch == "" {
		return l.AgentDir(ctx, client, params.Cwd), nil
	}
	dir, err := l.OpenTask(ctx, branch, params.Base)
	if err != nil {
		return "", err
	}
	l.Task = branch
	if path.IsAbs(params.Cwd) {
		return path.Clean(params.Cwd), nil
	}
	return path.Join(dir, params.Cwd), nil
}
