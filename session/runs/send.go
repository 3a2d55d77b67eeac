package runs

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/prompt"
	"github.com/berth/berth/session/internal/store"
)

// maxMessages bounds those that wait for one agent.
const maxMessages = 100

// Send goes on with a run's conversation. A run that is at work takes the message itself, and is returned. Otherwise a new one starts.
func (m *Manager) Send(ctx context.Context, caller session.Caller, params protocol.SendParams) (*Run, error) {
	text, err := messageText(params)
	if err != nil {
		return nil, err
	}
	files, err := m.readAttachments(caller, params.Attach)
	if err != nil {
		return nil, err
	}
	named, err := m.Find(caller, cmp.Or(params.Run, params.Sandbox))
	if err != nil {
		return nil, err
	}
	for {
		run := m.lastOfConversation(named)
		run.awaitAdoption(ctx)
		switch taken, err := run.take(ctx, caller, text, files, params.Now); {
		case err != nil:
			return nil, err
		case taken:
			return run, nil
		}
		if err := run.awaitEnd(ctx); err != nil {
			return nil, err
		}
		next, err := m.followUp(ctx, caller, run.snapshot(), text, files)
		// Another message may have started the next run first.
		if err == nil || m.lastOfConversation(named) == run {
			return next, err
		}
	}
}

// messageText puts the comments below the text, each with its place.
func messageText(params protocol.SendParams) (string, error) {
	parts := []string{params.Text}
	if len(params.Comments) > 0 {
		parts = append(parts, "Comments on your changes:")
	}
	for _, comment := range params.Comments {
		if comment.Path == "" || comment.Line < 0 || strings.TrimSpace(comment.Text) == "" {
			return "", protocol.Errorf(protocol.KindInvalidParams, "a comment needs a path and a text, and its line counts from 1")
		}
		place := comment.Path
		if comment.Line > 0 {
			place = fmt.Sprintf("%s:%d", comment.Path, comment.Line)
		}
		parts = append(parts, place+": "+comment.Text)
	}
	text := strings.TrimPrefix(strings.Join(parts, "\n\n"), "\n\n")
	switch {
	case (params.Run == "") == (params.Sandbox == ""):
		return "", protocol.Errorf(protocol.KindInvalidParams, "a message needs a run or a sandbox, and not both")
	case strings.TrimSpace(text) == "":
		return "", protocol.Errorf(protocol.KindInvalidParams, "the message is empty")
	case len(text) > prompt.MaxSize:
		return "", errPromptTooLarge
	}
	return text, nil
}

// lastOfConversation returns the latest of the runs in a sandbox that have followed one another from this one on.
func (m *Manager) lastOfConversation(run *Run) *Run {
	for _, later := range m.runsIn(run.sandboxID) {
		if later.snapshot().Follows == run.id {
			run = later
		}
	}
	return run
}

// take queues a message for the run's agent. It reports false if that has ended for good.
func (run *Run) take(ctx context.Context, caller session.Caller, text string, files []attachment, interrupt bool) (taken bool, err error) {
	in := run.inputs.Load()
	if in == nil || !run.isWorking() {
		return false, nil
	}
	if len(run.progress().Messages) >= maxMessages {
		return false, protocol.Errorf(protocol.KindBusy, "%d messages wait for %s already", maxMessages, run.id)
	}
	m := message{Text: text}
	if m.Files, err = run.attach(ctx, caller, files); err != nil {
		return false, err
	}
	// The key that the run had may be gone for good. Its agent must then start again, with the sender's.
	missing, _ := in.missing()
	rekeyed := len(missing) > 0 && !slices.ContainsFunc(missing, func(name string) bool { return caller.Env.Get(name) == "" })
	// The inputs of a run that has ended are deleted, so none may be written after that.
	run.endMu.Lock()
	defer run.endMu.Unlock()
	if !run.isWorking() {
		return false, nil
	}
	if rekeyed {
		in.replace(caller)
		run.logFailure("save a run's caller", in.saveCaller())
	}
	if err := in.learnQuoted(text, caller.Env); err != nil {
		return false, err
	}
	number, err := run.storeMessage(in, m)
	if err != nil {
		return false, fmt.Errorf("keep the message: %w", err)
	}
	run.advance(func(p *store.RunProgress) {
		if taken = takesMessages(*p); taken {
			p.Messages, p.Interrupt = append(slices.Clone(p.Messages), number), p.Interrupt || interrupt || rekeyed
		}
	})
	in.offered.Notify()
	run.messaged.Notify()
	return taken, nil
}

func (run *Run) attach(ctx context.Context, caller session.Caller, files []attachment) ([]string, error) {
	if len(files) == 0 {
		return nil, nil
	}
	s, err := run.manager.sandboxOf(run.snapshot())
	if err != nil {
		return nil, err
	}
	l := s.Acquire(ctx, caller, "a message")
	defer l.Release()
	client, err := l.Guest(ctx)
	if err != nil {
		return nil, err
	}
	return placeAttachments(ctx, client, run.id, files)
}

// followUp starts the run that goes on from one which has ended, with the same checks and limits, for one iteration.
func (m *Manager) followUp(
	ctx context.Context, caller session.Caller, earlier store.RunRecord, text string, files []attachment,
) (*Run, error) {
	params := protocol.StartRunParams{Resume: earlier.ID, Prompt: text, MaxIterations: 1}
	if plan := earlier.Plan; plan.Iterations > 0 {
		params.CompletionSignals, params.MaxFixes, params.MaxTokens = plan.Signals, &plan.MaxFixes, plan.MaxTokens
		params.IdleTimeoutMs, params.TimeoutMs = plan.Idle.Milliseconds(), plan.Timeout.Milliseconds()
		params.Checks, params.SkipHooks, params.Env = plan.Checks, plan.SkipHooks, plan.Passed
		// The user has broken that work off, and the next message may only ask about it.
		params.Merge = new(plan.Merge && earlier.Status != protocol.RunCancelled)
		// A run without a login does not wait, and its follow-up may have one.
		if plan.MaxWait > 0 {
			params.MaxWaitMs = new(plan.MaxWait.Milliseconds())
		}
	}
	t, err := m.planTask(caller, &params, earlier)
	if err != nil {
		return nil, err
	}
	t.files = files
	m.warnWithheld(caller, earlier)
	switch {
	case earlier.Conversation != "":
	case t.agent.Adapter == nil:
		t.notice = fmt.Sprintf(noConversation, t.agent.Name)
	default:
		t.request.Prompt = earlier.Prompt + "\n\n" + text
		t.notice = t.agent.Name + " had not begun a conversation, so it gets its task again with this message"
	}
	return m.start(ctx, caller, t, params)
}

// warnWithheld names the variables that an earlier run had and its follow-up lacks.
func (m *Manager) warnWithheld(caller session.Caller, earlier store.RunRecord) {
	s := m.sandboxes.ByID(earlier.SandboxID)
	if s == nil || len(earlier.Plan.Withheld) == 0 {
		return
	}
	secrets, _ := s.Secrets() // the start fails if they cannot be read
	for _, name := range earlier.Plan.Withheld {
		if _, has := secrets.Env.Lookup(name); !has {
			remedy := fmt.Sprintf("`berth run --resume %s --env NAME=VALUE` takes it again", earlier.ID)
			caller.Warn("the value of " + name + " was a secret, and is not kept; " + remedy)
		}
	}
}
