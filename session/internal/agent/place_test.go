package agent_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
)

func TestCodexKeepsAProviderThatTheUserChose(t *testing.T) {
	for _, c := range []struct {
		config string
		args   []string
		kept   bool
	}{
		{"model = 'x'\n# model_provider = 'mine'", []string{"--search"}, false},
		{"model = 'x'\nmodel_provider = 'mine'", nil, true},
		{`"openai_base_url"="http://gateway"`, nil, true},
		{"", []string{"-c", "model_provider=mine"}, true},
		{"", []string{"--profile", "work"}, true},
		{"", []string{"--oss"}, true},
	} {
		a, err := agent.Agent{Adapter: agent.Find("codex"), Args: c.args}.At(agent.Place{
			Interface: true, Env: protocol.Env{"CODEX_API_KEY=dummy"}, Read: func(string) []byte { return []byte(c.config) },
		})
		if got := a.Terminal(""); err != nil || slices.Contains(got, `model_provider="berth"`) == c.kept {
			t.Errorf("%+v: got %q, %v", c, got, err)
		}
	}
}

func TestClaudeKeepsTheUsersAnswerAboutAKey(t *testing.T) {
	place := agent.Place{
		Interface: true, Env: protocol.Env{"ANTHROPIC_API_KEY=dummy-01234567890123456789"}, Read: func(string) []byte { return nil },
	}
	for current, want := range map[string]string{
		"": "map[approved:[01234567890123456789]]",
		`{"customApiKeyResponses":{"rejected":["01234567890123456789"]}}`: "<nil>",
	} {
		if got := fmt.Sprint(agent.Find("claude").Seed[".claude.json"](place, []byte(current))["customApiKeyResponses"]); got != want {
			t.Errorf("%q: got %s", current, got)
		}
	}
}

func TestAnEmptyInteractiveCommandIsNone(t *testing.T) {
	if got := (agent.Agent{Command: []string{"mine"}, Interactive: []string{}}).Terminal(""); !slices.Equal(got, []string{"mine"}) {
		t.Errorf("got %q", got)
	}
}

func TestCodexResumesWhereItStartsUnlessTheUserChose(t *testing.T) {
	for config, want := range map[string]bool{"": true, "[tui]\nresume_cwd = 'session'": false} {
		place := agent.Place{Interface: true, Read: func(string) []byte { return []byte(config) }}
		a, err := agent.Agent{Adapter: agent.Find("codex")}.At(place)
		if got := a.Terminal(""); err != nil || slices.Contains(got, `tui.resume_cwd="current"`) != want {
			t.Errorf("%q: got %q, %v", config, got, err)
		}
	}
}

func TestAConversationOfCodexKeepsItsProvider(t *testing.T) {
	for _, c := range []struct {
		key, began string
		want       bool
	}{{"dummy", "berth", true}, {"dummy", "openai", false}, {"", "berth", true}, {"", "openai", false}} {
		a, err := agent.Agent{Adapter: agent.Find("codex")}.At(agent.Place{
			Env: []string{"CODEX_API_KEY=" + c.key}, Read: func(string) []byte { return nil },
			FirstLine: func(string, string) []byte { return []byte(`{"payload": {"model_provider": "` + c.began + `"}}`) },
		})
		if got, _ := a.Turn("id", "", nil); err != nil || slices.Contains(got, `model_provider="berth"`) != c.want {
			t.Errorf("%+v: got %q, %v", c, got, err)
		}
	}
}
