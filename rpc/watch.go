package rpc

import (
	"context"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

var watchRoutes = []route{
	inOrder(protocol.WatchSubscribe, subscribe),
	inOrder(protocol.WatchUnsubscribe, func(c *call, params protocol.SandboxParams) (protocol.Empty, error) {
		// A sandbox that is gone has no subscription left to end.
		if s, err := c.sandboxAsItIs(params.Sandbox); err == nil {
			c.setWatch(s.ID(), nil)
		}
		return protocol.Empty{}, nil
	}),
}

// sandboxAsItIs is sandbox for the read loop, which must not wait for one to be restored.
func (c *call) sandboxAsItIs(ref string) (*session.Sandbox, error) {
	return c.Runs.Sandbox(session.Passively(c.ctx, true), c.caller, ref)
}

// subscribe takes its place on the read loop, so that an unsubscribe sent right after it counts.
func subscribe(c *call, params protocol.SubscribeParams) (protocol.SubscribeResult, error) {
	s, err := c.sandboxAsItIs(params.Sandbox)
	if err != nil {
		return protocol.SubscribeResult{}, err
	}
	life, end := context.WithCancel(session.Passively(c.connection.ctx, c.passive))
	c.setWatch(s.ID(), end)
	return protocol.SubscribeResult{}, c.background(func() (any, error) {
		// The subscription outlives this request, unless the request is cancelled or fails.
		outliveRequest := context.AfterFunc(c.ctx, end)
		seq, batches, err := s.Watch(life, c.as(), params.Since)
		if err != nil {
			return nil, err
		}
		if !outliveRequest() {
			return nil, c.ctx.Err()
		}
		c.afterReply = func() {
			c.streams.Go(func() {
				for edits := range batches {
					if edits.Notice != "" {
						c.tell(session.Event{Warning: params.Sandbox + ": " + edits.Notice})
						continue
					}
					notify(c.connection, protocol.WatchDidChange, protocol.WatchEvent{
						Sandbox: params.Sandbox, Seq: edits.Seq, Resync: edits.Resync,
						Changes: append([]protocol.Change{}, edits.Changes...),
					})
				}
			})
		}
		return protocol.SubscribeResult{Seq: seq}, nil
	})
}

// setWatch ends the connection's subscription to a sandbox or a run, and records the next if there is one.
func (c *connection) setWatch(id string, next context.CancelFunc) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if end := c.watches[id]; end != nil {
		end()
	}
	delete(c.watches, id)
	if next != nil {
		c.watches[id] = next
	}
}
