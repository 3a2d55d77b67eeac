package toolconfig

import (
	"cmp"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/redact"
)

const (
	// A sandbox has a proxy of its own. A registry may well have the word in its name, as GOPROXY and rsproxy do.
	proxyKey = `(?i)(^|[._:-])(https?|no)?proxy"?$|^proxy_servers\.|https?\.(proxy|nonProxy)[a-z]+$`
	// A sandbox cannot ask the user's key ring.
	helperKey = `(?i)(provider|helper)s?$`
	// authorityKey names a file of certificates to trust.
	authorityKey = `(?i)(ca.?file(path)?|cainfo|^cert|_cert|ssl_verify)$`
	// A path under one of these keys is where the manager writes, so it cannot be one of the host's.
	destinationKey = `(?i)prefix|cache|store|global|config|home|install|target|bin.?dir`
	// A path under one of these keys is where packages come from. Without it the manager would ask a public registry.
	sourceKey = `(?i)(url|index(es)?|links|registry|directory|mirrors?|channels?|goproxy|sources?)"?$`
	// The name of a user can be half of a token.
	userKey = `(?i)(user|username|login)$`
	// hostPath matches a value that has an absolute path in it, alone or as an option's.
	hostPath = `(^|[\s="']|^file:/*)(/[^/]|~/|~$)`
)

// carry returns what a sandbox gets of a setting, or nil. A project's own may name no variable of the user's, except for a secret.
func (r *reader) carry(m toolchain.Manager, file toolchain.File, s setting, inProject bool) any {
	if !isKept(file, s) || matches(proxyKey, s.path()) || slices.ContainsFunc(s.keys, keyHoldsSecret) {
		return nil
	}
	text, isText := s.value.(string)
	isSecret := isSecret(m, s)
	switch {
	case matches(helperKey, s.key()):
		// Cargo sends no token to a private registry without this one.
		if text != "cargo:token" {
			return nil
		}
	case isSecret:
		return r.withhold(m, file, s, inProject)
	case !isText:
	case inProject && reference().MatchString(text):
		return nil
	case matches(hostPath, r.expand(file, text)) && !file.HostTools && !isSource(s):
		return r.carryPath(s, r.expand(file, text), inProject)
	default:
		clean := anyAddress().ReplaceAllStringFunc(r.expand(file, text), r.withoutSecrets)
		if isSource(s) {
			clean = r.noteDirectories(m, clean)
		}
		if redact.HoldsSecret(strings.ReplaceAll(clean, egress.PlaceholderPrefix, "")) || r.hasSecretVariable(text, clean) {
			return nil
		}
		return clean
	}
	return s.value
}

// hasSecretVariable reports whether a setting, as written, names a variable with a secret whose value is still in its clean form.
func (r *reader) hasSecretVariable(written, clean string) bool {
	return slices.ContainsFunc(reference().FindAllStringSubmatch(written, -1), func(found []string) bool {
		name := found[1] + found[3]
		return redact.NamesSecret(name) && r.Host.Env.Get(name) != "" && strings.Contains(clean, r.Host.Env.Get(name))
	})
}

// isKept also leaves out the mirror that each Maven brings along, which is no setting of the user's.
func isKept(file toolchain.File, s setting) bool {
	isBuiltIn := s.id == "maven-default-http-blocker" && s.siblings["blocked"] == "true"
	return !isBuiltIn && (file.Keep == "" || matches(file.Keep, s.path()))
}

func isSecret(m toolchain.Manager, s setting) bool {
	text, isText := s.value.(string)
	name := s.key()[strings.LastIndex(s.key(), ":")+1:]
	_, isSwitch := s.value.(bool)
	_, isEmptyList := s.value.([]any)
	switch {
	case isSwitch || isEmptyList || isText && slices.Contains([]string{"", "true", "false"}, unquote(text)):
		return false
	case matches(`^(?i)(sparse\+)?https?://`, unquote(text)):
		return false
	case matches(m.Public, s.path()) || matches(authorityKey, name) && matches(hostPath, text):
		return false
	}
	return matches(m.Secret, s.path()) || matches(m.SecretPair, s.path()+"="+text) || matches(userKey, name) || redact.NamesSecret(name)
}

func isSource(s setting) bool {
	return matches(sourceKey, s.key()) && !matches(destinationKey, s.key())
}

// localSource matches a directory of packages in a setting, which may list several sources.
var localSource = lazy.Regexp(`(^|[\s"',|])(file:(?://)?)?((?:/[^/]|~/)[^\s"',|]*)`)

// noteDirectories notes the directories of packages that a setting names. It returns the setting with the user's home spelled out,
// since the sandbox has another.
func (r *reader) noteDirectories(m toolchain.Manager, text string) string {
	return localSource().ReplaceAllStringFunc(text, func(written string) string {
		found := localSource().FindStringSubmatch(written)
		if rest, inHome := strings.CutPrefix(found[3], "~/"); inHome {
			found[3] = filepath.Join(r.Host.Env.Get("HOME"), rest)
		}
		dir := found[3]
		if unescaped, err := url.PathUnescape(dir); err == nil && found[2] != "" {
			dir = unescaped
		}
		r.Directories = append(r.Directories, Directory{Path: filepath.Clean(dir), Manager: m.Name})
		return found[1] + found[2] + found[3]
	})
}

// carryPath keeps a path only if the sandbox has that part of the host's system.
func (r *reader) carryPath(s setting, text string, inProject bool) any {
	path := toolchain.Locate(unquote(text), r.Host.Env)
	if matches(authorityKey, s.key()) {
		if path != "" && !inProject && !slices.Contains(egress.SystemBundles, path) && r.Host.Trusts(path) {
			r.Certificates = append(r.Certificates, path)
		}
		return nil
	}
	if r.HostTools && filepath.IsAbs(path) && backends.WithinAny(path, toolchain.SystemDirs()) && !matches(destinationKey, s.key()) {
		return text
	}
	return nil
}

func unquote(text string) string { return strings.Trim(text, `"'`) }

// reference matches the ways in which the managers name a variable: ${NAME}, with a default or a "?", Maven's ${env.NAME},
// and Bun's whole value of $NAME.
var reference = lazy.Regexp(`\$\{(?:env\.)?(\w+)(?:\?|:?-([^}]*))?\}|^\$(\w+)$`)

// expand gives the variables in a file's text their values. A variable's own value names none.
func (r *reader) expand(file toolchain.File, text string) string {
	if file.Path == "" {
		return text
	}
	return reference().ReplaceAllStringFunc(text, func(written string) string {
		found := reference().FindStringSubmatch(written)
		// For any manager but Bun, that is a password which begins with a dollar sign.
		if found[3] != "" && file.Path != ".bunfig.toml" {
			return written
		}
		r.variables = append(r.variables, found[1]+found[3])
		return cmp.Or(r.Host.Env.Get(found[1]+found[3]), found[2])
	})
}

// defineReferenced gives the variable that a project's file has for a secret a value inside, since most managers stop without one.
func (r *reader) defineReferenced(text, value string) {
	for _, found := range reference().FindAllStringSubmatch(text, -1) {
		if name := found[1] + found[3]; redact.NamesSecret(name) || matches(userKey, name) {
			r.Env = r.Env.With(name + "=" + cmp.Or(value, r.Env.Get(name)))
		}
	}
}
