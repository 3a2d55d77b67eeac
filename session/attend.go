package session

import (
	"context"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/store"
)

const (
	// syncDelay lets git finish what it has begun, and bounds the work that a busy sandbox causes.
	syncDelay = 100 * time.Millisecond
	// pollInterval stands in for events where the refs cannot be watched, and paces the first retry.
	pollInterval    = 400 * time.Millisecond
	maxRetry        = time.Minute
	syncTimeout     = time.Minute
	catchUpPatience = 3 * time.Second
)

// attend watches a running sandbox's guards and, for a worktree, the refs on both sides, until life ends.
func (s *Sandbox) attend(life context.Context, client *guest.Client, sentinels []checkout.Sentinel) {
	listen := func(dir string, heard func(name string)) error {
		stop, err := s.registry.dirs.Listen(dir, heard)
		if err == nil {
			context.AfterFunc(life, stop)
		}
		return err
	}
	for _, sentinel := range sentinels {
		if err := listen(filepath.Dir(sentinel.Path), func(name string) {
			if name == filepath.Base(sentinel.Path) {
				s.alert(sentinel)
			}
		}); err != nil {
			s.alert(checkout.Sentinel{Path: sentinel.Path, Reason: "berth cannot tell if this guard is lost: " + err.Error()})
		}
	}
	dirs := s.checkout(s.unattended()).RefDirs()
	if len(dirs) == 0 {
		return
	}
	stirred, poll := make(chan struct{}, 1), false
	for _, dir := range dirs {
		poll = listen(dir, func(string) { nudge(stirred) }) != nil || poll
	}
	s.registry.workers.Go(func() { s.follow(life, client, stirred, poll) })
}

func (s *Sandbox) follow(life context.Context, client *guest.Client, stirred <-chan struct{}, poll bool) {
	retry := pollInterval
	for {
		select {
		case <-time.After(syncDelay):
		case <-life.Done():
			return
		}
		var again <-chan time.Time
		if !s.sync(life, client) {
			again, retry = time.After(retry), min(2*retry, maxRetry)
		} else if retry = pollInterval; poll {
			again = time.After(pollInterval)
		}
		select {
		case <-stirred:
		case <-again:
		case <-life.Done():
			return
		}
	}
}

// settle syncs a worktree's commits if either side may have moved, and returns
// what that left for the user. client may be nil.
func (s *Sandbox) settle(ctx context.Context, client *guest.Client) []string {
	if client == nil || s.snapshot().Checkout != protocol.CheckoutWorktree {
		return nil
	}
	s.sync(ctx, client)
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.syncNotes
}

// catchUp is settle before other work, which a busy checkout must not hold up for long.
func (s *Sandbox) catchUp(ctx context.Context, client *guest.Client) {
	if client == nil || s.snapshot().Checkout != protocol.CheckoutWorktree {
		return
	}
	// The sync itself goes on if the wait ends first.
	if _, same := s.inStep(); !same {
		done := make(chan struct{})
		s.registry.workers.Go(func() {
			defer close(done)
			s.sync(s.registry.ctx, client)
		})
		await(ctx, catchUpPatience, done)
	}
}

// inStep returns the checkout's stamp, and whether that is the one of the last sync.
func (s *Sandbox) inStep() (string, bool) {
	stamp := s.layout().Stamp()
	s.mu.Lock()
	defer s.mu.Unlock()
	return stamp, stamp == s.syncStamp
}

// sync reports false if it should be tried again.
func (s *Sandbox) sync(ctx context.Context, client *guest.Client) bool {
	record := s.snapshot()
	if record.Phase != store.Live {
		return false
	}
	if _, same := s.inStep(); same {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	return s.withGit(ctx, s.unattended(), client, func(c *checkout.Live) error {
		stamp, same := s.inStep()
		if same {
			return nil
		}
		notes, err := c.Sync(ctx, false)
		// Another git that holds a lock, or a sandbox that is stopping, is no news.
		if err != nil {
			if stamp = ""; !strings.Contains(err.Error(), ".lock") && s.connected() == client && !protocol.IsKind(err, protocol.KindCancelled) {
				notes = append(notes, "the commits of "+record.Name+" are not in step with the host: "+err.Error())
			}
		}
		s.noteSynced(stamp, notes)
		return err
	}) == nil
}

func (s *Sandbox) noteSynced(stamp string, notes []string) {
	s.mu.Lock()
	old, project := s.syncNotes, s.record.Project
	s.syncStamp, s.syncNotes = stamp, notes
	s.mu.Unlock()
	for _, note := range notes {
		if !slices.Contains(old, note) {
			s.registry.observers.publish(project, Event{Warning: note})
		}
	}
}
