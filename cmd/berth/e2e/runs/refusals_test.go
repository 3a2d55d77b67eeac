//go:build linux

package runs_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// followAdvice runs what a summary says will allow a host, in a shell, with prompt in place of the dots.
func followAdvice(w *e2e.World, summary, prompt string) string {
	w.Helper()
	_, rest, found := strings.Cut(summary, "\nallow it")
	if !found {
		w.Fatalf("there is no advice in %s", summary)
	}
	line, _, _ := strings.Cut(strings.TrimSpace(rest), "\n")
	script := strings.Replace(strings.Replace(line, "berth", `"$0"`, 1), `"THE TASK"`, `"$1"`, 1)
	return w.Must(w.Program("sh", "-c", script, w.Berth, prompt))
}

func TestASummaryNamesWhatWasRefusedWithACommandThatAllowsIt(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	rig.Tool(t, "curl")
	server := e2e.ServeBehindProxy(t, e2e.Greet)
	fetch := "curl -s http://" + server + " || true\n"

	// A run that writes nothing leaves no sandbox.
	summary := w.OK("run", "-p", fetch)
	e2e.WantIn(t, e2e.OneLine(summary), "refused 127.0.0.2 is", "berth run --agent sh --allow '*' --allow "+server)
	e2e.WantIn(t, followAdvice(w, summary, fetch), "hello")

	// One that commits leaves it stopped. The second run in it comes too soon for another announcement.
	first := w.AgentRun("-p", fetch+e2e.Commits("work"))
	e2e.Equal(t, "the host", first.Refused.Entries[0].Host, "127.0.0.2")
	followAdvice(w, w.OK("run", first.Sandbox, "-p", fetch), "")
	after := w.AgentRun(first.Sandbox, "-p", fetch)
	e2e.WantIn(t, after.Text, "hello")
	e2e.Equal(t, "refusals once it is allowed", after.Refused, nil)
}

func TestASetUpThatFailsNamesWhatItWasRefused(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	rig.Tool(t, "curl")
	got := w.Run("run", "-p", "true", "--allow", "@packages", "--setup", "curl -fs http://setup.invalid")
	e2e.WantIn(t, got.Stderr, "exited with 22", "put setup.invalid:80 on the allow list")
}

func TestASummaryIsBoundedAndHasNoSecretFromAName(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	rig.Tool(t, "curl")
	// With an allow list of names, these are refused before any look-up.
	run := w.AgentRun("--allow", "@packages", "--deny", "denied.invalid", "--env", "MY_TOKEN=dummy-0123456789",
		"--setup", "curl -s http://setup.invalid", "-p", `curl -s http://denied.invalid "http://$MY_TOKEN.invalid" 'http://h[1-30].invalid' >/dev/null`)
	refused := run.Refused
	e2e.Equal(t, "the entries", fmt.Sprint(len(refused.Entries), refused.More, " ", refused.Entries[0].Host), "20 13 setup.invalid")
	e2e.WantIn(t, fmt.Sprint(refused.Commands), "--allow @packages --allow setup.invalid:80 --allow h1.invalid:80")
	if strings.Contains(fmt.Sprint(refused), "0123456789") {
		t.Errorf("the secret is in %v", refused)
	}
}

func TestAHostIsAllowedForARunThatIsResumedInItsRemovedSandbox(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	rig.Tool(t, "curl")
	fetch := "said=$(curl -s http://" + e2e.ServeBehindProxy(t, e2e.Greet) + " | head -c 5)\n" +
		`echo '{"type":"system","subtype":"init","session_id":"s1"}'` + "\n" +
		`echo '{"type":"result","subtype":"success","session_id":"s1","result":"'$said'"}'` + "\n"
	first := w.AgentRun("--agent", "as-claude", "-p", fetch)
	if !first.Removed || !first.Resumable {
		t.Fatalf("the run is %+v", first.Run)
	}
	followAdvice(w, w.OK("logs", first.ID), "")
	e2e.Equal(t, "the answer", w.AgentRun("--resume", first.ID, "-p", fetch).Text, "hello")
}
