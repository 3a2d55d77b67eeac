package session

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/journal"
	"github.com/berth/berth/session/internal/prompt"
	"github.com/berth/berth/session/internal/store"
)

const (
	defaultSignal = "<promise>COMPLETE</promise>"
	defaultIdle   = 10 * time.Minute
	// A subscription's limit may take five hours to reset. Whoever starts a single iteration is likely to be watching.
	loopMaxWait, singleMaxWait = 6 * time.Hour, 2 * time.Minute
	maxLabel                   = 200
)

// task is what a run is to do. It lives only in memory.
type task struct {
	caller   Caller
	agent    chosenAgent
	template *prompt.Template
	// env is the run's own, for the agent and the prompt's commands.
	env                    protocol.Env
	signals                []string
	iterations             int
	idle, timeout, maxWait time.Duration
	mergeAfter             bool
	atEnd                  hostHooks
	// earlier is the run that this one resumes, or zero.
	earlier store.RunRecord
}

// StartRun returns once the run is under way. If it cannot start, nothing is left. The run does not end with ctx.
func (r *Registry) StartRun(ctx context.Context, caller Caller, params protocol.StartRunParams) (*Run, error) {
	t, err := r.planTask(caller, &params)
	if err != nil {
		return nil, err
	}
	create := protocol.CreateParams{Name: params.Sandbox, Source: params.Source, Options: params.Options}
	if params.Resume != "" {
		return r.resumeRun(ctx, t, params, create)
	}
	s, made, err := r.findOrCreate(ctx, caller, create, t.agent.Name)
	if err != nil {
		return nil, err
	}
	run, err := s.beginRun(ctx, t, params, params.Sandbox == "")
	if err != nil && made {
		err = s.abandon(ctx, caller, err)
	}
	return run, err
}

func (r *Registry) resumeRun(ctx context.Context, t task, params protocol.StartRunParams, create protocol.CreateParams) (run *Run, err error) {
	if named := r.find(t.caller, params.Sandbox, false); params.Sandbox != "" && params.Sandbox != t.earlier.Sandbox && (named == nil || named.ID() != t.earlier.SandboxID) {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "the conversation of %s is in %s, not in %s", params.Resume, t.earlier.Sandbox, params.Sandbox).
			WithHint("leave the name out")
	}
	loan, err := r.borrow(ctx, t.caller, t.earlier)
	if err != nil {
		return nil, err
	}
	defer func() { loan.end(ctx, t.caller, err == nil) }()
	if err := loan.checkFits(t.caller, create); err != nil {
		return nil, err
	}
	params.Cwd, params.Label = cmp.Or(params.Cwd, t.earlier.Dir), cmp.Or(params.Label, t.earlier.Label)
	return loan.beginRun(ctx, t, params, t.earlier.Owned && params.Sandbox == "")
}

// runKeys are those of a run that may need trust. The keys of a sandbox are looked at when one is made.
var runKeys = []string{"agents", "prompt_file", "merge", "max_iterations", "timeout", "hooks.host_run_end"}

// beginRun makes the last checks, records the run and sets it going.
func (s *Sandbox) beginRun(ctx context.Context, t task, params protocol.StartRunParams, owned bool) (*Run, error) {
	r := s.registry
	client, err := s.Guest(ctx)
	if err != nil {
		return nil, err
	}
	sandbox, dir := s.snapshot(), s.workDir(ctx, client, t.caller, params.Cwd)
	if t.mergeAfter && sandbox.Target == "" {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "%s was made on no branch, so it has none to merge into", sandbox.Name).
			WithHint("leave out --merge, and use `berth merge --into` afterwards")
	}
	start, err := s.readyAgent(ctx, t.caller, client, t.agent, dir)
	if start.loans.end(); err == nil {
		err = checkModel(ctx, client, t.agent, start.place.Env, dir, sandbox.Workspace)
	}
	if err != nil {
		return nil, err
	}
	// With no login, waiting is unlikely to help.
	if !start.admitted && t.maxWait == singleMaxWait {
		t.maxWait = 0
	}
	id := "run-" + newID()[:8]
	record := store.RunRecord{Owned: owned, Dir: dir, Effort: t.agent.Effort, Conversation: t.earlier.Conversation, Run: protocol.Run{
		ID: id, Sandbox: sandbox.Name, SandboxID: sandbox.ID, Project: sandbox.Project, Agent: t.agent.Name, Model: t.agent.Model, Label: params.Label,
		Status: protocol.RunRunning, MaxIterations: t.iterations, Commits: []protocol.Commit{}, LogPath: r.runStore.Events(id), StartedAt: now(),
	}}
	s.followAgent(t.caller)
	s.catchUp(ctx, client)
	if err := s.withGit(ctx, t.caller, client, func(c *checkout.Live) (err error) {
		record.Marks, record.Branch, err = c.Mark(ctx, dir)
		return err
	}); err != nil {
		return nil, err
	}
	life, stop := context.WithCancelCause(r.ctx)
	run := &Run{registry: r, record: record, stop: stop, done: make(chan struct{}), refusals: make(chan protocol.NetRefusal, maxRefusalNews)}
	if err := s.admitRun(run); err != nil {
		stop(err)
		return nil, err
	}
	t.caller = t.caller.Reporting(runReporter{run})
	r.observers.publish(record.Project, Event{Run: &record.Run})
	r.workers.Go(func() { (&worker{Run: run, task: t, sandbox: s, told: map[string]bool{}}).work(life) })
	return run, nil
}

// admitRun gives a run its directory and its files.
func (s *Sandbox) admitRun(run *Run) error {
	s.admitting.Lock()
	defer s.admitting.Unlock()
	r, others := s.registry, s.workingRuns()
	for _, other := range others {
		if theirs := other.snapshot(); theirs.Dir == run.record.Dir {
			return protocol.Errorf(protocol.KindBusy, "%s is at work in that directory of %s", theirs.ID, theirs.Sandbox).
				WithHint("`berth wait %s` waits for it; or use another sandbox, or another directory with -w", theirs.ID)
		}
	}
	run.record.Accompanied = len(others) > 0
	err := r.runStore.Save(run.record)
	if err == nil {
		run.journal, err = journal.Open(run.record.LogPath)
	}
	if err != nil {
		return errors.Join(err, os.RemoveAll(r.runStore.Dir(run.record.ID)))
	}
	for _, other := range others {
		other.mu.Lock()
		other.record.Accompanied = true
		other.mu.Unlock()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.runs = append(r.runs, run)
	return nil
}
