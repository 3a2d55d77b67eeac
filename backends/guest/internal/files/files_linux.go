// Package files serves the host's requests for files in the guest, with the rights of the sandbox's user.
package files

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/backends/guest/internal/wire"
	"github.com/berth/berth/rpc/protocol"
)

// maxListing keeps a listing within one frame.
const maxListing = 20_000

// Stat describes a file, without following a final link.
func Stat(path string) (protocol.FileInfo, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return protocol.FileInfo{}, err
	}
	described := protocol.FileInfo{
		Name: info.Name(), Type: typeOf(info), Size: info.Size(),
		Mode: uint32(info.Mode().Perm()), ModTime: info.ModTime(),
	}
	if described.Type == protocol.FileSymlink {
		if target, err := os.Stat(path); err == nil {
			described.TargetType = typeOf(target)
		}
		described.Target, err = os.Readlink(path)
	}
	return described, err
}

func typeOf(info fs.FileInfo) protocol.FileType {
	types := map[fs.FileMode]protocol.FileType{
		0: protocol.FileRegular, fs.ModeDir: protocol.FileDirectory, fs.ModeSymlink: protocol.FileSymlink,
	}
	return cmp.Or(types[info.Mode().Type()], protocol.FileOther)
}

// List lists a directory, by name.
func List(path string) (protocol.DirListing, error) {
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
		info, err := Stat(filepath.Join(path, name))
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

// Read writes the range that req names, and returns the rest of the result.
func Read(w io.Writer, req wire.Request) (result protocol.ReadResult, err error) {
	file, err := os.OpenFile(req.Path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return result, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return result, errors.Join(err, errNotRegular(req.Path))
	}
	// The hash is of the very bytes that are sent.
	hash := sha256.New()
	if req.Hash {
		w = io.MultiWriter(w, hash)
	}
	n, err := io.Copy(w, io.NewSectionReader(file, req.Offset, req.Length))
	if err != nil {
		return result, err
	}
	more, _ := file.ReadAt(make([]byte, 1), req.Offset+n)
	result.EOF = more == 0
	if req.Hash {
		if !result.EOF {
			_, err = io.Copy(hash, io.NewSectionReader(file, n, 1<<62))
		}
		result.Hash = hex.EncodeToString(hash.Sum(nil))
	}
	return result, err
}

// committing is held from the check of a write's condition to its rename.
var committing sync.Mutex

// conditional is a write's content. At its end it checks the write's condition, and takes committing.
type conditional struct {
	io.Reader
	req    wire.Request
	locked bool
}

func (c *conditional) Read(p []byte) (int, error) {
	n, err := c.Reader.Read(p)
	if !errors.Is(err, io.EOF) || c.locked || c.req.IfHash == "" && !c.req.IfAbsent {
		return n, err
	}
	committing.Lock()
	c.locked = true
	if _, statErr := os.Lstat(c.req.Path); c.req.IfAbsent {
		if statErr == nil {
			err = protocol.Errorf(protocol.KindConflict, "%s exists already, and was not written", c.req.Path)
		}
	} else if now, _ := Read(io.Discard, wire.Request{Path: c.req.Path, Hash: true}); now.Hash != c.req.IfHash {
		err = protocol.Errorf(protocol.KindConflict, "%s has changed since it was read, and was not written", c.req.Path).
			WithHint("read it again")
	}
	return n, err
}

func (c *conditional) release() {
	if c.locked {
		committing.Unlock()
	}
}

func errNotRegular(path string) error { return fmt.Errorf("%s is not a regular file", path) }

// Write replaces a file in one step. It writes through a link, as an editor's save does.
func Write(req wire.Request, content io.Reader) (protocol.FileInfo, error) {
	path, mode := req.Path, fs.FileMode(0o644)
	if target, err := filepath.EvalSymlinks(path); err == nil {
		old, err := os.Stat(target)
		if err != nil || !old.Mode().IsRegular() {
			return protocol.FileInfo{}, errors.Join(err, errNotRegular(path))
		}
		path, mode = target, old.Mode().Perm()
	} else if req.IfHash != "" {
		return protocol.FileInfo{}, protocol.Errorf(protocol.KindConflict, "%s has gone since it was read, and was not written", path)
	} else if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return protocol.FileInfo{}, err
	}
	place, err := archive.Source(path)
	if err != nil {
		return protocol.FileInfo{}, err
	}
	defer place.Root.Close()
	hash := sha256.New()
	checked := &conditional{Reader: io.TeeReader(content, hash), req: req}
	defer checked.release()
	if err := archive.Replace(place, cmp.Or(fs.FileMode(req.Mode).Perm(), mode), checked); err != nil {
		return protocol.FileInfo{}, err
	}
	info, err := Stat(path)
	info.Hash = hex.EncodeToString(hash.Sum(nil))
	return info, err
}

// Rename moves a file or a directory.
func Rename(req wire.Request) error {
	// RENAME_NOREPLACE would be atomic, but shared file systems lack it.
	if _, err := os.Lstat(req.To); err == nil && !req.Overwrite {
		return protocol.Errorf(protocol.KindAlreadyExists, "%s already exists", req.To)
	}
	return os.Rename(req.Path, req.To)
}

// Remove deletes a file or a directory, and fails if there is none.
func Remove(req wire.Request) error {
	if _, err := os.Lstat(req.Path); err != nil {
		return err
	}
	if req.Recursive {
		return os.RemoveAll(req.Path)
	}
	return os.Remove(req.Path)
}

// Pack writes a file or a tree as an archive.
func Pack(w io.Writer, path string) error {
	from, err := archive.Source(path)
	if err != nil {
		return err
	}
	defer from.Root.Close()
	return archive.Pack(w, from)
}

// Unpack reads an archive into the place that req names.
func Unpack(r io.Reader, req wire.Request) (protocol.CopyResult, error) {
	to, err := archive.Destination(req.Path)
	if err != nil {
		return protocol.CopyResult{}, err
	}
	defer to.Root.Close()
	return archive.Unpack(r, to, req.Name)
}
