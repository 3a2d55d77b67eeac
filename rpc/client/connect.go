// Package client is the Go client of berth's host, for the CLI and for scripts.
// It starts the host if none is running. It holds no sandbox logic: the methods
// and their types are in package protocol.
package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/internal/wire"
	"github.com/berth/berth/rpc/protocol"
)

// Options says where a client runs and how it finds its host. The zero value is
// this process, with the berth on its PATH.
type Options struct {
	// Dir decides the project. Env is the caller's environment.
	Dir string
	Env []string
	// StateDir overrides the one that Env implies.
	StateDir string
	// Executable is the berth program with which to start a host.
	Executable string
	// Version is that program's. If it is set, an older host that is idle is replaced.
	Version string
	// NoStart makes connecting fail with ErrNoHost instead of starting one.
	NoStart bool
	// Warn, if set, is told when an older host could not be replaced.
	Warn func(message string)
	// Progress, if set, is told what the host does before Exec can start a command, and then "".
	Progress func(message string)
}

// ErrNoHost is the error of connecting with NoStart when no host is running.
var ErrNoHost = errors.New("no berth host is running")

const (
	// startTimeout is long enough for an old host to finish a removal.
	startTimeout = 30 * time.Second
	retryPause   = 5 * time.Millisecond
	// handoverTimeout lets the host notice that a client has just left.
	handoverTimeout = 100 * time.Millisecond
)

// Paths returns the state directory and the user's config file.
func (o Options) Paths() (stateDir, configFile string, err error) {
	env := o.environ()
	// The XDG specification says to ignore a relative path.
	base := func(variable, fallback string) string {
		if dir := env.Get(variable); filepath.IsAbs(dir) {
			return filepath.Join(dir, "berth")
		}
		return filepath.Join(env.Get("HOME"), fallback, "berth")
	}
	stateDir, configDir := base("XDG_STATE_HOME", ".local/state"), base("XDG_CONFIG_HOME", ".config")
	if home := env.Get("BERTH_HOME"); home != "" {
		configDir, err = filepath.Abs(home)
		stateDir = filepath.Join(configDir, "state")
	}
	if stateDir = cmp.Or(o.StateDir, stateDir); !filepath.IsAbs(stateDir) {
		return "", "", protocol.Errorf(protocol.KindInvalidConfig, "berth has no place for its state").WithHint("set HOME or BERTH_HOME")
	}
	return stateDir, filepath.Join("/", configDir, "config.toml"), err
}

func (o Options) environ() protocol.Env {
	if o.Env == nil {
		return os.Environ()
	}
	return o.Env
}

// connect opens a connection and gets past the welcome.
func (o Options) connect(ctx context.Context, hello wire.Hello) (*net.UnixConn, error) {
	stateDir, configFile, err := o.Paths()
	if err != nil {
		return nil, err
	}
	if hello.Dir, err = filepath.Abs(o.Dir); err != nil {
		return nil, fmt.Errorf("find the current directory: %w", err)
	}
	hello.Env, hello.ConfigFile, hello.Umask = stream.Strings(o.environ()), configFile, &umask
	if o.Version != "" && !o.NoStart {
		hello.Build = new(wire.BuildOf(o.Executable, o.Version))
	}
	began := time.Now()
	for {
		socket, welcome, err := greet(ctx, stateDir, hello)
		absent := errors.Is(err, os.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED)
		leaving := errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
		switch {
		case err == nil && !welcome.Retiring:
			if hello.Build == nil || !hello.Build.Newer(welcome.Build) {
				return socket, nil
			}
			// Trying again is harmless only where the hello itself starts nothing.
			if hello.Kind == wire.KindExec || time.Since(began) > handoverTimeout {
				if o.Warn != nil {
					o.Warn("an older berth (" + welcome.Build.Version + ") is the host and is in use; " +
						"`berth host restart` puts this one in its place, and sandboxes and runs go on")
				}
				return socket, nil
			}
		case err != nil && !absent && !leaving:
			return nil, fmt.Errorf("reach the berth host in %s: %w", stateDir, err)
		case o.NoStart:
			return nil, ErrNoHost
		case time.Since(began) > startTimeout:
			return nil, protocol.Errorf(protocol.KindUnavailable, "a berth host holds %s but does not answer", stateDir).
				WithHint("see %s", filepath.Join(stateDir, wire.LogFile))
		case absent:
			started, err := o.startHost(stateDir)
			if err != nil {
				return nil, err
			}
			if started {
				continue
			}
		}
		if socket != nil {
			_ = socket.Close()
		}
		select {
		case <-time.After(retryPause):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func greet(ctx context.Context, stateDir string, hello wire.Hello) (*net.UnixConn, wire.Welcome, error) {
	var welcome wire.Welcome
	socket, err := wire.Dial(ctx, stateDir)
	if err != nil {
		return nil, welcome, err
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	err = whileAlive(ctx, socket, func(conn *stream.Conn) error {
		if err := conn.Send(hello); err != nil {
			return err
		}
		return conn.Await(&welcome)
	})
	if err != nil {
		return nil, welcome, err
	}
	return socket, welcome, nil
}

// whileAlive runs talk until ctx ends. It closes the socket unless talk succeeds.
func whileAlive(ctx context.Context, socket *net.UnixConn, talk func(*stream.Conn) error) error {
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	err := talk(stream.New(socket))
	if !stop() {
		return ctx.Err()
	}
	if err != nil {
		_ = socket.Close()
	}
	return err
}

// startHost reports false if another host has the lock.
func (o Options) startHost(stateDir string) (bool, error) {
	cmd := exec.Command(cmp.Or(o.Executable, "berth"), wire.HostVerb, stateDir)
	// The host serves every client of this user, so it takes nothing from this one.
	cmd.Dir, cmd.Env, cmd.SysProcAttr = "/", []string{}, &syscall.SysProcAttr{Setsid: true}
	output, err := cmd.StdoutPipe()
	cmd.Stderr = cmd.Stdout
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return false, fmt.Errorf("start the berth host: %w", err)
	}
	complaint, _ := io.ReadAll(io.LimitReader(output, 64<<10)) // any part of it helps
	if len(bytes.TrimSpace(complaint)) == 0 {
		go func() { _ = cmd.Wait() }() // reaps it, if it ends before this process
		return true, nil
	}
	_ = cmd.Wait() // the output explains a failure better
	if cmd.ProcessState.ExitCode() == wire.ExitLocked {
		return false, nil
	}
	return false, fmt.Errorf("start the berth host: %s", strings.TrimPrefix(strings.TrimSpace(string(complaint)), "berth: "))
}

// StopHost ends the host, if one is running, and returns when it has let go of
// the state directory. Sandboxes go on running.
func StopHost(ctx context.Context, options Options) error {
	options.NoStart, options.Dir = true, "/"
	stateDir, _, err := options.Paths()
	if err != nil {
		return err
	}
	c, err := Dial(ctx, options)
	if errors.Is(err, ErrNoHost) {
		return nil
	}
	if err != nil {
		return err
	}
	defer c.Close()
	if _, err := Call(ctx, c, protocol.HostStop, protocol.Empty{}); err != nil {
		return err
	}
	// The host removes its socket before it closes its connections.
	select {
	case <-c.Done():
	case <-ctx.Done():
	}
	lock := flock.New(filepath.Join(stateDir, wire.LockFile))
	defer lock.Close()
	for ctx.Err() == nil {
		if free, err := lock.TryRLock(); free || err != nil {
			return err
		}
		// An editor may have started the next host already.
		if _, err := os.Lstat(filepath.Join(stateDir, wire.SocketFile)); err == nil {
			return nil
		}
		time.Sleep(retryPause)
	}
	return ctx.Err()
}

// umask is the one that this program started with. It can only be read by setting it, which is safe while no other goroutine runs.
var umask = func() uint32 {
	own := syscall.Umask(0o077)
	syscall.Umask(own)
	return uint32(own)
}()
