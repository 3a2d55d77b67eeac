package session

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/store"
)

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
		run.logFailure("delete an old run", r.deleteRun(run))
	}
}

func (r *Registry) deleteRun(run *Run) error {
	if err := r.runStore.Delete(run.ID()); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.runs = slices.DeleteFunc(r.runs, func(other *Run) bool { return other == run })
	return nil
}

// expireRuns deletes those that ended long ago, unless their sandbox is pinned.
func (p *pruner) expireRuns() {
	for _, run := range p.registry.allRuns() {
		record := run.snapshot()
		sandbox := store.Record{Project: record.Project, State: checkout.State{Tree: record.Project}}
		if s := p.registry.byID(record.SandboxID); s != nil {
			sandbox = s.snapshot()
		}
		rules := p.rulesFor(sandbox)
		if rules == nil || !run.isDone() || sandbox.Pinned || time.Since(record.EndedAt) < cmp.Or(rules.KeepRuns.Duration, defaultKeepRuns) {
			continue
		}
		p.settle(&due{
			Pruned: protocol.Pruned{Kind: protocol.PrunedRun, Name: record.ID, ID: record.ID, Project: record.Project, Reason: "ended " + since(record.EndedAt) + " ago"},
			remove: func() error { return p.registry.deleteRun(run) },
		})
	}
}
