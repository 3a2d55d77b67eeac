package stream

import (
	"encoding/binary"
	"io"
	"strings"
	"sync"

	"github.com/berth/berth/rpc/protocol"
)

// inputWindow bounds the input that a process has not read yet. The serving end
// can always take that much, so a signal never waits behind unread input.
const inputWindow = 1 << 20

// Controls is what a caller can do to a running process besides writing to it.
// Signals are named as in SIGTERM.
type Controls interface {
	// Resize sets the size of the process's terminal, if it has one.
	Resize(protocol.TerminalSize) error
	// Signal signals the process group.
	Signal(name string) error
	// Cancel signals the process group, and kills every descendant that is left
	// when the process itself ends.
	Cancel(name string) error
	// Hangup closes the process's terminal or pipes and leaves it to its fate.
	Hangup() error
}

// OutputCloser is Controls that can also close a process's standard output, as a reader that leaves does.
type OutputCloser interface{ CloseOutput() error }

type control struct {
	CloseOutput bool                   `json:"closeOutput,omitempty"`
	EOF         bool                   `json:"eof,omitempty"`
	Resize      *protocol.TerminalSize `json:"resize,omitempty"`
	Signal      string                 `json:"signal,omitempty"`
	Cancel      string                 `json:"cancel,omitempty"`
	Hangup      bool                   `json:"hangup,omitempty"`
}

// Process is the caller's end of a running process. Closing the stream before
// the process ends kills it with every descendant.
type Process struct {
	conn  *Conn
	input *Window
}

var _ Controls = (*Process)(nil)

// NewProcess takes over a stream whose peer has called Serve.
func NewProcess(conn *Conn) *Process { return &Process{conn: conn, input: NewWindow(inputWindow)} }

// Stdin returns the process's input. Writes wait for the process to read, and
// make progress only while Wait is running. Closing it leaves the output open.
func (p *Process) Stdin() io.WriteCloser { return processInput{p} }

type processInput struct{ *Process }

func (in processInput) Write(data []byte) (int, error) {
	return in.input.Send(data, func(piece []byte) error { return in.conn.send(kindData, piece) })
}

func (in processInput) Close() error { return in.conn.sendJSON(kindControl, control{EOF: true}) }

// Resize implements Controls.
func (p *Process) Resize(size protocol.TerminalSize) error {
	return p.conn.sendJSON(kindControl, control{Resize: &size})
}

// Signal implements Controls.
func (p *Process) Signal(name string) error {
	return p.conn.sendJSON(kindControl, control{Signal: name})
}

// Cancel implements Controls.
func (p *Process) Cancel(name string) error {
	return p.conn.sendJSON(kindControl, control{Cancel: name})
}

// Hangup implements Controls.
func (p *Process) Hangup() error { return p.conn.sendJSON(kindControl, control{Hangup: true}) }

// CloseOutput implements OutputCloser.
func (p *Process) CloseOutput() error {
	return p.conn.sendJSON(kindControl, control{CloseOutput: true})
}

// Close closes the stream, which makes Wait return.
func (p *Process) Close() error {
	p.input.Close()
	return p.conn.Close()
}

// Wait copies the process's output until it ends, then closes the stream.
func (p *Process) Wait(stdout, stderr io.Writer) (protocol.ExitStatus, error) {
	defer p.Close()
	var status protocol.ExitStatus
	for {
		k, payload, err := p.conn.receive()
		switch {
		case err != nil:
		case k == kindStdout:
			_, err = stdout.Write(payload)
		case k == kindStderr:
			_, err = stderr.Write(payload)
		case k == kindCredit && len(payload) == 4:
			p.input.Free(int(binary.BigEndian.Uint32(payload)))
		case k == kindReply:
			err = decodeReply(payload, &status)
			return status, err
		default:
			err = errOutOfPlace(k)
		}
		if err != nil {
			return status, err
		}
	}
}

// Window counts the bytes that a sender may have under way.
type Window struct {
	mu      sync.Mutex
	changed sync.Cond
	size    int
	free    int
	closed  bool
}

// NewWindow returns a window with size bytes free.
func NewWindow(size int) *Window {
	w := &Window{size: size, free: size}
	w.changed.L = &w.mu
	return w
}

// Send passes p to send in pieces, each of which waits for room. It fails with
// io.ErrClosedPipe once the window is closed.
func (w *Window) Send(p []byte, send func([]byte) error) (int, error) {
	sent := 0
	for sent < len(p) {
		n := w.take(min(len(p)-sent, chunkSize))
		if n == 0 {
			return sent, io.ErrClosedPipe
		}
		if err := send(p[sent : sent+n]); err != nil {
			return sent, err
		}
		sent += n
	}
	return sent, nil
}

func (w *Window) take(most int) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.free == 0 && !w.closed {
		w.changed.Wait()
	}
	if w.closed {
		return 0
	}
	n := min(most, w.free)
	w.free -= n
	return n
}

// Free gives n bytes back. The window never grows past its size.
func (w *Window) Free(n int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.free += max(0, min(n, w.size-w.free))
	w.changed.Broadcast()
}

// Close fails every sender, now and later.
func (w *Window) Close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	w.changed.Broadcast()
}

// Capped is a writer that keeps the start of a process's output, and drops the rest.
type Capped struct {
	text  strings.Builder
	limit int
	// Cut says that something was dropped.
	Cut bool
}

// NewCapped keeps up to limit bytes.
func NewCapped(limit int) *Capped { return &Capped{limit: limit} }

func (c *Capped) Write(p []byte) (int, error) {
	keep := min(len(p), c.limit-c.text.Len())
	c.text.Write(p[:keep])
	c.Cut = c.Cut || keep < len(p)
	return len(p), nil
}

// String returns what was kept.
func (c *Capped) String() string { return c.text.String() }
