package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime/debug"
	"strings"

	"github.com/berth/berth/rpc/internal/wire"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

// maxRunning bounds the requests of one client that run side by side.
const maxRunning = 1024

// A handler starts on the read loop, so handlers start in order, and must not
// block there. It returns errLater if it has arranged to finish the call itself.
type handler func(*call) (any, error)

var errLater = errors.New("answered later")

type route struct {
	method string
	handle handler
}

// inOrder routes a method that is quick and whose order matters.
func inOrder[P, R any](method protocol.Request[P, R], handle func(*call, P) (R, error)) route {
	return route{method.Method, withParams(func(c *call, params P) (any, error) { return handle(c, params) })}
}

// concurrent routes a method that may take long, and so runs beside the others.
func concurrent[P, R any](method protocol.Request[P, R], handle func(*call, P) (R, error)) route {
	return route{method.Method, withParams(func(c *call, params P) (any, error) {
		return nil, c.background(func() (any, error) { return handle(c, params) })
	})}
}

// withInput is concurrent for a method with bulk data in one member, which take removes from the params.
func withInput[P, R any](
	method protocol.Request[P, R], member string, take func(*P) io.WriterTo, handle func(*call, P, io.Reader) (R, error),
) route {
	return route{method.Method, withParams(func(c *call, params P) (any, error) {
		input, err := c.setAside(member, take(&params))
		if err != nil {
			return nil, err
		}
		return nil, c.background(func() (any, error) { return handle(c, params, input.Reader()) })
	})}
}

func notice[P any](method protocol.Notification[P], handle func(*call, P)) route {
	return route{method.Method, withParams(func(c *call, params P) (any, error) {
		handle(c, params)
		return protocol.Empty{}, nil
	})}
}

func withParams[P any](handle func(*call, P) (any, error)) handler {
	return func(c *call) (any, error) {
		var params P
		if err := c.decode(&params); err != nil {
			return nil, err
		}
		return handle(c, params)
	}
}

var routes = func() map[string]handler {
	table := map[string]handler{}
	for _, group := range [][]route{
		lifecycleRoutes, sandboxRoutes, execRoutes, fileRoutes, changeRoutes, checkpointRoutes, runRoutes, agentRoutes,
		watchRoutes, portRoutes, networkRoutes, sshRoutes, projectRoutes, hostRoutes,
	} {
		for _, r := range group {
			table[r.method] = r.handle
		}
	}
	return table
}()

// call is one request or notification from the client.
type call struct {
	*connection
	// req loses its params once they are decoded.
	req wire.Message
	// ctx ends when the call is cancelled or answered.
	ctx     context.Context
	cancel  context.CancelFunc
	news    reporter
	passive bool
	// afterReply, if set, starts what the client must not hear of before the reply.
	afterReply func()

	// size is that of what the call keeps of its frame, and memberSizes are those of its params.
	size        int64
	memberSizes map[string]int64
	// subject is the sandbox that the params name, if any.
	subject     string
	attachments []attachment
	// decoded and endTurn give up what other clients may be waiting for, and cleanups are run once the call is answered.
	decoded, endTurn func()
	cleanups         []func()
}

func (c *connection) handle(call *call) {
	call.news.call = call
	call.ctx, call.cancel = context.WithCancel(c.ctx)
	c.requests.Add(1)
	call.run(func() (any, error) {
		handle, err := c.route(call.req.Method)
		if err != nil {
			call.req.Params = nil
			return nil, err
		}
		return handle(call)
	})
}

func (c *connection) route(method string) (handler, error) {
	always := method == protocol.Exit.Method || method == protocol.CancelRequest.Method
	switch {
	case c.stage == uninitialized && !always && method != protocol.Initialize.Method:
		return nil, protocol.Errorf(protocol.KindNotInitialized, "%s came before initialize", method).WithHint("send initialize first")
	case c.stage == shutDown && !always:
		return nil, protocol.Errorf(protocol.KindInvalidRequest, "%s came after shutdown", method).WithHint("only exit may follow")
	case routes[method] == nil:
		return nil, protocol.Errorf(protocol.KindUnknownMethod, "there is no method %q", method)
	}
	return routes[method], nil
}

// run finishes the call with the outcome of work, even if that panics.
func (c *call) run(work func() (any, error)) {
	result, err := func() (result any, err error) {
		defer func() {
			if cause := recover(); cause != nil {
				c.Log.Error("a request panicked", "method", c.req.Method, "cause", cause, "stack", string(debug.Stack()))
				err = protocol.Errorf(protocol.KindInternal, "berth failed on %s: %v", c.req.Method, cause).
					WithHint("this is a bug; the host's log has the details")
			}
		}()
		return work()
	}()
	if !errors.Is(err, errLater) {
		c.finish(result, err)
	}
}

// background finishes the call on a goroutine of its own, and makes it cancellable.
func (c *call) background(work func() (any, error)) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.pending) >= maxRunning {
		return protocol.Errorf(protocol.KindBusy, "%d requests are under way on this connection", maxRunning).
			WithHint("wait for some to finish")
	}
	if err := c.hold(runningWeight); err != nil {
		return err
	}
	c.pending[c] = struct{}{}
	go c.run(func() (any, error) {
		if err := c.awaitTurn(); err != nil {
			return nil, err
		}
		return work()
	})
	return errLater
}

// finish answers the call.
func (c *call) finish(result any, err error) {
	defer c.requests.Done()
	if err != nil && c.ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = protocol.Errorf(protocol.KindCancelled, "%s was cancelled", c.req.Method)
	}
	var reply *outgoing
	if c.req.ID != nil {
		reply = c.prepareReply(result, err)
	}
	// From here on the call may wait for its client, and so must hold nothing that others need.
	c.decoded()
	if c.endTurn != nil {
		c.endTurn()
	}
	c.news.end()
	if reply != nil {
		c.send(reply)
	} else if err != nil && worthShowing(c.req.Method, err) {
		c.showError(fmt.Errorf("%s: %w", c.req.Method, err))
	}
	for _, cleanup := range c.cleanups {
		cleanup()
	}
	if c.afterReply != nil {
		c.afterReply()
	}
	c.cancel()
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.pending, c)
}

// worthShowing is false for notifications that LSP says to drop, and for those
// that crossed the end of their command.
func worthShowing(method string, err error) bool {
	switch protocol.AsError(err).Kind {
	case protocol.KindNotInitialized, protocol.KindUnknownMethod, protocol.KindInvalidRequest:
		return false
	default:
		return !strings.HasPrefix(method, "$/") && !errors.Is(err, errExecEnded)
	}
}

// as is the caller for work whose progress and warnings go to this call.
func (c *call) as() session.Caller { return c.caller.Reporting(&c.news) }

// sandbox takes the name or the id of a sandbox, or the id of a run.
func (c *call) sandbox(ref string) (*session.Sandbox, error) {
	return c.Runs.Sandbox(c.ctx, c.as(), ref)
}

// onSandbox acts on a sandbox without holding it.
func onSandbox[R any](c *call, ref string, act func(*session.Sandbox) (R, error)) (none R, err error) {
	s, err := c.sandbox(ref)
	if err != nil {
		return none, err
	}
	return act(s)
}

// leased works in a sandbox, under a lease that lasts as long as the request. If ref is a run that has a task, the lease is for that.
func leased[P, R any](c *call, ref string, params P, work func(*session.Lease, context.Context, P) (R, error)) (R, error) {
	return onSandbox(c, ref, func(s *session.Sandbox) (R, error) {
		l := s.Acquire(c.ctx, c.as(), "a request for "+c.req.Method)
		defer l.Release()
		if l.Task = c.Runs.TaskOf(c.as(), ref); l.Task != "" {
			l.RunID = ref
		}
		return work(l, c.ctx, params)
	})
}
