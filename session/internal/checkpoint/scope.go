package checkpoint

import (
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/store"
)

// The names of the roots, with which every key begins. They are stored, and stay as they are when a fork or a move changes a path.
const (
	workspaceRoot = "workspace"
	homeRoot      = "home"
	tmpRoot       = "tmp"
	varTmpRoot    = "var-tmp"
	// gitRoot is followed by the number of one of the checkout's repositories.
	gitRoot = "git-"
	// systemRoot is what the sandbox's user has written anywhere else. That takes a walk of the whole image, so only
	// a checkpoint before the end of an instance has it.
	systemRoot = "system"
	// refsKey is no file: it holds the listing of a shared sandbox's refs.
	refsKey = "refs"
)

// dependencyNames are dependencies or caches wherever they are, unless git tracks a file in them.
var dependencyNames = toolchain.All(func(m toolchain.Manager) string { return m.Dependencies })

// homeDependencies are where package managers, toolchains and remote editors keep what they have downloaded or built.
var homeDependencies = append(toolchain.All(func(m toolchain.Manager) string { return m.Caches }),
	strings.Fields(".cache .vscode-server* .cursor-server .vscodium-server .windsurf-server .zed_server")...)

// temporaryDependencies are the caches that tools keep in /tmp.
var temporaryDependencies = toolchain.All(func(m toolchain.Manager) string { return m.TempCaches })

// volatile is what the system, an engine or the guest writes at each start.
var volatile = strings.Fields(`/proc /sys /dev /run /var/run /.berth /etc/hosts /etc/hostname /etc/resolv.conf /etc/passwd /etc/group
	/etc/profile.d/00-berth.sh /etc/profile.d/zz-berth.sh /etc/ssh/ssh_config* /etc/berth /etc/gitconfig`)

// sharedGitFiles are the parts of the user's own git directory that other work trees and sandboxes use too. The pool
// keeps the objects, and the listing at refsKey the refs.
var sharedGitFiles = strings.Fields("objects refs packed-refs reftable logs HEAD worktrees config lfs berth-*")

// derivedGitFiles only speed git up, and would be wrong beside other packs.
var derivedGitFiles = strings.Fields("objects/info/commit-graph* objects/info/packs objects/pack/multi-pack-index*")

// scope is what the checkpoints of one instance cover.
type scope struct {
	snapshot.Spec
	// paths has that of every root by its name, also of those that the spec leaves out.
	paths map[string]string
}

func scopeOf(state checkout.State, instance store.Instance) scope {
	s := scope{Spec: snapshot.Spec{DependencyNames: dependencyNames, Roots: []snapshot.Root{
		{Name: workspaceRoot, Path: state.Workspace}, {Name: homeRoot, Path: guest.Home},
		{Name: tmpRoot, Path: "/tmp"}, {Name: varTmpRoot, Path: "/var/tmp"},
	}}}
	s.Dependencies = append(below(guest.Home, slices.Concat(homeDependencies, agent.CachePaths())), below("/tmp", temporaryDependencies)...)
	s.Exclude = append(below(guest.Home, slices.Concat(agent.LoginPaths(), agent.UnpackedFiles())), guest.OwnDir, "/tmp/.berth-*")
	s.Exclude = append(s.Exclude, checkout.ChecksDir)
	for i, r := range state.Repos {
		s.Roots = append(s.Roots, snapshot.Root{Name: gitRoot + strconv.Itoa(i), Path: r.GitDir, Git: true})
		s.Exclude = append(s.Exclude, below(r.GitDir, derivedGitFiles)...)
		if state.SharesUserTree() {
			s.Exclude = append(s.Exclude, below(r.GitDir, sharedGitFiles)...)
		}
	}
	s.paths = map[string]string{systemRoot: "/"}
	for _, root := range s.Roots {
		s.paths[root.Name] = root.Path
	}
	for _, mount := range instance.Spec.Mounts {
		if mount.ReadOnly || slices.Contains(instance.Layout.Mounts, mount) {
			s.Exclude = append(s.Exclude, mount.Target)
		}
	}
	for _, volume := range instance.Spec.Volumes {
		if volume.Target == toolchain.CacheDir {
			s.Exclude = append(s.Exclude, volume.Target)
		}
	}
	return s
}

// below joins dir to those names that are relative.
func below(dir string, names []string) (paths []string) {
	for _, name := range names {
		if !path.IsAbs(name) {
			name = path.Join(dir, name)
		}
		paths = append(paths, name)
	}
	return paths
}

// withSystem adds what has been written outside the roots since a time.
func (s scope) withSystem(since int64) scope {
	s.Roots = append(slices.Clone(s.Roots), snapshot.Root{Name: systemRoot, Path: "/", Since: since})
	s.Exclude = slices.Concat(s.Exclude, volatile)
	return s
}

// only leaves the roots that are wanted.
func (s scope) only(wanted func(root string) bool) scope {
	all := s.Roots
	s.Roots, s.Except = nil, slices.Clone(s.Except)
	for _, root := range all {
		if wanted(root.Name) {
			s.Roots = append(s.Roots, root)
		} else {
			s.Except = append(s.Except, root.Path)
		}
	}
	return s
}

func rootOf(key string) string {
	root, _, _ := strings.Cut(key, "/")
	return root
}

func isGitRoot(root string) bool { return strings.HasPrefix(root, gitRoot) }

// isInInstance reports whether a root's files end with the instance.
func isInInstance(root string) bool {
	return root == tmpRoot || root == varTmpRoot || root == systemRoot
}

// gitFile takes apart the key of a file in the git directory of one of the checkout's repositories.
func gitFile(key string) (repo int, name string, ok bool) {
	root, name, _ := strings.Cut(key, "/")
	repo, err := strconv.Atoi(strings.TrimPrefix(root, gitRoot))
	return repo, name, err == nil && isGitRoot(root)
}

// isGitObject reports whether a key is below the objects of such a repository.
func isGitObject(key string) bool {
	_, name, ok := gitFile(key)
	return ok && (strings.HasPrefix(name, "objects/") && !strings.HasPrefix(name, "objects/info") || strings.HasPrefix(name, "lfs/objects/"))
}

// workFile returns the path in the workspace of a key, unless that is elsewhere or in a git directory.
func workFile(key string) (string, bool) { return fileBelow(workspaceRoot, key) }

// fileBelow is workFile for the work tree whose key is top.
func fileBelow(top, key string) (string, bool) {
	name, ok := strings.CutPrefix(key, top+"/")
	return name, ok && !strings.Contains("/"+name+"/", "/.git/")
}

// abs returns a key's path inside the sandbox, or "" if its root is unknown.
func (s scope) abs(key string) string {
	name, rest, _ := strings.Cut(key, "/")
	if s.paths[name] == "" {
		return ""
	}
	return path.Join(s.paths[name], rest)
}

// shown is a key as the user knows it.
func (s scope) shown(key string) string {
	if name, ok := strings.CutPrefix(key, homeRoot+"/"); ok {
		return "~/" + name
	}
	if name, ok := strings.CutPrefix(s.abs(key), s.abs(workspaceRoot)+"/"); ok {
		return name
	}
	if repo, name, ok := gitFile(key); ok && repo == 0 {
		return path.Join(".git", name)
	}
	return s.abs(key)
}

// shownPath is an absolute path as the user knows it.
func (s scope) shownPath(file string) string {
	if name, inHome := strings.CutPrefix(file, guest.Home+"/"); inHome && !backends.Within(file, s.paths[workspaceRoot]) {
		return "~/" + name
	}
	return strings.TrimPrefix(file, s.paths[workspaceRoot]+"/")
}

// summary names the first few of some absolute paths.
func (s scope) summary(files []string) string {
	var names []string
	for _, file := range files {
		names = append(names, s.shownPath(file))
	}
	return fileset.Summary(names)
}

func (s scope) allShown(keys []string) (names []string) {
	for _, key := range keys {
		names = append(names, s.shown(key))
	}
	return names
}

// matchesAny reports whether a path is, or lies below, one that a pattern of a snapshot.Spec matches.
func matchesAny(patterns []string, file string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		prefix, isGlob := strings.CutSuffix(pattern, "*")
		return backends.Within(file, pattern) || isGlob && strings.HasPrefix(file, prefix)
	})
}

// isValid reports whether a key from the guest lies in one of the roots.
func (s scope) isValid(key string) bool {
	root := rootOf(key)
	return path.Clean(key) == key && !strings.ContainsRune(key, 0) &&
		slices.ContainsFunc(s.Roots, func(r snapshot.Root) bool { return r.Name == root })
}
