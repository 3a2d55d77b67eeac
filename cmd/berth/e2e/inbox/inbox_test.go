//go:build linux

package inbox_test

import (
	"bufio"
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestTheInboxListsWhoNeedsTheUserOldestFirst(t *testing.T) {
	w := talkingWorld(t)
	w.Create("quiet", "worktree")
	script(w, "done_with 'Postgres or SQLite?'", e2e.Commits("db"))
	w.AgentRun("choose a database")
	script(w, "fail 'the disk is on fire'")
	w.AgentRun("broken", "put it out")
	script(w, e2e.Commits("a")+"done_with 'It is done. Anything else?'")
	w.AgentRun("done", "write a").Want(protocol.RunSucceeded)
	script(w, "pause")
	w.Detach("busy", "take your time")

	const want = "choose-a-database needsInput, broken failed, done review"
	e2e.Equal(t, "the inbox", activities(w), want)
	e2e.WantIn(t, e2e.OneLine(w.OK("inbox")), "choose a database Postgres or SQLite? berth send choose-a-database ANSWER",
		"put it out the disk is on fire berth send broken TEXT", "write a a, +1 -0 berth diff done")
	e2e.Equal(t, "the others", fmt.Sprint(w.Inspect("quiet").Activity, w.Inspect("busy").Activity), "idleworking")
	w.KillHost()
	e2e.Equal(t, "under the next host", activities(w), want)
	e2e.Equal(t, "in another project", fmt.Sprint(len(inbox(w.In(w.NewRepo("other")))), len(inbox(w.In("/"), "--all"))), "0 3")

	script(w, ":", e2e.Commits("db"))
	w.OK("wait", w.OK("send", "choose-a-database", "SQLite"))
	w.OK("cancel", "broken")
	e2e.Equal(t, "after an answer and a dismissal", activities(w), "done review, choose-a-database review")
	w.OK("merge", "choose-a-database")
	w.Git("merge", "--no-edit", "berth/done")
	rig.Eventually(t, "the inbox is empty", func() bool { return activities(w) == "" })
	e2e.Equal(t, "landed with plain git", e2e.Decode[protocol.Run](t, w.OK("wait", "done", "--json")).Landed, true)

	w.Sh("quiet", "echo mine > file")
	e2e.Equal(t, "after the user's own edit", activities(w), "quiet review")
	w.OK("apply", "quiet")
	e2e.Equal(t, "once that is applied", activities(w), "")
}

func TestAFailureStaysInTheInboxWhenItsSandboxGoes(t *testing.T) {
	w := talkingWorld(t)
	first := w.AgentRun("--agent", "sh", "exit 3")
	e2e.Equal(t, "sandboxes and the inbox", fmt.Sprint(len(w.List()), " ", activities(w)), "0 exit-3 failed")
	e2e.WantIn(t, w.OK(inbox(w)[0].Next...), "exited with 3")
	second := w.AgentRun("--agent", "sh", "exit 3")
	e2e.Equal(t, "after another try", fmt.Sprint(len(inbox(w)), inbox(w)[0].Run == second.ID, first.ID != second.ID), "1 true true")
	w.OK("cancel", "exit-3")
	e2e.Equal(t, "once it is dismissed", activities(w), "")
}

func TestTheUsersOwnChangesInASharedTreeAreNoReview(t *testing.T) {
	w := talkingWorld(t)
	w.Create("here", "shared")
	w.Sh("here", "echo mine > file")
	e2e.Equal(t, "before any agent", activities(w), "")
	script(w, "echo its > other")
	w.AgentRun("here", "write another")
	e2e.Equal(t, "after one", activities(w), "here review")
}

func TestEachChangeThatNeedsAPersonRunsTheHookAndReachesClients(t *testing.T) {
	w := talkingWorld(t)
	log := w.Home + "/attention"
	w.AddConfig(`[hooks]
host_attention = ['printf "%s|%s|%s|%s|%s\n" "$BERTH_SANDBOX" "$BERTH_ACTIVITY" "$BERTH_TITLE" "$BERTH_MESSAGE" "$DESKTOP" >> ~/attention']
`)
	w.AddEnv("DESKTOP=mine")
	e := w.Editor()
	following := w.Command("inbox", "--follow")
	out, err := following.StdoutPipe()
	rig.Must(t, err)
	rig.Must(t, following.Start())
	defer func() { _, _ = following.Process.Kill(), following.Wait() }()

	script(w, `done_with 'May I run $(touch ~/ran) "now"?' | sed 's/"now"/now/'; exit`, "fail broken", e2e.Commits("a"))
	w.AgentRun("box", "a; touch ~/ran")
	for lines := bufio.NewScanner(out); lines.Scan(); {
		if strings.Contains(lines.Text(), "May I run") {
			break
		}
	}
	w.Run("wait", w.OK("send", "box", "no"))
	w.OK("wait", w.OK("send", "box", "again"))
	var seen []string
	for len(seen) < 6 {
		if now := string(e2e.Notified(e, protocol.SandboxDidChange).Sandbox.Activity); now != "idle" && (seen == nil || seen[len(seen)-1] != now) {
			seen = append(seen, now)
		}
	}
	e2e.Equal(t, "what the editor heard", strings.Join(seen, " "), "working needsInput working failed working review")

	want := "box|needsInput|a; touch ~/ran|May I run $(touch ~/ran) now?|mine\nbox|failed|a; touch ~/ran|broken|mine\n" +
		"box|review|a; touch ~/ran|a, +1 -0|mine\n"
	rig.Eventually(t, "the hook has run three times", func() bool { return rig.Exists(log) && strings.Count(rig.ReadFile(t, log), "\n") >= 3 })
	_ = following.Process.Kill()
	e.Quit()
	w.OK("host", "restart")
	w.Sh("box", "touch more")
	w.OK("ls")
	e2e.Equal(t, "its calls", rig.ReadFile(t, log), want)
	e2e.Equal(t, "text has run", rig.Exists(w.Home+"/ran"), false)
}
