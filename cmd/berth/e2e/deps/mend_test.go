//go:build linux

package deps_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

func TestANewLockFileIsInstalledBeforeTheNextRun(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	project(w, installScript, "")
	for _, checkout := range []string{"worktree", "clone"} {
		w.Commit("deps.lock", checkout+"\n")
		w.Create(checkout, checkout)
		once, before := token(w, checkout), w.Checkpoint(checkout)
		w.Commit("README.md", checkout)
		w.OK("update", checkout)
		e2e.Equal(t, "after an update of other files", token(w, checkout), once)

		w.Commit("deps.lock", "two\n")
		w.OK("update", checkout)
		w.OK("host", "stop")
		w.AgentRun(checkout, "-p", "cp node_modules/dep/version /tmp/seen")
		e2e.Equal(t, "what the agent saw", w.Sh(checkout, "cat /tmp/seen"), "two")

		w.Rewind(checkout, before)
		e2e.Equal(t, "after a rewind", version(w, checkout), checkout)

		// What an agent does to the lock file is its own business, until berth takes that back.
		w.Sh(checkout, "echo mine | tee deps.lock node_modules/dep/version")
		once = token(w, checkout)
		e2e.Equal(t, "after the agent's own install", token(w, checkout), once)
		w.OK("discard", checkout, "deps.lock")
		e2e.Equal(t, "after a discard", version(w, checkout), checkout)
	}
}

func TestMendingRunsSetUpAgainAndKeepsEdits(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	project(w, installScript, "")
	w.AddConfig("setup = ['cp deps.lock node_modules/client; cp deps.lock generated/client; echo example > .env']\n" +
		"hooks.start = ['cat node_modules/client >> ~/at-start']\n")
	w.Create("a", "worktree")
	w.Sh("a", "echo mine | tee .env generated/paths")
	w.Commit("deps.lock", "two\n")
	w.OK("update", "a")
	const show = "cat node_modules/client generated/client .env generated/paths"
	got := w.Run("exec", "a", "--", "sh", "-c", show)
	e2e.Equal(t, "after an update", e2e.OneLine(got.Stdout), "two two mine mine")
	e2e.WantIn(t, got.Stderr, ".env", "that is undone")
	w.OK("rm", "a")
	w.OK("restore", "a")
	e2e.Equal(t, "after a restore", e2e.OneLine(w.Sh("a", show+" ~/at-start")), "two two mine mine one two")
}

func TestALockFileWithConflictsWaits(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	project(w, installScript, "")
	w.Create("a", "worktree")
	w.Sh("a", "echo mine > deps.lock; git commit -qam Mine")
	w.Commit("deps.lock", "theirs\n")
	w.Run("update", "a")
	e2e.Equal(t, "during the conflict", version(w, "a"), "one")
	w.Sh("a", "echo both > deps.lock; git commit -qam Both")
	e2e.Equal(t, "after it", version(w, "a"), "both")
}

func TestAnInstallThatFailsLeavesTheSandboxInReach(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	project(w, "test ! -e /tmp/offline\n"+installScript, "")
	w.Create("a", "worktree")
	w.Sh("a", "touch /tmp/offline")
	w.Commit("deps.lock", "two\n")
	w.OK("update", "a")
	e2e.WantIn(t, w.Run("exec", "a", "--", "rm", "/tmp/offline").Stderr, "the dependencies of a are out of date", "exited with 1")
	w.AgentRun("a", "-p", "true")
	e2e.Equal(t, "after the next run", version(w, "a"), "two")
}

func TestARecreateThatIsCutShortIsFinished(t *testing.T) {
	for _, table := range []string{"setup = [%q]", "deps.install = [%q]"} {
		t.Run(table, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			gate := w.NewGate()
			w.AddConfig(fmt.Sprintf("mounts = [%q]\n"+table, gate.Dir,
				"mkdir -p node_modules; echo half > node_modules/state; if [ -e ~/slow ]; then rm ~/slow; "+gate.Script+"; fi; "+
					"echo whole > node_modules/state"))
			w.Create("a", "worktree")
			w.Sh("a", "touch ~/slow")
			recreated := w.Background("recreate", "a")
			gate.AwaitReached()
			w.KillHost()
			recreated()
			e2e.Equal(t, "the dependencies", w.Sh("a", "cat node_modules/state"), "whole")
		})
	}
}

func TestAForkGetsTheDependenciesOfItsOwnLockFile(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	project(w, installScript, "")
	w.Create("a", "worktree")
	w.OK("fork", "a", "same")
	e2e.Equal(t, "the install", token(w, "same"), token(w, "a"))
	w.Sh("a", "echo mine > deps.lock; echo edited > generated/paths")
	w.OK("fork", "a", "other")
	e2e.Equal(t, "with another lock file", w.Sh("other", "cat node_modules/dep/version generated/paths"), "mine\nedited")
	e2e.Equal(t, "what is lost", lacks(w, "same"), "")
}

func TestRemovedAndLongStoppedSandboxesGiveTheirCopiesUp(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		project(w, installScript+"mkdir -p ~/go/pkg/mod/dep; touch ~/go/pkg/mod/dep/file; chmod a-w ~/go/pkg/mod/dep", "")
		w.AddConfig("setup = ['echo generated > node_modules/client; echo example > .env']\n")
		s := w.Create("a", "worktree")
		once := token(w, "a")
		w.Sh("a", "echo mine > .env; mkdir node_modules/.cache; touch node_modules/.cache/file")
		wantWhole := func(when string) {
			e2e.Equal(w, when, w.Sh("a", "cat node_modules/token node_modules/client .env ~/go/pkg/mod/dep/file"), once+"\ngenerated\nmine")
		}
		w.OK("rm", "a")
		e2e.Equal(w, "its copies", w.Must(w.Program("find", w.State("sandboxes"), w.Worktrees(), "-name", "token")), "")
		w.OK("restore", "a")
		e2e.Equal(w, "the host sees them again", rig.Exists(s.HostPath+"/node_modules/token"), true)
		wantWhole("after a restore")

		w.Sh("a", "echo added > node_modules/own; echo work > pkg/node_modules/forced; git add -f pkg/node_modules/forced")
		w.OK("rm", "a")
		w.OK("restore", "a")
		e2e.Equal(w, "a package that it has added", w.Sh("a", "cat node_modules/own"), "added")

		w.OK("stop", "a")
		w.WantPruned("", "", "")
		w.AddConfig("prune = { keep_deps = '1ms', automatic = false }\n")
		w.WantPruned("--dry-run", "the dependencies of a", "")
		w.WantPruned("", "the dependencies of a", "")
		e2e.Equal(w, "it has them, and its state", fmt.Sprint(rig.Exists(s.HostPath+"/node_modules"), " ", w.Inspect("a").State), "false stopped")
		wantWhole("after a prune")
		e2e.Equal(w, "a file that git tracks", w.Sh("a", "cat pkg/node_modules/forced"), "work")
	})
}

func TestResultsAndSparesAreBounded(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	project(w, installScript+"head -c 1000000 /dev/zero > node_modules/large", "")
	w.AddConfig("deps.max_size = '3500k'\n")
	w.Create("a", "worktree")
	awaitSpares(w, 2)
	e2e.WantIn(t, e2e.OneLine(w.OK("ls", "--size")), "PREPARED LAST USED SIZE SPARES TOTAL sh -e install.sh", " 2 2.86")
	for _, lock := range []string{"b", "c", "d"} {
		w.Commit("deps.lock", lock)
		w.Create(lock, "worktree")
	}
	all := prepared(w)
	e2e.Equal(t, "results, and spares of the latest", fmt.Sprint(len(all), all[0].Spares), "3 0")

	w.OK("rm", "--force", "c")
	pruned, _ := w.Prune("--dry-run")
	e2e.Equal(t, "results that would go", strings.Count(pruned, "the prepared dependencies (sh -e install.sh, "), 1)
	w.Prune()
	e2e.Equal(t, "results that are in use", len(prepared(w)), 2)

	w.Configure("deps.max_size = '500k'\n")
	w.Commit("deps.lock", "too large")
	e2e.WantIn(t, w.Run("create", "e").Stderr, "not kept", "larger than deps.max_size")
	e2e.Equal(t, "its own install", version(w, "e"), "too large")
}
