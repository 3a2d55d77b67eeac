// Package landing puts commits that are already on the host into the user's branches and files. It works each
// result out among objects first, so that a conflict changes nothing. It never reads a sandbox.
package landing

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/docker/go-units"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// Destination is the user's repository, as the place where one sandbox's work lands.
type Destination struct {
	*git.Host
	// Sandbox is the name for messages.
	Sandbox string
	// Tree is the user's work tree, whose attributes govern a merge. It may be "", or gone.
	Tree string
	// Worktrees is the directory that holds every sandbox's worktree.
	Worktrees string
	// Sharing returns the guest of a running sandbox that shares a host tree, or nil.
	Sharing func(tree string) *guest.Client
}

// Merge is a request to merge the commit Head of the branch From into the branch Into, which is at Old.
type Merge struct {
	From, Head, Into, Old string
	Squash                bool
	Message               string
	// Squashed is a commit whose work Into has from an earlier squash, or "".
	Squashed string
}

// Combine returns the commit that the branch should move to, and moves nothing.
func (d Destination) Combine(ctx context.Context, m Merge) (string, protocol.MergeOutcome, error) {
	if merged, err := d.IsAncestor(ctx, m.Head, m.Old); merged || err != nil {
		return m.Old, protocol.UpToDate, err
	}
	if ahead, err := d.IsAncestor(ctx, m.Old, m.Head); ahead && !m.Squash || err != nil {
		return m.Head, protocol.FastForward, err
	}
	ours := m.Old
	if m.Squashed != "" {
		// With the last squash as a parent, only what came after it is merged.
		var err error
		if ours, err = d.Scaffold(ctx, m.Old+"^{tree}", m.Old, m.Squashed); err != nil {
			return "", "", err
		}
	}
	tree, conflicts, err := d.merger().MergeTree(ctx, ours, m.Head)
	if err != nil {
		return "", "", err
	}
	if conflicts != nil {
		return "", "", fileset.Errorf(protocol.KindConflict, conflicts,
			"%s conflicts with %s, and nothing was changed: %s", d.Sandbox, m.Into).
			WithHint("`berth update %s` puts the conflicts in the sandbox, to be solved there", d.Sandbox)
	}
	if !m.Squash {
		commit, err := d.NewCommit(ctx, tree, cmp.Or(m.Message, fmt.Sprintf("Merge branch '%s' into %s", m.From, m.Into)), m.Old, m.Head)
		return commit, protocol.Merged, err
	}
	if same, err := d.ID(ctx, "rev-parse", m.Old+"^{tree}"); same == tree || err != nil {
		return m.Old, protocol.UpToDate, err
	}
	subjects, err := d.Line(ctx, "log", "--reverse", "--no-merges", "--format=* %s", m.Head, "^"+ours)
	if err != nil {
		return "", "", err
	}
	message := "Squash the work of " + d.Sandbox + "\n\n" + subjects
	if !strings.Contains(subjects, "\n") && subjects != "" {
		message = subjects[2:]
	}
	commit, err := d.NewCommit(ctx, tree, cmp.Or(m.Message, message), m.Old)
	return commit, protocol.Squashed, err
}

// merger returns git that reads the attributes in the user's tree, if that is still there.
func (d Destination) merger() git.Repo {
	if d.Tree != d.Dir && fileset.IsDir(d.Tree) {
		return d.At(d.Dir, d.Tree)
	}
	return d.Repo
}

// Advance moves a branch forward, with the files of the work tree that has it checked out.
func (d Destination) Advance(ctx context.Context, branch, from, to string, differences []git.Difference) error {
	if err := hostrepo.CheckMovable(d.Host, branch); err != nil {
		return err
	}
	tree, err := hostrepo.CheckedOutAt(ctx, d.Host, branch, d.Tree)
	switch {
	case err != nil:
		return err
	case backends.Within(tree, d.Worktrees):
		return protocol.Errorf(protocol.KindBusy, "%s is the branch of a sandbox, at %s", branch, tree).
			WithHint("merge into another, or remove that sandbox first")
	case tree == "" || !fileset.Exists(tree):
		return d.UpdateRefs(ctx, "merge "+d.Sandbox, git.Move(git.Heads+branch, from, to))
	}
	repo, err := hostrepo.OpenTree(ctx, d.Host, tree, d.Sharing)
	if err == nil {
		err = checkRoom(ctx, d.Host, tree, project.At(tree).GitDir, differences)
	}
	if err != nil {
		return err
	}
	// This is not cancelled, because a fast-forward that stops halfway leaves the user's tree in neither state.
	err = repo.WithEnv("GIT_REFLOG_ACTION=berth: merge "+d.Sandbox).Run(context.WithoutCancel(ctx),
		"-c", "branch."+strings.ReplaceAll(branch, "=", "")+".mergeOptions=",
		"merge", "--quiet", "--ff-only", "--no-autostash", "--no-overwrite-ignore", "--no-stat", to)
	if failure, ok := errors.AsType[*git.Failure](err); ok && strings.Contains(failure.Stderr, " would ") {
		var paths []string
		for line := range strings.Lines(failure.Stderr) {
			if name, listed := strings.CutPrefix(line, "\t"); listed {
				paths = append(paths, strings.TrimSuffix(name, "\n"))
			}
		}
		const format = "the merge would overwrite your own uncommitted work in %s, and nothing was changed: %s"
		return fileset.Errorf(protocol.KindConflict, paths, format, tree).WithHint("commit or stash that first")
	}
	return err
}

// spareRoom is the disk space that checkRoom allows for directories, refs and their logs.
const spareRoom = 256 << 10

// checkRoom refuses a write that might not fit. Git deletes a file before it writes the new one, and
// does not go back if the disk fills. The files that are replaced are not counted as room, since they may be open.
func checkRoom(ctx context.Context, h *git.Host, tree, gitDir string, differences []git.Difference) error {
	var disk syscall.Statfs_t
	// Some file systems do not report their size.
	if syscall.Statfs(tree, &disk) != nil || disk.Blocks == 0 {
		return nil //nolint:nilerr // git finds out
	}
	var ids strings.Builder
	for _, d := range differences {
		ids.WriteString(d.New.ID + "\n")
	}
	sizes, err := h.WithEnv("GIT_NO_LAZY_FETCH=1").WithInput(ids.String()).Output(ctx, "cat-file", "--batch-check=%(objectsize)")
	if err != nil {
		return err
	}
	const block = 4096
	needed := int64(spareRoom)
	for line := range strings.Lines(sizes) {
		size, _ := strconv.ParseInt(strings.TrimSpace(line), 10, 64) // a deleted file has none
		needed += (size + block - 1) / block * block
	}
	if index, err := os.Stat(filepath.Join(gitDir, "index")); err == nil {
		needed += index.Size()
	}
	if free := float64(disk.Bavail) * float64(disk.Bsize); free < float64(needed) {
		return protocol.Errorf(protocol.KindUnavailable, "the disk of %s has %s free and this needs %s, so nothing was changed",
			tree, units.BytesSize(free), units.BytesSize(float64(needed))).
			WithHint("make room; `berth ls --size` and `berth prune` may help")
	}
	return nil
}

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
