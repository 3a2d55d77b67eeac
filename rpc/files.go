package rpc

import (
	"bytes"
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
		return onFile(c, params, func(f file) (protocol.DirListing, error) { return f.sandbox.List(c.ctx, f.guest, f.path) })
	}),
	concurrent(protocol.FSRead, func(c *call, params protocol.ReadParams) (protocol.ReadResult, error) {
		if params.Offset < 0 || params.Length < 0 {
			return protocol.ReadResult{}, protocol.Errorf(protocol.KindInvalidParams, "offset and length cannot be negative")
		}
		if params.Length == 0 || params.Length > maxRead {
			params.Length = maxRead
		}
		return onFile(c, params.PathParams, func(f file) (protocol.ReadResult, error) {
			if params.Base {
				return f.sandbox.ReadBase(c.ctx, c.as(), params)
			}
			return f.guest.ReadHashed(c.ctx, f.path, params.Offset, params.Length)
		})
	}),
	concurrent(protocol.FSWrite, func(c *call, params protocol.WriteParams) (protocol.FileInfo, error) {
		if params.IfHash != "" && params.IfAbsent {
			return protocol.FileInfo{}, protocol.Errorf(protocol.KindInvalidParams, "a write can have ifHash or ifAbsent, not both")
		}
		return editing(c, params.PathParams, func(f file) (protocol.FileInfo, error) {
			return f.guest.WriteWith(c.ctx, f.path, bytes.NewReader(params.Data), guest.WriteOptions{IfHash: params.IfHash, IfAbsent: params.IfAbsent})
		})
	}),
	concurrent(protocol.FSMkdir, func(c *call, params protocol.PathParams) (protocol.Empty, error) {
		return onFile(c, params, func(f file) (protocol.Empty, error) { return protocol.Empty{}, f.guest.Mkdir(c.ctx, f.path) })
	}),
	concurrent(protocol.FSRename, func(c *call, params protocol.RenameParams) (protocol.Empty, error) {
		return editing(c, params.PathParams, func(f file) (protocol.Empty, error) {
			return protocol.Empty{}, f.guest.Rename(c.ctx, f.path, f.sandbox.Path(params.To), params.Overwrite)
		})
	}),
	concurrent(protocol.FSRemove, func(c *call, params protocol.RemovePathParams) (protocol.Empty, error) {
		return editing(c, params.PathParams, func(f file) (protocol.Empty, error) {
			return protocol.Empty{}, f.remove(c, params.Recursive)
		})
	}),
	concurrent(protocol.FSCopy, func(c *call, params protocol.CopyParams) (protocol.CopyResult, error) {
		s, err := c.sandbox(params.Sandbox)
		if err != nil {
			return protocol.CopyResult{}, err
		}
		defer s.Edited()
		return s.Copy(c.ctx, c.as(), params)
	}),
}

// file is an absolute path in a running sandbox.
type file struct {
	sandbox *session.Sandbox
	guest   *guest.Client
	path    string
}

func onFile[R any](c *call, params protocol.PathParams, act func(file) (R, error)) (R, error) {
	var none R
	s, err := c.sandbox(params.Sandbox)
	if err != nil {
		return none, err
	}
	client, err := s.Guest(c.ctx)
	if err != nil {
		return none, err
	}
	return act(file{s, client, s.Path(params.Path)})
}

// editing is onFile for a change.
func editing[R any](c *call, params protocol.PathParams, act func(file) (R, error)) (R, error) {
	return onFile(c, params, func(f file) (R, error) {
		defer f.sandbox.Edited()
		return act(f)
	})
}

// remove refuses what an empty or mistaken path would otherwise wipe.
func (f file) remove(c *call, recursive bool) error {
	if backends.Within(f.sandbox.Path(""), path.Clean(f.path)) {
		return protocol.Errorf(protocol.KindRefused, "refusing to remove %s: it is, or holds, the whole workspace", f.path)
	}
	return f.guest.Remove(c.ctx, f.path, recursive)
}
