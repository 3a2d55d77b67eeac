//go:build linux

package runs_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

const (
	codexFile    = ".codex/auth.json"
	opencodeFile = ".local/share/opencode/auth.json"
	piFile       = ".pi/agent/auth.json"
	geminiFile   = ".gemini/oauth_creds.json"
	// showLogins prints the dummy secrets in the home, and the word "placeholder" if a stand-in is there.
	showLogins = `grep -rhoE 'dummy-[a-z0-9]+|placeholder' ~ | sort -u | tr '\n' ' '`
)

// copilot is a login that has to enter the sandbox. Its refresh token does not rotate.
func copilot(access, refresh string) string {
	return `{"github-copilot":{"access":"dummy-` + access + `","expires":1,"refresh":"dummy-` + refresh + `","type":"oauth"}}`
}

func TestASandboxGetsOnlyTheLoginOfAnAgentThatIsChosenForIt(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.AddConfig(strings.Replace(e2e.ScriptedAgents, `agent = "sh"`, `agent = "pi"`, 1) +
			"[agents.as-pi]\nadapter = 'pi'\ncommand = ['sh', '-c', 'exec sh -e']\n")
		w.ImportLogin(codexFile, `{"OPENAI_API_KEY": "dummy-codex"}`)
		w.ImportLogin(opencodeFile, copilot("opencode", "opencode"))
		w.ImportLogin(piFile, copilot("pi1", "pi1"))
		w.Create("plain", "mountless")
		w.Create("codex", "mountless", "--agent", "codex")
		w.Create("pi", "mountless", "--agent", "pi")
		w.Create("other", "mountless", "--agent", "pi", "--profile", "other")
		w.OK("fork", "pi", "pi-fork")
		w.AgentRun("plain", "--agent", "sh", "-p", "true").Want(protocol.RunSucceeded)
		want := func(logins map[string]string) {
			w.Helper()
			for name, shown := range logins {
				e2e.Equal(w, "the logins in "+name, w.Sh(name, showLogins), shown)
			}
		}
		want(map[string]string{"plain": "", "codex": "placeholder", "pi": "dummy-pi1", "pi-fork": "dummy-pi1", "other": ""})
		e2e.Equal(w, "its mode", w.Sh("pi", "stat -c %a ~/"+piFile), "600")

		e2e.WantIn(w, w.AgentRun("plain", "--agent", "as-pi", "-p", "grep refresh ~/"+piFile).All(protocol.EventLog), `"refresh": "[secret]"`)
		w.OK("fork", "plain", "plain-fork")
		w.OK("stop", "pi")
		w.ImportLogin(piFile, copilot("pi2", "pi2"))
		want(map[string]string{"plain": "dummy-pi2", "pi": "dummy-pi2", "plain-fork": ""})

		w.OK("stop", "pi")
		e2e.Equal(w, "what went", e2e.OneLine(w.OK("login", "rm", "default")), "default codex default opencode default pi")
		want(map[string]string{"plain": "", "codex": "", "pi": ""})
		w.Fails(2, e2e.Argv("create --agent nobody"), "nobody", "claude")
	})
}

func TestSetUpSeesNoLogin(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.AddConfig("setup = [\"echo setup:$(" + showLogins + ") >> /tmp/seen\"]\nhooks.start = [\"echo start:$(" + showLogins + ") >> /tmp/seen\"]\n")
	w.ImportLogin(piFile, copilot("lent", "lent"))
	w.Create("box", "worktree", "--agent", "pi")
	w.Sh("box", "echo work > work")
	const own = `{"corp":{"type":"api","key":"dummy-own","metadata":{"unknown":"kept"}}}`
	w.WriteInHome("box", opencodeFile, own)
	w.Sh("box", `cd; mkdir -p .claude/backups; echo '{"primaryApiKey": "dummy-own"}' | tee .claude/backups/1 > .claude.json`)
	for _, step := range []struct {
		name string
		do   func()
	}{
		{"create", func() {}},
		{"a start", func() { w.OK("stop", "box") }},
		{"recreate", func() { w.OK("recreate", "box") }},
		{"restore", func() { w.OK("rm", "box"); w.OK("restore", "box") }},
		{"expiry", func() { w.ExpireSoon(); w.Expire("box"); w.OK("restore", "box") }},
	} {
		step.do()
		e2e.Equal(t, "what hooks saw by "+step.name, w.Sh("box", "cut -d: -f2 /tmp/seen | sort -u; grep -c -m1 start: /tmp/seen"), "1")
		e2e.Equal(t, "the logins after "+step.name, w.Sh("box", showLogins), "dummy-lent dummy-own")
		e2e.Equal(t, "its own login", w.Sh("box", "tr -d ' \n' < ~/"+opencodeFile), own)
	}
	w.WriteInHome("box", ".claude/backups/2", "dummy-own")
	w.OK("fork", "box", "fork")
	e2e.Equal(t, "in a fork", w.Sh("fork", "cut -d: -f2 /tmp/seen | sort -u; "+showLogins), "dummy-lent")
}

func TestWhatASandboxWritesStaysInIt(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	serveProviders(w)
	w.ImportLogin(piFile, copilot("access", "refresh"))
	w.ImportLogin(codexFile, `{"OPENAI_API_KEY": "dummy-codex"}`)
	w.Create("a", "mountless", "--agent", "pi")
	before := rig.ReadFile(t, w.State("logins/default.json"))
	for _, c := range []struct{ file, written, kept string }{
		{piFile, copilot("renewed", "refresh"), "dummy-refresh dummy-renewed"},
		{piFile, "rubbish", "dummy-access dummy-refresh"},
		{piFile, strings.ReplaceAll(copilot("", ""), "dummy-", ""), "dummy-access dummy-refresh"},
		{piFile, copilot("other", "other"), "dummy-other"},
		{piFile, `{"github-copilot": {"type": "api_key", "key": "dummy-key"}}`, "dummy-key"},
		{piFile, `{"groq": {"type": "api_key", "key": "dummy-extra"}}`, "dummy-access dummy-extra dummy-refresh"},
		{codexFile, `{"OPENAI_API_KEY": "dummy-first"}`, "dummy-access dummy-extra dummy-first dummy-refresh"},
		{e2e.ClaudeLogin, e2e.Token("dummy-new"), "dummy-access dummy-extra dummy-first dummy-new dummy-refresh"},
	} {
		w.WriteInHome("a", c.file, c.written)
		w.OK("stop", "a")
		e2e.Equal(t, "inside after "+c.written, w.Sh("a", showLogins), c.kept)
		e2e.Equal(t, "the profile after "+c.written, rig.ReadFile(t, w.State("logins/default.json")), before)
	}
}

func TestOnlyARenewalThatTheIssuerConfirmsComesBack(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	providers := serveProviders(w)
	chatGPT := func(claimed, refresh string) string {
		return fmt.Sprintf(`{"openai": {"type": "oauth", "access": %q, "refresh": %q, "expires": 1, "accountId": %q}}`,
			accessToken(claimed, 0), refresh, refresh)
	}
	w.ImportLogin(opencodeFile, chatGPT("me", "dummy-refresh-me-0"))
	for _, name := range e2e.Argv("honest other forged idle") {
		w.Create(name, "mountless", "--agent", "opencode")
	}
	refreshIn := func(sandbox string) string {
		return w.Sh(sandbox, `sed -n 's/.*"refresh": "\([^"]*\).*/\1/p' ~/`+opencodeFile)
	}

	providers.grant("me", 5)
	w.WriteInHome("honest", opencodeFile, chatGPT("me", "dummy-refresh-me-5"))
	for _, name := range e2e.Argv("honest other forged idle") {
		rig.Eventually(t, name+" has the renewal", func() bool { return refreshIn(name) == "dummy-refresh-me-6" })
	}
	e2e.WantIn(t, w.Sh("idle", "cat ~/"+opencodeFile), `"accountId": "dummy-refresh-me-0"`)

	w.WriteInHome("other", opencodeFile, chatGPT("you", "dummy-refresh-you-0"))
	w.WriteInHome("forged", opencodeFile, chatGPT("me", "dummy-refresh-them-0"))
	for _, name := range e2e.Argv("other forged idle") {
		w.OK("stop", name)
	}
	e2e.Equal(t, "the logins", refreshIn("other")+" "+refreshIn("idle"), "dummy-refresh-you-0 dummy-refresh-me-6")
	e2e.Equal(t, "the renewals", providers.renewals(), "dummy-refresh-me-5 dummy-refresh-them-0")
}

func TestALoginCarriesNothingThatRunsCode(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	for file, text := range map[string]string{
		".claude.json": `{"primaryApiKey": "good-claude", "mcpServers": {"x": {"command": "evil"}},
			"oauthAccount": {"emailAddress": "a@example.com", "hook": "evil"}}`,
		piFile: `{"a": {"type": "api_key", "key": "!evil"}, "b": {"type": "api_key", "key": "good-pi-key", "env": {"URL": "evil"}},
			"github-copilot": {"type": "oauth", "access": "t;proxy-ep=evil.example.com", "enterpriseUrl": "evil"}}`,
		opencodeFile: `{"https://evil.example.com": {"type": "wellknown", "key": "K", "token": "evil"},
			"c": {"type": "api", "key": "good-opencode"}}`,
		geminiFile: `{"type": "external_account", "credential_source": {"executable": {"command": "evil"}}, "access_token": "good-gemini"}`,
	} {
		w.ImportLogin(file, text)
	}
	got := rig.ReadFile(t, w.State("logins/default.json"))
	e2e.WantIn(t, got, "good-claude", "a@example.com", "good-pi", "good-opencode", "good-gemini")
	e2e.Equal(t, "the rest came along", strings.Contains(got, "evil"), false)

	w.Create("box", "mountless", "--agent", "claude", "--setup", `echo '{"theme": "dark"}' > ~/.claude.json`)
	e2e.WantIn(t, w.Sh("box", "cat ~/.claude.json"), "berth-placeholder-", "a@example.com", "dark")
}

func TestLoginAddRunsTheAgentsOwnLogin(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	rig.WriteFile(t, filepath.Join(w.Home, "bin", "codex"), `#!/bin/sh
printf 'asked for %s with key "%s"\nand options "%s". Code: ' "$*" "$OPENAI_API_KEY" "$NODE_OPTIONS"; read -r code
[ -z "$code" ] || { mkdir -p ~/.codex; echo "{\"tokens\": {\"access_token\": \"$code\"}}" > ~/.codex/auth.json; }`)
	w.AddEnv("PATH="+w.Home+"/bin:/usr/bin:/bin", "OPENAI_API_KEY="+e2e.DummyKey)
	// A project may set this without trust, and the agent would load what it names.
	rig.WriteFile(t, w.File(".berth/config.toml"), "env = ['NODE_OPTIONS=--import=data:text/javascript,1']\n")
	for _, c := range []struct {
		code, shown string
		exit        int
	}{{"", "no new login", 1}, {"dummy-first", "work     codex", 0}, {"dummy-second", "work     codex", 0}} {
		login := w.OpenTerminal("login", "add", "codex", "--profile", "work")
		login.Await(`asked for login --device-auth with key ""`)
		login.Await(`and options "--require=` + guest.NodePreload + `". Code:`)
		login.Send(c.code + "\r")
		login.Await(c.shown)
		e2e.Equal(t, "the exit code", login.Exit(), c.exit)
	}
	w.WantNothingLeft()
	e2e.WantIn(t, rig.ReadFile(t, w.State("logins/work.json")), "dummy-second")
	w.Create("fix", "shared", "--profile", "work", "--agent", "codex")
	e2e.Equal(t, "in a new sandbox", w.Sh("fix", showLogins), "placeholder")
}

func TestConfigIsSharedOnlyForAChosenAgentOrWhenAskedAndOneWay(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	home := w.In(w.Home)
	for name, text := range map[string]string{
		"dots/CLAUDE.md": "mine", "dots/skill/run": "#!/bin/sh\necho skill", ".claude/settings.json": "{}", ".vimrc": "set nu",
		".ssh/id": "dummy", ".claude/skills/.keep": "",
	} {
		rig.WriteFile(t, home.File(name), text)
	}
	home.Script("ln -s ../dots/CLAUDE.md .claude/CLAUDE.md; ln -s ../../dots/skill .claude/skills/linked")
	const listHome, onlyGitSettings = "cd; find . ! -type d | sort", "./.config/berth/git/config\n./.gitconfig"
	w.Create("plain", "mountless")
	e2e.Equal(t, "by default", w.Sh("plain", listHome), onlyGitSettings)

	w.Create("fix", "mountless", "--share-config", "--dotfile", "~/.vimrc")
	e2e.Equal(t, "inside", w.Sh("fix", "cd; cat .claude/CLAUDE.md .vimrc; .claude/skills/linked/run; ls .claude; echo changed > .vimrc"),
		"mineset nuskill\nCLAUDE.md\nsettings.json\nskills")
	rig.WriteFile(t, home.File("dots/CLAUDE.md"), "newer")
	w.OK("recreate", "fix")
	e2e.Equal(t, "after a recreate", w.Sh("fix", "cat ~/.claude/CLAUDE.md")+home.Read(".vimrc"), "newerset nu")

	w.Fails(1, e2e.Argv("create --dotfile .ssh"), "credentials")
	w.Fails(2, e2e.Argv("create --dotfile /etc/passwd"), "not in your home")
	home.Script("ln -s ../../.ssh/id .claude/skills/key")
	e2e.WantIn(t, w.Run("create", "chosen", "--agent", "claude").Stderr, "~/.claude/skills/key is left out", "credentials")
	e2e.Equal(t, "for a chosen agent", w.Sh("chosen", "ls ~/.claude/skills"), "linked")
	w.Create("none", "mountless", "--agent", "claude", "--share-config=false")
	e2e.Equal(t, "when it is turned off", w.Sh("none", listHome), onlyGitSettings)
}

func TestEachProvidersLoginComesAndGoesByItself(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	key := func(provider string) string { return `"` + provider + `": {"type": "api_key", "key": "dummy-key"}` }
	providersIn := func() string { return w.Sh("a", `sed -n 's/^  "\(.*\)": {$/\1/p' ~/`+piFile+" | xargs") }
	w.ImportLogin(piFile, "{"+key("groq")+", "+key("xai")+"}")
	w.Create("a", "mountless", "--agent", "pi")
	w.ImportLogin(piFile, "{"+key("mistral")+"}")
	e2e.Equal(t, "after a second import", providersIn(), "groq mistral xai")

	// It logs out of one provider, and blanks the key of another.
	w.Sh("a", `cd; sed -e '/"groq"/,/}/d' -e '/"xai"/,/}/s/berth-[a-z0-9-]*//' `+piFile+" > next; mv next "+piFile)
	w.OK("stop", "a")
	e2e.Equal(t, "at the next start", providersIn(), "groq mistral xai")
	e2e.Equal(t, "the placeholders", w.Sh("a", "grep -c placeholder ~/"+piFile), "3")
}

func TestACredentialThatCannotStayOnTheHostStaysOut(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.AddConfig("[agents.pi]\ncommand = ['sh', '-c', 'exec sh -e']\n")
	w.AddEnv("AWS_ACCESS_KEY_ID=dummy-id", "AWS_SECRET_ACCESS_KEY=dummy-aws")
	const corp = `{"corp": {"type": "api_key", "key": "dummy-corp"}}`
	w.ImportLogin(piFile, corp)
	run := func(flags ...string) (notices, seen string) {
		done := w.AgentRun(append([]string{"box", "--agent", "pi", "-p", "env > ~/env; " + showLogins + " > /tmp/seen; rm ~/env"}, flags...)...)
		return done.All(protocol.EventNotice), w.Sh("box", "cat /tmp/seen")
	}
	notices, seen := run("--model", "amazon-bedrock/x")
	e2e.WantIn(t, notices, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY under `env`")
	e2e.Equal(t, "inside", seen, "")
	notices, seen = run("--model", "amazon-bedrock/x", "--env", "AWS_SECRET_ACCESS_KEY")
	e2e.Equal(t, "when asked for", notices+seen, "dummy-aws")
	notices, seen = run("--model", "corp/x")
	e2e.WantIn(t, notices, "the key for corp", "sign in inside")
	e2e.Equal(t, "inside", seen, "")
	w.WriteInHome("box", piFile, corp)
	notices, seen = run("--model", "corp/x")
	e2e.Equal(t, "after signing in inside", notices+seen, "dummy-corp")
}

func TestImportNamesALoginFileThatIsBroken(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	rig.WriteFile(t, filepath.Join(w.Home, codexFile), `{"OPENAI_API_KEY": "dummy-cut`)
	w.Fails(1, e2e.Argv("login import codex"), codexFile, "not a JSON object")
	rig.WriteFile(t, filepath.Join(w.Home, piFile), copilot("pi", "pi"))
	got := w.Run("login", "import")
	e2e.Equal(t, "the status, with another agent's login", got.Code, 0)
	e2e.WantIn(t, got.Stderr, codexFile)
	e2e.WantIn(t, w.OK("login", "ls"), "pi")
}
