package agent

import (
	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/login"
)

var gemini = Adapter{
	Name: "gemini", Package: "@google/gemini-cli",
	// Google's library would take other fields here for a program that supplies the token.
	Logins: []login.File{
		{Path: ".gemini/oauth_creds.json", Fields: login.Plain("access_token refresh_token id_token token_type scope expiry_date")},
		{Path: ".gemini/google_accounts.json", Fields: login.Plain("active old")},
	},
	Shared:    []string{".gemini/GEMINI.md", ".gemini/skills", ".gemini/commands"},
	LoginHint: "choose to sign in with Google, and type /quit afterwards",

	unattended:  []string{"--output-format", "stream-json", "--approval-mode", "yolo", "--skip-trust"},
	interactive: []string{"--approval-mode", "yolo", "--skip-trust"},
	login:       []string{"--skip-trust"},
	modelFlag:   "--model", resumeFlag: "--resume",
	providers: []provider{google},
	// It keeps the choice of a login in its settings, which are not shared.
	env: func(has protocol.Env, loggedIn bool) protocol.Env {
		if loggedIn && has.Get("GEMINI_API_KEY") == "" {
			return protocol.Env{"NO_BROWSER=true", "GOOGLE_GENAI_USE_GCA=true"}
		}
		return protocol.Env{"NO_BROWSER=true"}
	},
	// It exits with the low byte of an HTTP status.
	exits: map[int]string{401 % 256: "401", 429 % 256: "429", 500 % 256: "500", 502 % 256: "502", 503 % 256: "503", 504 % 256: "504"},
	read:  readGemini,
}

func readGemini(s *Stream, event gjson.Result) {
	switch event.Get("type").Str {
	case "init":
		s.converse(event.Get("session_id").Str)
	case "message":
		if event.Get("role").Str == "assistant" {
			s.say(event.Get("content").Str)
		}
	case "tool_use":
		s.call(event.Get("tool_name").Str, event.Get("parameters"))
	case "error":
		s.log(event.Get("message").Str)
	case "result":
		usage := readUsage(event.Get("stats"), "input_tokens", "output_tokens", "cached", "")
		usage.InputTokens = max(0, usage.InputTokens-usage.CacheReadTokens)
		if s.use(usage); event.Get("status").Str == "success" {
			s.finish()
		} else {
			s.fail(event.Get("error.message").Str)
		}
	}
}
