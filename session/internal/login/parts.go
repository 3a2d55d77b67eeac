package login

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"
)

// parts are the logins in one file that come and go apart, each in canonical form:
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

// put reports whether it took login. It takes no remnant of the one that it has, and no more than a file may hold.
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

func hasSecret(login string) bool { return len(secrets(decode(login))) > 0 }
