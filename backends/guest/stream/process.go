package stream

import (
	"encoding/binary"
	"io"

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
