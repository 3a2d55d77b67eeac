package store

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"syscall"
)

// A purge is recorded before it frees anything. On a full disk it gets the room for that from a file that is kept for it.
const reserveSize = 128 << 10

func (s Store) reserve() string { return filepath.Join(filepath.Dir(string(s)), "reserve") }

// KeepReserve makes that file, if it is missing and there is room.
func (s Store) KeepReserve() {
	if info, err := os.Stat(s.reserve()); err != nil || info.Size() < reserveSize {
		// Zeroes would take no room on a disk that compresses.
		filler := make([]byte, reserveSize)
		_, _ = rand.Read(filler)                     // never fails
		_ = os.WriteFile(s.reserve(), filler, 0o600) // the next purge tries again
	}
}

// spendsReserve reports whether a record that could not be saved is worth another try.
func (s Store) spendsReserve(record Record, err error) bool {
	full := errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
	return full && record.Phase == Purging && os.Remove(s.reserve()) == nil
}
