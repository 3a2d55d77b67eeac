package session

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/worktrees"
)

func (r *Registry) worktrees() worktrees.Owner { return worktrees.Owner(r.StateDir) }

func (r *Registry) recordedWorktrees() (recorded []worktrees.Recorded) {
	for _, record := range r.records() {
		if record.HasWorktree() && record.HostPath != "" {
			recorded = append(recorded, worktrees.Recorded{Project: record.Project, Path: record.HostPath})
		}
	}
	return recorded
}

// worktreeDirs lists the directories that hold sandboxes' worktrees.
func (r *Registry) worktreeDirs() (dirs []string) {
	for _, worktree := range r.recordedWorktrees() {
		dirs = append(dirs, filepath.Dir(worktree.Path))
	}
	slices.Sort(dirs)
	return slices.Compact(dirs)
}

// worktreeRoot is where a user's new worktrees go. configured is the config's value, and starts at the top of the project.
func worktreeRoot(caller Caller, configured string) string {
	caller.Dir = caller.Project()
	return hostguard.RealPath(filepath.Clean(caller.Absolute(cmp.Or(configured, worktrees.DefaultRoot(caller.Env, caller.ConfigFile)))))
}

// chooseWorkspace returns the place of a new sandbox's code, or "" for the usual one of its checkout. It reserves a worktree's.
func (l *locked) chooseWorkspace(p *provisioning) (string, error) {
	r, record, tree := l.registry, l.Record(), p.caller.Location.Tree
	if !record.HasOwnBranch() {
		return "", nil
	}
	mounts, err := r.Guard.ResolveMounts(p.settings.Mounts)
	if err != nil {
		return "", err
	}
	siblings := siblingsOf(tree, mounts, p.settings.Mounts)
	if !record.HasWorktree() {
		return worktrees.Below(checkout.InsideWorkspace, tree, siblings), nil
	}
	var avoid []string
	for _, sibling := range siblings {
		avoid = append(avoid, strings.Split(sibling.Relative, "/")[1])
	}
	root := worktreeRoot(p.caller, p.settings.Config.Worktrees)
	r.namesMu.Lock()
	defer r.namesMu.Unlock()
	place := r.worktrees().Choose(root, record.Project, record.Name, r.recordedWorktrees(), avoid)
	if err := r.checkUnmounted(root, place); err != nil {
		return "", err
	}
	l.record.Stage(func(r *store.Record) { r.HostPath = place })
	return place, nil
}

// checkUnmounted refuses a place for a worktree that another sandbox could see.
func (r *Registry) checkUnmounted(root, place string) error {
	const hint = "name another directory with `worktrees` in your config"
	if strings.Contains(root, "\n") || backends.Within(place, r.StateDir) {
		return protocol.Errorf(protocol.KindInvalidConfig, "a worktree cannot be at %q", place).WithHint(hint)
	}
	for _, other := range r.records() {
		if slices.ContainsFunc(other.Spec.Mounts, func(m backends.Mount) bool { return backends.Within(place, m.Source) }) {
			return protocol.Errorf(protocol.KindRefused, "the sandbox %s could reach a worktree at %s", other.Name, place).WithHint(hint)
		}
	}
	return nil
}

// releaseWorktreeDir deletes the directory above a purged sandbox's worktree, if no other sandbox has a place there.
func (l *locked) releaseWorktreeDir() error {
	r, own := l.registry, l.Record()
	if !own.HasWorktree() || own.HostPath == "" {
		return nil
	}
	r.namesMu.Lock()
	defer r.namesMu.Unlock()
	dir := filepath.Dir(own.HostPath)
	l.record.Stage(func(r *store.Record) { r.HostPath = "" })
	if slices.Contains(r.worktreeDirs(), dir) {
		return nil
	}
	return r.worktrees().Release(dir)
}

func siblingsOf(tree string, mounts []backends.Mount, specs []string) []worktrees.Sibling {
	var named []string
	for _, spec := range specs {
		if m, _ := hostguard.ParseMount(spec); m.Target == "" {
			named = append(named, m.Source)
		}
	}
	return worktrees.Siblings(tree, mounts, named)
}

// withSiblings adds, for each mount beside the user's tree, a second at the same relative path from the sandbox's copy of that.
func withSiblings(caller Caller, record store.Record, mounts []backends.Mount, specs []string) []backends.Mount {
	if !record.HasOwnBranch() {
		return mounts
	}
	for _, sibling := range siblingsOf(record.Tree, mounts, specs) {
		beside, fits := sibling.Beside(record.Workspace)
		if !fits {
			caller.Warn(fmt.Sprintf("%s is at %s, but %s does not lead there from %s; in a new sandbox it does",
				sibling.Source, sibling.Target, sibling.Relative, record.Workspace))
		} else if !slices.ContainsFunc(mounts, func(m backends.Mount) bool { return m.Target == beside.Target }) {
			mounts = append(mounts, beside)
		}
	}
	return mounts
}
