// Package egress is a sandbox's way out: an HTTP proxy that runs on the host,
// decides and dials. It knows nothing of how connections reach it.
package egress

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"time"
)

// Network is the host's view of the network.
type Network struct {
	Resolve func(ctx context.Context, host string) ([]netip.Addr, error)
	Dial    func(ctx context.Context, address netip.AddrPort) (net.Conn, error)
	// Own lists the host's own addresses, which may well be public ones.
	Own func() ([]netip.Addr, error)
}

// System is the real network.
func System() Network {
	return Network{
		Resolve: func(ctx context.Context, host string) ([]netip.Addr, error) {
			return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		},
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

func isPublic(addr netip.Addr, own []netip.Addr) bool {
	addr = addr.Unmap().WithZone("")
	if nat64.Contains(addr) {
		addr = netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
	}
	return (addr.Is4() || globalUnicast.Contains(addr)) && !slices.Contains(own, addr) &&
		!slices.ContainsFunc(special, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// refusal is the error for a destination that the policy does not allow.
type refusal string

func (r refusal) Error() string {
	return fmt.Sprintf("%s is the host's own address or a private one, and a sandbox may reach only public addresses", string(r))
}

const (
	connectTimeout = 30 * time.Second
	// attemptTimeout lets the next address have its turn when one is unreachable.
	attemptTimeout = 5 * time.Second
)

// connect dials the very address that it checked, so a name that resolves
// differently a moment later gains nothing.
func (n Network) connect(ctx context.Context, hostPort string) (net.Conn, error) {
	host, portText, err := net.SplitHostPort(hostPort)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if err != nil || portErr != nil || host == "" {
		return nil, fmt.Errorf("%q is not a host and a port", hostPort)
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	addrs, err := n.allowed(ctx, host)
	if err != nil {
		return nil, err
	}
	for _, addr := range addrs[:len(addrs)-1] {
		attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
		conn, err := n.Dial(attempt, netip.AddrPortFrom(addr.Unmap(), uint16(port)))
		cancel()
		if err == nil {
			return conn, nil
		}
	}
	return n.Dial(ctx, netip.AddrPortFrom(addrs[len(addrs)-1].Unmap(), uint16(port)))
}

// allowed returns at least one address, or an error.
func (n Network) allowed(ctx context.Context, host string) ([]netip.Addr, error) {
	literal, err := netip.ParseAddr(host)
	addrs := []netip.Addr{literal}
	if err != nil {
		if addrs, err = n.Resolve(ctx, host); err != nil {
			return nil, err
		}
	}
	own, err := n.Own()
	if err != nil {
		return nil, fmt.Errorf("list the host's own addresses: %w", err)
	}
	addrs = slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool { return !isPublic(addr, own) })
	if len(addrs) == 0 {
		return nil, refusal(host)
	}
	return addrs, nil
}
