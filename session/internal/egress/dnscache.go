package egress

import (
	"context"
	"net/netip"
	"sync"
	"time"
)

const (
	// dnsLifetime is below the TTL of nearly every record. The system's resolver does not tell the real one.
	dnsLifetime = 10 * time.Second
	maxDNSNames = 1024
)

// dnsCache keeps the addresses of names for a moment. Behind a proxy, pnpm and Yarn open a connection for each package, and
// a DNS server that drops some of those hundreds of queries holds up the install for seconds each time.
type dnsCache struct {
	lookUp func(ctx context.Context, host string) ([]netip.Addr, error)

	mu      sync.Mutex
	answers map[string]dnsAnswer
}

type dnsAnswer struct {
	addrs   []netip.Addr
	expires time.Time
}

// resolve keeps no failure. Callers share the result, and must not change it. Go's resolver merges the lookups that overlap.
func (c *dnsCache) resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	c.mu.Lock()
	known := c.answers[host]
	c.mu.Unlock()
	if time.Now().Before(known.expires) {
		return known.addrs, nil
	}
	addrs, err := c.lookUp(ctx, host)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.answers == nil || len(c.answers) >= maxDNSNames {
		c.answers = map[string]dnsAnswer{}
	}
	c.answers[host] = dnsAnswer{addrs: addrs, expires: time.Now().Add(dnsLifetime)}
	return addrs, nil
}
