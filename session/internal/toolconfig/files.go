package toolconfig

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/session/internal/checkout/fileset"
)

var variableName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\$(\w+)`) })

// locate returns the paths of a file's sources.
func (r *reader) locate(m toolchain.Manager, places string) (paths []string) {
	for _, found := range variableName().FindAllStringSubmatch(places, -1) {
		r.variables = append(r.variables, found[1])
	}
	for _, place := range strings.Fields(places) {
		place, prefixes := strings.ReplaceAll(place, "?", " "), []string{""}
		if strings.Contains(place, "{prefix}") {
			prefixes = r.prefixesOf(m)
		}
		for _, prefix := range prefixes {
			path := toolchain.Locate(strings.ReplaceAll(place, "{prefix}", prefix), r.Host.Env)
			if path != "" && !slices.Contains(paths, path) {
				paths = append(paths, path)
			}
		}
	}
	return paths
}

// prefixesOf returns the installation in which the PATH has a manager's program, and the one that a link leads to from there.
func (r *reader) prefixesOf(m toolchain.Manager) []string {
	name, _, _ := strings.Cut(m.Programs, " ")
	for _, dir := range filepath.SplitList(r.Host.Env.Get("PATH")) {
		if program := filepath.Join(dir, name); filepath.IsAbs(dir) && toolchain.IsProgram(program) {
			resolved, _, _ := backends.Trace(program) // it has just been seen
			return []string{filepath.Dir(dir), filepath.Dir(filepath.Dir(resolved))}
		}
	}
	return []string{"/"}
}

// readOwn reads a file of the user's. One that a sandbox can write must not choose where tokens go, or what is open.
func (r *reader) readOwn(path string, format toolchain.Format) (table, error) {
	data, err := r.readTrusted(path)
	if err != nil {
		return nil, err
	}
	return parse(format, data)
}

func (r *reader) readTrusted(path string) ([]byte, error) {
	if !r.Host.Trusts(path) {
		return nil, errors.New("a sandbox can write it")
	}
	return readAll(os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0))
}

var errHidden = errors.New("it is under `hide`")

// readInTree reads a file of settings in a project, which a sandbox or a stranger may have made a link to a secret.
// So a link counts only if it leads to another such file, as from .nvmrc to .node-version.
func readInTree(tree, name string, hide []string) ([]byte, error) {
	resolved, err := filepath.EvalSymlinks(filepath.Join(tree, name))
	if err != nil {
		return nil, err
	}
	top, err := filepath.EvalSymlinks(tree)
	if err != nil {
		return nil, err
	}
	target, below := strings.CutPrefix(resolved, top+"/")
	isAlike := filepath.Base(target) == filepath.Base(name) || isVersionFile(name) && isVersionFile(filepath.Base(target))
	if !below || !isAlike {
		return nil, errors.New("it is a link to a file of another kind")
	}
	if fileset.Covers(hide, name) || fileset.Covers(hide, target) {
		return nil, errHidden
	}
	return readBelow(top, target)
}

// readBelow follows no link out of dir, and none in the place of the file.
func readBelow(dir, name string) ([]byte, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	// os.Root follows a link whatever the flags say.
	parent, err := root.OpenFile(filepath.Dir(name), os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	fd, err := unix.Openat(int(parent.Fd()), filepath.Base(name), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return readAll(os.NewFile(uintptr(fd), name), nil)
}

const maxFile = 1 << 20

// readAll takes a device, such as the /dev/null with which people turn a file off, for an empty file.
func readAll(file *os.File, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, err
	}
	data, err := io.ReadAll(io.LimitReader(file, maxFile+1))
	if len(data) > maxFile {
		return nil, errors.New("it is larger than 1 MiB")
	}
	return data, err
}
