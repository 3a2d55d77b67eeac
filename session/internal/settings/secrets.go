package settings

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/network"
	"github.com/berth/berth/session/internal/redact"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/toolconfig"
)

// localAuthorities are where an administrator adds to those of the host's system, which an image knows nothing of.
var localAuthorities = []string{"/usr/local/share/ca-certificates/*.crt", "/etc/pki/ca-trust/source/anchors/*"}

// Secrets takes from the caller what an instance needs and its record must not hold. old are the last instance's.
func (o Settings) Secrets(caller hostguard.Caller, old store.Secrets) (next store.Secrets, err error) {
	next = store.Secrets{FlagEnv: old.FlagEnv, Salt: old.Salt, Keys: map[string]string{}}
	if next.Salt == "" {
		next.Salt = rand.Text()
	}
	if next.Env, err = caller.ResolveEnv(o.Env, old.Env); err != nil {
		return next, err
	}
	if next.Proxies, err = egress.ProxyVariables(caller.Env); err != nil {
		return next, err
	}
	for _, service := range o.Services {
		if key, set := caller.Env.Lookup(service.KeyEnv); set {
			next.Keys[service.Name] = key
		} else {
			next.Keys[service.Name] = old.Keys[service.Name]
		}
	}
	if len(o.GitCredentials) > 0 {
		next.HelperEnv = hostguard.HelperEnv(caller.Env)
	}
	tools := o.readTools(caller, old.Tools)
	next.Tools, next.FormerFiles = tools.Carried, old.Tools.Files
	if o.Network == protocol.NetworkProxy {
		if next.Tools.Authority, err = network.NewAuthority(tools.Origins, o.RegistryCredentials, o.Allow); err != nil {
			return next, err
		}
	}
	next.Certificates, err = o.certificates(caller, tools.Certificates)
	return next, err
}

// readTools reads the settings of the user's package managers. A token that only earlier had, in a variable, still counts.
func (o Settings) readTools(caller hostguard.Caller, earlier toolconfig.Carried) toolconfig.Result {
	request := toolconfig.Request{
		Host: o.Files.loader.Guard.Host(caller), Lent: o.RegistryCredentials, HostTools: ShowsHostTools(o.Provider, o.Image),
		Hide: o.Hide, Earlier: earlier.Choices,
	}
	tokens := slices.DeleteFunc(slices.Clone(earlier.HostEnv), func(entry string) bool { return len(redact.InEnv(protocol.Env{entry})) == 0 })
	request.Host.Env = tokens.With(caller.Env...)
	if (checkout.State{Checkout: o.Checkout}).ComesFromProject() {
		request.Tree = o.Files.caller.Dir
	}
	tools := toolconfig.Read(request)
	for _, problem := range tools.Unread {
		caller.Warn(problem)
	}
	return tools
}

// certificates also takes those in the files that the user's package managers trust.
func (o Settings) certificates(caller hostguard.Caller, ofTools []string) (string, error) {
	var files [][]byte
	for _, name := range ofTools {
		text, _ := readCertificates(name) // the manager fails in the user's tree too
		files = append(files, text)
	}
	for _, name := range o.Config.Network.CACerts {
		text, err := readCertificates(o.Files.caller.Absolute(name))
		if err != nil {
			return "", protocol.Errorf(protocol.KindInvalidConfig, "read ca_certs: %v", err)
		}
		files = append(files, text)
	}
	for _, variable := range egress.CertificateVariables {
		if name := caller.Env.Get(variable); name != "" {
			text, err := readCertificates(caller.Absolute(name))
			files = append(files, text)
			if err != nil {
				caller.Warn(fmt.Sprintf("your %s is not passed on: %v", variable, err))
			}
		}
	}
	var patterns []string
	for _, dir := range filepath.SplitList(caller.Env.Get("SSL_CERT_DIR")) {
		patterns = append(patterns, filepath.Join(caller.Absolute(dir), "*"))
	}
	if !ShowsHostTools(o.Provider, o.Image) {
		patterns = append(patterns, localAuthorities...)
	}
	for _, pattern := range patterns {
		names, _ := filepath.Glob(pattern)
		for _, name := range names {
			text, _ := readCertificates(name) // other files may lie there
			files = append(files, text)
		}
	}
	return string(egress.Certificates(files...)), nil
}

func readCertificates(name string) ([]byte, error) {
	file, err := os.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a file", name)
	}
	text, err := io.ReadAll(io.LimitReader(file, network.MaxBundle))
	if text = egress.Certificates(text); err == nil && len(text) == 0 {
		err = fmt.Errorf("%s has no certificate in PEM form", name)
	}
	return text, err
}

var notInVariable = lazy.Regexp(`\W`)

// configuredServices fills in what the config leaves out.
func configuredServices(file config.File, env protocol.Env) (services []agent.Service, err error) {
	for _, name := range slices.Sorted(maps.Keys(file.Services)) {
		stem := strings.ToUpper(notInVariable().ReplaceAllString(name, "_"))
		s := agent.Service{Name: name, Header: "Authorization: Bearer {key}", KeyEnv: stem + "_API_KEY", URLEnv: stem + "_BASE_URL"}
		for _, builtIn := range agent.Services(env) {
			if builtIn.Name == name {
				s = builtIn
			}
		}
		own := file.Services[name]
		s.URL, s.Header = cmp.Or(own.URL, s.URL), cmp.Or(own.Header, s.Header)
		s.KeyEnv, s.URLEnv = cmp.Or(own.KeyEnv, s.KeyEnv), cmp.Or(own.URLEnv, s.URLEnv)
		if _, err := egress.ParseUpstream("the url of the service "+name, s.URL); err != nil {
			return nil, err
		}
		services = append(services, s)
	}
	return services, nil
}

// Service finds a service by its name, or by the variable of its key.
func (l *Loader) Service(caller hostguard.Caller, name string) (agent.Service, bool) {
	// A fault in the config shows at the next create.
	file, _, _ := l.Load(caller)
	services, _ := configuredServices(file, caller.Env)
	for _, service := range slices.Concat(services, agent.Services(nil), agent.CatalogServices()) {
		if strings.EqualFold(service.Name, name) || service.KeyEnv == name {
			return service, true
		}
	}
	return agent.Service{Name: name}, false
}

// Renew returns the settings and secrets for a sandbox's next instance. If nobody asked for one, it keeps the tools, proxies,
// certificates, services and keys that the sandbox has, since the caller may be an editor whose environment has none.
func (l *Loader) Renew(caller hostguard.Caller, record store.Record, old store.Secrets, unasked bool) (Settings, store.Secrets, error) {
	o, err := l.Resolve(caller.InTreeOf(record), OriginalFlags(record, old), func() []string { return record.ImageAgents })
	switch denied := record.LaterRules.Deny; {
	case err != nil:
		return o, old, err
	case unasked && o.BuildsUnreviewed(record):
		return o, old, protocol.Errorf(protocol.KindRefused, "a sandbox can write its Dockerfile")
	case o.Network == protocol.NetworkDirect && len(denied) > 0:
		return o, old, protocol.Errorf(protocol.KindUnsupported,
			"%s is denied %s, and the network %q has no rules", record.Name, denied[0], o.Network).
			WithHint("keep the mode proxy in the config, or lift the rule with `berth net allow`")
	}
	o.KeepTools = unasked
	unchanged := func(key string) bool { return unasked && slices.Equal(o.Facets("")[key], old.Facets[key]) }
	if unchanged("services") {
		o.Services = record.Services
	}
	dropMovedKeys(caller, record.Services, o.Services, old.Keys)
	secrets, err := o.Secrets(caller, old)
	if err != nil {
		return o, secrets, err
	}
	if unchanged("services") {
		secrets.Keys = old.Keys
	}
	if unchanged("network.ca_certs") {
		secrets.Certificates = string(egress.Certificates([]byte(old.Certificates), []byte(secrets.Certificates)))
	}
	if unchanged("registry_credentials") && unchanged("network.mode") && unchanged("network.allow") && unchanged("image") {
		secrets.Tools = old.Tools
	}
	if unasked && len(secrets.Proxies) == 0 {
		secrets.Proxies = old.Proxies
	}
	if unasked && len(secrets.HelperEnv) > 0 {
		secrets.HelperEnv = old.HelperEnv.With(secrets.HelperEnv...)
	}
	return o, secrets, o.Accept(caller)
}

// dropMovedKeys deletes the keys of those services whose address now leads to another host. That happens to
// a gateway's key, for example, if the caller lacks the variable for the gateway's address.
func dropMovedKeys(caller hostguard.Caller, before, after []agent.Service, keys map[string]string) {
	origin := func(service agent.Service) string {
		address, err := egress.ParseUpstream("", service.URL)
		if err != nil {
			return service.URL
		}
		return address.Scheme + "://" + address.Host
	}
	for _, old := range before {
		i := slices.IndexFunc(after, func(service agent.Service) bool { return service.Name == old.Name })
		if i < 0 || keys[old.Name] == "" || origin(after[i]) == origin(old) {
			continue
		}
		delete(keys, old.Name)
		if _, set := caller.Env.Lookup(after[i].KeyEnv); !set {
			caller.Warn(fmt.Sprintf("%s is now at %s, so the key that was for %s is dropped; set %s and recreate, or use `berth secret set %[1]s`",
				old.Name, origin(after[i]), origin(old), after[i].KeyEnv))
		}
	}
}
