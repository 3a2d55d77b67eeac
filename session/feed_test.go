package session

import (
	"testing"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/watch"
)

func TestASubscriberThatFallsBehindGetsAResyncInBoundedMemory(t *testing.T) {
	slow := &subscriber{wake: make(chan struct{}, 1)}
	all, f := &feeds{}, &feed{subscribers: []*subscriber{slow}}
	for range 1000 {
		all.publish(f, watch.Batch{Changes: []protocol.Change{{Path: "a", Kind: protocol.Changed}}})
	}
	if n := len(slow.backlog); n > maxBacklog || !slow.backlog[0].Resync || slow.backlog[n-1].Seq != 1000 {
		t.Errorf("the backlog is %+v", slow.backlog)
	}
}

func TestAnObserverThatFallsBehindStillHearsTheLatestState(t *testing.T) {
	r := &Registry{}
	changes := r.Observe(t.Context(), "/project")
	for range 10 * maxPending {
		r.observers.publish("/project", Event{Sandbox: &protocol.Sandbox{ID: "a", State: protocol.StateRunning}})
	}
	r.observers.publish("/project", Event{Sandbox: &protocol.Sandbox{ID: "a", State: protocol.StateStopped}})
	heard := 0
	for info := range changes {
		if heard++; info.Sandbox.State == protocol.StateStopped {
			break
		}
	}
	if heard > maxPending {
		t.Errorf("%d changes were kept", heard)
	}
}
