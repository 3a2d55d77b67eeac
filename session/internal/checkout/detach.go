package checkout

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/worktrees"
)

// removedFiles, in the sandbox's own directory, holds the files of its worktree while it is removed.
const removedFiles = "files"

// Detach takes a stopped sandbox off the host's repositories and moves its files
// into its own directory. It returns the branch that it kept, and can be repeated.
func (c *Host) Detach(ctx context.Context) (kept string, err error) {
	return c.detach(ctx, !c.Unmade)
}

// detach backs up the worktrees' entries only if restorable is set, so that a purge works on a full disk.
func (c *Host) detach(ctx context.Context, restorable bool) (kept string, err error) {
	if err := c.RecoverLandings(ctx); err != nil {
		return "", err
	}
	if err := os.RemoveAll(c.revisionsDir()); err != nil {
		return "", err
	}
	if c.HasWorktree() {
		for i := range c.Repos {
			if err := c.unlink(ctx, i, restorable); err != nil {
				return "", err
			}
		}
		if err := c.moveFilesAside(); err != nil {
			return "", err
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
	if err == nil && restorable {
		err = c.park(ctx)
	}
	return kept, err
}

func (c *Host) moveFilesAside() error {
	if !fileset.Exists(c.HostPath) || c.Worktrees.IsForeign(c.HostPath) {
		return nil
	}
	err := os.Rename(c.HostPath, c.RemovedFiles())
	if errors.Is(err, syscall.EXDEV) {
		return os.Rename(c.HostPath, worktrees.Aside(c.HostPath, c.ID))
	}
	if err != nil {
		return err
	}
	return c.Worktrees.Forget(c.ID)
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
		kept, err = c.detach(ctx, false)
	}
	// A repository that was away at the removal still has its entry.
	for i := range c.Repos {
		if err == nil && detached && c.HasWorktree() {
			err = c.unlink(ctx, i, false)
		}
	}
	if err == nil {
		err = backends.RemoveTree(c.RemovedFiles())
	}
	if err == nil && c.HasWorktree() {
		err = c.Worktrees.Forget(c.ID)
	}
	if err != nil {
		return "", err
	}
	return kept, c.eachHost(ctx, func(h *git.Host) error { return hostrepo.DeleteRefs(ctx, h, string(c.pins())) })
}

// RemovedFiles is where the files of a detached worktree are.
func (c *Host) RemovedFiles() string {
	if aside := worktrees.Aside(c.HostPath, c.ID); c.HasWorktree() && fileset.Exists(aside) {
		return aside
	}
	return filepath.Join(c.Dir, removedFiles)
}

// Expire deletes the files of a detached worktree. Its pools stay.
func (c *Host) Expire() error {
	err := backends.RemoveTree(c.RemovedFiles())
	for i := range c.Repos {
		err = errors.Join(err, backends.RemoveTree(c.ownPath("git", i)))
	}
	return err
}

// Reattach undoes Detach. After Expire it leaves a worktree empty, apart from the directories in private.
// It saves the state, and can be repeated. A sandbox has its own history, so it comes back even if its repository has gone.
func (c *Host) Reattach(ctx context.Context, expired bool, private []string) error {
	c.Remote, c.Discarded = "berth-"+c.Name, false
	if err := c.Save(c.State); err != nil {
		return err
	}
	if err := c.unpark(ctx); err != nil {
		return err
	}
	if expired && c.HasWorktree() {
		if err := c.makeEmptyWorktree(private); err != nil {
			return err
		}
	}
	switch {
	case c.HasWorktree():
		return c.reattachWorktree(ctx)
	case !c.HasRemote() || !fileset.Exists(c.CommonDir):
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
	if err := c.Worktrees.Prepare(c.HostPath, c.ID); err != nil {
		return err
	}
	files := c.RemovedFiles()
	if fileset.Exists(files) {
		// An editor that still had a file open may have saved it at the old path, which then cannot be removed.
		stray := c.HostPath + "-" + rand.Text()[:6]
		if os.Remove(c.HostPath) != nil && os.Rename(c.HostPath, stray) == nil {
			c.warn("files were written at %s after the removal, and are now in %s", c.HostPath, stray)
		}
		if err := os.Rename(files, c.HostPath); err != nil {
			return err
		}
	}
	if err := c.recreateDir(); err != nil {
		return err
	}
	for i, r := range c.Repos {
		if !c.isOwnRepository(ctx, i) && c.pool(i).Exists() {
			c.warn("%s is no longer the repository of %s, so its commits stay inside until that is back", r.CommonDir, c.Name)
		} else if err := c.relink(ctx, i); err != nil {
			return protocol.AsError(err).WithHint("the sandbox's files are in %s", files)
		}
	}
	return nil
}

// keepOrDeleteBranch leaves a host branch for work that is not merged, and none for work that is.
func (c *Host) keepOrDeleteBranch(ctx context.Context, h *git.Host) (kept string, err error) {
	if !c.followsBranch() {
		return c.keepCloneBranch(ctx, h)
	}
	tip, err := h.Commit(ctx, git.Heads+c.Branch)
	if err != nil {
		return "", err
	}
	// The marker ref is made together with the branch. Without it, the create never got that far.
	marker, err := h.Commit(ctx, c.pins().Synced(0))
	if err != nil || marker == "" || tip == "" {
		return "", err
	}
	// The sandbox has all of a branch that is at the marker, and a restore makes it again.
	discarded := c.Discarded && c.OwnBranch && tip == marker && hostrepo.CheckFree(ctx, h, c.Branch, c.Tree) == nil
	if !c.Unmade && !c.isMerged(ctx, h, tip) {
		if !discarded {
			return c.Branch, nil
		}
		c.warn("the branch %s has commits that are not merged, and goes with %s", c.Branch, c.Name)
	}
	if !c.OwnBranch {
		return "", nil
	}
	return "", c.deleteIdleBranch(ctx, h, git.Ref{Name: git.Heads + c.Branch, ID: tip})
}

// deleteIdleBranch deletes a branch that berth made, unless it is in use.
func (c *Host) deleteIdleBranch(ctx context.Context, h *git.Host, ref git.Ref) error {
	name := strings.TrimPrefix(ref.Name, git.Heads)
	if err := hostrepo.CheckFree(ctx, h, name, c.Tree); err != nil {
		if !protocol.IsKind(err, protocol.KindBusy) {
			c.warn("the branch %s stays, because git could not tell whether it is in use: %v", name, err)
		}
		return nil
	}
	return h.UpdateRefs(ctx, "remove", git.Delete(ref))
}

// keepCloneBranch makes a host branch for a clone's unmerged work. It never moves one that the user made or has moved.
func (c *Host) keepCloneBranch(ctx context.Context, h *git.Host) (string, error) {
	tip, err := h.Commit(ctx, c.remote().Prefix()+c.InsideBranch)
	if err != nil || tip == "" || c.remote().CheckFree(h) != nil {
		return "", err
	}
	if c.Kept.ID != "" {
		at, _ := h.Commit(ctx, c.Kept.Name)
		if outgrown, _ := h.IsAncestor(ctx, c.Kept.ID, tip); outgrown && at == c.Kept.ID {
			if err := c.deleteIdleBranch(ctx, h, c.Kept); err != nil {
				return "", err
			}
		}
	}
	if c.isMerged(ctx, h, tip) {
		return "", nil
	}
	if held, _ := h.IsAncestor(ctx, tip, git.Heads+c.Branch); held {
		if c.Branch == c.Target {
			return "", nil
		}
		return c.Branch, nil
	}
	name, err := hostrepo.FreeBranch(ctx, h, c.Branch)
	if err != nil {
		return "", err
	}
	c.Kept = git.Ref{Name: git.Heads + name, ID: tip}
	return name, c.saveAndCreateBranch(ctx, h, name, tip)
}

// saveAndCreateBranch makes a branch only once the state that names it is on disk.
func (c *Host) saveAndCreateBranch(ctx context.Context, h *git.Host, name, tip string) error {
	if err := c.Save(c.State); err != nil || tip == "" {
		return err
	}
	return h.UpdateRefs(ctx, "keep the work of "+c.Name, git.Move(git.Heads+name, "", tip))
}

// keepSubmoduleTips keeps every tip that was fetched from a submodule, since the user may merge the kept branch later.
func (c *Host) keepSubmoduleTips(ctx context.Context, h *git.Host) error {
	i := slices.IndexFunc(c.Repos, func(r Repo) bool { return r.Submodule && r.CommonDir == h.Dir })
	if i < 0 {
		return nil
	}
	tips, err := h.Refs(ctx, c.remote().Prefix(), c.pins().Synced(i))
	for _, tip := range tips {
		err = errors.Join(err, c.keepInSubmodule(ctx, h, c.Repos[i], tip.ID))
	}
	return err
}

// keepInSubmodule puts a commit on a branch of the user's copy of a submodule, where git would leave it unreachable.
func (c *Host) keepInSubmodule(ctx context.Context, h *git.Host, r Repo, id string) error {
	if c.SharesUserTree() || c.isSeeded(ctx, id) || len(c.holders(ctx, h, id)) > 0 {
		return nil
	}
	name := "berth/" + c.Name
	old, err := h.Commit(ctx, git.Heads+name)
	if outgrown, _ := h.IsAncestor(ctx, git.Heads+name, id); err == nil && (!outgrown || hostrepo.CheckFree(ctx, h, name, c.Tree) != nil) {
		old = ""
		name, err = hostrepo.FreeBranch(ctx, h, name)
	}
	if err != nil {
		return err
	}
	c.warn("the new commits of the submodule %s are on its branch %s; push them with what points to them", r.Path, name)
	return h.UpdateRefs(ctx, "keep the work of "+c.Name, git.Move(git.Heads+name, old, id))
}

// holders lists the branches and tags, remote ones too, that hold a commit and will outlast the sandbox.
func (c *Host) holders(ctx context.Context, h *git.Host, id string) []git.Ref {
	refs, _ := h.Refs(ctx, "--contains="+id, git.Heads, "refs/tags/", "refs/remotes/") // none, if that cannot be shown
	return slices.DeleteFunc(refs, func(r git.Ref) bool {
		return h.Dir == c.CommonDir && r.Name == git.Heads+c.Branch || strings.HasPrefix(r.Name, "refs/remotes/berth-")
	})
}

// isMerged reports whether the work up to tip is on the host's other branches, by
// merge, squash, rebase or cherry-pick. A check that fails says no.
func (c *Host) isMerged(ctx context.Context, h *git.Host, tip string) bool {
	// The likely places come first, since a search of all branches takes as long as they are many.
	var tried []string
	for _, revision := range []string{git.Heads + c.Target, c.Target + "@{upstream}", "HEAD", "refs/remotes/origin/HEAD"} {
		name, _ := h.Line(ctx, "rev-parse", "--symbolic-full-name", "--verify", "--end-of-options", revision)
		if name == "" || name == git.Heads+c.Branch || slices.Contains(tried, name) {
			continue
		}
		tried = append(tried, name)
		if target, _ := h.Commit(ctx, revision); target != "" && c.holdsWork(ctx, h, target, tip) {
			return true
		}
	}
	// Another sandbox's branch does not count, or each of the two could be deleted because the other holds the work.
	isUsers := func(r git.Ref) bool {
		return strings.HasPrefix(r.Name, git.Heads) && !slices.Contains(c.Branches, r.Name)
	}
	holders := c.holders(ctx, h, tip)
	return slices.ContainsFunc(holders, isUsers) || c.OwnBranch && len(holders) > 0 && c.isSeeded(ctx, tip)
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
	if tip == last && last != "" && hostrepo.CheckFree(ctx, h, c.Branch, c.Tree) == nil {
		return nil
	}
	name, err := hostrepo.FreeBranch(ctx, h, c.Branch)
	if err != nil {
		return err
	}
	if name != c.Branch {
		c.warn("the branch %s has moved on or is in use, so the sandbox is on %s", c.Branch, name)
	}
	c.Branch, c.OwnBranch = name, true
	return c.saveAndCreateBranch(ctx, h, name, last)
}
