package session

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkpoint"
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
	if c.Whole() != c {
		return changingTaskFiles(ctx, s, c, change)
	}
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

func (s *Sandbox) needsMending() bool {
	return s.Record().Phase == store.Live && s.Record().Installed.MayBeStale() && s.mendDelay.isOver()
}

// mendDeps installs the dependencies again if berth has left them stale, half installed or deleted.
func (s *Sandbox) mendDeps(ctx context.Context, caller Caller) {
	if !s.needsMending() {
		return
	}
	// The request itself fails for a sandbox that is gone or does not start.
	_ = s.withLock(ctx, caller, func(l *locked) error {
		_, err := l.ensureRunning(ctx)
		if err == nil {
			l.mendIfDue(ctx, caller)
		}
		return err
	})
}

// mendIfDue is mendDeps for a running sandbox. It finishes what the user has asked for, so it yields only to an agent at work.
// A failure only warns, or it would lock the work in.
func (l *locked) mendIfDue(ctx context.Context, caller Caller) {
	client := l.guest()
	if !l.needsMending() || client == nil || len(l.leases.Others(nil, lease.Agent)) > 0 {
		return
	}
	l.leases.SetBlocked(true)
	if agents, _ := client.Terminals(ctx); len(agents) > 0 {
		return
	}
	m := &mending{isQuiet: l.processes(ctx, withHooks) == ""}
	task, cancel := context.WithCancel(ctx)
	defer cancel()
	held := l.leases.Acquire(lease.Terms{Holder: "an install of its dependencies", Kind: lease.Task, Cancel: func(string) { cancel() }})
	defer held.Release()
	err := l.monitor.WithCurrentCheckout(task, caller, func(c *checkout.Host) error {
		secrets, err := l.Secrets()
		if err != nil {
			return err
		}
		live, p := c.With(client), &provisioning{caller: caller, checkout: c, instance: l.Record().Instance, secrets: secrets}
		m.filling = &filling{l: l, p: p, live: live, history: l.checkpoints(caller, live)}
		return m.run(task)
	})
	switch {
	case err == nil || ctx.Err() != nil:
	case task.Err() != nil:
		l.warn(caller, "the dependencies of %s are out of date, or missing, since their install was stopped", l.Record().Name)
	default:
		l.mendDelay.set(noticeInterval)
		l.warn(caller, "the dependencies of %s are out of date, or missing: %v", l.Record().Name, err)
	}
}

// mending is one repair of a sandbox's dependencies.
type mending struct {
	*filling
	// isQuiet says that nothing else runs in the sandbox, so that what changes meanwhile is the install's doing.
	isQuiet bool
	// before is the checkpoint that was taken before the first command, if there has been one.
	before checkpoint.Taken
}

func (m *mending) run(ctx context.Context) error {
	l, record := m.l, m.l.Record()
	job := m.depsJob(deps.Stale)
	switch was := record.Installed; {
	case was.Dropped:
		job.Occasion = deps.Missing
	case was.Unfinished:
		job.Occasion = deps.Repair
	// A lock file may be full of conflicts. Whoever resolves those leaves this to the next use.
	case m.live.HasConflicts(ctx):
		return nil
	default:
		if now, err := job.Watched(ctx); err != nil {
			return err
		} else if now == was.InputsBefore {
			return l.record.Update(func(r *store.Record) { r.Installed.InputsBefore = "" })
		}
		l.record.Remember(func(r *store.Record) { r.Installed.InputsBefore = knownStale })
	}
	m.p.caller.Progress("bringing the dependencies of " + record.Name + " up to date")
	defer l.monitor.MarkDirty()
	err := m.install(ctx, job)
	// A set-up that was cut short has left files that pass for work, and is meant to overwrite them.
	if job.Occasion != deps.Repair {
		err = errors.Join(err, m.protectWork(ctx))
	}
	if err == nil {
		err = job.Finish(ctx)
	}
	if err != nil {
		return err
	}
	return l.record.Update(func(r *store.Record) { r.Installed = job.Installed })
}

func (m *mending) install(ctx context.Context, job *deps.Job) error {
	run, write := job.Run, job.Write
	job.Write = func(ctx context.Context, change func() error) error {
		// A copy overwrites files only in place of stale ones.
		if job.Occasion == deps.Stale {
			if err := m.save(ctx); err != nil {
				return err
			}
		}
		return write(ctx, change)
	}
	job.Run = func(ctx context.Context, reporter Reporter, kind string, hooks []store.Hook) error {
		if err := m.save(ctx); err != nil {
			return err
		}
		return run(ctx, reporter, kind, hooks)
	}
	if err := job.Provide(ctx); err != nil {
		return err
	}
	hooks := slices.DeleteFunc(slices.Clone(m.p.instance.Setup), func(hook store.Hook) bool { return hook.Root })
	if len(hooks) == 0 || job.Occasion == deps.Stale && !job.NeedsSetUp || m.p.instance.NeverSetUp {
		return nil
	}
	if err := m.save(ctx); err != nil {
		return err
	}
	return m.runHooks(ctx, "setup", hooks, nil)
}

func (m *mending) save(ctx context.Context) (err error) {
	if m.before.ID != "" {
		return nil
	}
	m.before, err = m.history.Take(ctx, checkpoint.About{Reason: protocol.CheckpointBeforeOverwrite, Label: "set-up"})
	if errors.Is(err, checkpoint.ErrNoGit) {
		return nil
	}
	return err
}

// protectWork puts back the edited files that the commands have overwritten. Somebody else may have saved one, so it names them.
func (m *mending) protectWork(ctx context.Context) error {
	if m.before.ID == "" {
		return nil
	}
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	names, after, err := m.history.Overwritten(ctx, m.before)
	if err != nil || len(names) == 0 {
		return err
	}
	name, files := m.l.Record().Name, fileset.Summary(names)
	if !m.isQuiet {
		m.l.warn(m.p.caller, "in %s, %s changed during set-up; `berth rewind %[1]s %[3]s -- PATH` puts one back", name, files, m.before.ID)
		return nil
	}
	m.l.warn(m.p.caller, "in %s, %s changed during set-up, and that is undone; the checkpoint %s has the change", name, files, after.ID)
	return m.history.PutBack(ctx, m.before.Entry, names)
}

// canDropDeps reports whether a sandbox has dependencies that berth could bring back.
func canDropDeps(record store.Record) bool {
	return record.Installed.Provided && !record.Installed.Dropped && !record.Pinned
}

// dropCopiedDeps is dropDeps for a sandbox that is being removed. What it has added to them stays for a restore, until it expires.
func (l *locked) dropCopiedDeps(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout/2)
	defer cancel()
	record, client := l.Record(), l.guest()
	if client != nil {
		l.logFailure("delete the work tree of the checks", deleteChecksTree(ctx, client))
	}
	if client == nil || !canDropDeps(record) || l.depsJob(client, record.State, record.Instance).HasOwnPackages(ctx, record.Installed) {
		return nil
	}
	return l.dropDeps(ctx)
}

// dropDeps frees the room that a running sandbox's dependencies take, until its next use.
func (l *locked) dropDeps(ctx context.Context) error {
	record := l.Record()
	if err := l.record.Update(func(r *store.Record) { r.Installed.Dropped = true }); err != nil {
		return err
	}
	l.logFailure("delete the work tree of the checks", deleteChecksTree(ctx, l.conn.Load().client))
	return l.depsJob(l.conn.Load().client, record.State, record.Instance).Drop(ctx, record.Installed.Dirs)
}
