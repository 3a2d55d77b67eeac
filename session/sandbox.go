package session

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/watch"
)

// Sandbox is one sandbox. It is safe for concurrent use.
type Sandbox struct {
	registry *Registry
	backend  backends.Backend
	// turn is full while an operation changes the sandbox's instance or phase.
	turn chan struct{}
	// startDue says that the instance has booted and its start hooks have not run. The turn guards it, and stale.
	startDue bool
	stale    staleness
	// lookedAt is when a prune last started it for a look. The turn guards it.
	lookedAt time.Time
	// saving is held from reading the record to writing it.
	saving sync.Mutex
	// gitTurn is full while an operation works on the checkout. It comes after turn.
	gitTurn chan struct{}
	// baseStamp is the checkout's when its base was last revised. gitTurn guards it.
	baseStamp string
	// lent is full while a request uses the sandbox by a run's id. It comes before turn.
	lent chan struct{}
	// admitting is held while a run takes a directory, and loginTurn while logins are exchanged.
	admitting, loginTurn sync.Mutex
	loginsStirred        chan struct{}
	// sentry is the latest of those on the host.
	sentry atomic.Pointer[watch.Sentry]
	// way is that of the latest link. ruling is held from a change of the rules until they hold, and comes before saving.
	way           atomic.Pointer[way]
	ruling        sync.Mutex
	traffic       traffic
	failedProgram atomic.Pointer[programError]
	knownOrigin   atomic.Pointer[instanceOrigin]
	// retrying is set while keepTrying is at work.
	retrying atomic.Bool
	// announcing keeps an older description from being told after a newer.
	announcing sync.Mutex
	// settled is closed once the state is known to be true.
	settled chan struct{}

	mu      sync.Mutex // never held over input or output
	record  store.Record
	link    *guest.Client // set while the sandbox is running
	problem error         // why it is broken
	lost    error         // what the last look found deleted
	lostAt  time.Time     // when the link last ended unasked
	purged  bool
	drift   drift
	// uses are the requests and connections that have the sandbox, by the channel of their end.
	uses map[<-chan struct{}]context.Context
	// sealed makes a use wait for the turn, even if the sandbox runs.
	sealed bool
	// usedAt runs ahead of the record, which is saved only now and then.
	usedAt    time.Time
	announced protocol.State
	// syncStamp is the checkout's stamp at the last sync, and syncNotes what that left for the user.
	syncStamp string
	syncNotes []string
	// alerts are the guards lost since the sandbox started, and alerted says when a risky path was last told of.
	alerts  []protocol.Alert
	alerted map[watch.Risk]time.Time
	// linked is closed, and replaced, when link is set.
	linked chan struct{}
	// branch and head are where the running sandbox's HEAD stands.
	branch, head string
	tally        tally
	ports        ports
}

// newSandbox returns a sandbox whose turn is taken and that is not yet settled.
func newSandbox(r *Registry, backend backends.Backend, record store.Record) *Sandbox {
	s := &Sandbox{
		registry: r, backend: backend, turn: make(chan struct{}, 1), gitTurn: make(chan struct{}, 1), settled: make(chan struct{}),
		lent: make(chan struct{}, 1), loginsStirred: make(chan struct{}, 1), record: record, usedAt: record.LastUsedAt,
		alerted: map[watch.Risk]time.Time{}, linked: make(chan struct{}), uses: map[<-chan struct{}]context.Context{},
	}
	s.tally.stirred = make(chan struct{}, 1)
	s.traffic.told = map[string]time.Time{}
	s.turn <- struct{}{}
	return s
}

// ID is the sandbox's id.
func (s *Sandbox) ID() string { return s.snapshot().ID }

func (s *Sandbox) snapshot() store.Record {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record
}

func (s *Sandbox) isPurged() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.purged
}

func (s *Sandbox) isSettled() bool {
	select {
	case <-s.settled:
		return true
	default:
		return false
	}
}

func (s *Sandbox) needsHost() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.link != nil || len(s.turn) > 0 || s.retrying.Load() && time.Since(s.lostAt) < linkPatience
}

// Describe waits only for a new host to learn the sandbox's state, and not for long.
func (s *Sandbox) Describe(ctx context.Context) protocol.Sandbox {
	select {
	case <-s.settled:
	case <-ctx.Done():
	case <-time.After(adoptionPatience):
	}
	return s.describe()
}

func (s *Sandbox) describe() protocol.Sandbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.record
	info := protocol.Sandbox{
		ID: r.ID, Name: r.Name, Project: r.Project, Backend: r.Backend, Checkout: r.Checkout,
		Branch: r.Branch, Target: r.Target, Workspace: r.Workspace, HostPath: r.HostPath, SSHHost: sshHost(r),
		Image: r.Image, Runtime: r.Runtime, Network: r.Network, Profile: r.Profile, Limits: r.Spec.Limits, SpecHash: r.SpecHash, Pinned: r.Pinned,
		CreatedAt: r.CreatedAt, LastUsedAt: s.usedAt, RemovedAt: r.RemovedAt,
	}
	if r.Checkout == protocol.CheckoutClone {
		info.Remote = r.Remote
	}
	if info.Head = s.head; s.link == nil {
		info.Head = ""
	} else if s.branch+s.head != "" && (s.branch != r.InsideBranch || s.branch == "") {
		info.Branch = s.branch
	}
	if r.Phase == store.Live && !s.purged {
		info.Ports, info.Listening, info.Detached = s.describePorts(), s.ports.listening, r.Detached
		info.Drift, info.Changed = s.drift.hash != "", s.drift.changes
		info.Overlaps = s.tally.overlaps[:min(len(s.tally.overlaps), maxDescribed)]
	}
	switch {
	case s.purged || r.Phase == store.Removed:
		info.State = protocol.StateRemoved
	case s.problem != nil || s.lost != nil:
		info.State, info.Problem = protocol.StateBroken, cmp.Or(s.problem, s.lost).Error()
	case !s.isSettled():
		info.State, info.Problem = protocol.StateBroken, "the backend has not answered yet"
	case r.Phase == store.Creating || r.Phase == store.Restoring:
		info.State = protocol.StateCreating
	case s.link != nil:
		info.State = protocol.StateRunning
	default:
		info.State = protocol.StateStopped
	}
	return info
}

// take waits for the turn. The holder calls release.
func (s *Sandbox) take(ctx context.Context) error {
	select {
	case s.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// takeLive is take for an operation on a sandbox that must not have been removed meanwhile.
func (s *Sandbox) takeLive(ctx context.Context) error {
	if err := s.take(ctx); err != nil {
		return err
	}
	record := s.snapshot()
	if record.Phase == store.Live {
		return nil
	}
	defer s.release()
	switch {
	case s.isPurged():
		return protocol.Errorf(protocol.KindNotFound, "the sandbox %q no longer exists", record.Name)
	case record.Phase == store.Removed:
		return errRemoved(record.Name)
	default:
		return protocol.Errorf(protocol.KindBroken, "the sandbox %q was left half made or half removed", record.Name).
			WithHint("`berth rm %s` finishes with it", record.Name)
	}
}

// release gives up the turn, and tells observers if the state has changed.
func (s *Sandbox) release() {
	s.mu.Lock()
	s.sealed = false
	s.mu.Unlock()
	s.announce(false)
	<-s.turn
}

func (s *Sandbox) announce(always bool) {
	s.announcing.Lock()
	info := s.describe()
	s.mu.Lock()
	before, overlapped := s.announced, len(s.tally.overlaps) > 0
	s.announced = info.State
	s.mu.Unlock()
	if before != info.State || always {
		s.registry.observers.publish(info.Project, Event{Sandbox: &info})
	}
	s.announcing.Unlock()
	if overlapped && !always && info.State == protocol.StateRemoved {
		s.registry.reviseOverlaps(info.Project)
	}
}

// amend changes the record: on disk first, and in memory only if that worked.
func (s *Sandbox) amend(change func(*store.Record)) error {
	s.saving.Lock()
	defer s.saving.Unlock()
	if s.isPurged() {
		return nil
	}
	s.mu.Lock()
	record := s.record
	record.LastUsedAt = s.usedAt
	s.mu.Unlock()
	change(&record)
	if err := s.registry.store.Save(record); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.record = record
	return nil
}

func (s *Sandbox) setPhase(phase store.Phase) error {
	return s.amend(func(r *store.Record) { r.Phase = phase })
}

func (s *Sandbox) setProblem(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.problem = err
}

// logFailure is for work that no caller waits for.
func (s *Sandbox) logFailure(what string, err error) {
	if err != nil {
		s.registry.config.Log.Error("could not "+what, "sandbox", s.ID(), "error", err)
	}
}

func now() time.Time { return time.Now().UTC() }

// stepTimeout bounds a step that must go on after its caller has left.
const stepTimeout = 2 * time.Minute

// uncancelled is for clearing up, and for backend calls whose outcome must be
// known: an engine goes on with a request that its client has given up.
func uncancelled(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), stepTimeout)
}
