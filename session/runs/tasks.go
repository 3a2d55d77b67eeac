package runs

import (
	"context"
	"path"
	"slices"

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

// RemoveTask cancels the runs of the task that params name by a run's id, and deletes its worktree.
func (m *Manager) RemoveTask(
	ctx context.Context, caller session.Caller, params protocol.RemoveParams,
) (none protocol.RemoveResult, err error) {
	named, err := m.Find(caller, params.Sandbox)
	if err != nil {
		return none, err
	}
	s, err := m.Sandbox(ctx, caller, named.id)
	if err != nil {
		return none, err
	}
	own := slices.DeleteFunc(m.runsIn(named.sandboxID), func(run *Run) bool { return run.task != named.task })
	for _, run := range own {
		run.stop(verdict{Status: protocol.RunCancelled, Reason: "its worktree was removed"})
		if err := run.awaitEnd(ctx); err != nil {
			return none, err
		}
	}
	l := s.Acquire(ctx, caller, "a removal")
	defer l.Release()
	l.Task, l.RunID = named.task, named.id
	result, err := l.RemoveTask(ctx, params)
	if err == nil {
		own[len(own)-1].dismiss()
		s.Announce()
	}
	return result, err
}
