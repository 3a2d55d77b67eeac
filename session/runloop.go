package session

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/prompt"
	"github.com/berth/berth/session/internal/store"
)

// The pause before another try doubles from the first to the last.
const firstPause, lastPause = 5 * time.Second, 5 * time.Minute

// worker does a run's work, on one goroutine.
type worker struct {
	*Run
	task
	sandbox *Sandbox
	// told has the refusals that are in the log.
	told map[string]bool
}

func (w *worker) work(life context.Context) {
	w.registry.pruneRuns()
	ctx := life
	if w.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(life, w.timeout, verdict{protocol.RunFailed, fmt.Sprint("the run timed out after ", w.timeout), ""})
		defer cancel()
	}
	err := w.loop(ctx)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	w.conclude(w.sandbox, w.task, err)
}

func (w *worker) loop(ctx context.Context) error {
	conversation := w.earlier.Conversation
	for n := 1; n <= w.iterations; n++ {
		if n > 1 {
			w.countCommits(ctx, w.sandbox, w.caller)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		w.amend(func(r *store.RunRecord) { r.Iterations = n })
		w.note(protocol.EventIteration, "")
		outcome, err := w.persist(ctx, conversation)
		if err != nil {
			return err
		}
		if conversation = ""; outcome.Signal != "" {
			w.amend(func(r *store.RunRecord) { r.CompletionSignal = outcome.Signal })
			return nil
		}
	}
	return nil
}

// persist does one iteration, and tries it again after a failure that may pass.
func (w *worker) persist(ctx context.Context, conversation string) (agent.Outcome, error) {
	left := w.maxWait
	for pause := firstPause; ; pause = min(2*pause, lastPause) {
		outcome, start, err := w.attempt(ctx, conversation)
		if err != nil || outcome.Failure == "" {
			return outcome, err
		}
		failure := verdict{status: protocol.RunFailed, reason: outcome.Failure}
		if outcome.Refused || !start.admitted {
			failure.hint = w.agent.HowToLogIn(w.sandbox.snapshot().Profile, start.place.Env)
		}
		wait := max(min(pause, left), time.Until(outcome.ResetsAt))
		if !outcome.Passing || left <= 0 || wait > left {
			if outcome.Passing && (w.maxWait > 0 || start.admitted) {
				failure.hint = fmt.Sprintf("that did not pass within %v; --max-wait allows more", w.maxWait)
			}
			return outcome, failure
		}
		if left -= wait; !w.wait(ctx, wait, outcome.Failure) {
			return outcome, ctx.Err()
		}
	}
}

// wait goes by the wall clock, since a limit also resets while the machine sleeps.
func (w *worker) wait(ctx context.Context, length time.Duration, reason string) bool {
	until := now().Add(length).Round(0)
	w.amend(func(r *store.RunRecord) { r.Status, r.WaitingUntil = protocol.RunWaiting, until })
	w.note(protocol.EventRetry, "%s; waiting %v to try again", reason, length.Round(time.Second))
	for time.Now().Before(until) {
		select {
		case <-time.After(min(time.Until(until), time.Minute)):
		case <-ctx.Done():
			return false
		}
	}
	w.amend(func(r *store.RunRecord) { r.Status, r.WaitingUntil = protocol.RunRunning, time.Time{} })
	return true
}

// attempt starts the agent once.
func (w *worker) attempt(ctx context.Context, conversation string) (outcome agent.Outcome, start agentStart, err error) {
	client, err := w.sandbox.Guest(ctx)
	if err != nil {
		return outcome, start, err
	}
	record := w.snapshot()
	start, err = w.sandbox.readyAgent(ctx, w.caller, client, w.agent, record.Dir)
	defer start.loans.end()
	if w.keepSecret(start.place.Env); err != nil {
		return outcome, start, err
	}
	placed, err := w.agent.At(start.place)
	if err != nil {
		return outcome, start, err
	}
	gate := &tokenGate{run: w.Run, learn: func() error { return w.sandbox.syncLogins(w.registry.ctx, w.sandbox.connected(), false) }}
	text, err := w.template.Fill(record.Branch, w.sandbox.snapshot().Target, func(script string, env protocol.Env, shown string) (string, error) {
		return w.expand(ctx, client, guest.Command{Args: []string{"sh", "-c", script}, Dir: record.Dir, Env: w.env.With(env...), Sweep: true}, shown)
	})
	if err != nil {
		// The reason quotes the command's output.
		w.logFailure("read the logins", gate.learn())
		return outcome, start, err
	}
	output := w.agent.NewStream(text, w.signals, gate.pass)
	if conversation != "" {
		output.Tally = w.earlier.Tally
	}
	status, err := w.supervise(ctx, client, guest.Command{Args: placed.Unattended(conversation), Dir: record.Dir, Env: start.env, Sweep: true}, text, output)
	// A token that the agent renewed must be known before it is quoted.
	unread := gate.learn()
	outcome = output.End(status)
	if gate.flush(); unread != nil {
		w.note(protocol.EventNotice, "%v", unread)
	}
	outcome.Text, outcome.Failure = gate.screen(outcome.Text, unread), gate.screen(outcome.Failure, unread)
	said := w.redact(strings.ToValidUTF8(outcome.Text, "\uFFFD"))
	w.amend(func(r *store.RunRecord) { r.Text, r.Tally = cmp.Or(said, r.Text), output.Tally })
	w.noteConversation(output)
	return outcome, start, err
}

func (w *worker) noteConversation(output *agent.Stream) {
	if id, record := output.Conversation(), w.snapshot(); id != "" && (id != record.Conversation || !record.Resumable) {
		w.amend(func(r *store.RunRecord) { r.Conversation, r.Resumable = id, true })
	}
}

// expand runs one of the prompt's commands, which has as long as the agent may be idle.
func (w *worker) expand(ctx context.Context, client *guest.Client, cmd guest.Command, shown string) (string, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		if awaitIdle(ctx, nil, w.idle) {
			cancel(errTimedOut)
		}
	}()
	p, err := w.sandbox.start(ctx, w.caller, client, cmd, func() {})
	if err != nil {
		return "", err
	}
	_ = p.Stdin().Close() // a failure shows in Wait
	stdout, stderr := stream.NewCapped(prompt.MaxSize+1), stream.NewCapped(2<<10)
	switch status, err := p.Wait(stdout, stderr); {
	case err != nil:
		return "", err
	case status.TimedOut:
		return "", fmt.Errorf("the prompt's command `%s` did not end within %v", shown, w.idle)
	case status.ExitCode != 0:
		reason := fmt.Sprintf("the prompt's command `%s` exited with %d: %s", shown, status.ExitCode, strings.TrimSpace(stderr.String()))
		return "", verdict{protocol.RunFailed, strings.TrimSuffix(reason, ": "), "end it with `|| true` if the agent should see a failure"}
	}
	return strings.ToValidUTF8(stdout.String(), "\uFFFD"), nil
}
