package checkout

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/landing"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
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
	belongs := func(other found) bool {
		return backends.Within(c.TreeOf(other.Repo), c.TreeOf(f.Repo)) && c.related(ctx, other)
	}
	if _, err := c.fetch(ctx, false, belongs); err != nil {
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
	c.Landed, c.Squashed = result.SHA, ""
	if params.Squash {
		c.Squashed = head
	}
	return result, c.moveBase(ctx, f, all, head)
}

func (c *Host) mergeInto(ctx context.Context, result *protocol.MergeResult, f found, head string, params protocol.MergeParams) error {
	defer hostrepo.Lock(c.CommonDir)()
	h, old, err := c.branchTip(ctx, result.Into)
	if err != nil {
		return err
	}
	m := landing.Merge{From: cmp.Or(c.Branch, c.Name), Head: head, Into: result.Into, Old: old}
	m.Squash, m.Message = params.Squash, params.Message
	if m.Into == c.Target && c.squashStands(ctx, h, old, h.Repo, head) {
		m.Squashed = c.Squashed
	}
	result.SHA, result.Outcome, err = c.landingIn(h).Combine(ctx, m)
	if err != nil || result.SHA == old {
		return err
	}
	differences, err := h.Differences(ctx, old, result.SHA)
	if err != nil {
		return err
	}
	result.Alerts = sortAlerts(append(result.Alerts, c.alertsAmong(differences, f)...))
	if params.Unattended && len(result.Alerts) > 0 {
		return errRisky(c.Name, result.Alerts)
	}
	return c.landingIn(h).Advance(ctx, m.Into, old, result.SHA, differences)
}

func (c *Host) landingIn(h *git.Host) landing.Destination {
	to := landing.Destination{Host: h, Sandbox: c.Name, Worktrees: c.Worktrees, Sharing: c.Sharing}
	if h.Dir == c.CommonDir {
		to.Tree = c.Tree
	}
	return to
}

func (c *Host) branchTip(ctx context.Context, branch string) (*git.Host, string, error) {
	h, err := c.open(ctx, c.CommonDir)
	if err != nil {
		return nil, "", err
	}
	if branch == "" {
		return nil, "", protocol.Errorf(protocol.KindInvalidParams,
			"%s was created on a detached HEAD, so it has no target branch", c.Name).
			WithHint("merge takes one with --into")
	}
	// Unlike a revision, a listed ref cannot be main~1.
	refs, err := h.Refs(ctx, git.Heads+branch)
	if err != nil {
		return nil, "", err
	}
	if len(refs) != 1 || refs[0].Name != git.Heads+branch {
		return nil, "", protocol.Errorf(protocol.KindNotFound, "the host has no branch %q", branch).
			WithHint("merge takes another with --into")
	}
	return h, refs[0].ID, nil
}

// handleUncommitted commits, warns of or refuses the uncommitted files, which a merge would leave behind.
func (c *Live) handleUncommitted(ctx context.Context, main found, all []found, params protocol.MergeParams) error {
	var left []string
	// A submodule's commit comes before the one that points to it.
	for _, f := range slices.Backward(all) {
		if !backends.Within(c.TreeOf(f.Repo), c.TreeOf(main.Repo)) {
			continue
		}
		status, err := c.uncommitted(ctx, f, all)
		names := status.Paths()
		if err == nil && params.Commit {
			names, err = c.commitAll(ctx, f, status, cmp.Or(params.Message, "Commit the work left in "+c.Name))
		}
		if err != nil {
			return err
		}
		for _, name := range names {
			left = append(left, f.shown(name))
		}
	}
	switch {
	case len(left) == 0:
	case params.Commit || params.LeaveUncommitted || c.SharesUserTree():
		c.warn("not committed, and so not merged: %s", fileset.Summary(left))
	default:
		return fileset.Errorf(protocol.KindUncommitted, left, "%s has files that are not committed: %s", c.Name).
			WithHint("--commit commits them first, and --leave-uncommitted merges without them")
	}
	return nil
}

// commitAll returns what it left out: nested repositories, of which a commit would hold only a pointer.
func (c *Live) commitAll(ctx context.Context, f found, status git.Status, message string) (left []string, err error) {
	left = slices.DeleteFunc(slices.Clone(status.Untracked), func(name string) bool { return !strings.HasSuffix(name, "/") })
	if len(status.ToStage())+len(status.Changed) == 0 {
		return left, nil
	}
	if err := c.refuseConflicts(ctx, f, "%s has conflicts that are not solved: %s"); err != nil {
		return nil, err
	}
	repo := c.inside(f.Repo)
	if err := review.Stage(ctx, repo, status); err != nil {
		return nil, err
	}
	return left, repo.WithInput(message).Run(ctx, "commit", "--quiet", "--allow-empty", "--file=-")
}

// refuseConflicts fails if a merge in the sandbox is not finished. format takes the sandbox's name and the files.
func (c *Live) refuseConflicts(ctx context.Context, f found, format string) error {
	unsolved, err := c.tree(f.Repo).Unmerged(ctx)
	if len(unsolved) > 0 {
		return fileset.Errorf(protocol.KindConflict, unsolved, format, c.Name)
	}
	return err
}

// Apply puts the work since the base in the user's tree, uncommitted and
// unstaged. It is merged with the files as they are on disk, so the user's own
// changes stay, and a conflict changes nothing. at is where the user is.
func (c *Live) Apply(ctx context.Context, at project.Location, paths []string) (protocol.ApplyResult, error) {
	result := protocol.ApplyResult{Paths: []string{}}
	main, all, err := c.mainRepo(ctx)
	if err == nil {
		result.Alerts, err = c.Alerts(ctx)
	}
	if err != nil || c.SharesUserTree() {
		return result, err
	}
	top := c.Tree
	if at.CommonDir == c.CommonDir && !backends.Within(at.Tree, c.Worktrees) {
		top = at.Tree
	}
	// Every repository's part is worked out before any is written.
	var changed []found
	var steps []*landing.Apply
	for _, f := range all {
		chosen, wanted := f.choose(paths)
		below, inMain := strings.CutPrefix(c.TreeOf(f.Repo), c.TreeOf(main.Repo))
		if !wanted || !inMain || below != "" && (!f.Submodule || below[0] != '/') {
			continue
		}
		step := &landing.Apply{Tree: top + below, Prefix: f.Path, Paths: chosen, Record: f.Applied}
		defer step.Close()
		if err := c.prepareApply(ctx, f, step); err != nil {
			return result, err
		}
		if len(step.Differences) > 0 {
			changed, steps = append(changed, f), append(steps, step)
		}
	}
	if len(paths) > 0 && len(steps) == 0 {
		return result, fileset.Errorf(protocol.KindNotFound, paths, "%s has no change to %s", c.Name)
	}
	c.Repos = slices.Clone(c.Repos)
	for i, f := range changed {
		written, err := steps[i].Write(context.WithoutCancel(ctx))
		if err != nil {
			return result, err
		}
		result.Paths = append(result.Paths, written...)
		result.Alerts = sortAlerts(append(result.Alerts, c.alertsAmong(steps[i].Differences, f)...))
		if f.index >= 0 {
			c.Repos[f.index].Applied = steps[i].Record
		}
	}
	return result, c.Save(c.State)
}

// prepareApply brings a snapshot of a repository's files to the host, and prepares step with it.
func (c *Live) prepareApply(ctx context.Context, f found, step *landing.Apply) error {
	h, err := c.destination(ctx, f)
	if err != nil {
		return err
	}
	from, to, err := c.tree(f.Repo).Snapshot(ctx)
	if err != nil {
		return err
	}
	step.Base = from
	parent := from
	if f.Base == "" {
		parent = ""
	}
	if step.Work, err = c.inside(f.Repo).Scaffold(ctx, to, parent); err != nil {
		return err
	}
	if err := c.receive(ctx, h, f.Repo, []string{step.Work}, []string{parent}); err != nil {
		return err
	}
	if err := step.Prepare(ctx, c.landingIn(h)); err != nil || step.Record == "" || f.index < 0 || len(step.Differences) == 0 {
		return err
	}
	// The last record counts until the files have been written, so it stays reachable too.
	both, err := h.Scaffold(ctx, step.Work+"^{tree}", step.Record, f.Applied)
	if err != nil {
		return err
	}
	return setRef(ctx, h.Repo, c.pins().Applied(f.index), both)
}
