package rpc

import (
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

var portRoutes = []route{
	concurrent(protocol.PortPublish, func(c *call, params protocol.PortParams) (protocol.Port, error) {
		return named(c, params.Sandbox, given(params, (*session.Sandbox).Publish))
	}),
	concurrent(protocol.PortUnpublish, func(c *call, params protocol.PortParams) (protocol.Empty, error) {
		return named(c, params.Sandbox, given(params, (*session.Sandbox).Unpublish))
	}),
	concurrent(protocol.PortList, func(c *call, params protocol.SandboxParams) (protocol.PortListing, error) {
		s, err := c.describe(c.sandbox(params.Sandbox))
		return protocol.PortListing{Ports: append([]protocol.Port{}, s.Ports...), Listening: append([]uint16{}, s.Listening...)}, err
	}),
}
