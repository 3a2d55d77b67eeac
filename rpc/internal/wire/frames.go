// Package wire is what the host and its clients share: the socket, the hello
// that opens a connection, and LSP's framing of JSON-RPC. It knows no method.
package wire

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"strconv"
	"sync"

	"github.com/berth/berth/rpc/protocol"
)

const (
	// MaxFrame bounds a message's body.
	MaxFrame = 64 << 20
	// maxHeaderLine is the size of the read buffer.
	maxHeaderLine = 16 << 10
	// maxWrite is the size of the write buffer.
	maxWrite = 128 << 10
)

var (
	headerLine = regexp.MustCompile(`^[A-Za-z][\w-]*:`)
	// lengthHeader also matches at the end of other text, which is where the next
	// frame begins after a body whose length was missing or wrong.
	lengthHeader = regexp.MustCompile(`(?i)content-length:[ \t]*([^\s]*)$`)
)

// frameReader reads frames, and finds the next one after a bad one.
type frameReader struct {
	in *bufio.Reader
	// refuse is told of each frame that is passed over.
	refuse func(*protocol.Error)
}

// next copies the body of a frame to a writer that does not fail.
func (r *frameReader) next(body io.Writer) error {
	for {
		length, err := r.header()
		if err != nil {
			return err
		}
		if length > MaxFrame {
			r.refuse(protocol.Errorf(protocol.KindInvalidRequest, "a frame of %d bytes is over the limit of 64 MiB", length))
			if _, err := io.CopyN(io.Discard, r.in, length); err != nil {
				return err
			}
			continue
		}
		_, err = io.CopyN(body, r.in, length)
		if errors.Is(err, io.EOF) {
			r.refuse(protocol.Errorf(protocol.KindParseError, "the input ended inside a frame"))
		}
		return err
	}
}

// header reads up to the end of a header that gives a length. It complains once of whatever comes before.
func (r *frameReader) header() (int64, error) {
	length, begun, complained := int64(-1), false, false
	complain := func() {
		if !complained {
			r.refuse(protocol.Errorf(protocol.KindParseError, "expected a header with a Content-Length").
				WithHint("frame each message as LSP does: Content-Length: N, an empty line, then N bytes"))
		}
		complained = true
	}
	for {
		line, err := r.line()
		if len(line) > 0 && (err != nil || !headerLine.Match(line)) {
			complain()
			length = -1
		}
		if err != nil {
			return 0, err
		}
		if match := lengthHeader.FindSubmatch(line); match != nil {
			if length, err = strconv.ParseInt(string(match[1]), 10, 64); err != nil {
				length = -1
			}
		}
		switch {
		case len(line) > 0:
			begun = true
		case length >= 0:
			return length, nil
		case begun:
			complain()
		}
	}
}

// line returns a line without the space at its end. Of a very long one it returns the last part.
func (r *frameReader) line() ([]byte, error) {
	const keep = 64
	var tail []byte
	for {
		part, err := r.in.ReadSlice('\n')
		if !errors.Is(err, bufio.ErrBufferFull) {
			return bytes.TrimRight(append(tail, part...), " \t\r\n"), err
		}
		tail = append(append(tail[:0], "..."...), part[len(part)-keep:]...)
	}
}

// Objects is a stream of JSON-RPC messages. It answers a bad frame, and reads on.
type Objects struct {
	frames frameReader
	close  func() error

	mu  sync.Mutex // keeps frames whole
	out io.Writer
}

// NewObjects frames in and out. closeBoth must make a blocked read or write return.
func NewObjects(in io.Reader, out io.Writer, closeBoth func() error) *Objects {
	o := &Objects{out: out, close: closeBoth}
	o.frames = frameReader{bufio.NewReaderSize(in, maxHeaderLine), func(err *protocol.Error) { o.Refuse(nil, err) }}
	return o
}

// Close makes a blocked read or write return.
func (o *Objects) Close() error { return o.close() }

// ReadFrame copies the body of the next frame to a writer that does not fail.
func (o *Objects) ReadFrame(body io.Writer) error { return o.frames.next(body) }

// WriteObject sends a value as one message.
func (o *Objects) WriteObject(v any) error {
	body, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return o.WriteParts(body)
}

// WriteParts sends the pieces of one message.
func (o *Objects) WriteParts(parts ...[]byte) error {
	var size int64
	for _, part := range parts {
		size += int64(len(part))
	}
	if err := CheckSize(size); err != nil {
		return err
	}
	return o.WriteFrame(size, func(out io.Writer) error {
		_, err := (*net.Buffers)(&parts).WriteTo(out)
		return err
	})
}

// CheckSize fails for a body that no frame can hold.
func CheckSize(size int64) error {
	if size > MaxFrame {
		return fmt.Errorf("a message of %d bytes is over the limit of 64 MiB", size)
	}
	return nil
}

var writeBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, maxWrite) }}

// WriteFrame sends the size bytes that body writes. If body itself fails, the stream is closed, since it ends inside a frame.
func (o *Objects) WriteFrame(size int64, body func(io.Writer) error) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	header := fmt.Sprintf("Content-Length: %d\r\n\r\n", size)
	out := writeBuffers.Get().(*bufio.Writer)
	defer writeBuffers.Put(out)
	defer out.Reset(nil)
	out.Reset(o.out)
	_, _ = out.WriteString(header) // it fits in the buffer
	err := body(out)
	if flushErr := out.Flush(); flushErr != nil {
		return flushErr
	}
	if err != nil {
		_ = o.close() // the first failure says more
	}
	return err
}

// Refuse answers what cannot be taken as a request. The id may be nil. If that fails, the next read or write does too.
func (o *Objects) Refuse(id json.RawMessage, problem *protocol.Error) {
	_ = o.WriteObject(map[string]any{"jsonrpc": "2.0", "id": id, "error": EncodeError(problem)})
}

// Error is a JSON-RPC error.
type Error struct {
	Code    int64              `json:"code"`
	Message string             `json:"message"`
	Data    protocol.ErrorData `json:"data"`
}

// EncodeError turns any error into a JSON-RPC error.
func EncodeError(err error) Error {
	flat := protocol.AsError(err)
	data := protocol.ErrorData{Kind: flat.Kind, Hint: flat.Hint, Paths: flat.Paths, Details: flat.Details, Actions: flat.Actions}
	return Error{Code: flat.Kind.Code(), Message: flat.Message, Data: data}
}

// DecodeError reads an Error in JSON.
func DecodeError(text []byte) *protocol.Error {
	err := Error{Data: protocol.ErrorData{Kind: protocol.KindFailed}}
	_ = json.Unmarshal(text, &err) // the message stands without its data
	data := err.Data
	return &protocol.Error{
		Kind: data.Kind, Message: err.Message, Hint: data.Hint, Paths: data.Paths, Details: data.Details, Actions: data.Actions,
	}
}
