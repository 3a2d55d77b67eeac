package watch_test

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/rpc/protocol"
)

// describe is what a change would say of a path's content.
func (w *watched) describe(name string) string {
	info, err := os.Lstat(w.at(name))
	must(w.T, err)
	if !info.Mode().IsRegular() {
		return fmt.Sprint(info.IsDir())
	}
	content, err := os.ReadFile(w.at(name))
	must(w.T, err)
	return fmt.Sprintf("false%x", sha256.Sum256(content))
}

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

// gitListing has the files that git tracks or would add.
func (w *watched) gitListing() map[string]string {
	listing := map[string]string{}
	disk := w.listing()
	for name := range strings.SplitSeq(w.git("ls-files", "-z", "--cached", "--others", "--exclude-standard"), "\x00") {
		if disk[name] != "" && disk[name] != "true" {
			listing[name] = disk[name]
		}
	}
	return listing
}

type mirror map[string]string

func (m mirror) apply(c protocol.Change) {
	m[c.Path] = fmt.Sprint(c.IsDir) + c.Hash
	if c.Kind == protocol.Deleted {
		delete(m, c.Path)
	}
}

func (m mirror) differsFrom(disk map[string]string) (paths []string) {
	for _, name := range slices.AppendSeq(slices.Collect(maps.Keys(m)), maps.Keys(disk)) {
		if m[name] != disk[name] {
			paths = append(paths, fmt.Sprintf("%s (%.9q, on disk %.9q)", name, m[name], disk[name]))
		}
	}
	return paths
}

// shuffle makes random edits. Many fail, on a path of the wrong type, which changes nothing.
func (w *watched) shuffle(random *rand.Rand, more ...func(path string) error) {
	pick := func() string {
		name := w.dir
		for range 1 + random.IntN(3) {
			name += "/" + string(rune('a'+random.IntN(3)))
		}
		return name
	}
	edits := append([]func(string) error{
		func(path string) error { return os.MkdirAll(path, 0o755) },
		func(path string) error { return os.WriteFile(path, fmt.Append(nil, random.IntN(1000)), 0o644) },
		func(path string) error { return os.WriteFile(path, fmt.Append(nil, random.IntN(1000)), 0o644) },
		func(path string) error { return os.Rename(path, pick()) },
		func(path string) error { return os.Rename(path, pick()) },
		func(path string) error { return os.Symlink("/nowhere/at/all", path) },
		os.RemoveAll,
	}, more...)
	for range random.IntN(50) {
		_ = edits[random.IntN(len(edits))](pick())
	}
}

func TestApplyingTheChangesGivesWhatIsOnDisk(t *testing.T) {
	for seed := range uint64(8) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			w, random, m := start(t), rand.New(rand.NewPCG(seed, 0)), mirror{}
			for round := range 20 {
				w.shuffle(random)
				for _, c := range w.changes() {
					if _, known := m[c.Path]; known == (c.Kind == protocol.Created) {
						t.Fatalf("round %d: %+v does not follow from what came before", round, c)
					}
					m.apply(c)
				}
				if wrong := m.differsFrom(w.listing()); wrong != nil || w.resynced {
					t.Fatalf("round %d: resync %v, wrong: %q", round, w.resynced, wrong)
				}
			}
		})
	}
}

func TestThePromiseHoldsWhileIgnoreRulesAndTheIndexChange(t *testing.T) {
	patterns := []string{"a", "/b", "c/", "!a", "a/b", "**/c", "b/**", "!b/a", "", "[ab]/c"}
	for seed := range uint64(8) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			w, random, m := prepare(t), rand.New(rand.NewPCG(seed, 1)), mirror{}
			w.git("init", "-q")
			w.begin()
			for round := range 15 {
				w.shuffle(random)
				switch rules := patterns[random.IntN(len(patterns))] + "\n" + patterns[random.IntN(len(patterns))]; random.IntN(6) {
				case 0:
					_ = os.WriteFile(w.at([]string{".", "a", "b/c"}[random.IntN(3)]+"/.gitignore"), []byte(rules), 0o644)
				case 1:
					w.write(".git/info/exclude", rules)
				case 2:
					w.git("add", "--force", "--all")
				case 3:
					w.git("read-tree", "--empty")
				}
				for _, c := range w.changes() {
					m.apply(c)
				}
				maps.DeleteFunc(m, func(_, description string) bool { return description == "true" })
				if w.resynced {
					m, w.resynced = w.gitListing(), false
				}
				if wrong := m.differsFrom(w.gitListing()); wrong != nil {
					t.Fatalf("round %d: wrong: %q", round, wrong)
				}
			}
		})
	}
}
