package native

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/backends"
)

// Sizes implements backends.Backend.
func (b *Backend) Sizes(ctx context.Context, specs []backends.Spec) (map[string]int64, error) {
	sizes := map[string]int64{}
	for _, spec := range specs {
		sizes[spec.ID] = backends.TreeSize(ctx, filepath.Join(b.dir, spec.ID))
	}
	return sizes, ctx.Err()
}

// Leftovers implements backends.Backend.
func (b *Backend) Leftovers(_ context.Context, _ backends.Caller, known backends.Known) (found []backends.Leftover, err error) {
	entries, err := os.ReadDir(b.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		dir := filepath.Join(b.dir, entry.Name())
		name, shared := strings.CutPrefix(entry.Name(), sharedPrefix)
		if !entry.IsDir() || known.Has(name) {
			continue
		}
		if shared {
			found = append(found, backends.Leftover{What: "the cache " + dir, Key: name, Remove: func(context.Context) error { return backends.RemoveTree(dir) }})
			continue
		}
		instances, _ := fs.Glob(os.DirFS(dir), "instance-*") // the pattern is well formed
		for _, in := range instances {
			in := instance(filepath.Join(dir, in))
			found = append(found, backends.Leftover{What: "the instance " + string(in), Key: name, Remove: func(context.Context) error { return in.discard() }})
		}
		found = append(found, backends.Leftover{What: "the volumes in " + dir, Key: name, Precious: true, Remove: func(ctx context.Context) error {
			return b.Purge(ctx, backends.Spec{ID: name})
		}})
	}
	return found, err
}
