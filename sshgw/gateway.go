// Package sshgw makes any sandbox a remote machine for stock SSH clients. Every
// request becomes a call to the sandbox's guest: nothing is run, read or dialled
// on the host. It knows nothing of backends or of how sandboxes are kept.
package sshgw

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"
	"time"

	gossh "golang.org/x/crypto/ssh"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// maxHandshakes bounds the connections to a listener that have not logged in.
const maxHandshakes = 128

// Sandbox is the part of a sandbox that the gateway uses.
type Sandbox interface {
	ID() string
	SSHHost() string
	// Guest starts the sandbox. The client is shared with others, and is not closed here.
	Guest(context.Context) (*guest.Client, error)
	// Path makes a path inside absolute, from the workspace.
	Path(name string) string
	// MayUseAgent reports whether the sandbox may use the user's SSH agent.
	MayUseAgent() bool
	// AllowForward decides on a remote forward from a port inside, which is zero for a socket. LogForward is told of each use.
	AllowForward(port uint16) bool
	LogForward(port uint16)
	// CatchUp is called before each session, which must see the commits made on the host.
	CatchUp(context.Context)
	// Edited is called after each session.
	Edited()
}

// Config is what a Gateway is made from.
type Config struct {
	// Dir holds the keys and the client config.
	Dir string
	// Proxy is the command that, given an SSH host name as one more argument,
	// joins its standard streams to a connection that reaches Open.
	Proxy []string
	// Locate finds the sandbox that an SSH host name stands for.
	Locate func(host string) (Sandbox, error)
	// HandshakeTimeout is how long a client has to log in. The default is 30 seconds.
	HandshakeTimeout time.Duration
}

// Gateway serves SSH connections that are handed to it. It opens a port only when asked to.
type Gateway struct {
	config Config
	mu     sync.Mutex // guards the files in config.Dir
}

// New returns a gateway. Its keys are made on first use.
func New(config Config) *Gateway { return &Gateway{config: config} }

// Open starts a sandbox, and returns what serves one connection to it and closes that.
func (g *Gateway) Open(ctx context.Context, host string, userEnv protocol.Env) (func(net.Conn), error) {
	sandbox, err := g.config.Locate(host)
	if err != nil {
		return nil, err
	}
	// ssh reads its key only when the gateway has answered.
	hostKey, hostErr := g.hostKey()
	if err := errors.Join(hostErr, g.authorize(sandbox)); err != nil {
		return nil, err
	}
	if _, err := sandbox.Guest(ctx); err != nil {
		return nil, err
	}
	return func(conn net.Conn) {
		g.serve(ctx, conn, userEnv, hostKey, func(string) (Sandbox, error) { return sandbox, nil }, func() {})
	}, nil
}

// Listen serves on a port of the loopback until ctx ends. There the user name is the sandbox's SSH host name.
func (g *Gateway) Listen(ctx context.Context, port uint16) (protocol.SSHListenResult, error) {
	hostKey, err := g.hostKey()
	if err != nil {
		return protocol.SSHListenResult{}, err
	}
	listener, err := backends.ListenLoopback(port)
	if errors.Is(err, syscall.EADDRINUSE) {
		return protocol.SSHListenResult{}, protocol.Errorf(protocol.KindBusy, "the port %d is in use", port).
			WithHint("name another, or none for a free one")
	} else if err != nil {
		return protocol.SSHListenResult{}, fmt.Errorf("open the gateway: %w", err)
	}
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	go func() {
		for handshakes := make(chan struct{}, maxHandshakes); ctx.Err() == nil; {
			conn, err := listener.Accept()
			if err != nil {
				time.Sleep(50 * time.Millisecond) // descriptors may have run out
				continue
			}
			select {
			case handshakes <- struct{}{}:
				go g.serve(ctx, conn, nil, hostKey, g.config.Locate, func() { <-handshakes })
			default:
				_ = conn.Close()
			}
		}
	}()
	port = uint16(listener.Addr().(*net.TCPAddr).Port)
	return protocol.SSHListenResult{Port: port, Fingerprint: gossh.FingerprintSHA256(hostKey.PublicKey())}, nil
}
