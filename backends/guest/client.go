// Package guest is the host's client of the program that is resident in every
// sandbox. It runs on any system and knows nothing of how a connection is made.
// Whatever a guest says is untrusted: sizes are bounded here, and callers must
// treat names and text as data.
package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// helloTimeout bounds the wait for a guest that has been reached but is silent.
const helloTimeout = 20 * time.Second

// upgradeHint is the remedy for a sandbox that has been running since before an upgrade of berth.
const upgradeHint = "once the sandbox's work is done, run `berth stop NAME`: its next start installs the present guest"

// Command is a program for the guest to run.
type Command = wire.Command

// Client is one connection to a guest. It is safe for concurrent use.
type Client struct {
	mux  *wire.Mux
	info wire.Info

	mu        sync.Mutex
	listeners map[string]func(net.Conn) // by address inside
	// closeReason is what CloseBecause was given.
	closeReason error
}

// Connect takes over conn and greets the guest. Every command on this
// connection gets env, which is how secrets reach processes.
func Connect(ctx context.Context, conn io.ReadWriteCloser, env protocol.Env) (*Client, error) {
	mux, err := wire.NewMux(conn, true)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	c := &Client{mux: mux, listeners: map[string]func(net.Conn){}}
	ctx, cancel := context.WithTimeout(ctx, helloTimeout)
	defer cancel()
	err = c.call(ctx, wire.Request{Op: wire.OpHello, Env: env}, &c.info)
	if err == nil && c.info.Version != wire.Version {
		err = protocol.Errorf(protocol.KindBroken, "the sandbox's guest speaks protocol %d, and this berth %d",
			c.info.Version, wire.Version).WithHint(upgradeHint)
	}
	if err != nil {
		_ = mux.Close()
		return nil, err
	}
	go c.acceptInbound()
	return c, nil
}

// SetEnv replaces the variables that Connect was given, for the commands that start from now on.
func (c *Client) SetEnv(ctx context.Context, env protocol.Env) error {
	return c.call(ctx, wire.Request{Op: wire.OpHello, Env: env}, nil)
}

// Home is the home directory of the guest's user.
func (c *Client) Home() string { return c.info.Home }

// Shell is the shell of the guest's user.
func (c *Client) Shell() string { return c.info.Shell }

// Done is closed when the connection has ended.
func (c *Client) Done() <-chan struct{} { return c.mux.Done() }

// IsClosed reports whether it has.
func (c *Client) IsClosed() bool { return c.mux.IsClosed() }

// Close ends the connection. The guest kills attached commands, and spares detached ones and jobs.
func (c *Client) Close() error { return c.mux.Close() }

// CloseBecause is Close. The requests that it cuts short, and all later ones, fail with reason.
func (c *Client) CloseBecause(reason error) error {
	c.mu.Lock()
	c.closeReason = reason
	c.mu.Unlock()
	return c.Close()
}

// exchange opens a stream, sends req and lets talk go on from there. The stream
// is closed if talk fails or ctx ends first; otherwise it is the caller's.
func (c *Client) exchange(ctx context.Context, req wire.Request, talk func(*stream.Conn) error) (*wire.Stream, error) {
	s, err := c.mux.Open(ctx)
	if err != nil {
		return nil, c.explain(ctx, err)
	}
	stop := context.AfterFunc(ctx, func() { _ = s.Close() })
	conn := stream.New(s)
	if err = conn.Send(req); err == nil {
		err = talk(conn)
	}
	if !stop() && err == nil {
		err = ctx.Err()
	}
	if err != nil {
		_ = s.Close()
		return nil, c.explain(ctx, err)
	}
	return s, nil
}

// finish is exchange for a request that needs no stream afterwards.
func (c *Client) finish(ctx context.Context, req wire.Request, talk func(*stream.Conn) error) error {
	s, err := c.exchange(ctx, req, talk)
	if err != nil {
		return err
	}
	return s.Close()
}

func (c *Client) call(ctx context.Context, req wire.Request, result any) error {
	return c.finish(ctx, req, func(conn *stream.Conn) error { return conn.Await(result) })
}

func (c *Client) open(ctx context.Context, req wire.Request) (*wire.Stream, error) {
	return c.exchange(ctx, req, func(conn *stream.Conn) error { return conn.Await(nil) })
}

// explain replaces the error of a stream that was cut with the reason for the cut. It also words the remedy for a
// request that an old guest does not know, because that guest's own advice is out of date.
func (c *Client) explain(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return fmt.Errorf("waiting for the sandbox: %w", ctx.Err())
	}
	if reply, ok := errors.AsType[*protocol.Error](err); ok && strings.HasPrefix(reply.Message, wire.TooOld) {
		return protocol.Errorf(protocol.KindUnsupported, "%s", reply.Message).WithHint(upgradeHint)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closeReason != nil {
		return c.closeReason
	}
	select {
	case <-c.Done():
		return protocol.Errorf(protocol.KindUnavailable, "the connection to the sandbox was lost").
			WithHint("it was stopped, or ran out of memory; using it starts it again")
	default:
		return err
	}
}
