package monitor

import (
	"context"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
)

const (
	syncTimeout = time.Minute
	// catchUpTimeout is as long as a busy checkout may hold up a command.
	catchUpTimeout = 3 * time.Second
	// staleLock is the age from which a lock of git's is taken to have been left behind.
	staleLock = 3 * time.Second
)

// commitSync is the outcome of the last sync.
type commitSync struct {
	mu sync.Mutex
	// stamp is the checkout's at that time, or "" if it failed. notes say what it left for the user to do.
	stamp string
	notes []string
	// announced are the last notes that were worth a warning.
	announced []string
}

// Sync waits until the commits of a running sandbox are on both sides, and returns what is left for the user to do.
func (m *Monitor) Sync(ctx context.Context) (notes []string) {
	m.awaitSync(ctx, syncTimeout)
	m.commits.mu.Lock()
	defer m.commits.mu.Unlock()
	return m.commits.announced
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
			if lock := checkout.LockedFile(err); lock != "" {
				locked := hostrepo.ErrLocked(lock, "the commits of "+record.Name+" wait")
				notes = append(notes, locked.Message+"; "+locked.Hint)
				// A running git holds its lock for a moment, which is not worth a warning.
				if info, statErr := os.Lstat(lock); statErr != nil || time.Since(info.ModTime()) < staleLock {
					m.markQuietly(notes)
					return err
				}
			} else if !strings.Contains(err.Error(), ".lock") && m.guest() == client && !protocol.IsKind(err, protocol.KindCancelled) {
				notes = append(notes, "the commits of "+record.Name+" are not in step with the host: "+err.Error())
			}
		}
		m.MarkSynced(stamp, notes)
		return err
	}) == nil
}

// markQuietly records a failed sync whose notes are only for those who ask for the status.
func (m *Monitor) markQuietly(notes []string) {
	m.commits.mu.Lock()
	defer m.commits.mu.Unlock()
	m.commits.stamp, m.commits.notes = "", notes
}

// MarkSynced records that the two sides were in step at that stamp, and announces the notes that are new.
func (m *Monitor) MarkSynced(stamp string, notes []string) {
	m.commits.mu.Lock()
	old := m.commits.announced
	m.commits.stamp, m.commits.notes, m.commits.announced = stamp, notes, notes
	m.commits.mu.Unlock()
	for _, note := range notes {
		if !slices.Contains(old, note) {
			m.host.Events.Warn(m.record.Get().Project, "%s", note)
		}
	}
}
