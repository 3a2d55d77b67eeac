package deps

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/moby/sys/atomicwriter"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/checkout/fileset"
)

// exposuresFile has those of the sandboxes that no longer have a record.
const exposuresFile = "exposures.json"

// maxExposures is how many one directory has there. Earlier ones are joined.
const maxExposures = 20

// Exposure is a time in which a sandbox could write a directory of the user's. What has changed then may be that sandbox's doing.
type Exposure struct {
	Dir  string    `json:"dir"`
	From time.Time `json:"from"`
	// Until is zero if it lasts.
	Until time.Time `json:"until"`
}

func (e Exposure) covers(at time.Time) bool {
	return !at.Before(e.From) && (e.Until.IsZero() || !at.After(e.Until))
}

func (e Exposure) concerns(tree string) bool {
	return backends.Within(tree, e.Dir) || backends.Within(e.Dir, tree)
}

// IsExposed reports whether any of the exposures is of a directory, or of one above or below it.
func IsExposed(exposures []Exposure, dir string) bool {
	return slices.ContainsFunc(exposures, func(e Exposure) bool { return e.concerns(dir) })
}

func (s *Store) readExposures() (all []Exposure, err error) {
	text, err := os.ReadFile(filepath.Join(s.dir, exposuresFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err == nil {
		err = json.Unmarshal(text, &all)
	}
	return all, err
}

// Remember keeps the exposures of a sandbox whose record is about to go.
func (s *Store) Remember(ended []Exposure) error {
	if len(ended) == 0 {
		return nil
	}
	s.load()
	s.exposuresMu.Lock()
	defer s.exposuresMu.Unlock()
	all, err := s.readExposures()
	if err != nil {
		return err
	}
	all = slices.DeleteFunc(append(all, ended...), func(e Exposure) bool { return !fileset.Exists(e.Dir) })
	slices.SortFunc(all, func(a, b Exposure) int { return b.From.Compare(a.From) })
	var kept []Exposure
	count, earliest := map[string]int{}, map[string]int{}
	for _, e := range all {
		if count[e.Dir] < maxExposures {
			count[e.Dir], earliest[e.Dir], kept = count[e.Dir]+1, len(kept), append(kept, e)
			continue
		}
		joined := &kept[earliest[e.Dir]]
		joined.From = e.From
		if e.Until.After(joined.Until) {
			joined.Until = e.Until
		}
	}
	text, err := json.Marshal(kept)
	if err := errors.Join(err, os.MkdirAll(s.dir, 0o700)); err != nil {
		return err
	}
	return atomicwriter.WriteFile(filepath.Join(s.dir, exposuresFile), text, 0o600)
}

// exposures lists all that concern the user's tree.
func (j *Job) exposures() ([]Exposure, error) {
	// A sandbox is remembered before its record goes, so this order misses none.
	present := j.Exposures()
	past, err := j.Store.readExposures()
	return slices.DeleteFunc(slices.Concat(present, past), func(e Exposure) bool { return !e.concerns(j.Tree) }), err
}
