package microvm

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/internal/onhost"
)

// recentlyWanted keeps a prune from taking files that a create has just made, and has not yet recorded.
const recentlyWanted = time.Hour

// Leftovers implements backends.Backend.
func (b *Backend) Leftovers(ctx context.Context, caller backends.Caller, known backends.Known) ([]backends.Leftover, error) {
	found, err := b.store.Leftovers(ctx, caller, known)
	var used []string
	for _, spec := range known.Specs {
		if p, err := readPlacement(spec.Placement); err == nil {
			if used = append(used, b.bootFiles(p.Machine.Kernel, spec.Guest)); p.Image != nil {
				used = append(used, b.imageDir(p.Image.ID))
			}
		}
	}
	for _, kind := range []string{"boot", "images"} {
		entries, _ := os.ReadDir(filepath.Join(b.dir, kind)) // there may be none
		for _, entry := range entries {
			dir := filepath.Join(b.dir, kind, entry.Name())
			if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > recentlyWanted && !slices.Contains(used, dir) {
				found = append(found, backends.Leftover{What: "the microvm's files in " + dir, Remove: func(context.Context) error { return removeScratch(dir) }})
			}
		}
	}
	return found, err
}

// removeScratch ends the machine that an earlier host may have left at work in a directory, and deletes that.
func removeScratch(dir string) error {
	return cmp.Or(onhost.Instance(dir).Stop(0), os.RemoveAll(dir))
}
