//go:build linux

package checks_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// task runs a script as the agent of a task in the sandbox fix, and returns the run's id.
func task(w *e2e.World, branch, script string, flags ...string) string {
	w.Helper()
	run := w.AgentRun(append([]string{"fix", "--branch", branch, "-p", script}, flags...)...)
	run.Want(protocol.RunSucceeded)
	return run.ID
}

func TestTasksInOneSandboxAreReviewedAndLandedApart(t *testing.T) {
	for _, checkout := range []string{"clone", "mountless"} {
		t.Run(checkout, func(t *testing.T) {
			w := e2e.ScriptedWorld(t)
			w.Commit(".gitignore", "node_modules\ngenerated\n")
			requireChecks(w, `setup = ["mkdir node_modules; touch node_modules/package generated"]`, counted+"; ls node_modules/package generated")
			l := w.Live(checkout)
			l.Do("touch main.txt")
			w.Commit("theirs.txt", "")
			one := task(w, "feature/one", "ls theirs.txt node_modules/package generated; pwd > ~/place; "+e2e.Commits("one.txt")+"touch more.txt")
			two := w.Detach("fix", "--branch", "two", "-p", e2e.Commits("two.txt")+"echo ready; until [ -e ~/go ]; do sleep 0.05; done")
			e2e.Equal(w, "the main work tree", w.Status("fix"), "created "+l.Top+"main.txt")
			e2e.Equal(w, "the first task", w.Status(one), "created more.txt, created one.txt")
			e2e.WantIn(w, w.OK("diff", two), "+++ b/two.txt")
			e2e.WantIn(w, w.OK("diff", one, "--run", one), "+++ b/one.txt")
			e2e.WantIn(w, w.OK("fetch", two), "/two")

			w.Fails(1, []string{"merge", one}, one+" has files that are not committed: more.txt")
			w.Fails(1, []string{"merge", two, "--commit"}, "in use by")
			w.OK("merge", one, "--commit", "--rm")
			e2e.Equal(w, "what has landed", w.Git("ls-files", "*.txt"), "more.txt\none.txt\ntheirs.txt")
			e2e.Equal(w, "the worktrees", w.Sh("fix", "touch ~/go; ls ~/berth-tasks"), "two")
			e2e.Equal(w, "the landed task", w.OK("status", one)+w.OK("diff", one), "no changes")

			w.Logs(two).Want(protocol.RunSucceeded)
			w.OK("update", two)
			w.OK("merge", two, "--squash")
			followUp := task(w, "feature/one", `test "$PWD" = "$(cat ~/place)"; ls two.txt generated; `+e2e.Commits("again.txt"), "--merge")
			e2e.Equal(w, "the follow-up", w.Status(followUp), "")
			e2e.Equal(w, "the checks that ran", w.Sh("fix", "wc -l < ~/runs"), "3")
			e2e.Equal(w, "the main work tree at the end", w.Status("fix"), "created "+l.Top+"main.txt")
		})
	}
}

func TestATaskIsUpdatedAndTakenBackByItsRun(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Create("fix", "clone")
	one := task(w, "one", e2e.Commits("same.txt")+e2e.Commits("spare.txt"))
	two := task(w, "two", e2e.Commits("two.txt")+"touch draft.txt")
	w.Commit("same.txt", "theirs")
	w.Fails(1, []string{"merge", one}, "`berth update "+one+"`")
	e2e.Equal(w, "the update", w.Run("update", one).Stdout, "conflict same.txt\n")
	e2e.Equal(w, "the sandbox's own operation", w.Inspect("fix").Operation, nil)
	w.OK("update", one, "--abort")
	w.OK("discard", one, "same.txt")
	w.OK("apply", one)
	e2e.Equal(w, "what is applied", w.Git("status", "--short"), "?? spare.txt")

	w.Fails(1, e2e.Argv("rewind fix --yes"), "would also take back its tasks")
	undo := w.Rewind(one).Undo
	e2e.Equal(w, "the rewound task", w.OK("status", one), "no changes")
	e2e.Equal(w, "the other task", w.Status(two), "created draft.txt, created two.txt")
	w.Rewind(one, undo)
	w.OK("merge", one)
	e2e.Equal(w, "what is left uncommitted", w.Git("status", "--short"), "")
}

func TestATasksWorkOutlastsItsSandbox(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.ExpireSoon()
	w.NewRepo("library")
	w.Git("-c", "protocol.file.allow=always", "submodule", "-q", "add", w.Home+"/library", "lib")
	w.Git("commit", "-qm", "Add the library")
	w.Create("fix", "clone")
	one := task(w, "one", "ls lib/README.md; "+e2e.Commits("one.txt")+"touch draft.txt lib/draft")
	const work = "created draft.txt, created lib/draft, created one.txt"
	w.OK("recreate", "fix")
	e2e.Equal(w, "after a recreate", w.Status(one), work)
	said := w.Expire("fix")
	e2e.WantIn(w, said, "draft.txt", "the branch one")
	e2e.Equal(w, "it takes tracked files for work: "+said, strings.Contains(said, "README.md"), false)
	w.OK("restore", "fix")
	e2e.Equal(w, "after a restore", w.Status(one), work)
	w.OK("merge", one, "--commit")
	e2e.Equal(w, "what has landed", w.Git("ls-files", "*.txt"), "draft.txt\none.txt")
}

func TestATaskNeedsABranchOfItsOwnAndOneRepository(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Create("fix", "clone")
	w.Create("empty", "mountless")
	w.Fails(2, e2e.Argv("run fix --branch a..b -p true"), "not a valid branch name")
	w.Fails(2, e2e.Argv("run fix --branch main -p true"), "the branch or the target of fix")
	w.Fails(1, e2e.Argv("run empty --branch one -p true"), "exactly one clone")

	w.Git("branch", "release")
	w.Commit("newer", "")
	w.OK("merge", task(w, "backport", "test ! -e newer; "+e2e.Commits("fix.txt"), "--base", "release"))
	e2e.Equal(w, "the branch that it started from", w.Git("log", "-1", "--format=%s", "release"), "fix.txt")
}

func TestATaskFollowsItsLockFileAndIsPushedAlone(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Commit(".gitignore", "node_modules\n")
	w.Commit("lock", "one")
	requireChecks(w, `deps = { inputs = ["lock"], install = ["mkdir -p node_modules; cp lock node_modules"] }`, "cmp lock node_modules/lock")
	w.Git("init", "-q", "--bare", w.Home+"/remote")
	w.Git("remote", "add", "origin", w.Home+"/remote")
	w.Create("fix", "clone")
	w.Sh("fix", e2e.Commits("main.txt"))
	w.Commit("lock", "two")
	one := task(w, "one", "grep two node_modules/lock; "+e2e.Commits("one.txt"))
	w.Commit("lock", "three")
	w.OK("update", one)
	w.OK("push", one)
	e2e.Equal(w, "what is pushed", w.Git("-C", w.Home+"/remote", "ls-tree", "--name-only", "one", "one.txt", "main.txt"), "one.txt")
	task(w, "one", "grep three node_modules/lock")
	e2e.Equal(w, "the workspace's own", w.Sh("fix", "cat node_modules/lock"), "one")

	w.OK("fork", "fix", "copy")
	w.AgentRun("copy", "--branch", "one", "-p", "ls one.txt; cmp lock node_modules/lock").Want(protocol.RunSucceeded)
}
