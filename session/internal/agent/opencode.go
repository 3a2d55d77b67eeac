package agent

import (
	"cmp"
	"encoding/json"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/login"
)

var opencode = Adapter{
	Name: "opencode", Package: "opencode-ai",
	// An entry of the type "wellknown" names a server that sends config, plugins and all. Its fields are left out.
	Logins: []login.File{{Path: ".local/share/opencode/auth.json",
		Moved: login.Move{Variable: "XDG_DATA_HOME", Path: "opencode/auth.json"}, Fields: login.Fields{
			login.EachProvider: login.Plain("type key access refresh expires accountId enterpriseUrl"),
		}, Describe: opencodeLogin}},
	Credentials: []string{".local/share/opencode/auth.json"},
	Risky:       below(".opencode", "plugin", "plugins", "tool", "tools"),
	Setup:       opencodeSetup,

	unattended:  []string{"run", "--format", "json", "--auto"},
	interactive: []string{"--auto"},
	login:       []string{"auth", "login"},
	modelFlag:   "--model", resumeFlag: "--session", effort: flag("--variant"), effortUnattended: true,
	printLog: []string{"--print-logs", "--log-level", "ERROR"},
	attach:   imageOption("--file="), additions: opencodeAdditions,
	choose:    chooseOpencode,
	typed:     typedOpencode,
	providers: opencodeProviders, needsAccount: true,
	// It offers Google's models for either variable, and then reads only this one.
	env: func(has protocol.Env, _ login.Status) protocol.Env {
		if key := has.Get("GEMINI_API_KEY"); key != "" && has.Get("GOOGLE_GENERATIVE_AI_API_KEY") == "" {
			return protocol.Env{"GOOGLE_GENERATIVE_AI_API_KEY=" + key}
		}
		return nil
	},
	point: pointOpencode,
	read:  readOpencode, readLog: readOpencodeLog,

	state: []string{".local/share/opencode", ".local/share/opentui", ".local/state/opencode", ".config/opencode", "/tmp/opencode"},
	// Its runtime unpacks some 26 MB of libraries into these files.
	unpacked: []string{"/tmp/.bun-*"},
	move:     moveOpencode,
}

var opencodeFiles = []string{"opencode.json", "opencode.jsonc", "~/.config/opencode/opencode.json", "~/.config/opencode/opencode.jsonc"}

// It sends a ChatGPT subscription's requests to a fixed address, and has code of its own for Copilot and others.
func opencodeLogin(name string, stored gjson.Result) login.Credential {
	credential := providerLogin(find(opencodeProviders(), name), name, stored)
	switch {
	case !credential.Subscription || name == "poe":
	case name == "xai":
		credential.Issuer = xAIIssuer
	case name == openAI.name:
		credential.Handling, credential.Issuer = login.Copied, chatGPTIssuer
	default:
		credential.Handling = login.Copied
	}
	return credential
}

func pointOpencode(a Agent, at Place, brokered []provider) BrokerSetup {
	settings, own := map[string]any{}, []string{at.Env.Get(opencodeContent)}
	if own[0] != "" && (json.Unmarshal([]byte(own[0]), &settings) != nil || settings == nil) {
		return BrokerSetup{}
	}
	for _, name := range append([]string{cmp.Or(at.Env.Get("OPENCODE_CONFIG"), ".opencode/opencode.json")}, opencodeFiles...) {
		own = append(own, string(at.Read(name)))
	}
	for _, p := range brokered {
		if p.defined || !slices.ContainsFunc(own, func(text string) bool {
			return gjson.Get(text, "provider."+p.name+".options.baseURL").Exists()
		}) {
			options := member(member(member(settings, "provider"), p.name), "options")
			options["baseURL"] = p.brokerURL(at.Env) + p.version
			// It takes a key from the environment only for a provider that has no other variable.
			if key := p.keyIn(at.Env); key != "" && (p.defined || strings.Contains(p.url, "$") && options["apiKey"] == nil) {
				options["apiKey"] = key
			}
		}
	}
	if a.disabled != nil {
		settings["disabled_providers"] = a.disabled
	}
	text, _ := json.Marshal(settings) // it came from JSON
	return BrokerSetup{Env: protocol.Env{opencodeContent + "=" + string(text)}}
}

func member(object map[string]any, name string) map[string]any {
	if _, ok := object[name].(map[string]any); !ok {
		object[name] = map[string]any{}
	}
	return object[name].(map[string]any)
}

func readOpencode(s *Stream, event gjson.Result) {
	s.setConversation(event.Get("sessionID").Str)
	switch part := event.Get("part"); event.Get("type").Str {
	case "text":
		s.sayAll(part.Get("text").Str)
	case "tool_use":
		id, state := part.Get("callID").Str, part.Get("state")
		s.call(id, part.Get("tool").Str, state.Get("input"))
		s.result(id, toolResult{
			text:   cmp.Or(state.Get("output").Str, state.Get("error").Str),
			failed: state.Get("status").Str == "error", exitCode: state.Get("metadata.exit"),
		})
	case "step_start":
		s.reopen()
	case "step_finish":
		usage := readUsage(part.Get("tokens"), "input", "output", "cache.read", "cache.write")
		usage.CostUSD = part.Get("cost").Float()
		s.use(usage)
		if part.Get("reason").Str == "stop" {
			s.finish()
		} else if reason := part.Get("reason").Str; reason != "tool-calls" {
			s.lastError = "the model stopped for the reason " + strconv.Quote(reason)
		}
	case "error":
		failure := event.Get("error")
		s.fail(strings.TrimSpace(failure.Get("data.statusCode").String() + " " +
			cmp.Or(failure.Get("data.message").Str, failure.Get("name").Str, failure.String())))
	}
}

var (
	opencodeLogLine = lazy.Regexp(`^timestamp=\S+ level=`)
	// A request with small=true is only for the conversation's title.
	opencodeStreamError = lazy.Regexp(` message="stream error" .* session\.id=(\S+) small=false .*? error\.error=("(?:[^"\\]|\\.)*"|\S+)`)
)

// readOpencodeLog finds the requests that failed. Only its log tells of them while it tries again, which it does without end.
// The rest of the log is left out, unless the user has asked for it.
func readOpencodeLog(s *Stream, line []byte) bool {
	if !opencodeLogLine().Match(line) {
		return false
	}
	if found := opencodeStreamError().FindSubmatch(line); found != nil {
		// Its output names the conversation only once the model has answered.
		s.setConversation(string(found[1]))
		if !s.ended {
			s.retry(cmp.Or(gjson.ParseBytes(found[2]).Str, string(found[2])))
		}
		return true
	}
	return s.agent.logOptions() != nil
}
