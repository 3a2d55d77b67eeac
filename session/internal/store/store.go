// Package store keeps the records of sandboxes and runs on disk: a directory for each, written so
// that a crash at any moment leaves the old contents or the new. It knows
// nothing of what the records mean.
package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/atomicwriter"
)

// Format is the version of the files here. One of a later format is left untouched.
// Format 2 adds checkpoints and pools, without which an earlier berth would restore an expired sandbox empty.
const Format = 2

// Store is a directory of records.
type Store string

// Dir is the directory of one record.
func (s Store) Dir(id string) string { return filepath.Join(string(s), id) }

// Has reports whether there may be a record of that id, readable or not.
func (s Store) Has(id string) bool {
	_, err := os.Lstat(filepath.Join(s.Dir(id), recordFile))
	return !errors.Is(err, fs.ErrNotExist)
}

// Load returns every record that can be read, and an error for each that cannot.
func (s Store) Load() ([]Record, []error) {
	return load(s, recordFile, func(id string, record Record) bool { return record.ID == id && record.Spec.ID == id })
}

// load reads the file of that name in each directory. matches says whether a record belongs in the directory that it is in.
func load[R any](s Store, name string, matches func(id string, record R) bool) (records []R, unreadable []error) {
	entries, err := os.ReadDir(string(s))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, []error{err}
	}
	for _, entry := range entries {
		var record R
		switch err := s.read(entry.Name(), name, &record); {
		case errors.Is(err, fs.ErrNotExist):
			s.removeUnrecorded(entry.Name())
		case err != nil:
			unreadable = append(unreadable, err)
		case !matches(entry.Name(), record):
			unreadable = append(unreadable, fmt.Errorf("%s describes another sandbox or run", s.Dir(entry.Name())))
		default:
			records = append(records, record)
		}
	}
	return records, unreadable
}

// removeUnrecorded clears up after a crash that came before a directory's first record, or after its last.
// A directory with anything in it but half-written records may hold work, and is left for prune to report.
func (s Store) removeUnrecorded(id string) {
	entries, _ := os.ReadDir(s.Dir(id))
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".tmp-") { // as atomicwriter names them
			_ = os.Remove(filepath.Join(s.Dir(id), entry.Name()))
		}
	}
	_ = os.Remove(s.Dir(id))
}

func (s Store) read(id, name string, v any) error {
	path := filepath.Join(s.Dir(id), name)
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var header struct{ Format int }
	if json.Unmarshal(text, &header) == nil && header.Format > Format {
		return fmt.Errorf("%s was written by a newer berth", path)
	}
	if err := json.Unmarshal(text, v); err != nil {
		return fmt.Errorf("%s is damaged: %w", path, err)
	}
	return nil
}

func (s Store) write(id, name string, v any) error {
	text, err := json.MarshalIndent(v, "", "  ")
	if err == nil {
		err = os.MkdirAll(s.Dir(id), 0o700)
	}
	if err == nil {
		err = atomicwriter.WriteFile(filepath.Join(s.Dir(id), name), append(text, '\n'), 0o600)
	}
	if err != nil {
		return fmt.Errorf("save a record: %w", err)
	}
	return nil
}
