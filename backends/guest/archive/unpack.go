package archive

import (
	"archive/tar"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
)

// Unpack reads what Pack wrote, to the end of r. If to is a directory, the copy
// goes inside it as name, where "." merges the two; otherwise it becomes to.
func Unpack(r io.Reader, to Place, name string) (protocol.CopyResult, error) {
	u := unpacker{archive: tar.NewReader(r), host: to.Host, admit: to.Admit}
	top, err := u.archive.Next()
	if err != nil {
		return u.count, err
	}
	if u.host != nil && top.Typeflag == tar.TypeSymlink && !filepath.IsLocal(top.Linkname) {
		return u.count, protocol.Errorf(protocol.KindRefused, "refusing to copy a link to %q", top.Linkname).
			WithHint("copy what it points to")
	}
	target := path.Clean(to.Path)
	if info, err := to.Root.Stat(target); err == nil && info.IsDir() {
		target = path.Join(target, name)
	} else if strings.HasSuffix(to.Path, "/") && top.Typeflag != tar.TypeDir {
		return u.count, protocol.Errorf(protocol.KindNotFound, "there is no directory %s", to.Path)
	}
	if err := u.entry(to.Root, target, top); err != nil {
		return u.count, err
	}
	if top.Typeflag == tar.TypeDir {
		if err := u.tree(to.Root, target); err != nil {
			return u.count, err
		}
	}
	// Reading on to the end of r hears the sender's own failure, if it had one.
	_, err = u.archive.Next()
	if errors.Is(err, io.EOF) {
		_, err = io.CopyN(io.Discard, r, 1)
	}
	switch {
	case err == nil:
		return u.count, errors.New("the archive holds more than was asked for")
	case !errors.Is(err, io.EOF):
		return u.count, err
	}
	return u.count, nil
}

type unpacker struct {
	archive *tar.Reader
	host    *HostRules
	admit   func(size int64) error
	count   protocol.CopyResult
}

// tree unpacks the remaining entries under a root of their own, so that a link
// among them cannot lead even to the destination's neighbours.
func (u *unpacker) tree(parent *os.Root, dir string) error {
	root, err := parent.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	// A root opens every directory of a path anew, so the one that the last entry went to stays open.
	var last *os.Root
	var lastName string
	closeLast := func() {
		if last != nil {
			_ = last.Close()
		}
	}
	defer closeLast()
	for {
		header, err := u.archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if !filepath.IsLocal(header.Name) {
			return fmt.Errorf("the archive names %q, which is outside the destination", header.Name)
		}
		name := path.Clean(header.Name)
		if path.Dir(name) != lastName {
			closeLast()
			lastName = path.Dir(name)
			if last, err = root.OpenRoot(lastName); err != nil {
				return err
			}
		}
		if err := u.entry(last, path.Base(name), header); err != nil {
			return err
		}
	}
}

func (u *unpacker) entry(root *os.Root, name string, header *tar.Header) error {
	// Set-id bits are dropped with everything else but the permissions.
	mode := header.FileInfo().Mode().Perm()
	old, err := root.Lstat(name)
	exists := err == nil
	if exists && old.IsDir() != (header.Typeflag == tar.TypeDir) {
		return protocol.Errorf(protocol.KindAlreadyExists,
			"cannot replace %s: only one of the two is a directory", filepath.Join(root.Name(), name))
	}
	if u.admit != nil {
		if err := u.admit(header.Size); err != nil {
			return err
		}
	}
	if u.host != nil {
		mode &^= u.host.Umask
		if exists && old.Mode().IsRegular() {
			mode = old.Mode().Perm()
		}
	}
	switch header.Typeflag {
	case tar.TypeDir:
		if exists {
			return nil
		}
		return root.Mkdir(name, mode|0o700)
	case tar.TypeSymlink:
		u.count.Files++
		temp := tempBeside(name)
		return commit(root, temp, name, root.Symlink(header.Linkname, temp))
	case tar.TypeReg:
		u.count.Files++
		u.count.Bytes += header.Size
		if err := Replace(Place{Root: root, Path: name}, mode, u.archive); err != nil {
			return err
		}
		return root.Chtimes(name, time.Time{}, header.ModTime)
	default:
		return fmt.Errorf("the archive's %q is not a file, a directory or a link", header.Name)
	}
}

// Replace puts content at file in one step, so that a failure leaves the old file whole.
func Replace(file Place, mode fs.FileMode, content io.Reader) error {
	temp := tempBeside(file.Path)
	out, err := file.Root.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return fmt.Errorf("write %s: %w", filepath.Join(file.Root.Name(), file.Path), errors.Unwrap(err))
	}
	_, err = io.Copy(out, content)
	return commit(file.Root, temp, file.Path, errors.Join(err, out.Chmod(mode), out.Close()))
}

func tempBeside(name string) string { return path.Join(path.Dir(name), ".berth-"+rand.Text()[:10]) }

// commit renames temp to name unless making it failed, and never leaves it behind.
func commit(root *os.Root, temp, name string, made error) error {
	if made == nil {
		made = root.Rename(temp, name)
	}
	if made != nil {
		_ = root.Remove(temp)
	}
	return made
}
