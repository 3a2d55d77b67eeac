// Package host is the one process per user that owns the sandboxes: its lock,
// its socket and its lifetime. It hands each connection to the JSON-RPC server,
// a sandbox or the SSH gateway, and knows nothing of what they say.
package host

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"github.com/moby/sys/atomicwriter"

	"github.com/berth/berth/rpc"
	"github.com/berth/berth/rpc/internal/wire"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
	"github.com/berth/berth/session/runs"
)

// A client starts a host as `berth Verb STATE_DIR`. That process must call
// Detach once it listens, and exit with ExitLocked on ErrLocked.
const (
	Verb       = wire.HostVerb
	ExitLocked = wire.ExitLocked
)

// ErrLocked is in the error of Listen when another host has the state directory.
var ErrLocked error = protocol.Errorf(protocol.KindBusy, "a berth host is running already").
	WithHint("attach to it with plain `berth serve`, or end it with `berth host stop`")

const (
	// A host that nobody needs exits after between one and two of these.
	idleInterval = 3 * time.Second
	// acceptPause spaces out retries while descriptors have run out.
	acceptPause = 50 * time.Millisecond
)

// Config describes the process that the host runs in.
type Config struct {
	StateDir            string
	Executable, Version string
	// Standalone is a host inside an editor's child process. It ends with that, not when idle or outdated.
	Standalone bool
}

// Gateway is the SSH gateway.
type Gateway interface {
	// Open starts the sandbox that an SSH host name stands for, and returns what serves one connection to it.
	Open(ctx context.Context, host string, userEnv protocol.Env) (serve func(net.Conn), err error)
	rpc.Gateway
}

// Host holds the lock and the socket of a state directory.
type Host struct {
	config   Config
	id       string
	build    wire.Build
	lock     *flock.Flock
	listener *net.UnixListener
	logFile  *logFile
	log      *slog.Logger
	started  time.Time

	// These are set by Serve.
	server  *rpc.Server
	gateway Gateway
	stop    context.CancelFunc

	mu       sync.Mutex
	clients  int
	visited  bool // since the last look at whether the host is idle
	retiring bool
}

// Listen takes the state directory. The caller must call Serve.
func Listen(config Config) (*Host, error) {
	var err error
	if config.StateDir, err = wire.PrepareStateDir(config.StateDir); err != nil {
		return nil, err
	}
	h := &Host{
		config: config, build: wire.BuildOf(config.Executable, config.Version), started: time.Now().UTC(),
		lock: flock.New(filepath.Join(config.StateDir, wire.LockFile)), visited: true,
	}
	switch locked, err := h.lock.TryLock(); {
	case err != nil:
		return nil, wire.ErrUnwritable(err)
	case !locked:
		return nil, fmt.Errorf("%w on %s", ErrLocked, config.StateDir)
	}
	if h.id, err = identify(config.StateDir); err == nil {
		h.logFile, err = openLog(filepath.Join(config.StateDir, wire.LogFile))
	}
	if err != nil {
		return nil, errors.Join(wire.ErrUnwritable(err), h.lock.Unlock())
	}
	h.log = slog.New(slog.NewTextHandler(h.logFile, nil))
	if h.listener, err = wire.Listen(config.StateDir); err != nil {
		return nil, errors.Join(fmt.Errorf("listen in %s: %w", config.StateDir, err), h.logFile.Close(), h.lock.Unlock())
	}
	return h, nil
}

// StateDir is the state directory, without links.
func (h *Host) StateDir() string { return h.config.StateDir }

// ID stands for the state directory on an engine, which other machines may use too.
func (h *Host) ID() string { return h.id }

// identify also goes by the path, since a copy of the directory is another.
func identify(stateDir string) (string, error) {
	file := filepath.Join(stateDir, "id")
	random, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		random = []byte(rand.Text())
		err = atomicwriter.WriteFile(file, random, 0o600)
	}
	sum := sha256.Sum256(append(random, stateDir...))
	return hex.EncodeToString(sum[:8]), err
}

// Log is the host's log.
func (h *Host) Log() *slog.Logger { return h.log }

// Serve serves until ctx ends, the host is stopped or nobody needs it. Then it
// closes sandboxes, which leaves them running, and gives up the state directory.
func (h *Host) Serve(ctx context.Context, sandboxes *session.Registry, gateway Gateway) error {
	ctx, h.stop = context.WithCancel(ctx)
	h.gateway = gateway
	h.server = &rpc.Server{Sandboxes: sandboxes, Runs: runs.Open(sandboxes), Host: h, Gateway: gateway, Log: h.log}
	clients, dropClients := context.WithCancel(context.WithoutCancel(ctx))
	var workers sync.WaitGroup
	workers.Go(func() { h.stopWhenIdle(ctx) })
	context.AfterFunc(ctx, func() { _ = h.listener.Close() })
	for ctx.Err() == nil {
		if conn, err := h.listener.AcceptUnix(); err == nil {
			workers.Go(func() { h.handle(clients, conn) })
		} else if ctx.Err() == nil {
			h.log.Error("could not accept a client", "error", err)
			time.Sleep(acceptPause)
		}
	}
	unlinked := os.Remove(filepath.Join(h.config.StateDir, wire.SocketFile))
	dropClients()
	workers.Wait()
	return errors.Join(unlinked, sandboxes.Close(), h.logFile.Close(), h.lock.Unlock())
}

// Stop implements rpc.Host.
func (h *Host) Stop() { h.stop() }

// Info implements rpc.Host.
func (h *Host) Info() protocol.HostInfo {
	running, active := h.server.Sandboxes.Running(), h.server.Runs.Active()
	h.mu.Lock()
	defer h.mu.Unlock()
	return protocol.HostInfo{
		Running: true, Pid: os.Getpid(), Version: h.config.Version, Standalone: h.config.Standalone,
		StateDir: h.config.StateDir, StartedAt: h.started, Clients: h.clients, Sandboxes: running, Runs: active,
		Goroutines: runtime.NumGoroutine(),
	}
}

func (h *Host) stopWhenIdle(ctx context.Context) {
	ticker := time.NewTicker(idleInterval)
	defer ticker.Stop()
	for !h.config.Standalone {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		running := h.server.Sandboxes.Running() + h.server.Runs.Active()
		h.mu.Lock()
		if running == 0 && h.clients == 0 && !h.visited {
			h.retiring = true
			h.stop()
		}
		h.visited = h.clients > 0
		h.mu.Unlock()
	}
}

// admit counts a client in, unless the host is on its way out. It gives way to a newer build if no other client is there
// and that one has the keys of every run. Sandboxes and runs do not mind a new host.
func (h *Host) admit(client *wire.Build, env protocol.Env) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if client != nil && client.Newer(h.build) && h.clients == 0 && !h.config.Standalone && h.server.Runs.CouldGoOn(env) {
		h.retiring = true
	}
	if !h.retiring {
		h.clients++
		h.visited = true
	}
	return !h.retiring
}

func (h *Host) leave() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.clients--
}
