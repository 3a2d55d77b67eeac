package agentconfig

import (
	"encoding/base64"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/hostguard"
)

// onMachine gathers a set-up on a machine that has those files, of which the user's are in /home. It returns the copy too.
func onMachine(t *testing.T, name string, files map[string]string) (_ *Setup, copied string) {
	root, adapter := rig.TempDir(t), agent.Find(name)
	for file, text := range files {
		rig.WriteFile(t, root+file, text)
	}
	setup := Source{
		Guard:  hostguard.Guard{Writable: func() []string { return nil }},
		Caller: hostguard.Caller{Env: protocol.Env{"HOME=" + root + "/home"}}, root: root,
	}.Gather(adapter)
	if f := setup.files["/home/agent/"+adapter.Setup.MachineCopy]; f != nil {
		content, err := f.content()
		rig.Must(t, err)
		copied = strings.Join(strings.Fields(string(content)), "")
	}
	return setup, copied
}

// usual is where an agent has a file for the whole machine, on this system and without a variable.
func usual(name string, index int) string {
	place := agent.Find(name).Setup.Machine[index].Place
	return place[strings.LastIndex(place, "|")+1:]
}

func TestTheMachinesSettingsKeepTheirPrecedenceAndLoseTheirSecrets(t *testing.T) {
	const preferences = "/Library/Managed Preferences/"
	plist := func(members string) string { return `<plist version="1.0"><dict>` + members + `</dict></plist>` }
	for name, c := range map[string]struct {
		files map[string]string
		want  string
	}{
		"claude": {map[string]string{
			"/home/.claude/settings.json":                     `{"model": "mine", "theme": "dark", "permissions": {"deny": ["A"]}}`,
			usual("claude", 0):                                `{"model": "first", "permissions": {"deny": ["B"]}, "env": {"ANTHROPIC_AUTH_TOKEN": "x", "A": "letmein"}}`,
			strings.Replace(usual("claude", 1), "*", "10", 1): `{"model": "second"}`,
		}, `{"model":"second","theme":"dark","permissions":{"deny":["A","B"]},"env":{}}`},
		"codex": {map[string]string{
			"/etc/codex/config.toml": "a = 'system'\nb = 'system'", "/home/.codex/config.toml": "b = 'user'\nc = 'user'",
			"/etc/codex/managed_config.toml": "c = 'managed'\nd = 'managed'",
			"/etc/codex/requirements.toml":   "allowed_sandbox_modes = ['read-only']\nallowed_model_providers = ['mine']",
			preferences + "com.openai.codex.plist": plist("<key>config_toml_base64</key><string>" +
				base64.StdEncoding.EncodeToString([]byte("d = 'device'")) + "</string>"),
		}, `a='system'b='user'c='managed'd='device'`},
		"gemini": {map[string]string{
			usual("gemini", 0): `{"a": 1, "b": 1}`, "/home/.gemini/settings.json": `{"b": 2, "c": 2}`, usual("gemini", 1): `{"c": 3}`,
		}, `{"a":1,"b":2,"c":3}`},
		"opencode": {map[string]string{
			usual("opencode", 1):                      `{"model": "a/b", "provider": {"a": {"options": {"apiKey": "x"}}}} // managed` + "\n",
			preferences + "ai.opencode.managed.plist": plist("<key>model</key><string>a/c</string><key>PayloadType</key><string>x</string>"),
		}, `{"model":"a/c","provider":{"a":{"options":{}}}}`},
	} {
		if setup, got := onMachine(t, name, c.files); got != c.want || setup.Refusal != nil {
			t.Errorf("%s gets %s (%v)\nwant %s", name, got, setup.Refusal, c.want)
		}
	}
}

func TestCodexUsesOnlyTheProviderOfTheMachine(t *testing.T) {
	const mine = "model_provider = 'mine'\n[model_providers.mine]\nbase_url = 'https://llm.example/v1'\nenv_key = 'MINE'"
	for file, c := range map[string]struct{ text, refusal string }{
		"config.toml":         {mine, "no key for mine"},
		"managed_config.toml": {mine, "no key for mine"},
		"requirements.toml":   {"allowed_model_providers = ['mine']", "do not allow openai"},
	} {
		setup, _ := onMachine(t, "codex", map[string]string{"/etc/codex/" + file: c.text})
		_, _, err := agent.Agent{Name: "codex", Adapter: agent.Find("codex")}.ChooseProvider(agent.Sources{
			Caller: protocol.Env{"OPENAI_API_KEY=dummy"}, Own: setup.Config, Inside: setup.Config, Stores: func(string) bool { return false },
		})
		if err == nil || !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("with %s, got %v", file, err)
		}
	}
	if setup, _ := onMachine(t, "codex", map[string]string{"/etc/codex/config.toml": "model_provider = mine"}); setup.Refusal == nil {
		t.Error("a broken file is passed over")
	}
}
