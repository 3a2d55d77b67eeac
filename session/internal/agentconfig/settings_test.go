package agentconfig

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/hostguard"
)

// copyOf returns what a sandbox gets of one file in a user's home, without the spaces between its settings.
func copyOf(t *testing.T, name, file, text string) string {
	home := t.TempDir()
	rig.WriteFile(t, home+"/"+file, strings.ReplaceAll(text, "<HOME>", home))
	setup := Source{
		Guard:  hostguard.Guard{Writable: func() []string { return nil }},
		Caller: hostguard.Caller{Env: protocol.Env{"HOME=" + home, "SERVICE_TOKEN=only-known-by-its-variable", "AUTH=disabled"}},
	}.Gather(agent.Find(name))
	content, err := setup.files["/home/agent/"+file].content()
	rig.Must(t, err)
	var compact bytes.Buffer
	if json.Compact(&compact, content) != nil {
		return string(content)
	}
	return compact.String()
}

func TestSettingsLoseTheirSecretsAndNothingElse(t *testing.T) {
	for text, want := range map[string]string{
		`{"z":1,"a":{"*":"ask","b":"allow"},"big":12345678901234567890,"includeCoAuthoredBy":false,"x":"a && b"}`:                           "",
		`{"env":{"MAX_THINKING_TOKENS":"8000","ANTHROPIC_MODEL":"claude-sonnet-4-5-20250929","AWS_REGION":"eu-west-1","A":"${A}"}}`:         "",
		`{"env":{"ANTHROPIC_BASE_URL":"https://gateway.example/v1/0a1b2c3d4e5f60718293a4b5c6d7e8f9/x"}}`:                                    "",
		`{"mcpServers":{"a":{"args":["-y","@scope/server-name@2025.1.2","--max-tokens","100"],"headers":{"Authorization":"Bearer ${T}"}}}}`: "",
		`{"hooks":{"Stop":[{"command":"TOKEN=\"$(cat file)\" notify --key $KEY"}]},"bearer_token_env_var":"MINE","env_key":"MINE"}`:         "",

		`{"env":{"A":"letmein","PIN_PASSWORD":123456789,"HTTPS_PROXY":"http://proxy","DATABASE_URL":"postgres://me:pw@db/x"}}`: `{"env":{}}`,
		`{"env":{"DOTENV_KEY":"/x","OTEL_EXPORTER_OTLP_HEADERS":"a=b","HOOK":"https://x.example/a1b2c3d4e5f6a7b8c9d0"}}`:       `{"env":{}}`,
		`{"a":{"clientSecret":"x","apiKey":"y","env_token":"z"},"b":"only-known-by-its-variable"} // old: z`:                   `{"a":{},"b":"[secret]"}`,
		`{"mcpServers":{"a":{"url":"https://x.example/s/a1b2c3d4e5f6a7b8c9d0/mcp?api_key=abcdefgh"}}}`:                         `{"mcpServers":{"a":{"url":"https://x.example/s/[secret]/mcp?api_key=[secret]"}}}`,
		`{"mcpServers":{"a":{"args":["-e","API_KEY=x","--header","Authorization: Bearer x","postgres://me:pw@db"]}}}`:          `{"mcpServers":{"a":{"args":["-e","API_KEY=[secret]","--header","Authorization: [secret]","postgres://me:[secret]@db"]}}}`,
		`{"permissions":{"allow":["Bash(PGPASSWORD=letmein psql:*)"]}}`:                                                        `{"permissions":{"allow":["Bash(PGPASSWORD=[secret]"]}}`,
		`{"a":"<HOME>/.claude/plugins/x"}`: `{"a":"/home/agent/.claude/plugins/x"}`,
	} {
		if want == "" {
			want = text
		}
		if got := copyOf(t, "claude", ".claude/settings.json", text+"\n"); got != want {
			t.Errorf("%s\nbecame %s\n  want %s", text, got, want)
		}
	}
}

func TestPathsThatAreTheProjectsStayAsTheyAre(t *testing.T) {
	const text = `{"instructions":["docs/*.md","CONTRIBUTING.md","."],"plugin":["a-package@1"]}`
	if got := copyOf(t, "opencode", ".config/opencode/opencode.json", text); got != text {
		t.Errorf("got %s", got)
	}
}

func TestASkillLosesItsKeysAndKeepsItsExamples(t *testing.T) {
	const examples = "export API_KEY=your-api-key-here\ngit clone https://user:password@host https://x:${TOKEN}@host\n" +
		"token = get_access_token_v2_from_s3()\nAUTH=disabled\ncommit 0a1b2c3d4e5f60718293a4b5c6d7e8f90a1b2c3d\nkey: ~/keys/a1b2c3d4e5f6a7b8c9\n"
	keys := "curl -H 'Authorization: Bearer K1' https://me:K2@host\napi_key = \"K1\"\nK3\nhttps://hooks.slack.com/services/K1\n" +
		"-----BEGIN PRIVATE KEY-----\nK4-----END PRIVATE KEY-----\n"
	text := strings.NewReplacer("K1", "a1b2c3d4e5f6a7b8c9d0e1", "K2", "letmein", "K3", "ghp_"+strings.Repeat("x", 30),
		"K4", strings.Repeat("QUJD", 20)+"\n").Replace(keys)
	want := strings.NewReplacer("K1", "[secret]", "K2", "[secret]", "K3", "[secret]", "K4", "[secret]").Replace(keys)
	if got := copyOf(t, "claude", ".claude/skills/a/SKILL.md", examples+text); got != examples+want {
		t.Errorf("got\n%s", got)
	}
}

func TestAMergeKeepsWhatWasChangedInside(t *testing.T) {
	for _, c := range [][4]string{
		{`{"a":1,"b":1}`, `{"a":2,"b":2}`, `{"a":1,"b":3,"c":3}`, `{"a":2,"b":3,"c":3}`},
		{`{"a":1,"b":1}`, `{"b":2}`, `{"a":1}`, `{}`},
		{`{"t":{"a":1}}`, `{}`, `{"t":{"a":1,"b":3}}`, `{"t":{"b":3}}`},
		{``, `{"t":{"a":2},"l":[2]}`, `{"t":{"b":3},"l":[3]}`, `{"t":{"a":2,"b":3},"l":[3]}`},
	} {
		var parsed [3]*object
		for i := range parsed {
			var err error
			parsed[i], err = parse("x.json", []byte(c[i]))
			rig.Must(t, err)
		}
		if got, _ := json.Marshal(merge(parsed[0], parsed[1], parsed[2])); string(got) != c[3] {
			t.Errorf("%q: got %s", c, got)
		}
	}
}

func FuzzSettings(f *testing.F) {
	f.Add(`{"a": [1, {"b": null}], /* c */ "d": "\u00e9"}`, false)
	f.Add("a = 1979-05-27\n[[b.'c d']]\ne = [1.5, 'f']", true)
	f.Fuzz(func(t *testing.T, text string, isTOML bool) {
		name := map[bool]string{true: "x.toml", false: "x.json"}[isTOML]
		first, err := parse(name, []byte(text))
		if err != nil {
			return
		}
		written, err := first.format(name)
		if err != nil {
			return
		}
		second, err := parse(name, written)
		rig.Must(t, err)
		if again, _ := second.format(name); !bytes.Equal(again, written) {
			t.Errorf("%q became %q, and then %q", text, written, again)
		}
	})
}
