package rpc

import (
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

var portRoutes = []route{
	concurrent(protocol.PortPublish, func(c *call, params protocol.PortParams) (protocol.Port, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Publish)
	}),
	concurrent(protocol.PortUnpublish, func(c *call, params protocol.PortParams) (protocol.Empty, error) {
		return onSandbox(c, params.Sandbox, func(s *session.Sandbox) (protocol.Empty, error) {
			return protocol.Empty{}, s.Ports.Unpublish(params.Port)
		})
	}),
	concurrent(protocol.PortList, func(c *call, params protocol.SandboxParams) (protocol.PortListing, error) {
		s, err := c.describe(c.sandbox(params.Sandbox))
		return protocol.PortListing{Ports: append([]protocol.Port{}, s.Ports...), Listening: append([]uint16{}, s.Listening...)}, err
	}),
}
