package egress

import (
	"net/netip"
	"slices"

	"github.com/berth/berth/session/internal/lazy"
)

// Policy says where a sandbox may go. The zero value allows every public address.
type Policy struct {
	// Listed closes the public addresses too, apart from those that Allow matches.
	Listed      bool
	Allow, Deny []Rule
}

// Refusal is the error for a destination that the policy does not allow.
type Refusal struct {
	Reason string
	// Rule would allow it. It is "" if a rule denies it.
	Rule string
}

func (r *Refusal) Error() string { return r.Reason }

func denied(t Target, by Rule) *Refusal {
	return &Refusal{Reason: t.String() + " is denied by the rule " + by.String()}
}

func unlisted(t Target) *Refusal {
	return &Refusal{Reason: t.String() + " is not on the sandbox's allow list", Rule: t.String()}
}

func (p Policy) allowsName(t Target) bool {
	return !p.Listed || slices.ContainsFunc(p.Allow, func(r Rule) bool { return r.matchesName(t) })
}

// screen refuses what it can without a look-up, which would itself carry the name out.
// A trusted target is one that the user named, so only Deny applies to it.
func (p Policy) screen(t Target, trusted bool) *Refusal {
	if i := slices.IndexFunc(p.Deny, func(r Rule) bool { return r.matchesName(t) }); i >= 0 {
		return denied(t, p.Deny[i])
	}
	_, isName := netip.ParseAddr(t.Host)
	if trusted || isName == nil || p.allowsName(t) || slices.ContainsFunc(p.Allow, func(r Rule) bool { return r.addresses.IsValid() && r.hasPort(t.Port) }) {
		return nil
	}
	return unlisted(t)
}

// localName matches the names that are set aside for private networks, and those with no domain.
var localName = lazy.Regexp(`^[^.]*$|\.(local|localhost|localdomain|internal|home\.arpa)$`)

// judge decides on one address of a target. The zero address stands for one that only the upstream proxy can look up.
func (p Policy) judge(t Target, trusted bool, addr netip.Addr, own []netip.Addr) *Refusal {
	if i := slices.IndexFunc(p.Deny, func(r Rule) bool { return r.matchesName(t) || r.matchesAddress(addr, t.Port) }); i >= 0 {
		return denied(t, p.Deny[i])
	}
	allowed := func(matches func(Rule) bool) bool { return slices.ContainsFunc(p.Allow, matches) }
	switch kind := whyClosed(addr, own); {
	case trusted:
	case !addr.IsValid():
		if localName().MatchString(t.Host) && !allowed(func(r Rule) bool { return r.name != "*" && r.matchesName(t) }) {
			return &Refusal{Reason: t.Host + " is the name of a local machine", Rule: t.String()}
		}
		if !p.allowsName(t) {
			return unlisted(t)
		}
	case kind != "":
		if !allowed(func(r Rule) bool { return r.opens(addr, t.Port) }) {
			at := Target{plain(addr).String(), t.Port}
			if at.Host != t.Host {
				kind = "at " + at.Host + ", " + kind
			}
			return &Refusal{Reason: t.Host + " is " + kind + ", which only a rule that names the address opens", Rule: at.String()}
		}
	case !p.allowsName(t) && !allowed(func(r Rule) bool { return r.matchesAddress(addr, t.Port) }):
		return unlisted(t)
	}
	return nil
}
