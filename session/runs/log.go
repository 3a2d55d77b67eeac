package runs

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/journal"
)

// maxJournal bounds what one run's agent adds to its log.
const maxJournal = 128 << 20

func eventf(kind protocol.EventType, format string, args ...any) protocol.RunEvent {
	return protocol.RunEvent{Type: kind, Text: fmt.Sprintf(format, args...)}
}

// complete makes an event ready for the log.
func (run *Run) complete(event protocol.RunEvent) protocol.RunEvent {
	run.mu.Lock()
	event.Iteration = run.record.Iterations
	run.mu.Unlock()
	event.Run, event.Time = run.id, now()
	event.Text, event.Tool, event.Call = run.redact(event.Text), run.redact(event.Tool), run.redact(event.Call)
	return event
}

func (run *Run) add(event protocol.RunEvent) error {
	err := run.journal.Add(event)
	if err != nil && !run.eventsLost.Swap(true) {
		run.manager.sandboxes.Events.Warn(run.snapshot().Project, "the log of %s is missing events: %v", run.id, err)
	}
	return err
}

// emit adds one of berth's own events, for which there is always room. One that belongs to a step of the run goes with update.
func (run *Run) emit(event protocol.RunEvent) error { return run.add(run.complete(event)) }

func (run *Run) note(format string, args ...any) {
	_ = run.emit(eventf(protocol.EventNotice, format, args...)) // it has warned
}

// relay adds an event of the agent's.
func (run *Run) relay(event protocol.RunEvent) {
	if event.Usage != nil {
		run.mu.Lock()
		run.record.Usage = run.record.Usage.Plus(*event.Usage)
		run.mu.Unlock()
	}
	if _, size := run.journal.Extent(); size < maxJournal {
		_ = run.emit(event) // it has warned
	} else if !run.logFull.Swap(true) {
		run.note("the log has reached %d MiB, and the rest of the agent's output is left out", maxJournal>>20)
	}
}

// logged is how much of an agent's output is in the log: all up to the piece that ends at offset, and so many events of that piece.
type logged struct {
	offset int64
	events int
}

// has reports whether an event is in the log already, given each event of the output in turn.
func (l *logged) has(offset int64) bool {
	if offset == l.offset && l.events > 0 {
		l.events--
		return true
	}
	return offset < l.offset
}

// readBack finds how far the present turn has been logged. It also restores the usage, which is not saved at each event.
func (run *Run) readBack() (upTo logged, err error) {
	var usage protocol.Usage
	after := run.progress().Turn.After
	err = run.journal.Read(0, func(line journal.Line) {
		var event protocol.RunEvent
		if line.Type() == protocol.EventUsage && json.Unmarshal(line, &event) == nil && event.Usage != nil {
			usage = usage.Plus(*event.Usage)
		}
		switch offset := line.Number("offset"); {
		case offset == 0 || line.Number("seq") <= after:
		case offset == upTo.offset:
			upTo.events++
		default:
			upTo = logged{offset: offset, events: 1}
		}
	})
	_, size := run.journal.Extent()
	run.logFull.Store(size >= maxJournal)
	run.mu.Lock()
	defer run.mu.Unlock()
	if usage.Tokens() >= run.record.Usage.Tokens() {
		run.record.Usage = usage
	}
	return upTo, err
}

// sendOutbox logs the events that the last host saved with the record and did not get to.
func (run *Run) sendOutbox(outbox []protocol.RunEvent, after int64) error {
	if len(outbox) == 0 {
		return nil
	}
	err := run.journal.Read(after, func(line journal.Line) {
		var event protocol.RunEvent
		if len(outbox) > 0 && json.Unmarshal(line, &event) == nil {
			outbox = slices.DeleteFunc(outbox, func(e protocol.RunEvent) bool { return e.Type == event.Type && e.Time.Equal(event.Time) })
		}
	})
	if err != nil {
		return err
	}
	for _, event := range outbox {
		_ = run.add(event) // it has warned
	}
	return nil
}

// runReporter puts what is said about a run's work in its log.
type runReporter struct{ *Run }

func (runReporter) Progress(string, int)  {}
func (r runReporter) Warn(message string) { r.note("%s", message) }
