// Package sbx runs a sandbox in Docker Sandboxes, through its CLI. It knows nothing of git, agents or editors.
//
// Volumes are directories of the host, since sbx deletes all else with a sandbox. sbx's own network is
// closed, so that berth's proxy is the only way out. It is written from sbx's documents, and has not been run against it.
package sbx

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/hostdirs"
	"github.com/berth/berth/backends/internal/piped"
	"github.com/berth/berth/rpc/protocol"
)

const untried = "this backend has not been run against the real program"

// closed shuts sbx's own ways out of a sandbox: its network, the MCP servers that its gateway would let a program find and
// call on the host, and the store of skills that all its sandboxes share.
var closed = []string{"--deny-network", "**", "--static-mcp", "none", "--skills", "off"}

// Backend keeps nothing of a sandbox in memory.
type Backend struct {
	*backends.ProgramChecker
	dirs hostdirs.Dirs
}

var _ backends.Backend = Backend{}

// New returns a backend whose state is in dir, a path with no links in it.
func New(dir string) Backend { return Backend{&backends.ProgramChecker{}, hostdirs.Dirs(dir)} }

// placement is what Resolve decides.
type placement struct {
	cli
	Template string `json:"template,omitempty"`
}

func (b Backend) readPlacement(spec backends.Spec) (p placement, err error) {
	if err := json.Unmarshal(spec.Placement, &p); err != nil {
		return p, fmt.Errorf("read which sbx the sandbox is in: %w", err)
	}
	path, err := b.CheckPrograms(p.Env.Get("PATH"), p.Program)
	p.Env = p.Env.With("PATH=" + path)
	return p, err
}

func nameOf(spec backends.Spec) string { return fmt.Sprintf("berth-%s-%d", spec.ID, spec.Instance) }

// Properties implements backends.Backend.
func (Backend) Properties() backends.Properties {
	return backends.Properties{Name: "sbx", Images: true, OwnRoot: true, OwnKernel: true, Root: true}
}

// Check implements backends.Backend.
func (Backend) Check(ctx context.Context, caller backends.Caller) protocol.Check {
	c, err := findCLI(caller)
	var version string
	if err == nil {
		version, err = c.version(ctx)
	}
	if err == nil {
		_, err = c.status(ctx, "")
	}
	return backends.Checked("sbx", "sbx "+version+"; "+untried, err)
}

// Resolve implements backends.Backend. sbx does not tell a template's id, so its name stands for that.
func (Backend) Resolve(ctx context.Context, caller backends.Caller, req backends.Request) (resolved backends.Resolved, err error) {
	p := placement{Template: req.Image}
	if strings.HasPrefix(p.Template, "-") {
		return resolved, protocol.Errorf(protocol.KindInvalidParams, "%q is not an image name", p.Template)
	}
	if p.cli, err = findCLI(caller); err == nil {
		_, err = p.version(ctx)
	}
	resolved.Arch, resolved.ImageID = runtime.GOARCH, req.Image
	if err == nil {
		resolved.Placement, err = json.Marshal(p)
	}
	return resolved, err
}

func limitArgs(limits protocol.Limits) (args []string, err error) {
	if limits.Pids != 0 || limits.CPUs != math.Trunc(limits.CPUs) || limits.Memory != 0 && limits.Memory < 512<<20 {
		return nil, protocol.Errorf(protocol.KindUnsupported, "sbx takes a whole number of cpus, memory from 512m, and no pid limit")
	}
	if limits.CPUs != 0 {
		args = append(args, "--cpus", fmt.Sprint(limits.CPUs))
	}
	if limits.Memory != 0 {
		args = append(args, "--memory", fmt.Sprint(int64(limits.Memory)>>20, "m"))
	}
	return args, nil
}

// mountArgs orders the mounts so that none hides a deeper one.
func mountArgs(mounts []backends.Mount) (args []string, err error) {
	slices.SortStableFunc(mounts, func(a, b backends.Mount) int { return cmp.Compare(len(a.Target), len(b.Target)) })
	for _, mount := range mounts {
		if strings.Contains(mount.Source+mount.Target, ":") {
			return nil, protocol.Errorf(protocol.KindUnsupported, "sbx cannot mount %s at %s, since it takes a colon for a separator",
				mount.Source, mount.Target)
		}
		args = append(args, mount.Source+":"+mount.Target+map[bool]string{true: ":ro"}[mount.ReadOnly])
	}
	return args, nil
}

// Create implements backends.Backend.
func (b Backend) Create(ctx context.Context, caller backends.Caller, spec backends.Spec) error {
	// sbx's first path is always writable, and at its own place. So that is an empty directory.
	first, program := filepath.Join(b.dirs.InstanceDir(spec), "empty"), b.guestDir(spec)
	p, err := b.readPlacement(spec)
	limits, limitErr := limitArgs(spec.Limits)
	mounts, mountErr := mountArgs(slices.Concat(b.dirs.Volumes(spec), spec.Mounts,
		[]backends.Mount{{Source: program, Target: path.Dir(guest.Path), ReadOnly: true}}))
	if err := cmp.Or(err, limitErr, mountErr); err != nil {
		return err
	}
	if err := b.dirs.Make(caller, spec, first, program); err != nil {
		return err
	}
	if err := b.installGuest(spec); err != nil {
		return err
	}
	args := slices.Concat([]string{"--no-input", "create", "--no-progress", "--name", nameOf(spec)}, closed, limits)
	if p.Template != "" {
		args = append(args, "--template", p.Template)
	}
	caller.Progress("creating the sandbox in sbx", 0)
	if err := p.run(ctx, "create the sandbox", nil, slices.Concat(args, []string{"shell", first}, mounts)...); err != nil {
		return err
	}
	return p.change(ctx, "stop the new sandbox", "stop", nameOf(spec))
}

// guestDir is mounted in the sandbox, and holds only the guest program.
func (b Backend) guestDir(spec backends.Spec) string {
	return filepath.Join(b.dirs.InstanceDir(spec), "guest")
}

// installGuest links spec.Guest into the directory of an instance that is not running.
func (b Backend) installGuest(spec backends.Spec) error {
	program := filepath.Join(b.guestDir(spec), path.Base(guest.Path))
	_ = os.Remove(program) // if an earlier guest is still there, the link fails
	if err := errors.Join(os.Chmod(b.guestDir(spec), 0o755), os.Link(spec.Guest, program)); err != nil {
		return fmt.Errorf("place the guest program: %w", err)
	}
	return nil
}

func (b Backend) find(ctx context.Context, spec backends.Spec) (p placement, status backends.Status, err error) {
	if p, err = b.readPlacement(spec); err == nil {
		status, err = p.status(ctx, nameOf(spec))
	}
	return p, status, err
}

// Status implements backends.Backend.
func (b Backend) Status(ctx context.Context, spec backends.Spec) (backends.Status, error) {
	_, status, err := b.find(ctx, spec)
	return status, err
}

// Start implements backends.Backend. Started by anything but `run`, a sandbox stops itself once nothing is attached.
func (b Backend) Start(ctx context.Context, spec backends.Spec) error {
	p, status, err := b.find(ctx, spec)
	if err != nil || status == backends.Missing {
		return cmp.Or(err, backends.ErrMissing)
	}
	if status == backends.Stopped {
		if err := b.installGuest(spec); err != nil {
			return err
		}
	}
	return p.run(ctx, "start the sandbox", nil, "run", "-d", "--name", nameOf(spec))
}

// Connect implements backends.Backend. The first connection starts the guest.
func (b Backend) Connect(ctx context.Context, spec backends.Spec, env protocol.Env) (*guest.Client, error) {
	return b.connect(ctx, spec, env, guest.RoleStartDaemon)
}

// ConnectRoot implements backends.Backend.
func (b Backend) ConnectRoot(ctx context.Context, spec backends.Spec, env protocol.Env) (*guest.Client, error) {
	return b.connect(ctx, spec, env, guest.RoleOnce, guest.OwnKernel)
}

func asRoot(spec backends.Spec, role ...string) []string {
	return append([]string{"exec", "-i", "-u", "0", nameOf(spec), guest.Path, guest.Verb}, role...)
}

func (b Backend) connect(ctx context.Context, spec backends.Spec, env protocol.Env, role ...string) (*guest.Client, error) {
	// An exec would start one that is stopped.
	p, status, err := b.find(ctx, spec)
	if err != nil || status != backends.Running {
		return nil, cmp.Or(err, errors.New("the sandbox is not running in sbx"))
	}
	conn, err := piped.Start(p.command(context.WithoutCancel(ctx), asRoot(spec, role...)...))
	if err != nil {
		return nil, err
	}
	client, err := guest.Connect(ctx, conn, env)
	if reason := conn.Failure(); err != nil && reason != nil {
		return nil, protocol.Errorf(protocol.KindUnavailable, "sbx could not run the guest: %v", reason)
	}
	return client, err
}

// Stop implements backends.Backend.
func (b Backend) Stop(ctx context.Context, spec backends.Spec) error {
	p, status, err := b.find(ctx, spec)
	if err != nil || status != backends.Running {
		return err
	}
	_ = p.run(ctx, "end the sandbox's processes", nil, asRoot(spec, guest.RoleStopDaemon)...) // if this fails, the stop kills them
	return p.change(ctx, "stop the sandbox", "stop", nameOf(spec))
}

// Discard implements backends.Backend.
func (b Backend) Discard(ctx context.Context, spec backends.Spec) error {
	p, err := b.readPlacement(spec)
	if err != nil {
		return err
	}
	return b.dirs.Discard(ctx, spec, p.remove)
}

// Purge implements backends.Backend.
func (b Backend) Purge(ctx context.Context, spec backends.Spec) error {
	p, err := b.readPlacement(spec)
	if err != nil {
		return err
	}
	return b.dirs.Purge(ctx, spec.ID, p.remove)
}

// Sizes implements backends.Backend. It counts the volumes, since sbx does not tell the size of the rest.
func (b Backend) Sizes(ctx context.Context, specs []backends.Spec) (map[string]int64, error) {
	return b.dirs.Sizes(ctx, specs)
}

// Leftovers implements backends.Backend. It goes by berth's directories, since sbx has no labels.
func (b Backend) Leftovers(_ context.Context, caller backends.Caller, known backends.Known) ([]backends.Leftover, error) {
	return b.dirs.Leftovers(known, func(ctx context.Context, spec backends.Spec) error {
		c, err := findCLI(caller)
		if err != nil {
			return err
		}
		return c.remove(ctx, spec)
	})
}

// Close implements backends.Backend.
func (Backend) Close() error { return nil }
