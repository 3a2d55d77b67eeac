package checkout

import (
	"cmp"
	"context"
	"errors"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
)

// A released branch belongs to the user, who may check it out anywhere and change it. Sync then keeps two pairs
// of refs in step: the sandbox's branch with the host's, and with the detached HEAD of its host worktree, if it has one.

func (s State) isReleased() bool { return s.BranchReleased && s.HasOwnBranch() }

// ReleaseBranch puts the sandbox's branch on the host, under the name Branch, for the user to check out anywhere.
// From then on the sandbox follows it. It can be repeated, and does nothing for a checkout without a branch of its own.
func (c *Live) ReleaseBranch(ctx context.Context) error {
	if !c.HasOwnBranch() {
		return nil
	}
	h, err := c.open(ctx, c.CommonDir)
	if err != nil {
		return err
	}
	// A sandbox that has had its branch all along keeps it, even if others work on it too.
	c.BranchReleased = true
	c.Branches = slices.DeleteFunc(slices.Clone(c.Branches), func(ref string) bool { return ref == git.Heads+c.Branch })
	if _, err := c.claimReleasedBranch(ctx, h); err != nil {
		return err
	}
	if err := c.Save(c.State); err != nil {
		return err
	}
	if c.HasWorktree() {
		if err := detachHead(ctx, h.At(c.Repos[0].entry(), ""), c.Branch); err != nil {
			return err
		}
	}
	return c.syncAndWarn(ctx, false)
}

func detachHead(ctx context.Context, worktree git.Repo, from string) error {
	if branch, err := worktree.Branch(ctx); branch != from {
		return err
	}
	return worktree.Run(ctx, "update-ref", "--no-deref", "HEAD", git.Heads+from)
}

// claimReleasedBranch chooses the host's branch to follow, and sets the markers that Sync starts from.
// It returns the commit that a worktree's files are at.
func (c *Host) claimReleasedBranch(ctx context.Context, h *git.Host) (head string, err error) {
	last, err := h.Commit(ctx, c.pins().Synced(0))
	if err != nil {
		return "", err
	}
	// An earlier removal may have made a branch for a clone.
	if last == "" && c.Kept.ID != "" {
		last, c.Branch, c.OwnBranch = c.Kept.ID, strings.TrimPrefix(c.Kept.Name, git.Heads), true
		if err := c.Save(c.State); err != nil {
			return "", err
		}
		if err := setRef(ctx, h.Repo, c.pins().Synced(0), last); err != nil {
			return "", err
		}
	}
	if err := c.claimBranch(ctx, h, last); err != nil || !c.HasWorktree() {
		return "", err
	}
	head, err = h.Commit(ctx, c.pins().SyncedHead())
	if head != "" || err != nil {
		return head, err
	}
	return last, setRef(ctx, h.Repo, c.pins().SyncedHead(), last)
}

// worktreeIsElsewhere reports whether the user has taken the detached worktree to another branch or to an
// existing commit, or is rebasing there. Following that would take commits off the released branch.
func (c *Host) worktreeIsElsewhere(ctx context.Context, h *git.Host) bool {
	gitDir := c.Repos[0].entry()
	worktree := h.At(gitDir, "")
	branch, err := worktree.Branch(ctx)
	if err != nil || branch != "" {
		return branch != c.Branch
	}
	if fileset.Exists(filepath.Join(gitDir, "rebase-merge")) || fileset.Exists(filepath.Join(gitDir, "rebase-apply")) {
		return true
	}
	tips, err := worktree.Output(ctx, "rev-parse", "--revs-only", "HEAD", c.pins().SyncedHead(), git.Heads+c.Branch)
	ids := strings.Fields(tips)
	return err != nil || len(ids) > 0 && !slices.Contains(ids[1:], ids[0]) && hostrepo.OnBranch(ctx, h, ids[0])
}

// followBranch brings the sandbox to a released branch. conflict says why its HEAD does not hold that branch, if it does not.
func (c *Live) followBranch(ctx context.Context) (conflict, err error) {
	if !c.isReleased() {
		return nil, nil
	}
	s := syncer{Live: c}
	if err := s.syncAll(ctx); err != nil || s.conflict != nil {
		return s.conflict, err
	}
	missing, err := c.inside(c.Repos[0]).Output(ctx, "rev-list", "-1", "--ignore-missing", git.Heads+c.InsideBranch, "^HEAD", "--")
	if err != nil {
		return nil, err
	}
	if missing != "" {
		return protocol.Errorf(protocol.KindConflict, "%s has left the branch %s, and does not hold all its commits", c.Name, c.Branch).
			WithHint("go back with `berth exec %s -- git switch %s`, or merge that branch there", c.Name, c.InsideBranch), nil
	}
	taken, err := c.continuedElsewhere(ctx)
	if taken != "" {
		conflict = protocol.Errorf(protocol.KindConflict,
			"the work of %s has been changed on your branch %s, which it does not follow", c.Name, taken).
			WithHint("take that with `git merge %s`, or delete that branch to take the work as the sandbox has it", taken)
	}
	return conflict, err
}

// continuedElsewhere finds a branch on which the user has gone on with work that the released branch does not hold.
// That is so if they copied and deleted the released branch, or checked out one that the agent made for itself.
func (c *Live) continuedElsewhere(ctx context.Context) (branch string, err error) {
	h, err := c.open(ctx, c.CommonDir)
	if err != nil {
		return "", err
	}
	inside := c.inside(c.Repos[0])
	head, err := inside.Commit(ctx, "HEAD")
	if released, _ := h.Commit(ctx, git.Heads+c.Branch); err != nil || head == "" || released == head || head == c.Repos[0].Base {
		return "", err
	}
	if landed, _ := h.IsAncestor(ctx, head, git.Heads+c.Target); landed {
		return "", nil
	}
	refs, _ := h.Refs(ctx, "--contains="+head, git.Heads) // none, if the host does not have that commit
	// An amended copy of the agent's branch does not contain its commit, but git has noted where that copy came from.
	if name, _ := inside.Branch(ctx); name != "" && h.Config.Get("branch."+name+".remote") == c.Remote {
		copies, _ := h.Refs(ctx, git.Heads+name)
		for _, ref := range copies {
			if behind, _ := h.IsAncestor(ctx, ref.ID, head); !behind {
				refs = append(refs, ref)
			}
		}
	}
	for _, ref := range refs {
		if ref.ID != head && ref.Name != git.Heads+c.Branch && !slices.Contains(c.Branches, ref.Name) {
			return strings.TrimPrefix(ref.Name, git.Heads), nil
		}
	}
	return "", nil
}

// requireBranch is followBranch for a step that must not go on with anything but the released branch.
func (c *Live) requireBranch(ctx context.Context) error {
	conflict, err := c.followBranch(ctx)
	return cmp.Or(err, conflict)
}

// moveFiles brings the sandbox's index and files to the host's commit. If that would
// overwrite anything uncommitted, it changes nothing and returns a conflict.
func (s *syncer) moveFiles(ctx context.Context, p refPair) error {
	inside := s.inside(p.repo)
	if branch, err := inside.Branch(ctx); branch != s.InsideBranch {
		return err
	}
	differences, err := p.host.Differences(ctx, p.theirs, p.ours)
	if err != nil {
		return err
	}
	blocked := func(cause string) error {
		return protocol.Errorf(protocol.KindConflict, "%s cannot follow the branch %s, because uncommitted files are in the way (%s)",
			s.Name, s.Branch, cause).WithHint("move them away, or stash them with `berth exec %s -- git stash -u`", s.Name)
	}
	untracked, err := untrackedAt(ctx, s.tree(p.repo), differences)
	if err != nil {
		return err
	}
	if len(untracked) > 0 {
		return blocked(fileset.Summary(untracked))
	}
	if _, err := s.BeforeOverwrite(ctx, s.Live, "following "+s.Branch); err != nil {
		return err
	}
	// Git takes a file whose time has changed for a changed one until the index is refreshed.
	if err := inside.Run(ctx, "update-index", "-q", "--unmerged", "--refresh"); err != nil {
		return err
	}
	err = inside.Run(ctx, "read-tree", "-m", "-u", "--no-recurse-submodules", p.theirs, p.ours)
	if errors.As(err, new(*git.Failure)) && !isLocked(err) {
		return blocked(err.Error())
	}
	if err == nil {
		s.moveSubmodules(ctx, differences)
	}
	return err
}

// untrackedAt lists the untracked files that new files would replace. Git itself overwrites those that are ignored.
func untrackedAt(ctx context.Context, tree review.Tree, differences []git.Difference) ([]string, error) {
	var taken []string
	for _, d := range differences {
		for name := d.Path; name != "." && !d.Old.Exists(); name = path.Dir(name) {
			if info, err := tree.Guest.Stat(ctx, path.Join(tree.Dir, name)); err == nil {
				if name == d.Path || info.Type != protocol.FileDirectory {
					taken = append(taken, name)
				}
				break
			}
		}
	}
	if len(taken) == 0 {
		return nil, ctx.Err()
	}
	return tree.Git().Literal().Fields(ctx, append([]string{"ls-files", "-z", "--others", "--"}, taken...)...)
}

// moveSubmodules checks out the commits that the branch now names. One that stays behind shows as an uncommitted change.
func (s *syncer) moveSubmodules(ctx context.Context, differences []git.Difference) {
	for _, r := range s.Repos[1:] {
		i := slices.IndexFunc(differences, func(d git.Difference) bool { return d.Path == r.Path && d.New.Mode == git.ModeGitlink })
		if i < 0 {
			continue
		}
		head, err := s.inside(r).Commit(ctx, "HEAD")
		if head == differences[i].Old.ID {
			err = s.inside(r).Run(ctx, "checkout", "--quiet", "--detach", "--no-overwrite-ignore", differences[i].New.ID)
		}
		if err != nil {
			s.note("the submodule %s of %s is not at the commit that %s names: %v", r.Path, s.Name, s.Branch, err)
		}
	}
}
