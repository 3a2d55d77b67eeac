package session

import "slices"

// The host keeps this many finished runs, with this many bytes of logs.
const (
	maxKeptRuns = 1000
	maxKeptLogs = 1 << 30
)

// pruneRuns deletes the runs that ended first, beyond those bounds. No work goes with one: that is in its sandbox and its branch.
func (r *Registry) pruneRuns() {
	finished := slices.DeleteFunc(r.allRuns(), func(run *Run) bool { return !run.isDone() })
	slices.SortStableFunc(finished, func(a, b *Run) int { return b.snapshot().EndedAt.Compare(a.snapshot().EndedAt) })
	var size int64
	for i, run := range finished {
		if size += r.runStore.LogSize(run.ID()); i < maxKeptRuns && size <= maxKeptLogs {
			continue
		}
		if err := r.runStore.Delete(run.ID()); err != nil {
			run.logFailure("delete an old run", err)
			continue
		}
		r.mu.Lock()
		r.runs = slices.DeleteFunc(r.runs, func(other *Run) bool { return other == run })
		r.mu.Unlock()
	}
}
