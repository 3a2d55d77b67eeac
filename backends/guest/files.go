package guest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"

	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
)

// Stat describes the file at an absolute path, without following a final link.
func (c *Client) Stat(ctx context.Context, path string) (protocol.FileInfo, error) {
	var info protocol.FileInfo
	err := c.call(ctx, wire.Request{Op: wire.OpStat, Path: path}, &info)
	return info, err
}

// List lists a directory.
func (c *Client) List(ctx context.Context, path string) (protocol.DirListing, error) {
	var listing protocol.DirListing
	err := c.call(ctx, wire.Request{Op: wire.OpList, Path: path}, &listing)
	return listing, err
}

// Read reads up to length bytes of a regular file, from offset.
func (c *Client) Read(ctx context.Context, path string, offset, length int64) (protocol.ReadResult, error) {
	return c.read(ctx, wire.Request{Op: wire.OpRead, Path: path, Offset: offset, Length: length})
}

// ReadHashed is Read that also gives the whole file's hash, if offset is zero.
func (c *Client) ReadHashed(ctx context.Context, path string, offset, length int64) (protocol.ReadResult, error) {
	return c.read(ctx, wire.Request{Op: wire.OpRead, Path: path, Offset: offset, Length: length, Hash: offset == 0})
}

// ReadTo is ReadHashed that writes the data to out, and leaves it out of the result.
func (c *Client) ReadTo(ctx context.Context, out io.Writer, path string, offset, length int64) (protocol.ReadResult, error) {
	return c.readTo(ctx, out, wire.Request{Op: wire.OpRead, Path: path, Offset: offset, Length: length, Hash: offset == 0})
}

func (c *Client) read(ctx context.Context, req wire.Request) (protocol.ReadResult, error) {
	data := bytes.NewBuffer([]byte{})
	result, err := c.readTo(ctx, data, req)
	result.Data = data.Bytes()
	return result, err
}

func (c *Client) readTo(ctx context.Context, out io.Writer, req wire.Request) (protocol.ReadResult, error) {
	var end protocol.ReadResult
	err := c.finish(ctx, req, func(conn *stream.Conn) error {
		size, err := io.Copy(out, io.LimitReader(conn.BodyReader(&end), req.Length+1))
		if size > req.Length {
			return errors.New("the sandbox sent more of the file than was asked for")
		}
		return err
	})
	return protocol.ReadResult{EOF: end.EOF, Hash: end.Hash}, err
}

// Write replaces a file in one step, keeping its mode and making its directories.
func (c *Client) Write(ctx context.Context, path string, content io.Reader) (protocol.FileInfo, error) {
	return c.WriteWith(ctx, path, content, WriteOptions{})
}

// WriteOptions qualify a write.
type WriteOptions struct {
	// Mode holds the permission bits, if they are to be set.
	Mode uint32
	// IfHash and IfAbsent are as in protocol.WriteParams.
	IfHash   string
	IfAbsent bool
}

// WriteWith is Write with options.
func (c *Client) WriteWith(ctx context.Context, path string, content io.Reader, options WriteOptions) (protocol.FileInfo, error) {
	var info protocol.FileInfo
	req := wire.Request{Op: wire.OpWrite, Path: path, Mode: options.Mode, IfHash: options.IfHash, IfAbsent: options.IfAbsent}
	err := c.upload(ctx, req, &info, func(w io.Writer) error {
		_, err := io.Copy(w, content)
		return err
	})
	return info, err
}

// Mkdir makes a directory and those above it.
func (c *Client) Mkdir(ctx context.Context, path string) error {
	return c.call(ctx, wire.Request{Op: wire.OpMkdir, Path: path}, nil)
}

// Rename moves a file or a directory.
func (c *Client) Rename(ctx context.Context, from, to string, overwrite bool) error {
	return c.call(ctx, wire.Request{Op: wire.OpRename, Path: from, To: to, Overwrite: overwrite}, nil)
}

// Merge moves all that the directory from has and to lacks, on the same mount, and then deletes from.
// It also deletes what an earlier Merge has left, whose name differs from that of from only after the last dash.
func (c *Client) Merge(ctx context.Context, from, to string) error {
	return c.call(ctx, wire.Request{Op: wire.OpMerge, Path: from, To: to}, nil)
}

// Remove deletes a file or a directory.
func (c *Client) Remove(ctx context.Context, path string, recursive bool) error {
	return c.call(ctx, wire.Request{Op: wire.OpRemove, Path: path, Recursive: recursive}, nil)
}

// CopyIn copies a host file or tree to a path inside, as archive.Unpack places it.
func (c *Client) CopyIn(ctx context.Context, from archive.Place, to, name string) (protocol.CopyResult, error) {
	var count protocol.CopyResult
	err := c.upload(ctx, wire.Request{Op: wire.OpUnpack, Path: to, Name: name}, &count, func(w io.Writer) error {
		return archive.Pack(w, from)
	})
	return count, err
}

// CopySome copies the named paths below a host directory to the same paths below one inside.
func (c *Client) CopySome(ctx context.Context, from *os.Root, names []string, to string) error {
	return c.upload(ctx, wire.Request{Op: wire.OpUnpack, Path: to, Name: "."}, nil, func(w io.Writer) error {
		return archive.PackSome(w, from, names)
	})
}

// WriteTree writes files below a directory inside, which it makes if need be.
func (c *Client) WriteTree(ctx context.Context, dir string, files []archive.File) error {
	if _, err := c.Stat(ctx, dir); err != nil {
		if err := c.Mkdir(ctx, dir); err != nil {
			return err
		}
	}
	return c.upload(ctx, wire.Request{Op: wire.OpUnpack, Path: dir, Name: "."}, nil, func(w io.Writer) error {
		return archive.PackFiles(w, files)
	})
}

// CopyOut is the reverse of CopyIn.
func (c *Client) CopyOut(ctx context.Context, from string, to archive.Place, name string) (protocol.CopyResult, error) {
	var count protocol.CopyResult
	err := c.finish(ctx, wire.Request{Op: wire.OpPack, Path: from}, func(conn *stream.Conn) (err error) {
		count, err = archive.Unpack(conn.BodyReader(nil), to, name)
		return err
	})
	return count, err
}

// upload sends a body. If either side fails, its reason is the one returned: the
// guest repeats ours, and states its own before it stops reading.
func (c *Client) upload(ctx context.Context, req wire.Request, result any, write func(io.Writer) error) error {
	return c.finish(ctx, req, func(conn *stream.Conn) error {
		writeErr := write(conn.BodyWriter())
		_ = conn.Reply(nil, writeErr) // if this fails, so does Await
		if err := conn.Await(result); err != nil {
			return err
		}
		return writeErr
	})
}
