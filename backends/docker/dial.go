package docker

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/docker/cli/cli/connhelper/ssh"
	"github.com/docker/go-connections/tlsconfig"

	"github.com/berth/berth/backends/internal/piped"
)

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

// config is read for each connection, so renewed certificates count.
func (t tlsAccess) config() (*tls.Config, error) {
	file := func(name string) string {
		if _, err := os.Stat(filepath.Join(t.Dir, name)); os.IsNotExist(err) {
			return ""
		}
		return filepath.Join(t.Dir, name)
	}
	return tlsconfig.Client(tlsconfig.Options{
		CAFile: file("ca.pem"), CertFile: file("cert.pem"), KeyFile: file("key.pem"), ExclusiveRootPools: true, InsecureSkipVerify: t.SkipVerify,
	})
}

// sshOptions ask nothing, lend nothing, and end a silent link after 20 seconds.
var sshOptions = strings.Fields(`-T -a -x -o BatchMode=yes -o ClearAllForwardings=yes -o RemoteCommand=none
	-o ConnectTimeout=15 -o ServerAliveInterval=5 -o ServerAliveCountMax=3`)

// dialSSH runs the far side's docker CLI as a relay, as the docker CLI itself does.
func (b *Backend) dialSSH(at endpoint) (net.Conn, error) {
	spec, err := ssh.ParseURL(at.Engine)
	path, unsafe := b.Vet(at.SSH.Path, at.SSH.Program)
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
