package egress

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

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

// startServer starts a server that ends with ctx, and its connections with it.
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

const (
	maxHeaderBytes = 64 << 10
	idleTimeout    = 90 * time.Second
)

// transport sends HTTP requests through a gate. It follows no redirect.
type transport struct {
	gate    *Gate
	trusted bool
	// pool is made on first use, since loading certificates takes time and memory.
	pool func() *http.Transport
}

type routeKey struct{}

// newTransport returns one whose connections end with ctx.
func newTransport(ctx context.Context, g *Gate, trusted bool) transport {
	return transport{g, trusted, sync.OnceValue(func() *http.Transport {
		pool := &http.Transport{
			// Many proxies take CONNECT for port 443 alone, so plain HTTP is handed to them as it is.
			Proxy: func(request *http.Request) (*url.URL, error) {
				if r := request.Context().Value(routeKey{}).(route); request.URL.Scheme == "http" {
					return r.via, nil
				}
				return nil, nil
			},
			DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
				r := ctx.Value(routeKey{}).(route)
				if r.via != nil && address == r.via.Host {
					return g.dialProxy(ctx, r.via)
				}
				return g.dial(ctx, r)
			},
			TLSClientConfig: g.tlsConfig(), TLSHandshakeTimeout: connectTimeout, ForceAttemptHTTP2: trusted, DisableCompression: !trusted,
			MaxIdleConns: 32, MaxIdleConnsPerHost: 8, IdleConnTimeout: idleTimeout, MaxResponseHeaderBytes: 1 << 20,
			ReadBufferSize: 32 << 10,
		}
		context.AfterFunc(ctx, pool.CloseIdleConnections)
		return pool
	})}
}

// TargetOf returns where an http or https URL leads.
func TargetOf(address *url.URL) (Target, error) {
	return ParseTarget(net.JoinHostPort(address.Hostname(), cmp.Or(address.Port(), proxyPorts[address.Scheme])))
}

// RoundTrip decides on every request, also one that will use an open connection. The request's context must come to an end.
func (t transport) RoundTrip(request *http.Request) (reply *http.Response, err error) {
	target, err := TargetOf(request.URL)
	if err != nil {
		return nil, err
	}
	defer func() {
		if request.Context().Err() == nil {
			t.gate.Report(target, err)
		}
	}()
	r, err := t.gate.decide(request.Context(), target, request.URL.Scheme, t.trusted)
	if err != nil {
		return nil, err
	}
	// Plain HTTP is handed to the upstream proxy with its password, in a header that it may quote.
	var login string
	if r.via != nil && request.URL.Scheme == "http" {
		login = basicLogin(r.via)
	}
	if login != "" && strings.EqualFold(request.Method, http.MethodTrace) {
		return nil, errors.New("TRACE is not sent to the user's upstream proxy")
	}
	ctx, cancel := context.WithCancel(context.WithValue(request.Context(), routeKey{}, r))
	leave, err := t.gate.enter(r, canceller(cancel))
	if err != nil {
		cancel()
		return nil, err
	}
	context.AfterFunc(ctx, leave)
	out, address := request.WithContext(ctx), *request.URL
	// The upstream proxy must get the spelling that was judged.
	out.URL, address.Host = &address, target.String()
	if request.URL.Port() == "" {
		address.Host = address.Host[:len(address.Host)-len(":"+proxyPorts[address.Scheme])]
	}
	out.Host = address.Host
	reply, err = t.pool().RoundTrip(out)
	if err == nil && r.via != nil && reply.StatusCode == http.StatusProxyAuthRequired {
		_ = reply.Body.Close()
		return nil, errors.New("the user's upstream proxy " + r.via.Host + ": it answered 407 Proxy Authentication Required")
	}
	if err == nil && reply.StatusCode >= http.StatusBadRequest {
		// An error page may have escaped the padding.
		maskReply(reply, []string{strings.TrimRight(login, "=")})
	}
	return reply, err
}

type canceller context.CancelFunc

func (c canceller) Close() error {
	c()
	return nil
}
