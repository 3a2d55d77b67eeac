package rpc

import (
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/doctor"
)

var hostRoutes = []route{
	inOrder(protocol.HostStatus, func(c *call, _ protocol.Empty) (protocol.HostInfo, error) { return c.Host.Info(), nil }),
	inOrder(protocol.HostStop, func(c *call, _ protocol.Empty) (protocol.Empty, error) {
		c.afterReply = c.Host.Stop
		return protocol.Empty{}, nil
	}),
	concurrent(protocol.HostDoctor, func(c *call, params protocol.DoctorParams) (protocol.DoctorResult, error) {
		if params.Sandbox == "" {
			return protocol.DoctorResult{Checks: doctor.Check(c.ctx, c.Sandboxes, c.caller)}, nil
		}
		return onSandbox(c, params.Sandbox, func(s *session.Sandbox) (protocol.DoctorResult, error) {
			checks, err := doctor.Compare(c.ctx, c.Sandboxes, s, c.as())
			return protocol.DoctorResult{Checks: checks}, err
		})
	}),
}
