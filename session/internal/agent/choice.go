package agent

import (
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/login"
)

// Sources is all that has a say in which provider an agent uses.
type Sources struct {
	// Caller is the user's environment, and Given what they have set for the sandbox or the agent.
	Caller, Given protocol.Env
	// Own are the user's own settings on the host, with their secrets. Inside are those that the agent will read, which
	// a project or the sandbox may have written. So only Own and Caller can say where a key goes.
	Own, Inside Config
	Logins      login.Status
	// Interface says that the agent's own interface opens, where the user can still choose a model.
	Interface bool
	// Stores reports whether a key is stored for a service, and Relays whether the sandbox reaches a port of the host's loopback.
	Stores func(service string) bool
	Relays func(port string) bool
	// ReadFile returns the text of one of the user's files, or "". Its path may begin with "~/".
	ReadFile func(name string) string
}

// choice is what the Sources have decided for an Agent.
type choice struct {
	// provider names the one that the settings choose, if they do. With exclusive, the agent gets the keys of no other.
	provider  string
	exclusive bool
	// defined are the providers as the user has described them. Each takes the place of the adapter's with its name.
	defined []provider
	// passed are the user's variables that the agent gets. None is secret.
	passed protocol.Env
	// redirected names the setting in which the user has the provider's address, and for which the broker's must stand.
	redirected string
	// defaultModel is that of the settings, for an agent that would otherwise fall back to another provider.
	defaultModel string
	// disabled are the providers that the agent must not offer.
	disabled []string
}

// chooser works out a choice. Its Caller gains the keys that the user has in their settings.
type chooser struct {
	Sources
	choice
	agent Agent
}

// ChooseProvider returns the agent set up for the provider that the user has chosen, and the environment in which to look for
// their keys. It fails if that provider cannot be reached from the sandbox, since the agent might then use another.
func (a Agent) ChooseProvider(sources Sources) (_ Agent, caller protocol.Env, err error) {
	if a.Adapter == nil {
		return a, sources.Caller, nil
	}
	c := &chooser{Sources: sources, agent: a}
	c.Caller = c.Own.Env.With(c.Caller...)
	if err := c.checkEnforced(); err != nil {
		return a, nil, err
	}
	if err := a.Adapter.choose(c); err != nil {
		return a, nil, err
	}
	c.pass(a.Adapter.Setup.Variables...)
	a.choice = c.choice
	for _, p := range a.providers() {
		if a.names(p.name) {
			c.pass(strings.Fields(details[p.name].variables)...)
		}
		if err := c.checkAddress(p); err != nil {
			return a, nil, err
		}
	}
	a.choice = c.choice
	return a, c.Caller, nil
}

// pass gives the agent those of the user's variables that match, unless the sandbox has its own.
func (c *chooser) pass(patterns ...string) {
	for _, entry := range c.Caller {
		name, value, _ := strings.Cut(entry, "=")
		matches := slices.ContainsFunc(patterns, func(pattern string) bool {
			matched, _ := path.Match(pattern, name) // the patterns are well-formed
			return matched
		})
		if _, isGiven := c.Given.Lookup(name); matches && !isGiven && value != "" {
			c.passed = c.passed.With(entry)
		}
	}
}

// checkShared fails if the user's settings choose a provider and the sandbox's choose none.
func (c *chooser) checkShared(own, inside string) error {
	if own == "" || inside != "" {
		return nil
	}
	return protocol.Errorf(protocol.KindRefused, "your settings for %s choose %s, and the sandbox does not have them", c.agent.Name, own).
		WithHint("take `share_config = false` out of the config, or name a provider in the sandbox's own settings")
}

// checkEnforced fails if settings inside overrule the machine's choice of a provider, which outside they could not.
func (c *chooser) checkEnforced() error {
	for _, keys := range c.agent.Adapter.Setup.Decided(c.Own) {
		enforced, inside := c.Own.enforced().get(settingAt(keys)), c.Inside.get(settingAt(keys))
		if inside.Exists() && inside.Str != geminiAuthReference && inside.String() != enforced.String() {
			return protocol.Errorf(protocol.KindRefused, "this machine's settings for %s enforce %s, and those in the sandbox have another value",
				c.agent.Name, strings.Join(keys, ".")).WithHint("take it out of the project's settings, or out of those that were changed inside")
		}
	}
	return nil
}
