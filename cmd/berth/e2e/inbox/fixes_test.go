//go:build linux

package inbox_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func exitCodes(run e2e.FinishedRun) (codes []int) {
	for _, event := range run.Events {
		if event.Check != nil {
			codes = append(codes, event.Check.ExitCode)
		}
	}
	return codes
}

func TestAFailedCheckGoesBackToTheAgent(t *testing.T) {
	w := talkingWorld(t)
	const check = "test -e b || { echo b is missing; exit 7; }"
	script(w, e2e.Commits("a"), e2e.Commits("b"))
	run := w.AgentRun("box", "write both", "--check", check)
	run.Want(protocol.RunSucceeded)
	e2e.Equal(t, "the checks", fmt.Sprint(exitCodes(run), run.Fixes, run.Checks[0].ExitCode), "[7 0] 1 0")
	e2e.WantIn(t, w.Sh("box", "cat ~/args-2 ~/prompt-2"), "--resume one", "b is missing", "exit status 7")
	e2e.WantIn(t, w.OK("logs", "box"), "prompt:", "write both", "check failed with 7", "b is missing", "check passed")

	script(w, e2e.Commits("c"))
	never := w.Run("run", "never mend it", "--check", check, "--max-fixes", "1", "--merge")
	e2e.WantIn(t, never.Stderr, "exited with 7")
	e2e.Equal(t, "the exit code, turns and main", fmt.Sprint(never.Code, " ", w.Sh("never-mend-it", "wc -l < ~/turns"), w.Git("ls-files", "c")), "1 2")
	e2e.Equal(t, "the inbox", activities(w), "box review, never-mend-it failed")
	e2e.WantIn(t, w.Run("merge", "never-mend-it").Stderr, "nothing has landed", "--no-check")
	w.OK(printed(w, never.Stdout, "take it anyway")...)
	e2e.Equal(t, "once it has landed", activities(w), "box review")
}

func TestRunsThatEndTogetherLandInTurnEachCheckedOnTheLast(t *testing.T) {
	w := talkingWorld(t)
	w.Configure("backend = 'native'\ncheck = ['test $(ls *.lock | wc -l) = 1']\n" + talker)
	var ids []string
	for _, name := range e2e.Argv("a b c") {
		script(w, e2e.Commits(name+".lock")+"pause", "ls *.lock | grep -v ^"+name+" | xargs git rm -q; git commit -qm 'Take over'")
		ids = append(ids, w.Detach(name, "take the lock", "--merge", "--max-fixes", "3"))
		script(w)
	}
	for _, name := range e2e.Argv("a b") {
		w.Sh(name, "touch ~/go")
	}
	w.OK("wait", "a", "b")
	e2e.Equal(t, "the fixes of the two", getRun(w, ids[0]).Fixes+getRun(w, ids[1]).Fixes, 1)
	w.Sh("c", "touch ~/go")
	w.OK("wait", "c")
	e2e.Equal(t, "what main has", w.Git("ls-files", "*.lock"), "c.lock")
}

func TestAConflictGoesBackToTheAgent(t *testing.T) {
	w := talkingWorld(t)
	// The agent first leaves the conflict as it is, and then solves it and does not commit.
	script(w, e2e.Commits("a")+"pause", ":", "echo both > a")
	id := w.Detach("box", "write a", "--merge")
	w.Commit("a", "mine\n")
	w.Sh("box", "touch ~/go")
	run := w.Logs(id)
	run.Want(protocol.RunSucceeded)
	e2e.Equal(t, "the file and the fixes", fmt.Sprint(w.Read("a"), run.Fixes), "both\n2")
	e2e.Equal(t, "prompts that name the file", strings.Count(run.All(protocol.EventPrompt), "conflicts in these files:\n\na\n"), 2)
}

func TestAQuestionHoldsTheMergeBack(t *testing.T) {
	w := talkingWorld(t)
	script(w, e2e.Commits("a")+"done_with 'Should the old table be dropped, or kept?'")
	asked := w.AgentRun("box", "migrate it", "--merge")
	asked.Want(protocol.RunNeedsInput, "not merged")
	e2e.Equal(t, "main", w.Git("ls-files", "a"), "")
	w.OK("wait", w.OK("send", "box", "keep it"))
	e2e.Equal(t, "after the answer", w.Git("ls-files", "a"), "a")
}

func TestOneSandboxServesSeveralTasks(t *testing.T) {
	w := talkingWorld(t)
	w.Create("dev", "clone")
	const wait = "echo ready; until [ -e ~/go ]; do sleep 0.02; done\n"
	first := w.Detach("dev", "--agent", "sh", "--branch", "one", wait+e2e.Commits("a"))
	second := w.Detach("dev", "--agent", "sh", "--branch", "two", wait+e2e.Commits("b")+"until [ -e ~/end ]; do sleep 0.02; done")
	w.KillHost()
	w.Sh("dev", "touch ~/go")
	w.OK("wait", first)
	e2e.Equal(t, "the sandbox and the inbox", fmt.Sprint(w.Inspect("dev").Activity, inbox(w)[0].Next), "working[diff "+first+"]")
	w.OK("merge", first)
	w.Sh("dev", "touch ~/end")
	w.OK("wait", second)
	e2e.Equal(t, "what has landed", fmt.Sprint(getRun(w, first).Landed, getRun(w, second).Landed, len(inbox(w))), "true false 1")
	more := w.Logs(w.OK("send", first, e2e.Commits("c")))
	w.OK("merge", more.ID)
	e2e.Equal(t, "main", w.Git("ls-files", "?"), "a\nc")

	e2e.Equal(t, "where a command with its id starts", w.Sh(second, "git branch --show-current"), "two")
	w.Fails(2, []string{"stop", second}, "berth cancel "+second)
	w.Fails(1, []string{"rm", second}, "still has", "--force")
	w.OK("rm", "--force", second)
	merged := w.AgentRun("dev", "--agent", "sh", "--branch", "three", "--merge", e2e.Commits("d"))
	e2e.Equal(t, "in the end", fmt.Sprint(merged.Subjects(), merged.Work.Paths, len(inbox(w)), w.Inspect("dev").State), "d[d] 0running")
}
