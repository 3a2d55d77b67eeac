//go:build linux

package checks_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// counted is a check that notes each of its runs, with the files that it was given.
const counted = `echo $(git ls-files '*.txt') >> ~/runs`

// requireChecks commits a config with those checks, after any other settings.
func requireChecks(w *e2e.World, settings string, commands ...string) {
	w.Helper()
	text := "check = ['''" + strings.Join(commands, " ''', '''") + " ''']\n" + settings
	w.TrustProject(text)
	w.Git("add", ".berth")
	w.Git("commit", "-qm", "Require checks")
}

func failure(w *e2e.World, args ...string) string {
	w.Helper()
	got := w.Run(args...)
	if got.Code != 1 {
		w.Fatalf("berth %q: %+v, want status 1", args, got)
	}
	return got.Stderr
}

func TestChecksGetTheWorkMergedWithTheTarget(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		requireChecks(w, "", counted,
			`touch litter; git status --short; echo it said this >&2; test -e theirs.txt -a -e good.txt`, "touch ~/last")
		w.Create("fix", "worktree")
		w.Sh("fix", e2e.Commits("ours.txt"))
		w.Commit("theirs.txt", "")
		e2e.WantIn(w, w.OK("status", "fix"), "check not run: touch ~/last")
		before := w.Git("rev-parse", "HEAD")
		w.OK("merge", "fix", "--dry-run")

		e2e.WantIn(w, failure(w, "merge", "fix"), "exited with 1", "--no-check", "berth run fix", "| ?? litter\n  | it said this")
		e2e.Equal(w, "the target", w.Git("rev-parse", "HEAD"), before)
		e2e.Equal(w, "the work", w.Status("fix"), "created ours.txt")
		e2e.WantIn(w, w.OK("status", "fix"), "check passed: echo", "check failed with", "touch litter")
		e2e.Equal(w, "the later check has run", w.Sh("fix", "test -e ~/last || echo no"), "no")

		w.Sh("fix", e2e.Commits("good.txt"))
		result := e2e.Decode[protocol.MergeResult](w, w.OK("merge", "fix", "--squash", "--json"))
		e2e.Equal(w, "the checks that passed", len(result.Checks), 3)
		e2e.Equal(w, "what they saw", w.Sh("fix", "cat ~/runs; ls ~"), "ours.txt theirs.txt\ngood.txt ours.txt theirs.txt\nlast\nruns")
	})
}

func TestEveryCheckoutIsCheckedWithoutATrace(t *testing.T) {
	for _, checkout := range []string{"shared", "clone", "mountless"} {
		t.Run(checkout, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			requireChecks(w, "", "mkdir -p .vscode; touch .vscode/tasks.json litter; git commit -q --allow-empty -m Litter; test -e good.txt")
			l := w.Live(checkout)
			l.Do("touch ours.txt")
			before := w.Checkpoint("fix")
			e2e.WantIn(w, failure(w, "merge", "fix", "--commit"), "nothing has landed")
			status := e2e.Decode[protocol.ChangesResult](w, w.OK("status", "fix", "--json"))
			e2e.Equal(w, "the changes, commits and alerts", fmt.Sprint(len(status.Changes), len(status.Commits), len(status.Alerts)), "1 0 0")
			e2e.Equal(w, "the files that a checkpoint has gained", w.Rewind("fix", before, "--dry-run").Changed, 0)
			l.Do("touch good.txt")
			w.OK("merge", "fix", "--commit", "--rm")
			e2e.Equal(w, "what has landed", w.Git("ls-files", "*.txt", "litter"), "good.txt\nours.txt")
		})
	}
}

func TestASharedSandboxsCommitsAreCheckedBeforeTheyAreAccepted(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit(".gitignore", ".env\n")
	rig.WriteFile(w, w.File(".env"), "copied")
	requireChecks(w, `copy = [".env"]`, "cat .env; test -e good.txt")
	w.Create("fix", "shared")
	w.OK("merge", "fix")
	w.Sh("fix", e2e.Commits("ours.txt"))
	e2e.WantIn(w, failure(w, "merge", "fix"), "exited with 1;", "| copied")
	e2e.Equal(w, "the work", w.Status("fix"), "created ours.txt")
}

func TestOnlyWhatLandsIsChecked(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	requireChecks(w, "", counted+"; test -e good.txt")
	w.Git("branch", "other")
	w.Git("init", "-q", "--bare", w.Home+"/remote")
	w.Git("remote", "add", "origin", w.Home+"/remote")
	w.Create("fix", "clone")
	w.Sh("fix", e2e.Commits("ours.txt")+"touch good.txt")
	w.Commit("theirs.txt", "")
	w.Fails(1, e2e.Argv("merge fix"), "not committed")
	failure(w, "merge", "fix", "--leave-uncommitted", "--into", "other")
	failure(w, "push", "fix", "--leave-uncommitted")
	e2e.Equal(w, "the remote's branches", w.Git("ls-remote", "origin"), "")
	w.OK("merge", "fix", "--leave-uncommitted", "--into", "other", "--no-check")
	w.OK("push", "fix", "--commit")
	w.OK("merge", "fix")
	e2e.Equal(w, "what was checked", w.Sh("fix", "cat ~/runs"), "ours.txt\nours.txt theirs.txt\ngood.txt ours.txt theirs.txt")

	w.Sh("fix", "git rm -q good.txt")
	w.OK("apply", "fix")
	e2e.Equal(w, "the file is left", rig.Exists(w.File("good.txt")), false)
}

func TestChecksHaveTheirOwnCopyOfTheDependencies(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit(".gitignore", "node_modules\n.venv\n.env\ngenerated\nnotes\n")
	w.Commit("lock", "one")
	rig.WriteFile(w, w.File(".env"), "copied")
	requireChecks(w, `copy = [".env"]
env = ["API_TOKEN=dummy-secret-value"]
setup = ["mkdir generated; echo made > generated/code"]
deps.inputs = ["lock"]
deps.install = ['''mkdir -p node_modules .venv/lib/site-packages; cp lock node_modules/version; ln -sfn "$PWD/src" node_modules/own
	touch .venv/pyvenv.cfg; echo "$PWD/src" > .venv/lib/site-packages/own.pth''']`,
		`echo $(cat .env generated/code node_modules/version) $(ls -d notes litter 2>/dev/null) $API_TOKEN
		[ "$(readlink node_modules/own)" = "$PWD/src" ] && grep -qxF "$PWD/src" .venv/lib/site-packages/own.pth && echo relocated
		echo spoilt >> node_modules/version; touch litter; setsid sleep 1234 & exit 3`)
	w.Create("fix", "clone")
	w.Sh("fix", e2e.Commits("ours.txt")+"touch notes")
	for range 2 {
		e2e.WantIn(w, failure(w, "merge", "fix"), "exited with 3", "| copiedmade one [secret]\n  | relocated")
	}
	e2e.Equal(w, "what the check has left running", w.Sleepers("fix", "1234"), 0)
	w.Commit("lock", "two")
	e2e.WantIn(w, failure(w, "merge", "fix"), "| copiedmade two [secret]\n  | relocated")
	e2e.Equal(w, "the workspace's own", w.Sh("fix", "cat node_modules/version"), "one")
}

func TestChecksGetTheSubmodules(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	library := w.In(w.NewRepo("library"))
	w.Git("-c", "protocol.file.allow=always", "submodule", "-q", "add", w.Home+"/library", "lib")
	w.Git("commit", "-qm", "Add the library")
	requireChecks(w, "", "ls lib; git submodule status | cut -c1; false")
	w.Create("fix", "worktree")
	library.Commit("newer", "")
	w.Script("git -C lib pull -q && git commit -qam 'Update the library'")
	w.Sh("fix", e2e.Commits("ours.txt"))
	e2e.WantIn(w, failure(w, "merge", "fix"), "| newer")
	w.Sh("fix", "touch lib/uncommitted")
	w.OK("update", "fix")
	e2e.WantIn(w, failure(w, "merge", "fix", "--commit"), "| newer", "| uncommitted")
}

func TestALandedEditCannotDropACheck(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	requireChecks(w, "", "test ! -e bad.txt")
	w.Create("fix", "clone")
	w.Sh("fix", `echo 'check = ["true"]' > .berth/config.toml; git commit -qam Relax; `+e2e.Commits("bad.txt"))
	failure(w, "merge", "fix", "--accept-alerts")
	w.OK("apply", "fix", ".berth", "--accept-alerts")
	w.Fails(1, e2e.Argv("merge fix --accept-alerts"), "the loss of check", "berth trust")
	w.TrustProject("check = [\"true\"]\n")
	w.OK("merge", "fix", "--accept-alerts")
}

// gated returns a sandbox with a commit, whose checks wait at a gate.
func gated(t *testing.T) (*e2e.World, e2e.Gate) {
	w := e2e.ParallelWorld(t, "native")
	gate := w.NewGate()
	requireChecks(w, "", counted+"; "+gate.Script)
	w.Create("fix", "clone", "--mount", gate.Dir)
	w.Sh("fix", e2e.Commits("ours.txt"))
	return w, gate
}

func TestWorkThatChangesDuringItsChecksDoesNotLand(t *testing.T) {
	w, gate := gated(t)
	merge := w.Background("merge", "fix")
	gate.AwaitReached()
	w.Sh("fix", e2e.Commits("later.txt"))
	e2e.Equal(w, "the status meanwhile", w.Status("fix"), "created later.txt, created ours.txt")
	gate.Open()
	e2e.WantIn(w, merge().Stderr, "has changed while it was checked")
	e2e.Equal(w, "what has landed", w.Git("ls-files", "*.txt"), "")
}

func TestATargetThatMovesIsCheckedAgain(t *testing.T) {
	w, gate := gated(t)
	merge := w.Background("merge", "fix")
	gate.AwaitReached()
	w.Commit("theirs.txt", "")
	gate.Open()
	e2e.Equal(w, "the merge's status", merge().Code, 0)
	e2e.Equal(w, "what was checked", w.Sh("fix", "cat ~/runs"), "ours.txt\nours.txt theirs.txt")
}

func TestChecksEndWithAStopOrTheHost(t *testing.T) {
	w, gate := gated(t)
	merge := w.Background("merge", "fix")
	gate.AwaitReached()
	w.OK("stop", "fix")
	e2e.WantIn(w, merge().Stderr, "the checks of fix were cancelled")
	e2e.Equal(w, "the sandbox", w.Inspect("fix").State, protocol.StateStopped)

	merge = w.Background("merge", "fix")
	rig.Eventually(w, "the second check", func() bool { return w.Sh("fix", "wc -l < ~/runs") == "2" })
	w.KillHost()
	e2e.Equal(w, "the merge has succeeded", merge().Code == 0, false)
	gate.Open()
	w.OK("merge", "fix")
	e2e.Equal(w, "the checks that began", w.Sh("fix", "wc -l < ~/runs"), "3")
}

func TestMergesThatStartTogetherAreEachCheckedOnceOnTheLast(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	gate := w.NewGate()
	requireChecks(w, "", "git ls-files '*.txt' | wc -l >> "+gate.Dir+"/counts; "+gate.Script)
	names := []string{"one", "two", "three"}
	for _, name := range names {
		w.Create(name, "worktree", "--mount", gate.Dir)
		w.Sh(name, e2e.Commits(name+".txt"))
	}
	var merges []func() e2e.Outcome
	for _, name := range names {
		merges = append(merges, w.Background("merge", name, "--rm"))
	}
	gate.AwaitReached()
	gate.Open()
	for _, merge := range merges {
		if got := merge(); got.Code != 0 {
			t.Errorf("%+v", got)
		}
	}
	e2e.Equal(w, "the files that each check saw", e2e.OneLine(rig.ReadFile(w, gate.Dir+"/counts")), "1 2 3")
}

func TestACheckTimesOutAndOnlyTheEndOfItsOutputIsKept(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.ConfigureProject(`check = [{ run = "seq 100000; sleep 1000", timeout = "1s" }]`)
	w.Create("fix", "clone")
	w.Sh("fix", e2e.Commits("ours.txt"))
	said := failure(w, "merge", "fix")
	e2e.WantIn(w, said, "| 100000\n", "timed out after 1s")
	e2e.Equal(w, "the output is cut", len(said) < 16<<10, true)
}

func TestChecksGetLargeFilesFromBothSides(t *testing.T) {
	for _, checkout := range []string{"worktree", "clone"} {
		t.Run(checkout, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			rig.Tool(t, "git-lfs")
			w.Git("lfs", "install")
			w.Commit(".gitattributes", "*.bin filter=lfs diff=lfs merge=lfs -text\n")
			w.Commit("first.bin", "first\n")
			requireChecks(w, "", "echo $(cat *.bin); false")
			w.Create("fix", checkout)
			w.Sh("fix", e2e.Commits("ours.bin")+"echo loose > loose.bin")
			w.Commit("theirs.bin", "theirs\n")
			e2e.WantIn(w, failure(w, "merge", "fix", "--commit"), "| first loose ours.bin theirs")
		})
	}
}

func TestAnActiveVirtualEnvironmentImportsTheCheckedCode(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit(".gitignore", ".venv\n__pycache__\n")
	w.Commit("src/word.py", "print('old')\n")
	w.Must(w.Program("python3", "-m", "venv", "--without-pip", ".venv"))
	w.Script(`echo "$PWD/src" > "$(echo .venv/lib/*/site-packages)/own.pth"`)
	w.AddEnv("VIRTUAL_ENV="+w.File(".venv"), "PATH="+w.File(".venv/bin")+":"+w.Env.Get("PATH"))
	requireChecks(w, "", "python -c 'import word'; false")
	w.Create("fix", "worktree")
	w.Sh("fix", e2e.Commits("ours.txt"))
	w.Commit("src/word.py", "print('merged')\n")
	e2e.WantIn(w, failure(w, "merge", "fix"), "| merged")
	e2e.Equal(w, "in the workspace", w.Sh("fix", "python -c 'import word'"), "old")
}
