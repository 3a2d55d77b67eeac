package rpc

import "github.com/berth/berth/rpc/protocol"

var agentRoutes = []route{
	concurrent(protocol.AgentList, func(c *call, _ protocol.Empty) (protocol.Agents, error) {
		return c.Sandboxes.Settings.Agents(c.caller)
	}),
	concurrent(protocol.AgentPrepare, func(c *call, params protocol.PrepareAgentParams) (protocol.PrepareAgentResult, error) {
		return c.Runs.PrepareAgent(c.ctx, c.as(), params)
	}),
	concurrent(protocol.LoginList, func(c *call, _ protocol.Empty) (protocol.Logins, error) {
		logins, err := c.Sandboxes.Logins.List()
		return protocol.Logins{Logins: logins}, err
	}),
	concurrent(protocol.LoginImport, func(c *call, params protocol.LoginParams) (protocol.Logins, error) {
		return c.Sandboxes.ImportLogins(c.ctx, c.as(), params)
	}),
	concurrent(protocol.LoginRemove, func(c *call, params protocol.LoginParams) (protocol.Logins, error) {
		return c.Sandboxes.RemoveLogins(c.ctx, c.as(), params)
	}),
}
