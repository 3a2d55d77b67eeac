package snapshotter

import (
	"bufio"
	"errors"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest/snapshot"
)

// usualEntry is about the size of an entry in the stream, without the path of its directory.
const usualEntry = 80

// scanner is one scan.
type scanner struct {
	spec snapshot.Spec
	now  int64
	// skip and dependencies have the last names of the spec's patterns, by directory. skip also has the roots.
	skip, dependencies map[string][]string
	unlocker           unlocker
	queue              queue

	mu  sync.Mutex // guards the rest
	out *bufio.Writer
	err error
}

// directory is a place in the walk.
type directory struct {
	root *snapshot.Root
	// path is absolute, and key is the path of its entry.
	path, key string
	device    uint64
	// inGitDir says that it is, or lies in, a git directory.
	inGitDir bool
	index    index
}

// Scan writes an entry for everything that spec covers, in no order.
func Scan(w io.Writer, spec snapshot.Spec) (snapshot.Scanned, error) {
	applying.RLock()
	defer applying.RUnlock()
	s := &scanner{
		spec: spec, now: time.Now().UnixNano(), out: snapshot.NewWriter(w), skip: byDirectory(slices.Concat(spec.Exclude, spec.Except)),
		dependencies: byDirectory(spec.Dependencies),
	}
	defer s.unlocker.relock()
	for _, root := range spec.Roots {
		s.skip[path.Dir(root.Path)] = append(s.skip[path.Dir(root.Path)], path.Base(root.Path))
	}
	for i := range spec.Roots {
		s.queue.add(func() { s.scanRoot(&spec.Roots[i]) })
	}
	s.queue.run()
	if s.err != nil {
		return snapshot.Scanned{}, s.err
	}
	return snapshot.Scanned{At: s.now}, s.out.Flush()
}

func byDirectory(patterns []string) map[string][]string {
	names := map[string][]string{}
	for _, pattern := range patterns {
		names[path.Dir(pattern)] = append(names[path.Dir(pattern)], path.Base(pattern))
	}
	return names
}

// matches takes every character but a "*" as it is, since the patterns hold users' paths.
func matches(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		prefix, suffix, isGlob := strings.Cut(pattern, "*")
		return pattern == name || isGlob && strings.HasPrefix(name, prefix) && strings.HasSuffix(name[len(prefix):], suffix)
	})
}

func (s *scanner) scanRoot(root *snapshot.Root) {
	var stat unix.Stat_t
	err := unix.Lstat(root.Path, &stat)
	if errors.Is(err, unix.EACCES) {
		s.unlocker.unlockAbove(root.Path)
		err = unix.Lstat(root.Path, &stat)
	}
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
		return
	}
	if err != nil {
		s.emit(nil, &os.PathError{Op: "look at", Path: root.Path, Err: err})
		return
	}
	entry := describe(&stat, s.now)
	entry.Path = root.Name
	if entry.Mode.Type() == snapshot.Dir {
		s.scanDir(directory{root: root, path: root.Path, key: root.Name, device: stat.Dev, inGitDir: root.Git}, entry, root.Since == 0)
	} else if entry.Mode.HasContent() {
		s.emit(snapshot.Append(nil, entry), nil)
	}
}

// emit reports false once the scan has failed.
func (s *scanner) emit(entries []byte, err error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil && err == nil {
		_, err = s.out.Write(entries)
	}
	if s.err == nil {
		s.err = err
	}
	return s.err == nil
}

// scanDir lists a directory and all below it. own is the directory's own entry, which is left out unless listed is set.
func (s *scanner) scanDir(d directory, own snapshot.Entry, listed bool) {
	if own.Mode.Permissions()&0o500 != 0o500 {
		s.unlocker.unlock(d.path, 0o500)
	}
	dir, names, err := openDir(d.path)
	switch {
	case errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR):
		return // it has just gone
	case errors.Is(err, unix.EACCES) || errors.Is(err, unix.ENAMETOOLONG):
		own.Flags |= snapshot.Unreadable
	case err != nil:
		s.emit(nil, err)
		return
	case d.mayBeDependency() && d.isReadOnlyMount(int(dir.Fd())):
		_ = dir.Close()
		return
	case d.path != d.root.Path && d.mayBeDependency() && !s.spec.Whole && isTaggedCache(d.path, names):
		own.Flags, names = own.Flags|snapshot.Dependency, nil
	}
	entries := make([]byte, 0, len(names)*(len(d.key)+usualEntry))
	if listed {
		entries = snapshot.Append(entries, own)
	}
	var below []func()
	if err == nil {
		entries, below = s.scanNames(d, int(dir.Fd()), names, entries)
		_ = dir.Close()
	}
	if s.emit(entries, nil) {
		s.queue.add(below...)
	}
}

func openDir(name string) (*os.File, []string, error) {
	// This avoids os.Open, which spends five more system calls on asking whether a directory can be polled.
	fd, err := unix.Open(name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, nil, &os.PathError{Op: "open", Path: name, Err: err}
	}
	dir := os.NewFile(uintptr(fd), name)
	names, err := dir.Readdirnames(-1)
	if err != nil {
		return nil, nil, errors.Join(err, dir.Close())
	}
	return dir, names, nil
}

// scanNames appends the entries of a directory's files, and returns the scans of the directories in it.
func (s *scanner) scanNames(d directory, fd int, names []string, entries []byte) (_ []byte, below []func()) {
	if !d.inGitDir && slices.Contains(names, ".git") {
		d.index = readIndex(d.path)
	}
	skip, isEnvironment := s.skip[d.path], slices.Contains(names, "pyvenv.cfg") && !s.spec.Whole
	for _, name := range names {
		if matches(skip, name) || d.isGitsScratch(name) {
			continue
		}
		var stat unix.Stat_t
		err := unix.Fstatat(fd, name, &stat, unix.AT_SYMLINK_NOFOLLOW)
		entry := describe(&stat, s.now)
		entry.Path = d.key + "/" + name
		narrowed := d.root.Since != 0
		listed := !narrowed || stat.Ctim.Nano() > d.root.Since && int(stat.Uid) == os.Getuid()
		switch {
		case errors.Is(err, unix.ENOENT) || narrowed && (err != nil || entry.Mode.Type() == snapshot.Dir && stat.Dev != d.device):
			continue
		case err != nil:
			entry = snapshot.Entry{Path: entry.Path, Mode: snapshot.File, Flags: snapshot.Unreadable}
		case entry.Mode.HasContent():
			var isTracked bool
			if entry.Blob, isTracked = d.index.blob(name, &stat); isTracked {
				entry.Flags |= snapshot.Tracked
			}
		case entry.Mode.Type() != snapshot.Dir:
			continue
		default:
			child := d.enter(name)
			named := slices.Contains(s.spec.DependencyNames, name) || matches(s.dependencies[d.path], name) ||
				isEnvironment && slices.Contains(environmentDirs, name)
			if !named || !child.mayBeDependency() || len(s.dependencies[child.path]) > 0 {
				below = append(below, func() { s.scanDir(child, entry, listed) })
				continue
			}
			entry.Flags |= snapshot.Dependency
		}
		if listed {
			entries = snapshot.Append(entries, entry)
		}
	}
	return entries, below
}

func (d directory) enter(name string) directory {
	d.path, d.key = path.Join(d.path, name), d.key+"/"+name
	d.inGitDir, d.index = d.inGitDir || name == ".git", d.index.enter(name)
	return d
}

// isGitsScratch reports whether a name is that of a lock, or of an object that git is still writing. No ref may end in .lock.
func (d directory) isGitsScratch(name string) bool {
	return d.inGitDir && (strings.HasSuffix(name, ".lock") ||
		strings.HasPrefix(name, "tmp_") && strings.Contains(d.key+"/", "/objects/") && !strings.Contains(d.key, "/refs/"))
}

// isReadOnlyMount reports whether an open directory is mounted so in a root that is not, as the host's tools may be in /tmp.
func (d directory) isReadOnlyMount(fd int) bool {
	var own, root unix.Statfs_t
	return unix.Fstatfs(fd, &own) == nil && own.Flags&unix.ST_RDONLY != 0 &&
		unix.Statfs(d.root.Path, &root) == nil && root.Flags&unix.ST_RDONLY == 0
}

func (d directory) mayBeDependency() bool { return !d.inGitDir && len(d.index.entries) == 0 }

// environmentDirs are what Python's venv makes beside pyvenv.cfg. Anything else there is somebody's own.
var environmentDirs = []string{"bin", "include", "lib", "lib64", "share"}

// isTaggedCache follows the Cache Directory Tagging Specification.
func isTaggedCache(dir string, names []string) bool {
	const tag, signature = "CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55"
	return slices.Contains(names, tag) && !slices.Contains(names, ".git") && strings.HasPrefix(readStart(path.Join(dir, tag)), signature)
}

// readStart returns the start of a file, or "".
func readStart(name string) string {
	file, err := os.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return ""
	}
	defer file.Close()
	start := make([]byte, 4096)
	n, _ := file.ReadAt(start, 0) // this fails for a pipe, and most files are shorter
	return string(start[:n])
}
