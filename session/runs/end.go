package runs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/journal"
	"github.com/berth/berth/session/internal/store"
)

// countTimeout bounds the last look at a run's commits, for a sandbox that hangs.
const countTimeout = 30 * time.Second

// countCommits also reads the branch, which the agent may have switched. If the sandbox cannot be asked, the last answers stand.
func (w *worker) countCommits(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	record := w.snapshot()
	var commits []protocol.Commit
	err := w.lease.WithCheckout(ctx, func(c *checkout.Live) (err error) {
		if branch, err := c.BranchAt(ctx, record.Dir); err == nil {
			record.Branch = branch
		}
		commits, err = c.CommitsSince(ctx, record.Dir, record.Marks, record.Accompanied)
		return err
	})
	if err != nil {
		if !errors.Is(err, context.Canceled) {
			w.note(protocol.EventNotice, "could not list the run's commits: %v", err)
		}
		return
	}
	// A run that an earlier host left knows no secrets yet.
	if secrets, err := w.lease.Sandbox.Secrets(); err == nil && w.template == nil {
		w.addSecrets(secrets.Env)
	}
	for i := range commits {
		commits[i].Subject = w.redact(commits[i].Subject)
	}
	w.update(func(r *store.RunRecord) { r.Commits, r.Branch = commits, record.Branch })
}

// conclude lists the commits, merges them if that was asked for, has the sandbox put away, and finishes the run.
func (w *worker) conclude(failure error) {
	defer w.close()
	w.mu.Lock()
	w.concluding = true
	w.mu.Unlock()
	ctx := w.manager.sandboxes.Workers.Ctx
	if w.lease != nil {
		defer w.lease.Release()
		w.lease.Finishing("the end of " + w.ID())
	}
	if w.lease != nil && ctx.Err() == nil {
		w.endTurn(ctx)
		w.countCommits(ctx)
		w.noteDropped(ctx)
		w.noteTask(ctx)
		w.noteRefusals()
		if failure == nil && w.Merge {
			failure = w.merge(ctx)
		}
		w.tidy(ctx)
	}
	// The next host concludes what this one, as it ends, cannot.
	if ctx.Err() != nil {
		return
	}
	end := verdict{status: protocol.RunSucceeded}
	if failure != nil && !errors.As(failure, &end) {
		end = verdict{protocol.RunFailed, failure.Error(), protocol.AsError(failure).Hint}
	}
	end.reason = w.redact(end.reason)
	if end.status == protocol.RunFailed {
		w.note(protocol.EventError, "%s", end.reason)
	}
	w.update(func(r *store.RunRecord) {
		r.Status, r.Error, r.Hint, r.EndedAt, r.WaitingUntil = end.status, end.reason, end.hint, now(), time.Time{}
	})
	if w.lease != nil {
		w.lease.Release() // a hook may well merge or remove the sandbox
		w.runEndHooks(ctx)
	}
	w.finish()
}

// A sandbox keeps this much of a task and of the agent's last message, in bytes.
const maxTask, maxSummary = 8 << 10, 12 << 10

// noteTask tells the sandbox what its work is about. A run that goes on with a conversation leaves the task as it was.
func (w *worker) noteTask(ctx context.Context) {
	if w.template == nil {
		return // an earlier host had the prompt
	}
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	cut := func(text string, size int) string { return strings.ToValidUTF8(text[:min(len(text), size)], "") }
	task, summary := cut(w.redact(w.template.Task()), maxTask), w.snapshot().Text
	for _, signal := range w.Signals {
		summary = strings.ReplaceAll(summary, signal, "")
	}
	w.logFailure("record the task", w.lease.WithCheckoutAsItIs(ctx, func(c *checkout.Live) error {
		if task != "" && (w.earlier.ID == "" || c.Task == "") {
			c.Task = task
		}
		c.Summary = cut(strings.TrimSpace(summary), maxSummary)
		return c.Save(c.State)
	}))
}

func (w *worker) merge(ctx context.Context) error {
	result, err := w.lease.Merge(ctx, protocol.MergeParams{Unattended: true})
	if err != nil {
		flat := protocol.AsError(err)
		if flat.Kind == protocol.KindUncommitted {
			flat.Hint = fmt.Sprintf("`berth merge %s --commit` takes them, and `berth merge %[1]s --leave-uncommitted` goes without them", w.ID())
		}
		if flat.Kind == protocol.KindRisky {
			flat.Hint = fmt.Sprintf("look with `berth status %s`, then `berth merge %[1]s --accept-alerts`", w.ID())
		}
		return verdict{protocol.RunFailed, "the agent succeeded, but its work is not merged: " + flat.Message, flat.Hint}
	}
	w.update(func(r *store.RunRecord) { r.Merge = &result })
	return nil
}

// tidy has a temporary sandbox put away, and records what became of it.
func (w *worker) tidy(ctx context.Context) {
	record := w.snapshot()
	result, err := w.lease.Tidy(ctx, session.Tidying{Merged: record.Merge != nil, Restorable: record.Conversation != ""})
	if err != nil {
		w.note(protocol.EventNotice, "%v", err)
	}
	sandbox := w.lease.Sandbox.Record()
	if !sandbox.Temporary {
		return
	}
	w.update(func(r *store.RunRecord) {
		r.Removed = result.Sandbox != nil
		if !r.Removed {
			r.Lacks = result.Lacks
			r.PreservedPath = cmp.Or(sandbox.HostPath, sandbox.Workspace)
		}
		// The branch may have another name on the host.
		if r.Branch == sandbox.InsideBranch {
			r.Branch = sandbox.Branch
		}
	})
}

// runEndHooks puts their output and their failure in the run's log, and leaves its status as it is.
func (w *worker) runEndHooks(ctx context.Context) {
	record, sandbox := w.snapshot(), w.lease.Sandbox.Record()
	sandbox.Branch = cmp.Or(record.Branch, sandbox.Branch)
	if record.Removed {
		sandbox.HostPath = ""
	}
	env := []string{"BERTH_RUN=" + record.ID, "BERTH_RUN_STATUS=" + string(record.Status), "BERTH_RUN_LOG=" + record.LogPath}
	if err := w.manager.sandboxes.Guard.RunHooks(ctx, w.endHooks, hookReporter{runReporter{w.Run}}, sandbox, env...); err != nil {
		w.note(protocol.EventNotice, "%v", err)
	}
}

// hookReporter also puts each line of a hook's output in the run's log.
type hookReporter struct{ runReporter }

func (r hookReporter) Progress(line string, _ int) {
	r.relay(protocol.RunEvent{Type: protocol.EventLog, Text: line})
}

// finish adds the last event.
func (run *Run) finish() {
	result := run.snapshot().Run
	result.Refused = run.describe().Refused
	if run.emit(protocol.RunEvent{Type: protocol.EventFinished, Result: &result}) == nil && run.journal.End() == nil {
		run.update(func(r *store.RunRecord) { r.LastSeq = run.Seq() })
	}
}

func (run *Run) close() {
	run.logFailure("close a run's log", run.journal.End())
	run.stop(nil)
	close(run.done)
}

// recover concludes a run that the last host left. The guest killed its agent when that host went.
func (run *Run) recover() {
	sandboxes, record := run.manager.sandboxes, run.snapshot()
	if !record.EndedAt.IsZero() {
		defer run.close()
		finished := false
		ctx, stop := context.WithTimeout(sandboxes.Workers.Ctx, time.Second)
		defer stop()
		// Only the last event is wanted, and following an open journal would never end by itself.
		_ = run.journal.Follow(ctx, run.Seq()-1, func(last journal.Line) {
			finished = last.Type() == protocol.EventFinished
			stop()
		})
		if finished {
			run.update(func(r *store.RunRecord) { r.LastSeq = run.Seq() })
		} else {
			run.finish()
		}
		return
	}
	w := &worker{Run: run, firstBranch: record.Branch}
	if s := sandboxes.ByID(record.SandboxID); s != nil {
		s.Describe(sandboxes.Workers.Ctx) // this waits for its adoption
		if sandbox := s.Record(); sandbox.Phase == store.Live {
			w.lease = s.Acquire(sandboxes.Workers.Ctx, hostguard.Unattended(sandbox).Reporting(runReporter{run}), record.ID)
			w.turn = unfinishedTurn(s, record.ID)
		} else {
			run.update(func(r *store.RunRecord) { r.Removed = sandbox.Temporary })
		}
	}
	hint := ""
	if record.Resumable {
		hint = "`berth run --resume " + record.ID + "` goes on with its conversation"
	}
	w.conclude(verdict{protocol.RunInterrupted, "the berth host ended during the run", hint})
}
