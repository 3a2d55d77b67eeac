package checkout

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
)

// updateGrace is how long a cancelled update may go on.
const updateGrace = 3 * time.Second

// updater is one update.
type updater struct {
	*Review
	result protocol.UpdateResult
}

// Update brings the target's new commits into the sandbox. Conflicts are left there, to be solved by whoever works in it.
// It first finishes an operation whose conflicts have been solved, or only leaves that if it is to abort.
func (c *Live) Update(ctx context.Context, params protocol.UpdateParams) (result protocol.UpdateResult, err error) {
	u := &updater{result: protocol.UpdateResult{From: c.Target, Conflicts: []string{}}}
	if params.Abort && params.Rebase {
		return u.result, protocol.Errorf(protocol.KindInvalidParams, "an update can rebase or abort, not both")
	}
	if u.Review, err = c.Review(ctx, ReviewOptions{}); err != nil {
		return u.result, err
	}
	u.result.From = c.Target
	i := slices.IndexFunc(u.parts, func(p *part) bool { return p.State.Operation != "" })
	switch {
	case params.Abort && i < 0:
		return u.result, protocol.Errorf(protocol.KindNotFound, "%s is not in the middle of anything that could be aborted", c.Name)
	case params.Abort:
		err = u.abort(ctx, u.parts[i])
		return u.result, err
	case i >= 0:
		if err := u.finish(ctx, u.parts[i]); err != nil || len(u.result.Conflicts) > 0 {
			return u.result, err
		}
	}
	err = u.update(ctx, params.Rebase)
	return u.result, err
}

// runGit runs a command that changes the sandbox's files, after a checkpoint, and then reviews the sandbox again.
// Conflicts are a result, and not an error.
func (u *updater) runGit(ctx context.Context, p *part, what string, run func(context.Context, git.Repo) error) error {
	c := u.live
	undo, err := c.BeforeOverwrite(ctx, c, what)
	if err != nil {
		return err
	}
	u.result.Undo = cmp.Or(u.result.Undo, undo)
	// A command that is nearly done should finish, but a hook may never end.
	graceful, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(updateGrace, cancel) })()
	runErr := run(graceful, c.tree(p.Repo).Porcelain())
	again, err := c.Review(ctx, ReviewOptions{})
	if err != nil {
		return errors.Join(runErr, err)
	}
	u.Review = again
	for _, p := range u.parts {
		for _, unmerged := range p.State.Unmerged {
			u.result.Conflicts = append(u.result.Conflicts, p.shown(unmerged.Path))
		}
	}
	if len(u.result.Conflicts) > 0 && u.result.Aborted == "" {
		return nil
	}
	return runErr
}

func (u *updater) abort(ctx context.Context, p *part) error {
	kind, began := p.State.Operation, u.live.Updating
	u.result.Aborted = kind
	return u.runGit(ctx, p, "abort the "+kind, func(ctx context.Context, repo git.Repo) error {
		// Git refuses to drop edits to the operation's own files, unless they are staged. Other files keep theirs.
		own, err := repo.Fields(ctx, "diff-index", "--cached", "--name-only", "-z", "HEAD", "--")
		if err != nil {
			return err
		}
		slices.Sort(own)
		edited := git.Status{Changed: own, Deleted: slices.DeleteFunc(slices.Clone(p.State.Deleted), func(name string) bool {
			_, isOwn := slices.BinarySearch(own, name)
			return !isOwn
		})}
		if err := stageTracked(ctx, repo.WithEnv(review.ReadOnly+"=1"), edited); err != nil {
			return err
		}
		switch {
		case kind == "bisect":
			return repo.Run(ctx, "bisect", "reset")
		case kind != review.Stash:
			return repo.Run(ctx, kind, "--abort")
		case began == "" || !hasAutostash(ctx, repo):
			return repo.Run(ctx, "reset", "--quiet", "--merge") // the stash is still there
		}
		return repo.Script(ctx, `git reset --quiet --hard "$1"; git stash pop --quiet --index`, began)
	})
}

func stageTracked(ctx context.Context, repo git.Repo, status git.Status) error {
	status.Untracked = nil
	return review.Stage(ctx, repo, review.Dirty{Names: status.ToAdd(), Removed: status.Deleted})
}

func hasAutostash(ctx context.Context, repo git.Repo) bool {
	subject, _ := repo.Line(ctx, "stash", "list", "-1", "--format=%gs") // there may be none
	return subject == "autostash"
}

// dropAutostash drops the uncommitted work that an update had put aside, once its conflicts have been solved.
func (c *Live) dropAutostash(ctx context.Context, tree review.Tree) error {
	if c.Updating == "" || !hasAutostash(ctx, tree.Porcelain()) {
		return nil
	}
	return tree.Porcelain().Run(ctx, "stash", "drop", "--quiet")
}

func (u *updater) finish(ctx context.Context, p *part) error {
	unsolved, err := p.Unsolved(ctx)
	if err != nil {
		return err
	}
	kind := p.State.Operation
	if len(unsolved) > 0 || kind == "bisect" {
		return u.errOperation(p, unsolved)
	}
	u.result.SHA = u.tip
	return u.runGit(ctx, p, "finish the "+kind, func(ctx context.Context, repo git.Repo) error {
		if kind == review.Stash {
			if err := repo.Run(ctx, "reset", "--quiet"); err != nil {
				return err
			}
			return u.live.dropAutostash(ctx, u.live.tree(p.Repo))
		}
		if err := stageTracked(ctx, repo, p.State.Status); err != nil {
			return err
		}
		return repo.Run(ctx, kind, "--continue")
	})
}

func (u *updater) update(ctx context.Context, rebase bool) error {
	c, p := u.live, u.main
	if err := errors.Join(u.astray, u.noTarget); err != nil {
		return err
	}
	if p.State.Operation != "" {
		return u.errOperation(p, nil)
	}
	u.result.SHA = u.tip
	if u.onTarget {
		return nil
	}
	if err := c.checkUntracked(ctx, c.Hide, u.tip); err != nil {
		return err
	}
	if err := c.sendTarget(ctx, p.host, p.found, u.tip); err != nil {
		return err
	}
	// While there are conflicts the submodules wait, so that an abort finds them as they were.
	defer func() {
		if len(u.result.Conflicts) == 0 {
			u.followPointers(ctx)
		}
	}()
	if !p.Diverged() && !p.Unrelated && !rebase {
		return nil
	}
	same, err := u.checkUntracked(ctx)
	if err != nil {
		return err
	}
	c.Updating = p.Head
	if err := c.Save(c.State); err != nil {
		return err
	}
	tip, message := u.tip, "Merge branch '"+c.Target+"'"
	return u.runGit(ctx, p, "update from "+c.Target, func(ctx context.Context, repo git.Repo) (err error) {
		// Git stashes only what is staged or tracked.
		if err := review.Stage(ctx, repo, review.Dirty{Names: same}); err != nil {
			return err
		}
		switch {
		case rebase && p.Copied != "":
			return repo.Run(ctx, "rebase", "--quiet", "--autostash", "--onto", tip, p.Copied)
		case rebase:
			return repo.Run(ctx, "rebase", "--quiet", "--autostash", tip)
		case p.Copied != "":
			// This commit says what history does not: that the target has the work up to there.
			if tip, err = repo.NewCommit(ctx, tip+"^{tree}", message, p.Copied, tip); err != nil {
				return err
			}
		}
		return repo.Run(ctx, "merge", "--quiet", "--autostash", "--ff", "--no-edit", "-m", message, tip)
	})
}

// checkUntracked refuses untracked files that the target's would replace. It returns those that are the same as the target's.
func (u *updater) checkUntracked(ctx context.Context) (same []string, err error) {
	c, p := u.live, u.main
	differences, err := p.Git.Differences(ctx, p.Fork, u.tip)
	if err != nil {
		return nil, err
	}
	untracked, err := untrackedAt(ctx, c.tree(p.Repo), differences)
	if err != nil {
		return nil, err
	}
	files, err := p.Git.FilesAt(ctx, p.Work, untracked)
	if err != nil {
		return nil, err
	}
	_, coming := git.Sides(differences)
	var differ []string
	for _, name := range untracked {
		if files[name].Exists() && files[name] == coming[name] {
			same = append(same, name)
		} else {
			differ = append(differ, name)
		}
	}
	if len(differ) == 0 {
		return same, nil
	}
	named := differ[:min(len(differ), maxPathWords)]
	command, action := c.gitInside(p, "Stage them", slices.Concat(strings.Fields("add --force --"), named)...)
	return nil, fileset.Errorf(protocol.KindConflict, p.allShown(differ),
		"%s has untracked files where %s has files too, and nothing was changed: %s", c.Name, c.Target).
		WithHint("move them away, or stage them with `%s`, and update again", command).WithActions(action)
}

// sendTarget gives the sandbox a commit of the target, and moves its own copy of that branch unless a work tree there is on it.
func (c *Live) sendTarget(ctx context.Context, h *git.Host, f found, tip string) error {
	if c.SharesUserTree() {
		return nil
	}
	if err := c.send(ctx, h, f.Repo, tip); err != nil {
		return err
	}
	// The update is of use without the tags.
	if err := c.sendTags(ctx, h, f.Repo, tip); err != nil {
		c.warn("your new tags did not reach %s: %v", c.Name, err)
	}
	if err := c.addSeed(ctx, max(f.index, 0), tip); err != nil {
		return err
	}
	repo := c.inside(f.Repo)
	if current, err := repo.Branch(ctx); err != nil || current == c.Target {
		return err
	}
	if c.task != nil {
		if main, err := git.Inside(c.Guest, c.task.Main).Branch(ctx); err != nil || main == c.Target {
			return err
		}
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

// sendTags gives the sandbox the user's tags in the history of tip, which it has been sent, since builds take their version
// from those. The sandbox's own tags stay as they are.
func (c *Live) sendTags(ctx context.Context, h *git.Host, r Repo, tip string) error {
	const tags = "refs/tags/"
	users, err := h.Refs(ctx, "--sort=-creatordate", "--count="+strconv.Itoa(hostrepo.MaxSeedRefs), "--merged="+tip, tags)
	if err != nil || len(users) == 0 {
		return err
	}
	repo := c.inside(r)
	own, err := repo.Refs(ctx, tags)
	if err != nil {
		return err
	}
	var ids []string
	var updates []git.Update
	for _, tag := range users {
		// Git cannot have both v1 and v1/beta.
		clashes := func(other git.Ref) bool {
			return backends.Within(tag.Name, other.Name) || backends.Within(other.Name, tag.Name)
		}
		if !slices.ContainsFunc(own, clashes) {
			ids, updates = append(ids, tag.ID), append(updates, git.Move(tag.Name, "", tag.ID))
		}
	}
	if len(ids) == 0 {
		return nil
	}
	if err := h.Send(ctx, repo, ids, []string{tip}); err != nil {
		return err
	}
	return repo.UpdateRefs(ctx, "update", updates...)
}

// StageNew stages the untracked files for which an update was refused. One that git ignores is no part of the work, and stays so.
func (c *Live) StageNew(ctx context.Context, names []string) error {
	ignored := c.IgnoredAmong(ctx, names)
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(ignored, name) })
	return review.Stage(ctx, git.Inside(c.Guest, c.Workspace), review.Dirty{Names: names})
}
