package login

import (
	"encoding/base64"
	"maps"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

// Handling says what a sandbox gets of a login.
type Handling int

const (
	// Copied logins enter as they are, because the agent sends their tokens to a fixed address.
	Copied Handling = iota
	// Held logins stay on the host. The sandbox gets a stand-in with a placeholder.
	Held
	// Withheld logins are keys that the host cannot add to a request. The sandbox gets nothing.
	Withheld
)

// Target says where a login's token is sent.
type Target struct {
	// Provider names the API, in the agent's own terms.
	Provider     string
	Subscription bool
	// Headers go with the token, where the agent does not know to send them.
	Headers map[string]string
}

// Equal reports whether a grant for one target serves the other.
func (t Target) Equal(other Target) bool {
	return t.Provider == other.Provider && t.Subscription == other.Subscription && maps.Equal(t.Headers, other.Headers)
}

// Credential describes the secrets in one login.
type Credential struct {
	Handling Handling
	Target
	// Token, Refresh, Identity and Expires are dotted paths to the key or access token, the refresh token, the ID token,
	// and the time of expiry in milliseconds. Each may be "".
	Token, Refresh, Identity, Expires string
	// Hosts are where the agent sends it, if the login itself says so.
	Hosts []string
	// Issuer renews it, and is nil if berth knows of none.
	Issuer *Issuer
	// StandIn returns the login that a sandbox gets for one that is held.
	StandIn func(placeholder string) map[string]any
}

// describe takes a login in canonical form.
func (f File) describe(part, login string) Credential {
	if f.Describe == nil || !hasSecret(login) {
		return Credential{}
	}
	return f.Describe(part, gjson.Parse(login))
}

// at returns the text at a dotted path, or "".
func at(login, path string) string {
	if path == "" {
		return ""
	}
	return gjson.Get(login, path).Str
}

// setAt sets the value at a dotted path whose objects exist. It does nothing for an empty path.
func setAt(members object, path string, value any) {
	name, rest, nested := strings.Cut(path, ".")
	if inner, ok := members[name].(object); nested && ok {
		inner = maps.Clone(inner)
		setAt(inner, rest, value)
		members[name] = inner
	} else if !nested && name != "" {
		members[name] = value
	}
}

// Claims returns the payload of a JSON Web Token, unverified. Any other token has no claims.
func Claims(token string) gjson.Result {
	pieces := strings.Split(token, ".")
	if len(pieces) != 3 {
		return gjson.Result{}
	}
	payload, _ := base64.RawURLEncoding.DecodeString(strings.TrimRight(pieces[1], "=")) // what is damaged has none
	return gjson.ParseBytes(payload)
}

// account returns whom an access token claims to be for, or "". One ChatGPT user can be in several workspaces.
func account(token string) string {
	claims := Claims(token)
	if claims.Get("sub").Str == "" {
		return ""
	}
	return strings.Join([]string{
		claims.Get("iss").Raw, claims.Get("sub").Raw, claims.Get(`https://api\.openai\.com/auth.chatgpt_account_id`).Raw,
	}, " ")
}

// expiresWithin is false for a token whose life is unknown.
func (c Credential) expiresWithin(login string, margin time.Duration) bool {
	end := Claims(at(login, c.Token)).Get("exp").Int() * 1000
	if written := gjson.Get(login, c.Expires); c.Expires != "" && written.Exists() {
		end = max(1, written.Int())
	}
	return end != 0 && time.Now().Add(margin).UnixMilli() >= end
}
