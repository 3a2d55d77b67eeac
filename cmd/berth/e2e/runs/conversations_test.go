//go:build linux

package runs_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

var turnPrompt = regexp.MustCompile(`TURN-(\d)`)

// serveTurns answers the prompt TURN-n with a shell call that writes its directory to the file landed-n.
// Then it says which turns the conversation holds.
func serveTurns(w http.ResponseWriter, r *http.Request) {
	raw, _ := io.ReadAll(r.Body)
	body, turns := string(raw), []string{"0"}
	for _, found := range turnPrompt.FindAllStringSubmatch(body, -1) {
		turns = append(turns, found[1])
	}
	turns = slices.Compact(slices.Sorted(slices.Values(turns)))
	turn, tool := turns[len(turns)-1], ""
	if found := shellTool.FindStringSubmatch(body); found != nil && !strings.Contains(body, "landed-"+turn) {
		tool = found[1]
	}
	// The usual work is in a reply as JSON, or as JSON within JSON. Each turn's call needs ids of its own.
	escaped := func(text string) string {
		quoted, _ := json.Marshal(text)
		return string(quoted[1 : len(quoted)-1])
	}
	work := "pwd | tee landed-" + turn
	own := strings.NewReplacer(escaped(escaped(e2e.ModelsWork)), work, escaped(e2e.ModelsWork), work,
		"toolu_1", "toolu_"+turn, "call_1", "call_"+turn, "fc_1", "fc_"+turn, "msg_", "msg_"+turn)
	reply(w, r, own, tool, "This conversation has had the turns "+strings.Join(turns[1:], " "))
}

func TestRealAgentsConversationsFollowForksRewindsAndRestores(t *testing.T) {
	t.Parallel()
	for name := range realAgents {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			a, model := useAgent(w, name), httptest.NewServer(http.HandlerFunc(serveTurns))
			t.Cleanup(model.Close)
			w.AddEnv(strings.Replace(a.callers[0], "@", model.URL, 1))
			w.ExpireSoon()
			first := w.AgentRun("fix", "-w", "src", "--prompt", "Do TURN-1")
			first.Want(protocol.RunSucceeded)
			goOn := func(sandbox string, turn int, want string) {
				t.Helper()
				run := w.AgentRun(sandbox, "--resume", first.ID, "--prompt", fmt.Sprint("Do TURN-", turn))
				run.Want(protocol.RunSucceeded)
				e2e.Equal(t, "what "+sandbox+" remembers", run.Text, "This conversation has had the turns "+want)
				e2e.Equal(t, "where it worked", w.Sh(sandbox, fmt.Sprint("cat src/landed-", turn)), w.Inspect(sandbox).Workspace+"/src")
			}

			e2e.Equal(t, "what the fork says", w.Run("fork", "fix", "twin"), e2e.Outcome{Stdout: "twin\n"})
			w.OK("rm", "--force", "fix")
			goOn("twin", 2, "1 2")
			w.Rewind("twin")
			w.Expire("twin")
			w.OK("restore", "twin")
			goOn("twin", 3, "1 3")
		})
	}
}
