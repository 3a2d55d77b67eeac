package checkout

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// Reattach undoes Detach. It saves the state, and can be repeated.
func (c *Host) Reattach(ctx context.Context) error {
	c.Remote = "berth-" + c.Name
	if err := c.Save(c.State); err != nil || !c.HasOwnBranch() {
		return err
	}
	if c.HasRemote() {
		// A clone owns its history, so it comes back even if its repository has gone.
		if !exists(c.CommonDir) {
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
	if exists(c.removedFiles()) {
		// An editor that still had a file open may have saved it there.
		if stray := c.HostPath + "-" + rand.Text()[:6]; os.Remove(c.HostPath) != nil && os.Rename(c.HostPath, stray) == nil {
			c.warn("files were written at %s after the removal, and are now in %s", c.HostPath, stray)
		}
		if err := errors.Join(os.MkdirAll(c.Worktrees, 0o700), os.Rename(c.removedFiles(), c.HostPath)); err != nil {
			return err
		}
	}
	if _, err := c.recreateDir(); err != nil {
		return err
	}
	for i, r := range c.Repos {
		if err := c.relink(ctx, i, r); err != nil {
			return protocol.AsError(err).WithHint("the sandbox's files are in %s", c.removedFiles())
		}
	}
	return nil
}

func (c *Host) relink(ctx context.Context, i int, r Repo) error {
	h, err := c.open(ctx, r.CommonDir)
	if err != nil {
		return err
	}
	head, err := h.Commit(ctx, c.syncedRef(i))
	if err == nil && head == "" {
		err = protocol.Errorf(protocol.KindNotFound, "%s no longer has the ref %s", r.CommonDir, c.syncedRef(i))
	}
	if err == nil {
		err = unlink(r)
	}
	if err == nil && !r.Submodule && c.isReleased() {
		head, err = c.claimReleasedBranch(ctx, h)
	} else if err == nil && !r.Submodule {
		err = c.claimBranch(ctx, h, head)
	}
	kept := c.ownPath("entry", i)
	if err == nil && exists(filepath.Join(kept, "index")) {
		err = errors.Join(copyEntry(kept, staging(r)), os.RemoveAll(filepath.Join(staging(r), "reftable")))
	}
	if err != nil {
		return err
	}
	// The patterns are those of the user's tree, since the sandbox's own are not to be trusted.
	source := project.At(r.Tree)
	var sparse git.Config
	if source.CommonDir == h.Dir {
		_, config, err := h.Worktree(ctx, source.GitDir, "")
		if err != nil {
			return err
		}
		sparse = sparseSettings(config)
	}
	if err := c.link(ctx, h, r, head, sparse, project.Read(filepath.Join(source.GitDir, "info", "sparse-checkout"))); err != nil {
		return err
	}
	if exists(filepath.Join(r.GitDir, "index")) {
		if detached := project.Read(filepath.Join(kept, headFile)); git.IsID(detached) {
			return h.At(r.GitDir, "").Run(ctx, "update-ref", "--no-deref", "HEAD", detached)
		}
		return nil
	}
	if err := h.At(r.GitDir, "").Run(ctx, "read-tree", head); err != nil || sparse == nil {
		return err
	}
	return c.markAbsent(ctx, h, r)
}

// markAbsent keeps the files that a sparse checkout leaves out from showing as deleted. It changes no file.
func (c *Host) markAbsent(ctx context.Context, h *git.Host, r Repo) error {
	index := h.At(r.GitDir, "")
	names, err := index.Fields(ctx, "ls-files", "-z")
	if err != nil {
		return err
	}
	rules := "--exclude-from=" + filepath.Join(r.GitDir, "info", "sparse-checkout")
	included, err := index.Fields(ctx, "ls-files", "-z", "--cached", "--ignored", rules)
	absent := slices.DeleteFunc(names, func(name string) bool {
		_, in := slices.BinarySearch(included, name)
		return in || exists(filepath.Join(c.dir(r), name))
	})
	return errors.Join(err, index.WithInput(strings.Join(absent, "\x00")).Run(ctx, "update-index", "--skip-worktree", "-z", "--stdin"))
}

// claimBranch keeps the name Branch if it can, and otherwise makes a new branch at last, the commit at which both sides last stood.
// A released branch is followed wherever it has moved. Another must still be at last, or the files would undo its newer commits.
func (c *Host) claimBranch(ctx context.Context, h *git.Host, last string) error {
	tip, err := h.Commit(ctx, git.Heads+c.Branch)
	if err != nil {
		return err
	}
	if c.isReleased() && tip != "" && last != "" && !slices.Contains(c.Branches, git.Heads+c.Branch) {
		return nil
	}
	if tip == last && last != "" && c.checkBranchFree(ctx, h) == nil {
		return nil
	}
	name, err := freeBranch(ctx, h, c.Branch)
	if err != nil {
		return err
	}
	if name != c.Branch {
		c.warn("the branch %s has moved on or is in use, so the sandbox is on %s", c.Branch, name)
	}
	c.Branch, c.OwnBranch = name, true
	return c.saveAndCreateBranch(ctx, h, name, last)
}
