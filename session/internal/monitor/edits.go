package monitor

import (
	"cmp"
	"context"
	"iter"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/watch"
)

// Watch returns once the sandbox's workspace is watched, with a sequence number and the
// edits after it. That is since, if all edits from then on are known; if they are not, a
// resync comes first. They end with ctx or at EndSubscriptions, and then ended is called.
func (m *Monitor) Watch(ctx context.Context, since int64, ended func()) (int64, iter.Seq[Edits], error) {
	all := &m.host.feeds
	ctx, cancel := context.WithCancel(ctx)
	sub := &subscriber{monitor: m, cancel: cancel, wake: async.NewSignal()}
	life, stop := context.WithCancel(m.host.Workers.Ctx)
	f, first := all.join(cmp.Or(m.record.Get().HostPath, m.record.ID), sub, since, stop)
	if first {
		m.host.Workers.Go(func() { m.runWatcher(life, f) })
	} else {
		stop()
	}
	context.AfterFunc(ctx, func() {
		all.leave(f, sub)
		ended()
		m.edited.Notify() // the user's tree may need no more watching
	})
	select {
	case <-f.ready:
	case <-ctx.Done():
		return 0, nil, ctx.Err()
	}
	if f.err != nil {
		cancel()
		return 0, nil, f.err
	}
	m.MarkDirty()
	return sub.heard, func(yield func(Edits) bool) {
		defer cancel()
		for ctx.Err() == nil {
			if edits, ok := all.next(f, sub); !ok {
				<-sub.wake
			} else if !yield(edits) || edits.Ended {
				return
			}
		}
	}, nil
}

// EndSubscriptions ends every Watch of the sandbox.
func (m *Monitor) EndSubscriptions() {
	for _, sub := range m.host.feeds.of(m) {
		sub.cancel()
	}
}

// runWatcher publishes the edits of the sandbox's tree to a feed, until life ends.
func (m *Monitor) runWatcher(life context.Context, f *feed) {
	report := func(batch watch.Batch) {
		for _, subscribed := range m.host.feeds.publish(f, batch) {
			subscribed.alertRisks(batch.Risks)
			subscribed.MarkDirty()
		}
	}
	spec := m.record.Checkout().WatchSpec()
	if !spec.OnHost {
		m.runGuestWatcher(life, f, spec, report)
		return
	}
	watcher, err := watch.Start(spec, report)
	f.setReady(err)
	if err == nil {
		<-life.Done()
		m.logFailure("stop watching", watcher.Close())
	}
}

// runGuestWatcher goes on across stops. The resync waits for the next start, since an
// editor answers it by reading files, which would start the sandbox again.
func (m *Monitor) runGuestWatcher(life context.Context, f *feed, spec watch.Spec, report func(watch.Batch)) {
	client := m.guest()
	if client == nil {
		f.setReady(protocol.Errorf(protocol.KindStopped, "%s is stopped", m.record.Get().Name))
		return
	}
	next, err := client.Watch(life, spec)
	f.setReady(err)
	if err != nil {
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
		if !async.Wait(life, time.Second, client.Done()) && life.Err() == nil {
			report(watch.Batch{Resync: true, Ended: true, Notice: "edits are no longer reported: " + err.Error()})
			return
		}
		if client = m.awaitGuest(life); client == nil {
			return
		}
		if next, err = client.Watch(life, spec); err == nil {
			report(watch.Batch{Resync: true})
		}
	}
}

// awaitGuest returns the guest once the sandbox runs, or nil once ctx ends.
func (m *Monitor) awaitGuest(ctx context.Context) *guest.Client {
	for ctx.Err() == nil {
		m.mu.Lock()
		reconnected := m.reconnected
		m.mu.Unlock()
		if client := m.guest(); client != nil {
			return client
		}
		select {
		case <-reconnected:
		case <-ctx.Done():
		}
	}
	return nil
}

// unreportedLife is longer than a file can exist and go again without a watcher reporting it.
const unreportedLife = 600 * time.Millisecond

// List lists a directory. A file that is new in it may be gone again before the watcher looks, and would then never
// be reported. Subscribers may have built on this listing, so they are told of such a deletion here.
func (m *Monitor) List(ctx context.Context, client *guest.Client, dir string) (protocol.DirListing, error) {
	listing, err := client.List(ctx, dir)
	workspace, all, workers := m.record.Get().Workspace, &m.host.feeds, m.host.Workers
	var fresh []protocol.Change
	for _, entry := range listing.Entries {
		name, inTree := strings.CutPrefix(path.Join(dir, entry.Name), workspace+"/")
		if inTree && time.Since(entry.ModTime).Abs() < 2*unreportedLife && len(fresh) < watch.MaxBatch {
			fresh = append(fresh, protocol.Change{Path: name, Kind: protocol.Deleted, IsDir: entry.Type == protocol.FileDirectory})
		}
	}
	subscribers := all.of(m)
	if len(fresh) == 0 || len(subscribers) == 0 {
		return listing, err
	}
	workers.Go(func() {
		async.Sleep(workers.Ctx, unreportedLife)
		ctx, cancel := context.WithTimeout(workers.Ctx, guestTimeout)
		defer cancel()
		exists := func(change protocol.Change) bool {
			_, err := client.Stat(ctx, workspace+"/"+change.Path)
			return !protocol.IsKind(err, protocol.KindNotFound)
		}
		f := subscribers[0].feed
		gone := slices.DeleteFunc(fresh, func(change protocol.Change) bool { return exists(change) || all.isLatest(f, change) })
		all.publish(f, watch.Batch{Changes: gone})
		// A file that has come back meanwhile may have been reported before this deletion.
		if slices.ContainsFunc(gone, exists) {
			all.publish(f, watch.Batch{Resync: ctx.Err() == nil})
		}
	})
	return listing, err
}
