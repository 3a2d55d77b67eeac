package toolconfig

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/url"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/redact"
)

// address is a registry's, as a manager's settings have it.
type address struct {
	*url.URL
	manager string
	// name is what the settings call it, which is how most of them say whose a secret is.
	name      string
	inProject bool
	// file is the name that those settings have in a project.
	file string
}

// hostOf is written as in Request.Lent.
func hostOf(address *url.URL) string {
	return strings.ToLower(strings.TrimSuffix(strings.TrimSuffix(address.Host, ":443"), ":80"))
}

// CleanHosts gives each registry of the option its one spelling. It takes a whole address too.
func CleanHosts(texts []string) (hosts []string, err error) {
	for _, text := range texts {
		text = strings.TrimPrefix(strings.TrimSpace(text), "//")
		if !strings.Contains(text, "://") {
			text = "https://" + text
		}
		address, err := url.Parse(text)
		if err == nil {
			_, err = egress.TargetOf(address)
		}
		// The text is left out of the message, since it may hold a password.
		if err != nil || address.User != nil {
			return nil, protocol.Errorf(protocol.KindInvalidParams, "a registry's credential is lent for one host").
				WithHint("write HOST[:PORT], as in npm.example.com")
		}
		if !slices.Contains(hosts, hostOf(address)) {
			hosts = append(hosts, hostOf(address))
		}
	}
	return hosts, nil
}

// anyAddress ends at the characters that separate addresses in a list, unless they are in the password.
var anyAddress = lazy.Regexp(`(?i)[a-z][a-z0-9]*://(?:[^\s/]*@|[^\s/:@]*:[^\s/\d][^\s:]*@)?[^\s,|"']+`)

// loginInAddress has the scheme, the user with the password, and the rest. A slash may be in what cannot be a port.
var loginInAddress = lazy.Regexp(`^([^/]+//)([^/]*|[^/:@\[]*:[^/\d].*)@(.*)$`)

// parseAddress takes any character in a password, as pip and most others do.
func parseAddress(text string) (*url.URL, error) {
	found := loginInAddress().FindStringSubmatch(text)
	if found == nil {
		return url.Parse(text)
	}
	address, err := url.Parse(found[1] + found[3])
	if err != nil {
		return nil, err
	}
	user, password, _ := strings.Cut(found[2], ":")
	address.User = url.UserPassword(unescape(user, url.PathUnescape), unescape(password, url.PathUnescape))
	return address, nil
}

// unescape takes a text as it is if its percent signs are no escapes.
func unescape(text string, decode func(string) (string, error)) string {
	if decoded, err := decode(text); err == nil {
		return decoded
	}
	return text
}

func isWeb(address *url.URL) bool { return address.Scheme == "http" || address.Scheme == "https" }

// keyHoldsSecret is for the keys that are addresses, and for a line that is not written as its file's format asks.
func keyHoldsSecret(key string) bool {
	_, address, _ := strings.Cut(key, "//")
	return strings.Contains(key, "=") || matches(`^[^/]*@`, address) || slices.ContainsFunc(strings.Split(address, "/"), looksLikeToken)
}

func (r *reader) noteAddresses(m toolchain.Manager, from source) {
	for i, t := range []table{from.own, from.project} {
		filter(setting{value: t}, func(s setting) any {
			text, _ := s.value.(string)
			if !isKept(from.File, s) || matches(proxyKey, s.path()) || matches(`(?i)author|publish`, s.key()) {
				return nil
			}
			if i == 0 {
				text = r.expand(from.File, text)
			}
			for _, written := range anyAddress().FindAllString(text, -1) {
				if parsed, err := parseAddress(written); err == nil && isWeb(parsed) && parsed.Hostname() != "0.0.0.0" {
					r.addresses = append(r.addresses, address{parsed, m.Name, nameOf(s), i == 1, from.InProject})
				}
			}
			return nil
		})
	}
}

// genericWords say what a setting is, and not which registry it is for.
var genericWords = strings.Fields(`registry registries repository repositories index url server mirror mirrors scopes install settings
	token auth ident user username login password key http basic npm yarn corepack cargo uv poetry bun config org gradle project`)

var keyWord = lazy.Regexp(`[A-Z]?[a-z][a-z0-9]*|[A-Z0-9]+`)

// nameOf is the same for registries.corp.index and CARGO_REGISTRIES_CORP_TOKEN.
func nameOf(s setting) string {
	words := strings.Fields(wordsOf(cmp.Or(s.id, s.path())))
	return strings.Join(slices.DeleteFunc(words, func(word string) bool { return slices.Contains(genericWords, word) }), "")
}

// registryOf finds the registry that a secret is for: in its keys, or else by its name. It may be nil.
func (r *reader) registryOf(m toolchain.Manager, s setting, inProject bool) *url.URL {
	for _, key := range s.keys {
		key = unquote(key)
		if host, isBundlers := strings.CutPrefix(key, "BUNDLE_"); isBundlers {
			key = strings.NewReplacer("___", "-", "__", ".").Replace(strings.ToLower(host))
			// A host's name alone stands for all its ports.
			if hosts := r.hostsNamed(key); len(hosts) > 0 {
				key = hosts[0]
			}
			key = "//" + key[strings.Index(key, "//")+1:]
		}
		if _, rest, isAddress := strings.Cut(key, "//"); isAddress {
			// npm puts the name of the setting after the address.
			if i := strings.LastIndex(rest, ":"); i > 0 && matches(`^:[_a-zA-Z]+$`, rest[i:]) {
				rest = rest[:i]
			}
			parsed, _ := url.Parse("https://" + strings.TrimLeft(rest, "/")) // nil is for no registry
			return parsed
		}
	}
	return r.addressNamed(m, nameOf(s), inProject)
}

func placeholderFor(what ...any) string {
	sum := sha256.Sum256(fmt.Append(nil, what...))
	return fmt.Sprintf("%s%x", egress.PlaceholderPrefix, sum[:8])
}

func basic(userAndPassword string) string {
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(userAndPassword))
}

// withhold keeps a secret on the host, and returns the placeholder that its manager gets for it, or nil.
func (r *reader) withhold(m toolchain.Manager, file toolchain.File, s setting, inProject bool) any {
	var places []egress.RegistryCredential
	switch registry := r.registryOf(m, s, inProject); {
	case servesNoDownload(s):
	case registry != nil:
		if !inProject || r.acceptVariables(file, s, hostOf(registry)) {
			places = append(places, egress.RegistryCredential{Host: hostOf(registry), Path: scopeOf(registry.Path)})
		}
	case inProject || nameOf(s) == "":
	case len(r.hostsFor(nameOf(s))) > 0:
		for _, host := range r.hostsFor(nameOf(s)) {
			places = append(places, egress.RegistryCredential{Host: host})
		}
	default:
		// Only a build script or a parent POM knows which registry the name stands for, so the secret serves every lent one.
		places = append(places, egress.RegistryCredential{})
	}
	inside := ""
	for _, place := range places {
		placeholder := r.lend(m, file, s, place, inProject)
		inside = cmp.Or(inside, placeholder)
	}
	if inProject {
		r.defineReferenced(literal(file.Format, fmt.Sprint(s.value)), inside)
	}
	if inside == "" {
		return nil
	}
	return inside
}

// lend adds a secret as the credential for a host and a path. It returns the placeholder, if that is lent and needs one.
func (r *reader) lend(m toolchain.Manager, file toolchain.File, s setting, credential egress.RegistryCredential, inProject bool) string {
	secret := r.expand(file, literal(file.Format, fmt.Sprint(s.value)))
	credential.Header = r.headerOf(file, s, secret)
	isLent := slices.Contains(r.Lent, credential.Host) || credential.Host == "" && len(r.Lent) > 0
	switch {
	case secret == "" || matches(`(^|:)(email|cert|certfile|key|keyfile|otp)$`, s.key()) || file.Path == ".npmrc" && credential.Header == "":
		return ""
	case credential.Header != "":
		// A header needs no placeholder to be sent, so it goes only where the settings themselves say.
		r.addCredential(credential, isLent && credential.Path != "")
		return ""
	}
	// A manager may take the two halves of "user:password" apart.
	var placeholders []string
	halves := strings.SplitN(secret, ":", 2)
	for i, half := range halves {
		credential.IsUser = i < len(halves)-1 || matches(userKey, s.key())
		credential.Placeholder, credential.Secret = placeholderFor(m.Name, s.path(), s.id, i, inProject), half
		placeholders = append(placeholders, credential.Placeholder)
		r.addCredential(credential, isLent)
	}
	if !isLent {
		return ""
	}
	return strings.Join(placeholders, ":")
}

// headerOf returns the value of Authorization for the secrets of npm and Bundler, which always say where they belong, or "".
func (r *reader) headerOf(file toolchain.File, s setting, secret string) string {
	key := s.key()
	if registry, isPassword := strings.CutSuffix(key, ":_password"); isPassword {
		user, _ := s.siblings[registry+":username"].(string)
		password, _ := base64.StdEncoding.DecodeString(secret) // npm is as lenient
		return basic(r.expand(file, literal(file.Format, user)) + ":" + string(password))
	}
	switch {
	case strings.HasSuffix(key, "_authToken"):
		return "Bearer " + secret
	case strings.HasSuffix(key, "_auth"):
		return "Basic " + secret
	case strings.HasPrefix(key, "BUNDLE_"):
		user, password, _ := strings.Cut(secret, ":")
		return basic(unescape(user, url.QueryUnescape) + ":" + unescape(password, url.QueryUnescape))
	}
	return ""
}

// scopeOf is the part of a registry's paths for which its credential serves. Python's files lie beside the index.
func scopeOf(address string) string {
	address = path.Join("/", address)
	if matches(`^\+?simple$|^index$`, path.Base(address)) {
		return path.Dir(address)
	}
	return address
}

// addCredential notes that the user has one, and keeps its secret only if it is lent.
func (r *reader) addCredential(credential egress.RegistryCredential, isLent bool) {
	if !isLent {
		credential = egress.RegistryCredential{Host: credential.Host}
	}
	r.Credentials = append(r.Credentials, credential)
}

// withoutSecrets takes the user and the password out of an address. A token in its path becomes a placeholder.
func (r *reader) withoutSecrets(text string) string {
	address, err := parseAddress(text)
	if err != nil {
		scheme, _, _ := strings.Cut(text, "://")
		return scheme + "://" + text[max(strings.LastIndex(text, "@")+1, len(scheme+"://")):]
	}
	password, _ := address.User.Password()
	if !isWeb(address) {
		// The user in ssh://git@HOST is no secret.
		if password == "" {
			return text
		}
		address.User = url.User(address.User.Username())
		return address.String()
	}
	host := hostOf(address)
	isLent, changed := slices.Contains(r.Lent, host), address.User != nil
	if address.User != nil {
		header := basic(address.User.Username() + ":" + password)
		r.addCredential(egress.RegistryCredential{Host: host, Path: scopeOf(address.Path), Header: header}, isLent)
	}
	// GitLab's paths have an escaped slash in the name of a project.
	segments := strings.Split(address.EscapedPath(), "/")
	for i := 1; i < len(segments); i++ {
		if secret := unescape(segments[i], url.PathUnescape); r.isTokenInPath(segments[i-1], secret) {
			segments[i], changed = placeholderFor(host, segments[:i], segments[i+1:]), true
			r.addCredential(egress.RegistryCredential{Host: host, Placeholder: segments[i], Secret: secret, InPath: true}, isLent)
		}
	}
	clean := address.Scheme + "://" + address.Host + strings.Join(segments, "/")
	switch {
	case redact.HoldsSecret("?" + address.RawQuery):
		return clean
	case !changed:
		return text
	case address.RawQuery != "":
		return clean + "?" + address.RawQuery
	}
	return clean
}

// isTokenInPath knows that conda has its tokens after /t/, and MyGet after /auth/. A variable's name may give one away too.
func (r *reader) isTokenInPath(previous, segment string) bool {
	isNamedSecret := slices.ContainsFunc(r.variables, func(name string) bool {
		return redact.NamesSecret(name) && r.Host.Env.Get(name) == segment
	})
	isMyGets := previous == "auth" && matches(`^[0-9a-fA-F-]{36}$`, segment)
	return segment != "" && (previous == "t" || isMyGets || isNamedSecret || looksLikeToken(segment))
}

// looksLikeToken is false for names, which seldom change between small letters, capitals and digits.
func looksLikeToken(segment string) bool {
	changes := len(keyWord().FindAllString(segment, -1))
	isHex := matches(`^[0-9a-f]{32,}$`, segment)
	return isHex || matches(`^[\w-]{16,}$`, segment) && matches(`[A-Z]`, segment) && matches(`[a-z]`, segment) && changes > len(segment)/5
}

// readNetrc takes the passwords that pip, uv, conda and Go read from there. It has those of other servers too.
func (r *reader) readNetrc() {
	for _, name := range r.locate(toolchain.Manager{}, "$NETRC|~/.netrc") {
		if _, err := os.Stat(name); err != nil {
			continue
		}
		data, err := r.readTrusted(name)
		r.noteFailure(name, err)
		for _, entry := range parseNetrc(string(protocol.DecodeText(data))) {
			for _, host := range r.hostsNamed(strings.ToLower(entry.machine)) {
				header := basic(entry.login + ":" + entry.password)
				r.addCredential(egress.RegistryCredential{Host: host, Path: "/", Header: header}, slices.Contains(r.Lent, host))
			}
		}
	}
}

// hostsNamed lists the registries on a machine, on whatever port.
func (r *reader) hostsNamed(machine string) (hosts []string) {
	all := slices.Clone(r.Lent)
	for _, a := range r.addresses {
		all = append(all, hostOf(a.URL))
	}
	for _, host := range all {
		if (host == machine || (&url.URL{Host: host}).Hostname() == machine) && !slices.Contains(hosts, host) {
			hosts = append(hosts, host)
		}
	}
	return hosts
}

// listRegistries also leaves only the lent credentials in the result.
func (r *reader) listRegistries() {
	for _, a := range r.addresses {
		host, origin := hostOf(a.URL), a.Scheme+"://"+strings.ToLower(a.Host)
		isLent := slices.Contains(r.Lent, host)
		// A project must not have a token sent in the clear, unless that is how the user reaches the registry.
		mayOpen := !a.inProject || isLent && (a.Scheme == "https" || egress.IsLoopback(a.Hostname()))
		if mayOpen && !slices.Contains(r.Origins, origin) {
			r.Origins = append(r.Origins, origin)
		}
		if i := slices.IndexFunc(r.Registries, func(other Registry) bool { return other.Host == host }); i >= 0 {
			r.Registries[i].InProject = r.Registries[i].InProject && a.inProject
			continue
		}
		has := slices.ContainsFunc(r.Credentials, func(c egress.RegistryCredential) bool { return c.Host == host })
		r.Registries = append(r.Registries, Registry{Host: host, Manager: a.manager, HasCredential: has, Lent: isLent, InProject: a.inProject})
	}
	for _, host := range r.Lent {
		scheme := "https://"
		if egress.IsLoopback((&url.URL{Host: host}).Hostname()) {
			scheme = "http://"
		}
		if !slices.ContainsFunc(r.Origins, func(origin string) bool { return matches(`^https?://\Q`+host+`\E(:80|:443)?$`, origin) }) {
			r.Origins = append(r.Origins, scheme+host)
		}
		if !slices.ContainsFunc(r.Registries, func(other Registry) bool { return other.Host == host }) {
			has := slices.ContainsFunc(r.Credentials, func(c egress.RegistryCredential) bool { return c.Host == host || c.Host == "" })
			r.Registries = append(r.Registries, Registry{Host: host, HasCredential: has, Lent: true})
		}
	}
	r.Credentials = slices.DeleteFunc(r.Credentials, func(c egress.RegistryCredential) bool { return c.Header+c.Placeholder == "" })
}
