package landing

import (
	"context"
	"maps"

	"github.com/berth/berth/session/internal/git"
)

// A record remembers changes that the user's tree has, uncommitted, in common with a sandbox. It is a commit of only those paths
// as the sandbox had them. Its first parent has them as they were before, and a second is the record that it replaced.

// readRecord returns the two sides. A record that git has lost counts as empty, which can only turn a landing into a conflict.
func readRecord(ctx context.Context, repo git.Repo, record string) (before, after git.Files) {
	var differences []git.Difference
	if record != "" {
		differences, _ = repo.Differences(ctx, record+"^", record)
	}
	return git.Sides(differences)
}

// Remembered returns the files in a record, as the sandbox had them.
func Remembered(ctx context.Context, repo git.Repo, record string) git.Files {
	_, files := readRecord(ctx, repo, record)
	return files
}

// Extend returns a record that has these paths in place of those in another, which may be "".
func Extend(ctx context.Context, overlay git.Overlay, record string, before, after git.Files) (string, error) {
	allBefore, allAfter := readRecord(ctx, overlay.Repo, record)
	if has, _ := overlay.Has(ctx, []string{record}); len(has) == 0 {
		record = ""
	}
	maps.Copy(allBefore, before)
	maps.Copy(allAfter, after)
	parent, err := commitOf(ctx, overlay, allBefore)
	if err != nil {
		return "", err
	}
	return commitOf(ctx, overlay, allAfter, parent, record)
}

// commitOf makes a commit of only these files.
func commitOf(ctx context.Context, overlay git.Overlay, files git.Files, parents ...string) (string, error) {
	tree, err := overlay.EditTree(ctx, "", files)
	if err != nil {
		return "", err
	}
	return overlay.Scaffold(ctx, tree, parents...)
}
