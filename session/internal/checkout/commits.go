package checkout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/review"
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
		if tree := c.TreeOf(f.Repo); tree == top || backends.Within(tree, dir) {
			trees[tree] = f.Base
		}
	}
	return trees
}

// Mark returns where the work trees at dir stand, for CommitsSince, and the branch of the one that holds it.
func (c *Live) Mark(ctx context.Context, dir string) (marks map[string]string, branch string, err error) {
	marks = c.treesAt(ctx, dir)
	for tree := range marks {
		// A work tree that git cannot read gets no mark.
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
// first. With narrow, a work tree that lies above dir gives only the commits that touch dir.
func (c *Live) CommitsSince(ctx context.Context, dir string, marks map[string]string, narrow bool) ([]protocol.Commit, error) {
	all, trees := []protocol.Commit{}, c.treesAt(ctx, dir)
	for _, tree := range slices.Sorted(maps.Keys(trees)) {
		// The seeds include what an update has brought, which is not the sandbox's.
		since := append([]string{cmp.Or(marks[tree], trees[tree])}, c.allSeeds(ctx)...)
		var paths []string
		if below, ok := strings.CutPrefix(dir, tree+"/"); ok && narrow {
			paths = []string{below}
		}
		f := found{Repo: Repo{Path: cmp.Or(strings.TrimPrefix(strings.TrimPrefix(tree, c.Workspace+"/"), c.Workspace), ".")}}
		commits, err := review.CommitsSince(ctx, git.Inside(c.Guest, tree), []string{"HEAD"}, since, paths...)
		if err != nil && !errors.Is(err, git.ErrNotInside) {
			return nil, err
		}
		slices.Reverse(commits)
		all = append(all, f.labelled(commits)...)
	}
	return all[max(0, len(all)-review.MaxCommits):], ctx.Err()
}

// DroppedCommits lists the commits that HEAD had at from and has no longer, not even as copies.
// If git has pruned them since, all that is known is the id of the last.
func (c *Live) DroppedCommits(ctx context.Context, from string) ([]protocol.Commit, error) {
	if from == "" || len(c.Repos) == 0 {
		return nil, nil
	}
	repo := c.inside(c.Repos[0])
	if has, _ := repo.Has(ctx, []string{from}); len(has) == 0 {
		return []protocol.Commit{{SHA: from, Subject: "and perhaps earlier ones"}}, ctx.Err()
	}
	return review.Commits(ctx, repo, "--cherry-pick", "--left-only", from+"...HEAD", "--")
}

// CommitsLeftOn lists the sandbox's own commits that a branch has and the HEAD in dir lacks.
func (c *Live) CommitsLeftOn(ctx context.Context, dir, branch string) ([]protocol.Commit, error) {
	return review.CommitsSince(ctx, git.Inside(c.Guest, dir), []string{git.Heads + branch}, append([]string{"HEAD"}, c.allSeeds(ctx)...))
}

// CommitsAfter names the commits that HEAD has and another commit lacks. It is "" if git cannot tell.
func (c *Live) CommitsAfter(ctx context.Context, commit string) string {
	repo := c.inside(c.Repos[0])
	if has, _ := repo.Has(ctx, []string{commit}); len(has) == 0 {
		return ""
	}
	commits, _ := review.CommitsSince(ctx, repo, []string{"HEAD"}, []string{commit})
	return DescribeCommits(commits)
}

// DescribeCommits names the first few.
func DescribeCommits(commits []protocol.Commit) string {
	var names []string
	for _, commit := range commits {
		names = append(names, fmt.Sprintf("%.12s %s", commit.SHA, commit.Subject))
	}
	return fileset.Summary(names)
}

// WorkInHistory returns the objects that the sandbox's refs have added to the history that it was given, in a map that is never nil.
// lost describes the commits of earlier tips of the main repository to which no ref leads any more.
func (c *Live) WorkInHistory(ctx context.Context, earlier []string) (objects map[string]bool, lost []string, err error) {
	objects = map[string]bool{}
	if c.SharesUserTree() || len(c.Repos) == 0 {
		return objects, nil, nil
	}
	seeds := ""
	for _, seed := range c.allSeeds(ctx) {
		seeds += "^" + seed + "\n"
	}
	for _, r := range c.Repos {
		repo := c.inside(r).WithInput(seeds)
		ids, err := repo.Output(ctx, "rev-list", "--ignore-missing", "--objects", "--no-object-names", "--all", "--stdin")
		if err != nil {
			return objects, nil, err
		}
		for id := range strings.FieldsSeq(ids) {
			objects[id] = true
		}
	}
	earlier = slices.DeleteFunc(slices.Clone(earlier), func(id string) bool { return !git.IsID(id) })
	repo := c.inside(c.Repos[0]).WithInput(seeds + c.replacedBySigned() + strings.Join(earlier, "\n") + "\n")
	commit, err := repo.Line(ctx, "rev-list", "-1", "--ignore-missing", "--stdin", "--not", "--all")
	if commit != "" {
		lost = []string{fmt.Sprintf("the commit %.12s", commit)}
	}
	return objects, lost, err
}
