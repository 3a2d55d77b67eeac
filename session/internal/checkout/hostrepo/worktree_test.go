package hostrepo_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
)

// newRepository returns a bare repository whose branches main and idle are at commit.
func newRepository(t *testing.T) (h *git.Host, commit string) {
	ctx := t.Context()
	dir, err := filepath.EvalSymlinks(t.TempDir())
	rig.Must(t, err)
	for name, text := range map[string]string{"HEAD": "ref: refs/heads/main\n", "objects/info/packs": "", "refs/heads/.keep": ""} {
		rig.WriteFile(t, filepath.Join(dir, name), text)
	}
	env := protocol.Env{"HOME=" + t.TempDir(), "PATH=" + rig.Path(t), "GIT_CONFIG_NOSYSTEM=1"}
	h, err = git.Open(ctx, backends.Caller{Env: env}, dir)
	rig.Must(t, err)
	tree, err := h.WithInput("").ID(ctx, "mktree")
	rig.Must(t, err)
	commit, err = h.Scaffold(ctx, tree)
	rig.Must(t, err)
	rig.Must(t, h.UpdateRefs(ctx, "test", git.Set(git.Heads+"main", commit), git.Set(git.Heads+"idle", commit)))
	return h, commit
}

// repeat calls step in the background until the test ends.
func repeat(t *testing.T, step func(context.Context) error) {
	var running sync.WaitGroup
	var stop atomic.Bool
	running.Go(func() {
		for !stop.Load() {
			if err := step(context.Background()); err != nil {
				t.Error(err)
				return
			}
		}
	})
	t.Cleanup(func() {
		stop.Store(true)
		running.Wait()
	})
}

// wantCommandsToWork runs the commands that read what all sandboxes keep in the repository.
func wantCommandsToWork(t *testing.T, h *git.Host, commit string) {
	// The host has the commit. It turns to this repository, and fails, only if its check of that commit dies.
	missing := h.At(filepath.Join(h.Dir, "missing"), "")
	for range 100 {
		rig.Must(t, hostrepo.CheckFree(t.Context(), h, "idle", ""))
		rig.Must(t, h.Receive(t.Context(), missing, []string{commit}, nil))
	}
}

func TestWorktreesThatComeAndGoFailNoOtherCommand(t *testing.T) {
	h, commit := newRepository(t)
	var worktrees []hostrepo.Worktree
	for i := range 30 {
		gitDir := filepath.Join(h.Dir, "worktrees", fmt.Sprint("box", i))
		worktrees = append(worktrees, hostrepo.Worktree{CommonDir: h.Dir, GitDir: gitDir, Top: t.TempDir(), Path: "."})
	}
	for _, w := range worktrees {
		repeat(t, func(ctx context.Context) error {
			return errors.Join(w.Unlink(), w.Link(ctx, h, "", commit, hostrepo.Sparse{}))
		})
	}
	wantCommandsToWork(t, h, commit)
}

func TestPinsThatComeAndGoFailNoOtherCommand(t *testing.T) {
	h, commit := newRepository(t)
	pins := hostrepo.PinsOf("other")
	var updates []git.Update
	for i := range 100 {
		updates = append(updates, git.Set(pins.Synced(i), commit))
	}
	repeat(t, func(ctx context.Context) error {
		return errors.Join(h.UpdateRefs(ctx, "test", updates...), hostrepo.DeleteRefs(ctx, h, string(pins)))
	})
	wantCommandsToWork(t, h, commit)
}
