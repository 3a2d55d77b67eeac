package guest

import (
	"bufio"
	"context"
	"errors"
	"io"

	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/backends/guest/stream"
)

// ScanTrees calls take for each file, directory and link that spec covers, in no order, until take fails.
func (c *Client) ScanTrees(ctx context.Context, spec snapshot.Spec, take func(snapshot.Entry) error) (result snapshot.Scanned, err error) {
	err = c.finish(ctx, wire.Request{Op: wire.OpScanTrees, Trees: &spec}, func(conn *stream.Conn) error {
		for in := snapshot.NewReader(conn.BodyReader(&result)); ; {
			entry, err := snapshot.Read(in)
			if errors.Is(err, io.EOF) {
				return nil
			}
			if err == nil {
				err = take(entry)
			}
			if err != nil {
				return err
			}
		}
	})
	return result, err
}

// FileReceiver takes the files that ReadFiles reads, each by its place in the list.
type FileReceiver interface {
	// Receive gets the file as it is now. content is nil if it has gone or cannot be read, and otherwise Receive reads all of it.
	Receive(i int, entry snapshot.Entry, content io.Reader) error
	// Torn follows Receive if the file changed while it was read.
	Torn(i int)
}

// ReadFiles reads many files and links in one exchange.
func (c *Client) ReadFiles(ctx context.Context, paths []string, to FileReceiver) error {
	return c.askOfEach(ctx, wire.OpReadFiles, paths, func(in *bufio.Reader, i int) error { return receiveFile(in, i, to) })
}

// StatFiles describes many paths in one exchange. The entry of one that is not there is zero.
func (c *Client) StatFiles(ctx context.Context, paths []string) ([]snapshot.Entry, error) {
	entries := make([]snapshot.Entry, len(paths))
	err := c.askOfEach(ctx, wire.OpStatFiles, paths, func(in *bufio.Reader, i int) (err error) {
		entries[i], err = snapshot.Read(in)
		return err
	})
	return entries, err
}

func (c *Client) askOfEach(ctx context.Context, op wire.Op, paths []string, receive func(in *bufio.Reader, i int) error) error {
	return c.finish(ctx, wire.Request{Op: op}, func(conn *stream.Conn) error {
		out := snapshot.NewWriter(conn.BodyWriter())
		for _, name := range paths {
			_ = snapshot.Write(out, snapshot.Entry{Path: name}) // a failure shows in Flush
		}
		// A guest that has refused the request has said why, which is the better error.
		sendErr := conn.Reply(nil, out.Flush())
		in := snapshot.NewReader(conn.BodyReader(nil))
		for i := range paths {
			if err := receive(in, i); errors.Is(err, io.EOF) {
				return io.ErrUnexpectedEOF
			} else if err != nil {
				return err
			}
		}
		// The guest puts back the permissions that it has changed before it ends its reply.
		if _, err := in.Peek(1); !errors.Is(err, io.EOF) {
			return errors.Join(err, errors.New("the sandbox's files did not end where they should"))
		}
		return sendErr
	})
}

func receiveFile(in *bufio.Reader, i int, to FileReceiver) error {
	entry, err := snapshot.Read(in)
	if err != nil {
		return err
	}
	if !entry.Mode.HasContent() || entry.Flags&snapshot.Unreadable != 0 {
		return to.Receive(i, entry, nil)
	}
	if err := to.Receive(i, entry, io.LimitReader(in, entry.Size)); err != nil {
		return err
	}
	torn, err := in.ReadByte()
	if torn != 0 {
		to.Torn(i)
	}
	return err
}

// WriteFiles changes many paths at once. write gives the entries, sorted by their absolute paths, each followed by its content.
// Nothing changes unless all of that arrives and has room.
func (c *Client) WriteFiles(ctx context.Context, write func(*bufio.Writer) error) (result snapshot.Applied, err error) {
	err = c.upload(ctx, wire.Request{Op: wire.OpWriteFiles}, &result, func(w io.Writer) error {
		out := snapshot.NewWriter(w)
		if err := write(out); err != nil {
			return err
		}
		return out.Flush()
	})
	return result, err
}
