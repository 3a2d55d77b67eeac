// Package watch reports the changes in a directory tree. An event from the
// system only says where to look: what is reported is the difference between
// the disk and what was reported before. It knows nothing of git or sandboxes,
// and follows no link.
package watch

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/berth/berth/rpc/protocol"
)

const (
	// Changes are reported after a quiet spell, so that a save in several steps
	// is one change, but no later than maxDelay, so that constant writes show.
	quietSpell = 10 * time.Millisecond
	maxDelay   = 50 * time.Millisecond

	maxBatch = 1000
	// maxDirty bounds the paths that wait to be looked at. Past it, all are.
	maxDirty = 100_000
)

// Batch is a run of changes, in an order in which they can be applied.
type Batch struct {
	Changes []protocol.Change
	// Resync says that changes may have been missed.
	Resync bool
	// Err says why part of the tree is no longer watched.
	Err error
}

// Watcher watches one tree.
type Watcher struct {
	notify  *fsnotify.Watcher
	tree    *tree
	stirred chan struct{}
	// closing is closed by collect, when fsnotify has been closed.
	closing chan struct{}
	workers sync.WaitGroup

	mu    sync.Mutex
	dirty map[string]fsnotify.Op // by path in the tree
	lost  bool
}

// Start returns once the whole tree is watched. dir has no links in it. Paths
// for which skip is true are left out with all below them. report is called from
// one goroutine, and never after Close has returned.
func Start(dir string, skip func(path string) bool, report func(Batch)) (*Watcher, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	notify, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, errors.Join(explainLimit(err), root.Close())
	}
	w := &Watcher{
		notify: notify, stirred: make(chan struct{}, 1), closing: make(chan struct{}),
		dirty: map[string]fsnotify.Op{},
	}
	w.tree = newTree(root, notify, skip, w.mark)
	w.workers.Go(w.collect)
	err = w.tree.load()
	if err != nil && !errors.Is(err, syscall.ENAMETOOLONG) {
		return nil, errors.Join(fmt.Errorf("watch %s: %w", dir, err), w.Close())
	}
	w.workers.Go(func() {
		if err != nil {
			report(Batch{Resync: true, Err: err})
		}
		w.settle(report)
	})
	return w, nil
}

// Close stops watching.
func (w *Watcher) Close() error {
	err := w.notify.Close()
	w.workers.Wait()
	return errors.Join(err, w.tree.root.Close())
}

// collect keeps fsnotify's channels drained, whatever else is going on.
func (w *Watcher) collect() {
	defer close(w.closing)
	for {
		select {
		case event, ok := <-w.notify.Events:
			if !ok {
				return
			}
			if path, err := filepath.Rel(w.tree.root.Name(), event.Name); err == nil {
				w.mark(path, event.Op)
			}
		case err, ok := <-w.notify.Errors:
			if !ok {
				return
			}
			// Its other errors are about dropping a watch that the kernel dropped first.
			if errors.Is(err, fsnotify.ErrEventOverflow) {
				w.mark("", 0)
			}
		}
	}
}

// mark notes a path to look at. The empty path means that events were lost.
func (w *Watcher) mark(path string, op fsnotify.Op) {
	w.mu.Lock()
	if path == "" || len(w.dirty) >= maxDirty {
		w.lost = true
	} else {
		w.dirty[path] |= op
	}
	w.mu.Unlock()
	select {
	case w.stirred <- struct{}{}:
	default:
	}
}

func (w *Watcher) settle(report func(Batch)) {
	for w.awaitQuiet() {
		w.mu.Lock()
		dirty, lost := w.dirty, w.lost
		w.dirty, w.lost = map[string]fsnotify.Op{}, false
		w.mu.Unlock()
		if lost {
			dirty["."] |= fsnotify.Create
		}
		changes, err := w.tree.update(dirty)
		for batch := range slices.Chunk(changes, maxBatch) {
			report(Batch{Changes: batch})
		}
		if lost || err != nil {
			report(Batch{Resync: true, Err: err})
		}
	}
}

// awaitQuiet reports false once the watcher is closed.
func (w *Watcher) awaitQuiet() bool {
	var quiet, latest <-chan time.Time
	for {
		select {
		case <-w.stirred:
			quiet = time.After(quietSpell)
			if latest == nil {
				latest = time.After(maxDelay)
			}
		case <-quiet:
			return true
		case <-latest:
			return true
		case <-w.closing:
			return false
		}
	}
}
