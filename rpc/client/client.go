package client

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/sourcegraph/jsonrpc2"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/internal/wire"
	"github.com/berth/berth/rpc/protocol"
)

// ErrHostGone is the error of anything under way when the host ends.
var ErrHostGone error = protocol.Errorf(protocol.KindUnavailable, "the berth host has ended").
	WithHint("sandboxes outlive it; the next command starts a new one")

// Client is a JSON-RPC connection to the host. It is safe for concurrent use.
type Client struct {
	conn *jsonrpc2.Conn
	seq  atomic.Uint64

	mu       sync.Mutex
	handlers map[string]func(json.RawMessage)
}

// Dial connects and initializes. Closing the client cancels whatever it has under way.
func Dial(ctx context.Context, options Options) (*Client, error) {
	socket, err := options.connect(ctx, wire.Hello{Kind: wire.KindRPC})
	if err != nil {
		return nil, err
	}
	c := &Client{handlers: map[string]func(json.RawMessage){}}
	c.conn = jsonrpc2.NewConn(context.WithoutCancel(ctx), wire.NewObjects(socket, socket, socket.Close),
		receiver{c}, jsonrpc2.SetLogger(log.New(io.Discard, "", 0)))
	if _, err := Call(ctx, c, protocol.Initialize, protocol.InitializeParams{}); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

// Close ends the connection.
func (c *Client) Close() error {
	if err := c.conn.Close(); !errors.Is(err, jsonrpc2.ErrClosed) {
		return err
	}
	return nil
}

// Done is closed when the connection has ended.
func (c *Client) Done() <-chan struct{} { return c.conn.DisconnectNotify() }

// Call makes a request. A failure that the host reports is a *protocol.Error.
// When ctx ends, the request is cancelled, and Call returns once the host has
// undone it or has finished it after all. If there is a handler for
// protocol.Progress, the request asks for progress.
func Call[P, R any](ctx context.Context, c *Client, method protocol.Request[P, R], params P) (R, error) {
	var result R
	id := c.seq.Add(1)
	rawID := json.RawMessage(strconv.FormatUint(id, 10))
	members, err := asObject(params)
	if err != nil {
		return result, err
	}
	if c.handler(protocol.Progress.Method) != nil {
		members["workDoneToken"] = rawID
	}
	waiter, err := c.conn.DispatchCall(ctx, method.Method, members, jsonrpc2.PickID(jsonrpc2.ID{Num: id}))
	if err == nil {
		// If the cancel cannot be sent, the connection has ended and so does the wait.
		defer context.AfterFunc(ctx, func() {
			_ = c.conn.Notify(ctx, protocol.CancelRequest.Method, protocol.CancelParams{ID: rawID})
		})()
		err = waiter.Wait(context.WithoutCancel(ctx), &result)
	}
	var reported *jsonrpc2.Error
	switch {
	case errors.As(err, &reported):
		return result, wire.DecodeError(reported)
	case errors.Is(err, jsonrpc2.ErrClosed):
		return result, ErrHostGone
	}
	return result, err
}

func asObject(params any) (members map[string]json.RawMessage, err error) {
	raw, err := json.Marshal(params)
	if err == nil {
		err = json.Unmarshal(raw, &members)
	}
	return members, err
}

// On sets the handler of a notification. Handlers run one at a time and in
// order, on the goroutine that reads replies, so they must not wait for a Call.
func On[P any](c *Client, method protocol.Notification[P], handle func(P)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.handlers[method.Method] = func(raw json.RawMessage) {
		var params P
		if json.Unmarshal(raw, &params) == nil {
			handle(params)
		}
	}
}

func (c *Client) handler(method string) func(json.RawMessage) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.handlers[method]
}

type receiver struct{ *Client }

func (r receiver) Handle(_ context.Context, _ *jsonrpc2.Conn, req *jsonrpc2.Request) {
	if handle := r.handler(req.Method); handle != nil && req.Params != nil {
		handle(*req.Params)
	}
}

// Process is a command on a connection of its own, which is much faster than
// JSON-RPC for bulk data. Its owner must call Wait or Close; Close kills it.
type Process struct{ *stream.Process }

// Wait copies the command's output until it ends.
func (p Process) Wait(stdout, stderr io.Writer) (protocol.ExitStatus, error) {
	status, err := p.Process.Wait(stdout, stderr)
	return status, orHostGone(err)
}

func orHostGone(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) {
		return ErrHostGone
	}
	return err
}

// Exec starts a command in a sandbox. ctx bounds only the starting.
func Exec(ctx context.Context, options Options, params protocol.StartParams) (Process, error) {
	req := &wire.Exec{Params: params, Args: params.Command.Command, Progress: options.Progress != nil}
	req.Params.Command.Command = nil
	socket, err := options.request(ctx, wire.Hello{Kind: wire.KindExec, Exec: req})
	if err != nil {
		return Process{}, err
	}
	return Process{stream.NewProcess(stream.New(socket))}, nil
}

// Stdio returns the host's JSON-RPC server as a process: what `berth serve` shows to an editor.
func Stdio(ctx context.Context, options Options) (Process, error) {
	socket, err := options.connect(ctx, wire.Hello{Kind: wire.KindStdio})
	if err != nil {
		return Process{}, err
	}
	return Process{stream.NewProcess(stream.New(socket))}, nil
}

// SSH returns a connection to the SSH gateway for the sandbox with that SSH host name, which it starts if need be.
func SSH(ctx context.Context, options Options, host string) (*net.UnixConn, error) {
	return options.request(ctx, wire.Hello{Kind: wire.KindSSH, SSHHost: host})
}

// request connects, and awaits the outcome of what the hello asked for.
func (o Options) request(ctx context.Context, hello wire.Hello) (*net.UnixConn, error) {
	told := false
	socket, err := o.connect(ctx, hello)
	if err == nil {
		err = whileAlive(ctx, socket, func(conn *stream.Conn) error {
			return stream.AwaitAfter(conn, nil, func(step string) {
				if told = o.Progress != nil; told {
					o.Progress(step)
				}
			})
		})
	}
	if told {
		o.Progress("")
	}
	if err != nil {
		return nil, orHostGone(err)
	}
	return socket, nil
}
