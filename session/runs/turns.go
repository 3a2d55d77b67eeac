package runs

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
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

// beginTurn takes the checkpoint before a turn. Another attempt belongs to the same turn.
func (w *worker) beginTurn(ctx context.Context, prompt string) {
	if w.turn != nil {
		return
	}
	shown := []rune(w.redact(strings.TrimSpace(prompt)))
	w.turn = &checkpoint.About{Run: w.ID(), Prompt: string(shown[:min(len(shown), maxPromptShown)])}
	w.takeCheckpoint(ctx, protocol.CheckpointBeforeTurn)
}

// endTurn takes the one after it, also of a run that was cancelled, which then does not wait long.
func (w *worker) endTurn(run context.Context) {
	if w.turn == nil {
		return
	}
	ctx, cancel := context.WithCancel(w.manager.sandboxes.Workers.Ctx)
	defer cancel()
	defer context.AfterFunc(run, func() { time.AfterFunc(countTimeout/2, cancel) })()
	w.takeCheckpoint(ctx, protocol.CheckpointAfterTurn)
	w.turn = nil
}

// takeCheckpoint only says if it fails. The agent's work is in the sandbox either way.
func (w *worker) takeCheckpoint(ctx context.Context, reason protocol.CheckpointReason) {
	bounded, cancel := context.WithTimeout(ctx, checkpointTimeout)
	defer cancel()
	about := *w.turn
	about.Reason = reason
	if _, err := w.lease.TakeCheckpoint(bounded, about); err != nil && ctx.Err() == nil {
		w.note(protocol.EventNotice, "this turn cannot be undone: %v", err)
	}
}

// unfinishedTurn returns the turn that a run was in when its host ended, or nil.
func unfinishedTurn(s *session.Sandbox, run string) *checkpoint.About {
	before, after, err := s.History.OfRun(run)
	if err != nil || after.ID != "" {
		return nil
	}
	return &checkpoint.About{Run: run, Prompt: before.Prompt}
}

// noteDropped records what was there before the run and is gone.
func (w *worker) noteDropped(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	before, after, err := w.lease.Sandbox.History.OfRun(w.ID())
	if err != nil || after.ID == "" {
		return
	}
	var dropped []string
	w.logFailure("find what a run dropped", w.lease.WithHistory(ctx, func(history checkpoint.Live) error {
		// Commits that are left behind on another branch are not dropped.
		var commitsErr error
		if before.Head != after.Head && w.snapshot().Branch == w.firstBranch {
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
