package guest

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/watch"
)

// Notify returns once a few files in the home are watched, made yet or not. Each call
// of next then waits for a change. ctx bounds only the starting; closing the connection ends it.
func (c *Client) Notify(ctx context.Context, paths []string) (next func() error, err error) {
	s, err := c.open(ctx, wire.Request{Op: wire.OpNotify, Paths: paths})
	if err != nil {
		return nil, err
	}
	conn := stream.NewLimited(s, wire.MaxInbound)
	return func() error { return conn.Receive(&struct{}{}) }, nil
}

// subscribe returns what waits for each message that follows the reply, until ctx ends.
func subscribe[M any](ctx context.Context, c *Client, req wire.Request, reply any, valid func(M) bool) (func() (M, error), error) {
	s, err := c.exchange(ctx, req, func(conn *stream.Conn) error { return conn.Await(reply) })
	if err != nil {
		return nil, err
	}
	stop, conn := context.AfterFunc(ctx, func() { _ = s.Close() }), stream.New(s)
	return func() (message M, err error) {
		if err = conn.Receive(&message); err == nil && !valid(message) {
			err = errMalformed
		}
		if err != nil && stop() {
			_ = s.Close()
		}
		return message, err
	}, nil
}

var errMalformed = errors.New("the sandbox told of something that cannot be there")

// Watch returns once a tree inside is watched. Each call of next then waits for a batch. It ends with ctx.
func (c *Client) Watch(ctx context.Context, spec watch.Spec) (next func() (watch.Batch, error), err error) {
	return subscribe(ctx, c, wire.Request{Op: wire.OpWatch, Watch: spec}, nil, func(batch watch.Batch) bool {
		return len(batch.Changes) <= watch.MaxBatch && len(batch.Notice) < maxText && validRisks(batch.Risks) &&
			!slices.ContainsFunc(batch.Changes, func(c protocol.Change) bool {
				return !validPath(c.Path) || len(c.Hash) > 64 ||
					c.Kind != protocol.Created && c.Kind != protocol.Changed && c.Kind != protocol.Deleted
			})
	})
}

// WatchRisks runs a watch.RiskWatcher inside until ctx ends. Each call of next waits for a report after the first.
func (c *Client) WatchRisks(
	ctx context.Context, spec watch.Spec,
) (first watch.RiskReport, next func() (watch.RiskReport, error), err error) {
	valid := func(s watch.RiskReport) bool { return validRisks(s.Risks) && len(s.Branch)+len(s.Head) < maxText }
	if next, err = subscribe(ctx, c, wire.Request{Op: wire.OpWatchRisks, Watch: spec}, &first, valid); err == nil && !valid(first) {
		err = errMalformed
	}
	return first, next, err
}

// Scan is watch.Scan, inside.
func (c *Client) Scan(ctx context.Context, spec watch.Spec) (found watch.Findings, err error) {
	err = c.call(ctx, wire.Request{Op: wire.OpScan, Watch: spec}, &found)
	if err == nil && (!validRisks(found.Risks) || !validRisks(found.Linked) || len(found.Linked) > 1000) {
		return watch.Findings{}, errMalformed
	}
	return found, err
}

// maxText is more than a path can have.
const maxText = 16 << 10

func validPath(name string) bool { return fs.ValidPath(name) && name != "." && len(name) < maxText }

func validRisks(risks []watch.Risk) bool {
	return len(risks) <= 10_000 &&
		!slices.ContainsFunc(risks, func(r watch.Risk) bool { return !validPath(r.Path) || len(r.Reason) > maxText })
}
