//go:build linux

package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// ScriptedAgents are shells that take the prompt for a script, or say it back.
const ScriptedAgents = `agent = "sh"
[agents.sh]
command = ["sh", "-e"]
[agents.cat]
command = ["cat"]
[agents.as-claude]
adapter = "claude"
command = ["sh", "-c", "exec sh -e"]
`

const commitScript = "echo %s > %[1]s; git add %[1]s; git commit -qm %[1]s\n"

// Commits is a script that commits a file whose name, content and commit message are name.
func Commits(name string) string { return fmt.Sprintf(commitScript, name) }

// AddConfig appends to the user's config.
func (w *World) AddConfig(text string) {
	w.Configure(rig.ReadFile(w, filepath.Join(w.BerthHome, "config.toml")) + text)
}

// ScriptedWorld is a parallel world on native that has ScriptedAgents.
func ScriptedWorld(t *testing.T) *World {
	w := ParallelWorld(t, "native")
	w.AddConfig(ScriptedAgents)
	return w
}

// FinishedRun is a finished run as `berth run --json` showed it.
type FinishedRun struct {
	protocol.Run
	Outcome
	t      testing.TB
	Events []protocol.RunEvent
}

// ReadRun parses a run's events, and checks their numbers.
func (w *World) ReadRun(got Outcome) FinishedRun {
	w.Helper()
	r := FinishedRun{Outcome: got, t: w}
	for line := range strings.Lines(got.Stdout) {
		r.Events = append(r.Events, Decode[protocol.RunEvent](w, line))
		Equal(w, "an event's number", r.Events[len(r.Events)-1].Seq, int64(len(r.Events)))
	}
	if len(r.Events) == 0 || r.Events[len(r.Events)-1].Result == nil {
		w.Fatalf("the run has no end: %+v", got)
	}
	r.Run = *r.Events[len(r.Events)-1].Result
	return r
}

// AgentRun runs `berth run` to its end, whether or not it succeeds.
func (w *World) AgentRun(args ...string) FinishedRun {
	w.Helper()
	return w.ReadRun(w.Run(append([]string{"run", "--json"}, args...)...))
}

// Logs follows a run to its end.
func (w *World) Logs(id string) FinishedRun {
	w.Helper()
	return w.ReadRun(w.Run("logs", id, "--json", "-f"))
}

// Detach starts a run, and returns its id once it has said "ready".
func (w *World) Detach(args ...string) string {
	w.Helper()
	id := w.OK(append([]string{"run", "--detach"}, args...)...)
	rig.Eventually(w, "the agent is ready", func() bool { return strings.Contains(w.OK("logs", id, "--json"), `"text":"ready`) })
	return id
}

// Want checks the status, the exit code, and that the error has each of reasons.
func (r FinishedRun) Want(status protocol.RunStatus, reasons ...string) {
	r.t.Helper()
	if r.Status != status || (r.Code == 0) != (status == protocol.RunSucceeded) {
		r.t.Fatalf("the run is %s (%s) with exit code %d, want %s\n%.4000s%s", r.Status, r.Error, r.Code, status, r.Stdout, r.Stderr)
	}
	WantIn(r.t, r.Error, reasons...)
}

// All joins the texts of the events of one type.
func (r FinishedRun) All(kind protocol.EventType) string {
	var texts []string
	for _, event := range r.Events {
		if event.Type == kind {
			texts = append(texts, event.Text)
		}
	}
	return strings.Join(texts, "\n")
}

// Subjects joins the subjects of the run's commits.
func (r FinishedRun) Subjects() string {
	var all []string
	for _, commit := range r.Commits {
		all = append(all, commit.Subject)
	}
	return strings.Join(all, " ")
}

// KeyedModel serves a model that answers only the dummy key, which the caller has from now on.
// It returns a command with which an agent asks the model, and prints the answer.
func (w *World) KeyedModel(answer string) string {
	model := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Api-Key") == DummyKey {
			fmt.Fprint(out, answer)
		}
	}))
	w.Cleanup(model.Close)
	w.AddEnv("ANTHROPIC_BASE_URL="+model.URL, "ANTHROPIC_API_KEY="+DummyKey)
	return `curl -sS -H "X-Api-Key: $ANTHROPIC_API_KEY" "$ANTHROPIC_BASE_URL/v1/messages"`
}

// AsClaude begins a script for the agent as-claude. With say it speaks, and with finish it reports its success.
const AsClaude = `say() { printf '{"type":"assistant","message":{"content":[{"type":"text","text":"%s"}]}}\n' "$1"; }
finish() { echo '{"type":"result","subtype":"success"}'; }
`
