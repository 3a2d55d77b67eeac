package runs

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/store"
)

const (
	// checkpointTimeout bounds a turn's checkpoint, for a sandbox that hangs.
	checkpointTimeout = 5 * time.Minute
	// maxPromptShown is how much of a prompt a checkpoint keeps, in characters.
	maxPromptShown = 200
)

// beginTurn takes the checkpoint before a turn. Another try belongs to the same turn.
func (w *worker) beginTurn(ctx context.Context, prompt string) {
	if w.progress().Checkpoint != "" {
		return
	}
	shown := []rune(cmp.Or(w.redact(strings.TrimSpace(prompt)), "…"))
	w.takeCheckpoint(ctx, protocol.CheckpointBeforeTurn, string(shown[:min(len(shown), maxPromptShown)]))
}

// endTurn takes the one after it, also of a run that was cancelled, which then does not wait long.
func (w *worker) endTurn(run context.Context) {
	prompt := w.progress().Checkpoint
	if prompt == "" {
		return
	}
	ctx, cancel := context.WithCancel(w.host)
	defer cancel()
	defer context.AfterFunc(run, func() { time.AfterFunc(countTimeout/2, cancel) })()
	w.takeCheckpoint(ctx, protocol.CheckpointAfterTurn, prompt)
}

// takeCheckpoint only says if it fails. The agent's work is in the sandbox either way.
func (w *worker) takeCheckpoint(ctx context.Context, reason protocol.CheckpointReason, prompt string) {
	bounded, cancel := context.WithTimeout(ctx, checkpointTimeout)
	defer cancel()
	if _, err := w.lease.TakeCheckpoint(bounded, checkpoint.About{Reason: reason, Run: w.id, Prompt: prompt}); err != nil && ctx.Err() == nil {
		w.note("this turn cannot be undone: %v", err)
	}
	if reason == protocol.CheckpointAfterTurn {
		prompt = ""
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.record.Progress.Checkpoint = prompt // it is saved with the next step
}

// noteIgnored names the files that a run has written, if none of them would land.
func (w *worker) noteIgnored(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	record := w.snapshot()
	before, after, err := w.lease.Sandbox.History.OfRun(w.id)
	if err != nil || after.ID == "" || record.Work == nil || record.Work.Files > 0 || len(record.Commits) > 0 || record.Task != "" {
		return
	}
	work := *record.Work
	w.logFailure("find what a run wrote", w.lease.WithHistory(ctx, func(history checkpoint.Live) error {
		written, err := history.Written(ctx, before, after)
		work.Ignored = history.Checkout.IgnoredAmong(ctx, written[:min(len(written), 10*maxNamedFiles)])
		return err
	}))
	if work.Ignored = work.Ignored[:min(len(work.Ignored), maxNamedFiles)]; len(work.Ignored) > 0 {
		w.update(func(r *store.RunRecord) { r.Work = &work })
	}
}

// noteDropped records what was there before the run and is gone.
func (w *worker) noteDropped(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	before, after, err := w.lease.Sandbox.History.OfRun(w.ID())
	// The checkpoints are of the whole sandbox, in which other tasks are at work meanwhile.
	if err != nil || after.ID == "" || w.task != "" {
		return
	}
	var dropped []string
	w.logFailure("find what a run dropped", w.lease.WithHistory(ctx, func(history checkpoint.Live) error {
		// Commits that are left behind on another branch are not dropped.
		var commitsErr error
		if before.Head != after.Head && w.snapshot().Branch == w.progress().FirstBranch {
			var commits []protocol.Commit
			if commits, commitsErr = history.Checkout.DroppedCommits(ctx, before.Head); len(commits) > 0 {
				dropped = append(dropped, "commits: "+w.redact(checkout.DescribeCommits(commits)))
			}
		}
		files, err := history.Dropped(ctx, before, after)
		if len(files) > 0 {
			dropped = append(dropped, "files: "+fileset.Summary(files))
		}
		return errors.Join(commitsErr, err)
	}))
	if len(dropped) > 0 {
		w.update(func(r *store.RunRecord) { r.Dropped, r.Undo = dropped, before.ID })
	}
}
