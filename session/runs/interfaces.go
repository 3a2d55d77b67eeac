package runs

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/lending"
	"github.com/berth/berth/session/internal/redact"
)

const (
	// maxInterfaceTitle is in characters.
	maxInterfaceTitle = 80
	// statusPause follows each status that a guest sends, and so bounds the work that a sandbox can cause.
	statusPause = 10 * time.Millisecond
)

// interfaceState is what an agent is doing on its own interface.
type interfaceState struct {
	Agent    string
	Activity protocol.Activity
	// Message is the question or the failure, and Title the first line of the first prompt, if the agent tells them.
	Message, Title string
	Since          time.Time
	// Run is the one whose conversation it has resumed, if any.
	Run string

	// turns counts its prompts, and prompt is the start of the last.
	turns  int
	prompt string
}

// interfaces knows which sandboxes are being followed, and what their agents do.
type interfaces struct {
	mu sync.Mutex
	// reopened has a key for each such sandbox. It is true if an interface has been opened since its follower last began.
	reopened  map[string]bool
	bySandbox map[string][]interfaceState
}

// states returns those of a sandbox's open interfaces. It does not wait for the sandbox.
func (i *interfaces) states(sandboxID string) []interfaceState {
	i.mu.Lock()
	defer i.mu.Unlock()
	return slices.Clone(i.bySandbox[sandboxID])
}

// set reports whether the states are new.
func (i *interfaces) set(sandboxID string, states []interfaceState) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	old := i.bySandbox[sandboxID]
	for n, state := range states {
		// The guest tells more states apart than the user does.
		for _, before := range old {
			if before.Agent == state.Agent && before.Activity == state.Activity && before.Message == state.Message && before.turns == state.turns {
				states[n].Since = before.Since
			}
		}
	}
	if i.bySandbox == nil {
		i.bySandbox = map[string][]interfaceState{}
	}
	i.bySandbox[sandboxID] = states
	if len(states) == 0 {
		delete(i.bySandbox, sandboxID)
	}
	return !slices.Equal(old, states)
}

// open reports whether the sandbox needs a follower.
func (i *interfaces) open(id string) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	_, followed := i.reopened[id]
	if i.reopened == nil {
		i.reopened = map[string]bool{}
	}
	i.reopened[id] = followed
	return !followed
}

// leave reports whether the follower of a sandbox that has no open interface may end.
func (i *interfaces) leave(id string) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.reopened[id] {
		i.reopened[id] = false
		return false
	}
	delete(i.reopened, id)
	return true
}

// adoptInterfaces follows those that were opened under an earlier host.
func (m *Manager) adoptInterfaces(s *session.Sandbox) {
	ctx := session.Passively(m.sandboxes.Workers.Ctx, true)
	s.AwaitAdoption(ctx)
	if comesBack(ctx, s) {
		m.followInterfaces(s)
	} else if ctx.Err() == nil {
		m.dropLoans(s)
	}
}

// comesBack waits while a sandbox's engine is out of reach, and reports whether the sandbox then has an open interface.
func comesBack(ctx context.Context, s *session.Sandbox) bool {
	for l := s.Acquire(ctx, hostguard.Unattended(s.Record()), ""); !hasInterface(ctx, l); {
		if !s.Retrying() || !async.Sleep(ctx, enginePoll) {
			return false
		}
	}
	return true
}

func hasInterface(ctx context.Context, l *session.Lease) bool {
	client, err := l.Guest(ctx)
	if err != nil {
		return false
	}
	open, _ := client.Terminals(ctx) // a sandbox that cannot answer has stopped
	return len(open) > 0
}

// followInterfaces keeps the sandbox's states and takes its checkpoints for as long as it has an open interface.
// It does not keep the sandbox in use.
func (m *Manager) followInterfaces(s *session.Sandbox) {
	if !m.interfaces.open(s.ID()) {
		return
	}
	m.sandboxes.Workers.Go(func() {
		m.follow(s)
		for !m.interfaces.leave(s.ID()) {
			m.follow(s)
		}
	})
}

func (m *Manager) follow(s *session.Sandbox) {
	ctx := session.Passively(m.sandboxes.Workers.Ctx, true)
	l := s.Acquire(ctx, hostguard.Unattended(s.Record()).Reporting(projectReporter{m, s}), "")
	// A checkpoint may take long, and must not hold up a state.
	changed, closed := async.NewSignal(), make(chan struct{})
	defer close(closed)
	m.sandboxes.Workers.Go(func() { m.checkpointInterfaces(ctx, l, changed, closed) })
	publish := func(states []interfaceState) {
		if m.interfaces.set(s.ID(), states) {
			m.activityChanged(s)
			changed.Notify()
		}
	}
	err := m.watchInterfaces(ctx, l, publish)
	// A host that is ending must not announce the end of interfaces that go on.
	if ctx.Err() != nil {
		return
	}
	publish(nil)
	switch lostLink := errors.Is(err, errLinkLost); {
	case lostLink && async.Sleep(ctx, enginePoll) && comesBack(ctx, s):
		m.interfaces.open(s.ID())
	case hasInterface(ctx, l):
		if err != nil {
			l.Caller.Warn("berth cannot tell what the agent in " + s.Record().Name + " is doing: " + err.Error())
		}
	case ctx.Err() == nil:
		m.dropLoans(s)
	}
}

var errLinkLost = errors.New("the connection to the sandbox was lost")

// watchInterfaces publishes the states until no interface is open, or the connection to the guest ends.
func (m *Manager) watchInterfaces(ctx context.Context, l *session.Lease, publish func([]interfaceState)) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	client, err := l.Guest(ctx)
	if err != nil {
		return err
	}
	terminals, next, err := client.WatchTerminals(ctx)
	if err == nil {
		m.renewLoans(ctx, l, client, terminals)
	}
	for err == nil && len(terminals) > 0 {
		var states []interfaceState
		for _, terminal := range terminals {
			states = append(states, m.stateOf(ctx, l.Sandbox, terminal))
		}
		publish(states)
		async.Sleep(ctx, statusPause)
		terminals, err = next()
	}
	if client.IsClosed() {
		return errLinkLost
	}
	return err
}

func (m *Manager) stateOf(ctx context.Context, s *session.Sandbox, terminal guest.TerminalStatus) interfaceState {
	secrets, unread := s.Secrets()
	known := redact.InEnv(lending.Given(s.Record(), secrets).With(terminal.Env...))
	hide := func(text string) string {
		text = redact.Text(text, known, m.sandboxes.Logins.Secrets(), m.sandboxes.Network.GitTokens())
		if unread != nil {
			return redact.PossibleTokens(text)
		}
		return text
	}
	state := interfaceState{Agent: printable(terminal.Name), Since: terminal.Since.UTC(), turns: terminal.Turns}
	state.Activity, state.Message = agent.Activity(terminal.State, hide(terminal.Text))
	// The agent may have renewed a token a moment ago.
	if unread == nil && redact.MayHaveToken(state.Message) {
		unread = s.Logins.Sync(ctx, false)
		state.Activity, state.Message = agent.Activity(terminal.State, hide(terminal.Text))
	}
	state.Message = printable(state.Message)
	title, _, _ := strings.Cut(strings.TrimSpace(hide(terminal.FirstPrompt)), "\n")
	state.Title = firstRunes(strings.TrimSpace(printable(title)), maxInterfaceTitle)
	state.prompt = firstRunes(strings.TrimSpace(hide(terminal.LastPrompt)), maxPromptShown)
	if state.Since.After(now()) || state.Since.Before(s.Record().CreatedAt) {
		state.Since = now()
	}
	if run := m.byID(terminal.Label); run != nil {
		state.Run = run.ID()
	}
	return state
}

// printable keeps newlines, and has a space for any other control character.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if r != '\n' && unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

func firstRunes(text string, count int) string {
	runes := []rune(text)
	return string(runes[:min(len(runes), count)])
}

// projectReporter passes warnings to the clients of a sandbox's project.
type projectReporter struct {
	manager *Manager
	sandbox *session.Sandbox
}

func (projectReporter) Progress(string, int) {}

func (r projectReporter) Warn(message string) {
	r.manager.sandboxes.Events.Warn(r.sandbox.Record().Project, "%s", message)
}
