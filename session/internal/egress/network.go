// Package egress is a sandbox's way out: proxies and relays that run on the host,
// decide and dial. It knows nothing of how connections reach it, or of where keys are kept.
package egress

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"
)

// Network is the host's view of the network.
type Network struct {
	Resolve func(ctx context.Context, host string) ([]netip.Addr, error)
	Dial    func(ctx context.Context, address netip.AddrPort) (net.Conn, error)
	// Own lists the host's own addresses, which may well be public ones.
	Own func() ([]netip.Addr, error)
	// TestServer, if set, stands in for every service and token endpoint that the broker reaches over HTTPS.
	TestServer netip.AddrPort
}

// System is the real network. testFile may hold the address of a TestServer on the loopback. It lies beside the stored keys and
// logins, so whoever can write it can read those anyway, and no config, variable or sandbox has a say.
func System(testFile string) Network {
	text, _ := os.ReadFile(testFile) // only tests have one
	server, _ := netip.ParseAddrPort(string(text))
	if !server.Addr().IsLoopback() {
		server = netip.AddrPort{}
	}
	names := &dnsCache{lookUp: func(ctx context.Context, host string) ([]netip.Addr, error) {
		return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	}}
	return Network{
		TestServer: server,
		Resolve:    names.resolve,
		Dial: func(ctx context.Context, address netip.AddrPort) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address.String())
		},
		Own: func() ([]netip.Addr, error) {
			assigned, err := net.InterfaceAddrs()
			var own []netip.Addr
			for _, a := range assigned {
				if prefix, err := netip.ParsePrefix(a.String()); err == nil {
					own = append(own, prefix.Addr())
				}
			}
			return own, err
		},
	}
}

var (
	// globalUnicast is all of IPv6 that is handed out for the internet.
	globalUnicast = netip.MustParsePrefix("2000::/3")
	// nat64 holds an IPv4 address in its last four bytes.
	nat64 = netip.MustParsePrefix("64:ff9b::/96")

	// special lists what IANA's special-purpose registries mark as not globally
	// reachable, the tunnel ranges that can wrap such an address, and the one
	// public address that a cloud uses for its metadata service.
	special = prefixes(
		"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
		"192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24",
		"203.0.113.0/24", "224.0.0.0/3", "168.63.129.16/32",
		"2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20",
	)
)

func prefixes(texts ...string) []netip.Prefix {
	parsed := make([]netip.Prefix, len(texts))
	for i, text := range texts {
		parsed[i] = netip.MustParsePrefix(text)
	}
	return parsed
}

// plain gives an address the one form in which rules are matched against it.
func plain(addr netip.Addr) netip.Addr {
	addr = addr.Unmap().WithZone("")
	if nat64.Contains(addr) {
		return netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
	}
	return addr
}

// whyClosed says what kind of address one is that only a rule can open, or "" for a public one.
func whyClosed(addr netip.Addr, own []netip.Addr) string {
	addr = plain(addr)
	switch {
	case addr.IsLoopback() || addr.IsUnspecified() || slices.Contains(own, addr):
		return "an address of the host itself"
	case addr.IsLinkLocalUnicast():
		return "a link-local address"
	case !addr.Is4() && !globalUnicast.Contains(addr) ||
		slices.ContainsFunc(special, func(p netip.Prefix) bool { return p.Contains(addr) }):
		return "a private address"
	}
	return ""
}

// isClosedRange reports whether a range has no public address. One that has, such as 0.0.0.0/0, names no private one.
func isClosedRange(r netip.Prefix) bool {
	return r.Addr().Is6() && !r.Overlaps(globalUnicast) && !r.Overlaps(nat64) ||
		slices.ContainsFunc(special, func(p netip.Prefix) bool { return p.Contains(r.Addr()) && p.Bits() <= r.Bits() })
}

const (
	connectTimeout = 30 * time.Second
	// headStart is how long an address has before the next is tried beside it (RFC 8305, section 5).
	headStart = 250 * time.Millisecond
)

// dialAny connects to the first of addrs that answers.
func (n Network) dialAny(ctx context.Context, addrs []netip.Addr, port uint16) (net.Conn, netip.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	type attempt struct {
		conn net.Conn
		addr netip.Addr
		err  error
	}
	attempts, pending := make(chan attempt), 0
	for {
		var next <-chan time.Time
		if len(addrs) > 0 {
			go func(addr netip.Addr) {
				conn, err := n.Dial(ctx, netip.AddrPortFrom(addr.Unmap(), port))
				select {
				case attempts <- attempt{conn, addr, err}:
				case <-ctx.Done():
					if err == nil {
						_ = conn.Close()
					}
				}
			}(addrs[0])
			addrs, pending, next = addrs[1:], pending+1, time.After(headStart)
		}
		select {
		case a := <-attempts:
			pending--
			if a.err == nil || pending+len(addrs) == 0 {
				return a.conn, a.addr, a.err
			}
		case <-next:
		case <-ctx.Done():
			return nil, netip.Addr{}, fmt.Errorf("connect: %w", ctx.Err())
		}
	}
}
