package checkout

import (
	"context"
	"errors"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// updateGrace is how long a cancelled update may go on.
const updateGrace = 3 * time.Second

// Update brings the target's new commits into the sandbox. Conflicts are left there, to be solved by whoever works in it.
func (c *Live) Update(ctx context.Context, rebase bool) (protocol.UpdateResult, error) {
	result := protocol.UpdateResult{From: c.Target, Conflicts: []string{}}
	f, all, err := c.mainRepo(ctx)
	if err != nil {
		return result, err
	}
	repo := c.inside(f.Repo)
	if err := c.refuseConflicts(ctx, f, "%s still has conflicts to solve: %s"); err != nil {
		return result, err
	}
	h, tip, err := c.branchTip(ctx, c.Target)
	if err == nil {
		err = c.sendTarget(ctx, h, f, tip)
	}
	if err != nil {
		return result, err
	}
	args, err := c.updateCommand(ctx, h, repo, tip, rebase)
	if err != nil {
		return result, err
	}
	if err := c.BeforeOverwrite(ctx, c, "update from "+c.Target); err != nil {
		return result, err
	}
	// A merge that is nearly done should finish, but a hook may never end.
	graceful, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(updateGrace, cancel) })()
	// GIT_DIR is not set here, because hooks and git's commands in submodules would inherit it.
	updateErr := git.Inside(c.Guest, c.TreeOf(f.Repo)).Run(graceful, args...)
	conflicts, err := c.tree(f.Repo).Unmerged(ctx)
	if len(conflicts) == 0 {
		err = errors.Join(updateErr, err)
	}
	if err != nil {
		return result, err
	}
	for _, name := range conflicts {
		result.Conflicts = append(result.Conflicts, f.shown(name))
	}
	result.SHA = tip
	return result, c.moveBase(ctx, f, all, tip)
}

func (s State) updateCommand(ctx context.Context, h *git.Host, repo git.Repo, tip string, rebase bool) (args []string, err error) {
	message, squashed := "Merge branch '"+s.Target+"'", s.squashStands(ctx, h, tip, repo, "HEAD")
	switch {
	case rebase && squashed:
		return []string{"rebase", "--quiet", "--autostash", "--onto", tip, s.Squashed}, nil
	case rebase:
		return []string{"rebase", "--quiet", "--autostash", tip}, nil
	case squashed:
		// This commit says what history does not: that the target has the work up to there.
		tip, err = repo.NewCommit(ctx, tip+"^{tree}", message, s.Squashed, tip)
	}
	return []string{"merge", "--quiet", "--autostash", "--ff", "--no-edit", "-m", message, tip}, err
}

// sendTarget gives the sandbox a commit of the target, and moves its own copy of that branch unless it works on it.
func (c *Live) sendTarget(ctx context.Context, h *git.Host, f found, tip string) error {
	if c.SharesUserTree() {
		return nil
	}
	if err := c.send(ctx, h, f.Repo, tip); err != nil {
		return err
	}
	if err := c.addSeed(ctx, max(f.index, 0), tip); err != nil {
		return err
	}
	repo := c.inside(f.Repo)
	if current, err := repo.Branch(ctx); err != nil || current == c.Target {
		return err
	}
	old, err := repo.Commit(ctx, git.Heads+c.Target)
	behind := old == ""
	if !behind {
		behind, err = repo.IsAncestor(ctx, old, tip)
	}
	if err != nil || !behind {
		return err
	}
	return repo.UpdateRefs(ctx, "update", git.Move(git.Heads+c.Target, old, tip))
}
