//go:build linux

// Package inbox_test has the scenarios of one person with several agents: titles, the inbox, follow-ups, fixes, and runs that survive.
package inbox_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestMain(m *testing.M) { rig.Main(m) }

// talker speaks as claude does, in one conversation. Its nth start keeps its prompt and arguments in the home, and then runs the
// caller's variable TURNn as a script.
const talker = `agent = "talker"
[agents.talker]
adapter = "claude"
env = ["TURN1", "TURN2", "TURN3"]
command = ["sh", "-ec", '''
echo >> ~/turns; n=$(wc -l < ~/turns); echo "$@" > ~/args-$n; cat > ~/prompt-$n
say() { printf '{"type":"assistant","message":{"content":[{"type":"text","text":"%s"}]}}\n' "$1"; }
done_with() { printf '{"type":"result","subtype":"success","result":"%s","usage":{"input_tokens":100,"output_tokens":10}}\n' "$1"; exit; }
fail() { printf '{"type":"result","is_error":true,"result":"%s"}\n' "$1"; exit 1; }
pause() { say ready; until [ -e ~/go ]; do sleep 0.02; done; rm ~/go; }
echo '{"type":"system","session_id":"one"}'
eval "turn=\$TURN$n"; eval "$turn"; done_with Done.''', "talker"]
[agents.sh]
command = ["sh", "-e"]
`

func talkingWorld(t *testing.T) *e2e.World {
	w := e2e.ParallelWorld(t, "native")
	w.AddConfig(talker)
	script(w)
	return w
}

// script says what the talker does in its first turns, in the runs that start from now on.
func script(w *e2e.World, turns ...string) {
	for i, turn := range append(turns, ":", ":", ":")[:3] {
		w.AddEnv(fmt.Sprintf("TURN%d=%s", i+1, turn))
	}
}

func inbox(w *e2e.World, flags ...string) []protocol.InboxItem {
	return e2e.Decode[protocol.Inbox](w, w.OK(append([]string{"inbox", "--json"}, flags...)...)).Items
}

// activities sums the inbox up.
func activities(w *e2e.World) string {
	var all []string
	for _, item := range inbox(w) {
		all = append(all, item.Sandbox+" "+string(item.Activity))
	}
	return strings.Join(all, ", ")
}

func getRun(w *e2e.World, id string) protocol.Run {
	for _, run := range e2e.Decode[protocol.Runs](w, w.OK("runs", "--json")).Runs {
		if run.ID == id {
			return run
		}
	}
	w.Fatalf("there is no run %s", id)
	return protocol.Run{}
}

func awaitStatus(w *e2e.World, id string, want protocol.RunStatus) {
	w.Helper()
	rig.Eventually(w, "the run is "+string(want), func() bool { return getRun(w, id).Status == want })
}

// printed returns the arguments of the command that a summary gives after a label.
func printed(w *e2e.World, summary, label string) []string {
	w.Helper()
	for line := range strings.Lines(summary) {
		if rest, ok := strings.CutPrefix(line, label+"  "); ok {
			return strings.Fields(strings.ReplaceAll(rest, "'", ""))[1:]
		}
	}
	w.Fatalf("there is no %q in:\n%s", label, summary)
	return nil
}
