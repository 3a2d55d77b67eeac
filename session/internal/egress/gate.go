package egress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"net/url"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest/stream"
)

// Gate is where every connection of one sandbox is decided and dialled.
type Gate struct {
	Network
	Outside
	// Report hears of each attempt, with its failure if any. It must not block.
	Report func(Target, error)
	// Advice returns the text that tells a program in the sandbox how the user can allow a rule.
	Advice func(rule string) string

	mu     sync.Mutex // guards policy and open
	policy Policy
	open   map[*activeRoute]bool
}

// route is a decision to let a target be reached.
type route struct {
	Target
	trusted bool
	// addrs have been checked. With via they may be one zero address.
	addrs, own []netip.Addr
	// via is the upstream proxy, if one is to be asked.
	via *url.URL
}

// activeRoute is a connection or a request that is open on a route, and that a new policy may have to end.
type activeRoute struct {
	route
	io.Closer
}

// SetPolicy acts at once: it also ends what the new policy would not have let begin.
func (g *Gate) SetPolicy(policy Policy) {
	g.mu.Lock()
	g.policy = policy
	var ended []*activeRoute
	for p := range g.open {
		if p.refusal(policy) != nil {
			ended = append(ended, p)
		}
	}
	g.mu.Unlock()
	for _, p := range ended {
		_ = p.Close()
	}
}

func (r route) refusal(policy Policy) *Refusal {
	for _, addr := range r.addrs {
		if refusal := policy.checkAddress(r.Target, r.trusted, addr, r.own); refusal != nil {
			return refusal
		}
	}
	return nil
}

// enter registers something that is open on a route. If the policy stops allowing the route before leave is called,
// the gate calls closer.
func (g *Gate) enter(r route, closer io.Closer) (leave func(), err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	// The policy may have changed since the decision.
	if refusal := r.refusal(g.policy); refusal != nil {
		return nil, refusal
	}
	p := &activeRoute{r, closer}
	if g.open == nil {
		g.open = map[*activeRoute]bool{}
	}
	g.open[p] = true
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.open, p)
	}, nil
}

const (
	// lookUpTimeout is short, because a network with an upstream proxy often has no DNS for the outside.
	lookUpTimeout = 2 * time.Second
	maxAddresses  = 16
)

// decide looks a name up once, so one that resolves differently a moment later gains nothing.
func (g *Gate) decide(ctx context.Context, t Target, scheme string, trusted bool) (route, error) {
	g.mu.Lock()
	policy := g.policy
	g.mu.Unlock()
	r := route{Target: t, trusted: trusted}
	if refusal := policy.checkName(t, trusted); refusal != nil {
		return r, refusal
	}
	var err error
	if r.via, err = g.proxyFor(scheme, t); err != nil {
		return r, err
	}
	if r.own, err = g.Own(); err != nil {
		return r, fmt.Errorf("list the host's own addresses: %w", err)
	}
	timeout := connectTimeout
	if r.via != nil {
		timeout = lookUpTimeout
	}
	found, err := g.lookUp(ctx, t.Host, timeout)
	switch {
	case err == nil:
	case r.via != nil:
		found = []netip.Addr{{}}
	case !trusted && !policy.allowsName(t):
		return r, unlisted(t)
	default:
		return r, err
	}
	var first *Refusal
	for _, addr := range found {
		if refusal := policy.checkAddress(t, trusted, addr, r.own); refusal == nil {
			r.addrs = append(r.addrs, addr)
		} else {
			first = cmp.Or(first, refusal)
		}
	}
	// The upstream proxy chooses among the addresses itself.
	if len(r.addrs) == 0 || r.via != nil && first != nil {
		return r, first
	}
	return r, nil
}

// lookUp returns at least one address, or an error.
func (g *Gate) lookUp(ctx context.Context, host string, timeout time.Duration) ([]netip.Addr, error) {
	if literal, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{literal}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	addrs, err := g.Resolve(ctx, host)
	// The resolver's own words name the host's DNS server.
	if dns, ok := errors.AsType[*net.DNSError](err); ok && dns.IsNotFound || err == nil && len(addrs) == 0 {
		return nil, fmt.Errorf("there is no host %s", host)
	}
	if err != nil {
		return nil, fmt.Errorf("%s could not be looked up", host)
	}
	return addrs[:min(len(addrs), maxAddresses)], nil
}

// tracked is a connection that the gate can end.
type tracked struct {
	net.Conn
	leave func()
}

func (c tracked) CloseWrite() error { return c.Conn.(stream.Duplex).CloseWrite() }

func (c tracked) Close() error {
	c.leave()
	return c.Conn.Close()
}

// dial makes a byte stream to the route's target.
func (g *Gate) dial(ctx context.Context, r route) (conn net.Conn, err error) {
	if r.via != nil {
		conn, err = g.tunnelVia(ctx, r.via, r.Target)
	} else {
		var addr netip.Addr
		conn, addr, err = g.dialAny(ctx, r.addrs, r.Port)
		r.addrs = []netip.Addr{addr}
	}
	if err != nil {
		return nil, err
	}
	leave, err := g.enter(r, conn)
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return tracked{conn, leave}, nil
}

// connect decides on a target, dials it and reports.
func (g *Gate) connect(ctx context.Context, t Target) (conn net.Conn, err error) {
	r, err := g.decide(ctx, t, "https", false)
	if err == nil {
		conn, err = g.dial(ctx, r)
	}
	g.Report(t, err)
	return conn, err
}

// explain words a failure for a program in the sandbox, in one line of ASCII.
func (g *Gate) explain(err error) string {
	text := "berth: " + err.Error()
	if refusal, ok := errors.AsType[*Refusal](err); ok && refusal.Rule != "" {
		text += "; " + g.Advice(refusal.Rule)
	}
	return notPlain().ReplaceAllString(text, " ")
}
