package jail

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
)

var (
	devices = []string{"null", "zero", "full", "random", "urandom", "tty"}
	// DescriptorLinks are those that every /dev has.
	DescriptorLinks = []backends.Link{
		{Path: "/dev/fd", Target: "/proc/self/fd"},
		{Path: "/dev/stdin", Target: "/proc/self/fd/0"},
		{Path: "/dev/stdout", Target: "/proc/self/fd/1"},
		{Path: "/dev/stderr", Target: "/proc/self/fd/2"},
	}
	// procSecrets tell of the host, and are readable by all or hold files that root's uid can read.
	procSecrets = []string{"acpi", "asound", "keys", "key-users", "latency_stats", "sched_debug", "scsi", "timer_list", "tty"}
)

// buildRoot assembles the root and makes it the only file system in sight.
func buildRoot(config Config) error {
	if err := unix.Mount("berth", config.Scratch, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755"); err != nil {
		return fmt.Errorf("mount the root: %w", err)
	}
	r := &root{dir: config.Scratch, sealed: []string{"/"}}
	links := slices.Concat(DescriptorLinks, []backends.Link{{Path: "/dev/ptmx", Target: "pts/ptmx"}}, config.Links)
	for _, step := range []func() error{
		func() error { return r.writeFiles(config.Files) },
		// Links are made before the mounts, so that no mount point takes the place
		// of one, and again after, for those that a mount has covered.
		func() error { return r.link(links) },
		r.mountProc,
		func() error { return r.mountDev(config.Devices) },
		func() error { return r.mountAll(config.Binds, config.Masks) },
		func() error { return r.link(links) },
		r.seal,
		r.pivot,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (r *root) writeFiles(files map[string]string) error {
	for path, content := range files {
		path = filepath.Join(r.dir, path)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644)); err != nil {
			return err
		}
	}
	return nil
}

// mountAll goes from the top down, so that no mount hides a deeper one.
func (r *root) mountAll(binds []Bind, masks []string) error {
	all := slices.Clone(binds)
	for _, path := range masks {
		all = append(all, Bind{Mount: backends.Mount{Target: path}})
	}
	slices.SortStableFunc(all, func(a, b Bind) int { return cmp.Compare(len(a.Target), len(b.Target)) })
	for _, b := range all {
		if b.Source == "" {
			if err := r.mask(b.Target); err != nil {
				return fmt.Errorf("hide %s: %w", b.Target, err)
			}
			continue
		}
		attr := uint64(unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV)
		if b.ReadOnly {
			attr |= unix.MOUNT_ATTR_RDONLY
		}
		if err := r.bind(b.Source, b.Target, attr); err != nil && (!b.Optional || !isAbsent(err)) {
			return fmt.Errorf("mount %s at %s: %w", b.Source, b.Target, err)
		}
	}
	return nil
}

// mountProc must come before the old root is gone, or the kernel refuses it.
// If the host's user is root, the sandbox's uid owns all of /proc, so whatever
// is not about its own processes is made read-only or hidden.
func (r *root) mountProc() error {
	if err := r.mountNew("proc", "/proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return err
	}
	proc := filepath.Join(r.dir, "proc")
	// A user namespace made inside would regain every capability.
	for _, setting := range []string{"user/max_user_namespaces", "net/ipv4/ip_unprivileged_port_start"} {
		if err := os.WriteFile(filepath.Join(proc, "sys", setting), []byte("0"), 0); err != nil {
			return err
		}
	}
	entries, err := os.ReadDir(proc)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := entry.Name()
		info, err := entry.Info()
		if _, notPid := strconv.Atoi(name); notPid == nil || err != nil || entry.Type() == os.ModeSymlink {
			continue
		}
		if info.Mode()&0o004 == 0 || slices.Contains(procSecrets, name) {
			err = r.mask("/proc/" + name)
		} else {
			err = r.bind(filepath.Join(proc, name), "/proc/"+name, unix.MOUNT_ATTR_RDONLY)
		}
		if err != nil {
			return fmt.Errorf("protect /proc/%s: %w", name, err)
		}
	}
	return nil
}

func (r *root) mountDev(more []string) error {
	for _, name := range slices.Concat(devices, more) {
		// Read-only stops a change of the host's node, not the use of the device.
		if err := r.bind("/dev/"+name, "/dev/"+name, unix.MOUNT_ATTR_RDONLY|unix.MOUNT_ATTR_NOSUID); err != nil {
			return fmt.Errorf("mount /dev/%s: %w", name, err)
		}
	}
	return errors.Join(
		r.mountNew("devpts", "/dev/pts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0620"),
		r.mountNew("tmpfs", "/dev/shm", unix.MS_NOSUID|unix.MS_NODEV, "mode=1777"),
	)
}

func (r *root) pivot() error {
	for _, step := range []func() error{
		func() error { return unix.Chdir(r.dir) },
		func() error { return unix.PivotRoot(".", ".") },
		func() error { return unix.Unmount(".", unix.MNT_DETACH) },
		func() error { return unix.Chdir("/") },
	} {
		if err := step(); err != nil {
			return fmt.Errorf("change the root: %w", err)
		}
	}
	return nil
}
