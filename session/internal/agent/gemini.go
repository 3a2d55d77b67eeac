package agent

import (
	"bytes"
	"cmp"
	"fmt"
	"path"

	"github.com/tailscale/hujson"
	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/login"
)

var gemini = Adapter{
	Name: "gemini", Package: "@google/gemini-cli",
	// Google's library would take other fields here for a program that supplies the token.
	Logins: []login.File{
		{Path: ".gemini/oauth_creds.json", Moved: login.Move{Variable: geminiHome, Path: ".gemini/oauth_creds.json"},
			Fields: login.Plain("access_token refresh_token id_token token_type scope expiry_date"), Describe: geminiLogin},
		{Path: ".gemini/google_accounts.json", Moved: login.Move{Variable: geminiHome, Path: ".gemini/google_accounts.json"},
			Fields: login.Plain("active old")},
	},
	Credentials: []string{".gemini/oauth_creds.json"},
	Risky:       below(".gemini", "hooks", "commands"),
	Setup:       geminiSetup,
	LoginHint:   "choose to sign in with Google, and type /quit afterwards",

	unattended:  []string{"--output-format", "stream-json", "--approval-mode", "yolo", "--skip-trust"},
	interactive: []string{"--approval-mode", "yolo", "--skip-trust"},
	login:       []string{"--skip-trust"},
	modelFlag:   "--model", resumeFlag: "--resume",
	attach: attachToGemini, additions: geminiAdditions,
	choose:        chooseGemini,
	typed:         typedGemini,
	providers:     only(google),
	subscriptions: []provider{codeAssist},
	env:           geminiEnv,
	point:         pointGemini,
	// It exits with the low byte of an HTTP status.
	exits: map[int]string{
		401 % 256: "401", 429 % 256: "429", 500 % 256: "500", 502 % 256: "502", 503 % 256: "503", 504 % 256: "504", 529 % 256: "529",
	},
	read: readGemini, readLog: readGeminiLog, transcriptUsage: geminiUsage,

	state: []string{".gemini"},
	move:  moveGemini,
}

// codeAssist is where it sends a subscription's requests.
var codeAssist = provider{
	name: "code-assist", service: "code-assist", address: "CODE_ASSIST_ENDPOINT", url: "https://cloudcode-pa.googleapis.com", listed: true,
}

// Google renews a token only for the client's secret. That is a constant in Gemini CLI's program, and not berth's to ship.
var geminiIssuer = &login.Issuer{
	URL:    "https://oauth2.googleapis.com/token",
	Params: map[string]string{"client_id": "681255809395-oo8ft2oprdrnp9e3aqf6av3hmdib135j.apps.googleusercontent.com"},
	SecretCommand: []string{"sh", "-c", `program=$(readlink -f "$(command -v gemini)") &&
		grep -h -m 1 'OAUTH_CLIENT_SECRET = "' "${program%/*}"/*.js | sed -n '1s/.*"\(.*\)".*/\1/p' | grep .`},
}

func geminiLogin(string, gjson.Result) login.Credential {
	return login.Credential{
		Handling: login.Held, Target: login.Target{Provider: codeAssist.name, Subscription: true}, Issuer: geminiIssuer,
		Token: "access_token", Refresh: "refresh_token", Identity: "id_token", Expires: "expiry_date",
		StandIn: func(placeholder string) map[string]any { return map[string]any{"access_token": placeholder} },
	}
}

// It keeps the choice of a login in its settings, and berth leaves that out of their copy.
// It has Google check a token from its file, but not one from this variable.
func geminiEnv(has protocol.Env, logins login.Status) protocol.Env {
	env := protocol.Env{"NO_BROWSER=true"}
	if logins.LoggedIn && has.Get("GEMINI_API_KEY") == "" && has.Get(geminiVertexSwitch) != "true" {
		env = append(env, "GOOGLE_GENAI_USE_GCA=true")
		for _, loan := range logins.Loans {
			env = append(env, "GOOGLE_CLOUD_ACCESS_TOKEN="+loan.Placeholder)
		}
	}
	return env
}

const geminiAuth, geminiAuthReference = "BERTH_GEMINI_AUTH", "${BERTH_GEMINI_AUTH:-}"

// With a base URL in its environment, it no longer concludes from a key that it should use one, and only
// its settings can say so. There they name a variable, so that a later start with a login is not affected.
func pointGemini(_ Agent, at Place, _ []provider) BrokerSetup {
	name := path.Join(cmp.Or(at.Env.Get(geminiHome), guest.Home), ".gemini/settings.json")
	setup := BrokerSetup{Env: protocol.Env{geminiAuth + "=" + cmp.Or(at.Env.Get(geminiAuth), "gemini-api-key")}}
	settings, err := hujson.Parse([]byte(cmp.Or(string(bytes.TrimSpace(at.Read(name))), "{}")))
	if err != nil || settings.Find("/security/auth/selectedType") != nil {
		return setup // it reports broken settings itself
	}
	for _, step := range [][2]string{{"/security", "{}"}, {"/security/auth", "{}"},
		{"/security/auth/selectedType", `"` + geminiAuthReference + `"`}} {
		if settings.Find(step[0]) == nil &&
			settings.Patch(fmt.Appendf(nil, `[{"op": "add", "path": %q, "value": %s}]`, step[0], step[1])) != nil {
			return setup
		}
	}
	setup.Files = map[string]string{name: settings.String() + "\n"}
	return setup
}

// attachToGemini names the directories, since its tools read nothing outside those that it was given.
func attachToGemini(prompt string, images []string) (args []string, input string) {
	args = []string{"--include-directories=" + AttachmentsDir}
	if len(images) == 0 {
		return args, prompt
	}
	return append(args, "--include-directories="+path.Dir(path.Dir(images[0]))), "/" + geminiImages + " " + prompt
}

func readGemini(s *Stream, event gjson.Result) {
	switch event.Get("type").Str {
	case "init":
		s.setConversation(event.Get("session_id").Str)
	case "message":
		if event.Get("role").Str == "assistant" {
			s.say(event.Get("content").Str)
		}
	case "tool_use":
		s.call(event.Get("tool_id").Str, event.Get("tool_name").Str, event.Get("parameters"))
	case "tool_result":
		// It does not tell a command's exit code, and calls any a success.
		text := cmp.Or(event.Get("output").Str, event.Get("error.message").Str)
		s.result(event.Get("tool_id").Str, toolResult{text: text, failed: event.Get("status").Str != "success"})
	case "error":
		s.log(event.Get("message").Str)
	case "result":
		s.use(withoutCached(readUsage(event.Get("stats"), "input_tokens", "output_tokens", "cached", "")))
		if event.Get("status").Str == "success" {
			s.finish()
		} else {
			s.fail(event.Get("error.message").Str)
		}
	}
}

var (
	geminiRetry = lazy.Regexp(`^Attempt \d+ failed.*\. Retrying (with backoff|after \d+ms)`)
	// stackLine matches what follows the first line of an error that Node prints.
	stackLine = lazy.Regexp(`^( {2,}\S|}$)`)
)

// readGeminiLog finds its retries, which it reports only on stderr, each with a stack trace.
func readGeminiLog(s *Stream, line []byte) bool {
	if geminiRetry().Match(line) {
		s.retry(string(line))
		return true
	}
	return s.lastError != "" && stackLine().Match(line)
}
