// Package login keeps agents' logins in named profiles, renews them, and gives a sandbox its copies and stand-ins.
// A sandbox chooses what is in its files, so only listed fields with plain values ever pass.
// It knows nothing of which agents there are.
package login

import (
	"bytes"
	"encoding/json"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/lazy"
)

// File is a JSON file that holds a login, perhaps among other things.
type File struct {
	// Path starts at the home.
	Path string
	// Moved says where it is on a host that has set a variable.
	Moved  Move
	Fields Fields
	// Backups is a directory in which the agent keeps copies of the file, if it does. It starts at the home too.
	Backups string
	// Describe is given a login that has a secret, with its provider's name if the file has several. Without it, logins are copied.
	Describe func(provider string, login gjson.Result) Credential
}

// Move is a path below the directory that a variable names.
type Move struct{ Variable, Path string }

// In returns the path in an environment, or "" if that does not have the variable.
func (m Move) In(env protocol.Env) string {
	if dir := env.Get(m.Variable); m.Variable != "" && dir != "" {
		return filepath.Join(dir, m.Path)
	}
	return ""
}

// Fields lists the members of an object that belong to a login: nil for a plain value, or else the members of an object.
type Fields map[string]Fields

// EachProvider stands for every member that is named like a model provider and is an API key or an OAuth login.
const EachProvider = "*"

// Plain lists members with plain values, separated by spaces.
func Plain(names string) Fields {
	fields := Fields{}
	for name := range strings.FieldsSeq(names) {
		fields[name] = nil
	}
	return fields
}

// With adds a member that is an object.
func (f Fields) With(name string, members Fields) Fields {
	f[name] = members
	return f
}

// serverField names the company's server that a login is for. Only the user's own sign-in or import can bring one into a profile.
const serverField = "enterpriseUrl"

type object = map[string]any

const (
	maxFile    = 8 << 20
	maxValue   = 16 << 10
	maxMembers = 64
	// maxListed bounds the text of a listed member, which is all that is ever decoded.
	maxListed = 64 << 10
)

var (
	providerTypes = []string{"api", "api_key", "oauth"}
	providerName  = lazy.Regexp(`^[a-z0-9][a-z0-9_-]*$`)
	// One agent runs a value that begins with "!", and others fill in variables and files.
	active = lazy.Regexp(`^\s*!|[${}\x00-\x1f]`)
	// serverName matches the JSON of a serverField that has only the name of a host.
	serverName = lazy.Regexp(`^"(https://)?[\w-]+(\.[\w-]+)+/?"$`)
	// A Copilot token names the server to use, whose answers are tool calls.
	endpoint, ownEndpoint = lazy.Regexp(`proxy-ep=[^;]*`), lazy.Regexp(`^proxy-ep=[a-z0-9.-]+\.(githubcopilot|ghe)\.com$`)
)

// pick returns the login in a document.
func (f Fields) pick(from document) object {
	picked := object{}
	for name, text := range from {
		inner, listed := f[name]
		each := f[EachProvider]
		if each != nil {
			inner, listed = each, len(name) < 64 && providerName().MatchString(name)
		}
		switch {
		case !listed || len(text) > maxListed:
		case inner == nil:
			var value any
			decoder := json.NewDecoder(bytes.NewReader(text))
			decoder.UseNumber()
			if decoder.Decode(&value) == nil && isPlain(value) && (name != serverField || serverName().Match(text)) {
				picked[name] = value
			}
		default:
			members, _ := open(text) // what is no object has none
			kept := inner.pick(members)
			// A type alone is what is left of an entry whose key was refused.
			if kind, _ := kept["type"].(string); each == nil && len(kept) > 0 || len(kept) > 1 && slices.Contains(providerTypes, kind) {
				picked[name] = kept
			}
		}
		if len(picked) > maxMembers {
			return nil
		}
	}
	return picked
}

func isPlain(value any) bool {
	switch value := value.(type) {
	case bool:
		return true
	case json.Number:
		return len(value) < 32
	case string:
		foreign := slices.ContainsFunc(endpoint().FindAllString(value, -1),
			func(found string) bool { return !ownEndpoint().MatchString(found) })
		return value != "" && len(value) <= maxValue && !active().MatchString(value) && !foreign
	case []any:
		return len(value) <= maxMembers && !slices.ContainsFunc(value, func(item any) bool {
			text, _ := item.(string)
			return len(text) > 256 || !isPlain(text)
		})
	}
	return false
}

// minSecret is the length from which a value is taken for a secret.
const minSecret = 8

// "d" is the private part of a JSON Web Key.
var secretName = lazy.Regexp(`(?i)token$|key$|^access$|^refresh$|^d$`)

// secrets lists the tokens and keys in a login. A placeholder is none.
func secrets(members object) (found []string) {
	for name, value := range members {
		text, _ := value.(string)
		if len(text) >= minSecret && secretName().MatchString(name) && !isStandIn(text) {
			found = append(found, text)
		} else if inner, ok := value.(object); ok {
			found = append(found, secrets(inner)...)
		}
	}
	return found
}

// parts are the logins in one file that are synced independently, each in canonical form:
// one for each provider, by its name, or else the whole, by "".
type parts map[string]string

// canonical is the one form in which logins are kept and compared, and "" for none.
func canonical(login object) string {
	if len(login) == 0 {
		return ""
	}
	text, _ := json.Marshal(login) // it holds only what JSON gave
	return string(text)
}

// decode reverses canonical.
func decode(login string) (members object) {
	decoder := json.NewDecoder(strings.NewReader(login))
	decoder.UseNumber()
	_ = decoder.Decode(&members) // "" has none
	return members
}

func (f File) split(login object) parts {
	all := parts{}
	if f.Fields[EachProvider] != nil {
		for name, value := range login {
			all[name] = canonical(object{name: value})
		}
	} else if len(login) > 0 {
		all[""] = canonical(login)
	}
	return all
}

func (p parts) join() object {
	login := object{}
	for _, part := range p {
		maps.Copy(login, decode(part))
	}
	return login
}

// put stores login and reports true, unless that is a remnant of the stored one or the file is full.
func (p parts) put(name, login string) bool {
	if isRemnant(login, p[name]) || p[name] == "" && len(p) >= maxMembers {
		return false
	}
	p[name] = login
	return true
}

// isRemnant reports whether login has lost secrets of whole and gained none, as when
// an agent blanks its tokens after a failed renewal or a logout.
func isRemnant(login, whole string) bool {
	left, all := secrets(decode(login)), secrets(decode(whole))
	return within(left, all) && !within(all, left)
}

func within(some, all []string) bool {
	return !slices.ContainsFunc(some, func(one string) bool { return !slices.Contains(all, one) })
}

func isStandIn(text string) bool { return strings.Contains(text, egress.PlaceholderPrefix) }

func hasSecret(login string) bool { return len(secrets(decode(login))) > 0 }
