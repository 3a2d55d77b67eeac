package checkout

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/git"
)

// keepOrDeleteBranch leaves a host branch for work that is not merged, and none for work that is.
func (c *Host) keepOrDeleteBranch(ctx context.Context, h *git.Host) (kept string, err error) {
	if !c.followsBranch() {
		return c.keepCloneBranch(ctx, h)
	}
	tip, err := h.Commit(ctx, git.Heads+c.Branch)
	if err != nil {
		return "", err
	}
	// Without the marker, the create never got as far as making the branch.
	marker, err := h.Commit(ctx, c.syncedRef(0))
	if err != nil || marker == "" || tip == "" {
		return "", err
	}
	if !c.Unmade && !c.isMerged(ctx, h, tip) {
		return c.Branch, nil
	}
	if !c.OwnBranch {
		return "", nil
	}
	return "", c.deleteIdleBranch(ctx, h, git.Ref{Name: git.Heads + c.Branch, ID: tip})
}

// deleteIdleBranch deletes a branch that berth made, unless it is in use.
func (c *Host) deleteIdleBranch(ctx context.Context, h *git.Host, ref git.Ref) error {
	if !c.isIdle(ctx, h, strings.TrimPrefix(ref.Name, git.Heads)) {
		return nil
	}
	var u git.Updates
	u.Set(c.pinPrefix()+ref.ID, ref.ID)
	u.Delete(ref)
	return u.Apply(ctx, h.Repo, "remove")
}

func (c *Host) isIdle(ctx context.Context, h *git.Host, branch string) bool {
	tree, err := c.checkedOutAt(ctx, h, branch)
	return err == nil && tree == "" && checkAtRest(h, branch) == nil
}

// keepCloneBranch never moves a branch that the user made or has moved.
func (c *Host) keepCloneBranch(ctx context.Context, h *git.Host) (string, error) {
	tip, err := h.Commit(ctx, c.trackingPrefix()+c.InsideBranch)
	if err != nil || tip == "" || c.checkRemoteFree(h) != nil {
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
	name, err := freeBranch(ctx, h, c.Branch)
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
	var u git.Updates
	u.Move(git.Heads+name, "", tip)
	return u.Apply(ctx, h.Repo, "keep the work of "+c.Name)
}

// keepSubmodules makes sure that the submodules' commits which a merged commit names outlast the sandbox.
func (c *Live) keepSubmodules(ctx context.Context, f found, all []found, commit string) error {
	for sub, id := range c.submodulesAt(ctx, f, all, commit) {
		h, err := c.destination(ctx, sub)
		if err != nil {
			return err
		}
		if err = c.receive(ctx, h, sub.Repo, []string{id}, nil); err == nil {
			err = c.keepInSubmodule(ctx, h, sub.Repo, id)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// keepSubmoduleTips does the same for all that was fetched, since the user may merge the kept branch later.
func (c *Host) keepSubmoduleTips(ctx context.Context, h *git.Host) error {
	i := slices.IndexFunc(c.Repos, func(r Repo) bool { return r.Submodule && r.CommonDir == h.Dir })
	if i < 0 {
		return nil
	}
	tips, err := h.Refs(ctx, c.trackingPrefix(), c.syncedRef(i))
	for _, tip := range tips {
		err = errors.Join(err, c.keepInSubmodule(ctx, h, c.Repos[i], tip.ID))
	}
	return err
}

// keepInSubmodule puts a commit on a branch, which git does not do for a submodule.
func (c *Host) keepInSubmodule(ctx context.Context, h *git.Host, r Repo, id string) error {
	if c.SharesUserTree() || c.isSeeded(ctx, h, id) || len(c.holders(ctx, h, id)) > 0 {
		return nil
	}
	name := "berth/" + c.Name
	old, err := h.Commit(ctx, git.Heads+name)
	if outgrown, _ := h.IsAncestor(ctx, git.Heads+name, id); err == nil && (!outgrown || !c.isIdle(ctx, h, name)) {
		old = ""
		name, err = freeBranch(ctx, h, name)
	}
	if err != nil {
		return err
	}
	c.warn("the new commits of the submodule %s are on its branch %s; push them with what points to them", r.Path, name)
	var u git.Updates
	u.Move(git.Heads+name, old, id)
	return u.Apply(ctx, h.Repo, "keep the work of "+c.Name)
}

// holders lists the branches and tags, remote ones too, that hold a commit and do not go with the sandbox.
func (c *Host) holders(ctx context.Context, h *git.Host, id string) []git.Ref {
	refs, _ := h.Refs(ctx, "--contains="+id, git.Heads, "refs/tags/", "refs/remotes/") // none, if that cannot be shown
	return slices.DeleteFunc(refs, func(r git.Ref) bool {
		return h.Dir == c.CommonDir && r.Name == git.Heads+c.Branch || strings.HasPrefix(r.Name, "refs/remotes/berth-")
	})
}

// isMerged reports whether the work up to tip is on the host's other branches, by
// merge, squash, rebase or cherry-pick. A check that fails says no.
func (c *Host) isMerged(ctx context.Context, h *git.Host, tip string) bool {
	// Another sandbox's branch may go in its turn, trusting this one.
	holders := c.holders(ctx, h, tip)
	if slices.ContainsFunc(holders, func(r git.Ref) bool {
		return strings.HasPrefix(r.Name, git.Heads) && !slices.Contains(c.Branches, r.Name)
	}) ||
		c.OwnBranch && len(holders) > 0 && c.isSeeded(ctx, h, tip) {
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
