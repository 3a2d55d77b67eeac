package monitor

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
)

const (
	syncTimeout = time.Minute
	// catchUpTimeout is as long as a busy checkout may hold up a command.
	catchUpTimeout = 3 * time.Second
)

// commitSync is the outcome of the last sync.
type commitSync struct {
	mu sync.Mutex
	// stamp is the checkout's at that time, or "" if it failed. notes say what it left for the user to do.
	stamp string
	notes []string
}

// Sync waits until the commits of a running sandbox are on both sides, and returns what is left for the user to do.
func (m *Monitor) Sync(ctx context.Context) (notes []string) {
	m.awaitSync(ctx, syncTimeout)
	m.commits.mu.Lock()
	defer m.commits.mu.Unlock()
	return m.commits.notes
}

// CatchUp is Sync before a command, since a commit that builds on a stale tip would make the two sides diverge.
// It does not wait long, and the sync goes on without it.
func (m *Monitor) CatchUp(ctx context.Context) { m.awaitSync(ctx, catchUpTimeout) }

func (m *Monitor) awaitSync(ctx context.Context, timeout time.Duration) {
	if _, same := m.stamp(); !same && m.guest() != nil {
		async.Wait(ctx, timeout, m.request(false).synced)
	}
}

// stamp returns the checkout's stamp, and whether that is the one of the last sync.
func (m *Monitor) stamp() (string, bool) {
	stamp := m.record.Checkout().Stamp()
	m.commits.mu.Lock()
	defer m.commits.mu.Unlock()
	return stamp, stamp == m.commits.stamp
}

// syncCommits is the loop's first step. It reports false if it should be tried again.
func (m *Monitor) syncCommits() bool {
	record, client := m.record.Get(), m.guest()
	if client == nil || record.Phase != store.Live {
		return false
	}
	if _, same := m.stamp(); same {
		return true
	}
	ctx, cancel := context.WithTimeout(m.ctx, syncTimeout)
	defer cancel()
	return m.WithCheckout(ctx, hostguard.Unattended(record), func(c *checkout.Host) error {
		stamp := c.Stamp()
		notes, err := c.With(client).Sync(ctx, false)
		if err != nil {
			stamp = ""
			// Another git that holds a lock, or a sandbox that is stopping, is not worth a warning.
			if !strings.Contains(err.Error(), ".lock") && m.guest() == client && !protocol.IsKind(err, protocol.KindCancelled) {
				notes = append(notes, "the commits of "+record.Name+" are not in step with the host: "+err.Error())
			}
		}
		m.MarkSynced(stamp, notes)
		return err
	}) == nil
}

// MarkSynced records that the two sides were in step at that stamp, and announces the notes that are new.
func (m *Monitor) MarkSynced(stamp string, notes []string) {
	m.commits.mu.Lock()
	old := m.commits.notes
	m.commits.stamp, m.commits.notes = stamp, notes
	m.commits.mu.Unlock()
	for _, note := range notes {
		if !slices.Contains(old, note) {
			m.host.Events.Warn(m.record.Get().Project, "%s", note)
		}
	}
}
