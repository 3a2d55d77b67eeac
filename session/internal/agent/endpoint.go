package agent

import (
	"cmp"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/login"
)

// endpoint is a provider in the user's own settings.
type endpoint struct {
	name, url string
	// insideURL is the address that the agent will read.
	insideURL string
	// key is written as the settings have it, and keyVariable names the variable for it instead.
	key, keyVariable string
	// hasCommand says that a program of the host prints the key.
	hasCommand bool
}

var (
	variableReference = lazy.Regexp(`^(?:\$(\w+)|\$\{(\w+)\}|\{env:(\w+)\})$`)
	fileReference     = lazy.Regexp(`^\{file:(.+)\}$`)
	providerName      = lazy.Regexp(`^[\w-]+$`)
)

// variableIn returns the name of the variable that a setting refers to, or "".
func variableIn(setting string) string {
	if found := variableReference().FindStringSubmatch(setting); found != nil {
		return strings.Join(found[1:], "")
	}
	return ""
}

// resolve returns what a setting stands for on the host.
func (c *chooser) resolve(setting string) string {
	if name := variableIn(setting); name != "" {
		return c.Caller.Get(name)
	}
	if found := fileReference().FindStringSubmatch(setting); found != nil {
		return strings.TrimSpace(c.ReadFile(found[1]))
	}
	return setting
}

// define leads the agent to an endpoint through the broker, which adds the key as the agent would have on the host.
func (c *chooser) define(e endpoint) error {
	e.keyVariable = cmp.Or(e.keyVariable, variableIn(e.key))
	hasKey := e.key+e.keyVariable != "" || e.hasCommand
	// An address that only the settings inside have may be the sandbox's choice, so the user's key must not follow it.
	if e.url == "" && !hasKey || e.insideURL != "" && e.insideURL != e.url || !providerName().MatchString(e.name) {
		return nil
	}
	p := find(c.agent.Adapter.providers(), e.name).at(c.Caller)
	if p.name == "" {
		p = provider{name: e.name, service: e.name, address: ownVariable(e.name, "URL")}
	}
	isChosen, address := c.provider == e.name, c.resolve(e.url)
	if address != "" {
		p.url, p.version, p.header, p.others, p.listed = address, "", "", nil, true
		p.hosts = append(hostOf(address), p.hosts...)
	}
	// With a key inside, the agent goes there by itself.
	hasLogin := slices.Contains(c.Logins.Own, e.name) || slices.Contains(c.Logins.Inside, e.name)
	if c.Given.Get(e.keyVariable) != "" || !hasKey && (p.hasKey(c.Given) || details[e.name].signs) || hasLogin {
		p.url = ""
		c.defined = append(c.defined, p)
		c.pass(variableIn(e.url))
		if isChosen {
			return c.checkRelayed(address)
		}
		return nil
	}
	if hasKey || len(p.keys) == 0 {
		p.keys = []string{ownVariable(e.name, "API_KEY")}
	}
	key := cmp.Or(c.Caller.Get(e.keyVariable), c.resolve(e.key))
	isLent := slices.ContainsFunc(c.Logins.Loans, func(loan login.Loan) bool { return loan.Provider == e.name })
	switch {
	case key != "" && !e.hasCommand:
		c.Caller = c.Caller.With(p.keys[0] + "=" + key)
	case isLent || c.Stores(p.service) || p.hasKey(c.Caller):
	case !hasKey:
		c.Caller = c.Caller.With(p.keys[0] + "=" + noKey)
	case isChosen && e.hasCommand:
		return c.errKeyCommand(p.service)
	case isChosen:
		return protocol.Errorf(protocol.KindUnavailable, "%s has no key for %s", c.agent.Name, e.name).
			WithHint("set %s, or store the key with `berth secret set %s`", cmp.Or(e.keyVariable, "it in your settings"), p.service)
	}
	p.defined = true
	c.defined = append(c.defined, p)
	return nil
}

func (c *chooser) errKeyCommand(service string) error {
	return protocol.Errorf(protocol.KindUnavailable, "%s gets its key from a command in your settings, which cannot run inside", c.agent.Name).
		WithHint("let the host run it: `berth secret set %s -- COMMAND`", service)
}

// ownVariable names one that only berth reads.
func ownVariable(provider, suffix string) string {
	return "BERTH_" + strings.ToUpper(strings.NewReplacer("-", "_", ".", "_").Replace(provider)) + "_" + suffix
}
