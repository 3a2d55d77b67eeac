//go:build linux

package main

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// prune returns the names of what went and of what is kept.
func (w *world) prune(flags ...string) (pruned, kept string) {
	w.Helper()
	result := decode[protocol.PruneResult](w, w.ok(append([]string{"prune", "--json"}, flags...)...))
	names := func(all []protocol.Pruned) string {
		var names []string
		for _, p := range all {
			names = append(names, p.Name)
		}
		slices.Sort(names)
		return strings.Join(names, " ")
	}
	return names(result.Pruned), names(result.Kept)
}

func (w *world) wantPruned(flags, pruned, kept string) {
	w.Helper()
	gotPruned, gotKept := w.prune(argv(flags)...)
	equal(w, "pruned by "+flags, gotPruned, pruned)
	equal(w, "kept by "+flags, gotKept, kept)
}

func TestPruneTakesWhatIsIdleOnEveryBackendAndLosesNoWork(t *testing.T) {
	w := parallelWorld(t, "docker")
	w.addConfig(scriptedAgents)
	w.create("idle", "worktree", "--backend", "native")
	w.create("boxed", "mountless")
	for _, name := range argv("pinned server reached working") {
		w.create(name, "worktree", "--backend", "native")
	}
	other := w.in(w.newRepo("other"))
	other.create("elsewhere", "shared", "--backend", "native")
	w.sh("idle", "echo work > file")
	w.sh("boxed", "echo work > file")
	w.ok("stop", "boxed")
	w.ok("pin", "pinned")
	w.sh("server", "sleep 1000 >/dev/null 2>&1 &")
	w.holdSSH("reached")
	w.detach("working", "-p", "echo ready; sleep 1000")

	w.wantPruned("", "", "")
	w.wantPruned("--idle 1h --max-age 7d", "", "")
	w.wantPruned("--max-age 1ms --dry-run --all", "boxed elsewhere idle", "pinned reached server working")
	equal(t, "the state after a dry run", w.inspect("boxed").State, protocol.StateStopped)
	pruned, _ := w.prune("--idle", "1ms")
	equal(t, "pruned when idle", pruned, "boxed idle")

	w.addConfig("[prune]\nkeep_removed = '1ms'")
	w.wantPruned("", "", "boxed idle")
	for _, name := range argv("idle boxed") {
		w.ok("restore", name)
		equal(t, "the work in "+name, w.sh(name, "cat file"), "work")
	}
	w.ok("unpin", "pinned")
	w.wantPruned("--max-age 1ms --dry-run", "boxed idle pinned", "reached server working")
}

func TestAWorktreeThatTheUserEditsIsNotIdle(t *testing.T) {
	w := parallelWorld(t, "native")
	edited := w.create("edited", "worktree")
	w.create("idle", "worktree")
	rig.Eventually(t, "both are idle", func() bool { pruned, _ := w.prune("--idle", "3s", "--dry-run"); return pruned == "edited idle" })
	rig.Must(t, os.Chtimes(edited.HostPath+"/README.md", time.Now(), time.Now()))
	w.wantPruned("--idle 3s --dry-run", "idle", "")
}

func TestPruneOfMergedSandboxes(t *testing.T) {
	w := parallelWorld(t, "native")
	for name, checkout := range map[string]string{
		"fresh": "worktree", "here": "shared", "unmerged": "worktree", "by-hand": "worktree", "squashed": "clone", "dirty": "worktree", "more": "clone",
	} {
		if w.create(name, checkout); name != "fresh" && name != "here" {
			w.sh(name, commits(name))
		}
	}
	w.git("merge", "-q", "berth/by-hand")
	w.ok("merge", "squashed", "--squash")
	w.ok("merge", "dirty")
	w.ok("merge", "more")
	w.sh("dirty", "echo x > untracked")
	w.sh("more", commits("later"))
	w.ok("stop", "squashed")
	w.wantPruned("--merged --dry-run", "by-hand squashed", "")
	equal(t, "the state after a look", w.inspect("squashed").State, protocol.StateStopped)
	w.wantPruned("--merged", "by-hand squashed", "")
}

func TestExpirySkipsWorkThatTheHostLacks(t *testing.T) {
	w := scriptedWorld(t)
	for _, name := range argv("clean branch deleted pinned") {
		w.create(name, "worktree")
	}
	w.sh("branch", commits("one"))
	w.sh("deleted", commits("two"))
	w.ok("pin", "pinned")
	run := w.agentRun("clean", "-p", "true")
	w.ok("rm", "clean", "branch", "deleted", "pinned")
	w.git("branch", "-D", "berth/deleted")
	w.wantPruned("", "", "")

	w.configureProject("[prune]\nkeep_removed = '1ms'\nkeep_runs = '1ms'")
	w.fails(1, argv("prune"), "needs your trust")
	w.ok("trust", "--yes")
	w.wantPruned("", "branch clean "+run.ID, "deleted pinned")
	equal(t, "the log is there", rig.Exists(run.LogPath), false)
	equal(t, "the kept branch", w.git("log", "-1", "--format=%s", "berth/branch"), "one")
	w.ok("restore", "deleted")
	equal(t, "the work on the deleted branch", w.sh("deleted", "cat two"), "two")
}

func TestPruneClearsOnlyItsOwnLeftovers(t *testing.T) {
	onEachBackend(t, func(w *world) {
		neighbour := newWorld(w.TB, map[bool]string{true: "docker", false: "native"}[w.usesDocker()])
		neighbour.create("theirs", "mountless", "--cache")
		lost, damaged := w.create("lost", "mountless", "--cache"), w.create("damaged", "mountless")
		w.ok("host", "stop")
		record := w.state("sandboxes/" + damaged.ID + "/record.json")
		whole := rig.ReadFile(w, record)
		rig.WriteFile(w, record, "{")
		rig.Must(w, os.RemoveAll(w.state("sandboxes/"+lost.ID)))

		pruned, kept := w.prune()
		wantIn(w, pruned, lost.ID, "cache")
		wantIn(w, kept, "volume", lost.ID)
		pruned, _ = w.prune("--force")
		equal(w, "what --force deletes", pruned, kept)
		w.wantPruned("--force", "", "")

		w.ok("host", "stop")
		rig.WriteFile(w, record, whole)
		rig.WriteFile(w, w.state("guests/berth-old"), "")
		w.wantPruned("", "the old guest program "+w.state("guests/berth-old"), "")
		w.sh("damaged", "head -c 3000000 /dev/zero > file")
		size := w.list("--size")[0].Size
		equal(w, "the size is that of its file", size >= 3000000 && size < 4000000, true)
		neighbour.sh("theirs", "true")
		w.ok("rm", "--force", "damaged")
		w.wantNothingLeft()
	})
}

func TestASandboxThatRunsOutOfReachIsNotIdle(t *testing.T) {
	w := parallelWorld(t, "native")
	secrets := w.state("sandboxes/" + w.create("fix", "shared").ID + "/secrets.json")
	w.ok("exec", "fix", "--detach", "--", "sleep", "1000")
	w.ok("host", "stop")
	rig.Must(t, os.Rename(secrets, secrets+".away"))
	w.wantPruned("--max-age 1ms", "", "fix")
	rig.Must(t, os.Rename(secrets+".away", secrets))
}
