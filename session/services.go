package session

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/vault"
)

var notInVariable = lazy.Regexp(`\W`)

// configuredServices fills in what the config leaves out.
func configuredServices(file config.File, env protocol.Env) (services []agent.Service, err error) {
	for _, name := range slices.Sorted(maps.Keys(file.Services)) {
		stem := strings.ToUpper(notInVariable().ReplaceAllString(name, "_"))
		own, s := file.Services[name], agent.Service{Name: name, Header: "Authorization: Bearer {key}", KeyEnv: stem + "_API_KEY", URLEnv: stem + "_BASE_URL"}
		for _, builtIn := range agent.Services(env) {
			if builtIn.Name == name {
				s = builtIn
			}
		}
		s.URL, s.Header, s.KeyEnv, s.URLEnv = cmp.Or(own.URL, s.URL), cmp.Or(own.Header, s.Header), cmp.Or(own.KeyEnv, s.KeyEnv), cmp.Or(own.URLEnv, s.URLEnv)
		if _, err := egress.ParseUpstream("the url of the service "+name, s.URL); err != nil {
			return nil, err
		}
		services = append(services, s)
	}
	return services, nil
}

// dropMovedKeys takes out those of the last instance's keys that would now go to another host, as a gateway's would
// if the caller lacks the variable for its address.
func (s *Sandbox) dropMovedKeys(caller Caller, next []agent.Service, keys map[string]string) {
	origin := func(service agent.Service) string {
		address, err := egress.ParseUpstream("", service.URL)
		if err != nil {
			return service.URL
		}
		return address.Scheme + "://" + address.Host
	}
	for _, old := range s.snapshot().Services {
		i := slices.IndexFunc(next, func(service agent.Service) bool { return service.Name == old.Name })
		if i < 0 || keys[old.Name] == "" || origin(next[i]) == origin(old) {
			continue
		}
		delete(keys, old.Name)
		if _, set := caller.env.Lookup(next[i].KeyEnv); !set {
			s.registry.onHost(caller).Warn(fmt.Sprintf("%s is now at %s, so the key that was for %s is dropped; set %s and recreate, or use `berth secret set %[1]s`",
				old.Name, origin(next[i]), origin(old), next[i].KeyEnv))
		}
	}
}

// grantFor names a grant. Its placeholder is the same each time, so an agent that outlives the host is lent its key again.
func grantFor(service agent.Service, route, salt, key string) egress.Grant {
	sum := hmac.New(sha256.New, []byte(salt))
	fmt.Fprintf(sum, "%q %q %q", route, service.Header, key)
	// Programs that know OpenAI's API look for the version in the address.
	if strings.HasSuffix(strings.TrimRight(service.URL, "/"), "/v1") {
		route += "/v1"
	}
	return egress.Grant{Route: route, Header: service.Header, Placeholder: fmt.Sprintf("%s%x", egress.PlaceholderPrefix, sum.Sum(nil)[:16])}
}

func grantEnv(service agent.Service, grant egress.Grant) protocol.Env {
	return protocol.Env{service.KeyEnv + "=" + grant.Placeholder, service.URLEnv + "=" + grant.BaseURL()}
}

// serviceEnv is what every command gets of the configured services.
func serviceEnv(instance store.Instance, secrets store.Secrets) (env protocol.Env) {
	for _, service := range instance.Services {
		env = env.With(grantEnv(service, grantFor(service, service.Name, secrets.Salt, ""))...)
	}
	return env
}

func (s *Sandbox) grantServices(w *way, secrets store.Secrets) error {
	for _, service := range w.instance.Services {
		grant := grantFor(service, service.Name, secrets.Salt, "")
		grant.Always = true
		if _, err := s.grant(w, service, grant, secrets.Keys[service.Name]); err != nil {
			return err
		}
	}
	return nil
}

// grant lends key or, if that is "", whatever is stored for the service at the time of each request.
func (s *Sandbox) grant(w *way, service agent.Service, grant egress.Grant, key string) (revoke func(), err error) {
	if grant.Upstream, err = egress.ParseUpstream(service.URLEnv, service.URL); err != nil {
		return nil, err
	}
	keys := s.registry.vault
	grant.Refused = func() { keys.Refused(service.Name) }
	grant.Key = func(context.Context) (string, error) {
		if key != "" {
			return vault.Clean(key)
		}
		// A request that is given up must not cut short the command that the next will wait for.
		stored, err := keys.Key(s.registry.ctx, service.Name)
		if failure, ok := errors.AsType[*programError](err); ok {
			s.warnOfProgram(failure)
			return "", fmt.Errorf("the host's command gave no key for %s", service.Name)
		}
		return stored, err
	}
	return w.broker.Add(grant), nil
}

// loans are the keys that one start of an agent may use. They are in no file.
type loans struct {
	sandbox *Sandbox
	salt    string
	// stored lets the stored keys count.
	stored  bool
	revokes []func()
}

func (l *loans) Stores(service string) bool { return l.stored && l.sandbox.registry.vault.Has(service) }

func (l *loans) Lend(service agent.Service, key string) (protocol.Env, error) {
	if _, err := vault.Clean(key); err != nil && key != "" {
		return nil, fmt.Errorf("your %s: %w", service.KeyEnv, err)
	}
	// Two agents in one sandbox may have been given different addresses. No configured service has a dot in its name.
	sum := sha256.Sum256([]byte(service.URL))
	grant := grantFor(service, fmt.Sprintf("%s.%x", service.Name, sum[:8]), l.salt, key)
	revoke, err := l.sandbox.grant(l.sandbox.way.Load(), service, grant, key)
	if err != nil {
		return nil, err
	}
	l.revokes = append(l.revokes, revoke)
	return grantEnv(service, grant), nil
}

func (l *loans) end() {
	for _, revoke := range l.revokes {
		revoke()
	}
}

// Secrets lists the stored keys.
func (r *Registry) Secrets() (protocol.Secrets, error) {
	secrets, err := r.vault.List()
	return protocol.Secrets{Secrets: secrets}, err
}

// SetSecret stores a service's key, or a command for it. Running sandboxes use it from their next request.
func (r *Registry) SetSecret(ctx context.Context, caller Caller, params protocol.SetSecretParams) (protocol.Secrets, error) {
	entry := vault.Entry{Value: params.Value, Command: params.Command}
	if len(params.Command) > 0 {
		if entry.Env = helperEnv(caller.env); params.Value != "" {
			return protocol.Secrets{}, protocol.Errorf(protocol.KindInvalidParams, "a secret has a value or a command, not both")
		}
		if strings.Contains(params.Command[0], "/") {
			entry.Command[0] = caller.absolute(params.Command[0], caller.dir)
		}
	}
	service, known := r.serviceNamed(caller, params.Name)
	if err := r.vault.Set(ctx, service.Name, entry); err != nil {
		return protocol.Secrets{}, err
	}
	if host := r.onHost(caller); !known {
		host.Warn(fmt.Sprintf("the key is stored, and unused until your config has a [services.%s]", service.Name))
	} else if caller.env.Get(service.KeyEnv) != "" {
		host.Warn(fmt.Sprintf("the key is stored, and %s goes before it wherever that is set", service.KeyEnv))
	}
	return r.Secrets()
}

// RemoveSecret forgets a stored key.
func (r *Registry) RemoveSecret(caller Caller, name string) (protocol.Secrets, error) {
	if !r.vault.Has(name) {
		service, _ := r.serviceNamed(caller, name)
		name = service.Name
	}
	if err := r.vault.Remove(name); err != nil {
		return protocol.Secrets{}, err
	}
	return r.Secrets()
}

// serviceNamed also knows a service by the variable of its key.
func (r *Registry) serviceNamed(caller Caller, name string) (agent.Service, bool) {
	// A fault in the config shows at the next create.
	file, _, _ := r.loadConfig(caller)
	services, _ := configuredServices(file, caller.env)
	for _, service := range slices.Concat(services, agent.Services(nil)) {
		if strings.EqualFold(service.Name, name) || service.KeyEnv == name {
			return service, true
		}
	}
	return agent.Service{Name: name}, false
}
