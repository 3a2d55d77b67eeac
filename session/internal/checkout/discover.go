package checkout

import (
	"context"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/review"
)

// maxRepos bounds the repositories of a mountless sandbox that are covered.
const maxRepos = 200

// found is a work tree that is in the sandbox now.
type found struct {
	Repo
	// index is its place among the recorded repositories, or -1.
	index int
	// linked says that it is a linked worktree, whose branches are those of another repository that was found.
	linked bool
}

// repositories returns the recorded repositories that are still there and, in a
// mountless sandbox, every other repository and worktree too, apart from those of checks and tasks.
func (c *Live) repositories(ctx context.Context) ([]found, error) {
	if c.task != nil {
		return c.taskRepositories(ctx)
	}
	var all []found
	for i, r := range c.Repos {
		if r.Path == "." {
			all = append(all, found{Repo: r, index: i})
		} else if f, ok := c.probeRepo(ctx, r); ok {
			f.index, f.linked = i, false
			all = append(all, f)
		}
	}
	if c.ComesFromProject() {
		if len(all) == 0 {
			return nil, protocol.Errorf(protocol.KindUnsupported, "%s was not a git repository when %s was created, so it has no base",
				c.Tree, c.Name)
		}
		return all, ctx.Err()
	}
	// The home's dot-directories are where tools keep clones of their own.
	out, err := review.RunTool(ctx, c.Guest, "find", c.Workspace, guest.Home,
		"(", "-path", guest.Home+"/.*", "-o", "-path", ChecksDir, "-o", "-path", TasksDir, "-o", "-name", "node_modules", ")", "-prune",
		"-o", "-name", ".git", "-prune", "-print0")
	queue := strings.Split(strings.TrimSuffix(out, "\x00"), "\x00")
	slices.Sort(queue)
	for _, f := range all {
		queue = append(queue, c.worktreesOf(ctx, f)...)
	}
	for ; len(queue) > 0 && len(all) < maxRepos; queue = queue[1:] {
		r := Repo{Path: c.pathOf(path.Dir(queue[0]))}
		if !path.IsAbs(queue[0]) || isSideTree(queue[0]) || slices.ContainsFunc(all, func(f found) bool { return f.Path == r.Path }) {
			continue
		}
		if f, ok := c.probeRepo(ctx, r); ok {
			c.findBase(ctx, &f, all)
			all, queue = append(all, f), append(queue, c.worktreesOf(ctx, f)...)
		}
	}
	if len(all) == maxRepos {
		c.warn("only the first %d repositories in %s are covered", maxRepos, c.Name)
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return all, err
}

// pathOf is the Path of a repository whose work tree is dir.
func (s State) pathOf(dir string) string {
	if backends.Within(dir, s.Workspace) {
		return path.Join(".", dir[len(s.Workspace):])
	}
	return dir
}

// probeRepo reports false for a directory that is no work tree.
func (c *Live) probeRepo(ctx context.Context, r Repo) (found, bool) {
	r.GitDir = path.Join(c.TreeOf(r), ".git")
	out, err := c.inside(r).Line(ctx, "rev-parse", "--absolute-git-dir")
	r.GitDir = out
	return found{Repo: r, index: -1, linked: path.Base(path.Dir(out)) == "worktrees"}, err == nil && path.IsAbs(out)
}

// worktreesOf returns the .git files of a repository's linked worktrees, wherever they are.
func (c *Live) worktreesOf(ctx context.Context, f found) (files []string) {
	listing, _ := c.Guest.List(ctx, path.Join(f.GitDir, "worktrees")) // most have none
	for _, entry := range listing.Entries[:min(len(listing.Entries), maxRepos)] {
		admin := path.Join(f.GitDir, "worktrees", entry.Name)
		if pointer, err := c.Guest.Read(ctx, admin+"/gitdir", 0, 4096); err == nil {
			file := strings.TrimSpace(string(pointer.Data))
			if !path.IsAbs(file) {
				file = path.Join(admin, file)
			}
			files = append(files, file)
		}
	}
	return files
}

// findBase sets the base of a repository that berth did not put there: that of its main
// work tree if it is a linked one, and otherwise its remote's tip. With neither, all of it is new.
func (c *Live) findBase(ctx context.Context, f *found, others []found) {
	for _, other := range others {
		if f.linked && path.Dir(path.Dir(f.GitDir)) == other.GitDir {
			f.Base, f.CommonDir, f.Tree = other.Base, other.CommonDir, other.Tree
			return
		}
	}
	for _, revision := range []string{"refs/remotes/origin/HEAD", "@{upstream}"} {
		// An error only means that the branch has no upstream.
		f.Base, _ = c.inside(f.Repo).Commit(ctx, revision)
		if f.Base != "" {
			return
		}
	}
}

// shown turns a path in this repository into the one that the user sees, which starts at the workspace.
func (f found) shown(name string) string {
	if strings.HasSuffix(name, "/") {
		return path.Join(f.Path, name) + "/"
	}
	return path.Join(f.Path, name)
}

// label names a repository in a result, unless it is the workspace itself.
func (f found) label() string {
	if f.Path == "." {
		return ""
	}
	return f.Path
}

// choose turns paths as the user sees them into paths in this repository. It reports false if none is in it.
func (f found) choose(paths []string) ([]string, bool) {
	var own []string
	for _, name := range paths {
		switch name = path.Clean(name); {
		case name == "." || backends.Within(f.Path, name):
			return nil, true
		case f.Path == "." && !path.IsAbs(name):
			own = append(own, name)
		case backends.Within(name, f.Path):
			own = append(own, name[len(f.Path)+1:])
		}
	}
	return own, len(paths) == 0 || len(own) > 0
}

func (f found) labelled(commits []protocol.Commit) []protocol.Commit {
	for i := range commits {
		commits[i].Repository = f.label()
	}
	return commits
}

// isOneOf returns a test for whether an untracked path in this repository is another of those that were found.
func (f found) isOneOf(all []found) func(name string) bool {
	return func(name string) bool {
		return slices.ContainsFunc(all, func(other found) bool { return other.Path+"/" == f.shown(name) })
	}
}

// holderOf returns the place among all of the innermost work tree that holds a file, or -1. file is absolute.
func (s State) holderOf(all []found, file string) int {
	holder := -1
	for i, f := range all {
		if strings.HasPrefix(file, s.TreeOf(f.Repo)+"/") && (holder < 0 || len(s.TreeOf(f.Repo)) > len(s.TreeOf(all[holder].Repo))) {
			holder = i
		}
	}
	return holder
}

// Ignored picks, among files with absolute paths, those that git ignores. What git cannot judge is not ignored.
func (c *Live) Ignored(ctx context.Context, files []string) map[string]bool {
	all, _ := c.repositories(ctx)
	asked := make([]strings.Builder, len(all))
	for _, file := range files {
		if i := c.holderOf(all, file); i >= 0 {
			asked[i].WriteString("./" + file[len(c.TreeOf(all[i].Repo))+1:] + "\x00")
		}
	}
	ignored := map[string]bool{}
	for i, f := range all {
		if asked[i].Len() == 0 {
			continue
		}
		names, _ := c.inside(f.Repo).WithInput(asked[i].String()).Fields(ctx, "check-ignore", "-z", "--stdin") // it fails if there is none
		for _, name := range names {
			ignored[path.Join(c.TreeOf(f.Repo), name)] = true
		}
	}
	return ignored
}
