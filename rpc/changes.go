package rpc

import (
	"context"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

var changeRoutes = []route{
	concurrent(protocol.ChangesList, func(c *call, params protocol.SandboxParams) (protocol.ChangesResult, error) {
		return onSandbox(c, params.Sandbox, (*session.Sandbox).Changes)
	}),
	concurrent(protocol.ChangesFetch, func(c *call, params protocol.SandboxParams) (protocol.FetchResult, error) {
		return onSandbox(c, params.Sandbox, (*session.Sandbox).Fetch)
	}),
	concurrent(protocol.ChangesDiff, func(c *call, params protocol.PathsParams) (protocol.DiffResult, error) {
		return onSandbox(c, params.Sandbox, given(params, (*session.Sandbox).Diff))
	}),
	concurrent(protocol.ChangesApply, func(c *call, params protocol.PathsParams) (protocol.ApplyResult, error) {
		return onSandbox(c, params.Sandbox, given(params, (*session.Sandbox).Apply))
	}),
	concurrent(protocol.ChangesMerge, func(c *call, params protocol.MergeParams) (protocol.MergeResult, error) {
		return onSandbox(c, params.Sandbox, given(params, (*session.Sandbox).Merge))
	}),
	concurrent(protocol.ChangesUpdate, func(c *call, params protocol.UpdateParams) (protocol.UpdateResult, error) {
		return onSandbox(c, params.Sandbox, given(params, (*session.Sandbox).Update))
	}),
}

type operation[R any] = func(*session.Sandbox, context.Context, session.Caller) (R, error)

// named acts on a sandbox. onSandbox also takes the id of a run.
func named[R any](c *call, ref string, operate operation[R]) (result R, err error) {
	s, err := c.sandbox(ref)
	if err != nil {
		return result, err
	}
	return operate(s, c.ctx, c.as())
}

func onSandbox[R any](c *call, ref string, operate operation[R]) (R, error) {
	s, giveBack, err := c.Sandboxes.Borrow(c.ctx, c.as(), ref)
	if err != nil {
		var none R
		return none, err
	}
	defer giveBack()
	return operate(s, c.ctx, c.as())
}

func given[P, R any](params P, method func(*session.Sandbox, context.Context, session.Caller, P) (R, error)) operation[R] {
	return func(s *session.Sandbox, ctx context.Context, caller session.Caller) (R, error) {
		return method(s, ctx, caller, params)
	}
}
