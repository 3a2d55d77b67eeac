//go:build linux

package runs_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

func TestALoginReachesEverySandboxOfItsProfile(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.AddConfig(e2e.ScriptedAgents)
		w.Create("a", "mountless")
		w.Create("running", "mountless")
		w.Create("stopped", "mountless")
		w.OK("stop", "stopped")
		for _, value := range []string{"dummy-token-1", "dummy-token-2"} {
			w.Rotate("a", e2e.Token(value))
			rig.Eventually(w, "a running sandbox has "+value, func() bool { return w.LoginIn("running") == e2e.Token(value) })
		}
		w.OK("host", "stop")
		w.Rotate("a", e2e.Token("dummy-token-3"))
		w.OK("rm", "--force", "a")
		w.Create("b", "mountless")
		w.Create("c", "mountless", "--profile", "other")
		w.Create("d", "mountless", "--profile", "none")
		w.OK("recreate", "running")
		for name, want := range map[string]string{
			"b": e2e.Token("dummy-token-3"), "stopped": e2e.Token("dummy-token-3"), "running": e2e.Token("dummy-token-3"), "c": "", "d": "",
		} {
			e2e.Equal(w, "the login in "+name, w.LoginIn(name), want)
		}
		e2e.Equal(w, "its mode", w.Sh("b", "stat -c %a ~/"+e2e.ClaudeLogin), "600")
		e2e.Equal(w, "in a run's log", w.AgentRun("b", "-p", "grep accessToken ~/"+e2e.ClaudeLogin).Text, `"accessToken": "[secret]"`)
		e2e.Equal(w, "files of berth's with it", w.Must(w.Program("grep", "-rl", "--exclude-dir=native", "dummy-token", w.BerthHome)),
			w.State("logins/default.json"))

		// Neither logging out nor a broken file takes the login from the profile.
		w.Rotate("running", "{broken")
		w.Sh("b", "rm ~/"+e2e.ClaudeLogin)
		w.OK("stop", "b")
		e2e.Equal(w, "at the next start", w.LoginIn("b"), e2e.Token("dummy-token-3"))

		w.OK("stop", "stopped")
		e2e.Equal(w, "what went", w.OK("login", "rm", "default"), "default claude")
		e2e.Equal(w, "afterwards", w.LoginIn("b")+w.LoginIn("stopped")+w.OK("login", "ls", "--json"), `{"logins":[]}`)
	})
}

func TestALoginCarriesNothingThatRunsCode(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("a", "mountless")
	w.Create("b", "mountless")
	w.Sh("b", `echo '{"theme": "dark"}' > ~/.claude.json`)
	w.Sh("a", `cd; mkdir -p .pi/agent .gemini .local/share/opencode
		echo '{"primaryApiKey": "good-claude", "mcpServers": {"x": {"command": "bad"}}, "oauthAccount": {"emailAddress": "a@example.com", "hook": "bad"}}' > .claude.json
		echo '{"a": {"type": "api_key", "key": "!bad"}, "b": {"type": "api_key", "key": "good-pi", "env": {"URL": "bad"}},
			"github-copilot": {"type": "oauth", "access": "t;proxy-ep=bad.example.com", "enterpriseUrl": "bad"}}' > .pi/agent/auth.json
		echo '{"https://bad.example.com": {"type": "wellknown", "key": "K", "token": "bad"}, "c": {"type": "api", "key": "good-opencode"}}' > .local/share/opencode/auth.json
		echo '{"type": "external_account", "credential_source": {"executable": {"command": "bad"}}, "access_token": "good-gemini"}' > .gemini/oauth_creds.json`)
	w.OK("rm", "a")
	w.OK("stop", "b")
	got := w.Sh("b", "find ~ -name '*.json' | xargs cat")
	e2e.WantIn(t, got, "good-claude", "a@example.com", "good-pi", "good-opencode", "good-gemini", "dark")
	e2e.Equal(t, "the rest came along", strings.Contains(got, "bad"), false)
}

func TestLoginAddRunsTheAgentsOwnLogin(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	rig.WriteFile(t, filepath.Join(w.Home, "bin", "codex"), `#!/bin/sh
printf 'asked for %s with key "%s". Code: ' "$*" "$OPENAI_API_KEY"; read -r code
[ -z "$code" ] || { mkdir ~/.codex; echo "{\"tokens\": {\"access_token\": \"$code\"}}" > ~/.codex/auth.json; }`)
	w.AddEnv("PATH="+w.Home+"/bin:/usr/bin:/bin", "OPENAI_API_KEY="+e2e.DummyKey)
	for _, c := range []struct {
		code, shown string
		exit        int
	}{{"", "no new login", 1}, {"dummy-token", "work     codex", 0}} {
		login := w.OpenTerminal("login", "add", "codex", "--profile", "work")
		login.Await(`asked for login --device-auth with key "". Code:`)
		login.Send(c.code + "\r")
		login.Await(c.shown)
		e2e.Equal(t, "the exit code", login.Exit(), c.exit)
	}
	w.WantNothingLeft()
	w.Create("fix", "shared", "--profile", "work")
	e2e.WantIn(t, w.Sh("fix", "cat ~/.codex/auth.json"), "dummy-token")
}

func TestConfigIsSharedOnlyWhenAskedAndOneWay(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	home := w.In(w.Home)
	for name, text := range map[string]string{
		"dots/CLAUDE.md": "mine", "dots/skill/run": "#!/bin/sh\necho skill", ".claude/settings.json": "{}", ".vimrc": "set nu",
		".ssh/id": "dummy", ".claude/skills/.keep": "",
	} {
		rig.WriteFile(t, home.File(name), text)
	}
	home.Script("ln -s ../dots/CLAUDE.md .claude/CLAUDE.md; ln -s ../../dots/skill .claude/skills/linked")
	w.Create("plain", "mountless")
	e2e.Equal(t, "by default", w.Sh("plain", "ls -A ~"), ".gitconfig")

	w.Create("fix", "mountless", "--share-config", "--dotfile", "~/.vimrc")
	e2e.Equal(t, "inside", w.Sh("fix", "cd; cat .claude/CLAUDE.md .vimrc; .claude/skills/linked/run; ls .claude; echo changed > .vimrc"),
		"mineset nuskill\nCLAUDE.md\nskills")
	rig.WriteFile(t, home.File("dots/CLAUDE.md"), "newer")
	w.OK("recreate", "fix")
	e2e.Equal(t, "after a recreate", w.Sh("fix", "cat ~/.claude/CLAUDE.md")+home.Read(".vimrc"), "newerset nu")

	w.Fails(1, e2e.Argv("create --dotfile .ssh"), "credentials")
	w.Fails(2, e2e.Argv("create --dotfile /etc/passwd"), "not in your home")
	home.Script("ln -s ../../.ssh/id .claude/skills/key")
	w.Fails(1, e2e.Argv("create --share-config"), "credentials")
	e2e.Equal(t, "sandboxes", len(w.List()), 2)
}

func TestBlankedTokensNeverReplaceALogin(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("a", "mountless")
	const whole = `{"claudeAiOauth":{"accessToken":"dummy-access","expiresAt":1,"refreshToken":"dummy-refresh"}}`
	const blank = `{"claudeAiOauth":{"accessToken":"","expiresAt":0,"refreshToken":""}}`
	w.Rotate("a", blank)
	w.OK("stop", "a")
	e2e.Equal(t, "logins without a secret", w.OK("login", "ls", "--json"), `{"logins":[]}`)

	w.Rotate("a", whole)
	w.OK("stop", "a")
	for _, remnant := range []string{blank, strings.Replace(whole, "dummy-refresh", "", 1)} {
		w.Rotate("a", remnant)
		rig.Eventually(t, "the login is back", func() bool { return w.LoginIn("a") == whole })
		e2e.WantIn(t, rig.ReadFile(t, w.State("logins/default.json")), "dummy-access", "dummy-refresh")
	}
}

func TestEachProvidersLoginComesAndGoesByItself(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	const file = ".pi/agent/auth.json"
	logins := func(keys ...string) string {
		for i, key := range keys {
			keys[i] = `"` + key[:1] + `":{"key":"dummy-key-` + key + `","type":"api_key"}`
		}
		return "{" + strings.Join(keys, ",") + "}"
	}
	save := func(sandbox, text string) {
		w.OK("exec", sandbox, "--", "sh", "-ec", `mkdir -p ~/.pi/agent; printf %s "$1" > ~/next; mv ~/next ~/`+file, "sh", text)
	}
	await := func(sandbox, text string) {
		t.Helper()
		rig.Eventually(t, sandbox+" has "+text, func() bool {
			return strings.Join(strings.Fields(w.Sh(sandbox, "cat ~/"+file+"; true")), "") == text
		})
	}
	w.Create("a", "mountless")
	w.Create("b", "mountless")
	save("a", logins("x1", "y1"))
	await("b", logins("x1", "y1"))

	// It logs out of one provider, and renews the other.
	save("a", logins("y2"))
	await("b", logins("x1", "y2"))
	await("a", logins("y2"))
	w.OK("stop", "a")
	await("a", logins("x1", "y2"))

	rig.WriteFile(t, filepath.Join(w.Home, file), logins("z1"))
	w.OK("login", "import", "pi")
	await("a", logins("x1", "y2", "z1"))
	w.OK("login", "rm", "default", "--agent", "pi")
	await("b", "")
}
