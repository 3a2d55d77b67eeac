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

	"github.com/moby/sys/atomicwriter"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

// Format is the version of the files here. One of a later format is left untouched.
const Format = 1

const (
	recordFile  = "record.json"
	secretsFile = "secrets.json"
	netLogFile  = "network.json"
)

// Store is a directory of records.
type Store string

// Dir is a sandbox's own directory, which Delete removes.
func (s Store) Dir(id string) string { return filepath.Join(string(s), id) }

// Has reports whether there may be a record of that id, readable or not.
func (s Store) Has(id string) bool {
	_, err := os.Lstat(filepath.Join(s.Dir(id), recordFile))
	return !errors.Is(err, fs.ErrNotExist)
}

// Load returns every record that can be read, and an error for each that cannot.
func (s Store) Load() (records []Record, unreadable []error) {
	entries, err := os.ReadDir(string(s))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, []error{err}
	}
	for _, entry := range entries {
		var record Record
		err := s.read(entry.Name(), recordFile, &record)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			// A crash left the directory before its first record or after its last.
			// It is removed only if it is empty.
			_ = os.Remove(s.Dir(entry.Name()))
		case err != nil:
			unreadable = append(unreadable, err)
		case record.ID != entry.Name() || record.Spec.ID != record.ID:
			unreadable = append(unreadable, fmt.Errorf("%s describes another sandbox", s.Dir(entry.Name())))
		default:
			records = append(records, record)
		}
	}
	return records, unreadable
}

// Save writes a record.
func (s Store) Save(record Record) error {
	record.Format = Format
	err := s.write(record.ID, recordFile, record)
	if s.spendsReserve(record, err) {
		err = s.write(record.ID, recordFile, record)
	}
	return err
}

// SaveSecrets writes a sandbox's secrets. Its record must have been saved.
func (s Store) SaveSecrets(id string, secrets Secrets) error {
	secrets.Format = Format
	return s.write(id, secretsFile, secrets)
}

// Secrets reads a sandbox's secrets.
func (s Store) Secrets(id string) (Secrets, error) {
	var secrets Secrets
	err := s.read(id, secretsFile, &secrets)
	return secrets, err
}

type netLog struct {
	Format  int                 `json:"format"`
	Entries []protocol.NetEntry `json:"entries"`
}

// SaveNetLog writes what a sandbox has tried to reach.
func (s Store) SaveNetLog(id string, entries []protocol.NetEntry) error {
	return s.write(id, netLogFile, netLog{Format, entries})
}

// NetLog reads that.
func (s Store) NetLog(id string) ([]protocol.NetEntry, error) {
	var log netLog
	if err := s.read(id, netLogFile, &log); !errors.Is(err, fs.ErrNotExist) {
		return log.Entries, err
	}
	return nil, nil
}

// Delete removes a sandbox's directory. The record goes last, so that a crash leaves nothing unaccounted for.
func (s Store) Delete(id string) error {
	entries, err := os.ReadDir(s.Dir(id))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range entries {
		if entry.Name() != recordFile {
			if err := backends.RemoveTree(filepath.Join(s.Dir(id), entry.Name())); err != nil {
				return err
			}
		}
	}
	return os.RemoveAll(s.Dir(id))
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
