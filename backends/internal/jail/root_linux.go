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
	// From here the kernel need not walk the host's long path for each of hundreds of mounts.
	if err := unix.Chdir(config.Scratch); err != nil {
		return fmt.Errorf("enter the root: %w", err)
	}
	r := &root{dir: ".", readOnly: []string{"/"}}
	links := slices.Concat(DescriptorLinks, []backends.Link{{Path: "/dev/ptmx", Target: "pts/ptmx"}}, config.Links)
	return InOrder(
		func() error { return r.makeDirs(config.Dirs, config.WritableRun) },
		func() error { return r.writeFiles(config.Files) },
		// Links are made before the mounts, so that no mount point takes the place
		// of one, and again after, for those that a mount has covered.
		func() error { return r.link(links) },
		func() error { return r.mountProc(config.Processes) },
		func() error { return r.mountDev(config.Devices) },
		func() error { return r.mountAll(config.Binds, config.Masks) },
		func() error { return r.replace(config.Replacements) },
		func() error { return r.link(links) },
		r.closeRootsHome,
		r.makeReadOnly,
		r.pivot,
	)
}

func (r *root) makeDirs(dirs []string, writableRun bool) error {
	if writableRun {
		if err := r.mountNew("tmpfs", "/run", unix.MS_NOSUID|unix.MS_NODEV, "mode=755,size=64m"); err != nil {
			return err
		}
	}
	for _, dir := range dirs {
		if err := os.MkdirAll(filepath.Join(r.dir, dir), 0o755); err != nil {
			return err
		}
	}
	return nil
}

// closeRootsHome makes /root as an ordinary user knows it, unless something is shown there. Test suites count on its refusal.
func (r *root) closeRootsHome() error {
	if err := os.Mkdir(filepath.Join(r.dir, "root"), 0); !errors.Is(err, os.ErrExist) {
		return err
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

func (r *root) replace(files map[string]string) error {
	source := filepath.Join(r.dir, ".replacement")
	for path, content := range files {
		err := os.WriteFile(source, []byte(content), 0o644)
		if err == nil {
			err = errors.Join(r.bind(source, path, unix.MOUNT_ATTR_RDONLY), os.Remove(source))
		}
		// Where the file is not shown, there is nothing to replace.
		if err != nil && !isAbsent(err) && !errors.Is(err, unix.EROFS) {
			return fmt.Errorf("replace %s: %w", path, err)
		}
	}
	return nil
}

// mountProc must come before the old root is gone, or the kernel refuses it.
// If the host's user is root, the sandbox's uid owns all of /proc, so whatever
// is not about its own processes is made read-only or hidden.
func (r *root) mountProc(processes int64) error {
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
	if err := capProcesses(proc, processes); err != nil {
		return fmt.Errorf("cap the number of processes: %w", err)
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
	err := InOrder(
		func() error { return unix.PivotRoot(".", ".") },
		func() error { return unix.Unmount(".", unix.MNT_DETACH) },
		func() error { return unix.Chdir("/") },
	)
	if err != nil {
		return fmt.Errorf("change the root: %w", err)
	}
	return nil
}

// InOrder runs steps until one fails.
func InOrder(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// root is a jail's root under construction. A sandbox may have planted links in
// the directories that it can write, so no path here is ever followed through one.
type root struct {
	dir string
	// readOnly lists the mounts to make read-only once nothing more is to be made in them.
	readOnly []string
}

// open returns an O_PATH descriptor for a host path that has no links in it.
func open(path string) (int, error) {
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{
		Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS,
	})
	switch {
	case errors.Is(err, unix.ELOOP):
		return -1, errLink
	case errors.Is(err, unix.ENOSYS):
		return -1, errOldKernel
	}
	return fd, err
}

var (
	errLink      = errors.New("the path leads through a symbolic link")
	errOldKernel = errors.New("the native and microvm backends need Linux 5.12 or later")
)

func isAbsent(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EACCES) || errors.Is(err, errLink)
}

func isDir(fd int) (bool, error) {
	var stat unix.Stat_t
	err := unix.Fstat(fd, &stat)
	return stat.Mode&unix.S_IFMT == unix.S_IFDIR, err
}

// openOrMake opens a path inside, making it and its parents if they are missing.
func (r *root) openOrMake(path string, dir bool) (int, error) {
	fd, err := open(filepath.Join(r.dir, path))
	if !errors.Is(err, unix.ENOENT) || path == "/" {
		return fd, err
	}
	parent, err := r.openOrMake(filepath.Dir(path), true)
	if err != nil {
		return -1, err
	}
	defer unix.Close(parent)
	if dir {
		err = unix.Mkdirat(parent, filepath.Base(path), 0o755)
	} else {
		err = unix.Mknodat(parent, filepath.Base(path), unix.S_IFREG|0o644, 0)
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return -1, err
	}
	return open(filepath.Join(r.dir, path))
}

// bind applies attr to submounts too, which a remount would leave writable.
func (r *root) bind(source, target string, attr uint64) error {
	from, err := open(source)
	if err != nil {
		return err
	}
	defer unix.Close(from)
	dir, err := isDir(from)
	if err != nil {
		return err
	}
	tree, err := cloneTree(from)
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	if err := setAttr(tree, unix.AT_RECURSIVE, attr); err != nil {
		return err
	}
	to, err := r.openOrMake(target, dir)
	if err != nil {
		return err
	}
	defer unix.Close(to)
	return attachTree(tree, to)
}

// cloneTree returns a detached copy of what is at a path, with the mounts below it.
func cloneTree(from int) (int, error) {
	return unix.OpenTree(from, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH|unix.AT_RECURSIVE)
}

func attachTree(tree, to int) error {
	return unix.MoveMount(tree, "", to, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}

func setAttr(mount int, flags uint, attr uint64) error {
	err := unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH|flags, &unix.MountAttr{Attr_set: attr})
	if errors.Is(err, unix.ENOSYS) {
		return errOldKernel
	}
	return err
}

func (r *root) mountNew(fstype, target string, flags uintptr, options string) error {
	to, err := r.openOrMake(target, true)
	if err == nil {
		defer unix.Close(to)
		err = unix.Mount(fstype, "/proc/self/fd/"+strconv.Itoa(to), fstype, flags, options)
	}
	if err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	return nil
}

func (r *root) mask(path string) error {
	fd, err := open(filepath.Join(r.dir, path))
	if isAbsent(err) {
		return nil
	}
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if dir, err := isDir(fd); err != nil || !dir {
		return errors.Join(err, r.bind("/dev/null", path, unix.MOUNT_ATTR_RDONLY))
	}
	r.readOnly = append(r.readOnly, path)
	return r.mountNew("tmpfs", path, unix.MS_NOSUID|unix.MS_NODEV, "mode=755")
}

func (r *root) link(links []backends.Link) error {
	for _, link := range links {
		parent, err := r.openOrMake(filepath.Dir(link.Path), true)
		if err == nil {
			err = unix.Symlinkat(link.Target, parent, filepath.Base(link.Path))
			_ = unix.Close(parent)
		}
		// A link in a read-only mount is the host's own, and is as the host has it now.
		if err != nil && !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.EROFS) && !isAbsent(err) {
			return fmt.Errorf("make the link %s: %w", link.Path, err)
		}
	}
	return nil
}

func (r *root) makeReadOnly() error {
	for _, path := range r.readOnly {
		fd, err := open(filepath.Join(r.dir, path))
		if err == nil {
			err = setAttr(fd, 0, unix.MOUNT_ATTR_RDONLY)
			_ = unix.Close(fd)
		}
		if err != nil {
			return fmt.Errorf("make %s read-only: %w", path, err)
		}
	}
	return nil
}
