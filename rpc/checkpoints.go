package rpc

import (
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

var checkpointRoutes = []route{
	concurrent(protocol.CheckpointCreate, func(c *call, params protocol.CheckpointParams) (protocol.Checkpoint, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Checkpoint)
	}),
	concurrent(protocol.CheckpointList, func(c *call, params protocol.SandboxParams) (none protocol.Checkpoints, err error) {
		s, err := c.sandboxOrRemoved(params.Sandbox)
		if err != nil {
			return none, err
		}
		return s.History.List()
	}),
	concurrent(protocol.CheckpointRewind, func(c *call, params protocol.RewindParams) (none protocol.RewindResult, err error) {
		s, err := c.sandboxOrRemoved(params.Sandbox)
		if err != nil {
			return none, err
		}
		return s.Rewind(c.ctx, c.as(), c.Runs.TaskOf(c.as(), params.Sandbox), params)
	}),
	concurrent(protocol.SandboxFork, func(c *call, params protocol.ForkParams) (none protocol.Sandbox, err error) {
		s, err := c.sandboxOrRemoved(params.Sandbox)
		if err != nil {
			return none, err
		}
		return c.describe(s.Fork(c.ctx, c.as(), params))
	}),
}
