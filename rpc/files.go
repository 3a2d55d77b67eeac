package rpc

import (
	"bytes"
	"context"
	"io"
	"path"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

// maxRead keeps a reply well within a frame after base64.
const maxRead = 16 << 20

var fileRoutes = []route{
	concurrent(protocol.FSStat, func(c *call, params protocol.PathParams) (protocol.FileInfo, error) {
		return onFile(c, params, func(f file) (protocol.FileInfo, error) { return f.guest.Stat(c.ctx, f.path) })
	}),
	concurrent(protocol.FSList, func(c *call, params protocol.PathParams) (protocol.DirListing, error) {
		return onFile(c, params, func(f file) (protocol.DirListing, error) { return f.lease.List(c.ctx, f.path) })
	}),
	concurrent(protocol.FSRead, func(c *call, params protocol.ReadParams) (protocol.ReadResult, error) {
		if params.Offset < 0 || params.Length < 0 {
			return protocol.ReadResult{}, protocol.Errorf(protocol.KindInvalidParams, "offset and length cannot be negative")
		}
		if params.Length == 0 || params.Length > maxRead {
			params.Length = maxRead
		}
		return onFile(c, params.PathParams, func(f file) (protocol.ReadResult, error) {
			data := c.attach("data", asBase64)
			if params.Base {
				return f.lease.ReadBase(c.ctx, params, data)
			}
			return f.guest.ReadTo(c.ctx, data, f.path, params.Offset, params.Length)
		})
	}),
	withInput(protocol.FSWrite, "data", func(params *protocol.WriteParams) io.WriterTo {
		data := bytes.NewReader(params.Data)
		params.Data = nil
		return data
	}, func(c *call, params protocol.WriteParams, data io.Reader) (protocol.FileInfo, error) {
		if params.IfHash != "" && params.IfAbsent {
			return protocol.FileInfo{}, protocol.Errorf(protocol.KindInvalidParams, "a write can have ifHash or ifAbsent, not both")
		}
		return editing(c, params.PathParams, func(f file) (protocol.FileInfo, error) {
			options := guest.WriteOptions{IfHash: params.IfHash, IfAbsent: params.IfAbsent}
			return f.guest.WriteWith(c.ctx, f.path, data, options)
		})
	}),
	concurrent(protocol.FSMkdir, func(c *call, params protocol.PathParams) (protocol.Empty, error) {
		return onFile(c, params, func(f file) (protocol.Empty, error) { return protocol.Empty{}, f.guest.Mkdir(c.ctx, f.path) })
	}),
	concurrent(protocol.FSRename, func(c *call, params protocol.RenameParams) (protocol.Empty, error) {
		return editing(c, params.PathParams, func(f file) (protocol.Empty, error) {
			return protocol.Empty{}, f.rename(c, f.lease.Path(params.To), params.Overwrite)
		})
	}),
	concurrent(protocol.FSRemove, func(c *call, params protocol.RemovePathParams) (protocol.Empty, error) {
		return editing(c, params.PathParams, func(f file) (protocol.Empty, error) {
			return protocol.Empty{}, f.remove(c, params.Recursive)
		})
	}),
	concurrent(protocol.FSCopy, func(c *call, params protocol.CopyParams) (protocol.CopyResult, error) {
		return leased(c, params.Sandbox, params, (*session.Lease).Copy)
	}),
}

// file is an absolute path in a running sandbox.
type file struct {
	lease *session.Lease
	guest *guest.Client
	path  string
}

func onFile[R any](c *call, params protocol.PathParams, act func(file) (R, error)) (R, error) {
	return leased(c, params.Sandbox, params.Path, func(l *session.Lease, ctx context.Context, name string) (none R, err error) {
		client, err := l.Guest(ctx)
		if err != nil {
			return none, err
		}
		return act(file{l, client, l.Path(name)})
	})
}

// editing is onFile for a change.
func editing[R any](c *call, params protocol.PathParams, act func(file) (R, error)) (R, error) {
	return onFile(c, params, func(f file) (R, error) {
		defer f.lease.Edited()
		return act(f)
	})
}

// remove refuses what an empty or mistaken path would otherwise wipe.
func (f file) remove(c *call, recursive bool) error {
	if backends.Within(f.lease.Path(""), path.Clean(f.path)) {
		return protocol.Errorf(protocol.KindRefused, "refusing to remove %s: it is, or holds, the whole workspace", f.path)
	}
	if err := f.lease.BeforeOverwrite(c.ctx, f.guest, "remove", f.path); err != nil {
		return err
	}
	return f.guest.Remove(c.ctx, f.path, recursive)
}

func (f file) rename(c *call, to string, overwrite bool) error {
	if overwrite {
		if err := f.lease.BeforeOverwrite(c.ctx, f.guest, "rename to", to); err != nil {
			return err
		}
	}
	return f.guest.Rename(c.ctx, f.path, to, overwrite)
}
