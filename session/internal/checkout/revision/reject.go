package revision

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/git"
)

// Rejection is the sandbox's state without a part of its work. Working it out changes nothing, and needs an overlay.
type Rejection struct {
	// Head is the commit that HEAD moves to. It may be the present one.
	Head string
	// Files are those that change in the work tree.
	Files git.Files
	// Conflicts are the files in which other work builds on that part. With any, the rest means nothing.
	Conflicts []string
}

// WithoutFiles puts files back as they were before the work. If commits have changed them, one more with that message undoes it.
func (r *Revision) WithoutFiles(ctx context.Context, paths []string, message string) (Rejection, error) {
	files, err := r.BaseAt(ctx, paths)
	if err != nil {
		return Rejection{}, err
	}
	committed, err := r.Git.FilesAt(ctx, r.Fork, paths)
	if err != nil {
		return Rejection{}, err
	}
	for _, name := range paths {
		if held, ok := r.held[name]; ok {
			committed[name] = held
		}
	}
	return r.reject(ctx, files, committed, message)
}

func (r *Revision) reject(ctx context.Context, files, committed git.Files, message string) (Rejection, error) {
	now, err := r.Git.FilesAt(ctx, r.Work, files.Paths())
	if err != nil {
		return Rejection{}, err
	}
	maps.DeleteFunc(files, func(name string, entry git.Entry) bool { return now[name] == entry })
	rejection := Rejection{Head: r.Head, Files: files}
	if r.Head == "" {
		return rejection, nil
	}
	if now, err = r.Git.FilesAt(ctx, r.Head, committed.Paths()); err != nil || maps.Equal(now, committed) {
		return rejection, err
	}
	tree, err := r.Overlay.EditTree(ctx, r.Head, committed)
	if err != nil {
		return Rejection{}, err
	}
	rejection.Head, err = r.Git.NewCommit(ctx, tree, message, r.Head)
	return rejection, err
}

// Reversed returns the files of the whole outcome from which some hunks of its patch have been taken out.
// options are those of `git apply` that choose this repository's part of the patch.
func (r *Revision) Reversed(ctx context.Context, patch string, options ...string) (differences []git.Difference, err error) {
	err = r.Overlay.WithTree(ctx, r.Whole.Tree, func(repo git.Repo) error {
		args := append([]string{"apply", "--cached", "--reverse", "--recount", "--whitespace=nowarn", "--no-ignore-whitespace"}, options...)
		if err := repo.WithInput(patch).Run(ctx, args...); err != nil {
			return err
		}
		tree, err := repo.ID(ctx, "write-tree", "--missing-ok")
		if err != nil {
			return err
		}
		differences, err = r.Git.Differences(ctx, r.Whole.Tree, tree)
		return err
	})
	return differences, err
}

// WithoutHunks makes the change that Reversed has returned in the sandbox's own files, and in its commits as far as they have the hunks.
func (r *Revision) WithoutHunks(ctx context.Context, differences []git.Difference, message string) (Rejection, error) {
	with, without := git.Sides(differences)
	paths := with.Paths()
	files, err := r.withChange(ctx, r.Work, with, without)
	if err != nil {
		return Rejection{}, err
	}
	if conflicts := slices.DeleteFunc(paths, files.Has); len(conflicts) > 0 {
		return Rejection{Conflicts: conflicts}, nil
	}
	committed := git.Files{}
	if r.Head != "" {
		if committed, err = r.withChange(ctx, r.Head, with, without); err != nil {
			return Rejection{}, err
		}
	}
	return r.reject(ctx, files, committed, message)
}

// withChange returns a commit's files after the change from one version to another, without those where that conflicts.
func (r *Revision) withChange(ctx context.Context, commit string, from, to git.Files) (git.Files, error) {
	files, err := r.Git.FilesAt(ctx, commit, from.Paths())
	if err != nil {
		return nil, err
	}
	return r.Overlay.MergeFiles(ctx, from.Paths(), from, files, to)
}

// WithoutCommit takes a commit with one parent out of the history. Those after it are made again without its change.
func (r *Revision) WithoutCommit(ctx context.Context, commit, parent string) (rejection Rejection, err error) {
	undone := func(other string) (tree string, err error) {
		var conflicts []string
		tree, conflicts, err = r.Overlay.MergeTrees(ctx, commit, other, parent)
		rejection.Conflicts = append(rejection.Conflicts, conflicts...)
		return tree, err
	}
	later, err := r.Git.Output(ctx, "rev-list", "--reverse", "--topo-order", "--ancestry-path", commit+".."+r.Head, "--")
	if err != nil {
		return rejection, err
	}
	replaced := map[string]string{commit: parent}
	for _, old := range strings.Fields(later) {
		tree, err := undone(old)
		if err != nil || len(rejection.Conflicts) > 0 {
			return rejection, err
		}
		if replaced[old], err = r.rewrite(ctx, old, tree, replaced); err != nil {
			return rejection, err
		}
	}
	tree, err := undone(r.Work)
	if err != nil {
		return rejection, err
	}
	differences, err := r.Git.Differences(ctx, r.Work, tree)
	rejection.Head = replaced[r.Head]
	_, rejection.Files = git.Sides(differences)
	return rejection, err
}

// rewrite copies a commit with another tree and other parents. It drops a signature, which would no longer hold.
func (r *Revision) rewrite(ctx context.Context, commit, tree string, replaced map[string]string) (string, error) {
	object, err := r.Git.Output(ctx, "cat-file", "commit", commit)
	if err != nil {
		return "", err
	}
	header, message, _ := strings.Cut(object, "\n\n")
	lines := []string{"tree " + tree}
	for line := range strings.SplitSeq(header, "\n") {
		switch key, value, _ := strings.Cut(line, " "); {
		case key == "parent" && replaced[value] != "":
			lines = append(lines, "parent "+replaced[value])
		case key == "parent" || key == "author" || key == "committer" || key == "encoding":
			lines = append(lines, line)
		}
	}
	return r.Git.WithInput(strings.Join(lines, "\n")+"\n\n"+message).ID(ctx, "hash-object", "-t", "commit", "-w", "--stdin")
}
