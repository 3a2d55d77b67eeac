package docker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/docker/cli/cli/config"
	"github.com/docker/cli/cli/config/configfile"
	clicontext "github.com/docker/cli/cli/context"
	"github.com/docker/cli/cli/context/store"
	"github.com/docker/docker/client"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

// engine is a client of one engine.
type engine struct {
	*client.Client
	address string

	// negotiating is held while the API version is settled. The library would do
	// that on first use, but some of its calls read the version meanwhile.
	negotiating sync.Mutex
	negotiated  bool
}

const pingTimeout = 20 * time.Second

// engine returns a client that has reached its engine at least once.
func (b *Backend) engine(ctx context.Context, address string) (*engine, error) {
	e, err := b.client(address)
	if err != nil {
		return nil, err
	}
	e.negotiating.Lock()
	defer e.negotiating.Unlock()
	if !e.negotiated {
		ctx, cancel := context.WithTimeout(ctx, pingTimeout)
		defer cancel()
		ping, err := e.Ping(ctx)
		if err != nil {
			return nil, e.failed("answer", err)
		}
		e.NegotiateAPIVersionPing(ping)
		e.negotiated = true
	}
	return e, nil
}

func (b *Backend) client(address string) (*engine, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if e := b.engines[address]; e != nil {
		return e, nil
	}
	network, target, _ := strings.Cut(address, "://")
	if network != "unix" && network != "tcp" {
		return nil, errRemote(address)
	}
	// A transport of our own keeps the host's proxy variables out of it.
	transport := &http.Transport{}
	c, err := client.NewClientWithOpts(
		client.WithHTTPClient(&http.Client{Transport: transport, CheckRedirect: client.CheckRedirect}),
		client.WithHost(address))
	if err != nil {
		return nil, fmt.Errorf("use the Docker engine at %s: %w", address, err)
	}
	transport.Proxy = nil
	transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, target)
	}
	b.engines[address] = &engine{Client: c, address: address}
	return b.engines[address], nil
}

func errRemote(address string) error {
	return protocol.Errorf(protocol.KindUnsupported, "the Docker engine at %s needs SSH or TLS, which berth does not speak", address).
		WithHint("choose a local engine with DOCKER_HOST or `docker context use`")
}

// callersEngine picks the engine that the docker CLI would pick in the caller's shell.
func (b *Backend) callersEngine(ctx context.Context, caller backends.Caller) (*engine, error) {
	if address := caller.Env.Get("DOCKER_HOST"); address != "" {
		if caller.Env.Get("DOCKER_TLS_VERIFY") != "" && !strings.HasPrefix(address, "unix://") {
			return nil, errRemote(address)
		}
		return b.engine(ctx, address)
	}
	settings, err := loadSettings(caller)
	if err != nil {
		return nil, err
	}
	name := cmp.Or(caller.Env.Get("DOCKER_CONTEXT"), settings.CurrentContext, "default")
	if name == "default" {
		return b.engine(ctx, client.DefaultDockerHost)
	}
	contexts := store.New(filepath.Join(settingsDir(caller), "contexts"), store.NewConfig(nil,
		store.EndpointTypeGetter("docker", func() any { return &clicontext.EndpointMetaBase{} })))
	meta, err := contexts.GetMetadata(name)
	endpoint, ok := meta.Endpoints["docker"].(clicontext.EndpointMetaBase)
	if err != nil || !ok {
		return nil, protocol.Errorf(protocol.KindUnavailable, "the Docker context %q names no engine", name).
			WithHint("choose one that `docker context ls` shows")
	}
	if tls, err := contexts.ListTLSFiles(name); err != nil || len(tls) > 0 {
		return nil, cmp.Or(err, errRemote(endpoint.Host))
	}
	return b.engine(ctx, endpoint.Host)
}

func settingsDir(caller backends.Caller) string {
	return cmp.Or(caller.Env.Get("DOCKER_CONFIG"), filepath.Join("/", caller.Env.Get("HOME"), ".docker"))
}

func loadSettings(caller backends.Caller) (*configfile.ConfigFile, error) {
	settings, err := config.Load(settingsDir(caller))
	if err != nil {
		return nil, fmt.Errorf("read the Docker client's settings: %w", err)
	}
	return settings, nil
}

// failed says what the engine could not do. It returns nil for nil.
func (e *engine) failed(action string, err error) error {
	switch {
	case err == nil || errors.Is(err, context.Canceled):
		return err
	case errors.Is(err, fs.ErrPermission):
		return protocol.Errorf(protocol.KindUnavailable, "this user may not use the Docker engine at %s", e.address).
			WithHint("join the docker group, log in again and run `berth host stop`; or use --backend native")
	case client.IsErrConnectionFailed(err):
		return protocol.Errorf(protocol.KindUnavailable, "no Docker engine answers at %s", e.address).
			WithHint("start it, or choose another with DOCKER_HOST or `docker context use`")
	default:
		return protocol.Errorf(protocol.KindFailed, "the Docker engine could not %s: %s", action, reason(err))
	}
}

// reason is the engine's own message, on one line.
func reason(err error) string {
	return strings.Join(strings.Fields(strings.TrimPrefix(err.Error(), "Error response from daemon: ")), " ")
}
