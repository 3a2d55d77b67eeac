package session

import (
	"context"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/watch"
)

// readyToWatch waits for a sandbox that is being made, and starts one whose files are inside.
func (s *Sandbox) readyToWatch(ctx context.Context) error {
	if record := s.snapshot(); record.HostPath == "" || record.Phase != store.Live {
		_, err := s.Guest(ctx)
		return err
	}
	if !isPassive(ctx) {
		s.touch()
	}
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
	client, err := s.reach(Passively(life, true), Caller{})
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

// fleeting is longer than a file can exist and go again without a watcher's telling of it.
const fleeting = 600 * time.Millisecond

// List lists a directory. A file that is new in it may be gone before the watcher looks,
// so subscribers, who may have built on this listing, are then told of that.
func (s *Sandbox) List(ctx context.Context, client *guest.Client, dir string) (protocol.DirListing, error) {
	listing, err := client.List(ctx, dir)
	r, record := s.registry, s.snapshot()
	var fresh []protocol.Change
	for _, entry := range listing.Entries {
		name, inTree := strings.CutPrefix(path.Join(dir, entry.Name), record.Workspace+"/")
		if inTree && time.Since(entry.ModTime).Abs() < 2*fleeting && len(fresh) < watch.MaxBatch {
			fresh = append(fresh, protocol.Change{Path: name, Kind: protocol.Deleted, IsDir: entry.Type == protocol.FileDirectory})
		}
	}
	subscribers := r.feeds.of(s)
	if len(fresh) == 0 || len(subscribers) == 0 {
		return listing, err
	}
	r.workers.Go(func() {
		await(r.ctx, fleeting, nil)
		ctx, cancel := context.WithTimeout(r.ctx, connectTimeout)
		defer cancel()
		exists := func(change protocol.Change) bool {
			_, err := client.Stat(ctx, s.Path(change.Path))
			return !protocol.IsKind(err, protocol.KindNotFound)
		}
		f := subscribers[0].feed
		gone := slices.DeleteFunc(fresh, func(change protocol.Change) bool { return exists(change) || r.feeds.toldLast(f, change) })
		// One that has come back meanwhile may have been told of before this.
		if r.feeds.publish(f, watch.Batch{Changes: gone}); slices.ContainsFunc(gone, exists) {
			r.feeds.publish(f, watch.Batch{Resync: ctx.Err() == nil})
		}
	})
	return listing, err
}
