// Package session owns the sandboxes and their life from create to purge. It works through the backend contract
// and the guest client, and knows no concrete backend and nothing of runs, JSON-RPC or SSH.
//
// A Sandbox can be described by anyone. Working in it takes a Lease, and changing its instance takes its
// operation lock, whose methods are on the type locked. docs/architecture.md gives the order of all locks.
package session

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/checkpoint"
	"github.com/berth/berth/session/internal/deps"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/events"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/image"
	"github.com/berth/berth/session/internal/login"
	"github.com/berth/berth/session/internal/monitor"
	"github.com/berth/berth/session/internal/network"
	"github.com/berth/berth/session/internal/ports"
	"github.com/berth/berth/session/internal/settings"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/vault"
)

type (
	// Caller is the client on whose behalf a request is made.
	Caller = hostguard.Caller
	// Reporter passes news of a request to the user. Its methods must not block.
	Reporter = backends.Reporter
	// Event is news of a project.
	Event = events.Event
)

// NewCaller describes a client that works in dir, an absolute path.
func NewCaller(dir string, env protocol.Env, configFile string) (Caller, error) {
	return hostguard.NewCaller(dir, env, configFile)
}

// Config is what a Registry is made from.
type Config struct {
	// StateDir has no links in it. The opener holds its lock.
	StateDir string
	// Backends are those on offer; the first is the default.
	Backends []backends.Backend
	Guests   *guest.Binaries
	Log      *slog.Logger
	// UploadPack is a berth command line that, given a sandbox's id and a path to
	// ignore, runs `git upload-pack` on its workspace.
	UploadPack []string
	// Copier is a berth command line that, given two paths, calls CopySpare.
	Copier []string
	// Released is called when a sandbox gives up its SSH host name. It may be nil.
	Released func(sshHost, id string)
}

// Registry is the set of one state directory's sandboxes, with the parts that they share. It is safe for concurrent use.
type Registry struct {
	Config
	Guard    hostguard.Guard
	Settings *settings.Loader
	Events   *events.Bus
	Network  *network.Host
	Logins   *login.Profiles
	Pruner   *Pruner
	// Workers are the goroutines that Close ends and waits for.
	Workers *async.Group

	store        store.Store
	images       *image.Builder
	ports        *ports.Host
	monitors     *monitor.Host
	checkpoints  *checkpoint.Host
	deps         *deps.Store
	configDoubts *store.ConfigDoubts
	// loaded are the sandboxes from Open until Start, which sets agents.
	loaded []*locked
	agents Agents
	// lostRecords says that some sandbox's record could not be read, so what belongs to that sandbox is unknown.
	lostRecords bool

	// namesMu is held from checking that a name, or the place of a worktree, is free to taking it.
	namesMu sync.Mutex
	// turns has a queue for each branch that checked merges wait for, and one for each sandbox's checks.
	turns async.Queues

	mu         sync.Mutex // guards the rest, and is never held over input or output
	sandboxes  []*Sandbox // oldest first
	unreadable []error
}

// Open loads the records. The caller must then call Start.
func Open(config Config) *Registry {
	in := func(name string) string { return filepath.Join(config.StateDir, name) }
	r := &Registry{Config: config, store: store.Store(in("sandboxes")), Events: &events.Bus{}, Workers: async.NewGroup()}
	r.Guard = r.guardExcept(nil)
	r.configDoubts = &store.ConfigDoubts{Projects: store.Projects(in("projects"))}
	r.Settings = &settings.Loader{Guard: r.Guard, Backends: r.Backends, Projects: store.Projects(in("projects")), Records: r.records}
	keys := &vault.Vault{Dir: in("secrets"), Run: func(ctx context.Context, command []string, env protocol.Env) (string, error) {
		return r.Guard.Output(ctx, command, env, "")
	}}
	internet := egress.System(in("test-server"))
	r.Network = &network.Host{Internet: internet, Guard: r.Guard, Vault: keys, Events: r.Events, Workers: r.Workers, Log: r.Log}
	r.Logins = r.openLogins(in("logins"))
	r.Pruner = &Pruner{registry: r, running: async.NewLock(), due: async.NewSignal()}
	r.images = &image.Builder{Guard: r.Guard, Workers: r.Workers}
	r.ports = &ports.Host{Events: r.Events, Workers: r.Workers, Records: r.records}
	r.monitors = &monitor.Host{Events: r.Events, Workers: r.Workers, Log: r.Log}
	r.checkpoints = &checkpoint.Host{Dir: in("checkpoints"), Workers: r.Workers, Log: r.Log}
	r.deps = deps.Open(in("deps"), r.Copier, r.Workers, r.Log)
	for _, backend := range config.Backends {
		if runner, ok := backend.(backends.ProgramRunner); ok {
			runner.SetUntrusted(r.Guard.Writable)
		}
	}
	records, unreadable := r.store.Load()
	slices.SortFunc(records, func(a, b store.Record) int { return a.CreatedAt.Compare(b.CreatedAt) })
	for _, record := range records {
		if backend, err := r.Settings.Backend(record.Backend); err != nil {
			unreadable = append(unreadable, err)
		} else {
			r.loaded = append(r.loaded, r.add(backend, record, hostguard.Unattended(record)))
		}
	}
	r.lostRecords = len(unreadable) > 0
	r.ReportUnreadable(unreadable)
	return r
}

// Start adopts, in the background, the sandboxes that are still running, and finishes or undoes whatever the last host left
// half done. Leases that were taken before it are respected from the first moment.
func (r *Registry) Start(agents Agents) {
	r.agents = agents
	for _, l := range r.loaded {
		r.Workers.Go(l.adopt)
	}
	r.loaded = nil
	r.Workers.Go(r.Pruner.maintain)
	r.Workers.Go(r.store.KeepReserve)
}

// Close lets go of the sandboxes and leaves them running. No call may be under way.
func (r *Registry) Close() error {
	r.Workers.Close()
	r.Logins.AwaitRenewals()
	errs := []error{r.monitors.Dirs.Close()}
	for _, backend := range r.Backends {
		errs = append(errs, backend.Close())
	}
	return errors.Join(errs...)
}

// Capabilities lists the choices that Create accepts.
func (r *Registry) Capabilities() protocol.Capabilities {
	return protocol.Capabilities{Backends: r.Settings.BackendNames(), Checkouts: slices.Clone(checkout.Kinds)}
}

// Greet tells the backends of a client that has just come.
func (r *Registry) Greet(caller Caller) {
	for _, backend := range r.Backends {
		if observer, ok := backend.(backends.ClientObserver); ok {
			observer.ObserveClient(caller.Env)
		}
	}
}

// ReportUnreadable has listings warn of stored records that could not be loaded.
func (r *Registry) ReportUnreadable(errs []error) {
	for _, err := range errs {
		r.Log.Error("skipping a record", "error", err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unreadable = slices.Concat(r.unreadable, errs)
}

// Unreadable has an error for each such record.
func (r *Registry) Unreadable() []error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.unreadable
}

// All lists every sandbox, removed ones too, oldest first.
func (r *Registry) All() []*Sandbox {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.sandboxes)
}

func (r *Registry) records() (records []store.Record) {
	for _, s := range r.All() {
		records = append(records, s.Record())
	}
	return records
}

// Running counts the sandboxes that need a host: those that run, or may.
func (r *Registry) Running() int {
	atRest := func(s *Sandbox) bool { return s.conn.Load() == nil && !s.opLock.Held() && !s.health.awaitsEngine() }
	return len(slices.DeleteFunc(r.All(), atRest))
}

// guardExcept returns a guard against every sandbox but one, which may be nil. It counts removed sandboxes,
// which may have left something behind, and instances that are only being made.
func (r *Registry) guardExcept(except *Sandbox) hostguard.Guard {
	return hostguard.Guard{StateDir: r.StateDir, Worktrees: r.worktreeDirs, Writable: func() (dirs []string) {
		for _, s := range r.All() {
			record := s.Record()
			mounts := record.Spec.Mounts
			for _, leftover := range record.Leftovers {
				mounts = slices.Concat(mounts, leftover.Mounts)
			}
			for _, mount := range mounts {
				if !mount.ReadOnly && s != except {
					dirs = append(dirs, mount.Source)
				}
			}
		}
		return dirs
	}}
}
