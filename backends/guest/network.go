package guest

import (
	"context"
	"net"
	"time"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
)

// Dial connects from inside the sandbox. The network is "tcp" or "unix".
func (c *Client) Dial(ctx context.Context, network, address string) (stream.Duplex, error) {
	return c.duplex(ctx, wire.Request{Op: wire.OpDial, Network: network, Address: address})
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

// Listen makes the guest listen on a TCP address inside. Each connection goes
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
	handle(s)
}
