package checkout

import (
	"context"
	"slices"

	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// mainBranches hold only what the user or the team has accepted.
var mainBranches = []string{"refs/remotes/origin/HEAD", git.Heads + "main", git.Heads + "master"}

// StartsAtUsersCommit reports whether a new sandbox's commit is in the history of what the user has checked out, of its upstream
// or of the main branch. Any other branch may hold an agent's work, or a stranger's.
func (c *Host) StartsAtUsersCommit(ctx context.Context) bool {
	return !c.IsSandboxTree(c.Tree) && c.startsWithin(ctx, append([]string{"HEAD", "HEAD@{upstream}"}, c.mainBranches()...))
}

// StartsOnMainBranch is StartsAtUsersCommit for the main branch alone.
func (c *Host) StartsOnMainBranch(ctx context.Context) bool {
	return c.startsWithin(ctx, c.mainBranches())
}

// mainBranches leaves out one that a sandbox has been given to work on.
func (c *Host) mainBranches() []string {
	return slices.DeleteFunc(slices.Clone(mainBranches), func(ref string) bool { return slices.Contains(c.Branches, ref) })
}

// startsWithin says no if a check fails.
func (c *Host) startsWithin(ctx context.Context, revisions []string) bool {
	h, err := c.open(ctx, c.CommonDir)
	if err != nil || len(c.Repos) == 0 {
		return false
	}
	here := h.At(project.At(c.Tree).GitDir, "")
	return slices.ContainsFunc(revisions, func(revision string) bool {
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
