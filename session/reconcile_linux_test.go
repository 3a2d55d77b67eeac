package session

import (
	"context"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// failingStart is a backend whose Start fails while it has a failure.
type failingStart struct {
	backends.Backend
	failure error
}

func (b *failingStart) Start(ctx context.Context, spec backends.Spec) error {
	if b.failure != nil {
		return b.failure
	}
	return b.Backend.Start(ctx, spec)
}

func TestOnlyALastingFailureToStartShowsAsBroken(t *testing.T) {
	t.Parallel()
	l := newLab(t, "native", nil)
	backend := &failingStart{Backend: l.registry.Backends[0]}
	l.registry.Backends[0] = backend
	s := l.create(protocol.Options{}).Sandbox
	for _, c := range []struct {
		failure error
		want    protocol.State
	}{
		{protocol.Errorf(protocol.KindFailed, "the engine is shutting down"), protocol.StateStopped},
		{protocol.Errorf(protocol.KindBroken, "a volume has gone"), protocol.StateBroken},
	} {
		rig.Must(t, s.Stop(t.Context(), l.caller()))
		backend.failure = c.failure
		if err := s.Start(t.Context(), l.caller()); err == nil || s.describe().State != c.want {
			t.Errorf("after %q the start gave %v, and the sandbox is %s", c.failure, err, s.describe().State)
		}
		backend.failure = nil
		rig.Must(t, s.Start(t.Context(), l.caller()))
	}
}
