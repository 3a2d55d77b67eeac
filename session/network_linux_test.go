package session

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/native"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
)

func TestMain(m *testing.M) { rig.Main(m) }

// internet makes example.com public, and sends its ports to servers on loopback.
func internet(ports map[uint16]net.Addr) egress.Network {
	public := netip.MustParseAddr("93.184.215.14")
	return egress.Network{
		Resolve: func(_ context.Context, host string) ([]netip.Addr, error) {
			if host == "example.com" {
				return []netip.Addr{public}, nil
			}
			return []netip.Addr{netip.MustParseAddr("10.0.0.1")}, nil
		},
		Dial: func(_ context.Context, to netip.AddrPort) (net.Conn, error) {
			if to.Addr() != public || ports[to.Port()] == nil {
				return nil, fmt.Errorf("nothing is at %s", to)
			}
			return net.Dial("tcp", ports[to.Port()].String())
		},
		Own: func() ([]netip.Addr, error) { return nil, nil },
	}
}

func openRegistry(t *testing.T, state string, network egress.Network) *Registry {
	guests := guest.NewBinaries(state+"/guests", rig.Guest(t))
	r := Open(Config{StateDir: state, Guests: guests, Log: slog.New(slog.DiscardHandler), Backends: []backends.Backend{native.New(state+"/native", guests)}})
	r.network = network
	return r
}

// serveRepo serves /app.git with git's own HTTP server.
func serveRepo(t *testing.T) *httptest.Server {
	dir, git := rig.TempDir(t), rig.Tool(t, "git")
	setUp := exec.Command("sh", "-ec", "git init -q app.git; cd app.git; touch file; git add .; git -c user.name=A -c user.email=a@example.com commit -qm A")
	setUp.Dir, setUp.Env = dir, []string{"PATH=" + filepath.Dir(git) + ":/bin"}
	rig.Must(t, setUp.Run())
	return httptest.NewServer(&cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + dir, "GIT_HTTP_EXPORT_ALL=1"}})
}

func TestTheProxyCarriesHTTPAndConnect(t *testing.T) {
	rig.Guest(t)
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	echo := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintf(w, "%s %s %s", r.Host, r.RequestURI, body)
	})
	plain, secure, repos := httptest.NewServer(echo), httptest.NewTLSServer(echo), serveRepo(t)
	defer repos.Close()
	defer plain.Close()
	defer secure.Close()
	ctx := t.Context()
	r := openRegistry(t, rig.TempDir(t), internet(map[uint16]net.Addr{80: plain.Listener.Addr(), 443: secure.Listener.Addr(), 8080: repos.Listener.Addr()}))
	defer func() { rig.Must(t, r.Close()) }()
	caller, err := NewCaller(rig.TempDir(t), protocol.Env{"PATH=/usr/bin:/bin"}, "/no/config.toml")
	rig.Must(t, err)
	create := func(network protocol.Network) (*Sandbox, *guest.Client) {
		s, err := r.Create(ctx, caller, protocol.CreateParams{Options: protocol.Options{Checkout: protocol.CheckoutMountless, Network: network}})
		rig.Must(t, err)
		client, err := s.Guest(ctx)
		rig.Must(t, err)
		return s, client
	}
	defer func() {
		for _, s := range r.all() {
			_, err := r.Remove(ctx, caller, protocol.RemoveParams{Sandbox: s.ID(), Force: true})
			rig.Must(t, err)
		}
	}()

	s, inside := create("")
	got, err := s.Run(ctx, caller, protocol.RunParams{Command: protocol.Command{Command: []string{"git", "ls-remote", "http://intranet.example/repo"}}})
	if err != nil || !strings.Contains(got.Stderr, "only public addresses") {
		t.Errorf("git, as it is, should find the proxy and show its reason: %+v, %v", got, err)
	}

	transport := secure.Client().Transport.(*http.Transport)
	transport.Proxy = http.ProxyURL(&url.URL{Scheme: "http", Host: egress.Address})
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
		"https://intranet.example/":      "Forbidden",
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
	conn, err := inside.Dial(ctx, "tcp", egress.Address)
	rig.Must(t, err)
	defer conn.Close()
	fmt.Fprint(conn, "CONNECT example.com:80 HTTP/1.1\r\nHost: example.com:80\r\n\r\nGET /early HTTP/1.0\r\n\r\n")
	rig.Must(t, conn.CloseWrite())
	if reply, _ := io.ReadAll(bufio.NewReader(conn)); !strings.Contains(string(reply), "/early") {
		t.Errorf("the tunnel gave %q", reply)
	}

	cloned, err := r.Create(ctx, caller, protocol.CreateParams{
		Source: protocol.Source{Repos: []string{"http://example.com:8080/app.git"}}, Options: protocol.Options{Checkout: protocol.CheckoutMountless},
	})
	rig.Must(t, err)
	_, err = cloned.Run(ctx, caller, protocol.RunParams{Command: protocol.Command{Command: []string{"rm", "app/file"}}})
	rig.Must(t, err)
	changes, err := cloned.Changes(ctx, caller)
	if err != nil || len(changes.Changes) != 1 || changes.Changes[0].Path != "app/file" || len(changes.Commits) != 0 {
		t.Errorf("in a repository that was cloned through the proxy: %+v, %v", changes, err)
	}

	_, closed := create(protocol.NetworkNone)
	if _, err := closed.Dial(ctx, "tcp", egress.Address); err == nil {
		t.Error("a sandbox with no network has a proxy")
	}
}
