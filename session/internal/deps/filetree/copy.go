package filetree

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"
	"time"
)

// Copy copies name below from to the path as below to, which must not exist, and makes the directories that lead there.
// Files share no inode with their sources. They keep their times and permissions, and the owner may always change a directory.
// admit may be nil. It is asked as in Walk, and by fs.SkipDir leaves out a file too.
func Copy(ctx context.Context, from *os.Root, name string, to *os.Root, as string, admit Visit) error {
	source, info, err := openParent(from, name)
	if err != nil {
		return err
	}
	defer source.Close()
	if err := to.MkdirAll(path.Dir(as), 0o755); err != nil {
		return err
	}
	target, err := to.OpenRoot(path.Dir(as))
	if err != nil {
		return err
	}
	defer target.Close()
	return copier{newWorkers(), admit}.copy(ctx, source, name, info, target, path.Base(as))
}

type copier struct {
	workers
	admit Visit
}

func (c copier) copy(ctx context.Context, from *os.Root, name string, info fs.FileInfo, to *os.Root, as string) (err error) {
	if c.admit != nil {
		err = c.admit(from, name, info)
	}
	switch {
	case errors.Is(err, fs.SkipDir):
		return nil
	case err != nil:
		return err
	case info.IsDir():
		err = c.copyDir(ctx, from, name, info, to, as)
	case info.Mode().IsRegular():
		err = copyFile(from, info, to, as)
	case info.Mode().Type() == fs.ModeSymlink:
		target, err := from.Readlink(info.Name())
		if err != nil {
			return err
		}
		return to.Symlink(target, as)
	default:
		return nil // a socket or a pipe belongs to a process
	}
	if err != nil {
		return err
	}
	// Python, cargo and npm all tell by these times whether what they have derived is current.
	return to.Chtimes(as, time.Time{}, info.ModTime())
}

func (c copier) copyDir(ctx context.Context, from *os.Root, name string, info fs.FileInfo, to *os.Root, as string) error {
	if err := to.Mkdir(as, info.Mode().Perm()|0o700); err != nil {
		return err
	}
	target, err := to.OpenRoot(as)
	if err != nil {
		return err
	}
	defer target.Close()
	return c.eachEntry(ctx, from, info.Name(), func(dir *os.Root, entry fs.FileInfo) error {
		return c.copy(ctx, dir, path.Join(name, entry.Name()), entry, target, entry.Name())
	})
}

func copyFile(from *os.Root, info fs.FileInfo, to *os.Root, as string) error {
	// Without O_NONBLOCK, a file that has been swapped for a pipe would hang the open.
	source, err := from.OpenFile(info.Name(), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer source.Close()
	if clone(source, to, as) {
		return nil
	}
	target, err := to.OpenFile(as, os.O_WRONLY|os.O_CREATE|os.O_EXCL|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		return err
	}
	// On Linux this is copy_file_range, which makes a reflink where the file system has them.
	_, err = io.CopyN(target, source, info.Size())
	return errors.Join(err, target.Chmod(info.Mode().Perm()), target.Close())
}
