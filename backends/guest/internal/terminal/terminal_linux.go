// Package terminal holds terminals in the guest that outlive their viewers, and replays their screens to the next one.
package terminal

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net"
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
	// UnlessPaused runs act and reports true, unless the sandbox is paused.
	UnlessPaused func(act func()) bool

	mu     sync.Mutex // guards byName, and is held while a command starts
	byName map[string]*held
	// watchers is the set of the channels that are told of a change.
	watchers sync.Map
}

// held is a command on a terminal that at most one stream views at a time.
type held struct {
	*process.Process
	table   *Table
	tracker *tracker
	reports net.Listener
	// changed wakes checkTurns.
	changed chan struct{}
	// writing counts the writes that wait for a viewer, during which the program cannot draw.
	writing atomic.Int32
	// suspensions counts the presses of Ctrl-Z.
	suspensions atomic.Int64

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
	// lastKeys is the end of its input so far, which may be the start of a key.
	lastKeys []byte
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
	status := wire.TerminalStatus{Name: cmd.Hold, Label: cmd.Label, Env: cmd.Env, State: wire.StateIdle, Since: time.Now()}
	h = &held{table: t, changed: make(chan struct{}, 1), done: make(chan struct{})}
	h.tracker = &tracker{reports: cmd.Reports, status: status, changed: func() {
		wake(h.changed)
		t.announce()
	}}
	if h.reports, err = listenForReports(); err != nil {
		return nil, false, fmt.Errorf("listen for the agent's reports: %w", err)
	}
	cmd.Env = cmd.Env.With(reportVariable + "=" + h.reports.Addr().String())
	if h.Process, err = start(cmd); err != nil {
		_ = h.reports.Close()
		return nil, false, err
	}
	h.screen = newScreen(*cmd.Terminal)
	h.screen.strings.notify = func(text string) { h.tracker.notify(time.Now(), text) }
	if t.byName == nil {
		t.byName = map[string]*held{}
	}
	t.byName[cmd.Hold] = h
	t.announce()
	return h, true, nil
}

// Watch sends the status of every terminal, and again after each change, until ctx ends. A slow host misses those in between.
func (t *Table) Watch(ctx context.Context, conn *stream.Conn) {
	changed := make(chan struct{}, 1)
	t.watchers.Store(changed, nil)
	defer t.watchers.Delete(changed)
	for err := conn.Reply(t.statuses(), nil); err == nil; err = conn.Send(t.statuses()) {
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

func (t *Table) statuses() []wire.TerminalStatus {
	t.mu.Lock()
	defer t.mu.Unlock()
	all := []wire.TerminalStatus{}
	for _, name := range slices.Sorted(maps.Keys(t.byName)) {
		all = append(all, t.byName[name].tracker.current())
	}
	return all[:min(len(all), wire.MaxTerminals)]
}

func (t *Table) announce() {
	for watcher := range t.watchers.Range {
		wake(watcher.(chan struct{}))
	}
}

func wake(signal chan struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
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
	go takeReports(h.reports, func(state wire.State, text string) { h.tracker.report(time.Now(), state, text) })
	go h.checkTurns()
	h.status = h.Wait()
	_ = h.reports.Close()
	t.mu.Lock()
	delete(t.byName, name)
	t.mu.Unlock()
	t.announce()
	flush()
	_ = h.screen.Close()
	close(h.done)
}

// checkTurns has the tracker look for a turn that has stopped without a report, until the program ends.
func (h *held) checkTurns() {
	for {
		var due <-chan time.Time
		if h.tracker.inTurn() {
			due = time.After(checkInterval)
		}
		began := time.Now()
		select {
		case <-h.done:
			return
		case <-h.changed:
			continue
		case <-due:
		}
		// A program that was held up has not been quiet.
		wasAsleep := time.Since(began) > 4*checkInterval
		if wasAsleep || h.writing.Load() > 0 || !h.table.UnlessPaused(func() {}) {
			h.tracker.output(time.Now())
		} else {
			h.tracker.check(time.Now())
		}
	}
}

// resumeDelays are the pauses before each SIGCONT that follows Ctrl-Z. A program first restores the terminal, which may take a while.
var resumeDelays = []time.Duration{100 * time.Millisecond, 400 * time.Millisecond, 1500 * time.Millisecond}

// resumeAfterSuspend stands in for the shell in which the user would type fg. It cannot go by whether the program has stopped:
// without a shell the kernel discards SIGTSTP, and a program that sends itself that still waits for SIGCONT before it draws again.
func (h *held) resumeAfterSuspend(press int64) {
	for _, delay := range resumeDelays {
		time.Sleep(delay)
		if h.suspensions.Load() != press {
			return
		}
		h.resume()
	}
}

// resume leaves alone a program that a guard has stopped.
func (h *held) resume() {
	h.table.UnlessPaused(func() { _ = h.Signal("SIGCONT") }) // fails if it has just ended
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
	h.tracker.output(time.Now())
	h.drawing.Lock()
	h.screen.draw(p)
	v := h.viewer.Load()
	h.drawing.Unlock()
	if v != nil {
		h.writing.Add(1)
		defer h.writing.Add(-1)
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
	if v.IsStopped() {
		v.resume()
	}
}

func (v *viewer) Resize(size protocol.TerminalSize) error {
	v.drawing.Lock()
	defer v.drawing.Unlock()
	v.screen.resize(size)
	return v.Process.Resize(size)
}

// maxKey is the length of a key's longest sequence.
const maxKey = 32

func (v *viewer) Write(p []byte) (int, error) {
	v.tracker.input(time.Now(), p)
	keys := slices.Concat(v.lastKeys, p)
	v.lastKeys = keys[max(0, len(keys)-maxKey):]
	if suspendKey().Match(keys) {
		v.lastKeys = nil
		go v.resumeAfterSuspend(v.suspensions.Add(1))
	} else if v.IsStopped() {
		v.resume()
	}
	return v.Input().Write(p)
}

// Close does nothing: the end of a viewer's input is its terminal closing, which the program must survive.
func (v *viewer) Close() error { return nil }

func (v *viewer) Hangup() error {
	v.leave()
	return nil
}
