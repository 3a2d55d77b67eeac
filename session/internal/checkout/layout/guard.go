package layout

import (
	"io/fs"
	"os"
	"path/filepath"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/project"
)

// Guard keeps a sandbox from the parts of a writable repository that make the
// host's git run programs. Each git directory becomes a mount point, so that it
// cannot be moved aside. inside gives a host path's place in the sandbox, or "".
func (b *Builder) Guard(at project.Location, inside func(string) string) error {
	g := guardian{b, inside}
	if at.GitDir != filepath.Join(at.Tree, ".git") && !at.IsBare() {
		g.makeReadOnly(filepath.Join(at.Tree, ".git"))
	}
	if inside(at.CommonDir) == "" {
		return nil
	}
	if err := g.gitDir(at.CommonDir); err != nil {
		return err
	}
	// Other worktrees look deleted from inside, and a prune there would drop them.
	worktrees := filepath.Join(at.CommonDir, "worktrees")
	if err := os.MkdirAll(worktrees, 0o777); err != nil {
		return err
	}
	g.makeReadOnly(worktrees)
	if at.GitDir == at.CommonDir {
		return nil
	}
	g.fixInPlace(at.GitDir)
	for _, name := range []string{"commondir", "gitdir", "config.worktree"} {
		g.makeReadOnly(filepath.Join(at.GitDir, name))
	}
	return g.modules(filepath.Join(at.GitDir, "modules"))
}

type guardian struct {
	*Builder
	inside func(string) string
}

func (g guardian) gitDir(dir string) error {
	g.fixInPlace(dir)
	if err := os.MkdirAll(filepath.Join(dir, "hooks"), 0o777); err != nil && !fileset.Exists(filepath.Join(dir, "hooks")) {
		return err
	}
	for _, name := range []string{"hooks", "config", "config.worktree"} {
		g.makeReadOnly(filepath.Join(dir, name))
	}
	g.Layout.Sentinels = append(g.Layout.Sentinels, Sentinel{
		filepath.Join(dir, "commondir"),
		"this file sends the host's git to another directory for its config and hooks; delete it before you run git",
	})
	return g.modules(filepath.Join(dir, "modules"))
}

// modules guards the git directories of submodules, whose names may have slashes.
func (g guardian) modules(dir string) error {
	if info, err := os.Lstat(dir); err != nil || !info.IsDir() {
		return nil //nolint:nilerr // there are none
	}
	if fileset.Exists(filepath.Join(dir, "HEAD")) && fileset.Exists(filepath.Join(dir, "config")) {
		return g.gitDir(dir)
	}
	g.fixInPlace(dir)
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if err == nil {
			err = g.modules(filepath.Join(dir, entry.Name()))
		}
	}
	return err
}

// fixInPlace makes a directory a mount point, which cannot be renamed.
func (g guardian) fixInPlace(dir string) { g.Mount(dir, g.inside(dir), false) }

func (g guardian) makeReadOnly(hostPath string) {
	switch info, err := os.Lstat(hostPath); {
	case err != nil || g.inside(hostPath) == "":
	case info.Mode()&fs.ModeSymlink != 0:
		g.Warn(hostPath + " is a link, so the git guard cannot protect it")
	default:
		g.Mount(hostPath, g.inside(hostPath), true)
		g.Watch(hostPath, "this guarded part of the repository", "change")
	}
}

// guardProgram makes berth's own executable read-only where a sandbox could
// otherwise replace it: ssh and git are told to run it.
func (b *Builder) guardProgram(program string) {
	for _, m := range b.Layout.Mounts {
		if m.ReadOnly || !backends.Within(program, m.Source) || !fileset.Exists(program) {
			continue
		}
		for dir := filepath.Dir(program); len(dir) > len(m.Source); dir = filepath.Dir(dir) {
			b.Mount(dir, m.Target+dir[len(m.Source):], false)
		}
		b.Mount(program, m.Target+program[len(m.Source):], true)
		b.Watch(program, "berth's own program", "change")
		return
	}
}
