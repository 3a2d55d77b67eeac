package checkout

import (
	"cmp"
	"context"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// findTarget opens the user's repository, and finds the target there.
func (r *Review) findTarget(ctx context.Context) {
	c := r.live
	r.main.host, r.noTarget = c.open(ctx, c.CommonDir)
	if r.noTarget != nil {
		return
	}
	if r.target != "" && r.target != c.Target {
		r.tip, r.noTarget = branchTip(ctx, r.main.host, r.target)
		if r.noTarget != nil && r.options.AnyCommit {
			if commit, _ := r.main.host.Commit(ctx, r.target); commit != "" {
				r.tip, r.noTarget = commit, nil
			}
		}
		return
	}
	r.tip, r.noTarget = c.targetTip(ctx, r.main.host)
	r.target = c.Target
}

// branchTip fails for anything but a branch. Unlike a revision, a listed ref cannot be main~1.
func branchTip(ctx context.Context, h *git.Host, branch string) (string, error) {
	refs, err := h.Refs(ctx, git.Heads+branch)
	if err != nil {
		return "", err
	}
	if len(refs) != 1 || refs[0].Name != git.Heads+branch {
		return "", protocol.Errorf(protocol.KindNotFound, "the host has no branch %q", branch)
	}
	return refs[0].ID, nil
}

// targetTip follows a target that has been renamed.
func (c *Host) targetTip(ctx context.Context, h *git.Host) (string, error) {
	if c.Target == "" {
		return "", protocol.Errorf(protocol.KindInvalidParams, "%s was created on a detached HEAD, so it has no target branch", c.Name).
			WithHint("merge takes one with --into")
	}
	tip, err := branchTip(ctx, h, c.Target)
	if !protocol.IsKind(err, protocol.KindNotFound) {
		return tip, err
	}
	if renamed := hostrepo.RenamedTo(ctx, h, c.Target); renamed != "" {
		c.Target = renamed
		if err := c.Save(c.State); err != nil {
			return "", err
		}
		return branchTip(ctx, h, renamed)
	}
	gone := protocol.Errorf(protocol.KindNotFound, "the host has no branch %q, which is the target of %s", c.Target, c.Name)
	if current, _ := h.At(project.At(c.Tree).GitDir, "").Branch(ctx); current != "" && current != c.Target {
		return "", gone.WithHint("`berth merge %s --into %s` makes that the target", c.Name, shellWords(current)).
			WithActions(protocol.ChangesMerge.Action("Merge into "+current, protocol.MergeParams{Sandbox: c.ref(), Into: current}))
	}
	return "", gone.WithHint("make it again, or give merge another with --into")
}

// mainTarget returns the commit that the project's repository is measured against.
func (r *Review) mainTarget(ctx context.Context, state review.State) string {
	c := r.live
	// What a shared sandbox commits to the target has landed unseen. So it is shown until a merge says that it has been reviewed.
	r.onTarget = c.SharesUserTree() && r.target == state.Branch && (r.target == c.Target || r.noTarget == nil)
	if !r.onTarget {
		return cmp.Or(r.tip, r.main.Base)
	}
	inside := c.inside(r.main.Repo)
	if r.main.Base == "" || r.main.Base == state.Head || state.Head == "" {
		return r.main.Base
	}
	reviewed, _ := inside.MergeBase(ctx, r.main.Base, state.Head) // without one, all is new
	return pulledSince(ctx, inside, reviewed, state.Head, "@{upstream}")
}

// pulledSince returns the last commit that head has from a remote's branch, if that comes after base, and else base.
func pulledSince(ctx context.Context, repo git.Repo, base, head, remote string) string {
	if base == "" || head == "" || base == head {
		return base
	}
	// Each of these fails where there is no such branch.
	pulled, _ := repo.MergeBase(ctx, remote, head)
	if later, _ := repo.IsAncestor(ctx, base, cmp.Or(pulled, base)); later && pulled != "" {
		return pulled
	}
	return base
}
