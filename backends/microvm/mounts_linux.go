package microvm

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/jail"
	"github.com/berth/berth/backends/internal/stale"
)

// The functions in this file run inside the machine, in its init.

// mount makes the mount point first: a file for a bind of a file, and else a directory.
func mount(source, target, kind string, flags uintptr, options string) error {
	err := os.MkdirAll(path.Dir(target), 0o755)
	if info, statErr := os.Stat(source); flags&unix.MS_BIND != 0 && statErr == nil && !info.IsDir() {
		_ = unix.Mknod(target, unix.S_IFREG|0o644, 0) // it may be there
	} else if err == nil {
		err = os.MkdirAll(target, 0o755)
	}
	if err == nil {
		err = unix.Mount(source, target, kind, flags, options)
	}
	if errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("the kernel has no %s, built in or among the modules that berth found", kind)
	} else if err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	return nil
}

func mounting(source, target, kind string, flags uintptr, options string) func() error {
	return func() error { return mount(source, target, kind, flags, options) }
}

// initDevices returns the port to the supervisor, and what the host has asked for.
func initDevices() (port *os.File, s setup, err error) {
	unix.Umask(0o022)
	err = jail.InOrder(
		mounting("devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, ""),
		mounting("sysfs", "/sys", "sysfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""),
		loadModules,
		func() error { return os.Mkdir(privateDir, 0o700) },
		mounting(ownShare, privateDir+"/"+ownShare, "virtiofs", unix.MS_NOSUID|unix.MS_NODEV, ""),
		mounting(liveShare, privateDir+"/"+liveShare, "virtiofs", unix.MS_NOSUID|unix.MS_NODEV, ""),
		func() (err error) {
			s, err = readJSON[setup](setupPath)
			return err
		},
		func() (err error) {
			port, err = openPort()
			return err
		},
	)
	return port, s, err
}

func loadModules() error {
	modules, err := os.ReadDir(modulesDir)
	for _, module := range modules {
		data, err := os.ReadFile(path.Join(modulesDir, module.Name()))
		if err == nil {
			err = unix.InitModule(data, "")
		}
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("load a module, which may be of another kernel: %w", err)
		}
	}
	return errors.Join(err, os.RemoveAll(modulesDir))
}

// deviceTimeout is for the kernel to find a device whose driver it has.
const deviceTimeout = 20 * time.Second

func awaitDevice(driver string, find func() bool) error {
	for deadline := time.Now().Add(deviceTimeout); !find(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			return fmt.Errorf("the kernel has no %s, built in or among the modules that berth found", driver)
		}
	}
	return nil
}

// openPort waits for the other end too, before which a read would find the port ended.
func openPort() (port *os.File, err error) {
	fd := -1
	err = awaitDevice("virtio_console", func() bool {
		if names, _ := filepath.Glob("/dev/vport*p1"); fd < 0 && len(names) > 0 {
			fd, _ = unix.Open(names[0], unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0) // it is -1 until the port is ready
		}
		state := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}
		_, err := unix.Poll(state, 0)
		return err == nil && state[0].Revents == unix.POLLOUT
	})
	return os.NewFile(uintptr(fd), "port"), err
}

// findDisk goes by the serial, since the kernel numbers disks as it finds them.
func findDisk(name string) (device string, err error) {
	err = awaitDevice("virtio_blk", func() bool {
		serials, _ := filepath.Glob("/sys/block/vd*/serial") // the pattern is well formed
		for _, file := range serials {
			if serial, _ := os.ReadFile(file); strings.TrimSpace(string(serial)) == name {
				device = "/dev/" + path.Base(path.Dir(file))
			}
		}
		return device != ""
	})
	return device, err
}

func mountDisk(name string, flags uintptr) func() error {
	return func() error {
		device, err := findDisk(name)
		if err != nil {
			return err
		}
		// Clearing the tables of inodes would fill the holes of the disk's file.
		return mount(device, privateDir+"/"+name, "ext4", flags|unix.MS_NOATIME, "noinit_itable")
	}
}

const hostRoot = privateDir + "/host"

// mountHostRoot puts a read-only overlay between the share and the real one. An overlay opens files with O_NOATIME,
// which an ordinary user's virtiofsd is refused on the system's files. One that is mounted without FOWNER drops that flag.
func mountHostRoot() error {
	const empty = privateDir + "/empty"
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends here
		header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
		done <- jail.InOrder(
			func() error { return errors.Join(os.Mkdir(empty, 0o755), unix.Capget(&header, &sets[0])) },
			func() error {
				sets[0].Effective &^= 1 << unix.CAP_FOWNER
				return unix.Capset(&header, &sets[0])
			},
			mounting("overlay", hostRoot, "overlay", unix.MS_RDONLY, "lowerdir="+privateDir+"/"+ownShare+rootDir+":"+empty),
		)
	}()
	return <-done
}

// enterRoot lays the written disk over the host's root or the image's, makes that the root, and adds the mounts.
func enterRoot(s setup) error {
	const root, written = "/root.new", privateDir + "/" + writtenDisk
	lower, mountLower := hostRoot, mountHostRoot
	if s.Image {
		lower, mountLower = privateDir+"/"+imageDisk+rootDir, mountDisk(imageDisk, unix.MS_RDONLY)
	}
	steps := []func() error{
		mountLower,
		mountDisk(writtenDisk, 0),
		func() (err error) {
			for dir, mode := range map[string]uint32{"/upper": 0o755, "/work": 0o700, "/tmp": 0o1777, "/var-tmp": 0o1777} {
				err = errors.Join(err, os.MkdirAll(written+dir, 0o755), unix.Chmod(written+dir, mode))
			}
			return err
		},
		mounting("overlay", root, "overlay", 0, "lowerdir="+lower+",upperdir="+written+"/upper,workdir="+written+"/work,redirect_dir=on"),
		mounting(path.Dir(guestPath), root+path.Dir(guestPath), "", unix.MS_BIND|unix.MS_REC, ""),
		mounting("/dev", root+"/dev", "", unix.MS_MOVE, ""),
		mounting("/sys", root+"/sys", "", unix.MS_MOVE, ""),
		func() error { return os.Chdir(root) },
		mounting(".", "/", "", unix.MS_MOVE, ""),
		func() error { return errors.Join(unix.Chroot("."), os.Chdir("/")) },
		mounting("devpts", "/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "ptmxmode=0666,mode=0620"),
		mounting("tmpfs", "/dev/shm", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=1777"),
		mounting(written+"/tmp", "/tmp", "", unix.MS_BIND, ""),
		mounting(written+"/var-tmp", "/var/tmp", "", unix.MS_BIND, ""),
		func() error { return configureSystem(s) },
	}
	for _, bind := range s.Binds {
		steps = append(steps, mounting(privateDir+bind.Source, bind.Target, "", unix.MS_BIND, ""))
	}
	// What root mounts later shows to the user too.
	return jail.InOrder(append(steps, mounting("", "/", "", unix.MS_SHARED|unix.MS_REC, ""))...)
}

func configureSystem(s setup) error {
	err := errors.Join(unix.Sethostname([]byte(s.Hostname)), jail.RaiseLoopback(), os.MkdirAll("/root", 0o700), os.MkdirAll("/run", 0o755))
	for _, link := range jail.DescriptorLinks {
		err = errors.Join(err, os.Symlink(link.Target, link.Path))
	}
	if err != nil || !s.Image {
		stale.Clear() // preparing an image does that too
		return err
	}
	argument, err := json.Marshal(guest.ContainerSetup{UID: jail.ID, GID: jail.ID})
	// An engine gives a container these, so an image has them empty.
	if err := errors.Join(err, os.MkdirAll("/etc", 0o755), os.RemoveAll("/etc/hosts"),
		os.WriteFile("/etc/hosts", []byte(guest.Hosts(s.Hostname)), 0o644)); err != nil {
		return err
	}
	prepare := exec.Command(guestPath, guest.Verb, guest.RolePrepare, string(argument))
	prepare.Env, prepare.Stderr = s.Env, os.Stderr
	return prepare.Run()
}
