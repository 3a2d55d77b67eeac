package checkout

import (
	"context"
	"iter"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
)

// moveBase makes commit the base of a repository, and the commits that it names those of its submodules.
func (c *Live) moveBase(ctx context.Context, f found, all []found, commit string) error {
	c.Repos = slices.Clone(c.Repos)
	if f.index >= 0 {
		c.Repos[f.index].Base = commit
	}
	for sub, id := range c.submodulesAt(ctx, f, all, commit) {
		c.Repos[sub.index].Base = id
	}
	return c.Save(c.State)
}

// submodulesAt yields the submodules of a commit, at any depth, with the commits that it names and they have.
func (c *Live) submodulesAt(ctx context.Context, f found, all []found, commit string) iter.Seq2[found, string] {
	return func(yield func(found, string) bool) {
		for _, sub := range all {
			name, below := strings.CutPrefix(c.TreeOf(sub.Repo), c.TreeOf(f.Repo)+"/")
			if !below || !sub.Submodule {
				continue
			}
			// This fails for a nested submodule, which the recursion below finds.
			id, err := c.inside(f.Repo).ID(ctx, "rev-parse", "--verify", commit+":"+name)
			if err != nil {
				continue
			}
			if has, _ := c.inside(sub.Repo).Has(ctx, []string{id}); len(has) == 0 {
				continue
			}
			if !yield(sub, id) {
				return
			}
			for inner, innerID := range c.submodulesAt(ctx, sub, all, id) {
				if !yield(inner, innerID) {
					return
				}
			}
		}
	}
}

// squashStands reports whether the target, at tip, still holds the last squash, while head builds on
// the commit that was squashed and has not merged the result. side is a repository that has head. It is false if git fails.
func (s State) squashStands(ctx context.Context, h *git.Host, tip string, side git.Repo, head string) bool {
	if s.Squashed == "" {
		return false
	}
	stands, _ := h.IsAncestor(ctx, s.Landed, tip)
	builds, _ := side.IsAncestor(ctx, s.Squashed, head)
	merged, _ := side.IsAncestor(ctx, s.Landed, head)
	return stands && builds && !merged
}

// BaseStamp differs from its last value whenever ReviseBase or ReviseHooks may have work. It runs no git.
func (c *Host) BaseStamp() string {
	return stamp(append(c.refFiles(), filesIn(c.CommonDir, "config", git.Heads+c.Target, "packed-refs", "reftable/tables.list")...))
}

// ReviseBase follows what the user did with plain git. The base goes back if a
// merge was undone, and forward if the branch was rebased on the target or merged with it.
func (c *Host) ReviseBase(ctx context.Context) error {
	i := slices.IndexFunc(c.Repos, func(r Repo) bool { return r.CommonDir == c.CommonDir && r.Base != "" })
	if i < 0 || c.Target == "" || c.Target == c.Branch || c.Landed == "" && !c.followsBranch() {
		return nil
	}
	// With no target, or none in common, the base stays.
	h, tip, err := c.branchTip(ctx, c.Target)
	if err != nil {
		return ctx.Err()
	}
	base := c.Repos[i].Base
	if c.Landed != "" {
		if stands, err := h.IsAncestor(ctx, c.Landed, tip); err == nil && !stands && !hostrepo.HoldsWork(ctx, h, tip, base) {
			if fork, err := h.ID(ctx, "merge-base", tip, base); err == nil {
				base, c.Landed, c.Squashed = fork, "", ""
			}
		}
	}
	if c.followsBranch() {
		if fork, err := h.ID(ctx, "merge-base", tip, c.pins().Synced(i)); err == nil && fork != base {
			if later, _ := h.IsAncestor(ctx, base, fork); later {
				base = fork
			}
		}
	}
	if base == c.Repos[i].Base || ctx.Err() != nil {
		return ctx.Err()
	}
	c.Repos = slices.Clone(c.Repos)
	c.Repos[i].Base = base
	return c.Save(c.State)
}
