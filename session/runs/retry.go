package runs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/store"
)

const (
	// The pause before another try doubles from the first to the last.
	firstPause, lastPause = 5 * time.Second, 5 * time.Minute
	// maxRetries bounds the tries for one prompt, with a model that answers now and then and never finishes.
	maxRetries = 100
	// ownRetries is how long an agent may try again by itself in a run that is not to wait at all.
	ownRetries = 15 * time.Second
)

// planRetry makes another try the next step, if the failure may pass in the time that is left.
// A failure that a lost connection to the host may have caused is always tried again.
func (w *worker) planRetry(outcome agent.Outcome, afterGap bool) bool {
	record := w.snapshot()
	since, retries := cmp.Or(record.Progress.OutageSince, now()), record.Progress.Retries
	left := record.Plan.MaxWait - time.Since(since)
	pause := max(min(firstPause<<min(retries, 10), lastPause, left), time.Until(outcome.ResetsAt))
	if afterGap && outcome.ResetsAt.IsZero() {
		pause, left = 0, 1
	}
	if !outcome.Transient || left <= 0 || pause > left || retries >= maxRetries {
		return false
	}
	reason := w.redact(outcome.Failure)
	w.update(func(r *store.RunRecord) {
		r.Status, r.WaitingFor, r.WaitingUntil = protocol.RunWaiting, reason, now().Add(pause).Round(0)
		r.Progress.Step, r.Progress.OutageSince, r.Progress.Retries = store.StepRetry, since, retries+1
	}, eventf(protocol.EventRetry, "%s; waiting %v to try again", reason, pause.Round(time.Second)))
	return true
}

func outageHint(limit time.Duration) string {
	return fmt.Sprintf("that did not pass within %v; --max-wait allows more", limit)
}

// retry is the step that sits out a rate limit or an outage. It goes by the wall clock, since a limit also resets while the machine sleeps.
func (w *worker) retry(life context.Context) error {
	ctx, stop := w.untilMessage(life, true)
	defer stop()
	for until := w.snapshot().WaitingUntil; time.Now().Before(until) && ctx.Err() == nil; {
		async.Sleep(ctx, min(time.Until(until), time.Minute))
	}
	if ctx.Err() != nil && !errors.Is(context.Cause(ctx), errMessaged) {
		return ctx.Err()
	}
	w.setWaiting("")
	switch record := w.snapshot(); {
	case len(record.Progress.Messages) > 0:
		w.advance(func(p *store.RunProgress) { p.Step = store.StepDecide })
	case record.Progress.Turn.Answered && record.Conversation != "":
		w.give(message{Text: continuePrompt}, record.Conversation, func(*store.RunRecord) {})
	default:
		w.advance(func(p *store.RunProgress) {
			p.Step, p.Turn = store.StepAgent, store.RunTurn{Number: p.Turn.Number + 1, Input: p.Turn.Input, Conversation: p.Turn.Conversation}
		})
	}
	return nil
}
