package runs

import (
	"context"
	"fmt"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/store"
)

// fillSlots lets queued runs go, oldest first and then a new one, as far as the limit of each allows. It is called with admitMu held.
func (m *Manager) fillSlots(newcomer ...*Run) {
	var queued []*Run
	active := 0
	for _, run := range append(m.unfinished(), newcomer...) {
		if !async.IsClosed(run.slot) {
			queued = append(queued, run)
		} else if run.snapshot().EndedAt.IsZero() {
			active++
		}
	}
	for _, run := range queued {
		if limit := run.snapshot().Plan.MaxRuns; run.isWorking() && (limit == 0 || active < limit) {
			close(run.slot)
			active++
		}
	}
}

// releaseSlot is called when a run has ended.
func (m *Manager) releaseSlot() {
	m.admitMu.Lock()
	defer m.admitMu.Unlock()
	m.fillSlots()
}

func queueReason(limit int) string {
	return fmt.Sprintf("max_runs is %d, and that many are at work", limit)
}

// awaitSlot is the first step.
func (w *worker) awaitSlot(ctx context.Context) error {
	record := w.snapshot()
	if record.Status == protocol.RunQueued {
		// The limit is there to spare the machine, and a running sandbox may be a virtual one.
		if !async.IsClosed(w.slot) {
			w.lease.Rest(ctx)
		}
		select {
		case <-w.slot:
		case <-ctx.Done():
			return ctx.Err()
		}
		if _, err := w.connect(ctx); err != nil {
			return err
		}
		if err := w.mark(ctx, &record); err != nil {
			return err
		}
	}
	w.update(func(r *store.RunRecord) {
		r.Marks, r.Branch, r.Status, r.WaitingFor = record.Marks, record.Branch, protocol.RunRunning, ""
		r.Iterations, r.Progress.Step, r.Progress.FirstBranch = 1, store.StepPrompt, record.Branch
		if r.Plan.Timeout > 0 {
			r.Progress.Deadline = now().Add(r.Plan.Timeout)
		}
	}, protocol.RunEvent{Type: protocol.EventIteration})
	return nil
}

// mark notes where the work trees stand, so that the commits after that count as the run's.
func (w *worker) mark(ctx context.Context, record *store.RunRecord) error {
	w.lease.CatchUp(ctx)
	return w.lease.WithCheckoutAsItIs(ctx, func(c *checkout.Live) (err error) {
		record.Marks, record.Branch, err = c.Mark(ctx, record.Dir)
		return err
	})
}
