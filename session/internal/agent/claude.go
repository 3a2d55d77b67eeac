package agent

import (
	"bytes"
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/login"
)

var claude = Adapter{
	Name: "claude", Package: "@anthropic-ai/claude-code",
	Logins: []login.File{
		{Path: ".claude/.credentials.json", Moved: login.Move{Variable: "CLAUDE_CONFIG_DIR", Path: ".credentials.json"},
			Fields: login.Fields{
				"claudeAiOauth": login.Plain("accessToken refreshToken expiresAt refreshTokenExpiresAt " +
					"scopes subscriptionType rateLimitTier clientId"),
			}, Describe: claudeSubscription},
		// The rest of this file names commands to run.
		{Path: ".claude.json", Moved: login.Move{Variable: "CLAUDE_CONFIG_DIR", Path: ".claude.json"}, Fields: login.Fields{
			"primaryApiKey": nil, "oauthAccount": login.Plain("accountUuid emailAddress organizationUuid"),
		}, Backups: ".claude/backups", Describe: claudeKey},
	},
	Credentials: []string{".claude/.credentials.json"},
	Risky:       below(".claude", "hooks", "skills", "agents", "commands"),
	Setup:       claudeSetup,
	Seed:        map[string]func(Place, []byte) map[string]any{".claude.json": seedClaude},

	unattended:  []string{"-p", "--output-format", "stream-json", "--verbose", "--dangerously-skip-permissions"},
	interactive: []string{"--dangerously-skip-permissions", "--plugin-dir=" + claudePlugin},
	login:       []string{"auth", "login"},
	modelFlag:   "--model", resumeFlag: "--resume", effort: flag("--effort"),
	attach: attachToClaude, additions: claudeAdditions,
	choose:    chooseClaude,
	typed:     typedClaude,
	providers: only(anthropic.withKeys("CLAUDE_CODE_OAUTH_TOKEN")),
	// It refuses to skip permissions as root, which the user is in a container of root's.
	env:     func(protocol.Env, login.Status) protocol.Env { return protocol.Env{"IS_SANDBOX=1"} },
	options: claudeOptions,
	read:    readClaude,

	state: []string{".claude", ".claude.json", "/tmp/claude-*", "/tmp/cc-socks"},
	move:  moveClaude,
}

func claudeSubscription(_ string, stored gjson.Result) login.Credential {
	oauth := stored.Get("claudeAiOauth")
	return login.Credential{
		Handling: login.Held, Target: login.Target{Provider: anthropic.name, Subscription: true},
		Token: "claudeAiOauth.accessToken", Refresh: "claudeAiOauth.refreshToken", Expires: "claudeAiOauth.expiresAt",
		Issuer: anthropicIssuer(cmp.Or(oauth.Get("clientId").Str, anthropicClient)),
		// With no refresh token and only this scope, it sends the token nowhere but to its base URL.
		StandIn: func(placeholder string) map[string]any {
			return map[string]any{"claudeAiOauth": withFields(oauth, "subscriptionType rateLimitTier",
				map[string]any{"accessToken": placeholder, "scopes": []string{"user:inference"}})}
		},
	}
}

func claudeKey(_ string, stored gjson.Result) login.Credential {
	return login.Credential{
		Handling: login.Held, Target: login.Target{Provider: anthropic.name}, Token: "primaryApiKey",
		StandIn: func(placeholder string) map[string]any {
			return withFields(stored, "oauthAccount", map[string]any{"primaryApiKey": placeholder})
		},
	}
}

func attachToClaude(prompt string, images []string) (args []string, input string) {
	return nil, prompt + strings.Join(prefixed("@", images), " ")
}

// keySuffix is how much of an API key it remembers the user's answer by.
const keySuffix = 20

func seedClaude(at Place, current []byte) map[string]any {
	// Unless it is told that it may, it skips what a project's instructions import from outside the project.
	project := map[string]any{}
	if bytes.Contains(slices.Concat(at.Read("CLAUDE.md"), at.Read("CLAUDE.local.md"), at.Read(".claude/CLAUDE.md")), []byte("@")) {
		project["hasClaudeMdExternalIncludesApproved"] = true
	}
	fields := map[string]any{"projects": map[string]any{at.Dir: project}}
	if !at.Interface {
		return fields
	}
	project["hasTrustDialogAccepted"], fields["hasCompletedOnboarding"], fields["bypassPermissionsModeAccepted"] = true, true, true
	key := strings.TrimSpace(at.Env.Get("ANTHROPIC_API_KEY"))
	// The user may have turned the key off since.
	key = key[max(0, len(key)-keySuffix):]
	if key != "" && !strings.Contains(gjson.GetBytes(current, "customApiKeyResponses").Raw, `"`+key+`"`) {
		fields["customApiKeyResponses"] = map[string]any{"approved": []string{key}}
	}
	return fields
}

func readClaude(s *Stream, event gjson.Result) {
	switch event.Get("type").Str {
	case "system":
		s.setConversation(event.Get("session_id").Str)
		if event.Get("subtype").Str == "api_retry" {
			reason := strings.TrimSpace(event.Get("error_status").String() + " " + event.Get("error").String())
			// That is its word for a request that got no answer.
			if reason == "unknown" {
				reason = "connection error"
			}
			s.retry(reason)
		}
	case "assistant":
		// An error is dressed up as a message, and a subagent speaks to the agent, not for it.
		own := event.Get("error").Str == "" && event.Get("parent_tool_use_id").Str == ""
		s.unreported.report(event.Get("message.id").Str, readClaudeUsage(event.Get("message.usage")))
		// A list of the blocks could take forty times the size of the line.
		event.Get("message.content").ForEach(func(_, block gjson.Result) bool {
			if kind := block.Get("type").Str; kind == "tool_use" {
				s.call(block.Get("id").Str, block.Get("name").Str, block.Get("input"))
			} else if kind == "text" && own {
				s.sayAll(block.Get("text").Str)
			}
			return true
		})
	case "user":
		details := event.Get("tool_use_result")
		// A command that goes on in the background has no exit code yet, and claude takes some codes, such as grep's 1, for success.
		hasExited := !details.Get("backgroundTaskId").Exists() && !details.Get("returnCodeInterpretation").Exists() &&
			!details.Get("interrupted").Bool()
		event.Get("message.content").ForEach(func(_, block gjson.Result) bool {
			if block.Get("type").Str == "tool_result" {
				readClaudeResult(s, block, hasExited)
			}
			return true
		})
	case "rate_limit_event":
		if info := event.Get("rate_limit_info"); info.Get("status").Str == "rejected" && info.Get("resetsAt").Int() > 0 {
			s.resetsAt = time.Unix(info.Get("resetsAt").Int(), 0)
		}
	case "result":
		s.setConversation(event.Get("session_id").Str)
		s.unreported = messageUsage{}
		usage := readClaudeUsage(event.Get("usage"))
		usage.CostUSD = s.sinceResume(protocol.Usage{CostUSD: event.Get("total_cost_usd").Float()}).CostUSD
		text, subtype := event.Get("result").Str, cmp.Or(event.Get("subtype").Str, "success")
		if event.Get("is_error").Bool() || subtype != "success" {
			s.use(usage)
			s.fail(cmp.Or(text, event.Get("errors.0").String(), subtype))
			return
		}
		if !s.hasJustSaid(text) {
			s.sayAll(text)
		}
		s.use(usage)
		s.finish()
	}
}

func readClaudeUsage(counts gjson.Result) protocol.Usage {
	return readUsage(counts, "input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
}

var claudeExitCode = lazy.Regexp(`^Exit code (\d{1,3})(?:\n|$)`)

func readClaudeResult(s *Stream, block gjson.Result, hasExited bool) {
	id := block.Get("tool_use_id").Str
	result := toolResult{text: contentText(block.Get("content")), failed: block.Get("is_error").Bool()}
	switch found := claudeExitCode().FindStringSubmatch(result.text); {
	case s.toolOf(id) != "Bash":
	case result.failed && found != nil:
		result.text, result.exitCode = result.text[len(found[0]):], gjson.Parse(found[1])
	case !result.failed && hasExited:
		result.exitCode = gjson.Parse("0")
	}
	s.result(id, result)
}
