package checkout

import (
	"context"
	"fmt"
	"slices"

	"github.com/berth/berth/session/internal/git"
)

// Reliance is a commit of the sandbox's that counted as safe when it was removed, because a repository on the host had it.
type Reliance struct {
	CommonDir string `json:"commonDir"`
	ID        string `json:"id"`
}

// NoLongerHas describes work that the host had at the removal and has since let go of, or is "". A check that fails finds some.
func (c *Host) NoLongerHas(ctx context.Context) string {
	if c.SharesUserTree() {
		return ""
	}
	for _, r := range c.Repos {
		if r.CommonDir != "" && !exists(r.CommonDir) {
			return "the repository " + r.CommonDir
		}
	}
	for _, relied := range c.Relied {
		h, err := c.open(ctx, relied.CommonDir)
		if err != nil {
			return Unchecked(err)
		}
		if !onHostBranch(ctx, h, relied.ID) && !c.isMerged(ctx, h, relied.ID) {
			return fmt.Sprintf("the commit %.12s, which is on no branch any more", relied.ID)
		}
	}
	return ""
}

// inTarget reports whether the target or its upstream has the work up to a commit, by merge, squash, rebase or cherry-pick.
func (c *Host) inTarget(ctx context.Context, h *git.Host, tip string) bool {
	return c.Target != "" && c.Target != c.Branch && slices.ContainsFunc([]string{git.Heads + c.Target, c.Target + "@{upstream}"}, func(revision string) bool {
		target, _ := h.Commit(ctx, revision)
		return target != "" && holdsWork(ctx, h, target, tip)
	})
}

// hasWorked tells a sandbox whose work is merged from one that has done none.
func (c *Host) hasWorked(ctx context.Context, h *git.Host, r Repo, head string) bool {
	// A worktree's base follows what the user merges by hand.
	return c.Landed != "" || head != "" && !c.isSeeded(ctx, h, head) && (head != r.Base || c.followsBranch())
}

// SeemsMerged is IsMerged as far as the commits that have come to the host show it.
func (c *Host) SeemsMerged(ctx context.Context) bool {
	h, err := c.open(ctx, c.CommonDir)
	if err != nil || len(c.Repos) == 0 {
		return false
	}
	tips, _ := h.Refs(ctx, c.syncedRef(0), c.trackingPrefix()) // without any, nothing is merged
	if branch, _ := h.Commit(ctx, git.Heads+c.Branch); branch != "" && c.isReleased() {
		tips = []git.Ref{{ID: branch}}
	}
	return slices.ContainsFunc(tips, func(tip git.Ref) bool { return c.hasWorked(ctx, h, c.Repos[0], tip.ID) && c.inTarget(ctx, h, tip.ID) })
}

// IsMerged reports whether the sandbox has made commits, the target has them all, and there is no other work. A check that fails says no.
func (c *Live) IsMerged(ctx context.Context) (worked bool) {
	if c.requireBranch(ctx) != nil || len(c.CheckUnsavedWork(ctx)) > 0 {
		return false
	}
	all, err := c.repositories(ctx)
	for _, f := range slices.DeleteFunc(all, func(f found) bool { return f.Submodule }) {
		h, hostErr := c.destination(ctx, f)
		tips, _, err := c.tips(ctx, f)
		if err != nil || hostErr != nil {
			return false
		}
		for _, tip := range tips {
			if lent := c.isSeeded(ctx, h, tip.ID); !c.hasWorked(ctx, h, f.Repo, tip.ID) || lent && tip.Name != c.branchOf(f.Repo) {
				continue
			}
			if worked = c.inTarget(ctx, h, tip.ID); !worked {
				return false
			}
		}
	}
	return worked && err == nil
}
