package checkout

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// aside is where a removed worktree's files wait.
func (c *Checkout) aside() string { return filepath.Join(c.Dir, "files") }

// Detach takes a stopped sandbox off the host's repositories and sets its files
// aside. The pins stay. It returns the branch that it kept, and can be repeated.
func (c *Checkout) Detach(ctx context.Context) (kept string, err error) {
	if c.is(protocol.CheckoutShared) {
		return "", nil
	}
	if c.is(protocol.CheckoutWorktree) {
		if err := c.unlinkAll(ctx); err != nil {
			return "", err
		}
		if exists(c.HostPath) {
			if err := os.Rename(c.HostPath, c.aside()); err != nil {
				return "", err
			}
		}
	}
	err = c.eachHost(ctx, func(h *git.Host) error {
		if h.Dir == c.CommonDir && c.Branch != "" {
			if kept, err = c.settleBranch(ctx, h); err != nil {
				return err
			}
		}
		if c.checkRemoteFree(h) != nil {
			return nil //nolint:nilerr // the name is the user's, and so are its refs
		}
		if c.ownsRemote(h) {
			if err := h.RemoveSection(ctx, "remote."+c.Remote); err != nil {
				return err
			}
		}
		return deleteRefs(ctx, h, c.tracking())
	})
	return kept, err
}

// CheckHosts reports what would keep Detach from the host's repositories.
func (c *Checkout) CheckHosts(ctx context.Context) error {
	if c.is(protocol.CheckoutShared) {
		return nil
	}
	return c.eachHost(ctx, func(*git.Host) error { return nil })
}

// eachHost visits those of the host's repositories that the sandbox may have touched and that are still there.
func (c *Checkout) eachHost(ctx context.Context, visit func(*git.Host) error) error {
	dirs := []string{c.CommonDir}
	for _, r := range c.Repos {
		dirs = append(dirs, r.CommonDir)
	}
	slices.Sort(dirs)
	for _, dir := range slices.Compact(dirs) {
		if dir == "" || !exists(filepath.Join(dir, "HEAD")) {
			continue
		}
		h, err := c.host(ctx, dir)
		// A mountless sandbox needs no git on the host, and without one it has left nothing there.
		if protocol.IsKind(err, protocol.KindUnavailable) && c.is(protocol.CheckoutMountless) {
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

func (c *Checkout) unlinkAll(ctx context.Context) error {
	for _, r := range c.Repos {
		if exists(filepath.Join(r.GitDir, "HEAD")) {
			h, err := c.host(ctx, r.CommonDir)
			if err != nil {
				return err
			}
			// The user may have committed there on a detached HEAD.
			var u git.Updates
			if head, _ := h.At(r.GitDir, "").Commit(ctx, "HEAD"); head != "" {
				c.pin(&u, head)
			}
			if err := u.Apply(ctx, h.Repo, "remove"); err != nil {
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

func deleteRefs(ctx context.Context, h *git.Host, prefix string) error {
	refs, err := h.Refs(ctx, prefix)
	var u git.Updates
	for _, ref := range refs {
		u.Delete(ref)
	}
	return errors.Join(err, u.Apply(ctx, h.Repo, "remove"))
}

// settleBranch leaves a host branch for work that is not merged, and none for work that is.
func (c *Checkout) settleBranch(ctx context.Context, h *git.Host) (kept string, err error) {
	tip, err := h.Commit(ctx, git.Heads+c.Branch)
	if err != nil {
		return "", err
	}
	if c.is(protocol.CheckoutClone) {
		return c.keepClonesBranch(ctx, h, tip)
	}
	// Without the marker, the create never got as far as making the branch.
	marker, err := h.Commit(ctx, c.synced(0))
	if err != nil || marker == "" || tip == "" {
		return "", err
	}
	if !c.isMerged(ctx, h, tip) {
		return c.Branch, nil
	}
	if tree, err := c.checkedOutAt(ctx, h, c.Branch); err != nil || tree != "" || !c.OwnBranch {
		return "", err
	}
	var u git.Updates
	c.pin(&u, tip)
	u.Delete(git.Ref{Name: git.Heads + c.Branch, ID: tip})
	return "", u.Apply(ctx, h.Repo, "remove")
}

// keepClonesBranch never moves a branch that the host has.
func (c *Checkout) keepClonesBranch(ctx context.Context, h *git.Host, existing string) (string, error) {
	tip, err := h.Commit(ctx, c.tracking()+c.InsideBranch)
	if err != nil || tip == "" || c.checkRemoteFree(h) != nil || c.isMerged(ctx, h, tip) {
		return "", err
	}
	if tip == existing {
		return c.Branch, nil
	}
	name, err := freeBranch(ctx, h, c.Branch)
	if err != nil {
		return "", err
	}
	var u git.Updates
	u.Move(git.Heads+name, "", tip)
	return name, u.Apply(ctx, h.Repo, "remove "+c.Name)
}

// isMerged reports whether the work up to tip is on the host's other branches, by
// merge, squash, rebase or cherry-pick. A check that fails says no.
func (c *Checkout) isMerged(ctx context.Context, h *git.Host, tip string) bool {
	holders, _ := h.Refs(ctx, "--contains="+tip, git.Heads)
	if slices.ContainsFunc(holders, func(r git.Ref) bool { return r.Name != git.Heads+c.Branch }) || c.OwnBranch && c.wasLent(ctx, h, tip) {
		return true
	}
	for _, revision := range []string{git.Heads + c.Target, c.Target + "@{upstream}", "HEAD", "refs/remotes/origin/HEAD"} {
		if name, _ := h.Line(ctx, "rev-parse", "--symbolic-full-name", "--verify", "--end-of-options", revision); name == "" || name == git.Heads+c.Branch {
			continue
		}
		if target, _ := h.Commit(ctx, revision); target != "" && holdsWork(ctx, h, target, tip) {
			return true
		}
	}
	return false
}

func holdsWork(ctx context.Context, h *git.Host, target, tip string) bool {
	fork, err := h.ID(ctx, "merge-base", target, tip)
	if err != nil || fork == tip {
		return err == nil
	}
	// Commits that add up to no change cannot be found in the target by their content.
	if differences, err := h.Differences(ctx, fork, tip); err != nil || len(differences) == 0 {
		return false
	}
	// Merging it would change nothing.
	merged, _, _ := h.MergeTree(ctx, target, tip)
	if tree, _ := h.ID(ctx, "rev-parse", target+"^{tree}"); merged != "" && merged == tree {
		return true
	}
	// The target has changed those lines since, but has the same patches, one by one or as one.
	whole, _ := h.Scaffold(ctx, tip+"^{tree}", fork)
	merges, _ := h.Output(ctx, "rev-list", "--merges", tip, "^"+target)
	return slices.ContainsFunc([]string{tip, whole}, func(commits string) bool {
		missing, err := h.Output(ctx, "cherry", target, commits)
		return err == nil && commits != "" && !strings.Contains(missing, "+") && (commits == whole || merges == "")
	})
}

// Purge removes every trace of a stopped sandbox from the host, apart from a branch that it returns.
func (c *Checkout) Purge(ctx context.Context, detached bool) (kept string, err error) {
	if !detached {
		if kept, err = c.Detach(ctx); err != nil {
			return "", err
		}
	}
	if c.is(protocol.CheckoutShared) {
		return "", nil
	}
	return kept, c.eachHost(ctx, func(h *git.Host) error { return deleteRefs(ctx, h, c.pins()) })
}

// Reattach undoes Detach. It saves the state, and can be repeated.
func (c *Checkout) Reattach(ctx context.Context) error {
	c.Remote = "berth-" + c.Name
	if err := c.Save(c.State); err != nil || c.is(protocol.CheckoutShared) || c.is(protocol.CheckoutMountless) {
		return err
	}
	if c.is(protocol.CheckoutClone) {
		// A clone owns its history, so it comes back even if its repository has gone.
		if !exists(c.CommonDir) {
			return nil
		}
		return c.addRemote(ctx)
	}
	if exists(c.aside()) {
		if err := errors.Join(os.MkdirAll(c.Worktrees, 0o700), os.Rename(c.aside(), c.HostPath)); err != nil {
			return err
		}
	}
	for i, r := range c.Repos {
		if err := c.relink(ctx, i, r); err != nil {
			return protocol.AsError(err).WithHint("the sandbox's files are in %s", c.aside())
		}
	}
	return nil
}

func (c *Checkout) relink(ctx context.Context, i int, r Repo) error {
	h, err := c.host(ctx, r.CommonDir)
	if err != nil {
		return err
	}
	head, err := h.Commit(ctx, c.synced(i))
	if err == nil && head == "" {
		err = protocol.Errorf(protocol.KindNotFound, "%s no longer has the ref %s", r.CommonDir, c.synced(i))
	}
	if err == nil {
		err = unlink(r)
	}
	if err == nil && !r.Submodule {
		err = c.regainBranch(ctx, h, head)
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
	if err := h.At(r.GitDir, "").Run(ctx, "read-tree", head); err != nil || sparse == nil {
		return err
	}
	return c.markAbsent(ctx, h, r)
}

// markAbsent keeps the files that a sparse checkout leaves out from showing as deleted. It changes no file.
func (c *Checkout) markAbsent(ctx context.Context, h *git.Host, r Repo) error {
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

// regainBranch takes the branch back, or a new one if the old has moved on or is
// in use: the files are still those of head, and would undo the newer commits.
func (c *Checkout) regainBranch(ctx context.Context, h *git.Host, head string) error {
	tip, err := h.Commit(ctx, git.Heads+c.Branch)
	if err != nil || tip == head && c.checkBranchFree(ctx, h) == nil {
		return err
	}
	name, err := freeBranch(ctx, h, c.Branch)
	if err != nil {
		return err
	}
	if name != c.Branch {
		c.warn("the branch %s has moved on or is in use, so the sandbox is on %s", c.Branch, name)
	}
	c.Branch, c.OwnBranch = name, true
	var u git.Updates
	u.Move(git.Heads+name, "", head)
	return errors.Join(c.Save(c.State), u.Apply(ctx, h.Repo, "restore "+c.Name))
}
