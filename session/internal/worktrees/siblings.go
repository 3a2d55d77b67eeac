package worktrees

import (
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
)

// Sibling is a mount that the project's files may name by a relative path, as a go.mod does with `replace lib => ../lib`.
type Sibling struct {
	backends.Mount
	// Relative leads to it from the top of the project, and begins with "../".
	Relative string
}

// Siblings picks those of the mounts that have their host paths as targets, and lie beside tree or were written with "..".
// named has each such path as it was written. A hidden directory beside the tree is a tool's, as in a home.
func Siblings(tree string, mounts []backends.Mount, named []string) (siblings []Sibling) {
	for _, m := range mounts {
		i := slices.IndexFunc(named, func(name string) bool { return filepath.Clean(name) == m.Target })
		if i < 0 || backends.Within(tree, m.Target) || backends.Within(m.Target, tree) {
			continue
		}
		relative, err := filepath.Rel(tree, m.Target)
		if err == nil && (!strings.HasPrefix(relative, "../.") || strings.Contains(named[i], "/../")) {
			siblings = append(siblings, Sibling{m, relative})
		}
	}
	return siblings
}

// Depth is the number of directories that the path climbs.
func (s Sibling) Depth() int {
	return slices.IndexFunc(strings.Split(s.Relative, "/"), func(part string) bool { return part != ".." })
}

// Beside returns the mount at its relative path from a workspace. It reports false if that is the workspace's own place,
// or lies among the system's directories at the top.
func (s Sibling) Beside(workspace string) (backends.Mount, bool) {
	s.Target = path.Join(workspace, s.Relative)
	return s.Mount, strings.Count(workspace, "/") > s.Depth() && !backends.Within(s.Target, workspace) && !backends.Within(workspace, s.Target)
}

// Below returns a workspace at or below top that is deep enough for the siblings of tree to stay within top.
func Below(top, tree string, siblings []Sibling) string {
	depth := 0
	for _, sibling := range siblings {
		depth = max(depth, sibling.Depth())
	}
	parts := strings.Split(tree, "/")
	return path.Join(top, path.Join(parts[len(parts)-depth:]...))
}
