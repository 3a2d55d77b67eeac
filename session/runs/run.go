package runs

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/journal"
	"github.com/berth/berth/session/internal/store"
)

// Run is one run. It is safe for concurrent use.
type Run struct {
	manager *Manager
	// These three are as in the record, and never change.
	id, sandboxID, task string
	journal             *journal.Journal
	// inputs is nil once the run has finished.
	inputs atomic.Pointer[inputs]
	// stop asks the run to end, with a verdict as the cause. messaged is notified when the user has sent it a message.
	stop     context.CancelCauseFunc
	messaged async.Signal
	// slot is closed once the run may leave the queue, and done once it has finished or the host is ending.
	// ended is closed before that, when all that is left are its hooks, which may themselves act on it.
	slot, ended, done chan struct{}
	// adopted is closed once a new host knows what has become of the run's agent.
	adopted chan struct{}

	// secrets are kept out of the log. The list is replaced, and never changed in place.
	secrets atomic.Pointer[[]string]
	// logFull says that the agent's output is no longer logged, and eventsLost that a write to the log has failed.
	logFull, eventsLost atomic.Bool

	// endMu keeps a message from being stored while the inputs are deleted.
	endMu sync.Mutex
	// saveMu is held from a change of the record until that is saved and its events are logged.
	saveMu sync.Mutex
	mu     sync.Mutex // never held over input or output
	record store.RunRecord
}

func (m *Manager) newRun(record store.RunRecord) *Run {
	return &Run{
		manager: m, id: record.ID, sandboxID: record.SandboxID, task: record.Task, record: record, stop: func(error) {},
		messaged: async.NewSignal(), slot: make(chan struct{}), ended: make(chan struct{}), done: make(chan struct{}),
		adopted: make(chan struct{}),
	}
}

// verdict is the end of a run. As an error, it ends the run even if messages wait for the agent.
type verdict = store.RunVerdict

func failed(reason, hint string) verdict {
	return verdict{Status: protocol.RunFailed, Reason: reason, Hint: hint}
}

// ID is the run's id.
func (run *Run) ID() string { return run.id }

func (run *Run) snapshot() store.RunRecord {
	run.mu.Lock()
	defer run.mu.Unlock()
	return run.record
}

func (run *Run) progress() store.RunProgress { return run.snapshot().Progress }

// isWorking is false once the run's agent has ended for good.
func (run *Run) isWorking() bool { return takesMessages(run.progress()) }

func takesMessages(p store.RunProgress) bool { return p.Step != "" && p.Step != store.StepEnd }

func (run *Run) isDone() bool { return async.IsClosed(run.done) }

func now() time.Time { return time.Now().UTC() }

// awaitAdoption waits for a new host to learn how the run stands, and not for long.
func (run *Run) awaitAdoption(ctx context.Context) {
	if !async.IsClosed(run.adopted) {
		async.Wait(ctx, session.AdoptionTimeout, run.adopted)
	}
}

// Describe does not wait for the run, except for a moment in a new host.
func (run *Run) Describe(ctx context.Context) protocol.Run {
	run.awaitAdoption(ctx)
	return run.describe()
}

// describe tells what has become of the run's sandbox and its work since.
func (run *Run) describe() protocol.Run {
	record := run.snapshot()
	info, s := record.Run, run.manager.sandboxes.ByID(record.SandboxID)
	info.Refused, info.Queued, info.Landed = describeRefusals(record, s), len(record.Progress.Messages), hasLanded(record, s)
	if info.Checks == nil {
		info.Checks = []protocol.CheckResult{}
	}
	if s != nil {
		info.Project = s.Record().Project // it may have moved
	}
	if s != nil && record.Task != "" && !record.EndedAt.IsZero() && !info.Landed && !s.Record().TaskOn(record.Task).IsOpen() {
		info.Removed = true
	}
	if info.PreservedPath != "" && (s == nil || !s.Record().HoldsName()) {
		info.Removed, info.PreservedPath, info.Lacks = true, "", nil
	}
	return info
}

// awaitEnd is Wait without the hooks.
func (run *Run) awaitEnd(ctx context.Context) error {
	select {
	case <-run.ended:
	case <-run.done:
	case <-ctx.Done():
		return ctx.Err()
	}
	return nil
}

// Wait returns the run once it has finished.
func (run *Run) Wait(ctx context.Context) (protocol.Run, error) {
	select {
	case <-run.done:
		return run.describe(), nil
	case <-ctx.Done():
		return protocol.Run{}, ctx.Err()
	}
}

// Cancel ends the agent with all its descendants, keeps its work, and waits.
// A run that has finished keeps its status, and its failure or its question leaves the inbox.
func (run *Run) Cancel(ctx context.Context) (protocol.Run, error) {
	if run.isDone() || async.IsClosed(run.ended) {
		run.dismiss()
		run.manager.announce(run)
		return run.describe(), nil
	}
	run.stop(verdict{Status: protocol.RunCancelled})
	return run.Wait(ctx)
}

func (run *Run) dismiss() {
	if needsUser(run.snapshot()) {
		run.update(func(r *store.RunRecord) { r.Dismissed = true })
	}
}

// Seq is the number of the latest event.
func (run *Run) Seq() int64 {
	seq, _ := run.journal.Extent()
	return seq
}

// Follow passes on the events after since, to the last or until ctx ends. Each is a protocol.RunEvent in JSON, which take must not keep.
func (run *Run) Follow(ctx context.Context, since int64, take func(event []byte)) error {
	finished := false
	conclude := func(event journal.Line) {
		// Whoever hears of the end must find the run ended.
		finished = event.Type() == protocol.EventFinished
		if finished {
			_, _ = run.Wait(ctx)
		}
		take(event)
	}
	if err := run.journal.Follow(ctx, since, conclude); err != nil {
		return err
	}
	// A full disk may have had no room for that event.
	result, err := run.Wait(ctx)
	if err == nil && !finished && run.snapshot().LastSeq == 0 && !result.EndedAt.IsZero() && since <= run.Seq() {
		event, err := json.Marshal(protocol.RunEvent{
			Run: result.ID, Seq: run.Seq() + 1, Type: protocol.EventFinished, Iteration: result.Iterations, Time: result.EndedAt, Result: &result,
		})
		if err != nil {
			return err
		}
		take(event)
	}
	return nil
}

// update changes the record and logs the events, as one step that a crash cannot split.
// The run goes on if the record cannot be saved, since its work lies elsewhere.
func (run *Run) update(change func(*store.RunRecord), events ...protocol.RunEvent) {
	before, after := run.save(change, events)
	if after.Status != before.Status || after.Iterations != before.Iterations || after.WaitingFor != before.WaitingFor ||
		len(after.Progress.Messages) != len(before.Progress.Messages) || after.Landed != before.Landed {
		info := run.describe()
		run.manager.sandboxes.Events.Publish(info.Project, session.Event{Run: &info})
	}
}

func (run *Run) save(change func(*store.RunRecord), events []protocol.RunEvent) (before, after store.RunRecord) {
	run.saveMu.Lock()
	defer run.saveMu.Unlock()
	run.mu.Lock()
	before = run.record
	change(&run.record)
	after = run.record
	run.mu.Unlock()
	after.Outbox = slices.Clone(events)
	for i, event := range events {
		after.Outbox[i], after.OutboxAfter = run.complete(event), run.Seq()
	}
	run.logFailure("save a run", run.manager.store.Save(after))
	for _, event := range after.Outbox {
		_ = run.add(event) // it has warned
	}
	return before, after
}

// advance is update for the run's progress alone.
func (run *Run) advance(change func(*store.RunProgress), events ...protocol.RunEvent) {
	run.update(func(r *store.RunRecord) { change(&r.Progress) }, events...)
}

func (run *Run) logFailure(what string, err error) {
	if err != nil {
		run.manager.sandboxes.Log.Error("could not "+what, "run", run.id, "error", err)
	}
}
