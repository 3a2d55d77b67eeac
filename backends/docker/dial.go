package docker

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/docker/cli/cli/connhelper/ssh"
	"github.com/docker/go-connections/tlsconfig"

	"github.com/berth/berth/backends"
)

// linkError is a failure on the way to an engine, and not of the engine.
type linkError struct{ reason string }

func (e linkError) Error() string { return e.reason }

// dial does TLS itself, so that the library's plain and hijacked requests take the same way.
func (at endpoint) dial(ctx context.Context, latestAgent string) (net.Conn, error) {
	network, target, _ := strings.Cut(at.Engine, "://")
	if network == "ssh" {
		return at.dialSSH(latestAgent)
	}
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
		return nil, linkError{err.Error()}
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
func (at endpoint) dialSSH(latestAgent string) (net.Conn, error) {
	spec, err := ssh.ParseURL(at.Engine)
	if err != nil {
		return nil, linkError{err.Error()}
	}
	relay := []string{"docker", "system", "dial-stdio"}
	if strings.Trim(spec.Path, "/") != "" {
		relay = []string{"docker", "--host=unix://" + spec.Path, "system", "dial-stdio"}
	}
	args, err := spec.Command(sshOptions, relay...)
	ours, theirs, pairErr := backends.SocketPair()
	if err := cmp.Or(pairErr, err); err != nil {
		return nil, errors.Join(err, ours.Close(), theirs.Close())
	}
	defer theirs.Close()
	conn := &sshConn{UnixConn: ours, cmd: exec.Command(at.SSH.Program, args...), ended: make(chan struct{})}
	// An agent's socket lasts for one login.
	agent := at.SSH.Agent
	if _, err := os.Stat(agent); err != nil {
		agent = latestAgent
	}
	conn.cmd.Dir, conn.cmd.Env = "/", []string{"HOME=" + at.SSH.Home, "PATH=" + at.SSH.Path, "SSH_AUTH_SOCK=" + agent}
	conn.cmd.Stdin, conn.cmd.Stdout, conn.cmd.Stderr = theirs, theirs, &conn.said
	conn.cmd.WaitDelay = sshPatience // a ControlMaster keeps the pipe
	if err := conn.cmd.Start(); err != nil {
		return nil, errors.Join(linkError{err.Error()}, ours.Close())
	}
	go func() {
		_ = conn.cmd.Wait() // its status is read below
		close(conn.ended)
	}()
	return conn, nil
}

// sshPatience is how long ssh may take to exit once its output has ended.
const sshPatience = time.Second

// sshConn is an ssh's input and output. If ssh has failed, its errors are ssh's last words.
type sshConn struct {
	*net.UnixConn
	cmd   *exec.Cmd
	said  lastLine
	ended chan struct{}
}

func (c *sshConn) Read(p []byte) (int, error) {
	n, err := c.UnixConn.Read(p)
	return n, c.explain(err)
}

func (c *sshConn) Write(p []byte) (int, error) {
	n, err := c.UnixConn.Write(p)
	return n, c.explain(err)
}

func (c *sshConn) explain(err error) error {
	if !errors.Is(err, io.EOF) && !errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, syscall.EPIPE) {
		return err
	}
	select {
	case <-c.ended:
		if !c.cmd.ProcessState.Success() {
			return linkError{cmp.Or(c.said.String(), "ssh: "+c.cmd.ProcessState.String())}
		}
	case <-time.After(2 * sshPatience):
	}
	return err
}

func (c *sshConn) Close() error {
	_ = c.cmd.Process.Signal(syscall.SIGTERM) // it may have ended
	return c.UnixConn.Close()
}

// lastLine keeps the end of what is written to it.
type lastLine struct{ text []byte }

func (l *lastLine) Write(p []byte) (int, error) {
	l.text = append(l.text, p...)
	l.text = l.text[max(0, len(l.text)-1024):]
	return len(p), nil
}

func (l *lastLine) String() string {
	text := strings.TrimSpace(string(l.text))
	return text[strings.LastIndexByte(text, '\n')+1:]
}
