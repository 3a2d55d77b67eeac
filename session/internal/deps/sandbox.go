package deps

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/deps/installed"
	"github.com/berth/berth/session/internal/store"
)

// The roots are the places that a result can have files for. hooksRoot is that of git's hooks.
const workspaceRoot, homeRoot, hooksRoot, cacheRoot = "workspace", "home", "hooks", "cache"

// maxEntries and maxNames bound what a sandbox may list, outside its directories of dependencies.
const maxEntries, maxNames = 1_000_000, 256 << 20

var dependencyNames = toolchain.All(func(m toolchain.Manager) string { return m.Dependencies })

// Sandbox is a running instance.
type Sandbox struct {
	Guest *guest.Client
	checkout.State
	Instance store.Instance
	// Volumes is nil unless its volumes are directories of the host.
	Volumes backends.VolumeLocator
}

// gitDir is that of its repository, or "" if it has none of its own.
func (s Sandbox) gitDir() string {
	if !s.HasOwnBranch() || len(s.Repos) == 0 {
		return ""
	}
	return s.Repos[0].GitDir
}

// roots has the path inside of each root that the sandbox has.
func (s Sandbox) roots() map[string]string {
	roots := map[string]string{workspaceRoot: s.Workspace, homeRoot: guest.Home}
	if s.gitDir() != "" {
		roots[hooksRoot] = s.gitDir() + "/hooks"
	}
	if s.Instance.Cache != "" {
		roots[cacheRoot] = toolchain.CacheDir
	}
	return roots
}

// abs returns the path inside for one in a result, or "" if the sandbox lacks its root.
func (s Sandbox) abs(name string) string {
	root, rest, _ := strings.Cut(name, "/")
	if dir := s.roots()[root]; dir != "" {
		return path.Join(dir, rest)
	}
	return ""
}

// ownMount returns the mount that has a path inside, if that is one of the sandbox's own. Its Source is "" for a volume that
// is no directory of the host. The user's tree is not the sandbox's own, so berth writes nothing there.
func (s Sandbox) ownMount(file string) (innermost backends.Mount, isOwn bool) {
	consider := func(mount backends.Mount, own bool) {
		if backends.Within(file, mount.Target) && len(mount.Target) > len(innermost.Target) {
			innermost, isOwn = mount, own
		}
	}
	for _, volume := range s.Instance.Spec.Volumes {
		mount := backends.Mount{Target: volume.Target}
		if s.Volumes != nil {
			mount = s.Volumes.Volume(s.Instance.Spec, volume)
		}
		consider(mount, !volume.Shared)
	}
	for _, mount := range s.Instance.Spec.Mounts {
		consider(mount, s.HasWorktree() && (mount.Target == s.Workspace || mount.Target == s.gitDir()))
	}
	return innermost, isOwn
}

// listing has entries by their paths in a result.
type listing map[string]snapshot.Entry

// scan lists some roots, or all. It does not enter a directory of dependencies, nor one that matches a pattern in opaque.
func (s Sandbox) scan(ctx context.Context, opaque []string, only ...string) (listing, error) {
	spec := snapshot.Spec{DependencyNames: dependencyNames, Dependencies: opaque, Exclude: []string{guest.OwnDir}}
	spec.Except = []string{checkout.ChecksDir, checkout.TasksDir}
	roots := s.roots()
	for name, dir := range roots {
		if len(only) == 0 || slices.Contains(only, name) {
			spec.Roots = append(spec.Roots, snapshot.Root{Name: name, Path: dir})
		}
	}
	for _, r := range s.Repos {
		spec.Except = append(spec.Except, r.GitDir)
	}
	for _, login := range agent.LoginPaths() {
		spec.Exclude = append(spec.Exclude, path.Join(guest.Home, login))
	}
	for _, mount := range s.Instance.Spec.Mounts {
		if mount.ReadOnly || slices.Contains(s.Instance.Layout.Mounts, mount) {
			spec.Exclude = append(spec.Exclude, mount.Target)
		}
	}
	entries, names := listing{}, 0
	_, err := s.Guest.ScanTrees(ctx, spec, func(entry snapshot.Entry) error {
		root, _, _ := strings.Cut(entry.Path, "/")
		names += len(entry.Path)
		if len(entries) == maxEntries || names > maxNames {
			return fmt.Errorf("the sandbox has more than %d files", maxEntries)
		}
		if path.Clean(entry.Path) != entry.Path || roots[root] == "" {
			return fmt.Errorf("the sandbox listed the path %.200q", entry.Path)
		}
		entries[entry.Path] = entry
		return nil
	})
	return entries, err
}

// dependencies lists the directories that hold nothing else.
func (l listing) dependencies() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(l)), func(name string) bool { return l[name].Flags&snapshot.Dependency == 0 })
}

// installed lists the workspace's directories of dependencies, and the virtual environments anywhere, each as a whole.
func (l listing) installed() (dirs []string) {
	for _, name := range l.dependencies() {
		if _, isEnvironment := l[path.Dir(name)+"/pyvenv.cfg"]; isEnvironment && strings.Contains(path.Dir(name), "/") {
			dirs = append(dirs, path.Dir(name))
		} else if backends.Within(name, workspaceRoot) && path.Base(name) != "__pycache__" {
			dirs = append(dirs, name)
		}
	}
	return slices.Compact(dirs)
}

// exist reports whether the sandbox has any of some paths inside, and whether it has all.
func (s Sandbox) exist(ctx context.Context, paths []string) (some, all bool, err error) {
	entries, err := s.Guest.StatFiles(ctx, paths)
	there := slices.DeleteFunc(entries, func(entry snapshot.Entry) bool { return entry.Mode == 0 })
	return len(there) > 0, len(there) == len(paths), err
}

// tracked returns those of dirs in which git tracks a file. They are part of the project, whatever their names.
func (s Sandbox) tracked(ctx context.Context, dirs []string) (found []string, err error) {
	var paths []string
	for _, dir := range dirs {
		paths = append(paths, s.abs(dir))
	}
	if some, _, err := s.exist(ctx, paths); err != nil || !some {
		return nil, err
	}
	entries, err := s.scan(ctx, nil, workspaceRoot)
	for name, entry := range entries {
		i := slices.IndexFunc(dirs, func(dir string) bool { return backends.Within(name, dir) })
		if i >= 0 && entry.Flags&snapshot.Tracked != 0 && !slices.Contains(found, dirs[i]) {
			found = append(found, dirs[i])
		}
	}
	return found, err
}

// removeDependencies deletes the directories of dependencies at or below names. One in which git tracks a file is none.
func (s Sandbox) removeDependencies(ctx context.Context, names, opaque []string) error {
	var paths, roots []string
	for _, name := range names {
		root, _, _ := strings.Cut(name, "/")
		if _, isOwn := s.ownMount(s.abs(name)); isOwn {
			paths, roots = append(paths, s.abs(name)), append(roots, root)
		}
	}
	if some, _, err := s.exist(ctx, paths); err != nil || !some {
		return err
	}
	entries, err := s.scan(ctx, opaque, roots...)
	if err != nil {
		return err
	}
	var removals []change
	for _, name := range entries.dependencies() {
		if backends.WithinAny(s.abs(name), paths) {
			removals = append(removals, change{Entry: snapshot.Entry{Path: s.abs(name), Flags: snapshot.Dependency}})
		}
	}
	return s.apply(ctx, removals)
}

// change is a file or a link to write inside or, without a mode, something to remove.
type change struct {
	snapshot.Entry
	// content is called when its turn comes, so that only one is in memory at a time.
	content func() ([]byte, error)
}

func (s Sandbox) apply(ctx context.Context, changes []change) error {
	if len(changes) == 0 {
		return nil
	}
	slices.SortFunc(changes, func(a, b change) int { return strings.Compare(a.Path, b.Path) })
	applied, err := s.Guest.WriteFiles(ctx, func(out *bufio.Writer) error {
		for _, c := range changes {
			var content []byte
			if c.content != nil {
				var err error
				if content, err = c.content(); err != nil {
					return err
				}
			}
			c.Stamp, c.Size = snapshot.AnyStamp, int64(len(content))
			if err := snapshot.Write(out, c.Entry); err != nil {
				return err
			}
			if _, err := out.Write(content); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil && len(applied.Failed) > 0 {
		return fmt.Errorf("the sandbox's user may not change %s", fileset.Summary(applied.Failed))
	}
	return err
}

// Drop deletes dirs, which are as a Job has left them in the sandbox's record, and all that managers have downloaded or built in the home.
func (s Sandbox) Drop(ctx context.Context, dirs []string) error {
	var opaque []string
	dirs = slices.Clone(dirs)
	for _, name := range toolchain.All(func(m toolchain.Manager) string { return m.Downloads }) {
		dirs, opaque = append(dirs, path.Join(homeRoot, name)), append(opaque, path.Join(guest.Home, name))
	}
	return s.removeDependencies(ctx, append(dirs, cacheRoot), append(opaque, toolchain.CacheDir+"/*"))
}

var errFound = errors.New("found")

// HasOwnPackages reports whether anything in the directories of dependencies has been added or edited since they were provided,
// apart from tools' caches and build output. A check that fails says yes.
func (s Sandbox) HasOwnPackages(ctx context.Context, provided store.Installed) bool {
	spec := snapshot.Spec{Whole: true, DependencyNames: installed.CacheNames}
	for _, name := range provided.Dirs {
		if !fileset.Covers(outputGlobs, name) && path.Base(name) != ".gradle" {
			spec.Roots = append(spec.Roots, snapshot.Root{Name: workspaceRoot, Path: s.abs(name), Since: max(provided.At, 1)})
		}
	}
	_, err := s.Guest.ScanTrees(ctx, spec, func(entry snapshot.Entry) error {
		if entry.Mode.HasContent() {
			return errFound
		}
		return nil
	})
	return err != nil
}
