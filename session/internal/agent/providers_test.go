package agent_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/login"
)

// broker stores the keys of the services that it lists, and shows in its variables what it was asked to lend.
type broker []string

func (l broker) Stores(service string) bool { return slices.Contains(l, service) }

func (broker) Grant(s agent.Service, key string) (protocol.Env, error) {
	return protocol.Env{s.KeyEnv + "=lent:" + key, s.URLEnv + "=for:" + s.URL}, nil
}

func (broker) Lend(s agent.Service, loan login.Loan) (string, error) {
	return "login:" + loan.Provider + ":" + s.URL, nil
}

func TestAnAgentGetsOnlyItsOwnProvidersVariables(t *testing.T) {
	caller := protocol.Env{"ANTHROPIC_API_KEY=a", "ANTHROPIC_BASE_URL=gateway/v1/", "OPENAI_API_KEY=o", "XAI_API_KEY=x", "OTHER=x",
		"HF_TOKEN=h", "AWS_SECRET_ACCESS_KEY=s", "DATABRICKS_TOKEN=d"}
	const openAI = "OPENAI_API_KEY=lent:o OPENAI_BASE_URL=for:https://api.openai.com/v1"
	for _, c := range []struct {
		name, model string
		given       protocol.Env
		stored      broker
		loggedIn    bool
		want        string
	}{
		{name: "pi", model: "anthropic/x", stored: broker{"anthropic"}, want: "[ANTHROPIC_API_KEY=lent:a ANTHROPIC_BASE_URL=for:gateway]"},
		{name: "pi", model: "local/x", want: "[]"},
		{name: "pi", model: "x", given: protocol.Env{"ANTHROPIC_API_KEY=own"},
			want: "[BERTH_XAI_URL=for:https://api.x.ai/v1 " + openAI + " XAI_API_KEY=lent:x]"},
		// A token that has other uses, and a stored key, are lent only to the provider that the model names.
		{name: "pi", model: "huggingface/x", want: "[BERTH_HUGGINGFACE_URL=for:https://router.huggingface.co/v1 HF_TOKEN=lent:h]"},
		{name: "pi", model: "groq/x", stored: broker{"groq"}, want: "[BERTH_GROQ_URL=for:https://api.groq.com/openai/v1 GROQ_API_KEY=lent:]"},
		{name: "opencode", model: "amazon-bedrock/x", want: "[]"},
		// Only the caller chooses where a key goes.
		{name: "opencode", model: "databricks/x", given: protocol.Env{"DATABRICKS_HOST=other"}, want: "[]"},
		{name: "opencode", model: "xai/x", given: protocol.Env{"BERTH_XAI_URL=other"},
			want: "[BERTH_XAI_URL=for:https://api.x.ai/v1 XAI_API_KEY=lent:x]"},
		{name: "codex", want: "[CODEX_API_KEY=lent:o " + openAI + "]"},
		{name: "codex", loggedIn: true, want: "[]"},
		{name: "pi", model: "google/x", want: "[]"},
		{name: "pi", model: "google/x", stored: broker{"gemini"},
			want: "[GEMINI_API_KEY=lent: GOOGLE_GEMINI_BASE_URL=for:https://generativelanguage.googleapis.com]"},
	} {
		env, err := agent.Agent{Adapter: agent.Find(c.name), Model: c.model}.Env(caller, c.given, login.Status{LoggedIn: c.loggedIn}, c.stored)
		if got := fmt.Sprint(slices.Sorted(slices.Values(env))); err != nil || got != c.want {
			t.Errorf("%+v: got %s, %v", c, got, err)
		}
	}
}

func TestAnAgentsHostsNeverNameAnAddress(t *testing.T) {
	for address, want := range map[string]string{
		"https://gateway.example:8443/v1": "gateway.example:8443", "http://10.0.0.1": "",
		"http://localhost:80": "", "http://localhost./": "", "https://*.example": "",
	} {
		claude := agent.Agent{Adapter: agent.Find("claude")}
		if got := claude.Hosts(protocol.Env{"ANTHROPIC_BASE_URL=" + address}, login.Status{})[len(claude.UsualHosts()):]; fmt.Sprint(got) != "["+want+"]" {
			t.Errorf("%s adds %v", address, got)
		}
	}
}

func TestGeminisSettingsKeepWhatTheUserWrote(t *testing.T) {
	const added = `"selectedType":"${BERTH_GEMINI_AUTH:-}"`
	for before, after := range map[string]string{
		"":                                  `{"security":{"auth":{` + added + `}}}`,
		"// mine\n{\"security\":{\"a\":1}}": "// mine\n{\"security\":{\"a\":1,\"auth\":{" + added + "}}}",
		`{"security": {"auth": {"selectedType": "oauth-personal"}}}`: "", `{"security": 1}`: "", "{broken": "",
	} {
		files := agent.Agent{Adapter: agent.Find("gemini")}.PointAtBroker(agent.Place{Env: protocol.Env{"GOOGLE_GEMINI_BASE_URL=http://" +
			guest.ServiceAddress + "/x"}, Read: func(string) []byte { return []byte(before) }}).Files
		if got := strings.TrimSpace(files["/home/agent/.gemini/settings.json"]); got != after {
			t.Errorf("%q became %q, want %q", before, got, after)
		}
	}
}
