package session

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/lease"
	"github.com/berth/berth/session/internal/store"
)

// readyMarker is a file that is written when a temporary sandbox has been set up, and again when its work has landed.
// Whatever is newer is work that its user has done since.
const readyMarker = guest.OwnDir + "/ready"

// Tidying is what the holder of a lease knows about a temporary sandbox.
type Tidying struct {
	// Merged says that its HEAD has just been merged.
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

func (l *locked) putAway(ctx context.Context, known Tidying) (result protocol.RemoveResult, err error) {
	// A check that fails leaves these as they are, and the sandbox stays.
	hasWork, untouched, record := true, false, l.Record()
	l.logFailure("check the sandbox's work", l.checkWork(ctx, func(ctx context.Context, c *checkout.Live) error {
		if result.Lacks = c.CheckUnsavedWork(ctx); len(result.Lacks) > 0 || record.Pinned {
			return nil
		}
		// The files of a shared sandbox are the user's own, so merging it only says that they have been reviewed.
		if committed, err := hasCommitted(ctx, c); err != nil || committed || known.Merged && c.SharesUserTree() {
			if err == nil && known.Merged {
				_, err = c.Guest.Write(ctx, readyMarker, strings.NewReader(""))
				hasWork = err != nil
			}
			return err
		}
		written, err := c.Guest.WrittenSince(ctx, readyMarker, []string{guest.Home, c.Workspace, "/"}, notWork(record))
		if err != nil {
			return err
		}
		// The home is no reason to stay: agents keep their conversations there, and a removal keeps it.
		if slices.Contains(written, c.Workspace) && !c.SharesUserTree() {
			result.Lacks = append(result.Lacks, "files that were written in the workspace, such as ignored ones")
		}
		if slices.Contains(written, "/") || record.Rooted {
			result.Lacks = append(result.Lacks, "files outside the workspace and the home, such as in /tmp")
		}
		hasWork = len(result.Lacks) > 0 || slices.Contains(written, c.Workspace)
		untouched = len(written) == 0 && record.Spec.Instance == 1
		return nil
	}))
	if hasWork {
		return result, l.stop(ctx)
	}
	return l.removeChecked(ctx, untouched && !known.Restorable, &store.RemovalCheck{})
}

// hasCommitted reports whether a ref or its log has changed since readyMarker. The rest of a repository changes when it is merely read.
func hasCommitted(ctx context.Context, c *checkout.Live) (bool, error) {
	var dirs []string
	for _, repo := range c.Repos {
		dirs = append(dirs, repo.GitDir+"/refs", repo.GitDir+"/logs")
	}
	written, err := c.Guest.WrittenSince(ctx, readyMarker, dirs, nil)
	return len(written) > 0, err
}

// notWork lists the paths that a search for written files need not enter: they are searched by themselves, are the host's, or are caches.
func notWork(record store.Record) []string {
	paths := []string{guest.Home, record.Workspace, record.Workspace + "/.git", cacheDir}
	for _, repo := range record.Repos {
		paths = append(paths, repo.GitDir)
	}
	for _, mount := range record.Spec.Mounts {
		paths = append(paths, mount.Target)
	}
	return paths
}

// hasLanded reports whether a temporary sandbox has done work since it last landed any, and all of that is now the user's.
func hasLanded(ctx context.Context, c *checkout.Live) (bool, error) {
	if c.SharesUserTree() {
		work, err := c.Changes(ctx)
		return !slices.ContainsFunc(work.Changes, func(change protocol.FileChange) bool { return change.Uncommitted }), err
	}
	committed, err := hasCommitted(ctx, c)
	return committed && c.IsMerged(ctx), err
}
