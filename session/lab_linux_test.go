package session

import (
	"context"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/docker"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/native"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
)

// lab is a host whose internet is made of servers on loopback.
type lab struct {
	*testing.T
	registry      *Registry
	home, backend string
	env           protocol.Env
	lookedUp      sync.Map
}

func onEachBackend(t *testing.T, test func(t *testing.T, backend string)) {
	t.Parallel()
	for _, backend := range []string{"native", "docker"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			test(t, backend)
		})
	}
}

// newLab makes example.com and the names below it public, with servers at ports. Other names are
// private. Nothing else can be dialled but the addresses of more servers.
func newLab(t *testing.T, backend string, ports map[uint16]string, more ...string) *lab {
	state := rig.TempDir(t)
	l := &lab{T: t, home: rig.TempDir(t), backend: backend}
	l.env = protocol.Env{"PATH=/usr/bin:/bin", "HOME=" + l.home, "GIT_CONFIG_NOSYSTEM=1"}
	rig.WriteFile(t, l.home+"/.gitconfig", "[user]\nname = Test\nemail = test@example.com\n")
	rig.WriteFile(t, l.home+"/project/file", "")
	if backend == "docker" {
		l.env = l.env.With("DOCKER_HOST=" + rig.Docker(t).Host)
	}
	guests := guest.NewBinaries(state+"/guests", rig.Guest(t))
	l.registry = Open(Config{
		StateDir: state, Guests: guests, Log: slog.New(slog.DiscardHandler),
		Backends: []backends.Backend{native.New(state+"/native", guests), docker.New(filepath.Base(state))},
	})
	l.registry.Start(noAgents{})
	public := netip.MustParseAddr("93.184.215.14")
	l.registry.Network.Internet = egress.Network{
		Resolve: func(_ context.Context, host string) ([]netip.Addr, error) {
			if l.lookedUp.Store(host, true); strings.HasSuffix("."+host, ".example.com") {
				return []netip.Addr{public}, nil
			}
			return []netip.Addr{netip.MustParseAddr("10.0.0.1")}, nil
		},
		Dial: func(_ context.Context, to netip.AddrPort) (net.Conn, error) {
			if slices.Contains(more, to.String()) {
				return net.Dial("tcp", to.String())
			}
			if to.Addr() != public || ports[to.Port()] == "" {
				return nil, fmt.Errorf("nothing is at %s", to)
			}
			return net.Dial("tcp", ports[to.Port()])
		},
		Own: func() ([]netip.Addr, error) { return nil, nil },
	}
	t.Cleanup(func() {
		for _, s := range l.registry.All() {
			_, err := l.registry.Remove(context.Background(), l.caller(), protocol.RemoveParams{Sandbox: s.ID(), Force: true})
			rig.Must(t, err)
		}
		rig.Must(t, l.registry.Close())
	})
	return l
}

func (l *lab) caller() Caller {
	caller, err := NewCaller(l.home+"/project", l.env, l.home+"/.config/berth/config.toml")
	rig.Must(l, err)
	return caller
}

func (l *lab) configure(text string) { rig.WriteFile(l, l.home+"/.config/berth/config.toml", text) }

// trust makes a server's authority one of the user's.
func (l *lab) trust(server *httptest.Server) {
	rig.WriteFile(l, l.home+"/ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	l.env = l.env.With("SSL_CERT_FILE=" + l.home + "/ca.pem")
}

type box struct {
	*Sandbox
	lab *lab
}

func (l *lab) tryCreate(options protocol.Options, repos ...string) (box, error) {
	if options.Backend, options.Checkout = l.backend, protocol.CheckoutMountless; l.backend == "docker" {
		options.Image = rig.ToolsImage
	}
	params := protocol.CreateParams{Source: protocol.Source{Repos: repos}, Options: options}
	first, err := l.registry.Create(l.Context(), l.caller(), params, Purpose{})
	if err != nil {
		return box{}, err
	}
	first.Release()
	return box{first.Sandbox, l}, nil
}

func (l *lab) create(options protocol.Options, repos ...string) box {
	l.Helper()
	b, err := l.tryCreate(options, repos...)
	rig.Must(l, err)
	return b
}

func (b box) guest() *guest.Client {
	lease := b.Acquire(b.lab.Context(), b.lab.caller(), "a test")
	defer lease.Release()
	client, err := lease.Guest(b.lab.Context())
	rig.Must(b.lab, err)
	return client
}

func (b box) run(script string, root, succeeds bool) string {
	b.lab.Helper()
	var stdout, stderr strings.Builder
	got, err := b.Run(b.lab.Context(), b.lab.caller(), protocol.RunParams{Command: protocol.Command{
		Command: []string{"sh", "-ec", script}, Root: root, TimeoutMs: rig.Timeout.Milliseconds(),
	}}, "", RunStreams{Stdin: strings.NewReader(""), Stdout: &stdout, Stderr: &stderr})
	if err != nil || (got.ExitCode == 0) != succeeds {
		b.lab.Fatalf("%s: %+v, %v: %s%s", script, got, err, &stdout, &stderr)
	}
	return stdout.String() + stderr.String()
}

func (b box) sh(script string) string {
	b.lab.Helper()
	return b.run(script, false, true)
}

func (b box) fails(script string) string {
	b.lab.Helper()
	return b.run(script, false, false)
}

// lacks checks the environments, command lines and writable files inside.
func (b box) lacks(secrets ...string) {
	b.lab.Helper()
	all := b.sh("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>&1 || true; grep -rIh '' ~ /tmp /workspace /etc/profile.d 2>&1 || true")
	wantIn(b.lab, all, "http_proxy=")
	for _, secret := range secrets {
		if strings.Contains(all, secret) {
			b.lab.Errorf("%q is inside", secret)
		}
	}
}

func wantIn(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

var hello = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "hello") })

func addressOf(server *httptest.Server) string { return server.Listener.Addr().String() }

func serve(t *testing.T, handler http.Handler) *httptest.Server {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server
}

// serveTLS has a certificate for example.com and the names below it.
func serveTLS(t *testing.T, handler http.Handler) *httptest.Server {
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	return server
}

// prepare runs a script on the host, in dir.
func prepare(t *testing.T, dir, script string) string {
	t.Helper()
	cmd := exec.Command("sh", "-ec", `commit() { git add .; git -c user.name=A -c user.email=a@example.com commit -qm A; }; `+script)
	cmd.Dir, cmd.Env = dir, []string{"PATH=" + filepath.Dir(rig.Tool(t, "git")) + ":/usr/bin:/bin", "HOME=" + dir}
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, output)
	}
	return string(output)
}

// newRepos returns a directory with app.git in it.
func newRepos(t *testing.T) string {
	dir := rig.TempDir(t)
	prepare(t, dir, "git init -q app.git; cd app.git; git config http.receivepack true; touch file; commit")
	return dir
}

// gitServer is git's own HTTP server.
func gitServer(t *testing.T, dir string) http.Handler {
	return &cgi.Handler{Path: rig.Tool(t, "git"), Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + dir, "GIT_HTTP_EXPORT_ALL=1"}}
}

type noAgents struct{}

func (noAgents) Activity(*Sandbox) (protocol.Activity, string) { return protocol.ActivityIdle, "" }
func (noAgents) Announced(*Sandbox)                            {}
