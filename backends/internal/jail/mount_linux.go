package jail

import (
	"errors"
	"fmt"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
)

// root is a jail's root under construction. A sandbox may have planted links in
// the directories that it can write, so no path here is ever followed through one.
type root struct {
	dir string
	// sealed lists the mounts to make read-only once nothing more is to be made in them.
	sealed []string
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

// reach opens a path inside, making it and its parents if they are missing.
func (r *root) reach(path string, dir bool) (int, error) {
	fd, err := open(filepath.Join(r.dir, path))
	if !errors.Is(err, unix.ENOENT) || path == "/" {
		return fd, err
	}
	parent, err := r.reach(filepath.Dir(path), true)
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
	tree, err := unix.OpenTree(from, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH|unix.AT_RECURSIVE)
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	if err := setAttr(tree, unix.AT_RECURSIVE, attr); err != nil {
		return err
	}
	to, err := r.reach(target, dir)
	if err != nil {
		return err
	}
	defer unix.Close(to)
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
	to, err := r.reach(target, true)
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
	r.sealed = append(r.sealed, path)
	return r.mountNew("tmpfs", path, unix.MS_NOSUID|unix.MS_NODEV, "mode=755")
}

func (r *root) link(links []backends.Link) error {
	for _, link := range links {
		parent, err := r.reach(filepath.Dir(link.Path), true)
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

func (r *root) seal() error {
	for _, path := range r.sealed {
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
