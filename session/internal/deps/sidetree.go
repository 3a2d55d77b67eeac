package deps

import (
	"context"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/store"
)

// In returns a job that looks at another work tree of the sandbox in place of the workspace. It cannot provide anything.
func (j *Job) In(tree string) *Job {
	other := *j
	other.Workspace = tree
	return &other
}

// packageGlobs match the directories in a project to which managers install packages.
var packageGlobs = func() (globs []string) {
	for _, m := range toolchain.Table {
		for _, kind := range m.Projects {
			if kind.Outputs == "" {
				globs = append(globs, strings.Fields(kind.Dirs)...)
			}
		}
	}
	return globs
}()

// Contents are a work tree's directories that hold no work, relative to it.
type Contents struct {
	// Packages can be copied to another tree. Caches cannot, since a build tool judges what is in them by the times of the tree's files.
	Packages, Caches []string
	// tracked has every directory in which git tracks a file.
	tracked map[string]bool
}

// Untracked returns those of dirs in which git tracks no file.
func (c Contents) Untracked(dirs []string) []string {
	return slices.DeleteFunc(slices.Clone(dirs), func(dir string) bool { return c.tracked[dir] })
}

// Contents looks at the workspace.
func (j *Job) Contents(ctx context.Context) (Contents, error) {
	entries, err := j.scan(ctx, nil, workspaceRoot)
	c := Contents{tracked: map[string]bool{}}
	for key, entry := range entries {
		dir := strings.TrimPrefix(key, workspaceRoot+"/")
		for ; entry.Flags&snapshot.Tracked != 0 && !c.tracked[dir]; dir = path.Dir(dir) {
			c.tracked[dir] = true
		}
	}
	for _, key := range slices.Sorted(maps.Keys(entries)) {
		name, below := strings.CutPrefix(key, workspaceRoot+"/")
		if !below || entries[key].Mode.Type() != snapshot.Dir || c.tracked[name] || backends.WithinAny(name, c.Packages) {
			continue
		}
		isOpaque := entries[key].Flags&snapshot.Dependency != 0
		switch {
		case fileset.Matches(packageGlobs, name) || path.Base(name) == "node_modules" || j.isEnvironment(ctx, entries, key):
			c.Packages = append(c.Packages, name)
		case isOpaque && path.Base(name) != "__pycache__":
			c.Caches = append(c.Caches, name)
		}
	}
	return c, err
}

// isEnvironment reports whether a directory is a virtual environment. The scan has not entered one that is also tagged as a cache.
func (j *Job) isEnvironment(ctx context.Context, entries listing, key string) bool {
	if entries[key].Flags&snapshot.Dependency == 0 || path.Base(key) == "__pycache__" {
		return entries[key+"/pyvenv.cfg"].Mode != 0
	}
	_, err := j.Guest.Stat(ctx, j.abs(key)+"/pyvenv.cfg")
	return err == nil
}

// InstallCommands are those that bring the workspace's dependencies up to date with its files.
func (j *Job) InstallCommands(ctx context.Context) ([]store.Hook, error) {
	if len(j.plan().Install) > 0 {
		return j.plan().Install, nil
	}
	stale := *j
	stale.Occasion = Stale
	commands, err := stale.usualCommands(ctx)
	if stale.NeedsSetUp {
		commands = append(commands, slices.DeleteFunc(slices.Clone(j.Instance.Setup), func(hook store.Hook) bool { return hook.Root })...)
	}
	return commands, err
}
