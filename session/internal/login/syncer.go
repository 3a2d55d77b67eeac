package login

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
)

// syncTimeout bounds one exchange of logins with a sandbox, and syncPause paces them.
const syncTimeout, syncPause = 5 * time.Second, 20 * time.Millisecond

// Syncer keeps the logins of one sandbox in step with its profile. It is safe for concurrent use.
type Syncer struct {
	profiles        *Profiles
	profile, ledger string
	changed         async.Signal

	mu     sync.Mutex // is held during an exchange, and guards closed
	closed bool
}

// Syncer returns that of a sandbox with this profile, which may be none. ledger is a file in the sandbox's own directory.
func (p *Profiles) Syncer(profile, ledger string) *Syncer {
	return &Syncer{profiles: p, profile: profile, ledger: ledger, changed: async.NewSignal()}
}

func (s *Syncer) hasProfile() bool { return s.profile != "" && s.profile != protocol.NoProfile }

// ProfileChanged asks for an exchange in the background, if that profile is the sandbox's.
func (s *Syncer) ProfileChanged(profile string) {
	if profile == s.profile {
		s.changed.Notify()
	}
}

// Sync does one exchange, as Profiles.Sync describes. It does nothing if client is nil.
// Its error, like those that Connect reports, completes the sentence "the logins of the sandbox ...".
func (s *Syncer) Sync(ctx context.Context, client *guest.Client, refill bool) error {
	if client == nil || !s.hasProfile() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	if err := s.profiles.Sync(ctx, client, s.profile, s.ledger, refill); err != nil {
		return fmt.Errorf("are not in step with the profile %s: %w", s.profile, err)
	}
	return nil
}

// Connect syncs now, and then whenever either side changes, until life ends. Each new failure goes to warn.
func (s *Syncer) Connect(ctx, life context.Context, workers *async.Group, client *guest.Client, warn func(error)) {
	if !s.hasProfile() {
		return
	}
	last := ""
	report := func(err error) {
		if err != nil && err.Error() != last && life.Err() == nil && !async.IsClosed(client.Done()) {
			last = err.Error()
			warn(err)
		}
	}
	if next, err := client.Notify(ctx, s.profiles.Paths()); err != nil {
		report(fmt.Errorf("cannot be watched: %w", err))
	} else {
		workers.Go(func() {
			for next() == nil {
				s.changed.Notify()
			}
		})
	}
	report(s.Sync(ctx, client, true))
	workers.Go(func() {
		for async.Sleep(life, syncPause) {
			select {
			case <-s.changed:
				report(s.Sync(life, client, false))
			case <-life.Done():
			}
		}
	})
}

// Close waits for an exchange under way and allows no more, so that the ledger's directory can be deleted.
func (s *Syncer) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
}
