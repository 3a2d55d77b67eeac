package runs

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/journal"
	"github.com/berth/berth/session/internal/store"
)

// load adds a stored run. For one that the last host left unfinished it returns the work that goes on with it.
func (m *Manager) load(record store.RunRecord) (work func(), err error) {
	outbox, after := record.Outbox, record.OutboxAfter
	record.LogPath, record.Outbox, record.OutboxAfter = m.store.Events(record.ID), nil, 0
	run := m.newRun(record)
	if record.LastSeq != 0 {
		run.journal = journal.Ended(record.LogPath, record.LastSeq)
		close(run.done)
		close(run.adopted)
		m.add(run)
		return nil, nil
	}
	// The agent may have finished in time, or have waited for its model all along, so the time without a host does not count.
	if last, err := m.store.LastLogged(record.ID); err == nil && !record.Progress.Deadline.IsZero() {
		run.record.Progress.Deadline = record.Progress.Deadline.Add(max(0, time.Since(last)))
	}
	if run.journal, err = journal.Open(record.LogPath); err != nil {
		return nil, err
	}
	if record.Status != protocol.RunQueued {
		close(run.slot)
	}
	in, unreadable := loadInputs(m.store, record.ID)
	run.inputs.Store(in)
	w, life := newWorker(run)
	if record.EndedAt.IsZero() {
		w.reclaim(unreadable == nil)
	}
	// Nothing may save the record before this, since that would drop the outbox.
	run.logFailure("complete a run's log", run.sendOutbox(outbox, after))
	m.add(run)
	return func() { w.work(life) }, nil
}

// reclaim leases the sandbox of a run that the last host left, before anything else can act on it.
func (w *worker) reclaim(hasInputs bool) {
	interrupt := func(reason string) {
		if p := &w.record.Progress; p.Step != store.StepEnd {
			p.Step, p.Verdict = store.StepEnd, &verdict{Status: protocol.RunInterrupted, Reason: reason}
		}
	}
	if !hasInputs {
		interrupt("the berth host ended during the run")
	}
	s := w.manager.sandboxes.ByID(w.sandboxID)
	if s == nil || s.Record().Phase != store.Live {
		w.record.Removed = s == nil || s.Record().Temporary
		interrupt("the sandbox was removed during the run")
		return
	}
	if !hasInputs {
		w.in.variables = restoredVariables(storedCaller{Plain: s.Record().HostEnv})
	}
	w.lease = s.Reclaim(storedAs(w.in.snapshot(), s.Record()).Reporting(runReporter{w.Run}), w.terms())
	if w.task != "" {
		w.lease.Task, w.lease.RunID = w.task, w.id
	}
	w.keysLent = s.Network.AwaitedKeys.Expect()
}

// readRest ends an agent that nobody is following, and logs what it has printed meanwhile. That needs no key, only those to hide.
func (w *worker) readRest(end verdict) error {
	progress := w.progress()
	if progress.Step != store.StepAgent || progress.Turn.Boot == "" || progress.Turn.Number == w.readTurn {
		return nil
	}
	missing, _ := w.in.missing()
	if i := slices.IndexFunc(missing, func(name string) bool { return slices.Contains(w.in.snapshot().Exposed, name) }); i >= 0 {
		w.note("the rest of the agent's output is left out, since it may quote your %s", missing[i])
		return nil
	}
	ctx, cancel := context.WithTimeout(w.host, countTimeout)
	defer cancel()
	client, err := w.lease.Guest(ctx)
	if err != nil || client.Boot() != progress.Turn.Boot {
		return err
	}
	asked, err := w.in.request()
	m, messageErr := w.in.message(progress.Turn.Input)
	if err := errors.Join(err, messageErr); err != nil {
		return err
	}
	w.client = client
	w.addSecretsOf(asked)
	t := &turn{worker: w, job: guest.JobID{Owner: w.id, Number: progress.Turn.Number}, rejoined: true}
	t.start.agent = asked.Agent.settings().Agent
	t.openOutput(t.start.agent, m.Text)
	if err := t.rejoin(); err != nil {
		return err
	}
	ending, stop := context.WithCancelCause(ctx)
	stop(end)
	status, _ := t.supervise(ending) // how the run ends is settled
	text := t.finish(status).Text
	w.update(func(r *store.RunRecord) { r.Text = cmp.Or(text, r.Text) })
	return nil
}

// storedAs makes a caller of what has been kept of one. Its directory may have gone, and the sandbox's own tree then stands in.
func storedAs(stored storedCaller, sandbox store.Record) session.Caller {
	caller, err := session.NewCaller(stored.Dir, stored.Plain, stored.ConfigFile)
	if err != nil {
		return hostguard.Unattended(sandbox).InTreeOf(sandbox)
	}
	caller.Umask = stored.Umask
	return caller
}

// Offer gives the agents that wait for the user's keys those that a client has.
func (m *Manager) Offer(env protocol.Env) {
	for _, run := range m.unfinished() {
		if in := run.inputs.Load(); in != nil {
			in.offer(env)
		}
	}
	for _, one := range m.loans.all() {
		one.offer(env)
	}
	m.attention.offer(env)
}

// CouldGoOn reports whether every agent would go on at once under a host that a client with this environment starts.
func (m *Manager) CouldGoOn(env protocol.Env) bool {
	for _, run := range m.unfinished() {
		// A hook that has begun would be cut short.
		if in := run.inputs.Load(); in != nil && (!run.isWorking() || !in.couldRestore(env)) {
			return false
		}
	}
	return !slices.ContainsFunc(m.loans.all(), func(one loan) bool { return !one.couldRestore(env) })
}
