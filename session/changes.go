package session

import (
	"context"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/lease"
)

// WithCheckout runs one operation on the checkout, or on the lease's task, with the sandbox running and its commits on both sides.
func (l *Lease) WithCheckout(ctx context.Context, operate func(*checkout.Live) error) error {
	client, err := l.Guest(ctx)
	if err != nil {
		return err
	}
	return l.Sandbox.monitor.WithCurrentCheckout(ctx, l.Caller, l.onTask(client, operate))
}

// WithCheckoutAsItIs is WithCheckout for a quick look, which does not wait for the commits or the base to be brought up to date.
func (l *Lease) WithCheckoutAsItIs(ctx context.Context, operate func(*checkout.Live) error) error {
	client, err := l.Guest(ctx)
	if err != nil {
		return err
	}
	return l.Sandbox.monitor.WithCheckout(ctx, l.Caller, l.onTask(client, operate))
}

func onCheckout[R any](ctx context.Context, l *Lease, operate func(*checkout.Live) (R, error)) (result R, err error) {
	err = l.WithCheckout(ctx, func(c *checkout.Live) (err error) {
		result, err = operate(c)
		return err
	})
	return result, err
}

// changeCheckout is onCheckout for an operation that a stop or a removal must wait for. A lease that is protected keeps its terms.
func changeCheckout[R any](ctx context.Context, l *Lease, holder string, operate func(*checkout.Live) (R, error)) (none R, err error) {
	if l.held == nil || l.held.Kind() == lease.Use {
		if err := l.Protect(ctx, lease.Terms{Holder: holder, Kind: lease.Task}); err != nil {
			return none, err
		}
	}
	return onCheckout(ctx, l, operate)
}

// onReview is onCheckout for a look at the revision.
func onReview[R any](ctx context.Context, l *Lease, look func(*checkout.Review) (R, error)) (R, error) {
	return onCheckout(ctx, l, func(c *checkout.Live) (none R, err error) {
		review, err := c.Review(ctx, checkout.ReviewOptions{})
		if err != nil {
			return none, err
		}
		return look(review)
	})
}

// Changes lists the sandbox's revision.
func (l *Lease) Changes(ctx context.Context, _ protocol.SandboxParams) (result protocol.ChangesResult, err error) {
	client, err := l.Guest(ctx)
	if err != nil {
		return result, err
	}
	// The work can be looked at even if the config cannot be used.
	checks, unusable := l.Checks(ctx)
	if l.Task == "" {
		result, err = l.Sandbox.monitor.Changes(ctx, l.Caller, client, checks)
		result.Notes = slices.Concat(result.Notes, l.Sandbox.notesOnTasks())
	} else {
		result, err = l.taskChanges(ctx, checks)
	}
	if unusable != nil && len(result.Changes)+len(result.Commits) > 0 {
		result.Problems = append(result.Problems, *protocol.AsError(unusable))
	}
	return result, err
}

// ChangedFiles is Changes for the files alone, which is quicker.
func (l *Lease) ChangedFiles(ctx context.Context) ([]protocol.FileChange, error) {
	client, err := l.Guest(ctx)
	if err != nil {
		return nil, err
	}
	if l.Task == "" {
		return l.Sandbox.monitor.Files(ctx, l.Caller, client)
	}
	result, err := l.taskChanges(ctx, nil)
	return result.Changes, err
}

// ReadBase reads part of a file as it was before the sandbox's work, and writes that to out.
func (l *Lease) ReadBase(ctx context.Context, params protocol.ReadParams, out io.Writer) (protocol.ReadResult, error) {
	return onReview(ctx, l, func(r *checkout.Review) (protocol.ReadResult, error) {
		return r.ReadBase(ctx, out, path.Clean(l.Path(params.Path)), params.Offset, params.Length)
	})
}

// Fetch brings the sandbox's commits to the host.
func (l *Lease) Fetch(ctx context.Context, _ protocol.SandboxParams) (protocol.FetchResult, error) {
	return onCheckout(ctx, l, func(c *checkout.Live) (protocol.FetchResult, error) { return c.Fetch(ctx) })
}

// Apply puts the sandbox's work in the caller's tree, uncommitted.
func (l *Lease) Apply(ctx context.Context, params protocol.ApplyParams) (protocol.ApplyResult, error) {
	return changeCheckout(ctx, l, "an apply", func(c *checkout.Live) (protocol.ApplyResult, error) {
		result, err := c.Apply(ctx, l.Caller.Location, params)
		result.Alerts = l.Sandbox.monitor.WithGuardAlerts(result.Alerts)
		if len(result.Paths) > 0 && !params.DryRun && l.Task == "" {
			l.Sandbox.monitor.Applied(ctx, c)
		}
		return result, err
	})
}

// Update brings the target branch's new commits into the sandbox.
func (l *Lease) Update(ctx context.Context, params protocol.UpdateParams) (protocol.UpdateResult, error) {
	defer l.Edited()
	return changeCheckout(ctx, l, "an update", func(c *checkout.Live) (protocol.UpdateResult, error) {
		return changingFiles(ctx, l.Sandbox, c, func() (protocol.UpdateResult, error) { return c.Update(ctx, params) })
	})
}

// Discard rejects a part of the sandbox's work.
func (l *Lease) Discard(ctx context.Context, params protocol.DiscardParams) (protocol.DiscardResult, error) {
	defer l.Edited()
	return changeCheckout(ctx, l, "a discard", func(c *checkout.Live) (none protocol.DiscardResult, err error) {
		if err := l.refuseAgents(ctx, c.Guest, false); err != nil {
			return none, err
		}
		return changingFiles(ctx, l.Sandbox, c, func() (protocol.DiscardResult, error) { return c.Discard(ctx, params) })
	})
}

// Push sends the sandbox's commits to a remote of the project's, once they have passed their checks.
func (l *Lease) Push(ctx context.Context, params protocol.PushParams) (result protocol.PushResult, err error) {
	landing := checkedLanding{checker: l.checker(CheckObserver{}), Landing: params.Landing}
	failed, err := landing.run(ctx, func(gate *checkout.Gate) (err error) {
		result, err = changeCheckout(ctx, l, "a push", func(c *checkout.Live) (none protocol.PushResult, err error) {
			if err := l.refuseHalfDone(ctx, c, params.Commit && !params.DryRun); err != nil {
				return none, err
			}
			return c.Push(ctx, l.Caller.Location, params, gate)
		})
		return err
	})
	if failed != nil {
		result.Checks = failed
	}
	return result, err
}

// refuseHalfDone fails if uncommitted files are to be committed while an agent is at work on them.
func (l *Lease) refuseHalfDone(ctx context.Context, c *checkout.Live, commit bool) error {
	if !commit {
		return nil
	}
	return l.refuseAgents(ctx, c.Guest, false)
}

// Merge merges the sandbox's commits into a branch on the host, once they have passed their checks. It does not remove the sandbox.
func (l *Lease) Merge(ctx context.Context, params protocol.MergeParams) (protocol.MergeResult, error) {
	return l.MergeObserved(ctx, params, CheckObserver{}, checkout.MergeIntent{})
}

// MergeObserved is Merge with an observer of its checks. The result has those also if one fails.
// The worktree of a task is put away once all its work has landed, unless another lease has an agent at work there.
func (l *Lease) MergeObserved(
	ctx context.Context, params protocol.MergeParams, observer CheckObserver, intent checkout.MergeIntent,
) (protocol.MergeResult, error) {
	// A task's worktree goes once its merge is done.
	if intent.Saved != nil && l.isClosedTask() {
		return *intent.Saved, nil
	}
	result, err := l.checker(observer).merge(ctx, params, func(gate *checkout.Gate) (protocol.MergeResult, error) {
		gate.Intent = intent
		return changeCheckout(ctx, l, "a merge", func(c *checkout.Live) (protocol.MergeResult, error) {
			if err := l.refuseHalfDone(ctx, c, (params.Commit || params.Remove && l.Task != "") && !params.DryRun); err != nil {
				return protocol.MergeResult{}, err
			}
			return l.Sandbox.merge(ctx, l.Caller, c, params, gate)
		})
	})
	if err != nil || params.DryRun {
		return result, err
	}
	if l.Task != "" {
		l.closeTask(ctx, params.Remove)
	} else if !params.Unattended {
		for _, note := range l.Sandbox.notesOnTasks() {
			l.Caller.Warn(note)
		}
	}
	if len(result.Checks) > 0 {
		l.dropChecksTree(ctx)
	}
	return result, nil
}

func (s *Sandbox) merge(
	ctx context.Context, caller Caller, c *checkout.Live, params protocol.MergeParams, gate *checkout.Gate,
) (protocol.MergeResult, error) {
	result, err := c.Merge(ctx, caller.Location, params, gate)
	result.Alerts = s.monitor.WithGuardAlerts(result.Alerts)
	return result, err
}

// LandedAt is the last time that a merge or a push landed the commits of a task or, for "", of the main work tree.
func (s *Sandbox) LandedAt(task string) time.Time { return s.Record().WorkOf(task).LandedAt }

// Merge is Lease.Merge, after which the sandbox is removed if that was asked for, or if it is temporary and has no more work.
func (s *Sandbox) Merge(ctx context.Context, caller Caller, params protocol.MergeParams) (protocol.MergeResult, error) {
	if params.Remove && !params.DryRun {
		return checker{sandbox: s, caller: caller}.merge(ctx, params, func(gate *checkout.Gate) (protocol.MergeResult, error) {
			return s.mergeAndRemove(ctx, caller, params, gate)
		})
	}
	// An agent that has just finished may still be putting the sandbox away, and the two would yield to each other.
	for _, held := range s.leases.Others(nil, lease.Task) {
		if held.Kind == lease.Task && s.Record().Temporary {
			async.Wait(ctx, taskTimeout, held.Done)
		}
	}
	l := s.Acquire(ctx, caller, "a merge")
	defer l.Release()
	result, err := l.Merge(ctx, params)
	if err != nil || params.DryRun {
		return result, err
	}
	if removal, err := l.Tidy(ctx, Tidying{Merged: true}); err != nil {
		caller.Warn(err.Error())
	} else if removal.Sandbox != nil {
		result.Removal = &removal
	} else if len(removal.Lacks) > 0 {
		caller.Warn(s.Record().Name + " is kept, since it still has " + strings.Join(removal.Lacks, "; "))
	}
	return result, nil
}

// mergeAndRemove holds the lock throughout, so that no agent can begin between the two steps.
func (s *Sandbox) mergeAndRemove(
	ctx context.Context, caller Caller, params protocol.MergeParams, gate *checkout.Gate,
) (result protocol.MergeResult, err error) {
	s.upgradeGuest(ctx, caller)
	l, err := s.lockAlone(ctx, caller, "")
	if err != nil {
		return result, err
	}
	defer l.unlock(ctx)
	if err := l.checkLive(); err != nil {
		return result, err
	}
	l.leases.SetBlocked(true)
	client, err := l.ensureRunning(ctx)
	if err != nil {
		return result, err
	}
	// An agent on its own interface outlives its client and even the host, so only the guest knows of it.
	if agents, err := client.Terminals(ctx); err != nil {
		flat, name := protocol.AsError(err), l.Record().Name
		return result, protocol.Errorf(flat.Kind, "cannot tell whether an agent is at work in %s: %s", name, flat.Message).
			WithHint("%s", strings.ReplaceAll(flat.Hint, "NAME", name))
	} else if len(agents) > 0 {
		return result, s.errBusy("the agent " + strings.Join(agents, " and "))
	}
	if err := s.monitor.WithCurrentCheckout(ctx, caller, func(c *checkout.Host) (err error) {
		result, err = s.merge(ctx, caller, c.With(client), params, gate)
		return err
	}); err != nil {
		return result, err
	}
	removal, err := l.remove(ctx, false)
	result.Removal = &removal
	return result, err
}
