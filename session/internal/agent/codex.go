package agent

import (
	"cmp"
	"encoding/json"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/login"
)

var codex = Adapter{
	Name: "codex", Package: "@openai/codex",
	Logins: []login.File{{Path: ".codex/auth.json", Moved: login.Move{Variable: "CODEX_HOME", Path: "auth.json"}, Fields: login.Fields{
		"auth_mode": nil, "OPENAI_API_KEY": nil, "last_refresh": nil,
		"tokens": login.Plain("id_token access_token refresh_token account_id"),
	}, Describe: codexLogin}},
	Credentials: []string{".codex/auth.json"},
	Risky:       below(".codex", "hooks"),
	Setup:       codexSetup,

	// Without --cd, a resumed conversation acts in the directory that it had, even if the workspace has moved.
	unattended:  []string{"exec", "--json", "--cd", ".", "--dangerously-bypass-approvals-and-sandbox"},
	afterArgs:   []string{"--skip-git-repo-check"},
	interactive: []string{"--dangerously-bypass-approvals-and-sandbox"},
	// The default login waits for the browser on a port that only the sandbox has.
	login:     []string{"login", "--device-auth"},
	modelFlag: "--model", resumeFlag: "resume", last: []string{"-"},
	effort:         func(level string) []string { return []string{"-c", `model_reasoning_effort="` + level + `"`} },
	attach:         imageOption("--image="),
	choose:         chooseCodex,
	typed:          typedCodex,
	providers:      only(openAI.withKeys("CODEX_API_KEY")),
	subscriptions:  []provider{chatGPT},
	loginOverrides: "OPENAI_API_KEY",
	// Its own provider reads only this name, which would beat a login.
	env: func(has protocol.Env, logins login.Status) protocol.Env {
		if key := has.Get("OPENAI_API_KEY"); key != "" && !logins.LoggedIn && has.Get("CODEX_API_KEY") == "" {
			return protocol.Env{"CODEX_API_KEY=" + key}
		}
		return nil
	},
	options: codexOptions, inConversation: chooseCodexProvider,
	read: readCodex, transcriptUsage: codexUsage,

	state:  []string{".codex"},
	caches: below(".codex", "tmp", "skills/.system"),
	move:   moveCodex,
}

// chatGPT is where codex sends a subscription's requests, below /codex.
var chatGPT = provider{
	name: "chatgpt", service: "chatgpt", address: "BERTH_CHATGPT_URL", url: "https://chatgpt.com/backend-api", listed: true,
	paths: []string{"/codex/"},
}

// The stand-in is an API key also for a subscription. Signed in with ChatGPT, codex asks that service for its workspace's address,
// and then leaves its base URL or refuses one without TLS. So the host says which workspace a request is for.
func codexLogin(_ string, stored gjson.Result) login.Credential {
	credential := login.Credential{Handling: login.Held, Target: login.Target{Provider: openAI.name}, Token: "OPENAI_API_KEY"}
	credential.StandIn = func(placeholder string) map[string]any {
		return map[string]any{"auth_mode": "apikey", "OPENAI_API_KEY": placeholder}
	}
	// A login with ChatGPT may have an API key beside its tokens, which codex does not use.
	mode := stored.Get("auth_mode").Str
	if mode == "apikey" || stored.Get("OPENAI_API_KEY").Exists() && (mode == "" || !stored.Get("tokens").Exists()) {
		return credential
	}
	credential.Token, credential.Refresh, credential.Identity = "tokens.access_token", "tokens.refresh_token", "tokens.id_token"
	claims := login.Claims(stored.Get(credential.Token).Str).Get(`https://api\.openai\.com/auth`)
	headers := map[string]string{"ChatGPT-Account-Id": cmp.Or(stored.Get("tokens.account_id").Str, claims.Get("chatgpt_account_id").Str)}
	if region := claims.Get("chatgpt_compute_residency").Str; region != "" && region != "no_constraint" {
		headers["X-OpenAI-Internal-Codex-Residency"] = region
	}
	credential.Target, credential.Issuer = login.Target{Provider: chatGPT.name, Subscription: true, Headers: headers}, chatGPTIssuer
	return credential
}

// codexOptions says in settings what codex does not take from its environment.
func codexOptions(a Agent, at Place) (args []string, err error) {
	set := func(setting string) { args = append(args, "-c", setting) }
	address, provider := at.Env.Get("OPENAI_BASE_URL"), codexProvider
	brokered := openAI.brokerURL(at.Env) != ""
	if subscription := chatGPT.brokerURL(at.Env); subscription != "" && at.Env.Get("CODEX_API_KEY") == "" {
		address, brokered = subscription+"/codex", true
	}
	for _, p := range a.defined {
		if p.brokerURL(at.Env) != "" {
			set("model_providers." + p.name + ".base_url=" + tomlString(p.brokerURL(at.Env)))
			set("model_providers." + p.name + ".env_key=" + tomlString(p.keys[0]))
		}
	}
	if address != "" && (!brokered || a.redirected != "" || !codexSays(a, at, namesAddress().MatchString)) {
		// Anyone on the machine can read a command line.
		if parsed, err := url.Parse(address); err != nil || parsed.Host == "" || parsed.User != nil || parsed.RawQuery != "" {
			return nil, protocol.Errorf(protocol.KindInvalidParams,
				"codex needs an OPENAI_BASE_URL like https://HOST/v1, with no password or query").
				WithHint("or unset it, and name a provider in your ~/.codex/config.toml")
		}
		set(cmp.Or(a.redirected, "openai_base_url") + "=" + tomlString(address))
		provider += ",base_url=" + tomlString(address)
	}
	// A conversation that began with a key may go on with a login.
	if at.Env.Get("CODEX_API_KEY") == "" {
		set("model_providers.berth={" + provider + ",requires_openai_auth=true}")
	} else if a.redirected == "openai_base_url" || !codexSays(a, at, namesProvider().MatchString) {
		set("model_providers.berth={" + provider + codexProviderKey)
	}
	if !at.Interface {
		return args, nil
	}
	for _, setting := range codexHookSettings() {
		set(setting)
	}
	set("projects={" + tomlString(at.Dir) + `={trust_level="trusted"}}`)
	// It would offer to resume a conversation in the directory that it had, even if the workspace has moved.
	if !codexSays(a, at, func(text string) bool { return strings.Contains(text, "resume_cwd") }) {
		set(`tui.resume_cwd="current"`)
	}
	return args, nil
}

// The start and the end of the settings of a provider that is like codex's own, but takes its key from a variable.
const (
	codexProvider    = `name="OpenAI",env_http_headers={OpenAI-Organization="OPENAI_ORGANIZATION",OpenAI-Project="OPENAI_PROJECT"}`
	codexProviderKey = `,env_key="CODEX_API_KEY"}`
)

// chooseCodexProvider selects that provider for a new conversation with a key, since with its own codex's interface asks for a login
// whatever key is set. A conversation cannot change its provider, so a run does the same, and one that is resumed keeps what it has.
func chooseCodexProvider(a Agent, conversation string) []string {
	isOurs := slices.ContainsFunc(a.options, func(option string) bool { return strings.HasSuffix(option, codexProviderKey) })
	if conversation != "" && a.place.FirstLine != nil {
		header := a.place.FirstLine(codexTranscripts(a.place.Env, conversation))
		if began := gjson.GetBytes(header, "payload.model_provider"); began.Exists() {
			isOurs = began.Str == "berth"
		}
	}
	if !isOurs {
		return nil
	}
	return []string{"-c", `model_provider="berth"`}
}

// codexTranscripts says where those of a conversation are.
func codexTranscripts(env protocol.Env, conversation string) (dir, pattern string) {
	return path.Join(cmp.Or(env.Get("CODEX_HOME"), guest.Home+"/.codex"), "sessions"), "*/*/*/rollout-*-" + conversation + "*.jsonl"
}

var namesProvider = lazy.Regexp(`(?m)^[^#\n]*(model_provider|openai_base_url|profile)\b["']?\s*=|^(-p|--profile|--oss)`)

var namesAddress = lazy.Regexp(`(?m)^[^#\n]*openai_base_url\b["']?\s*=`)

// codexSays looks for where the user may have said that the key goes, which berth must not change.
func codexSays(a Agent, at Place, names func(string) bool) bool {
	files := []string{
		path.Join(cmp.Or(at.Env.Get("CODEX_HOME"), "~/.codex"), "config.toml"), ".codex/config.toml", "/etc/codex/config.toml",
	}
	return slices.ContainsFunc(slices.Concat(a.Command, a.Args), names) ||
		slices.ContainsFunc(files, func(name string) bool { return names(string(at.Read(name))) })
}

// tomlString relies on TOML having every escape that this writes.
func tomlString(text string) string {
	quoted, _ := json.Marshal(text)
	return strings.ReplaceAll(string(quoted), "\x7f", `\u007f`)
}

func readCodex(s *Stream, event gjson.Result) {
	item := event.Get("item")
	switch event.Get("type").Str + " " + item.Get("type").Str {
	case "thread.started ":
		s.setConversation(event.Get("thread_id").Str)
	case "item.completed agent_message":
		s.sayAll(item.Get("text").Str)
	case "item.started command_execution", "item.started mcp_tool_call", "item.started collab_tool_call":
		readCodexCall(s, item)
	case "item.completed command_execution", "item.completed mcp_tool_call", "item.completed collab_tool_call",
		"item.completed file_change", "item.completed web_search":
		readCodexResult(s, item)
	case "item.completed error":
		// This may be only a warning.
		s.log(item.Get("message").Str)
	case "error ":
		if message := event.Get("message").Str; strings.HasPrefix(message, "Reconnecting") {
			s.retry(message)
		} else {
			s.lastError = message
		}
	case "turn.failed ":
		s.fail(event.Get("error.message").Str)
	case "turn.completed ":
		s.use(s.sinceResume(readCodexUsage(event.Get("usage"))))
		s.finish()
	}
}

func readCodexUsage(counts gjson.Result) protocol.Usage {
	return withoutCached(readUsage(counts, "input_tokens", "output_tokens", "cached_input_tokens", ""))
}

func readCodexCall(s *Stream, item gjson.Result) {
	switch id := item.Get("id").Str; item.Get("type").Str {
	case "command_execution":
		s.call(id, "shell", item)
	case "file_change":
		s.call(id, "edit", item.Get("changes.0"))
	case "web_search":
		s.call(id, "search", item)
	case "collab_tool_call":
		s.call(id, item.Get("tool").Str, item.Get("prompt"))
	default:
		s.call(id, item.Get("tool").Str, item.Get("arguments"))
	}
}

func readCodexResult(s *Stream, item gjson.Result) {
	id, status := item.Get("id").Str, item.Get("status").Str
	// The input of an edit or a search is known only now.
	if s.toolOf(id) == "" {
		readCodexCall(s, item)
	}
	var changes strings.Builder
	item.Get("changes").ForEach(func(_, change gjson.Result) bool {
		if name := change.Get("path").Str; name != "" {
			changes.WriteString(change.Get("kind").Str + " " + name + "\n")
		}
		return true
	})
	text := cmp.Or(item.Get("aggregated_output").Str, item.Get("error.message").Str, contentText(item.Get("result.content")), changes.String())
	s.result(id, toolResult{text: text, failed: status == "failed" || status == "declined", exitCode: item.Get("exit_code")})
}
