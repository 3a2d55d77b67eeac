//go:build linux

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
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
}

const quietCodex = "check_for_update_on_startup = false\n[analytics]\nenabled = false\n"

var realAgents = map[string]realAgent{
	"claude": {
		key: "ANTHROPIC_API_KEY", model: "claude-sonnet-4-6", callers: []string{"ANTHROPIC_BASE_URL=@"},
		own: []string{"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"},
	},
	"codex": {
		key: "OPENAI_API_KEY", model: "scripted-model", callers: []string{"OPENAI_BASE_URL=@/v1"}, file: ".codex/config.toml", text: quietCodex,
		ownAddress: "model_provider = 'mock'\n" + quietCodex +
			"[model_providers.mock]\nname = 'mock'\nbase_url = '@/v1'\nenv_key = 'OPENAI_API_KEY'\nwire_api = 'responses'\n",
	},
	"opencode": {
		key: "ANTHROPIC_API_KEY", model: "anthropic/claude-sonnet-4-6", own: []string{"OPENCODE_DISABLE_AUTOUPDATE=1", "OPENCODE_DISABLE_MODELS_FETCH=1"},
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
func (w *world) useAgent(name string) realAgent {
	a, agents := realAgents[name], rig.Installed(w, "agents")
	address, port := scriptedModel(w)
	// Gemini CLI works in no directory with a double quote in its path.
	plain := filepath.Join(filepath.Dir(w.home), "berth's home")
	rig.Must(w, os.Rename(w.berthHome, plain))
	w.berthHome = plain
	w.setenv("BERTH_HOME=" + plain)
	w.setenv("PATH="+agents+"/bin:"+rig.Installed(w, "node")+"/bin:/usr/bin:/bin", a.key+"="+dummyKey)
	for _, entry := range a.callers {
		w.setenv(strings.Replace(entry, "@", address, 1))
	}
	config := fmt.Sprintf("agent = %q\nmodel = %q\nnetwork.deny = ['*:1-1023']\nnetwork.allow = []\nnetwork.host_ports = [%s]\n", name, a.model, port)
	if a.file != "" {
		rig.WriteFile(w, filepath.Join(w.home, a.file), a.text)
		config += fmt.Sprintf("dotfiles = ['~/%s']\n", a.file)
	}
	if w.usesDocker() {
		program, err := filepath.EvalSymlinks(filepath.Join(agents, "bin", name))
		rig.Must(w, err)
		config += fmt.Sprintf("mounts = ['%s:/usr/bin/%s:ro']\n", program, name)
	}
	w.addConfig(config + fmt.Sprintf("[agents.%s]\nenv = ['%s']\n", name, strings.Join(append(a.own, "NO_COLOR=1"), "', '")))
	a.ownAddress = strings.Replace(a.ownAddress, "@", address, 1)
	return a
}

// useOwnAddress leaves the agent's own settings as all that names the scripted model.
func (w *world) useOwnAddress(a realAgent) {
	if variable, _, _ := strings.Cut(a.callers[0], "="); a.ownAddress != "" {
		w.setenv(variable + "=")
		rig.WriteFile(w, filepath.Join(w.home, a.file), a.ownAddress)
	}
}

func TestRealAgentsCommitResumeAndReportARefusedKey(t *testing.T) {
	t.Parallel()
	for _, which := range []string{"claude native", "claude docker", "codex native", "opencode native", "gemini native", "pi native"} {
		t.Run(which, func(t *testing.T) {
			name, backend, _ := strings.Cut(which, " ")
			w := parallelWorld(t, backend)
			a := w.useAgent(name)

			first := w.agentRun("--prompt", firstTask, "--max-iterations", "2")
			first.want(protocol.RunSucceeded)
			equal(t, "the end", fmt.Sprint(first.Iterations, " ", first.CompletionSignal, " ", first.Text), "1 <promise>COMPLETE</promise> All done. <promise>COMPLETE</promise>")
			equal(t, "the commit", first.subjects()+" "+w.git("show", first.Branch+":work.txt"), "Do the work work")
			equal(t, "what it said", first.all(protocol.EventText), first.Text)
			wantIn(t, first.all(protocol.EventToolCall), "git add work.txt")
			equal(t, "the tokens", [2]int64{first.Usage.InputTokens, first.Usage.OutputTokens}, [2]int64{200, 20})
			equal(t, "sandboxes", len(w.list()), 0)

			flags := []string{"--resume", first.ID, "--prompt", secondTask}
			if name != "gemini" {
				flags = append(flags, "--effort", "low")
			}
			second := w.agentRun(flags...)
			second.want(protocol.RunSucceeded)
			equal(t, "the answer", second.Text, fmt.Sprintf("I remember the first task: true. Model: %s. Effort: %v.", filepath.Base(a.model), name != "gemini"))
			equal(t, "its own tokens", second.Usage.InputTokens, 100)
			equal(t, "its own cost is less", second.Usage.CostUSD <= first.Usage.CostUSD, true)

			w.setenv(a.key + "=another-dummy-key")
			refused := w.agentRun("--prompt", firstTask)
			refused.want(protocol.RunFailed)
			wantIn(t, refused.stderr, "401", "berth login add "+name, a.key)

			w.setenv(a.key + "=")
			wantIn(t, w.agentRun("--prompt", firstTask).stderr, "failed", "berth login add "+name)
		})
	}
}

func TestRealAgentsWorkWithAnImportedLogin(t *testing.T) {
	t.Parallel()
	for name, login := range map[string][2]string{
		"claude":   {".claude/.credentials.json", `{"claudeAiOauth": {"accessToken": "KEY", "refreshToken": "dummy-refresh", "expiresAt": 4102444800000, "scopes": ["user:inference"], "subscriptionType": "max"}}`},
		"codex":    {".codex/auth.json", `{"auth_mode": "apikey", "OPENAI_API_KEY": "KEY"}`},
		"opencode": {".local/share/opencode/auth.json", `{"anthropic": {"type": "api", "key": "KEY"}}`},
		"pi":       {".pi/agent/auth.json", `{"anthropic": {"type": "api_key", "key": "KEY"}}`},
	} {
		t.Run(name, func(t *testing.T) {
			w := parallelWorld(t, "native")
			a := w.useAgent(name)
			w.useOwnAddress(a)
			if w.setenv(a.key + "="); name == "codex" {
				settings := filepath.Join(w.home, a.file)
				rig.WriteFile(t, settings, strings.Replace(rig.ReadFile(t, settings), "env_key = 'OPENAI_API_KEY'", "requires_openai_auth = true", 1))
			}
			w.fails(1, argv("login import "+name), "berth login add "+name)
			rig.WriteFile(t, filepath.Join(w.home, login[0]), strings.Replace(login[1], `"KEY"`, `"`+dummyKey+`"`, 1))
			wantIn(t, w.ok("login", "import", name), "default", name)
			run := w.agentRun("--prompt", firstTask)
			run.want(protocol.RunSucceeded)
			equal(t, "the commit", run.subjects(), "Do the work")
		})
	}
}

func TestARealAgentsInterfaceComesBackWithItsScreen(t *testing.T) {
	w := parallelWorld(t, "native")
	w.useAgent("pi")
	first := w.openTerminal("agent")
	first.await("claude-sonnet-4-6")
	first.send(firstTask)
	first.await("FIRST-TASK")
	first.send("\r")
	first.await("All done.")
	first.hangUp()

	second := w.openTerminal("agent")
	second.await("All done.")
	rig.Eventually(t, "the commit is on the host", func() bool { return w.git("log", "-1", "--format=%s", "berth/pi") == "Do the work" })
	second.send("\x04")
	equal(t, "the exit code", second.exit(), 0)
}

func TestAnAgentsOwnAddressStandsAndGetsNoKey(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"codex", "opencode", "pi"} {
		t.Run(name, func(t *testing.T) {
			w := parallelWorld(t, "native")
			a := w.useAgent(name)
			w.useOwnAddress(a)
			refused := w.agentRun("--prompt", firstTask, "--timeout", "1m")
			refused.want(protocol.RunFailed)
			wantIn(t, refused.stderr, "401", "placeholder")
			w.agentRun("--prompt", firstTask, "--env", a.key).want(protocol.RunSucceeded)
		})
	}
}

func TestRealAgentsWorkThroughTheProxy(t *testing.T) {
	t.Parallel()
	for name := range realAgents {
		t.Run(name, func(t *testing.T) {
			w := parallelWorld(t, "native")
			a, address := w.useAgent(name), serveBehindProxy(w, serveModel)
			variable, value, _ := strings.Cut(a.callers[0], "=")
			flags := []string{"box", "--prompt", firstTask, "--allow", address, "--env", a.key, "--env", variable + "=" + strings.Replace(value, "@", "http://"+address, 1)}
			if settings := realAgents[name].ownAddress; settings != "" {
				rig.WriteFile(t, filepath.Join(w.home, a.file), strings.Replace(settings, "@", "http://"+address, 1))
			} else if name == "gemini" {
				rig.WriteFile(t, filepath.Join(w.home, a.file), `{"security": {"auth": {"selectedType": "gemini-api-key"}}, `+a.text[1:])
			}
			run := w.agentRun(flags...)
			run.want(protocol.RunSucceeded)
			equal(t, "Node's warning is in the log", strings.Contains(run.all(protocol.EventLog), "UNDICI"), false)
			wantIn(t, w.netLog("box", address), "allowed")
		})
	}
}

func TestABaseURLWithAPasswordIsAnError(t *testing.T) {
	w := parallelWorld(t, "native")
	w.useAgent("codex")
	w.setenv("OPENAI_BASE_URL=http://me:dummy-password@127.0.0.1:1/v1")
	w.fails(2, argv("run -p x"), "OPENAI_BASE_URL", "no password")
}

func TestRealAgentsInterfacesOpenReady(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ name, agent, ready string }{
		{"claude", "claude", "bypass permissions on"},
		{"codex with a key", "codex", "scripted-model"},
		{"codex with the user's provider", "codex", "scripted-model"},
	} {
		t.Run(c.name, func(t *testing.T) {
			w := parallelWorld(t, "native")
			open := argv("agent")
			if a := w.useAgent(c.agent); c.name == "codex with the user's provider" {
				w.useOwnAddress(a)
				open = append(open, "--env", a.key)
			}
			opened := w.openTerminal(open...)
			opened.await(c.ready)
			opened.send("\x1b[200~" + firstTask + "\x1b[201~")
			opened.await("FIRST-TASK")
			opened.send("\r")
			opened.await("All done.")
			opened.hangUp()
			w.openTerminal("agent").await("All done.")
		})
	}
}
