package agentconfig

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/redact"
)

var (
	// variableTables are the objects in which settings give variables, and headerTables those that go with a request.
	variableTables = []string{"env", "environment", "set"}
	headerTables   = []string{"headers", "http_headers", "query_params"}
	// commandKeys hold what an agent runs: hooks, status lines, notifiers and servers.
	commandKeys = []string{"command", "args", "notify"}

	// networkVariable matches those that the sandbox has of its own, and whose values on the host would cut the agent off.
	networkVariable = lazy.Regexp(`(?i)^((https?|all|no)_proxy|NODE_EXTRA_CA_CERTS|SSL_CERT_(FILE|DIR)|HOME|TMPDIR)$`)
	// harmlessValue matches a number, a switch, a level, a media type, a path and an address.
	harmlessValue = lazy.Regexp(`^([\d.]{0,9}|(?i:true|false|yes|no|on|off|auto|none|trace|debug|info|warn(ing)?|error|low|medium|high|` +
		`test|development|production|localhost|stdio|utf-?8)|(application|text)/[a-z-]+|(~|\.\.?)?/[\w./@ -]*|https?://[^\s?#]+)$`)
	// harmlessName matches the variables whose values are names or choices.
	harmlessName = lazy.Regexp(`^(CLAUDE_CODE|DISABLE|NODE)_|(^|_)(MODEL|REGION|LOCATION|PROJECT|RESOURCE)(_|$)|` +
		`(?i)(^|[_-])(version|mode|level|format|exporter|protocol|host|lang|tz|editor|pager)$`)
	// pathWord matches the beginning of a path in a command.
	pathWord = lazy.Regexp(`(?:^|[\s"'=])((?:~|\$HOME|\$\{HOME\}|\$\{?CLAUDE_CONFIG_DIR\}?|\$\{?CLAUDE_PROJECT_DIR\}?"?)?/[^\s"';|&)]+)`)
	// fileSetting matches a file that opencode puts in the place of a setting.
	fileSetting = lazy.Regexp(`\{file:([^}]+)\}`)
)

// cleaner makes the copy of one file of settings: without secrets, and with the paths that files have inside.
type cleaner struct {
	*gatherer
	at location
	// onlySecrets is for a file that comes with a plugin or a skill, whose author must not choose more files to copy.
	onlySecrets bool
	// secrets has the name of each setting that has lost one.
	secrets []string
}

func matches(pattern string, keys []string) bool {
	return slices.EqualFunc(strings.Split(pattern, "."), keys, func(part, key string) bool { return part == "*" || part == key })
}

func matchesAny(patterns, keys []string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return matches(pattern, keys) })
}

func (c *cleaner) cleanFile(settings *object) ([]byte, error) {
	return c.cleanSettings(settings).format(c.at.inside)
}

// cleanSettings reports the secrets that it takes out.
func (c *cleaner) cleanSettings(settings *object) *object {
	clean := c.cleanObject(nil, settings)
	for _, name := range c.secrets {
		c.leaveOut(name+" in "+c.displayName(c.at.host), "it may be a secret", fmt.Sprintf(variableHint, c.result.agent))
	}
	return clean
}

func (c *cleaner) cleanObject(keys []string, table *object) *object {
	clean := newObject()
	for _, name := range table.names {
		if value, keep := c.clean(append(slices.Clip(keys), name), table.values[name]); keep {
			clean.set(c.translate(name), value)
		}
	}
	return clean
}

// clean takes the keys that lead to a value. The items of a list have those of the list.
func (c *cleaner) clean(keys []string, value any) (_ any, keep bool) {
	for _, pattern := range slices.Sorted(maps.Keys(c.setup.Omitted)) {
		if why := c.setup.Omitted[pattern]; matches(pattern, keys) {
			if why != "" {
				c.leaveOut(strings.Join(keys, ".")+" in "+c.displayName(c.at.host), why, "")
			}
			return nil, false
		}
	}
	switch value := value.(type) {
	case *object:
		return c.cleanObject(keys, value), true
	case []any:
		return c.cleanList(keys, value), true
	case string:
		return c.cleanText(keys, value)
	}
	// A variable's value may be a number, as a PIN is.
	return value, !isIn(variableTables, keys) || !redact.IsSecretSetting(keys[len(keys)-1], fmt.Sprint(value)) || c.dropSecret(keys)
}

func isIn(tables, keys []string) bool {
	return len(keys) > 1 && slices.Contains(tables, keys[len(keys)-2])
}

// dropSecret notes that a setting is left out. It returns false, for its caller to pass on as keep.
func (c *cleaner) dropSecret(keys []string) bool {
	c.secrets = append(c.secrets, strings.Join(keys, "."))
	return false
}

func (c *cleaner) cleanList(keys []string, items []any) []any {
	words := make([]string, len(items))
	for i, item := range items {
		words[i], _ = item.(string)
	}
	hidden, clean := redact.Arguments(words, c.knownSecrets), []any{}
	for i, item := range items {
		if hidden[i] != words[i] {
			item = hidden[i]
			c.dropSecret(keys)
		}
		if item, keep := c.clean(keys, item); keep {
			clean = append(clean, item)
		}
	}
	return clean
}

func (c *cleaner) cleanText(keys []string, text string) (_ string, keep bool) {
	name := keys[len(keys)-1]
	isVariable, isHeader := isIn(variableTables, keys), isIn(headerTables, keys)
	isAddress := strings.HasSuffix(strings.ToLower(strings.ReplaceAll(name, "_", "")), "baseurl")
	isStrict := (isVariable || isHeader || slices.Contains(c.setup.Servers, keys[0])) && !isAddress
	// These map the name of a header to that of a variable.
	namesVariable := isIn([]string{"env_http_headers"}, keys)
	isFile := fileSetting().MatchString(text)
	switch {
	case isVariable && networkVariable().MatchString(name):
		return "", false
	case isFile && (isStrict || redact.NamesSecret(name)):
		return "", c.dropSecret(keys)
	case isFile && !c.onlySecrets:
		return c.followFileSettings(text)
	case redact.IsReference(text) || namesVariable:
		return text, true
	// A short "key" is one of the keyboard's.
	case redact.IsSecretSetting(name, text) && (name != "key" || isStrict || len(text) > len("ctrl+shift+tab")):
		return "", c.dropSecret(keys)
	// What cannot be told from a secret is taken for one.
	case (isVariable || isHeader) && !harmlessValue().MatchString(text) && !harmlessName().MatchString(name):
		return "", c.dropSecret(keys)
	}
	clean := redact.Literals(text, c.knownSecrets)
	if isStrict && !filepath.IsAbs(text) && !strings.Contains(name, "MODEL") {
		clean = redact.Strictly(text, c.knownSecrets)
	}
	// Hooks and rules of permission are command lines.
	clean = strings.Join(redact.Arguments(strings.Split(clean, " "), nil), " ")
	if clean != text {
		c.dropSecret(keys)
		if isVariable || isHeader {
			return "", false
		}
	}
	if c.onlySecrets {
		return clean, true
	}
	if matchesAny(c.setup.Paths, keys) {
		return c.followPath(clean), true
	}
	if slices.Contains(commandKeys, name) {
		clean = c.followScripts(clean)
	}
	return c.translate(clean), true
}
