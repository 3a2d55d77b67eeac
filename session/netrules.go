package session

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/store"
)

// rulesOf adds up an instance's own rules and those that came later.
func rulesOf(instance store.Instance, record store.Record) protocol.NetRules {
	rules := protocol.NetRules{Listed: instance.Listed, Allow: []string{}, Deny: []string{}}
	rules.Allow, rules.Deny = union(rules.Allow, instance.Rules.Allow, record.LaterRules.Allow), union(rules.Deny, instance.Rules.Deny, record.LaterRules.Deny)
	if instance.Listed {
		rules.Allow = union(rules.Allow, record.AgentHosts)
	}
	return rules
}

// union returns a new list, with those items of the others that the first lacks.
func union[T comparable](first []T, others ...[]T) []T {
	all := slices.Clone(first)
	for _, item := range slices.Concat(others...) {
		if !slices.Contains(all, item) {
			all = append(all, item)
		}
	}
	return all
}

// enforce is for the holder of ruling.
func (w *way) enforce(record store.Record) error {
	rules := rulesOf(w.instance, record)
	allow, err := egress.ParseRules(rules.Allow)
	deny, denyErr := egress.ParseRules(rules.Deny)
	if err = cmp.Or(err, denyErr); err == nil {
		w.gate.SetPolicy(egress.Policy{Listed: rules.Listed, Allow: allow, Deny: deny})
	}
	return err
}

// changeRules takes no turn, so that it also reaches a sandbox whose creation waits for a host.
func (s *Sandbox) changeRules(change func(*store.Record)) error {
	s.ruling.Lock()
	defer s.ruling.Unlock()
	if err := s.amend(change); err != nil || s.way.Load() == nil {
		return err
	}
	return s.way.Load().enforce(s.snapshot())
}

// admitHosts adds an agent's own hosts to the allow list, if there is one.
func (s *Sandbox) admitHosts(hosts []string) error {
	record := s.snapshot()
	hosts = slices.DeleteFunc(hosts, func(host string) bool {
		_, err := egress.ParseRule(host)
		return err != nil || slices.Contains(record.AgentHosts, host)
	})
	if !record.Listed || len(hosts) == 0 {
		return nil
	}
	return s.changeRules(func(r *store.Record) { r.AgentHosts = union(r.AgentHosts, hosts) })
}

// Allow opens what a rule matches, and closes nothing. With no rule it changes nothing.
func (s *Sandbox) Allow(_ context.Context, caller Caller, text string) (protocol.NetRules, error) {
	rules, err := s.addRule(text, func(rules *store.Rules, rule egress.Rule) error {
		rules.Allow, rules.Deny = union(rules.Allow, []string{rule.String()}), without(rules.Deny, rule.String())
		deny, err := egress.ParseRules(slices.Concat(s.snapshot().Rules.Deny, rules.Deny))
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
		s.warnOfClosedAddress(caller, text, rules.Allow)
	}
	return rules, err
}

// warnOfClosedAddress tells a user whose new rule matches a destination that stays closed for where it leads. It names the latest.
func (s *Sandbox) warnOfClosedAddress(caller Caller, text string, allowed []string) {
	// They are all in force.
	rule, _ := egress.ParseRule(text)
	all, _ := egress.ParseRules(allowed)
	for _, entry := range slices.Backward(s.traffic.load(s).Entries()) {
		needed, err := egress.ParseRule(entry.Rule)
		if err == nil && rule.Covers(ruleFor(entry)) && !slices.ContainsFunc(all, func(r egress.Rule) bool { return r.Lifts(needed) }) {
			s.registry.onHost(caller).Warn(fmt.Sprintf("%s; `berth net allow %s %s` does", entry.Reason, s.snapshot().Name, entry.Rule))
			return
		}
	}
}

// Deny closes what a rule matches, open connections included. With no rule it changes nothing.
func (s *Sandbox) Deny(_ context.Context, _ Caller, text string) (protocol.NetRules, error) {
	return s.addRule(text, func(rules *store.Rules, rule egress.Rule) error {
		rules.Allow, rules.Deny = without(rules.Allow, rule.String()), union(rules.Deny, []string{rule.String()})
		return nil
	})
}

func without(list []string, item string) []string {
	return slices.DeleteFunc(slices.Clone(list), func(other string) bool { return other == item })
}

func (s *Sandbox) addRule(text string, add func(*store.Rules, egress.Rule) error) (protocol.NetRules, error) {
	if record := s.snapshot(); record.Network != protocol.NetworkProxy {
		return protocol.NetRules{}, errNoRules(record.Network)
	}
	var err error
	if text != "" {
		var rule egress.Rule
		if rule, err = egress.ParseRule(text); err != nil {
			return protocol.NetRules{}, err
		}
		saveErr := s.changeRules(func(r *store.Record) {
			later := r.LaterRules
			if err = add(&later, rule); err == nil {
				r.LaterRules = later
			}
		})
		err = cmp.Or(err, saveErr)
	}
	record := s.snapshot()
	return rulesOf(record.Instance, record), err
}

func errNoRules(network protocol.Network) error {
	return protocol.Errorf(protocol.KindUnsupported, "the network %q has no rules", network).WithHint("they need a sandbox with --network proxy")
}

// cleanRules gives each rule its one spelling.
func cleanRules(texts []string) ([]string, error) {
	rules, err := egress.ParseRules(texts)
	clean := slices.Clone(texts)
	for i, rule := range rules {
		clean[i] = rule.String()
	}
	return clean, err
}
