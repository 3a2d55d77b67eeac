package network

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/store"
)

// rulesOf adds up an instance's own rules and those that came later.
func rulesOf(instance store.Instance, record store.Record) protocol.NetRules {
	rules := protocol.NetRules{Listed: instance.Listed, Allow: []string{}, Deny: []string{}}
	rules.Allow = config.Union(rules.Allow, instance.Rules.Allow, record.LaterRules.Allow)
	rules.Deny = config.Union(rules.Deny, instance.Rules.Deny, record.LaterRules.Deny)
	if instance.Listed {
		rules.Allow = config.Union(rules.Allow, record.AgentHosts)
	}
	return rules
}

// enforce needs rulesMu.
func (e *egressSession) enforce(record store.Record) error {
	rules := rulesOf(e.instance, record)
	allow, err := egress.ParseRules(rules.Allow)
	deny, denyErr := egress.ParseRules(rules.Deny)
	if err = cmp.Or(err, denyErr); err == nil {
		e.gate.SetPolicy(egress.Policy{Listed: rules.Listed, Allow: allow, Deny: deny})
	}
	return err
}

// changeRules does not wait for other operations, so a user can open a host that a set-up command is waiting for.
func (n *Network) changeRules(change func(*store.Record)) error {
	n.rulesMu.Lock()
	defer n.rulesMu.Unlock()
	if err := n.Record.Update(change); err != nil || n.session.Load() == nil {
		return err
	}
	return n.session.Load().enforce(n.Record.Get())
}

// AllowAgentHosts adds an agent's own hosts to the allow list, if there is one.
func (n *Network) AllowAgentHosts(hosts []string) error {
	record := n.Record.Get()
	hosts = slices.DeleteFunc(hosts, func(host string) bool {
		_, err := egress.ParseRule(host)
		return err != nil || slices.Contains(record.AgentHosts, host)
	})
	if !record.Listed || len(hosts) == 0 {
		return nil
	}
	return n.changeRules(func(r *store.Record) { r.AgentHosts = config.Union(r.AgentHosts, hosts) })
}

// Allow opens what a rule matches, and closes nothing. With no rule it changes nothing.
func (n *Network) Allow(caller hostguard.Caller, text string) (protocol.NetRules, error) {
	rules, err := n.addRule(text, func(rules *store.Rules, rule egress.Rule) error {
		rules.Allow, rules.Deny = config.Union(rules.Allow, []string{rule.String()}), without(rules.Deny, rule.String())
		deny, err := egress.ParseRules(slices.Concat(n.Record.Get().Rules.Deny, rules.Deny))
		if i := slices.IndexFunc(deny, func(other egress.Rule) bool { return other.Covers(rule) }); i >= 0 {
			hint := "it is one of the sandbox's options; if it is in the config, take it out and run `berth recreate`"
			if slices.Contains(rules.Deny, deny[i].String()) {
				hint = "allowing that very rule lifts it"
			}
			return protocol.Errorf(protocol.KindRefused, "%s is denied by the rule %s, and deny beats allow", rule, deny[i]).WithHint("%s", hint)
		}
		return err
	})
	if err == nil && text != "" {
		n.warnOfClosedAddress(caller, text, rules.Allow)
	}
	return rules, err
}

// warnOfClosedAddress warns if a new rule matches a refused destination that stays closed, because its name
// resolves to a private address. It names the latest such destination.
func (n *Network) warnOfClosedAddress(caller hostguard.Caller, text string, allowed []string) {
	// These have all been parsed before.
	rule, _ := egress.ParseRule(text)
	all, _ := egress.ParseRules(allowed)
	for _, entry := range slices.Backward(n.log().Entries()) {
		needed, err := egress.ParseRule(entry.Rule)
		if err == nil && rule.Covers(ruleFor(entry)) && !slices.ContainsFunc(all, func(r egress.Rule) bool { return r.Lifts(needed) }) {
			caller.Warn(fmt.Sprintf("%s; `berth net allow %s %s` does", entry.Reason, n.Record.Get().Name, entry.Rule))
			return
		}
	}
}

// Deny closes what a rule matches, open connections included. With no rule it changes nothing.
func (n *Network) Deny(text string) (protocol.NetRules, error) {
	return n.addRule(text, func(rules *store.Rules, rule egress.Rule) error {
		rules.Allow, rules.Deny = without(rules.Allow, rule.String()), config.Union(rules.Deny, []string{rule.String()})
		return nil
	})
}

func without(list []string, item string) []string {
	return slices.DeleteFunc(slices.Clone(list), func(other string) bool { return other == item })
}

func (n *Network) addRule(text string, add func(*store.Rules, egress.Rule) error) (protocol.NetRules, error) {
	if record := n.Record.Get(); record.Network != protocol.NetworkProxy {
		return protocol.NetRules{}, ErrNoRules(record.Network)
	}
	var err error
	if text != "" {
		var rule egress.Rule
		if rule, err = egress.ParseRule(text); err != nil {
			return protocol.NetRules{}, err
		}
		saveErr := n.changeRules(func(r *store.Record) {
			later := r.LaterRules
			if err = add(&later, rule); err == nil {
				r.LaterRules = later
			}
		})
		err = cmp.Or(err, saveErr)
	}
	record := n.Record.Get()
	return rulesOf(record.Instance, record), err
}

// ErrNoRules is the error for rules on a network that does not go through the proxy.
func ErrNoRules(network protocol.Network) error {
	return protocol.Errorf(protocol.KindUnsupported, "the network %q has no rules", network).
		WithHint("they need a sandbox with --network proxy")
}

// CleanRules gives each rule its one spelling.
func CleanRules(texts []string) ([]string, error) {
	rules, err := egress.ParseRules(texts)
	clean := slices.Clone(texts)
	for i, rule := range rules {
		clean[i] = rule.String()
	}
	return clean, err
}
