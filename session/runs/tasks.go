package runs

import (
	"context"
	"path"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

// TaskOf returns the branch of the git worktree that a run has to itself, if ref is the id of such a run, and else "".
func (m *Manager) TaskOf(caller session.Caller, ref string) string {
	if run := m.meantBy(caller, ref); run != nil {
		return run.task
	}
	return ""
}

// wantsWorktree reports whether a run names a branch other than that of its sandbox, which exists and has its code inside.
func (m *Manager) wantsWorktree(ctx context.Context, caller session.Caller, params protocol.StartRunParams) bool {
	if params.Branch == "" || params.Sandbox == "" {
		return false
	}
	s, err := m.Sandbox(session.Passively(ctx, true), caller, params.Sandbox)
	return err == nil && !s.Record().FilesOnHost() && s.Record().Branch != params.Branch
}

// workDir is where the run's agent works. For a task, that is in a git worktree of its own, to which the lease is then tied.
func (w *worker) workDir(ctx context.Context, client *guest.Client, params protocol.StartRunParams) (string, error) {
	if w.task == "" {
		return w.lease.AgentDir(ctx, client, params.Cwd), nil
	}
	w.lease.Task, w.lease.RunID = w.task, w.id
	dir, err := w.lease.OpenTask(ctx, w.task, params.Base)
	if path.IsAbs(params.Cwd) {
		return path.Clean(params.Cwd), err
	}
	return path.Join(dir, params.Cwd), err
}
