package session

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/store"
)

type passiveKey struct{}

// Passively marks a request, if passive, as one that only keeps a view current. It starts no sandbox, and is no use of one.
func Passively(ctx context.Context, passive bool) context.Context {
	return context.WithValue(ctx, passiveKey{}, passive)
}

func isPassive(ctx context.Context) bool { return ctx.Value(passiveKey{}) == true }

// hold marks the sandbox as in use until ctx ends. A connection may do so for each of its channels, and is noted once.
func (s *Sandbox) hold(ctx context.Context) {
	if isPassive(ctx) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.uses[ctx.Done()] != nil {
		return
	}
	s.uses[ctx.Done()] = ctx
	context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.uses, ctx.Done())
		s.usedAt = now()
	})
}

// held needs mu.
func (s *Sandbox) held() bool {
	for _, u := range s.uses {
		if u.Err() == nil {
			return true
		}
	}
	return false
}

// useSaveInterval is how far the saved time of last use may lag behind.
const useSaveInterval = time.Minute

func (s *Sandbox) touch() {
	s.mu.Lock()
	s.usedAt = now()
	s.mu.Unlock()
	s.saveUse()
}

// saveUse counts a use that still goes on as one now, so that the next host does not take a long session for idleness.
func (s *Sandbox) saveUse() {
	s.mu.Lock()
	if s.held() {
		s.usedAt = now()
	}
	stale := s.usedAt.Sub(s.record.LastUsedAt) > useSaveInterval && s.record.Phase == store.Live
	s.mu.Unlock()
	if stale {
		s.logFailure("save the time of last use", s.amend(func(*store.Record) {}))
	}
}

// The methods below are for the holder of the turn.

// seal makes new uses wait until the turn is released. It reports whether there are others.
func (s *Sandbox) seal() (held bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sealed = true
	return s.held()
}

// processPatience bounds the wait for a guest to say what runs.
const processPatience = 5 * time.Second

// processes describes what would end with the instance, or is "". A check that fails says that something would.
func (s *Sandbox) processes(ctx context.Context) string {
	const unknown = "processes that could not be listed"
	ctx, cancel := context.WithTimeout(ctx, processPatience)
	defer cancel()
	client := s.connected()
	if client == nil {
		// An instance may run on with a guest that the host cannot reach.
		if status, err := s.backend.Status(ctx, s.snapshot().Spec); err == nil && status == backends.Running {
			return unknown
		}
		return ""
	}
	var names []string
	// berth's own git is not to be counted.
	err := s.withGit(ctx, Caller{}, client, func(*checkout.Live) (err error) {
		names, err = client.Processes(ctx)
		return err
	})
	switch {
	case err != nil:
		return unknown
	case len(names) > 0:
		return "running processes (" + strings.Join(names, ", ") + ")"
	}
	return ""
}

// occupation seals the sandbox, and says what it has that makes it not idle, or is "".
func (s *Sandbox) occupation(ctx context.Context) string {
	held := s.seal()
	switch {
	case slices.ContainsFunc(s.registry.allRuns(), func(run *Run) bool { return !run.isDone() && run.snapshot().SandboxID == s.ID() }):
		return "a run under way"
	case held:
		return "a command or a connection open"
	}
	return s.processes(ctx)
}
