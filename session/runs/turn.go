package runs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/store"
)

// turn is one start of the agent, as one connection to the guest follows it. It is not safe for concurrent use.
type turn struct {
	*worker
	job    guest.JobID
	start  launch
	output *agent.Stream
	buffer *redactionBuffer
	// rejoined says that the agent was started over an earlier connection. Its output is then read again from the start,
	// to learn where it stands, and logged tells which of the events are not new.
	rejoined bool
	logged   logged
	// offset is where the piece of output ends that is being read.
	offset int64
	// end ends the agent, for a cause.
	end    context.CancelCauseFunc
	budget tokenBudget
}

// runAgent is the step in which the agent works on a message. The guest holds the agent, so the step can be joined halfway.
func (w *worker) runAgent(life context.Context) error {
	client, err := w.connect(life)
	if err != nil {
		return err
	}
	state := w.progress().Turn
	if state.Boot != "" && state.Boot != client.Boot() {
		w.endUnlessMessaged(w.interrupted())
		return nil
	}
	t := &turn{worker: w, job: guest.JobID{Owner: w.id, Number: state.Number}, rejoined: state.Boot != ""}
	defer t.revokeKeys()
	if err := t.launch(life); err != nil {
		return err
	}
	ctx, stop := w.untilMessage(life, true)
	defer stop()
	status, err := t.supervise(ctx)
	_, isVerdict := errors.AsType[verdict](err)
	if w.host.Err() != nil || err != nil && !isVerdict && !errors.Is(err, errMessaged) {
		t.buffer.flush()
		return cmp.Or(err, w.host.Err())
	}
	outcome := t.finish(status)
	w.lease.CommandEnded()
	return t.saveNextStep(life, outcome, err)
}

// interrupted is the end of a run whose agent went with its sandbox.
func (w *worker) interrupted() verdict {
	if w.loss != nil && !protocol.IsKind(w.loss, protocol.KindUnavailable) && !protocol.IsKind(w.loss, protocol.KindFailed) {
		return failed(w.loss.Error(), protocol.AsError(w.loss).Hint)
	}
	return verdict{Status: protocol.RunInterrupted, Reason: "the sandbox stopped during the run, as it does at a reboot"}
}

// revokeKeys ends the turn's grants. If the agent may still be at work, its requests wait for the next ones.
func (t *turn) revokeKeys() {
	if t.progress().Step == store.StepAgent && t.progress().Turn.Number == t.job.Number {
		lent := t.keysLent
		t.keysLent = t.lease.Sandbox.Network.AwaitedKeys.Expect()
		lent()
	}
	t.start.keys.Revoke()
}

// launch lends the agent its keys, and starts it unless it has been started.
func (t *turn) launch(ctx context.Context) error {
	asked, err := t.awaitRequest(ctx)
	if err != nil {
		return err
	}
	record := t.snapshot()
	state, a := record.Progress.Turn, asked.Agent.settings()
	m, err := t.in.message(state.Input)
	if err != nil {
		return err
	}
	t.start, err = t.manager.prepareLaunch(ctx, t.lease, t.client, launchRequest{Agent: a, dir: record.Dir, hostEnv: t.in.forAgent()})
	t.addSecrets(t.start.place.Env)
	if err != nil {
		return err
	}
	// The requests of an agent that is about to be interrupted may be for a key that has been replaced.
	if !t.rejoined || !record.Progress.Interrupt {
		t.keysLent()
	}
	if t.task != "" {
		moved, err := t.lease.TaskEnv(ctx)
		if err != nil {
			return err
		}
		t.start.env = moved.With(t.start.env...)
	}
	placed, err := t.start.agent.At(t.start.place)
	if err != nil {
		return err
	}
	args, input := placed.Turn(state.Conversation, m.Text, m.Files)
	t.openOutput(a.Agent, input)
	if t.rejoined {
		err = t.rejoin()
	} else {
		err = t.prepare(ctx, m)
	}
	if err != nil {
		return err
	}
	defer t.isAdopted()
	return t.client.StartJob(ctx, t.job, guest.Command{Args: args, Dir: record.Dir, Env: t.start.env, Sweep: true}, input)
}

func (t *turn) openOutput(a agent.Agent, input string) {
	record := t.snapshot()
	t.buffer = &redactionBuffer{run: t.Run, readLogins: t.readLogins}
	t.output = a.NewStream(input, record.Plan.Signals, t.take)
	if record.Progress.Turn.Conversation != "" {
		t.output.TotalUsage = record.Tally
	}
}

// prepare does what comes before the agent's start, and records that it is to start.
func (t *turn) prepare(ctx context.Context, m message) error {
	t.isAdopted()
	if err := t.start.seed(ctx, t.client); err != nil {
		return err
	}
	t.beginTurn(ctx, m.Text)
	before, after := t.tokensOfConversation(ctx, t.progress().Turn.Conversation), t.Seq()
	t.update(func(r *store.RunRecord) {
		state := &r.Progress.Turn
		state.Boot, state.After, state.TokensBefore = t.client.Boot(), after, r.Usage.Tokens()-before
	})
	return ctx.Err()
}

func (t *turn) rejoin() (err error) {
	// The time without a host was no outage of the model's.
	if !t.progress().OutageSince.IsZero() {
		t.advance(func(p *store.RunProgress) { p.OutageSince = time.Time{} })
	}
	t.logged, err = t.readBack()
	return err
}

// take gets each event of the agent's output.
func (t *turn) take(event protocol.RunEvent) {
	if event.Offset = t.offset; t.logged.has(t.offset) {
		return
	}
	switch event.Type {
	case protocol.EventText, protocol.EventToolCall:
		t.noteAnswer()
	case protocol.EventRetry:
		t.noteOutage(event.Text)
	}
	t.budget.count(event)
	t.buffer.pass(event)
}

// noteAnswer ends an outage. A plain program's words say nothing of its model.
func (t *turn) noteAnswer() {
	if t.start.agent.Adapter == nil {
		return
	}
	if p := t.progress(); !p.Turn.Answered || !p.OutageSince.IsZero() {
		t.advance(func(p *store.RunProgress) { p.Turn.Answered, p.OutageSince = true, time.Time{} })
		t.setWaiting("")
	}
}

// noteOutage counts the agent's own retries against the run's wait. It ends the agent only at a retry, since a request that
// has got through may be silent for minutes.
func (t *turn) noteOutage(reason string) {
	record := t.snapshot()
	if since := record.Progress.OutageSince; since.IsZero() {
		t.advance(func(p *store.RunProgress) { p.OutageSince = now() })
	} else if time.Since(since) > cmp.Or(record.Plan.MaxWait, ownRetries) {
		t.end(failed(t.start.agent.Name+" could not reach its model: "+reason, outageHint(record.Plan.MaxWait)))
	}
	t.setWaiting("its model fails, and " + t.start.agent.Name + " is trying again")
}

// saveFindings records what the output has told, which may be gone from the guest by the time that another host reads it.
func (t *turn) saveFindings() {
	record, id, signal := t.snapshot(), t.output.Conversation(), t.output.Signal()
	if id != "" && (id != record.Conversation || !record.Resumable) {
		t.update(func(r *store.RunRecord) { r.Conversation, r.Resumable = id, true })
	}
	if signal != "" && record.Progress.Turn.Signal == "" {
		t.advance(func(p *store.RunProgress) { p.Turn.Signal = signal })
	}
}

// finish logs the rest of the output. status is nil if berth has ended the agent.
func (t *turn) finish(status *protocol.ExitStatus) agent.Outcome {
	// A token that the agent renewed must be known before it is quoted.
	unread := t.readLogins()
	t.offset++
	outcome := t.output.End(status)
	if rest := t.output.Unreported(); rest.Tokens() > 0 {
		t.take(protocol.RunEvent{Type: protocol.EventUsage, Usage: &rest})
	}
	t.buffer.flush()
	if unread != nil {
		t.note("%v", unread)
	}
	for _, text := range []*string{&outcome.Text, &outcome.Failure, &outcome.Question} {
		*text = t.redact(strings.ToValidUTF8(t.buffer.screen(*text, unread), "\uFFFD"))
	}
	t.saveFindings()
	t.setWaiting("")
	t.readTurn = t.job.Number
	return outcome
}

// saveNextStep follows the turn. cause is why berth has ended the agent, if it has.
func (t *turn) saveNextStep(life context.Context, outcome agent.Outcome, cause error) error {
	t.mu.Lock()
	t.record.Text, t.record.Tally = cmp.Or(outcome.Text, t.record.Text), t.output.TotalUsage // saved with the next step
	t.mu.Unlock()
	record := t.snapshot()
	switch end, isVerdict := errors.AsType[verdict](cause); {
	case isVerdict && life.Err() != nil:
		return end
	case record.Plan.MaxTokens > 0 && max(record.Usage.Tokens(), t.budget.used) > record.Plan.MaxTokens:
		return errTooManyTokens(t.id, record.Plan.MaxTokens)
	case isVerdict:
		t.endUnlessMessaged(end)
	case cause != nil:
		t.update(func(r *store.RunRecord) { r.Progress.Step = store.StepDecide }, eventf(protocol.EventNotice, "the agent was interrupted"))
	case outcome.Failure == "":
		t.update(func(r *store.RunRecord) {
			p := &r.Progress
			r.CompletionSignal, r.Question = cmp.Or(outcome.Signal, p.Turn.Signal, r.CompletionSignal), outcome.Question
			p.Step, p.Offer, p.Turn.Answered = store.StepDecide, outcome.Offer, true
		})
	case !t.planRetry(outcome, t.rejoined && t.start.agent.Adapter != nil):
		t.endUnlessMessaged(t.failure(outcome))
	}
	return nil
}

func (t *turn) failure(outcome agent.Outcome) verdict {
	end, limit := failed(outcome.Failure, ""), t.snapshot().Plan.MaxWait
	if outcome.Refused || !t.start.authenticated {
		end.Hint = t.start.agent.HowToLogIn(t.lease.Sandbox.Record().Profile, t.start.place.Env)
	}
	if outcome.Transient && (limit > 0 || t.start.authenticated) {
		end.Hint = outageHint(limit)
	}
	return end
}

func (w *worker) readLogins() error { return w.lease.Sandbox.Logins.Sync(w.host, false) }

func errTooManyTokens(run string, limit int64) verdict {
	hint := fmt.Sprintf("`berth run --resume %s --max-tokens 2M` goes on, with the limit that you give", run)
	return failed(fmt.Sprintf("the run has used more than its %d tokens", limit), hint)
}
