package checkout

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/git"
)

// CheckUnsavedWork fetches the commits that belong on the host, and describes the work that
// will be only in what is set aside. A check that fails counts as work.
func (c *Live) CheckUnsavedWork(ctx context.Context) (lacks []string) {
	if c.SharesUserTree() {
		return nil
	}
	c.Relied = nil
	_, err := c.fetch(ctx, false, func(f found) bool { return c.related(ctx, f) })
	all, findErr := c.repositories(ctx)
	if findErr != nil {
		err = findErr
	}
	for _, f := range all {
		more, repoErr := c.unsavedIn(ctx, f, all)
		lacks, err = append(lacks, more...), errors.Join(err, repoErr)
	}
	if !c.ComesFromProject() {
		loose, looseErr := c.looseFiles(ctx, all)
		if err = errors.Join(err, looseErr); len(loose) > 0 {
			lacks = append(lacks, "files outside any repository: "+some(loose))
		}
	}
	if err = errors.Join(err, c.Save(c.State)); err != nil {
		lacks = append(lacks, Unchecked(err))
	}
	return lacks
}

// Unchecked describes work that may be there, for want of a look.
func Unchecked(err error) string {
	return "perhaps work that could not be checked (" + strings.Join(slices.Compact(slices.Sorted(strings.SplitSeq(err.Error(), "\n"))), "; ") + ")"
}

func (c *Live) unsavedIn(ctx context.Context, f found, all []found) (lacks []string, err error) {
	where := ""
	if f.Path != "." {
		where = " in " + f.Path
	}
	dirt, dirtErr := c.uncommitted(ctx, f, all)
	if paths := dirt.Paths(); len(paths) > 0 {
		lacks = append(lacks, "uncommitted files"+where+": "+some(paths))
	}
	repo := c.inside(f.Repo)
	stash, stashErr := repo.Commit(ctx, "refs/stash")
	if stash != "" && !f.linked {
		lacks = append(lacks, "a stash"+where)
	}
	tips, _, err := c.tips(ctx, f)
	h, hostErr := c.destination(ctx, f)
	for _, tip := range tips {
		pushed, _ := repo.Refs(ctx, "--count=1", "--contains="+tip.ID, "refs/remotes/") // none, if that cannot be shown
		if len(pushed) == 0 && hostErr == nil && !c.isSeeded(ctx, h, tip.ID) {
			c.Relied = append(c.Relied, Reliance{h.Dir, tip.ID})
		}
		// The sandbox's own branch is kept on the host, unless it has gone another way there.
		own := tip.Name == c.branchOf(f.Repo)
		if own && (!c.followsBranch() || hostErr == nil && c.isReleased() && c.isMerged(ctx, h, tip.ID)) {
			continue
		}
		if len(pushed) == 0 && tip.ID != f.Base && (hostErr != nil || !onHostBranch(ctx, h, tip.ID) && !c.isSeeded(ctx, h, tip.ID)) {
			name := "the branch " + tip.Name
			if tip.Name == "detached" {
				name = "a detached HEAD"
			}
			lacks = append(lacks, fmt.Sprintf("commits on %s%s (%.12s)", name, where, tip.ID))
		}
	}
	if c.HasWorktree() && hostErr == nil && !f.Submodule {
		head, _ := h.At(c.Repos[f.index].GitDir, "").Commit(ctx, "HEAD")
		judged := slices.ContainsFunc(tips, func(tip git.Ref) bool { return tip.ID == head })
		if head != "" && !judged && !onHostBranch(ctx, h, head) {
			lacks = append(lacks, fmt.Sprintf("your own commits on the detached HEAD of its worktree (%.12s)", head))
		}
	}
	return lacks, errors.Join(dirtErr, stashErr, err)
}

// The two below are false where git fails, as for a commit that the host does not have.

func onHostBranch(ctx context.Context, h *git.Host, id string) bool {
	holders, _ := h.Refs(ctx, "--count=1", "--contains="+id, git.Heads)
	return len(holders) > 0
}

func (c *Host) isSeeded(ctx context.Context, h *git.Host, id string) bool {
	pin, _ := h.Commit(ctx, c.pinPrefix()+"lent-"+id)
	return pin != ""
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
