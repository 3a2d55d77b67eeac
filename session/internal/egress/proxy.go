package egress

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
)

// Env points programs at the proxy. Some read only lower case, some only upper. all_proxy
// names it as an HTTP proxy too, since Python's httpx stops at the sight of a SOCKS address.
// 0.0.0.0 is where many servers say that they listen.
func Env() (env protocol.Env) {
	const url = "http://" + guest.ProxyAddress
	for _, entry := range [][2]string{{"http_proxy", url}, {"https_proxy", url}, {"all_proxy", url},
		{"no_proxy", "localhost,127.0.0.1,::1,0.0.0.0"}} {
		env = append(env, entry[0]+"="+entry[1], strings.ToUpper(entry[0])+"="+entry[1])
	}
	host, port, _ := strings.Cut(guest.ProxyAddress, ":")
	return append(env, toolchain.ProxyEnv(host, port)...)
}

// Proxy serves HTTP, with CONNECT, and SOCKS5 to one sandbox.
type Proxy struct {
	server
	gate       *Gate
	registries *Registries
	forward    httputil.ReverseProxy
}

// StartProxy starts a proxy that ends with ctx, and its connections with it. registries may be nil.
func StartProxy(ctx context.Context, gate *Gate, registries *Registries) *Proxy {
	p := &Proxy{gate: gate, registries: registries, forward: httputil.ReverseProxy{
		// The default would re-encode a query that it cannot parse.
		Rewrite:   func(r *httputil.ProxyRequest) { r.Out.URL.RawQuery = r.In.URL.RawQuery },
		Transport: newTransport(ctx, gate, false), FlushInterval: -1, ErrorLog: quiet,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			http.Error(w, gate.explain(err), statusOf(err))
		},
	}}
	p.server = startServer(ctx, p.serveHTTP)
	return p
}

// Serve takes over a connection from the sandbox, whose first byte tells the protocol.
func (p *Proxy) Serve(conn net.Conn) {
	first := make([]byte, 1)
	_ = conn.SetReadDeadline(time.Now().Add(idleTimeout))
	switch _, err := io.ReadFull(conn, first); {
	case err != nil:
		_ = conn.Close()
	case first[0] == socksVersion:
		p.serveSOCKS(conn)
	default:
		p.serve(&prefixedConn{conn, first})
	}
}

func (p *Proxy) serveHTTP(w http.ResponseWriter, r *http.Request) {
	switch {
	case r.Method == http.MethodConnect:
		p.tunnel(w, r)
	case r.URL.Host == "" || (r.URL.Scheme != "http" && r.URL.Scheme != "https"):
		http.Error(w, "berth: this is a proxy; it takes CONNECT, or a request for a full http: URL", http.StatusBadRequest)
	default:
		target, _ := TargetOf(r.URL) // the transport reports a bad one
		if registry := p.registries.find(r.Context(), target); registry != nil && registry.origin.Scheme == r.URL.Scheme {
			p.registries.serveHTTP(registry, w, r)
			return
		}
		_ = http.NewResponseController(w).EnableFullDuplex() // a server may answer before it has read all
		p.forward.ServeHTTP(w, r)
	}
}

func (p *Proxy) tunnel(w http.ResponseWriter, r *http.Request) {
	target, err := ParseTarget(r.Host)
	if err != nil {
		http.Error(w, p.gate.explain(err), http.StatusBadRequest)
		return
	}
	client, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	early, _ := buffered.Peek(buffered.Reader.Buffered()) // cannot fail for that many
	const established = "HTTP/1.1 200 Connection established\r\n\r\n"
	if registry := p.registries.find(p.ctx, target); registry != nil {
		_, _ = io.WriteString(client, established) // a failure shows in the next read
		registry.serve(&prefixedConn{client, early})
		return
	}
	defer client.Close()
	outside, err := p.gate.connect(p.ctx, target)
	if err != nil {
		// Most clients show the status line of a failed CONNECT, and few its body.
		text := p.gate.explain(err)
		fmt.Fprintf(client, "HTTP/1.1 %d %s\r\nContent-Type: text/plain\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%[2]s\n",
			statusOf(err), text, len(text)+1)
		return
	}
	_, _ = io.WriteString(client, established) // a failure shows in the splice
	p.splice(&prefixedConn{client, early}, outside)
}

func (p *Proxy) splice(inside, outside net.Conn) {
	defer context.AfterFunc(p.ctx, func() { _ = outside.Close() })()
	stream.Splice(inside.(stream.Duplex), outside.(stream.Duplex))
}

// These are from RFC 1928.
const (
	socksVersion, socksConnect       = 5, 1
	socksNoLogin, socksNoMethod      = 0, 0xff
	socksIPv4, socksName, socksIPv6  = 1, 3, 4
	socksSucceeded, socksNotAllowed  = 0, 2
	socksUnreachable, socksRefused   = 4, 5
	socksNoCommand, socksNoSuchAddrs = 7, 8
)

// serveSOCKS takes a connection whose version byte has been read.
func (p *Proxy) serveSOCKS(conn net.Conn) {
	defer conn.Close()
	var err error
	// After a failure it gives zeros, and err is looked at before anything is done.
	read := func(n int) []byte {
		data := make([]byte, n)
		if err == nil {
			_, err = io.ReadFull(conn, data)
		}
		return data
	}
	// A write that fails shows in the next read.
	reply := func(code byte) { _, _ = conn.Write([]byte{socksVersion, code, 0, socksIPv4, 0, 0, 0, 0, 0, 0}) }
	if !slices.Contains(read(int(read(1)[0])), socksNoLogin) {
		_, _ = conn.Write([]byte{socksVersion, socksNoMethod})
		return
	}
	_, _ = conn.Write([]byte{socksVersion, socksNoLogin})
	var host string
	header := read(4)
	switch header[3] {
	case socksIPv4:
		host = netip.AddrFrom4([4]byte(read(4))).String()
	case socksIPv6:
		host = netip.AddrFrom16([16]byte(read(16))).String()
	case socksName:
		host = string(read(int(read(1)[0])))
	default:
		reply(socksNoSuchAddrs)
		return
	}
	port := binary.BigEndian.Uint16(read(2))
	if err != nil || header[0] != socksVersion || header[1] != socksConnect {
		reply(socksNoCommand)
		return
	}
	var outside net.Conn
	target, err := ParseTarget(net.JoinHostPort(host, strconv.Itoa(int(port))))
	if err == nil {
		outside, err = p.gate.connect(p.ctx, target)
	}
	switch _, refused := errors.AsType[*Refusal](err); {
	case refused:
		reply(socksNotAllowed)
	case errors.Is(err, syscall.ECONNREFUSED):
		reply(socksRefused)
	case err != nil:
		reply(socksUnreachable)
	default:
		reply(socksSucceeded)
		_ = conn.SetReadDeadline(time.Time{})
		p.splice(conn, outside)
	}
}
