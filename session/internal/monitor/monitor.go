// Package monitor keeps up with what happens to a sandbox's files and refs. It carries commits between the
// sandbox and the host, keeps an index of the changed files, finds overlaps, raises alerts and feeds live edits.
//
// Each sandbox has one refresh loop. Events and callers only ask it for a pass, so no step calls another.
package monitor

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/events"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/watch"
)

const (
	// syncDelay lets git finish what it has begun, and bounds the work that a busy sandbox causes.
	syncDelay = 100 * time.Millisecond
	// pollInterval stands in for events where the refs cannot be watched. A failed sync is retried after it, doubling up to maxRetry.
	pollInterval, maxRetry = 400 * time.Millisecond, time.Minute
	// An edit is indexed after indexDelay, or after so long that indexing takes at most a tenth of a core.
	indexDelay, indexShare = 150 * time.Millisecond, 10
)

// Host is what the monitors of one host share.
type Host struct {
	Events  *events.Bus
	Workers *async.Group
	Log     *slog.Logger
	Dirs    watch.Dirs

	feeds feeds
	// overlapMu is held while overlaps are worked out and announced.
	overlapMu sync.Mutex
	// refreshing has a key for each large project that is being refreshed in the background.
	refreshing sync.Map

	mu       sync.Mutex
	monitors []*Monitor
}

// Monitor is that of one sandbox. It is safe for concurrent use.
type Monitor struct {
	host   *Host
	record *store.Handle
	// checkout returns the checkout for one operation. changed is called when the sandbox's HEAD or overlaps have changed.
	checkout func(hostguard.Caller) *checkout.Host
	changed  func()
	// ctx ends at Close.
	ctx    context.Context
	cancel context.CancelFunc

	// gitLock is held during each operation on the checkout. It guards the last revisions.
	gitLock   async.Lock
	revisions checkout.Revisions
	// configStamp is the checkout's when its hooks were last looked up.
	configStamp atomic.Pointer[string]
	// unmergedStamp is that of the work and its target when NoticeMerge last looked.
	unmergedStamp atomic.Pointer[string]
	// These wake the loop.
	refsMoved, edited, requested async.Signal
	// polling is set if the refs cannot be watched.
	polling atomic.Bool

	commits commitSync
	index   changeIndex
	risks   riskWatcher

	mu sync.Mutex // guards the rest, and is never held over input or output
	// client is that of the latest connection. reconnected is closed, and replaced, at each new one.
	client      *guest.Client
	reconnected chan struct{}
	// next is the pass that callers are waiting for, which has not begun.
	next *pass
}

// pass is one round of the loop. It syncs commits, and then updates the index if that was asked for.
type pass struct {
	withIndex       bool
	synced, indexed chan struct{}
}

func newPass() *pass { return &pass{synced: make(chan struct{}), indexed: make(chan struct{})} }

// New starts the monitor of a sandbox, which lasts until Close.
func (h *Host) New(record *store.Handle, open func(hostguard.Caller) *checkout.Host, changed func()) *Monitor {
	m := &Monitor{
		host: h, record: record, checkout: open, changed: changed, gitLock: async.NewLock(), next: newPass(),
		refsMoved: async.NewSignal(), edited: async.NewSignal(), requested: async.NewSignal(), reconnected: make(chan struct{}),
	}
	m.revisions = checkout.Revisions{}
	m.ctx, m.cancel = context.WithCancel(h.Workers.Ctx)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.monitors = append(h.monitors, m)
	h.Workers.Go(m.loop)
	return m
}

// Close ends the monitor of a sandbox that has been deleted.
func (m *Monitor) Close() {
	m.cancel()
	m.host.mu.Lock()
	defer m.host.mu.Unlock()
	m.host.monitors = slices.DeleteFunc(m.host.monitors, func(other *Monitor) bool { return other == m })
}

// Connect gives the monitor a new connection to the sandbox.
func (m *Monitor) Connect(client *guest.Client) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.client = client
	close(m.reconnected)
	m.reconnected = make(chan struct{})
}

func (m *Monitor) listen(life context.Context, dir string, heard func(name string)) error {
	stop, err := m.host.Dirs.Listen(dir, heard)
	if err == nil {
		context.AfterFunc(life, stop)
	}
	return err
}

// watchRefs watches the refs on both sides until life ends.
func (m *Monitor) watchRefs(life context.Context) {
	m.polling.Store(false)
	for _, dir := range m.record.Checkout().RefDirs() {
		if m.listen(life, dir, func(string) { m.refsMoved.Notify() }) != nil {
			m.polling.Store(true)
		}
	}
	m.refsMoved.Notify()
}

// guest is nil unless the sandbox is running.
func (m *Monitor) guest() *guest.Client {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.client == nil || async.IsClosed(m.client.Done()) {
		return nil
	}
	return m.client
}

// request returns a pass that begins after this call. Callers that come together share it.
func (m *Monitor) request(withIndex bool) *pass {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.next.withIndex = m.next.withIndex || withIndex
	m.requested.Notify()
	return m.next
}

func (m *Monitor) loop() {
	userTree := m.host.Dirs.Notifier()
	defer userTree.DropUnused()
	// Each of these is nil until a pass is due for its reason. An event never puts off a pass that is due already.
	var syncDue, retryDue, indexDue <-chan time.Time
	retry, indexPause := pollInterval, indexDelay
	for {
		withIndex := false
		select {
		case <-m.ctx.Done():
			close(m.request(false).synced)
			close(m.request(false).indexed)
			return
		case <-m.refsMoved:
			syncDue = unlessDue(syncDue, syncDelay)
			continue
		case <-m.edited:
			indexDue = unlessDue(indexDue, indexPause)
			continue
		case <-userTree.Changed():
			indexDue = unlessDue(indexDue, indexPause)
			continue
		case <-indexDue:
			// Without a client to hear the outcome, the index can wait for the next listing.
			indexDue, withIndex = nil, m.host.Events.Observed(m.record.Get().Project)
		case <-syncDue:
			syncDue = nil
		case <-retryDue:
		case <-m.requested:
		}
		m.mu.Lock()
		p := m.next
		m.next = newPass()
		m.mu.Unlock()

		m.followHooks()
		switch inStep := m.syncCommits(); {
		case m.guest() == nil || inStep && !m.polling.Load():
			retryDue, retry = nil, pollInterval
		case inStep:
			retryDue, retry = time.After(pollInterval), pollInterval
		default:
			retryDue, retry = time.After(retry), min(2*retry, maxRetry)
		}
		close(p.synced)
		if began := time.Now(); withIndex || p.withIndex {
			m.refreshIndex()
			indexPause = max(indexDelay, min(indexShare*time.Since(began), indexTimeout))
		}
		close(p.indexed)
		m.watchUserTree(userTree)
	}
}

func unlessDue(due <-chan time.Time, delay time.Duration) <-chan time.Time {
	if due != nil {
		return due
	}
	return time.After(delay)
}

// WithCheckout runs one operation on the checkout, after any other has ended. operate must not wait for a pass.
func (m *Monitor) WithCheckout(ctx context.Context, caller hostguard.Caller, operate func(*checkout.Host) error) error {
	if err := m.gitLock.Lock(ctx); err != nil {
		return err
	}
	defer m.gitLock.Unlock()
	c := m.checkout(caller)
	c.Revisions = m.revisions
	return operate(c)
}

// WithCurrentCheckout is WithCheckout for a request about the sandbox's work. The commits are
// synced before and after it.
func (m *Monitor) WithCurrentCheckout(ctx context.Context, caller hostguard.Caller, operate func(*checkout.Host) error) error {
	m.Sync(ctx)
	defer m.Sync(ctx)
	return m.WithCheckout(ctx, caller, func(c *checkout.Host) error {
		if err := m.reviseHooks(ctx, c); err != nil {
			return err
		}
		return operate(c)
	})
}

// followHooks keeps a worktree on the user's own hooks when their config changes, without waiting for a request.
func (m *Monitor) followHooks() {
	record := m.record.Get()
	if !record.HasWorktree() || record.Phase != store.Live || m.hooksAreCurrent() {
		return
	}
	m.logFailure("follow the user's hooks", m.WithCheckout(m.ctx, hostguard.Unattended(record), func(c *checkout.Host) error {
		return m.reviseHooks(m.ctx, c)
	}))
}

func (m *Monitor) hooksAreCurrent() bool {
	last := m.configStamp.Load()
	return last != nil && *last == m.record.Checkout().ConfigStamp()
}

// reviseHooks needs gitLock.
func (m *Monitor) reviseHooks(ctx context.Context, c *checkout.Host) error {
	stamp := c.ConfigStamp()
	if m.hooksAreCurrent() {
		return nil
	}
	if err := c.ReviseHooks(ctx); err != nil {
		return err
	}
	m.configStamp.Store(&stamp)
	return nil
}

func (m *Monitor) logFailure(what string, err error) {
	if err != nil {
		m.host.Log.Error("could not "+what, "sandbox", m.record.ID, "error", err)
	}
}
