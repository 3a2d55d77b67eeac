package checkout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
)

// CheckUnsavedWork fetches the commits that belong on the host, and describes the work
// that exists only in the sandbox. A check that fails counts as work.
func (c *Live) CheckUnsavedWork(ctx context.Context) (unsaved []string) {
	if c.SharesUserTree() {
		return nil
	}
	c.Relied = nil
	_, err := c.fetch(ctx, false, func(f found) bool { return c.related(ctx, f) })
	all, findErr := c.repositories(ctx)
	errs := []error{cmp.Or(findErr, err)}
	for _, f := range all {
		more, err := c.unsavedIn(ctx, f, all)
		unsaved, errs = append(unsaved, more...), append(errs, err)
	}
	loose, err := c.looseFiles(ctx, all)
	if len(loose) > 0 {
		unsaved = append(unsaved, "files outside any repository: "+fileset.Summary(loose))
	}
	errs = append(errs, err, c.Save(c.State))
	if err := errors.Join(errs...); err != nil {
		unsaved = append(unsaved, Unchecked(err))
	}
	return unsaved
}

// Unchecked describes a check for work that failed, as an item of CheckUnsavedWork.
func Unchecked(err error) string {
	causes := slices.Compact(slices.Sorted(strings.SplitSeq(err.Error(), "\n")))
	return "perhaps work that could not be checked (" + strings.Join(causes, "; ") + ")"
}

func (c *Live) unsavedIn(ctx context.Context, f found, all []found) (unsaved []string, err error) {
	where := ""
	if f.Path != "." {
		where = " in " + f.Path
	}
	status, statusErr := c.uncommitted(ctx, f, all)
	if paths := status.Paths(); len(paths) > 0 {
		unsaved = append(unsaved, "uncommitted files"+where+": "+fileset.Summary(paths))
	}
	repo := c.inside(f.Repo)
	stash, stashErr := repo.Commit(ctx, "refs/stash")
	if stash != "" && !f.linked {
		unsaved = append(unsaved, "a stash"+where)
	}
	tips, _, err := c.tips(ctx, f)
	h, hostErr := c.destination(ctx, f)
	for _, tip := range tips {
		pushed, _ := repo.Refs(ctx, "--count=1", "--contains="+tip.ID, "refs/remotes/") // none, if that cannot be shown
		if len(pushed) > 0 || hostErr == nil && c.pins().IsSeeded(ctx, h, tip.ID) {
			continue
		}
		// A clone's own branch is safe, because removal copies it to the host. A released one may have been merged and deleted.
		own := tip.Name == c.branchOf(f.Repo)
		saved := tip.ID == f.Base || own && !c.followsBranch()
		if hostErr == nil {
			c.Relied = append(c.Relied, Reliance{h.Dir, tip.ID})
			saved = saved || hostrepo.OnBranch(ctx, h, tip.ID) || own && c.isReleased() && c.isMerged(ctx, h, tip.ID)
		}
		name := "the branch " + tip.Name
		if tip.Name == "detached" {
			name = "a detached HEAD"
		}
		if !saved {
			unsaved = append(unsaved, fmt.Sprintf("commits on %s%s (%.12s)", name, where, tip.ID))
		}
	}
	if c.HasWorktree() && hostErr == nil && !f.Submodule {
		head, _ := h.At(c.Repos[f.index].GitDir, "").Commit(ctx, "HEAD")
		judged := slices.ContainsFunc(tips, func(tip git.Ref) bool { return tip.ID == head })
		if head != "" && !judged && !hostrepo.OnBranch(ctx, h, head) {
			unsaved = append(unsaved, fmt.Sprintf("your own commits on the detached HEAD of its worktree (%.12s)", head))
		}
	}
	return unsaved, errors.Join(statusErr, stashErr, err)
}

// looseFiles lists what is at the top of the workspace and is not a repository.
func (c *Live) looseFiles(ctx context.Context, all []found) (names []string, err error) {
	if c.ComesFromProject() {
		return nil, nil
	}
	listing, err := c.Guest.List(ctx, c.Workspace)
	for _, entry := range listing.Entries {
		if !slices.ContainsFunc(all, func(f found) bool { return backends.Within(c.Workspace+"/"+entry.Name, c.dir(f.Repo)) }) {
			names = append(names, entry.Name)
		}
	}
	return names, err
}

// Reliance is a commit of the sandbox's that counted as safe when it was removed, because a repository on the host had it.
type Reliance struct {
	CommonDir string `json:"commonDir"`
	ID        string `json:"id"`
}

// NoLongerHas describes work that the host had at the removal and has lost since, or is "". A check that fails counts as such work.
func (c *Host) NoLongerHas(ctx context.Context) string {
	if c.SharesUserTree() {
		return ""
	}
	for _, r := range c.Repos {
		if r.CommonDir != "" && !fileset.Exists(r.CommonDir) {
			return "the repository " + r.CommonDir
		}
	}
	for _, relied := range c.Relied {
		h, err := c.open(ctx, relied.CommonDir)
		if err != nil {
			return Unchecked(err)
		}
		if !hostrepo.OnBranch(ctx, h, relied.ID) && !c.isMerged(ctx, h, relied.ID) {
			return fmt.Sprintf("the commit %.12s, which is on no branch any more", relied.ID)
		}
	}
	return ""
}

// inTarget reports whether the target or its upstream has the work up to a commit, by merge, squash, rebase or cherry-pick.
func (c *Host) inTarget(ctx context.Context, h *git.Host, tip string) bool {
	if c.Target == "" || c.Target == c.Branch {
		return false
	}
	return slices.ContainsFunc([]string{git.Heads + c.Target, c.Target + "@{upstream}"}, func(revision string) bool {
		target, _ := h.Commit(ctx, revision)
		return target != "" && hostrepo.HoldsWork(ctx, h, target, tip)
	})
}

// hasWorked reports whether the sandbox has made any commit, since one that has made none must not count as merged.
func (c *Host) hasWorked(ctx context.Context, h *git.Host, r Repo, head string) bool {
	// Where the branch is on the host, the base follows what the user merges by hand, and so may be at head.
	return c.Landed != "" || head != "" && !c.pins().IsSeeded(ctx, h, head) && (head != r.Base || c.followsBranch())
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
		return c.hasWorked(ctx, h, c.Repos[0], tip.ID) && c.inTarget(ctx, h, tip.ID)
	})
}

// IsMerged reports whether the sandbox has made commits, the target has them all, and there is no other work.
// A check that fails says no.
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
			if !c.hasWorked(ctx, h, f.Repo, tip.ID) || tip.Name != c.branchOf(f.Repo) && c.pins().IsSeeded(ctx, h, tip.ID) {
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
