package watch_test

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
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
	// resynced is set by a batch that says so.
	resynced bool
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func prepare(t *testing.T, files ...string) *watched {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	w := &watched{T: t, dir: filepath.Join(dir, "root"), batches: make(chan watch.Batch, 1<<16)}
	must(t, os.Mkdir(w.dir, 0o755))
	for _, name := range files {
		w.write(name, "old")
	}
	return w
}

func (w *watched) spec() watch.Spec {
	return watch.Spec{Root: w.dir, IgnoreFile: w.at("../config/git/ignore")}
}

func (w *watched) begin() *watched {
	watcher, err := watch.Start(w.spec(), func(b watch.Batch) { w.batches <- b })
	must(w.T, err)
	w.Cleanup(func() { must(w.T, watcher.Close()) })
	return w
}

func start(t *testing.T, files ...string) *watched { return prepare(t, files...).begin() }

func (w *watched) git(args ...string) string {
	w.Helper()
	cmd := exec.Command("git", append([]string{"-c", "user.name=Test", "-c", "user.email=test@example.com"}, args...)...)
	cmd.Dir, cmd.Env = w.dir, []string{
		"HOME=" + w.at(".."), "XDG_CONFIG_HOME=" + w.at("../config"), "GIT_CONFIG_NOSYSTEM=1", "PATH=" + os.Getenv("PATH"),
	}
	out, err := cmd.CombinedOutput()
	if err != nil {
		w.Fatalf("git %q: %v: %s", args, err, out)
	}
	return string(out)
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
		w.resynced = w.resynced || batch.Resync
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
				seen = seen || change.Path == marker
				if change.Path[0] != '~' {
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

func TestEachWayOfSavingIsOneChange(t *testing.T) {
	w := start(t, "a.go")
	rename := func(from, to string) { must(t, os.Rename(w.at(from), w.at(to))) }
	for name, save := range map[string]func(){
		"a temporary file": func() { w.write("a.go.tmp.123", "1"); rename("a.go.tmp.123", "a.go") },
		"a backup":         func() { rename("a.go", "a.go~"); w.write("a.go", "1"); must(t, os.Remove(w.at("a.go~"))) },
		"two renames": func() {
			w.write("a.go___jb_tmp___", "1")
			rename("a.go", "a.go___jb_old___")
			rename("a.go___jb_tmp___", "a.go")
			must(t, os.Remove(w.at("a.go___jb_old___")))
		},
	} {
		save()
		want := protocol.Change{Path: "a.go", Kind: protocol.Changed, Hash: fmt.Sprintf("%x", sha256.Sum256([]byte("1")))}
		if got := w.changes(); len(got) == 0 || got[len(got)-1] != want ||
			slices.ContainsFunc(got, func(c protocol.Change) bool { return c.Path != "a.go" || c.Kind != want.Kind }) {
			t.Errorf("by %s: %+v", name, got)
		}
	}
}

func TestManyChangesComeInBoundedBatches(t *testing.T) {
	w := start(t)
	for i := range 3 * watch.MaxBatch {
		w.write(fmt.Sprint("../many/", i), "")
	}
	must(t, os.Rename(w.at("../many"), w.at("many")))
	for changed := 0; changed <= 3*watch.MaxBatch; {
		n := len(w.next().Changes)
		changed += n
		if n > watch.MaxBatch {
			t.Fatalf("a batch has %d changes", n)
		}
	}
}

func TestAnOverflowOfTheSystemsQueueLosesNothing(t *testing.T) {
	w, held, release := prepare(t), make(chan struct{}), make(chan struct{})
	hold := sync.OnceFunc(func() { close(held); <-release })
	watcher, err := watch.Start(w.spec(), func(b watch.Batch) { hold(); w.batches <- b })
	must(t, err)
	defer watcher.Close()
	w.write("first", "")
	<-held
	w.write("last", "")
	// These are more paths than can wait to be looked at, in the system's queue and the watcher's.
	for i, name := 0, w.at("last"); i <= 120_000; i++ {
		next := w.at(fmt.Sprint("name", i))
		must(t, os.Rename(name, next))
		name = next
	}
	close(release)
	w.want("created first", "created name120000")
	if !w.resynced {
		t.Error("there was no resync")
	}
}

func TestAMovedDirectoryIsWatchedUnderItsNewName(t *testing.T) {
	w := start(t, "a/sub/file")
	must(t, os.Rename(w.at("a"), w.at("b")))
	w.want("deleted a/sub/file", "deleted a/sub", "deleted a", "created b", "created b/sub", "created b/sub/file")
	w.write("b/sub/file", "new")
	w.want("changed b/sub/file")
}

func TestLinksAndGitDirectoriesAreNotEntered(t *testing.T) {
	w := start(t, "../outside/file", ".git/file")
	must(t, os.Symlink(w.at("../outside"), w.at("link")))
	w.want("created link")
	w.write("../outside/file", "new")
	w.write(".git/file", "new")
	w.want()
}

func TestConstantWritesAreStillReported(t *testing.T) {
	w := start(t)
	for deadline := time.Now().Add(time.Minute); len(w.batches) < 3; {
		w.write("log", "line")
		if time.Now().After(deadline) {
			t.Fatal("nothing was reported while the writes went on")
		}
	}
}

func TestLosingTheRootIsNotSilent(t *testing.T) {
	for name, lose := range map[string]func(w *watched){
		"moved":   func(w *watched) { must(t, os.Rename(w.dir, w.dir+".moved")) },
		"deleted": func(w *watched) { must(t, os.Remove(w.dir)) },
		"its parent moved": func(w *watched) {
			must(t, os.Rename(w.at(".."), w.at("../../moved")))
			w.write("../../moved/root/file", "")
		},
	} {
		w := start(t)
		lose(w)
		if batch := w.next(); !batch.Resync || !batch.Ended {
			t.Errorf("%s: got %+v", name, batch)
		}
	}
}

func TestATreeThatIsTooDeepDoesNotStopTheRest(t *testing.T) {
	w := start(t)
	root, err := os.OpenRoot(w.dir)
	must(t, err)
	defer root.Close()
	must(t, root.MkdirAll(strings.Repeat(strings.Repeat("d", 200)+"/", 25), 0o755))
	late := make(chan watch.Batch, 16)
	watcher, err := watch.Start(w.spec(), func(b watch.Batch) { late <- b })
	must(t, err)
	defer watcher.Close()
	w.write("file", "new")
	if first, second := <-late, <-late; first.Notice == "" || second.Changes[0].Path != "file" {
		t.Errorf("got %+v, then %+v", first, second)
	}
}
