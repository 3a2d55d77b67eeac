package watch

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/rpc/protocol"
)

// maxEntries bounds the paths that are followed.
const maxEntries = 1_000_000

// tree is the disk as last reported. One goroutine at a time uses it.
type tree struct {
	spec Spec
	root *os.Root
	// notify is nil once the tree is polled, and exhausted is then the reason for polling.
	notify    *fsnotify.Watcher
	exhausted error
	// revisit asks for a path to be looked at in a later update.
	revisit func(string, fsnotify.Op)

	dirs    map[string]*directory
	entries int
	// watched gives the path under which each directory is watched, by inode.
	watched     map[uint64]string
	repos       map[*directory]bool
	globalRules string

	// round counts updates, of which the first reports nothing. The rest collects the outcome of one.
	round   int
	changes []protocol.Change
	risks   []Risk
	// dropped says that a path which was reported has become ignored.
	dropped bool
	err     error
}

type directory struct {
	path   string
	parent *directory
	inode  uint64
	// firstRound is the round in which it appeared. listed says that entries can be relied on.
	firstRound      int
	watched, listed bool
	entries         map[string]stamp

	// ignored says that it counts only for the tracked files in it.
	ignored bool
	rules   rules
	repo    *repo
}

// stamp is enough of a file's metadata to tell that it has changed.
type stamp struct {
	mode          uint32
	inode         uint64
	size, changed int64
}

func stampOf(info *unix.Stat_t) stamp {
	return stamp{uint32(info.Mode), info.Ino, info.Size, info.Ctim.Nano()} //nolint:unconvert // it is narrower on macOS
}

func (s stamp) isDir() bool  { return s.mode&unix.S_IFMT == unix.S_IFDIR }
func (s stamp) isFile() bool { return s.mode&unix.S_IFMT == unix.S_IFREG }

// replaced are the events after which a path may name another directory.
const replaced = fsnotify.Create | fsnotify.Remove | fsnotify.Rename

func newTree(spec Spec, root *os.Root, revisit func(string, fsnotify.Op)) *tree {
	return &tree{
		spec: spec, root: root, revisit: revisit, watched: map[uint64]string{}, repos: map[*directory]bool{},
		dirs: map[string]*directory{".": {path: ".", entries: map[string]stamp{}}},
	}
}

// update brings the dirty paths up to date. With rules, the files that decide what is ignored may have changed.
func (t *tree) update(dirty map[string]fsnotify.Op, rules bool) {
	t.round++
	t.changes, t.risks, t.dropped, t.err = nil, nil, false, nil
	if rules {
		t.reloadRepos(dirty)
	}
	for _, name := range slices.Collect(maps.Keys(dirty)) {
		// The watches of a moved directory keep reporting its old paths, and cannot
		// be added under the new ones until they are removed.
		if d := t.dirs[name]; d != nil && dirty[name]&replaced != 0 {
			t.unwatch(d)
		}
		if d, base := t.dirs[path.Dir(name)], path.Base(name); d != nil && (base == ignoreFile || base == ".git") {
			t.readRules(d, true, true)
			dirty[d.path] |= 0
		}
	}
	if dirty["."].Has(fsnotify.Chmod) {
		t.unlist(t.dirs["."])
	}
	t.lookAtRoot()
	if errors.Is(t.err, errRootLost) {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(dirty)) {
		if parent := t.dirs[path.Dir(name)]; parent != nil && name != "." {
			t.lookAt(parent, name, dirty[name])
		}
	}
}

func (t *tree) lookAtRoot() {
	held, err := t.root.Stat(".")
	if named, namedErr := os.Lstat(t.root.Name()); err != nil || namedErr != nil || !os.SameFile(held, named) {
		t.err = errRootLost
		return
	}
	// While the root is held open, only its parent hears of its deletion. Elsewhere that watch would cost too much.
	if t.round == 1 && runtime.GOOS == "linux" {
		t.add(filepath.Dir(t.root.Name()))
	}
	t.scan(t.dirs["."], held.Sys().(*syscall.Stat_t).Ino)
}

var errRootLost = errors.New("the directory was moved or deleted")

func (t *tree) lookAt(parent *directory, name string, op fsnotify.Op) {
	var info unix.Stat_t
	dir, err := t.root.OpenFile(parent.path, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err == nil {
		err = errors.Join(unix.Fstatat(int(dir.Fd()), path.Base(name), &info, unix.AT_SYMLINK_NOFOLLOW), dir.Close())
	}
	// What cannot be seen has not gone. Its directory is listed again when its mode changes.
	if errors.Is(err, fs.ErrPermission) {
		return
	} else if err != nil {
		info = unix.Stat_t{}
	}
	t.look(parent, name, stampOf(&info), op)
}

// look takes what is now at a path, which is zero if nothing is, and the events that it has had.
func (t *tree) look(parent *directory, name string, now stamp, op fsnotify.Op) {
	base := path.Base(name)
	old, known := parent.entries[base]
	if known && (now == stamp{} || now.isDir() != old.isDir()) {
		t.forget(parent, name, true)
		known = false
	}
	if now == (stamp{}) {
		return
	}
	ignored, counts := parent.classify(name, now.isDir())
	if !counts {
		if known {
			t.forget(parent, name, false)
			t.dropped = true
		}
		if op&(fsnotify.Create|fsnotify.Write) != 0 || parent.firstRound == t.round {
			t.noteRisk(name, now.isDir())
		}
		return
	}
	if !known {
		if t.entries == maxEntries {
			t.err = fmt.Errorf("the tree has more than %d files that are not ignored", maxEntries)
			return
		}
		t.entries++
		base = strings.Clone(base)
		t.report(name, protocol.Created, now.isDir())
	} else if !now.isDir() && (op.Has(fsnotify.Write) || now != old) {
		t.report(name, protocol.Changed, false)
	}
	// A write within the same tick of the clock would leave the stamp as it is.
	if t.notify == nil && time.Since(time.Unix(0, now.changed)).Abs() < 20*time.Millisecond {
		now.size = -1
	}
	if !known || now != old {
		parent.entries[base] = now
	}
	if !now.isDir() {
		return
	}
	if !known {
		t.dirs[name] = &directory{path: name, parent: parent, firstRound: t.round, entries: map[string]stamp{}}
	}
	d := t.dirs[name]
	if d.ignored != ignored || known && old.mode != now.mode {
		d.ignored = ignored
		t.unlist(d)
	}
	t.scan(d, now.inode)
}

// scan watches a directory unless it is watched already, and only then lists it,
// so that nothing made in between is missed.
func (t *tree) scan(d *directory, inode uint64) {
	if d.inode != inode {
		t.unwatch(d)
	}
	if d.listed && (d.watched || t.notify == nil) {
		return
	}
	d.inode = inode
	if len(t.root.Name())+len(d.path) >= unix.PathMax-1 {
		t.err, d.listed = cmp.Or(t.err, fmt.Errorf("%.80s... is nested too deep", d.path)), true
		return
	}
	if !d.watched {
		// The directory may have come from a place whose event is still on its way.
		if from, ok := t.watched[inode]; ok && !t.isAt(from, inode) {
			t.unwatch(t.dirs[from])
			t.revisit(from, fsnotify.Rename)
		}
		if d.watched = t.add(filepath.Join(t.root.Name(), d.path)); d.watched {
			t.watched[inode] = d.path
		}
	}
	found, err := t.list(d.path)
	if errors.Is(err, fs.ErrPermission) {
		return
	}
	_, hasRules := found[ignoreFile]
	_, hasGit := found[".git"]
	t.readRules(d, hasRules, hasGit)
	d.listed = true
	names := slices.AppendSeq(slices.Collect(maps.Keys(found)), maps.Keys(d.entries))
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		if d.path == "." {
			t.look(d, name, found[name], 0)
		} else {
			t.look(d, d.path+"/"+name, found[name], 0)
		}
	}
}

// add reports false for a directory that has gone or cannot be read, and when there are no watches to be had.
func (t *tree) add(dir string) bool {
	if t.notify == nil || t.exhausted != nil {
		return false
	}
	err := t.notify.Add(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) && !errors.Is(err, syscall.ENOTDIR) &&
		!errors.Is(err, syscall.ELOOP) && !errors.Is(err, syscall.ENAMETOOLONG) && !errors.Is(err, fsnotify.ErrClosed) {
		t.exhausted = explainLimit(err)
	} else if t.entries > maxWatchedEntries {
		t.exhausted = errors.New("this system needs a descriptor to watch each file, and there are too many")
	}
	return err == nil
}

func (t *tree) isAt(name string, inode uint64) bool {
	info, err := t.root.Lstat(name)
	return err == nil && info.Sys().(*syscall.Stat_t).Ino == inode
}

func (t *tree) list(name string) (map[string]stamp, error) {
	dir, err := t.root.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(maxEntries)
	found, fd := make(map[string]stamp, len(names)), int(dir.Fd())
	for _, name := range names {
		var info unix.Stat_t
		if err := unix.Fstatat(fd, name, &info, unix.AT_SYMLINK_NOFOLLOW); err == nil {
			found[name] = stampOf(&info)
		} else if errors.Is(err, fs.ErrPermission) {
			return nil, err
		}
	}
	return found, nil
}

// each visits a directory and all below it.
func (t *tree) each(d *directory, visit func(*directory)) {
	visit(d)
	for name, entry := range d.entries {
		if entry.isDir() {
			t.each(t.dirs[path.Join(d.path, name)], visit)
		}
	}
}

func (t *tree) unlist(d *directory) { t.each(d, func(d *directory) { d.listed = false }) }

func (t *tree) unwatch(d *directory) {
	t.each(d, func(d *directory) {
		if d.watched && t.notify != nil {
			_ = t.notify.Remove(filepath.Join(t.root.Name(), d.path)) // the kernel may have dropped it first
		}
		d.watched, d.listed = false, false
		if t.watched[d.inode] == d.path {
			delete(t.watched, d.inode)
		}
	})
}

// forget drops a path after everything below it, and reports them if they are deleted.
func (t *tree) forget(parent *directory, name string, deleted bool) {
	d := t.dirs[name]
	if d != nil {
		for _, child := range slices.Sorted(maps.Keys(d.entries)) {
			t.forget(d, name+"/"+child, deleted)
		}
		t.unwatch(d)
		delete(t.dirs, name)
		delete(t.repos, d)
	}
	delete(parent.entries, path.Base(name))
	t.entries--
	if deleted {
		t.report(name, protocol.Deleted, d != nil)
	}
}

func (t *tree) report(name string, kind protocol.ChangeKind, isDir bool) {
	if t.round == 1 {
		return
	}
	t.changes = append(t.changes, protocol.Change{Path: name, Kind: kind, IsDir: isDir})
	if kind != protocol.Deleted {
		t.noteRisk(name, isDir)
	}
}

func (t *tree) noteRisk(name string, isDir bool) {
	if t.round == 1 || len(t.risks) == maxDirty {
		return
	}
	if reason := t.spec.Reason(name, isDir); reason != "" {
		t.risks = append(t.risks, Risk{Path: name, Reason: reason})
	}
}
