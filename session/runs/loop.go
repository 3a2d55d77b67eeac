package runs

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/prompt"
	"github.com/berth/berth/session/internal/store"
)

// The pause before another try doubles from the first to the last.
const firstPause, lastPause = 5 * time.Second, 5 * time.Minute

// worker does a run's work, on one goroutine.
type worker struct {
	*Run
	task
	// lease is nil only for a run that an earlier host left, whose sandbox has gone.
	lease *session.Lease
	// loggedRefusals has the reasons of the refusals that are in the log.
	loggedRefusals map[string]bool
	// turn describes the one that is under way, from the checkpoint before it to the one after.
	turn *checkpoint.About
	// firstBranch is the one that the agent started on.
	firstBranch string
	// awaitsSignal says that the prompt has asked for a completion signal.
	awaitsSignal bool
}

func (w *worker) work(life context.Context) {
	w.manager.trim()
	ctx := life
	if w.Timeout > 0 {
		var cancel context.CancelFunc
		timedOut := verdict{status: protocol.RunFailed, reason: fmt.Sprint("the run timed out after ", w.Timeout)}
		ctx, cancel = context.WithTimeoutCause(life, w.Timeout, timedOut)
		defer cancel()
	}
	err := w.iterate(ctx)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	w.conclude(err)
}

func (w *worker) iterate(ctx context.Context) error {
	conversation := w.earlier.Conversation
	for n := 1; n <= w.Iterations; n++ {
		if n > 1 {
			w.countCommits(ctx)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		w.update(func(r *store.RunRecord) { r.Iterations = n })
		w.note(protocol.EventIteration, "")
		outcome, err := w.attemptWithRetries(ctx, conversation)
		w.endTurn(ctx)
		if err != nil {
			return err
		}
		conversation = ""
		if outcome.Signal != "" {
			w.update(func(r *store.RunRecord) { r.CompletionSignal = outcome.Signal })
			return nil
		}
	}
	if w.Merge && w.awaitsSignal {
		return verdict{protocol.RunFailed, "the agent never gave the completion signal that the prompt asks for, so its work is not merged",
			"look at it with `berth status " + w.ID() + "`"}
	}
	return nil
}

// attemptWithRetries does one iteration, and tries it again after a failure that may pass.
func (w *worker) attemptWithRetries(ctx context.Context, conversation string) (agent.Outcome, error) {
	left := w.MaxWait
	for pause := firstPause; ; pause = min(2*pause, lastPause) {
		outcome, start, err := w.attempt(ctx, conversation)
		if err != nil || outcome.Failure == "" {
			return outcome, err
		}
		failure := verdict{status: protocol.RunFailed, reason: outcome.Failure}
		if outcome.Refused || !start.authenticated {
			failure.hint = start.agent.HowToLogIn(w.lease.Sandbox.Record().Profile, start.place.Env)
		}
		wait := max(min(pause, left), time.Until(outcome.ResetsAt))
		if !outcome.Transient || left <= 0 || wait > left {
			if outcome.Transient && (w.MaxWait > 0 || start.authenticated) {
				failure.hint = fmt.Sprintf("that did not pass within %v; --max-wait allows more", w.MaxWait)
			}
			return outcome, failure
		}
		left -= wait
		if !w.wait(ctx, wait, outcome.Failure) {
			return outcome, ctx.Err()
		}
	}
}

// wait goes by the wall clock, since a limit also resets while the machine sleeps.
func (w *worker) wait(ctx context.Context, length time.Duration, reason string) bool {
	until := now().Add(length).Round(0)
	w.update(func(r *store.RunRecord) { r.Status, r.WaitingUntil = protocol.RunWaiting, until })
	w.note(protocol.EventRetry, "%s; waiting %v to try again", reason, length.Round(time.Second))
	for time.Now().Before(until) {
		if !async.Sleep(ctx, min(time.Until(until), time.Minute)) {
			return false
		}
	}
	w.update(func(r *store.RunRecord) { r.Status, r.WaitingUntil = protocol.RunRunning, time.Time{} })
	return true
}

// attempt starts the agent once.
func (w *worker) attempt(ctx context.Context, conversation string) (outcome agent.Outcome, start launch, err error) {
	client, err := w.lease.Guest(ctx)
	if err != nil {
		return outcome, start, err
	}
	record := w.snapshot()
	start, err = w.manager.prepareLaunch(ctx, w.lease, client, launchRequest{Agent: w.agent, dir: record.Dir, hostEnv: w.lease.Caller.Env})
	defer start.keys.Revoke()
	w.addSecrets(start.place.Env)
	if err != nil {
		return outcome, start, err
	}
	placed, err := start.agent.At(start.place)
	if err == nil {
		err = start.seed(ctx, client)
	}
	if err != nil {
		return outcome, start, err
	}
	buffer := &redactionBuffer{run: w.Run, readLogins: func() error {
		return w.lease.Sandbox.Logins.Sync(w.manager.sandboxes.Workers.Ctx, false)
	}}
	target := w.lease.Sandbox.Record().Target
	text, err := w.template.Fill(record.Branch, target, func(script string, env protocol.Env, shown string) (string, error) {
		command := guest.Command{Args: []string{"sh", "-c", script}, Dir: record.Dir, Env: w.env.With(env...), Sweep: true}
		return w.expand(ctx, client, command, shown)
	})
	if err != nil {
		// The reason quotes the command's output, so the tokens to hide in it must be known.
		w.logFailure("read the logins", buffer.readLogins())
		return outcome, start, err
	}
	w.awaitsSignal = slices.ContainsFunc(w.Signals, func(signal string) bool { return strings.Contains(text, signal) })
	w.beginTurn(ctx, text)
	output := w.agent.NewStream(text, w.Signals, buffer.pass)
	if conversation != "" {
		output.TotalUsage = w.earlier.Tally
	}
	args, input := placed.Turn(conversation, text, nil)
	command := guest.Command{Args: args, Dir: record.Dir, Env: start.env, Sweep: true}
	status, err := w.supervise(ctx, client, command, input, output)
	// A token that the agent renewed must be known before it is quoted.
	unread := buffer.readLogins()
	outcome = output.End(status)
	buffer.flush()
	if unread != nil {
		w.note(protocol.EventNotice, "%v", unread)
	}
	outcome.Text, outcome.Failure = buffer.screen(outcome.Text, unread), buffer.screen(outcome.Failure, unread)
	said := w.redact(strings.ToValidUTF8(outcome.Text, "\uFFFD"))
	w.update(func(r *store.RunRecord) { r.Text, r.Tally = cmp.Or(said, r.Text), output.TotalUsage })
	w.noteConversation(output)
	return outcome, start, err
}

func (w *worker) noteConversation(output *agent.Stream) {
	if id, record := output.Conversation(), w.snapshot(); id != "" && (id != record.Conversation || !record.Resumable) {
		w.update(func(r *store.RunRecord) { r.Conversation, r.Resumable = id, true })
	}
}

// expand runs one of the prompt's commands, which has as long as the agent may be idle.
func (w *worker) expand(ctx context.Context, client *guest.Client, cmd guest.Command, shown string) (string, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		if awaitIdle(ctx, nil, w.Idle) {
			cancel(session.ErrTimedOut)
		}
	}()
	p, err := w.lease.Start(ctx, client, cmd)
	if err != nil {
		return "", err
	}
	_ = p.Stdin().Close() // a failure shows in Wait
	stdout, stderr := stream.NewCapped(prompt.MaxSize+1), stream.NewCapped(2<<10)
	switch status, err := p.Wait(stdout, stderr); {
	case err != nil:
		return "", err
	case status.TimedOut:
		return "", fmt.Errorf("the prompt's command `%s` did not end within %v", shown, w.Idle)
	case status.ExitCode != 0:
		reason := fmt.Sprintf("the prompt's command `%s` exited with %d: %s", shown, status.ExitCode, strings.TrimSpace(stderr.String()))
		return "", verdict{protocol.RunFailed, strings.TrimSuffix(reason, ": "), "end it with `|| true` if the agent should see a failure"}
	}
	return strings.ToValidUTF8(stdout.String(), "\uFFFD"), nil
}
