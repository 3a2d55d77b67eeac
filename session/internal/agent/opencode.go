package agent

import (
	"cmp"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/session/internal/login"
)

var opencode = Adapter{
	Name: "opencode", Package: "opencode-ai",
	// An entry of the type "wellknown" names a server that sends config, plugins and all. Its fields are left out.
	Logins: []login.File{{Path: ".local/share/opencode/auth.json", Moved: login.Move{Variable: "XDG_DATA_HOME", Path: "opencode/auth.json"}, Fields: login.Fields{
		login.EachProvider: login.Plain("type key access refresh expires accountId"),
	}}},
	Shared: []string{".config/opencode/AGENTS.md", ".config/opencode/skills", ".config/opencode/commands", ".config/opencode/agents"},
	// With no model, it sends the prompt to its makers' own service.
	ModelFiles: []string{"opencode.json", "opencode.jsonc", "~/.config/opencode/opencode.json", "~/.config/opencode/opencode.jsonc"},

	unattended:  []string{"run", "--format", "json", "--auto"},
	interactive: []string{"--auto"},
	login:       []string{"auth", "login"},
	modelFlag:   "--model", resumeFlag: "--session", effort: flag("--variant"), effortUnattended: true,
	providers: manyProviders,
	read:      readOpencode,
}

func readOpencode(s *Stream, event gjson.Result) {
	s.converse(event.Get("sessionID").Str)
	switch part := event.Get("part"); event.Get("type").Str {
	case "text":
		s.sayAll(part.Get("text").Str)
	case "tool_use":
		s.call(part.Get("tool").Str, part.Get("state.input"))
	case "step_start":
		s.goOn()
	case "step_finish":
		usage := readUsage(part.Get("tokens"), "input", "output", "cache.read", "cache.write")
		usage.CostUSD = part.Get("cost").Float()
		if s.use(usage); part.Get("reason").Str == "stop" {
			s.finish()
		} else if reason := part.Get("reason").Str; reason != "tool-calls" {
			s.complaint = "the model stopped for the reason " + strconv.Quote(reason)
		}
	case "error":
		failure := event.Get("error")
		s.fail(strings.TrimSpace(failure.Get("data.statusCode").String() + " " + cmp.Or(failure.Get("data.message").Str, failure.Get("name").Str, failure.String())))
	}
}
