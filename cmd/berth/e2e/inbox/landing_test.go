//go:build linux

package inbox_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestAFollowUpMustPassTheChecksOfARunThatHasBeenMerged(t *testing.T) {
	w := talkingWorld(t)
	script(w, e2e.Commits("a"), e2e.Commits("bad"))
	first := w.AgentRun("box", "write a", "--merge", "--check", "test ! -e bad", "--max-fixes", "0")
	e2e.WantIn(t, w.Logs(w.OK("send", first.ID, "more")).Error, "the check `test ! -e bad` exited with 1")
	e2e.Equal(t, "what has landed", w.Git("ls-files", "a", "bad"), "a")
}

func TestALaterRunReplacesAMistypedCheck(t *testing.T) {
	w := talkingWorld(t)
	script(w, e2e.Commits("a"))
	e2e.Equal(t, "with the typo", w.AgentRun("box", "do it", "--check", "tru", "--max-fixes", "0").Status, protocol.RunFailed)
	e2e.Equal(t, "without it", w.AgentRun("box", "do it again", "--check", "true").Status, protocol.RunSucceeded)
}

func TestARunThatChangesNothingIsCheckedAndLandsNothing(t *testing.T) {
	w := talkingWorld(t)
	e2e.WantIn(t, w.AgentRun("box", "fix the test", "--merge", "--check", "false").Error, "the check `false` exited with 1")
	run := w.AgentRun("box", "look at it", "--merge", "--check", "true")
	e2e.Equal(t, "with a check that passes", fmt.Sprint(run.Status, len(run.Checks), run.Landed), "succeeded1 false")
}

func TestAFollowUpDoesNotMergeWorkThatWasLeftUnfinished(t *testing.T) {
	w := talkingWorld(t)
	script(w, e2e.Commits("half"), ":", "done_with '<promise>COMPLETE</promise>'")
	w.AgentRun("loop", "do all, then say <promise>COMPLETE</promise>", "--merge")
	e2e.WantIn(t, w.Logs(w.OK("send", "loop", "say what is left")).Error, "never gave the completion signal")
	e2e.Equal(t, "once the signal has come", w.Logs(w.OK("send", "loop", "finish it")).Landed, true)

	script(w, e2e.Commits("wrong")+"pause")
	w.OK("cancel", w.Detach("box", "write it", "--merge"))
	e2e.Equal(t, "after a cancel", w.Logs(w.OK("send", "box", "explain what you did")).Status, protocol.RunSucceeded)
	e2e.Equal(t, "what has landed", w.Git("ls-files", "half", "wrong"), "half")
}

func TestARunDoesNotBringBackACommitThatTheUserHasDropped(t *testing.T) {
	w := talkingWorld(t)
	w.Commit("oops", "private\n")
	script(w, e2e.Commits("a")+"pause")
	id := w.Detach("box", "write a", "--merge")
	w.Git("reset", "--hard", "HEAD~")
	w.Sh("box", "touch ~/go")
	e2e.WantIn(t, w.Logs(id).Error, "would bring back what you have dropped")
	e2e.Equal(t, "what has landed", w.Git("ls-files", "a", "oops"), "")
	w.OK(inbox(w)[0].Next...)
	e2e.Equal(t, "after the user's own merge", w.Git("ls-files", "a", "oops"), "a\noops")
}

func TestANewFileThatTheTargetHasGainedTooGoesBackAsAConflict(t *testing.T) {
	w := talkingWorld(t)
	script(w, "echo ours > a; pause", "grep -q theirs a; grep -q ours a; echo both > a; git add a")
	id := w.Detach("box", "write a", "--check", "grep both a")
	w.Commit("a", "theirs\n")
	w.Sh("box", "touch ~/go")
	run := w.Logs(id)
	e2e.Equal(t, "the run", fmt.Sprint(run.Status, " ", run.Fixes, run.Error), "succeeded 1")
}

// mergingTask returns a task's run just as its merge is deleting its worktree, which ignored files make slow.
func mergingTask(w *e2e.World) (id string) {
	w.Create("dev", "clone")
	script(w, "pause; "+e2e.Commits("a")+"mkdir junk; cd junk; echo '*' > .gitignore; seq 3000 | xargs touch", e2e.Commits("b"))
	id = w.Detach("dev", "write a", "--branch", "one", "--merge", "--check", "true")
	w.Sh("dev", "touch ~/go; while [ -d ~/berth-tasks/one ]; do sleep 0.002; done")
	return id
}

func TestATaskHasLandedThoughTheHostDiedWhileItsWorktreeWasDeleted(t *testing.T) {
	w := talkingWorld(t)
	id := mergingTask(w)
	w.KillHost()
	w.Logs(id).Want(protocol.RunSucceeded)
	w.Logs(w.OK("send", id, "write b")).Want(protocol.RunSucceeded)
	e2e.Equal(t, "what has landed", w.Git("ls-files", "a", "b"), "a\nb")
}

func TestAMessageThatComesAsATaskIsMergedStillReachesItsAgent(t *testing.T) {
	w := talkingWorld(t)
	id := mergingTask(w)
	run := w.Logs(w.OK("send", id, "write b"))
	e2e.Equal(t, "the run", fmt.Sprint(run.Status, " ", len(run.Checks), run.Error), "succeeded 1")
	e2e.Equal(t, "what has landed", w.Git("ls-files", "a", "b"), "a\nb")
}

func TestARunHasNotLandedIfOnlyOtherWorkHas(t *testing.T) {
	w := talkingWorld(t)
	script(w, "echo x > loose; fail broken")
	left := w.AgentRun("left", "first one")
	w.Sh("left", e2e.Commits("b"))
	w.OK("merge", "left", "--leave-uncommitted")
	e2e.Equal(t, "work that was left out", getRun(w, left.ID).Landed, false)

	script(w, e2e.Commits("a"))
	undone := w.AgentRun("undone", "write a")
	w.Rewind("undone")
	e2e.Equal(t, "the inbox", activities(w), "left failed")
	w.Sh("undone", e2e.Commits("c"))
	w.OK("merge", "undone")
	e2e.Equal(t, "work that was undone", getRun(w, undone.ID).Landed, false)
}

func TestWorkThatIsOutOfSightIsNamed(t *testing.T) {
	w := talkingWorld(t)
	script(w, e2e.Commits("first")+"git switch -qc other HEAD~\n"+e2e.Commits("second"))
	e2e.WantIn(t, strings.Join(w.AgentRun("switch the branch", "--merge").Lacks, "\n"), "commits on the branch", "first")

	script(w, e2e.Commits("a"))
	e2e.WantIn(t, w.Run("rm", w.AgentRun("write a").ID).Stderr, "has commits that are not merged")

	w.Create("dev", "clone")
	task := w.AgentRun("dev", "write a", "--branch", "one")
	for _, command := range []string{"status", "merge"} {
		e2e.WantIn(t, w.Run(command, "dev").Stderr, "the task on one has work")
	}
	w.OK("rm", "--force", task.ID)
	if summary := w.OK("wait", task.ID); strings.Contains(summary, "berth merge") {
		t.Errorf("the summary offers work that has been deleted:\n%s", summary)
	}
}
