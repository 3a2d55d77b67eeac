package rpc

import (
	"context"
	"io"
	"strings"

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
		var other *session.Sandbox
		if params.Against != "" {
			var err error
			// What is no sandbox may be a branch.
			other, err = c.Runs.Sandbox(c.ctx, c.as(), params.Against)
			if err != nil && !protocol.IsKind(err, protocol.KindNotFound) && !protocol.IsKind(err, protocol.KindInvalidParams) {
				return protocol.DiffResult{}, err
			}
		}
		return leased(c, params.Sandbox, params, func(l *session.Lease, ctx context.Context, _ protocol.DiffParams) (protocol.DiffResult, error) {
			result, err := l.Diff(ctx, params, other)
			if err != nil || result.Diff == "" {
				return result, err
			}
			// A failure of these writes is reported when the reply is prepared.
			_, _ = io.CopyN(c.attach("diff", asText), strings.NewReader(result.Diff), int64(len(result.Diff)))
			if result.Raw != nil {
				_, _ = c.attach("raw", asBase64).Write(result.Raw)
				result.Raw = []byte{0} // an empty one would be left out
			}
			result.Diff = ""
			return result, nil
		})
	}),
	concurrent(protocol.ChangesDiscard, func(c *call, params protocol.DiscardParams) (protocol.DiscardResult, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Discard)
	}),
	concurrent(protocol.ChangesPush, func(c *call, params protocol.PushParams) (protocol.PushResult, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Push)
	}),
	concurrent(protocol.ChangesApply, func(c *call, params protocol.ApplyParams) (protocol.ApplyResult, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Apply)
	}),
	concurrent(protocol.ChangesMerge, func(c *call, params protocol.MergeParams) (protocol.MergeResult, error) {
		if c.Runs.TaskOf(c.as(), params.Sandbox) != "" {
			return leased(c, params.Sandbox, params, (*session.Lease).Merge)
		}
		return onSandbox(c, params.Sandbox, func(s *session.Sandbox) (protocol.MergeResult, error) { return s.Merge(c.ctx, c.as(), params) })
	}),
	concurrent(protocol.ChangesUpdate, func(c *call, params protocol.UpdateParams) (protocol.UpdateResult, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Update)
	}),
}
