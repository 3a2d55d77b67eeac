package checkout

import (
	"cmp"
	"context"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/revision"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/usergit"
	"github.com/berth/berth/watch"
)

const (
	maxAlerts = 1000
	// clockTick is how far the time of a file may lag behind the clock.
	clockTick = 10 * time.Millisecond
)

// WatchSpec says where the checkout's files are, and what decides which of them count.
func (c *Host) WatchSpec() watch.Spec {
	spec := watch.Spec{Root: c.Workspace, HooksDir: c.HooksDir, Linked: c.linked, GitDirs: map[string][]string{}}
	spec.AgentPaths, spec.HookScripts = agent.RiskyPaths(), c.HookScripts
	if !c.FilesOnHost() {
		spec.IgnoreFile = path.Join(guest.Home, usergit.IgnoreFile)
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

// hookScripts returns the files in the work tree that hook.NAME.command names. Git runs such a command at the top of the tree.
func (c *Host) hookScripts(h *git.Host) (names []string) {
	if c.ScriptPaths == nil {
		return nil
	}
	for _, hook := range h.Config.Subsections("hook") {
		for _, script := range c.ScriptPaths(h.Config.Get("hook."+hook+".command"), c.Tree, c.HostEnv) {
			if name, inTree := strings.CutPrefix(script, c.Tree+"/"); inTree && !backends.Within(name, ".git") {
				names = append(names, name)
			}
		}
	}
	return names
}

// ConfigStamp differs from its last value whenever ReviseHooks may have work. It runs no git.
func (c *Host) ConfigStamp() string {
	files := filesIn(c.CommonDir, "config")
	for _, r := range c.Repos {
		if r.Submodule && c.HasWorktree() {
			files = append(files, filesIn(r.CommonDir, "config")...)
		}
	}
	return c.Tree + stamp(files)
}

// ReviseHooks follows a change of the user's config. Where their git cannot be asked, the last answer stands.
func (c *Host) ReviseHooks(ctx context.Context) error {
	for _, r := range c.Repos {
		if !c.HasWorktree() || !fileset.Exists(r.entry()) {
			continue
		}
		if h, err := c.open(ctx, r.CommonDir); err == nil {
			if err := c.worktree(r).UseHooksOf(ctx, h, r.Tree); err != nil {
				return err
			}
		}
	}
	if h, err := c.open(ctx, c.CommonDir); err == nil {
		if dir, scripts := c.hooksDir(h), c.hookScripts(h); dir != c.HooksDir || !slices.Equal(scripts, c.HookScripts) {
			c.HooksDir, c.HookScripts = dir, scripts
			return c.Save(c.State)
		}
	}
	return nil
}

// scan finds the risky files, ignored or not, that have been written since the checkout was populated.
func scan(ctx context.Context, client *guest.Client, spec watch.Spec, populated time.Time) (found watch.Findings, err error) {
	spec.Since = populated
	if spec.OnHost {
		found, err = watch.Scan(spec)
	} else {
		found, err = client.Scan(ctx, spec)
	}
	if found.Partial {
		const reason = "there is more here than berth scans for files that the host would run"
		found.Risks = append(found.Risks, watch.Risk{Path: ".", Reason: reason})
	}
	return found, err
}

// Alerts returns the risky files that the work would bring, and those that are only in the sandbox.
func (r *Review) Alerts(ctx context.Context) ([]protocol.Alert, error) {
	found, err := r.scanned()
	if err != nil {
		return nil, err
	}
	r.live.linked = found.Linked
	alerts := r.filterRisks(ctx, r.live.WithoutSetUpRisks(ctx, found.Risks))
	for _, p := range r.landingParts() {
		unfiltered, err := r.unfiltered(ctx, p, p.Whole)
		if err != nil {
			return nil, err
		}
		alerts = slices.Concat(alerts, unfiltered, r.buried(p))
	}
	return sortAlerts(alerts), nil
}

// buried points out the files that a squash has kept out of the target, and that later commits would bring as their history.
func (r *Review) buried(p *part) (alerts []protocol.Alert) {
	if len(p.Commits)+len(p.Uncommitted()) == 0 {
		return nil
	}
	for _, name := range p.Buried {
		const reason = "a commit that was squashed has this file, and would land as history unless you squash again"
		alerts = append(alerts, protocol.Alert{Sandbox: r.live.Name, Path: p.shown(name), Reason: reason})
	}
	return alerts
}

// unfiltered points out the files that would be committed without a filter of the user's config.
func (r *Review) unfiltered(ctx context.Context, p *part, o *revision.Outcome) (alerts []protocol.Alert, err error) {
	flaws, err := p.Flaws(ctx, o, r.live.SharesUserTree(), r.live.Filters)
	if err != nil {
		return nil, err
	}
	for _, name := range flaws.Unfiltered {
		const reason = "your git would have run a filter on this file, and the sandbox's may not have"
		alerts = append(alerts, protocol.Alert{Sandbox: r.live.Name, Path: p.shown(name), Reason: reason})
	}
	return alerts, nil
}

// filterRisks returns the risky files among the changes, and those of written that git does not track.
func (r *Review) filterRisks(ctx context.Context, written []watch.Risk) []protocol.Alert {
	c := r.live
	tracked := map[string]bool{}
	for _, f := range r.parts {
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
	for _, p := range r.parts {
		alerts = append(alerts, c.alertsAmong(slices.Concat(p.Whole.Differences, p.Committed.Differences), p.found)...)
	}
	return alerts
}

// alertsAmong finds the risky files in differences that the host worked out, and so does not rely on what the sandbox reports.
func (c *Host) alertsAmong(differences []git.Difference, f found) (alerts []protocol.Alert) {
	spec := c.WatchSpec()
	for _, d := range differences {
		reason := spec.Reason(d.Path, false)
		switch {
		case d.AddsGitlink():
			reason = watch.NestedRepository
		case reason == "" && d.New.Mode == git.ModeLink && agent.IsSetUp(d.Path):
			reason = "coding agents, and their sandboxes, get the files that this link leads to"
		}
		if reason != "" && d.New.Exists() {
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
