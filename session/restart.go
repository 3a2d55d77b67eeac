package session

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/store"
)

// shownTools is what a running instance has of the user's tools, which is fixed at its start.
type shownTools struct {
	stamp backends.DirStamp
	// warned says that the user has been told of a change.
	warned atomic.Bool
}

// checkTools returns the stamp of a running instance's tools. It warns of those that are lost, since others may run in their place.
func (l *locked) checkTools(instance store.Instance) (backends.DirStamp, error) {
	shower, ok := l.Backend.(backends.ToolShower)
	if !ok {
		return backends.DirStamp{}, nil
	}
	shown, err := shower.ShownTools(instance.Spec)
	if len(shown.Lost) > 0 {
		l.warn(l.caller, "the PATH of %s has %s, which you no longer have; `berth recreate %[1]s` takes your PATH as it is now",
			l.Record().Name, fileset.Summary(shown.Lost))
	}
	return shown.Stamp, err
}

// upgradeGuest restarts a sandbox that has been running since before an upgrade of berth, if nothing is using it.
func (s *Sandbox) upgradeGuest(ctx context.Context, caller Caller) {
	_, err := s.restartIfIdle(ctx, caller, "berth has been upgraded", func() bool {
		running := s.Record().Spec.Guest
		present, err := s.registry.Guests.Present(running)
		return err == nil && present != running
	})
	s.logFailure("restart with the present guest", err)
}

// refreshTools restarts a sandbox that has been running since before the user installed, upgraded or removed a tool,
// if nothing is using it. An upgrade often deletes the very files that the sandbox was shown.
func (s *Sandbox) refreshTools(ctx context.Context, caller Caller) {
	user, err := s.restartIfIdle(ctx, caller, "your tools have changed", func() bool {
		conn := s.conn.Load()
		return conn != nil && conn.tools.stamp.Changed()
	})
	s.logFailure("restart with the present tools", err)
	if conn := s.conn.Load(); user != "" && conn != nil && !conn.tools.warned.Swap(true) {
		const notice = "your tools have changed since %s started, and it is in use by %s; it gets them once it is idle or has been stopped"
		caller.Warn(fmt.Sprintf(notice, s.Record().Name, user))
	}
}

// restartIfIdle restarts a running sandbox that is outdated, or returns who is using it.
func (s *Sandbox) restartIfIdle(ctx context.Context, caller Caller, why string, outdated func() bool) (user string, err error) {
	isDue := func() bool { return s.Record().Phase == store.Live && s.guest() != nil && outdated() }
	if !isDue() {
		return "", nil
	}
	return s.whenIdle(ctx, caller, nil, func(l *locked) error {
		// Another request may have restarted it while this one waited.
		if !isDue() {
			return nil
		}
		caller.Progress("restarting " + l.Record().Name + ", since " + why)
		if err := l.stop(ctx); err != nil {
			return err
		}
		ctx, cancel := uncancelled(ctx)
		defer cancel()
		_, err := l.ensureRunning(ctx)
		return err
	})
}
