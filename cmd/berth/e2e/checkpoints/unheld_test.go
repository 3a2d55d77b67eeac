//go:build linux

package checkpoints_test

import (
	"os"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// expireAndRestore returns what the removal said.
func expireAndRestore(w *e2e.World, sandbox string) string {
	w.Helper()
	said := w.Run("rm", sandbox).Stderr
	w.OK("prune")
	w.OK("restore", sandbox)
	return said
}

func TestWorkThatLooksLikeAToolsOwnFileIsKept(t *testing.T) {
	for _, file := range []string{
		"~/.claude/plans/p.md", "/tmp/claude-0/scratchpad/table.csv", "/tmp/claude-notes", "/tmp/jest_results.json",
		"~/.gradle/gradle.properties", "fixtures/node_modules/p/index.js",
	} {
		t.Run(file, func(t *testing.T) {
			w := expiringWorld(t)
			w.Create("fix", "worktree")
			w.Sh("fix", "mkdir -p $(dirname "+file+"); echo work > "+file)
			e2e.WantIn(t, expireAndRestore(w, "fix"), file)
			e2e.Equal(t, "the file", w.Sh("fix", "cat "+file), "work")
		})
	}
}

func TestRefsThatAreNamedLikeGitsTemporaryFilesAreKept(t *testing.T) {
	w := expiringWorld(t)
	w.Create("fix", "worktree")
	w.Sh("fix", "git switch -qc tmp_try; "+e2e.Commits("work")+"git tag objects/tmp_tag")
	want := stateOf(w, "fix")
	expireAndRestore(w, "fix")
	wantState(w, "after an expiry", stateOf(w, "fix"), want)
}

func TestWhatTheUserLeftInAWorktreeOutOfTheSandboxsSightIsKept(t *testing.T) {
	w := expiringWorld(t)
	w.Commit(".gitignore", "own\nnode_modules\n")
	staged := w.In(w.Create("staged", "worktree").HostPath)
	staged.Script("echo mine > b; git add b; rm b")
	e2e.WantIn(t, expireAndRestore(w, "staged"), "what you have staged in its worktree: b")
	e2e.Equal(t, "what was staged", staged.Git("show", ":b"), "mine")

	covered := w.In(w.Create("covered", "worktree", "--private", "own").HostPath)
	covered.Script("mkdir -p own; echo mine > own/db")
	expireAndRestore(w, "covered")
	e2e.Equal(t, "the file under a volume", covered.Read("own/db"), "mine\n")

	w.In(w.Create("installed", "worktree", "--private", "node_modules").HostPath).Script("mkdir -p node_modules; echo x > node_modules/x")
	w.OK("rm", "installed")
	w.OK("prune")
	w.Fails(1, e2e.Argv("restore installed"), "no removed sandbox")
}

func TestAFileThatIsSavedDuringARemovalKeepsItsSandboxFromExpiry(t *testing.T) {
	w := expiringWorld(t)
	tree := w.In(w.Create("fix", "worktree").HostPath)
	w.OK("host", "stop")
	gate := w.NewGate()
	gate.HoldHostGit("write-tree")
	removed := w.Background("rm", "fix")
	gate.AwaitReached()
	time.Sleep(20 * time.Millisecond) // the times of files lag behind the clock
	rig.WriteFile(t, tree.File("late"), "mine\n")
	gate.Open()
	e2e.Equal(t, "the removal", removed().Code, 0)
	w.OK("prune")
	w.OK("restore", "fix")
	e2e.Equal(t, "the file", tree.Read("late"), "mine\n")
}

func TestAFileThatIsTooLargeIsNotOverwrittenUnasked(t *testing.T) {
	w := expiringWorld(t)
	w.AddConfig("\n[checkpoints]\nmax_size = '1m'\n")
	w.Create("fix", "worktree", "--setup", "echo seed > dev.db")
	w.Sh("fix", "head -c 3000000 /dev/urandom > dev.db")
	for _, command := range []string{"recreate fix", "cp README.md fix:dev.db"} {
		got := w.Run(e2e.Argv(command)...)
		e2e.WantIn(t, got.Stderr, "no checkpoint can hold dev.db")
		e2e.Equal(t, "the size after "+command, w.Sh("fix", "wc -c < dev.db"), "3000000")
	}
	w.OK("recreate", "fix", "--force")
	e2e.Equal(t, "when forced", w.Sh("fix", "cat dev.db"), "seed")
}

func TestWhatSetUpOverwroteInTheUsersTreeOutlivesARunThatDidNothing(t *testing.T) {
	w := expiringWorld(t)
	w.Commit(".gitignore", ".env\n")
	rig.WriteFile(t, w.File(".env"), "mine\n")
	run := w.AgentRun("--checkout", "shared", "--setup", "echo example > .env", "-p", "true")
	w.OK("rewind", run.ID, w.History(run.ID)[0].ID, "--yes", "--", ".env")
	e2e.Equal(t, "the file", w.Read(".env"), "mine\n")
}

func TestWhatATurnOrARewindTookFromTheUsersTreeOutlivesExpiry(t *testing.T) {
	w := expiringWorld(t)
	rig.WriteFile(t, w.File("notes"), "before\n")
	w.Create("fix", "shared")
	run := w.AgentRun("fix", "-p", "git clean -fdxq")
	clean := w.Checkpoint("fix")
	rig.WriteFile(t, w.File("draft"), "after\n")
	w.Rewind("fix", clean)
	history := w.History("fix")
	undo := history[len(history)-1].ID
	e2e.WantIn(t, expireAndRestore(w, "fix"), run.Undo+" holds: notes", undo+" holds: draft")
	w.OK("rewind", "fix", run.Undo, "--yes", "--", "notes")
	w.OK("rewind", "fix", undo, "--yes", "--", "draft")
	e2e.Equal(t, "the files", w.Read("notes")+w.Read("draft"), "before\nafter\n")
}

func TestTmpOutlivesAWorktreeThatWasDeleted(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		for _, name := range []string{"running", "stopped"} {
			tree := w.Create(name, "worktree").HostPath
			w.Sh(name, "echo work > /tmp/report")
			if name == "stopped" {
				w.OK("stop", name)
			}
			rig.Must(w, os.RemoveAll(tree))
			w.OK("recreate", name)
			e2e.Equal(w, "in the "+name+" one", w.Sh(name, "cat /tmp/report README.md"), "work\n# A project")
		}
	})
}

func TestALargeFileOfSetUpsStaysDeleted(t *testing.T) {
	w := expiringWorld(t)
	w.Create("fix", "worktree", "--setup", "mkdir -p out; head -c 300000 /dev/urandom | tee out/gone > out/kept")
	w.Sh("fix", "rm out/gone; echo work > work")
	expireAndRestore(w, "fix")
	e2e.Equal(t, "what set-up wrote", w.Sh("fix", "ls out"), "kept")
}

func TestToolsThatAreMountedInTmpAreInNoCheckpoint(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	tools := rig.TempDir(t) + "/bin"
	w.Script("mkdir " + tools + "; head -c 3000000 /dev/urandom > " + tools + "/tool; chmod +x " + tools + "/tool")
	w.Env = w.Env.With("PATH=" + tools + ":" + w.Env.Get("PATH"))
	w.Create("fix", "worktree")
	w.Sh("fix", "command -v tool")
	w.Checkpoint("fix")
	if size := w.StoreSize(); size > 1e6 {
		t.Errorf("the store takes %d bytes", size)
	}
}

func TestARemovalThatKeepsItsInstanceAndFailsHalfwayIsFinished(t *testing.T) {
	w := expiringWorld(t)
	w.AddConfig("\n[checkpoints]\nmax_size = '1m'\n")
	w.Editor() // this keeps the host running
	obstacle := w.State("sandboxes/" + w.Create("fix", "worktree").ID + "/files")
	w.Sh("fix", "head -c 3000000 /dev/zero > /tmp/large; echo work > loose")
	rig.WriteFile(t, obstacle, "")
	e2e.Equal(t, "the removal", w.Run("rm", "fix").Code, 1)
	rig.Must(t, os.Remove(obstacle))
	rig.Eventually(t, "it is removed", func() bool { return len(w.List("--removed")) == 1 })
	w.OK("restore", "fix")
	e2e.Equal(t, "the work", w.Sh("fix", "cat loose; wc -c < /tmp/large"), "work\n3000000")
}
