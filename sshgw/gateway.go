// Package sshgw makes any sandbox a remote machine for stock SSH clients. Every
// request becomes a call to the sandbox's guest: nothing is run, read or dialled
// on the host. It knows nothing of backends or of how sandboxes are kept.
package sshgw

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/gliderlabs/ssh"
	gossh "golang.org/x/crypto/ssh"

	"github.com/berth/berth/backends/guest"
)

const handshakeTimeout = 30 * time.Second

// Target is a running sandbox.
type Target struct {
	// Guest is shared with others, and is not closed here.
	Guest     *guest.Client
	Workspace string
}

// Config is what a Gateway is made from.
type Config struct {
	// Dir holds the keys and the client config.
	Dir string
	// Proxy is the command that, given an SSH host name as one more argument,
	// joins its standard streams to a connection that reaches Open.
	Proxy []string
	// Locate starts the sandbox that an SSH host name stands for.
	Locate func(ctx context.Context, host string) (Target, error)
}

// Gateway serves SSH connections that are handed to it. It opens no port.
type Gateway struct {
	config Config
	mu     sync.Mutex // guards the files in config.Dir
}

// New returns a gateway. Its keys are made on first use.
func New(config Config) *Gateway { return &Gateway{config: config} }

// Open starts a sandbox, and returns what serves one connection to it and closes that.
func (g *Gateway) Open(ctx context.Context, host string) (func(net.Conn), error) {
	keys, err := g.loadKeys()
	if err != nil {
		return nil, err
	}
	target, err := g.config.Locate(ctx, host)
	if err != nil {
		return nil, err
	}
	return func(conn net.Conn) { serve(conn, keys, target) }, nil
}

// serve replaces all of the library's channel handlers: its own would dial from
// the host and rewrite terminal output.
func serve(conn net.Conn, keys keys, target Target) {
	served := make(chan struct{})
	defer close(served)
	server := &ssh.Server{
		Version:     "berth",
		HostSigners: []ssh.Signer{keys.host},
		PublicKeyHandler: func(_ ssh.Context, offered ssh.PublicKey) bool {
			return ssh.KeysEqual(offered, keys.client.PublicKey())
		},
		ConnCallback: func(ctx ssh.Context, conn net.Conn) net.Conn {
			go police(ctx, conn, target, served)
			return conn
		},
		ChannelHandlers: map[string]ssh.ChannelHandler{
			"session":                        channel(target.serveSession),
			"direct-tcpip":                   channel(target.forwardTCP),
			"direct-streamlocal@openssh.com": channel(target.forwardUnix),
		},
	}
	server.HandleConn(conn)
}

// police cuts a connection that does not log in, or whose sandbox stops.
func police(ctx ssh.Context, conn net.Conn, target Target, served <-chan struct{}) {
	defer conn.Close()
	for timeout := time.After(handshakeTimeout); ; {
		select {
		case <-timeout:
			if ctx.Value(ssh.ContextKeyConn) == nil {
				return
			}
		case <-target.Guest.Done():
			return
		case <-served:
			return
		}
	}
}

func channel(serve func(context.Context, gossh.NewChannel)) ssh.ChannelHandler {
	return func(_ *ssh.Server, _ *gossh.ServerConn, request gossh.NewChannel, ctx ssh.Context) {
		serve(ctx, request)
	}
}
