package checkout

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// removedFiles is where a removed worktree's files wait.
func (c *Host) removedFiles() string { return filepath.Join(c.Dir, "files") }

// Detach takes a stopped sandbox off the host's repositories and sets its files
// aside. The pins stay. It returns the branch that it kept, and can be repeated.
func (c *Host) Detach(ctx context.Context) (kept string, err error) {
	return c.detach(ctx, !c.Unmade)
}

// detach needs next to no room on the disk unless it is to be restorable.
func (c *Host) detach(ctx context.Context, restorable bool) (kept string, err error) {
	if c.SharesUserTree() {
		return "", nil
	}
	if c.HasWorktree() {
		if err := c.unlinkAll(ctx, restorable); err != nil {
			return "", err
		}
		if exists(c.HostPath) {
			if err := os.Rename(c.HostPath, c.removedFiles()); err != nil {
				return "", err
			}
		}
	}
	err = c.eachHost(ctx, func(h *git.Host) error {
		if h.Dir == c.CommonDir && c.Branch != "" {
			if kept, err = c.keepOrDeleteBranch(ctx, h); err != nil {
				return err
			}
		}
		if c.checkRemoteFree(h) != nil {
			return nil //nolint:nilerr // the name is the user's, and so are its refs
		}
		if err := c.keepSubmoduleTips(ctx, h); err != nil {
			return err
		}
		if c.ownsRemote(h) {
			if err := h.RemoveSection(ctx, "remote."+c.Remote); err != nil {
				return err
			}
		}
		return deleteRefs(ctx, h, c.trackingPrefix())
	})
	return kept, err
}

// CheckHosts reports what would keep Detach from the host's repositories.
func (c *Host) CheckHosts(ctx context.Context) error {
	if c.SharesUserTree() {
		return nil
	}
	return c.eachHost(ctx, func(*git.Host) error { return nil })
}

// eachHost visits those of the host's repositories that the sandbox may have touched and that are still there.
func (c *Host) eachHost(ctx context.Context, visit func(*git.Host) error) error {
	dirs := []string{c.CommonDir}
	for _, r := range c.Repos {
		dirs = append(dirs, r.CommonDir)
	}
	slices.Sort(dirs)
	for _, dir := range slices.Compact(dirs) {
		if dir == "" || !exists(filepath.Join(dir, "HEAD")) {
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

func (c *Host) unlinkAll(ctx context.Context, restorable bool) error {
	for i, r := range c.Repos {
		if exists(filepath.Join(r.GitDir, "HEAD")) && restorable {
			if err := c.keepEntry(ctx, i, r); err != nil {
				return err
			}
		}
		if err := unlink(r); err != nil {
			return err
		}
		// Git removes this too when it is empty, but a shared sandbox has it mounted.
		if !backends.WithinAny(r.CommonDir, c.Caller.Untrusted) {
			done := land(r.CommonDir)
			_ = os.Remove(filepath.Dir(r.GitDir))
			done()
		}
	}
	return nil
}

// headFile, in a kept entry, holds the commit of a HEAD that was not on the sandbox's branch.
const headFile = "berth-head"

// keepEntry copies the host's entry for a worktree. It has what the user did
// there: staged changes, a rebase under way, the repositories of submodules.
func (c *Host) keepEntry(ctx context.Context, i int, r Repo) error {
	h, err := c.open(ctx, r.CommonDir)
	if err != nil {
		return err
	}
	worktree, kept := h.At(r.GitDir, ""), c.ownPath("entry", i)
	if err := os.RemoveAll(kept); err != nil {
		return err
	}
	if err := copyEntry(r.GitDir, kept); err != nil {
		return err
	}
	if err := os.RemoveAll(filepath.Join(kept, headFile)); err != nil {
		return err
	}
	var pins []string
	if head, _ := worktree.Commit(ctx, "HEAD"); head != "" {
		pins = append(pins, head)
		if branch, _ := worktree.Branch(ctx); r.Submodule || branch != c.Branch || c.isReleased() {
			if err := os.WriteFile(filepath.Join(kept, headFile), []byte(head), 0o644); err != nil {
				return err
			}
		}
	}
	// An index with conflicts has no tree. Its entries come from commits.
	if tree, err := worktree.ID(ctx, "write-tree"); err == nil {
		pins = append(pins, tree)
	}
	return c.pin(ctx, h, pins...)
}

func copyEntry(from, to string) error {
	if err := os.CopyFS(to, os.DirFS(from)); err != nil || !exists(filepath.Join(from, "index")) {
		return err
	}
	return errors.Join(copyIndex(filepath.Join(from, "index"), filepath.Join(to, "index")), os.RemoveAll(filepath.Join(to, "index.lock")))
}

func deleteRefs(ctx context.Context, h *git.Host, prefix string) error {
	refs, err := h.Refs(ctx, prefix)
	var u git.Updates
	for _, ref := range refs {
		u.Delete(ref)
	}
	return errors.Join(err, u.Apply(ctx, h.Repo, "remove"))
}

// Purge removes every trace of a stopped sandbox from the host, apart from a branch that it returns.
func (c *Host) Purge(ctx context.Context, detached bool) (kept string, err error) {
	if !detached {
		if kept, err = c.detach(ctx, false); err != nil {
			return "", err
		}
	}
	if c.SharesUserTree() {
		return "", nil
	}
	return kept, c.eachHost(ctx, func(h *git.Host) error { return deleteRefs(ctx, h, c.pinPrefix()) })
}
