package server

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/rpc/protocol"
)

// maxListing keeps a listing within one frame.
const maxListing = 20_000

func statFile(path string) (protocol.FileInfo, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return protocol.FileInfo{}, err
	}
	described := protocol.FileInfo{
		Name: info.Name(), Type: protocol.FileOther, Size: info.Size(),
		Mode: uint32(info.Mode().Perm()), ModTime: info.ModTime(),
	}
	switch info.Mode().Type() {
	case 0:
		described.Type = protocol.FileRegular
	case fs.ModeDir:
		described.Type = protocol.FileDirectory
	case fs.ModeSymlink:
		described.Type = protocol.FileSymlink
		described.Target, err = os.Readlink(path)
	}
	return described, err
}

func listDir(path string) (protocol.DirListing, error) {
	listing := protocol.DirListing{Entries: []protocol.FileInfo{}}
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return listing, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(maxListing + 1)
	if err != nil && !errors.Is(err, io.EOF) {
		return listing, err
	}
	if len(names) > maxListing {
		names, listing.Truncated = names[:maxListing], true
	}
	slices.Sort(names)
	for _, name := range names {
		info, err := statFile(filepath.Join(path, name))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return listing, err
		}
		listing.Entries = append(listing.Entries, info)
	}
	return listing, nil
}

// readFile writes the range that req names, and reports whether the file ends there.
func readFile(w io.Writer, req wire.Request) (bool, error) {
	file, err := os.OpenFile(req.Path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return false, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return false, errors.Join(err, errNotRegular(req.Path))
	}
	n, err := io.Copy(w, io.NewSectionReader(file, req.Offset, req.Length))
	if err != nil {
		return false, err
	}
	more, _ := file.ReadAt(make([]byte, 1), req.Offset+n)
	return more == 0, nil
}

func errNotRegular(path string) error { return fmt.Errorf("%s is not a regular file", path) }

// writeFile writes through a link, as an editor's save does.
func writeFile(req wire.Request, content io.Reader) (protocol.FileInfo, error) {
	path, mode := req.Path, fs.FileMode(0o644)
	if target, err := filepath.EvalSymlinks(path); err == nil {
		old, err := os.Stat(target)
		if err != nil || !old.Mode().IsRegular() {
			return protocol.FileInfo{}, errors.Join(err, errNotRegular(path))
		}
		path, mode = target, old.Mode().Perm()
	} else if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return protocol.FileInfo{}, err
	}
	place, err := archive.Source(path)
	if err != nil {
		return protocol.FileInfo{}, err
	}
	defer place.Root.Close()
	if err := archive.Replace(place, cmp.Or(fs.FileMode(req.Mode).Perm(), mode), content); err != nil {
		return protocol.FileInfo{}, err
	}
	return statFile(path)
}

func renameFile(req wire.Request) error {
	// RENAME_NOREPLACE would be atomic, but shared file systems lack it.
	if _, err := os.Lstat(req.To); err == nil && !req.Overwrite {
		return protocol.Errorf(protocol.KindAlreadyExists, "%s already exists", req.To)
	}
	return os.Rename(req.Path, req.To)
}

func removeFile(req wire.Request) error {
	if _, err := os.Lstat(req.Path); err != nil {
		return err
	}
	if req.Recursive {
		return os.RemoveAll(req.Path)
	}
	return os.Remove(req.Path)
}

func packTree(w io.Writer, path string) error {
	from, err := archive.Source(path)
	if err != nil {
		return err
	}
	defer from.Root.Close()
	return archive.Pack(w, from)
}

func unpackTree(r io.Reader, req wire.Request) (protocol.CopyResult, error) {
	to, err := archive.Destination(req.Path)
	if err != nil {
		return protocol.CopyResult{}, err
	}
	defer to.Root.Close()
	return archive.Unpack(r, to, req.Name)
}
