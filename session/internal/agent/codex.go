package agent

import (
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/login"
)

var codex = Adapter{
	Name: "codex", Package: "@openai/codex",
	Logins: []login.File{{Path: ".codex/auth.json", Moved: login.Move{Variable: "CODEX_HOME", Path: "auth.json"}, Fields: login.Fields{
		"auth_mode": nil, "OPENAI_API_KEY": nil, "last_refresh": nil, "tokens": login.Plain("id_token access_token refresh_token account_id"),
	}}},
	Shared: []string{".codex/AGENTS.md", ".codex/skills", ".codex/prompts", ".agents/skills"},

	unattended:  []string{"exec", "--json", "--dangerously-bypass-approvals-and-sandbox", "--skip-git-repo-check"},
	interactive: []string{"--dangerously-bypass-approvals-and-sandbox"},
	// The default login waits for the browser on a port that only the sandbox has.
	login:     []string{"login", "--device-auth"},
	modelFlag: "--model", resumeFlag: "resume", last: []string{"-"},
	effort:    func(level string) []string { return []string{"-c", `model_reasoning_effort="` + level + `"`} },
	providers: []provider{openAI.withKeys("CODEX_API_KEY")},
	// Its own provider reads only this name, which would beat a login.
	env: func(has protocol.Env, loggedIn bool) protocol.Env {
		if key := has.Get("OPENAI_API_KEY"); key != "" && !loggedIn && has.Get("CODEX_API_KEY") == "" {
			return protocol.Env{"CODEX_API_KEY=" + key}
		}
		return nil
	},
	read: readCodex,
}

func readCodex(s *Stream, event gjson.Result) {
	item := event.Get("item")
	switch event.Get("type").Str + " " + item.Get("type").Str {
	case "thread.started ":
		s.converse(event.Get("thread_id").Str)
	case "item.completed agent_message":
		s.sayAll(item.Get("text").Str)
	case "item.started command_execution":
		s.call("shell", item)
	case "item.started mcp_tool_call":
		s.call(item.Get("tool").Str, item.Get("arguments"))
	case "item.completed file_change":
		s.call("edit", item.Get("changes.0"))
	case "item.completed web_search":
		s.call("search", item)
	case "item.completed error":
		// This may be only a warning.
		s.log(item.Get("message").Str)
	case "error ":
		if message := event.Get("message").Str; strings.HasPrefix(message, "Reconnecting") {
			s.retry(message)
		} else {
			s.complaint = message
		}
	case "turn.failed ":
		s.fail(event.Get("error.message").Str)
	case "turn.completed ":
		usage := readUsage(event.Get("usage"), "input_tokens", "output_tokens", "cached_input_tokens", "")
		usage.InputTokens = max(0, usage.InputTokens-usage.CacheReadTokens)
		s.use(s.sinceResume(usage))
		s.finish()
	}
}
