package session

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
	"github.com/berth/berth/session/internal/image"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/worktrees"
)

// List describes sandboxes without waiting for any operation on them.
func (r *Registry) List(ctx context.Context, caller Caller, params protocol.ListParams) []protocol.Sandbox {
	chosen := slices.DeleteFunc(r.All(), func(s *Sandbox) bool { return !params.All && s.Record().Project != caller.Project() })
	for _, err := range r.Unreadable() {
		caller.Warn(err.Error() + "; it is left out, and `berth doctor` says what to do")
	}
	brief, cancel := context.WithTimeout(ctx, AdoptionTimeout)
	defer cancel()
	if !params.Removed {
		var inspected sync.WaitGroup
		inspected.Go(func() { r.inspect(brief, caller, chosen) })
		var projects []string
		for _, s := range chosen {
			projects = config.Union(projects, []string{s.Record().Project})
		}
		r.monitors.RefreshForListing(brief, projects)
		inspected.Wait()
	}
	listed := []protocol.Sandbox{}
	for _, s := range chosen {
		if info := s.Describe(brief); (info.State == protocol.StateRemoved) == params.Removed && !s.record.Deleted() {
			listed = append(listed, info)
		}
	}
	if params.Size {
		r.measureSizes(ctx, caller, listed)
	}
	return listed
}

// Inspect is Describe after a look at what may have changed outside berth.
func (s *Sandbox) Inspect(ctx context.Context, caller Caller) protocol.Sandbox {
	s.registry.inspect(ctx, caller, []*Sandbox{s})
	s.monitor.RefreshIfDirty(ctx)
	return s.Describe(ctx)
}

// inspect looks for drift and for what has been deleted, and does not wait long for an engine.
func (r *Registry) inspect(ctx context.Context, caller Caller, sandboxes []*Sandbox) {
	ctx, cancel := context.WithTimeout(ctx, image.LookupTimeout)
	defer cancel()
	began, configOfTree := time.Now(), map[string]func() (*settings.Files, error){}
	var checks sync.WaitGroup
	for _, s := range sandboxes {
		record := s.Record()
		if record.Phase != store.Live {
			continue
		}
		if configOfTree[record.Tree] == nil {
			configOfTree[record.Tree] = sync.OnceValues(func() (*settings.Files, error) { return r.Settings.Read(caller.InTreeOf(record)) })
		}
		files, err := configOfTree[record.Tree]()
		measure := s.measureDrift(files, err, began)
		checks.Go(func() {
			measure(ctx)
			s.lookForLoss(ctx)
			s.monitor.NoticeMerge(ctx)
		})
	}
	checks.Wait()
}

// measureSizes gives each sandbox the size of its files, on the host and with its backend.
func (r *Registry) measureSizes(ctx context.Context, caller Caller, listed []protocol.Sandbox) {
	specs := map[backends.Backend][]backends.Spec{}
	for i, info := range listed {
		s := r.ByID(info.ID)
		if s == nil {
			continue
		}
		record := s.Record()
		if record.Spec.Placement != nil {
			specs[s.Backend] = append(specs[s.Backend], record.Spec)
		}
		listed[i].Size = backends.TreeSize(ctx, s.record.Dir)
		if record.HasWorktree() {
			listed[i].Size += backends.TreeSize(ctx, record.HostPath) + backends.TreeSize(ctx, worktrees.Aside(record.HostPath, record.ID))
		}
	}
	for backend, specs := range specs {
		sizes, err := backend.Sizes(ctx, specs)
		if err != nil {
			caller.Warn("some sizes are too small: " + err.Error())
		}
		for i, info := range listed {
			listed[i].Size += sizes[info.ID]
		}
	}
}
