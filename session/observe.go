package session

import (
	"context"
	"iter"
	"slices"
	"sync"

	"github.com/berth/berth/rpc/protocol"
)

// maxPending is how many changes an observer may fall behind before it hears
// only the latest of each sandbox. Past maxCoalesced the oldest are dropped.
const (
	maxPending   = 256
	maxCoalesced = 4096
)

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
	wake    chan struct{}
	pending []Event
}

type observers struct {
	mu   sync.Mutex // guards list and each observer's pending
	list []*observer
}

// Observe yields the events of a project, from the call
// until ctx ends. A slow consumer delays nobody.
func (r *Registry) Observe(ctx context.Context, project string) iter.Seq[Event] {
	all, o := &r.observers, &observer{project: project, wake: make(chan struct{}, 1)}
	all.mu.Lock()
	all.list = append(all.list, o)
	all.mu.Unlock()
	context.AfterFunc(ctx, func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		all.list = slices.DeleteFunc(all.list, func(other *observer) bool { return other == o })
		close(o.wake)
	})
	return func(yield func(Event) bool) {
		for range o.wake {
			all.mu.Lock()
			changes := o.pending
			o.pending = nil
			all.mu.Unlock()
			for _, event := range changes {
				if !yield(event) {
					return
				}
			}
		}
	}
}

func (all *observers) any(project string) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	return slices.ContainsFunc(all.list, func(o *observer) bool { return o.project == project })
}

func (all *observers) publish(project string, event Event) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, o := range all.list {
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
		nudge(o.wake)
	}
}

func nudge(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
