package session

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/lease"
	"github.com/berth/berth/session/internal/store"
)

// locked is a sandbox whose operation lock is held. It has the methods that change the instance or the phase.
type locked struct {
	*Sandbox
	// caller is the one for whom the operation is done.
	caller Caller
}

// lock waits for the operation lock. The holder calls unlock.
func (s *Sandbox) lock(ctx context.Context, caller Caller) (*locked, error) {
	if err := s.opLock.Lock(ctx); err != nil {
		return nil, err
	}
	return &locked{s, caller}, nil
}

// withLock is for an operation on a sandbox that must not have been removed meanwhile.
func (s *Sandbox) withLock(ctx context.Context, caller Caller, operate func(*locked) error) error {
	l, err := s.lock(ctx, caller)
	if err != nil {
		return err
	}
	defer l.unlock(ctx)
	if err := l.checkLive(); err != nil {
		return err
	}
	return operate(l)
}

func (l *locked) checkLive() error {
	switch record := l.Record(); {
	case record.Phase == store.Live:
		return nil
	case l.record.Deleted():
		return protocol.Errorf(protocol.KindNotFound, "the sandbox %q no longer exists", record.Name)
	case record.IsRemoved():
		return errRemoved(record.Name)
	default:
		return protocol.Errorf(protocol.KindBroken, "the sandbox %q was left half made or half removed", record.Name).
			WithHint("`berth rm %s` finishes with it", record.Name)
	}
}

// unlock ends the operation. If that leaves the sandbox running and its start hooks have not run, they run first.
// They go on if ctx ends, and the lock is released after them, so no use ever finds a sandbox half started.
func (l *locked) unlock(ctx context.Context) {
	release := func() {
		l.resumeLogins()
		l.leases.SetBlocked(false)
		l.noteLostFiles()
		l.announceNewState()
		l.opLock.Unlock()
	}
	if record := l.Record(); !record.StartHooksDue || record.Phase != store.Live || l.guest() == nil {
		release()
		return
	}
	reporter := &detachableReporter{sandbox: l.Sandbox, to: l.caller.Reporter}
	defer reporter.detach()
	done := make(chan struct{})
	l.registry.Workers.Go(func() {
		defer close(done)
		defer release()
		l.runStartHooks(l.caller.Reporting(reporter))
	})
	select {
	case <-done:
	case <-ctx.Done():
	}
}

// whenIdle is the only way in which berth stops, rebuilds or removes a sandbox without being asked to. It calls act
// only if nobody holds a lease and none of the user's processes run, and new leases wait until act has returned.
// Otherwise it returns who is using the sandbox. own is a lease that does not count, and may be nil.
func (s *Sandbox) whenIdle(ctx context.Context, caller Caller, own *lease.Lease, act func(*locked) error) (user string, err error) {
	l, err := s.lock(ctx, caller)
	if err != nil {
		return "", err
	}
	defer l.unlock(ctx)
	l.leases.SetBlocked(true)
	if held := l.leases.Others(own, lease.Use); len(held) > 0 {
		return holders(held), nil
	}
	if processes := l.processes(ctx, withoutHooks); processes != "" {
		return processes, nil
	}
	return "", act(l)
}

// holders names the first few of those who hold the leases.
func holders(held []lease.Held) string {
	var names []string
	for _, h := range held {
		names = config.Union(names, []string{h.Holder})
	}
	return strings.Join(names[:min(len(names), 5)], " and ")
}

func (s *Sandbox) errBusy(user string) error {
	return protocol.Errorf(protocol.KindBusy, "%s is in use by %s", s.Record().Name, user).WithHint("wait for that to finish, or end it first")
}

// taskTimeout bounds the wait for the holders of leases to finish, since a hung sandbox may keep them from it.
const taskTimeout, cancelInterval = time.Minute, 100 * time.Millisecond

// lockAlone takes the lock for an operation that the user has asked for, and that ends the sandbox's processes.
// It first waits for the tasks that must not be cut short. Given a reason, it cancels agents with that
// reason; given "", it refuses to go on while one is at work.
func (s *Sandbox) lockAlone(ctx context.Context, caller Caller, reason string) (*locked, error) {
	if reason != "" {
		cancelling, stop := context.WithCancel(ctx)
		defer stop()
		// A task may begin while this waits for the lock, as the hooks of a start that was under way do.
		s.leases.CancelAll(reason)
		s.registry.Workers.Go(func() {
			for async.Sleep(cancelling, cancelInterval) {
				s.leases.CancelAll(reason)
			}
		})
	}
	for deadline := time.Now().Add(taskTimeout); ; {
		if agents := s.leases.Others(nil, lease.Agent); len(agents) > 0 && reason == "" {
			return nil, s.errBusy(holders(agents))
		}
		held := s.leases.Others(nil, lease.Task)
		var released []<-chan struct{}
		for _, h := range held {
			released = append(released, h.Done)
		}
		finished := async.Wait(ctx, time.Until(deadline), released...)
		if !finished && reason == "" {
			return nil, cmp.Or(ctx.Err(), s.errBusy(holders(held)))
		}
		// The holders may need the lock to finish, so it cannot be taken first. No new task begins while it is held.
		l, err := s.lock(ctx, caller)
		if err != nil || !finished || len(s.leases.Others(nil, lease.Task)) == 0 {
			return l, err
		}
		s.opLock.Unlock()
	}
}

// processesTimeout bounds the wait for a guest to say what runs.
const processesTimeout = 5 * time.Second

// These say whether what a hook has left running counts among a sandbox's processes.
const withHooks, withoutHooks = true, false

// processes describes the user's processes that would end with the instance, or is "". A check that fails says that there are some.
func (l *locked) processes(ctx context.Context, hooks bool) string {
	const unknown = "processes that could not be listed"
	ctx, cancel := context.WithTimeout(ctx, processesTimeout)
	defer cancel()
	client := l.guest()
	if client == nil {
		// An instance may run on with a guest that the host cannot reach.
		if record := l.Record(); record.Phase == store.Live {
			if status, err := l.Backend.Status(ctx, record.Spec); err == nil && status == backends.Running {
				return unknown
			}
		}
		return ""
	}
	var names []string
	// Holding the checkout keeps berth's own git out of the list.
	err := l.monitor.WithCheckout(ctx, Caller{}, func(*checkout.Host) (err error) {
		names, err = client.Processes(ctx, hooks)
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
