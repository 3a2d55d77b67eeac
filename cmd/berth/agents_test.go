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
}

var realAgents = map[string]realAgent{
	"claude": {
		key: "ANTHROPIC_API_KEY", model: "claude-sonnet-4-6", callers: []string{"ANTHROPIC_BASE_URL=@"},
		own: []string{"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"},
	},
	"codex": {
		key: "OPENAI_API_KEY", model: "scripted-model", file: ".codex/config.toml",
		text: "model_provider = 'mock'\ncheck_for_update_on_startup = false\n[analytics]\nenabled = false\n" +
			"[model_providers.mock]\nname = 'mock'\nbase_url = '@/v1'\nenv_key = 'OPENAI_API_KEY'\nwire_api = 'responses'\n",
	},
	"opencode": {
		key: "ANTHROPIC_API_KEY", model: "anthropic/claude-sonnet-4-6", own: []string{"OPENCODE_DISABLE_AUTOUPDATE=1", "OPENCODE_DISABLE_MODELS_FETCH=1"},
		file: ".config/opencode/opencode.json", text: `{"share": "disabled", "provider": {"anthropic": {"options": {"baseURL": "@/v1"}}}}`,
	},
	"gemini": {
		key: "GEMINI_API_KEY", model: "scripted-model", callers: []string{"GOOGLE_GEMINI_BASE_URL=@"}, file: ".gemini/settings.json",
		text: `{"security": {"auth": {"selectedType": "gemini-api-key"}}, "privacy": {"usageStatisticsEnabled": false}, "general": {"enableAutoUpdate": false}}`,
	},
	"pi": {
		key: "ANTHROPIC_API_KEY", model: "anthropic/claude-sonnet-4-6", own: []string{"PI_OFFLINE=1", "PI_TELEMETRY=0"},
		file: ".pi/agent/models.json", text: `{"providers": {"anthropic": {"baseUrl": "@"}}}`,
	},
}

// useAgent sets a real agent up in sandboxes whose only way out leads to the scripted model.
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
	config := fmt.Sprintf("agent = %q\nmodel = %q\nnetwork.mode = 'none'\nnetwork.host_ports = [%s]\n", name, a.model, port)
	if a.file != "" {
		rig.WriteFile(w, filepath.Join(w.home, a.file), strings.Replace(a.text, "@", address, 1))
		config += fmt.Sprintf("dotfiles = ['~/%s']\n", a.file)
	}
	if w.usesDocker() {
		program, err := filepath.EvalSymlinks(filepath.Join(agents, "bin", name))
		rig.Must(w, err)
		config += fmt.Sprintf("mounts = ['%s:/usr/local/bin/%s:ro']\n", program, name)
	}
	w.addConfig(config + fmt.Sprintf("[agents.%s]\nenv = ['%s']\n", name, strings.Join(append(a.own, "NO_COLOR=1"), "', '")))
	return a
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

// useCodexsOwnProvider leaves OPENAI_BASE_URL as all that names the scripted model.
func (w *world) useCodexsOwnProvider() {
	settings := filepath.Join(w.home, realAgents["codex"].file)
	_, rest, _ := strings.Cut(rig.ReadFile(w, settings), "base_url = '")
	address, _, _ := strings.Cut(rest, "'")
	w.setenv("OPENAI_BASE_URL=" + address)
	rig.WriteFile(w, settings, "check_for_update_on_startup = false\n[analytics]\nenabled = false\n")
}

func TestRealCodexGoesToItsBaseURL(t *testing.T) {
	w := parallelWorld(t, "native")
	w.useAgent("codex")
	w.useCodexsOwnProvider()
	first := w.agentRun("--prompt", firstTask, "--timeout", "1m")
	first.want(protocol.RunSucceeded)
	equal(t, "the commit", first.subjects(), "Do the work")
	wantIn(t, w.agentRun("--resume", first.ID, "--prompt", secondTask, "--effort", "low", "--timeout", "1m").Text, "first task: true", "Effort: true")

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
			if w.useAgent(c.agent); c.name == "codex with a key" {
				w.useCodexsOwnProvider()
			}
			opened := w.openTerminal("agent")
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
