package monitor

import (
	"cmp"
	"context"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/events"
	"github.com/berth/berth/session/internal/store"
)

const (
	// maxAnnounced bounds the overlaps that are announced at once.
	maxAnnounced = 200
	// An index is trusted without word of an edit for indexLife times the number of the project's sandboxes.
	indexLife = time.Second
	// In a project of up to fewSandboxes, a listing waits up to ListTimeout for fresh indexes. In a larger one it shows the last.
	fewSandboxes = 10
	// ListTimeout is short enough for a person not to mind.
	ListTimeout   = 700 * time.Millisecond
	statusTimeout = 3 * time.Second
)

func (h *Host) liveIn(project string) []*Monitor {
	h.mu.Lock()
	all := slices.Clone(h.monitors)
	h.mu.Unlock()
	return slices.DeleteFunc(all, func(m *Monitor) bool {
		record := m.record.Get()
		return record.Project != project || record.Phase != store.Live
	})
}

// needsIndexing reports whether a pass could change the sandbox's index, in a project of that many sandboxes.
func (m *Monitor) needsIndexing(sandboxes int) bool {
	running := m.guest() != nil
	m.index.mu.Lock()
	defer m.index.mu.Unlock()
	if time.Since(m.index.updatedAt) > time.Duration(sandboxes)*indexLife {
		m.index.dirty.Store(true)
	}
	// If the sandbox has not changed, the user's tree still may have. That is worth a look only in a small project.
	return running && m.index.dirty.Load() || m.index.files == nil || sandboxes <= fewSandboxes && len(m.index.files) > 0
}

// refreshProject asks for the passes that are due in a project's chosen sandboxes, and returns a channel that is closed at their end.
func (h *Host) refreshProject(project string, chosen func(*Monitor) bool) <-chan struct{} {
	all := h.liveIn(project)
	due := slices.DeleteFunc(slices.Clone(all), func(m *Monitor) bool { return !m.needsIndexing(len(all)) || !chosen(m) })
	atOnce := fewSandboxes
	if len(all) > fewSandboxes {
		atOnce = 1
	}
	done := make(chan struct{})
	h.Workers.Go(func() {
		defer close(done)
		for group := range slices.Chunk(due, atOnce) {
			var passes []<-chan struct{}
			for _, m := range group {
				passes = append(passes, m.request(true).indexed)
			}
			async.Wait(h.Workers.Ctx, statusTimeout, passes...)
		}
		h.UpdateOverlaps(project)
	})
	return done
}

// RefreshForListing brings the overlaps of projects up to date, as far as that is quick.
func (h *Host) RefreshForListing(ctx context.Context, projects []string) {
	var refreshes []<-chan struct{}
	for _, project := range projects {
		if len(h.liveIn(project)) <= fewSandboxes {
			refreshes = append(refreshes, h.refreshProject(project, anySandbox))
		} else {
			h.refreshInBackground(project)
		}
	}
	async.Wait(ctx, ListTimeout, refreshes...)
}

func anySandbox(*Monitor) bool { return true }

// refreshInBackground is for a large project. Requests in quick succession share one refresh, so that their work does not pile up.
func (h *Host) refreshInBackground(project string) {
	if _, underWay := h.refreshing.LoadOrStore(project, true); !underWay {
		h.Workers.Go(func() {
			defer h.refreshing.Delete(project)
			<-h.refreshProject(project, anySandbox)
		})
	}
}

// refreshOthers brings the project's other sandboxes up to date, as far as they bear on the overlaps of this one.
// It is called before this one is indexed, and wait after. In a large project that waits only where an overlap may have begun.
func (m *Monitor) refreshOthers() (wait func(context.Context)) {
	project := m.record.Get().Project
	if len(m.host.liveIn(project)) <= fewSandboxes {
		done := m.host.refreshProject(project, func(other *Monitor) bool { return other != m })
		return func(ctx context.Context) { async.Wait(ctx, statusTimeout, done) }
	}
	return func(ctx context.Context) {
		defer m.host.refreshInBackground(project)
		files, deadline := m.changedFiles(), time.Now().Add(statusTimeout)
		done := m.host.refreshProject(project, func(other *Monitor) bool {
			return other != m && time.Now().Before(deadline) && other.mayHaveAdded(files)
		})
		async.Wait(ctx, time.Until(deadline), done)
	}
}

// mayHaveAdded reports whether a pass could add one of the files to the index.
func (m *Monitor) mayHaveAdded(files checkout.Touched) bool {
	indexed := m.changedFiles()
	m.index.mu.Lock()
	since := m.index.updatedAt
	m.index.mu.Unlock()
	return m.record.Checkout().MayHaveTouched(files, indexed, since)
}

// UpdateOverlaps works a project's overlaps out from the indexes, and tells observers what is new.
func (h *Host) UpdateOverlaps(project string) {
	h.overlapMu.Lock()
	defer h.overlapMu.Unlock()
	all := h.liveIn(project)
	overlaps := map[*Monitor][]protocol.Overlap{}
	changers := map[string][]*Monitor{}
	for _, m := range all {
		for name := range m.changedFiles() {
			changers[name] = append(changers[name], m)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(changers)) {
		if overlap, ok := overlapAt(name, changers[name]); ok {
			for _, m := range changers[name] {
				overlaps[m] = append(overlaps[m], overlap)
			}
		}
	}
	announced := map[string]bool{}
	var changed []*Monitor
	for _, m := range all {
		m.index.mu.Lock()
		old := m.index.overlaps
		m.index.overlaps = overlaps[m]
		m.index.mu.Unlock()
		if reflect.DeepEqual(old, overlaps[m]) {
			continue
		}
		changed = append(changed, m)
		for _, overlap := range overlaps[m] {
			i, known := slices.BinarySearchFunc(old, overlap, func(a, b protocol.Overlap) int { return cmp.Compare(a.Path, b.Path) })
			if (!known || overlap.UserTree && !old[i].UserTree) && !announced[overlap.Path] && len(announced) < maxAnnounced {
				announced[overlap.Path] = true
				h.Events.Publish(project, events.Event{Overlap: &overlap})
			}
		}
	}
	for _, m := range changed {
		m.changed()
	}
}

// overlapAt reports false if the file has changed in one place only. A shared directory is one place
// for all that share it, and a file that is the same there and in a sandbox has changed there.
func overlapAt(name string, changers []*Monitor) (protocol.Overlap, bool) {
	overlap, places := protocol.Overlap{Path: name}, map[string]bool{}
	// A sandbox with files of its own knows better than a shared one whether the user's tree has changed since its base.
	judged := map[string]bool{}
	for _, m := range changers {
		record, touch := m.record.Get(), m.changedFiles()[name]
		overlap.Sandboxes = append(overlap.Sandboxes, record.Name)
		if record.SharesUserTree() {
			continue
		}
		judged[record.Tree] = true
		overlap.UserTree = overlap.UserTree || touch.Contested()
		if touch.Same || touch.Contested() {
			places[record.Tree] = true
		}
		if !touch.Same {
			places[record.ID] = true
		}
	}
	for _, m := range changers {
		if record := m.record.Get(); record.SharesUserTree() && !judged[record.Tree] {
			places[record.Tree] = true
		}
	}
	slices.Sort(overlap.Sandboxes)
	return overlap, len(places) > 1
}
