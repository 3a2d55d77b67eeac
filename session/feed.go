package session

import (
	"context"
	"iter"
	"path"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/watch"
)

// maxBacklog is how many batches a subscriber may fall behind before it gets a resync in their place.
const maxBacklog = 64

// Edits is a numbered batch of a sandbox's changes.
type Edits struct {
	Seq int64
	watch.Batch
}

// feeds holds one watcher for each host directory that has subscribers.
type feeds struct {
	mu    sync.Mutex // guards everything in the feeds and their subscribers
	byDir map[string]*feed
}

type feed struct {
	dir string
	// ready is closed once watcher or err is set.
	ready   chan struct{}
	watcher *watch.Watcher
	err     error

	seq         int64
	subscribers []*subscriber
}

type subscriber struct {
	sandbox *Sandbox
	cancel  context.CancelFunc
	wake    chan struct{}
	backlog []Edits
}

// Watch returns once the sandbox's workspace is watched, with the present
// sequence number and the edits from then on. They end with ctx or when the
// sandbox is removed. If since is set and is not that number, a resync comes first.
func (s *Sandbox) Watch(ctx context.Context, since int64) (int64, iter.Seq[Edits], error) {
	record := s.snapshot()
	if record.HostPath == "" {
		return 0, nil, protocol.Errorf(protocol.KindUnsupported, "this berth cannot watch a %s checkout", record.Checkout).
			WithHint("use a sandbox with --checkout worktree or shared")
	}
	s.touch()
	all := &s.registry.feeds
	ctx, cancel := context.WithCancel(ctx)
	sub := &subscriber{sandbox: s, cancel: cancel, wake: make(chan struct{}, 1)}
	f, seq := all.join(record.HostPath, sub, since)
	s.registry.workers.Go(func() {
		select {
		case <-ctx.Done():
		case <-s.registry.ctx.Done():
		}
		s.logFailure("stop watching", all.leave(f, sub))
	})
	if <-f.ready; f.err != nil {
		cancel()
		return 0, nil, f.err
	}
	return seq, func(yield func(Edits) bool) {
		for range sub.wake {
			all.mu.Lock()
			backlog := sub.backlog
			sub.backlog = nil
			all.mu.Unlock()
			for _, edits := range backlog {
				if ctx.Err() != nil || !yield(edits) {
					return
				}
			}
		}
	}, nil
}

// join adds a subscriber. The first of a directory starts its watcher.
func (all *feeds) join(dir string, sub *subscriber, since int64) (*feed, int64) {
	all.mu.Lock()
	f, first := all.byDir[dir], all.byDir[dir] == nil
	if first {
		// Starting from the clock keeps a number from an earlier watcher from ever being current.
		f = &feed{dir: dir, ready: make(chan struct{}), seq: time.Now().UnixMicro()}
		if all.byDir == nil {
			all.byDir = map[string]*feed{}
		}
		all.byDir[dir] = f
	}
	f.subscribers = append(f.subscribers, sub)
	seq := f.seq
	if since != 0 && since != seq {
		f.seq++
		sub.offer(Edits{f.seq, watch.Batch{Resync: true}})
	}
	all.mu.Unlock()
	if first {
		f.watcher, f.err = watch.Start(dir, isGitDir, func(batch watch.Batch) { all.publish(f, batch) })
		close(f.ready)
	}
	return f, seq
}

func isGitDir(name string) bool { return path.Base(name) == ".git" }

func (all *feeds) publish(f *feed, batch watch.Batch) {
	all.mu.Lock()
	defer all.mu.Unlock()
	// The next subscriber gets a new watcher, which works or says why not.
	if batch.Err != nil && all.byDir[f.dir] == f {
		delete(all.byDir, f.dir)
	}
	f.seq++
	for _, sub := range f.subscribers {
		sub.offer(Edits{f.seq, batch})
	}
}

func (sub *subscriber) offer(edits Edits) {
	if len(sub.backlog) == maxBacklog {
		sub.backlog, edits.Batch = nil, watch.Batch{Resync: true, Err: edits.Err}
	}
	sub.backlog = append(sub.backlog, edits)
	nudge(sub.wake)
}

// leave removes a subscriber. The last of a directory closes its watcher.
func (all *feeds) leave(f *feed, sub *subscriber) error {
	all.mu.Lock()
	f.subscribers = slices.DeleteFunc(f.subscribers, func(other *subscriber) bool { return other == sub })
	close(sub.wake)
	last := len(f.subscribers) == 0
	if last && all.byDir[f.dir] == f {
		delete(all.byDir, f.dir)
	}
	all.mu.Unlock()
	if <-f.ready; last && f.err == nil {
		return f.watcher.Close()
	}
	return nil
}

// end ends every subscription to a sandbox.
func (all *feeds) end(s *Sandbox) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, f := range all.byDir {
		for _, sub := range f.subscribers {
			if sub.sandbox == s {
				sub.cancel()
			}
		}
	}
}
