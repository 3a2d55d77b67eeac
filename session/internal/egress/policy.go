package egress

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/idna"

	"github.com/berth/berth/rpc/protocol"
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

// checkName refuses what it can without a look-up, which would itself carry the name out.
// A trusted target is one that the user named, so only Deny applies to it.
func (p Policy) checkName(t Target, trusted bool) *Refusal {
	if i := slices.IndexFunc(p.Deny, func(r Rule) bool { return r.matchesName(t) }); i >= 0 {
		return denied(t, p.Deny[i])
	}
	_, isName := netip.ParseAddr(t.Host)
	if trusted || isName == nil || p.allowsName(t) ||
		slices.ContainsFunc(p.Allow, func(r Rule) bool { return r.addresses.IsValid() && r.hasPort(t.Port) }) {
		return nil
	}
	return unlisted(t)
}

// localName matches the names that are set aside for private networks, and those with no domain.
var localName = lazy.Regexp(`^[^.]*$|\.(local|localhost|localdomain|internal|home\.arpa)$`)

// checkAddress decides on one address of a target. The zero address stands for one that only the upstream proxy can look up.
func (p Policy) checkAddress(t Target, trusted bool, addr netip.Addr, own []netip.Addr) *Refusal {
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

// Target is where a sandbox asks to go.
type Target struct {
	// Host is a name in lower-case ASCII, or an address.
	Host string
	Port uint16
}

func (t Target) String() string { return net.JoinHostPort(t.Host, strconv.Itoa(int(t.Port))) }

// ParseTarget reads HOST:PORT.
func ParseTarget(text string) (Target, error) {
	host, port, err := net.SplitHostPort(text)
	t := Target{cleanHost(host), parsePort(port)}
	if err != nil || t.Host == "" || t.Port == 0 {
		return t, fmt.Errorf("%.300q is not a host and a port", text)
	}
	return t, nil
}

var (
	hostName = lazy.Regexp(`^([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62}$`)
	// Some resolvers take 127.1 or 0x7f000001 for an address, which no rule would match.
	endsInNumber = lazy.Regexp(`(^|\.)(\d+|0x[0-9a-f]*)$`)
	toASCII      = idna.New(idna.MapForLookup(), idna.StrictDomainName(false), idna.CheckHyphens(false))
)

// cleanHost gives a host its one spelling, or is "" if it is none.
func cleanHost(host string) string {
	if addr, err := netip.ParseAddr(host); err == nil {
		return addr.Unmap().WithZone("").String()
	}
	host, err := toASCII.ToASCII(host)
	// The library encodes some names that it then refuses to read, such as those that are not UTF-8.
	if err == nil && strings.Contains(host, "xn--") {
		host, err = toASCII.ToASCII(host)
	}
	host = strings.TrimSuffix(host, ".")
	if err != nil || len(host) > 253 || !hostName().MatchString(host) || endsInNumber().MatchString(host) {
		return ""
	}
	return host
}

// parsePort is 0 for what is none.
func parsePort(text string) uint16 {
	if port, err := strconv.ParseUint(text, 10, 16); err == nil {
		return uint16(port)
	}
	return 0
}

// Rule matches destinations by name or by address, and perhaps by port.
type Rule struct {
	// name is "*", "*.DOMAIN", a preset or a host, unless addresses is set.
	name      string
	addresses netip.Prefix
	// first and last are 0 for any port.
	first, last uint16
}

// ParseRule reads HOST, *.DOMAIN, *, @PRESET, ADDRESS or CIDR, each perhaps with :PORT or :FIRST-LAST.
func ParseRule(text string) (Rule, error) {
	var r Rule
	host, ports, hasPorts := splitRule(strings.TrimSpace(text))
	if hasPorts {
		first, last, isRange := strings.Cut(ports, "-")
		r.first, r.last = parsePort(first), parsePort(last)
		if !isRange {
			r.last = r.first
		}
		host = cmp.Or(host, "*")
	}
	if strings.HasPrefix(host, "@") && presets[host] == nil {
		return r, errNoPreset(host)
	}
	domain, wild := strings.CutPrefix(host, "*.")
	clean := cleanHost(domain)
	if addr, err := netip.ParseAddr(clean); err == nil && !wild {
		r.addresses = netip.PrefixFrom(plain(addr), plain(addr).BitLen())
	} else if prefix, prefixErr := netip.ParsePrefix(host); prefixErr == nil && !wrapsIPv4(prefix) {
		r.addresses = prefix.Masked()
	} else if host == "*" || presets[host] != nil {
		r.name = host
	} else if err != nil && clean != "" {
		r.name = strings.TrimSuffix(host, domain) + clean
	}
	if r.name == "" && !r.addresses.IsValid() || hasPorts && (r.first == 0 || r.last < r.first) {
		hint := "write HOST, *.DOMAIN, an address or a CIDR range, perhaps with :PORT, as in *.example.com:443"
		if strings.Contains(text, "://") {
			hint = "write the host alone, with no scheme or path, as in example.com"
		}
		return r, protocol.Errorf(protocol.KindInvalidParams, "%q is not a network rule", text).WithHint("%s", hint)
	}
	return r, nil
}

// wrapsIPv4 reports a range that could match nothing, since its addresses are matched as the IPv4 ones that they hold.
func wrapsIPv4(p netip.Prefix) bool {
	return p.Addr().Is4In6() || p.Bits() >= nat64.Bits() && nat64.Contains(p.Addr())
}

func splitRule(text string) (host, ports string, hasPorts bool) {
	if host, ports, err := net.SplitHostPort(text); err == nil {
		return host, ports, true
	}
	if inner, ok := strings.CutPrefix(text, "["); ok && strings.HasSuffix(inner, "]") {
		return strings.TrimSuffix(inner, "]"), "", false
	}
	return text, "", false
}

// ParseRules is ParseRule for a list.
func ParseRules(texts []string) (rules []Rule, err error) {
	for _, text := range texts {
		rule, err := ParseRule(text)
		if err != nil {
			return nil, err
		}
		rules = append(rules, rule)
	}
	return rules, nil
}

// String is the rule's one spelling.
func (r Rule) String() string {
	host := r.name
	if r.addresses.IsSingleIP() {
		host = r.addresses.Addr().String()
	} else if r.addresses.IsValid() {
		host = r.addresses.String()
	}
	switch r.first {
	case 0:
		return host
	case r.last:
		return net.JoinHostPort(host, fmt.Sprint(r.first))
	}
	return net.JoinHostPort(host, fmt.Sprint(r.first, "-", r.last))
}

func (r Rule) hasPort(port uint16) bool { return r.first == 0 || r.first <= port && port <= r.last }

func (r Rule) matchesName(t Target) bool {
	suffix, wild := strings.CutPrefix(r.name, "*")
	return r.hasPort(t.Port) && (r.name == t.Host || wild && strings.HasSuffix(t.Host, suffix) || slices.Contains(presets[r.name], t.Host))
}

func (r Rule) matchesAddress(addr netip.Addr, port uint16) bool {
	return r.hasPort(port) && (r.addresses.Contains(plain(addr)) || r.name == "localhost" && plain(addr).IsLoopback())
}

// opens is matchesAddress for an address that is not public. A name opens none, since its owner chooses where it leads.
func (r Rule) opens(addr netip.Addr, port uint16) bool {
	return r.matchesAddress(addr, port) && (r.name != "" || r.addresses.IsSingleIP() || isClosedRange(r.addresses))
}

// OpensPrivate reports whether the rule opens any address on a private network.
func (r Rule) OpensPrivate() bool {
	return r.addresses.IsValid() && !r.addresses.Addr().IsLoopback() && isClosedRange(r.addresses)
}

// Covers reports whether the rule matches all that other does.
func (r Rule) Covers(other Rule) bool {
	if r.first != 0 && (other.first < r.first || other.last > r.last) {
		return false
	}
	if other.name != "" {
		return r.matchesName(Target{other.name, other.first})
	}
	// A range that is wider than the loopback's begins outside it.
	first := other.addresses.Addr()
	return r.name == "*" || r.name == "localhost" && first.IsLoopback() ||
		r.addresses.Contains(first) && r.addresses.Bits() <= other.addresses.Bits()
}

// Lifts reports whether allowing the rule does what needed, the rule of a Refusal, would do.
func (r Rule) Lifts(needed Rule) bool {
	if addr := needed.addresses.Addr(); addr.IsValid() && whyClosed(addr, nil) != "" {
		return r.opens(addr, needed.first)
	}
	return r.Covers(needed)
}
