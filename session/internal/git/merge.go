package git

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
)

// Overlay is a repository on the host whose new objects go to a directory of berth's own. It reads the user's objects, refs
// and attributes, so results can be worked out there without leaving anything in the user's repository.
type Overlay struct {
	*Host
	// Merger reads the attributes in the user's tree, which govern a merge. HasTree says that there is one.
	Merger  Repo
	HasTree bool
}

// Overlay returns the repository with dir for its new objects. It also reads those in others. tree is the user's, or "".
func (h *Host) Overlay(dir, tree string, others ...string) (Overlay, error) {
	var alternates []string
	for _, other := range append(others, filepath.Join(h.Dir, "objects")) {
		alternates = append(alternates, Quote(other))
	}
	over := *h
	over.scratch = dir
	// The user's index would supply attributes that turn a change of text into one of binary data.
	over.env = h.env.With("GIT_OBJECT_DIRECTORY="+dir, "GIT_ALTERNATE_OBJECT_DIRECTORIES="+strings.Join(alternates, ":"),
		"GIT_INDEX_FILE="+filepath.Join(dir, "no-index"), "GIT_NO_REPLACE_OBJECTS=1")
	over.Repo = over.At(h.Dir, "")
	o := Overlay{Host: &over, Merger: over.Repo}
	if info, err := os.Stat(tree); err == nil && info.IsDir() && tree != h.Dir {
		o.Merger, o.HasTree = over.At(h.Dir, tree), true
	}
	return o, os.MkdirAll(filepath.Join(dir, "pack"), 0o700)
}

// Keep copies commits from an overlay of the repository, with all that they need.
func (h *Host) Keep(ctx context.Context, from Overlay, commits []string, known ...string) error {
	return h.Receive(ctx, from.Repo, commits, slices.DeleteFunc(known, func(id string) bool { return id == "" }))
}

// WithTree calls use with git on a temporary index that holds a tree, or nothing if that is "".
func (o Overlay) WithTree(ctx context.Context, tree string, use func(Repo) error) error {
	index := filepath.Join(o.scratch, "index-"+rand.Text())
	defer os.Remove(index)
	repo := o.WithIndex(index).WithConfig("core.sparseCheckout=false")
	if tree != "" {
		if err := repo.Run(ctx, "read-tree", tree); err != nil {
			return err
		}
	}
	return use(repo)
}

// EditTree returns a tree, which may be "", with files put in or taken out.
func (o Overlay) EditTree(ctx context.Context, tree string, files Files) (edited string, err error) {
	anyID := strings.Repeat("0", 40)
	if o.Config.Get("extensions.objectformat") == "sha256" {
		anyID = strings.Repeat("0", 64)
	}
	err = o.WithTree(ctx, tree, func(repo Repo) error {
		if err := repo.SetIndex(ctx, files, anyID); err != nil {
			return err
		}
		edited, err = repo.ID(ctx, "write-tree", "--missing-ok") // a partial clone lacks some files
		return err
	})
	return edited, err
}

// MergeCommits merges two commits without touching any work tree. The files that conflict have markers in the tree.
func (o Overlay) MergeCommits(ctx context.Context, ours, theirs string) (tree string, conflicts []string, err error) {
	fields, err := o.Merger.Fields(ctx, "merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", ours, theirs)
	switch {
	case Exited(err, 129):
		return "", nil, protocol.Errorf(protocol.KindUnavailable, "this needs git 2.38 or later on the host").
			WithHint("upgrade git, or use `berth fetch`")
	case Exited(err, 1) && len(fields) == 1:
		return fields[0], []string{"(a renamed directory)"}, nil
	case Exited(err, 1) && len(fields) > 1:
		for _, name := range fields[1:] {
			// Git names the file that a directory displaced after the side that it came from.
			conflicts = append(conflicts, strings.TrimSuffix(strings.TrimSuffix(name, "~"+ours), "~"+theirs))
		}
		slices.Sort(conflicts)
		return fields[0], slices.Compact(conflicts), nil
	case err != nil:
		return "", nil, err
	case len(fields) != 1:
		return "", nil, errors.New("git merge-tree printed no tree")
	}
	return fields[0], nil, nil
}

// MergeTrees is MergeCommits with a base of the caller's choosing. Each of the three is a tree or a commit.
func (o Overlay) MergeTrees(ctx context.Context, base, ours, theirs string) (tree string, conflicts []string, err error) {
	if base, err = o.Scaffold(ctx, base+"^{tree}"); err != nil {
		return "", nil, err
	}
	if ours, err = o.Scaffold(ctx, ours+"^{tree}", base); err != nil {
		return "", nil, err
	}
	if theirs, err = o.Scaffold(ctx, theirs+"^{tree}", base); err != nil {
		return "", nil, err
	}
	return o.MergeCommits(ctx, ours, theirs)
}

// MergeFiles merges each of the paths by itself. One that conflicts is left out of the result.
func (o Overlay) MergeFiles(ctx context.Context, paths []string, base, ours, theirs Files) (Files, error) {
	merged, sides := Files{}, [3]Files{{}, {}, {}}
	for _, name := range paths {
		switch b, mine, other := base[name], ours[name], theirs[name]; {
		case b == mine:
			merged[name] = other
		case b == other || mine == other:
			merged[name] = mine
		case b.IsFile() && mine.IsFile() && other.IsFile():
			sides[0][name], sides[1][name], sides[2][name] = b, mine, other
		}
	}
	if len(sides[0]) == 0 {
		return merged, nil
	}
	var trees [3]string
	for i, side := range sides {
		tree, err := o.EditTree(ctx, "", side)
		if err != nil {
			return nil, err
		}
		trees[i] = tree
	}
	tree, conflicts, err := o.MergeTrees(ctx, trees[0], trees[1], trees[2])
	if err != nil {
		return nil, err
	}
	files, err := o.FilesAt(ctx, tree, sides[0].Paths())
	for name, entry := range files {
		if _, conflicted := slices.BinarySearch(conflicts, name); !conflicted {
			merged[name] = entry
		}
	}
	return merged, err
}
