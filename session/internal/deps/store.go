// Package deps gives a sandbox its dependencies and warm caches. A Store keeps results: what an install has written in a
// sandbox that nobody had used, or a copy of what the user has installed. A Job gives one sandbox private copies of
// those that fit it, and installs the rest. No sandbox can reach the store.
package deps

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/moby/sys/atomicwriter"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/store"
)

// A result's directory has manifestFile, whose time is that of its last use, filesDir, and spares, which are copies of filesDir.
// All that is being made or deleted lies beside the results, with tempPrefix, so that only a rename adds or removes one.
const manifestFile, filesDir, sparePrefix, tempPrefix = "result.json", "files", "spare-", "tmp-"

// maxResults bounds those of one project, whatever their size. The others bound the store, unless one project is given more room.
const maxResults, maxResultsInAll, maxSizeInAll = 8, 100, 50 << 30

// Store has the results of all projects. It is safe for concurrent use.
type Store struct {
	dir     string
	workers *async.Group
	log     *slog.Logger
	// copier is the command that runs CopySpare.
	copier []string
	// load reads the directory before its first use.
	load func()
	// sparesDue wakes the maker of spares.
	sparesDue async.Signal

	// exposuresMu is held while exposuresFile is changed.
	exposuresMu sync.Mutex

	mu      sync.Mutex // guards the rest, and the fields of each result that are not in its manifest
	results []*result  // the one that was used last comes first
	flights map[string]*flight
	// added counts the results that this host has made.
	added int
}

// result is one of a Store's.
type result struct {
	manifest
	id, dir string

	usedAt time.Time
	spares []string
	// readers counts those who are copying it.
	readers int
	// wantsSpares says that a sandbox has taken it since the host started, and could have done so by a rename.
	wantsSpares bool
}

// Open returns the store in dir. Its background work ends with workers.
func Open(dir string, copier []string, workers *async.Group, log *slog.Logger) *Store {
	s := &Store{dir: dir, copier: copier, workers: workers, log: log, sparesDue: async.NewSignal(), flights: map[string]*flight{}}
	s.load = sync.OnceFunc(s.read)
	workers.Go(s.makeSpares)
	return s
}

// read drops whatever it cannot use, since all of it can be made again.
func (s *Store) read() {
	entries, _ := os.ReadDir(s.dir) // there may be none
	for _, entry := range entries {
		r := &result{id: entry.Name(), dir: filepath.Join(s.dir, entry.Name())}
		if r.id == exposuresFile {
			continue
		}
		if strings.HasPrefix(r.id, tempPrefix) || r.read(s.workers.Ctx) != nil {
			s.discard(r.dir)
			continue
		}
		spares, _ := fs.Glob(os.DirFS(r.dir), sparePrefix+"*") // the pattern is well formed
		for _, name := range spares {
			if spare := filepath.Join(r.dir, name); r.checkWhole(s.workers.Ctx, spare) == nil {
				r.spares = append(r.spares, spare)
			} else {
				s.discard(spare)
			}
		}
		s.results = append(s.results, r)
	}
	slices.SortFunc(s.results, func(a, b *result) int { return b.usedAt.Compare(a.usedAt) })
}

func (r *result) read(ctx context.Context) error {
	name := filepath.Join(r.dir, manifestFile)
	info, err := os.Stat(name)
	if err != nil {
		return err
	}
	r.usedAt = info.ModTime()
	text, err := os.ReadFile(name)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(text, &r.manifest); err != nil || r.Format != store.Format {
		return errors.Join(err, errors.New("the result is of another format"))
	}
	return r.checkWhole(ctx, r.files())
}

func (r *result) files() string { return filepath.Join(r.dir, filesDir) }

// tempName is a free path in the store.
func (s *Store) tempName() string { return filepath.Join(s.dir, tempPrefix+rand.Text()) }

// discard takes a directory away at once, and deletes it in the background.
func (s *Store) discard(dir string) {
	trash := s.tempName()
	if err := os.Rename(dir, trash); errors.Is(err, fs.ErrNotExist) {
		return
	} else if err != nil {
		trash = dir
	}
	s.workers.Go(func() {
		if err := backends.RemoveTree(trash); err != nil {
			s.log.Error("could not delete prepared dependencies", "error", err)
		}
	})
}

// add makes a result whose files fill writes. The caller releases it.
func (s *Store) add(ctx context.Context, m manifest, fill func(files *os.Root) error) (*result, error) {
	s.load()
	r := &result{manifest: m, id: strings.ToLower(rand.Text()[:12]), dir: s.tempName(), usedAt: time.Now(), readers: 1}
	defer s.discard(r.dir)
	if err := os.MkdirAll(r.files(), 0o700); err != nil {
		return nil, err
	}
	files, err := os.OpenRoot(r.files())
	if err != nil {
		return nil, err
	}
	defer files.Close()
	if err := fill(files); err != nil {
		return nil, err
	}
	if err := r.index(ctx, files); err != nil {
		return nil, err
	}
	text, err := json.Marshal(r.manifest)
	if err != nil {
		return nil, err
	}
	if err := atomicwriter.WriteFile(filepath.Join(r.dir, manifestFile), text, 0o600); err != nil {
		return nil, err
	}
	dir := filepath.Join(s.dir, r.id)
	if err := os.Rename(r.dir, dir); err != nil {
		return nil, err
	}
	r.dir = dir
	s.mu.Lock()
	s.results, s.added = slices.Insert(s.results, 0, r), s.added+1
	s.mu.Unlock()
	return r, nil
}

// acquire returns the result that was used last among those that fit, or nil. fits may take its time. The caller releases the result.
func (s *Store) acquire(fits func(*manifest) bool) *result {
	s.load()
	s.mu.Lock()
	candidates := slices.Clone(s.results)
	s.mu.Unlock()
	for _, r := range candidates {
		if fits(&r.manifest) && s.addReader(r) {
			return r
		}
	}
	return nil
}

// addReader reports false if the result has been deleted.
func (s *Store) addReader(r *result) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	r.readers++
	return slices.Contains(s.results, r)
}

// release counts as a use of the result. The project's others then have to fit within limits beside it.
func (s *Store) release(r *result, limits store.DepsLimits) {
	now := time.Now()
	_ = os.Chtimes(filepath.Join(r.dir, manifestFile), now, now) // at worst, the next host drops it early
	s.mu.Lock()
	r.readers--
	r.usedAt, r.Limits = now, limits
	if i := slices.Index(s.results, r); i >= 0 {
		s.results = slices.Insert(slices.Delete(s.results, i, i+1), 0, r)
	}
	excess := s.trimLocked(func(other *result) bool { return other.Project == r.Project }, maxResults, limits.MaxSize)
	excess = append(excess, s.trimLocked(func(*result) bool { return true }, maxResultsInAll, s.roomInAllLocked())...)
	s.mu.Unlock()
	for _, dir := range excess {
		s.discard(dir)
	}
	s.sparesDue.Notify()
}

func (s *Store) roomInAllLocked() int64 {
	room := int64(maxSizeInAll)
	for _, r := range s.results {
		room = max(room, r.Limits.MaxSize)
	}
	return room
}

// trimLocked forgets what some results have beyond their bounds, and returns the directories. Results take the room before spares do.
func (s *Store) trimLocked(counts func(*result) bool, most int, room int64) (excess []string) {
	kept := 0
	s.results = slices.DeleteFunc(s.results, func(r *result) bool {
		if !counts(r) {
			return false
		}
		if r.readers == 0 && (r.Size > room || kept >= most) {
			excess = append(excess, r.dir)
			return true
		}
		kept, room = kept+1, room-r.Size
		return false
	})
	for _, r := range s.results {
		if counts(r) {
			count := min(len(r.spares), s.sparesWantedLocked(r), int(max(room, 0)/max(r.Size, 1)))
			excess, r.spares = append(excess, r.spares[count:]...), r.spares[:count]
			room -= int64(count) * r.Size
		}
	}
	return excess
}

// List describes the results, the latest first.
func (s *Store) List() (all []protocol.Prepared) {
	s.load()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.results {
		all = append(all, protocol.Prepared{
			ID: r.id, Project: r.Project, What: r.What, Size: r.Size, Spares: len(r.spares), LastUsedAt: r.usedAt.UTC(),
		})
	}
	return all
}

// Delete deletes a result with its spares, unless it is being copied.
func (s *Store) Delete(id string) {
	s.deleteIf(func(r *result) bool { return r.id == id })
}

// DeleteUnused deletes the results that no sandbox has started from for as long as their projects keep them.
func (s *Store) DeleteUnused() {
	s.deleteIf(func(r *result) bool { return time.Since(r.usedAt) > r.Limits.Keep })
}

func (s *Store) deleteIf(isDue func(*result) bool) {
	s.load()
	var dirs []string
	s.mu.Lock()
	s.results = slices.DeleteFunc(s.results, func(r *result) bool {
		goes := r.readers == 0 && isDue(r)
		if goes {
			dirs = append(dirs, r.dir)
		}
		return goes
	})
	s.mu.Unlock()
	for _, dir := range dirs {
		s.discard(dir)
	}
}
