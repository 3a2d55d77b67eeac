package egress

import (
	"context"
	"net"
	"strconv"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// HostPort is a TCP port on a sandbox's loopback that leads to the same port of one host, as berth's host sees it.
type HostPort struct{ Inside, Outside string }

// ParseHostPorts reads specs that are written [HOST:]PORT. Of two for one port, the later counts.
func ParseHostPorts(specs []string) (map[string]HostPort, error) {
	ports := map[string]HostPort{}
	for _, spec := range specs {
		address := spec
		if !strings.Contains(spec, ":") {
			address = "localhost:" + spec
		}
		host, port, err := net.SplitHostPort(address)
		number, portErr := strconv.ParseUint(port, 10, 16)
		inside := "127.0.0.1:" + strconv.FormatUint(number, 10)
		if err != nil || portErr != nil || number == 0 || cleanHost(host) == "" || inside == guest.ProxyAddress || inside == guest.ServiceAddress {
			return nil, protocol.Errorf(protocol.KindInvalidParams, "%q is not a port to relay", spec).WithHint("write [HOST:]PORT, as in 5432 or db.example.com:5432")
		}
		ports[inside] = HostPort{inside, address}
	}
	return ports, nil
}

// Relay returns what serves a connection to the port, until ctx ends. The user named the address, so no rule applies.
func (p HostPort) Relay(ctx context.Context) func(net.Conn) {
	return func(inside net.Conn) {
		defer inside.Close()
		outside, err := (&net.Dialer{Timeout: connectTimeout}).DialContext(ctx, "tcp", p.Outside)
		if err != nil {
			return // raw TCP has only the close to say so
		}
		defer context.AfterFunc(ctx, func() { _ = outside.Close() })()
		stream.Splice(inside.(stream.Duplex), outside.(stream.Duplex))
	}
}
