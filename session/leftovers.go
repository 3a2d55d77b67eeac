package session

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkpoint"
)

const leftoversTimeout = 10 * time.Second

// knows reports whether a record accounts for the id of a sandbox or an image, or the name of a shared volume.
// A record that cannot be read still accounts for its sandbox.
func (r *Registry) knows(key string) bool {
	return r.store.Has(key) || slices.ContainsFunc(r.All(), func(s *Sandbox) bool {
		record := s.Record()
		hasVolume := slices.ContainsFunc(record.Spec.Volumes, func(v backends.Volume) bool { return v.Shared && v.Name == key })
		return key == record.ID || hasVolume || key == record.ImageID
	})
}

// removeLeftovers clears up what this state directory has made and no record accounts for.
func (p *PrunePass) removeLeftovers(ctx context.Context) {
	r := p.registry
	var found []backends.Leftover
	for _, s := range r.All() {
		if record := s.Record(); len(record.Leftovers) > 0 && !s.opLock.Held() {
			found = append(found, backends.Leftover{What: "an old instance of " + record.Name, Remove: func(ctx context.Context) error {
				l, err := s.lock(ctx, p.caller)
				if err != nil {
					return err
				}
				defer l.unlock(ctx)
				return l.discardLeftovers(ctx)
			}})
		}
	}
	for _, backend := range r.Backends {
		known := backends.Known{Has: r.knows}
		for _, s := range r.All() {
			if s.Backend == backend {
				known.Specs = append(known.Specs, s.Record().Spec)
			}
		}
		looking, cancel := context.WithTimeout(ctx, leftoversTimeout)
		more, err := backend.Leftovers(looking, r.Guard.Host(p.caller), known)
		cancel()
		if err != nil {
			p.caller.Warn("could not look for all leftovers: " + err.Error())
		}
		// A leftover without a key may belong to a sandbox whose record cannot be read.
		found = append(found, slices.DeleteFunc(more, func(left backends.Leftover) bool { return left.Key == "" && r.lostRecords })...)
	}
	for _, left := range slices.Concat(found, r.strayFiles(), r.checkpoints.Leftovers(r.Guard.Host(p.caller), r.knows)) {
		// A sandbox that has been made meanwhile may have taken it up.
		if ctx.Err() != nil || left.Key != "" && r.knows(left.Key) {
			continue
		}
		item := protocol.Pruned{Kind: protocol.PrunedLeftover, Name: left.What, Reason: "no sandbox has it"}
		if left.Precious && !p.Force {
			p.keep(item, "it may hold work; --force deletes it")
		} else {
			p.Remove(&item, func() error { return left.Remove(ctx) })
		}
	}
}

// thinCheckpoints brings each project's within the bound that its config has now.
func (p *PrunePass) thinCheckpoints(ctx context.Context) {
	r, done := p.registry, map[string]bool{}
	for _, s := range r.All() {
		record := s.Record()
		if p.DryRun || p.Rules(record) == nil || done[checkpoint.StoreName(record)] {
			continue
		}
		done[checkpoint.StoreName(record)] = true
		if maxSize := r.maxCheckpointSize(p.caller, record); maxSize > 0 {
			if err := s.History.Thin(ctx, r.Guard.Host(p.caller), maxSize); err != nil {
				p.caller.Warn("could not thin the checkpoints of " + record.Project + ": " + err.Error())
			}
		}
	}
}

func (r *Registry) strayFiles() (found []backends.Leftover) {
	add := func(path string, left backends.Leftover) {
		left.What, left.Remove = left.What+" "+path, func(context.Context) error { return backends.RemoveTree(path) }
		found = append(found, left)
	}
	for _, dir := range []string{string(r.store), r.worktrees().Legacy()} {
		entries, _ := os.ReadDir(dir) // there may be none
		for _, entry := range entries {
			if id := entry.Name()[strings.LastIndex(entry.Name(), "-")+1:]; !r.knows(id) {
				add(filepath.Join(dir, entry.Name()), backends.Leftover{What: "the files in", Key: id, Precious: true})
			}
		}
	}
	made := r.worktrees().Made()
	for _, dir := range slices.Sorted(maps.Keys(made)) {
		if id := made[dir]; !r.knows(id) {
			found = append(found, backends.Leftover{What: "the files in " + dir, Key: id, Precious: true, Remove: func(context.Context) error {
				if err := backends.RemoveTree(dir); err != nil {
					return err
				}
				return r.worktrees().Forget(id)
			}})
		}
	}
	if r.lostRecords {
		return found
	}
	var used []string
	for _, s := range r.All() {
		used = append(used, s.Record().Spec.Guest)
	}
	for _, path := range r.Guests.Unused(used) {
		add(path, backends.Leftover{What: "the old guest program"})
	}
	return found
}
