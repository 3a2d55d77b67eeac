package server

import (
	"bytes"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// farewellPatience is how long a viewer that is sent away has to read why.
const farewellPatience = 2 * time.Second

// heldTable holds the terminals that outlive their viewers, by name.
type heldTable struct {
	mu     sync.Mutex // held while one starts
	byName map[string]*held
}

// held is a command on a terminal that at most one stream views at a time.
type held struct {
	*process

	drawing sync.Mutex // guards screen, and is held to change viewer
	screen  *screen
	viewer  atomic.Pointer[viewer]
	// done is closed once status is set and all output has been passed on.
	done   chan struct{}
	status protocol.ExitStatus
}

type viewer struct {
	*held
	conn *stream.Conn
	// sending keeps live output behind the replay.
	sending sync.Mutex
	leave   func()
}

// view joins the terminal that cmd names, after starting cmd if there is none.
func (c *connection) view(conn *stream.Conn, cmd *wire.Command) {
	h, started, err := c.hold(cmd)
	if _ = conn.Reply(nil, err); err != nil {
		return
	}
	if h == nil {
		replyUnstarted(conn, *started)
		return
	}
	left := make(chan struct{})
	v := &viewer{held: h, conn: conn}
	v.leave = sync.OnceFunc(func() {
		close(left)
		// The program may be waiting for this viewer to read.
		time.AfterFunc(farewellPatience, func() { _ = conn.Close() })
	})
	v.join(*cmd.Terminal, started == nil)
	if started != nil {
		go c.runHeld(cmd.Hold, h)
	}
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		_ = conn.Serve(v, v) // whatever the cause, the host is no longer there
		v.leave()
	}()
	status := protocol.ExitStatus{Detached: true}
	select {
	case <-h.done:
		status = h.status
	case <-left:
	}
	h.viewer.CompareAndSwap(v, nil)
	_ = conn.Reply(status, nil)
	<-gone
}

// hold returns started only if it tried to start the command, and no terminal if that failed.
func (c *connection) hold(cmd *wire.Command) (*held, *launched, error) {
	c.held.mu.Lock()
	defer c.held.mu.Unlock()
	if cmd.Terminal == nil {
		return nil, nil, protocol.Errorf(protocol.KindInvalidParams, "only a terminal can be held")
	}
	if h := c.held.byName[cmd.Hold]; h != nil {
		return h, nil, nil
	}
	p, started, err := c.launch(cmd)
	if err != nil || started.Pid == 0 {
		return nil, &started, err
	}
	if c.held.byName == nil {
		c.held.byName = map[string]*held{}
	}
	c.held.byName[cmd.Hold] = &held{process: p, screen: newScreen(*cmd.Terminal), done: make(chan struct{})}
	return c.held.byName[cmd.Hold], &started, nil
}

func (t *heldTable) has(name string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byName[name] != nil
}

// runHeld ends with the command.
func (s *server) runHeld(name string, h *held) {
	flushed := make(chan struct{})
	go pump(heldOutput{h}, h.stdio.outputs[0], func() { close(flushed) })
	go h.answerQueries()
	h.status = h.await(&s.keepers)
	s.held.mu.Lock()
	delete(s.held.byName, name)
	s.held.mu.Unlock()
	_ = h.stdio.outputs[0].SetReadDeadline(time.Now().Add(outputGrace)) // fails if it has ended
	<-flushed
	h.stdio.hangup()
	_ = h.screen.Close()
	close(h.done)
}

// answerQueries stands in for the terminal while there is no viewer: a program
// that asks where the cursor is would otherwise wait, or give up.
func (h *held) answerQueries() {
	answers := make(chan []byte, 16)
	defer close(answers)
	go func() {
		for answer := range answers {
			_, _ = h.stdio.input.Write(answer)
		}
	}()
	for buf := make([]byte, 1024); ; {
		n, err := h.screen.Read(buf)
		if err != nil {
			return
		}
		if h.viewer.Load() == nil && len(answers) < cap(answers) {
			answers <- bytes.Clone(buf[:n])
		}
	}
}

type heldOutput struct{ *held }

func (h heldOutput) Write(p []byte) (int, error) {
	h.drawing.Lock()
	h.screen.draw(p)
	v := h.viewer.Load()
	h.drawing.Unlock()
	if v != nil {
		v.sending.Lock()
		defer v.sending.Unlock()
		_, _ = v.conn.Stdout().Write(p) // the viewer learns of its own end
	}
	return len(p), nil
}

// join sends the last viewer away.
func (v *viewer) join(size protocol.TerminalSize, replay bool) {
	v.sending.Lock()
	defer v.sending.Unlock()
	var state string
	v.drawing.Lock()
	if last := v.viewer.Swap(v); last != nil {
		last.leave()
	}
	if replay {
		v.screen.resize(size)
		state = v.screen.replay()
	}
	v.drawing.Unlock()
	_, _ = io.WriteString(v.conn.Stdout(), state)
	_ = v.process.Resize(size)
}

func (v *viewer) Resize(size protocol.TerminalSize) error {
	v.drawing.Lock()
	defer v.drawing.Unlock()
	v.screen.resize(size)
	return v.process.Resize(size)
}

func (v *viewer) Write(p []byte) (int, error) { return v.stdio.input.Write(p) }

// Close does nothing: the end of a viewer's input is its terminal closing, which the program must survive.
func (v *viewer) Close() error { return nil }

func (v *viewer) Hangup() error {
	v.leave()
	return nil
}

func (t *heldTable) names() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Sorted(maps.Keys(t.byName))
}
