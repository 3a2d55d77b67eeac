package events

import (
	"testing"

	"github.com/berth/berth/rpc/protocol"
)

func TestAnObserverThatFallsBehindStillHearsTheLatestState(t *testing.T) {
	r := &Bus{}
	changes := r.Observe(t.Context(), "/project")
	for range 10 * maxPending {
		r.Publish("/project", Event{Sandbox: &protocol.Sandbox{ID: "a", State: protocol.StateRunning}})
	}
	r.Publish("/project", Event{Sandbox: &protocol.Sandbox{ID: "a", State: protocol.StateStopped}})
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
