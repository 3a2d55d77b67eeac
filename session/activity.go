package session

import (
	"context"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/monitor"
	"github.com/berth/berth/session/internal/store"
)

// Agents knows what the agents in each sandbox are doing. Its methods must not wait for a sandbox.
type Agents interface {
	// Activity returns a sandbox's, with the title of its latest task.
	Activity(*Sandbox) (activity protocol.Activity, title string)
	// Announced is called each time that a sandbox's description has been published, one call at a time.
	Announced(*Sandbox)
}

// Announce publishes the sandbox's description, whose activity may have changed.
func (s *Sandbox) Announce() { s.announce() }

// UnlandedSince is when the sandbox was first seen to have the work that has not landed, or zero if it had none at the last look.
func (s *Sandbox) UnlandedSince() time.Time { return s.monitor.UnlandedSince() }

// RefreshWork looks again if the sandbox or its target may have changed, as far as that is quick. It does not start the sandbox.
func (s *Sandbox) RefreshWork(ctx context.Context) {
	s.monitor.RefreshIfDirty(ctx)
	s.monitor.NoticeMerge(ctx)
}

// LookForWork looks again if the sandbox runs, whether or not an edit has been heard of.
func (s *Sandbox) LookForWork(ctx context.Context) { s.monitor.Reindex(ctx, monitor.ListTimeout) }

// NoteAgent records the agent that has been started in the sandbox last.
func (s *Sandbox) NoteAgent(name string) {
	if s.Record().LastAgent != name {
		s.record.Remember(func(r *store.Record) { r.LastAgent = name })
	}
	s.logFailure("remember the last agent", s.registry.Settings.RememberAgent(name))
}

// Rest stops a temporary sandbox that nobody else is using, while the holder waits for its turn. Guest starts it again.
func (l *Lease) Rest(ctx context.Context) {
	s := l.Sandbox
	if !s.Record().Temporary {
		return
	}
	_, err := s.whenIdle(ctx, hostguard.Unattended(s.Record()), l.held, func(locked *locked) error {
		if locked.guest() == nil {
			return nil
		}
		return locked.stop(ctx)
	})
	if ctx.Err() == nil {
		s.logFailure("stop a sandbox that waits", err)
	}
}
