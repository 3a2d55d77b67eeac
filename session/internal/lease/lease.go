// Package lease keeps track of who is using a sandbox, and since when nobody has.
package lease

import (
	"slices"
	"sync"
	"time"
)

// Kind says what an explicit stop, removal or rebuild does about a lease. Automatic ones yield to every kind.
type Kind int

// The kinds.
const (
	// Use is a command, a connection or a request that reads. It simply ends with the sandbox.
	Use Kind = iota
	// Task must not be cut in the middle, as a merge must not. It is waited for.
	Task
	// Agent is an agent at work. A stop or a removal cancels it and waits; whatever else would end it is refused.
	Agent
)

// Terms describe a lease.
type Terms struct {
	// Holder completes the sentence "the sandbox is in use by ...".
	Holder string
	Kind   Kind
	// Cancel asks the holder to finish, and must not block. It may be nil, and may be called more than once.
	Cancel func(reason string)
}

// Lease is one holder's use of a sandbox.
type Lease struct {
	set *Set
	// terms and task are guarded by set.mu.
	terms Terms
	task  string
	done  chan struct{}
}

// Held is a lease as it was at one moment. Done is closed at its release.
type Held struct {
	Terms
	// Task is the branch of the task that it works on, or "" for the main work tree.
	Task string
	Done <-chan struct{}
}

// Set holds the leases of one sandbox. The zero value is ready.
type Set struct {
	mu      sync.Mutex
	leases  []*Lease
	granted int
	blocked bool
	lastUse time.Time
}

// Acquire never waits. The holder must check Blocked before it relies on the sandbox's instance.
func (s *Set) Acquire(terms Terms) *Lease {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := &Lease{set: s, terms: terms, done: make(chan struct{})}
	s.leases = append(s.leases, l)
	s.granted++
	return l
}

// Change gives a lease new terms.
func (l *Lease) Change(terms Terms) {
	l.set.mu.Lock()
	defer l.set.mu.Unlock()
	l.terms = terms
}

// Kind is that of its present terms.
func (l *Lease) Kind() Kind {
	l.set.mu.Lock()
	defer l.set.mu.Unlock()
	return l.terms.Kind
}

// WorkOn says which task's worktree the holder uses. That outlasts a change of terms.
func (l *Lease) WorkOn(task string) {
	l.set.mu.Lock()
	defer l.set.mu.Unlock()
	l.task = task
}

// Release ends the lease. It can be repeated.
func (l *Lease) Release() {
	s := l.set
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.Index(s.leases, l); i >= 0 {
		s.leases, s.lastUse = slices.Delete(s.leases, i, i+1), time.Now().UTC()
		close(l.done)
	}
}

// Others lists the leases of at least that kind, oldest first, without own, which may be nil.
func (s *Set) Others(own *Lease, least Kind) (held []Held) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.leases {
		if l != own && l.terms.Kind >= least {
			held = append(held, Held{l.terms, l.task, l.done})
		}
	}
	return held
}

// CancelAll asks each holder that can be asked to finish.
func (s *Set) CancelAll(reason string) {
	for _, held := range s.Others(nil, Task) {
		if held.Cancel != nil {
			held.Cancel(reason)
		}
	}
}

// SetBlocked tells holders that the instance may be about to go. Whoever blocks the set and then finds it
// empty may go on, because a later holder sees the block and waits.
func (s *Set) SetBlocked(blocked bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.blocked = blocked
}

// Blocked reports what SetBlocked last set.
func (s *Set) Blocked() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.blocked
}

// Granted counts the leases that the set has ever given out.
func (s *Set) Granted() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.granted
}

// Touch notes a use at that time, unless a later one is known.
func (s *Set) Touch(at time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if at.After(s.lastUse) {
		s.lastUse = at
	}
}

// LastUse is the latest time of a release or a Touch.
func (s *Set) LastUse() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lastUse
}
