package rpc

import "github.com/berth/berth/rpc/protocol"

var agentRoutes = []route{
	concurrent(protocol.AgentList, func(c *call, _ protocol.Empty) (protocol.Agents, error) { return c.Sandboxes.Agents(c.caller) }),
	concurrent(protocol.AgentPrepare, func(c *call, params protocol.PrepareAgentParams) (protocol.PrepareAgentResult, error) {
		return c.Sandboxes.PrepareAgent(c.ctx, c.as(), params)
	}),
	concurrent(protocol.LoginList, func(c *call, _ protocol.Empty) (protocol.Logins, error) { return c.Sandboxes.Logins() }),
	concurrent(protocol.LoginImport, func(c *call, params protocol.LoginParams) (protocol.Logins, error) {
		return c.Sandboxes.ImportLogins(c.ctx, c.as(), params)
	}),
	concurrent(protocol.LoginRemove, func(c *call, params protocol.LoginParams) (protocol.Logins, error) {
		return c.Sandboxes.RemoveLogins(c.ctx, c.as(), params)
	}),
}
