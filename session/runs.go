package session

import (
	"context"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/journal"
	"github.com/berth/berth/session/internal/store"
)

// loadRuns reads the runs, and in the background concludes those that the last host left.
func (r *Registry) loadRuns() (unreadable []error) {
	records, unreadable := r.runStore.Load()
	slices.SortFunc(records, func(a, b store.RunRecord) int { return a.StartedAt.Compare(b.StartedAt) })
	for _, record := range records {
		record.LogPath = r.runStore.Events(record.ID)
		run := &Run{
			registry: r, record: record, concluding: true, done: make(chan struct{}), stop: func(error) {},
			journal: journal.Ended(record.LogPath, record.LastSeq),
		}
		if run.adopted = record.LastSeq == 0; !run.adopted {
			close(run.done)
		} else if opened, err := journal.Open(record.LogPath); err != nil {
			unreadable = append(unreadable, err)
			continue
		} else if run.journal = opened; record.EndedAt.IsZero() {
			run.record.Status = protocol.RunInterrupted
		}
		r.runs = append(r.runs, run)
	}
	return unreadable
}

func (r *Registry) allRuns() []*Run {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.runs)
}

// FindRun returns the run with that id, in any project.
func (r *Registry) FindRun(id string) (*Run, error) {
	for _, run := range r.allRuns() {
		if run.ID() == id {
			return run, nil
		}
	}
	return nil, protocol.Errorf(protocol.KindNotFound, "there is no run %q", id).WithHint("`berth runs` lists them")
}

// Runs describes runs, newest first.
func (r *Registry) Runs(ctx context.Context, caller Caller, params protocol.ListRunsParams) protocol.Runs {
	ctx, cancel := context.WithTimeout(ctx, adoptionPatience)
	defer cancel()
	listed := []protocol.Run{}
	for _, run := range slices.Backward(r.allRuns()) {
		if params.All || run.snapshot().Project == caller.Project() {
			listed = append(listed, run.Describe(ctx))
		}
	}
	return protocol.Runs{Runs: listed}
}

// ActiveRuns counts the runs that would be interrupted if the host ended.
func (r *Registry) ActiveRuns() int {
	return len(slices.DeleteFunc(r.allRuns(), (*Run).isDone))
}

func (r *Registry) byID(id string) *Sandbox {
	for _, s := range r.all() {
		if s.ID() == id {
			return s
		}
	}
	return nil
}

// workingRuns lists the runs whose agent is, or will be, at work in the sandbox.
func (s *Sandbox) workingRuns() []*Run {
	return slices.DeleteFunc(s.registry.allRuns(), func(run *Run) bool { return !run.isWorking() || run.snapshot().SandboxID != s.ID() })
}

// cancelRuns is for an operation that is about to end the sandbox's processes, and does not hold the turn yet.
func (s *Sandbox) cancelRuns(ctx context.Context, reason string) error {
	runs := s.workingRuns()
	for _, run := range runs {
		run.stop(verdict{status: protocol.RunCancelled, reason: reason})
	}
	for _, run := range runs {
		if _, err := run.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Borrow is Find that also takes a run's id. If that run removed its sandbox, the
// sandbox is restored until the caller calls giveBack.
func (r *Registry) Borrow(ctx context.Context, caller Caller, ref string) (s *Sandbox, giveBack func(), err error) {
	s, err = r.Find(caller, ref)
	run, _ := r.FindRun(ref)
	if err == nil || run == nil || isPassive(ctx) {
		return s, func() {}, err
	}
	loan, err := r.borrow(ctx, caller, run.snapshot())
	return loan.Sandbox, func() { loan.end(ctx, caller, false) }, err
}

// loan is the use of a run's sandbox, by one request at a time.
type loan struct {
	*Sandbox
	restored bool
}

func (r *Registry) borrow(ctx context.Context, caller Caller, run store.RunRecord) (loan, error) {
	s := r.byID(run.SandboxID)
	if s == nil {
		gone := protocol.Errorf(protocol.KindNotFound, "the sandbox of %s has been deleted", run.ID)
		if run.Branch != "" {
			gone = gone.WithHint("the run ended on the branch %s", run.Branch)
		}
		return loan{}, gone
	}
	select {
	case s.lent <- struct{}{}:
	case <-ctx.Done():
		return loan{}, ctx.Err()
	}
	var err error
	record := s.snapshot()
	if record.Phase == store.Removed || record.Phase == store.Removing {
		params := protocol.RestoreParams{Sandbox: record.ID}
		r.mu.Lock()
		if r.checkFree(record.Project, record.Name) != nil && !holdsName(record) {
			params.Name = r.freeName(record.Project)
		}
		r.mu.Unlock()
		if _, err = r.restore(ctx, caller, s, params); err == nil {
			return loan{s, true}, nil
		}
		<-s.lent
	}
	return loan{Sandbox: s}, err
}

// end removes a sandbox that was restored for the loan, unless it is to stay.
func (l loan) end(ctx context.Context, caller Caller, stay bool) {
	defer func() { <-l.lent }()
	if l.restored && !stay && len(l.workingRuns()) == 0 {
		ctx, cancel := uncancelled(ctx)
		defer cancel()
		if _, err := l.remove(ctx, caller, removal{byID: true}); err != nil {
			l.registry.onHost(caller).Warn(err.Error())
		}
	}
}
