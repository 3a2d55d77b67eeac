package session

import (
	"context"
	"os"
	"time"

	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/store"
)

// followTimeout bounds the wait of a new client for sandboxes that are busy. The next client tries again.
const followTimeout = 15 * time.Second

// FollowProject gives the caller's project the sandboxes that were made in it before it was moved.
// It stops those that still see its former directory, so that their next start mounts the present one.
func (r *Registry) FollowProject(caller Caller) {
	ctx, cancel := context.WithTimeout(r.Workers.Ctx, followTimeout)
	defer cancel()
	for _, s := range r.All() {
		if record := s.Record(); record.Project != caller.Project() && record.IsAway() && s.checkout(caller).HasMovedTo(ctx, caller.Location) {
			s.logFailure("follow the project", s.follow(ctx, caller))
		} else if record.Project == caller.Project() && s.seesReplacedTree() {
			_, err := s.whenIdle(ctx, caller, nil, func(l *locked) error { return l.stop(ctx) })
			s.logFailure("leave a directory that has been replaced", err)
		}
	}
}

// seesReplacedTree reports whether the sandbox is running, and its directory on the host is no longer the one that it has mounted.
func (s *Sandbox) seesReplacedTree() bool {
	conn := s.conn.Load()
	if conn == nil || conn.tree == nil {
		return false
	}
	present, err := os.Stat(s.Record().HostPath)
	return err == nil && !os.SameFile(conn.tree, present)
}

// follow stops an idle sandbox, whose watchers and mounts are for the old place. A shared one that is in use has to wait.
func (s *Sandbox) follow(ctx context.Context, caller Caller) error {
	user, err := s.whenIdle(ctx, caller, nil, func(l *locked) error {
		if l.guest() != nil {
			if err := l.stop(ctx); err != nil {
				return err
			}
		}
		return l.moveProject(ctx)
	})
	if user == "" {
		return err
	}
	if s.Record().SharesUserTree() {
		s.registry.Events.Warn(caller.Project(), "%s will follow the project here once it is no longer in use by %s", s.Record().Name, user)
		return nil
	}
	return s.withLock(ctx, caller, func(l *locked) error { return l.moveProject(ctx) })
}

func (l *locked) moveProject(ctx context.Context) error {
	from, to := l.Record().Project, l.caller.Project()
	if !l.Record().IsAway() {
		return nil // another client came first
	}
	if l.Record().HoldsName() {
		if err := l.registry.checkFree(to, l.Record().Name); err != nil {
			return err
		}
	}
	defer l.announce()
	return l.monitor.WithCheckout(ctx, l.caller, func(c *checkout.Host) error {
		c.State = c.Moved(from, to)
		// This comes first, since it can be repeated until the record says that the move is done.
		if err := c.RepairPointers(); err != nil {
			return err
		}
		l.health.connected()
		return l.record.Update(func(r *store.Record) {
			if r.Workspace != c.Workspace && r.FormerWorkspace == "" {
				r.FormerWorkspace = r.Workspace
			}
			r.CheckpointStore = checkpoint.StoreName(*r)
			r.State, r.Project = c.State, to
		})
	})
}
