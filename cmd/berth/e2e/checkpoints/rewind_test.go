//go:build linux

package checkpoints_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// story has a line for each checkpoint: its reason, its prompt or label, and what changed.
func story(w *e2e.World, sandbox string) string {
	w.Helper()
	var lines []string
	for _, c := range w.History(sandbox) {
		lines = append(lines, e2e.OneLine(fmt.Sprint(c.Reason, " ", c.Prompt, c.Label, " ", c.Paths)))
	}
	return strings.Join(lines, "\n")
}

func TestEachTurnHasItsCheckpointsAndItsDiff(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Commit(".gitignore", "ignored\n")
	w.Create("fix", "clone")
	w.Fails(1, e2e.Argv("rewind fix"), "no checkpoint yet")
	first := w.AgentRun("fix", "-p", "echo 1 | tee one ignored >> README.md")
	w.OK("checkpoint", "fix", "-m", "looks good")
	second := w.AgentRun("fix", "--max-iterations", "2", "-p", "echo 2 >> two")
	w.Sh("fix", "echo 3 > three")
	e2e.Equal(t, "the history", story(w, "fix"), `beforeTurn echo 1 | tee one ignored >> README.md []
afterTurn echo 1 | tee one ignored >> README.md [README.md ignored one]
manual looks good []
beforeTurn echo 2 >> two []
afterTurn echo 2 >> two [two]
beforeTurn echo 2 >> two []
afterTurn echo 2 >> two [two]`)
	e2e.WantIn(t, w.OK("history", "fix"), "before turn "+first.ID+": echo 1", "README.md, ignored, one", "yours: looks good")

	patched := func(args ...string) string {
		apply := w.Program("git", "apply", "--numstat")
		apply.Stdin = strings.NewReader(w.Run(append([]string{"diff", "fix"}, args...)...).Stdout)
		return e2e.OneLine(w.Must(apply))
	}
	e2e.Equal(t, "the first run", patched("--run", first.ID), "1 0 README.md 1 0 one")
	e2e.Equal(t, "the second run", patched("--run", second.ID), "2 0 two")
	e2e.Equal(t, "since the label", patched("--from", "looks good"), "1 0 three 2 0 two")
	e2e.Equal(t, "one path of that", patched("--from", "looks good", "two"), "2 0 two")
	w.Fails(1, e2e.Argv("diff fix --from nothing"), "no checkpoint", "berth history fix")

	undone := w.Rewind("fix")
	e2e.Equal(t, "after undoing the last turn", w.Sh("fix", "cat two; ls three 2>/dev/null; true"), "2")
	e2e.Equal(t, "what that changed", fmt.Sprint(undone.Changes), "[{three deleted false } {two changed false }]")
	w.Rewind("fix", "looks good")
	e2e.Equal(t, "at the label", w.Status("fix"), "changed README.md, created one")
	w.Rewind("fix", undone.Undo)
	e2e.Equal(t, "after undoing the rewinds", w.Sh("fix", "cat two three"), "2\n2\n3")
}

func TestARewindOfSomePathsLeavesTheRest(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "worktree")
	w.Sh("fix", "mkdir -p deep/er; echo old | tee deep/er/a b ~/note > /tmp/note")
	id := w.Checkpoint("fix")
	w.Sh("fix", "rm -r deep; echo new | tee b src/new ~/note > /tmp/note; git add -A; git commit -qm New")
	w.Fails(1, []string{"rewind", "fix", id, "--", "missing"}, "there is no", "missing")
	w.Fails(2, []string{"rewind", "fix", id, "b"}, "paths only after --")
	e2e.Equal(t, "checkpoints after the mistakes", len(w.History("fix")), 1)
	e2e.Equal(t, "a dry run", e2e.OneLine(w.OK("rewind", "fix", id, "-n", "--", "deep/er/a", "src/", "~/note")),
		"created deep/er/a deleted src/new changed ~/note")
	w.Rewind("fix", id, "--", "deep/er/a", "src/", "~/note")
	e2e.Equal(t, "the files", e2e.OneLine(w.Sh("fix", "cat deep/er/a b ~/note /tmp/note; ls src; git log -1 --format=%s")), "old new old new main.go New")
	w.In(w.OK("path", "fix")).OK("rewind", "fix", id, "--", ".")
	e2e.Equal(t, "git after the whole workspace", w.Sh("fix", "cat b; git log -1 --format=%s"), "old\nNew")
}

func TestARewindMovesTheHostsBranchAndLeavesLoginsAndDependencies(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit("fixtures/node_modules/tracked.js", "tracked")
	w.Commit(".gitignore", "/node_modules\ntarget\n")
	w.Create("fix", "worktree")
	w.Rotate("fix", e2e.Token("spent"))
	w.Sh("fix", `mkdir node_modules target; echo old | tee node_modules/a target/a > fixtures/node_modules/tracked.js
		echo 'Signature: 8a477f597d28d172789f06886806bc55' > target/CACHEDIR.TAG`)
	id, head := w.Checkpoint("fix"), w.Git("rev-parse", "berth/fix")
	w.Rotate("fix", e2e.Token("fresh"))
	w.Sh("fix", "rm -r target; echo new | tee node_modules/a > fixtures/node_modules/tracked.js; git commit -qam New")

	e2e.WantIn(t, fmt.Sprint(w.Rewind("fix", id).Notes), "install these again", "target")
	e2e.Equal(t, "the files", w.Sh("fix", "cat node_modules/a fixtures/node_modules/tracked.js"), "new\nold")
	e2e.Equal(t, "the login", w.LoginIn("fix"), e2e.Token("fresh"))
	e2e.Equal(t, "the host's branch", w.Git("rev-parse", "berth/fix"), head)
	e2e.Equal(t, "the host's status", w.In(w.OK("path", "fix")).Git("status", "--short"), "M fixtures/node_modules/tracked.js")
}

func TestRewoundFilesAreNewToBuildToolsAndKeepTheirOrder(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "mountless")
	w.Sh("fix", "touch -t 200001010000 z.o ~/talk; touch -t 200101010000 a.c")
	id := w.Checkpoint("fix")
	w.Sh("fix", "rm a.c z.o ~/talk; mkdir node_modules; touch -d '1 minute ago' node_modules/built")
	w.Rewind("fix", id)
	e2e.Equal(t, "the times", w.Sh("fix", "ls -t node_modules/built a.c z.o; date -r ~/talk +%Y"), "a.c\nz.o\nnode_modules/built\n2000")
}

func TestARewindOfTheUsersOwnTreeAsksAndSparesOtherWork(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("here", "shared")
	w.Script("echo one >> README.md; git stash -q; echo two >> README.md; git stash -q; echo mine > loose")
	id := w.Checkpoint("here")
	w.Create("other", "worktree")
	other := w.Sh("other", e2e.Commits("theirs")+"git rev-parse HEAD")
	w.Git("worktree", "add", "-q", "-b", "elsewhere", "../elsewhere")
	w.Sh("here", "git stash clear; git switch -qc side; "+e2e.Commits("new")+"echo edited > loose")

	refused := w.Run("rewind", "here", id)
	e2e.WantIn(t, e2e.OneLine(refused.Stderr), "changed loose", "deleted new", "moved HEAD from side to main", "nothing is rewound", "--yes")
	e2e.Equal(t, "without a terminal", fmt.Sprint(refused.Code, w.Read("loose")), "1edited\n")
	terminal := w.OpenTerminal("rewind", "here", id)
	terminal.Await("Rewind?")
	terminal.Send("y\r")
	terminal.Await("undoes that")
	e2e.Equal(t, "the user's tree", e2e.OneLine(w.Script("cat loose; git status -sb; git stash list | wc -l; git branch --format='%(refname:short)'")),
		"mine ## main ?? loose 2 berth/other elsewhere main")
	e2e.Equal(t, "the other sandbox's branch", w.Git("rev-parse", "berth/other"), other)

	history := w.History("here")
	w.Rewind("here", history[len(history)-1].ID)
	e2e.Equal(t, "after undoing it", e2e.OneLine(w.Script("cat loose new; git status -sb; git stash list")), "edited new ## side ?? loose")
}

func TestAWreckedRepositoryComesBack(t *testing.T) {
	t.Parallel()
	for _, checkout := range []string{"worktree", "clone", "shared"} {
		t.Run(checkout, func(t *testing.T) {
			w := e2e.ScriptedWorld(t)
			w.CommitFiles(200)
			w.Script("head -c 3000000 /dev/urandom > large; git add large; git commit -qm Large; git gc -q")
			w.Create("fix", checkout)
			w.Sh("fix", e2e.Commits("work"))
			want := stateOf(w, "fix")
			w.AgentRun("fix", "-p", `g=$(git rev-parse --absolute-git-dir); chmod -R u+w "$g" || true
				find "$g" -name '*.pack' -exec sh -c ': > "$0"' {} \; ; rm -rf "$g"/* ./* || true`)
			e2e.Equal(t, "the store holds the project's history", w.StoreSize() > 1e6, false)
			w.Rewind("fix")
			wantState(w, "after the rewind", stateOf(w, "fix"), want)
		})
	}
}

func TestCheckpointsWorkInAnImageWithoutGit(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	w.ExpireSoon()
	w.Create("fix", "worktree", "--image", rig.BusyboxImage)
	w.Sh("fix", "echo one | tee new >> README.md")
	id := w.Checkpoint("fix")
	w.Sh("fix", "rm -r new src README.md")
	e2e.WantIn(t, w.OK("diff", "fix", "--from", id), "-package main")
	w.Rewind("fix", id)
	w.OK("fork", "fix", "twin")
	e2e.WantIn(t, w.Expire("fix"), "no commit holds: README.md, new\n")
	w.OK("restore", "fix")
	for _, name := range []string{"fix", "twin"} {
		e2e.Equal(t, "the files of "+name, w.Sh(name, "cat new README.md src/main.go"), "one\n# A project\none\npackage main")
	}
}

func TestFilesThatGitConvertsComeBackByteForByte(t *testing.T) {
	t.Parallel()
	for _, format := range []string{"sha1", "sha256"} {
		t.Run(format, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			rig.Must(t, os.RemoveAll(w.File(".git")))
			w.Script("git init -q --object-format=" + format + "; echo 'README.md eol=crlf' > .gitattributes; git add .; git commit -qm Begin")
			w.Create("fix", "worktree")
			w.Sh("fix", "touch src/main.go")
			want, id := stateOf(w, "fix"), w.Checkpoint("fix")
			w.Sh("fix", "echo more | tee -a src/main.go >> README.md")
			e2e.WantIn(t, w.OK("diff", "fix", "--from", id), " # A project\r\n+more", " package main\n+more")
			w.Sh("fix", "rm -r README.md src")
			w.Rewind("fix", id)
			wantState(w, "after the rewind", stateOf(w, "fix"), want)
		})
	}
}

func TestBerthTakesACheckpointBeforeItOverwrites(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "clone")
	w.Sh("fix", "echo mine | tee copied removed renamed > source")
	rig.WriteFile(t, w.Home+"/copied", "theirs")
	w.OK("cp", w.Home+"/copied", "fix:new")
	w.OK("cp", w.Home+"/copied", "fix:.")
	e := w.Editor()
	e.Call("fs/remove", e2e.Obj{"sandbox": "fix", "path": "removed"})
	e.Call("fs/rename", e2e.Obj{"sandbox": "fix", "path": "source", "to": "renamed", "overwrite": true})
	w.Commit("later", "")
	w.OK("update", "fix")
	w.OK("recreate", "fix")
	w.OK("rm", "fix")
	e2e.Equal(t, "the history", story(w, "fix"), `beforeOverwrite copy to copied [copied new removed renamed source]
beforeOverwrite remove removed [copied]
beforeOverwrite rename to renamed [removed]
beforeOverwrite update from main [source]
beforeRecreate [later]
removal []`)
}

func TestAnInteractiveAgentGetsACheckpointWhenItsEditsPause(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Create("fix", "worktree")
	terminal := w.OpenTerminal("agent", "fix")
	hasPaused := func(file string) func() bool {
		return func() bool {
			return slices.ContainsFunc(w.History("fix"), func(c protocol.Checkpoint) bool {
				return c.Reason == protocol.CheckpointPause && slices.Contains(c.Paths, file)
			})
		}
	}
	terminal.Send("echo 1 > one\r")
	rig.Eventually(t, "the first pause", hasPaused("one"))
	terminal.Send("await() { until [ -e ~/$1 ]; do sleep 0.02; done; }; echo wai''ting; await go; echo 2 > two; await end; exit\r")
	terminal.Await("waiting")
	terminal.HangUp()
	w.KillHost()
	w.Sh("fix", "touch ~/go")
	rig.Eventually(t, "a pause under the next host", hasPaused("two"))

	w.Fails(1, e2e.Argv("rewind fix"), "in use by the agent sh", "quit it")
	w.Sh("fix", "touch ~/end")
	rig.Eventually(t, "the end", func() bool { return strings.Contains(story(w, "fix"), "afterTurn") })
	w.Rewind("fix")
	e2e.Equal(t, "after undoing the last edits", w.Status("fix"), "created one")
}

func TestARewindIsRefusedDuringARun(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	id := w.Detach("fix", "-p", "echo half > half; echo ready; sleep 1000")
	w.Fails(1, e2e.Argv("rewind fix"), "in use by the agent sh of "+id)
	e2e.WantIn(t, w.OK("diff", "fix", "--run", id), "+half")
	w.KillHost()
	w.Fails(1, e2e.Argv("rewind fix"), "in use by the agent sh of "+id)
	w.OK("cancel", id)
	e2e.WantIn(t, story(w, "fix"), "afterTurn", "[half]")
}

func TestAnOrdinaryUsersLockedFilesComeBack(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.BecomeOrdinary()
	w.Create("fix", "worktree")
	w.Sh("fix", "mkdir -p shut/in fixed; echo a > shut/in/a; echo b > fixed/b; echo c > c; chmod 0 c shut/in/a shut; chmod 555 fixed")
	const modes = "stat -c '%a %n' shut fixed c"
	want, before := w.Sh("fix", modes), w.Checkpoint("fix")
	e2e.Equal(t, "the modes after a checkpoint", w.Sh("fix", modes), want)
	w.Sh("fix", "chmod -R u+rwx shut fixed; rm -rf shut fixed c; mkdir new; touch new/d; chmod 0 new")
	w.Rewind("fix", before)
	e2e.Equal(t, "the modes after a rewind", w.Sh("fix", modes+"; test ! -e new"), want)
	w.OK("fork", "fix", "other")
	e2e.Equal(t, "the content in a fork", w.Sh("other", "chmod -R u+rwx shut c; cat shut/in/a fixed/b c"), "a\nb\nc")
	w.OK("rm", "--force", "fix", "other")
}

func TestARunsIDRewindsToBeforeThatRun(t *testing.T) {
	w := expiringWorld(t)
	w.Create("fix", "worktree")
	first, second := w.AgentRun("fix", "-p", e2e.Commits("one")), w.AgentRun("fix", "-p", "touch two")
	e2e.Equal(t, "by its checkpoint", e2e.OneLine(w.OK("rewind", "fix", second.ID, "--dry-run")), "deleted two")
	e2e.WantIn(t, w.Run("rewind", first.ID).Stderr, "takes commits off HEAD", " one")
	e2e.Equal(t, "the changes", w.Status("fix"), "")
}

func TestTheRewindsPathsAreAsInAShell(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "shared")
	id := w.Checkpoint("fix")
	w.Sh("fix", "echo edit | tee -a README.md src/main.go ~/notes")
	below := w.In(w.File("src"))
	for name, want := range map[string]string{
		".": "changed src/main.go", "main.go": "changed src/main.go", "../README.md": "changed README.md",
		w.File("README.md"): "changed README.md", w.Home + "/notes": "deleted ~/notes", "~/notes": "deleted ~/notes",
	} {
		e2e.Equal(t, name, e2e.OneLine(below.OK("rewind", "fix", id, "--dry-run", "--", name)), want)
	}
	e2e.WantIn(t, w.Run("rewind", "fix", id, "--yes", "--", "").Stderr, "a path is empty")
}

func TestARewindNamesAFileThatAProcessStillWrites(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Create("fix", "worktree")
		id := w.Checkpoint("fix")
		w.OK("exec", "fix", "--detach", "--", "sh", "-c", "touch only-read; exec 4<only-read 3>>README.md; echo more >&3; sleep 600")
		rig.Eventually(w, "it has written", func() bool { return w.Sh("fix", "tail -n 1 README.md") == "more" })
		e2e.WantIn(w, w.Run("rewind", "fix", id).Stderr, "has this open, or what it writes is lost: README.md\n")
	})
}

func TestASharedSandboxIsRewoundInANewCloneOfItsProject(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Git("clone", "-q", "--bare", ".", w.Home+"/upstream")
	w.Create("fix", "shared")
	rig.WriteFile(t, w.File(".env"), "mine\n")
	id := w.Checkpoint("fix")
	rig.Must(t, os.RemoveAll(w.Project))
	w.In(w.Home).Git("clone", "-q", "upstream", w.Project)
	w.Rewind("fix", id)
	e2e.Equal(t, "the file", w.Read(".env"), "mine\n")
}
