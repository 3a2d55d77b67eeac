// Package wire is what the host and its clients share: the socket, the hello
// that opens a connection, and LSP's framing of JSON-RPC. It knows no method.
package wire

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"regexp"
	"strconv"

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
