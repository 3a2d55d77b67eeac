package runs

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/prompt"
	"github.com/berth/berth/session/internal/store"
)

// maxLoggedPrompt bounds the text of a prompt's event, in bytes.
const maxLoggedPrompt = 256 << 10

// continuePrompt goes on with a conversation that was cut short.
const continuePrompt = "You were cut off. Look at what is done already, and go on with the task."

func cut(text string, size int) string { return strings.ToValidUTF8(text[:min(len(text), size)], "") }

// fillPrompt is the step that begins an iteration.
func (w *worker) fillPrompt(ctx context.Context) error {
	asked, err := w.awaitRequest(ctx)
	if err != nil {
		return err
	}
	template, err := asked.template()
	if err != nil {
		return err
	}
	client, err := w.connect(ctx)
	if err != nil {
		return err
	}
	record, target := w.snapshot(), w.target()
	text, err := template.Fill(record.Branch, target, func(script string, env protocol.Env, shown string) (string, error) {
		command := guest.Command{Args: []string{"sh", "-c", script}, Dir: record.Dir, Env: asked.Env.With(env...), Sweep: true}
		return w.expand(ctx, client, command, shown)
	})
	// The prompt or the reason for a failure quotes the commands' output, so the tokens to hide in it must be known.
	if !asked.Literal {
		w.logFailure("read the logins", w.readLogins())
	}
	if err != nil {
		return err
	}
	conversation := ""
	if record.Iterations == 1 {
		conversation = record.Conversation
	}
	isAskedFor := func(signal string) bool { return strings.Contains(text, signal) }
	awaitsSignal := record.Plan.AwaitsSignal || slices.ContainsFunc(record.Plan.Signals, isAskedFor)
	w.give(message{Text: text, Files: asked.Files}, conversation, func(r *store.RunRecord) { r.Plan.AwaitsSignal = awaitsSignal })
	return nil
}

// expand runs one of the prompt's commands, which has as long as the agent may be idle.
func (w *worker) expand(ctx context.Context, client *guest.Client, cmd guest.Command, shown string) (string, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	limit := w.snapshot().Plan.Idle
	go func() {
		if awaitIdle(ctx, nil, limit) {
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
		return "", fmt.Errorf("the prompt's command `%s` did not end within %v", shown, limit)
	case status.ExitCode != 0:
		reason := fmt.Sprintf("the prompt's command `%s` exited with %d: %s", shown, status.ExitCode, strings.TrimSpace(stderr.String()))
		return "", failed(strings.TrimSuffix(reason, ": "), "end it with `|| true` if the agent should see a failure")
	}
	return strings.ToValidUTF8(stdout.String(), "\uFFFD"), nil
}

// storeMessage returns the number by which the record can refer to a message. An error says that only this host has it.
func (run *Run) storeMessage(in *inputs, m message) (number int, err error) {
	run.mu.Lock()
	run.record.Progress.Inputs++
	number = run.record.Progress.Inputs
	run.mu.Unlock()
	return number, in.save(messageInput(number), m)
}

// give makes the agent's work on a message the next step. also changes the record together with that.
func (w *worker) give(m message, conversation string, also func(*store.RunRecord)) {
	number, err := w.storeMessage(w.in, m)
	w.logFailure("save a prompt", err)
	shown := w.redact(m.Text)
	if len(shown) > maxLoggedPrompt {
		shown = cut(shown, maxLoggedPrompt) + "…"
	}
	for _, file := range m.Files {
		shown += "\nattached: " + file
	}
	w.update(func(r *store.RunRecord) {
		p := &r.Progress
		p.Step, p.Turn = store.StepAgent, store.RunTurn{Number: p.Turn.Number + 1, Input: number, Conversation: conversation}
		r.Question, p.Offer, r.Merge, p.Merging = "", false, nil, nil
		also(r)
	}, protocol.RunEvent{Type: protocol.EventPrompt, Text: strings.TrimRight(shown, "\n")})
}

// giveMessages gives the agent all that the user has sent it meanwhile, in one prompt.
func (w *worker) giveMessages(ctx context.Context) error {
	asked, err := w.awaitRequest(ctx)
	if err != nil {
		return err
	}
	record := w.snapshot()
	turn, waiting := record.Progress.Turn, record.Progress.Messages
	numbers, conversation := waiting, record.Conversation
	// An agent that was ended before its model answered may not have kept its prompt.
	if !turn.Answered && asked.Agent.Adapter != "" {
		numbers, conversation = slices.Concat([]int{turn.Input}, waiting), turn.Conversation
	}
	var all message
	for _, number := range numbers {
		m, err := w.in.message(number)
		if err != nil {
			return err
		}
		all.Text, all.Files = strings.TrimPrefix(all.Text+"\n\n"+m.Text, "\n\n"), append(all.Files, m.Files...)
	}
	// The message came too late to hold the merge back, which has taken a task's worktree with it.
	if record.Merge != nil {
		w.note("the work so far was merged into %s before this message came", record.Merge.Into)
		if w.task != "" {
			if _, err := w.lease.OpenTask(ctx, w.task, ""); err != nil {
				return err
			}
		}
	}
	if asked.Agent.Adapter == "" {
		w.note(noConversation, asked.Agent.Name)
	}
	w.give(all, conversation, func(r *store.RunRecord) {
		p := &r.Progress
		p.Messages = p.Messages[len(waiting):]
		p.Interrupt, p.Retries, p.OutageSince = p.Interrupt && len(p.Messages) > 0, 0, time.Time{}
	})
	return nil
}

const noConversation = "%s keeps no conversation, so it gets this message alone"
