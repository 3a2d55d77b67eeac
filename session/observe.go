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

type observer struct {
	project string
	wake    chan struct{}
	pending []protocol.Sandbox
}

type observers struct {
	mu   sync.Mutex // guards list and each observer's pending
	list []*observer
}

// Observe yields every sandbox of a project whose state changes, from the call
// until ctx ends. A slow consumer delays nobody.
func (r *Registry) Observe(ctx context.Context, project string) iter.Seq[protocol.Sandbox] {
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
	return func(yield func(protocol.Sandbox) bool) {
		for range o.wake {
			all.mu.Lock()
			changes := o.pending
			o.pending = nil
			all.mu.Unlock()
			for _, info := range changes {
				if !yield(info) {
					return
				}
			}
		}
	}
}

func (all *observers) publish(info protocol.Sandbox) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, o := range all.list {
		if o.project != info.Project {
			continue
		}
		if len(o.pending) >= maxPending {
			o.pending = slices.DeleteFunc(o.pending, func(old protocol.Sandbox) bool { return old.ID == info.ID })
			o.pending = o.pending[max(0, len(o.pending)-maxCoalesced):]
		}
		o.pending = append(o.pending, info)
		nudge(o.wake)
	}
}

func nudge(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
