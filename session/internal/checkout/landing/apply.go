package landing

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// Apply writes one repository's work into a work tree of the user's, uncommitted and unstaged. The caller sets the first
// group of fields, and calls Prepare, Write and Close. Its trees hold only the paths that the sandbox changed.
type Apply struct {
	// Tree is the work tree, and Prefix its path in messages.
	Tree, Prefix string
	// The work is what leads from Base to the commit Work, at Paths or else everywhere.
	Base, Work string
	Paths      []string
	// Record remembers what has been applied, or is "". It is a commit of those paths as they were
	// written, whose parent has them as the base had them. Prepare sets it to its next value.
	Record string

	// Differences is what Prepare found to apply.
	Differences []git.Difference

	to Destination
	// disk is git on the user's tree, with a scratch index that holds the tree onDisk.
	disk    git.Repo
	scratch []string
	// edits lead from the tree onDisk to the tree wanted.
	onDisk, wanted string
	edits          []git.Difference
}

// Close deletes the scratch files.
func (a *Apply) Close() {
	for _, index := range a.scratch {
		_ = os.Remove(index) // git may never have written it
	}
}

// Prepare merges the work with the files as they are on disk, and writes none of them.
func (a *Apply) Prepare(ctx context.Context, to Destination) error {
	a.to = to
	current, err := to.Differences(ctx, a.Base, a.Work, a.Paths...)
	if err != nil {
		return err
	}
	isSubmodule := func(d git.Difference) bool { return d.Old.Mode == git.ModeGitlink || d.New.Mode == git.ModeGitlink }
	current = slices.DeleteFunc(current, isSubmodule)
	past, undone, err := a.readRecord(ctx, current)
	a.Differences = slices.Concat(current, undone)
	if err != nil || len(a.Differences) == 0 {
		return err
	}
	untouched := maps.Clone(past)
	for _, d := range a.Differences {
		delete(untouched, d.Path)
	}
	if _, a.Record, err = a.commitSides(ctx, append(slices.Collect(maps.Values(untouched)), current...)); err != nil {
		return err
	}
	if err := a.readDisk(ctx); err != nil {
		return err
	}
	conflicts, err := a.merge(ctx)
	if conflicts != nil && len(past) > 0 {
		for i, d := range a.Differences {
			switch earlier, ok := past[d.Path]; {
			case !ok || !slices.Contains(conflicts, d.Path):
			case i < len(current):
				// What was applied before is on disk, and conflicts with later work on the same lines.
				a.Differences[i].Old = earlier.New
			default:
				// The user has built on a change that the sandbox has undone, so it stays.
				a.Differences[i].New = d.Old
			}
		}
		conflicts, err = a.merge(ctx)
	}
	if err != nil {
		return err
	}
	for i, name := range conflicts {
		conflicts[i] = path.Join(a.Prefix, name)
	}
	if conflicts != nil {
		const format = "%s conflicts with the files in %s, and nothing was changed: %s"
		return fileset.Errorf(protocol.KindConflict, conflicts, format, to.Sandbox, a.Tree).
			WithHint("name the other paths to apply only those, or commit your changes and run `berth update %s`", to.Sandbox)
	}
	if a.edits, err = to.Differences(ctx, a.onDisk, a.wanted); err != nil {
		return err
	}
	return checkRoom(ctx, to.Host, a.Tree, to.Dir, a.edits)
}

// Write returns the paths that it wrote. It fails, and changes nothing, if a file is no longer as Prepare found it.
func (a *Apply) Write(ctx context.Context) (written []string, err error) {
	if err := a.disk.Run(ctx, dense("read-tree", "-m", "-u", a.onDisk, a.wanted)...); err != nil {
		return nil, err
	}
	for _, d := range a.edits {
		written = append(written, path.Join(a.Prefix, d.Path))
	}
	return written, nil
}

// readRecord returns what was applied before, by path, and the differences that undo
// those of Paths which the sandbox has since put back as they were.
func (a *Apply) readRecord(ctx context.Context, current []git.Difference) (map[string]git.Difference, []git.Difference, error) {
	if a.Record == "" {
		return nil, nil, nil
	}
	all, allErr := a.to.Differences(ctx, a.Record+"^", a.Record)
	asked, askedErr := a.to.Differences(ctx, a.Record+"^", a.Record, a.Paths...)
	// The base may have taken a path further, which is not the sandbox's doing.
	moved, err := a.to.Differences(ctx, a.Record+"^", a.Base)
	var undone []git.Difference
	stillChanged := byPath(slices.Concat(current, moved))
	for _, d := range asked {
		if _, ok := stillChanged[d.Path]; !ok {
			undone = append(undone, git.Difference{Path: d.Path, Old: d.New, New: d.Old})
		}
	}
	return byPath(all), undone, cmp.Or(allErr, askedErr, err)
}

// newIndex names a scratch index. It is in the git directory, because git may run in a sandbox that shares the tree.
func (a *Apply) newIndex(gitDir string) string {
	a.scratch = append(a.scratch, filepath.Join(gitDir, "berth-index-"+rand.Text()))
	return a.scratch[len(a.scratch)-1]
}

// readDisk makes a tree of what the user has at the changed paths, ignored or not, and of whatever is in their way.
func (a *Apply) readDisk(ctx context.Context) error {
	repo, err := hostrepo.OpenTree(ctx, a.to.Host, a.Tree, a.to.Sharing)
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(a.Tree)
	if err != nil {
		return err
	}
	defer root.Close()
	var present []string
	for _, d := range a.Differences {
		name, info := obstacle(root, d.Path)
		if info != nil && !info.IsDir() {
			present = append(present, name)
		} else if info != nil {
			err = errors.Join(err, fs.WalkDir(root.FS(), name, func(name string, entry fs.DirEntry, err error) error {
				if err == nil && !entry.IsDir() {
					present = append(present, name)
				}
				return err
			}))
		}
	}
	if err != nil {
		return err
	}
	a.disk = review.WithIndex(repo, a.newIndex(project.At(a.Tree).GitDir))
	if err := a.disk.WithInput(strings.Join(present, "\x00")).Run(ctx, dense("update-index", "--add", "-z", "--stdin")...); err != nil {
		return err
	}
	a.onDisk, err = a.disk.ID(ctx, dense("write-tree")...)
	return err
}

// obstacle returns what is at a path, or the first thing above it that is not a directory.
func obstacle(root *os.Root, name string) (string, fs.FileInfo) {
	if parent := path.Dir(name); parent != "." {
		if above, info := obstacle(root, parent); info == nil || !info.IsDir() {
			return above, info
		}
	}
	info, _ := root.Lstat(name) // nil if nothing is there
	return name, info
}

// dense keeps the rules of a sparse checkout from a scratch index.
func dense(args ...string) []string {
	return append([]string{"-c", "core.sparseCheckout=false"}, args...)
}

// merge sets wanted to the three-way merge of the disk and the differences.
func (a *Apply) merge(ctx context.Context) (conflicts []string, err error) {
	base, work, err := a.commitSides(ctx, a.Differences)
	if err != nil {
		return nil, err
	}
	ours, err := a.to.Scaffold(ctx, a.onDisk, base)
	if err != nil {
		return nil, err
	}
	// These trees are too partial to tell a renamed directory by.
	merger := a.to.merger().WithEnv("GIT_CONFIG_PARAMETERS='merge.directoryRenames=false'")
	a.wanted, conflicts, err = merger.MergeTree(ctx, ours, work)
	for i, name := range conflicts {
		// Git names the file that a directory displaced after the side that it came from.
		if end := strings.LastIndex(name, "~"); end > 0 && git.IsID(name[end+1:]) {
			conflicts[i] = name[:end]
		}
	}
	return conflicts, err
}

func byPath(differences []git.Difference) map[string]git.Difference {
	all := make(map[string]git.Difference, len(differences))
	for _, d := range differences {
		all[d.Path] = d
	}
	return all
}

// commitSides makes a commit of the old sides of differences, and on it one of the new sides.
func (a *Apply) commitSides(ctx context.Context, differences []git.Difference) (before, after string, err error) {
	commit := func(parent string, side func(git.Difference) git.Entry) (string, error) {
		var entries strings.Builder
		for _, d := range differences {
			if entry := side(d); entry.Mode != git.ModeAbsent {
				entries.WriteString(entry.Mode + " " + entry.ID + "\t" + d.Path + "\x00")
			}
		}
		scratch := review.WithIndex(a.to.Repo, a.newIndex(a.to.Dir))
		if err := scratch.WithInput(entries.String()).Run(ctx, dense("update-index", "-z", "--index-info")...); err != nil {
			return "", err
		}
		tree, err := scratch.ID(ctx, dense("write-tree")...)
		if err != nil {
			return "", err
		}
		return a.to.Scaffold(ctx, tree, parent)
	}
	if before, err = commit("", func(d git.Difference) git.Entry { return d.Old }); err != nil {
		return "", "", err
	}
	after, err = commit(before, func(d git.Difference) git.Entry { return d.New })
	return before, after, err
}
