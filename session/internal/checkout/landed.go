package checkout

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/berth/berth/session/internal/checkout/revision"
	"github.com/berth/berth/session/internal/git"
)

// Reliance is a commit of a removed sandbox's that a repository on the host was given.
type Reliance struct {
	CommonDir string `json:"commonDir"`
	ID        string `json:"id"`
}

// NotLanded describes one of the Relied commits that is not on the user's own branches now, or is "". A check that fails finds one.
func (c *Host) NotLanded(ctx context.Context) string {
	for _, relied := range c.Relied {
		h, err := c.open(ctx, relied.CommonDir)
		// A commit that was squashed is on no branch, so git may have dropped it.
		if i := slices.IndexFunc(c.Repos, func(r Repo) bool { return r.CommonDir == relied.CommonDir }); err == nil && i >= 0 {
			err = c.giveHost(ctx, h, i, relied.ID)
		}
		if err != nil {
			return Unchecked(err)
		}
		if !c.isMerged(ctx, h, relied.ID) {
			return fmt.Sprintf("commits that are not merged (%.12s)", relied.ID)
		}
	}
	return ""
}

// inTarget reports whether the target or its upstream has the work up to a commit, by merge, squash, rebase or cherry-pick.
func (c *Host) inTarget(ctx context.Context, h *git.Host, tip string) bool {
	if c.Target == "" || c.Target == c.Branch {
		return false
	}
	return slices.ContainsFunc([]string{git.Heads + c.Target, c.Target + "@{upstream}"}, func(name string) bool {
		target, _ := h.Commit(ctx, name)
		return target != "" && c.holdsWork(ctx, h, target, tip)
	})
}

func (c *Host) holdsWork(ctx context.Context, h *git.Host, target, tip string) bool {
	return revision.HoldsWork(ctx, h, filepath.Join(c.Dir, "holds"), target, tip)
}

// hasWorked reports whether the sandbox has made any commit, since one that has made none must not count as merged.
func (c *Host) hasWorked(ctx context.Context, r Repo, head string) bool {
	return c.Landed != "" || head != "" && !c.isSeeded(ctx, head) && head != cmp.Or(r.Origin, r.Base)
}

// TargetStamp differs from its last value when the target or the sandbox's branch has moved on the host. It runs no git.
func (c *Host) TargetStamp() string {
	return stamp(append(c.refFiles(), filesIn(c.CommonDir, git.Heads+c.Target, "packed-refs", "reftable/tables.list")...))
}

// SeemsMerged is a guess at IsMerged that needs no guest: it looks only at the commits that are on the host.
func (c *Host) SeemsMerged(ctx context.Context) bool {
	h, err := c.open(ctx, c.CommonDir)
	if err != nil || len(c.Repos) == 0 {
		return false
	}
	tips, _ := h.Refs(ctx, c.pins().Synced(0), c.remote().Prefix()) // without any, nothing is merged
	if branch, _ := h.Commit(ctx, git.Heads+c.Branch); branch != "" && c.isReleased() {
		tips = []git.Ref{{ID: branch}}
	}
	return slices.ContainsFunc(tips, func(tip git.Ref) bool {
		return c.hasWorked(ctx, c.Repos[0], tip.ID) && c.inTarget(ctx, h, tip.ID)
	})
}

// IsMerged reports whether the sandbox has made commits, the target has them all, and there is no other work.
// A check that fails says no.
func (c *Live) IsMerged(ctx context.Context) (worked bool) {
	if c.requireBranch(ctx) != nil || len(c.SurveyGit(ctx).Pending) > 0 {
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
			if !c.hasWorked(ctx, f.Repo, tip.ID) || tip.Name != c.branchOf(f.Repo) && c.isSeeded(ctx, tip.ID) {
				continue
			}
			worked = c.inTarget(ctx, h, tip.ID)
			if !worked {
				return false
			}
		}
	}
	return worked && err == nil
}
