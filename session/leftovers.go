package session

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

// knows takes what backends.Known.Has takes. A record that cannot be read still accounts for its sandbox.
func (r *Registry) knows(key string) bool {
	return r.store.Has(key) || slices.ContainsFunc(r.all(), func(s *Sandbox) bool {
		record := s.snapshot()
		return key == record.ID || key == record.Cache || key == record.ImageID
	})
}

// sweep clears up what this state directory has made and no record accounts for.
func (p *pruner) sweep(ctx context.Context) {
	r := p.registry
	var found []backends.Leftover
	for _, s := range r.all() {
		if record := s.snapshot(); len(record.Leftovers) > 0 && len(s.turn) == 0 {
			found = append(found, backends.Leftover{What: "an old instance of " + record.Name, Remove: func(ctx context.Context) error {
				if err := s.take(ctx); err != nil {
					return err
				}
				defer s.release()
				return s.discardLeftovers(ctx)
			}})
		}
	}
	for _, backend := range r.config.Backends {
		known := backends.Known{Has: r.knows}
		for _, s := range r.all() {
			if s.backend == backend {
				known.Specs = append(known.Specs, s.snapshot().Spec)
			}
		}
		looking, cancel := context.WithTimeout(ctx, checkTimeout)
		more, err := backend.Leftovers(looking, r.onHost(p.caller), known)
		if cancel(); err != nil {
			p.caller.warn("could not look for all leftovers: " + err.Error())
		}
		// One without a key may be what a record that cannot be read has.
		found = append(found, slices.DeleteFunc(more, func(left backends.Leftover) bool { return left.Key == "" && r.incomplete })...)
	}
	for _, left := range append(found, r.strayFiles()...) {
		// A sandbox that has been made meanwhile may have taken it up.
		if ctx.Err() != nil || left.Key != "" && r.knows(left.Key) {
			continue
		}
		d := &due{Pruned: protocol.Pruned{Kind: protocol.PrunedLeftover, Name: left.What, Reason: "no sandbox has it"}, remove: func() error { return left.Remove(ctx) }}
		if left.Precious && !p.Force {
			d.keptFor = "it may hold work; --force deletes it"
		}
		p.settle(d)
	}
}

func (r *Registry) strayFiles() (found []backends.Leftover) {
	add := func(path string, left backends.Leftover) {
		left.What, left.Remove = left.What+" "+path, func(context.Context) error { return backends.RemoveTree(path) }
		found = append(found, left)
	}
	for _, dir := range []string{string(r.store), r.worktrees()} {
		entries, _ := os.ReadDir(dir) // there may be none
		for _, entry := range entries {
			if id := entry.Name()[strings.LastIndex(entry.Name(), "-")+1:]; !r.knows(id) {
				add(filepath.Join(dir, entry.Name()), backends.Leftover{What: "the files in", Key: id, Precious: true})
			}
		}
	}
	if r.incomplete {
		return found
	}
	var used []string
	for _, s := range r.all() {
		used = append(used, s.snapshot().Spec.Guest)
	}
	for _, path := range r.config.Guests.Unused(used) {
		add(path, backends.Leftover{What: "the old guest program"})
	}
	return found
}
