package agent

import (
	"cmp"
	"net/url"
	"slices"

	"github.com/berth/berth/rpc/protocol"
)

// noKey is lent to a server that needs none, since the broker is the way to the host's loopback and to a private network.
const noKey = "none"

// checkAddress sees to it that the user's address for one of the three usual APIs holds, with a key of theirs or without.
func (c *chooser) checkAddress(p provider) error {
	address := c.Caller.Get(p.address)
	switch {
	case p.listed || address == "" || c.Given.Get(p.address) != "":
	case p.hasKey(c.Given):
		// Another key than the user's own may be meant for the usual address.
		isOwn := func(name string) bool { return c.Given.Get(name) != "" && c.Given.Get(name) == c.Caller.Get(name) }
		if c.redirected != "" || slices.ContainsFunc(p.keys, isOwn) {
			c.pass(p.address)
			return c.checkRelayed(address)
		}
	case isLoopback(address) && !p.hasKey(c.Caller) && !c.Stores(p.service) && !c.Logins.LoggedIn && c.checkRelayed(address) != nil:
		c.Caller = c.Caller.With(p.keys[0] + "=" + noKey)
	}
	return nil
}

// isLoopback reports whether a program inside would look for an address in the sandbox itself, and not ask the proxy.
func isLoopback(address string) bool {
	parsed, err := url.Parse(address)
	return err == nil && slices.Contains([]string{"localhost", "127.0.0.1", "::1", "0.0.0.0"}, parsed.Hostname())
}

// checkRelayed is for an address that the agent goes to by itself.
func (c *chooser) checkRelayed(address string) error {
	if !isLoopback(address) {
		return nil
	}
	parsed, _ := url.Parse(address) // isLoopback has parsed it
	port := cmp.Or(parsed.Port(), map[string]string{"http": "80", "https": "443"}[parsed.Scheme])
	if c.Relays(port) {
		return nil
	}
	return protocol.Errorf(protocol.KindUnavailable, "%s uses a model server at %s of your machine, which the sandbox cannot reach",
		c.agent.Name, parsed.Host).WithHint("put `host_ports = [%s]` under [network] in your config", port)
}
