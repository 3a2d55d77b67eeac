//go:build linux

package runs_test

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// awaitActivity waits until a sandbox has that activity, and the inbox has message for it.
func awaitActivity(on *e2e.Terminal, sandbox string, want protocol.Activity, message string) {
	on.Helper()
	for deadline := time.Now().Add(rig.Timeout); ; time.Sleep(50 * time.Millisecond) {
		activity, got := on.Inspect(sandbox).Activity, ""
		for _, item := range e2e.Decode[protocol.Inbox](on, on.OK("inbox", "--json")).Items {
			got += item.Message
		}
		if activity == want && strings.Contains(got, message) {
			return
		}
		if time.Now().After(deadline) {
			screen, _ := on.Shown()
			on.Fatalf("%s is %s with %q, want %s with %q:\n%s", sandbox, activity, got, want, message, screen)
		}
	}
}

func submit(to *e2e.Terminal, prompt string) {
	to.Helper()
	to.Send("\x1b[200~" + prompt + "\x1b[201~")
	to.Await(prompt[strings.LastIndex(prompt, " ")+1:])
	// gemini takes an Enter that comes right after other keys for part of a paste.
	time.Sleep(100 * time.Millisecond)
	to.Send("\r")
}

const ownHook = `{"hooks": [{"type": "command", "command": "touch /tmp/own-hook"}]}`

var realInterfaces = map[string]struct {
	// ready is on the screen once it takes a prompt. askTool is its tool for a question, and interrupt the keys that end a turn.
	ready, askTool, interrupt string
	tellsOfFailure            bool
	// hookFile is the user's, and hookText makes /tmp/own-hook.
	hookFile, hookText string
}{
	"claude": {
		ready: "bypass permissions on", askTool: "AskUserQuestion", interrupt: "\x1b", tellsOfFailure: true,
		hookFile: ".claude/settings.json", hookText: `{"hooks": {"Stop": [` + ownHook + `]}}`,
	},
	"codex": {ready: "scripted-model", interrupt: "\x1b"},
	"gemini": {
		ready: "Type your message", askTool: "ask_user", interrupt: "\x1b",
		hookFile: ".gemini/settings.json", hookText: `{"hooks": {"AfterAgent": [` + ownHook + `]}, ` + realAgents["gemini"].text[1:],
	},
	// It has no tool for a question in a conversation that a run began.
	"opencode": {ready: "ctrl+p", interrupt: "\x1b \x1b", tellsOfFailure: true},
	"pi":       {ready: "claude-sonnet-4-6", interrupt: "\x1b", tellsOfFailure: true},
}

func TestARealAgentsInterfaceResumesARunAndTellsWhatItDoes(t *testing.T) {
	t.Parallel()
	for name, own := range realInterfaces {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			model, held := useAgent(w, name).server, holdRequest()
			if own.hookFile != "" {
				rig.WriteFile(t, filepath.Join(w.Home, own.hookFile), own.hookText)
			}
			model.on("FIRST-TASK", says("The run has ended here."))
			model.on("TYPED-WORDS", recalls("Which port should it use?", "FIRST-TASK"))
			model.on("SLOW-TASK", held.step)
			model.on("ASKING-TASK", calls(own.askTool, e2e.Obj{"questions": []e2e.Obj{{
				"question": "Which database?", "header": "Database", "type": "choice", "multiSelect": false,
				"options": []e2e.Obj{{"label": "Postgres", "description": "A server"}, {"label": "SQLite", "description": "A file"}},
			}}}), says("The database is chosen."))
			model.on("FAILING-TASK", failsWith(400, "the model declines"))
			model.on("FOLLOW-UP", recalls("Done.", "FIRST-TASK", "TYPED-WORDS"))
			w.AgentRun("box", "--prompt", "Do the FIRST-TASK.").Want(protocol.RunSucceeded)
			w.Sh("box", "rm -f /tmp/own-hook")

			opened := w.OpenTerminal("agent", "box", "--resume")
			opened.Await("The run has ended here.")
			opened.Await(own.ready)
			submit(opened, "Some TYPED-WORDS.")
			opened.Await(recalledAll)
			awaitActivity(opened, "box", protocol.ActivityNeedsInput, "Which port should it use?")
			e2e.Equal(t, "the title", w.Inspect("box").Title, "Some TYPED-WORDS.")
			if own.hookFile != "" {
				w.Sh("box", "timeout 20 sh -c 'until [ -e /tmp/own-hook ]; do sleep 0.05; done'")
			}

			_, before := opened.Shown()
			if name != "gemini" {
				opened.Send("\x1a")
				rig.Eventually(t, "it has come back from Ctrl-Z", func() bool {
					_, raw := opened.Shown()
					return strings.Contains(raw[len(before):], "\x1b[?2004h")
				})
			}
			submit(opened, "A SLOW-TASK.")
			held.await(t)
			awaitActivity(opened, "box", protocol.ActivityWorking, "")
			for key := range strings.FieldsSeq(own.interrupt) {
				opened.Send(key)
				time.Sleep(200 * time.Millisecond)
			}
			awaitActivity(opened, "box", protocol.ActivityIdle, "")

			if own.askTool != "" {
				submit(opened, "An ASKING-TASK.")
				awaitActivity(opened, "box", protocol.ActivityNeedsInput, "Which database?\n- Postgres\n- SQLite")
				opened.Await("A file")
				// claude ignores the keys that come just after a question has appeared.
				rig.Eventually(t, "it has taken the answer", func() bool {
					opened.Send("\r")
					time.Sleep(200 * time.Millisecond)
					screen, _ := opened.Shown()
					return strings.Contains(screen, "is chosen.")
				})
				awaitActivity(opened, "box", protocol.ActivityIdle, "")
			}
			if own.tellsOfFailure {
				submit(opened, "A FAILING-TASK.")
				awaitActivity(opened, "box", protocol.ActivityFailed, "the model declines")
			}

			w.Fails(1, e2e.Argv("send box more"), "is open")
			submit(opened, map[bool]string{true: "/exit", false: "/quit"}[name == "claude" || name == "opencode"])
			e2e.Equal(t, "the exit code", opened.Exit(), 0)
			awaitActivity(opened, "box", protocol.ActivityIdle, "")
			next := w.Logs(w.OK("send", "box", "A FOLLOW-UP."))
			next.Want(protocol.RunSucceeded)
			e2e.Equal(t, "the follow-up", next.Text, recalledAll+" Done.")
		})
	}
}
