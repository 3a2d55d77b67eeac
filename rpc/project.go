package rpc

import "github.com/berth/berth/rpc/protocol"

var projectRoutes = []route{
	concurrent(protocol.ConfigShow, func(c *call, _ protocol.Empty) (protocol.Config, error) {
		return c.Sandboxes.Settings.ShowConfig(c.caller)
	}),
	inOrder(protocol.ConfigSchema, func(c *call, _ protocol.Empty) (map[string]any, error) {
		return c.Sandboxes.Settings.ConfigSchema(), nil
	}),
	concurrent(protocol.TrustGet, func(c *call, params protocol.TrustParams) (protocol.Trust, error) {
		return c.Sandboxes.Settings.Trust(c.caller, params)
	}),
	concurrent(protocol.TrustGrant, func(c *call, params protocol.GrantTrustParams) (protocol.Trust, error) {
		return c.Sandboxes.Settings.GrantTrust(c.caller, params)
	}),
	concurrent(protocol.TrustRevoke, func(c *call, params protocol.TrustParams) (protocol.Trust, error) {
		return c.Sandboxes.Settings.RevokeTrust(c.caller, params)
	}),
	concurrent(protocol.ProjectInit, func(c *call, params protocol.InitParams) (protocol.InitResult, error) {
		return c.Sandboxes.Settings.Init(c.ctx, c.as(), params)
	}),
	concurrent(protocol.ImageBuild, func(c *call, params protocol.BuildImageParams) (protocol.Image, error) {
		return c.Sandboxes.BuildImage(c.ctx, c.as(), params)
	}),
	concurrent(protocol.ImagePull, func(c *call, params protocol.ImageParams) (protocol.Image, error) {
		return c.Sandboxes.PullImage(c.ctx, c.as(), params)
	}),
	concurrent(protocol.ImageRemove, func(c *call, params protocol.ImageParams) (protocol.Image, error) {
		return c.Sandboxes.RemoveImage(c.ctx, c.as(), params)
	}),
}
