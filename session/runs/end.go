package runs

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/journal"
	"github.com/berth/berth/session/internal/store"
)

// countTimeout bounds each last look at a run's work, for a sandbox that hangs.
const countTimeout = 30 * time.Second

// conclude is the last step. It sums up the work, has the sandbox put away, and finishes the run.
func (w *worker) conclude() {
	wasEnded := w.progress().Step != store.StepEnd
	if !wasEnded {
		if w.lease != nil {
			w.lease.Caller.Env = w.in.forHost()
			w.lease.Finishing("the end of " + w.id)
			w.sumUp(w.host)
			w.tidy(w.host)
		}
		// The next host concludes what this one, as it ends, cannot.
		if w.host.Err() != nil {
			return
		}
		w.saveEnd()
		w.manager.releaseSlot()
		w.isAdopted()
		if w.lease != nil {
			w.lease.Release() // a hook may well merge or remove the sandbox
			w.lease.Sandbox.Announce()
			close(w.ended)
			w.runEndHooks(w.host)
		}
	}
	w.endMu.Lock()
	w.logFailure("delete a run's inputs", w.manager.store.DeleteInputs(w.id))
	w.endMu.Unlock()
	w.finish(wasEnded)
}

func (w *worker) sumUp(ctx context.Context) {
	if w.progress().Turn.Number > 0 {
		w.endJob(ctx)
	}
	if asked, err := w.in.request(); err == nil {
		w.addSecretsOf(asked)
	}
	w.endTurn(ctx)
	w.noteRefusals()
	defer w.noteLeftBehind(ctx)
	if w.snapshot().Merge != nil {
		w.noteDropped(ctx)
		w.lease.Sandbox.LookForWork(ctx)
		return
	}
	w.countCommits(ctx)
	w.noteDropped(ctx)
	w.noteTask(ctx)
	w.measureWork(ctx)
	w.noteIgnored(ctx)
}

// endJob also kills an agent that nobody was following when its run was ended.
func (w *worker) endJob(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	client, err := w.lease.Guest(ctx)
	if err == nil {
		err = client.EndJob(ctx, w.id)
	}
	w.logFailure("end the agent's job", err)
}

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
			w.note("could not list the run's commits: %v", err)
		}
		return
	}
	for i := range commits {
		commits[i].Subject = w.redact(commits[i].Subject)
	}
	w.update(func(r *store.RunRecord) { r.Commits, r.Branch = commits, record.Branch })
}

// noteLeftBehind names the commits on the branch that the agent started on, if it has switched to one that lacks them.
func (w *worker) noteLeftBehind(ctx context.Context) {
	record := w.snapshot()
	first := record.Progress.FirstBranch
	if first == "" || first == record.Branch || w.task != "" || w.lease.Sandbox.Record().SharesUserTree() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	w.logFailure("list the commits of a run's first branch", w.lease.WithCheckoutAsItIs(ctx, func(c *checkout.Live) error {
		commits, err := c.CommitsLeftOn(ctx, record.Dir, first)
		if len(commits) > 0 {
			left := "commits on the branch " + first + ": " + w.redact(checkout.DescribeCommits(commits))
			w.update(func(r *store.RunRecord) { r.Lacks = []string{left} })
		}
		return err
	}))
}

// maxNamedFiles bounds the files that a summary names.
const maxNamedFiles = 10

// measureWork records what would land now. A sandbox without a repository has no such measure.
func (w *worker) measureWork(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	changes, err := w.lease.ChangedFiles(ctx)
	if err != nil {
		return
	}
	work := &protocol.RunWork{Files: len(changes)}
	for i, change := range changes {
		work.Added, work.Removed = work.Added+change.Added, work.Removed+change.Removed
		if change.Uncommitted {
			work.Uncommitted++
		}
		if i < maxNamedFiles {
			work.Paths = append(work.Paths, w.redact(change.Path))
		}
	}
	w.update(func(r *store.RunRecord) { r.Work = work })
}

// maxSummary is how much a sandbox keeps of the agent's last message, in bytes.
const maxSummary = 12 << 10

// noteTask tells the sandbox what its work is about. A run that goes on with a conversation leaves the task as it was.
func (w *worker) noteTask(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	record := w.snapshot()
	summary := record.Text
	for _, signal := range record.Plan.Signals {
		summary = strings.ReplaceAll(summary, signal, "")
	}
	summary = cut(strings.TrimSpace(summary), maxSummary)
	w.logFailure("record the task", w.lease.WithCheckoutAsItIs(ctx, func(c *checkout.Live) error {
		task := c.Task
		if record.Prompt != "" && (record.Follows == "" || task == "") {
			task = record.Prompt
		}
		if task == c.Task && summary == c.Summary {
			return nil
		}
		c.Task, c.Summary = task, summary
		return c.Save(c.State)
	}))
}

// tidy has a temporary sandbox put away, and records what became of it.
func (w *worker) tidy(ctx context.Context) {
	record := w.snapshot()
	end := record.Progress.Verdict
	// Whoever stops a sandbox has not given its task up.
	wasStopped := end.Status == protocol.RunCancelled && end.Reason != ""
	result, err := w.lease.Tidy(ctx, session.Tidying{
		Merged: record.Merge != nil, Restorable: record.Conversation != "" || wasStopped, Asking: end.Status == protocol.RunNeedsInput,
	})
	if err != nil && ctx.Err() == nil {
		w.note("%v", err)
	}
	sandbox := w.lease.Sandbox.Record()
	if !sandbox.Temporary {
		return
	}
	w.update(func(r *store.RunRecord) {
		r.Removed = result.Sandbox != nil
		if !r.Removed {
			r.Lacks = config.Union(r.Lacks, result.Lacks)
			r.PreservedPath = cmp.Or(sandbox.HostPath, sandbox.Workspace)
		}
		// The branch may have another name on the host.
		if r.Branch == sandbox.InsideBranch {
			r.Branch = sandbox.Branch
		}
	})
}

// saveEnd gives the run its final status. Messages that never reached the agent stay in the log.
func (w *worker) saveEnd() {
	progress := w.progress()
	var events []protocol.RunEvent
	for _, number := range progress.Messages {
		m, _ := w.in.message(number) // what cannot be read is still counted
		events = append(events, eventf(protocol.EventNotice, "the agent did not get this message: %s", cut(m.Text, maxPrompt)))
	}
	end := *progress.Verdict
	if end.Status == protocol.RunFailed {
		events = append(events, eventf(protocol.EventError, "%s", end.Reason))
	}
	w.update(func(r *store.RunRecord) {
		r.Status, r.Error, r.Hint, r.Unmerged, r.EndedAt = end.Status, end.Reason, end.Hint, end.Unmerged, now()
		r.WaitingFor, r.WaitingUntil, r.Progress = "", time.Time{}, store.RunProgress{}
		if end.Status != protocol.RunNeedsInput {
			r.Question = ""
		}
	}, events...)
}

// runEndHooks puts their output and their failure in the run's log, and leaves its status as it is.
func (w *worker) runEndHooks(ctx context.Context) {
	asked, err := w.in.request()
	if err != nil {
		return // the run has failed for that
	}
	record, sandbox := w.snapshot(), w.lease.Sandbox.Record()
	sandbox.Branch = cmp.Or(record.Branch, sandbox.Branch)
	if record.Removed {
		sandbox.HostPath = ""
	}
	env := []string{"BERTH_RUN=" + record.ID, "BERTH_RUN_STATUS=" + string(record.Status), "BERTH_RUN_LOG=" + record.LogPath}
	hooks := asked.EndHooks.For(w.lease.Caller)
	if err := w.manager.sandboxes.Guard.RunHooks(ctx, hooks, hookReporter{runReporter{w.Run}}, sandbox, env...); err != nil {
		w.note("%v", err)
	}
}

// hookReporter also puts each line of a hook's output in the run's log.
type hookReporter struct{ runReporter }

func (r hookReporter) Progress(line string, _ int) {
	r.relay(protocol.RunEvent{Type: protocol.EventLog, Text: line})
}

// finish adds the last event, unless the last host has. Only a host that has found the run ended needs to look.
func (w *worker) finish(wasEnded bool) {
	finished := false
	if wasEnded {
		w.logFailure("read a run's log", w.journal.Read(w.Seq()-1, func(last journal.Line) { finished = last.Type() == protocol.EventFinished }))
	}
	result := w.describe()
	if !finished && w.emit(protocol.RunEvent{Type: protocol.EventFinished, Result: &result}) != nil {
		return
	}
	if w.journal.End() == nil {
		seq := w.Seq()
		w.update(func(r *store.RunRecord) { r.LastSeq = seq })
	}
}
