//go:build linux

package inbox_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestATaskIsAllThatARunTakes(t *testing.T) {
	w := talkingWorld(t)
	script(w, e2e.Commits("a"))
	first := w.AgentRun("Fix the failing test")
	first.Want(protocol.RunSucceeded)
	e2e.Equal(t, "the names", fmt.Sprint(first.Title, "|", first.Sandbox, "|", first.Branch, "|", first.All(protocol.EventPrompt)),
		"Fix the failing test|fix-the-failing-test|berth/fix-the-failing-test|Fix the failing test")
	e2e.WantIn(t, e2e.OneLine(w.OK("ls")), "fix-the-failing-test stopped review main", "Fix the failing test")
	for task, name := range map[string]string{
		"fix the failing test!": "fix-the-failing-test-2", "Don't réécrire le résumé\nwith details": "dont-reecrire-le-resume",
		"# Make the importer understand spreadsheets with merged cells": "make-the-importer-understand",
	} {
		e2e.Equal(t, "the name for "+task, w.AgentRun(task).Sandbox, name)
	}
	w.AgentRun("修复测试").Want(protocol.RunSucceeded)
	e2e.Equal(t, "with a name", w.AgentRun("box", "typos").Title, "typos")
	w.Fails(2, e2e.Argv("run fix the failing test"), "in quotes")
	w.Fails(2, e2e.Argv("run typos"), "in quotes")

	e2e.WantIn(t, e2e.OneLine(w.OK("runs")), first.ID+" succeeded no Fix the failing test")
	w.OK("merge", first.Sandbox)
	w.OK("rm", "--force", first.Sandbox)
	w.OK("host", "stop")
	e2e.WantIn(t, e2e.OneLine(w.OK("runs")), first.ID+" succeeded yes")
}

func TestATaskFillsThePromptFileOfInitAndAResumeDoesNot(t *testing.T) {
	w := talkingWorld(t)
	w.OK("init", "--agent", "claude")
	w.OK("trust", "--yes")
	first := w.AgentRun("box", "mend the {{gate}}", "--agent", "talker")
	prompt := w.Sh("box", "cat ~/prompt-1")
	e2e.Equal(t, "the title, and a longer prompt", fmt.Sprint(first.Title, len(prompt) > 30), "mend the {{gate}}true")
	e2e.WantIn(t, prompt, "mend the {{gate}}")
	w.AgentRun("--resume", first.ID).Want(protocol.RunSucceeded)
	e2e.WantIn(t, w.Sh("box", "cat ~/prompt-2 ~/args-2"), "go on with the task", "--resume one")
}

func TestTheAgentIsTheLastOneUsed(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.AddEnv("PATH=/usr/bin:/bin")
	w.AddConfig(strings.TrimPrefix(e2e.ScriptedAgents, `agent = "sh"`))
	w.Fails(2, []string{"run", "echo hello"}, "no agent is named")
	w.AgentRun("box", "echo hello", "--agent", "cat")
	e2e.Equal(t, "after cat", w.AgentRun("echo hello").Agent, "cat")
	w.AgentRun("echo hello", "--agent", "sh")
	w.OK("host", "stop")
	e2e.Equal(t, "after sh", w.AgentRun("echo hello").Agent, "sh")
	e2e.Equal(t, "in a sandbox that has had another", w.AgentRun("box", "echo hello").Agent, "cat")
}

func TestAttachmentsReachTheAgentAndAreNoWork(t *testing.T) {
	w := talkingWorld(t)
	file := filepath.Join(w.Home, "it's a note.txt")
	rig.WriteFile(t, file, "from the user")
	w.Fails(1, []string{"run", "look at it", "--attach", "missing.png"}, "missing.png", "no such file")
	w.WantNothingLeft()
	run := w.AgentRun("box", "look at it", "--attach", file)
	_, inside, _ := strings.Cut(run.All(protocol.EventPrompt), "attached: ")
	e2e.Equal(t, "the copy", w.OK("exec", "box", "--", "cat", inside), "from the user")
	e2e.WantIn(t, w.Sh("box", "cat ~/prompt-1"), "it's a note.txt")
	rig.Must(t, os.Truncate(file, 40<<20))
	w.Fails(2, []string{"send", "box", "and this", "--attach", file}, "larger than 32 MiB")
	e2e.Equal(t, "rm names them", strings.Contains(w.Run("rm", "box").Stderr, "note.txt"), false)
}

func TestMaxRunsQueuesWhatDoesNotFit(t *testing.T) {
	w := talkingWorld(t)
	w.Configure("backend = 'native'\nmax_runs = 1\n" + talker)
	script(w, "pause")
	first := w.Detach("the first task")
	script(w, e2e.Commits("a"))
	second, third, fourth := w.OK("run", "-d", "the second task"), w.OK("run", "-d", "the third task"), w.OK("run", "-d", "the last task")
	rig.Eventually(t, "a queued sandbox rests", func() bool { return w.Inspect(second).State == protocol.StateStopped })
	e2e.Equal(t, "it", fmt.Sprint(getRun(w, second).Status, " ", w.Inspect(second).Activity), "queued working")
	e2e.Equal(t, "one that is cancelled", e2e.Decode[protocol.Run](t, w.OK("cancel", third, "--json")).Status, protocol.RunCancelled)
	w.OK("send", fourth, "and one more thing")
	w.KillHost()
	e2e.Equal(t, "under the next host", getRun(w, second).Status, protocol.RunQueued)
	w.Sh(first, "touch ~/go")
	w.OK("wait", first, second, fourth)
	began := func(id string) int64 { return w.Logs(id).Events[0].Time.UnixNano() }
	e2e.Equal(t, "each began after the last had ended",
		began(second) > getRun(w, first).EndedAt.UnixNano() && began(fourth) > getRun(w, second).EndedAt.UnixNano(), true)
	e2e.Equal(t, "the prompts of the last", w.Logs(fourth).All(protocol.EventPrompt), "the last task\nand one more thing")
}

func TestMaxTokensEndsARun(t *testing.T) {
	w := talkingWorld(t)
	loop := w.AgentRun("go round and round", "--max-iterations", "9", "--max-tokens", "250")
	loop.Want(protocol.RunFailed, "more than its 250 tokens")
	e2e.Equal(t, "iterations and tokens", fmt.Sprint(loop.Iterations, loop.Usage.Tokens()), "3 330")

	script(w, e2e.Commits("a")+`echo '{"type":"assistant","message":{"id":"m1","content":[],"usage":{"input_tokens":5000}}}'; sleep 981`)
	cutShort := w.AgentRun("use a lot at once", "--max-tokens", "2k")
	cutShort.Want(protocol.RunFailed, "2000 tokens")
	e2e.Equal(t, "its work and its tokens", fmt.Sprint(cutShort.Subjects(), cutShort.Usage.Tokens()), "a5000")
}

func TestTheSummarySaysWhatIsLeftAndItsCommandsWork(t *testing.T) {
	w := talkingWorld(t)
	w.Commit(".gitignore", "build/\n")
	for _, name := range [][]string{nil, {"box"}} {
		summary := func(turn string) string {
			w.Run("rm", "--force", "box")
			script(w, turn)
			return w.OK(append(append([]string{"run"}, name...), "do the work")...)
		}
		file := fmt.Sprint("loose", len(name))
		left := summary("echo 1 > " + file + "; done_with 'I wrote it.'")
		e2e.WantIn(t, e2e.OneLine(left), "it said I wrote it.", "changed "+file+" (+1 -0)", "uncommitted 1 of 1", "100 in, 10 out")
		w.OK(printed(w, left, "take it")...)
		e2e.Equal(t, "what landed", w.Git("show", "HEAD:"+file), "1")

		ignored := summary("mkdir build; echo findings > build/report.md")
		e2e.WantIn(t, ignored, "only files that git ignores", "build/report.md")
		w.OK(printed(w, ignored, "take it")...)
		e2e.Equal(t, "the copy", w.Read("report.md"), "findings\n")
		rig.Must(t, os.Remove(w.File("report.md")))

		nothing := summary(":")
		e2e.WantIn(t, e2e.OneLine(nothing), "changed nothing")
		question := summary("done_with 'Which database should I use?'")
		e2e.WantIn(t, e2e.OneLine(question), "needs input", "it asks Which database should I use?")
		e2e.Equal(t, "a merge is offered", strings.Contains(ignored+nothing+question, "berth merge"), false)
		w.OK("wait", w.OK(printed(w, question, "answer it")...))
	}
}

func TestStopRmAndWaitTakeSeveralOrAll(t *testing.T) {
	w := talkingWorld(t)
	script(w, "pause")
	for _, name := range e2e.Argv("a b c") {
		w.Detach(name, "wait for me")
	}
	w.Fails(2, e2e.Argv("stop a --all"), "not both")
	w.Sh("a", "touch ~/go")
	w.OK("wait", "a")
	e2e.Equal(t, "the exit code with one unknown name", w.Run("stop", "nowhere", "a", "b").Code, 1)
	e2e.Equal(t, "the states", fmt.Sprint(w.Inspect("a").State, w.Inspect("b").State, w.Inspect("c").State), "stoppedstoppedrunning")
	e2e.WantIn(t, w.Run("wait", "a", "b").Stderr, "was cancelled")
	w.Sh("c", "touch ~/go")
	w.OK("wait", "--all")
	e2e.Equal(t, "what stop names", w.OK("stop", "--all"), "c")
	w.OK("pin", "b")
	e2e.Equal(t, "what rm names", w.OK("rm", "--all"), "a\nc")
}
