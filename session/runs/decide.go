package runs

import (
	"context"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
)

// decide is the step after a turn. It gives the agent its next message or iteration, or goes on to the checks.
func (w *worker) decide(ctx context.Context) error {
	if _, err := w.connect(ctx); err != nil {
		return err
	}
	w.endTurn(ctx)
	record := w.snapshot()
	unfinished := record.CompletionSignal == "" && record.Fixes == 0
	switch {
	case len(record.Progress.Messages) > 0:
		return w.giveMessages(ctx)
	case unfinished && record.Iterations < record.MaxIterations:
		w.countCommits(ctx)
		w.update(func(r *store.RunRecord) {
			r.Iterations++
			r.Progress.Step, r.Progress.Retries, r.Progress.OutageSince = store.StepPrompt, 0, time.Time{}
		}, protocol.RunEvent{Type: protocol.EventIteration})
	case record.Question != "" && (!record.Progress.Offer || !w.hasWork(ctx)):
		end := verdict{Status: protocol.RunNeedsInput}
		if record.Plan.Merge {
			end.Reason = "the agent has a question, so its work is not merged"
		}
		w.endUnlessMessaged(end)
	case unfinished && record.Plan.Merge && record.Plan.AwaitsSignal:
		w.endUnlessMessaged(failed("the agent never gave the completion signal that the prompt asks for, so its work is not merged",
			"look at it with `berth status "+w.id+"`"))
	default:
		w.update(func(r *store.RunRecord) { r.Question, r.Progress.Step = "", store.StepCheck })
	}
	return nil
}

func (w *worker) hasWork(ctx context.Context) bool {
	w.measureWork(ctx)
	work := w.snapshot().Work
	return work != nil && work.Files > 0
}
