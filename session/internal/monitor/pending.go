package monitor

import (
	"context"
	"time"

	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
)

// notePending records whether a review has found work that has not landed. It needs gitLock.
func (m *Monitor) notePending(review *checkout.Review) {
	last := m.record.Get().Pending
	next := review.Pending(last, time.Now().UTC())
	if next == last {
		return
	}
	m.record.Remember(func(r *store.Record) { r.Pending = next })
	if next.Since != last.Since {
		m.changed()
	}
}

// UnlandedSince is zero if the last look found no work, or only files that have been applied to the user's tree.
func (m *Monitor) UnlandedSince() time.Time {
	record, files := m.record.Get(), m.changedFiles()
	switch {
	case isApplied(files):
		return time.Time{}
	case record.Pending == checkout.Pending{} && len(files) > 0 && len(record.Pushed) == 0:
		return record.LastUsedAt // its record does not tell, but its index does
	}
	return record.Pending.Since
}

func isApplied(files checkout.Touched) bool {
	for _, file := range files {
		if file.Agreed == "" || !file.Same {
			return false
		}
	}
	return len(files) > 0
}

// NoticeMerge finds out whether the target has gained the sandbox's commits by other means than berth's. It needs no guest,
// and runs git only if the target has moved since the last call.
func (m *Monitor) NoticeMerge(ctx context.Context) {
	record := m.record.Get()
	if record.Pending.Head == "" || record.SharesUserTree() || m.gitLock.Held() {
		return
	}
	stamp := record.Pending.Head + m.record.Checkout().TargetStamp()
	if last := m.unmergedStamp.Swap(&stamp); last != nil && *last == stamp {
		return
	}
	// If git cannot say, the work still counts as not landed.
	_ = m.WithCheckout(ctx, hostguard.Unattended(record), func(c *checkout.Host) error {
		if head := m.record.Get().Pending.Head; head != "" && c.TargetHas(ctx, head) {
			m.record.Remember(func(r *store.Record) { r.Pending = checkout.Pending{MergedAt: time.Now().UTC()} })
			m.MarkDirty()
			m.changed()
		}
		return nil
	})
}
