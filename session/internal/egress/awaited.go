package egress

import (
	"context"
	"net/http"
	"slices"
	"sync"
)

// AwaitedGrants counts the agents in a sandbox whose keys are about to be lent again, as after a restart of the host.
// While there are any, a request that no grant covers waits instead of being refused. The zero value is ready.
type AwaitedGrants struct {
	mu    sync.Mutex
	count int
	// arrived is closed, and cleared, when count falls.
	arrived chan struct{}
}

// Expect counts one agent, until done is called. That may be repeated.
func (a *AwaitedGrants) Expect() (done func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.count++
	return sync.OnceFunc(func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.count--
		if a.arrived != nil {
			close(a.arrived)
			a.arrived = nil
		}
	})
}

// next returns a channel that is closed when some grants have arrived, or nil if none are expected.
func (a *AwaitedGrants) next() <-chan struct{} {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.count > 0 && a.arrived == nil {
		a.arrived = make(chan struct{})
	}
	return a.arrived
}

// grantsFor returns those of a request's route, once one of them has its placeholder or no more are expected.
func (b *Broker) grantsFor(r *http.Request) []*Grant {
	for {
		arrived, grants := b.awaited.next(), b.routed(r.URL.EscapedPath())
		covers := func(g *Grant) bool { return g.Always || takePlaceholder(r.Clone(context.Background()), g.Placeholder) }
		if arrived == nil || slices.ContainsFunc(grants, covers) {
			return grants
		}
		select {
		case <-arrived:
		case <-r.Context().Done():
			return nil
		}
	}
}
