package network

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/vault"
)

// grantFor derives a grant whose placeholder is the same each time, so that an agent which outlives the host can go on using it.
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
	if grant.Upstream, err = egress.ParseUpstream(service.URLEnv, service.URL); err != nil {
		return nil, err
	}
	grant.Refused = func() { n.Host.Vault.Refused(service.Name) }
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
	return n.session.Load().broker.Add(grant), nil
}

// KeyGrants are the keys that one start of an agent may use through the broker. They are in no file.
type KeyGrants struct {
	Network *Network
	Salt    string
	// UseStored lets the keys in the vault count.
	UseStored bool
	revokes   []func()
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
	// Two agents in one sandbox may have been given different addresses. No configured service has a dot in its name.
	sum := sha256.Sum256([]byte(service.URL))
	grant := grantFor(service, fmt.Sprintf("%s.%x", service.Name, sum[:8]), k.Salt, key)
	revoke, err := k.Network.grant(service, grant, key)
	if err != nil {
		return nil, err
	}
	k.revokes = append(k.revokes, revoke)
	return grantEnv(service, grant), nil
}

// Revoke ends all the grants.
func (k *KeyGrants) Revoke() {
	for _, revoke := range k.revokes {
		revoke()
	}
}
