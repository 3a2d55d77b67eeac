package rpc

import (
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

var networkRoutes = []route{
	concurrent(protocol.NetLog, func(c *call, params protocol.NetParams) (protocol.NetEntries, error) {
		return named(c, params.Sandbox, given(params.Rule, (*session.Sandbox).NetLog))
	}),
	concurrent(protocol.NetAllow, func(c *call, params protocol.NetParams) (protocol.NetRules, error) {
		return named(c, params.Sandbox, given(params.Rule, (*session.Sandbox).Allow))
	}),
	concurrent(protocol.NetDeny, func(c *call, params protocol.NetParams) (protocol.NetRules, error) {
		return named(c, params.Sandbox, given(params.Rule, (*session.Sandbox).Deny))
	}),
	concurrent(protocol.SecretSet, func(c *call, params protocol.SetSecretParams) (protocol.Secrets, error) {
		return c.Sandboxes.SetSecret(c.ctx, c.as(), params)
	}),
	concurrent(protocol.SecretList, func(c *call, _ protocol.Empty) (protocol.Secrets, error) { return c.Sandboxes.Secrets() }),
	concurrent(protocol.SecretRemove, func(c *call, params protocol.SecretParams) (protocol.Secrets, error) {
		return c.Sandboxes.RemoveSecret(c.as(), params.Name)
	}),
}
