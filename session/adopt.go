package session

import (
	"context"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
)

// adopt carries on from a record that an earlier host left. It holds the turn from the start.
func (s *Sandbox) adopt(ctx context.Context) {
	defer s.release()
	defer close(s.settled)
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	err := s.carryOn(ctx)
	s.setProblem(err)
	s.keepTrying()
	s.logFailure("adopt the sandbox", err)
}

// carryOn finishes or undoes what the record has set out to do, and rejoins a live sandbox. It can be repeated.
func (s *Sandbox) carryOn(ctx context.Context) (err error) {
	record := s.snapshot()
	if slow, ok := s.backend.(backends.Settler); ok {
		begun := record.Leftovers
		if record.Phase == store.Creating && record.Spec.Placement != nil {
			begun = []backends.Spec{record.Spec}
		}
		for _, spec := range begun {
			slow.Settle(ctx, spec)
		}
	}
	switch record.Phase {
	case store.Creating, store.Purging:
		_, err = s.destroy(ctx, s.unattended())
	case store.Removing:
		_, err = s.setAside(ctx, s.unattended())
	case store.Restoring:
		err = s.undoRestore(ctx, record.Name)
	case store.Removed:
		err = s.discardLeftovers(ctx)
	case store.Live:
		s.logFailure("discard an old instance", s.discardLeftovers(ctx))
		err = s.rejoin(ctx)
	}
	return err
}

// rejoin connects to the instance if it is running, and never starts it.
func (s *Sandbox) rejoin(ctx context.Context) error {
	instance := s.snapshot().Instance
	switch status, err := s.backend.Status(ctx, instance.Spec); {
	case err != nil || status == backends.Stopped:
		return err
	case status == backends.Missing:
		return backends.ErrMissing
	}
	secrets, err := s.registry.store.Secrets(s.ID())
	if err != nil {
		return err
	}
	return s.connect(ctx, instance, secrets, nil)
}

const (
	// An engine takes a moment to notice that a container has died. The pause also
	// keeps a guest that drops every connection from spinning the host.
	rejoinPause    = 100 * time.Millisecond
	rejoinAttempts = 3
)

// linkLost finds out what became of the sandbox, unless berth itself ended the link.
func (s *Sandbox) linkLost(client *guest.Client) {
	ctx := s.registry.ctx
	if ctx.Err() != nil || s.take(ctx) != nil {
		return
	}
	defer s.release()
	s.mu.Lock()
	current := s.link == client
	s.mu.Unlock()
	if !current {
		return
	}
	s.disconnect()
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	var err error
	for range rejoinAttempts {
		select {
		case <-time.After(rejoinPause):
		case <-ctx.Done():
		}
		if err = s.rejoin(ctx); err == nil {
			break
		}
	}
	s.mu.Lock()
	s.problem, s.lostAt = err, time.Now()
	s.mu.Unlock()
	s.keepTrying()
}

const (
	firstRetry, slowestRetry = 500 * time.Millisecond, 30 * time.Second
	// linkPatience is how long a host with no other work stays for a lost link, since what runs inside needs its proxy and ports.
	linkPatience = time.Hour
)

// isCutOff says that the sandbox may be well, and its engine out of reach or not yet ready.
func (s *Sandbox) isCutOff() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.purged && s.link == nil && s.problem != nil && !protocol.IsKind(s.problem, protocol.KindBroken)
}

// keepTrying carries on with a sandbox that is cut off, at longer and longer intervals, until its engine answers.
func (s *Sandbox) keepTrying() {
	if !s.isCutOff() || s.retrying.Swap(true) {
		return
	}
	retry := func(pause time.Duration) bool {
		select {
		case <-time.After(pause):
		case <-s.registry.ctx.Done():
		}
		ctx := s.registry.ctx
		if ctx.Err() != nil || s.take(ctx) != nil {
			return false
		}
		defer s.release()
		if s.isCutOff() {
			ctx, cancel := context.WithTimeout(ctx, map[bool]time.Duration{false: stepTimeout, true: connectTimeout}[s.snapshot().Phase == store.Live])
			defer cancel()
			s.setProblem(s.carryOn(ctx))
		}
		// Within the turn, so that no later loss finds it still set.
		s.retrying.Store(s.isCutOff())
		return s.retrying.Load()
	}
	s.registry.workers.Go(func() {
		for pause := firstRetry; retry(pause); {
			pause = min(2*pause, slowestRetry)
		}
	})
}
