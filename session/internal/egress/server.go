package egress

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"

	"github.com/berth/berth/session/internal/lazy"
)

// What fails here is told to the sandbox, and must not let it fill the host's log.
var quiet = log.New(io.Discard, "", 0)

var notPlain = lazy.Regexp(`[^ -~]+`)

// server speaks HTTP on the connections that it is handed.
type server struct {
	ctx      context.Context
	incoming chan net.Conn
}

// startServer starts one that ends with ctx, and its connections with it.
func startServer(ctx context.Context, handler http.HandlerFunc) server {
	s := server{ctx, make(chan net.Conn)}
	web := &http.Server{
		Handler: handler, ErrorLog: quiet, MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: idleTimeout, IdleTimeout: idleTimeout,
		BaseContext: func(net.Listener) context.Context { return ctx },
	}
	go func() {
		_ = web.Serve(s) // returns when ctx ends
		_ = web.Close()
	}()
	return s
}

func (s server) serve(conn net.Conn) {
	select {
	case s.incoming <- conn:
	case <-s.ctx.Done():
		_ = conn.Close()
	}
}

func (s server) Accept() (net.Conn, error) {
	select {
	case conn := <-s.incoming:
		return conn, nil
	case <-s.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (server) Close() error   { return nil }
func (server) Addr() net.Addr { return &net.UnixAddr{Net: "guest"} }

func statusOf(err error) int {
	if _, refused := errors.AsType[*Refusal](err); refused {
		return http.StatusForbidden
	}
	return http.StatusBadGateway
}
