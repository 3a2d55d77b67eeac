package files

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// Merge is guest.Client.Merge.
func Merge(from, to string) error {
	mergeErr := merge(from, to)
	prefix := filepath.Base(from)
	prefix = prefix[:strings.LastIndex(prefix, "-")+1]
	errs := []error{mergeErr, os.RemoveAll(from)}
	siblings, err := os.ReadDir(filepath.Dir(from))
	for _, sibling := range siblings {
		if prefix != "" && strings.HasPrefix(sibling.Name(), prefix) {
			errs = append(errs, os.RemoveAll(filepath.Join(filepath.Dir(from), sibling.Name())))
		}
	}
	return errors.Join(append(errs, err)...)
}

func merge(from, to string) error {
	old, err := os.Lstat(to)
	if errors.Is(err, fs.ErrNotExist) {
		// What is mounted in the way has contents of its own.
		if err := os.Rename(from, to); !errors.Is(err, syscall.EXDEV) {
			return err
		}
		return nil
	}
	if err != nil || !old.IsDir() {
		return err
	}
	if info, err := os.Lstat(from); err != nil || !info.IsDir() {
		return err
	}
	entries, err := os.ReadDir(from)
	for _, entry := range entries {
		if err := merge(filepath.Join(from, entry.Name()), filepath.Join(to, entry.Name())); err != nil {
			return err
		}
	}
	return err
}
