package checkpoint

import (
	"context"
	"os"
	"slices"

	"github.com/berth/berth/backends"
)

// Leftovers finds the histories of sandboxes that have no record.
func (h *Host) Leftovers(caller backends.Caller, known func(id string) bool) (found []backends.Leftover) {
	dirs, _ := os.ReadDir(h.Dir) // there may be none
	for _, dir := range dirs {
		s := h.store(dir.Name())
		ids, _ := s.sandboxes() // what cannot be listed stays
		for _, id := range slices.DeleteFunc(ids, known) {
			found = append(found, backends.Leftover{
				What: "the checkpoints in " + s.listFile(id), Key: id, Precious: true,
				Remove: func(ctx context.Context) error { return h.forget(ctx, s, id, caller) },
			})
		}
	}
	return found
}

// forget deletes a sandbox's history. It needs no room on the disk, unless other sandboxes share the store.
func (h *Host) forget(ctx context.Context, s *projectStore, id string, caller backends.Caller) error {
	if _, err := os.Stat(s.Dir); err != nil {
		return nil //nolint:nilerr // the project has no checkpoint
	}
	s.listsMu.Lock()
	err := s.removeList(id)
	s.listsMu.Unlock()
	if err != nil {
		return err
	}
	if ids, _ := s.sandboxes(); len(ids) > 0 || s.collecting.Held() || s.collect(ctx, caller, 0) != nil {
		h.collectSoon(s, caller)
	}
	return nil
}
