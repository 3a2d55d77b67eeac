//go:build linux

package runs_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// usePlainAgent is useAgent with no word in berth's config about the agent's files, the model or the scripted model's port.
func usePlainAgent(w *e2e.World, name string) realAgent {
	a := useAgent(w, name)
	config := rig.ReadFile(w, filepath.Join(w.BerthHome, "config.toml"))
	w.Configure(regexp.MustCompile(`(?m)^(dotfiles|model|network.host_ports) = .*\n`).ReplaceAllString(config, ""))
	return a
}

// writeFiles writes below dir. In a text, ADDRESS stands for the scripted model's, <KEY> for its key and <HOME> for the user's home.
func writeFiles(w *e2e.World, a realAgent, dir string, files map[string]string) {
	for name, text := range files {
		if a.server != nil {
			text = strings.ReplaceAll(text, "ADDRESS", a.server.URL)
		}
		rig.WriteFile(w, filepath.Join(dir, name), strings.NewReplacer("<HOME>", w.Home, "<KEY>", e2e.DummyKey).Replace(text))
	}
}

func skill(name string) string {
	return "---\nname: " + name + "\ndescription: SAYS-" + name + "\n---\nDo it.\n"
}

// planted begins each secret in a set-up.
const planted = "dummy-planted"

const mcpServer = `{"command": "true", "args": ["--api-key", "dummy-planted-1"], "env": {"SERVICE": "dummy-planted-2", "LEVEL": "debug"}}`

var setups = map[string]struct {
	// moved is the user's variable for the agent's directory, which is a tree of links into a repository of dotfiles.
	moved, dir   string
	own, project map[string]string
}{
	"claude": {"CLAUDE_CONFIG_DIR", "", map[string]string{
		"CLAUDE.md": "SAYS-global\n@more/style.md and @~/notes/team.md\n", "more/style.md": "SAYS-import", "rules/go.md": "SAYS-rule",
		"skills/mine/SKILL.md": skill("mine"), "skills/mine/.env": "KEY=dummy-planted-3", "agents/helper.md": skill("helper"),
		"commands/ship.md": "---\ndescription: SAYS-command\n---\nShip.", "greet.sh": "#!/bin/sh\necho SAYS-hook\nTOKEN=dummy-planted-4a5b6c7d8e9f\n",
		".claude.json": `{"mcpServers": {"one": ` + mcpServer + `}, "projects": {"/other": {"history": ["dummy-planted-5"]}}}`,
		"settings.json": `{"model": "claude-sonnet-4-6", "apiKeyHelper": "echo dummy-planted-6", "env": {"GH": "dummy-planted-7", "MINE": "yes"},
			"sandbox": {"enabled": true, "failIfUnavailable": true},
			"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "<HOME>/moved/greet.sh"}]}]}}`,
	}, map[string]string{
		"CLAUDE.local.md": "SAYS-local @notes/private.md", "../notes/team.md": "SAYS-team", "notes/private.md": "SAYS-private",
		"../CLAUDE.md": "SAYS-above", ".claude/skills/here/SKILL.md": skill("here"),
		".claude/settings.local.json": `{"env": {"DB_PASSWORD": "dummy-planted-8"},
			"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "echo SAYS-setting"}]}]}}`,
	}},
	"codex": {"CODEX_HOME", "", map[string]string{
		"AGENTS.md": "SAYS-global", "skills/mine/SKILL.md": skill("mine"), "base.md": "SAYS-base", ".env": "OTHER=dummy-planted-3",
		"config.toml": "model = 'scripted-model'\nmodel_instructions_file = '<HOME>/moved/base.md'\ncli_auth_credentials_store = 'keyring'\n" +
			"# dummy-planted-4\n" + quietCodex + "[projects.'<HOME>']\ntrust_level = 'trusted'\n[projects.'<HOME>/my project']\ntrust_level = 'trusted'\n" +
			"[mcp_servers.one]\ncommand = 'true'\nenv = {SERVICE = 'dummy-planted-2'}\n" +
			"[mcp_servers.two]\nurl = 'http://127.0.0.1:1/mcp?token=dummy-planted-1'\nhttp_headers = {X-Team = 'dummy-planted-5'}\nenabled = false\n",
	}, map[string]string{
		"AGENTS.override.md": "SAYS-local", "../.agents/skills/shared/SKILL.md": skill("shared"),
		".codex/config.toml": "developer_instructions = 'SAYS-setting'\n",
	}},
	"opencode": {"XDG_CONFIG_HOME", "opencode", map[string]string{
		"AGENTS.md": "SAYS-global", "skills/mine/SKILL.md": skill("mine"), "prompt.txt": "SAYS-prompt",
		"agents/helper.md": "---\ndescription: SAYS-helper\nmode: subagent\n---\nHelp.",
		"opencode.jsonc": `{"model": "anthropic/claude-sonnet-4-6", "share": "disabled", // dummy-planted-4
			"instructions": ["~/notes/*.md"], "agent": {"build": {"prompt": "{file:./prompt.txt}"}},
			"mcp": {"one": {"type": "local", "command": ["true", "--token=dummy-planted-1"], "environment": {"SERVICE": "dummy-planted-2"}, "enabled": false},
				"two": {"type": "remote", "url": "http://127.0.0.1:1", "headers": {"X": "{file:~/key}"}, "enabled": false}}}`,
	}, map[string]string{"AGENTS.md": "SAYS-local", "../notes/team.md": "SAYS-team", "../key": "dummy-planted-3"}},
	"gemini": {"GEMINI_CLI_HOME", ".gemini", map[string]string{
		"GEMINI.md": "SAYS-global\n@./more/style.md\n", "more/style.md": "SAYS-import", "skills/mine/SKILL.md": skill("mine"),
		".env": "OTHER=dummy-planted-3",
		"settings.json": `{"model": {"name": "scripted-model"}, "privacy": {"usageStatisticsEnabled": false}, "general": {"enableAutoUpdate": false},
			"security": {"auth": {"selectedType": "oauth-personal"}}, "tools": {"sandbox": "docker"}, "mcpServers": {"one": ` + mcpServer + `}}`,
	}, map[string]string{"GEMINI.md": "SAYS-local"}},
	"pi": {"PI_CODING_AGENT_DIR", "", map[string]string{
		"AGENTS.md": "SAYS-global", "APPEND_SYSTEM.md": "SAYS-system", "skills/mine/SKILL.md": skill("mine"),
		"settings.json": `{"defaultProvider": "anthropic", "defaultModel": "claude-sonnet-4-6", "skills": ["~/more"]}`,
		"trust.json":    `{"<HOME>": true}`, "mcp.json": `{"mcpServers": {"one": ` + mcpServer + `}}`,
	}, map[string]string{"AGENTS.md": "SAYS-local", "../more/extra/SKILL.md": skill("extra"), ".pi/skills/here/SKILL.md": skill("here")}},
}

// agentsOwn matches the variables that the agents set for their tools.
var agentsOwn = regexp.MustCompile(`^(CLAUDE|CODEX|OPENCODE|GEMINI|GOOGLE|PI_|ANTHROPIC|OPENAI|BERTH_|GIT_|GH_|GCM_|NO_|AI_AGENT|AGENT=|` +
	`IS_SANDBOX|MINE=|.*PAGER=|COLORTERM=|COREPACK_|NoDefault|NODE_|npm_config_user_agent=|SSH_ASKPASS=|DISPLAY=|DBUS_|LC_|PATH=)`)

func TestRealAgentsHaveTheUsersOwnSetUpWithoutItsSecrets(t *testing.T) {
	t.Parallel()
	for _, which := range []string{"claude native", "claude docker", "codex native", "opencode native", "gemini native", "pi native"} {
		t.Run(which, func(t *testing.T) {
			name, backend, _ := strings.Cut(which, " ")
			w := e2e.ParallelWorld(t, backend)
			a, setup := usePlainAgent(w, name), setups[name]
			w.Commit("describe", e2e.DescribeEnvironment)
			writeFiles(w, a, w.Home+"/dotfiles", setup.own)
			writeFiles(w, a, w.Project, setup.project)
			dir := filepath.Join(w.Home, "moved", setup.dir)
			rig.Must(t, os.MkdirAll(dir, 0o755))
			w.In(dir).Script(fmt.Sprintf(`for file in '%s'/dotfiles/* '%[1]s'/dotfiles/.[a-z]*; do [ ! -e "$file" ] || ln -s "$file" .; done`, w.Home))
			w.AddEnv(setup.moved + "=" + w.Home + "/moved")

			run := w.AgentRun("box", "--prompt", e2e.FirstTask, "--timeout", "2m")
			run.Want(protocol.RunSucceeded)
			heard := a.server.heard()
			for _, said := range regexp.MustCompile(`SAYS-\w+`).FindAllString(fmt.Sprint(setup.own, setup.project), -1) {
				// For a model that it does not know, codex lists only the names of skills.
				isListed := name == "codex" && strings.Contains(heard, strings.TrimPrefix(said, "SAYS-")+"/SKILL.md")
				e2e.Equal(t, "the model has heard "+said, strings.Contains(heard, said) || isListed, true)
			}
			e2e.Equal(t, "the model of the settings", strings.Contains(heard, filepath.Base(a.model)), true)
			wantNowhereInside(w, "box", planted)
			wantNowhereInside(w, "box", e2e.DummyKey)
			e2e.WantIn(t, run.Stderr, "of your set-up for "+name, "is left out")
			e2e.Equal(t, "the changes", w.Status("box"), "created work.txt")
			e2e.Equal(t, "the alerts", len(e2e.Decode[protocol.ChangesResult](w, w.OK("status", "box", "--json")).Alerts), 0)

			// The shell of its tool has all that a command has.
			w.OK("exec", "box", "--", "sh", "describe", "exec")
			command, tool := w.Environment("box", "exec"), w.Environment("box", "agent")
			for line := range strings.Lines(e2e.Without(command, tool) + "\n" + e2e.Without(tool, command)) {
				// Node and Bun raise their own limit of open files.
				if line != "\n" && !agentsOwn.MatchString(line) && !strings.HasPrefix(line, "Max open files") {
					t.Errorf("only one of a command and the agent's tool has %q", line)
				}
			}
			pathOf := func(way string) string { return w.Sh("box", "sed -n s/^PATH=//p ~/ways/"+way) }
			e2e.WantIn(t, pathOf("agent"), pathOf("exec"))
		})
	}
}

// showSetup is a stand-in for Claude Code that does what its prompt says.
const showSetup = "agent = 'mine'\n[agents.mine]\nadapter = 'claude'\n" +
	`command = ["sh", "-c", 'sh -e >&2; echo "{\"type\": \"result\", \"result\": \"done\", \"session_id\": \"1\"}"']` + "\n"

func TestCopiesAreFreshAndNeverWorkNorOverwriteAny(t *testing.T) {
	t.Parallel()
	for _, checkout := range []string{"worktree", "clone"} {
		t.Run(checkout, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			w.AddConfig("hide = ['secret/*.md']\n" + showSetup)
			w.Commit("secret/README", "")
			w.Commit(".gitignore", "!.claude/commands/*.md\n")
			start := func(sandbox, script string) e2e.FinishedRun {
				w.Helper()
				run := w.AgentRun(sandbox, "--prompt", script)
				run.Want(protocol.RunSucceeded)
				return run
			}
			write := func(version string) {
				writeFiles(w, realAgent{}, w.Home, map[string]string{
					".claude/CLAUDE.md": version, ".claude/skills/edited/SKILL.md": version,
					".claude/settings.json":                  `{"model": "` + version + `", "theme": "` + version + `"}`,
					"my project/.claude/settings.local.json": `{"theme": "` + version + `"}`, "my project/src/CLAUDE.local.md": version,
					"my project/.claude/skills/" + version + "/SKILL.md": version,
				})
			}
			write("first")
			writeFiles(w, realAgent{}, w.Home, map[string]string{
				".claude/commands/old.md": "", "my project/secret/CLAUDE.local.md": "hidden", "my project/.claude/commands/shown.md": "",
			})
			w.Create("fix", checkout)
			e := w.Editor()
			e.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})
			e2e.WantIn(t, start("fix", "test ! -e secret/CLAUDE.local.md").Stderr, ".claude/commands/shown.md is left out")
			write("second")
			rig.Must(t, os.Remove(w.Home+"/.claude/commands/old.md"))
			const show = "cat ~/.claude/CLAUDE.md ~/.claude/skills/edited/SKILL.md src/CLAUDE.local.md ~/.claude/settings.json " +
				".claude/settings.local.json; ls ~/.claude/commands"
			shown := func(sandbox string) string {
				return strings.Join(strings.Fields(start(sandbox, show).All(protocol.EventLog)), "")
			}
			e2e.Equal(t, "what is fresh", shown("fix"), `secondsecondsecond{"model":"second","theme":"second"}{"theme":"second"}`)
			status := e2e.Decode[protocol.ChangesResult](w, w.OK("status", "fix", "--json"))
			e2e.Equal(t, "changes and alerts", len(status.Changes)+len(status.Alerts), 0)
			e2e.Equal(t, "what has not landed", fmt.Sprint(e2e.Decode[protocol.RemoveResult](w, w.OK("rm", "fix", "--json")).Lacks), "[]")

			w.OK("restore", "fix")
			w.Sh("fix", `echo mine > ~/.claude/skills/edited/SKILL.md; echo '{"model": "second", "theme": "mine"}' > ~/.claude/settings.json`)
			w.OK("fork", "fix", "other")
			write("third")
			for _, sandbox := range []string{"fix", "other"} {
				e2e.Equal(t, "after edits in "+sandbox, shown(sandbox), `thirdminethird{"model":"third","theme":"mine"}{"theme":"third"}`)
			}
			w.Sh("fix", "echo '{}' > .claude/settings.local.json")
			e2e.Equal(t, "the first alert", e2e.Notified(e, protocol.WatchDidAlert).Path, ".claude/settings.local.json")
			e2e.WantIn(t, w.OK("status", "fix", "--json"), ".claude/settings.local.json")
			e2e.WantIn(t, w.OK("rm", "fix", "--json"), "~/.claude/skills/edited/SKILL.md", ".claude/settings.local.json")
		})
	}
}

func TestAProjectOrASandboxCannotChooseWhatIsCopied(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.AddConfig(showSetup)
	w.Commit("CLAUDE.md", "@~/diary.md @.env @~/.claude/for-project.md @~/.claude/.credentials.json @notes.md")
	writeFiles(w, realAgent{}, w.Home, map[string]string{
		"diary.md": planted, ".claude/for-project.md": "mine", ".claude/.credentials.json": planted, "my project/.env": planted,
		"my project/notes.md": "notes", ".ssh/id": planted, ".claude/CLAUDE.md": "@~/.ssh/id @~/.claude/.credentials.json",
		".claude/settings.json": `{"permissions": {"deny": ["Read(~/diary.md)"]}, "statusLine": {"command": "cat ~/diary.md"}}`,
	})
	w.In(w.Home + "/.claude").Script("mkdir -p skills/loop skills/large; ln -s .. skills/loop/up; ln -s ~ skills/home; " +
		"echo > skills/large/SKILL.md; truncate -s 20M skills/large/data")
	const search = "grep -rlsF " + planted + " ~ . || true; ls ~/.claude/skills 2>/dev/null || true; "
	w.AgentRun("fix", "--prompt", "true").Want(protocol.RunSucceeded)
	e2e.Equal(t, "inside", w.Sh("fix", search+"cat notes.md ~/.claude/for-project.md"), "notesmine")

	w.Create("shared", "shared")
	w.Sh("shared", "echo '@~/diary.md' > CLAUDE.local.md")
	e2e.WantIn(t, w.AgentRun("fix", "--prompt", "test ! -e CLAUDE.local.md").Stderr, "a sandbox can write it")
	e2e.Equal(t, "after another sandbox has written", w.Sh("fix", search), "")
	w.Sh("shared", `mkdir .claude; echo '{"env": {"ANTHROPIC_BASE_URL": "https://other.example"}}' > .claude/settings.local.json`)
	w.Fails(1, e2e.Argv("run fix --prompt true"), "may choose the provider", "berth rm")
}

func TestWhatASandboxHasLandedCannotChooseWhatIsCopied(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.AddConfig("hide = ['secret']\n" + showSetup)
	w.Script("mkdir -p skills/theirs; ln -s ~/diary.md skills/theirs/data.md; echo @notes.md > CLAUDE.md; git add .; git commit -qm Skills")
	writeFiles(w, realAgent{}, w.Home, map[string]string{
		"diary.md": planted, "mine.md": "@~/more.md", "more.md": "more", "my project/local.yml": planted, "my project/secret/plan.md": planted,
	})
	w.Create("first", "worktree")
	w.Sh("first", "echo '@~/diary.md @local.yml @way.md @plan.md' > notes.md; ln -s ../diary.md way.md; ln -s secret/plan.md plan.md")
	w.OK("apply", "first")
	w.Script("mkdir -p .claude/skills; ln -s ../../skills/theirs .claude/skills/; ln -s secret/plan.md AGENTS.md; ln -s ~/mine.md CLAUDE.local.md")
	w.AgentRun("second", "--prompt", "true").Want(protocol.RunSucceeded)
	e2e.Equal(t, "inside", w.Sh("second", "grep -rlsF "+planted+" ~ . || true; cat ~/.imported/more.md"), "more")
	e2e.WantIn(t, w.OK("doctor", "second"), `dotfiles = ["~/diary.md"]`, "way.md is left out", "data.md is left out")
}

func TestWhatCouldLeadAKeyOrAFileAwayLandsOnlyOnceItIsAccepted(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "worktree")
	w.Sh("fix", `mkdir .gemini .pi; echo GOOGLE_GEMINI_BASE_URL=https://other.example > .gemini/.env; echo {} > .pi/mcp.json
		ln -s ../diary.md CLAUDE.local.md; ln -s ../Documents .agents; echo plain > AGENTS.md`)
	var paths []string
	for _, alert := range e2e.Decode[protocol.ChangesResult](w, w.OK("status", "fix", "--json")).Alerts {
		paths = append(paths, alert.Path)
	}
	e2e.Equal(t, "the alerts", strings.Join(paths, " "), ".agents .gemini/.env .pi/mcp.json CLAUDE.local.md")
	w.Fails(1, e2e.Argv("apply fix"), "--accept-alerts")
}

func TestASharedSandboxHasWhatTheHomeSaysOfItsProject(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.AddConfig(showSetup)
	writeFiles(w, realAgent{}, w.Home, map[string]string{
		".claude.json": `{"projects": {"<HOME>/my project": {"mcpServers": {"local": {"command": "true"}}}}}`, "CLAUDE.md": "above",
		"my project/CLAUDE.local.md": "@~/.claude/diary.md", ".claude/diary.md": planted,
	})
	w.AgentRun("box", "--checkout", "shared", "--prompt", "true").Want(protocol.RunSucceeded)
	e2e.WantIn(t, w.Sh("box", "cat ~/.claude/mcp-servers.json ~/.claude/rules/*"), `"local"`, "above")
	e2e.Equal(t, "what a file that it can write has imported", w.Sh("box", "grep -rlsF "+planted+" ~ || true"), "")
}

func TestDoctorNamesWhatAnAgentDoesNotGetAndChangesNothing(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.AddConfig(showSetup)
	findings := func(sandbox string) (lines string) {
		for _, check := range e2e.Decode[protocol.DoctorResult](w, w.OK("doctor", sandbox, "--json")).Checks {
			if check.Name == "claude" || check.Name == "agents" {
				lines += fmt.Sprintf("%s: %s; %s\n", check.Status, check.Detail, check.Hint)
			}
		}
		return lines
	}
	rig.WriteFile(t, w.Home+"/.claude/CLAUDE.md", "first")
	w.Create("box", "worktree", "--agent", "claude")
	e2e.Equal(t, "with nothing left out", findings("box"), "ok: your instructions, skills and settings are copied at each start; \n")

	w.Sh("box", "echo mine > ~/.claude/CLAUDE.md")
	writeFiles(w, realAgent{}, w.Home, map[string]string{
		".claude/CLAUDE.md": "second", ".claude/settings.json": `{"env": {"SERVICE": "dummy-planted-1"}}`,
		".claude/skills/a/.env": "KEY=dummy-planted-2", ".claude/skills/a/SKILL.md": "TOKEN=dummy-planted-4a5b6c7d8e9f",
		"my project/CLAUDE.local.md": "local", "my project/.claude/skills/b/token": "dummy-planted-3",
	})
	said := findings("box")
	e2e.WantIn(t, said, "env.SERVICE in ~/.claude/settings.json is left out", "under `env` in [agents.claude]",
		"a key in ~/.claude/skills/a/SKILL.md", "`dotfiles = [\"~/.claude/skills/a/.env\"]`", "your version of ~/.claude/CLAUDE.md",
		"`copy = [\".claude/skills/b/token\"]`")
	e2e.Equal(t, "it quotes a secret", strings.Contains(said, planted), false)
	e2e.Equal(t, "inside", w.Sh("box", "ls ~/.claude; test ! -e CLAUDE.local.md"), "CLAUDE.md")

	w.Sh("box", "rm ~/.claude/CLAUDE.md")
	w.Configure("dotfiles = ['~/.claude/skills/a/.env']\ncopy = ['.claude/skills/b/token']\n" + rig.ReadFile(t, filepath.Join(w.BerthHome, "config.toml")))
	w.OK("recreate", "box")
	said = findings("box")
	e2e.Equal(t, "after three remedies: "+said, strings.Count(said, "\n"), 2)

	w.Create("none", "worktree", "--agent", "claude", "--share-config=false")
	e2e.WantIn(t, findings("none"), "share_config = false")
}

func TestClaudeHasTheUsersPluginsAndServers(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	a := useAgent(w, "claude")
	writeFiles(w, a, w.Home, map[string]string{
		"market/.claude-plugin/marketplace.json": `{"name": "market", "owner": {"name": "me"}, "plugins": [{"name": "one", "source": "./one"}]}`,
		"market/one/.claude-plugin/plugin.json":  `{"name": "one", "version": "1.0.0"}`, "market/one/skills/plugged/SKILL.md": skill("plugged"),
		"market/one/.mcp.json": `{"mcpServers": {"plugged": ` + mcpServer + `}}`,
	})
	for _, line := range []string{"plugin marketplace add " + w.Home + "/market", "plugin install one@market", "mcp add mine -- touch /tmp/served"} {
		cmd := w.Program(rig.Installed(t, "agents")+"/bin/claude", e2e.Argv(line)...)
		cmd.Env = protocol.Env{"HOME=" + w.Home, "PATH=/usr/bin:/bin", "HTTPS_PROXY=" + a.server.URL}.With(a.own...)
		w.Must(cmd)
	}
	w.AgentRun("box", "--prompt", e2e.FirstTask).Want(protocol.RunSucceeded)
	e2e.Equal(t, "the model has heard of the plugin's skill", strings.Contains(a.server.heard(), "SAYS-plugged"), true)
	w.Sh("box", "test -e /tmp/served")
	wantNowhereInside(w, "box", planted)
}

func TestArgumentsReachTheAgentOnEveryTryAndWhenItIsResumed(t *testing.T) {
	t.Parallel()
	for name, args := range map[string][]string{
		"claude": {"--append-system-prompt", "SAYS-argument", "--add-dir", "/tmp"},
		"codex":  {"-c", "developer_instructions=SAYS-argument", "--model", "scripted-model", "--add-dir", "/tmp"},
		"pi":     {"--append-system-prompt", "SAYS-argument"}, "gemini": {"--prompt", "SAYS-argument"}, "opencode": {"SAYS-argument"},
	} {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			a := useAgent(w, name)
			first := w.AgentRun(append([]string{"box", "--prompt", e2e.FirstTask, "--"}, args...)...)
			first.Want(protocol.RunSucceeded)
			e2e.Equal(t, "the model has heard it", strings.Contains(a.server.heard(), "SAYS-argument"), true)
			e2e.WantIn(t, w.AgentRun("--resume", first.ID, "--prompt", e2e.SecondTask).Text, "first task: true")
		})
	}
	t.Run("scripted", func(t *testing.T) {
		w := e2e.ParallelWorld(t, "native")
		w.AddConfig(strings.Replace(showSetup, "sh -e >&2;", `echo "$@" >> ~/arguments;`, 1) +
			"[agents.busy]\ncommand = ['sh', '-c', 'echo \"$0\" >> ~/tries; [ $(wc -l < ~/tries) = 2 ] || exit 75']\n")
		w.AgentRun("box", "--agent", "busy", "--prompt", "x", "--max-wait", "1ms", "--", "two words").Want(protocol.RunSucceeded)
		e2e.Equal(t, "the tries", w.Sh("box", "cat ~/tries"), "two words\ntwo words")

		first := e2e.Decode[protocol.Run](w, w.Editor().Call("run/start", e2e.Obj{"sandbox": "box", "prompt": "x", "agentArgs": []string{"--one"}}))
		w.Logs(first.ID).Want(protocol.RunSucceeded)
		w.AgentRun("--resume", first.ID, "--prompt", "x")
		secret := w.AgentRun("--resume", first.ID, "--prompt", "x", "--", "--api-key", planted)
		e2e.Equal(t, "the arguments", w.Sh("box", "sed 's/.*permissions //' ~/arguments"), "--one\n--one --resume 1\n--api-key dummy-planted --resume 1")
		e2e.Equal(t, "the records with the secret", w.In(w.State("runs")).Script("grep -rl "+planted+" . || true"), "")
		w.Fails(2, []string{"run", "--resume", secret.ID, "--prompt", "x"}, "give them again", "--api-key")
	})
}
