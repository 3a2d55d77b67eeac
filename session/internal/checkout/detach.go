package checkout

import (
	"context"
	"crypto/rand"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
)

// removedFiles, in the sandbox's own directory, holds the files of its worktree while it is removed.
const removedFiles = "files"

// Detach takes a stopped sandbox off the host's repositories and moves its files
// into its own directory. The pins stay. It returns the branch that it kept, and can be repeated.
func (c *Host) Detach(ctx context.Context) (kept string, err error) {
	return c.detach(ctx, !c.Unmade)
}

// detach needs next to no room on the disk unless it is to be restorable.
func (c *Host) detach(ctx context.Context, restorable bool) (kept string, err error) {
	if c.HasWorktree() {
		for i := range c.Repos {
			if err := c.unlink(ctx, i, restorable); err != nil {
				return "", err
			}
		}
		if fileset.Exists(c.HostPath) {
			if err := os.Rename(c.HostPath, filepath.Join(c.Dir, removedFiles)); err != nil {
				return "", err
			}
		}
	}
	err = c.eachHost(ctx, func(h *git.Host) error {
		if h.Dir == c.CommonDir && c.HasOwnBranch() && c.Branch != "" {
			if kept, err = c.keepOrDeleteBranch(ctx, h); err != nil {
				return err
			}
		}
		if c.remote().CheckFree(h) != nil {
			return nil //nolint:nilerr // the name is the user's, and so are its refs
		}
		if err := c.keepSubmoduleTips(ctx, h); err != nil {
			return err
		}
		return c.remote().Remove(ctx, h)
	})
	return kept, err
}

// CheckHosts reports what would keep Detach from the host's repositories.
func (c *Host) CheckHosts(ctx context.Context) error {
	return c.eachHost(ctx, func(*git.Host) error { return nil })
}

// eachHost visits those of the host's repositories in which berth may keep something for the sandbox, if they are still there.
func (c *Host) eachHost(ctx context.Context, visit func(*git.Host) error) error {
	if c.SharesUserTree() {
		return nil
	}
	dirs := []string{c.CommonDir}
	for _, r := range c.Repos {
		dirs = append(dirs, r.CommonDir)
	}
	slices.Sort(dirs)
	for _, dir := range slices.Compact(dirs) {
		if dir == "" || !fileset.Exists(filepath.Join(dir, "HEAD")) {
			continue
		}
		h, err := c.open(ctx, dir)
		// A mountless sandbox needs no git on the host, and without one it has left nothing there.
		if protocol.IsKind(err, protocol.KindUnavailable) && !c.ComesFromProject() {
			continue
		}
		if err == nil {
			err = visit(h)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Purge removes every trace of a stopped sandbox from the host, apart from a branch that it returns.
func (c *Host) Purge(ctx context.Context, detached bool) (kept string, err error) {
	if !detached {
		if kept, err = c.detach(ctx, false); err != nil {
			return "", err
		}
	}
	return kept, c.eachHost(ctx, func(h *git.Host) error { return hostrepo.DeleteRefs(ctx, h, string(c.pins())) })
}

// Reattach undoes Detach. It saves the state, and can be repeated.
func (c *Host) Reattach(ctx context.Context) error {
	c.Remote = "berth-" + c.Name
	if err := c.Save(c.State); err != nil {
		return err
	}
	switch {
	case c.HasWorktree():
		return c.reattachWorktree(ctx)
	case !c.HasRemote() || !fileset.Exists(c.CommonDir):
		// A clone owns its history, so it comes back even if its repository has gone.
		return nil
	}
	h, err := c.open(ctx, c.CommonDir)
	if err == nil && c.isReleased() {
		_, err = c.claimReleasedBranch(ctx, h)
	}
	if err != nil {
		return err
	}
	return c.addRemote(ctx)
}

func (c *Host) reattachWorktree(ctx context.Context) error {
	files := filepath.Join(c.Dir, removedFiles)
	if fileset.Exists(files) {
		// An editor that still had a file open may have saved it at the old path, which then cannot be removed.
		stray := c.HostPath + "-" + rand.Text()[:6]
		if os.Remove(c.HostPath) != nil && os.Rename(c.HostPath, stray) == nil {
			c.warn("files were written at %s after the removal, and are now in %s", c.HostPath, stray)
		}
		if err := os.MkdirAll(c.Worktrees, 0o700); err != nil {
			return err
		}
		if err := os.Rename(files, c.HostPath); err != nil {
			return err
		}
	}
	if err := c.recreateDir(); err != nil {
		return err
	}
	for i := range c.Repos {
		if err := c.relink(ctx, i); err != nil {
			return protocol.AsError(err).WithHint("the sandbox's files are in %s", files)
		}
	}
	return nil
}
