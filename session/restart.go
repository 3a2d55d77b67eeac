package session

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/store"
)

// shownTools is what a running instance has of the user's tools, which is fixed at its start.
type shownTools struct {
	// warned says that the user has been told of a change.
	warned atomic.Bool

	mu    sync.Mutex
	shown backends.ShownTools
}

// changed lists the directories only if one has been touched, since every command asks.
func (t *shownTools) changed() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.shown.Changed() {
		return false
	}
	now := backends.DescribeTools(t.shown.Dirs)
	if now.Entries != t.shown.Entries {
		return true
	}
	t.shown = now
	return false
}

// checkTools describes a running instance's tools. It warns of those that are lost, since others may run in their place.
func (l *locked) checkTools(instance store.Instance) (shown backends.ShownTools) {
	if reporter, ok := l.Backend.(backends.ToolReporter); ok {
		shown = reporter.ShownTools(instance.Spec)
	}
	if len(shown.Lost) > 0 {
		l.warn(l.caller, "the PATH of %s has %s, which you no longer have; `berth recreate %[1]s` takes your PATH as it is now",
			l.Record().Name, fileset.Summary(shown.Lost))
	}
	return shown
}

// refreshTools restarts a sandbox that has been running since before the user installed, upgraded or removed a tool, since an
// upgrade often deletes the very files that it was shown. That is common, so it also spares what hooks have left running.
func (s *Sandbox) refreshTools(ctx context.Context, caller Caller) {
	outdated := func() bool {
		conn := s.conn.Load()
		return s.isRunning() && conn != nil && conn.tools.changed()
	}
	if !outdated() {
		return
	}
	var servers string
	user, err := s.whenIdle(ctx, caller, nil, func(l *locked) error {
		// Another request may have restarted it while this one waited.
		if !outdated() {
			return nil
		}
		servers = l.processes(ctx, withHooks)
		if servers != "" {
			return nil
		}
		caller.Progress("restarting " + l.Record().Name + ", since your tools have changed")
		return l.restart(ctx)
	})
	s.logFailure("restart with the present tools", err)
	if conn := s.conn.Load(); user+servers != "" && conn != nil && !conn.tools.warned.Swap(true) {
		const notice = "your tools have changed since %s started, and it is in use by %s; it gets them at its next start"
		caller.Warn(fmt.Sprintf(notice, s.Record().Name, user+servers))
	}
}

// upgradeGuest restarts a sandbox that has been running since before an upgrade of berth, if nothing is using it.
func (s *Sandbox) upgradeGuest(ctx context.Context, caller Caller) {
	outdated := func() bool {
		if !s.isRunning() {
			return false
		}
		running := s.Record().Spec.Guest
		present, err := s.registry.Guests.Present(running)
		return err == nil && present != running
	}
	if !outdated() {
		return
	}
	_, err := s.whenIdle(ctx, caller, nil, func(l *locked) error {
		if !outdated() {
			return nil
		}
		return l.restart(ctx)
	})
	s.logFailure("restart with the present guest", err)
}

func (s *Sandbox) isRunning() bool { return s.Record().Phase == store.Live && s.guest() != nil }

func (l *locked) restart(ctx context.Context) error {
	if err := l.stop(ctx); err != nil {
		return err
	}
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	_, err := l.ensureRunning(ctx)
	return err
}
