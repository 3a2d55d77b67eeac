package checkout

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// Looking takes no lock that a running git could trip over, because it works on
// a copy of the index. The copy is kept until the real one changes, so that what
// git learns of unchanged files is not lost between looks.

// copyIndexScript takes the real index, the copy, and the prefix of older copies.
const copyIndexScript = `rm -f "$3"*; cp -p "$1" "$2.new" && mv "$2.new" "$2"`

// look returns git on a work tree with a copy of its index, and that copy's path.
func (c *Live) look(ctx context.Context, r Repo) (git.Repo, string, error) {
	original := path.Join(r.GitDir, "index")
	prefix := fmt.Sprintf("/tmp/.berth-index-%.6x-", sha256.Sum256([]byte(original)))
	info, err := c.Guest.Stat(ctx, original)
	index := fmt.Sprintf("%s%d-%d", prefix, info.ModTime.UnixNano(), info.Size)
	if protocol.IsKind(err, protocol.KindNotFound) {
		err = nil // git takes a missing index for an empty one
	} else if _, missing := c.Guest.Stat(ctx, index); err == nil && missing != nil {
		_, err = c.runTool(ctx, "sh", "-c", copyIndexScript, "sh", original, index, prefix)
	}
	return withIndex(c.inside(r), index).WithEnv("GIT_OPTIONAL_LOCKS=1"), index, err
}

func withIndex(repo git.Repo, index string) git.Repo {
	// A split index would write its other half among the real ones, and a hook would run for each write.
	return repo.WithEnv("GIT_INDEX_FILE="+index, "GIT_CONFIG_PARAMETERS='core.splitIndex=false' 'core.hooksPath=/dev/null'")
}

// uncommitted returns what is uncommitted in a repository, without the other repositories that lie in it.
func (c *Live) uncommitted(ctx context.Context, f found, all []found) (git.Dirt, error) {
	repo, _, err := c.look(ctx, f.Repo)
	if err != nil {
		return git.Dirt{}, err
	}
	dirt, err := repo.Dirt(ctx)
	return withoutRepos(dirt, f, all), err
}

func withoutRepos(dirt git.Dirt, f found, all []found) git.Dirt {
	dirt.Untracked = slices.DeleteFunc(dirt.Untracked, func(name string) bool {
		return slices.ContainsFunc(all, func(other found) bool { return other.Path+"/" == f.shown(name) })
	})
	return dirt
}

// snapshot returns a tree of a work tree as it is, without ignored files and nested repositories.
func (c *Live) snapshot(ctx context.Context, r Repo) (string, error) {
	repo, index, err := c.look(ctx, r)
	if err != nil {
		return "", err
	}
	dirt, err := repo.Dirt(ctx)
	if err != nil {
		return "", err
	}
	scratch := index + ".snapshot"
	if _, err := c.runTool(ctx, "sh", "-c", `rm -f "$2" "$2.lock"; [ ! -e "$1" ] || cp -p "$1" "$2"`, "sh", index, scratch); err != nil {
		return "", err
	}
	repo = withIndex(repo, scratch)
	if err := repo.WithInput(strings.Join(dirt.ToStage(), "\x00")).Run(ctx, "update-index", "--add", "--remove", "--replace", "-z", "--stdin"); err != nil {
		return "", err
	}
	return repo.ID(ctx, "write-tree")
}

// forkPoint is what a repository's work is compared with: where its HEAD left
// the base. It is a tree if there is no base.
func (c *Live) forkPoint(ctx context.Context, r Repo) (string, error) {
	if r.Base == "" {
		return c.inside(r).EmptyTree(ctx)
	}
	point, err := c.inside(r).ID(ctx, "merge-base", r.Base, "HEAD")
	// HEAD may be unborn, or unrelated.
	if errors.As(err, new(*git.Failure)) {
		return r.Base, nil
	}
	return point, err
}
