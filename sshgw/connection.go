package sshgw

import (
	"cmp"
	"context"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gliderlabs/ssh"
	gossh "golang.org/x/crypto/ssh"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

const (
	// OpenSSH's client tells only a server whose name begins so that it has stopped reading a
	// command's output. Without that, `ssh HOST yes | head` would never end.
	serverVersion = "OpenSSH_compatible berth"
	// maxChannels bounds those of one connection, which leaves the sandbox's guest room for others.
	maxChannels = 512
)

// connection is one client.
type connection struct {
	// ctx ends with the connection, and cancel ends that.
	ctx    context.Context
	cancel context.CancelFunc
	// sandbox is set by the handshake, and guest starts it.
	sandbox  Sandbox
	guest    func() (*guest.Client, error)
	channels atomic.Int32
	// userEnv is the environment on the client's side, if that is known. It says where the client's terminal is described.
	userEnv protocol.Env

	// forwards has what ends each remote forward. It belongs to the goroutine that reads the connection's requests.
	forwards map[string]context.CancelFunc
	// agent is the socket inside that leads to the client's agent, once a session has asked for that.
	agentOnce sync.Once
	agent     string
}

// serve replaces all of the library's handlers: its own would dial and listen on the
// host, and rewrite terminal output. It calls handshakeDone once, when the handshake is over.
func (g *Gateway) serve(
	ctx context.Context, conn net.Conn, userEnv protocol.Env, hostKey gossh.Signer,
	locate func(user string) (Sandbox, error), handshakeDone func(),
) {
	c := &connection{userEnv: userEnv, forwards: map[string]context.CancelFunc{}}
	c.ctx, c.cancel = context.WithCancel(ctx)
	defer c.cancel()
	context.AfterFunc(c.ctx, func() { _ = conn.Close() })
	c.guest = sync.OnceValues(c.start)
	timeout := time.AfterFunc(cmp.Or(g.config.HandshakeTimeout, 30*time.Second), c.cancel)
	loggedIn := sync.OnceFunc(func() {
		timeout.Stop()
		handshakeDone()
	})
	defer loggedIn()
	server := &ssh.Server{
		Version:     serverVersion,
		HostSigners: []ssh.Signer{hostKey},
		// This also runs for a key that is only offered. The library keeps the first user
		// name whatever the client says later, so every key is checked against one sandbox.
		PublicKeyHandler: func(ctx ssh.Context, offered ssh.PublicKey) bool {
			if c.sandbox == nil {
				sandbox, err := locate(ctx.User())
				if err != nil {
					return false
				}
				c.sandbox = sandbox
			}
			return g.opens(offered, c.sandbox)
		},
		ServerConfigCallback: func(ssh.Context) *gossh.ServerConfig {
			return &gossh.ServerConfig{AuthLogCallback: func(_ gossh.ConnMetadata, _ string, err error) {
				if err == nil {
					loggedIn()
					go c.guest() //nolint:errcheck // each request reports it
				}
			}}
		},
		ChannelHandlers: map[string]ssh.ChannelHandler{
			"session":                        c.channel(c.serveSession),
			"direct-tcpip":                   c.channel(c.forwardTCP),
			"direct-streamlocal@openssh.com": c.channel(c.forwardUnix),
		},
		RequestHandlers: map[string]ssh.RequestHandler{
			"tcpip-forward":                          c.listenTCP,
			"streamlocal-forward@openssh.com":        c.listenUnix,
			"cancel-tcpip-forward":                   c.cancelForward,
			"cancel-streamlocal-forward@openssh.com": c.cancelForward,
		},
	}
	server.HandleConn(newBatched(conn))
}

// start starts the sandbox, and ends the connection when the sandbox stops.
func (c *connection) start() (*guest.Client, error) {
	client, err := c.sandbox.Guest(c.ctx)
	if err != nil {
		return nil, err
	}
	go func() {
		defer c.cancel()
		select {
		case <-client.Done():
		case <-c.ctx.Done():
		}
	}()
	return client, nil
}

// channelRequest is a client's request to open a channel.
type channelRequest struct {
	gossh.NewChannel
	client gossh.Conn
	guest  *guest.Client
}

func (c *connection) channel(serve func(channelRequest)) ssh.ChannelHandler {
	return func(_ *ssh.Server, conn *gossh.ServerConn, request gossh.NewChannel, _ ssh.Context) {
		defer c.channels.Add(-1)
		if c.channels.Add(1) > maxChannels {
			_ = request.Reject(gossh.ResourceShortage, "too many channels") // this fails only if the client has gone
		} else if client, err := c.guest(); err != nil {
			reject(request, err)
		} else {
			serve(channelRequest{request, conn, client})
		}
	}
}

func reject(request gossh.NewChannel, err error) {
	_ = request.Reject(gossh.ConnectionFailed, strconv.QuoteToASCII(err.Error())) // as above
}
