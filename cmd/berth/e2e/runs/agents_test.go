//go:build linux

package runs_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// realAgent says how a real CLI is pointed at the scripted model, whose address @ stands for.
type realAgent struct {
	key, model string
	// callers is in the user's environment, and own is given by the config.
	callers, own []string
	file, text   string
	// ownAddress is a text for that file which names the model itself.
	ownAddress string
	// server is the scripted model, once useAgent has started that.
	server *modelServer
}

const quietCodex = "check_for_update_on_startup = false\n[analytics]\nenabled = false\n"

var realAgents = map[string]realAgent{
	"claude": {
		key: "ANTHROPIC_API_KEY", model: "claude-sonnet-4-6", callers: []string{"ANTHROPIC_BASE_URL=@"},
		own: []string{"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"},
	},
	"codex": {
		key: "OPENAI_API_KEY", model: "scripted-model", callers: []string{"OPENAI_BASE_URL=@/v1"}, file: ".codex/config.toml",
		text: quietCodex,
		ownAddress: "model_provider = 'mock'\n" + quietCodex +
			"[model_providers.mock]\nname = 'mock'\nbase_url = '@/v1'\nenv_key = 'OPENAI_API_KEY'\nwire_api = 'responses'\n",
	},
	"opencode": {
		key: "ANTHROPIC_API_KEY", model: "anthropic/claude-sonnet-4-6",
		own:     []string{"OPENCODE_DISABLE_AUTOUPDATE=1", "OPENCODE_DISABLE_MODELS_FETCH=1"},
		callers: []string{"ANTHROPIC_BASE_URL=@"}, file: ".config/opencode/opencode.json", text: `{"share": "disabled"}`,
		ownAddress: `{"share": "disabled", "provider": {"anthropic": {"options": {"baseURL": "@/v1"}}}}`,
	},
	"gemini": {
		key: "GEMINI_API_KEY", model: "scripted-model", callers: []string{"GOOGLE_GEMINI_BASE_URL=@"}, file: ".gemini/settings.json",
		text: `{"privacy": {"usageStatisticsEnabled": false}, "general": {"enableAutoUpdate": false}}`,
	},
	"pi": {
		key: "ANTHROPIC_API_KEY", model: "anthropic/claude-sonnet-4-6", own: []string{"PI_OFFLINE=1", "PI_TELEMETRY=0"},
		callers: []string{"ANTHROPIC_BASE_URL=@"}, file: ".pi/agent/models.json", text: `{"providers": {}}`,
		ownAddress: `{"providers": {"anthropic": {"baseUrl": "@"}}}`,
	},
}

// useAgent sets a real agent up in sandboxes that can reach the scripted model alone.
func useAgent(w *e2e.World, name string) realAgent {
	a, agents := realAgents[name], rig.Installed(w, "agents")
	a.server = scriptedModel(w)
	address, port := a.server.URL, e2e.PortOf(a.server.URL)
	// Gemini CLI works in no directory with a double quote in its path.
	plain := filepath.Join(filepath.Dir(w.Home), "berth's home")
	rig.Must(w, os.Rename(w.BerthHome, plain))
	w.BerthHome = plain
	w.AddEnv("BERTH_HOME=" + plain)
	w.AddEnv("PATH="+agents+"/bin:"+rig.Installed(w, "node")+"/bin:/usr/bin:/bin", a.key+"="+e2e.DummyKey)
	for _, entry := range a.callers {
		w.AddEnv(strings.Replace(entry, "@", address, 1))
	}
	config := fmt.Sprintf("agent = %q\nmodel = %q\nnetwork.deny = ['*:1-1023']\nnetwork.allow = []\nnetwork.host_ports = [%s]\n", name,
		a.model, port)
	if a.file != "" {
		rig.WriteFile(w, filepath.Join(w.Home, a.file), a.text)
		config += fmt.Sprintf("dotfiles = ['~/%s']\n", a.file)
	}
	if w.UsesDocker() {
		program, err := filepath.EvalSymlinks(filepath.Join(agents, "bin", name))
		rig.Must(w, err)
		config += fmt.Sprintf("mounts = ['%s:/usr/bin/%s:ro']\n", program, name)
	}
	w.AddConfig(config + fmt.Sprintf("[agents.%s]\nenv = ['%s']\n", name, strings.Join(append(a.own, "NO_COLOR=1"), "', '")))
	a.ownAddress = strings.Replace(a.ownAddress, "@", address, 1)
	return a
}

// useOwnAddress leaves the agent's own settings as all that names the scripted model.
func useOwnAddress(w *e2e.World, a realAgent) {
	if variable, _, _ := strings.Cut(a.callers[0], "="); a.ownAddress != "" {
		w.AddEnv(variable + "=")
		rig.WriteFile(w, filepath.Join(w.Home, a.file), a.ownAddress)
	}
}

func TestRealAgentsCommitResumeAndReportARefusedKey(t *testing.T) {
	t.Parallel()
	for _, which := range []string{"claude native", "claude docker", "codex native", "opencode native", "gemini native", "pi native"} {
		t.Run(which, func(t *testing.T) {
			name, backend, _ := strings.Cut(which, " ")
			w := e2e.ParallelWorld(t, backend)
			a := useAgent(w, name)

			first := w.AgentRun("--prompt", e2e.FirstTask, "--max-iterations", "2")
			first.Want(protocol.RunSucceeded)
			e2e.Equal(t, "the end", fmt.Sprint(first.Iterations, " ", first.CompletionSignal, " ", first.Text),
				"1 <promise>COMPLETE</promise> All done. <promise>COMPLETE</promise>")
			e2e.Equal(t, "the commit", first.Subjects()+" "+w.Git("show", first.Branch+":work.txt"), "Do the work work")
			e2e.Equal(t, "what it said", first.All(protocol.EventText), first.Text)
			e2e.WantIn(t, first.All(protocol.EventToolCall), "git add work.txt")
			e2e.Equal(t, "the tokens", [2]int64{first.Usage.InputTokens, first.Usage.OutputTokens}, [2]int64{200, 20})
			e2e.Equal(t, "the sandbox", w.Inspect(first.ID).State, protocol.StateStopped)

			flags := []string{"--resume", first.ID, "--prompt", e2e.SecondTask}
			if name != "gemini" {
				flags = append(flags, "--effort", "low")
			}
			second := w.AgentRun(flags...)
			second.Want(protocol.RunSucceeded)
			e2e.Equal(t, "the answer", second.Text,
				fmt.Sprintf("I remember the first task: true. Model: %s. Effort: %v.", filepath.Base(a.model), name != "gemini"))
			e2e.Equal(t, "its own tokens", second.Usage.InputTokens, 100)
			e2e.Equal(t, "its own cost is less", second.Usage.CostUSD <= first.Usage.CostUSD, true)

			w.AddEnv(a.key + "=another-dummy-key")
			refused := w.AgentRun("--prompt", e2e.FirstTask)
			refused.Want(protocol.RunFailed)
			e2e.WantIn(t, refused.Stderr, "401", "berth login add "+name, a.key)

			w.AddEnv(a.key + "=")
			e2e.WantIn(t, w.AgentRun("--prompt", e2e.FirstTask).Stderr, "failed", "berth login add "+name)
		})
	}
}

func TestRealAgentsWorkWithAnImportedKeyThatStaysOnTheHost(t *testing.T) {
	t.Parallel()
	for name, login := range map[string][2]string{
		"claude":   {".claude.json", `{"primaryApiKey": "KEY"}`},
		"codex":    {".codex/auth.json", `{"auth_mode": "apikey", "OPENAI_API_KEY": "KEY"}`},
		"opencode": {".local/share/opencode/auth.json", `{"anthropic": {"type": "api", "key": "KEY"}}`},
		"pi":       {".pi/agent/auth.json", `{"anthropic": {"type": "api_key", "key": "KEY"}}`},
	} {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			a := useAgent(w, name)
			w.AddEnv(a.key + "=")
			w.Fails(1, e2e.Argv("login import "+name), "berth login add "+name)
			rig.WriteFile(t, filepath.Join(w.Home, login[0]), strings.Replace(login[1], `"KEY"`, `"`+e2e.DummyKey+`"`, 1))
			e2e.WantIn(t, w.OK("login", "import", name), "default", name)
			run := w.AgentRun("--prompt", e2e.FirstTask)
			run.Want(protocol.RunSucceeded)
			e2e.Equal(t, "the commit", run.Subjects(), "Do the work")
			wantNowhereInside(w, run.ID, e2e.DummyKey)
		})
	}
}

func TestARealAgentsInterfaceComesBackWithItsScreen(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	useAgent(w, "pi")
	first := w.OpenTerminal("agent")
	first.Await("claude-sonnet-4-6")
	first.Send(e2e.FirstTask)
	first.Await("FIRST-TASK")
	first.Send("\r")
	first.Await("All done.")
	first.HangUp()

	second := w.OpenTerminal("agent")
	second.Await("All done.")
	rig.Eventually(t, "the commit is on the host", func() bool { return w.Git("log", "-1", "--format=%s", "berth/pi") == "Do the work" })
	second.Send("\x04")
	e2e.Equal(t, "the exit code", second.Exit(), 0)
}

// An address that the project or the sandbox has chosen must not get the user's key.
func TestAnAddressInTheSettingsInsideStandsAndGetsNoKey(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"codex", "opencode", "pi"} {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			a := useAgent(w, name)
			w.Create("box", "worktree")
			w.WriteInHome("box", a.file, a.ownAddress)
			refused := w.AgentRun("box", "--prompt", e2e.FirstTask, "--timeout", "1m")
			refused.Want(protocol.RunFailed)
			e2e.WantIn(t, refused.Stderr, "401", "placeholder")
			useOwnAddress(w, a)
			w.AgentRun("--prompt", e2e.FirstTask, "--env", a.key).Want(protocol.RunSucceeded)
		})
	}
}

func TestRealAgentsWorkThroughTheProxy(t *testing.T) {
	t.Parallel()
	for name := range realAgents {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			a, address := useAgent(w, name), e2e.ServeBehindProxy(w, serveModel)
			variable, value, _ := strings.Cut(a.callers[0], "=")
			flags := []string{
				"box", "--prompt", e2e.FirstTask, "--allow", address, "--env", a.key, "--env",
				variable + "=" + strings.Replace(value, "@", "http://"+address, 1),
			}
			if settings := realAgents[name].ownAddress; settings != "" {
				rig.WriteFile(t, filepath.Join(w.Home, a.file), strings.Replace(settings, "@", "http://"+address, 1))
			} else if name == "gemini" {
				rig.WriteFile(t, filepath.Join(w.Home, a.file), `{"security": {"auth": {"selectedType": "gemini-api-key"}}, `+a.text[1:])
			}
			run := w.AgentRun(flags...)
			run.Want(protocol.RunSucceeded)
			e2e.Equal(t, "Node's warning is in the log", strings.Contains(run.All(protocol.EventLog), "UNDICI"), false)
			e2e.WantIn(t, w.NetLog("box", address), "allowed")
		})
	}
}

func TestABaseURLWithAPasswordIsAnError(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	useAgent(w, "codex")
	w.AddEnv("OPENAI_BASE_URL=http://me:dummy-password@127.0.0.1:1/v1")
	w.Fails(2, e2e.Argv("run -p x"), "OPENAI_BASE_URL", "no password")
}

func TestRealAgentsInterfacesOpenReady(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ name, agent, ready string }{
		{"claude", "claude", "bypass permissions on"},
		{"claude with a subscription", "claude", "bypass permissions on"},
		{"codex with a subscription", "codex", "scripted-model"},
		{"codex with a key", "codex", "scripted-model"},
		{"codex with the user's provider", "codex", "scripted-model"},
		{"codex with the user's provider and a key that stays out", "codex", "scripted-model"},
	} {
		t.Run(c.name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			open := e2e.Argv("agent")
			if strings.HasSuffix(c.name, "subscription") {
				useProviders(w, c.agent)
				w.ImportLogin(e2e.ClaudeLogin, expired(claudeSubscription))
				w.ImportLogin(codexFile, expired(codexSubscription))
			} else if a := useAgent(w, c.agent); strings.Contains(c.name, "the user's provider") {
				if useOwnAddress(w, a); !strings.HasSuffix(c.name, "stays out") {
					open = append(open, "--env", a.key)
				}
			}
			opened := w.OpenTerminal(open...)
			opened.Await(c.ready)
			opened.Send("\x1b[200~" + e2e.FirstTask + "\x1b[201~")
			opened.Await("FIRST-TASK")
			opened.Send("\r")
			opened.Await("All done.")
			opened.HangUp()
			w.OpenTerminal("agent").Await("All done.")
		})
	}
}
