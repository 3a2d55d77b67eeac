//go:build linux

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// scriptedAgents are shells that take the prompt for a script, or say it back.
const scriptedAgents = `agent = "sh"
[agents.sh]
command = ["sh", "-e"]
[agents.cat]
command = ["cat"]
[agents.as-claude]
adapter = "claude"
command = ["sh", "-c", "exec sh -e"]
`

const commitScript = "echo %s > %[1]s; git add %[1]s; git commit -qm %[1]s\n"

func commits(name string) string { return fmt.Sprintf(commitScript, name) }

func (w *world) addConfig(text string) {
	w.configure(rig.ReadFile(w, filepath.Join(w.berthHome, "config.toml")) + text)
}

func scriptedWorld(t *testing.T) *world {
	w := parallelWorld(t, "native")
	w.addConfig(scriptedAgents)
	return w
}

// ran is a finished run as `berth run --json` showed it.
type ran struct {
	protocol.Run
	outcome
	t      testing.TB
	events []protocol.RunEvent
}

func (w *world) readRun(got outcome) ran {
	w.Helper()
	r := ran{outcome: got, t: w}
	for line := range strings.Lines(got.stdout) {
		r.events = append(r.events, decode[protocol.RunEvent](w, line))
		equal(w, "an event's number", r.events[len(r.events)-1].Seq, int64(len(r.events)))
	}
	if len(r.events) == 0 || r.events[len(r.events)-1].Result == nil {
		w.Fatalf("the run has no end: %+v", got)
	}
	r.Run = *r.events[len(r.events)-1].Result
	return r
}

func (w *world) agentRun(args ...string) ran {
	w.Helper()
	return w.readRun(w.run(append([]string{"run", "--json"}, args...)...))
}

func (w *world) logs(id string) ran {
	w.Helper()
	return w.readRun(w.run("logs", id, "--json", "-f"))
}

// detach starts a run, and returns its id once it has said "ready".
func (w *world) detach(args ...string) string {
	w.Helper()
	id := w.ok(append([]string{"run", "--detach"}, args...)...)
	rig.Eventually(w, "the agent is ready", func() bool { return strings.Contains(w.ok("logs", id, "--json"), `"text":"ready`) })
	return id
}

func (r ran) want(status protocol.RunStatus, reasons ...string) {
	r.t.Helper()
	if r.Status != status || (r.code == 0) != (status == protocol.RunSucceeded) {
		r.t.Fatalf("the run is %s with exit code %d, want %s\n%.4000s%s", r.Status, r.code, status, r.stdout, r.stderr)
	}
	wantIn(r.t, r.Error, reasons...)
}

func (r ran) all(kind protocol.EventType) string {
	var texts []string
	for _, event := range r.events {
		if event.Type == kind {
			texts = append(texts, event.Text)
		}
	}
	return strings.Join(texts, "\n")
}

func (r ran) subjects() string {
	var all []string
	for _, commit := range r.Commits {
		all = append(all, commit.Subject)
	}
	return strings.Join(all, " ")
}

func TestARunMakesItsOwnSandboxAndLeavesABranch(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.addConfig(scriptedAgents)
		for _, kind := range []string{"worktree", "clone"} {
			got := w.run("run", "--checkout", kind, "--label", "a label", "--prompt", commits(kind)+`printf 'hello\033]0;title\007\rthere\n'`)
			run := decode[protocol.Runs](w, w.ok("runs", "--json")).Runs[0]
			wantIn(w, got.stdout, `hello\rthere`, "succeeded", run.Branch, "berth diff "+run.ID, "berth merge "+run.ID, "berth apply "+run.ID)
			wantIn(w, w.ok("runs"), run.ID, "succeeded", "a label")
			equal(w, "the branch", w.git("log", "-1", "--format=%H", run.Branch), run.Commits[0].SHA)

			w.create(run.Sandbox, "shared")
			wantIn(w, w.ok("diff", run.ID), "+"+kind)
			equal(w, "what apply wrote", w.ok("apply", run.ID), kind)
			rig.Must(w, os.Remove(w.file(kind)))
			w.ok("merge", run.ID)
			w.ok("rm", run.Sandbox)
			equal(w, "afterwards", w.read(kind)+w.git("branch", "--all")+w.git("remote")+fmt.Sprint(len(w.list())), kind+"\n* main0")
			w.fails(1, []string{"run", "--resume", run.ID, "-p", "more"}, "no conversation")
		}
	})
}

func TestARunKeepsItsSandboxForWhatTheHostLacks(t *testing.T) {
	w := scriptedWorld(t)
	left := w.agentRun("-p", commits("a")+"echo b > b")
	left.want(protocol.RunSucceeded)
	equal(t, "the file", rig.ReadFile(t, left.PreservedPath+"/b"), "b\n")
	wantIn(t, w.ok("wait", left.ID), left.PreservedPath, "uncommitted files: b", "--commit")

	failed := w.agentRun("-p", commits("a")+"echo it broke >&2; exit 3", "--merge")
	failed.want(protocol.RunFailed, "exited with 3: it broke")
	wantIn(t, failed.stderr, "it broke")
	equal(t, "its work", failed.subjects()+" "+w.inspect(failed.Sandbox).HostPath, "a "+failed.PreservedPath)
	equal(t, "waiting for both", w.run("wait", left.ID, failed.ID).code, 1)

	wantIn(t, fmt.Sprint(w.agentRun("-p", "git switch -qc side\n"+commits("c")).Lacks), "the branch side")
	equal(t, "with nothing done", w.agentRun("-p", "true").Removed, true)
	equal(t, "sandboxes and branches", fmt.Sprint(len(w.list()), len(strings.Split(w.git("branch"), "\n"))), "3 4")
}

func TestRunsInANamedSandboxAddUpAndMerge(t *testing.T) {
	w := scriptedWorld(t)
	equal(t, "the first", w.agentRun("fix", "--checkout", "clone", "-p", commits("a")+commits("b")).subjects(), "a b")
	w.fails(1, argv("run fix --checkout shared -p true"), "exists already", "checkout")
	second := w.agentRun("fix", "--checkout", "clone", "--merge", "-e", "WORD=c", "-p", commits("$WORD"))
	equal(t, "the second", second.subjects()+" "+w.git("log", "-3", "--format=%s"), "c c\nb\na")
	equal(t, "the sandbox", w.inspect("fix").State, protocol.StateRunning)

	merged := w.agentRun("--merge", "-p", commits("d"))
	equal(t, "a run's own", fmt.Sprint(merged.Removed, " ", w.git("branch"), " ", w.read("d")), "true * main d\n")

	id := w.detach("--merge", "-p", commits("e")+"echo ready; until [ -e ~/go ]; do sleep 0.02; done")
	head := w.commit("e", "mine")
	w.sh(decode[protocol.Runs](t, w.ok("runs", "--json")).Runs[0].Sandbox, "touch ~/go")
	conflict := w.logs(id)
	wantIn(t, conflict.Error, "not merged", "conflicts with main")
	equal(t, "after a conflict", w.git("rev-parse", "HEAD")+w.git("show", conflict.Branch+":e")+string(conflict.Status), head+"efailed")
}

func TestRunsGoSideBySide(t *testing.T) {
	w := scriptedWorld(t)
	w.commit("docs/index", "")
	const wait = "echo ready; until [ -e ~/go ]; do sleep 0.02; done\n"
	first := w.detach("fix", "-w", "src", "-p", wait+commits("a")+"touch ~/first; until [ -e ~/second ]; do sleep 0.02; done")
	second := w.detach("fix", "-w", "docs", "-p", wait+"until [ -e ~/first ]; do sleep 0.02; done\n"+commits("b")+"touch ~/second")
	w.fails(1, argv("run fix -w src -p true"), first, "at work")
	w.fails(1, argv("recreate fix"), "at work")
	ids := []string{"wait", first, second}
	for _, name := range argv("c d e f") {
		ids = append(ids, w.ok("run", "-d", "--merge", "-p", commits(name)))
	}
	w.sh("fix", "touch ~/go")
	w.ok(ids...)
	equal(t, "the commits of each", w.logs(first).subjects()+","+w.logs(second).subjects()+","+w.git("ls-files", "?"), "a,b,c\nd\ne\nf")
}

func TestPrompts(t *testing.T) {
	w := scriptedWorld(t)
	const literal = "{{KEY}} !`touch ran` $HOME"
	inline := w.agentRun("--agent", "cat", "-p", literal, "--arg", "KEY=1")
	equal(t, "inline", inline.Text, literal)
	wantIn(t, inline.stderr, "unused")
	piped := w.command("run", "--agent", "cat", "--json")
	piped.Stdin = strings.NewReader(literal)
	equal(t, "from stdin", w.readRun(w.finish(piped)).Text, literal)

	const value = "it's \"$(touch ran)\" `touch ran`; !`touch ran` {{OTHER}} *"
	file := filepath.Join(w.home, "task.md")
	rig.WriteFile(t, file, "\ufeff{{ V }} on {{SOURCE_BRANCH}} for {{TARGET_BRANCH}}\r\n!`printf '%s|' {{V}} \"{{V}}\" '{{V}}'`\r\n!`echo x >> ~/count; wc -l < ~/count`\r\n")
	w.fails(2, []string{"run", "--prompt-file", file}, "no value for V")
	equal(t, "sandboxes", len(w.list()), 0)
	rig.Must(t, os.Symlink(file, w.file("linked.md")))
	filled := w.agentRun("fix", "--agent", "cat", "--prompt-file", "linked.md", "--arg", "V="+value, "--arg", "OTHER=1", "--max-iterations", "2")
	equal(t, "from a file", filled.Text, value+" on berth/fix for main\n"+strings.Repeat(value+"|", 3)+"\n2")
	wantIn(t, filled.stderr, "unused", "OTHER")
	equal(t, "what a value ran", w.status("fix"), "")

	rig.WriteFile(t, file, "!`echo broken >&2; false`")
	w.agentRun("fix", "--prompt-file", file).want(protocol.RunFailed, "exited with 1: broken")
	rig.WriteFile(t, file, "!`sleep 100`")
	w.agentRun("fix", "--prompt-file", file, "--idle-timeout", "200ms").want(protocol.RunFailed, "did not end")
}

func TestWhatCannotRunIsRefusedAndLeavesNothing(t *testing.T) {
	w := scriptedWorld(t)
	before := w.repoState()
	rig.WriteFile(t, filepath.Join(w.home, "bin", "opencode"), "#!/bin/sh\n")
	w.setenv("PATH=" + w.home + "/bin:/usr/bin:/bin")
	w.fails(1, argv("run --agent claude -p x"), "claude is not installed", "npm install -g @anthropic-ai/claude-code")
	w.addConfig("[agents.joined]\ncommand = ['cat -u']\n")
	w.fails(1, argv("run --agent joined -p x"), `["cat", "-u"]`)
	w.fails(1, argv("agent --agent codex"), "codex is not installed")
	w.fails(2, argv("run --agent opencode -p x"), "no model", "--model")
	w.fails(1, argv("run --agent gemini --effort high -p x"), "no setting for effort")
	w.fails(1, argv("run fix -w nowhere -p x"), "no directory")
	w.fails(1, argv("run --prompt-file nothing.md"), "nothing.md", "no such file")
	w.fails(1, argv("run --resume run-0 -p x"), "no run")
	for flags, words := range map[string]string{
		"--agent nobody -p x": "choose one of", "": "empty", "-p x --prompt-file y": "not both", "-p x --max-iterations 0": "at least 1",
		"-p x --timeout 5": "duration", "-p x --model=--help": "not the name", "-p x --completion-signal=": "one line", "--prompt-file src": "regular",
		"-p x --host-port db": "[HOST:]PORT", "-p x --profile ../x": "profile",
	} {
		w.fails(2, argv("run "+flags), words)
	}
	w.wantNothingLeft()
	equal(t, "runs and the repository", w.ok("runs", "--json")+w.repoState(), `{"runs":[]}`+before)
}

func TestTheLoopEndsOnTheAgentsOwnSignal(t *testing.T) {
	w := scriptedWorld(t)
	const count = "echo >> ~/n; n=$(wc -l < ~/n)\n"
	done := w.agentRun("--max-iterations", "9", "--completion-signal", "NEVER", "--completion-signal", "END 3", "-p", count+commits("f$n")+"echo END $n")
	equal(t, "the loop", fmt.Sprint(done.Iterations, " ", done.CompletionSignal, " ", done.subjects()), "3 END 3 f1 f2 f3")
	for _, prompt := range []string{"Say <promise>COMPLETE</promise> at the end.", "At the end, say:\n\n<promise>COMPLETE</promise>\n"} {
		echo := w.agentRun("--agent", "cat", "--max-iterations", "2", "-p", prompt)
		echo.want(protocol.RunSucceeded)
		equal(t, "after an echo", fmt.Sprint(echo.Iterations, echo.CompletionSignal), "2")
	}
}

func TestTimeoutsAndCancelEndTheWholeTreeAndKeepTheWork(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.addConfig(scriptedAgents)
		const stubborn = "trap '' TERM; setsid sleep 971 & echo ready; sleep 971"
		w.agentRun("fix", "--idle-timeout", "300ms", "-p", "sleep 971").want(protocol.RunFailed, "idle for 300ms")
		w.agentRun("fix", "--timeout", "500ms", "-p", "while echo busy; do sleep 0.05; done").want(protocol.RunFailed, "timed out")

		id := w.detach("fix", "-p", commits("a")+"touch b; "+stubborn)
		cancelled := decode[protocol.Run](w, w.ok("cancel", id, "--json"))
		equal(w, "after a cancel", fmt.Sprint(cancelled.Status, len(cancelled.Commits), w.sleepers("fix", "971"), " ", w.status("fix")), "cancelled1 0 created a, created b")

		attached := w.command("run", "fix", "-p", "touch ~/started; sleep 971")
		rig.Must(w, attached.Start())
		w.sh("fix", "until [ -e ~/started ]; do sleep 0.02; done")
		rig.Must(w, attached.Process.Signal(syscall.SIGINT))
		_ = attached.Wait()
		equal(w, "after Ctrl-C", fmt.Sprint(attached.ProcessState.ExitCode(), decode[protocol.Runs](w, w.ok("runs", "--json")).Runs[0].Status), "1cancelled")

		id = w.detach("fix", "-p", "echo ready; sleep 971")
		w.ok("stop", "fix")
		equal(w, "after a stop", w.logs(id).Error+" "+string(w.inspect("fix").State), "the sandbox was stopped stopped")
	})
}

func TestAHostThatWasPausedDoesNotTakeItsAgentForIdle(t *testing.T) {
	w := scriptedWorld(t)
	w.create("fix", "shared")
	pid := w.host().Pid
	id := w.ok("run", "fix", "-d", "--idle-timeout", "3s", "-p", "touch started; sleep 4.5; touch slept; sleep 0.3")
	rig.Eventually(t, "the agent has started", func() bool { return rig.Exists(w.file("started")) })
	rig.Must(t, syscall.Kill(pid, syscall.SIGSTOP))
	rig.Eventually(t, "the idle timeout has passed", func() bool { return rig.Exists(w.file("slept")) })
	rig.Must(t, syscall.Kill(pid, syscall.SIGCONT))
	w.ok("wait", id)
}

const claudeResult = `printf '%s' '{"type":"result","subtype":"success","is_error":false,"result":"the result","session_id":"one"}'`

func TestAnAgentThatMisbehaves(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		agent, script string
		status        protocol.RunStatus
		shown         []string
	}{
		"prints anything": {"as-claude", `head -c 70000000 /dev/zero | tr '\0' x; echo; echo not json; echo '{"type":"new"}'; ` + claudeResult,
			protocol.RunSucceeded, []string{"70000000 bytes is too long", `"log"`, "not json", `"text":"the result"`}},
		"prints a long line":       {"sh", `head -c 70000000 /dev/zero | tr '\0' x; echo; printf 'the result'`, protocol.RunSucceeded, []string{"was cut", `"text":"the result"`}},
		"hangs after its result":   {"as-claude", claudeResult + "; echo; sleep 972", protocol.RunSucceeded, []string{"did not exit"}},
		"hangs after the signal":   {"sh", "echo '<promise>'COMPLETE'</promise>'; sleep 972", protocol.RunFailed, []string{"idle for 15s"}},
		"hangs after a failure":    {"as-claude", `echo '{"type":"result","subtype":"success","is_error":true,"result":"no good"}'; sleep 972`, protocol.RunFailed, []string{"no good"}},
		"leaves a child":           {"as-claude", "sleep 972 & " + claudeResult, protocol.RunSucceeded, nil},
		"reports nothing":          {"as-claude", "true", protocol.RunFailed, []string{"without reporting a result"}},
		"crashes after its result": {"as-claude", claudeResult + "; kill -SEGV $$", protocol.RunFailed, []string{"SIGSEGV"}},
	} {
		t.Run(name, func(t *testing.T) {
			w := scriptedWorld(t)
			run := w.agentRun("fix", "--agent", c.agent, "--idle-timeout", "15s", "-p", c.script)
			run.want(c.status)
			wantIn(t, run.stdout, c.shown...)
			equal(t, "survivors, and a log of bounded size", fmt.Sprint(w.sleepers("fix", "972"), len(run.stdout) < 1<<20), "0 true")
		})
	}
}

func TestARateLimitIsWaitedOutVisiblyAndWithinABound(t *testing.T) {
	w := scriptedWorld(t)
	const limited = `echo '{"type":"result","is_error":true,"result":"API Error: 429 rate_limit_error"}'; exit 1`
	e := w.editor()
	id := w.ok("run", "-d", "--agent", "as-claude", "--max-wait", "1s", "-p", "if mkdir ~/once; then "+limited+"; fi; "+claudeResult)
	for status := protocol.RunRunning; status != protocol.RunWaiting; {
		status = notified(e, protocol.RunDidChange).Run.Status
	}
	run := w.logs(id)
	equal(t, "the run", fmt.Sprint(run.Status, run.Iterations), "succeeded1")
	wantIn(t, run.all(protocol.EventRetry), "429", "waiting")

	wantIn(t, w.agentRun("--agent", "as-claude", "--max-wait", "100ms", "-p", limited).stderr, "429", "did not pass within 100ms")
	tomorrow := `echo '{"type":"rate_limit_event","rate_limit_info":{"status":"rejected","resetsAt":'$(($(date +%s) + 86400))'}}'; `
	late := w.agentRun("--agent", "as-claude", "--max-iterations", "5", "-p", tomorrow+limited)
	late.want(protocol.RunFailed, "429")
	equal(t, "waits for what resets too late", late.all(protocol.EventRetry), "")
}

func TestARunOutlivesItsEditorAndReplaysWithoutGapOrRepeat(t *testing.T) {
	w := scriptedWorld(t)
	e := w.editor()
	run := decode[protocol.Run](t, e.call("run/start", obj{"sandbox": "fix", "template": "for i in $(seq {{N}}); do echo $i; echo >&2 .; done\n" +
		"until [ -e ~/go ]; do echo more; sleep 0.01; done", "args": obj{"N": "50"}}))
	e.call("run/subscribe", obj{"run": run.ID})
	var seen []protocol.RunEvent
	for range 3 {
		seen = append(seen, notified(e, protocol.RunDidEmit))
	}
	rig.Must(t, e.cmd.Process.Kill())

	e = w.editor()
	equal(t, "the run", decode[protocol.Run](t, e.call("run/subscribe", obj{"run": run.ID, "since": 3})).Status, protocol.RunRunning)
	w.sh("fix", "touch ~/go")
	for seen[len(seen)-1].Type != protocol.EventFinished {
		seen = append(seen, notified(e, protocol.RunDidEmit))
	}
	e.quit()
	w.ok("host", "stop")
	replay := w.logs(run.ID)
	equal(t, "the number of events", len(seen), len(replay.events))
	for i, event := range replay.events {
		equal(t, "an event", fmt.Sprint(seen[i].Seq, seen[i].Text), fmt.Sprint(event.Seq, event.Text))
	}
}

func TestARunWhoseHostDiesIsInterrupted(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.addConfig(scriptedAgents)
		for _, end := range []func(){w.killHost, func() { w.ok("host", "stop") }} {
			id := w.detach("--agent", "as-claude", "-p", `echo '{"type":"system","session_id":"one"}'; `+commits("a")+"echo ready; sleep 973")
			end()
			log, err := os.OpenFile(w.state("runs/"+id+"/events.jsonl"), os.O_WRONLY|os.O_APPEND, 0)
			rig.Must(w, err)
			fmt.Fprint(log, `{"torn`)
			rig.Must(w, log.Close())
			run := w.logs(id)
			equal(w, "the run", fmt.Sprint(run.Status, " ", run.subjects(), " ", run.all(protocol.EventLog), " ", w.sleepers(run.Sandbox, "973")), "interrupted a ready 0")
			equal(w, "the branch", w.git("show", run.Branch+":a"), "a")
			resumed := w.agentRun("--resume", id, "-p", claudeResult)
			equal(w, "when it is resumed", fmt.Sprint(resumed.Sandbox, resumed.Removed), run.Sandbox+"true")
		}
	})
}

func TestAKeyGoesToItsAgentAloneAndIntoNoLog(t *testing.T) {
	w := scriptedWorld(t)
	w.setenv("ANTHROPIC_API_KEY="+dummyKey, "OPENAI_API_KEY=dummy-of-another")
	file := filepath.Join(w.home, "task")
	rig.WriteFile(t, file, "echo command=!`printenv ANTHROPIC_API_KEY | wc -c` own=$(echo $ANTHROPIC_API_KEY | cut -d- -f1,2) other=$OPENAI_API_KEY; exit 1")
	wantIn(t, w.agentRun("fix", "--agent", "as-claude", "--prompt-file", file).Error, "command=0 own=berth-placeholder other=")
	wantIn(t, w.agentRun("given", "--env", "ANTHROPIC_API_KEY", "--agent", "as-claude", "-p", "echo own=$ANTHROPIC_API_KEY; exit 1").Error, "own=[secret]")
	w.ok("rm", "given", "--force")
	equal(t, "another agent", w.agentRun("fix", "-p", "env | grep -c dummy || true").Text, "0")
	equal(t, "a command", w.sh("fix", "env | grep -c dummy || true"), "0")
	equal(t, "files of berth's with the key", w.finish(w.program("grep", "-rls", dummyKey, w.berthHome)).stdout, "")
}

func TestTheHostStaysSmallWhileAnAgentPrintsAGigabyte(t *testing.T) {
	w := scriptedWorld(t)
	// The race detector has memory of its own.
	w.berth = rig.Guest(t)
	id := w.ok("run", "-d", "-p", "yes 'a line of output that is about as long as those of a build tend to be' | head -c 1000000000; echo; echo the end")
	stalled := w.command("logs", id, "-f")
	_, err := stalled.StdoutPipe()
	rig.Must(t, err)
	rig.Must(t, stalled.Start())
	defer func() { _, _ = stalled.Process.Kill(), stalled.Wait() }()
	run := decode[protocol.Run](t, w.ok("wait", id, "--json"))
	var peak int
	_, after, _ := strings.Cut(rig.ReadFile(t, fmt.Sprintf("/proc/%d/status", w.host().Pid)), "VmHWM:")
	_, err = fmt.Sscan(after, &peak)
	rig.Must(t, err)
	t.Logf("the host's peak is %d kB", peak)
	equal(t, "under 100 MB, with the result", fmt.Sprint(peak < 100_000, strings.HasSuffix(run.Text, "the end")), "true true")
	wantIn(t, w.must(w.program("tail", "-n", "2", run.LogPath)), "the rest of the agent's output is left out")
}
