//go:build linux

package runs_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestARunMakesItsOwnSandboxAndLeavesABranch(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.AddConfig(e2e.ScriptedAgents)
		for _, kind := range []string{"worktree", "clone"} {
			got := w.Run("run", "--checkout", kind, "--label", "a label", "--prompt",
				e2e.Commits(kind)+`printf 'hello\033]0;title\007\rthere\n'`)
			run := e2e.Decode[protocol.Runs](w, w.OK("runs", "--json")).Runs[0]
			e2e.WantIn(w, got.Stdout, `hello\rthere`, "succeeded", run.Branch, "berth diff "+run.ID, "berth merge "+run.ID,
				"berth apply "+run.ID)
			e2e.WantIn(w, w.OK("runs"), run.ID, "succeeded", "a label")
			e2e.Equal(w, "the branch", w.Git("log", "-1", "--format=%H", run.Branch), run.Commits[0].SHA)

			e2e.Equal(w, "the sandbox", w.Inspect(run.ID).State, protocol.StateStopped)
			e2e.WantIn(w, w.OK("diff", run.ID), "+"+kind)
			e2e.Equal(w, "what apply wrote", w.OK("apply", run.ID), kind)
			rig.Must(w, os.Remove(w.File(kind)))
			w.OK("merge", run.ID)
			e2e.Equal(w, "afterwards", w.Read(kind)+w.Git("branch", "--all")+w.Git("remote")+fmt.Sprint(len(w.List())), kind+"\n* main0")
			w.Fails(1, []string{"run", "--resume", run.ID, "-p", "more"}, "no conversation")
		}
	})
}

func TestARunKeepsItsSandboxForWhatTheHostLacks(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	left := w.AgentRun("-p", e2e.Commits("a")+"echo b > b")
	left.Want(protocol.RunSucceeded)
	e2e.Equal(t, "the file", rig.ReadFile(t, left.PreservedPath+"/b"), "b\n")
	e2e.WantIn(t, w.OK("wait", left.ID), left.PreservedPath, "uncommitted files: b", "--commit")

	failed := w.AgentRun("-p", e2e.Commits("a")+"echo it broke >&2; exit 3", "--merge")
	failed.Want(protocol.RunFailed, "exited with 3: it broke")
	e2e.WantIn(t, failed.Stderr, "it broke")
	e2e.Equal(t, "its work", failed.Subjects()+" "+w.Inspect(failed.Sandbox).HostPath, "a "+failed.PreservedPath)
	e2e.Equal(t, "waiting for both", w.Run("wait", left.ID, failed.ID).Code, 1)

	e2e.WantIn(t, fmt.Sprint(w.AgentRun("-p", "git switch -qc side\n"+e2e.Commits("c")).Lacks), "the branch side")
	e2e.Equal(t, "with nothing done", w.AgentRun("-p", "true").Removed, true)
	e2e.Equal(t, "sandboxes and branches", fmt.Sprint(len(w.List()), len(strings.Split(w.Git("branch"), "\n"))), "3 4")
}

func TestRunsInANamedSandboxAddUpAndMerge(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	e2e.Equal(t, "the first", w.AgentRun("fix", "--checkout", "clone", "-p", e2e.Commits("a")+e2e.Commits("b")).Subjects(), "a b")
	w.Fails(1, e2e.Argv("run fix --checkout shared -p true"), "exists already", "checkout")
	second := w.AgentRun("fix", "--checkout", "clone", "--merge", "-e", "WORD=c", "-p", e2e.Commits("$WORD"))
	e2e.Equal(t, "the second", second.Subjects()+" "+w.Git("log", "-3", "--format=%s"), "c c\nb\na")
	e2e.Equal(t, "the sandbox", w.Inspect("fix").State, protocol.StateRunning)

	merged := w.AgentRun("--merge", "-p", e2e.Commits("d"))
	e2e.Equal(t, "a run's own", fmt.Sprint(merged.Removed, " ", w.Git("branch"), " ", w.Read("d")), "true * main d\n")

	id := w.Detach("--merge", "--max-fixes", "0", "-p", e2e.Commits("e")+"echo ready; until [ -e ~/go ]; do sleep 0.02; done")
	head := w.Commit("e", "mine")
	w.Sh(e2e.Decode[protocol.Runs](t, w.OK("runs", "--json")).Runs[0].Sandbox, "touch ~/go")
	conflict := w.Logs(id)
	e2e.WantIn(t, conflict.Error, "not merged", "conflicts with main")
	e2e.Equal(t, "after a conflict", w.Git("rev-parse", "HEAD")+w.Git("show", conflict.Branch+":e")+string(conflict.Status), head+"efailed")
}

func TestRunsGoSideBySide(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Commit("docs/index", "")
	const wait = "echo ready; until [ -e ~/go ]; do sleep 0.02; done\n"
	first := w.Detach("fix", "-w", "src", "-p", wait+e2e.Commits("a")+"touch ~/first; until [ -e ~/second ]; do sleep 0.02; done")
	second := w.Detach("fix", "-w", "docs", "-p", wait+"until [ -e ~/first ]; do sleep 0.02; done\n"+e2e.Commits("b")+"touch ~/second")
	w.Fails(1, e2e.Argv("run fix -w src -p true"), first, "at work")
	w.Fails(1, e2e.Argv("recreate fix"), "in use by the agent sh of "+first, second)
	ids := []string{"wait", first, second}
	for _, name := range e2e.Argv("c d e f") {
		ids = append(ids, w.OK("run", "-d", "--merge", "-p", e2e.Commits(name)))
	}
	w.Sh("fix", "touch ~/go")
	w.OK(ids...)
	e2e.Equal(t, "the commits of each", w.Logs(first).Subjects()+","+w.Logs(second).Subjects()+","+w.Git("ls-files", "?"), "a,b,c\nd\ne\nf")
}

func TestPrompts(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	const literal = "{{KEY}} !`touch ran` $HOME"
	inline := w.AgentRun("--agent", "cat", "-p", literal, "--arg", "KEY=1")
	e2e.Equal(t, "inline", inline.Text, literal)
	e2e.WantIn(t, inline.Stderr, "unused")
	piped := w.Command("run", "--agent", "cat", "--json")
	piped.Stdin = strings.NewReader(literal)
	e2e.Equal(t, "from stdin", w.ReadRun(w.Finish(piped)).Text, literal)

	const value = "it's \"$(touch ran)\" `touch ran`; !`touch ran` {{OTHER}} *"
	file := filepath.Join(w.Home, "task.md")
	rig.WriteFile(t, file, "\ufeff{{ V }} on {{SOURCE_BRANCH}} for {{TARGET_BRANCH}}\r\n!`printf '%s|' {{V}} \"{{V}}\" '{{V}}'`\r\n"+
		"!`echo x >> ~/count; wc -l < ~/count`\r\n")
	w.Fails(2, []string{"run", "--prompt-file", file}, "no value for V")
	e2e.Equal(t, "sandboxes", len(w.List()), 0)
	rig.Must(t, os.Symlink(file, w.File("linked.md")))
	filled := w.AgentRun("fix", "--agent", "cat", "--prompt-file", "linked.md", "--arg", "V="+value, "--arg", "OTHER=1",
		"--max-iterations", "2")
	e2e.Equal(t, "from a file", filled.Text, value+" on berth/fix for main\n"+strings.Repeat(value+"|", 3)+"\n2")
	e2e.WantIn(t, filled.Stderr, "unused", "OTHER")
	e2e.Equal(t, "what a value ran", w.Status("fix"), "")

	rig.WriteFile(t, file, "!`echo broken >&2; false`")
	w.AgentRun("fix", "--prompt-file", file).Want(protocol.RunFailed, "exited with 1: broken")
	rig.WriteFile(t, file, "!`sleep 100`")
	w.AgentRun("fix", "--prompt-file", file, "--idle-timeout", "200ms").Want(protocol.RunFailed, "did not end")
}

func TestWhatCannotRunIsRefusedAndLeavesNothing(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	before := w.RepoState()
	rig.WriteFile(t, filepath.Join(w.Home, "bin", "opencode"), "#!/bin/sh\n")
	w.AddEnv("PATH=" + w.Home + "/bin:/usr/bin:/bin")
	w.Fails(1, e2e.Argv("run --agent claude -p x"), "claude is not installed", "npm install -g @anthropic-ai/claude-code")
	w.AddConfig("[agents.joined]\ncommand = ['cat -u']\n")
	w.Fails(1, e2e.Argv("run --agent joined -p x"), `["cat", "-u"]`)
	w.Fails(1, e2e.Argv("agent --agent codex"), "codex is not installed")
	w.Fails(2, e2e.Argv("run --agent opencode -p x"), "no model", "--model")
	w.Fails(1, e2e.Argv("run --agent gemini --effort high -p x"), "no setting for effort")
	w.Fails(1, e2e.Argv("run fix -w nowhere -p x"), "no directory")
	w.Fails(1, e2e.Argv("run --prompt-file nothing.md"), "nothing.md", "no such file")
	w.Fails(1, e2e.Argv("run --resume run-0 -p x"), "no run")
	for flags, words := range map[string]string{
		"--agent nobody -p x": "choose one of", "": "empty", "-p x --prompt-file y": "not both", "-p x --max-iterations 0": "at least 1",
		"-p x --timeout 5": "duration", "-p x --model=--help": "not the name", "-p x --completion-signal=": "one line",
		"--prompt-file src":   "regular",
		"-p x --host-port db": "[HOST:]PORT", "-p x --profile ../x": "profile",
	} {
		w.Fails(2, e2e.Argv("run "+flags), words)
	}
	w.WantNothingLeft()
	e2e.Equal(t, "runs and the repository", w.OK("runs", "--json")+w.RepoState(), `{"runs":[]}`+before)
}

func TestTheLoopEndsOnTheAgentsOwnSignal(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	const count = "echo >> ~/n; n=$(wc -l < ~/n)\n"
	done := w.AgentRun("--max-iterations", "9", "--completion-signal", "NEVER", "--completion-signal", "END 3", "-p",
		count+e2e.Commits("f$n")+"echo END $n")
	e2e.Equal(t, "the loop", fmt.Sprint(done.Iterations, " ", done.CompletionSignal, " ", done.Subjects()), "3 END 3 f1 f2 f3")
	for _, prompt := range []string{"Say <promise>COMPLETE</promise> at the end.", "At the end, say:\n\n<promise>COMPLETE</promise>\n"} {
		echo := w.AgentRun("--agent", "cat", "--max-iterations", "2", "-p", prompt)
		echo.Want(protocol.RunSucceeded)
		e2e.Equal(t, "after an echo", fmt.Sprint(echo.Iterations, echo.CompletionSignal), "2")
	}
}

func TestTimeoutsAndCancelEndTheWholeTreeAndKeepTheWork(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.AddConfig(e2e.ScriptedAgents)
		const stubborn = "trap '' TERM; setsid sleep 971 & echo ready; sleep 971"
		w.AgentRun("fix", "--idle-timeout", "300ms", "-p", "sleep 971").Want(protocol.RunFailed, "idle for 300ms")
		w.AgentRun("fix", "--timeout", "500ms", "-p", "while echo busy; do sleep 0.05; done").Want(protocol.RunFailed, "timed out")

		id := w.Detach("fix", "-p", e2e.Commits("a")+"touch b; "+stubborn)
		cancelled := e2e.Decode[protocol.Run](w, w.OK("cancel", id, "--json"))
		e2e.Equal(w, "after a cancel", fmt.Sprint(cancelled.Status, len(cancelled.Commits), w.Sleepers("fix", "971"), " ",
			w.Status("fix")), "cancelled1 0 created a, created b")

		attached := w.Command("run", "fix", "-p", "touch ~/started; sleep 971")
		rig.Must(w, attached.Start())
		w.Sh("fix", "until [ -e ~/started ]; do sleep 0.02; done")
		rig.Must(w, attached.Process.Signal(syscall.SIGINT))
		_ = attached.Wait()
		e2e.Equal(w, "after Ctrl-C", fmt.Sprint(attached.ProcessState.ExitCode(),
			e2e.Decode[protocol.Runs](w, w.OK("runs", "--json")).Runs[0].Status), "1cancelled")

		id = w.Detach("fix", "-p", "echo ready; sleep 971")
		w.OK("stop", "fix")
		e2e.Equal(w, "after a stop", w.Logs(id).Error+" "+string(w.Inspect("fix").State), "the sandbox was stopped stopped")
	})
}

func TestAHostThatWasPausedDoesNotTakeItsAgentForIdle(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Create("fix", "shared")
	pid := w.Host().Pid
	id := w.OK("run", "fix", "-d", "--idle-timeout", "3s", "-p", "touch started; sleep 4.5; touch slept; sleep 0.3")
	rig.Eventually(t, "the agent has started", func() bool { return rig.Exists(w.File("started")) })
	rig.Must(t, syscall.Kill(pid, syscall.SIGSTOP))
	rig.Eventually(t, "the idle timeout has passed", func() bool { return rig.Exists(w.File("slept")) })
	rig.Must(t, syscall.Kill(pid, syscall.SIGCONT))
	w.OK("wait", id)
}

const claudeResult = `printf '%s' '{"type":"result","subtype":"success","is_error":false,"result":"the result","session_id":"one"}'`

func TestAnAgentThatMisbehaves(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		agent, script string
		status        protocol.RunStatus
		shown         []string
	}{
		"prints anything": {"as-claude",
			`head -c 70000000 /dev/zero | tr '\0' x; echo; echo not json; echo '{"type":"new"}'; ` + claudeResult,
			protocol.RunSucceeded, []string{"70000000 bytes is too long", `"log"`, "not json", `"text":"the result"`}},
		"prints a long line": {
			"sh", `head -c 70000000 /dev/zero | tr '\0' x; echo; printf 'the result'`, protocol.RunSucceeded,
			[]string{"was cut", `"text":"the result"`},
		},
		"hangs after its result": {"as-claude", claudeResult + "; echo; sleep 972", protocol.RunSucceeded, []string{"did not exit"}},
		"hangs after the signal": {"sh", "echo '<promise>'COMPLETE'</promise>'; sleep 972", protocol.RunFailed, []string{"idle for 15s"}},
		"hangs after a failure": {
			"as-claude", `echo '{"type":"result","subtype":"success","is_error":true,"result":"no good"}'; sleep 972`, protocol.RunFailed,
			[]string{"no good"},
		},
		"leaves a child":           {"as-claude", "sleep 972 & " + claudeResult, protocol.RunSucceeded, nil},
		"reports nothing":          {"as-claude", "true", protocol.RunFailed, []string{"without reporting a result"}},
		"crashes after its result": {"as-claude", claudeResult + "; kill -SEGV $$", protocol.RunFailed, []string{"SIGSEGV"}},
	} {
		t.Run(name, func(t *testing.T) {
			w := e2e.ScriptedWorld(t)
			run := w.AgentRun("fix", "--agent", c.agent, "--idle-timeout", "15s", "-p", c.script)
			run.Want(c.status)
			e2e.WantIn(t, run.Stdout, c.shown...)
			e2e.Equal(t, "survivors, and a log of bounded size", fmt.Sprint(w.Sleepers("fix", "972"), len(run.Stdout) < 1<<20), "0 true")
		})
	}
}

func TestARateLimitIsWaitedOutVisiblyAndWithinABound(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	const limited = `echo '{"type":"result","is_error":true,"result":"API Error: 429 rate_limit_error"}'; exit 1`
	e := w.Editor()
	id := w.OK("run", "-d", "--agent", "as-claude", "--max-wait", "1s", "-p", "if mkdir ~/once; then "+limited+"; fi; "+claudeResult)
	for status := protocol.RunRunning; status != protocol.RunWaiting; {
		status = e2e.Notified(e, protocol.RunDidChange).Run.Status
	}
	run := w.Logs(id)
	e2e.Equal(t, "the run", fmt.Sprint(run.Status, run.Iterations), "succeeded1")
	e2e.WantIn(t, run.All(protocol.EventRetry), "429", "waiting")

	e2e.WantIn(t, w.AgentRun("--agent", "as-claude", "--max-wait", "100ms", "-p", limited).Stderr, "429", "did not pass within 100ms")
	tomorrow := `echo '{"type":"rate_limit_event","rate_limit_info":{"status":"rejected","resetsAt":'$(($(date +%s) + 86400))'}}'; `
	late := w.AgentRun("--agent", "as-claude", "--max-iterations", "5", "-p", tomorrow+limited)
	late.Want(protocol.RunFailed, "429")
	e2e.Equal(t, "waits for what resets too late", late.All(protocol.EventRetry), "")
}

func TestARunOutlivesItsEditorAndReplaysWithoutGapOrRepeat(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	e := w.Editor()
	run := e2e.Decode[protocol.Run](t,
		e.Call("run/start", e2e.Obj{"sandbox": "fix", "template": "for i in $(seq {{N}}); do echo $i; echo >&2 .; done\n" +
			"until [ -e ~/go ]; do echo more; sleep 0.01; done", "args": e2e.Obj{"N": "50"}}))
	e.Call("run/subscribe", e2e.Obj{"run": run.ID})
	var seen []protocol.RunEvent
	for range 3 {
		seen = append(seen, e2e.Notified(e, protocol.RunDidEmit))
	}
	rig.Must(t, e.Cmd.Process.Kill())

	e = w.Editor()
	e2e.Equal(t, "the run", e2e.Decode[protocol.Run](t, e.Call("run/subscribe", e2e.Obj{"run": run.ID, "since": 3})).Status,
		protocol.RunRunning)
	w.Sh("fix", "touch ~/go")
	for seen[len(seen)-1].Type != protocol.EventFinished {
		seen = append(seen, e2e.Notified(e, protocol.RunDidEmit))
	}
	e.Quit()
	w.OK("host", "stop")
	replay := w.Logs(run.ID)
	e2e.Equal(t, "the number of events", len(seen), len(replay.Events))
	for i, event := range replay.Events {
		e2e.Equal(t, "an event", fmt.Sprint(seen[i].Seq, seen[i].Text), fmt.Sprint(event.Seq, event.Text))
	}
}

func TestAKeyGoesToItsAgentAloneAndIntoNoLog(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.AddEnv("ANTHROPIC_API_KEY="+e2e.DummyKey, "OPENAI_API_KEY=dummy-of-another")
	file := filepath.Join(w.Home, "task")
	rig.WriteFile(t, file, "echo command=!`printenv ANTHROPIC_API_KEY | wc -c` own=$(echo $ANTHROPIC_API_KEY | cut -d- -f1,2) other=$OPENAI_API_KEY; exit 1")
	e2e.WantIn(t, w.AgentRun("fix", "--agent", "as-claude", "--prompt-file", file).Error, "command=0 own=berth-placeholder other=")
	e2e.WantIn(t, w.AgentRun("given", "--env", "ANTHROPIC_API_KEY", "--agent", "as-claude", "-p",
		"echo own=$ANTHROPIC_API_KEY; exit 1").Error, "own=[secret]")
	w.OK("rm", "given", "--force")
	e2e.Equal(t, "another agent", w.AgentRun("fix", "-p", "env | grep -c dummy || true").Text, "0")
	e2e.Equal(t, "a command", w.Sh("fix", "env | grep -c dummy || true"), "0")
	e2e.Equal(t, "files of berth's with the key", w.Finish(w.Program("grep", "-rls", e2e.DummyKey, w.BerthHome)).Stdout, "")
}

func TestTheHostStaysSmallWhileAnAgentPrintsAGigabyte(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	// The race detector has memory of its own.
	w.Berth = rig.Guest(t)
	id := w.OK("run", "-d", "-p",
		"yes 'a line of output that is about as long as those of a build tend to be' | head -c 1000000000; echo; echo the end")
	stalled := w.Command("logs", id, "-f")
	_, err := stalled.StdoutPipe()
	rig.Must(t, err)
	rig.Must(t, stalled.Start())
	defer func() { _, _ = stalled.Process.Kill(), stalled.Wait() }()
	run := e2e.Decode[protocol.Run](t, w.OK("wait", id, "--json"))
	var peak int
	_, after, _ := strings.Cut(rig.ReadFile(t, fmt.Sprintf("/proc/%d/status", w.Host().Pid)), "VmHWM:")
	_, err = fmt.Sscan(after, &peak)
	rig.Must(t, err)
	t.Logf("the host's peak is %d kB", peak)
	e2e.Equal(t, "under 100 MB, with the result", fmt.Sprint(peak < 100_000, strings.HasSuffix(run.Text, "the end")), "true true")
	e2e.WantIn(t, w.Must(w.Program("tail", "-n", "2", run.LogPath)), "the rest of the agent's output is left out")
}
