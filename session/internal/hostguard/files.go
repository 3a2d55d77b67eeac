package hostguard

import (
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest/archive"
)

// OpenFile opens a file that the user has named, and follows no link that a sandbox could have planted to lead out.
func (g Guard) OpenFile(name string) (*os.File, error) {
	place, err := g.Confine(name, true)
	if err != nil {
		return nil, err
	}
	defer place.Root.Close()
	const flags = os.O_RDONLY | syscall.O_NONBLOCK
	file, err := place.Root.OpenFile(place.Path, flags, 0)
	// The user's own link may lead anywhere.
	planted := func(link backends.Link) bool { return backends.WithinAny(link.Path, g.Writable()) }
	if target, links, traceErr := backends.Trace(name); err != nil && traceErr == nil && !slices.ContainsFunc(links, planted) {
		return os.OpenFile(target, flags|syscall.O_NOFOLLOW, 0)
	}
	return file, err
}

// Confine prepares a host path to be read, if it is the source, or written. A path that enters a directory which
// a sandbox can write is confined to that directory, so that a link planted there leads nowhere else.
func (g Guard) Confine(name string, source bool) (archive.Place, error) {
	writable := g.Writable()
	parts := strings.Split(name, "/")
	for i := range parts {
		dir, rest := RealPath("/"+path.Join(parts[:i+1]...)), path.Join(parts[i+1:]...)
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
