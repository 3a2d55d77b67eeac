package native

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/hostdirs"
	"github.com/berth/berth/backends/internal/jail"
	"github.com/berth/berth/backends/internal/onhost"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
)

// Verb is the argument with which the guest program must call Main.
const Verb = jail.Verb

// Main is the first step of every sandbox's process 1. It returns only if it fails.
func Main() error { return jail.Main() }

// stopTimeout exceeds the grace that the guest gives its processes.
const stopTimeout = 5 * time.Second

// Backend runs each instance's guest in a jail.
type Backend struct {
	store
	backends.ProgramChecker
	guests *guest.Binaries
}

type store = onhost.Store

var _ backends.Backend = (*Backend)(nil)

// New returns a backend whose state is in dir, a path with no links in it. Check takes its guest from guests.
func New(dir string, guests *guest.Binaries) *Backend {
	return &Backend{store: store{Dirs: hostdirs.Dirs(dir), Grace: stopTimeout}, guests: guests}
}

// Properties implements backends.Backend.
func (*Backend) Properties() backends.Properties {
	return backends.Properties{Name: "native", OwnRoot: true, HostRoot: true, OwnMounts: true}
}

// Check implements backends.Backend by building a jail.
func (b *Backend) Check(context.Context, backends.Caller) protocol.Check {
	return backends.Checked("native", "user namespaces and seccomp work", onhost.Probe(string(b.Dirs), b.guests))
}

// Resolve implements backends.Backend.
func (*Backend) Resolve(_ context.Context, caller backends.Caller, req backends.Request) (backends.Resolved, error) {
	if req.KeepTools {
		return backends.Resolved{Arch: runtime.GOARCH, Placement: req.Previous}, nil
	}
	tools, seeds := toolchain.NewSearch(caller.Env, req).Find(caller.Untrusted)
	placement, err := json.Marshal(tools)
	return backends.Resolved{Arch: runtime.GOARCH, Placement: placement, Seeds: seeds}, err
}

// Create implements backends.Backend.
func (b *Backend) Create(ctx context.Context, caller backends.Caller, spec backends.Spec) error {
	limits, err := planLimits(ctx, spec.Limits)
	if err != nil {
		return err
	}
	if limits.uncapped != nil {
		caller.Warn("the sandbox's processes cannot be capped: " + limits.uncapped.Error())
	}
	in := b.Instance(spec)
	return b.Make(caller, spec, in.Path("tmp"), in.Path("var-tmp"), in.Scratch())
}

// Start implements backends.Backend.
func (b *Backend) Start(ctx context.Context, spec backends.Spec) error {
	if needed, err := b.NeedsStart(ctx, spec); !needed {
		return err
	}
	var tools toolchain.Tools
	if err := json.Unmarshal(spec.Placement, &tools); err != nil {
		return fmt.Errorf("read the sandbox's list of tools: %w", err)
	}
	limits, err := planLimits(ctx, spec.Limits)
	if err != nil {
		return err
	}
	in := b.Instance(spec)
	return in.Start(ctx, spec.Guest, jail.Config{}, func(config *jail.Config) (err error) {
		// What the managers install outlasts an instance, as it would in the home.
		installs := filepath.Join(filepath.Dir(string(in)), "tools")
		*config, err = onhost.RootWithOwn(b.PresentTools(spec, tools, b.Untrusted()), spec.Hostname, installs, spec.Mounts...)
		config.Processes, config.WritableRun = limits.processes, true
		temporary := []backends.Mount{{Source: in.Path("tmp"), Target: "/tmp"}, {Source: in.Path("var-tmp"), Target: "/var/tmp"}}
		config.Bind(slices.Concat(temporary, b.Volumes(spec), spec.Mounts)...)
		return err
	}, limits.groups, guest.Verb, guest.RoleInit)
}

// Connect implements backends.Backend.
func (b *Backend) Connect(ctx context.Context, spec backends.Spec, env protocol.Env) (*guest.Client, error) {
	conn, err := b.Instance(spec).Dial(ctx)
	if err != nil {
		return nil, err
	}
	return guest.Connect(ctx, conn, env)
}

// ConnectRoot implements backends.Backend.
func (*Backend) ConnectRoot(context.Context, backends.Spec, protocol.Env) (*guest.Client, error) {
	return nil, protocol.Errorf(protocol.KindUnsupported, "the native backend has no root user")
}
