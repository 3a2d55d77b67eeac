package archive_test

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/guest/archive"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// describe gives the mode and the content of everything in a tree, apart from what is at or below except.
func describe(t *testing.T, top, except string) map[string]string {
	tree := map[string]string{}
	must(t, filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == except && !entry.IsDir() {
			return err
		} else if path == except {
			return fs.SkipDir
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		content, _ := os.Readlink(path) // it may be no link
		if info.Mode().IsRegular() {
			data, _ := os.ReadFile(path) // its mode may forbid that
			content = fmt.Sprintf("%d %d %s", info.Size(), info.ModTime().Unix(), data)
		}
		tree[strings.TrimPrefix(path, top)] = fmt.Sprint(info.Mode(), " ", content)
		return nil
	}))
	return tree
}

// maxClimbs bounds the ".." in one archive, and the destination lies deeper than two unpackings
// could climb. So even an Unpack with a fault could not write outside the test's own directory.
const maxClimbs = 4

// Each line of an input is an entry: its type flag, its name and perhaps a link's target.
// A path that begins with a slash starts at the destination's parent.
func FuzzUnpack(f *testing.F) {
	for _, seed := range []string{
		"5 .\n5 a\n0 a/b\n2 c a/b\n2 d /precious\n0 d", "0 .", "2 . /precious", "2 . precious\n0 .",
		"5 .\n0 ../precious", "5 .\n0 /precious",
		"5 .\n2 up ..\n0 up/precious", "5 .\n2 up /\n5 up/new", "5 .\n2 a .\n2 b a/..\n0 b/precious",
		"5 .\n1 a ../precious", "5 .\n6 pipe", "5 .\n2 . ..\n0 precious",
	} {
		f.Add(seed, uint16(0), true)
		f.Add(seed, uint16(1100), false)
	}
	f.Fuzz(func(t *testing.T, entries string, cut uint16, onHost bool) {
		if strings.Count(entries, "..") > maxClimbs || len(entries) > 500 {
			return
		}
		top := t.TempDir()
		parent := top + strings.Repeat("/deep", 2*maxClimbs)
		must(t, os.MkdirAll(parent, 0o755))
		must(t, os.WriteFile(parent+"/precious", []byte("mine"), 0o644))
		var data bytes.Buffer
		tw := tar.NewWriter(&data)
		for line := range strings.Lines(entries) {
			words := append(strings.Fields(line), "0", "x", "x")
			for i, word := range words {
				if i > 0 && word[0] == '/' {
					words[i] = parent + word
				}
			}
			header := tar.Header{Typeflag: words[0][0], Name: words[1], Linkname: words[2], Mode: 0o7777}
			if header.Typeflag == tar.TypeReg {
				header.Size = int64(len(line))
			}
			if tw.WriteHeader(&header) != nil {
				return
			}
			_, _ = tw.Write([]byte(line)[:header.Size]) // a failure shows in Close
		}
		must(t, tw.Close())

		copied := parent + "/copy"
		before := describe(t, top, copied)
		// The second time it meets the links that the first has left.
		for range 2 {
			to, err := archive.Destination(parent)
			must(t, err)
			if onHost {
				to.Host = &archive.HostRules{Umask: 0o022}
			}
			_, _ = archive.Unpack(bytes.NewReader(data.Bytes()[:max(0, data.Len()-int(cut))]), to, "copy") // it may well refuse
			must(t, to.Root.Close())
		}
		if after := describe(t, top, copied); !maps.Equal(before, after) {
			t.Errorf("outside the destination there was %q, and is %q", before, after)
		}
		must(t, filepath.Walk(parent, func(path string, info fs.FileInfo, err error) error {
			if err != nil {
				return err
			}
			if mode := info.Mode(); mode&^(fs.ModeDir|fs.ModeSymlink|fs.ModePerm) != 0 || onHost && mode.IsRegular() && mode&0o022 != 0 {
				t.Errorf("%s has the mode %v", path, mode)
			}
			if strings.HasPrefix(info.Name(), ".berth-") && !strings.Contains(entries, ".berth-") {
				t.Errorf("%s was left behind", path)
			}
			return nil
		}))
	})
}

func FuzzATreeArrivesAsItWas(f *testing.F) {
	f.Add("dir", "file", "../target", []byte("content"), uint16(0o644))
	f.Add("caf\xe9\n", strings.Repeat("long", 60), strings.Repeat("\\", 200), []byte{}, uint16(0o755))
	f.Fuzz(func(t *testing.T, dir, name, target string, content []byte, mode uint16) {
		source, destination := t.TempDir(), t.TempDir()
		root, err := os.OpenRoot(source)
		must(t, err)
		defer root.Close()
		// What the file system refuses is simply not part of the tree.
		_ = root.MkdirAll(dir, 0o755)
		_ = root.WriteFile(dir+"/"+name, content, fs.FileMode(mode)&fs.ModePerm|0o400)
		_ = root.Symlink(target, name)
		if len(dir) > 1000 {
			return // the test's own walk uses whole paths
		}

		var data bytes.Buffer
		must(t, archive.Pack(&data, archive.Place{Root: root, Path: "."}))
		to, err := archive.Destination(destination)
		must(t, err)
		defer to.Root.Close()
		_, err = archive.Unpack(&data, to, ".")
		must(t, err)
		if want, got := describe(t, source, ""), describe(t, destination, ""); !maps.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}
