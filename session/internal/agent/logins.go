package agent

import (
	"encoding/base64"
	"encoding/json"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/session/internal/login"
)

// A token is renewed under the public id of the client that it was issued to.
const anthropicClient = "9d1c250a-e61b-44d9-88ed-5944d1962f5e"

var (
	chatGPTIssuer = issuer("https://auth.openai.com/oauth/token", "app_EMoamEEZ73f0CkXaXp7hrann")
	xAIIssuer     = issuer("https://auth.x.ai/oauth2/token", "b1a00492-073a-47ea-816f-4c329264a828")
)

func issuer(url, client string) *login.Issuer {
	return &login.Issuer{URL: url, Params: map[string]string{"client_id": client}}
}

func anthropicIssuer(client string) *login.Issuer {
	i := issuer("https://platform.claude.com/v1/oauth/token", client)
	i.JSON = true
	return i
}

// never is when a stand-in expires, so that no agent tries to renew one.
var never = time.Date(2100, time.January, 1, 0, 0, 0, 0, time.UTC)

// withFields adds to a stand-in those fields of the real login that are named, with spaces between them.
func withFields(stored gjson.Result, names string, standIn map[string]any) map[string]any {
	for name := range strings.FieldsSeq(names) {
		if value := stored.Get(name); value.Exists() {
			standIn[name] = value.Value()
		}
	}
	return standIn
}

// standInJWT has the account of one of OpenAI's tokens, and the placeholder for a signature.
func standInJWT(token, placeholder string) string {
	const header = "eyJhbGciOiJub25lIn0" // {"alg":"none"}
	account := withFields(login.Claims(token).Get(`https://api\.openai\.com/auth`), "chatgpt_account_id", map[string]any{})
	claims, _ := json.Marshal(map[string]any{"https://api.openai.com/auth": account}) // they came from JSON
	return header + "." + base64.StdEncoding.EncodeToString(claims) + "." + placeholder
}

// providerLogin describes an entry in the login file of opencode or pi. p is the zero provider if the agent's catalog lacks the name.
func providerLogin(p provider, name string, stored gjson.Result) login.Credential {
	entry := stored.Get(name)
	credential := login.Credential{Handling: login.Held, Target: login.Target{Provider: name}, Token: name + ".key"}
	credential.StandIn = func(placeholder string) map[string]any {
		return map[string]any{name: withFields(entry, "type", map[string]any{"key": placeholder})}
	}
	if entry.Get("type").Str == "oauth" {
		credential.Subscription = true
		credential.Token, credential.Refresh, credential.Expires = name+".access", name+".refresh", name+".expires"
		credential.StandIn = func(placeholder string) map[string]any {
			return map[string]any{name: withFields(entry, "type accountId",
				map[string]any{"access": placeholder, "refresh": placeholder, "expires": never.UnixMilli()})}
		}
	}
	// Copilot's API is on a host beside that of a company's GitHub.
	if server := entry.Get("enterpriseUrl").Str; server != "" {
		for _, host := range hostOf("https://" + strings.TrimPrefix(server, "https://")) {
			credential.Hosts = []string{host, "api." + host, "copilot-api." + host}
		}
	}
	// An address that depends on the user's account is not in the login.
	if p.at(nil).url == "" {
		credential.Handling = login.Withheld
	}
	return credential
}
