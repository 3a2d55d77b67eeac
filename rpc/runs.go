package rpc

import (
	"context"
	"fmt"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/runs"
)

var runRoutes = []route{
	concurrent(protocol.RunStart, func(c *call, params protocol.StartRunParams) (protocol.Run, error) {
		run, err := c.Runs.Start(c.ctx, c.as(), params)
		if err != nil {
			return protocol.Run{}, err
		}
		return run.Describe(c.ctx), nil
	}),
	concurrent(protocol.RunSend, func(c *call, params protocol.SendParams) (protocol.Run, error) {
		run, err := c.Runs.Send(c.ctx, c.as(), params)
		if err != nil {
			return protocol.Run{}, err
		}
		return run.Describe(c.ctx), nil
	}),
	concurrent(protocol.InboxList, func(c *call, params protocol.InboxParams) (protocol.Inbox, error) {
		return c.Runs.Inbox(c.ctx, c.caller, params), nil
	}),
	concurrent(protocol.RunGet, onRun(func(run *runs.Run, ctx context.Context) (protocol.Run, error) { return run.Describe(ctx), nil })),
	concurrent(protocol.RunWait, onRun((*runs.Run).Wait)),
	concurrent(protocol.RunCancel, onRun((*runs.Run).Cancel)),
	concurrent(protocol.RunList, func(c *call, params protocol.ListRunsParams) (protocol.Runs, error) {
		return c.Runs.List(c.ctx, c.caller, params), nil
	}),
	inOrder(protocol.RunSubscribe, subscribeRun),
	inOrder(protocol.RunUnsubscribe, func(c *call, params protocol.RunIDParams) (protocol.Empty, error) {
		run, err := c.Runs.Find(c.caller, params.Run)
		if err == nil {
			c.setWatch(run.ID(), nil)
		}
		return protocol.Empty{}, err
	}),
}

func onRun(act func(*runs.Run, context.Context) (protocol.Run, error)) func(*call, protocol.RunIDParams) (protocol.Run, error) {
	return func(c *call, params protocol.RunIDParams) (protocol.Run, error) {
		run, err := c.Runs.Find(c.caller, params.Run)
		if err != nil {
			return protocol.Run{}, err
		}
		return act(run, c.ctx)
	}
}

func subscribeRun(c *call, params protocol.SubscribeRunParams) (none protocol.SubscribeRunResult, err error) {
	run, err := c.Runs.Find(c.caller, params.Run)
	if err != nil {
		return none, err
	}
	if params.Since < 0 {
		return none, protocol.Errorf(protocol.KindInvalidParams, "since cannot be negative")
	}
	life, end := context.WithCancel(c.connection.ctx)
	c.setWatch(run.ID(), end)
	return none, c.background(func() (any, error) {
		c.afterReply = func() {
			c.streams.Go(func() {
				defer end()
				err := run.Follow(life, params.Since, func(event []byte) { c.notifyEncoded(protocol.RunDidEmit.Method, event) })
				if err != nil && life.Err() == nil {
					c.showError(fmt.Errorf("the log of %s: %w", params.Run, err))
				}
			})
		}
		return protocol.SubscribeRunResult{Run: run.Describe(c.ctx), Seq: run.Seq()}, nil
	})
}
