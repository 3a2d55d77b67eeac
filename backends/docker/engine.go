package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/docker/docker/client"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

// engine is a client of one engine.
type engine struct {
	*client.Client
	at     endpoint
	traits atomic.Pointer[knownTraits]

	// negotiating is held while the API version is negotiated. The library would do
	// that on first use, but some of its calls read the version meanwhile.
	negotiating sync.Mutex
	negotiated  bool
}

const pingTimeout = 20 * time.Second

// engine returns a client that has reached its engine at least once.
func (b *Backend) engine(ctx context.Context, at endpoint) (*engine, error) {
	e, err := b.client(at)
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

func (b *Backend) client(at endpoint) (*engine, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if e := b.engines[at]; e != nil {
		return e, nil
	}
	// A transport of our own keeps the host's proxy variables out of it. Over SSH, an idle connection is a process.
	transport := &http.Transport{IdleConnTimeout: time.Minute}
	c, err := client.NewClientWithOpts(
		client.WithHTTPClient(&http.Client{Transport: transport, CheckRedirect: client.CheckRedirect}),
		client.WithHost(map[bool]string{false: at.Engine, true: "tcp://engine"}[at.SSH.Program != ""]))
	if err != nil {
		return nil, fmt.Errorf("use the Docker engine at %s: %w", at.Engine, err)
	}
	transport.Proxy = nil
	transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		if at.SSH.Program != "" {
			return b.dialSSH(at)
		}
		return at.dial(ctx)
	}
	b.engines[at] = &engine{Client: c, at: at}
	return b.engines[at], nil
}

func (b *Backend) callersEngine(ctx context.Context, caller backends.Caller) (*engine, error) {
	at, err := callersEndpoint(caller)
	if err != nil {
		return nil, err
	}
	return b.engine(ctx, at)
}

// failed says what the engine could not do. It returns nil for nil.
func (e *engine) failed(action string, err error) error {
	link, broken := errors.AsType[linkError](err)
	switch {
	case err == nil || errors.Is(err, context.Canceled):
		return err
	case broken:
		return protocol.Errorf(protocol.KindUnavailable, "the Docker engine at %s cannot be reached: %s", e.at.Engine, link.Reason)
	case e.at.SSH.Program != "" && client.IsErrConnectionFailed(err):
		return protocol.Errorf(protocol.KindUnavailable, "the Docker engine at %s cannot be reached: %s", e.at.Engine, reason(err)).
			WithHint("`docker system dial-stdio` must work there, and the shell must print nothing before it")
	case errors.Is(err, fs.ErrPermission):
		return protocol.Errorf(protocol.KindUnavailable, "this user may not use the Docker engine at %s", e.at.Engine).
			WithHint("join the docker group, log in again and run `berth host stop`; or use --backend native")
	case client.IsErrConnectionFailed(err) || e.at.isRemote() && errors.Is(err, context.DeadlineExceeded):
		return protocol.Errorf(protocol.KindUnavailable, "no Docker engine answers at %s", e.at.Engine).
			WithHint("start it, or choose another with DOCKER_HOST or `docker context use`")
	default:
		return protocol.Errorf(protocol.KindFailed, "the Docker engine could not %s: %s", action, reason(err))
	}
}

// reason is the engine's own message, on one line.
func reason(err error) string {
	return strings.Join(strings.Fields(strings.TrimPrefix(err.Error(), "Error response from daemon: ")), " ")
}

// traits are the ways in which an engine is set up that change what a container needs.
type traits struct {
	// Rootless: root in a container is the user who runs the engine.
	Rootless bool `json:"rootless,omitempty"`
	SELinux  bool `json:"selinux,omitempty"`
}

// traitsLifetime is how long the traits are cached, because asking for them is the slowest request of a create.
const traitsLifetime = time.Minute

func (e *engine) askTraits(ctx context.Context) (traits, error) {
	if known := e.traits.Load(); known != nil && time.Since(known.asked) < traitsLifetime {
		return known.traits, nil
	}
	info, err := e.security(ctx)
	if err != nil {
		return traits{}, e.failed("say how it is set up", err)
	}
	has := func(name string) bool {
		return slices.ContainsFunc(info.SecurityOptions,
			func(option string) bool { return strings.HasPrefix(option+",", "name="+name+",") })
	}
	found := traits{Rootless: info.Rootless || has("rootless"), SELinux: has("selinux")}
	e.traits.Store(&knownTraits{found, time.Now()})
	return found, nil
}

type knownTraits struct {
	traits
	asked time.Time
}

// securityInfo is a part of an engine's info. The library drops Rootless, which is all that an older Podman says.
type securityInfo struct {
	SecurityOptions []string
	Rootless        bool
}

func (e *engine) security(ctx context.Context) (info securityInfo, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://engine/v"+e.ClientVersion()+"/info", nil)
	if err != nil {
		return info, err
	}
	response, err := e.HTTPClient().Do(request)
	if err != nil {
		return info, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return info, errors.New(response.Status)
	}
	err = json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&info)
	return info, err
}
