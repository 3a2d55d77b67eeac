// Package session owns the sandboxes' state and their life from create to purge.
// It works through the backend contract and the guest client, and knows no
// concrete backend and nothing of JSON-RPC or SSH.
package session

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/login"
	"github.com/berth/berth/session/internal/store"
	"github.com/berth/berth/session/internal/vault"
	"github.com/berth/berth/watch"
)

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
	// Released is called when a sandbox gives up its SSH host name. It may be nil.
	Released func(sshHost, id string)
}

// Registry is the set of one state directory's sandboxes.
type Registry struct {
	config   Config
	store    store.Store
	runStore store.Runs
	projects store.Projects
	builds   imageWork
	logins   *login.Profiles
	network  egress.Network
	vault    *vault.Vault
	lent     lentTokens
	// unreadable holds an error for each record that could not be loaded.
	unreadable []error
	// incomplete says that a sandbox's is among those.
	incomplete bool
	observers  observers
	feeds      feeds
	dirs       watch.Dirs
	// publishing is held while a port of the host is chosen.
	publishing sync.Mutex
	// trusting is held from reading a project's trust to writing it.
	trusting sync.Mutex
	// pruning is full during a prune, and upkeepDue asks for an automatic one.
	pruning, upkeepDue chan struct{}
	// overlapping is held while overlaps are worked out. It comes before mu.
	overlapping sync.Mutex
	// sweeping has a key for each project with a sweep under way.
	sweeping sync.Map

	// ctx ends at Close, and with it the goroutines that workers counts.
	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup

	// mu guards sandboxes and runs, and makes taking a name atomic. It comes before a
	// Sandbox's own, and is never held over input or output.
	mu        sync.Mutex
	sandboxes []*Sandbox // oldest first
	runs      []*Run     // oldest first
}

// Open loads the records. In the background it adopts the sandboxes that are
// still running, and finishes or undoes whatever the last host left half done.
func Open(config Config) *Registry {
	r := &Registry{config: config, store: store.Store(filepath.Join(config.StateDir, "sandboxes")), network: egress.System()}
	r.ctx, r.cancel = context.WithCancel(context.Background())
	r.runStore, r.logins = store.Runs(filepath.Join(config.StateDir, "runs")), r.openLogins()
	r.projects, r.pruning, r.upkeepDue = store.Projects(filepath.Join(config.StateDir, "projects")), make(chan struct{}, 1), make(chan struct{}, 1)
	r.vault = &vault.Vault{Dir: filepath.Join(config.StateDir, "secrets"), Run: func(ctx context.Context, command []string, env protocol.Env) (string, error) {
		return r.askProgram(ctx, command, env, "")
	}}
	for _, backend := range config.Backends {
		if wary, ok := backend.(backends.Wary); ok {
			wary.Distrust(r.writableBySandboxes)
		}
	}
	records, unreadable := r.store.Load()
	slices.SortFunc(records, func(a, b store.Record) int { return a.CreatedAt.Compare(b.CreatedAt) })
	for _, record := range records {
		backend, err := r.backend(record.Backend)
		if err != nil {
			unreadable = append(unreadable, err)
			continue
		}
		r.sandboxes = append(r.sandboxes, newSandbox(r, backend, record))
	}
	r.unreadable, r.incomplete = append(unreadable, r.loadRuns()...), len(unreadable) > 0
	for _, err := range r.unreadable {
		config.Log.Error("skipping a record", "error", err)
	}
	for _, s := range r.all() {
		r.workers.Go(func() { s.adopt(r.ctx) })
	}
	for _, run := range r.allRuns() {
		if run.adopted {
			r.workers.Go(run.recover)
		}
	}
	r.workers.Go(r.upkeep)
	r.workers.Go(r.store.KeepReserve)
	return r
}

// Close lets go of the sandboxes and leaves them running. No call may be under way.
func (r *Registry) Close() error {
	r.cancel()
	r.workers.Wait()
	errs := []error{r.dirs.Close()}
	for _, backend := range r.config.Backends {
		errs = append(errs, backend.Close())
	}
	return errors.Join(errs...)
}

// Capabilities lists the choices that Create accepts.
func (r *Registry) Capabilities() protocol.Capabilities {
	return protocol.Capabilities{Backends: r.backendNames(), Checkouts: slices.Clone(checkout.Kinds)}
}

func (r *Registry) backendNames() []string {
	var names []string
	for _, backend := range r.config.Backends {
		names = append(names, backend.Properties().Name)
	}
	return names
}

func (r *Registry) backend(name string) (backends.Backend, error) {
	i := slices.Index(r.backendNames(), name)
	if i < 0 {
		return nil, errChoice("backend", name, r.backendNames())
	}
	return r.config.Backends[i], nil
}

func (r *Registry) all() []*Sandbox {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.sandboxes)
}

func (r *Registry) forget(s *Sandbox) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sandboxes = slices.DeleteFunc(r.sandboxes, func(other *Sandbox) bool { return other == s })
}

// adoptionPatience bounds how long a listing waits to learn the true state of a
// sandbox whose engine is slow to answer a new host.
const adoptionPatience = 3 * time.Second

// List describes sandboxes without waiting for any operation on them.
func (r *Registry) List(ctx context.Context, caller Caller, params protocol.ListParams) []protocol.Sandbox {
	chosen := slices.DeleteFunc(r.all(), func(s *Sandbox) bool { return !params.All && s.snapshot().Project != caller.Project() })
	for _, err := range r.unreadable {
		caller.warn(err.Error() + "; it is left out, and `berth doctor` says what to do")
	}
	brief, cancel := context.WithTimeout(ctx, adoptionPatience)
	defer cancel()
	if !params.Removed {
		var examined sync.WaitGroup
		examined.Go(func() { r.examine(brief, caller, chosen) })
		r.recountFor(brief, caller, params.All)
		examined.Wait()
	}
	listed := []protocol.Sandbox{}
	for _, s := range chosen {
		if info := s.Describe(brief); (info.State == protocol.StateRemoved) == params.Removed && !s.isPurged() {
			listed = append(listed, info)
		}
	}
	if params.Size {
		r.measure(ctx, caller, listed)
	}
	return listed
}

// Running counts the sandboxes that need a host: those that run, or may.
func (r *Registry) Running() int {
	count := 0
	for _, s := range r.all() {
		if s.needsHost() {
			count++
		}
	}
	return count
}
