package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/internal/wire"
	"github.com/berth/berth/rpc/protocol"
)

// ErrHostGone is the error of anything under way when the host ends.
var ErrHostGone error = protocol.Errorf(protocol.KindUnavailable, "the berth host has ended").
	WithHint("sandboxes outlive it; the next command starts a new one")

// Client is a JSON-RPC connection to the host. It is safe for concurrent use.
type Client struct {
	objects *wire.Objects
	seq     atomic.Uint64
	done    chan struct{}
	closing sync.Once

	mu       sync.Mutex
	handlers map[string]func(message string)
	// pending has a channel for the reply to each request that is under way, by its id.
	pending map[uint64]chan<- gjson.Result
}

// Dial connects and initializes. Closing the client cancels whatever it has under way.
func Dial(ctx context.Context, options Options) (*Client, error) {
	socket, err := options.connect(ctx, wire.Hello{Kind: wire.KindRPC})
	if err != nil {
		return nil, err
	}
	c := &Client{
		objects: wire.NewObjects(socket, socket, socket.Close), done: make(chan struct{}),
		handlers: map[string]func(string){}, pending: map[uint64]chan<- gjson.Result{},
	}
	go c.receive()
	if _, err := Call(ctx, c, protocol.Initialize, protocol.InitializeParams{}); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

// receive hands on what the host sends, until the connection ends. It only finds the members of a message, which are decoded once.
func (c *Client) receive() {
	defer c.Close()
	for body := new(bytes.Buffer); c.objects.ReadFrame(body) == nil; body.Reset() {
		message := gjson.ParseBytes(body.Bytes())
		if method := message.Get("method"); method.Exists() {
			if handle := c.handler(method.Str); handle != nil {
				handle(message.Raw)
			}
		} else if reply := c.takePending(message.Get("id").Uint()); reply != nil {
			reply <- message
		}
	}
}

func (c *Client) takePending(id uint64) chan<- gjson.Result {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer delete(c.pending, id)
	return c.pending[id]
}

// Close ends the connection.
func (c *Client) Close() (err error) {
	c.closing.Do(func() {
		close(c.done)
		err = c.objects.Close()
	})
	return err
}

// Done is closed when the connection has ended.
func (c *Client) Done() <-chan struct{} { return c.done }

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
	reply := make(chan gjson.Result, 1)
	c.mu.Lock()
	c.pending[id] = reply
	c.mu.Unlock()
	defer c.takePending(id)
	if err := c.objects.WriteObject(request{Version: "2.0", ID: rawID, Method: method.Method, Params: members}); err != nil {
		if _, cut := errors.AsType[*net.OpError](err); cut {
			err = ErrHostGone
		}
		return result, err
	}
	// If the cancel cannot be sent, the connection has ended and so does the wait.
	defer context.AfterFunc(ctx, func() {
		_ = c.objects.WriteObject(request{Version: "2.0", Method: protocol.CancelRequest.Method, Params: protocol.CancelParams{ID: rawID}})
	})()
	message, err := c.await(reply)
	if err != nil {
		return result, err
	}
	if reported := message.Get("error"); reported.Exists() {
		return result, wire.DecodeError([]byte(reported.Raw))
	}
	err = json.Unmarshal([]byte(message.Get("result").Raw), &result)
	return result, err
}

// request is a notification if it has no id.
type request struct {
	Version string          `json:"jsonrpc"`
	ID      json.RawMessage `json:"id,omitempty"`
	Method  string          `json:"method"`
	Params  any             `json:"params"`
}

// await prefers a reply that came just before the connection ended.
func (c *Client) await(reply <-chan gjson.Result) (gjson.Result, error) {
	select {
	case message := <-reply:
		return message, nil
	case <-c.done:
		if len(reply) > 0 {
			return <-reply, nil
		}
		return gjson.Result{}, ErrHostGone
	}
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
	c.handlers[method.Method] = func(message string) {
		var notification struct{ Params *P }
		message, text := cutText(method.Method, message)
		if json.Unmarshal([]byte(message), &notification) != nil || notification.Params == nil {
			return
		}
		if event, ok := any(notification.Params).(*protocol.RunEvent); ok {
			event.Text = text
		}
		handle(*notification.Params)
	}
}

// cutText takes the text out of a run's event. That can be all that an agent prints, and gjson reads it five times as fast as package json.
func cutText(method, message string) (rest, text string) {
	if method != protocol.RunDidEmit.Method {
		return message, ""
	}
	found := gjson.Get(message, "params.text")
	if !found.Exists() {
		return message, ""
	}
	return message[:found.Index] + "null" + message[found.Index+len(found.Raw):], found.Str
}

func (c *Client) handler(method string) func(string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.handlers[method]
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
