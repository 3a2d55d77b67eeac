package deps

import (
	"context"
	"slices"
	"sync"

	"github.com/berth/berth/backends"
)

// flight is the making of a result, which other sandboxes can wait for. As a Reporter it passes progress on to them.
type flight struct {
	key  string
	done chan struct{}
	// leader is the caller of the sandbox that does the work. Another with the same circumstances would fail as this does.
	leader        backends.Caller
	circumstances string
	// failure is set before done is closed, if a command has failed. So is futile, if there is something that cannot be kept.
	failure error
	futile  bool

	mu        sync.Mutex // guards the rest, and keeps a follower that has left from being told more
	followers []*backends.Caller
}

// Progress implements backends.Reporter.
func (f *flight) Progress(message string, percent int) {
	f.leader.Progress(message, percent)
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, follower := range f.followers {
		follower.Progress(message, percent)
	}
}

// Warn implements backends.Reporter.
func (f *flight) Warn(message string) { f.leader.Warn(message) }

func (f *flight) follow(ctx context.Context, caller *backends.Caller) error {
	caller.Progress("waiting for the dependencies that another sandbox is preparing", 0)
	f.mu.Lock()
	f.followers = append(f.followers, caller)
	f.mu.Unlock()
	select {
	case <-f.done:
	case <-ctx.Done():
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.followers = slices.DeleteFunc(f.followers, func(other *backends.Caller) bool { return other == caller })
	return ctx.Err()
}

// search says what result a sandbox needs.
type search struct {
	key  string
	fits func(*manifest) bool
	// caller and circumstances are as in flight.
	caller        backends.Caller
	circumstances string
	// mayLead is asked only if there is no result, and says whether the sandbox may make one.
	mayLead func() bool
}

// find returns a result, for which it waits if one is being made. Failing that, it returns a flight if the sandbox
// is to make one, and the caller lands that. With neither, the sandbox has to do without.
func (s *Store) find(ctx context.Context, wanted search) (*result, *flight, error) {
	s.load()
	mayLead, leads := sync.OnceValue(wanted.mayLead), false
	for {
		s.mu.Lock()
		added := s.added
		s.mu.Unlock()
		if r := s.acquire(wanted.fits); r != nil {
			return r, nil, nil
		}
		s.mu.Lock()
		f, hasMissed := s.flights[wanted.key], s.added != added
		if f == nil && leads && !hasMissed {
			f = &flight{key: wanted.key, done: make(chan struct{}), leader: wanted.caller, circumstances: wanted.circumstances}
			s.flights[f.key] = f
			s.mu.Unlock()
			return nil, f, nil
		}
		s.mu.Unlock()
		if hasMissed {
			continue
		}
		if f == nil {
			if leads = mayLead(); !leads {
				return nil, nil, nil
			}
			continue
		}
		if err := f.follow(ctx, &wanted.caller); err != nil {
			return nil, nil, err
		}
		if f.futile || f.failure != nil && f.circumstances == wanted.circumstances {
			return nil, nil, f.failure
		}
	}
}

// land ends a flight.
func (s *Store) land(f *flight) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.flights, f.key)
	close(f.done)
}
