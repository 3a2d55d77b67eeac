// Package archive moves a file or a tree through a tar stream, with the rules of
// `cp -R`. Both host and guest use it. Links are copied and never followed, and
// an archive is never trusted: nothing in it can reach outside its destination.
package archive

import (
	"archive/tar"
	"bufio"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
)

// Place is a path confined to a directory. Its holder closes Root.
type Place struct {
	Root *os.Root
	Path string
	// Host is set for a destination on the host, which a sandbox's archive has less say over.
	Host *HostRules
	// Admit, if it is set, is asked before each entry is written to a destination.
	Admit func(size int64) error
}

// HostRules keep the mode of a file that is replaced, take Umask off a new one's,
// and refuse a lone link that leads away, through which the next copy would go.
type HostRules struct{ Umask fs.FileMode }

// Source locates what to pack. A path that ends in "/" or "/." is followed if it is a link.
func Source(name string) (Place, error) {
	if strings.HasSuffix(name, "/") || strings.HasSuffix(name, "/.") {
		return locate(name, ".")
	}
	return locate(filepath.Dir(name), filepath.Base(name))
}

// Destination locates where to unpack: in a directory that exists, or under a new name.
func Destination(name string) (Place, error) {
	if info, err := os.Stat(name); err == nil && info.IsDir() {
		return locate(name, ".")
	}
	clean := filepath.Clean(name)
	place, err := locate(filepath.Dir(clean), filepath.Base(clean))
	if strings.HasSuffix(name, "/") {
		place.Path += "/"
	}
	return place, err
}

func locate(dir, name string) (Place, error) {
	root, err := os.OpenRoot(dir)
	return Place{Root: root, Path: name}, err
}

// Pack writes the file or tree at from. Its top entry is named ".". Sockets,
// pipes and devices inside a tree are left out.
func Pack(w io.Writer, from Place) error {
	if strings.HasSuffix(from.Path, "/") {
		dir, err := from.Root.OpenRoot(from.Path)
		if err != nil {
			return err
		}
		defer dir.Close()
		from = Place{Root: dir, Path: "."}
	}
	info, err := from.Root.Lstat(from.Path)
	if err != nil {
		return err
	}
	if !copyable(info) {
		return fmt.Errorf("%s is not a file, a directory or a link", from.Path)
	}
	tw, finish := newWriter(w)
	if err := packEntry(tw, from, ".", info); err != nil {
		return err
	}
	return finish()
}

// newWriter joins small writes, of which each file makes three, since each would be a message of its own.
func newWriter(w io.Writer) (_ *tar.Writer, finish func() error) {
	buffered := bufio.NewWriterSize(w, 64<<10)
	tw := tar.NewWriter(buffered)
	return tw, func() error {
		if err := tw.Close(); err != nil {
			return err
		}
		return buffered.Flush()
	}
}

// PackSome writes the named paths below dir, with the directories that lead to
// them, as one tree. A path that is not there is left out.
func PackSome(w io.Writer, dir *os.Root, names []string) error {
	tw, finish := newWriter(w)
	made := map[string]bool{}
	var lead func(name string) error
	lead = func(name string) error {
		if made[name] {
			return nil
		}
		made[name] = true
		if name != "." {
			if err := lead(path.Dir(name)); err != nil {
				return err
			}
		}
		return tw.WriteHeader(&tar.Header{Name: name, Typeflag: tar.TypeDir, Mode: 0o755, Format: tar.FormatGNU})
	}
	err := lead(".")
	for _, name := range names {
		if info, statErr := dir.Lstat(name); err == nil && statErr == nil && copyable(info) {
			if err = lead(path.Dir(name)); err == nil {
				err = packEntry(tw, Place{Root: dir, Path: name}, name, info)
			}
		}
	}
	if err != nil {
		return err
	}
	return finish()
}

func copyable(info fs.FileInfo) bool { return info.Mode().Type()&^(fs.ModeDir|fs.ModeSymlink) == 0 }

// packEntry writes the file or tree at from under that name.
func packEntry(tw *tar.Writer, from Place, name string, info fs.FileInfo) error {
	source := from.Path
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), Format: tar.FormatGNU}
	if info.Mode()&fs.ModeSymlink != 0 {
		target, err := from.Root.Readlink(source)
		if err != nil {
			return err
		}
		header.Typeflag, header.Linkname = tar.TypeSymlink, target
		return tw.WriteHeader(header)
	}
	// Without O_NONBLOCK, a file swapped for a pipe would hang the open.
	file, err := from.Root.OpenFile(source, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if !info.IsDir() {
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
		if err := tw.WriteHeader(header); err != nil {
			return err
		}
		if _, err := io.CopyN(tw, file, header.Size); err != nil {
			return fmt.Errorf("copy %s: %w", file.Name(), err)
		}
		return nil
	}
	header.Typeflag = tar.TypeDir
	if err := tw.WriteHeader(header); err != nil {
		return err
	}
	children, err := file.Readdirnames(0)
	if err != nil {
		return err
	}
	// A root opens every directory of a path anew, so each directory gets its own.
	dir, err := from.Root.OpenRoot(source)
	if err != nil {
		return err
	}
	defer dir.Close()
	for _, child := range children {
		info, err := dir.Lstat(child)
		if err == nil && copyable(info) {
			err = packEntry(tw, Place{Root: dir, Path: child}, path.Join(name, child), info)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
