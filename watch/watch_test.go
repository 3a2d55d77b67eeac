package watch_test

import (
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/watch"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type watched struct {
	*testing.T
	dir     string
	batches chan watch.Batch
	marks   int
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, files ...string) *watched {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	w := &watched{T: t, dir: filepath.Join(dir, "root"), batches: make(chan watch.Batch, 1<<16)}
	must(t, os.Mkdir(w.dir, 0o755))
	for _, name := range files {
		w.write(name, "old")
	}
	watcher, err := watch.Start(w.dir, func(name string) bool { return path.Base(name) == "skipped" }, func(b watch.Batch) { w.batches <- b })
	must(t, err)
	t.Cleanup(func() { must(t, watcher.Close()) })
	return w
}

func (w *watched) at(name string) string { return filepath.Join(w.dir, name) }

func (w *watched) write(name, content string) {
	must(w.T, os.MkdirAll(filepath.Dir(w.at(name)), 0o755))
	must(w.T, os.WriteFile(w.at(name), []byte(content), 0o644))
}

func (w *watched) next() watch.Batch {
	w.Helper()
	select {
	case batch := <-w.batches:
		return batch
	case <-time.After(time.Minute):
		w.Fatal("timed out waiting for a change")
		return watch.Batch{}
	}
}

// changes returns all that has happened so far: events keep their order, so
// everything before a marker is out by the time that a second marker is.
func (w *watched) changes() (all []protocol.Change) {
	w.Helper()
	for range 2 {
		w.marks++
		marker := fmt.Sprint("~marker", w.marks)
		must(w.T, os.Symlink("-", w.at(marker)))
		for seen := false; !seen; {
			for _, change := range w.next().Changes {
				if seen = seen || change.Path == marker; change.Path[0] != '~' {
					all = append(all, change)
				}
			}
		}
	}
	return all
}

// want ignores a repeat, which comes when the steps of one edit straddle a batch.
func (w *watched) want(want ...string) {
	w.Helper()
	var got []string
	for _, c := range w.changes() {
		if !slices.Contains(got, "created "+c.Path) && !slices.Contains(got, "changed "+c.Path) || c.Kind != protocol.Changed {
			got = append(got, string(c.Kind)+" "+c.Path)
		}
	}
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		w.Errorf("got %q, want %q", got, want)
	}
}

func TestEditsAtAnyDepth(t *testing.T) {
	w := start(t, "a/b/old", "a/gone")
	w.write("a/b/old", "new")
	w.write("x/y/z/new", "new")
	must(t, os.Remove(w.at("a/gone")))
	w.want("changed a/b/old", "deleted a/gone", "created x", "created x/y", "created x/y/z", "created x/y/z/new")
}

func TestASaveByRenameIsAChange(t *testing.T) {
	w := start(t, "a.go")
	w.write("../temp", "new")
	must(t, os.Rename(w.at("../temp"), w.at("a.go")))
	w.want("changed a.go")
}

func TestAMovedDirectoryIsWatchedUnderItsNewName(t *testing.T) {
	w := start(t, "a/sub/file")
	must(t, os.Rename(w.at("a"), w.at("b")))
	w.want("deleted a/sub/file", "deleted a/sub", "deleted a", "created b", "created b/sub", "created b/sub/file")
	w.write("b/sub/file", "new")
	w.want("changed b/sub/file")
}

func TestLinksAndSkippedTreesAreNotEntered(t *testing.T) {
	w := start(t, "../outside/file", "skipped/file")
	must(t, os.Symlink(w.at("../outside"), w.at("link")))
	w.want("created link")
	w.write("../outside/file", "new")
	w.write("skipped/file", "new")
	w.want()
}

func TestConstantWritesAreStillReported(t *testing.T) {
	w := start(t)
	for deadline := time.Now().Add(time.Minute); len(w.batches) < 3; {
		if w.write("log", "line"); time.Now().After(deadline) {
			t.Fatal("nothing was reported while the writes went on")
		}
	}
}

func TestLosingTheRootIsNotSilent(t *testing.T) {
	w := start(t)
	must(t, os.Rename(w.dir, w.dir+".moved"))
	if batch := w.next(); !batch.Resync || batch.Err == nil {
		t.Errorf("got %+v", batch)
	}
}

func TestATreeThatIsTooDeepDoesNotStopTheRest(t *testing.T) {
	w := start(t)
	root, err := os.OpenRoot(w.dir)
	must(t, err)
	defer root.Close()
	must(t, root.MkdirAll(strings.Repeat(strings.Repeat("d", 200)+"/", 25), 0o755))
	late := make(chan watch.Batch, 16)
	watcher, err := watch.Start(w.dir, func(string) bool { return false }, func(b watch.Batch) { late <- b })
	must(t, err)
	defer watcher.Close()
	w.write("file", "new")
	if first, second := <-late, <-late; first.Err == nil || second.Changes[0].Path != "file" {
		t.Errorf("got %+v, then %+v", first, second)
	}
}

// listing describes each path by its content, or as a directory.
func (w *watched) listing() map[string]string {
	listing := map[string]string{}
	must(w.T, fs.WalkDir(os.DirFS(w.dir), ".", func(name string, _ fs.DirEntry, err error) error {
		if name != "." && name[0] != '~' {
			listing[name] = w.describe(name)
		}
		return err
	}))
	return listing
}

func (w *watched) describe(name string) string {
	content, err := os.ReadFile(w.at(name))
	if err != nil {
		return "directory"
	}
	return string(content)
}

func TestApplyingTheChangesGivesWhatIsOnDisk(t *testing.T) {
	for seed := range uint64(8) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			w, random, mirror := start(t), rand.New(rand.NewPCG(seed, 0)), map[string]string{}
			pick := func() string {
				name := w.dir
				for range 1 + random.IntN(3) {
					name += "/" + string(rune('a'+random.IntN(3)))
				}
				return name
			}
			for round := range 20 {
				// Many of these fail, on a path of the wrong type, which changes nothing.
				for step := range random.IntN(40) {
					_ = []func() error{
						func() error { return os.MkdirAll(pick(), 0o755) },
						func() error { return os.WriteFile(pick(), make([]byte, round*40+step), 0o644) },
						func() error { return os.Rename(pick(), pick()) },
						func() error { return os.Rename(pick(), pick()) },
						func() error { return os.RemoveAll(pick()) },
					}[random.IntN(5)]()
				}
				for _, c := range w.changes() {
					if _, known := mirror[c.Path]; known == (c.Kind == protocol.Created) {
						t.Fatalf("round %d: %+v does not follow from what came before", round, c)
					}
					if mirror[c.Path] = w.describe(c.Path); c.Kind == protocol.Deleted {
						delete(mirror, c.Path)
					}
				}
				if disk := w.listing(); !maps.Equal(mirror, disk) {
					t.Fatalf("round %d: the mirror has %q, the disk %q", round, slices.Sorted(maps.Keys(mirror)), slices.Sorted(maps.Keys(disk)))
				}
			}
		})
	}
}
