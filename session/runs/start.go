package runs

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/journal"
	"github.com/berth/berth/session/internal/lease"
	"github.com/berth/berth/session/internal/redact"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

const idPrefix = "run-"

// Start returns once the run is under way. If it cannot start, nothing is left. The run does not end with ctx.
func (m *Manager) Start(ctx context.Context, caller session.Caller, params protocol.StartRunParams) (*Run, error) {
	t, err := m.planTask(caller, &params)
	if err != nil {
		return nil, err
	}
	create := protocol.CreateParams{Name: params.Sandbox, Source: params.Source, Options: params.Options}
	var l *session.Lease
	var made bool
	if params.Resume != "" {
		params.Cwd, params.Label = cmp.Or(params.Cwd, m.relativeDir(t.earlier)), cmp.Or(params.Label, t.earlier.Label)
		l, err = m.joinEarlier(ctx, caller, t, create)
	} else {
		purpose := session.Purpose{Holder: t.holder(), Agent: t.agent.Name, Temporary: create.Name == ""}
		l, made, err = m.findOrCreate(ctx, caller, create, purpose)
	}
	if err != nil {
		return nil, err
	}
	run, err := m.begin(ctx, l, t, params)
	if err != nil {
		if made {
			l.Abandon(ctx)
		}
		l.Release()
	}
	return run, err
}

// relativeDir is where a run's agent worked, from the workspace if it is in that, which may since have got another path.
func (m *Manager) relativeDir(run store.RunRecord) string {
	if s := m.sandboxes.ByID(run.SandboxID); s != nil && run.Workspace == "" {
		run.Workspace = s.Record().Workspace
	}
	if rest, below := strings.CutPrefix(run.Dir+"/", run.Workspace+"/"); below && run.Workspace != "" {
		return "./" + rest
	}
	return run.Dir
}

// joinEarlier leases the sandbox of the run that is resumed, or the fork of that which is named.
// The conversation is in that sandbox's home, so a removed one is restored.
func (m *Manager) joinEarlier(ctx context.Context, caller session.Caller, t task, create protocol.CreateParams) (*session.Lease, error) {
	named, _ := m.Sandbox(session.Passively(ctx, true), caller, create.Name)
	isSource := func(origin protocol.ForkOrigin) bool { return origin.SandboxID == t.earlier.SandboxID }
	if named != nil && slices.ContainsFunc(named.Record().Ancestry, isSource) {
		return named.Join(ctx, caller, create, t.holder())
	}
	s, err := m.sandboxOf(t.earlier)
	if err != nil {
		return nil, err
	}
	if create.Name != "" && create.Name != t.earlier.Sandbox && named != s {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "the conversation of %s is in %s, not in %s",
			t.earlier.ID, t.earlier.Sandbox, create.Name).WithHint("leave the name out, or name a fork of that sandbox")
	}
	if err := s.Reopen(ctx, caller, awaitsMigration(t.earlier, s)); err != nil {
		return nil, err
	}
	return s.Join(ctx, caller, create, t.holder())
}

// begin makes the last checks, records the run and sets it going. If it succeeds, the lease is the run's.
func (m *Manager) begin(ctx context.Context, l *session.Lease, t task, params protocol.StartRunParams) (_ *Run, err error) {
	life, stop := context.WithCancelCause(m.sandboxes.Workers.Ctx)
	defer func() {
		if err != nil {
			stop(err)
		}
	}()
	cancel := func(reason string) { stop(verdict{status: protocol.RunCancelled, reason: reason}) }
	if err := l.Protect(ctx, lease.Terms{Holder: t.holder(), Kind: lease.Agent, Cancel: cancel}); err != nil {
		return nil, err
	}
	client, err := l.Guest(ctx)
	if err != nil {
		return nil, err
	}
	sandbox, dir := l.Sandbox.Record(), l.AgentDir(ctx, client, params.Cwd)
	if t.Merge && sandbox.Target == "" {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "%s was made on no branch, so it has none to merge into", sandbox.Name).
			WithHint("leave out --merge, and use `berth merge RUN --into BRANCH` afterwards")
	}
	start, err := m.prepareLaunch(ctx, l, client, launchRequest{Agent: t.agent, dir: dir, hostEnv: l.Caller.Env})
	start.keys.Revoke()
	if err != nil {
		return nil, err
	}
	// With no login, waiting is unlikely to help.
	if !start.authenticated && t.MaxWait == settings.SingleMaxWait {
		t.MaxWait = 0
	}
	record := store.RunRecord{Run: protocol.Run{
		ID: t.id, Sandbox: sandbox.Name, SandboxID: sandbox.ID, Project: sandbox.Project, Agent: t.agent.Name, Model: t.agent.Model,
		Label: params.Label, Status: protocol.RunRunning, MaxIterations: t.Iterations, Commits: []protocol.Commit{},
		Checks:  []protocol.CheckResult{},
		LogPath: m.store.Events(t.id), StartedAt: now(),
	}}
	record.Dir, record.Workspace, record.Effort, record.Conversation = dir, sandbox.Workspace, t.agent.Effort, t.earlier.Conversation
	record.AgentArgs = redact.Arguments(t.agent.Args, redact.InEnv(l.Caller.Env))
	l.CatchUp(ctx)
	if err := l.WithCheckoutAsItIs(ctx, func(c *checkout.Live) (err error) {
		record.Marks, record.Branch, err = c.Mark(ctx, dir)
		return err
	}); err != nil {
		return nil, err
	}
	run := &Run{manager: m, record: record, stop: stop, done: make(chan struct{})}
	if err := m.admit(run); err != nil {
		return nil, err
	}
	l.Caller = l.Caller.Reporting(runReporter{run})
	m.sandboxes.Events.Publish(record.Project, session.Event{Run: &record.Run})
	start.warn(l.Caller)
	w := &worker{Run: run, task: t, lease: l, loggedRefusals: map[string]bool{}, firstBranch: record.Branch}
	m.sandboxes.Workers.Go(func() { w.work(life) })
	return run, nil
}

// admit records a run and opens its log, unless another is at work in the same directory.
func (m *Manager) admit(run *Run) error {
	m.admitMu.Lock()
	defer m.admitMu.Unlock()
	others := slices.DeleteFunc(m.all(), func(other *Run) bool {
		return !other.isWorking() || other.snapshot().SandboxID != run.record.SandboxID
	})
	for _, other := range others {
		if theirs := other.snapshot(); theirs.Dir == run.record.Dir {
			return protocol.Errorf(protocol.KindBusy, "%s is at work in that directory of %s", theirs.ID, theirs.Sandbox).
				WithHint("`berth wait %s` waits for it; or use another sandbox, or another directory with -w", theirs.ID)
		}
	}
	run.record.Accompanied = len(others) > 0
	err := m.store.Save(run.record)
	if err == nil {
		run.journal, err = journal.Open(run.record.LogPath)
	}
	if err != nil {
		return errors.Join(err, m.store.Delete(run.record.ID))
	}
	for _, other := range others {
		other.mu.Lock()
		other.record.Accompanied = true
		other.mu.Unlock()
	}
	m.add(run)
	return nil
}
