//go:build linux

package checkpoints_test

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestAutomaticCheckpointsAreThinnedToTheBound(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.AddConfig("[checkpoints]\nmax_size = '4m'\n")
	const turn = "head -c 500000 /dev/urandom > data; cksum < data"
	w.Create("quiet", "mountless")
	w.AgentRun("quiet", "-p", turn)
	w.Create("fix", "worktree")
	manual := w.Sh("fix", turn)
	w.OK("checkpoint", "fix", "-m", "mine")
	var sums []string
	for range 14 {
		sums = append(sums, w.AgentRun("fix", "-p", turn).Text)
	}
	rig.Eventually(t, "the store fits", func() bool { return w.StoreSize() < 4<<20 })
	e2e.Equal(t, "some were dropped, and some kept", len(w.History("fix")) < 20 && len(w.History("fix")) > 4, true)

	w.Rewind("fix")
	e2e.Equal(t, "before the last turn", w.Sh("fix", "cksum < data"), strings.TrimSpace(sums[len(sums)-2]))
	w.Rewind("fix", "mine")
	e2e.Equal(t, "at the user's own", w.Sh("fix", "cksum < data"), manual)
	e2e.Equal(t, "another sandbox's last", w.Sh(w.OK("fork", "quiet", "--from", w.History("quiet")[len(w.History("quiet"))-1].ID), "wc -c < data"), "500000")
}

func TestSandboxesShareContentAndForceDeletesIt(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Script("head -c 3000000 /dev/urandom > data")
	w.Create("empty", "mountless")
	w.Checkpoint("empty")
	for _, name := range e2e.Argv("a b c") {
		w.Create(name, "worktree", "--copy", "data")
		w.Checkpoint(name)
	}
	e2e.Equal(t, "copies in the store", w.StoreSize()/3e6, 1)
	w.OK("rm", "--force", "a", "b", "c")
	rig.Eventually(t, "the content has gone", func() bool { return w.StoreSize() < 1e6 })
}

func TestAFileThatIsTooLargeIsNamedAndNeverLost(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.ExpireSoon()
		w.AddConfig("[checkpoints]\nmax_size = '1m'\n")
		w.Create("fix", "clone")
		id := w.Checkpoint("fix")
		w.Sh("fix", "head -c 2000000 /dev/zero > large; echo small > small")
		e2e.WantIn(w, w.Run("checkpoint", "fix").Stderr, "too large", ": large")
		e2e.WantIn(w, fmt.Sprint(w.Rewind("fix", id).Notes), "left as it is", "large")
		e2e.Equal(w, "after a rewind", w.Status("fix"), "created large")

		for _, file := range []string{"large", "/tmp/large"} {
			w.Sh("fix", "mv large "+file+" 2>/dev/null; true")
			w.OK("rm", "fix")
			e2e.WantIn(w, w.Run("prune").Stderr, "fix is kept", "no checkpoint holds "+file)
			w.OK("restore", "fix")
			e2e.Equal(w, "the size of "+file, w.Sh("fix", "wc -c < "+file), "2000000")
		}
		e2e.WantIn(w, w.Run("recreate", "fix").Stderr, "no checkpoint can hold /tmp/large", "/tmp/large", "--force")
		w.Sh("fix", "test -e /tmp/large")
		w.OK("recreate", "fix", "--force")
	})
}

func TestAHiddenFileKeepsAWorktreeFromExpiry(t *testing.T) {
	w := expiringWorld(t)
	rig.WriteFile(t, w.Create("fix", "worktree", "--hide", "secret").HostPath+"/secret", "the user's")
	w.OK("stop", "fix")
	w.Sh("fix", "test ! -s secret")
	w.OK("rm", "fix")
	w.WantPruned("", "", "fix")
	w.OK("restore", "fix")
	e2e.Equal(t, "the file", rig.ReadFile(t, w.OK("path", "fix")+"/secret"), "the user's")
}

func TestADamagedStoreKeepsASandboxFromExpiry(t *testing.T) {
	w := expiringWorld(t)
	w.Create("fix", "clone")
	w.Sh("fix", "echo work > file")
	w.OK("rm", "fix")
	w.In(w.State("checkpoints")).Script("rm -f */objects/pack/*")
	w.WantPruned("", "", "fix")
	w.OK("restore", "fix")
	e2e.Equal(t, "the file", w.Sh("fix", "cat file"), "work")
	id := w.Checkpoint("fix")
	w.Sh("fix", "rm file")
	w.Rewind("fix", id)
	e2e.Equal(t, "the file, from a later checkpoint", w.Sh("fix", "cat file"), "work")
}

func TestAFullDiskLosesNothing(t *testing.T) {
	t.Parallel()
	rig.NeedRoot(t)
	disk := rig.TempDir(t)
	rig.Must(t, syscall.Mount("none", disk, "tmpfs", 0, "size=96m,mode=755"))
	t.Cleanup(func() { rig.Must(t, syscall.Unmount(disk, syscall.MNT_DETACH)) })
	w := e2e.NewWorldIn(t, disk, "native")
	w.ExpireSoon()
	withRoom := func(free int64, args ...string) e2e.Outcome {
		if err := os.WriteFile(disk+"/filler", make([]byte, 96<<20), 0o644); !errors.Is(err, syscall.ENOSPC) {
			t.Fatal("filling the disk:", err)
		}
		defer os.Remove(disk + "/filler")
		info, err := os.Stat(disk + "/filler")
		rig.Must(t, errors.Join(err, os.Truncate(disk+"/filler", info.Size()-free)))
		return w.Run(args...)
	}
	const fill = "for f in a b c; do head -c 400000 /dev/urandom > $f; done; git add a; git commit -qm More"
	w.Create("fix", "worktree")
	w.Sh("fix", fill)
	earlier, id := stateOf(w, "fix"), w.Checkpoint("fix")
	var codes []int
	// The disk fills during the checkpoint, during the rewind, and not at all.
	for _, free := range []int64{0, 600e3, 2000e3, 2600e3, 6000e3} {
		w.Sh("fix", fill)
		want, got := stateOf(w, "fix"), withRoom(free, "rewind", "fix", id)
		if codes = append(codes, got.Code); got.Code == 0 {
			want = earlier
		} else if said := strings.ToLower(got.Stderr); !strings.Contains(said, "space") && !strings.Contains(said, "disk") {
			t.Errorf("it does not name the disk: %s", got.Stderr)
		}
		wantState(w, fmt.Sprint("with ", free, " bytes free"), stateOf(w, "fix"), want)
	}
	e2e.Equal(t, "some failed, and the last did not", slices.Contains(codes, 1) && codes[len(codes)-1] == 0, true)

	w.Sh("fix", fill+"; echo kept > /tmp/note")
	want := stateOf(w, "fix")
	e2e.WantIn(t, withRoom(600e3, "rm", "fix").Stderr, "could not be checked")
	w.WantPruned("", "", "fix")
	w.OK("restore", "fix")
	wantState(w, "after a removal with no checkpoint", stateOf(w, "fix"), want)
}

func TestARewindThatWasCutShortIsFinishedAndSparesLaterEdits(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	made := w.Create("fix", "worktree")
	w.Sh("fix", "echo old | tee a b > c")
	id := w.Checkpoint("fix")
	w.Sh("fix", "echo new | tee a b > c")
	gate := w.NewGate()
	gate.HoldHostGit("--buffer")
	rewind := w.Background("rewind", "fix", id)
	gate.AwaitReached()
	w.KillHost()
	rewind()
	gate.Open()
	// This is as if the guest had died with one file done, and the user had then worked on.
	w.In(made.HostPath).Script("echo old > a; echo mine > c; echo half > .berth-staged-x-1")
	e2e.Equal(t, "the files", e2e.OneLine(w.Sh("fix", "cat a b c; git status --short")), "old old mine ?? a ?? b ?? c")
	e2e.Equal(t, "the state", w.Inspect("fix").State, protocol.StateRunning)
}

func TestAStashThatWasHalfRewoundIsFinished(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	record := w.State("sandboxes/" + w.Create("fix", "shared").ID + "/record.json")
	w.Script("for n in 1 2; do echo $n >> README.md; git stash -q; done")
	want, id := w.Git("stash", "list"), w.Checkpoint("fix")
	w.Script("git stash clear; echo 3 >> README.md; git stash -q")
	w.Rewind("fix", id)
	history := w.History("fix")
	w.OK("host", "stop")
	// This is as if the host had died with one of the two entries written.
	w.Git("stash", "drop", "-q")
	intent := `{"rewinding": {"from": "` + history[len(history)-1].ID + `", "to": "` + id + `"},`
	rig.WriteFile(t, record, intent+rig.ReadFile(t, record)[1:])
	e2e.Equal(t, "the stash", w.Sh("fix", "git stash list"), want)
}
