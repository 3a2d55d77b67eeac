package network

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/login"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/vault"
)

// grantFor derives a grant whose placeholder is the same each time, so that an agent which outlives the host can go on using it.
func grantFor(service agent.Service, route, salt, key string) egress.Grant {
	sum := hmac.New(sha256.New, []byte(salt))
	if service.Header == "" {
		// Several of an agent's providers may read one variable.
		fmt.Fprintf(sum, "%q %q", service.KeyEnv, key)
	} else {
		fmt.Fprintf(sum, "%q %q %q", route, service.Header, key)
	}
	// Programs that know OpenAI's API look for the version in the address.
	if strings.HasSuffix(strings.TrimRight(service.URL, "/"), "/v1") {
		route += "/v1"
	}
	return egress.Grant{Route: route, Header: service.Header, Placeholder: fmt.Sprintf("%s%x", egress.PlaceholderPrefix, sum.Sum(nil)[:16])}
}

func grantEnv(service agent.Service, grant egress.Grant) protocol.Env {
	return protocol.Env{service.KeyEnv + "=" + grant.Placeholder, service.URLEnv + "=" + grant.BaseURL()}
}

// ServiceEnv has the address and the placeholder key of each configured service.
func ServiceEnv(instance store.Instance, secrets store.Secrets) (env protocol.Env) {
	for _, service := range instance.Services {
		env = env.With(grantEnv(service, grantFor(service, service.Name, secrets.Salt, ""))...)
	}
	return env
}

func (n *Network) grantServices(instance store.Instance, secrets store.Secrets) error {
	for _, service := range instance.Services {
		grant := grantFor(service, service.Name, secrets.Salt, "")
		grant.Always = true
		if _, err := n.grant(service, grant, secrets.Keys[service.Name]); err != nil {
			return err
		}
	}
	return nil
}

// grant has the broker add key to requests. If key is "", it adds whatever is stored for the service at the time of each.
func (n *Network) grant(service agent.Service, grant egress.Grant, key string) (revoke func(), err error) {
	grant.Refused = func(string) { n.Host.Vault.Refused(service.Name) }
	grant.Key = func(context.Context) (string, error) {
		if key != "" {
			return vault.Clean(key)
		}
		// A request that is given up must not cut short the command that the next will wait for.
		stored, err := n.Host.Vault.Key(n.Host.Workers.Ctx, service.Name)
		if failure, ok := errors.AsType[*hostguard.ProgramError](err); ok {
			if record := n.Record.Get(); n.lastFailure.Swap(failure) != failure {
				n.Host.Events.Warn(record.Project, "%s needs a key that could not be had: %v", record.Name, failure)
			}
			return "", fmt.Errorf("the host's command gave no key for %s", service.Name)
		}
		return stored, err
	}
	return n.add(service, grant)
}

// add puts a grant in force for a service's addresses.
func (n *Network) add(service agent.Service, grant egress.Grant) (revoke func(), err error) {
	if grant.Upstream, err = egress.ParseUpstream(service.URLEnv, service.URL); err != nil {
		return nil, err
	}
	grant.Others = map[string]*url.URL{}
	for prefix, address := range service.Others {
		if grant.Others[prefix], err = egress.ParseUpstream(service.URLEnv, address); err != nil {
			return nil, err
		}
	}
	return n.session.Load().broker.Add(grant), nil
}

// ServiceTransport is the way to services for the host's own requests, with the sandbox's proxies, certificates and deny rules.
func (n *Network) ServiceTransport() http.RoundTripper { return n.session.Load().broker.Transport() }

// routeOf is that of an agent's service. Two agents in one sandbox may have been given different addresses.
// No configured service has a dot in its name.
func routeOf(service agent.Service) string {
	addresses := service.URL
	if len(service.Others) > 0 {
		addresses += fmt.Sprint(service.Others)
	}
	sum := sha256.Sum256([]byte(addresses))
	route := fmt.Sprintf("%s.%x", service.Name, sum[:8])
	// Agents tell the dialects of OpenAI's API apart by the host in the address.
	if address, err := url.Parse(service.URL); err == nil && service.Header == "" {
		route += "/" + address.Hostname()
	}
	return route
}

// KeyGrants are the keys that one start of an agent may use through the broker. They are in no file.
type KeyGrants struct {
	Network *Network
	Salt    string
	// UseStored lets the keys in the vault count.
	UseStored bool
	// Lent are the keys that were given to Grant.
	Lent    []string
	revokes []func()
}

// Stores reports whether the vault has a key for the service that the agent may use.
func (k *KeyGrants) Stores(service string) bool {
	return k.UseStored && k.Network.Host.Vault.Has(service)
}

// Grant lets an agent use key, or the stored one if it is "", and returns the variables that lead the agent to it.
func (k *KeyGrants) Grant(service agent.Service, key string) (protocol.Env, error) {
	if _, err := vault.Clean(key); err != nil && key != "" {
		return nil, fmt.Errorf("your %s: %w", service.KeyEnv, err)
	}
	grant := grantFor(service, routeOf(service), k.Salt, key)
	revoke, err := k.Network.grant(service, grant, key)
	if err != nil {
		return nil, err
	}
	k.revokes, k.Lent = append(k.revokes, revoke), append(k.Lent, key)
	return grantEnv(service, grant), nil
}

// Lend lets an agent use a login that the host holds, and returns the base URL inside.
func (k *KeyGrants) Lend(service agent.Service, loan login.Loan) (string, error) {
	grant := grantFor(service, routeOf(service), k.Salt, "")
	// The agent's variable may lead to a configured service already.
	for _, configured := range k.Network.session.Load().instance.Services {
		if own := grantFor(configured, configured.Name, k.Salt, ""); own.BaseURL() == service.URL {
			grant.Route, service.URL = own.Route, configured.URL
		}
	}
	grant.Placeholder, grant.Header, grant.Paths = loan.Placeholder, "", service.Paths
	grant.Key, grant.Refused, grant.Extra = loan.Token, loan.Refused, loan.Headers
	revoke, err := k.Network.add(service, grant)
	if err != nil {
		return "", err
	}
	k.revokes = append(k.revokes, revoke)
	return grant.BaseURL(), nil
}

// Revoke ends all the grants.
func (k *KeyGrants) Revoke() {
	for _, revoke := range k.revokes {
		revoke()
	}
}
