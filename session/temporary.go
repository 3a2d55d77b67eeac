package session

import (
	"context"
	"fmt"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/lease"
	"github.com/berth/berth/session/internal/store"
)

// Tidying is what the holder of a lease knows about a temporary sandbox.
type Tidying struct {
	// Merged says that its HEAD has just been merged.
	Merged bool
	// Restorable says that it may be wanted again even if nothing was written in it.
	Restorable bool
	// Asking says that its agent waits for an answer, so it stays in sight.
	Asking bool
}

// Tidy puts a temporary sandbox away, unless someone else is using it. It leaves other sandboxes alone.
//
// While the sandbox holds work that has not landed, it is stopped, and its branch is free for the user to check out.
// Otherwise it is removed, and if nothing at all was written in it, purged. The result has a Sandbox only in those two cases.
func (l *Lease) Tidy(ctx context.Context, known Tidying) (protocol.RemoveResult, error) {
	return l.Sandbox.tidy(ctx, l.Caller, l.held, known)
}

func (s *Sandbox) tidy(ctx context.Context, caller Caller, own *lease.Lease, known Tidying) (result protocol.RemoveResult, err error) {
	client := s.guest()
	if !s.Record().Temporary || client == nil {
		return result, nil
	}
	brief, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	release := func(c *checkout.Host) error {
		if s.Record().Phase != store.Live {
			return nil // a removal came first
		}
		return c.With(client).ReleaseBranch(brief)
	}
	if err := s.monitor.WithCurrentCheckout(brief, caller, release); err != nil {
		caller.Warn(fmt.Sprintf("git may refuse to check out the branch of %s: %v", s.Record().Name, err))
	}
	_, err = s.whenIdle(ctx, caller, own, func(l *locked) (err error) {
		if l.Record().Phase == store.Live && l.guest() != nil {
			result, err = l.putAway(ctx, known)
		}
		return err
	})
	return result, err
}

// putAway only decides whether the sandbox stays in sight. Its removal loses nothing either way.
func (l *locked) putAway(ctx context.Context, known Tidying) (result protocol.RemoveResult, err error) {
	// A check that fails leaves these as they are, and the sandbox stays.
	stays, untouched, record := true, false, l.Record()
	activity, _ := l.registry.agents.Activity(l.Sandbox)
	asking := known.Asking || activity == protocol.ActivityNeedsInput
	l.logFailure("check the sandbox's work", l.checkWork(ctx, func(ctx context.Context, c *checkout.Live) error {
		if result.Lacks = c.SurveyGit(ctx).Pending; len(result.Lacks) > 0 || record.Pinned || asking {
			return nil
		}
		history := l.checkpoints(l.caller, c)
		taken, since, err := activityOf(ctx, history)
		if err != nil {
			return err
		}
		// The files of a shared sandbox are the user's own, so merging it only says that they have been reviewed.
		if since.Committed || known.Merged && c.SharesUserTree() {
			if !known.Merged {
				return nil
			}
			stays = false
			return history.Settle(taken.Entry)
		}
		// The home is no reason to stay: agents keep their conversations there.
		if len(since.InWorkspace) > 0 && !c.SharesUserTree() {
			result.Lacks = append(result.Lacks, "files that git ignores: "+fileset.Summary(since.InWorkspace))
		}
		if len(since.Elsewhere) > 0 {
			result.Lacks = append(result.Lacks, "files outside the workspace: "+fileset.Summary(since.Elsewhere))
		}
		if record.Rooted {
			result.Lacks = append(result.Lacks, "what root commands have installed or changed")
		}
		stays = len(result.Lacks)+len(since.InWorkspace) > 0
		untouched = !since.InHome && !since.SetUpOverwrote && record.Spec.Instance == 1 && !known.Restorable
		return nil
	}))
	if stays {
		return result, l.stop(ctx)
	}
	check, err := l.lastLook(ctx, false)
	if err != nil {
		return result, err
	}
	return l.removeChecked(ctx, untouched && len(check.Unsaved)+len(check.NotHeld) == 0, check)
}

// activityOf tells what has happened in a sandbox since it was set up, or since its work last landed.
func activityOf(ctx context.Context, history checkpoint.Live) (checkpoint.Taken, checkpoint.Activity, error) {
	taken, err := history.Take(ctx, checkpoint.About{Reason: protocol.CheckpointIdle, OnlyIfChanged: true})
	if err != nil {
		return taken, checkpoint.Activity{}, err
	}
	since, err := history.SinceSettled(ctx, taken)
	return taken, since, err
}

// hasLanded reports whether a temporary sandbox has done work since it last landed any, and all of that is now the user's.
func (l *locked) hasLanded(ctx context.Context, c *checkout.Live) (bool, error) {
	if c.SharesUserTree() {
		review, err := c.Review(ctx, checkout.ReviewOptions{})
		return err == nil && !review.HasUncommitted(), err
	}
	_, since, err := activityOf(ctx, l.checkpoints(l.caller, c))
	return since.Committed && c.IsMerged(ctx), err
}
