package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/store"
)

// countPatience bounds the last look at a run's commits, for a sandbox that hangs.
const countPatience = 30 * time.Second

// countCommits also reads the branch, which the agent may have switched. It leaves the last answers standing if the sandbox cannot be asked.
func (run *Run) countCommits(ctx context.Context, s *Sandbox, caller Caller) {
	ctx, cancel := context.WithTimeout(ctx, countPatience)
	defer cancel()
	record := run.snapshot()
	commits, err := onCheckout(ctx, s, caller, func(c *checkout.Live) ([]protocol.Commit, error) {
		if branch, err := c.BranchAt(ctx, record.Dir); err == nil {
			record.Branch = branch
		}
		return c.CommitsSince(ctx, record.Dir, record.Marks, record.Accompanied)
	})
	if err != nil {
		if !errors.Is(err, context.Canceled) {
			run.note(protocol.EventNotice, "could not list the run's commits: %v", err)
		}
		return
	}
	for i := range commits {
		commits[i].Subject = run.redact(commits[i].Subject)
	}
	run.amend(func(r *store.RunRecord) { r.Commits, r.Branch = commits, record.Branch })
}

// conclude brings the work home, sees to the sandbox, and finishes the run. s is nil if it is gone.
func (run *Run) conclude(s *Sandbox, t task, failure error) {
	defer run.release()
	run.mu.Lock()
	run.concluding = true
	run.mu.Unlock()
	ctx, caller := run.registry.ctx, t.caller
	if s != nil && ctx.Err() == nil {
		run.countCommits(ctx, s, caller)
		if failure == nil && t.mergeAfter {
			failure = run.merge(ctx, s, caller)
		}
		if run.snapshot().Owned {
			run.dispose(ctx, s, caller, failure == nil)
		}
	}
	// The next host concludes what this one, as it ends, cannot.
	if ctx.Err() != nil {
		return
	}
	end := verdict{status: protocol.RunSucceeded}
	if failure != nil && !errors.As(failure, &end) {
		end = verdict{protocol.RunFailed, failure.Error(), protocol.AsError(failure).Hint}
	}
	if end.reason = run.redact(end.reason); end.status == protocol.RunFailed {
		run.note(protocol.EventError, "%s", end.reason)
	}
	run.amend(func(r *store.RunRecord) {
		r.Status, r.Error, r.Hint, r.EndedAt, r.WaitingUntil = end.status, end.reason, end.hint, now(), time.Time{}
	})
	if s != nil {
		run.runEndHooks(t.atEnd, s.snapshot())
	}
	run.finish()
}

// finish adds the last event.
func (run *Run) finish() {
	if run.emit(protocol.RunEvent{Type: protocol.EventFinished, Result: new(run.snapshot().Run)}) == nil && run.journal.End() == nil {
		run.amend(func(r *store.RunRecord) { r.LastSeq = run.Seq() })
	}
}

func (run *Run) release() {
	run.logFailure("close a run's log", run.journal.End())
	run.stop(nil)
	close(run.done)
}

func (run *Run) merge(ctx context.Context, s *Sandbox, caller Caller) error {
	result, err := s.Merge(ctx, caller, protocol.MergeParams{Unattended: true})
	if err != nil {
		flat := protocol.AsError(err)
		if flat.Kind == protocol.KindUncommitted {
			flat.Hint = fmt.Sprintf("`berth merge %s` takes them with --commit, or goes without them with --leave-uncommitted", run.ID())
		}
		return verdict{protocol.RunFailed, "the agent succeeded, but its work is not merged: " + flat.Message, flat.Hint}
	}
	run.amend(func(r *store.RunRecord) { r.Merge = &result })
	return nil
}

// dispose removes the sandbox that a run made, if it succeeded and the host has all its work.
func (run *Run) dispose(ctx context.Context, s *Sandbox, caller Caller, succeeded bool) {
	var result protocol.RemoveResult
	if succeeded && len(s.workingRuns()) == 0 {
		select {
		case s.lent <- struct{}{}:
			defer func() { <-s.lent }()
		case <-ctx.Done():
			return
		}
		var err error
		if result, err = s.remove(ctx, caller, removal{byID: true, onlyClean: true}); err != nil {
			run.note(protocol.EventNotice, "%v", err)
		}
	}
	sandbox := s.snapshot()
	run.amend(func(r *store.RunRecord) {
		r.Removed, r.Branch, r.Lacks = !holdsName(sandbox) || s.isPurged(), cmp.Or(result.KeptBranch, r.Branch), result.Lacks
		if !r.Removed {
			r.PreservedPath = cmp.Or(sandbox.HostPath, sandbox.Workspace)
		}
	})
}

// recover concludes a run that the last host left. The guest killed its agent when that host went.
func (run *Run) recover() {
	r, record := run.registry, run.snapshot()
	if !record.EndedAt.IsZero() {
		defer run.release()
		finished := false
		ctx, stop := context.WithTimeout(r.ctx, time.Second)
		defer stop()
		// An open journal has no end to follow it to.
		_ = run.journal.Follow(ctx, run.Seq()-1, func(last protocol.RunEvent) {
			finished = last.Type == protocol.EventFinished
			stop()
		})
		if finished {
			run.amend(func(r *store.RunRecord) { r.LastSeq = run.Seq() })
		} else {
			run.finish()
		}
		return
	}
	var caller Caller
	s := r.byID(record.SandboxID)
	if s != nil {
		caller = s.unattended().Reporting(runReporter{run})
		if s.Describe(r.ctx); s.snapshot().Phase != store.Live {
			run.amend(func(r *store.RunRecord) { r.Removed = r.Owned })
			s = nil
		}
	}
	hint := ""
	if record.Resumable {
		hint = "`berth run --resume " + record.ID + "` goes on with its conversation"
	}
	run.conclude(s, task{caller: caller}, verdict{protocol.RunInterrupted, "the berth host ended during the run", hint})
}
