// Package project finds the project that a directory belongs to. It reads git's
// layout without running git, because every request begins with it.
package project

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// Location is where a directory stands. Its paths have no links in them.
type Location struct {
	// Tree is the top of the work tree that holds the directory, or else the directory.
	Tree string
	// Project is the same for all linked worktrees of a repository: its main work
	// tree, or the repository itself if it has none.
	Project string
}

// Find locates dir, which is absolute and has no links in it.
func Find(dir string) Location {
	for tree := dir; ; tree = filepath.Dir(tree) {
		dotGit := filepath.Join(tree, ".git")
		if _, err := os.Stat(filepath.Join(dotGit, "HEAD")); err == nil {
			return Location{Tree: tree, Project: tree}
		}
		if gitDir := follow(dotGit, "gitdir: "); gitDir != "" {
			return Location{Tree: tree, Project: owner(tree, gitDir)}
		}
		if tree == filepath.Dir(tree) {
			return Location{Tree: dir, Project: dir}
		}
	}
}

func owner(tree, gitDir string) string {
	common := follow(filepath.Join(gitDir, "commondir"), "")
	switch {
	// A sandbox can write the .git file of a shared tree, but not make another repository own up to it.
	case filepath.Dir(gitDir) != filepath.Join(common, "worktrees") || follow(filepath.Join(gitDir, "gitdir"), "") != filepath.Join(tree, ".git"):
		return tree
	case filepath.Base(common) == ".git":
		return filepath.Dir(common)
	default:
		return common
	}
}

// follow returns the directory that a pointer file names after prefix, or "".
func follow(file, prefix string) string {
	// A sandbox may have put a pipe or a huge file there.
	f, err := os.OpenFile(file, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return ""
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	text, err := io.ReadAll(io.LimitReader(f, 8<<10))
	target, ok := strings.CutPrefix(strings.TrimRight(string(text), "\r\n"), prefix)
	if err != nil || !ok || target == "" {
		return ""
	}
	if !filepath.IsAbs(target) {
		target = filepath.Join(filepath.Dir(file), target)
	}
	resolved, _ := filepath.EvalSymlinks(target) // empty if it is not there
	return resolved
}
