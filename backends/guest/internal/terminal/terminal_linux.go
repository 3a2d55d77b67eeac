// Package terminal holds terminals in the guest that outlive their viewers, and replays their screens to the next one.
package terminal

import (
	"bytes"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends/guest/internal/process"
	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// detachTimeout is how long a viewer that has been replaced has to read its exit status.
const detachTimeout = 2 * time.Second

// Table holds the terminals that outlive their viewers, by name.
type Table struct {
	mu     sync.Mutex // guards byName, and is held while a command starts
	byName map[string]*held
}

// held is a command on a terminal that at most one stream views at a time.
type held struct {
	*process.Process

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

// View joins the terminal that cmd names, after calling start if there is none, and returns when the viewer has gone.
// It returns an error only before it has replied on conn.
func (t *Table) View(conn *stream.Conn, cmd wire.Command, start func(wire.Command) (*process.Process, error)) error {
	h, isNew, err := t.hold(cmd, start)
	if err != nil {
		return err
	}
	_ = conn.Reply(nil, nil)
	left := make(chan struct{})
	v := &viewer{held: h, conn: conn}
	v.leave = sync.OnceFunc(func() {
		close(left)
		// The program may be waiting for this viewer to read.
		time.AfterFunc(detachTimeout, func() { _ = conn.Close() })
	})
	v.join(*cmd.Terminal, !isNew)
	if isNew {
		go t.run(cmd.Hold, h)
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
	return nil
}

func (t *Table) hold(cmd wire.Command, start func(wire.Command) (*process.Process, error)) (h *held, isNew bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if cmd.Terminal == nil {
		return nil, false, protocol.Errorf(protocol.KindInvalidParams, "only a terminal can be held")
	}
	if h := t.byName[cmd.Hold]; h != nil {
		return h, false, nil
	}
	p, err := start(cmd)
	if err != nil {
		return nil, false, err
	}
	if t.byName == nil {
		t.byName = map[string]*held{}
	}
	t.byName[cmd.Hold] = &held{Process: p, screen: newScreen(*cmd.Terminal), done: make(chan struct{})}
	return t.byName[cmd.Hold], true, nil
}

// Names lists the terminals whose programs run.
func (t *Table) Names() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Sorted(maps.Keys(t.byName))
}

// run draws a terminal's output until its command has ended.
func (t *Table) run(name string, h *held) {
	flush := h.CopyOutput(heldOutput{h}, nil)
	go h.answerQueries()
	h.status = h.Wait()
	t.mu.Lock()
	delete(t.byName, name)
	t.mu.Unlock()
	flush()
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
			_, _ = h.Input().Write(answer)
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

// join makes v the viewer in place of the last one. With replay, it first sends v the screen as it stands.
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
	_ = v.Process.Resize(size)
}

func (v *viewer) Resize(size protocol.TerminalSize) error {
	v.drawing.Lock()
	defer v.drawing.Unlock()
	v.screen.resize(size)
	return v.Process.Resize(size)
}

func (v *viewer) Write(p []byte) (int, error) { return v.Input().Write(p) }

// Close does nothing: the end of a viewer's input is its terminal closing, which the program must survive.
func (v *viewer) Close() error { return nil }

func (v *viewer) Hangup() error {
	v.leave()
	return nil
}
