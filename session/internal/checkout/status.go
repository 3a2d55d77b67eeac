package checkout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/watch"
)

const (
	maxChanges = 50_000
	// MaxDiff bounds a patch.
	MaxDiff = 16 << 20
)

// Work is what a sandbox has done since its base.
type Work struct {
	protocol.ChangesResult
	Touched Touched

	repositories []found
}

// Changes lists the work since the base, with its alerts.
func (c *Live) Changes(ctx context.Context) (Work, error) {
	if _, err := c.followBranch(ctx); err != nil {
		return Work{}, err
	}
	var written watch.Findings
	scanned := inBackground(func() (err error) {
		written, err = c.scan(ctx)
		return err
	})
	work, err := c.work(ctx, false)
	scanErr := scanned()
	if err := cmp.Or(err, scanErr); err != nil {
		return work, err
	}
	c.linked = written.Linked
	work.Alerts = c.filterRisks(ctx, written.Risks, work)
	work.Truncated = len(work.Changes) > maxChanges || len(work.Commits) > review.MaxCommits
	work.Changes = work.Changes[:min(len(work.Changes), maxChanges)]
	work.Commits = work.Commits[:min(len(work.Commits), review.MaxCommits)]
	return work, nil
}

// work gathers the work of every repository. If it is to be brief, it leaves out commits and line counts.
func (c *Live) work(ctx context.Context, brief bool) (Work, error) {
	all, err := c.repositories(ctx)
	result := Work{protocol.ChangesResult{Changes: []protocol.FileChange{}, Commits: []protocol.Commit{}}, Touched{}, all}
	for _, f := range all {
		if err == nil {
			err = c.addChanges(ctx, &result, f, brief)
		}
	}
	if len(all) == 0 {
		result.Notes = []string{"there is no git repository in " + c.Name}
	}
	slices.SortFunc(result.Changes, func(a, b protocol.FileChange) int { return cmp.Compare(a.Path, b.Path) })
	return result, err
}

func (c *Live) addChanges(ctx context.Context, result *Work, f found, brief bool) error {
	work, err := c.tree(f.Repo).Work(ctx, brief, f.isOneOf(result.repositories))
	for _, change := range work.Changes {
		for _, name := range []string{change.Path, change.From} {
			if name != "" && work.Bases[name] != git.ModeGitlink {
				c.addTouch(result.Touched, f, name, work.Bases[name])
			}
		}
		change.Path = f.shown(change.Path)
		if change.From != "" {
			change.From = f.shown(change.From)
		}
		result.Changes = append(result.Changes, change)
	}
	result.Commits = append(result.Commits, f.labelled(work.Commits)...)
	return err
}

// uncommitted returns what is uncommitted in a repository, without the other repositories that lie in it.
func (c *Live) uncommitted(ctx context.Context, f found, all []found) (git.Status, error) {
	status, err := c.tree(f.Repo).Uncommitted(ctx)
	status.Untracked = slices.DeleteFunc(status.Untracked, f.isOneOf(all))
	return status, err
}

// Diff returns the work since the base as a patch.
func (c *Live) Diff(ctx context.Context, paths []string) (protocol.DiffResult, error) {
	if _, err := c.followBranch(ctx); err != nil {
		return protocol.DiffResult{}, err
	}
	patch := stream.NewCapped(MaxDiff)
	all, err := c.repositories(ctx)
	for _, f := range all {
		if chosen, wanted := f.choose(paths); wanted && err == nil {
			err = c.tree(f.Repo).Diff(ctx, patch, f.Path, chosen)
		}
	}
	return PatchResult(patch), err
}

// PatchResult returns a patch that has been written.
func PatchResult(patch *stream.Capped) protocol.DiffResult {
	result := protocol.DiffResult{Diff: patch.String(), Truncated: patch.Cut}
	if !utf8.ValidString(result.Diff) {
		result.Raw = []byte(result.Diff)
	}
	return result
}

// ReadBase reads part of a file as it was at the base, and as git would check it out. file is absolute.
func (c *Live) ReadBase(ctx context.Context, file string, offset, length int64) (result protocol.ReadResult, err error) {
	all, err := c.repositories(ctx)
	existed := false
	if i := c.holderOf(all, file); err == nil && i >= 0 {
		result, existed, err = c.tree(all[i].Repo).ReadBase(ctx, file[len(c.TreeOf(all[i].Repo))+1:], offset, length)
	}
	if err == nil && !existed {
		err = protocol.Errorf(protocol.KindNotFound, "there was no file %s at the base", file)
	}
	return result, err
}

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
		// An update moves the base over commits that are not the sandbox's, so those are left out. A merge moves it over its own.
		since := []string{cmp.Or(marks[tree], trees[tree])}
		if c.Landed == "" {
			since = append(since, trees[tree])
		}
		var paths []string
		if below, ok := strings.CutPrefix(dir, tree+"/"); ok && narrow {
			paths = []string{below}
		}
		f := found{Repo: Repo{Path: cmp.Or(strings.TrimPrefix(strings.TrimPrefix(tree, c.Workspace+"/"), c.Workspace), ".")}}
		commits, err := review.CommitsSince(ctx, git.Inside(c.Guest, tree), since, paths...)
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

// CommitsAfter names the commits that HEAD has and another commit lacks. It is "" if git cannot tell.
func (c *Live) CommitsAfter(ctx context.Context, commit string) string {
	repo := c.inside(c.Repos[0])
	if has, _ := repo.Has(ctx, []string{commit}); len(has) == 0 {
		return ""
	}
	commits, _ := review.CommitsSince(ctx, repo, []string{commit})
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

const (
	maxAlerts = 1000
	// clockTick is how far the time of a file may lag behind the clock.
	clockTick = 10 * time.Millisecond
)

// WatchSpec says where the checkout's files are, and what decides which of them count.
func (c *Host) WatchSpec() watch.Spec {
	spec := watch.Spec{Root: c.Workspace, HooksDir: c.HooksDir, Linked: c.linked, GitDirs: map[string][]string{}}
	spec.AgentPaths = agent.RiskyPaths()
	if !c.FilesOnHost() {
		spec.IgnoreFile = path.Join(guest.Home, ignoreFile)
		return spec
	}
	spec.Root, spec.OnHost, spec.IgnoreFile = c.HostPath, true, c.IgnoreFile
	for i, r := range c.Repos {
		dirs := slices.Compact([]string{r.GitDir, r.CommonDir})
		if c.HasWorktree() {
			dirs = []string{c.ownPath("git", i), r.entry(), r.CommonDir}
		} else if c.Unguarded {
			spec.Exposed = append(spec.Exposed, filepath.Join(r.CommonDir, "hooks"), filepath.Join(r.CommonDir, "config"),
				filepath.Join(r.CommonDir, "commondir"), filepath.Join(r.GitDir, "config.worktree"))
		}
		spec.GitDirs[r.Path] = dirs
	}
	return spec
}

// hooksDir returns where the user's git looks for hooks, if that is in the work tree.
func (s State) hooksDir(h *git.Host) string {
	dir := strings.TrimPrefix(filepath.Clean(h.Config.Own("core.hookspath")), s.Tree+"/")
	if dir == "." || !filepath.IsLocal(dir) || backends.Within(dir, ".git") {
		return ""
	}
	return dir
}

// ReviseHooks follows a change of the user's config. Where their git cannot be asked, the last answer stands.
func (c *Host) ReviseHooks(ctx context.Context) error {
	if h, err := c.open(ctx, c.CommonDir); err == nil && c.hooksDir(h) != c.HooksDir {
		c.HooksDir = c.hooksDir(h)
		return c.Save(c.State)
	}
	return nil
}

// scan finds the risky files, ignored or not, that have been written since the checkout was populated.
func (c *Live) scan(ctx context.Context) (found watch.Findings, err error) {
	spec := c.WatchSpec()
	spec.Since = c.Populated
	if spec.OnHost {
		found, err = watch.Scan(spec)
	} else {
		found, err = c.Guest.Scan(ctx, spec)
	}
	if found.Partial {
		const reason = "there is more here than berth scans for files that the host would run"
		found.Risks = append(found.Risks, watch.Risk{Path: ".", Reason: reason})
	}
	return found, err
}

// Alerts returns the risky files that are not as they were at the base.
func (c *Live) Alerts(ctx context.Context) ([]protocol.Alert, error) {
	found, err := c.scan(ctx)
	c.linked = found.Linked
	if err != nil || len(found.Risks) == 0 {
		return nil, err
	}
	work, err := c.work(ctx, true)
	return c.filterRisks(ctx, found.Risks, work), err
}

// filterRisks returns the risky files among the changes, and those of written that git does not track.
func (c *Live) filterRisks(ctx context.Context, written []watch.Risk, work Work) []protocol.Alert {
	tracked := map[string]bool{}
	for _, f := range work.repositories {
		var names []string
		for _, risk := range written {
			if chosen, _ := f.choose([]string{risk.Path}); filepath.IsLocal(risk.Path) && len(names) < maxAlerts {
				names = append(names, chosen...)
			}
		}
		if len(names) == 0 {
			continue
		}
		// A letter other than H means that git was told not to look at the file. If git fails, every file counts as untracked.
		args := append([]string{"ls-files", "-v", "-z", "--"}, names...)
		entries, _ := c.inside(f.Repo).Literal().Fields(ctx, args...)
		for _, entry := range entries {
			if name, ok := strings.CutPrefix(entry, "H "); ok {
				tracked[f.shown(name)] = true
			}
		}
	}
	var alerts []protocol.Alert
	for _, risk := range written {
		if !tracked[risk.Path] {
			alerts = append(alerts, protocol.Alert{Sandbox: c.Name, Path: risk.Path, Reason: risk.Reason})
		}
	}
	spec := c.WatchSpec()
	for _, change := range work.Changes {
		if reason := spec.Reason(change.Path, strings.HasSuffix(change.Path, "/")); reason != "" && change.Kind != protocol.Deleted {
			alerts = append(alerts, protocol.Alert{Sandbox: c.Name, Path: change.Path, Reason: reason})
		}
	}
	return sortAlerts(alerts)
}

// alertsAmong finds the risky files in differences that the host worked out, and so does not rely on what the sandbox reports.
func (c *Host) alertsAmong(differences []git.Difference, f found) (alerts []protocol.Alert) {
	spec := c.WatchSpec()
	for _, d := range differences {
		reason := spec.Reason(d.Path, false)
		if addsGitlink(d) {
			reason = watch.NestedRepository
		}
		if reason != "" && d.New.Mode != git.ModeAbsent {
			alerts = append(alerts, protocol.Alert{Sandbox: c.Name, Path: f.shown(d.Path), Reason: reason})
		}
	}
	return alerts
}

func sortAlerts(alerts []protocol.Alert) []protocol.Alert {
	slices.SortStableFunc(alerts, func(a, b protocol.Alert) int { return cmp.Compare(a.Path, b.Path) })
	alerts = slices.CompactFunc(alerts, func(a, b protocol.Alert) bool { return a.Path == b.Path })
	return alerts[:min(len(alerts), maxAlerts)]
}

func errRisky(sandbox string, alerts []protocol.Alert) error {
	var paths []string
	for _, alert := range alerts {
		paths = append(paths, alert.Path)
	}
	return fileset.Errorf(protocol.KindRisky, paths, "%s has written files that the host would run, and nothing was merged: %s", sandbox).
		WithHint("look at them with `berth status %s`, then `berth merge %[1]s`", sandbox)
}
