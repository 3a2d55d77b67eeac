//go:build linux

package lifecycle_test

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestPruneTakesWhatIsIdleOnEveryBackendAndLosesNoWork(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	w.AddConfig(e2e.ScriptedAgents)
	w.Create("idle", "worktree", "--backend", "native")
	w.Create("boxed", "mountless")
	for _, name := range e2e.Argv("pinned server reached working") {
		w.Create(name, "worktree", "--backend", "native")
	}
	other := w.In(w.NewRepo("other"))
	other.Create("elsewhere", "shared", "--backend", "native")
	w.Sh("idle", "echo work > file")
	w.Sh("boxed", "echo work > file")
	w.OK("stop", "boxed")
	w.OK("pin", "pinned")
	w.Sh("server", "sleep 1000 >/dev/null 2>&1 &")
	holdSSH(w, "reached")
	w.Detach("working", "-p", "echo ready; sleep 1000")

	w.WantPruned("", "", "")
	w.WantPruned("--idle 1h --max-age 7d", "", "")
	w.WantPruned("--max-age 1ms --dry-run --all", "boxed elsewhere idle", "pinned reached server working")
	e2e.Equal(t, "the state after a dry run", w.Inspect("boxed").State, protocol.StateStopped)
	pruned, _ := w.Prune("--idle", "1ms")
	e2e.Equal(t, "pruned when idle", pruned, "boxed idle")

	w.AddConfig("[prune]\nkeep_removed = '1ms'")
	w.WantPruned("", "boxed idle", "")
	for _, name := range e2e.Argv("idle boxed") {
		w.OK("restore", name)
		e2e.Equal(t, "the work in "+name, w.Sh(name, "cat file"), "work")
	}
	w.OK("unpin", "pinned")
	w.WantPruned("--max-age 1ms --dry-run", "boxed idle pinned", "reached server working")
}

func TestAWorktreeThatTheUserEditsIsNotIdle(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	edited := w.Create("edited", "worktree")
	w.Create("idle", "worktree")
	rig.Eventually(t, "both are idle", func() bool { pruned, _ := w.Prune("--idle", "3s", "--dry-run"); return pruned == "edited idle" })
	rig.Must(t, os.Chtimes(edited.HostPath+"/README.md", time.Now(), time.Now()))
	w.WantPruned("--idle 3s --dry-run", "idle", "")
}

func TestPruneOfMergedSandboxes(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	for name, checkout := range map[string]string{
		"fresh": "worktree", "here": "shared", "unmerged": "worktree", "by-hand": "worktree", "squashed": "clone", "dirty": "worktree",
		"more": "clone",
	} {
		if w.Create(name, checkout); name != "fresh" && name != "here" {
			w.Sh(name, e2e.Commits(name))
		}
	}
	w.Git("merge", "-q", "berth/by-hand")
	w.OK("merge", "squashed", "--squash")
	w.OK("merge", "dirty")
	w.OK("merge", "more")
	w.Sh("dirty", "echo x > untracked")
	w.Sh("more", e2e.Commits("later"))
	w.OK("stop", "squashed")
	w.WantPruned("--merged --dry-run", "by-hand squashed", "")
	e2e.Equal(t, "the state after a look", w.Inspect("squashed").State, protocol.StateStopped)
	w.WantPruned("--merged", "by-hand squashed", "")
}

func TestExpiryKeepsACheckpointOfWhatHasNotLanded(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	for _, name := range e2e.Argv("clean branch deleted pinned") {
		w.Create(name, "worktree")
	}
	w.Sh("branch", e2e.Commits("one"))
	w.Sh("deleted", e2e.Commits("two"))
	w.OK("pin", "pinned")
	run := w.AgentRun("clean", "-p", "true")
	w.OK("rm", "clean", "branch", "deleted", "pinned")
	w.Git("branch", "-D", "berth/deleted")
	w.WantPruned("", "", "")

	w.ConfigureProject("[prune]\nkeep_removed = '1ms'\nkeep_runs = '1ms'")
	w.Fails(1, e2e.Argv("prune"), "needs your trust")
	w.OK("trust", "--yes")
	w.WantPruned("", "branch clean deleted "+run.ID, "pinned")
	var left []string
	for _, s := range w.List("--removed") {
		left = append(left, fmt.Sprint(s.Name, " ", s.Expired))
	}
	e2e.Equal(t, "what is left, and has expired", strings.Join(left, ", "), "branch true, deleted true, pinned false")
	e2e.Equal(t, "the log is there", rig.Exists(run.LogPath), false)
	e2e.Equal(t, "the kept branch", w.Git("log", "-1", "--format=%s", "berth/branch"), "one")
	w.OK("restore", "deleted")
	e2e.Equal(t, "the work on the deleted branch", w.Sh("deleted", "cat two"), "two")

	w.WantPruned("", "", "pinned")
	w.Git("merge", "-q", "berth/branch")
	w.WantPruned("", "branch", "pinned")
	e2e.Equal(t, "what is left once that has landed", len(w.List("--removed")), 1)
}

func TestPruneClearsOnlyItsOwnLeftovers(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		neighbour := e2e.NewWorld(w.TB, map[bool]string{true: "docker", false: "native"}[w.UsesDocker()])
		neighbour.Create("theirs", "mountless", "--cache")
		lost, damaged := w.Create("lost", "mountless", "--cache"), w.Create("damaged", "mountless")
		w.OK("host", "stop")
		record := w.State("sandboxes/" + damaged.ID + "/record.json")
		whole := rig.ReadFile(w, record)
		rig.WriteFile(w, record, "{")
		rig.Must(w, os.RemoveAll(w.State("sandboxes/"+lost.ID)))

		pruned, kept := w.Prune()
		e2e.WantIn(w, pruned, lost.ID)
		e2e.WantIn(w, kept, "volume", lost.ID)
		pruned, _ = w.Prune("--force")
		e2e.Equal(w, "what --force deletes", pruned, kept)
		w.WantPruned("--force", "", "")

		w.OK("host", "stop")
		rig.WriteFile(w, record, whole)
		rig.WriteFile(w, w.State("guests/berth-old"), "")
		w.WantPruned("", "the old guest program "+w.State("guests/berth-old"), "")
		w.Sh("damaged", "head -c 3000000 /dev/zero > file")
		size := w.List("--size")[0].Size
		e2e.Equal(w, "the size is that of its file", size >= 3000000 && size < 4000000, true)
		neighbour.Sh("theirs", "true")
		w.OK("rm", "--force", "damaged")
		w.WantNothingLeft()
	})
}

func TestASandboxThatRunsOutOfReachIsNotIdle(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	secrets := w.State("sandboxes/" + w.Create("fix", "shared").ID + "/secrets.json")
	w.OK("exec", "fix", "--detach", "--", "sleep", "1000")
	w.OK("host", "stop")
	rig.Must(t, os.Rename(secrets, secrets+".away"))
	w.WantPruned("--max-age 1ms", "", "fix")
	rig.Must(t, os.Rename(secrets+".away", secrets))
}
