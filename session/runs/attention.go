package runs

import (
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/hostguard"
)

// maxCalls bounds the attention hooks of one sandbox that run or wait to, since its agent decides how often its state changes.
const maxCalls = 10

// attention tells the changes of activity that need a person from the others.
type attention struct {
	// since is when this host started. What was so before that has been told.
	since time.Time

	mu        sync.Mutex
	bySandbox map[string]*watched
	// firstEnv is that of the client which has started this host. It stands in for those of agents from before that.
	firstEnv protocol.Env
}

// watched is what attention remembers of one sandbox.
type watched struct {
	// last has the activity of each line of work, by its task. worked says that an agent has worked there since the user was last called.
	last   map[string]protocol.Activity
	worked map[string]bool
	// env is that of the client which has last started an agent there. It has what a hook needs to reach the user's desktop.
	env protocol.Env
	// calls counts the hooks that run or wait, and calling is held while one runs.
	calls   int
	calling async.Lock
}

// of is called with mu held.
func (a *attention) of(sandboxID string) *watched {
	if a.bySandbox == nil {
		a.bySandbox = map[string]*watched{}
	}
	if a.bySandbox[sandboxID] == nil {
		a.bySandbox[sandboxID] = &watched{last: map[string]protocol.Activity{}, worked: map[string]bool{}, calling: async.NewLock()}
	}
	return a.bySandbox[sandboxID]
}

// compare returns the lines that have just come to need the user. Work to review is news only after an agent has been at it.
func (a *attention) compare(sandboxID string, lines []line) (news []protocol.InboxItem) {
	a.mu.Lock()
	defer a.mu.Unlock()
	w := a.of(sandboxID)
	for _, l := range lines {
		isNew := l.Activity != w.last[l.task] && l.Activity != protocol.ActivityReview && !l.Since.Before(a.since)
		w.last[l.task] = l.Activity
		if l.Activity == protocol.ActivityWorking {
			w.worked[l.task] = true
		} else if l.Activity.NeedsUser() && (isNew || w.worked[l.task]) {
			w.worked[l.task], news = false, append(news, l.InboxItem)
		}
	}
	return news
}

// useEnv has a sandbox's hooks run with a client's environment.
func (a *attention) useEnv(sandboxID string, env protocol.Env) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.of(sandboxID).env = env
}

// offer is told of each client.
func (a *attention) offer(env protocol.Env) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.firstEnv == nil {
		a.firstEnv = env
	}
}

func (a *attention) forget(sandboxID string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.bySandbox, sandboxID)
}

// beginCall returns the lock that keeps a sandbox's hooks in order. end is nil if too many are waiting.
func (a *attention) beginCall(sandboxID string) (env protocol.Env, calling async.Lock, end func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	w := a.of(sandboxID)
	if w.calls == maxCalls {
		return nil, nil, nil
	}
	w.calls++
	if env = w.env; env == nil {
		env = a.firstEnv
	}
	return env, w.calling, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		w.calls--
	}
}

// agentStarted is called when a client has started an agent in a sandbox, or come back to one.
func (m *Manager) agentStarted(s *session.Sandbox, caller session.Caller, agent string) {
	s.NoteAgent(agent)
	m.attention.useEnv(s.ID(), caller.Env)
}

// callUser runs the user's host_attention hooks in the background. What comes from the sandbox reaches them only as variables.
func (m *Manager) callUser(s *session.Sandbox, item protocol.InboxItem) {
	env, calling, end := m.attention.beginCall(s.ID())
	if end == nil {
		return
	}
	ctx, record := m.sandboxes.Workers.Ctx, s.Record()
	caller := hostguard.Unattended(record).InTreeOf(record)
	caller.Env = caller.Env.With(env...)
	values := protocol.Env{
		"BERTH_ACTIVITY=" + string(item.Activity), "BERTH_RUN=" + item.Run, "BERTH_TITLE=" + item.Title, "BERTH_MESSAGE=" + item.Message,
	}
	for i, entry := range values {
		values[i] = strings.ReplaceAll(entry, "\x00", "")
	}
	m.sandboxes.Workers.Go(func() {
		defer end()
		if calling.Lock(ctx) != nil {
			return
		}
		defer calling.Unlock()
		hooks, err := m.sandboxes.Settings.AttentionHooks(caller)
		if err == nil {
			err = m.sandboxes.Guard.RunHooks(ctx, hooks, nil, record, values...)
		}
		if err != nil && ctx.Err() == nil {
			m.sandboxes.Events.Warn(record.Project, "%v", err)
			m.sandboxes.Log.Error("could not run the host_attention hook", "sandbox", record.ID, "error", err)
		}
	})
}
