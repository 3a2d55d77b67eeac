package archive_test

import (
	"archive/tar"
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/berth/berth/backends/guest/archive"
)

func unpack(t *testing.T, dir string, cut int, headers ...tar.Header) error {
	t.Helper()
	var data bytes.Buffer
	tw := tar.NewWriter(&data)
	for _, header := range headers {
		if err := tw.WriteHeader(&header); err != nil {
			t.Fatal(err)
		}
		_, _ = tw.Write(bytes.Repeat([]byte("x"), int(header.Size)))
	}
	if err := tw.Close(); err != nil {
		t.Fatal(err)
	}
	to, err := archive.Destination(dir)
	if err != nil {
		t.Fatal(err)
	}
	defer to.Root.Close()
	_, err = archive.Unpack(bytes.NewReader(data.Bytes()[:data.Len()-cut]), to, "copy")
	return err
}

func file(name string) tar.Header { return tar.Header{Name: name, Size: 2000, Mode: 0o6755} }

func link(name, target string) tar.Header {
	return tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: target}
}

var top = tar.Header{Name: ".", Typeflag: tar.TypeDir}

func TestAnArchiveCannotReachPastItsDestination(t *testing.T) {
	for name, headers := range map[string]func(dir string) []tar.Header{
		"dot-dot":         func(string) []tar.Header { return []tar.Header{top, file("../precious")} },
		"absolute":        func(dir string) []tar.Header { return []tar.Header{top, file(dir + "/precious")} },
		"relative link":   func(string) []tar.Header { return []tar.Header{top, link("up", ".."), file("up/precious")} },
		"absolute link":   func(dir string) []tar.Header { return []tar.Header{top, link("up", dir), file("up/precious")} },
		"link at the top": func(string) []tar.Header { return []tar.Header{link(".", "."), file("precious")} },
		"second file":     func(string) []tar.Header { return []tar.Header{file("."), file("precious")} },
		"hard link": func(string) []tar.Header {
			return []tar.Header{top, {Name: "a", Typeflag: tar.TypeLink, Linkname: "../precious"}}
		},
		"device": func(string) []tar.Header { return []tar.Header{top, {Name: "a", Typeflag: tar.TypeChar}} },
	} {
		dir := t.TempDir()
		precious := filepath.Join(dir, "precious")
		if err := os.WriteFile(precious, []byte("mine"), 0o644); err != nil {
			t.Fatal(err)
		}
		err := unpack(t, dir, 0, headers(dir)...)
		if content, _ := os.ReadFile(precious); err == nil || string(content) != "mine" {
			t.Errorf("%s: error %v, and the neighbour holds %d bytes", name, err, len(content))
		}
	}
}

func TestAFileThatIsCutShortLeavesTheOldOneAndSetIDBitsAreDropped(t *testing.T) {
	dir := t.TempDir()
	if err := unpack(t, dir, 0, file(".")); err != nil {
		t.Fatal(err)
	}
	if err := unpack(t, dir, 2000, file(".")); err == nil {
		t.Error("half a file was taken for a whole one")
	}
	entries, _ := os.ReadDir(dir)
	info, err := os.Stat(filepath.Join(dir, "copy"))
	if err != nil || len(entries) != 1 || info.Size() != 2000 || info.Mode() != fs.FileMode(0o755) {
		t.Errorf("the directory holds %v; the file is %v, %v", entries, info, err)
	}
}
