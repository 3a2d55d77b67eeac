package runs

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/journal"
	"github.com/berth/berth/session/internal/redact"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
)

const idPrefix = "run-"

// Start returns once the run is under way, or queued. If it cannot start, nothing is left. The run does not end with ctx.
func (m *Manager) Start(ctx context.Context, caller session.Caller, params protocol.StartRunParams) (_ *Run, err error) {
	var earlier store.RunRecord
	if params.Resume != "" {
		if earlier, err = m.resumable(ctx, caller, params.Resume, params.Agent); err != nil {
			return nil, err
		}
	}
	t, err := m.planTask(caller, &params, earlier)
	if err != nil {
		return nil, err
	}
	return m.start(ctx, caller, t, params)
}

func (m *Manager) start(ctx context.Context, caller session.Caller, t task, params protocol.StartRunParams) (_ *Run, err error) {
	create := protocol.CreateParams{Name: params.Sandbox, Source: params.Source, Options: params.Options}
	var l *session.Lease
	var made bool
	if t.earlier.ID != "" {
		t.branch, params.Label = t.earlier.Task, cmp.Or(params.Label, t.earlier.Label)
		params.Cwd = cmp.Or(params.Cwd, m.relativeDir(t.earlier))
		l, err = m.joinEarlier(ctx, caller, t.earlier, create, t.holder())
	} else {
		if m.wantsWorktree(ctx, caller, params) {
			t.branch, create.Branch, create.Base = params.Branch, "", ""
		}
		purpose := session.Purpose{Holder: t.holder(), Agent: t.agent.Name, Title: t.title, Temporary: create.Name == ""}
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
	if rest, below := strings.CutPrefix(run.Dir+"/", run.Workspace+"/"); below && run.Workspace != "" && run.Task == "" {
		return "./" + rest
	}
	return run.Dir
}

// joinEarlier leases the sandbox of the run that is resumed, or the fork of that which is named.
// The conversation is in that sandbox's home, so a removed one is restored.
func (m *Manager) joinEarlier(
	ctx context.Context, caller session.Caller, earlier store.RunRecord, create protocol.CreateParams, holder string,
) (*session.Lease, error) {
	named, _ := m.Sandbox(session.Passively(ctx, true), caller, create.Name)
	isSource := func(origin protocol.ForkOrigin) bool { return origin.SandboxID == earlier.SandboxID }
	if named != nil && slices.ContainsFunc(named.Record().Ancestry, isSource) {
		return named.Join(ctx, caller, create, holder)
	}
	s, err := m.sandboxOf(earlier)
	if err != nil {
		return nil, err
	}
	if create.Name != "" && create.Name != earlier.Sandbox && named != s {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "the conversation of %s is in %s, not in %s",
			earlier.ID, earlier.Sandbox, create.Name).WithHint("leave the name out, or name a fork of that sandbox")
	}
	if err := s.Reopen(ctx, caller, awaitsMigration(earlier, s)); err != nil {
		return nil, err
	}
	return s.Join(ctx, caller, create, holder)
}

// begin makes the last checks, records the run and sets it going. If it succeeds, the lease is the run's.
func (m *Manager) begin(ctx context.Context, l *session.Lease, t task, params protocol.StartRunParams) (_ *Run, err error) {
	sandbox := l.Sandbox.Record()
	run := m.newRun(t.record(sandbox, params.Label, m.store.Events(t.id)))
	run.inputs.Store(&inputs{variables: newVariables(l.Caller), id: t.id, store: m.store})
	w, life := newWorker(run)
	w.lease = l
	w.isAdopted()
	defer func() {
		if err != nil {
			run.stop(err)
		}
	}()
	if err := l.Protect(ctx, w.terms()); err != nil {
		return nil, err
	}
	if t.plan.Merge && cmp.Or(sandbox.TaskOn(t.branch).Target, sandbox.Target) == "" && (t.branch == "" || params.Base == "") {
		return nil, protocol.Errorf(protocol.KindInvalidParams, "%s was made on no branch, so it has none to merge into", sandbox.Name).
			WithHint("leave out --merge, and use `berth merge RUN --into BRANCH` afterwards")
	}
	start, err := w.place(ctx, &t, params)
	if err != nil {
		return nil, err
	}
	if err := m.admit(w, t.request); err != nil {
		return nil, err
	}
	m.agentStarted(l.Sandbox, l.Caller, t.agent.Name)
	m.supersede(run)
	l.Caller = l.Caller.Reporting(runReporter{run})
	info := run.describe()
	m.sandboxes.Events.Publish(info.Project, session.Event{Run: &info})
	l.Sandbox.Announce()
	start.warn(l.Caller)
	if t.notice != "" {
		run.note("%s", t.notice)
	}
	m.sandboxes.Workers.Go(func() {
		m.trim()
		w.work(life)
	})
	return run, nil
}

// place finds where the agent is to work, checks that it can start there, and completes the record. Nobody else has the run yet.
func (w *worker) place(ctx context.Context, t *task, params protocol.StartRunParams) (start launch, err error) {
	l, record := w.lease, &w.record
	client, err := l.Guest(ctx)
	if err != nil {
		return start, err
	}
	if err := w.manager.refuseOpenConversation(l.Sandbox, t.earlier); err != nil {
		return start, err
	}
	if record.Dir, err = w.workDir(ctx, client, params); err != nil {
		return start, err
	}
	start, err = w.manager.prepareLaunch(ctx, l, client, launchRequest{Agent: t.agent, dir: record.Dir, hostEnv: l.Caller.Env})
	start.keys.Revoke()
	if err != nil {
		return start, err
	}
	w.in.dependOn(start, t.agent.OwnEnv)
	// With no login, waiting is unlikely to help.
	if !start.authenticated && record.Plan.MaxWait == settings.SingleMaxWait {
		record.Plan.MaxWait = 0
	}
	w.addSecretsOf(t.request)
	record.Prompt = cut(w.redact(t.prompt), maxPrompt)
	record.Title, record.Label = cmp.Or(t.earlier.Title, checkout.TitleOf(record.Prompt)), w.redact(record.Label)
	record.AgentArgs = redact.Arguments(t.agent.Args, redact.InEnv(l.Caller.Env))
	// A list of checks that cannot be read should not show only when the work is done.
	if _, err := l.Checks(ctx); err != nil {
		return start, err
	}
	if t.request.Files, err = placeAttachments(ctx, client, t.id, t.files); err != nil {
		return start, err
	}
	if err := w.manager.refuseBusy(w.Run); err != nil {
		return start, err
	}
	if err := l.RequireChecks(ctx, params.Checks); err != nil {
		return start, err
	}
	return start, w.mark(ctx, record)
}

// refuseOpenConversation keeps two programs from writing one conversation.
func (m *Manager) refuseOpenConversation(s *session.Sandbox, earlier store.RunRecord) error {
	for _, state := range m.interfaces.states(s.ID()) {
		if earlier.ID != "" && state.Run == earlier.ID {
			return protocol.Errorf(protocol.KindBusy, "the conversation of %s is open on the interface of %s", earlier.ID, state.Agent).
				WithHint("`berth agent %s --agent %s` brings that back: say it there, or quit it first", s.Record().Name, state.Agent)
		}
	}
	return nil
}

// refuseBusy fails if another run is at work in the same directory.
func (m *Manager) refuseBusy(run *Run) error {
	for _, other := range m.runsIn(run.sandboxID) {
		if theirs := other.snapshot(); other.isWorking() && theirs.Dir == run.record.Dir {
			return protocol.Errorf(protocol.KindBusy, "%s is at work in that directory of %s", theirs.ID, theirs.Sandbox).
				WithHint("`berth send %s TEXT` queues a message for it; for another task, use another sandbox or directory", theirs.ID)
		}
	}
	return nil
}

// admit records a run and opens its log. It is queued if too many are at work.
func (m *Manager) admit(w *worker, asked request) error {
	m.admitMu.Lock()
	defer m.admitMu.Unlock()
	run := w.Run
	if err := m.refuseBusy(run); err != nil {
		return err
	}
	others := slices.DeleteFunc(m.runsIn(run.sandboxID), func(other *Run) bool { return !other.isWorking() || other.task != run.task })
	run.record.Accompanied = len(others) > 0
	m.fillSlots(run)
	if !async.IsClosed(run.slot) {
		run.record.Status, run.record.WaitingFor = protocol.RunQueued, queueReason(run.record.Plan.MaxRuns)
	}
	err := m.store.Save(run.record)
	if err == nil {
		err = w.in.save(requestInput, asked)
	}
	if err == nil {
		run.journal, err = journal.Open(run.record.LogPath)
	}
	if err != nil {
		return errors.Join(err, m.store.Delete(run.id))
	}
	for _, other := range others {
		other.mu.Lock()
		other.record.Accompanied = true
		other.mu.Unlock()
	}
	m.add(run)
	return nil
}

// supersede takes out of the inbox the runs that a new one goes on with, or tries again after their sandboxes have gone.
func (m *Manager) supersede(run *Run) {
	next := run.snapshot()
	for _, other := range m.all() {
		if old := other.snapshot(); old.ID == next.Follows || old.Title == next.Title && old.Project == next.Project && m.isOrphan(old) {
			other.dismiss()
		}
	}
}
