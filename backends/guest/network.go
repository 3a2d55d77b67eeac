package guest

import (
	"context"
	"crypto/rand"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
)

// Dial connects from inside the sandbox. The network is "tcp" or "unix".
func (c *Client) Dial(ctx context.Context, network, address string) (stream.Duplex, error) {
	return c.duplex(ctx, wire.Request{Op: wire.OpDial, Network: network, Address: address})
}

// DialPort connects to a TCP port inside, on whichever address its server has bound.
func (c *Client) DialPort(ctx context.Context, port uint16) (stream.Duplex, error) {
	return c.duplex(ctx, wire.Request{Op: wire.OpDial, Network: "port", Address: strconv.Itoa(int(port))})
}

// Ports returns those that are listened on inside. Each call of next then waits for them to change. It ends with ctx.
func (c *Client) Ports(ctx context.Context) (first []uint16, next func() ([]uint16, error), err error) {
	valid := func(ports []uint16) bool { return len(ports) <= wire.MaxListening }
	if next, err = subscribe(ctx, c, wire.Request{Op: wire.OpPorts}, &first, valid); err == nil && !valid(first) {
		return nil, nil, errMalformed
	}
	return first, next, err
}

// Bind makes the guest listen until ctx ends, and returns the address that it got. A "tcp" address
// is always on the loopback. An empty "unix" one is a new socket in a directory of its own.
// Connections go to handle as for Listen, and their RemoteAddr is as the guest gave it.
func (c *Client) Bind(ctx context.Context, network, address string, handle func(net.Conn)) (bound string, err error) {
	name := rand.Text()
	c.mu.Lock()
	c.listeners[name] = handle
	c.mu.Unlock()
	forget := func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.listeners, name)
	}
	req := wire.Request{Op: wire.OpBind, Network: network, Address: address, Name: name}
	if _, err = subscribe(ctx, c, req, &bound, func(struct{}) bool { return false }); err != nil {
		forget()
		return "", err
	}
	context.AfterFunc(ctx, forget)
	return bound, nil
}

// SFTP returns a stream on which the guest serves SFTP, starting in the home.
func (c *Client) SFTP(ctx context.Context) (stream.Duplex, error) {
	return c.duplex(ctx, wire.Request{Op: wire.OpSFTP})
}

func (c *Client) duplex(ctx context.Context, req wire.Request) (stream.Duplex, error) {
	s, err := c.open(ctx, req)
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Listen makes the guest listen on a TCP address or a socket's path inside. Each connection goes
// to handle, which owns it, on a goroutine of its own. The guest keeps the port
// while the host is away, and a later Client may claim it.
func (c *Client) Listen(ctx context.Context, address string, handle func(net.Conn)) error {
	c.mu.Lock()
	c.listeners[address] = handle
	c.mu.Unlock()
	return c.call(ctx, wire.Request{Op: wire.OpListen, Address: address}, nil)
}

// acceptInbound ends with the connection.
func (c *Client) acceptInbound() {
	for {
		s, err := c.mux.Accept()
		if err != nil {
			return
		}
		go c.inbound(s)
	}
}

func (c *Client) inbound(s *wire.Stream) {
	var req wire.Request
	_ = s.SetReadDeadline(time.Now().Add(helloTimeout))
	err := stream.NewLimited(s, wire.MaxInbound).Receive(&req)
	_ = s.SetReadDeadline(time.Time{})
	c.mu.Lock()
	handle := c.listeners[req.Address]
	c.mu.Unlock()
	if err != nil || req.Op != wire.OpInbound || handle == nil {
		_ = s.Close()
		return
	}
	origin, _ := netip.ParseAddrPort(req.Name) // a socket's peer has none
	handle(inbound{s, net.TCPAddrFromAddrPort(origin)})
}

type inbound struct {
	*wire.Stream
	origin net.Addr
}

func (in inbound) RemoteAddr() net.Addr { return in.origin }
