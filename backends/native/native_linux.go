package native

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strconv"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/jail"
	"github.com/berth/berth/rpc/protocol"
)

// Verb is the argument with which the guest program must call Main.
const Verb = jail.Verb

// Main is the first step of every sandbox's process 1. It returns only if it fails.
func Main() error { return jail.Main() }

// Backend keeps each sandbox in a directory: ID/volumes/NAME and ID/instance-N.
type Backend struct {
	dir    string
	guests *guest.Binaries
}

var _ backends.Backend = (*Backend)(nil)

// New returns a backend whose state is in dir, a path with no links in it. Check takes its guest from guests.
func New(dir string, guests *guest.Binaries) *Backend { return &Backend{dir: dir, guests: guests} }

// Properties implements backends.Backend.
func (*Backend) Properties() backends.Properties { return backends.Properties{Name: "native"} }

// Close implements backends.Backend.
func (*Backend) Close() error { return nil }

// Check implements backends.Backend by building a jail.
func (b *Backend) Check(context.Context, backends.Caller) protocol.Check {
	return backends.Checked("native", "user namespaces and seccomp work", b.probe())
}

func (b *Backend) probe() error {
	program, err := b.guests.Install(runtime.GOARCH)
	if err != nil {
		return err
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	if err := os.MkdirAll(b.dir, 0o700); err != nil {
		return err
	}
	config := jailConfig(backends.Spec{Hostname: "probe", Guest: program}, systemView(nil), b.dir)
	config.Args = []string{guest.Path, guest.Verb, guest.RoleOnce}
	process, err := jail.Start(config, jail.Launch{Berth: program, Log: null, File: null, Record: func(int) error { return nil }})
	if err != nil {
		return err
	}
	state, err := process.Wait()
	if err == nil && !state.Success() {
		err = fmt.Errorf("the guest does not run in a jail: %s", state)
	}
	return err
}

// Resolve implements backends.Backend.
func (*Backend) Resolve(_ context.Context, caller backends.Caller, req backends.Request) (backends.Resolved, error) {
	placement, err := json.Marshal(findTools(caller, req))
	return backends.Resolved{Arch: runtime.GOARCH, Placement: placement}, err
}

// Create implements backends.Backend.
func (b *Backend) Create(_ context.Context, caller backends.Caller, spec backends.Spec) error {
	in := b.instance(spec)
	dirs := []string{in.path("root")}
	for _, mount := range b.ownMounts(spec) {
		dirs = append(dirs, mount.Source)
	}
	for _, volume := range spec.Volumes {
		if _, err := os.Stat(b.volume(spec, volume)); err != nil {
			backends.WarnLostVolume(caller, spec, volume)
		}
	}
	for _, dir := range dirs {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
	}
	return nil
}

// ownMounts are the directories that this backend keeps for an instance.
func (b *Backend) ownMounts(spec backends.Spec) []backends.Mount {
	in := b.instance(spec)
	mounts := []backends.Mount{{Source: in.path("tmp"), Target: "/tmp"}, {Source: in.path("var-tmp"), Target: "/var/tmp"}}
	for _, volume := range spec.Volumes {
		mounts = append(mounts, backends.Mount{Source: b.volume(spec, volume), Target: volume.Target})
	}
	return mounts
}

const sharedPrefix = "shared-"

func (b *Backend) volume(spec backends.Spec, volume backends.Volume) string {
	if volume.Shared {
		return filepath.Join(b.dir, sharedPrefix+volume.Name)
	}
	return filepath.Join(b.dir, spec.ID, "volumes", volume.Name)
}

func (b *Backend) instance(spec backends.Spec) instance {
	return instance(filepath.Join(b.dir, spec.ID, "instance-"+strconv.Itoa(spec.Instance)))
}

// Start implements backends.Backend.
func (b *Backend) Start(ctx context.Context, spec backends.Spec) error {
	switch status, err := b.Status(ctx, spec); {
	case err != nil || status == backends.Running:
		return err
	case status == backends.Missing:
		return backends.ErrMissing
	}
	var tools toolset
	if err := json.Unmarshal(spec.Placement, &tools); err != nil {
		return fmt.Errorf("read the sandbox's list of tools: %w", err)
	}
	in := b.instance(spec)
	spec.Mounts = append(b.ownMounts(spec), spec.Mounts...)
	view := systemView(tools.Secret)
	view.add(tools.view)
	view.Masks = append(view.Masks, tools.strays()...)
	return in.start(spec.Guest, jailConfig(spec, view, in.path("root")))
}

// Connect implements backends.Backend.
func (b *Backend) Connect(ctx context.Context, spec backends.Spec, env protocol.Env) (*guest.Client, error) {
	conn, err := b.instance(spec).dial(ctx)
	if err != nil {
		return nil, fmt.Errorf("reach the sandbox's guest: %w", err)
	}
	return guest.Connect(ctx, conn, env)
}

// ConnectRoot implements backends.Backend.
func (*Backend) ConnectRoot(context.Context, backends.Spec, protocol.Env) (*guest.Client, error) {
	return nil, protocol.Errorf(protocol.KindUnsupported, "the native backend has no root user")
}

// Status implements backends.Backend.
func (b *Backend) Status(_ context.Context, spec backends.Spec) (backends.Status, error) {
	in := b.instance(spec)
	if _, err := os.Stat(in.path("root")); errors.Is(err, fs.ErrNotExist) {
		return backends.Missing, nil
	}
	process, err := in.process()
	if process == nil {
		return backends.Stopped, err
	}
	return backends.Running, process.Close()
}

// Stop implements backends.Backend.
func (b *Backend) Stop(_ context.Context, spec backends.Spec) error {
	return b.instance(spec).stop(true)
}

// Discard implements backends.Backend.
func (b *Backend) Discard(_ context.Context, spec backends.Spec) error {
	return b.instance(spec).discard()
}

func (in instance) discard() error {
	if err := in.stop(false); err != nil {
		return err
	}
	return backends.RemoveTree(string(in))
}

// Purge implements backends.Backend.
func (b *Backend) Purge(_ context.Context, spec backends.Spec) error {
	dir := filepath.Join(b.dir, spec.ID)
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range entries {
		if err := instance(filepath.Join(dir, entry.Name())).stop(false); err != nil {
			return err
		}
	}
	return backends.RemoveTree(dir)
}
