package rpc

import (
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

var sandboxRoutes = []route{
	concurrent(protocol.SandboxCreate, func(c *call, params protocol.CreateParams) (protocol.Sandbox, error) {
		return c.describe(c.Sandboxes.Create(c.ctx, c.as(), params))
	}),
	concurrent(protocol.SandboxGet, func(c *call, params protocol.SandboxParams) (protocol.Sandbox, error) {
		s, err := c.Sandboxes.Get(c.caller, params.Sandbox)
		if err != nil {
			return protocol.Sandbox{}, err
		}
		return s.Inspect(c.ctx, c.caller), nil
	}),
	concurrent(protocol.SandboxList, func(c *call, params protocol.ListParams) (protocol.ListResult, error) {
		return protocol.ListResult{Sandboxes: c.Sandboxes.List(c.ctx, c.as(), params)}, nil
	}),
	concurrent(protocol.SandboxStart, changing(func(c *call, s *session.Sandbox) error {
		_, err := s.Use(c.ctx, c.as())
		return err
	})),
	concurrent(protocol.SandboxStop, changing(func(c *call, s *session.Sandbox) error { return s.Stop(c.ctx) })),
	concurrent(protocol.SandboxRecreate, func(c *call, params protocol.RecreateParams) (protocol.RecreateResult, error) {
		return named(c, params.Sandbox, given(params, (*session.Sandbox).Recreate))
	}),
	concurrent(protocol.SandboxPin, func(c *call, params protocol.PinParams) (protocol.Sandbox, error) {
		s, err := c.Sandboxes.Get(c.caller, params.Sandbox)
		if err == nil {
			err = s.Pin(params.Pinned)
		}
		return c.describe(s, err)
	}),
	concurrent(protocol.SandboxPrune, func(c *call, params protocol.PruneParams) (protocol.PruneResult, error) {
		return c.Sandboxes.Prune(c.ctx, c.as(), params)
	}),
	concurrent(protocol.SandboxRemove, func(c *call, params protocol.RemoveParams) (protocol.RemoveResult, error) {
		return c.Sandboxes.Remove(c.ctx, c.as(), params)
	}),
	concurrent(protocol.SandboxRestore, func(c *call, params protocol.RestoreParams) (protocol.Sandbox, error) {
		return c.describe(c.Sandboxes.Restore(c.ctx, c.as(), params))
	}),
}

// changing makes a handler that acts on the named sandbox and answers with its new state.
func changing(act func(*call, *session.Sandbox) error) func(*call, protocol.SandboxParams) (protocol.Sandbox, error) {
	return func(c *call, params protocol.SandboxParams) (protocol.Sandbox, error) {
		s, err := c.sandbox(params.Sandbox)
		if err == nil {
			err = act(c, s)
		}
		return c.describe(s, err)
	}
}

func (c *call) describe(s *session.Sandbox, err error) (protocol.Sandbox, error) {
	if err != nil {
		return protocol.Sandbox{}, err
	}
	return s.Describe(c.ctx), nil
}
