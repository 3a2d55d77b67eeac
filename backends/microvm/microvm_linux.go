package microvm

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/hostdirs"
	"github.com/berth/berth/backends/internal/onhost"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
)

const (
	// stopTimeout covers the guest's grace, and the writing of what the kernel still holds.
	stopTimeout = 20 * time.Second
	// diskSize is what may be written outside the volumes. The file is sparse.
	diskSize = 64 << 30
)

// Backend runs each instance in a machine of its own.
type Backend struct {
	store
	backends.ProgramChecker
	// ImageStore is source. The methods that take a placement are overridden, to pass on the engine's part of it.
	backends.ImageStore
	dir    string
	guests *guest.Binaries
	source backends.ImageSource
	// making has, by directory, a channel that serves as the lock for making it.
	making sync.Map
}

type store = onhost.Store

var _ backends.Backend = (*Backend)(nil)

// New returns a backend whose state is in dir, a path with no links in it. It gets images from source, which it does not close.
func New(dir string, guests *guest.Binaries, source backends.ImageSource) *Backend {
	sandboxes := store{Dirs: hostdirs.Dirs(filepath.Join(dir, "sandboxes")), Grace: stopTimeout}
	return &Backend{store: sandboxes, ImageStore: source, dir: dir, guests: guests, source: source}
}

// placement is what Resolve decides. It has Tools or an Image.
type placement struct {
	Machine machine          `json:"machine"`
	Tools   *toolchain.Tools `json:"tools,omitempty"`
	Image   *image           `json:"image,omitempty"`
}

func readPlacement(raw json.RawMessage) (p placement, err error) {
	if err := json.Unmarshal(raw, &p); err != nil {
		return p, fmt.Errorf("read what the sandbox's machine is made of: %w", err)
	}
	return p, nil
}

// Properties implements backends.Backend.
func (*Backend) Properties() backends.Properties {
	return backends.Properties{Name: "microvm", Images: true, OwnRoot: true, HostRoot: true,
		OwnMounts: true, OuterMounts: true, OwnKernel: true, Boots: true, Root: true}
}

// Check implements backends.Backend. It boots nothing.
func (b *Backend) Check(ctx context.Context, caller backends.Caller) protocol.Check {
	m, err := findMachine(ctx, caller, backends.Request{})
	if err == nil {
		err = onhost.Probe(b.dir, b.guests)
	}
	return backends.Checked("microvm", fmt.Sprintf("%s under %s, with %s and %s", m.Kernel.Path, m.Accel, m.QEMU, m.Virtiofsd), err)
}

// Resolve implements backends.Backend.
func (b *Backend) Resolve(ctx context.Context, caller backends.Caller, req backends.Request) (resolved backends.Resolved, err error) {
	var p placement
	if p.Machine, err = findMachine(ctx, caller, req); err != nil {
		return resolved, err
	}
	if req.Image != "" {
		resolved, p.Image, err = b.resolveImage(ctx, caller, req, p.Machine)
	} else if old, _ := readPlacement(req.Previous); req.KeepTools && old.Tools != nil {
		p.Tools = old.Tools
	} else {
		p.Tools = &toolchain.Tools{}
		*p.Tools, resolved.Seeds = toolchain.NewSearch(caller.Env, req).Find(caller.Untrusted)
	}
	resolved.Arch = runtime.GOARCH
	if err == nil {
		resolved.Placement, err = json.Marshal(p)
	}
	return resolved, err
}

// Create implements backends.Backend.
func (b *Backend) Create(ctx context.Context, caller backends.Caller, spec backends.Spec) error {
	p, err := readPlacement(spec.Placement)
	_, _, sizeErr := size(spec.Limits)
	if err := cmp.Or(err, sizeErr, b.checkImage(p.Image), b.checkPrograms(p.Machine)); err != nil {
		return err
	}
	in := b.Instance(spec)
	if err := b.Make(caller, spec, string(in)); err != nil {
		return err
	}
	if err := makeDisk(ctx, p.Machine, in.Path(writtenDisk), diskSize); err != nil {
		return err
	}
	return os.MkdirAll(in.Scratch(), 0o700)
}

func (b *Backend) checkPrograms(m machine) error {
	_, err := b.CheckPrograms("", m.QEMU, m.Virtiofsd, m.Mkfs)
	return err
}

func makeDisk(ctx context.Context, m machine, name string, size int64) error {
	err := errors.Join(os.WriteFile(name, nil, 0o600), os.Truncate(name, size))
	if err == nil {
		// Holes read as zeroes, so nothing needs to be cleared.
		_, err = output(ctx, m.Mkfs, "-q", "-F", "-m", "0", "-b", "4096", "-I", "256", "-O", "sparse_super2,^resize_inode",
			"-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0", name)
	}
	if err != nil {
		return fmt.Errorf("make the machine's disk: %w", err)
	}
	return nil
}

// Start implements backends.Backend.
func (b *Backend) Start(ctx context.Context, spec backends.Spec) error {
	if needed, err := b.NeedsStart(ctx, spec); !needed {
		return err
	}
	p, err := readPlacement(spec.Placement)
	if err := cmp.Or(err, b.checkImage(p.Image), b.checkPrograms(p.Machine)); err != nil {
		return err
	}
	bootFiles, err := b.ensureBootFiles(ctx, p.Machine.Kernel, spec.Guest)
	if err != nil {
		return err
	}
	in, l := b.Instance(spec), newLayout(p.Machine, bootFiles)
	l.addDisk(writtenDisk, in.Path(writtenDisk), false)
	l.addMounts(spec, b.Volumes(spec))
	l.setup.Hostname, l.Image = spec.Hostname, p.Image != nil
	if l.Image {
		l.addDisk(imageDisk, filepath.Join(b.imageDir(p.Image.ID), imageDisk), true)
		l.setup.Env = p.Image.Env
	} else {
		root := onhost.Root(b.PresentTools(spec, *p.Tools, b.Untrusted()), spec.Hostname)
		l.Nest("/"+ownShare+rootDir, root)
		l.setup.Env = root.Env
	}
	return l.boot(ctx, in, p.Machine, spec, p.Machine.BootTimeout)
}

// boot returns once the init answers. If it never does, the machine is ended.
func (l *layout) boot(ctx context.Context, in onhost.Instance, m machine, spec backends.Spec, timeout time.Duration) error {
	config, err := l.finish(m, spec.Limits)
	if err == nil {
		err = in.Start(ctx, spec.Guest, config, nil, nil, Verb, roleServers)
	}
	if err != nil {
		return err
	}
	// The configured boot timeout replaces the deadline of ctx, which suits faster backends. A cancellation still counts.
	timed, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.Canceled) {
			cancel()
		}
	})()
	conn, err := dial(timed, in, forPing)
	if err == nil {
		defer conn.Close()
		defer context.AfterFunc(timed, func() { _ = conn.Close() })()
		if _, err = io.ReadFull(conn, make([]byte, 1)); err == nil {
			return nil
		}
	}
	how, console := "ended as it booted", &backends.Transcript{}
	if timed.Err() != nil {
		how = fmt.Sprint("did not boot within ", timeout)
	}
	if err := in.Stop(0); err != nil || errors.Is(timed.Err(), context.Canceled) {
		return cmp.Or(err, timed.Err())
	}
	text, _ := os.ReadFile(in.Log()) // without it, there is only less to say
	_, _ = console.Write(text)
	return console.Failure(protocol.KindUnavailable, "the microvm %s", how).
		WithHint("`berth doctor` names its kernel and programs; [microvm] in the config has kernel, accel and boot_timeout")
}

func dial(ctx context.Context, in onhost.Instance, purpose byte) (net.Conn, error) {
	conn, err := in.Dial(ctx)
	if err != nil {
		return nil, err
	}
	if _, err := conn.Write([]byte{purpose}); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// Connect implements backends.Backend.
func (b *Backend) Connect(ctx context.Context, spec backends.Spec, env protocol.Env) (*guest.Client, error) {
	return b.connect(ctx, spec, env, forUser)
}

// ConnectRoot implements backends.Backend.
func (b *Backend) ConnectRoot(ctx context.Context, spec backends.Spec, env protocol.Env) (*guest.Client, error) {
	return b.connect(ctx, spec, env, forRoot)
}

func (b *Backend) connect(ctx context.Context, spec backends.Spec, env protocol.Env, purpose byte) (*guest.Client, error) {
	conn, err := dial(ctx, b.Instance(spec), purpose)
	if err != nil {
		return nil, err
	}
	return guest.Connect(ctx, conn, env)
}

// Cover implements backends.Coverer. The machine sees its mounts through the jail's liveShare.
func (b *Backend) Cover(ctx context.Context, spec backends.Spec, covers []backends.Cover) error {
	covers = slices.Clone(covers)
	for i := range covers {
		covers[i].Target = "/" + liveShare + covers[i].Target
	}
	return b.store.Cover(ctx, spec, covers)
}

// recentlyWanted keeps a prune from taking files that a create has just made, and has not yet recorded.
const recentlyWanted = time.Hour

// Leftovers implements backends.Backend.
func (b *Backend) Leftovers(ctx context.Context, caller backends.Caller, known backends.Known) ([]backends.Leftover, error) {
	found, err := b.store.Leftovers(ctx, caller, known)
	var used []string
	for _, spec := range known.Specs {
		if p, err := readPlacement(spec.Placement); err == nil {
			used = append(used, b.bootFiles(p.Machine.Kernel, spec.Guest))
			if p.Image != nil {
				used = append(used, b.imageDir(p.Image.ID))
			}
		}
	}
	for _, kind := range []string{"boot", "images"} {
		entries, _ := os.ReadDir(filepath.Join(b.dir, kind)) // there may be none
		for _, entry := range entries {
			dir := filepath.Join(b.dir, kind, entry.Name())
			if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > recentlyWanted && !slices.Contains(used, dir) {
				remove := func(context.Context) error { return removeScratch(dir) }
				found = append(found, backends.Leftover{What: "the microvm's files in " + dir, Remove: remove})
			}
		}
	}
	return found, err
}

// removeScratch ends the machine that an earlier host may have left at work in a directory, and deletes that.
func removeScratch(dir string) error {
	if err := onhost.Instance(dir).Stop(0); err != nil {
		return err
	}
	return os.RemoveAll(dir)
}
