// Package stream frames a byte stream: a request and its reply, a body of any
// length, or a running process. The same frames pass between CLI and host and
// between host and guest. It knows nothing of what a request means, and it
// trusts no length that the peer sends.
package stream

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/berth/berth/rpc/protocol"
)

// A frame is a kind, a big-endian 32-bit length and a payload.
type kind byte

const (
	kindMessage kind = iota + 1 // JSON
	kindReply                   // JSON reply; also ends a body or a process
	kindData                    // part of a body, or of a process's input
	kindStdout
	kindStderr
	kindCredit  // input bytes consumed, as a 32-bit count
	kindControl // JSON control
)

const (
	headerSize = 5
	// maxPayload has room for the kernel's largest argv and environment.
	maxPayload = 8 << 20
	// maxValues has room for the longest listing, and for the 2 MiB of argv that a usual stack allows.
	maxValues = 1 << 18
	// chunkSize lets a data frame and the multiplexer's header fit in 256 KiB.
	chunkSize = 256<<10 - 32
)

// Conn carries frames. Sending is safe from many goroutines, receiving from
// one. It never reads ahead, so raw bytes may follow the last frame.
type Conn struct {
	rw    io.ReadWriteCloser
	limit int
	in    []byte

	mu  sync.Mutex // keeps frames whole, and guards out
	out []byte
}

// New frames rw.
func New(rw io.ReadWriteCloser) *Conn { return NewLimited(rw, maxPayload) }

// NewLimited frames rw, and refuses to receive a frame of more than limit bytes.
func NewLimited(rw io.ReadWriteCloser, limit int) *Conn { return &Conn{rw: rw, limit: limit} }

// Close closes the underlying stream.
func (c *Conn) Close() error { return c.rw.Close() }

func (c *Conn) send(k kind, payload []byte) error {
	if len(payload) > maxPayload {
		return errTooLarge(int64(len(payload)), maxPayload)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.out = binary.BigEndian.AppendUint32(append(c.out[:0], byte(k)), uint32(len(payload)))
	c.out = append(c.out, payload...)
	_, err := c.rw.Write(c.out)
	return err
}

// receive returns the next frame, whose payload is valid until the next call.
// Every exchange has a last frame, so an end of the stream is always unexpected.
func (c *Conn) receive() (kind, []byte, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(c.rw, header[:]); err != nil {
		return 0, nil, unexpected(err)
	}
	size := int64(binary.BigEndian.Uint32(header[1:]))
	if size > int64(c.limit) {
		return 0, nil, errTooLarge(size, c.limit)
	}
	if int64(cap(c.in)) < size {
		c.in = make([]byte, size)
	}
	if _, err := io.ReadFull(c.rw, c.in[:size]); err != nil {
		return 0, nil, unexpected(err)
	}
	if k := kind(header[0]); (k == kindMessage || k == kindReply) && hasTooManyValues(c.in[:size]) {
		return 0, nil, fmt.Errorf("a message has more than %d values", maxValues)
	}
	return kind(header[0]), c.in[:size], nil
}

// hasTooManyValues bounds the memory that decoding takes: two bytes of JSON can become a struct of a hundred.
func hasTooManyValues(text []byte) bool {
	if len(text) <= maxValues {
		return false
	}
	values, quoted := 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case c == ',' && !quoted:
			values++
		}
	}
	return values > maxValues
}

func unexpected(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func errTooLarge(size int64, limit int) error {
	return fmt.Errorf("a message of %d bytes is over the limit of %d", size, limit)
}

func errOutOfPlace(k kind) error { return fmt.Errorf("unexpected frame of kind %d", k) }

func (c *Conn) sendJSON(k kind, v any) error {
	payload, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return c.send(k, payload)
}

func (c *Conn) expect(want kind) ([]byte, error) {
	k, payload, err := c.receive()
	if err == nil && k != want {
		err = errOutOfPlace(k)
	}
	return payload, err
}

// Send sends v as one message.
func (c *Conn) Send(v any) error { return c.sendJSON(kindMessage, v) }

// Receive reads one message into v.
func (c *Conn) Receive(v any) error {
	payload, err := c.expect(kindMessage)
	if err != nil {
		return err
	}
	return json.Unmarshal(payload, v)
}

type reply struct {
	Result any             `json:"result,omitempty"`
	Error  *protocol.Error `json:"error,omitempty"`
}

// Reply sends an outcome: err if it is not nil, and else result.
func (c *Conn) Reply(result any, err error) error {
	if err != nil {
		return c.sendJSON(kindReply, reply{Error: protocol.AsError(err)})
	}
	return c.sendJSON(kindReply, reply{Result: result})
}

// Await reads an outcome into result, which may be nil. A failure that the
// peer reports is a *protocol.Error; one of the stream itself is not.
func (c *Conn) Await(result any) error {
	payload, err := c.expect(kindReply)
	if err != nil {
		return err
	}
	return decodeReply(payload, result)
}

// AwaitAfter is Await for a reply that messages may come before.
func AwaitAfter[M any](c *Conn, result any, take func(M)) error {
	for {
		var message M
		switch k, payload, err := c.receive(); {
		case err != nil:
			return err
		case k == kindReply:
			return decodeReply(payload, result)
		case k != kindMessage || json.Unmarshal(payload, &message) != nil:
			return errOutOfPlace(k)
		}
		take(message)
	}
}

func decodeReply(payload []byte, result any) error {
	r := reply{Result: result}
	if err := json.Unmarshal(payload, &r); err != nil {
		return fmt.Errorf("malformed reply: %w", err)
	}
	if r.Error != nil {
		return r.Error
	}
	return nil
}

// BodyWriter returns a writer for a body of any length. End it with Reply, so
// that the reader can tell a whole body from one that was cut short.
func (c *Conn) BodyWriter() io.Writer { return frameWriter{c, kindData} }

// BodyReader reads a body. It ends with io.EOF only if the writer replied with
// success, and then the reply's result is in result, which may be nil.
func (c *Conn) BodyReader(result any) io.Reader { return &bodyReader{conn: c, result: result} }

type frameWriter struct {
	conn *Conn
	kind kind
}

func (w frameWriter) Write(p []byte) (int, error) {
	written := 0
	for chunk := range slices.Chunk(p, chunkSize) {
		if err := w.conn.send(w.kind, chunk); err != nil {
			return written, err
		}
		written += len(chunk)
	}
	return written, nil
}

type bodyReader struct {
	conn   *Conn
	result any
	rest   []byte
	err    error
}

func (r *bodyReader) Read(p []byte) (int, error) {
	for len(r.rest) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		r.rest, r.err = r.next()
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

func (r *bodyReader) next() ([]byte, error) {
	k, payload, err := r.conn.receive()
	switch {
	case err != nil:
		return nil, err
	case k == kindData:
		return payload, nil
	case k != kindReply:
		return nil, errOutOfPlace(k)
	}
	if err := decodeReply(payload, r.result); err != nil {
		return nil, err
	}
	return nil, io.EOF
}

// Strings is a list that keeps its exact bytes in a message. Arguments and file
// names need not be UTF-8, and JSON would replace what is not.
type Strings []string

// MarshalJSON implements json.Marshaler.
func (s Strings) MarshalJSON() ([]byte, error) {
	raw := make([][]byte, len(s))
	for i, text := range s {
		raw[i] = []byte(text)
	}
	return json.Marshal(raw)
}

// UnmarshalJSON implements json.Unmarshaler.
func (s *Strings) UnmarshalJSON(data []byte) error {
	var raw [][]byte
	if err := json.Unmarshal(data, &raw); err != nil {
		return err
	}
	*s = make(Strings, len(raw))
	for i, text := range raw {
		(*s)[i] = string(text)
	}
	return nil
}
