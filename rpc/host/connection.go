package host

import (
	"context"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc"
	"github.com/berth/berth/rpc/internal/wire"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

const helloTimeout = 10 * time.Second

// handle serves one client. Errors in sending are dropped throughout: they mean that it has gone.
func (h *Host) handle(ctx context.Context, socket *net.UnixConn) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = socket.Close() })

	conn := stream.New(socket)
	var hello wire.Hello
	_ = socket.SetReadDeadline(time.Now().Add(helloTimeout))
	if conn.Receive(&hello) != nil {
		return
	}
	_ = socket.SetReadDeadline(time.Time{})
	if !h.admit(hello.Build, protocol.Env(hello.Env)) {
		_ = conn.Reply(wire.Welcome{Build: h.build, Retiring: true}, nil)
		h.stop()
		return
	}
	defer h.leave()
	h.server.Runs.Offer(protocol.Env(hello.Env))
	_ = conn.Reply(wire.Welcome{Build: h.build}, nil)

	origin := rpc.Origin{Dir: hello.Dir, Env: protocol.Env(hello.Env), ConfigFile: hello.ConfigFile, Umask: hello.Umask}
	switch {
	case hello.Kind == wire.KindRPC:
		h.server.Serve(ctx, origin, cancelAtEnd{socket, cancel}, socket, socket.Close)
	case hello.Kind == wire.KindStdio:
		h.serveStdio(ctx, cancel, conn, origin)
	case hello.Kind == wire.KindExec && hello.Exec != nil:
		h.serveExec(ctx, cancel, conn, origin, *hello.Exec)
	case hello.Kind == wire.KindSSH:
		serve, err := h.gateway.Open(ctx, hello.SSHHost, origin.Env)
		if conn.Reply(nil, err) == nil && err == nil {
			serve(socket)
		}
	default:
		_ = conn.Reply(nil, protocol.Errorf(protocol.KindUnsupported, "the running host does not know %q connections", hello.Kind).
			WithHint("`berth host restart` makes way for a newer one"))
	}
}

type cancelAtEnd struct {
	io.Reader
	cancel context.CancelFunc
}

func (r cancelAtEnd) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if err != nil {
		r.cancel()
	}
	return n, err
}

func (h *Host) serveStdio(ctx context.Context, gone context.CancelFunc, conn *stream.Conn, origin rpc.Origin) {
	in, feed := io.Pipe()
	defer in.Close()
	go func() {
		_ = conn.Serve(feed, uncontrolled{})
		gone()
	}()
	code := h.server.Serve(ctx, origin, in, conn.Stdout(), func() error {
		gone()
		return in.Close()
	})
	// A client that is being dropped must not hear of a clean end, which could arrive before its socket is closed.
	if ctx.Err() == nil {
		_ = conn.Reply(protocol.ExitStatus{ExitCode: code}, nil)
	}
}

// uncontrolled is the stream.Controls of something that is not really a process.
type uncontrolled struct{}

func (uncontrolled) Resize(protocol.TerminalSize) error { return nil }
func (uncontrolled) Signal(string) error                { return nil }
func (uncontrolled) Cancel(string) error                { return nil }
func (uncontrolled) Hangup() error                      { return nil }

func (h *Host) serveExec(ctx context.Context, gone context.CancelFunc, conn *stream.Conn, origin rpc.Origin, req wire.Exec) {
	news := execNews{steps: make(chan string, 64)}
	started := make(chan struct{})
	var telling sync.WaitGroup
	if req.Progress {
		telling.Go(func() { news.tell(conn, started) })
	}
	process, err := h.startExec(ctx, origin, req, &news)
	close(started)
	telling.Wait()
	_ = conn.Reply(nil, err)
	if err != nil {
		return
	}
	news.flush(conn.Stderr())
	go func() {
		_ = conn.Serve(process.Stdin(), process)
		gone()
	}()
	status, err := process.Wait(conn.Stdout(), conn.Stderr())
	news.flush(conn.Stderr())
	_ = conn.Reply(status, err)
}

func (h *Host) startExec(ctx context.Context, origin rpc.Origin, req wire.Exec, news session.Reporter) (*session.Process, error) {
	caller, err := origin.Caller(origin.Dir)
	if err != nil {
		return nil, err
	}
	h.server.Sandboxes.FollowProject(caller)
	req.Params.Command.Command = req.Args
	return h.server.Runs.Exec(ctx, caller.Reporting(news), req.Params)
}

// execNews keeps the warnings from when a command starts or ends. Progress that the client is too slow for is dropped.
type execNews struct {
	warnings []string
	steps    chan string
}

func (n *execNews) Warn(message string) { n.warnings = append(n.warnings, message) }

func (n *execNews) Progress(message string, _ int) {
	select {
	case n.steps <- message:
	default:
	}
}

func (n *execNews) tell(conn *stream.Conn, until <-chan struct{}) {
	for {
		select {
		case step := <-n.steps:
			_ = conn.Send(step)
		case <-until:
			return
		}
	}
}

// flush escapes what could steer a terminal, since a warning may name a sandbox's file.
func (n *execNews) flush(stderr io.Writer) {
	for _, warning := range n.warnings {
		quoted := strconv.QuoteToGraphic(warning)
		_, _ = fmt.Fprintf(stderr, "berth: warning: %s\n", strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`))
	}
	n.warnings = nil
}
