package session

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
)

const (
	// An engine takes a moment to notice that a container has died. The pause also
	// keeps a guest that drops every connection from spinning the host.
	reconnectPause, reconnectAttempts = 100 * time.Millisecond, 3
	firstRetry, slowestRetry          = 500 * time.Millisecond, 30 * time.Second
	// engineTimeout is how long a host with no other work waits for a lost engine, since what runs inside needs its proxy and ports.
	engineTimeout = time.Hour
)

// health says what is wrong with a sandbox.
type health struct {
	// retrying is set while retryInBackground is at work.
	retrying atomic.Bool

	mu sync.Mutex
	// problem is why the last operation left it unusable, and missing what the last inspection found deleted.
	problem, missing error
	// disconnectedAt is when the connection last ended unasked.
	disconnectedAt time.Time
}

func (h *health) change(change func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	change()
}

func (h *health) set(problem error) { h.change(func() { h.problem = problem }) }
func (h *health) connected()        { h.change(func() { h.problem, h.missing = nil, nil }) }

func (h *health) get() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return cmp.Or(h.problem, h.missing)
}

// mayPass reports whether there is a problem that could be the engine's, and end without the user's help.
func (h *health) mayPass() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.problem != nil && !protocol.IsKind(h.problem, protocol.KindBroken)
}

func (h *health) awaitsEngine() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.retrying.Load() && time.Since(h.disconnectedAt) < engineTimeout
}

// Retrying reports whether berth keeps trying to reach a broken sandbox.
func (s *Sandbox) Retrying() bool { return s.health.retrying.Load() }

// adopt takes over a sandbox whose record an earlier host left.
func (l *locked) adopt() {
	life := l.registry.Workers.Ctx
	ctx, cancel := context.WithTimeout(life, stepTimeout)
	defer cancel()
	err := l.reconcile(ctx)
	l.health.set(err)
	l.retryInBackground()
	l.logFailure("adopt the sandbox", err)
	close(l.adopted)
	l.unlock(life)
}

// reconcile finishes or undoes what the record has set out to do, and rejoins a live sandbox. It can be repeated.
func (l *locked) reconcile(ctx context.Context) (err error) {
	record := l.Record()
	if slow, ok := l.Backend.(backends.AsyncCreator); ok {
		begun := record.Leftovers
		if record.Phase == store.Creating && record.Spec.Placement != nil {
			begun = []backends.Spec{record.Spec}
		}
		for _, spec := range begun {
			slow.AwaitCreate(ctx, spec)
		}
	}
	switch record.Phase {
	case store.Creating, store.Purging:
		_, err = l.purge(ctx)
	case store.Removing:
		_, err = l.setAside(ctx)
	case store.Expiring:
		err = l.free(ctx)
	case store.Restoring:
		err = l.undoRestore(ctx, record.Name)
	case store.Removed:
		err = l.discardLeftovers(ctx)
	case store.Live:
		l.logFailure("discard an old instance", l.discardLeftovers(ctx))
		err = l.rejoin(ctx)
		if len(record.Landings) > 0 {
			l.logFailure("end a landing", l.monitor.WithCheckout(ctx, l.caller, func(c *checkout.Host) error { return c.RecoverLandings(ctx) }))
		}
	}
	return err
}

// rejoin connects to the instance if it is running, and never starts it.
func (l *locked) rejoin(ctx context.Context) error {
	instance := l.Record().Instance
	switch status, err := l.Backend.Status(ctx, instance.Spec); {
	case err != nil || status == backends.Stopped:
		return err
	case status == backends.Missing:
		return backends.ErrMissing
	}
	secrets, err := l.Secrets()
	if err != nil {
		return err
	}
	return l.connect(ctx, instance, secrets, false)
}

// lockUnattended is lock for the host's own work. It is nil once the host is ending.
func (s *Sandbox) lockUnattended() *locked {
	l, _ := s.lock(s.registry.Workers.Ctx, hostguard.Unattended(s.Record()))
	return l
}

// reconnect finds out what became of the sandbox after a connection has ended, unless berth itself ended it.
func (s *Sandbox) reconnect(ended *connection) {
	if s.conn.Load() != ended {
		return
	}
	l := s.lockUnattended()
	if l == nil {
		return
	}
	defer l.unlock(s.registry.Workers.Ctx)
	if s.conn.Load() != ended {
		return
	}
	ctx, cancel := context.WithTimeout(s.registry.Workers.Ctx, connectTimeout)
	defer cancel()
	l.logFailure("stop the sandbox", l.stopIfUnguarded(ctx))
	l.disconnect()
	var err error
	for range reconnectAttempts {
		async.Sleep(ctx, reconnectPause)
		if err = l.rejoin(ctx); err == nil {
			break
		}
	}
	l.health.change(func() { l.health.problem, l.health.disconnectedAt = err, time.Now() })
	l.retryInBackground()
}

// isCutOff says that the sandbox may be well, and its engine out of reach or not yet ready.
func (l *locked) isCutOff() bool {
	return !l.record.Deleted() && l.guest() == nil && l.health.mayPass()
}

// retryInBackground reconciles a sandbox that is cut off, at longer and longer intervals, until its engine answers.
func (l *locked) retryInBackground() {
	s, life := l.Sandbox, l.registry.Workers.Ctx
	if !l.isCutOff() || s.health.retrying.Swap(true) {
		return
	}
	retry := func() (again bool) {
		l := s.lockUnattended()
		if l == nil {
			return false
		}
		defer l.unlock(life)
		timeout := stepTimeout
		if l.Record().Phase == store.Live {
			timeout = connectTimeout
		}
		ctx, cancel := context.WithTimeout(life, timeout)
		defer cancel()
		if l.isCutOff() {
			l.health.set(l.reconcile(ctx))
		}
		// This is cleared under the lock, so that a later loss of the connection starts a new round.
		s.health.retrying.Store(l.isCutOff())
		return s.health.retrying.Load()
	}
	s.registry.Workers.Go(func() {
		for pause := firstRetry; async.Sleep(life, pause) && retry(); {
			pause = min(2*pause, slowestRetry)
		}
	})
}

// noteFailedStart shows the sandbox as broken, unless it is simply still stopped. The backend's own failure may
// have been that of a moment, as of an engine that was shutting down, and the caller has been given it.
func (l *locked) noteFailedStart(ctx context.Context, failure error) {
	status, unreachable := l.Backend.Status(ctx, l.Record().Spec)
	backendFailed := protocol.IsKind(failure, protocol.KindFailed) || protocol.IsKind(failure, protocol.KindUnavailable)
	if unreachable == nil && status == backends.Stopped && backendFailed {
		failure = nil
	}
	if ctx.Err() == nil {
		l.health.set(failure)
	}
	if unreachable != nil {
		l.retryInBackground()
	}
}

// lookForLoss finds an instance or a directory that has been deleted outside berth. A running instance's end shows by its connection.
func (s *Sandbox) lookForLoss(ctx context.Context) {
	if s.opLock.Held() {
		return
	}
	spec, missing := s.Record().Spec, s.lostFiles()
	if missing == nil && s.guest() == nil {
		status, err := s.Backend.Status(ctx, spec)
		if err != nil {
			return // the next use gives the reason
		}
		if status == backends.Missing {
			missing = backends.ErrMissing
		}
	}
	s.health.change(func() {
		if record := s.Record(); !s.opLock.Held() && record.Phase == store.Live && record.Spec.Instance == spec.Instance {
			s.health.missing = missing
		}
	})
	s.announceNewState()
}

// noteLostFiles ends every operation. lookForLoss passes over a sandbox that is locked, however
// briefly, and must not leave it described as merely stopped.
func (l *locked) noteLostFiles() {
	if l.Record().Phase != store.Live {
		return
	}
	if missing := l.lostFiles(); missing != nil {
		l.health.change(func() { l.health.missing = missing })
	}
}

func (s *Sandbox) lostFiles() error {
	record := s.Record()
	if !record.FilesOnHost() {
		return nil
	}
	if record.SharesUserTree() && s.seesReplacedTree() {
		return protocol.Errorf(protocol.KindBroken, "%s has been replaced, and %s still sees the old one", record.HostPath, record.Name).
			WithHint("`berth stop %s`, and its next start has the new one", record.Name)
	}
	if _, err := os.Lstat(record.HostPath); !errors.Is(err, fs.ErrNotExist) && !checkout.AwaitsRefill(s.record.Dir) {
		return nil
	}
	lost := protocol.Errorf(protocol.KindBroken, "%s was deleted outside berth", record.HostPath)
	if record.SharesUserTree() {
		return lost.WithHint("put it back, or remove the sandbox")
	}
	return lost.WithHint("`berth recreate %s` brings back what was committed or staged", record.Name)
}
