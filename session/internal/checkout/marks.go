package checkout

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// treesAt returns the work tree that holds dir and those below it, each with its base. Without git there are none.
func (c *Live) treesAt(ctx context.Context, dir string) map[string]string {
	trees := map[string]string{}
	top, err := git.Inside(c.Guest, dir).Line(ctx, "rev-parse", "--show-toplevel")
	if err == nil && path.IsAbs(top) {
		trees[top] = ""
	}
	all, _ := c.repositories(ctx)
	for _, f := range all {
		if tree := c.dir(f.Repo); tree == top || backends.Within(tree, dir) {
			trees[tree] = f.Base
		}
	}
	return trees
}

// Mark returns where the work trees at dir stand, for CommitsSince, and the branch of the one that holds it.
func (c *Live) Mark(ctx context.Context, dir string) (marks map[string]string, branch string, err error) {
	marks = c.treesAt(ctx, dir)
	for tree := range marks {
		// One that git cannot read has no commits to tell apart.
		marks[tree], _ = git.Inside(c.Guest, tree).Commit(ctx, "HEAD")
	}
	branch, _ = c.BranchAt(ctx, dir) // none outside a repository
	return marks, branch, ctx.Err()
}

// BranchAt returns the branch of the work tree that holds dir, or "" if it is on none.
func (c *Live) BranchAt(ctx context.Context, dir string) (string, error) {
	branch, err := git.Inside(c.Guest, dir).Branch(ctx)
	if branch == c.InsideBranch && branch != "" {
		branch = c.Branch
	}
	return branch, err
}

// CommitsSince lists the commits that the work trees at dir have gained, oldest
// first. With narrow, one that lies above dir gives only those that touch it.
func (c *Live) CommitsSince(ctx context.Context, dir string, marks map[string]string, narrow bool) ([]protocol.Commit, error) {
	all, trees := []protocol.Commit{}, c.treesAt(ctx, dir)
	for _, tree := range slices.Sorted(maps.Keys(trees)) {
		// The base moves with an update, whose commits are not the sandbox's own, and with a merge, whose are.
		since := []string{cmp.Or(marks[tree], trees[tree])}
		if c.Landed == "" {
			since = append(since, trees[tree])
		}
		var paths []string
		if below, ok := strings.CutPrefix(dir, tree+"/"); ok && narrow {
			paths = []string{below}
		}
		f := found{Repo: Repo{Path: cmp.Or(strings.TrimPrefix(strings.TrimPrefix(tree, c.Workspace+"/"), c.Workspace), ".")}}
		commits, err := commitsSince(ctx, git.Inside(c.Guest, tree), f.label(), since, paths...)
		if err != nil && !errors.Is(err, git.ErrNotInside) {
			return nil, err
		}
		slices.Reverse(commits)
		all = append(all, commits...)
	}
	return all[max(0, len(all)-maxCommits):], ctx.Err()
}
