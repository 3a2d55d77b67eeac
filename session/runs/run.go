package runs

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/journal"
	"github.com/berth/berth/session/internal/store"
)

// maxJournal bounds what one run's agent adds to its log.
const maxJournal = 128 << 20

// Run is one run. It is safe for concurrent use.
type Run struct {
	manager *Manager
	journal *journal.Journal
	// stop asks the run to end, with a verdict as the cause.
	stop context.CancelCauseFunc
	// done is closed once the run has finished, or the host is ending.
	done chan struct{}
	// adopted says that an earlier host left it unfinished.
	adopted bool

	// secrets are kept out of the log. They change only between two starts of the agent.
	secrets []string
	// logFull says that the agent's output is no longer logged, and eventsLost that a write to the log has failed.
	logFull, eventsLost atomic.Bool

	mu     sync.Mutex // never held over input or output
	record store.RunRecord
	// concluding says that the agent has ended for good.
	concluding bool
}

// verdict is an end of a run other than success.
type verdict struct {
	status       protocol.RunStatus
	reason, hint string
}

func (v verdict) Error() string { return v.reason }

// ID is the run's id.
func (run *Run) ID() string { return run.snapshot().ID }

func (run *Run) snapshot() store.RunRecord {
	run.mu.Lock()
	defer run.mu.Unlock()
	return run.record
}

func (run *Run) isWorking() bool {
	run.mu.Lock()
	defer run.mu.Unlock()
	return !run.concluding
}

func (run *Run) isDone() bool { return async.IsClosed(run.done) }

func now() time.Time { return time.Now().UTC() }

// Describe waits only for a new host to learn how the run ended, and not for long.
func (run *Run) Describe(ctx context.Context) protocol.Run {
	if run.adopted {
		ctx, cancel := context.WithTimeout(ctx, session.AdoptionTimeout)
		defer cancel()
		_, _ = run.Wait(ctx)
	}
	return run.describe()
}

// describe tells where the sandbox that the run left is now.
func (run *Run) describe() protocol.Run {
	record := run.snapshot()
	info, s := record.Run, run.manager.sandboxes.ByID(record.SandboxID)
	info.Refused = describeRefusals(record, s)
	if s != nil {
		info.Project = s.Record().Project // it may have moved
	}
	if info.PreservedPath != "" && (s == nil || !s.Record().HoldsName()) {
		info.Removed, info.PreservedPath, info.Lacks = true, "", nil
	}
	return info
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

// Cancel ends the agent with all its descendants, keeps its work, and waits. A run that has finished stays as it is.
func (run *Run) Cancel(ctx context.Context) (protocol.Run, error) {
	run.stop(verdict{status: protocol.RunCancelled})
	return run.Wait(ctx)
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

// The methods below are for the goroutine that does the run's work, and for its redactionBuffer.

// update changes the record. The run goes on if it cannot be saved, since its work lies elsewhere.
func (run *Run) update(change func(*store.RunRecord)) {
	run.mu.Lock()
	before := run.record
	change(&run.record)
	record := run.record
	run.mu.Unlock()
	run.logFailure("save a run", run.manager.store.Save(record))
	if record.Status != before.Status || record.Iterations != before.Iterations {
		record.Refused = describeRefusals(record, run.manager.sandboxes.ByID(record.SandboxID))
		run.manager.sandboxes.Events.Publish(record.Project, session.Event{Run: &record.Run})
	}
}

func (run *Run) logFailure(what string, err error) {
	if err != nil {
		run.manager.sandboxes.Log.Error("could not "+what, "run", run.ID(), "error", err)
	}
}

// emit adds one of berth's own events, for which there is always room.
func (run *Run) emit(event protocol.RunEvent) error {
	record := run.snapshot()
	event.Run, event.Iteration, event.Time = record.ID, record.Iterations, now()
	event.Text, event.Tool = run.redact(event.Text), run.redact(event.Tool)
	err := run.journal.Add(event)
	if err != nil && !run.eventsLost.Swap(true) {
		run.manager.sandboxes.Events.Warn(record.Project, "the log of %s is missing events: %v", record.ID, err)
	}
	return err
}

func (run *Run) note(kind protocol.EventType, format string, args ...any) {
	_ = run.emit(protocol.RunEvent{Type: kind, Text: fmt.Sprintf(format, args...)}) // emit has warned
}

// relay adds an event of the agent's.
func (run *Run) relay(event protocol.RunEvent) {
	if more := event.Usage; more != nil {
		run.mu.Lock()
		total := &run.record.Usage
		total.InputTokens, total.OutputTokens = total.InputTokens+more.InputTokens, total.OutputTokens+more.OutputTokens
		total.CacheReadTokens += more.CacheReadTokens
		total.CacheWriteTokens += more.CacheWriteTokens
		total.CostUSD += more.CostUSD
		run.mu.Unlock()
	}
	if _, size := run.journal.Extent(); size < maxJournal {
		_ = run.emit(event) // it has warned
	} else if !run.logFull.Swap(true) {
		run.note(protocol.EventNotice, "the log has reached %d MiB, and the rest of the agent's output is left out", maxJournal>>20)
	}
}

// runReporter puts what is said about a run's work in its log.
type runReporter struct{ *Run }

func (runReporter) Progress(string, int)  {}
func (r runReporter) Warn(message string) { r.note(protocol.EventNotice, "%s", message) }
