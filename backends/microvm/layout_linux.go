package microvm

import (
	"cmp"
	"encoding/json"
	"math"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/jail"
	"github.com/berth/berth/backends/internal/onhost"
	"github.com/berth/berth/rpc/protocol"
)

// Places in the jail. A share is a directory at its top.
const (
	// ownShare has what only this machine changes while it runs, and so may cache: the root and the volumes.
	// liveShare has every mount and volume at its target, and is read afresh.
	ownShare, liveShare = "own", "live"
	bootDir, diskDir    = "/vm/boot", "/vm/disks"
	planFile            = "/vm/plan.json"
	guestPath           = guest.Path
)

// Names in ownShare.
const rootDir, volumesDir, setupFile = "/root", "/volumes", "/setup.json"

// The disks. The first has what is written to the root, and the last is an image's archive on its way to the second.
const writtenDisk, imageDisk, archiveDisk = "written", "image", "archive"

var shares = []string{ownShare, liveShare}

func shareSocket(share string) string { return "/dev/shm/" + share + ".sock" }

// plan tells the supervisor what to start.
type plan struct {
	Servers map[string][]string `json:"servers"` // by share
	QEMU    []string            `json:"qemu"`
}

// setup tells the init what to make.
type setup struct {
	Hostname string       `json:"hostname"`
	Env      protocol.Env `json:"env"`
	// Image says that the root comes from imageDisk, and Unpack that filling that disk is all there is to do.
	Image  bool `json:"image,omitempty"`
	Unpack bool `json:"unpack,omitempty"`
	// Binds have their sources in the shares, and come from the top down.
	Binds []backends.Mount `json:"binds"`
	Pids  int64            `json:"pids,omitempty"`
	// Descriptors is how many a virtiofsd may hold.
	Descriptors uint64 `json:"descriptors"`
}

const (
	minMemory            = 256 << 20
	mostCPUs, mostMemory = 4, 4 << 30
)

// size is what the limits ask for, or else a share of the host. Memory is taken only as it is used.
func size(limits protocol.Limits) (cpus int, memory int64, err error) {
	switch {
	case limits.CPUs != math.Trunc(limits.CPUs):
		err = protocol.Errorf(protocol.KindUnsupported, "a microvm has a whole number of cpus, not %v", limits.CPUs)
	case limits.Memory != 0 && limits.Memory < minMemory:
		err = protocol.Errorf(protocol.KindUnsupported, "a microvm needs at least 256m of memory")
	}
	var host unix.Sysinfo_t
	_ = unix.Sysinfo(&host) // it cannot fail
	half := int64(host.Totalram) * int64(host.Unit) / 2
	return cmp.Or(int(limits.CPUs), min(runtime.NumCPU(), mostCPUs)),
		cmp.Or(int64(limits.Memory), max(minMemory, min(half, mostMemory))), err
}

// layout is a jail under construction, with what its machine is told.
type layout struct {
	jail.Config
	setup
	// disks says, by name, whether each disk is read-only.
	disks map[string]bool
}

func newLayout(m machine, bootFiles string) *layout {
	l := &layout{Config: onhost.Root(m.Programs, "microvm"), disks: map[string]bool{}}
	l.Bind(backends.Mount{Source: bootFiles, Target: bootDir, ReadOnly: true})
	// The share must be there even if it is empty.
	l.Files["/"+liveShare+"/.keep"] = ""
	l.FileServer = true
	if m.Accel == backends.AccelKVM {
		l.Devices = []string{"kvm"}
	}
	return l
}

func (l *layout) addDisk(name, file string, readOnly bool) {
	l.disks[name] = readOnly
	l.Bind(backends.Mount{Source: file, Target: diskDir + "/" + name, ReadOnly: readOnly})
}

// addMounts binds every mount and volume below liveShare. A read-only mount inside a writable one is thus enforced by
// the jail, where root in the machine cannot undo it. volumes are the host's directories for spec.Volumes.
func (l *layout) addMounts(spec backends.Spec, volumes []backends.Mount) {
	var inside []backends.Mount
	for i, mount := range slices.Concat(volumes, spec.Mounts) {
		source := "/" + liveShare + mount.Target
		l.Bind(backends.Mount{Source: mount.Source, Target: source, ReadOnly: mount.ReadOnly})
		if i < len(volumes) {
			source = "/" + ownShare + volumesDir + "/" + spec.Volumes[i].Name
			l.Bind(backends.Mount{Source: mount.Source, Target: source})
		}
		inside = append(inside, backends.Mount{Source: source, Target: mount.Target})
	}
	slices.SortStableFunc(inside, func(a, b backends.Mount) int { return cmp.Compare(len(a.Target), len(b.Target)) })
	for _, mount := range inside {
		// One that shows through the mount above it needs none of its own.
		shown := false
		for _, above := range l.setup.Binds {
			if backends.Within(mount.Target, above.Target) {
				shown = above.Source+mount.Target[len(above.Target):] == mount.Source
			}
		}
		if !shown {
			l.setup.Binds = append(l.setup.Binds, mount)
		}
	}
}

func (l *layout) finish(m machine, limits protocol.Limits) (jail.Config, error) {
	var descriptors unix.Rlimit
	cpus, memory, err := size(limits)
	if err := cmp.Or(err, unix.Getrlimit(unix.RLIMIT_NOFILE, &descriptors)); err != nil {
		return jail.Config{}, err
	}
	l.Pids, l.Descriptors = limits.Pids, min(descriptors.Max, 1<<20)
	p := plan{Servers: map[string][]string{}, QEMU: m.qemuArgs(cpus, memory, l.disks)}
	for _, share := range shares {
		p.Servers[share] = m.virtiofsdArgs(share, l.Descriptors)
	}
	for name, value := range map[string]any{planFile: p, "/" + ownShare + setupFile: l.setup} {
		text, err := json.Marshal(value)
		if err != nil {
			return jail.Config{}, err
		}
		l.Files[name] = string(text)
	}
	return l.Config, nil
}
