package session

import (
	"cmp"
	"context"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lease"
	"github.com/berth/berth/session/internal/store"
)

// Lease is the use of a sandbox. While anyone holds one, berth does not stop, rebuild or remove the sandbox by itself.
// It has the methods that work inside, and it is safe for concurrent use.
type Lease struct {
	Sandbox *Sandbox
	// Caller is the one who holds it.
	Caller Caller
	// Task is the branch of the task that review and landing act on, or "" for the main work tree. RunID is the run by which
	// messages and remedies name that task. Both are set before the lease is shared.
	Task, RunID string
	// held is nil for a passive request.
	held *lease.Lease
}

type passiveKey struct{}

// Passively marks a request, if passive, as one that only keeps a view current. It starts no sandbox, and holds none.
func Passively(ctx context.Context, passive bool) context.Context {
	return context.WithValue(ctx, passiveKey{}, passive)
}

// IsPassive reports what Passively has marked.
func IsPassive(ctx context.Context) bool { return ctx.Value(passiveKey{}) == true }

// Acquire takes a lease at once, and starts nothing. holder completes "the sandbox is in use by ...". The holder calls Release.
func (s *Sandbox) Acquire(ctx context.Context, caller Caller, holder string) *Lease {
	l := &Lease{Sandbox: s, Caller: caller}
	if !IsPassive(ctx) {
		l.held = s.leases.Acquire(lease.Terms{Holder: holder})
		s.leases.Touch(now())
	}
	return l
}

// Reclaim is Acquire and Protect for work that the last host left. It comes before Registry.Start, while no operation can be under way.
func (s *Sandbox) Reclaim(caller Caller, terms lease.Terms) *Lease {
	return &Lease{Sandbox: s, Caller: caller, held: s.leases.Acquire(terms)}
}

// Release ends the lease. It can be repeated.
func (l *Lease) Release() {
	if l.held != nil {
		l.held.Release()
		l.Sandbox.saveLastUse()
	}
}

// Protect gives the lease terms that explicit operations respect too. If one of those is under way, it waits for that.
func (l *Lease) Protect(ctx context.Context, terms lease.Terms) error {
	if l.held == nil {
		return protocol.Errorf(protocol.KindInvalidParams, "a passive request cannot change a sandbox")
	}
	return l.Sandbox.withLock(ctx, l.Caller, func(*locked) error {
		l.held.Change(terms)
		l.held.WorkOn(l.Task)
		return nil
	})
}

// Finishing turns a protected lease into a task: its agent has ended, and whoever needs the sandbox can wait for the rest.
func (l *Lease) Finishing(holder string) {
	l.held.Change(lease.Terms{Holder: holder, Kind: lease.Task})
}

// Guest returns the connection to the sandbox's guest, and starts the sandbox if it is stopped.
// Its guards fit the host's files as they are now. The connection is shared, so the caller must not close it.
func (l *Lease) Guest(ctx context.Context) (*guest.Client, error) {
	s := l.Sandbox
	if conn := s.conn.Load(); conn != nil {
		conn.keeper.Sync(ctx)
	}
	if record := s.Record(); record.Phase == store.Live && !record.StartHooksDue && !s.leases.Blocked() && s.lostFiles() == nil {
		if client := s.guest(); client != nil {
			return client, nil
		}
	}
	var client *guest.Client
	err := s.withLock(ctx, l.Caller, func(locked *locked) (err error) {
		if locked.guest() == nil && l.held == nil {
			return protocol.Errorf(protocol.KindStopped, "%s is stopped", s.Record().Name)
		}
		client, err = locked.ensureRunning(ctx)
		return err
	})
	return client, cmp.Or(err, ctx.Err())
}

// lastUseLag is how far the saved time of last use may lag behind.
const lastUseLag = time.Minute

// saveLastUse counts a lease that is still held as a use now, so that the next host does not take a long session for idleness.
func (s *Sandbox) saveLastUse() {
	if len(s.leases.Others(nil, lease.Use)) > 0 {
		s.leases.Touch(now())
	}
	if record, last := s.Record(), s.leases.LastUse(); record.Phase == store.Live && last.Sub(record.LastUsedAt) > lastUseLag {
		s.logFailure("save the time of last use", s.record.Update(func(r *store.Record) { r.LastUsedAt = last }))
	}
}

// Publish makes a port inside reachable on the host's loopback, now and whenever the sandbox runs.
func (l *Lease) Publish(ctx context.Context, params protocol.PortParams) (protocol.Port, error) {
	if params.Port == 0 {
		return protocol.Port{}, protocol.Errorf(protocol.KindInvalidParams, "a port is a number from 1 to 65535")
	}
	if _, err := l.Guest(ctx); err != nil {
		return protocol.Port{}, err
	}
	return l.Sandbox.Ports.Publish(params.Port, params.HostPort)
}
