package checkout

import (
	"context"
	"slices"

	"github.com/berth/berth/session/internal/project"
)

// StartsAtUsersCommit reports whether a new sandbox's commit is in the history of what the user has checked out, of its upstream
// or of the remote's main branch. Any other branch may hold an agent's work, or a stranger's. A check that fails says no.
func (c *Host) StartsAtUsersCommit(ctx context.Context) bool {
	h, err := c.open(ctx, c.CommonDir)
	if err != nil || len(c.Repos) == 0 || c.IsSandboxTree(c.Tree) {
		return false
	}
	here := h.At(project.At(c.Tree).GitDir, "")
	return slices.ContainsFunc([]string{"HEAD", "HEAD@{upstream}", "refs/remotes/origin/HEAD"}, func(revision string) bool {
		holds, _ := here.IsAncestor(ctx, c.Repos[0].Base, revision)
		return holds
	})
}

// StartsAfter reports whether the sandbox's first commit has another in its history. A check that fails says no.
func (c *Host) StartsAfter(ctx context.Context, commit string) bool {
	h, err := c.open(ctx, c.CommonDir)
	if err != nil || len(c.Repos) == 0 {
		return false
	}
	holds, _ := h.IsAncestor(ctx, commit, c.Repos[0].Base)
	return holds
}

// HasConflicts reports whether git inside has unmerged files. A check that fails says no.
func (c *Live) HasConflicts(ctx context.Context) bool {
	if len(c.Repos) == 0 {
		return false
	}
	unmerged, _ := c.inside(c.Repos[0]).Fields(ctx, "ls-files", "-z", "--unmerged")
	return len(unmerged) > 0
}
