// Package jail runs a program as process 1 in namespaces and a root of its own,
// with a seccomp filter, no capabilities and no way to gain any. It needs no
// privileges and no other program, and it knows nothing of what it runs.
//
// Start runs berth again inside the new namespaces. That process calls Main,
// which builds the root, gives up its rights and execs the program.
package jail

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/internal/oom"
	"github.com/berth/berth/backends/internal/privilege"
)

// Verb is the argument with which a berth program must call Main.
const Verb = "__jail"

// ID is the uid and gid inside. It maps to the host's user, even if that is root.
const ID = 1000

// Config describes a jail. Besides what it lists, the root has only /proc and /dev.
type Config struct {
	// Scratch is a host directory over which the root is built, unseen by the host.
	Scratch  string
	Hostname string
	// Files are made in the root, by path.
	Files map[string]string
	// Dirs are made in the root too. With WritableRun, those in /run can be written.
	Dirs        []string
	WritableRun bool
	Links       []backends.Link
	Binds       []Bind
	// Masks are paths to cover with something empty and read-only, if they exist.
	Masks []string
	// Replacements are read-only contents for files that the binds show, by path.
	Replacements map[string]string
	// Devices are names in /dev, beyond the usual ones.
	Devices []string
	// FileServer is for a program that starts a virtiofsd. It keeps the capabilities that one asks for, over this
	// jail's own files, and may call chroot. A change of user succeeds and does nothing, since the jail has only one.
	FileServer bool
	// Processes caps the jail's processes and threads, unless it is zero. CapsProcesses says whether it can.
	Processes int64
	// Args and Env are the program's; Args[0] is its path inside.
	Args []string
	Env  []string
}

// Bind adds mounts that must be there.
func (c *Config) Bind(mounts ...backends.Mount) {
	for _, mount := range mounts {
		c.Binds = append(c.Binds, Bind{Mount: mount})
	}
}

// Empty covers a directory that earlier binds show with an empty one, in which later binds and links can be made.
func (c *Config) Empty(dir string) {
	c.Binds = append(c.Binds, Bind{Mount: backends.Mount{Target: dir}})
}

// Replace adds one of the Replacements.
func (c *Config) Replace(path, content string) {
	if c.Replacements == nil {
		c.Replacements = map[string]string{}
	}
	c.Replacements[path] = content
}

// Nest adds the root of another config below dir.
func (c *Config) Nest(dir string, inner Config) {
	for path, content := range inner.Files {
		c.Files[dir+path] = content
	}
	for path, content := range inner.Replacements {
		c.Replace(dir+path, content)
	}
	for _, path := range inner.Dirs {
		c.Dirs = append(c.Dirs, dir+path)
	}
	for _, link := range inner.Links {
		c.Links = append(c.Links, backends.Link{Path: dir + link.Path, Target: link.Target})
	}
	for _, bind := range inner.Binds {
		bind.Target = dir + bind.Target
		c.Binds = append(c.Binds, bind)
	}
	for _, path := range inner.Masks {
		c.Masks = append(c.Masks, dir+path)
	}
}

// fileCapabilities are those that a FileServer keeps.
var fileCapabilities = []uintptr{
	unix.CAP_SYS_CHROOT, unix.CAP_SETPCAP, unix.CAP_CHOWN, unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER, unix.CAP_FSETID,
	unix.CAP_SETGID, unix.CAP_SETUID, unix.CAP_MKNOD, unix.CAP_SETFCAP,
}

func (c Config) kept() []uintptr {
	if c.FileServer {
		return fileCapabilities
	}
	return nil
}

// Bind shows a host path inside.
type Bind struct {
	backends.Mount
	// Optional binds are left out if their source has gone or become a link.
	Optional bool
}

// The descriptors that Start passes to Main. The first stays open for the program.
const (
	programFD = 3 + iota
	configFD
	failureFD
)

// Launch is how to start a jail.
type Launch struct {
	// Complete, if it is set, finishes the config, apart from FileServer. It is called while the jail's process is starting,
	// which takes about as long as a look at the host's tools.
	Complete func(*Config) error
	// Berth is the host path of a berth program.
	Berth string
	// Log takes the program's error output, and File is its descriptor 3.
	Log, File *os.File
	// Record is called with the host pid before the jail does anything. If it
	// fails, or the caller dies first, the jail ends.
	Record func(pid int) error
	// Confine, if it is set, is called next, to move the process into cgroups. It returns the mounts that show those inside.
	Confine func(pid int) ([]backends.Mount, error)
}

// Start returns once the program is running. The caller must reap the process,
// which is in a session of its own and does not end with the caller.
func Start(config Config, l Launch) (*os.Process, error) {
	configR, configW, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer configW.Close()
	failureR, failureW, err := os.Pipe()
	if err != nil {
		return nil, errors.Join(err, configR.Close())
	}
	defer failureR.Close()
	process, err := spawn(l, config.kept(), configR, failureW)
	if err != nil {
		return nil, explain(fmt.Errorf("create namespaces: %w", err), readSysctl)
	}
	if err = l.prepare(process.Pid, &config); err == nil {
		sendErr := json.NewEncoder(configW).Encode(config)
		// The pipe closes at the exec, or carries the reason why there was none.
		reason, readErr := io.ReadAll(failureR)
		err = errors.Join(sendErr, readErr)
		if len(reason) > 0 {
			err = explain(decodeFailure(reason), readSysctl)
		}
	}
	if err != nil {
		_ = process.Kill() // it has usually ended by itself
		_, _ = process.Wait()
		return nil, err
	}
	return process, nil
}

// prepare acts on a jail that is waiting for its config.
func (l Launch) prepare(pid int, config *Config) error {
	if err := l.Record(pid); err != nil {
		return err
	}
	if err := oom.Raise(strconv.Itoa(pid), oom.Guest); err != nil {
		return fmt.Errorf("make the sandbox the first to be killed for memory: %w", err)
	}
	if l.Complete != nil {
		if err := l.Complete(config); err != nil {
			return err
		}
	}
	if l.Confine == nil {
		return nil
	}
	mounts, err := l.Confine(pid)
	config.Bind(mounts...)
	return err
}

func spawn(l Launch, kept []uintptr, config, failure *os.File) (*os.Process, error) {
	defer config.Close()
	defer failure.Close()
	isRoot := os.Geteuid() == 0
	cmd := &exec.Cmd{
		Path: l.Berth, Args: []string{l.Berth, Verb}, Dir: "/", Env: []string{"GOMAXPROCS=1"},
		Stderr: l.Log, ExtraFiles: []*os.File{l.File, config, failure},
		SysProcAttr: &syscall.SysProcAttr{
			Setsid: true,
			Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET |
				unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
			UidMappings: []syscall.SysProcIDMap{{ContainerID: ID, HostID: os.Geteuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{ContainerID: ID, HostID: os.Getegid(), Size: 1}},
			// Only root can shed supplementary groups.
			GidMappingsEnableSetgroups: isRoot,
			Credential:                 &syscall.Credential{Uid: ID, Gid: ID, NoSetGroups: !isRoot},
			// A uid other than 0 would lose these at the exec.
			AmbientCaps: append([]uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_SETPCAP, unix.CAP_SYS_RESOURCE}, kept...),
		},
	}
	err := cmd.Start()
	return cmd.Process, err
}

// failure is an error of Main on its way to Start.
type failure struct {
	Message string
	// Denied is set if the new namespaces turned out to give no rights.
	Denied bool
}

func (f *failure) Error() string { return f.Message }

func decodeFailure(reason []byte) error {
	f := &failure{}
	if json.Unmarshal(reason, f) != nil {
		f.Message = string(reason)
	}
	return f
}

// Main is the inside of Start. It returns only if it fails.
func Main() error {
	if os.Getpid() != 1 {
		return errors.New("this command is for berth's own use")
	}
	// Capabilities and filters belong to a thread, and this one does the exec.
	runtime.LockOSThread()
	err := enter()
	f := &failure{}
	errors.As(err, &f)
	reason := failure{Message: err.Error(), Denied: f.Denied}
	return errors.Join(err, json.NewEncoder(os.NewFile(failureFD, "failure")).Encode(reason))
}

func enter() error {
	var config Config
	if err := json.NewDecoder(os.NewFile(configFD, "config")).Decode(&config); err != nil {
		return fmt.Errorf("read the jail's config: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return &failure{Message: "use the new mount namespace: " + err.Error(), Denied: true}
	}
	// The namespace's root is the group that the process is in, which is final only now.
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("make a cgroup namespace: %w", err)
	}
	unix.Umask(0o022)
	if err := unix.Sethostname([]byte(config.Hostname)); err != nil {
		return fmt.Errorf("set the host name: %w", err)
	}
	if err := RaiseLoopback(); err != nil {
		return fmt.Errorf("bring up loopback: %w", err)
	}
	if err := buildRoot(config); err != nil {
		return err
	}
	// The host may have inherited descriptors from an editor or a shell.
	if err := unix.CloseRange(programFD+1, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return fmt.Errorf("close inherited descriptors: %w", err)
	}
	if err := privilege.Drop(nil, config.kept()...); err != nil {
		return err
	}
	if err := loadFilter(config.FileServer); err != nil {
		return fmt.Errorf("load the seccomp filter: %w", err)
	}
	return fmt.Errorf("run %s: %w", config.Args[0], syscall.Exec(config.Args[0], config.Args, config.Env))
}

// RaiseLoopback brings up the loopback of the present network namespace.
func RaiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	req, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	req.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, req)
}
