package session

import (
	"context"
	"fmt"
	"path"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/lease"
	"github.com/berth/berth/session/internal/lending"
	"github.com/berth/berth/session/internal/monitor"
	"github.com/berth/berth/session/internal/network"
	"github.com/berth/berth/session/internal/ports"
	"github.com/berth/berth/session/internal/store"
)

// Sandbox is one sandbox. Each of its parts guards its own state, so it is safe for concurrent use.
type Sandbox struct {
	Backend backends.Backend
	Network *network.Network
	Logins  *lending.Logins
	Ports   *ports.Table
	History *checkpoint.History

	registry *Registry
	record   *store.Handle
	monitor  *monitor.Monitor
	// opLock is held while an operation changes the sandbox's instance or phase.
	opLock async.Lock
	leases lease.Set
	// conn is set while the sandbox is running. Only the holder of opLock changes it.
	conn      atomic.Pointer[connection]
	health    health
	drift     driftState
	mendDelay mendDelay
	// adopted is closed once the sandbox's state is known to be true.
	adopted chan struct{}

	// announceMu keeps an older description from being published after a newer, and guards announced.
	announceMu sync.Mutex
	announced  protocol.State
}

// add puts a sandbox in the registry, and returns it locked.
func (r *Registry) add(backend backends.Backend, record store.Record, caller Caller) *locked {
	handle := r.store.Handle(record)
	s := &Sandbox{
		registry: r, Backend: backend, record: handle, opLock: async.NewLock(), adopted: make(chan struct{}),
		Network: &network.Network{Host: r.Network, Record: handle}, History: r.checkpoints.History(handle),
	}
	s.Logins = lending.New(r.Logins, s.Network)
	s.leases.Touch(record.LastUsedAt)
	s.Ports = &ports.Table{Host: r.ports, Record: handle, Changed: s.announce, Lease: func(holder string) func() {
		return s.Acquire(context.Background(), Caller{}, holder).Release
	}}
	s.monitor = r.monitors.New(handle, s.checkout, s.announce)
	l, _ := s.lock(context.Background(), caller) // nobody else has the sandbox yet
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sandboxes = append(r.sandboxes, s)
	return l
}

// ID is the sandbox's id.
func (s *Sandbox) ID() string { return s.record.ID }

// Record returns what is stored of the sandbox.
func (s *Sandbox) Record() store.Record { return s.record.Get() }

// Dir is the sandbox's own directory on the host, which goes when it is deleted.
func (s *Sandbox) Dir() string { return s.record.Dir }

// Secrets reads the values that stay out of the record.
func (s *Sandbox) Secrets() (store.Secrets, error) { return s.record.Secrets() }

// Path makes a path inside the sandbox absolute: "~" is the home, and what is
// relative starts at the workspace. A final "/" or "/." is kept.
func (s *Sandbox) Path(name string) string {
	switch {
	case path.IsAbs(name):
		return name
	case name == "~" || strings.HasPrefix(name, "~/"):
		return guest.Home + name[1:]
	case name == "":
		return s.Record().Workspace
	default:
		return s.Record().Workspace + "/" + name
	}
}

// AdoptionTimeout bounds how long a description waits for the true state of a sandbox whose engine is slow to answer a new host.
const AdoptionTimeout = 3 * time.Second

// maxDescribedOverlaps keeps a description small. A request for the changes has them all.
const maxDescribedOverlaps = 20

// Describe waits only for a new host to learn the sandbox's state, and not for long.
func (s *Sandbox) Describe(ctx context.Context) protocol.Sandbox {
	if !async.IsClosed(s.adopted) {
		async.Wait(ctx, AdoptionTimeout, s.adopted)
	}
	return s.describe()
}

// AwaitAdoption waits for a new host to take the sandbox over, and reports whether it is running.
func (s *Sandbox) AwaitAdoption(ctx context.Context) bool {
	return async.Wait(ctx, stepTimeout, s.adopted) && s.guest() != nil
}

func (s *Sandbox) describe() protocol.Sandbox {
	r, running := s.Record(), s.conn.Load() != nil
	info := protocol.Sandbox{
		ID: r.ID, Name: r.Name, Project: r.Project, Backend: r.Backend, Checkout: r.Checkout,
		Branch: r.Branch, Target: r.Target, Workspace: r.Workspace, HostPath: r.HostPath, SSHHost: sshHost(r),
		Image: r.Image, Runtime: r.Runtime, Network: r.Network, Profile: r.Profile, Limits: r.Spec.Limits, SpecHash: r.SpecHash,
		Pinned: r.Pinned, Temporary: r.Temporary, CreatedAt: r.CreatedAt, LastUsedAt: s.leases.LastUse(), RemovedAt: r.RemovedAt,
	}
	info.Activity, info.Title = s.registry.agents.Activity(s)
	info.Expired = r.Expired && r.IsRemoved()
	if len(r.Ancestry) > 0 {
		info.ForkedFrom = &r.Ancestry[0]
	}
	if r.HasRemote() {
		info.Remote = r.Remote
	}
	if branch, head := s.monitor.Head(); running {
		info.Head = head
		if branch+head != "" && (branch != r.InsideBranch || branch == "") {
			info.Branch = branch
		}
	}
	if r.Phase == store.Live {
		drift, overlaps := s.drift.get(), s.monitor.Overlaps()
		info.Ports, info.Listening = s.Ports.Describe()
		info.Detached, info.Drift, info.Changed = r.Detached, drift.Hash != "", drift.Changes
		info.Operation = r.Operation
		info.Overlaps = overlaps[:min(len(overlaps), maxDescribedOverlaps)]
	}
	switch problem := s.health.get(); {
	case r.IsRemoved() || r.Phase == store.Purging && s.record.Deleted():
		info.State = protocol.StateRemoved
	case problem != nil:
		info.State, info.Problem = protocol.StateBroken, problem.Error()
	case !async.IsClosed(s.adopted):
		info.State, info.Problem = protocol.StateBroken, "the backend has not answered yet"
	case r.Phase == store.Creating || r.Phase == store.Restoring:
		info.State = protocol.StateCreating
	case running:
		info.State = protocol.StateRunning
	default:
		info.State = protocol.StateStopped
	}
	return info
}

// announce publishes the sandbox's description, and announceNewState does so only if its state has changed.
func (s *Sandbox) announce()         { s.publishDescription(true) }
func (s *Sandbox) announceNewState() { s.publishDescription(false) }

func (s *Sandbox) publishDescription(always bool) {
	s.announceMu.Lock()
	defer s.announceMu.Unlock()
	if info := s.describe(); always || info.State != s.announced {
		s.announced = info.State
		s.registry.Events.Publish(info.Project, Event{Sandbox: &info})
		s.registry.agents.Announced(s)
	}
}

// warn tells the caller, or else every client of the project.
func (s *Sandbox) warn(caller Caller, format string, args ...any) {
	if caller.Reporter != nil {
		caller.Warn(fmt.Sprintf(format, args...))
	} else {
		s.registry.Events.Warn(s.Record().Project, format, args...)
	}
}

// logFailure is for work that no caller waits for.
func (s *Sandbox) logFailure(what string, err error) {
	if err != nil {
		s.registry.Log.Error("could not "+what, "sandbox", s.ID(), "error", err)
	}
}

// checkout returns the sandbox's checkout for one operation.
func (s *Sandbox) checkout(caller Caller) *checkout.Host {
	r, c := s.registry, s.record.Checkout()
	c.Caller, c.Unmade = r.Guard.Host(caller), s.Record().Phase == store.Creating
	c.Hide, c.SetUpFiles = s.Record().Layout.Hide, s.Record().Guards.SetUpFiles
	c.Save = func(state checkout.State) error {
		defer s.monitor.MarkDirty() // the target may have moved
		if !reflect.DeepEqual(state.Operation, s.Record().Operation) {
			defer s.announce()
		}
		return s.record.Update(func(r *store.Record) { r.State = state })
	}
	c.BeforeOverwrite = func(ctx context.Context, live *checkout.Live, what string, paths ...string) (string, error) {
		return beforeOverwrite(ctx, s.checkpoints(caller, live), what, paths...)
	}
	c.Others = checkout.Others{Worktrees: r.worktrees(), UploadPack: r.UploadPack, Sharing: r.guestSharing, ScriptPaths: hostguard.ScriptPaths}
	c.IsSandboxTree = r.Guard.IsBerths
	c.Reviewed = func() []string { return r.reviewedCommits(c.CommonDir) }
	c.CheckConfig = func(accept bool) error { return r.checkGitGuards(c.CommonDir, accept) }
	c.Pools = func() []hostrepo.Pool { return r.poolsBeside(s, c.CommonDir) }
	for _, other := range r.All() {
		record := other.Record()
		if other != s && record.HoldsName() && (record.HasWorktree() || record.BranchReleased) && record.CommonDir == c.CommonDir {
			c.Branches = append(c.Branches, git.Heads+record.Branch)
		}
		for _, mount := range record.Spec.Mounts {
			if other != s || !c.Unmade {
				c.Mounted = append(c.Mounted, mount.Source)
			}
		}
	}
	return c
}

func now() time.Time { return time.Now().UTC() }

// stepTimeout bounds a step that must go on after its caller has left.
const stepTimeout = 2 * time.Minute

// uncancelled is for clearing up, and for backend calls whose outcome must be
// known: an engine goes on with a request that its client has given up.
func uncancelled(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), stepTimeout)
}
