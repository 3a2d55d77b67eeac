// Package filetree walks and copies large trees of the host on all cores. It stays within an os.Root, and follows no link.
package filetree

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"runtime"
	"sync"
)

// Visit is called for an entry of dir, whose whole path is name. Returning fs.SkipDir leaves a directory's contents out.
type Visit func(dir *os.Root, name string, info fs.FileInfo) error

// Walk visits name and all below it, from several goroutines and in no order.
func Walk(ctx context.Context, root *os.Root, name string, visit Visit) error {
	parent, info, err := openParent(root, name)
	if err != nil {
		return err
	}
	defer parent.Close()
	return newWorkers().walk(ctx, parent, name, info, visit)
}

func openParent(root *os.Root, name string) (*os.Root, fs.FileInfo, error) {
	info, err := root.Lstat(name)
	if err != nil {
		return nil, nil, err
	}
	parent, err := root.OpenRoot(path.Dir(name))
	return parent, info, err
}

// workers has a token for each goroutine that is at work beside the caller's.
type workers chan struct{}

// newWorkers allows more goroutines than cores, since each spends much of its time waiting for those below it.
func newWorkers() workers { return make(workers, 4*min(runtime.NumCPU(), 8)) }

func (w workers) walk(ctx context.Context, parent *os.Root, name string, info fs.FileInfo, visit Visit) error {
	err := visit(parent, name, info)
	if errors.Is(err, fs.SkipDir) {
		return nil
	}
	if err != nil || !info.IsDir() {
		return err
	}
	return w.eachEntry(ctx, parent, info.Name(), func(dir *os.Root, entry fs.FileInfo) error {
		return w.walk(ctx, dir, path.Join(name, entry.Name()), entry, visit)
	})
}

// eachEntry calls handle for all in a directory, and returns the first error. Subdirectories go to free workers.
func (w workers) eachEntry(ctx context.Context, parent *os.Root, name string, handle func(*os.Root, fs.FileInfo) error) error {
	dir, err := parent.OpenRoot(name)
	if err != nil {
		return err
	}
	defer dir.Close()
	file, err := dir.Open(".")
	if err != nil {
		return err
	}
	entries, err := file.Readdir(-1)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	var running sync.WaitGroup
	errs := make([]error, len(entries))
	for i, entry := range entries {
		if entry.IsDir() && w.take() {
			running.Go(func() {
				errs[i] = handle(dir, entry)
				<-w
			})
		} else if errs[i] = handle(dir, entry); errs[i] != nil || ctx.Err() != nil {
			break
		}
	}
	running.Wait()
	for _, err := range errs {
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (w workers) take() bool {
	select {
	case w <- struct{}{}:
		return true
	default:
		return false
	}
}
