package checkout

import (
	"context"
	"crypto/sha256"
	"path"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
)

// ChecksDir holds the work tree in which checks run, and TasksDir those of tasks. They are in the home, which every kind of
// checkout has and which outlasts an instance. Neither is a dot directory, below which some tools skip all files.
const (
	ChecksDir = guest.Home + "/berth-checks"
	TasksDir  = guest.Home + "/berth-tasks"
)

// SideTree is a further work tree of the sandbox's main repository, for checks or for a task. Its methods need no lock on the checkout.
type SideTree struct {
	Dir string
	// Source is the work tree whose dependencies it gets, and Main the sandbox's own. They differ for the checks of a task.
	Source, Main string

	// repos are those whose files CheckOut writes, each before the ones in it.
	repos []sideRepo
}

type sideRepo struct {
	review.Tree
	commit string
}

// borrowScript makes a repository in $1 with the HEAD $2, which reads the objects of the one that git is run in and starts with its refs.
// Of an earlier one it keeps only the index, so that files which have not changed keep their times.
const borrowScript = `from=$(cd "$(git rev-parse --git-common-dir)" && pwd); own=$(git rev-parse --absolute-git-dir); to=$1/.git
	[ ! -L "$1" ] && [ ! -f "$1" ] || rm "$1"
	[ ! -L "$to" ] && [ ! -f "$to" ] || rm "$to"
	mkdir -p "$to"
	for file in "$to"/*; do [ "$file" = "$to/index" ] || rm -rf "$file"; done
	mkdir -p "$to/objects/info" "$to/refs/heads" "$to/info"
	{ echo "$from/objects"; grep -s '^/' "$from/objects/info/alternates" || true; } >"$to/objects/info/alternates"
	git for-each-ref --format='%(objectname) %(refname)' refs/heads refs/remotes refs/tags >"$to/packed-refs"
	for name in shallow info/exclude info/attributes; do [ ! -f "$from/$name" ] || cp "$from/$name" "$to/$name"; done
	[ ! -f "$own/info/sparse-checkout" ] || cp "$own/info/sparse-checkout" "$to/info"
	git config --file "$to/config" --add include.path "$from/config"
	git config --file "$to/config" --add include.path "$own/config.worktree"
	cat >>"$to/config"
	echo "$2" >"$to/HEAD"`

// borrow adds a repository at dir that is to have a commit checked out.
// Nothing is written to source, whose git directory may be the user's.
func (t *SideTree) borrow(ctx context.Context, source review.Tree, dir, commit string) (review.Tree, error) {
	settings := git.Config{{"core.repositoryformatversion", "1"}, {"core.bare", "false"}, {"core.splitindex", "false"}}
	if len(commit) == 2*sha256.Size {
		settings = append(settings, [2]string{"extensions.objectformat", "sha256"})
	}
	tree := review.Tree{Guest: source.Guest, Dir: dir, GitDir: dir + "/.git"}
	t.repos = append(t.repos, sideRepo{tree, commit})
	return tree, source.Git().WithInput(settings.String()).Script(ctx, borrowScript, dir, commit)
}

// CheckOut makes the tracked files those of the commits.
func (t *SideTree) CheckOut(ctx context.Context) error {
	for _, r := range t.repos {
		repo := r.Git().WithConfig("checkout.workers=0", "core.hooksPath=/dev/null")
		if err := repo.Run(ctx, "read-tree", "--reset", "-u", "--no-recurse-submodules", r.commit); err != nil {
			return err
		}
	}
	return nil
}

// Clean deletes all that git does not track, apart from some directories, which are relative to Dir.
func (t *SideTree) Clean(ctx context.Context, keep []string) error {
	for _, r := range t.repos {
		args := []string{"clean", "--quiet", "-ffdx"}
		for _, name := range keep {
			if below, ok := strings.CutPrefix(path.Join(t.Dir, name), r.Dir+"/"); ok {
				args = append(args, "--exclude="+ignoreRule(below))
			}
		}
		if err := r.Git().Run(ctx, args...); err != nil {
			return err
		}
	}
	return nil
}

// isSideTree reports whether a work tree is, or lies in, one of berth's own making.
func isSideTree(dir string) bool { return backends.WithinAny(dir, []string{ChecksDir, TasksDir}) }
