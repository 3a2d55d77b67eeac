package checkout

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
)

// PlanFork gives a new sandbox the repositories and the target of another, with a place and a branch of its own.
// bases are those of the repositories at the fork's checkpoint, which lacks any later one. wanted is that branch, or "" for the
// usual one. worktree is its place, if it has one. It changes nothing.
func (c *Host) PlanFork(ctx context.Context, source State, bases []string, wanted, worktree string) error {
	c.State = source
	c.HostEnv, c.Remote, c.Populated, c.Pooled = git.Essentials(c.Caller.Env), "berth-"+c.Name, time.Now(), true
	c.BranchReleased, c.Kept, c.Relied, c.Parked = false, git.Ref{}, nil, nil
	c.Umask, c.Landed, c.Landings, c.Pushed, c.Operation, c.Discarded = c.Caller.Umask, "", nil, nil, nil, false
	c.LandedAt, c.Repos, c.Tasks = time.Time{}, slices.Clone(c.Repos), slices.Clone(c.Tasks)
	for i, t := range c.Tasks {
		c.Tasks[i].Work, c.Tasks[i].Repos = Work{Task: t.Task, Required: t.Required}, slices.Clone(t.Repos)
		for j := range t.Repos {
			c.Tasks[i].Repos[j].Applied = ""
		}
	}
	if c.HasWorktree() {
		c.HostPath, c.Workspace = worktree, worktree
	}
	for i := range c.Repos {
		r := &c.Repos[i]
		r.Applied = ""
		if i < len(bases) {
			r.Base = bases[i]
		}
		if c.HasWorktree() {
			r.GitDir = c.entryFor(r.CommonDir, i)
		}
	}
	if !c.HasOwnBranch() {
		return nil
	}
	h, err := c.open(ctx, c.CommonDir)
	if err != nil {
		return err
	}
	c.OwnBranch = true
	c.Branch, err = hostrepo.FreeBranch(ctx, h, cmp.Or(wanted, "berth/"+c.Name))
	return err
}

// AttachFork does the host's part of a fork, whose files will come from a checkpoint. private is as for Reattach.
func (c *Host) AttachFork(ctx context.Context, source *Host, private []string) error {
	source.allSeeds(ctx)
	for i, theirs := range source.OwnPools() {
		if !theirs.Exists() {
			continue
		}
		if err := errors.Join(c.pool(i).Fill(theirs.AsSource()), c.pool(i).AddSeeds(theirs.Seeds()...)); err != nil {
			return err
		}
	}
	if c.HasWorktree() {
		if err := c.makeEmptyWorktree(private); err != nil {
			return err
		}
	}
	return c.rejoinHost(ctx)
}

// TakeOwnBranch renames the branch that a fork has been given inside. Without git, or in the middle of a rebase, that keeps its name.
func (c *Live) TakeOwnBranch(ctx context.Context) {
	if c.HasOwnBranch() && c.inside(c.Repos[0]).Run(ctx, "branch", "--move", "--", c.InsideBranch, c.Branch) == nil {
		c.InsideBranch = c.Branch
		// With its source's upstream, a push would go to the source's branch.
		_ = c.inside(c.Repos[0]).Run(ctx, "branch", "--unset-upstream", "--", c.Branch) // most have none
	}
}

// RefreshIndexes has git look at files that were all written anew, so that its next commands need not.
func (c *Live) RefreshIndexes(ctx context.Context) {
	for _, r := range c.Repos {
		_ = c.inside(r).Run(ctx, "update-index", "-q", "--unmerged", "--refresh") // this only saves time
	}
}
