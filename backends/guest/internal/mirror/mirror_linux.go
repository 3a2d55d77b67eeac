// Package mirror copies dependencies from one work tree of a sandbox to another, and rewrites the paths in them.
// The copies share no inode with their sources, since a tool that writes a file in place would otherwise change both.
package mirror

import (
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain/relocate"
)

// maxRewritten is the size above which a file is taken for data, and copied as it is.
const maxRewritten = 256 << 10

// Main is guest.RoleMirror.
func Main() error {
	var spec guest.MirrorSpec
	if err := json.NewDecoder(os.Stdin).Decode(&spec); err != nil {
		return err
	}
	return Run(spec)
}

type copier struct {
	from, to string
	moves    []relocate.Move
	workers  errgroup.Group
}

// Run carries out a spec.
func Run(spec guest.MirrorSpec) error {
	c := &copier{from: spec.From, to: spec.To, moves: []relocate.Move{{From: spec.From, To: spec.To}}}
	c.workers.SetLimit(2 * runtime.NumCPU())
	var errs []error
	for _, name := range spec.Synced {
		errs = append(errs, c.syncTop(name))
	}
	for _, name := range spec.Added {
		if _, err := os.Lstat(path.Join(c.to, name)); errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, c.addTop(name))
		}
	}
	errs = append(errs, c.workers.Wait())
	for name, target := range spec.Links {
		errs = append(errs, link(target, name))
	}
	return errors.Join(errs...)
}

func link(target, name string) error {
	if err := os.MkdirAll(path.Dir(name), 0o777); err != nil {
		return err
	}
	if err := os.Symlink(target, name); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func (c *copier) syncTop(name string) error {
	if _, err := os.Lstat(path.Join(c.from, name)); err != nil {
		return unlessGone(err)
	}
	if err := os.MkdirAll(path.Dir(path.Join(c.to, name)), 0o777); err != nil {
		return err
	}
	return c.sync(name, c.mayHoldPath)
}

// addTop rewrites any file, since one that set-up has written for this project may hold its path anywhere.
func (c *copier) addTop(name string) error {
	info, err := os.Lstat(path.Join(c.from, name))
	if err != nil || info.IsDir() {
		return c.syncTop(name)
	}
	if err := os.MkdirAll(path.Dir(path.Join(c.to, name)), 0o777); err != nil {
		return err
	}
	return c.sync(name, func(string) bool { return true })
}

// mayHoldPath is true of any installed file, unless the source is a directory like /workspace. Packages mention that
// for reasons of their own, so then it is true only of the files that a package manager writes itself.
func (c *copier) mayHoldPath(name string) bool {
	base, dir := path.Base(name), path.Base(path.Dir(name))
	return path.Dir(c.from) != "/" || dir == "bin" || dir == ".bin" || dir == "node_modules" || dir == "site-packages" ||
		base == "pyvenv.cfg" || strings.HasSuffix(dir, ".dist-info")
}

// unlessGone drops the error for a source that has been deleted meanwhile.
func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (c *copier) sync(name string, rewrites func(name string) bool) error {
	source, target := path.Join(c.from, name), path.Join(c.to, name)
	info, err := os.Lstat(source)
	if err != nil {
		return unlessGone(err)
	}
	if old, err := os.Lstat(target); err == nil && (!old.IsDir() || !info.IsDir()) {
		if isCurrent(old, info) {
			return nil
		}
		if err := os.RemoveAll(target); err != nil {
			return err
		}
	}
	switch {
	case info.IsDir():
		return c.syncDir(name, info, rewrites)
	case info.Mode().IsRegular():
		return unlessGone(c.copyFile(name, info, info.Size() <= maxRewritten && rewrites(name)))
	case info.Mode().Type() == fs.ModeSymlink:
		points, err := os.Readlink(source)
		if err != nil {
			return unlessGone(err)
		}
		return os.Symlink(relocate.Link(points, c.moves), target)
	}
	return nil // a socket or a pipe belongs to a process
}

// isCurrent reports whether a file was copied after its source last changed, and has not been written since.
// It cannot go by the time of modification alone, which some managers set to a constant.
func isCurrent(copied, source fs.FileInfo) bool {
	changedAt := func(info fs.FileInfo) int64 { return info.Sys().(*syscall.Stat_t).Ctim.Nano() }
	return source.Mode().IsRegular() && copied.Mode() == source.Mode() && copied.Size() == source.Size() &&
		copied.ModTime().Equal(source.ModTime()) && changedAt(copied) > changedAt(source)
}

func (c *copier) syncDir(name string, info fs.FileInfo, rewrites func(string) bool) error {
	target := path.Join(c.to, name)
	if err := os.Mkdir(target, info.Mode().Perm()|0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	entries, err := os.ReadDir(path.Join(c.from, name))
	if err != nil {
		return unlessGone(err)
	}
	present, err := os.ReadDir(target)
	if err != nil {
		return err
	}
	wanted := make(map[string]bool, len(entries))
	for _, entry := range entries {
		wanted[entry.Name()] = true
	}
	for _, entry := range present {
		if wanted[entry.Name()] {
			continue
		}
		if err := os.RemoveAll(path.Join(target, entry.Name())); err != nil {
			return err
		}
	}
	for _, entry := range entries {
		work := func() error { return c.sync(path.Join(name, entry.Name()), rewrites) }
		if entry.IsDir() && c.workers.TryGo(work) {
			continue
		}
		if err := work(); err != nil {
			return err
		}
	}
	return nil
}

func (c *copier) copyFile(name string, info fs.FileInfo, rewrite bool) error {
	source, err := os.OpenFile(path.Join(c.from, name), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.OpenFile(path.Join(c.to, name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if rewrite {
		err = c.rewrite(target, source)
	} else {
		_, err = io.Copy(target, source) // this makes a reflink where the file system has them
	}
	if err := errors.Join(err, target.Chmod(info.Mode().Perm()), target.Close()); err != nil {
		return err
	}
	// Python and npm tell by this time whether what they have derived is current.
	return os.Chtimes(target.Name(), time.Time{}, info.ModTime())
}

func (c *copier) rewrite(target, source *os.File) error {
	content, err := io.ReadAll(source)
	if err != nil {
		return err
	}
	_, err = target.Write(relocate.File(target.Name(), content, c.moves))
	return err
}
