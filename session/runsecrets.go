package session

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

var secretVariable = lazy.Regexp(`(?is)^\w*(key|token|secret|passw)\w*=(.{8,})`)

// keepSecret keeps the values of those variables whose names say that they are secret out of the run's log.
func (run *Run) keepSecret(env protocol.Env) {
	for _, entry := range env {
		if match := secretVariable().FindStringSubmatch(entry); match != nil && !slices.Contains(run.secrets, match[2]) {
			run.secrets = append(run.secrets, match[2])
		}
	}
}

// lentTokens are the latest git credentials that sandboxes were lent, which an agent may print.
type lentTokens struct {
	mu     sync.Mutex
	tokens []string // never changed in place
}

func (l *lentTokens) add(token string) {
	const minLength, maxKept = 8, 100
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(token) >= minLength {
		l.tokens = union(l.tokens[max(0, len(l.tokens)-maxKept):], []string{token})
	}
}

func (l *lentTokens) all() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tokens
}

func (run *Run) redact(text string) string {
	for _, secrets := range [][]string{run.secrets, run.registry.logins.Secrets(), run.registry.lent.all()} {
		for _, secret := range secrets {
			text = strings.ReplaceAll(text, secret, "[secret]")
		}
	}
	return text
}

const (
	// Events are held for holdTime, or until they take maxHeld bytes. That bounds how often the logins are read.
	holdTime = 50 * time.Millisecond
	maxHeld  = 1 << 20
	// eventSize is about what an event takes besides its text.
	eventSize = 256
)

// tokenLike matches a word that is long enough for a token.
var tokenLike = lazy.Regexp(`[\w-]{16,}`)

// tokenGate holds an agent's events back from the first that may quote a token, until the
// sandbox's logins have been read: the agent may have renewed that token a moment ago.
type tokenGate struct {
	run *Run
	// learn reads the logins.
	learn func() error

	mu    sync.Mutex // guards the rest, and is held while events are passed on
	held  []protocol.RunEvent
	size  int
	timer *time.Timer
}

func (g *tokenGate) pass(event protocol.RunEvent) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.held) == 0 {
		if g.run.full || !tokenLike().MatchString(event.Text) && !tokenLike().MatchString(event.Tool) {
			g.run.relay(event)
			return
		}
		g.timer = time.AfterFunc(holdTime, g.flush)
	}
	if g.held, g.size = append(g.held, event), g.size+eventSize+len(event.Text); g.size >= maxHeld {
		g.release()
	}
}

// flush passes on what is held. Whoever made the gate calls it last.
func (g *tokenGate) flush() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.release()
}

func (g *tokenGate) release() {
	if len(g.held) == 0 {
		return
	}
	g.timer.Stop()
	err := g.learn()
	for _, event := range g.held {
		event.Text, event.Tool = g.screen(event.Text, err), g.screen(event.Tool, err)
		g.run.relay(event)
	}
	g.held, g.size = nil, 0
}

// screen hides all that may be a token if the logins could not be read.
func (g *tokenGate) screen(text string, unread error) string {
	if unread == nil {
		return text
	}
	return tokenLike().ReplaceAllLiteralString(g.run.redact(text), "[secret]")
}
