package docker

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/docker/cli/cli/config"
	"github.com/docker/cli/cli/config/configfile"
	"github.com/docker/cli/cli/connhelper/ssh"
	clicontext "github.com/docker/cli/cli/context"
	"github.com/docker/cli/cli/context/store"
	"github.com/docker/docker/client"
	"github.com/docker/go-connections/tlsconfig"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/internal/piped"
	"github.com/berth/berth/rpc/protocol"
)

// endpoint is how to reach an engine without a caller. It names keys, and holds none.
type endpoint struct {
	Engine string    `json:"engine"`
	SSH    sshAccess `json:"ssh,omitzero"`
	TLS    tlsAccess `json:"tls,omitzero"`
}

// sshAccess is the caller's ssh, with the variables that it gets.
type sshAccess struct {
	Program string `json:"program"`
	Home    string `json:"home"`
	Path    string `json:"path"`
	Agent   string `json:"agent,omitempty"`
}

// tlsAccess names a directory that may have ca.pem, cert.pem and key.pem.
type tlsAccess struct {
	Dir        string `json:"dir"`
	SkipVerify bool   `json:"skipVerify,omitempty"`
}

// isRemote says that the engine's paths are another machine's.
func (at endpoint) isRemote() bool {
	parsed, err := url.Parse(at.Engine)
	if err != nil || parsed.Scheme != "tcp" {
		return at.SSH.Program != ""
	}
	address, _ := netip.ParseAddr(parsed.Hostname()) // a name is not the loopback's address
	return !address.IsLoopback() && parsed.Hostname() != "localhost"
}

// callersEndpoint picks the engine that the docker CLI would pick in the caller's shell.
func callersEndpoint(caller backends.Caller) (at endpoint, err error) {
	if at.Engine = caller.Env.Get("DOCKER_HOST"); at.Engine == "" {
		at, err = contextEndpoint(caller)
	} else if verify := caller.Env.Get("DOCKER_TLS_VERIFY") != ""; verify || caller.Env.Get("DOCKER_TLS") != "" {
		at.TLS = tlsAccess{Dir: cmp.Or(caller.Env.Get("DOCKER_CERT_PATH"), settingsDir(caller)), SkipVerify: !verify}
	}
	switch scheme, _, _ := strings.Cut(at.Engine, "://"); {
	case err != nil:
	case scheme == "unix":
		at.TLS = tlsAccess{}
	case scheme == "ssh":
		at.TLS = tlsAccess{}
		at.SSH = sshAccess{Home: caller.Env.Get("HOME"), Path: caller.SafePath(), Agent: caller.Env.Get("SSH_AUTH_SOCK")}
		if at.SSH.Program, err = caller.LookPath("ssh"); err != nil {
			err = protocol.Errorf(protocol.KindUnavailable, "the Docker engine at %s needs ssh, which is not on the PATH", at.Engine)
		}
	case scheme != "tcp":
		err = protocol.Errorf(protocol.KindUnsupported, "%q is not the address of a Docker engine", at.Engine).
			WithHint("begin it with unix://, tcp:// or ssh://")
	case at.TLS.Dir != "" && !filepath.IsAbs(at.TLS.Dir):
		err = protocol.Errorf(protocol.KindInvalidParams, "the Docker client's certificates are in %s, which is not an absolute path",
			at.TLS.Dir)
	default:
		at.Engine = withPort(at.Engine, at.TLS.Dir != "")
	}
	return at, err
}

// withPort gives a TCP address that has none the engine's usual port.
func withPort(engine string, secure bool) string {
	parsed, err := url.Parse(engine)
	if err != nil {
		return engine // dialling it says what is wrong
	}
	usual := map[bool]string{false: "2375", true: "2376"}[secure]
	return "tcp://" + net.JoinHostPort(cmp.Or(parsed.Hostname(), "localhost"), cmp.Or(parsed.Port(), usual))
}

func contextEndpoint(caller backends.Caller) (at endpoint, err error) {
	settings, err := loadSettings(caller)
	if err != nil {
		return at, err
	}
	name := cmp.Or(caller.Env.Get("DOCKER_CONTEXT"), settings.CurrentContext, "default")
	if name == "default" {
		return endpoint{Engine: client.DefaultDockerHost}, nil
	}
	contexts := store.New(filepath.Join(settingsDir(caller), "contexts"), store.NewConfig(nil,
		store.EndpointTypeGetter("docker", func() any { return &clicontext.EndpointMetaBase{} })))
	meta, err := contexts.GetMetadata(name)
	found, ok := meta.Endpoints["docker"].(clicontext.EndpointMetaBase)
	if err != nil || !ok {
		return at, protocol.Errorf(protocol.KindUnavailable, "the Docker context %q names no engine", name).
			WithHint("choose one that `docker context ls` shows")
	}
	at.Engine = found.Host
	dir := filepath.Join(contexts.GetStorageInfo(name).TLSPath, "docker")
	if _, err := os.Stat(dir); !os.IsNotExist(err) || found.SkipTLSVerify {
		at.TLS = tlsAccess{Dir: dir, SkipVerify: found.SkipTLSVerify}
	}
	return at, nil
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

// linkError is a failure on the way to an engine, and not of the engine.
type linkError = piped.Error

// dial does TLS itself, so that the library's plain and hijacked requests take the same way.
func (at endpoint) dial(ctx context.Context) (net.Conn, error) {
	network, target, _ := strings.Cut(at.Engine, "://")
	// A link that has gone silent ends after 20 seconds.
	dialer := &net.Dialer{KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 5 * time.Second, Count: 3}}
	if at.TLS.Dir == "" {
		return dialer.DialContext(ctx, network, target)
	}
	config, err := at.TLS.config()
	var conn net.Conn
	if err == nil {
		conn, err = (&tls.Dialer{NetDialer: dialer, Config: config}).DialContext(ctx, network, target)
	}
	if err != nil && ctx.Err() == nil {
		return nil, linkError{Reason: err.Error()}
	}
	return conn, err
}

// config reads the certificates anew for each connection, so that renewed ones are used.
func (t tlsAccess) config() (*tls.Config, error) {
	file := func(name string) string {
		if _, err := os.Stat(filepath.Join(t.Dir, name)); os.IsNotExist(err) {
			return ""
		}
		return filepath.Join(t.Dir, name)
	}
	return tlsconfig.Client(tlsconfig.Options{
		CAFile: file("ca.pem"), CertFile: file("cert.pem"), KeyFile: file("key.pem"), ExclusiveRootPools: true,
		InsecureSkipVerify: t.SkipVerify,
	})
}

// sshOptions make ssh ask no questions, forward nothing, and end a silent link after 20 seconds.
var sshOptions = strings.Fields(`-T -a -x -o BatchMode=yes -o ClearAllForwardings=yes -o RemoteCommand=none
	-o ConnectTimeout=15 -o ServerAliveInterval=5 -o ServerAliveCountMax=3`)

// dialSSH runs the far side's docker CLI as a relay, as the docker CLI itself does.
func (b *Backend) dialSSH(at endpoint) (net.Conn, error) {
	spec, err := ssh.ParseURL(at.Engine)
	path, unsafe := b.CheckPrograms(at.SSH.Path, at.SSH.Program)
	if err := cmp.Or(err, unsafe); err != nil {
		return nil, linkError{Reason: err.Error()}
	}
	relay := []string{"docker", "system", "dial-stdio"}
	if strings.Trim(spec.Path, "/") != "" {
		relay = []string{"docker", "--host=unix://" + spec.Path, "system", "dial-stdio"}
	}
	args, err := spec.Command(sshOptions, relay...)
	if err != nil {
		return nil, linkError{Reason: err.Error()}
	}
	// An agent's socket lasts for one login.
	agent := at.SSH.Agent
	if _, err := os.Stat(agent); err != nil {
		agent, _ = b.agent.Load().(string)
	}
	cmd := exec.Command(at.SSH.Program, args...)
	cmd.Dir, cmd.Env = "/", []string{"HOME=" + at.SSH.Home, "PATH=" + path, "SSH_AUTH_SOCK=" + agent}
	conn, err := piped.Start(cmd)
	if err != nil {
		return nil, err
	}
	return conn, nil
}
