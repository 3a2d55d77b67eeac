package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/store"
)

// Remove stops a sandbox, fetches its commits, takes its last checkpoint, takes it off the host's repository and sets its
// files aside for Restore. With Force it deletes them and its history, also for a sandbox that was removed before.
func (r *Registry) Remove(ctx context.Context, caller Caller, params protocol.RemoveParams) (none protocol.RemoveResult, err error) {
	s, err := r.Get(caller, params.Sandbox)
	if protocol.IsKind(err, protocol.KindNotFound) {
		return none, nil
	} else if err != nil {
		return none, err
	}
	wasRemoved := !s.Record().HoldsName()
	l, err := s.lockAlone(ctx, caller, "the sandbox was removed")
	if err != nil {
		return none, err
	}
	defer l.unlock(ctx)
	switch record := l.Record(); {
	case l.record.Deleted() || record.IsRemoved() && !params.Force:
		// A temporary sandbox may have gone with the agent that this request cancelled.
		if record.Temporary && !wasRemoved {
			return protocol.RemoveResult{Sandbox: new(l.describe()), Purged: l.record.Deleted()}, nil
		}
		return none, nil
	case record.IsRemoved() && record.NameReused && params.Sandbox != record.ID:
		// Repeating the removal of a later sandbox of that name must not reach this one.
		caller.Warn(fmt.Sprintf("an earlier %s is kept; `berth rm --force %s` deletes it", record.Name, record.ID))
		return none, nil
	}
	// Whoever removes a run's own sandbox rejects the attempt.
	if record := l.Record(); record.Temporary && record.Phase == store.Live {
		if err := l.record.Update(func(r *store.Record) { r.Discarded = true }); err != nil {
			return none, err
		}
	}
	result, err := l.remove(ctx, params.Force)
	if err != nil && l.Record().Phase == store.Live {
		err = errors.Join(err, l.record.Update(func(r *store.Record) { r.Discarded = false }))
	}
	return result, err
}

// remove sets a sandbox aside or, with force, purges it.
func (l *locked) remove(ctx context.Context, force bool) (protocol.RemoveResult, error) {
	if record := l.Record(); record.Phase != store.Live {
		return l.removeChecked(ctx, force, record.RemovalCheck)
	}
	check, err := l.lastLook(ctx, force)
	if err != nil {
		return protocol.RemoveResult{}, err
	}
	return l.removeChecked(ctx, force, check)
}

// lastLook fetches a live sandbox's commits, and finds what has not landed. Unless the sandbox is to be purged, it first
// ends all that runs there, and takes a checkpoint. A look that fails counts as work, and so is no error.
func (l *locked) lastLook(ctx context.Context, purging bool) (*store.RemovalCheck, error) {
	l.leases.SetBlocked(true)
	if !purging {
		if err := l.silence(ctx); err != nil {
			return nil, fmt.Errorf("remove %s: %w", l.Record().Name, err)
		}
	}
	check := &store.RemovalCheck{KeepsInstance: true}
	err := l.checkWork(ctx, func(ctx context.Context, c *checkout.Live) (err error) {
		began := now()
		survey, history := c.SurveyGit(ctx), l.checkpoints(l.caller, c)
		check.Unsaved = survey.Pending
		var taken checkpoint.Taken
		if purging {
			taken, err = history.Survey(ctx)
		} else {
			taken, err = history.Take(ctx, checkpoint.About{Reason: protocol.CheckpointRemoval, EndsInstance: true})
		}
		if err != nil {
			return err
		}
		*check = store.RemovalCheck{
			At: began, Unsaved: taken.Unlanded(survey), Checkpoint: taken.ID,
			NotHeld: taken.NotHeld(survey), KeepsInstance: len(taken.LostWithInstance()) > 0,
		}
		if purging {
			return nil
		}
		earlier, err := history.NoteEarlierWork(ctx, taken.Entry)
		check.Unsaved = append(check.Unsaved, earlier...)
		return err
	})
	if err != nil {
		check.Unsaved = append(check.Unsaved, checkout.Unchecked(err))
	}
	return check, ctx.Err()
}

func (l *locked) removeChecked(ctx context.Context, force bool, check *store.RemovalCheck) (result protocol.RemoveResult, err error) {
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	before := l.Record()
	if !force && before.Phase == store.Live && check.Checkpoint != "" && len(check.NotHeld) == 0 {
		l.logFailure("delete the dependencies", l.dropCopiedDeps(ctx))
	}
	intent, act := store.Removing, l.setAside
	if force || before.Phase == store.Creating || before.Phase == store.Purging {
		intent, act = store.Purging, l.purge
	}
	if err = l.record.Update(func(r *store.Record) { r.Phase, r.RemovalCheck = intent, check }); err == nil {
		if result.KeptBranch, err = act(ctx); err != nil {
			err = errors.Join(err, l.withdrawRemoval(ctx, before.Phase, err))
		}
	}
	if err != nil {
		return protocol.RemoveResult{}, fmt.Errorf("remove %s: %w", before.Name, err)
	}
	if check != nil {
		result.Lacks = check.Unsaved
	}
	if len(l.monitor.Overlaps()) > 0 {
		l.registry.monitors.UpdateOverlaps(before.Project)
	}
	result.Sandbox, result.Purged = new(l.describe()), l.record.Deleted()
	return result, nil
}

// checkTimeout bounds a check of a sandbox's work, since the sandbox may hang, and silenceTimeout the wait for its first answer.
const checkTimeout, silenceTimeout = 2 * time.Minute, 15 * time.Second

// checkWork calls check on the checkout of the running sandbox, with its commits synced. It does not wait long for one that hangs.
func (l *locked) checkWork(ctx context.Context, check func(context.Context, *checkout.Live) error) error {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	if l.guest() == nil {
		if err := l.start(ctx); err != nil {
			return err
		}
	}
	client := l.conn.Load().client
	brief, cancel := context.WithTimeout(ctx, silenceTimeout)
	defer cancel()
	if _, err := client.Stat(brief, "/"); err != nil && brief.Err() != nil {
		return cmp.Or(ctx.Err(), errors.New("its guest does not answer"))
	}
	l.monitor.Sync(ctx)
	return l.monitor.WithCheckout(ctx, l.caller, func(c *checkout.Host) error { return check(ctx, c.With(client)) })
}

// detachFailure is that of a removal which has begun to take the sandbox off the host's repository.
type detachFailure struct{ error }

func (f detachFailure) Unwrap() error { return f.error }

// withdrawRemoval takes back an intent that the backend refused, so that the next host does not do what the user was told had failed.
// The intent stands, and is finished when it can be, once the instance has gone or the checkout is touched, or if this cannot be saved.
func (l *locked) withdrawRemoval(ctx context.Context, before store.Phase, failure error) (err error) {
	defer l.retryInBackground()
	stands := before == store.Live && errors.As(failure, new(detachFailure))
	if !stands && before == store.Live && l.guest() == nil {
		problem := l.rejoin(ctx)
		stands = errors.Is(problem, backends.ErrMissing)
		l.health.set(problem)
	}
	if !stands {
		err = l.record.Update(func(r *store.Record) { r.Phase = before })
	}
	if stands || err != nil {
		l.health.set(errors.New("its removal stopped halfway"))
	}
	return err
}

// setAside keeps the volumes and files, and deletes the instance if a checkpoint holds what is in that.
// It returns the host branch that stays, if any.
func (l *locked) setAside(ctx context.Context) (kept string, err error) {
	if err := l.halt(ctx); err != nil {
		return "", err
	}
	// A repository that git must stay out of would leave the removal halfway.
	if err := l.checkout(l.caller).CheckHosts(ctx); err != nil {
		return "", err
	}
	if check := l.Record().RemovalCheck; check == nil || !check.KeepsInstance {
		err = l.Backend.Discard(ctx, l.Record().Spec)
	}
	if err := errors.Join(err, l.discardLeftovers(ctx)); err != nil {
		return "", err
	}
	l.withdrawName()
	err = l.monitor.WithCheckout(ctx, l.caller, func(c *checkout.Host) (err error) {
		if check := l.Record().RemovalCheck; check != nil && !check.KeepsInstance {
			if err := c.AdoptPools(ctx); err != nil {
				return err
			}
		}
		kept, err = c.Detach(ctx)
		return err
	})
	if err == nil {
		err = l.record.Update(func(r *store.Record) { r.Phase, r.RemovedAt, r.NameReused = store.Removed, now(), false })
	}
	if err != nil {
		return "", detachFailure{err}
	}
	return kept, nil
}

// purge deletes everything of the sandbox but an unmerged branch, which it returns. The record goes last.
func (l *locked) purge(ctx context.Context) (kept string, err error) {
	// Without a placement, nothing was ever made.
	if record := l.Record(); record.Spec.Placement != nil {
		if err := l.checkout(l.caller).CheckHosts(ctx); err != nil {
			return "", err
		}
		l.logFailure("keep the logins", l.Logins.Sync(ctx, false))
		if err := l.Backend.Purge(ctx, record.Spec); err != nil {
			return "", err
		}
		l.disconnect()
		l.monitor.EndSubscriptions() // or they would be warned that the files have gone
		if err := l.monitor.WithCheckout(ctx, l.caller, func(c *checkout.Host) (err error) {
			kept, err = c.Purge(ctx, !record.HoldsName())
			return err
		}); err != nil {
			return "", err
		}
	}
	if err := l.History.Delete(ctx, l.registry.Guard.Host(l.caller)); err != nil {
		return "", err
	}
	// A full disk must not keep the user from making room.
	l.logFailure("remember what the sandbox could write", l.registry.rememberExposures(l.Record()))
	l.withdrawName()
	l.Logins.Close()
	if err := l.record.Delete(); err != nil {
		return "", err
	}
	l.monitor.Close()
	l.logFailure("remove the directory above a worktree", l.releaseWorktreeDir())
	r := l.registry
	r.mu.Lock()
	r.sandboxes = slices.DeleteFunc(r.sandboxes, func(other *Sandbox) bool { return other == l.Sandbox })
	r.mu.Unlock()
	r.store.KeepReserve()
	return kept, nil
}

// withdrawName ends what others know the sandbox by: their subscriptions, and its SSH key.
func (l *locked) withdrawName() {
	l.monitor.EndSubscriptions()
	if l.registry.Released != nil {
		l.registry.Released(l.SSHHost(), l.ID())
	}
}
