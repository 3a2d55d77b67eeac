package checkout

import (
	"context"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

const initialFile = "initial.json"

// initial is what a sandbox started with, apart from its base.
type initial struct {
	// Refs has what listRefs said of each repository, by its path.
	Refs map[string]string `json:"refs"`
	// Files are those that were taken from the user's tree, or were deleted there.
	Files []string `json:"files,omitempty"`
}

// listRefs describes the branches, tags and stash of a repository, and which branch it is on.
func (c *Live) listRefs(ctx context.Context, r Repo) (string, error) {
	return c.inside(r).Output(ctx, "for-each-ref", "--format=%(HEAD)%(objectname) %(refname)", git.Heads, "refs/tags/", "refs/stash")
}

func (c *Live) saveInitial(ctx context.Context, files []string) error {
	start := initial{Refs: map[string]string{}, Files: slices.Sorted(slices.Values(files))}
	for _, r := range c.Repos {
		// A repository that cannot be read is left out, and so counts as changed.
		if refs, err := c.listRefs(ctx, r); err == nil {
			start.Refs[r.Path] = refs
		}
	}
	return writeJSON(c.Dir, initialFile, start)
}

// HasChanged is false only if the sandbox has made no commit, branch, tag or stash, has landed nothing, and has no uncommitted
// file but those that it was given and that are still like the user's. Whatever cannot be shown counts as a change.
func (c *Live) HasChanged(ctx context.Context) (bool, error) {
	var start initial
	if !readJSON(c.Dir, initialFile, &start) || c.Landed != "" || c.ComesFromProject() && len(c.Repos) == 0 {
		return true, nil
	}
	all, err := c.repositories(ctx)
	if err != nil || len(all) != len(c.Repos) {
		return true, err
	}
	files, err := c.looseFiles(ctx, all)
	if err != nil {
		return true, err
	}
	for _, f := range all {
		if moved, err := c.refsMoved(ctx, f.Repo, start); moved || err != nil {
			return true, err
		}
		status, err := c.uncommitted(ctx, f, all)
		if err != nil {
			return true, err
		}
		for _, name := range status.Paths() {
			files = append(files, f.shown(name))
		}
	}
	isNew := func(name string) bool {
		if c.SharesUserTree() {
			info, err := os.Lstat(filepath.Join(c.Tree, name))
			return err != nil || info.IsDir() || !info.ModTime().Before(c.Populated)
		}
		_, given := slices.BinarySearch(start.Files, name)
		return !given
	}
	if slices.ContainsFunc(files, isNew) {
		return true, nil
	}
	return c.differFromUser(ctx, start.Files)
}

func (c *Live) refsMoved(ctx context.Context, r Repo, start initial) (bool, error) {
	before, known := start.Refs[r.Path]
	refs, err := c.listRefs(ctx, r)
	if err != nil || !known || refs != before || r.Applied != "" {
		return true, err
	}
	// The reflog shows a commit that was made and then dropped. That of a shared checkout has the user's past too.
	heads, err := c.inside(r).Commit(ctx, "HEAD")
	if err == nil && heads == r.Base && heads != "" && !c.SharesUserTree() {
		heads, err = c.inside(r).Output(ctx, "rev-list", "--walk-reflogs", "HEAD", "--")
	}
	return slices.ContainsFunc(strings.Fields(heads), func(id string) bool { return id != r.Base }), err
}

// differFromUser reports whether one of the files is not in the sandbox as it is in the user's tree.
func (c *Live) differFromUser(ctx context.Context, names []string) (bool, error) {
	root, err := os.OpenRoot(c.Tree)
	if err != nil {
		return true, err
	}
	defer root.Close()
	differs := slices.ContainsFunc(names, func(name string) bool {
		file := path.Join(c.Workspace, name)
		if own, _ := ownVersion(root, name, ""); own != "" {
			return own != c.insideVersion(ctx, file)
		}
		_, err := c.Guest.Stat(ctx, file)
		return !protocol.IsKind(err, protocol.KindNotFound)
	})
	return differs, ctx.Err()
}
