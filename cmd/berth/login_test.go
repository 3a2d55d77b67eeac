//go:build linux

package main

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

const claudeLogin = ".claude/.credentials.json"

func token(value string) string { return `{"claudeAiOauth":{"accessToken":"` + value + `"}}` }

func (w *world) rotate(sandbox, content string) {
	w.Helper()
	w.ok("exec", sandbox, "--", "sh", "-ec", `mkdir -p ~/.claude; printf %s "$1" > ~/next; mv ~/next ~/`+claudeLogin, "sh", content)
}

func (w *world) loginIn(sandbox string) string {
	w.Helper()
	return strings.Join(strings.Fields(w.sh(sandbox, "cat ~/"+claudeLogin+" 2>/dev/null || true")), "")
}

func TestALoginReachesEverySandboxOfItsProfile(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.addConfig(scriptedAgents)
		w.create("a", "mountless")
		w.create("running", "mountless")
		w.create("stopped", "mountless")
		w.ok("stop", "stopped")
		for _, value := range []string{"dummy-token-1", "dummy-token-2"} {
			w.rotate("a", token(value))
			rig.Eventually(w, "a running sandbox has "+value, func() bool { return w.loginIn("running") == token(value) })
		}
		w.ok("host", "stop")
		w.rotate("a", token("dummy-token-3"))
		w.ok("rm", "--force", "a")
		w.create("b", "mountless")
		w.create("c", "mountless", "--profile", "other")
		w.create("d", "mountless", "--profile", "none")
		w.ok("recreate", "running")
		for name, want := range map[string]string{"b": token("dummy-token-3"), "stopped": token("dummy-token-3"), "running": token("dummy-token-3"), "c": "", "d": ""} {
			equal(w, "the login in "+name, w.loginIn(name), want)
		}
		equal(w, "its mode", w.sh("b", "stat -c %a ~/"+claudeLogin), "600")
		equal(w, "in a run's log", w.agentRun("b", "-p", "grep accessToken ~/"+claudeLogin).Text, `"accessToken": "[secret]"`)
		equal(w, "files of berth's with it", w.must(w.program("grep", "-rl", "--exclude-dir=native", "dummy-token", w.berthHome)), w.state("logins/default.json"))

		// Neither logging out nor a broken file takes the login from the profile.
		w.rotate("running", "{broken")
		w.sh("b", "rm ~/"+claudeLogin)
		w.ok("stop", "b")
		equal(w, "at the next start", w.loginIn("b"), token("dummy-token-3"))

		w.ok("stop", "stopped")
		equal(w, "what went", w.ok("login", "rm", "default"), "default claude")
		equal(w, "afterwards", w.loginIn("b")+w.loginIn("stopped")+w.ok("login", "ls", "--json"), `{"logins":[]}`)
	})
}

func TestALoginCarriesNothingThatRunsCode(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("a", "mountless")
	w.create("b", "mountless")
	w.sh("b", `echo '{"theme": "dark"}' > ~/.claude.json`)
	w.sh("a", `cd; mkdir -p .pi/agent .gemini .local/share/opencode
		echo '{"primaryApiKey": "good-claude", "mcpServers": {"x": {"command": "bad"}}, "oauthAccount": {"emailAddress": "a@example.com", "hook": "bad"}}' > .claude.json
		echo '{"a": {"type": "api_key", "key": "!bad"}, "b": {"type": "api_key", "key": "good-pi", "env": {"URL": "bad"}},
			"github-copilot": {"type": "oauth", "access": "t;proxy-ep=bad.example.com", "enterpriseUrl": "bad"}}' > .pi/agent/auth.json
		echo '{"https://bad.example.com": {"type": "wellknown", "key": "K", "token": "bad"}, "c": {"type": "api", "key": "good-opencode"}}' > .local/share/opencode/auth.json
		echo '{"type": "external_account", "credential_source": {"executable": {"command": "bad"}}, "access_token": "good-gemini"}' > .gemini/oauth_creds.json`)
	w.ok("rm", "a")
	w.ok("stop", "b")
	got := w.sh("b", "find ~ -name '*.json' | xargs cat")
	wantIn(t, got, "good-claude", "a@example.com", "good-pi", "good-opencode", "good-gemini", "dark")
	equal(t, "the rest came along", strings.Contains(got, "bad"), false)
}

func TestLoginAddRunsTheAgentsOwnLogin(t *testing.T) {
	w := parallelWorld(t, "native")
	rig.WriteFile(t, filepath.Join(w.home, "bin", "codex"), `#!/bin/sh
printf 'asked for %s with key "%s". Code: ' "$*" "$OPENAI_API_KEY"; read -r code
[ -z "$code" ] || { mkdir ~/.codex; echo "{\"tokens\": {\"access_token\": \"$code\"}}" > ~/.codex/auth.json; }`)
	w.setenv("PATH="+w.home+"/bin:/usr/bin:/bin", "OPENAI_API_KEY="+dummyKey)
	for _, c := range []struct {
		code, shown string
		exit        int
	}{{"", "no new login", 1}, {"dummy-token", "work     codex", 0}} {
		login := w.openTerminal("login", "add", "codex", "--profile", "work")
		login.await(`asked for login --device-auth with key "". Code:`)
		login.send(c.code + "\r")
		login.await(c.shown)
		equal(t, "the exit code", login.exit(), c.exit)
	}
	w.wantNothingLeft()
	w.create("fix", "shared", "--profile", "work")
	wantIn(t, w.sh("fix", "cat ~/.codex/auth.json"), "dummy-token")
}

func TestConfigIsSharedOnlyWhenAskedAndOneWay(t *testing.T) {
	w := parallelWorld(t, "native")
	home := w.in(w.home)
	for name, text := range map[string]string{
		"dots/CLAUDE.md": "mine", "dots/skill/run": "#!/bin/sh\necho skill", ".claude/settings.json": "{}", ".vimrc": "set nu", ".ssh/id": "dummy", ".claude/skills/.keep": "",
	} {
		rig.WriteFile(t, home.file(name), text)
	}
	home.script("ln -s ../dots/CLAUDE.md .claude/CLAUDE.md; ln -s ../../dots/skill .claude/skills/linked")
	w.create("plain", "mountless")
	equal(t, "by default", w.sh("plain", "ls -A ~"), ".gitconfig")

	w.create("fix", "mountless", "--share-config", "--dotfile", "~/.vimrc")
	equal(t, "inside", w.sh("fix", "cd; cat .claude/CLAUDE.md .vimrc; .claude/skills/linked/run; ls .claude; echo changed > .vimrc"), "mineset nuskill\nCLAUDE.md\nskills")
	rig.WriteFile(t, home.file("dots/CLAUDE.md"), "newer")
	w.ok("recreate", "fix")
	equal(t, "after a recreate", w.sh("fix", "cat ~/.claude/CLAUDE.md")+home.read(".vimrc"), "newerset nu")

	w.fails(1, argv("create --dotfile .ssh"), "credentials")
	w.fails(2, argv("create --dotfile /etc/passwd"), "not in your home")
	home.script("ln -s ../../.ssh/id .claude/skills/key")
	w.fails(1, argv("create --share-config"), "credentials")
	equal(t, "sandboxes", len(w.list()), 2)
}

func TestBlankedTokensNeverReplaceALogin(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("a", "mountless")
	const whole = `{"claudeAiOauth":{"accessToken":"dummy-access","expiresAt":1,"refreshToken":"dummy-refresh"}}`
	const blank = `{"claudeAiOauth":{"accessToken":"","expiresAt":0,"refreshToken":""}}`
	w.rotate("a", blank)
	w.ok("stop", "a")
	equal(t, "logins without a secret", w.ok("login", "ls", "--json"), `{"logins":[]}`)

	w.rotate("a", whole)
	w.ok("stop", "a")
	for _, remnant := range []string{blank, strings.Replace(whole, "dummy-refresh", "", 1)} {
		w.rotate("a", remnant)
		rig.Eventually(t, "the login is back", func() bool { return w.loginIn("a") == whole })
		wantIn(t, rig.ReadFile(t, w.state("logins/default.json")), "dummy-access", "dummy-refresh")
	}
}

func TestEachProvidersLoginComesAndGoesByItself(t *testing.T) {
	w := parallelWorld(t, "native")
	const file = ".pi/agent/auth.json"
	logins := func(keys ...string) string {
		for i, key := range keys {
			keys[i] = `"` + key[:1] + `":{"key":"dummy-key-` + key + `","type":"api_key"}`
		}
		return "{" + strings.Join(keys, ",") + "}"
	}
	save := func(sandbox, text string) {
		w.ok("exec", sandbox, "--", "sh", "-ec", `mkdir -p ~/.pi/agent; printf %s "$1" > ~/next; mv ~/next ~/`+file, "sh", text)
	}
	await := func(sandbox, text string) {
		t.Helper()
		rig.Eventually(t, sandbox+" has "+text, func() bool { return strings.Join(strings.Fields(w.sh(sandbox, "cat ~/"+file+"; true")), "") == text })
	}
	w.create("a", "mountless")
	w.create("b", "mountless")
	save("a", logins("x1", "y1"))
	await("b", logins("x1", "y1"))

	// It logs out of one provider, and renews the other.
	save("a", logins("y2"))
	await("b", logins("x1", "y2"))
	await("a", logins("y2"))
	w.ok("stop", "a")
	await("a", logins("x1", "y2"))

	rig.WriteFile(t, filepath.Join(w.home, file), logins("z1"))
	w.ok("login", "import", "pi")
	await("a", logins("x1", "y2", "z1"))
	w.ok("login", "rm", "default", "--agent", "pi")
	await("b", "")
}
