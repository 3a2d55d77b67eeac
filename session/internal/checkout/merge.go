package checkout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// Merge merges the sandbox's HEAD into a branch on the host. The result is
// worked out among objects first, so a conflict changes nothing.
func (c *Live) Merge(ctx context.Context, params protocol.MergeParams) (protocol.MergeResult, error) {
	result := protocol.MergeResult{Into: cmp.Or(params.Into, c.Target)}
	f, all, err := c.mainRepo(ctx)
	if err != nil {
		return result, err
	}
	h, old, err := c.branchTip(ctx, result.Into)
	if err != nil {
		return result, err
	}
	if err := c.handleUncommitted(ctx, f, all, params); err != nil {
		return result, err
	}
	if _, err := c.fetch(ctx, false, func(other found) bool {
		return backends.Within(c.dir(other.Repo), c.dir(f.Repo)) && c.related(ctx, other)
	}); err != nil {
		return result, err
	}
	head, err := c.inside(f.Repo).Commit(ctx, "HEAD")
	if err == nil && head == "" {
		err = protocol.Errorf(protocol.KindNotFound, "%s has no commit to merge", c.Name)
	}
	if err == nil {
		err = c.receive(ctx, h, f.Repo, []string{head}, []string{old})
	}
	if err == nil {
		result.Alerts, err = c.Alerts(ctx)
	}
	if err == nil {
		err = c.mergeInto(ctx, &result, f, head, params)
	}
	if err == nil {
		err = c.keepSubmodules(ctx, f, all, head)
	}
	if err != nil || result.Into != c.Target {
		return result, err
	}
	if params.Squash {
		c.Landed, c.Squashed = result.SHA, head
	} else {
		c.Landed, c.Squashed = result.SHA, ""
	}
	return result, c.moveBase(ctx, f, all, head)
}

func (c *Host) mergeInto(ctx context.Context, result *protocol.MergeResult, f found, head string, params protocol.MergeParams) error {
	defer land(c.CommonDir)()
	h, old, err := c.branchTip(ctx, result.Into)
	if err != nil {
		return err
	}
	if result.SHA, result.Outcome, err = c.combine(ctx, h, result.Into, old, head, params); err != nil || result.SHA == old {
		return err
	}
	differences, err := h.Differences(ctx, old, result.SHA)
	if err != nil {
		return err
	}
	if result.Alerts = tidy(append(result.Alerts, c.alertsAmong(differences, f)...)); params.Unattended && len(result.Alerts) > 0 {
		return c.errRisky(result.Alerts)
	}
	return c.advance(ctx, h, result.Into, old, result.SHA, differences)
}

func (c *Host) branchTip(ctx context.Context, branch string) (*git.Host, string, error) {
	h, err := c.open(ctx, c.CommonDir)
	if err != nil {
		return nil, "", err
	}
	if branch == "" {
		return nil, "", protocol.Errorf(protocol.KindInvalidParams, "%s was created on a detached HEAD, so it has no target branch", c.Name).
			WithHint("merge takes one with --into")
	}
	// Unlike a revision, a listed ref cannot be main~1.
	refs, err := h.Refs(ctx, git.Heads+branch)
	if err != nil || len(refs) != 1 || refs[0].Name != git.Heads+branch {
		return nil, "", cmp.Or(err, error(protocol.Errorf(protocol.KindNotFound, "the host has no branch %q", branch).WithHint("merge takes another with --into")))
	}
	return h, refs[0].ID, nil
}

// handleUncommitted deals with uncommitted files, which a merge would leave behind.
func (c *Live) handleUncommitted(ctx context.Context, main found, all []found, params protocol.MergeParams) error {
	var left []string
	// A submodule's commit comes before the one that points to it.
	for _, f := range slices.Backward(all) {
		if !backends.Within(c.dir(f.Repo), c.dir(main.Repo)) {
			continue
		}
		dirt, err := c.uncommitted(ctx, f, all)
		if err == nil && params.Commit {
			dirt, err = c.commitAll(ctx, f, dirt, cmp.Or(params.Message, "Commit the work left in "+c.Name))
		}
		if err != nil {
			return err
		}
		for _, name := range dirt.Paths() {
			left = append(left, f.shown(name))
		}
	}
	switch {
	case len(left) == 0:
	case params.Commit || params.LeaveUncommitted || c.SharesUserTree():
		c.warn("not committed, and so not merged: %s", some(left))
	default:
		return aboutPaths(protocol.KindUncommitted, left, "%s has files that are not committed: %s", c.Name).
			WithHint("--commit commits them first, and --leave-uncommitted merges without them")
	}
	return nil
}

// commitAll returns what it left out: nested repositories, of which a commit would hold only a pointer.
func (c *Live) commitAll(ctx context.Context, f found, dirt git.Dirt, message string) (git.Dirt, error) {
	var left git.Dirt
	for _, name := range dirt.Untracked {
		if strings.HasSuffix(name, "/") {
			left.Untracked = append(left.Untracked, name)
		}
	}
	paths := dirt.ToStage()
	if len(paths)+len(dirt.Changed) == 0 {
		return left, nil
	}
	repo := c.inside(f.Repo)
	if unsolved, err := unmerged(ctx, repo); err != nil || len(unsolved) > 0 {
		return left, cmp.Or(err, error(aboutPaths(protocol.KindConflict, unsolved, "%s has conflicts that are not solved: %s", c.Name)))
	}
	if err := repo.WithInput(strings.Join(paths, "\x00")).Run(ctx, "update-index", "--add", "--remove", "--replace", "-z", "--stdin"); err != nil {
		return left, err
	}
	return left, repo.WithInput(message).Run(ctx, "commit", "--quiet", "--allow-empty", "--file=-")
}

func unmerged(ctx context.Context, repo git.Repo) ([]string, error) {
	entries, err := repo.Fields(ctx, "ls-files", "--unmerged", "-z")
	paths := []string{}
	for _, entry := range entries {
		_, name, _ := strings.Cut(entry, "\t")
		paths = append(paths, name)
	}
	return slices.Compact(paths), err
}

// combine returns the commit that the branch should move to.
func (c *Host) combine(ctx context.Context, h *git.Host, into, old, head string, params protocol.MergeParams) (string, protocol.MergeOutcome, error) {
	if merged, err := h.IsAncestor(ctx, head, old); merged || err != nil {
		return old, protocol.UpToDate, err
	}
	if ahead, err := h.IsAncestor(ctx, old, head); ahead && !params.Squash || err != nil {
		return head, protocol.FastForward, err
	}
	ours, since := old, []string{"^" + old}
	if into == c.Target && c.squashStands(ctx, h, old, h.Repo, head) {
		// With the last squash as a parent, only what came after it is merged.
		var err error
		if ours, err = h.Scaffold(ctx, old+"^{tree}", old, c.Squashed); err != nil {
			return "", "", err
		}
		since = append(since, "^"+c.Squashed)
	}
	tree, conflicts, err := c.merger(h).MergeTree(ctx, ours, head)
	if err != nil || conflicts != nil {
		return "", "", cmp.Or(err, error(aboutPaths(protocol.KindConflict, conflicts, "%s conflicts with %s, and nothing was changed: %s", c.Name, into).
			WithHint("`berth update %s` puts the conflicts in the sandbox, to be solved there", c.Name)))
	}
	if !params.Squash {
		commit, err := h.NewCommit(ctx, tree, cmp.Or(params.Message, fmt.Sprintf("Merge branch '%s' into %s", cmp.Or(c.Branch, c.Name), into)), old, head)
		return commit, protocol.Merged, err
	}
	if same, err := h.ID(ctx, "rev-parse", old+"^{tree}"); same == tree || err != nil {
		return old, protocol.UpToDate, err
	}
	subjects, err := h.Line(ctx, append([]string{"log", "--reverse", "--no-merges", "--format=* %s", head}, since...)...)
	message := "Squash the work of " + c.Name + "\n\n" + subjects
	if !strings.Contains(subjects, "\n") && subjects != "" {
		message = subjects[2:]
	}
	commit, commitErr := h.NewCommit(ctx, tree, cmp.Or(params.Message, message), old)
	return commit, protocol.Squashed, errors.Join(err, commitErr)
}

// merger merges by the attributes in the user's tree, if that is still there.
func (c *Host) merger(h *git.Host) git.Repo {
	if h.Dir == c.CommonDir && c.Tree != h.Dir && isDir(c.Tree) {
		return h.At(h.Dir, c.Tree)
	}
	return h.Repo
}

// advance moves a branch forward, with the files of the work tree that has it checked out.
func (c *Host) advance(ctx context.Context, h *git.Host, branch, from, to string, differences []git.Difference) error {
	tree, err := c.checkedOutAt(ctx, h, branch)
	switch err := cmp.Or(err, checkMovable(h, branch)); {
	case err != nil:
		return err
	case backends.Within(tree, c.Worktrees):
		return protocol.Errorf(protocol.KindBusy, "%s is the branch of a sandbox, at %s", branch, tree).WithHint("merge into another, or remove that sandbox first")
	case tree == "" || !exists(tree):
		var u git.Updates
		u.Move(git.Heads+branch, from, to)
		return u.Apply(ctx, h.Repo, "merge "+c.Name)
	}
	repo, at, err := c.userTree(ctx, h, tree)
	if err == nil {
		err = checkRoom(ctx, h, tree, at.GitDir, differences)
	}
	if err != nil {
		return err
	}
	// Half a fast-forward would be worse than a late one.
	err = repo.WithEnv("GIT_REFLOG_ACTION=berth: merge "+c.Name).Run(context.WithoutCancel(ctx),
		"-c", "branch."+strings.ReplaceAll(branch, "=", "")+".mergeOptions=", "merge", "--quiet", "--ff-only", "--no-autostash", "--no-overwrite-ignore", "--no-stat", to)
	if failure, ok := errors.AsType[*git.Failure](err); ok && strings.Contains(failure.Said, " would ") {
		var paths []string
		for line := range strings.Lines(failure.Said) {
			if name, listed := strings.CutPrefix(line, "\t"); listed {
				paths = append(paths, strings.TrimSuffix(name, "\n"))
			}
		}
		return aboutPaths(protocol.KindConflict, paths, "the merge would overwrite your own uncommitted work in %s, and nothing was changed: %s", tree).
			WithHint("commit or stash that first")
	}
	return err
}
