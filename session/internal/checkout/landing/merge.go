// Package landing puts commits that are already on the host into the user's branches and files. It works each
// result out among objects first, so that a conflict changes nothing. It never reads a sandbox.
package landing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/docker/go-units"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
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
		var u git.Updates
		u.Move(git.Heads+branch, from, to)
		return u.Apply(ctx, d.Repo, "merge "+d.Sandbox)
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
	if failure, ok := errors.AsType[*git.Failure](err); ok && strings.Contains(failure.Said, " would ") {
		var paths []string
		for line := range strings.Lines(failure.Said) {
			if name, listed := strings.CutPrefix(line, "\t"); listed {
				paths = append(paths, strings.TrimSuffix(name, "\n"))
			}
		}
		const format = "the merge would overwrite your own uncommitted work in %s, and nothing was changed: %s"
		return fileset.Errorf(protocol.KindConflict, paths, format, tree).WithHint("commit or stash that first")
	}
	return err
}

// spareRoom is for directories, refs and their logs.
const spareRoom = 256 << 10

// checkRoom refuses a write that might not fit. Git deletes a file before it writes the new one, and
// does not go back if the disk fills. The files that are replaced are not counted as room, since they may be open.
func checkRoom(ctx context.Context, h *git.Host, tree, gitDir string, differences []git.Difference) error {
	var disk syscall.Statfs_t
	// Some file systems do not tell.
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
