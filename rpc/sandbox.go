package rpc

import (
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

var sandboxRoutes = []route{
	concurrent(protocol.SandboxCreate, func(c *call, params protocol.CreateParams) (protocol.Sandbox, error) {
		l, err := c.Sandboxes.Create(c.ctx, c.as(), params, session.Purpose{Holder: "its creation"})
		if err != nil {
			return protocol.Sandbox{}, err
		}
		l.Release()
		return l.Sandbox.Describe(c.ctx), nil
	}),
	concurrent(protocol.SandboxGet, func(c *call, params protocol.SandboxParams) (protocol.Sandbox, error) {
		s, err := c.sandboxOrRemoved(params.Sandbox)
		if err != nil {
			return protocol.Sandbox{}, err
		}
		return s.Inspect(c.ctx, c.caller), nil
	}),
	concurrent(protocol.SandboxList, func(c *call, params protocol.ListParams) (protocol.ListResult, error) {
		return protocol.ListResult{Sandboxes: c.Sandboxes.List(c.ctx, c.as(), params), Prepared: c.Sandboxes.Prepared(c.as(), params)}, nil
	}),
	concurrent(protocol.SandboxStart, changing(func(c *call, s *session.Sandbox) error { return s.Start(c.ctx, c.as()) })),
	concurrent(protocol.SandboxStop, func(c *call, params protocol.SandboxParams) (protocol.Sandbox, error) {
		return changing(func(c *call, s *session.Sandbox) error {
			if c.Runs.TaskOf(c.caller, params.Sandbox) != "" {
				return protocol.Errorf(protocol.KindInvalidParams, "%s shares %s with other tasks", params.Sandbox, s.Record().Name).
					WithHint("`berth cancel %s` ends that run, and `berth stop %s` all of them", params.Sandbox, s.Record().Name)
			}
			return s.Stop(c.ctx, c.as())
		})(c, params)
	}),
	concurrent(protocol.SandboxRecreate, func(c *call, params protocol.RecreateParams) (protocol.RecreateResult, error) {
		return onSandbox(c, params.Sandbox, func(s *session.Sandbox) (protocol.RecreateResult, error) {
			return s.Recreate(c.ctx, c.as(), params)
		})
	}),
	concurrent(protocol.SandboxPin, func(c *call, params protocol.PinParams) (protocol.Sandbox, error) {
		s, err := c.sandboxOrRemoved(params.Sandbox)
		if err == nil {
			err = s.Pin(params.Pinned)
		}
		return c.describe(s, err)
	}),
	concurrent(protocol.SandboxPrune, func(c *call, params protocol.PruneParams) (protocol.PruneResult, error) {
		return c.Sandboxes.Pruner.Prune(c.ctx, c.as(), params)
	}),
	concurrent(protocol.SandboxRemove, func(c *call, params protocol.RemoveParams) (none protocol.RemoveResult, err error) {
		if c.Runs.TaskOf(c.caller, params.Sandbox) != "" {
			return c.Runs.RemoveTask(c.ctx, c.as(), params)
		}
		params.Sandbox, err = c.Runs.SandboxRef(c.caller, params.Sandbox)
		if protocol.IsKind(err, protocol.KindNotFound) {
			return none, nil // the run's sandbox has been deleted already
		} else if err != nil {
			return none, err
		}
		return c.Sandboxes.Remove(c.ctx, c.as(), params)
	}),
	concurrent(protocol.SandboxRestore, func(c *call, params protocol.RestoreParams) (none protocol.Sandbox, err error) {
		if params.Sandbox, err = c.Runs.SandboxRef(c.caller, params.Sandbox); err != nil {
			return none, err
		}
		return c.describe(c.Sandboxes.Restore(c.ctx, c.as(), params))
	}),
}

func (c *call) sandboxOrRemoved(ref string) (*session.Sandbox, error) {
	ref, err := c.Runs.SandboxRef(c.caller, ref)
	if err != nil {
		return nil, err
	}
	return c.Sandboxes.Get(c.caller, ref)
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
