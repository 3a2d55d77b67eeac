package session

import (
	"context"
	"iter"
	"os"
	"path"
	"path/filepath"

	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/monitor"
	"github.com/berth/berth/session/internal/store"
)

// Edited tells the sandbox that its files may have been changed.
func (l *Lease) Edited() { l.Sandbox.monitor.Edited() }

// List lists a directory, given by its absolute path.
func (l *Lease) List(ctx context.Context, dir string) (protocol.DirListing, error) {
	client, err := l.Guest(ctx)
	if err != nil {
		return protocol.DirListing{}, err
	}
	return l.Sandbox.monitor.List(ctx, client, dir)
}

// Copy copies a file or a tree between the host and the sandbox.
func (l *Lease) Copy(ctx context.Context, params protocol.CopyParams) (none protocol.CopyResult, err error) {
	in := params.Direction == protocol.CopyIn
	if !in && params.Direction != protocol.CopyOut {
		return none, config.ErrChoice("direction", params.Direction, []protocol.CopyDirection{protocol.CopyIn, protocol.CopyOut})
	}
	inside, outside := l.Path(params.Path), params.HostPath
	if !filepath.IsAbs(outside) {
		outside = l.Caller.Dir + "/" + outside
	}
	place, err := l.Sandbox.registry.Guard.Confine(outside, in)
	if err != nil {
		return none, err
	}
	defer place.Root.Close()
	client, err := l.Guest(ctx)
	if err != nil {
		return none, err
	}
	defer l.Edited()
	if in {
		replaced := inside
		if info, err := client.Stat(ctx, inside+"/"); err == nil && info.Type == protocol.FileDirectory {
			replaced = path.Join(inside, copyName(outside))
		}
		if err := l.BeforeOverwrite(ctx, client, "copy to", replaced); err != nil {
			return none, err
		}
		return client.CopyIn(ctx, place, inside, copyName(outside))
	}
	place.Host = &archive.HostRules{Umask: 0o022}
	if params.Umask != nil {
		place.Host.Umask = os.FileMode(*params.Umask).Perm()
	}
	return client.CopyOut(ctx, inside, place, copyName(inside))
}

// copyName is the name that a source takes in a destination directory.
func copyName(source string) string {
	if name := path.Base(source); name != ".." && name != "/" {
		return name
	}
	return "."
}

// Watch returns once the sandbox's workspace is watched, with a sequence number and the edits after it, as Monitor.Watch describes.
// Files on the host are watched without the sandbox. For files inside it is started, and leased until the edits end.
func (s *Sandbox) Watch(ctx context.Context, caller Caller, since int64) (int64, iter.Seq[monitor.Edits], error) {
	l, record := s.Acquire(ctx, caller, "a client that watches its edits"), s.Record()
	if record.FilesOnHost() {
		defer l.Release()
	}
	if !record.FilesOnHost() || record.Phase != store.Live {
		if _, err := l.Guest(ctx); err != nil {
			l.Release()
			return 0, nil, err
		}
	}
	return s.monitor.Watch(ctx, since, l.Release)
}
