package server

import (
	"cmp"
	"crypto/rand"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/pkg/sftp"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/internal/boot"
	"github.com/berth/berth/backends/guest/internal/environ"
	"github.com/berth/berth/backends/guest/internal/files"
	"github.com/berth/berth/backends/guest/internal/guard"
	"github.com/berth/berth/backends/guest/internal/jobs"
	"github.com/berth/berth/backends/guest/internal/ports"
	"github.com/berth/berth/backends/guest/internal/process"
	"github.com/berth/berth/backends/guest/internal/snapshotter"
	"github.com/berth/berth/backends/guest/internal/terminal"
	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/backends/internal/setid"
	"github.com/berth/berth/backends/internal/stale"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/watch"
)

// server is what outlasts a connection.
type server struct {
	env       protocol.Env
	processes process.Pool
	listeners ports.Listeners
	terminals terminal.Table
	jobs      jobs.Table
	boot      string
	commands  activity
	guards    guard.Checker
	// launched is signalled whenever a command starts.
	launched chan struct{}
}

// newServer takes the arguments of the guest's role.
func newServer(args []string) (s *server, err error) {
	unix.Umask(0o022)
	env := environ.WithDefaults(boot.UserEnv())
	s = &server{env: env, launched: make(chan struct{}, 1), boot: rand.Text()}
	s.terminals.UnlessPaused = s.guards.UnlessPaused
	s.listeners.HostExpected = s.jobs.Any
	if !slices.Contains(args, guest.OwnKernel) {
		if err := s.guards.ConfineSockets(); err != nil {
			return nil, err
		}
	}
	if !slices.Contains(args, guest.KeepSetID) {
		s.processes.Launcher, err = setid.NewLauncher()
	}
	return s, err
}

// connection is one connection from the host.
type connection struct {
	*server
	mux *wire.Mux

	mu      sync.Mutex
	hostEnv protocol.Env // from the hello
}

// serve returns when the connection has ended and its attached commands are dead.
func (s *server) serve(conn io.ReadWriteCloser) error {
	mux, err := wire.NewMux(conn, false)
	if err != nil {
		return err
	}
	c := &connection{server: s, mux: mux}
	var handlers sync.WaitGroup
	defer handlers.Wait()
	for {
		st, err := mux.Accept()
		if err != nil {
			return nil // the only way for a connection to end
		}
		handlers.Go(func() {
			defer st.Close()
			c.handle(st)
		})
	}
}

// handle serves one stream. Errors in sending a reply are dropped throughout:
// they mean that the host has stopped listening.
func (c *connection) handle(st *wire.Stream) {
	conn := stream.New(st)
	var req wire.Request
	if err := conn.Receive(&req); err != nil {
		_ = conn.Reply(nil, err)
		return
	}
	if req.Op != wire.OpHello && req.Op != wire.OpGuard && req.Op != wire.OpGuardLoss && !c.guards.AwaitResume(c.mux.Done()) {
		return
	}
	switch req.Op {
	case wire.OpGuardLoss:
		c.guards.Follow(untilClosed(st), conn)
	case wire.OpExec:
		c.exec(conn, req.Command)
	case wire.OpFollowJob:
		c.followJob(conn, req)
	case wire.OpDial:
		ports.Dial(conn, st, req)
	case wire.OpSFTP:
		serveSFTP(conn, st, c.env.Get("HOME"))
	case wire.OpBind:
		ports.Bind(untilClosed(st), c.mux, conn, req, c.env.Get("HOME"))
	case wire.OpPorts:
		ports.Watch(untilClosed(st), conn, c.launched)
	case wire.OpNotify:
		notify(untilClosed(st), conn, req.Paths)
	case wire.OpWatchTerminals:
		c.terminals.Watch(untilClosed(st), conn)
	case wire.OpWatch:
		watchTree(untilClosed(st), conn, req.Watch)
	case wire.OpWatchRisks:
		watchRisks(untilClosed(st), conn, req.Watch)
	default:
		_ = conn.Reply(c.answer(conn, req))
	}
}

func (c *connection) answer(conn *stream.Conn, req wire.Request) (any, error) {
	switch req.Op {
	case wire.OpHello:
		c.mu.Lock()
		defer c.mu.Unlock()
		c.hostEnv = req.Env
		go c.processes.Warm()
		return wire.Info{
			Version: wire.Version, Home: c.env.Get("HOME"), Shell: c.env.Get("SHELL"), ConfinesSockets: c.guards.SocketsConfined(),
			Boot: c.boot,
		}, nil
	case wire.OpGuard:
		return c.guards.Set(*cmp.Or(req.Guards, &wire.Guards{}))
	case wire.OpListen:
		return nil, c.listeners.Claim(req.Address, c.mux)
	case wire.OpStartJob:
		return nil, c.startJob(conn, req)
	case wire.OpEndJob:
		c.jobs.End(req.Job.Owner)
		return nil, nil
	case wire.OpProbe:
		return c.probe(req.Command, req.Paths)
	case wire.OpClearStale:
		stale.Clear(req.Paths...)
		return nil, nil
	case wire.OpProcesses:
		return process.Names(req.Hooks), nil
	case wire.OpTerminals:
		return c.terminals.Names(), nil
	case wire.OpScanTrees:
		return snapshotter.Scan(conn.BodyWriter(), *cmp.Or(req.Trees, &snapshot.Spec{}))
	case wire.OpReadFiles:
		return nil, snapshotter.Send(conn.BodyWriter(), conn.BodyReader(nil))
	case wire.OpStatFiles:
		return nil, snapshotter.Stat(conn.BodyWriter(), conn.BodyReader(nil))
	case wire.OpWriteFiles:
		return snapshotter.Apply(conn.BodyReader(nil))
	case wire.OpLog:
		return process.ReadLog(req)
	case wire.OpStat:
		return files.Stat(req.Path)
	case wire.OpList:
		return files.List(req.Path)
	case wire.OpRead:
		return files.Read(conn.BodyWriter(), req)
	case wire.OpWrite:
		return files.Write(req, conn.BodyReader(nil))
	case wire.OpMkdir:
		return nil, os.MkdirAll(req.Path, 0o777)
	case wire.OpScan:
		return watch.Scan(req.Watch)
	case wire.OpRename:
		return nil, files.Rename(req)
	case wire.OpMerge:
		return nil, files.Merge(req.Path, req.To)
	case wire.OpRemove:
		return nil, files.Remove(req)
	case wire.OpPack:
		return nil, files.Pack(conn.BodyWriter(), req.Path)
	case wire.OpUnpack:
		return files.Unpack(conn.BodyReader(nil), req)
	default:
		return nil, protocol.Errorf(protocol.KindUnsupported, "%s %q", wire.TooOld, req.Op)
	}
}

func serveSFTP(conn *stream.Conn, st *wire.Stream, home string) {
	server, err := sftp.NewServer(st, sftp.WithServerWorkingDirectory(home))
	if conn.Reply(nil, err) == nil && err == nil {
		// The client sees a failure as the end of its session.
		_ = server.Serve()
	}
}

// activity counts work under way. Unlike a sync.WaitGroup, it may be awaited while work begins.
type activity struct{ mu sync.RWMutex }

func (a *activity) begin() (end func()) {
	a.mu.RLock()
	return a.mu.RUnlock
}

// idle is closed once the work under way has ended. No more begins after that.
func (a *activity) idle() <-chan struct{} {
	done := make(chan struct{})
	go func() {
		a.mu.Lock()
		close(done)
	}()
	return done
}
