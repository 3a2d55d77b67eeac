//go:build linux

package runs_test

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

func TestARunsBranchLandsAsTheUserLeftIt(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.AddConfig(e2e.ScriptedAgents)
		for _, kind := range []string{"worktree", "clone"} {
			run := w.AgentRun("--checkout", kind, "-p", e2e.Commits("rejected"))
			w.OK("diff", run.ID)
			w.Git("checkout", "-q", run.Branch)
			w.Git("revert", "--no-edit", "HEAD")
			w.Commit(kind, "corrected")
			w.Git("checkout", "-q", "main")
			e2e.Equal(w, "the changes", w.Status(run.ID), "created "+kind)
			e2e.WantIn(w, w.Run("merge", run.ID).Stderr, "is removed")
			e2e.Equal(w, "what landed", fmt.Sprint(w.Read(kind), " ", rig.Exists(w.File("rejected"))), "corrected false")
			e2e.Equal(w, "what is left", fmt.Sprint(w.Git("branch"), len(w.List())), "* main0")
		}
	})
}

func TestFinishedRunsAreListedAndEveryCommandTakesTheirIDs(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	first := w.AgentRun("-p", "echo first > same; git add same; git commit -qm first")
	second := w.AgentRun("-p", "echo second > same; git add same; git commit -qm second")
	w.OK("host", "stop")
	listed := w.List()
	e2e.Equal(t, "sandboxes", len(listed), 2)
	for _, s := range listed {
		e2e.Equal(t, "the state and the overlap", fmt.Sprint(s.State, " ", s.Temporary, " ", len(s.Overlaps)), "stopped true 1")
	}

	e2e.Equal(t, "exec", w.Sh(first.ID, "cat same"), "first")
	e2e.Equal(t, "path", w.OK("path", first.ID), first.PreservedPath)
	e := w.Editor()
	read := e2e.Decode[protocol.ReadResult](t, e.Call("fs/read", e2e.Obj{"sandbox": second.ID, "path": "same"}))
	e2e.Equal(t, "fs/read", string(read.Data), "second\n")
	e.Call("watch/subscribe", e2e.Obj{"sandbox": second.ID})
	e.Quit()
	for _, command := range []string{"status", "fetch", "pin", "unpin", "stop", "start", "recreate", "net log", "port ls"} {
		w.OK(append(e2e.Argv(command), first.ID)...)
	}
	e2e.Equal(t, "ssh", w.OK("ssh", first.ID, "--", "cat same"), "first")
	e2e.Equal(t, "another run there", w.AgentRun(first.ID, "-p", "true").SandboxID, first.SandboxID)

	w.OK("merge", first.ID)
	w.Fails(1, []string{"status", first.ID}, "was removed", "berth restore "+first.Sandbox)
	refusal := w.Run("merge", second.ID).Stderr
	_, remedy, _ := strings.Cut(refusal, "`berth ")
	remedy, _, _ = strings.Cut(remedy, "`")
	e2e.WantIn(t, w.Run(e2e.Argv(remedy)...).Stderr+w.Sh(second.ID, "cat same"), "<<<<<<<")
	w.Sh(second.ID, "echo both > same; git commit -qam both")
	w.OK("merge", second.ID)
	e2e.Equal(t, "the end", fmt.Sprint(w.Read("same"), len(w.List())), "both\n0")
	described := e2e.Decode[protocol.Run](t, w.OK("wait", second.ID, "--json"))
	e2e.Equal(t, "what the run says of its sandbox", fmt.Sprint(described.Removed, described.PreservedPath), "true")

	w.OK("restore", second.ID)
	w.WantPruned("", "", "")
	w.OK("rm", second.ID)
	e2e.Equal(t, "sandboxes", len(w.List()), 0)
}

func TestARunThatWroteNothingLeavesNothing(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.AddConfig(e2e.ScriptedAgents)
		w.Commit(".gitignore", "build\n")
		before := w.RepoState()
		for _, kind := range []string{"worktree", "clone", "shared", "mountless"} {
			run := w.AgentRun("--checkout", kind, "--setup", "touch /tmp/set-up ~/set-up", "-p", "git status || true")
			e2e.Equal(w, "removed, with "+kind, run.Removed, true)
		}
		failed := w.AgentRun("--setup", "mkdir build; touch build/set-up", "-p", "exit 1")
		w.Fails(1, []string{"diff", failed.ID}, "the run wrote nothing")
		w.OK("rm", failed.ID)
		w.WantNothingLeft()
		e2e.Equal(w, "the repository", w.RepoState(), before)
	})
}

func TestARunsSandboxStaysForWhateverItWrote(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Commit(".gitignore", "build\n")
	for _, script := range []string{
		"mkdir build; echo x > build/report", "echo x > /tmp/report", "echo x > /var/tmp/report",
		"mkdir /tmp/closed; echo x > /tmp/closed/report; chmod 644 /tmp/closed", "rm .gitignore", "git tag mark",
		e2e.Commits("dropped") + "git reset -q --hard HEAD~",
	} {
		e2e.Equal(t, "after "+script, w.Inspect(w.AgentRun("-p", script).ID).State, protocol.StateStopped)
	}
	ignored := w.AgentRun("-p", "mkdir build; echo x > build/report")
	w.OK("merge", ignored.ID)
	e2e.WantIn(t, w.OK("wait", ignored.ID), "files that git ignores: build/report")
	e2e.Equal(t, "after a merge that took nothing", w.Inspect(ignored.ID).State, protocol.StateStopped)
	inHome := w.AgentRun("-p", "echo kept > ~/notes")
	e2e.Equal(t, "after a file in the home", w.Inspect(inHome.ID).State, protocol.StateRemoved)
	w.OK("restore", inHome.ID)
	e2e.Equal(t, "that file", w.Sh(inHome.ID, "cat ~/notes"), "kept")
}

func TestARunsSandboxGoesOnceGitHasMergedItsBranch(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	merged, waiting := w.AgentRun("-p", e2e.Commits("a")), w.AgentRun("-p", e2e.Commits("b"))
	w.Git("merge", "-q", merged.Branch)
	w.OK("host", "stop")
	w.Create("next", "shared")
	rig.Eventually(t, "the removal", func() bool { return w.Inspect(merged.ID).State == protocol.StateRemoved })
	e2e.Equal(t, "the other", w.Inspect(waiting.ID).State, protocol.StateStopped)
}

func TestARunThatCannotStartLeavesASandboxThatAnotherHasUsed(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.AddConfig("[agents.missing]\ncommand = ['no-such-agent']\n")
	gate := w.NewGate()
	run := w.Background("run", "ab", "--agent", "missing", "-p", "x", "--mount", gate.Dir, "--setup", gate.Script)
	gate.AwaitReached()
	e := w.Editor()
	write := e.Request("exec/run", e2e.Obj{"sandbox": "ab", "command": []string{"sh", "-c", "echo mine > file"}})
	rig.Eventually(t, "the command to be waiting", func() bool { return w.Inspect("ab").LastUsedAt.After(modTime(t, gate.Dir+"/reached")) })
	gate.Open()
	e2e.WantIn(t, run().Stderr, "not installed")
	e.Result(write)
	e2e.Equal(t, "the file", w.Sh("ab", "cat file"), "mine")
}

func modTime(t *testing.T, name string) time.Time {
	info, err := os.Stat(name)
	rig.Must(t, err)
	return info.ModTime().Add(10 * time.Millisecond) // a file's time lags behind the clock
}

func TestACommandOutlivesTheRunInWhoseSandboxItIs(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	gate := w.NewGate()
	id := w.Detach("--merge", "--mount", gate.Dir, "-p", e2e.Commits("a")+"echo ready; until [ -e "+gate.Dir+"/reached ]; do sleep 0.02; done")
	command := w.Background("exec", id, "--", "sh", "-c", gate.Script+"; echo survived")
	run := w.Logs(id)
	e2e.Equal(t, "the run", fmt.Sprint(run.Status, " ", run.Removed, " ", w.Read("a")), "succeeded false a\n")
	w.WantPruned("", "", run.Sandbox)
	gate.Open()
	e2e.Equal(t, "the command", command().Stdout, "survived\n")
	w.WantPruned("", run.Sandbox, "")
}

func TestAMergeDoesNotTakeAnAgentsHalfDoneWork(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	head := w.Git("rev-parse", "HEAD")
	id := w.Detach("fix", "-p", "echo half > half; echo ready; sleep 971")
	for _, flags := range []string{"--commit --rm", "--commit", "--leave-uncommitted --rm"} {
		w.Fails(1, e2e.Argv("merge fix "+flags), "in use by the agent sh of "+id)
	}
	e2e.Equal(t, "the agent", w.Sleepers("fix", "971"), 1)
	w.OK("cancel", id)

	terminal := w.OpenTerminal("agent", "fix")
	terminal.Send("echo op''en\r")
	terminal.Await("open")
	terminal.HangUp()
	w.KillHost()
	e := w.Editor()
	e.WantError(e.Request("changes/merge", e2e.Obj{"sandbox": "fix", "commit": true, "remove": true}), -32803, protocol.KindBusy)
	w.Fails(1, e2e.Argv("merge fix --commit --rm"), "in use by the agent sh")
	e2e.Equal(t, "the target", w.Git("rev-parse", "HEAD"), head)
}

// meanwhile sends a request, and opens the gate once the host has begun on it.
func meanwhile(w *e2e.World, gate e2e.Gate, method string, params e2e.Obj) string {
	e := w.Editor()
	gate.AwaitReached()
	id := e.Request(method, params)
	e.Call("sandbox/list", e2e.Obj{})
	gate.Open()
	return e.Result(id)
}

func TestAStopWaitsForARunThatIsMerging(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	gate := w.NewGate()
	gate.HoldHostGit("ORIG_HEAD")
	id := w.OK("run", "fix", "-d", "--merge", "-p", e2e.Commits("a"))
	e2e.WantIn(t, meanwhile(w, gate, "sandbox/stop", e2e.Obj{"sandbox": "fix"}), `"stopped"`)
	e2e.Equal(t, "the run and its work", string(w.Logs(id).Status)+" "+w.Read("a"), "succeeded a\n")
}

func TestAMergeWaitsForARunThatIsEnding(t *testing.T) {
	for _, remove := range []bool{true, false} {
		t.Run(fmt.Sprint("remove=", remove), func(t *testing.T) {
			w := e2e.ScriptedWorld(t)
			gate := w.NewGate()
			gate.HoldHostGit("--no-deref")
			id := w.OK("run", "-d", "-p", e2e.Commits("a"))
			meanwhile(w, gate, "changes/merge", e2e.Obj{"sandbox": id, "remove": remove})
			e2e.Equal(t, "the end", fmt.Sprint(w.Logs(id).Status, " ", w.Read("a"), len(w.List())), "succeeded a\n0")
		})
	}
}

func TestARunWaitsForARecreateThatHasBegun(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	// This is after the recreate has looked for runs, and before it touches the old instance.
	gate := w.NewGate()
	w.Create("fix", "worktree")
	gate.HoldHostGit("ls-tree")
	w.ConfigureProject("hide = ['secret']")
	recreate := w.Background("recreate", "fix")
	run := e2e.Decode[protocol.Run](t, meanwhile(w, gate, "run/start", e2e.Obj{"sandbox": "fix", "prompt": "sleep 1; " + e2e.Commits("a")}))
	e2e.Equal(t, "the recreate and the run", fmt.Sprint(recreate().Code, " ", w.Logs(run.ID).Status), "0 succeeded")
}

func TestWhatIsWrittenAfterAMergeKeepsTheSandbox(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	const speaks = `echo '{"type":"system","session_id":"one"}'; `
	first := w.AgentRun("--agent", "as-claude", "--merge", "-p", speaks+e2e.Commits("a")+claudeResult)
	idle := w.AgentRun("--resume", first.ID, "-p", speaks+claudeResult)
	busy := w.AgentRun("--resume", first.ID, "-p", speaks+"echo kept > /tmp/report; "+claudeResult)
	e2e.Equal(t, "which runs removed it", fmt.Sprint(first.Removed, idle.Removed, busy.Removed), "true true false")
	w.WantPruned("--merged", "", "")
	e2e.Equal(t, "the file", w.Sh(busy.ID, "cat /tmp/report"), "kept")
}

func TestASharedRunsSandboxStaysUntilItsWorkIsCommitted(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	run := w.AgentRun("--checkout", "shared", "-p", "echo new > file")
	e2e.WantIn(t, w.OK("diff", run.ID), "+new")
	w.WantPruned("", "", "")
	w.Commit("file", "new\n")
	w.WantPruned("", run.Sandbox, "")
	e2e.Equal(t, "sandboxes", len(w.List()), 0)
}

func TestRunsOnOneNamedBranchAddUp(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	for _, name := range e2e.Argv("one two three") {
		e2e.Equal(t, "the branch of "+name, w.AgentRun("--branch", "feat", "-p", e2e.Commits(name)).Branch, "feat")
	}
	w.Git("checkout", "-q", "feat")
	e2e.Equal(t, "the commits, and the branches", w.Git("log", "-3", "--format=%s")+w.Git("branch"), "three\ntwo\none* feat\n  main")
}

func TestRejectedWorkDoesNotLandFromBehindAnotherBranch(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	head := w.Git("rev-parse", "HEAD")
	for _, c := range []struct{ checkout, agent, user, branch string }{
		{"clone", "git switch -qc own\n", "git switch -q own; git revert --no-edit HEAD", "own"},
		{"clone", "git switch -qc amended\n", "git switch -q amended; git commit -q --amend -m better", "amended"},
		{"worktree", "", "git switch -qc copied $0; git branch -qD $0; git revert --no-edit HEAD", "copied"},
	} {
		run := w.AgentRun("--checkout", c.checkout, "-p", c.agent+e2e.Commits("bad-"+c.branch))
		w.Must(w.Program("sh", "-ec", c.user+"; git switch -q main", run.Branch))
		refusal := w.Run("merge", run.ID)
		e2e.WantIn(t, refusal.Stderr, "`git merge "+c.branch+"`")
		e2e.Equal(t, "the status and the target", fmt.Sprint(refusal.Code, w.Git("rev-parse", "HEAD")), "1"+head)
	}
	run := w.AgentRun("-p", e2e.Commits("good")+e2e.Commits("bad"))
	w.Script("git branch -m " + run.Branch + " renamed; git switch -q renamed; git revert --no-edit HEAD; git switch -q main")
	w.OK("merge", run.ID)
	e2e.Equal(t, "what lands from a renamed branch", w.Git("ls-files", "good", "bad"), "good")
}
