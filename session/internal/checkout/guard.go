package checkout

import (
	"io/fs"
	"os"
	"path/filepath"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/project"
)

// guard keeps a sandbox from the parts of a writable repository that make the
// host's git run programs. Each git directory becomes a mount point, so that it
// cannot be moved aside. inside gives a host path's place in the sandbox, or "".
func (c *Host) guard(l *Layout, at project.Location, inside func(string) string) error {
	g := guardian{c, l, inside}
	if at.GitDir != filepath.Join(at.Tree, ".git") && !at.IsBare() {
		g.seal(filepath.Join(at.Tree, ".git"))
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
	if g.seal(worktrees); at.GitDir == at.CommonDir {
		return nil
	}
	g.pin(at.GitDir)
	for _, name := range []string{"commondir", "gitdir", "config.worktree"} {
		g.seal(filepath.Join(at.GitDir, name))
	}
	return g.modules(filepath.Join(at.GitDir, "modules"))
}

type guardian struct {
	*Host
	layout *Layout
	inside func(string) string
}

func (g guardian) gitDir(dir string) error {
	g.pin(dir)
	if err := os.MkdirAll(filepath.Join(dir, "hooks"), 0o777); err != nil && !exists(filepath.Join(dir, "hooks")) {
		return err
	}
	for _, name := range []string{"hooks", "config", "config.worktree"} {
		g.seal(filepath.Join(dir, name))
	}
	g.layout.Sentinels = append(g.layout.Sentinels, Sentinel{
		filepath.Join(dir, "commondir"), "this file sends the host's git to another directory for its config and hooks; delete it before you run git",
	})
	return g.modules(filepath.Join(dir, "modules"))
}

// modules guards the git directories of submodules, whose names may have slashes.
func (g guardian) modules(dir string) error {
	if info, err := os.Lstat(dir); err != nil || !info.IsDir() {
		return nil //nolint:nilerr // there are none
	}
	if exists(filepath.Join(dir, "HEAD")) && exists(filepath.Join(dir, "config")) {
		return g.gitDir(dir)
	}
	g.pin(dir)
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if err == nil {
			err = g.modules(filepath.Join(dir, entry.Name()))
		}
	}
	return err
}

func (g guardian) pin(dir string) { g.layout.mount(dir, g.inside(dir), false) }

func (g guardian) seal(hostPath string) {
	switch info, err := os.Lstat(hostPath); {
	case err != nil || g.inside(hostPath) == "":
	case info.Mode()&fs.ModeSymlink != 0:
		g.warn("%s is a link, so the git guard cannot protect it", hostPath)
	default:
		g.layout.mount(hostPath, g.inside(hostPath), true)
		g.layout.watch(hostPath, "this guarded part of the repository", "change")
	}
}

// guardProgram makes berth's own executable read-only where a sandbox could
// otherwise replace it: ssh and git are told to run it.
func guardProgram(l *Layout, program string) {
	for _, m := range l.Mounts {
		if m.ReadOnly || !backends.Within(program, m.Source) || !exists(program) {
			continue
		}
		for dir := filepath.Dir(program); len(dir) > len(m.Source); dir = filepath.Dir(dir) {
			l.mount(dir, m.Target+dir[len(m.Source):], false)
		}
		l.mount(program, m.Target+program[len(m.Source):], true)
		l.watch(program, "berth's own program", "change")
		return
	}
}
