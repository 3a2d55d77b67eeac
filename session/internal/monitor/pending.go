package monitor

import (
	"time"

	"github.com/berth/berth/session/internal/checkout"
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
