package session

import (
	"context"
	"fmt"
	"slices"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/lease"
	"github.com/berth/berth/session/internal/store"
)

// readyMarker is a file that is written when a temporary sandbox has been set up. Whatever is newer was written by its user.
const readyMarker = guest.OwnDir + "/ready"

// Tidying is what the holder of a lease knows about a temporary sandbox.
type Tidying struct {
	// Merged says that its work has just landed.
	Merged bool
	// Restorable says that it may be wanted again even if nothing was written in it.
	Restorable bool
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
	release := func(c *checkout.Host) error { return c.With(client).ReleaseBranch(brief) }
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

func (l *locked) putAway(ctx context.Context, known Tidying) (result protocol.RemoveResult, err error) {
	// A check that fails leaves these as they are, and the sandbox stays.
	hasWork, untouched := true, false
	l.logFailure("check the sandbox's work", l.checkWork(ctx, func(ctx context.Context, c *checkout.Live) error {
		if result.Lacks = c.CheckUnsavedWork(ctx); len(result.Lacks) > 0 {
			return nil
		}
		if known.Merged || !c.SharesUserTree() && c.SeemsMerged(ctx) && c.IsMerged(ctx) {
			hasWork = false
			return nil
		}
		// Of a repository only the refs and their logs count, since merely reading it writes its index.
		places, except := []string{guest.Home, c.Workspace, "/tmp"}, []string{c.Workspace + "/.git"}
		for _, repo := range c.Repos {
			places = append(places, repo.GitDir+"/refs", repo.GitDir+"/logs")
			except = append(except, repo.GitDir)
		}
		for _, mount := range l.Record().Spec.Mounts {
			except = append(except, mount.Target)
		}
		written, err := c.Guest.WrittenSince(ctx, readyMarker, places, except)
		if err == nil {
			// Agents keep their conversations in the home, and a removal keeps that.
			hasWork, untouched = slices.ContainsFunc(written, func(dir string) bool { return dir != guest.Home }), len(written) == 0
		}
		return err
	}))
	if hasWork || l.Record().Pinned {
		return result, l.stop(ctx)
	}
	return l.removeChecked(ctx, untouched && !known.Restorable, &store.RemovalCheck{})
}
