package session

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"sync"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/store"
)

// Inspect is Describe after a look at what may have changed behind berth's back.
func (s *Sandbox) Inspect(ctx context.Context, caller Caller) protocol.Sandbox {
	s.registry.examine(ctx, caller, []*Sandbox{s})
	return s.Describe(ctx)
}

// examine looks for drift and for loss, and does not wait long for an engine.
func (r *Registry) examine(ctx context.Context, caller Caller, sandboxes []*Sandbox) {
	ctx, cancel := context.WithTimeout(ctx, lookupPatience)
	defer cancel()
	began, read := time.Now(), r.configsByTree(caller)
	var looks sync.WaitGroup
	for _, s := range sandboxes {
		if record := s.snapshot(); record.Phase == store.Live {
			c, err := read(record)
			measure := s.measureDrift(c, err, began)
			looks.Go(func() {
				measure(ctx)
				s.lookForLoss(ctx)
			})
		}
	}
	looks.Wait()
}

// configsByTree returns what reads the configs of sandboxes' trees, once for each.
func (r *Registry) configsByTree(caller Caller) func(store.Record) (*configs, error) {
	reads := map[string]func() (*configs, error){}
	return func(record store.Record) (*configs, error) {
		if reads[record.Tree] == nil {
			reads[record.Tree] = sync.OnceValues(func() (*configs, error) { return r.readConfigs(caller.from(record)) })
		}
		return reads[record.Tree]()
	}
}

// lookForLoss finds an instance or a directory that has been deleted. A running instance's end shows by its link.
func (s *Sandbox) lookForLoss(ctx context.Context) {
	if len(s.turn) > 0 {
		return
	}
	record := s.snapshot()
	lost := s.lostFiles()
	if lost == nil && s.connected() == nil {
		status, err := s.backend.Status(ctx, record.Spec)
		if err != nil {
			return // the next use gives the reason
		}
		if status == backends.Missing {
			lost = backends.ErrMissing
		}
	}
	s.mu.Lock()
	if len(s.turn) == 0 && s.record.Phase == store.Live && s.record.Spec.Instance == record.Spec.Instance {
		s.lost = lost
	}
	s.mu.Unlock()
	s.announce(false)
}

func (s *Sandbox) lostFiles() error {
	record := s.snapshot()
	if _, err := os.Lstat(record.HostPath); record.HostPath == "" || !errors.Is(err, fs.ErrNotExist) && !checkout.AwaitsRefill(s.registry.store.Dir(record.ID)) {
		return nil
	}
	lost := protocol.Errorf(protocol.KindBroken, "%s was deleted outside berth", record.HostPath)
	if record.Checkout == protocol.CheckoutShared {
		return lost.WithHint("put it back, or remove the sandbox")
	}
	return lost.WithHint("`berth recreate %s` brings back what was committed or staged", record.Name)
}

// measure gives each sandbox the size of its files, on the host and with its backend.
func (r *Registry) measure(ctx context.Context, caller Caller, listed []protocol.Sandbox) {
	specs := map[backends.Backend][]backends.Spec{}
	for i, info := range listed {
		if s := r.byID(info.ID); s != nil && s.snapshot().Spec.Placement != nil {
			specs[s.backend] = append(specs[s.backend], s.snapshot().Spec)
		}
		if listed[i].Size = backends.TreeSize(ctx, r.store.Dir(info.ID)); info.Checkout == protocol.CheckoutWorktree {
			listed[i].Size += backends.TreeSize(ctx, info.HostPath)
		}
	}
	for backend, specs := range specs {
		sizes, err := backend.Sizes(ctx, specs)
		if err != nil {
			r.onHost(caller).Warn("some sizes are too small: " + err.Error())
		}
		for i, info := range listed {
			listed[i].Size += sizes[info.ID]
		}
	}
}
