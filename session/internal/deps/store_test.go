package deps

import (
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/session/internal/async"
	"github.com/berth/berth/session/internal/store"
)

var roomy = store.DepsLimits{MaxSize: 1 << 20, Keep: time.Hour}

func openStore(t *testing.T, dir string) *Store {
	workers := async.NewGroup()
	t.Cleanup(workers.Close)
	return Open(dir, []string{"false"}, workers, slog.New(slog.DiscardHandler))
}

func addResult(t *testing.T, s *Store, what string) *result {
	r, err := s.add(t.Context(), manifest{Project: "/project", What: what, Workspace: "/a/b", Limits: roomy}, func(files *os.Root) error {
		return files.WriteFile("file", []byte("content"), 0o644)
	})
	rig.Must(t, err)
	return r
}

func wantResults(t *testing.T, s *Store, want ...string) {
	t.Helper()
	var got []string
	for _, p := range s.List() {
		got = append(got, p.What)
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestWhatACrashOrALossOfPowerLeavesIsDropped(t *testing.T) {
	dir := t.TempDir()
	s := openStore(t, dir)
	whole, torn := addResult(t, s, "whole"), addResult(t, s, "torn")
	rig.Must(t, os.Truncate(torn.files()+"/file", 0))
	for _, r := range []*result{whole, torn} {
		rig.Must(t, os.Chtimes(r.files(), time.Time{}, time.Unix(1, 0)))
	}
	rig.WriteFile(t, filepath.Join(dir, tempPrefix+"half", filesDir, "file"), "")

	wantResults(t, openStore(t, dir), "whole")
	rig.Eventually(t, "the rest is deleted", func() bool {
		entries, _ := os.ReadDir(dir)
		return len(entries) == 1
	})
}

func TestAResultStaysWhileItIsBeingCopied(t *testing.T) {
	s := openStore(t, t.TempDir())
	busy, idle := addResult(t, s, "busy"), addResult(t, s, "idle")
	s.release(idle, store.DepsLimits{MaxSize: roomy.MaxSize, Keep: time.Nanosecond})
	s.Delete(busy.id)
	s.DeleteUnused()
	wantResults(t, s, "busy")

	s.release(busy, roomy)
	for range maxResults {
		s.release(addResult(t, s, "later"), roomy)
	}
	wantResults(t, s, slices.Repeat([]string{"later"}, maxResults)...)
}

func TestCompareFindsWhatAnInstallHasDone(t *testing.T) {
	dir, dependency := snapshot.Entry{Mode: snapshot.Dir}, snapshot.Entry{Mode: snapshot.Dir, Flags: snapshot.Dependency}
	file := func(stamp uint64) snapshot.Entry { return snapshot.Entry{Mode: snapshot.File, Stamp: stamp} }
	added, replaced := compare(listing{
		"w": dir, "w/same": file(1), "w/edited": file(1), "w/deleted": file(1), "w/private": dependency, "w/.venv": dir, "w/.venv/cfg": file(1),
	}, listing{
		"w": dir, "w/same": file(1), "w/edited": file(2), "w/private": dependency, "w/.venv": dependency,
		"w/new": dir, "w/new/file": file(1), "w/new/node_modules": dependency,
	})
	if !slices.Equal(added, []string{"w/.venv", "w/new", "w/private"}) || !slices.Equal(replaced, []string{"w/deleted", "w/edited"}) {
		t.Errorf("added %q, replaced %q", added, replaced)
	}
}
