package session

import (
	"context"
	"errors"
	"maps"
	"path"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/store"
)

const (
	// A recount waits for more edits, and so long that it takes at most a tenth of a core.
	tallyPause, tallyShare = 150 * time.Millisecond, 10
	tallyTimeout           = 30 * time.Second
	// maxListened bounds the directories of the user's tree that are watched for one sandbox.
	maxListened = 200
)

// tally is what is known of the project's files that a sandbox has changed. The Sandbox's mu guards it.
type tally struct {
	// stirred wakes keepTally, and stale says that the sandbox may have changed files since countedAt.
	stirred   chan struct{}
	stale     atomic.Bool
	countedAt time.Time
	// touched is never changed, only replaced. It is nil until it has been loaded.
	touched checkout.Touched
	// queued is closed at the end of a recount that has not begun yet.
	queued chan struct{}
	// overlaps are the project's that this sandbox has a part in.
	overlaps []protocol.Overlap
}

// stir notes that the sandbox may have changed files.
func (s *Sandbox) stir() {
	s.tally.stale.Store(true)
	nudge(s.tally.stirred)
}

// Edited tells that a client has used the sandbox, and may have changed its files.
func (s *Sandbox) Edited() {
	s.touch()
	s.stir()
	if sentry := s.sentry.Load(); sentry != nil {
		sentry.Poke()
	}
}

func (s *Sandbox) touched() checkout.Touched {
	s.mu.Lock()
	touched := s.tally.touched
	s.mu.Unlock()
	if touched != nil {
		return touched
	}
	loaded := s.layout().LoadTouched()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tally.touched == nil {
		s.tally.touched = loaded
	}
	return s.tally.touched
}

// keepTally recounts when the sandbox is stirred and someone is there to hear the outcome.
// While it has subscribers, an edit of the same files in the user's tree does that too.
func (s *Sandbox) keepTally(life context.Context) {
	bell := s.registry.dirs.Bell()
	defer bell.Sweep()
	for pause := tallyPause; ; {
		select {
		case <-s.tally.stirred:
		case <-bell.Rung():
		case <-life.Done():
			return
		}
		select {
		case <-time.After(pause):
		case <-life.Done():
			return
		}
		record := s.snapshot()
		if began := time.Now(); s.registry.observers.any(record.Project) {
			<-s.recount()
			pause = max(tallyPause, min(tallyShare*time.Since(began), tallyTimeout))
		}
		if len(s.registry.feeds.of(s)) > 0 && record.HostPath != record.Tree {
			dirs := map[string]bool{}
			for name := range s.touched() {
				for dir := path.Dir(name); !dirs[dir] && len(dirs) < maxListened; dir = path.Dir(dir) {
					dirs[dir] = true
					bell.Listen(filepath.Join(record.Tree, dir))
				}
			}
		}
		bell.Sweep()
	}
}

// recount brings the tally and the project's overlaps up to date, in the background. It starts no sandbox.
func (s *Sandbox) recount() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tally.queued != nil {
		return s.tally.queued
	}
	done := make(chan struct{})
	s.tally.queued = done
	dequeue := func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.tally.queued == done {
			s.tally.queued = nil
		}
	}
	s.registry.workers.Go(func() {
		defer close(done)
		defer dequeue()
		ctx, cancel := context.WithTimeout(s.registry.ctx, tallyTimeout)
		defer cancel()
		// If git cannot say, the last tally stands, and a status request gives the reason.
		_ = s.withGit(ctx, s.unattended(), s.connected(), func(c *checkout.Live) error {
			dequeue()
			if s.snapshot().Phase != store.Live {
				return nil
			}
			if c.Guest == nil || !s.tally.stale.Swap(false) {
				return s.setTouched(ctx, c, s.touched())
			}
			return s.count(ctx, c)
		})
	})
	return done
}

// count is for the holder of gitTurn.
func (s *Sandbox) count(ctx context.Context, c *checkout.Live) error {
	s.noteCounted()
	if err := s.reviseBase(ctx, c); err != nil {
		return err
	}
	touched, err := c.Touched(ctx)
	if err != nil {
		return err
	}
	// A file that was changed already may have changed again.
	defer s.nudgeTreeUsers()
	return s.setTouched(ctx, c, touched)
}

// nudgeTreeUsers has the sandboxes whose user's tree this one shares look at that tree again.
func (s *Sandbox) nudgeTreeUsers() {
	record := s.snapshot()
	for _, other := range s.registry.liveIn(record.Project) {
		if other != s && other.snapshot().Tree == record.HostPath {
			nudge(other.tally.stirred)
		}
	}
}

func (s *Sandbox) noteCounted() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tally.countedAt = time.Now()
}

// setTouched is for the holder of gitTurn.
func (s *Sandbox) setTouched(ctx context.Context, c *checkout.Live, touched checkout.Touched) error {
	old := s.touched()
	contest := c.Contest
	if c.Guest == nil {
		contest = c.Host.Contest
	}
	touched, err := contest(ctx, touched, old)
	if maps.Equal(touched, old) {
		return err
	}
	s.mu.Lock()
	s.tally.touched = touched
	s.mu.Unlock()
	s.nudgeTreeUsers()
	s.registry.reviseOverlaps(s.snapshot().Project)
	return errors.Join(err, c.SaveTouched(touched))
}
