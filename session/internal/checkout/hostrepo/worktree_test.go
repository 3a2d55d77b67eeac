package hostrepo_test

import (
	"errors"
	"path/filepath"
	"sync"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
)

// Sandboxes of one repository are made and removed side by side, and git dies if a worktree goes while it lists them.
func TestWorktreesThatComeAndGoFailNoOtherCommand(t *testing.T) {
	ctx, dir := t.Context(), t.TempDir()
	for name, text := range map[string]string{"HEAD": "ref: refs/heads/main\n", "objects/info/packs": "", "refs/heads/.keep": ""} {
		rig.WriteFile(t, filepath.Join(dir, name), text)
	}
	env := protocol.Env{"HOME=" + t.TempDir(), "PATH=" + rig.Path(t), "GIT_CONFIG_NOSYSTEM=1"}
	h, err := git.Open(ctx, backends.Caller{Env: env}, dir)
	rig.Must(t, err)
	tree, err := h.WithInput("").ID(ctx, "mktree")
	rig.Must(t, err)
	commit, err := h.Scaffold(ctx, tree)
	rig.Must(t, err)
	rig.Must(t, h.UpdateRefs(ctx, "test", git.Set(git.Heads+"main", commit), git.Set(git.Heads+"idle", commit)))

	var churn sync.WaitGroup
	done := make(chan struct{})
	defer churn.Wait()
	defer close(done)
	for _, name := range []string{"a", "b", "c", "d"} {
		w := hostrepo.Worktree{CommonDir: dir, GitDir: filepath.Join(dir, "worktrees", name), Top: t.TempDir(), Path: ".", Sandbox: name}
		churn.Go(func() {
			for {
				select {
				case <-done:
					return
				default:
				}
				if err := errors.Join(w.Link(ctx, h, "", commit, hostrepo.Sparse{}), w.Unlink()); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	// The host has the commit, so it has no reason to ask this repository for it.
	missing := h.At(filepath.Join(dir, "missing"), "")
	for range 200 {
		rig.Must(t, hostrepo.CheckFree(ctx, h, "idle", ""))
		rig.Must(t, h.Receive(ctx, missing, []string{commit}, nil))
	}
}
