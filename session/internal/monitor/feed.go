package monitor

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/watch"
)

// A feed remembers this many batches and changes, for a subscriber that is slow or comes back.
const (
	maxRemembered        = 1024
	maxRememberedChanges = 32_000
)

// Edits is a numbered batch of a sandbox's changes.
type Edits struct {
	Seq int64
	watch.Batch
}

// feeds holds one feed for each tree that has subscribers.
type feeds struct {
	mu sync.Mutex // guards everything in the feeds and their subscribers
	// byTree is by host directory, or by the id of a sandbox whose files are inside.
	byTree map[string]*feed
	// highest is above the numbers of every feed so far.
	highest int64
}

type feed struct {
	tree string
	// ready is closed once the tree is watched or err is set, and stop ends the watching.
	ready chan struct{}
	err   error
	stop  context.CancelFunc

	seq int64
	// history ends at seq, and holds weight changes.
	history []Edits
	weight  int
	// notice is the last, which still holds for those who come later.
	notice      string
	subscribers []*subscriber
}

func (f *feed) setReady(err error) {
	f.err = err
	close(f.ready)
}

type subscriber struct {
	monitor *Monitor
	feed    *feed
	cancel  context.CancelFunc
	wake    async.Signal
	// heard is the number of the last batch that it was given, and told the last notice.
	heard int64
	told  string
}

// join adds a subscriber. The first of a tree must run a watcher for the feed until stop is called.
func (all *feeds) join(tree string, sub *subscriber, since int64, stop context.CancelFunc) (f *feed, first bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if f = all.byTree[tree]; f == nil {
		// Numbers start from the clock, so that one which an earlier host gave out cannot pass for one of this feed's.
		all.highest = max(all.highest+2, time.Now().UnixMilli())
		f, first = &feed{tree: tree, ready: make(chan struct{}), stop: stop, seq: all.highest}, true
		if all.byTree == nil {
			all.byTree = map[string]*feed{}
		}
		all.byTree[tree] = f
	}
	f.subscribers, sub.feed = append(f.subscribers, sub), f
	sub.heard = cmp.Or(since, f.seq)
	if sub.heard < f.oldest() || sub.heard > f.seq {
		sub.heard = f.oldest() - 1
	}
	return f, first
}

// oldest is the lowest number after which all is remembered.
func (f *feed) oldest() int64 { return f.seq - int64(len(f.history)) }

// next returns what a subscriber should hear now, if anything. Edits that hold only a notice have no number.
func (all *feeds) next(f *feed, sub *subscriber) (edits Edits, ok bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	switch {
	case sub.told != f.notice:
		sub.told, edits.Notice = f.notice, f.notice
		return edits, true
	case sub.heard == f.seq:
		return edits, false
	case sub.heard < f.oldest():
		edits = Edits{f.seq, watch.Batch{Resync: true, Ended: all.byTree[f.tree] != f}}
	default:
		edits = f.history[sub.heard-f.oldest()]
	}
	sub.heard = edits.Seq
	return edits, true
}

// publish adds a batch to the history, and returns the monitors that have subscribers to it.
func (all *feeds) publish(f *feed, batch watch.Batch) (monitors []*Monitor) {
	all.mu.Lock()
	defer all.mu.Unlock()
	// The next subscriber gets a new watcher, which works or says why not.
	if batch.Ended && all.byTree[f.tree] == f {
		delete(all.byTree, f.tree)
	}
	f.notice = cmp.Or(batch.Notice, f.notice)
	if len(batch.Changes) > 0 || batch.Resync {
		f.seq++
		all.highest = max(all.highest, f.seq)
		f.history = append(f.history, Edits{f.seq, watch.Batch{Changes: batch.Changes, Resync: batch.Resync, Ended: batch.Ended}})
		f.weight += weigh(batch)
	}
	for len(f.history) > maxRemembered || f.weight > maxRememberedChanges {
		f.weight -= weigh(f.history[0].Batch)
		f.history[0], f.history = Edits{}, f.history[1:]
	}
	for _, sub := range f.subscribers {
		sub.wake.Notify()
		if !slices.Contains(monitors, sub.monitor) {
			monitors = append(monitors, sub.monitor)
		}
	}
	return monitors
}

// isLatest reports whether a change is the last that is remembered of its path.
func (all *feeds) isLatest(f *feed, change protocol.Change) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, edits := range slices.Backward(f.history) {
		for _, told := range slices.Backward(edits.Changes) {
			if told.Path == change.Path {
				return told == change
			}
		}
	}
	return false
}

// weigh counts a change with a long path as several.
func weigh(batch watch.Batch) (weight int) {
	for _, change := range batch.Changes {
		weight += 1 + len(change.Path)/256
	}
	return weight
}

// leave removes a subscriber. The last of a tree stops its watcher.
func (all *feeds) leave(f *feed, sub *subscriber) {
	all.mu.Lock()
	defer all.mu.Unlock()
	f.subscribers = slices.DeleteFunc(f.subscribers, func(other *subscriber) bool { return other == sub })
	sub.wake.Notify()
	if len(f.subscribers) > 0 {
		return
	}
	f.stop()
	if all.byTree[f.tree] == f {
		delete(all.byTree, f.tree)
	}
}

// of returns the subscribers of a sandbox.
func (all *feeds) of(m *Monitor) (subscribers []*subscriber) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, f := range all.byTree {
		for _, sub := range f.subscribers {
			if sub.monitor == m {
				subscribers = append(subscribers, sub)
			}
		}
	}
	return subscribers
}
