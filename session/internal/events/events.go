// Package events delivers a project's news to the clients that observe it. A slow client delays nobody.
package events

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"sync"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
)

// An observer that falls maxPending events behind gets only the latest state of each sandbox and run.
// Past maxCoalesced, the oldest events are dropped.
const maxPending, maxCoalesced = 256, 4096

// Event is news of a project. One of its fields is set.
type Event struct {
	// Sandbox has changed its state, its HEAD or its overlaps.
	Sandbox *protocol.Sandbox
	// Run has begun, or changed its status or iteration.
	Run       *protocol.Run
	Alert     *protocol.Alert
	Overlap   *protocol.Overlap
	Listening *protocol.Listening
	Refusal   *protocol.NetRefusal
	// Warning comes from work that no request is waiting for.
	Warning string
}

type observer struct {
	project string
	wake    async.Signal
	pending []Event
}

// Bus connects publishers and observers. The zero value is ready.
type Bus struct {
	mu        sync.Mutex // guards observers and each one's pending events
	observers []*observer
}

// Observe yields the events of a project, from the call until ctx ends.
func (b *Bus) Observe(ctx context.Context, project string) iter.Seq[Event] {
	o := &observer{project: project, wake: async.NewSignal()}
	b.mu.Lock()
	b.observers = append(b.observers, o)
	b.mu.Unlock()
	context.AfterFunc(ctx, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.observers = slices.DeleteFunc(b.observers, func(other *observer) bool { return other == o })
		close(o.wake)
	})
	return func(yield func(Event) bool) {
		for range o.wake {
			b.mu.Lock()
			pending := o.pending
			o.pending = nil
			b.mu.Unlock()
			for _, event := range pending {
				if !yield(event) {
					return
				}
			}
		}
	}
}

// Observed reports whether anyone would hear an event of the project.
func (b *Bus) Observed(project string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.ContainsFunc(b.observers, func(o *observer) bool { return o.project == project })
}

// Publish queues an event for each observer of the project.
func (b *Bus) Publish(project string, event Event) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, o := range b.observers {
		if o.project != project {
			continue
		}
		if len(o.pending) >= maxPending {
			o.pending = slices.DeleteFunc(o.pending, func(old Event) bool {
				return old.Sandbox != nil && event.Sandbox != nil && old.Sandbox.ID == event.Sandbox.ID ||
					old.Run != nil && event.Run != nil && old.Run.ID == event.Run.ID
			})
			o.pending = o.pending[max(0, len(o.pending)-maxCoalesced):]
		}
		o.pending = append(o.pending, event)
		o.wake.Notify()
	}
}

// Warn publishes a warning.
func (b *Bus) Warn(project, format string, args ...any) {
	b.Publish(project, Event{Warning: fmt.Sprintf(format, args...)})
}
