package runs

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

func TestANewHostTakesOnlyWhatTheRunsCallerHad(t *testing.T) {
	const key = `dummy-"key"-of-the-user`
	original := protocol.Env{"MODEL_API_KEY=" + key, "MODEL_URL=http://gateway", "AGENT_HOME=/there", "EDITOR=vi", "OTHER_TOKEN=dummy-unused"}
	v := newVariables(session.Caller{Env: original})
	v.dependOn(launch{env: protocol.Env{"MODEL_API_KEY=placeholder", "MODEL_URL=http://broker"}}, nil)
	text, _ := json.Marshal("use " + key + " for it")
	sealed := v.seal(string(text))
	stored, _ := json.Marshal(v.snapshot())
	if strings.Contains(sealed+string(stored), "dummy") {
		t.Errorf("a secret is stored: %s %s", sealed, stored)
	}

	next := restoredVariables(v.snapshot())
	next.offer(protocol.Env{"MODEL_API_KEY=dummy-of-another", "NEW_API_KEY=dummy-new", "EDITOR=vi"})
	if missing, offered := next.missing(); !slices.Equal(missing, []string{"MODEL_API_KEY"}) || !offered {
		t.Errorf("missing are %v", missing)
	}
	next.offer(original[:1])
	if got := slices.Sorted(slices.Values(next.forAgent())); !slices.Equal(got, slices.Sorted(slices.Values(original[:4]))) {
		t.Errorf("the agent's keys are looked for in %v", got)
	}
	if got := next.unseal(sealed); got != string(text) {
		t.Errorf("the text comes back as %s", got)
	}
}
