package runs

import (
	"time"

	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/store"
)

// hasLanded reports whether a finished run's work has been merged or pushed. s is its sandbox, or nil if that has been deleted.
func hasLanded(record store.RunRecord, s *session.Sandbox) bool {
	switch work := record.Work; {
	case record.Merge != nil:
		return work == nil || work.Files > 0 || len(record.Commits) > 0
	case record.Landed:
		return true
	case s == nil || record.EndedAt.IsZero() || work != nil && work.Files == 0:
		return false
	}
	isOfRun := func(landing time.Time) bool {
		return landing.After(record.EndedAt) && (record.ClearedAt.IsZero() || !landing.After(record.ClearedAt))
	}
	sandbox := s.Record()
	last := sandbox.WorkOf(record.Task)
	isWhole := !last.LeftUncommitted || record.Work == nil || record.Work.Uncommitted == 0
	return isWhole && isOfRun(last.LandedAt) || record.Task == "" && isOfRun(sandbox.Pending.MergedAt)
}

// noteFate records that a run's work has landed, which must be known after its sandbox has been deleted, or has gone without that.
func (run *Run) noteFate(s *session.Sandbox) {
	switch record := run.snapshot(); {
	case record.EndedAt.IsZero() || record.Landed || record.Merge != nil:
	case hasLanded(record, s):
		run.update(func(r *store.RunRecord) { r.Landed = true })
	case record.ClearedAt.IsZero() && record.Work != nil && record.Work.Files > 0 && isCleared(record, s):
		run.update(func(r *store.RunRecord) { r.ClearedAt = now() })
	}
}

// isCleared reports whether the work that waited when a run ended no longer does. A shared sandbox's is the user's to commit.
func isCleared(record store.RunRecord, s *session.Sandbox) bool {
	sandbox := s.Record()
	if record.Task != "" {
		return !s.TaskHasWork(record.Task)
	}
	return !sandbox.SharesUserTree() && sandbox.Pending.Since.IsZero() && s.UnlandedSince().IsZero()
}
