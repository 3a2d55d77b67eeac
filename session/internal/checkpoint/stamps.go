package checkpoint

import (
	"bytes"
	"encoding/gob"
	"os"
	"path/filepath"

	"github.com/berth/berth/session/internal/store"
)

// stampCache spares a checkpoint the reading of files that have not changed since the last. It can be lost at any time.
type stampCache struct {
	Format int
	// Tree is that of the checkpoint which it belongs to.
	Tree string
	// Nodes has that checkpoint's delta, and the original files that git's index did not vouch for.
	Nodes map[string]node
}

const stampsFile = "stamps.gob"

func (k *look) stampCache(id string, d delta) stampCache {
	cache := stampCache{Format: store.Format, Tree: id, Nodes: make(map[string]node, len(d))}
	for _, key := range k.unusual {
		if n := k.now[key]; n.Kind == original && !n.Recent {
			cache.Nodes[key] = n
		}
	}
	for key, n := range d {
		cache.Nodes[key] = n
	}
	return cache
}

func (c stampCache) delta(base tree) delta {
	d := delta{}
	for key, n := range c.Nodes {
		if !n.same(base[key]) {
			d[key] = n
		}
	}
	return d
}

func (h *History) readStamps() (cache stampCache) {
	if !h.readGob(stampsFile, &cache) || cache.Format != store.Format {
		return stampCache{}
	}
	return cache
}

func (h *History) writeStamps(cache stampCache) error { return h.writeGob(stampsFile, cache) }

// readGob reads a file in the sandbox's own directory. These are not JSON, because they hold names that need not be UTF-8.
func (h *History) readGob(name string, v any) bool {
	data, err := os.ReadFile(filepath.Join(h.record.Dir, name))
	return err == nil && gob.NewDecoder(bytes.NewReader(data)).Decode(v) == nil
}

// writeGob does not wait for the disk, since a file that is lost only makes a checkpoint hold more.
func (h *History) writeGob(name string, v any) error {
	var data bytes.Buffer
	if err := gob.NewEncoder(&data).Encode(v); err != nil {
		return err
	}
	name = filepath.Join(h.record.Dir, name)
	if err := os.WriteFile(name+".new", data.Bytes(), 0o600); err != nil {
		return err
	}
	// Renaming over a file would make ext4 write the new one out at once.
	_ = os.Remove(name)
	return os.Rename(name+".new", name)
}
