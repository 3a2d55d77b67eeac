package stream

import (
	"io"
	"slices"
)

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
