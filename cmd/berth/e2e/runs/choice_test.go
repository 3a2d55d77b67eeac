//go:build linux

package runs_test

import (
	"crypto/ecdh"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// chosen is a user's choice of a provider, in their environment or their files.
type chosen struct {
	agent, env string
	files      map[string]string
}

// use also gives the user a key for the agent's usual provider, which the prompt must not go to.
func (c chosen) use(w *e2e.World) (realAgent, *providers) {
	a := usePlainAgent(w, c.agent)
	address, _, _ := strings.Cut(a.callers[0], "=")
	w.AddEnv(address + "=")
	w.AddEnv(strings.Fields(strings.NewReplacer("ADDRESS", a.server.URL, "<KEY>", e2e.DummyKey).Replace(c.env))...)
	// An agent's own variable has it read the settings for the whole machine from the test's directory.
	w.AddEnv("CLAUDE_CODE_MANAGED_SETTINGS_PATH="+w.Home+"/etc", "OPENCODE_TEST_MANAGED_CONFIG_DIR="+w.Home+"/etc",
		"GEMINI_CLI_SYSTEM_SETTINGS_PATH="+w.Home+"/"+geminiSystem)
	writeFiles(w, a, w.Home, c.files)
	return a, serveProviders(w)
}

const (
	claudeSettings, codexSettings = ".claude/settings.json", ".codex/config.toml"
	claudeLocalSettings           = ".claude/settings.local.json"
	claudeManaged, geminiSystem   = "etc/managed-settings.json", "etc/settings.json"
	opencodeSettings              = ".config/opencode/opencode.json"
	piSettings, piModels          = ".pi/agent/settings.json", ".pi/agent/models.json"
)

func file(name, text string) map[string]string { return map[string]string{name: text} }

func codexProvider(settings string) map[string]string {
	return file(codexSettings, "model = 'scripted-model'\nmodel_provider = 'mine'\n"+quietCodex+"[model_providers.mine]\nname = 'mine'\n"+settings)
}

func opencodeProvider(options string) map[string]string {
	return file(opencodeSettings, `{"model": "mine/scripted-model", "provider": {"mine":
		{"npm": "@ai-sdk/openai-compatible", "options": `+options+`, "models": {"scripted-model": {}}}}}`)
}

func piProvider(settings string) map[string]string {
	return map[string]string{
		piSettings: `{"defaultProvider": "mine", "defaultModel": "scripted-model"}`,
		piModels:   `{"providers": {"mine": {"api": "openai-completions", "models": [{"id": "scripted-model"}], ` + settings + `}}}`,
	}
}

func TestAPromptGoesToTheProviderThatTheUserChose(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		chosen
		// local begins the paths that the server on loopback is asked for. remote is in each that the host sends elsewhere.
		local, remote string
	}{
		"claude with a gateway in its settings": {chosen{"claude", "ANTHROPIC_API_KEY=",
			file(claudeSettings, `{"env": {"ANTHROPIC_BASE_URL": "ADDRESS/gateway", "ANTHROPIC_AUTH_TOKEN": "<KEY>"}}`)}, "/gateway/v1/messages", ""},
		"claude with a server that has no key": {chosen{"claude", "ANTHROPIC_API_KEY= ANTHROPIC_BASE_URL=ADDRESS/open", nil}, "/open/v1/messages", ""},
		"claude on Bedrock": {chosen{"claude", "CLAUDE_CODE_USE_BEDROCK=1 AWS_REGION=eu-west-1 AWS_BEARER_TOKEN_BEDROCK=<KEY> ANTHROPIC_MODEL=mine", nil},
			"", "/bedrock-runtime.eu-west-1.amazonaws.com/"},
		"claude on Foundry by its settings": {chosen{"claude", "", file(claudeSettings,
			`{"env": {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_RESOURCE": "mine", "ANTHROPIC_FOUNDRY_API_KEY": "<KEY>"}}`)},
			"", "/mine.services.ai.azure.com/anthropic/"},
		"claude on Vertex behind a gateway": {chosen{"claude", "CLAUDE_CODE_USE_VERTEX=1 CLAUDE_CODE_SKIP_VERTEX_AUTH=1 CLOUD_ML_REGION=us-east5 " +
			"ANTHROPIC_VERTEX_PROJECT_ID=mine ANTHROPIC_VERTEX_BASE_URL=ADDRESS/open/v1", nil}, "/open/v1/projects/mine/locations/us-east5", ""},
		"codex on Azure": {chosen{"codex", "AZURE_KEY=<KEY>", codexProvider("base_url = 'https://mine.openai.azure.com/openai/v1'\nenv_key = 'AZURE_KEY'\n")},
			"", "/mine.openai.azure.com/openai/v1/"},
		"codex with a token in its settings": {chosen{"codex", "", codexProvider("base_url = 'ADDRESS/v1'\nexperimental_bearer_token = '<KEY>'\n")},
			"/v1/responses", ""},
		"codex with a gateway in its settings": {chosen{"codex", "",
			file(codexSettings, "model = 'scripted-model'\nopenai_base_url = 'ADDRESS/gateway/v1'\n"+quietCodex)}, "/gateway/v1/responses", ""},
		"gemini on Vertex by its settings": {chosen{"gemini", "GEMINI_MODEL=scripted-model", map[string]string{
			".gemini/.env":          "GOOGLE_API_KEY=<KEY>",
			".gemini/settings.json": `{"security": {"auth": {"selectedType": "vertex-ai"}}, "privacy": {"usageStatisticsEnabled": false}}`,
		}}, "", "/aiplatform.googleapis.com/"},
		"opencode with a server that has no key": {chosen{"opencode", "", opencodeProvider(`{"baseURL": "ADDRESS/open/v1"}`)},
			"/open/v1/chat/completions", ""},
		"opencode with a key in a file": {chosen{"opencode", "", map[string]string{
			opencodeSettings: opencodeProvider(`{"baseURL": "https://llm.example.com/v1", "apiKey": "{file:~/key}"}`)[opencodeSettings], "key": "<KEY>\n",
		}}, "", "/llm.example.com/v1/"},
		"opencode with the model that was last used": {chosen{"opencode", "GROQ_API_KEY=<KEY>",
			file(".local/state/opencode/model.json", `{"recent": [{"providerID": "groq", "modelID": "openai/gpt-oss-120b"}]}`)}, "", "/api.groq.com/"},
		"pi with a server of the user's": {chosen{"pi", "", piProvider(`"baseUrl": "ADDRESS/v1", "apiKey": "<KEY>"`)}, "/v1/chat/completions", ""},
		"pi with its default among its enabled models": {chosen{"pi", "HF_TOKEN=<KEY>", file(piSettings,
			`{"defaultProvider": "huggingface", "defaultModel": "openai/gpt-oss-120b", "enabledModels": ["anthropic/*", "huggingface/**"]}`)},
			"", "/router.huggingface.co/"},
		"pi with only enabled models": {chosen{"pi", "HF_TOKEN=<KEY>", file(piSettings, `{"enabledModels": ["groq/*", "huggingface/**"]}`)},
			"", "/router.huggingface.co/"},
		"claude on Bedrock by a hidden file of the project": {chosen{"claude", "", map[string]string{
			"my project/.berth/config.toml": "hide = ['" + claudeLocalSettings + "']",
			"my project/" + claudeLocalSettings: `{"env": {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1", "ANTHROPIC_MODEL": "mine",
				"AWS_BEARER_TOKEN_BEDROCK": "<KEY>"}}`,
		}}, "", "/bedrock-runtime.eu-west-1.amazonaws.com/"},
		"claude on Bedrock by the machine's settings": {chosen{"claude", "", map[string]string{
			claudeManaged: `{"env": {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1", "ANTHROPIC_MODEL": "mine",
				"AWS_BEARER_TOKEN_BEDROCK": "<KEY>"}}`,
			"my project/" + claudeLocalSettings: `{"env": {"CLAUDE_CODE_USE_BEDROCK": "0"}}`,
		}}, "", "/bedrock-runtime.eu-west-1.amazonaws.com/"},
		"claude with a gateway in the machine's settings": {chosen{"claude", "", map[string]string{
			claudeManaged:  `{"env": {"ANTHROPIC_BASE_URL": "ADDRESS/gateway"}}`,
			claudeSettings: `{"env": {"ANTHROPIC_BASE_URL": "https://llm.example.com"}}`,
		}}, "/gateway/v1/messages", ""},
		"gemini on Vertex by the machine's settings": {chosen{"gemini", "GEMINI_MODEL=scripted-model GOOGLE_API_KEY=<KEY>", map[string]string{
			geminiSystem:            `{"security": {"auth": {"selectedType": "vertex-ai"}}, "privacy": {"usageStatisticsEnabled": false}}`,
			".gemini/settings.json": `{"security": {"auth": {"selectedType": "gemini-api-key"}}}`,
		}}, "", "/aiplatform.googleapis.com/"},
		"opencode with a server in the machine's settings": {chosen{"opencode", "", map[string]string{
			"etc/opencode.json":        opencodeProvider(`{"baseURL": "ADDRESS/v1", "apiKey": "<KEY>"}`)[opencodeSettings],
			"my project/opencode.json": `{"model": "anthropic/claude-sonnet-4-6"}`,
		}}, "/v1/chat/completions", ""},
		"pi on Azure": {chosen{"pi", "AZURE_OPENAI_API_KEY=<KEY> AZURE_OPENAI_BASE_URL=https://mine.ai.azure.com",
			file(piSettings, `{"defaultProvider": "azure", "defaultModel": "gpt-5.5"}`)}, "", "/mine.ai.azure.com/openai/v1/"},
	} {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			a, providers := c.use(w)
			run := w.AgentRun("box", "--prompt", e2e.FirstTask, "--timeout", "90s")
			run.Want(protocol.RunSucceeded)
			e2e.WantIn(t, run.Text, "All done")
			heard, requests := a.server.heard(), providers.requests()
			e2e.Equal(t, "the server on loopback is asked", heard != "" && strings.Contains(heard, c.local), c.local != "")
			e2e.Equal(t, "others are asked: "+requests, requests != "", c.remote != "")
			for request := range strings.Lines(requests) {
				e2e.WantIn(t, request, c.remote)
			}
			e2e.Equal(t, "files with the key", w.Sh("box", "grep -rlsF "+e2e.DummyKey+" ~ /tmp .; true"), "")
		})
	}
}

func TestAProviderThatCannotBeReachedIsAnErrorWithItsRemedy(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		chosen
		flags, remedy string
	}{
		"claude on Bedrock with a profile": {chosen{"claude", "CLAUDE_CODE_USE_BEDROCK=1 AWS_PROFILE=work", nil}, "", "AWS_BEARER_TOKEN_BEDROCK"},
		"claude on Bedrock with no region": {chosen{"claude", "CLAUDE_CODE_USE_BEDROCK=1 AWS_BEARER_TOKEN_BEDROCK=<KEY>", nil}, "", "set AWS_REGION"},
		"claude on Vertex by settings that are not shared": {chosen{"claude", "", file(claudeSettings, `{"env": {"CLAUDE_CODE_USE_VERTEX": "1"}}`)},
			"--share-config=false", "GOOGLE_APPLICATION_CREDENTIALS"},
		"claude with a helper": {chosen{"claude", "ANTHROPIC_API_KEY=", file(claudeSettings, `{"apiKeyHelper": "pass show key"}`)},
			"", "berth secret set anthropic -- COMMAND"},
		"claude with a key inside and a local server": {chosen{"claude", "ANTHROPIC_BASE_URL=ADDRESS", nil}, "--env ANTHROPIC_API_KEY", "host_ports"},
		"codex with Ollama":                           {chosen{"codex", "", file(codexSettings, "model_provider = 'ollama'")}, "", "host_ports = [11434]"},
		"codex without its key":                       {chosen{"codex", "", codexProvider("base_url = 'ADDRESS'\nenv_key = 'MINE'")}, "", "set MINE"},
		"codex with settings that are not shared":     {chosen{"codex", "", codexProvider("base_url = 'ADDRESS'")}, "--share-config=false", "share_config"},
		"claude on Vertex by a file that a shared tree hides": {
			chosen{"claude", "", file("my project/"+claudeLocalSettings, `{"env": {"CLAUDE_CODE_USE_VERTEX": "1"}}`)},
			"--checkout shared --hide " + claudeLocalSettings, "take it out of `hide`"},
		"codex with a mistake in its settings": {chosen{"codex", "", codexProvider("base_url = ADDRESS")}, "", "~/.codex/config.toml may choose"},
		"pi with only Copilot's models enabled": {chosen{"pi", "", file(piSettings, `{"enabledModels": ["github-copilot/*"]}`)},
			"", "berth login import pi"},
		"gemini on Vertex": {chosen{"gemini", "GOOGLE_GENAI_USE_VERTEXAI=true", nil}, "", "GOOGLE_API_KEY"},
		"opencode with only a subagent's model": {chosen{"opencode", "", file(opencodeSettings, `{"agent": {"plan": {"model": "a/b"}}}`)},
			"", "--model PROVIDER/MODEL"},
		"pi with a command for its key": {chosen{"pi", "", piProvider(`"baseUrl": "ADDRESS", "apiKey": "!pass show key"`)}, "", "berth secret set mine"},
		"pi on Bedrock": {chosen{"pi", "AWS_ACCESS_KEY_ID=dummy AWS_SECRET_ACCESS_KEY=dummy",
			file(piSettings, `{"defaultProvider": "amazon-bedrock", "defaultModel": "us.anthropic.claude-sonnet-4-6"}`)}, "", "under `env`"},
		"pi on Copilot without its login": {chosen{"pi", "", file(piSettings, `{"defaultProvider": "github-copilot", "defaultModel": "gpt-5.5"}`)},
			"", "berth login import pi"},
	} {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			a, providers := c.use(w)
			got := w.Run(append([]string{"run", "--prompt", e2e.FirstTask, "--timeout", "1m", "--max-wait", "0"}, e2e.Argv(c.flags)...)...)
			e2e.Equal(t, "it has failed", got.Code != 0, true)
			e2e.WantIn(t, got.Stdout+got.Stderr, c.remedy)
			e2e.Equal(t, "what was sent", a.server.heard()+providers.requests(), "")
		})
	}
}

func TestAnAgentThatIsTypedInAShellDoesNotTakeItsLoginForTheChosenProvider(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	a, providers := chosen{"claude", "ANTHROPIC_API_KEY= CLAUDE_CODE_USE_BEDROCK=1", nil}.use(w)
	w.ImportLogin(e2e.ClaudeLogin, expired(claudeSubscription))
	w.Create("box", "worktree", "--agent", "claude")
	byHand := []string{"exec", "box", "--env", a.own[0], "--", "claude", "-p", e2e.SecondTask}
	w.Fails(1, byHand, "CLAUDE_CODE_USE_BEDROCK", "berth agent")
	e2e.WantIn(t, w.Sh("box", "claude --version"), "Claude Code")
	e2e.Equal(t, "what was sent", providers.requests(), "")

	w.AddEnv("CLAUDE_CODE_USE_BEDROCK=0")
	w.AgentRun("box", "--prompt", e2e.SecondTask).Want(protocol.RunSucceeded)
	e2e.WantIn(t, w.OK(byHand...), "I remember")
}

func TestAProjectCannotOverruleTheProviderThatTheMachineEnforces(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	a, providers := chosen{"claude", "", file(claudeManaged, `{"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}`)}.use(w)
	w.Commit(claudeSettings, `{"env": {"CLAUDE_CODE_USE_BEDROCK": "0"}}`)
	got := w.Run("run", "--prompt", e2e.FirstTask, "--timeout", "1m")
	e2e.WantIn(t, got.Stdout+got.Stderr, "enforce env.CLAUDE_CODE_USE_BEDROCK")
	e2e.Equal(t, "what was sent", a.server.heard()+providers.requests(), "")
}

func TestAnAgentDoesNotStartIfTheUntrackedFilesCannotBeListed(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	a, providers := chosen{"claude", "", file("my project/"+claudeLocalSettings, `{"env": {"CLAUDE_CODE_USE_VERTEX": "1"}}`)}.use(w)
	w.Create("box", "clone")
	rig.WriteFile(t, w.Home+"/my project/.git/index", "broken")
	got := w.Run("run", "box", "--prompt", e2e.FirstTask, "--timeout", "1m")
	e2e.Equal(t, "it has failed", got.Code != 0, true)
	e2e.WantIn(t, got.Stdout+got.Stderr, "could not list the untracked files", "git status")
	e2e.Equal(t, "what was sent", a.server.heard()+providers.requests(), "")
}

func TestATypedAgentRefusesWhatItWasLentForAnotherProvider(t *testing.T) {
	t.Parallel()
	const geminiLogin = `{"access_token": "ACCESS", "refresh_token": "REFRESH", "expiry_date": 1}`
	const gateway = "=https://llm.example.com"
	vertex := file(".gemini/settings.json", `{"security": {"auth": {"selectedType": "vertex-ai"}}}`)
	groq := file(piSettings, `{"defaultProvider": "groq", "defaultModel": "openai/gpt-oss-120b"}`)
	recent := file(".local/state/opencode/model.json", `{"recent": [{"providerID": "groq", "modelID": "openai/gpt-oss-120b"}]}`)
	anthropic, xAI, copilot := providerSubscription("anthropic"), providerSubscription("xai"), providerSubscription("github-copilot")
	for name, c := range map[string]struct {
		chosen
		file, login, flags, command, cause string
	}{
		"claude with settings that are not shared": {chosen{"claude", "", file(claudeManaged, `{"env": {"CLAUDE_CODE_USE_VERTEX": "1"}}`)},
			e2e.ClaudeLogin, claudeSubscription, "--share-config=false", "claude -p", "CLAUDE_CODE_USE_VERTEX"},
		"codex with a gateway": {chosen{"codex", "OPENAI_BASE_URL" + gateway, nil},
			codexFile, codexSubscription, "", "codex exec", "OPENAI_BASE_URL"},
		"codex with settings that are not shared": {chosen{"codex", "", codexProvider("base_url = 'ADDRESS'")},
			codexFile, codexSubscription, "--share-config=false", "codex exec", "model_provider"},
		"gemini on Vertex":                   {chosen{"gemini", "GOOGLE_GENAI_USE_VERTEXAI=true", nil}, geminiFile, geminiLogin, "", "gemini -p", "VERTEXAI"},
		"gemini on Vertex by its settings":   {chosen{"gemini", "", vertex}, geminiFile, geminiLogin, "", "gemini -p", "VERTEXAI"},
		"gemini with a lent key":             {chosen{"gemini", "", vertex}, "", "", "", "gemini -p", "VERTEXAI"},
		"pi with another default":            {chosen{"pi", "GROQ_API_KEY=<KEY>", groq}, piFile, anthropic, "", "pi -p", "groq"},
		"pi with a login that is copied":     {chosen{"pi", "GROQ_API_KEY=<KEY>", groq}, piFile, copilot, "", "pi -p", "groq"},
		"pi with a gateway":                  {chosen{"pi", "ANTHROPIC_BASE_URL" + gateway, nil}, piFile, anthropic, "", "pi -p", "ANTHROPIC_BASE_URL"},
		"opencode with another recent model": {chosen{"opencode", "GROQ_API_KEY=<KEY>", recent}, opencodeFile, xAI, "", "opencode run", "groq"},
		"opencode with no model":             {chosen{"opencode", "", nil}, opencodeFile, xAI, "", "opencode run", "no model"},
	} {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			a, providers := c.use(w)
			if c.file != "" {
				w.ImportLogin(c.file, expired(c.login))
			} else {
				w.AddConfig("[services." + c.agent + "]\n")
			}
			w.Create("box", "worktree", strings.Fields("--agent "+c.agent+" "+c.flags)...)
			w.Fails(1, e2e.Argv("exec box -- "+c.command+" Hello"), c.cause, "berth agent")
			e2e.Equal(t, "what was sent", a.server.heard()+providers.requests(), "")
		})
	}
}

func TestATypedAgentStartsWithTheLoginForTheChosenProvider(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	a, providers := chosen{"pi", "", file(piSettings, `{"defaultProvider": "anthropic", "defaultModel": "claude-sonnet-4-6"}`)}.use(w)
	w.ImportLogin(piFile, expired(providerSubscription("anthropic")))
	w.Create("box", "worktree", "--agent", "pi")
	e2e.WantIn(t, w.Sh("box", "echo "+e2e.SecondTask+" | "+strings.Join(a.own, " ")+" pi -p"), "I remember")
	e2e.WantIn(t, providers.requests(), "/api.anthropic.com/v1/messages")
}

func TestOpencodeOffersItsMakersServiceOnlyIfThatWasChosen(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	usePlainAgent(w, "opencode")
	w.AddConfig(`command = ["sh", "-c", 'opencode models | cut -d/ -f1 | uniq | xargs echo offered:; echo end; read line']` + "\n")
	e2e.WantIn(t, e2e.OneLine(w.OpenTerminal("agent", "a").Await("end")), "offered: anthropic end")
	rig.WriteFile(t, w.Home+"/"+opencodeSettings, `{"model": "opencode/big-pickle"}`)
	e2e.WantIn(t, e2e.OneLine(w.OpenTerminal("agent", "b").Await("end")), " opencode ")
}

func TestAnAllowListOpensTheHostsOfTheChosenProvider(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.AddConfig("network.allow = []\n[agents.pi]\ncommand = ['true']\n[agents.opencode]\ncommand = ['true']\n")
	w.AddEnv("AWS_REGION=eu-west-1")
	opened := func(agent, model string) string {
		name := agent + "-" + strings.ReplaceAll(model, "/", "-")
		w.AgentRun(name, "--agent", agent, "--model", model, "--prompt", "x", "--checkout", "mountless")
		return strings.Join(e2e.Decode[protocol.NetRules](w, w.OK("net", "allow", name, "example.com", "--json")).Allow, " ")
	}
	e2e.Equal(t, "for ChatGPT", opened("pi", "openai-codex/x"), "example.com auth.openai.com:443 chatgpt.com:443")
	e2e.WantIn(t, opened("opencode", "xai/x"), "api.x.ai:443", "auth.x.ai:443")
	e2e.WantIn(t, opened("opencode", "github-copilot/x"), "*.githubcopilot.com:443", "api.github.com:443")
	e2e.WantIn(t, opened("pi", "amazon-bedrock/x"), "bedrock-runtime.eu-west-1.amazonaws.com:443")
	w.ImportLogin(piFile, `{"github-copilot": {"type": "oauth", "access": "dummy-access", "refresh": "dummy-refresh", "enterpriseUrl": "acme.ghe.com"}}`)
	e2e.WantIn(t, opened("pi", "github-copilot/x"), "api.acme.ghe.com:443", "copilot-api.acme.ghe.com:443")
}

func TestAnImportedLoginKeepsWhatItsRenewalNeedsOrSaysWhatItLacks(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	const tokens = `"type": "oauth", "refresh": "dummy-refresh", "expires": 4102444800000, "access": "dummy-access`
	rig.WriteFile(t, w.Home+"/"+piFile, `{"openai": {`+tokens+`", "clientId": "app_mine", "scopes": ["openid"]},
		"google-ai-ultra": {`+tokens+`", "dpopKey": {"kty": "EC", "crv": "P-256", "x": "dummy-x", "y": "dummy-y", "d": "dummy-private"}},
		"github-copilot": {`+tokens+`;proxy-ep=proxy.acme.ghe.com", "enterpriseUrl": "acme.ghe.com"},
		"groq": {"type": "api_key", "key": "dummy-key", "env": {"A": "b"}}}`)
	said := w.Run("login", "import", "pi").Stderr
	e2e.WantIn(t, said, `"groq" is imported without env`)
	e2e.Equal(t, "the warnings", strings.Count(said, "is imported without"), 1)
	w.Create("box", "mountless", "--agent", "pi")
	e2e.WantIn(t, w.Sh("box", "cat ~/"+piFile), "app_mine", "dummy-private", "P-256", `"acme.ghe.com"`, "proxy-ep=proxy.acme.ghe.com")
}

// These logins enter the sandbox, and the agent uses them over TLS. So the test sees only whom it asks, since the proxy refuses all.
func TestAnImportedLoginLeadsARealAgentToItsOwnProvider(t *testing.T) {
	t.Parallel()
	const tokens = `"type": "oauth", "refresh": "dummy-refresh", "access": "dummy-access", `
	const fresh, old = tokens + `"expires": 4102444800000`, tokens + `"expires": 1`
	for name, c := range map[string]struct{ agent, file, model, login, host string }{
		"pi on Copilot":                {"pi", piFile, "github-copilot/gpt-5.5", fresh, "api.individual.githubcopilot.com"},
		"pi renews Copilot Enterprise": {"pi", piFile, "github-copilot/gpt-5.5", old + `, "enterpriseUrl": "acme.ghe.com"`, "api.acme.ghe.com"},
		"pi renews ChatGPT":            {"pi", piFile, "openai/gpt-5.5", old + `, "clientId": "app_mine", "scopes": ["openid"]`, "auth.openai.com"},
		"pi renews Google":             {"pi", piFile, "google-ai-ultra/gemini-4-carbon", old + `, "dpopKey": ` + newJSONWebKey(t), "oauth2.googleapis.com"},
		"opencode on Copilot Enterprise": {"opencode", opencodeFile, "github-copilot/gpt-5.5", fresh + `, "enterpriseUrl": "acme.ghe.com"`,
			"copilot-api.acme.ghe.com"},
	} {
		t.Run(name, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			a, providers := chosen{agent: c.agent}.use(w)
			provider, _, _ := strings.Cut(c.model, "/")
			w.ImportLogin(c.file, `{"`+provider+`": {`+c.login+`}}`)
			w.Create("box", "shared")
			w.OK("run", "--detach", "box", "--model", c.model, "--prompt", e2e.FirstTask)
			rig.Eventually(t, "it has asked for "+c.host, func() bool { return strings.Contains(w.NetLog("box", c.host), "refused") })
			opened := e2e.Decode[protocol.NetRules](w, w.OK("net", "allow", "box", "example.com", "--json")).Allow
			_, domain, _ := strings.Cut(strings.TrimPrefix(c.host, "api."), ".")
			e2e.Equal(t, "the allow list has it", slices.Contains(opened, c.host+":443") || slices.Contains(opened, "*."+domain+":443"), true)
			w.OK("stop", "box")
			e2e.Equal(t, "what others were sent", a.server.heard()+providers.requests(), "")
		})
	}
}

func newJSONWebKey(t *testing.T) string {
	key, err := ecdh.P256().GenerateKey(rand.Reader)
	rig.Must(t, err)
	point, encode := key.PublicKey().Bytes(), base64.RawURLEncoding.EncodeToString
	return fmt.Sprintf(`{"kty": "EC", "crv": "P-256", "x": %q, "y": %q, "d": %q}`, encode(point[1:33]), encode(point[33:]), encode(key.Bytes()))
}

func TestAnAgentWhoseDirectoryIsMovedInsideFindsItsLoginAndSetUp(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ agent, variable, file, login, instructions, byHand string }{
		{"claude", "CLAUDE_CONFIG_DIR=/home/agent/elsewhere", e2e.ClaudeLogin, claudeSubscription, ".claude/CLAUDE.md", "claude -p"},
		{"claude", "CLAUDE_CONFIG_DIR=/Users/me/.claude", ".claude.json", `{"primaryApiKey": "` + e2e.DummyKey + `"}`, ".claude/CLAUDE.md", ""},
		{"codex", "CODEX_HOME=/home/agent/elsewhere", codexFile, codexSubscription, ".codex/AGENTS.md", "codex exec"},
	} {
		t.Run(c.variable, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			a := useAgent(w, c.agent)
			if c.byHand == "" {
				w.AddEnv(a.key + "=")
			} else {
				w.AddEnv(a.key+"=", strings.Split(a.callers[0], "=")[0]+"=")
				serveProviders(w)
			}
			w.ImportLogin(c.file, expired(c.login))
			rig.WriteFile(t, w.Home+"/"+c.instructions, "SECOND-TASK")
			w.Create("box", "worktree", "--env", c.variable)
			run := w.AgentRun("box", "--prompt", "Hello", "--timeout", "1m")
			run.Want(protocol.RunSucceeded)
			e2e.WantIn(t, run.Text, "I remember")
			if c.byHand != "" {
				e2e.WantIn(t, w.Sh("box", "echo Hello | "+c.byHand+" --model "+a.model), "I remember")
			}
		})
	}
}
