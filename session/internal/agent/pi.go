package agent

import (
	"cmp"
	"encoding/json"
	"path"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/login"
)

var pi = Adapter{
	Name: "pi", Package: "@earendil-works/pi-coding-agent",
	// An entry's "env" could point it at another server.
	Logins: []login.File{{Path: ".pi/agent/auth.json", Moved: login.Move{Variable: "PI_CODING_AGENT_DIR", Path: "auth.json"},
		Fields: login.Fields{
			login.EachProvider: login.Plain("type key access refresh expires accountId projectId email clientId scope scopes "+
				"enterpriseUrl availableModelIds availableClassifierModelIds dpopNonce").With("dpopKey", login.Plain("kty crv x y d")),
		}, Describe: piLogin}},
	Credentials: []string{".pi/agent/auth.json"},
	Risky:       below(".pi", "extensions"),
	Setup:       piSetup,
	LoginHint:   "type /login, and /quit afterwards",

	unattended:  []string{"-p", "--mode", "json"},
	interactive: []string{"--extension", piActivity},
	modelFlag:   "--model", resumeFlag: "--session", effort: flag("--thinking"),
	attach: imageOption("@"), additions: piAdditions,
	choose:      choosePi,
	typed:       typedPi,
	providers:   piProviders,
	subcommands: []string{"install", "remove", "uninstall", "update", "list", "config", "auth", "mcp"},
	point:       pointPi,
	options: func(_ Agent, at Place) ([]string, error) {
		if at.Env.Get(piProvidersVariable) == "" {
			return nil, nil
		}
		return []string{"--extension", piExtension}, nil
	},
	read: readPi,

	state:  []string{".pi"},
	caches: []string{"/tmp/node-compile-cache", "/tmp/jiti"},
	move:   movePi,
}

var piIssuers = map[string]*login.Issuer{
	"anthropic": anthropicIssuer(anthropicClient), "openai-codex": chatGPTIssuer, "xai": xAIIssuer,
	"kimi-coding": issuer("https://auth.kimi.com/api/oauth/token", "17e5f671-d194-4dfb-9706-5516cb48c098"),
	"radius":      issuer("https://radius.pi.dev/v1/oauth/token", "pi-gateway"),
	// Its token is a key that does not expire.
	"openrouter": nil,
}

func piLogin(name string, stored gjson.Result) login.Credential {
	credential := providerLogin(find(piProviders(), name), name, stored)
	if !credential.Subscription {
		return credential
	}
	var held bool
	if credential.Issuer, held = piIssuers[name]; !held {
		credential.Handling = login.Copied
	}
	standIn := credential.StandIn
	switch name {
	case anthropic.name:
		// It tells a subscription's token from a key by this prefix.
		credential.StandIn = func(placeholder string) map[string]any { return standIn("sk-ant-oat-" + placeholder) }
	case "openai-codex":
		// It reads the account from the token.
		credential.StandIn = func(placeholder string) map[string]any {
			return standIn(standInJWT(stored.Get(credential.Token).Str, placeholder))
		}
	case openAI.name:
		// It shapes its requests for this login only at OpenAI's own address.
		credential.Issuer = issuer("https://auth.openai.com/api/accounts/oauth/token", stored.Get("openai.clientId").Str)
		credential.Issuer.Params["resource"] = openAI.url
	}
	return credential
}

// It takes a base URL from no variable, so an extension does.
const piProvidersVariable, piExtension = "BERTH_PROVIDERS", guest.OwnDir + "/berth.js"

func pointPi(_ Agent, at Place, brokered []provider) BrokerSetup {
	own := at.Read(path.Join(cmp.Or(at.Env.Get("PI_CODING_AGENT_DIR"), "~/.pi/agent"), "models.json"))
	providers := map[string]map[string]string{}
	for _, p := range brokered {
		if !p.defined && gjson.GetBytes(own, "providers."+p.name+".baseUrl").Exists() {
			continue
		}
		providers[p.name] = map[string]string{"baseUrl": p.brokerURL(at.Env)}
		if p.name == google.name {
			providers[p.name]["baseUrl"] += p.version
		}
		if key := p.keyIn(at.Env); key != "" && p.defined {
			providers[p.name]["apiKey"] = key
		}
	}
	text, _ := json.Marshal(providers) // strings cannot fail
	return BrokerSetup{Env: protocol.Env{piProvidersVariable + "=" + string(text)}, Files: map[string]string{
		piExtension: "export default (pi) => {\n  for (const [name, settings] of Object.entries(JSON.parse(process.env." +
			piProvidersVariable + " ?? '{}'))) pi.registerProvider(name, settings);\n};\n",
	}}
}

// It exits with 0 whatever happens. Until it has settled, it may try again after a failure, or compact its context in silence.
func readPi(s *Stream, event gjson.Result) {
	switch message := event.Get("message"); event.Get("type").Str {
	case "session":
		s.setConversation(event.Get("id").Str)
	case "agent_start":
		s.unsettled = true
		s.reopen()
	case "message_update":
		if update := event.Get("assistantMessageEvent"); update.Get("type").Str == "text_delta" {
			s.say(update.Get("delta").Str)
		}
	case "tool_execution_start":
		s.call(event.Get("toolCallId").Str, event.Get("toolName").Str, event.Get("args"))
	case "tool_execution_end":
		result := event.Get("result")
		s.result(event.Get("toolCallId").Str, toolResult{
			text: contentText(result.Get("content")), failed: event.Get("isError").Bool(), exitCode: result.Get("structuredContent.exit_code"),
		})
	case "message_end":
		if message.Get("role").Str == "user" {
			return
		}
		usage := readUsage(message.Get("usage"), "input", "output", "cacheRead", "cacheWrite")
		usage.CostUSD = message.Get("usage.cost.total").Float()
		// This comes after each message, and agent_end repeats them all, in a line that may be too long to read.
		s.use(usage)
		switch message.Get("stopReason").Str {
		case "error", "aborted":
			s.fail(cmp.Or(message.Get("errorMessage").Str, message.Get("stopReason").Str))
		case "stop":
			s.finish()
		}
	case "auto_retry_start":
		s.reopen()
		s.retry(event.Get("errorMessage").Str)
	case "summarization_retry_scheduled":
		s.retry(event.Get("errorMessage").Str)
	case "compaction_start":
		s.log("pi is compacting its context")
	case "agent_end", "agent_settled":
		s.unsettled = event.Get("type").Str == "agent_end"
		if s.failure == "" {
			s.finish()
		}
	}
}
