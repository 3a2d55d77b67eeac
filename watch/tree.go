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
	"slices"
	"syscall"

	"github.com/fsnotify/fsnotify"

	"github.com/berth/berth/rpc/protocol"
)

// tree is the disk as last reported. One goroutine at a time uses it.
type tree struct {
	root   *os.Root
	notify *fsnotify.Watcher
	skip   func(string) bool
	// revisit asks for a path to be looked at in a later update.
	revisit func(string, fsnotify.Op)

	dirs map[string]*directory
	// watched gives the path under which each directory is watched, by inode.
	watched map[uint64]string

	// These collect the outcome of an update.
	silent  bool
	changes []protocol.Change
	err     error
}

type directory struct {
	inode   uint64
	watched bool
	entries map[string]stamp
}

// stamp is enough of a file's metadata to tell that it has changed.
type stamp struct {
	mode          fs.FileMode
	inode         uint64
	size, modTime int64
}

func stampOf(info fs.FileInfo) stamp {
	return stamp{info.Mode(), info.Sys().(*syscall.Stat_t).Ino, info.Size(), info.ModTime().UnixNano()}
}

// replaced are the events after which a path may name another directory.
const replaced = fsnotify.Create | fsnotify.Remove | fsnotify.Rename

func newTree(root *os.Root, notify *fsnotify.Watcher, skip func(string) bool, revisit func(string, fsnotify.Op)) *tree {
	return &tree{
		root: root, notify: notify, skip: skip, revisit: revisit,
		dirs: map[string]*directory{".": {entries: map[string]stamp{}}}, watched: map[uint64]string{},
	}
}

func (t *tree) load() error {
	t.silent = true
	_, err := t.update(map[string]fsnotify.Op{".": fsnotify.Create})
	t.silent = false
	return err
}

// update brings the dirty paths up to date, and returns what changed.
func (t *tree) update(dirty map[string]fsnotify.Op) ([]protocol.Change, error) {
	t.changes, t.err = nil, nil
	// The watches of a moved directory keep reporting its old paths, and cannot
	// be added under the new ones until they are removed.
	for name, op := range dirty {
		if op&replaced != 0 {
			t.unwatch(name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(dirty)) {
		if name == "." {
			t.lookAtRoot()
		} else {
			t.look(name, dirty[name].Has(fsnotify.Write))
		}
	}
	return t.changes, t.err
}

func (t *tree) lookAtRoot() {
	held, err := t.root.Stat(".")
	if named, namedErr := os.Lstat(t.root.Name()); err != nil || namedErr != nil || !os.SameFile(held, named) {
		t.err = errors.New("the directory was moved or deleted")
		return
	}
	t.scan(".", stampOf(held).inode)
}

func (t *tree) look(name string, written bool) {
	parent := t.dirs[path.Dir(name)]
	if parent == nil || t.skip(name) {
		return
	}
	old, known := parent.entries[path.Base(name)]
	info, err := t.root.Lstat(name)
	if known && (err != nil || info.IsDir() != old.mode.IsDir()) {
		t.forget(name)
		known = false
	}
	if err != nil {
		return
	}
	now := stampOf(info)
	parent.entries[path.Base(name)] = now
	switch {
	case !known:
		t.report(name, protocol.Created, info.IsDir())
	case !info.IsDir() && (written || now != old):
		t.report(name, protocol.Changed, false)
	}
	if info.IsDir() {
		if !known {
			t.dirs[name] = &directory{entries: map[string]stamp{}}
		}
		t.scan(name, now.inode)
	}
}

// scan watches a directory unless it is watched already, and only then lists it,
// so that nothing made in between is missed.
func (t *tree) scan(name string, inode uint64) {
	dir := t.dirs[name]
	if dir.watched && dir.inode == inode {
		return
	}
	t.unwatch(name)
	// The directory may have come from a place whose event is still on its way.
	if from, ok := t.watched[inode]; ok && !t.isAt(from, inode) {
		t.unwatch(from)
		t.revisit(from, fsnotify.Rename)
	}
	switch err := t.notify.Add(filepath.Join(t.root.Name(), name)); {
	case err == nil:
		dir.inode, dir.watched, t.watched[inode] = inode, true, name
	case errors.Is(err, syscall.ENAMETOOLONG):
		t.err = cmp.Or(t.err, fmt.Errorf("%.80s... is nested too deep: %w", name, err))
		return
	case !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) && !errors.Is(err, syscall.ENOTDIR):
		t.err = explainLimit(err)
	}
	names := slices.AppendSeq(t.list(name), maps.Keys(dir.entries))
	slices.Sort(names)
	for _, child := range slices.Compact(names) {
		t.look(path.Join(name, child), false)
	}
}

func (t *tree) isAt(name string, inode uint64) bool {
	info, err := t.root.Lstat(name)
	return err == nil && stampOf(info).inode == inode
}

// list is empty for a directory that has gone or cannot be read.
func (t *tree) list(name string) []string {
	dir, err := t.root.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(0)
	return names
}

func (t *tree) unwatch(name string) {
	dir := t.dirs[name]
	if dir == nil {
		return
	}
	if dir.watched {
		_ = t.notify.Remove(filepath.Join(t.root.Name(), name)) // the kernel may have dropped it first
		if dir.watched = false; t.watched[dir.inode] == name {
			delete(t.watched, dir.inode)
		}
	}
	for child, entry := range dir.entries {
		if entry.mode.IsDir() {
			t.unwatch(path.Join(name, child))
		}
	}
}

// forget reports a path as deleted, after everything below it.
func (t *tree) forget(name string) {
	dir := t.dirs[name]
	if dir != nil {
		for _, child := range slices.Sorted(maps.Keys(dir.entries)) {
			t.forget(path.Join(name, child))
		}
		t.unwatch(name)
		delete(t.dirs, name)
	}
	delete(t.dirs[path.Dir(name)].entries, path.Base(name))
	t.report(name, protocol.Deleted, dir != nil)
}

func (t *tree) report(name string, kind protocol.ChangeKind, isDir bool) {
	if !t.silent {
		t.changes = append(t.changes, protocol.Change{Path: name, Kind: kind, IsDir: isDir})
	}
}

// explainLimit names the setting behind the misleading errors of inotify's limits.
func explainLimit(err error) error {
	setting := "fs.inotify.max_user_watches=1048576"
	if errors.Is(err, syscall.EMFILE) {
		setting = "fs.inotify.max_user_instances=1024"
	} else if !errors.Is(err, syscall.ENOSPC) {
		return err
	}
	return protocol.Errorf(protocol.KindUnavailable, "the system's limit on file watches is reached").
		WithHint("on Linux, raise it with: sudo sysctl %s", setting)
}
