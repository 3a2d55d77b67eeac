// Package runs starts agents in sandboxes: unattended, as runs with a record and a log, or on their own interface.
// It uses sandboxes through leases as any client does, and package session knows nothing of it.
package runs

import (
	"cmp"
	"context"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

// The host keeps this many finished runs, with this many bytes of logs.
const maxKeptRuns, maxKeptLogs = 1000, 1 << 30

// Manager holds the runs of one state directory. It is safe for concurrent use.
type Manager struct {
	sandboxes *session.Registry
	store     store.Runs
	started   time.Time
	// admitMu is held from checking that a directory and a slot are free for a run to recording the run.
	admitMu    sync.Mutex
	interfaces interfaces
	loans      loans
	attention  attention

	mu sync.Mutex
	// runs are oldest first, also those of each sandbox, by its id.
	runs      []*Run
	bySandbox map[string][]*Run
}

// Open loads the runs, calls sandboxes.Start, and goes on with the runs that the last host left, until sandboxes is closed.
func Open(sandboxes *session.Registry) *Manager {
	m := &Manager{sandboxes: sandboxes, store: store.Runs(filepath.Join(sandboxes.StateDir, "runs")), started: now()}
	m.bySandbox, m.attention.since = map[string][]*Run{}, m.started
	records, unreadable := m.store.Load()
	slices.SortFunc(records, func(a, b store.RunRecord) int { return a.StartedAt.Compare(b.StartedAt) })
	var unfinished []func()
	for _, record := range records {
		if work, err := m.load(record); err != nil {
			unreadable = append(unreadable, err)
		} else if work != nil {
			unfinished = append(unfinished, work)
		}
	}
	sandboxes.ReportUnreadable(unreadable)
	sandboxes.Pruner.AddStep(m.expire)
	for _, s := range sandboxes.All() {
		m.loadLoans(s)
		m.attention.compare(s.ID(), m.linesOf(s))
	}
	m.releaseSlot()
	sandboxes.Start(m)
	for _, work := range unfinished {
		sandboxes.Workers.Go(work)
	}
	for _, s := range sandboxes.All() {
		sandboxes.Workers.Go(func() { m.adoptInterfaces(s) })
	}
	return m
}

func (m *Manager) add(run *Run) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.runs, m.bySandbox[run.sandboxID] = append(m.runs, run), append(m.bySandbox[run.sandboxID], run)
}

func (m *Manager) all() []*Run {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.runs)
}

func (m *Manager) unfinished() []*Run { return slices.DeleteFunc(m.all(), (*Run).isDone) }

func (m *Manager) runsIn(sandboxID string) []*Run {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.bySandbox[sandboxID])
}

func (m *Manager) byID(id string) *Run {
	all := m.all()
	if i := slices.IndexFunc(all, func(run *Run) bool { return run.id == id }); i >= 0 {
		return all[i]
	}
	return nil
}

// Find returns the run with that id, in any project, or else the latest of the sandbox with that name or id.
func (m *Manager) Find(caller session.Caller, ref string) (*Run, error) {
	if run := m.byID(ref); run != nil {
		return run, nil
	}
	if s, err := m.sandboxes.Get(caller, ref); err == nil {
		if runs := m.runsIn(s.ID()); len(runs) > 0 {
			return runs[len(runs)-1], nil
		}
		return nil, protocol.Errorf(protocol.KindNotFound, "%s has had no run", ref).WithHint("`berth run %s \"THE TASK\"` starts one", ref)
	}
	// A run's own sandbox is deleted if nothing was written in it.
	for _, run := range slices.Backward(m.all()) {
		if record := run.snapshot(); record.Sandbox == ref && record.Project == caller.Project() {
			return run, nil
		}
	}
	return nil, protocol.Errorf(protocol.KindNotFound, "there is no run %q", ref).WithHint("`berth runs` lists them")
}

// List describes runs, newest first.
func (m *Manager) List(ctx context.Context, caller session.Caller, params protocol.ListRunsParams) protocol.Runs {
	ctx, cancel := context.WithTimeout(ctx, session.AdoptionTimeout)
	defer cancel()
	listed := []protocol.Run{}
	for _, run := range slices.Backward(m.all()) {
		if params.All || run.describe().Project == caller.Project() {
			listed = append(listed, run.Describe(ctx))
		}
	}
	return protocol.Runs{Runs: listed}
}

// Active counts the runs that have not finished.
func (m *Manager) Active() int { return len(m.unfinished()) }

// SandboxRef returns the id of a run's sandbox if ref is the id of a run and not the name of a sandbox, and else ref itself.
func (m *Manager) SandboxRef(caller session.Caller, ref string) (string, error) {
	run := m.meantBy(caller, ref)
	if run == nil {
		return ref, nil
	}
	s, err := m.sandboxOf(run.snapshot())
	if err != nil {
		return "", err
	}
	return s.ID(), nil
}

func (m *Manager) meantBy(caller session.Caller, ref string) *Run {
	if !strings.HasPrefix(ref, idPrefix) {
		return nil
	}
	if _, err := m.sandboxes.Get(caller, ref); err == nil {
		return nil
	}
	return m.byID(ref)
}

// Sandbox returns the sandbox that a name, an id or a run's id stands for.
func (m *Manager) Sandbox(ctx context.Context, caller session.Caller, ref string) (*session.Sandbox, error) {
	run := m.meantBy(caller, ref)
	if run == nil {
		return m.sandboxes.Find(caller, ref)
	}
	record := run.snapshot()
	s, err := m.sandboxOf(record)
	if err == nil && awaitsMigration(record, s) && record.Merge == nil && len(record.Commits) > 0 && !session.IsPassive(ctx) {
		err = s.Reopen(ctx, caller, true)
	}
	if err != nil {
		return nil, err
	}
	return m.sandboxes.Find(caller, s.ID())
}

// SandboxForRules is Sandbox that also takes the id of a run whose sandbox is removed, since resuming the run brings that back.
func (m *Manager) SandboxForRules(ctx context.Context, caller session.Caller, ref string) (*session.Sandbox, error) {
	if run := m.meantBy(caller, ref); run != nil {
		return m.sandboxOf(run.snapshot())
	}
	return m.Sandbox(ctx, caller, ref)
}

// awaitsMigration reports whether a run's record is one in which the run removed its sandbox even if the work had not landed.
// When it is needed, that sandbox is restored as the temporary one that a run now leaves.
func awaitsMigration(run store.RunRecord, s *session.Sandbox) bool {
	return run.Owned && run.Removed && !s.Record().Temporary
}

func (m *Manager) sandboxOf(run store.RunRecord) (*session.Sandbox, error) {
	if s := m.sandboxes.ByID(run.SandboxID); s != nil {
		return s, nil
	}
	gone := protocol.Errorf(protocol.KindNotFound, "the sandbox of %s has been deleted", run.ID)
	if len(run.Commits) > 0 && run.Branch != "" {
		return nil, gone.WithHint("the run ended on the branch %s", run.Branch)
	}
	if run.Removed && run.Merge == nil {
		return nil, gone.WithHint("the run wrote nothing")
	}
	return nil, gone
}

// trim deletes the runs that ended first, beyond the bounds. No work goes with one: that is in its sandbox and its branch.
func (m *Manager) trim() {
	finished := slices.DeleteFunc(m.all(), func(run *Run) bool { return !run.isDone() })
	slices.SortStableFunc(finished, func(a, b *Run) int { return b.snapshot().EndedAt.Compare(a.snapshot().EndedAt) })
	var size int64
	for i, run := range finished {
		size += m.store.LogSize(run.ID())
		if i >= maxKeptRuns || size > maxKeptLogs {
			run.logFailure("delete an old run", m.delete(run))
		}
	}
}

func (m *Manager) delete(run *Run) error {
	if err := m.store.Delete(run.ID()); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	isRun := func(other *Run) bool { return other == run }
	m.runs, m.bySandbox[run.sandboxID] = slices.DeleteFunc(m.runs, isRun), slices.DeleteFunc(m.bySandbox[run.sandboxID], isRun)
	if len(m.bySandbox[run.sandboxID]) == 0 {
		delete(m.bySandbox, run.sandboxID)
	}
	return nil
}

// expire is the step of a prune that deletes the runs which ended long ago, unless their sandbox is pinned.
func (m *Manager) expire(pass *session.PrunePass) {
	for _, run := range m.all() {
		record := run.snapshot()
		sandbox := store.Record{Project: record.Project, State: checkout.State{Tree: record.Project}}
		if s := m.sandboxes.ByID(record.SandboxID); s != nil {
			sandbox = s.Record()
		}
		rules := pass.Rules(sandbox)
		if rules == nil || !pass.DeletesLogs(rules) || !run.isDone() || sandbox.Pinned ||
			time.Since(record.EndedAt) < cmp.Or(rules.KeepRuns.Duration, settings.DefaultKeepRuns) {
			continue
		}
		reason := "ended " + session.Ago(record.EndedAt) + " ago"
		item := protocol.Pruned{Kind: protocol.PrunedRun, Name: record.ID, ID: record.ID, Project: record.Project, Reason: reason}
		pass.Remove(&item, func() error { return m.delete(run) })
	}
}
