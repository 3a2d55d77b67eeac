package session

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

func TestMain(m *testing.M) { rig.Main(m) }

func TestTheProxyCarriesHTTPAndConnect(t *testing.T) {
	rig.Guest(t)
	before := goleak.IgnoreCurrent()
	t.Cleanup(func() { goleak.VerifyNone(t, before) })
	echo := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintf(w, "%s %s %s", r.Host, r.RequestURI, body)
	})
	plain, secure := serve(t, echo), serveTLS(t, echo)
	repos := serve(t, gitServer(t, newRepos(t)))
	l := newLab(t, "native", map[uint16]string{80: addressOf(plain), 443: addressOf(secure), 8080: addressOf(repos)})
	ctx, r, caller := t.Context(), l.registry, l.caller()
	s := l.create(protocol.Options{})
	inside := s.guest()
	var said strings.Builder
	streams := RunStreams{Stdin: http.NoBody, Stdout: io.Discard, Stderr: &said}
	lsRemote := protocol.Command{Command: []string{"git", "ls-remote", "http://intranet.example/repo"}}
	_, err := s.Run(ctx, caller, protocol.RunParams{Command: lsRemote}, "", streams)
	if err != nil || !strings.Contains(said.String(), "a private address") {
		t.Errorf("git, as it is, should find the proxy and show its reason: %s, %v", &said, err)
	}

	transport := secure.Client().Transport.(*http.Transport)
	transport.Proxy = http.ProxyURL(&url.URL{Scheme: "http", Host: guest.ProxyAddress})
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := inside.Dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return conn.(net.Conn), nil
	}
	for target, want := range map[string]string{
		"http://example.com/a%2Fb?x=1;y": "200 example.com /a%2Fb?x=1;y body",
		"https://example.com/tls":        "200 example.com /tls body",
		"http://example.com:81/":         "502 berth: nothing is at",
		"https://intranet.example/":      "intranet.example is at 10.0.0.1, a private address",
	} {
		reply, err := secure.Client().Post(target, "text/plain", strings.NewReader("body"))
		got := fmt.Sprint(err)
		if err == nil {
			body, _ := io.ReadAll(reply.Body)
			rig.Must(t, reply.Body.Close())
			got = fmt.Sprintf("%d %s", reply.StatusCode, body)
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", target, got, want)
		}
	}

	// A client may send through the tunnel, and close its half, before the proxy has answered.
	conn, err := inside.Dial(ctx, "tcp", guest.ProxyAddress)
	rig.Must(t, err)
	defer conn.Close()
	fmt.Fprint(conn, "CONNECT example.com:80 HTTP/1.1\r\nHost: example.com:80\r\n\r\nGET /early HTTP/1.0\r\n\r\n")
	rig.Must(t, conn.CloseWrite())
	if reply, _ := io.ReadAll(bufio.NewReader(conn)); !strings.Contains(string(reply), "/early") {
		t.Errorf("the tunnel gave %q", reply)
	}

	cloned, err := r.Create(ctx, caller, protocol.CreateParams{
		Source: protocol.Source{Repos: []string{"http://example.com:8080/app.git"}}, Options: protocol.Options{Checkout: protocol.CheckoutMountless},
	}, Purpose{})
	rig.Must(t, err)
	defer cloned.Release()
	_, err = cloned.Sandbox.Run(ctx, caller, protocol.RunParams{Command: protocol.Command{Command: []string{"rm", "app/file"}}}, "", streams)
	rig.Must(t, err)
	changes, err := cloned.Changes(ctx, protocol.SandboxParams{})
	if err != nil || len(changes.Changes) != 1 || changes.Changes[0].Path != "app/file" || len(changes.Commits) != 0 {
		t.Errorf("in a repository that was cloned through the proxy: %+v, %v", changes, err)
	}

	closed := l.create(protocol.Options{Network: protocol.NetworkNone}).guest()
	if _, err := closed.Dial(ctx, "tcp", guest.ProxyAddress); err == nil {
		t.Error("a sandbox with no network has a proxy")
	}
}

func TestFiveHundredConnectionsAtOnce(t *testing.T) {
	rig.Tool(t, "curl")
	onEachBackend(t, func(t *testing.T, backend string) {
		const count = 500
		var arrived atomic.Int32
		all := make(chan struct{})
		server := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if arrived.Add(1) == count {
				close(all)
			}
			select {
			case <-all:
				fmt.Fprintln(w, r.URL.Path)
			case <-r.Context().Done():
			}
		}))
		s := newLab(t, backend, map[uint16]string{80: addressOf(server)}).create(protocol.Options{})
		got := s.sh(`get() { curl -sS -Z --parallel-immediate --parallel-max 250 "$@"; }
			get 'http://example.com/[1-250]' >plain & get --proxytunnel 'http://example.com/[251-500]' >tunnelled; wait
			sort -u plain tunnelled | wc -l`)
		wantIn(t, got, fmt.Sprint(count))
	})
}

func TestAnAllowListOpensWhatItNamesAndLooksUpNothingElse(t *testing.T) {
	rig.Tool(t, "curl")
	onEachBackend(t, func(t *testing.T, backend string) {
		server := addressOf(serve(t, hello))
		l := newLab(t, backend, map[uint16]string{80: server, 8080: server})
		s := l.create(protocol.Options{Allow: []string{"*.example.com:80"}, Deny: []string{"bad.example.com"}})
		wantIn(t, s.sh("curl -sS http://good.example.com"), "hello")
		wantIn(t, s.sh("curl -sS -x socks5h://127.0.0.1:13128 http://good.example.com"), "hello")
		wantIn(t, s.fails("curl -sS -x socks5h://127.0.0.1:13128 http://example.com"), "SOCKS5")
		wantIn(t, s.sh("curl -sS http://bad.example.com"), "denied by the rule bad.example.com")
		wantIn(t, s.sh("curl -sS http://good.example.com:8080"), "not on the sandbox's allow list", "berth net allow", "good.example.com:8080")
		wantIn(t, s.fails("ssh example.com true"), "example.com:22 is not on the sandbox's allow list")
		l.lookedUp.Range(func(name, _ any) bool {
			if name != "good.example.com" {
				t.Errorf("%s was looked up", name)
			}
			return true
		})

		_, err := s.Network.Allow(l.caller(), "good.example.com:8080")
		rig.Must(t, err)
		wantIn(t, s.sh("curl -sS http://good.example.com:8080 http://other.example.com"), "hello\nhello")
	})
}

// corporateProxy wants a password, and tells where it was asked to go.
func corporateProxy(t *testing.T, password string, ports map[uint16]string) (address string, asked *sync.Map) {
	asked = new(sync.Map)
	return addressOf(serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Proxy-Authorization") != "Basic "+base64.StdEncoding.EncodeToString([]byte("user:"+password)) {
			http.Error(w, "wrong: "+r.Header.Get("Proxy-Authorization"), http.StatusProxyAuthRequired)
			return
		}
		if asked.Store(r.Method+" "+r.Host, true); r.Method != http.MethodConnect {
			fmt.Fprint(w, "from the proxy")
			return
		}
		outside, err := net.Dial("tcp", ports[443])
		if err != nil {
			t.Error(err)
			return
		}
		inside, _, _ := http.NewResponseController(w).Hijack()
		fmt.Fprint(inside, "HTTP/1.1 200 OK\r\n\r\n")
		stream.Splice(inside.(stream.Duplex), outside.(stream.Duplex))
	}))), asked
}

func TestTheUsersOwnProxyAndAuthority(t *testing.T) {
	rig.Tool(t, "curl")
	onEachBackend(t, func(t *testing.T, backend string) {
		const password = "dummy/pass@word"
		secure := serveTLS(t, hello)
		ports := map[uint16]string{443: addressOf(secure)}
		proxy, asked := corporateProxy(t, password, ports)
		l := newLab(t, backend, ports, proxy)
		l.env = l.env.With("https_proxy=http://user:"+url.QueryEscape(password)+"@"+proxy, "no_proxy=near.example.com")
		wantIn(t, l.create(protocol.Options{}).fails("curl -sS https://near.example.com"), "certificate")

		l.trust(secure)
		l.configure("[services.api]\nurl = 'https://api.example.com'\n")
		l.env = l.env.With("API_API_KEY=dummy-key")
		s := l.create(protocol.Options{})
		wantIn(t, s.sh("curl -sS https://far.example.com https://near.example.com $API_BASE_URL"), "hello\nhello\nhello")
		wantIn(t, s.fails("curl -sSv https://intranet.example"), "a private address")
		var all []string
		asked.Range(func(what, _ any) bool { all = append(all, what.(string)); return true })
		if slices.Sort(all); fmt.Sprint(all) != "[CONNECT api.example.com:443 CONNECT far.example.com:443]" {
			t.Errorf("the proxy was asked for %q", all)
		}
		s.lacks("pass@word", "pass%40word")

		l.env = l.env.With("https_proxy=", "HTTP_PROXY=user:"+url.QueryEscape(password)+"@"+proxy, "HTTPS_PROXY=user:wrong@"+proxy)
		s = l.create(protocol.Options{})
		wantIn(t, s.sh("curl -sS http://far.example.com"), "from the proxy")
		if got := s.fails("curl -sSv https://far.example.com"); !strings.Contains(got, "407") || strings.Contains(got, "wrong") {
			t.Errorf("with a wrong password: %s", got)
		}
	})
}

func TestAProxyThatQuotesARequestKeepsItsPassword(t *testing.T) {
	rig.Tool(t, "curl")
	t.Parallel()
	proxy := addressOf(serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodTrace {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		fmt.Fprint(w, "you sent ", r.Header.Get("Proxy-Authorization"))
	})))
	l := newLab(t, "native", nil, proxy)
	l.env = l.env.With("http_proxy=http://user:dummy-password@" + proxy)
	got := l.create(protocol.Options{}).sh("curl -sS http://example.com; curl -sS -X TRACE http://example.com")
	wantIn(t, got, "you sent Basic ****", "TRACE is not sent")
	if strings.Contains(got, base64.RawStdEncoding.EncodeToString([]byte("user:dummy-password"))) {
		t.Errorf("the password is inside: %s", got)
	}
}

func TestUpstreamProxiesOverTLSAndSOCKS(t *testing.T) {
	rig.Tool(t, "curl")
	t.Parallel()
	secure := serveTLS(t, hello)
	plain, asked := corporateProxy(t, "dummy", map[uint16]string{443: addressOf(secure)})
	overTLS := listenAndPass(t, func(conn net.Conn) (net.Conn, string) { return tls.Server(conn, secure.TLS), plain })
	socks := listenAndPass(t, func(conn net.Conn) (net.Conn, string) {
		for _, step := range [][2]string{
			{"\x05\x02\x00\x02", "\x05\x02"}, {"\x01\x04user\x05dummy", "\x01\x00"},
			{"\x05\x01\x00\x03\x0ffar.example.com\x01\xbb", "\x05\x00\x00\x01\x00\x00\x00\x00\x00\x00"},
		} {
			got := make([]byte, len(step[0]))
			if _, err := io.ReadFull(conn, got); string(got) != step[0] {
				t.Errorf("the SOCKS proxy got %q, %v; want %q", got, err, step[0])
			}
			fmt.Fprint(conn, step[1])
		}
		return conn, addressOf(secure)
	})
	// With no ports, nothing is reached but through a proxy.
	l := newLab(t, "native", nil, overTLS, socks)
	l.trust(secure)
	for _, proxy := range []string{"https://user:dummy@" + overTLS, "socks5://user:dummy@" + socks} {
		l.env = l.env.With("ALL_PROXY=" + proxy)
		wantIn(t, l.create(protocol.Options{}).sh("curl -sS https://far.example.com"), "hello")
	}
	if _, ok := asked.Load("CONNECT far.example.com:443"); !ok {
		t.Error("the proxy behind TLS was not asked")
	}
}

// listenAndPass joins each connection to the address that greet returns.
func listenAndPass(t *testing.T, greet func(net.Conn) (net.Conn, string)) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			inside, address := greet(conn)
			if outside, err := net.Dial("tcp", address); err == nil {
				go stream.Splice(inside.(stream.Duplex), outside.(stream.Duplex))
			}
		}
	}()
	return listener.Addr().String()
}
