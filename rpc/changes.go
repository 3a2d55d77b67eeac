package rpc

import (
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

var changeRoutes = []route{
	concurrent(protocol.ChangesList, func(c *call, params protocol.SandboxParams) (protocol.ChangesResult, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Changes)
	}),
	concurrent(protocol.ChangesFetch, func(c *call, params protocol.SandboxParams) (protocol.FetchResult, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Fetch)
	}),
	concurrent(protocol.ChangesDiff, func(c *call, params protocol.DiffParams) (protocol.DiffResult, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Diff)
	}),
	concurrent(protocol.ChangesApply, func(c *call, params protocol.PathsParams) (protocol.ApplyResult, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Apply)
	}),
	concurrent(protocol.ChangesMerge, func(c *call, params protocol.MergeParams) (protocol.MergeResult, error) {
		return onSandbox(c, params.Sandbox, func(s *session.Sandbox) (protocol.MergeResult, error) { return s.Merge(c.ctx, c.as(), params) })
	}),
	concurrent(protocol.ChangesUpdate, func(c *call, params protocol.UpdateParams) (protocol.UpdateResult, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Update)
	}),
}
