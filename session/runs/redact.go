package runs

import (
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/redact"
)

// addSecrets keeps the secrets among some variables out of the run's log and records. Only the run's worker calls it.
func (run *Run) addSecrets(env protocol.Env) {
	run.secrets.Store(new(config.Union(run.knownSecrets(), redact.InEnv(env))))
}

// addSecretsOf adds those of the request and of the sandbox, for what is logged while no agent runs.
func (w *worker) addSecretsOf(asked request) {
	secrets, err := w.lease.Sandbox.Secrets()
	w.logFailure("read the sandbox's variables", err)
	w.addSecrets(slices.Concat(secrets.Env, asked.Env, asked.Agent.Env, w.in.neededEntries()))
}

func (run *Run) knownSecrets() []string {
	if known := run.secrets.Load(); known != nil {
		return *known
	}
	return nil
}

func (run *Run) redact(text string) string {
	if text == "" {
		return ""
	}
	return redact.Text(text, run.knownSecrets(), run.manager.sandboxes.Logins.Secrets(), run.manager.sandboxes.Network.GitTokens())
}

const (
	// Events are held for holdTime, or until they or the output that they come from take maxHeld bytes.
	// That bounds how often the logins are read, and how far back the next host may have to read.
	holdTime = 50 * time.Millisecond
	maxHeld  = 1 << 20
	// eventSize is about what an event takes besides its text.
	eventSize = 256
)

// redactionBuffer holds an agent's events back from the first that may quote a token, until the
// sandbox's logins have been read: the agent may have renewed that token a moment ago.
type redactionBuffer struct {
	run        *Run
	readLogins func() error

	mu    sync.Mutex // guards the rest, and is held while events are passed on
	held  []protocol.RunEvent
	size  int
	timer *time.Timer
}

func (b *redactionBuffer) pass(event protocol.RunEvent) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.held) == 0 {
		if b.run.logFull.Load() || !redact.MayHaveToken(event.Text) && !redact.MayHaveToken(event.Tool) {
			b.run.relay(event)
			return
		}
		b.timer = time.AfterFunc(holdTime, b.flush)
	}
	b.held, b.size = append(b.held, event), b.size+eventSize+len(event.Text)
	if b.size >= maxHeld {
		b.release()
	}
}

// advanceTo is told how far the agent's output has been read.
func (b *redactionBuffer) advanceTo(offset int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.held) > 0 && offset-b.held[0].Offset >= maxHeld {
		b.release()
	}
}

// flush passes on what is held. Whoever made the buffer calls it last.
func (b *redactionBuffer) flush() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.release()
}

func (b *redactionBuffer) release() {
	if len(b.held) == 0 {
		return
	}
	b.timer.Stop()
	err := b.readLogins()
	for _, event := range b.held {
		event.Text, event.Tool = b.screen(event.Text, err), b.screen(event.Tool, err)
		b.run.relay(event)
	}
	b.held, b.size = nil, 0
}

// screen hides all that may be a token if the logins could not be read.
func (b *redactionBuffer) screen(text string, unread error) string {
	if unread == nil {
		return text
	}
	return redact.PossibleTokens(b.run.redact(text))
}
