package session

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/deps"
	"github.com/berth/berth/session/internal/lease"
	"github.com/berth/berth/session/internal/store"
)

// knownStale is an InputsBefore that no files match.
const knownStale = "stale"

// mendDelay keeps each command from waiting for an install that has just failed, while the user looks for the cause.
type mendDelay struct {
	mu    sync.Mutex
	until time.Time
}

func (d *mendDelay) set(length time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.until = time.Now().Add(length)
}

func (d *mendDelay) isOver() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return !time.Now().Before(d.until)
}

// changingFiles calls change, by which berth may bring other lock files, and has the next use install if it does.
// A lock file that a command changes is that command's business, as it is in the user's own tree.
func changingFiles[R any](ctx context.Context, s *Sandbox, c *checkout.Live, change func() (R, error)) (none R, err error) {
	record := s.Record()
	job, before := s.depsJob(c.Guest, c.State, record.Instance), record.Installed.InputsBefore
	if before == "" && !record.NeverSetUp {
		// A sandbox whose files cannot be listed needs this change all the more.
		if before, err = job.Watched(ctx); err != nil {
			before = knownStale
		}
		if before != "" {
			s.record.Remember(func(r *store.Record) { r.Installed.InputsBefore = before })
		}
	}
	result, err := change()
	if before == "" {
		return result, err
	}
	s.mendDelay.set(0)
	if after, _ := job.Watched(ctx); after == before && s.Record().Operation == nil && s.Record().Rewinding == nil {
		s.record.Remember(func(r *store.Record) { r.Installed.InputsBefore = "" })
	}
	return result, err
}

// mendDeps installs the dependencies again if berth has left them stale, half installed or deleted.
// It finishes what the user has asked for, so it yields only to an agent at work. A failure only warns, or it would lock the work in.
func (s *Sandbox) mendDeps(ctx context.Context, caller Caller) {
	isDue := func() bool {
		return s.Record().Phase == store.Live && s.Record().Installed.MayBeStale() && s.mendDelay.isOver()
	}
	if !isDue() {
		return
	}
	err := s.withLock(ctx, caller, func(l *locked) error {
		if !isDue() || len(l.leases.Others(nil, lease.Agent)) > 0 {
			return nil
		}
		l.leases.SetBlocked(true)
		client, err := l.ensureRunning(ctx)
		if err != nil {
			return nil // the request itself fails for that
		}
		if agents, _ := client.Terminals(ctx); len(agents) > 0 {
			return nil
		}
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		held := l.leases.Acquire(lease.Terms{Holder: "an install of its dependencies", Kind: lease.Task, Cancel: func(string) { cancel() }})
		defer held.Release()
		return l.monitor.WithCurrentCheckout(ctx, caller, func(c *checkout.Host) error { return l.mend(ctx, c.With(client)) })
	})
	if err != nil && !errors.Is(err, context.Canceled) {
		s.mendDelay.set(noticeInterval)
		s.warn(caller, "the dependencies of %s are out of date: %v", s.Record().Name, err)
	}
}

func (l *locked) mend(ctx context.Context, live *checkout.Live) error {
	record := l.Record()
	secrets, err := l.Secrets()
	if err != nil {
		return err
	}
	p := &provisioning{caller: l.caller, checkout: live.Host, instance: record.Instance, secrets: secrets}
	f := &filling{l: l, p: p, live: live, history: l.checkpoints(l.caller, live)}
	was, job := record.Installed, f.depsJob(deps.Stale)
	switch {
	case was.Dropped:
		job.Occasion = deps.Missing
	case was.Unfinished:
		job.Occasion = deps.Repair
	// A lock file may be full of conflicts. Whoever resolves those leaves this to the next use.
	case live.HasConflicts(ctx):
		return nil
	default:
		if now, err := job.Watched(ctx); err != nil || now == was.InputsBefore {
			return errors.Join(err, l.record.Update(func(r *store.Record) { r.Installed.InputsBefore = "" }))
		}
		l.record.Remember(func(r *store.Record) { r.Installed.InputsBefore = knownStale })
	}
	l.caller.Progress("bringing the dependencies of " + record.Name + " up to date")
	run := job.Run
	job.Run = func(ctx context.Context, reporter Reporter, kind string, hooks []store.Hook) error {
		if _, err := beforeOverwrite(ctx, f.history, "install"); err != nil {
			return err
		}
		return run(ctx, reporter, kind, hooks)
	}
	if err := job.Provide(ctx); err != nil {
		return err
	}
	if err := f.repeatSetUp(ctx, job.Occasion); err != nil {
		return err
	}
	defer l.monitor.MarkDirty()
	return l.record.Update(func(r *store.Record) { r.Installed = job.Installed })
}

// repeatSetUp finishes a set-up that was cut short, or has it write again what it had among dependencies that were deleted.
func (f *filling) repeatSetUp(ctx context.Context, occasion deps.Occasion) error {
	hooks := slices.DeleteFunc(slices.Clone(f.p.instance.Setup), func(hook store.Hook) bool { return hook.Root })
	if len(hooks) == 0 || occasion == deps.Stale || f.p.instance.NeverSetUp {
		return nil
	}
	id, err := beforeOverwrite(ctx, f.history, "set-up")
	if err != nil {
		return err
	}
	var undo func(context.Context) error
	if occasion == deps.Missing && id != "" {
		undo = func(ctx context.Context) error { return f.history.UndoSetUpSince(ctx, id) }
	}
	return f.runHooks(ctx, "setup", hooks, undo)
}

// canDropDeps reports whether a sandbox has dependencies that berth could bring back.
func canDropDeps(record store.Record) bool {
	return record.Installed.Provided && !record.Installed.Dropped && !record.Pinned
}

// dropDeps frees the room that a running sandbox's dependencies take, until its next use.
func (l *locked) dropDeps(ctx context.Context) error {
	record := l.Record()
	if err := l.record.Update(func(r *store.Record) { r.Installed.Dropped = true }); err != nil {
		return err
	}
	return l.depsJob(l.conn.Load().client, record.State, record.Instance).Drop(ctx, record.Installed.Dirs)
}
