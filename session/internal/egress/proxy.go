package egress

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"time"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// Address is where the proxy listens inside a sandbox.
const Address = "127.0.0.1:13128"

// Env points programs at the proxy. Some read only lower case, some only upper.
func Env() protocol.Env {
	const url, local = "http://" + Address, "localhost,127.0.0.1,::1"
	return protocol.Env{
		"http_proxy=" + url, "HTTP_PROXY=" + url, "https_proxy=" + url, "HTTPS_PROXY=" + url,
		"no_proxy=" + local, "NO_PROXY=" + local,
	}
}

const (
	maxHeaderBytes = 64 << 10
	idleTimeout    = 90 * time.Second
)

// Proxy serves one sandbox.
type Proxy struct {
	ctx      context.Context
	network  Network
	incoming chan net.Conn
	forward  httputil.ReverseProxy
}

// Start starts a proxy, which ends with ctx, and its connections with it.
func Start(ctx context.Context, network Network) *Proxy {
	// What fails here is told to the sandbox, and must not let it fill the host's log.
	quiet := log.New(io.Discard, "", 0)
	transport := &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return network.connect(ctx, address)
		},
		DisableCompression: true, MaxIdleConns: 32, IdleConnTimeout: idleTimeout,
	}
	p := &Proxy{ctx: ctx, network: network, incoming: make(chan net.Conn), forward: httputil.ReverseProxy{
		// The default would re-encode a query that it cannot parse.
		Rewrite:   func(r *httputil.ProxyRequest) { r.Out.URL.RawQuery = r.In.URL.RawQuery },
		Transport: transport, FlushInterval: -1, ErrorLog: quiet,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) { reject(w, err) },
	}}
	server := &http.Server{
		Handler: http.HandlerFunc(p.serveHTTP), ErrorLog: quiet,
		MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: idleTimeout, IdleTimeout: idleTimeout,
		BaseContext: func(net.Listener) context.Context { return ctx },
	}
	go func() {
		_ = server.Serve(listener{p}) // returns when ctx ends
		_ = server.Close()
		transport.CloseIdleConnections()
	}()
	return p
}

// Serve takes over a connection from the sandbox.
func (p *Proxy) Serve(conn net.Conn) {
	select {
	case p.incoming <- conn:
	case <-p.ctx.Done():
		_ = conn.Close()
	}
}

func (p *Proxy) serveHTTP(w http.ResponseWriter, r *http.Request) {
	switch {
	case r.Method == http.MethodConnect:
		p.tunnel(w, r)
	case r.URL.Host == "" || (r.URL.Scheme != "http" && r.URL.Scheme != "https"):
		http.Error(w, "berth: this is a proxy; it takes CONNECT, or a request for a full http: URL", http.StatusBadRequest)
	default:
		p.forward.ServeHTTP(w, r)
	}
}

func (p *Proxy) tunnel(w http.ResponseWriter, r *http.Request) {
	// The request's own context would end at the client's half-close.
	upstream, err := p.network.connect(p.ctx, r.Host)
	if err != nil {
		reject(w, err)
		return
	}
	defer upstream.Close()
	defer context.AfterFunc(p.ctx, func() { _ = upstream.Close() })()
	client, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		reject(w, err)
		return
	}
	defer client.Close()
	early, _ := buffered.Peek(buffered.Reader.Buffered()) // cannot fail for that many
	if _, err := io.WriteString(client, "HTTP/1.1 200 Connection established\r\n\r\n"); err != nil {
		return
	}
	if _, err := upstream.Write(early); err == nil {
		stream.Splice(client.(stream.Duplex), upstream.(stream.Duplex))
	}
}

func reject(w http.ResponseWriter, err error) {
	status := http.StatusBadGateway
	if errors.As(err, new(refusal)) {
		status = http.StatusForbidden
	}
	http.Error(w, "berth: "+err.Error(), status)
}

// listener presents the connections given to Serve to an http.Server.
type listener struct{ *Proxy }

func (l listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.incoming:
		return conn, nil
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (listener) Close() error   { return nil }
func (listener) Addr() net.Addr { return &net.UnixAddr{Net: "guest"} }
