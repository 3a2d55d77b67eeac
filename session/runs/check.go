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
	"github.com/berth/berth/session/internal/store"
)

// check is the step that runs the user's checks, and merges if that was asked for. What the agent can mend goes back to it.
func (w *worker) check(life context.Context) error {
	if _, err := w.connect(life); err != nil {
		return err
	}
	// A message means more work, after which the checks would be out of date and the merge too early.
	ctx, stop := w.untilMessage(life, false)
	defer stop()
	// A merge that has landed has made the sandbox forget its task.
	if w.progress().Merging == nil {
		w.noteTask(ctx)
	}
	err := w.checkAndMerge(ctx)
	flat := &protocol.Error{}
	if err != nil {
		flat = protocol.AsError(err)
	}
	switch {
	case err == nil || errors.Is(context.Cause(ctx), errMessaged):
		w.endUnlessMessaged(verdict{Status: protocol.RunSucceeded})
	case flat.Kind == protocol.KindCheckFailed:
		return w.mendCheck(life)
	case session.ConflictsWithTarget(err):
		return w.mendConflict(life, flat)
	case life.Err() != nil || flat.Kind == protocol.KindUnavailable && w.client.IsClosed():
		return err
	default:
		w.endUnlessMessaged(w.notLanded(flat))
	}
	return nil
}

func (w *worker) checkAndMerge(ctx context.Context) error {
	record := w.snapshot()
	// An earlier merge, or another run in the same work tree, may have changed the list.
	if record.Progress.Merging == nil {
		if err := w.lease.RequireChecks(ctx, record.Plan.Checks); err != nil {
			return err
		}
	}
	// The agent may have solved an update's conflicts and left the commit to berth.
	if record.Progress.Updating && w.hasOperation(ctx) {
		if _, err := w.lease.Update(ctx, protocol.UpdateParams{}); err != nil && !protocol.IsKind(err, protocol.KindConflict) {
			return err
		}
	}
	observer := session.CheckObserver{
		Starting: func(commands []string) {
			_ = w.emit(eventf(protocol.EventChecking, "%s", strings.Join(commands, "\n")))
		},
		Ended: func(result protocol.CheckResult) {
			_ = w.emit(protocol.RunEvent{Type: protocol.EventCheck, Check: &w.redactChecks(result)[0]})
		},
	}
	check := func() error {
		results, err := w.lease.Check(ctx, observer)
		w.noteChecks(results, nil)
		return err
	}
	if !record.Plan.Merge {
		return check()
	}
	// Afterwards there is no work left to sum up, and a task's worktree has gone.
	if record.Progress.Merging == nil {
		w.countCommits(ctx)
		// A merge of nothing runs no check, but making one pass may have been the task.
		if !w.hasWork(ctx) {
			if err := check(); err != nil {
				return err
			}
		}
	}
	intent := checkout.MergeIntent{Saved: record.Progress.Merging, Save: func(result protocol.MergeResult) {
		result.Checks = w.redactChecks(result.Checks...)
		w.advance(func(p *store.RunProgress) { p.Merging = &result })
	}}
	result, err := w.lease.MergeObserved(ctx, protocol.MergeParams{Unattended: true}, observer, intent)
	if result.Checks = w.redactChecks(result.Checks...); err != nil {
		w.noteChecks(result.Checks, nil)
		return err
	}
	w.noteChecks(result.Checks, &result)
	return nil
}

func (w *worker) hasOperation(ctx context.Context) bool {
	changes, err := w.lease.Changes(ctx, protocol.SandboxParams{})
	return err == nil && changes.Operation != nil
}

func (w *worker) redactChecks(results ...protocol.CheckResult) (redacted []protocol.CheckResult) {
	for _, result := range results {
		result.Command, result.Output = w.redact(result.Command), w.redact(result.Output)
		redacted = append(redacted, result)
	}
	return redacted
}

func (w *worker) noteChecks(results []protocol.CheckResult, merge *protocol.MergeResult) {
	results = w.redactChecks(results...)
	if len(results) == 0 && merge != nil && merge.Outcome == protocol.UpToDate {
		results = w.snapshot().Checks
	}
	if len(results) > 0 || merge != nil {
		w.update(func(r *store.RunRecord) { r.Checks, r.Merge = results, merge })
	}
}

// notLanded is the end of a run whose work could not be checked or merged, for a reason that its agent cannot mend.
func (w *worker) notLanded(problem *protocol.Error) verdict {
	if !w.snapshot().Plan.Merge {
		return failed("the agent succeeded, but its work could not be checked: "+problem.Message, problem.Hint)
	}
	hint := problem.Hint
	switch problem.Kind {
	case protocol.KindUncommitted:
		hint = fmt.Sprintf("`berth merge %s --commit` takes them, and `berth merge %[1]s --leave-uncommitted` goes without them", w.id)
	case protocol.KindRisky:
		hint = fmt.Sprintf("look with `berth status %s`, then `berth merge %[1]s --accept-alerts`", w.id)
	}
	end := failed("the agent succeeded, but its work is not merged: "+problem.Message, hint)
	end.Unmerged = !session.ConflictsWithTarget(problem)
	return end
}

const checkPrompt = `The check below failed. It ran on a clean copy of your work, merged with the target branch as that is now, ` +
	`and so without the files that git ignores. Find the cause and fix it, without weakening the check. ` +
	`If your work is in commits, commit the fix too.

$ %s
%s
(exit status %d)`

func (w *worker) mendCheck(ctx context.Context) error {
	record := w.snapshot()
	check := record.Checks[len(record.Checks)-1]
	if record.Fixes >= record.Plan.MaxFixes {
		reason := fmt.Sprintf("the check `%s` exited with %d", check.Command, check.ExitCode)
		w.endUnlessMessaged(failed(reason, fmt.Sprintf("`berth logs %s` has its output, and `berth merge %[1]s --no-check` goes without", w.id)))
		return nil
	}
	// The failure may lie in what the target has gained, which the agent must then be able to see.
	if conflicts, err := w.bringTarget(ctx); err != nil {
		w.note("the agent does not get the target's new commits: %v", err)
	} else if len(conflicts) > 0 {
		return w.sendConflicts(ctx, conflicts)
	}
	return w.sendBack(ctx, fmt.Sprintf(checkPrompt, check.Command, strings.TrimSpace(check.Output), check.ExitCode))
}

const conflictPrompt = `%s has moved on, and merging it into your branch has left conflicts in these files:

%s

Solve them so that both sides' changes work, and commit the merge.`

func (w *worker) mendConflict(ctx context.Context, problem *protocol.Error) error {
	if record := w.snapshot(); record.Fixes >= record.Plan.MaxFixes {
		w.endUnlessMessaged(w.notLanded(problem))
		return nil
	}
	conflicts, err := w.bringTarget(ctx)
	if protocol.IsKind(err, protocol.KindConflict) && w.hasOperation(ctx) {
		conflicts, err = protocol.AsError(err).Paths, nil // the last ones are not solved
	}
	switch {
	case err != nil && (ctx.Err() != nil || w.client.IsClosed()):
		return err
	case err != nil:
		w.endUnlessMessaged(w.notLanded(protocol.AsError(err)))
	case len(conflicts) > 0:
		return w.sendConflicts(ctx, conflicts)
	default:
		// Git inside has solved them, as with the project's own merge driver. Counting that keeps the run from going round for ever.
		w.update(func(r *store.RunRecord) { r.Fixes++ })
	}
	return nil
}

// bringTarget brings the target's new commits into the agent's branch, if there is a target, and returns the conflicts.
func (w *worker) bringTarget(ctx context.Context) ([]string, error) {
	if w.target() == "" || w.lease.Sandbox.Record().SharesUserTree() {
		return nil, nil
	}
	if !w.progress().Updating {
		w.advance(func(p *store.RunProgress) { p.Updating = true })
	}
	result, err := w.lease.Update(ctx, protocol.UpdateParams{})
	// A new file that the target has gained too can only conflict once git knows of it.
	if protocol.IsKind(err, protocol.KindConflict) && !w.hasOperation(ctx) {
		inTheWay := protocol.AsError(err).Paths
		if w.lease.WithCheckout(ctx, func(c *checkout.Live) error { return c.StageNew(ctx, inTheWay) }) == nil {
			result, err = w.lease.Update(ctx, protocol.UpdateParams{})
		}
	}
	return result.Conflicts, err
}

// target is the branch that the run's work lands on.
func (w *worker) target() string {
	sandbox := w.lease.Sandbox.Record()
	return cmp.Or(sandbox.TaskOn(w.task).Target, sandbox.Target)
}

// maxNamedConflicts bounds the files that a prompt lists.
const maxNamedConflicts = 100

func (w *worker) sendConflicts(ctx context.Context, conflicts []string) error {
	list := strings.Join(conflicts[:min(len(conflicts), maxNamedConflicts)], "\n")
	return w.sendBack(ctx, fmt.Sprintf(conflictPrompt, w.target(), list))
}

// sendBack gives the agent something to mend. One that keeps no conversation is told its task again.
func (w *worker) sendBack(ctx context.Context, text string) error {
	asked, err := w.awaitRequest(ctx)
	if err != nil {
		return err
	}
	record, m := w.snapshot(), message{Text: text}
	if record.Conversation == "" {
		template, err := asked.template()
		if err != nil {
			return err
		}
		m = message{Text: text + "\n\nThe task was:\n\n" + template.Task(), Files: asked.Files}
	}
	w.give(m, record.Conversation, func(r *store.RunRecord) {
		r.Fixes++
		r.Progress.Retries, r.Progress.OutageSince = 0, time.Time{}
	})
	return nil
}
