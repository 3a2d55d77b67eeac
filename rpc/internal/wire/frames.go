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
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/sourcegraph/jsonrpc2"

	"github.com/berth/berth/rpc/protocol"
)

const (
	// MaxFrame bounds a message's body.
	MaxFrame = 64 << 20
	// maxHeaderLine is the size of the read buffer.
	maxHeaderLine = 16 << 10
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

func (r *frameReader) next() ([]byte, error) {
	for {
		length, err := r.header()
		if err != nil {
			return nil, err
		}
		if length > MaxFrame {
			r.refuse(protocol.Errorf(protocol.KindInvalidRequest, "a frame of %d bytes is over the limit of 64 MiB", length))
			if _, err := io.CopyN(io.Discard, r.in, length); err != nil {
				return nil, err
			}
			continue
		}
		// The buffer grows with what arrives, not with what was announced.
		var body bytes.Buffer
		if _, err := io.CopyN(&body, r.in, length); err != nil {
			if errors.Is(err, io.EOF) {
				r.refuse(protocol.Errorf(protocol.KindParseError, "the input ended inside a frame"))
			}
			return nil, err
		}
		return body.Bytes(), nil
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

// Objects is a jsonrpc2.ObjectStream. The library's own closes the connection at
// the first bad message and has no limits; this one answers it and reads on.
type Objects struct {
	frames frameReader
	close  func() error
	// AtEnd, if set, is called when the input has ended. The connection stays open for writing until it returns.
	AtEnd func()

	mu  sync.Mutex // keeps frames whole
	out io.Writer
}

// NewObjects frames in and out. closeBoth must make a blocked read or write return.
func NewObjects(in io.Reader, out io.Writer, closeBoth func() error) *Objects {
	o := &Objects{out: out, close: closeBoth}
	o.frames = frameReader{bufio.NewReaderSize(in, maxHeaderLine), func(err *protocol.Error) { o.refuse(nil, err) }}
	return o
}

// Close implements jsonrpc2.ObjectStream.
func (o *Objects) Close() error { return o.close() }

// ReadObject implements jsonrpc2.ObjectStream.
func (o *Objects) ReadObject(v any) error {
	for {
		body, err := o.frames.next()
		if err != nil {
			if o.AtEnd != nil {
				o.AtEnd()
			}
			return err
		}
		message, id, problem := vet(body)
		if problem == nil {
			if err = json.Unmarshal(message, v); err == nil {
				return nil
			}
			problem = protocol.Errorf(protocol.KindInvalidRequest, "malformed message: %v", err)
		}
		o.refuse(id, problem)
	}
}

// vet returns a message that the library can take, or the id to refuse it under and why.
func vet(body []byte) (message []byte, id json.RawMessage, problem *protocol.Error) {
	invalid := func(reason string) ([]byte, json.RawMessage, *protocol.Error) {
		return nil, id, protocol.Errorf(protocol.KindInvalidRequest, "%s", reason)
	}
	var members map[string]json.RawMessage
	if err := json.Unmarshal(body, &members); err != nil || members == nil {
		if !json.Valid(body) {
			return nil, nil, protocol.Errorf(protocol.KindParseError, "the message is not JSON: %v", err)
		}
		return invalid("a message must be one JSON object; batches are not supported")
	}
	rawID, hasID := members["id"]
	parsed, validID := ParseID(rawID)
	if validID {
		id = rawID
	}
	isResponse := members["result"] != nil || members["error"] != nil
	switch method := members["method"]; {
	case hasID && !validID:
		return invalid("an id must be a number or a string")
	case string(members["jsonrpc"]) != `"2.0"`:
		return invalid(`the member "jsonrpc" must be "2.0"`)
	case method == nil && isResponse:
		return body, id, nil
	case !bytes.HasPrefix(method, []byte(`"`)) || isResponse:
		return invalid("a request needs a method that is a string, and no result")
	}
	if strings.HasPrefix(parsed.Str, disguise) {
		members["id"], _ = json.Marshal(parsed) // neither can fail for what was just read
		body, _ = json.Marshal(members)
	}
	return body, id, nil
}

// disguise begins the string that stands for an id which the library would
// mangle: a negative, fractional or huge number, or a string that begins so itself.
const disguise = "\x00"

// ParseID returns the id under which the library knows a request.
func ParseID(raw json.RawMessage) (jsonrpc2.ID, bool) {
	var text string
	switch n, err := strconv.ParseUint(string(raw), 10, 63); {
	case err == nil:
		return jsonrpc2.ID{Num: n}, true
	case len(raw) == 0 || !strings.ContainsRune(`"-0123456789`, rune(raw[0])):
		return jsonrpc2.ID{}, false
	case json.Unmarshal(raw, &text) != nil || strings.HasPrefix(text, disguise):
		text = disguise + string(raw)
	}
	return jsonrpc2.ID{Str: text, IsString: true}, true
}

// WriteObject implements jsonrpc2.ObjectStream.
func (o *Objects) WriteObject(v any) error {
	body, err := json.Marshal(v)
	if err == nil && bytes.HasPrefix(body, []byte(`{"id":"\u0000`)) {
		body, err = undisguise(body)
	}
	if err != nil {
		return err
	}
	if len(body) > MaxFrame {
		return fmt.Errorf("a message of %d bytes is over the limit of 64 MiB", len(body))
	}
	frame := append(fmt.Appendf(make([]byte, 0, len(body)+32), "Content-Length: %d\r\n\r\n", len(body)), body...)
	o.mu.Lock()
	defer o.mu.Unlock()
	_, err = o.out.Write(frame)
	return err
}

func undisguise(body []byte) ([]byte, error) {
	var members map[string]json.RawMessage
	var id string
	if err := json.Unmarshal(body, &members); err != nil {
		return nil, err
	}
	if err := json.Unmarshal(members["id"], &id); err != nil {
		return nil, err
	}
	members["id"] = json.RawMessage(strings.TrimPrefix(id, disguise))
	return json.Marshal(members)
}

// refuse answers outside the library, whose responses cannot have a null id.
// If that fails, the next read or write does too.
func (o *Objects) refuse(id json.RawMessage, problem *protocol.Error) {
	_ = o.WriteObject(map[string]any{"jsonrpc": "2.0", "id": id, "error": EncodeError(problem)})
}

// EncodeError turns any error into a JSON-RPC error.
func EncodeError(err error) *jsonrpc2.Error {
	flat := protocol.AsError(err)
	encoded := &jsonrpc2.Error{Code: flat.Kind.Code(), Message: flat.Message}
	encoded.SetError(protocol.ErrorData{Kind: flat.Kind, Hint: flat.Hint, Paths: flat.Paths, Details: flat.Details, Actions: flat.Actions})
	return encoded
}

// DecodeError is the reverse of EncodeError.
func DecodeError(err *jsonrpc2.Error) *protocol.Error {
	data := protocol.ErrorData{Kind: protocol.KindFailed}
	if err.Data != nil {
		_ = json.Unmarshal(*err.Data, &data) // the message stands without it
	}
	return &protocol.Error{
		Kind: data.Kind, Message: err.Message, Hint: data.Hint, Paths: data.Paths, Details: data.Details, Actions: data.Actions,
	}
}
