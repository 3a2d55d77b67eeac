// Package landing puts an outcome that is already on the host into the user's branches and files. It works out every file
// among objects first, and each landing is whole or not begun. It never reads the sandbox that the work came from.
package landing

import (
	"context"
	"os"
	"path/filepath"
	"syscall"

	"github.com/docker/go-units"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
)

// Destination is the user's repository, as the place where one sandbox's work lands.
type Destination struct {
	*git.Host
	// Sandbox is the name for messages, ID the sandbox's id, and OwnDir its directory on the host.
	Sandbox, ID, OwnDir string
	// Tree is a work tree of the user's. It may be "", or gone.
	Tree string
	// IsSandboxTree tells the worktree of any sandbox from the user's own.
	IsSandboxTree func(tree string) bool
	// Sharing returns the guest of a running sandbox that shares a host tree, or nil.
	Sharing func(tree string) *guest.Client
	// Save records what a landing in a tree has set out to do or, if done is set, that it is over.
	Save func(intent Intent, done bool) error
}

// Move is that of a branch.
type Move struct {
	Branch string `json:"branch"`
	Old    string `json:"old"`
	New    string `json:"new"`
}

// TreeOf returns the work tree whose files must move with a branch, or "". It fails if the branch must not move.
func (d Destination) TreeOf(ctx context.Context, branch string) (string, error) {
	if err := hostrepo.CheckMovable(d.Host, branch); err != nil {
		return "", err
	}
	tree, err := hostrepo.CheckedOutAt(ctx, d.Host, branch, d.Tree)
	switch {
	case err != nil:
		return "", err
	case d.IsSandboxTree(tree):
		return "", protocol.Errorf(protocol.KindBusy, "%s is the branch of a sandbox, at %s", branch, tree).
			WithHint("merge into another, or remove that sandbox first")
	case tree == "" || !fileset.Exists(tree):
		return "", nil
	}
	return tree, nil
}

// MoveBranch moves one that no work tree has checked out.
func (d Destination) MoveBranch(ctx context.Context, m Move) error {
	defer hostrepo.Lock(d.Dir)()
	tree, err := d.TreeOf(ctx, m.Branch)
	if err != nil {
		return err
	}
	if tree != "" {
		return protocol.Errorf(protocol.KindBusy, "%s has just been checked out at %s, and nothing was changed", m.Branch, tree).
			WithHint("try again")
	}
	return d.UpdateRefs(ctx, "merge "+d.Sandbox, git.Move(git.Heads+m.Branch, m.Old, m.New))
}

// spareRoom is the disk space that checkRoom allows for directories, refs and their logs.
const spareRoom = 256 << 10

// checkRoom refuses a write that might not fit. The files that are replaced are not counted as room, since they may be open.
func checkRoom(ctx context.Context, repo git.Repo, tree, gitDir string, edits []git.Difference) error {
	var disk syscall.Statfs_t
	// Some file systems do not report their size.
	if syscall.Statfs(tree, &disk) != nil || disk.Blocks == 0 {
		return nil //nolint:nilerr // git finds out
	}
	var ids []string
	for _, d := range edits {
		if d.New.Exists() {
			ids = append(ids, d.New.ID)
		}
	}
	sizes, err := repo.Sizes(ctx, ids)
	if err != nil {
		return err
	}
	const block = 4096
	needed := int64(spareRoom)
	for _, id := range ids {
		needed += (sizes[id] + block - 1) / block * block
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
