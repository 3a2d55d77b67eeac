//go:build linux

package runs_test

import (
	"bytes"
	"fmt"
	"image"
	"image/png"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// pngStart is how a PNG file begins in base64.
const pngStart = "iVBORw0KGgo"

func writeImage(w *e2e.World, name string) string {
	var data bytes.Buffer
	rig.Must(w, png.Encode(&data, image.NewGray(image.Rect(0, 0, 8, 8))))
	rig.WriteFile(w, filepath.Join(w.Home, name), data.String())
	return filepath.Join(w.Home, name)
}

func eventsOf(run e2e.FinishedRun, kind protocol.EventType, text string) []protocol.RunEvent {
	return slices.DeleteFunc(slices.Clone(run.Events), func(e protocol.RunEvent) bool {
		return e.Type != kind || !strings.Contains(e.Text, text)
	})
}

func TestARealAgentKeepsItsConversationThroughAnInterruptionAKilledHostACheckAndAFollowUp(t *testing.T) {
	t.Parallel()
	for name := range realAgents {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			model, held := useAgent(w, name).server, holdRequest()
			model.on("FIRST-TASK", runsCommand("echo first-$((1+1)); exit 3"), runsCommand("touch sleeping; sleep 100"), held.step)
			model.on("INTERRUPTION", held.step, recalls("I go on.", "FIRST-TASK", "first-2"))
			model.on("CHECK-4", runsCommand("rm sleeping; "+e2e.Commits("mended")), recalls("Mended.", "FIRST-TASK", "INTERRUPTION"))
			model.on("FOLLOW-UP", recalls("Which colour should it have?", "FIRST-TASK", "CHECK-4", pngStart, "my notes.txt"))

			id := w.OK("run", "box", "--detach", "--prompt", "Do the FIRST-TASK.", "--check", "echo CHECK-$((2+2)); test -e mended")
			sleeping := filepath.Join(w.Inspect("box").HostPath, "sleeping")
			rig.Eventually(t, "the agent is in a long tool call", func() bool { _, err := os.Stat(sleeping); return err == nil })
			e2e.Equal(t, "the run that takes the message", w.OK("send", "box", "--now", "An INTERRUPTION."), id)
			held.await(t)
			w.KillHost()
			w.OK("wait", id)

			run := w.Logs(id)
			run.Want(protocol.RunSucceeded)
			e2e.Equal(t, "what it said", run.All(protocol.EventText), recalledAll+" I go on.\n"+recalledAll+" Mended.")
			e2e.Equal(t, "the fixes and the commits", fmt.Sprint(run.Fixes, " ", run.Subjects()), "1 mended")
			first, results := eventsOf(run, protocol.EventToolCall, "first-"), eventsOf(run, protocol.EventToolResult, "first-2")
			if len(first) != 1 || len(results) != 1 || first[0].Call == "" || results[0].Call != first[0].Call || results[0].Tool != first[0].Tool {
				t.Fatalf("the first call is %+v, and its result %+v", first, results)
			}
			if code := results[0].ExitCode; name != "gemini" && (code == nil || *code != 3 || !results[0].Failed) {
				t.Errorf("the result of a command that exits with 3 is %+v", results[0])
			}

			notes := filepath.Join(w.Home, "my notes.txt")
			rig.WriteFile(t, notes, "notes")
			next := w.Logs(w.OK("send", "box", "A FOLLOW-UP.", "--attach", writeImage(w, `a "shot", #1.png`), "--attach", notes))
			e2e.Equal(t, "the follow-up", fmt.Sprint(next.Status, " ", next.Text), "needsInput "+recalledAll+" Which colour should it have?")
			e2e.Equal(t, "its question", next.Question, "Which colour should it have?")
		})
	}
}

func TestARealAgentThatGivesUpOnAnOutageGoesOnInTheSameConversation(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"claude", "pi"} {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			model := useAgent(w, name).server
			rig.WriteFile(t, filepath.Join(w.Home, ".pi/agent/settings.json"), `{"retry": {"maxRetries": 1, "baseDelayMs": 10}}`)
			busy := failsWith(529, "Overloaded")
			model.on("FIRST-TASK", runsCommand("echo first-$((1+1))"), busy, busy, recalls("Done.", "first-2"))
			run := w.AgentRun("--prompt", "Do the FIRST-TASK.", "--env", "CLAUDE_CODE_MAX_RETRIES=1")
			run.Want(protocol.RunSucceeded)
			e2e.Equal(t, "what it said", run.Text, recalledAll+" Done.")
			e2e.WantIn(t, run.All(protocol.EventRetry), "529")
			e2e.Equal(t, "its starts", len(eventsOf(run, protocol.EventPrompt, "")), 2)
		})
	}
}

func TestARealAgentThatKeepsTryingIsEndedAfterMaxWait(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"gemini", "opencode"} {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			useAgent(w, name).server.on("FIRST-TASK", failsWith(503, "the model is down"))
			run := w.AgentRun("--prompt", "Do the FIRST-TASK.", "--max-wait", "1s", "--timeout", "1m")
			run.Want(protocol.RunFailed, "the model is down")
			e2e.WantIn(t, run.Hint, "--max-wait")
			e2e.WantIn(t, run.All(protocol.EventRetry), "the model is down")
		})
	}
}

// These tell their usage only at the end, or in part. The other two send a usage event for each reply.
func TestARealAgentIsEndedInMidTurnAtMaxTokens(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"claude", "codex", "gemini"} {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			useAgent(w, name).server.on("FIRST-TASK", runsCommand("sleep 0.2; echo $RANDOM"))
			w.AgentRun("--prompt", "Do the FIRST-TASK.", "--max-tokens", "250", "--timeout", "1m").Want(protocol.RunFailed, "tokens")
		})
	}
}
