package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/berth/berth/rpc/protocol"
)

// RunRecord is all that is known of a run, apart from its events. It holds neither the prompt nor a secret.
type RunRecord struct {
	Format int `json:"format"`
	protocol.Run
	// Owned says that the run made its sandbox, or resumes one that did.
	Owned bool `json:"owned,omitempty"`
	// Dir is where the agent works, inside.
	Dir          string `json:"dir"`
	Effort       string `json:"effort,omitempty"`
	Conversation string `json:"conversation,omitempty"`
	// Tally is as in agent.Stream.
	Tally protocol.Usage `json:"tally,omitzero"`
	// Marks hold the HEAD that each work tree had at the start.
	Marks map[string]string `json:"marks,omitempty"`
	// Accompanied says that another run has been at work in the sandbox meanwhile.
	Accompanied bool `json:"accompanied,omitempty"`
	// LastSeq is that of the finished event, and zero until that is written.
	LastSeq int64 `json:"lastSeq,omitempty"`
}

const runFile = "run.json"

// Runs is a directory of runs.
type Runs string

// Dir is a run's own directory.
func (r Runs) Dir(id string) string { return Store(r).Dir(id) }

// Events is the file of a run's events.
func (r Runs) Events(id string) string { return filepath.Join(r.Dir(id), "events.jsonl") }

// Load returns every run that can be read, and an error for each that cannot.
func (r Runs) Load() (records []RunRecord, unreadable []error) {
	entries, err := os.ReadDir(string(r))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, []error{err}
	}
	for _, entry := range entries {
		var record RunRecord
		switch err := Store(r).read(entry.Name(), runFile, &record); {
		case errors.Is(err, fs.ErrNotExist):
			_ = os.Remove(r.Dir(entry.Name())) // a crash left it empty
		case err != nil:
			unreadable = append(unreadable, err)
		case record.ID != entry.Name():
			unreadable = append(unreadable, fmt.Errorf("%s describes another run", r.Dir(entry.Name())))
		default:
			records = append(records, record)
		}
	}
	return records, unreadable
}

// Save writes a run's record.
func (r Runs) Save(record RunRecord) error {
	record.Format = Format
	return Store(r).write(record.ID, runFile, record)
}

// LogSize is the size of a run's events, and zero without any.
func (r Runs) LogSize(id string) int64 {
	info, err := os.Stat(r.Events(id))
	if err != nil {
		return 0
	}
	return info.Size()
}

// Delete deletes a run, its record last, so that a crash leaves no log that nothing names.
func (r Runs) Delete(id string) error {
	if err := os.Remove(r.Events(id)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.RemoveAll(r.Dir(id))
}
