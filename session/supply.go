package session

import (
	"context"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/watch"
)

// readyToWatch waits for a sandbox that is being made, and starts one whose files are inside.
func (s *Sandbox) readyToWatch(ctx context.Context) error {
	if record := s.snapshot(); record.HostPath == "" || record.Phase != store.Live {
		_, err := s.Guest(ctx)
		return err
	}
	s.touch()
	return nil
}

// supply watches the sandbox's tree for a feed, until life ends.
func (s *Sandbox) supply(life context.Context, f *feed) {
	report := func(batch watch.Batch) {
		for _, sandbox := range s.registry.feeds.publish(f, batch) {
			sandbox.alertRisks(batch.Risks)
			sandbox.stir()
		}
	}
	spec := s.layout().WatchSpec()
	if !spec.OnHost {
		s.supplyFromGuest(life, f, spec, report)
		return
	}
	watcher, err := watch.Start(spec, report)
	f.err = err
	if close(f.ready); err == nil {
		<-life.Done()
		s.logFailure("stop watching", watcher.Close())
	}
}

// supplyFromGuest goes on across stops. The resync waits for the next start, since an
// editor answers it by reading files, which would start the sandbox again.
func (s *Sandbox) supplyFromGuest(life context.Context, f *feed, spec watch.Spec, report func(watch.Batch)) {
	var next func() (watch.Batch, error)
	client, err := s.Guest(life)
	if err == nil {
		next, err = client.Watch(life, spec)
	}
	f.err = err
	if close(f.ready); err != nil {
		return
	}
	for {
		for err == nil {
			var batch watch.Batch
			if batch, err = next(); err == nil {
				report(batch)
			}
		}
		// A connection that ends may end its streams a moment before it says so.
		select {
		case <-life.Done():
			return
		case <-client.Done():
		case <-time.After(time.Second):
			report(watch.Batch{Resync: true, Ended: true, Notice: "edits are no longer reported: " + err.Error()})
			return
		}
		if client = s.awaitLink(life); client == nil {
			return
		}
		if next, err = client.Watch(life, spec); err == nil {
			report(watch.Batch{Resync: true})
		}
	}
}

// awaitLink returns the guest once the sandbox runs, or nil once ctx ends.
func (s *Sandbox) awaitLink(ctx context.Context) *guest.Client {
	for {
		s.mu.Lock()
		linked := s.linked
		s.mu.Unlock()
		if client := s.connected(); client != nil {
			return client
		}
		select {
		case <-linked:
		case <-ctx.Done():
			return nil
		}
	}
}
