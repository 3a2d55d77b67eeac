package session

import (
	"cmp"
	"context"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
)

const (
	// maxDescribed bounds the overlaps in a sandbox's description, and maxAnnounced those that are told at once.
	maxDescribed, maxAnnounced = 20, 200
	// tallyLife, for each sandbox of the project, is how long a tally is trusted with no word of an edit.
	tallyLife = time.Second
	// A listing waits up to listPatience for the recounts of up to fewSandboxes. With more it shows the last.
	fewSandboxes                 = 10
	listPatience, statusPatience = 700 * time.Millisecond, 3 * time.Second
)

func (r *Registry) liveIn(project string) []*Sandbox {
	return slices.DeleteFunc(r.all(), func(s *Sandbox) bool {
		record := s.snapshot()
		return record.Project != project || record.Phase != store.Live || s.isPurged()
	})
}

// recountOthers starts the recounts that are due in a project, but for one sandbox, and returns what is closed at their end.
func (r *Registry) recountOthers(project string, except *Sandbox) <-chan struct{} {
	all := r.liveIn(project)
	few := len(all) <= fewSandboxes
	due := slices.DeleteFunc(slices.Clone(all), func(s *Sandbox) bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		if time.Since(s.tally.countedAt) > time.Duration(len(all))*tallyLife {
			s.tally.stale.Store(true)
		}
		// Only the user's tree can have changed, which is worth a look where that is cheap.
		settled := s.link == nil || !s.tally.stale.Load()
		return s == except || settled && s.tally.touched != nil && (!few || len(s.tally.touched) == 0)
	})
	ended := make(chan struct{})
	r.workers.Go(func() {
		defer close(ended)
		size := 1
		if few {
			size = fewSandboxes
		}
		for group := range slices.Chunk(due, size) {
			var recounts []<-chan struct{}
			for _, s := range group {
				recounts = append(recounts, s.recount())
			}
			await(r.ctx, statusPatience, recounts...)
		}
		r.reviseOverlaps(project)
	})
	return ended
}

// recountFor prepares a listing of the caller's project, or of all.
func (r *Registry) recountFor(ctx context.Context, caller Caller, all bool) {
	projects := map[string]bool{caller.Project(): true}
	for _, s := range r.all() {
		if all {
			projects[s.snapshot().Project] = true
		}
	}
	var recounts []<-chan struct{}
	for project := range projects {
		if len(r.liveIn(project)) <= fewSandboxes {
			recounts = append(recounts, r.recountOthers(project, nil))
		} else {
			r.sweep(project)
		}
	}
	await(ctx, listPatience, recounts...)
}

// sweep recounts a project in the background. Listings in quick succession share one, so that their recounts do not pile up.
func (r *Registry) sweep(project string) {
	if _, underWay := r.sweeping.LoadOrStore(project, true); !underWay {
		r.workers.Go(func() {
			defer r.sweeping.Delete(project)
			<-r.recountOthers(project, nil)
		})
	}
}

// await waits for all of some work, but not for ever.
func await(ctx context.Context, patience time.Duration, all ...<-chan struct{}) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for _, done := range all {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
}

// reviseOverlaps works a project's overlaps out from the tallies, and tells observers what is new.
func (r *Registry) reviseOverlaps(project string) {
	r.overlapping.Lock()
	defer r.overlapping.Unlock()
	all := r.liveIn(project)
	overlaps := map[*Sandbox][]protocol.Overlap{}
	touchers := map[string][]*Sandbox{}
	for _, s := range all {
		for name := range s.touched() {
			touchers[name] = append(touchers[name], s)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(touchers)) {
		if overlap, ok := overlapAt(name, touchers[name]); ok {
			for _, s := range touchers[name] {
				overlaps[s] = append(overlaps[s], overlap)
			}
		}
	}
	told := map[string]bool{}
	var changed []*Sandbox
	for _, s := range all {
		s.mu.Lock()
		old := s.tally.overlaps
		s.tally.overlaps = overlaps[s]
		s.mu.Unlock()
		if reflect.DeepEqual(old, overlaps[s]) {
			continue
		}
		changed = append(changed, s)
		for _, overlap := range overlaps[s] {
			i, known := slices.BinarySearchFunc(old, overlap, func(a, b protocol.Overlap) int { return cmp.Compare(a.Path, b.Path) })
			if (!known || overlap.UserTree && !old[i].UserTree) && !told[overlap.Path] && len(told) < maxAnnounced {
				told[overlap.Path] = true
				r.observers.publish(project, Event{Overlap: &overlap})
			}
		}
	}
	for _, s := range changed {
		s.announce(true)
	}
}

// overlapAt reports false if the file has changed in one place only. A shared directory is one place
// for all that share it, and a file that is the same there and in a sandbox has changed there.
func overlapAt(name string, touchers []*Sandbox) (protocol.Overlap, bool) {
	overlap, places := protocol.Overlap{Path: name}, map[string]bool{}
	// Another sandbox knows better whether its user's tree has changed since its own base.
	judged := map[string]bool{}
	for _, s := range touchers {
		record, touch := s.snapshot(), s.touched()[name]
		if overlap.Sandboxes = append(overlap.Sandboxes, record.Name); record.Checkout == protocol.CheckoutShared {
			continue
		}
		if judged[record.Tree] = true; touch.Same || touch.Contested() {
			places[record.Tree] = true
		}
		if overlap.UserTree = overlap.UserTree || touch.Contested(); !touch.Same {
			places[record.ID] = true
		}
	}
	for _, s := range touchers {
		if record := s.snapshot(); record.Checkout == protocol.CheckoutShared && !judged[record.Tree] {
			places[record.Tree] = true
		}
	}
	slices.Sort(overlap.Sandboxes)
	return overlap, len(places) > 1
}
