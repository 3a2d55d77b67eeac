package session

import (
	"context"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/rpc/protocol"
)

// Path makes a path inside the sandbox absolute: "~" is the home, and what is
// relative starts at the workspace. A final "/" or "/." is kept.
func (s *Sandbox) Path(name string) string {
	switch {
	case path.IsAbs(name):
		return name
	case name == "~" || strings.HasPrefix(name, "~/"):
		return guest.Home + name[1:]
	case name == "":
		return s.snapshot().Workspace
	default:
		return s.snapshot().Workspace + "/" + name
	}
}

// Copy copies a file or a tree between the host and the sandbox.
func (s *Sandbox) Copy(ctx context.Context, caller Caller, params protocol.CopyParams) (protocol.CopyResult, error) {
	in := params.Direction == protocol.CopyIn
	if !in && params.Direction != protocol.CopyOut {
		return protocol.CopyResult{}, errChoice("direction", params.Direction, []protocol.CopyDirection{protocol.CopyIn, protocol.CopyOut})
	}
	inside, outside := s.Path(params.Path), params.HostPath
	if !filepath.IsAbs(outside) {
		outside = caller.dir + "/" + outside
	}
	place, err := s.registry.reachHostPath(outside, in)
	if err != nil {
		return protocol.CopyResult{}, err
	}
	defer place.Root.Close()
	client, err := s.Guest(ctx)
	if err != nil {
		return protocol.CopyResult{}, err
	}
	if in {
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

// openHostFile opens a file that the user has named, and follows no link that a sandbox could have planted to lead out.
func (r *Registry) openHostFile(name string) (*os.File, error) {
	place, err := r.reachHostPath(name, true)
	if err != nil {
		return nil, err
	}
	defer place.Root.Close()
	const flags = os.O_RDONLY | syscall.O_NONBLOCK
	file, err := place.Root.OpenFile(place.Path, flags, 0)
	// The user's own link may lead anywhere.
	if target, links, traceErr := backends.Trace(name); err != nil && traceErr == nil && !slices.ContainsFunc(links, func(link backends.Link) bool {
		return backends.WithinAny(link.Path, r.writableBySandboxes())
	}) {
		return os.OpenFile(target, flags|syscall.O_NOFOLLOW, 0)
	}
	return file, err
}

// reachHostPath confines a path that enters a directory which a sandbox can
// write to that directory, so that a link planted there leads nowhere else.
func (r *Registry) reachHostPath(name string, source bool) (archive.Place, error) {
	writable := r.writableBySandboxes()
	parts := strings.Split(name, "/")
	for i := range parts {
		dir, rest := whereItLeads("/"+path.Join(parts[:i+1]...)), path.Join(parts[i+1:]...)
		if rest == "" || !filepath.IsLocal(rest) {
			continue
		}
		for _, top := range writable {
			if backends.Within(dir, top) {
				root, err := os.OpenRoot(top)
				rest = path.Join(".", strings.TrimPrefix(dir, top), rest)
				if strings.HasSuffix(name, "/") || strings.HasSuffix(name, "/.") {
					rest += "/"
				}
				return archive.Place{Root: root, Path: rest}, err
			}
		}
	}
	if source {
		return archive.Source(name)
	}
	return archive.Destination(name)
}
