package monitor

import (
	"context"
	"errors"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/watch"
)

const (
	indexTimeout = 30 * time.Second
	// maxWatchedDirs bounds the directories of the user's tree that are watched for one sandbox.
	maxWatchedDirs = 200
)

// changeIndex lists the project's files that a sandbox has changed. It is saved, so overlaps can be found while the sandbox is stopped.
type changeIndex struct {
	// dirty says that the sandbox may have changed files since updatedAt.
	dirty atomic.Bool

	mu        sync.Mutex
	updatedAt time.Time
	// files is never changed, only replaced. It is nil until it has been loaded.
	files checkout.Touched
	// overlaps are the project's that this sandbox has a part in.
	overlaps []protocol.Overlap
}

// MarkDirty notes that the sandbox may have changed files, or that its target may have moved.
func (m *Monitor) MarkDirty() {
	m.index.dirty.Store(true)
	m.edited.Notify()
}

// Reindex has the index of a running sandbox rebuilt, and waits for that up to timeout.
func (m *Monitor) Reindex(ctx context.Context, timeout time.Duration) {
	if m.guest() != nil {
		m.index.dirty.Store(true)
		async.Wait(ctx, timeout, m.request(true).indexed)
	}
}

// RefreshIfDirty brings the index and the unfinished operation of a running sandbox up to date, as far as that is quick.
func (m *Monitor) RefreshIfDirty(ctx context.Context) {
	if m.index.dirty.Load() && !m.gitLock.Held() {
		m.Reindex(ctx, ListTimeout)
	}
}

// Overlaps lists the files that the sandbox has changed and someone else has too, as last worked out.
func (m *Monitor) Overlaps() []protocol.Overlap {
	m.index.mu.Lock()
	defer m.index.mu.Unlock()
	return m.index.overlaps
}

func (m *Monitor) changedFiles() checkout.Touched {
	m.index.mu.Lock()
	defer m.index.mu.Unlock()
	if m.index.files == nil {
		m.index.files = m.record.Checkout().LoadTouched()
	}
	return m.index.files
}

// refreshIndex is the loop's second step. It starts no sandbox: of a stopped one, it only compares the known files with the user's tree.
func (m *Monitor) refreshIndex() {
	ctx, cancel := context.WithTimeout(m.ctx, indexTimeout)
	defer cancel()
	// If git cannot say, the last index stands, and a request for the changes gives the reason.
	_ = m.WithCheckout(ctx, hostguard.Unattended(m.record.Get()), func(c *checkout.Host) error {
		switch client := m.guest(); {
		case m.record.Get().Phase != store.Live:
			return nil
		case client == nil:
			return m.setIndex(ctx, c, c.Contest, m.changedFiles())
		case !m.index.dirty.Load():
			return m.setIndex(ctx, c, c.With(client).Contest, m.changedFiles())
		default:
			return m.rebuildIndex(ctx, c.With(client))
		}
	})
}

// rebuildIndex needs gitLock, as do markIndexed and setIndex.
func (m *Monitor) rebuildIndex(ctx context.Context, c *checkout.Live) error {
	m.markIndexed()
	if err := m.reviseHooks(ctx, c.Host); err != nil {
		return err
	}
	review, err := c.Review(ctx, checkout.ReviewOptions{})
	if err != nil {
		return err
	}
	return m.indexReview(ctx, c, review)
}

// Files is Changes for the files alone. It does not wait for the other sandboxes, or scan for risky files.
func (m *Monitor) Files(ctx context.Context, caller hostguard.Caller, client *guest.Client) (files []protocol.FileChange, err error) {
	err = m.WithCurrentCheckout(ctx, caller, func(c *checkout.Host) error {
		m.markIndexed()
		live := c.With(client)
		review, err := live.Review(ctx, checkout.ReviewOptions{})
		if err != nil {
			return err
		}
		m.logFailure("index the changed files", m.indexReview(ctx, live, review))
		files, err = review.Files(ctx)
		return err
	})
	return files, err
}

// indexReview needs gitLock.
func (m *Monitor) indexReview(ctx context.Context, c *checkout.Live, review *checkout.Review) error {
	files, err := review.Touched(ctx)
	if err != nil {
		return err
	}
	// A file that was in the index already may have changed again.
	defer m.notifyTreeUsers()
	defer m.notePending(review)
	return m.setIndex(ctx, c.Host, c.Contest, files)
}

// markIndexed comes before the files are read, so that an edit meanwhile is not missed.
func (m *Monitor) markIndexed() {
	m.index.dirty.Store(false)
	m.index.mu.Lock()
	defer m.index.mu.Unlock()
	m.index.updatedAt = time.Now()
}

// compareFunc marks which of the files the user's tree has changed too.
type compareFunc = func(ctx context.Context, files, earlier checkout.Touched) (checkout.Touched, error)

func (m *Monitor) setIndex(ctx context.Context, c *checkout.Host, compare compareFunc, files checkout.Touched) error {
	old := m.changedFiles()
	files, err := compare(ctx, files, old)
	if maps.Equal(files, old) {
		return err
	}
	m.index.mu.Lock()
	m.index.files = files
	m.index.mu.Unlock()
	if isApplied(files) != isApplied(old) {
		m.changed()
	}
	m.notifyTreeUsers()
	m.host.UpdateOverlaps(m.record.Get().Project)
	return errors.Join(err, c.SaveTouched(files))
}

// notifyTreeUsers has the other sandboxes compare themselves with the user's tree again, if this one shares that tree.
func (m *Monitor) notifyTreeUsers() {
	record := m.record.Get()
	for _, other := range m.host.liveIn(record.Project) {
		if other != m && other.record.Get().Tree == record.HostPath {
			other.edited.Notify()
		}
	}
}

// watchUserTree has the loop hear of edits to the sandbox's changed files in the user's own tree, while the sandbox has subscribers.
func (m *Monitor) watchUserTree(notifier watch.Notifier) {
	defer notifier.DropUnused()
	record := m.record.Get()
	if len(m.host.feeds.of(m)) == 0 || record.HostPath == record.Tree {
		return
	}
	dirs := map[string]bool{}
	for name := range m.changedFiles() {
		for dir := path.Dir(name); !dirs[dir] && len(dirs) < maxWatchedDirs; dir = path.Dir(dir) {
			dirs[dir] = true
			notifier.Listen(filepath.Join(record.Tree, dir))
		}
	}
}

// Changes lists the sandbox's revision, with its overlaps and alerts. The index is updated on the way.
func (m *Monitor) Changes(
	ctx context.Context, caller hostguard.Caller, client *guest.Client, checks []string,
) (result protocol.ChangesResult, err error) {
	awaitOthers := m.refreshOthers()
	err = m.WithCurrentCheckout(ctx, caller, func(c *checkout.Host) error {
		m.markIndexed()
		live := c.With(client)
		review, err := live.Review(ctx, checkout.ReviewOptions{Alerts: true})
		if err != nil {
			return err
		}
		touched, err := review.Touched(ctx)
		if err != nil {
			return err
		}
		defer m.notePending(review)
		if result, err = review.Status(ctx); err != nil {
			return err
		}
		if err := review.DescribeChecks(ctx, checks, &result); err != nil {
			return err
		}
		if err := m.setIndex(ctx, c, live.Contest, touched); err != nil {
			result.Notes = append(result.Notes, "could not compare with your own tree: "+err.Error())
		}
		return nil
	})
	awaitOthers(ctx)
	m.commits.mu.Lock()
	result.Notes = slices.Concat(result.Notes, m.commits.notes)
	m.commits.mu.Unlock()
	result.Alerts, result.Overlaps = m.WithGuardAlerts(result.Alerts), m.Overlaps()
	return result, err
}

// Applied records which files the two sides now agree on. It is called within the operation that has applied them.
func (m *Monitor) Applied(ctx context.Context, c *checkout.Live) {
	m.logFailure("index the applied files", m.rebuildIndex(ctx, c))
}
