package checkpoint

import (
	"io/fs"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/session/internal/git"
)

func FuzzAnyNameIsStoredInAGitTreeAndComesBack(f *testing.F) {
	for _, name := range []string{"a", ".git/config", "_/_a_b/_", "x_/f100644-1_c", "sub/.GIT/git~1/new\nline"} {
		f.Add(name, uint16(0o4755), uint32(1))
	}
	f.Fuzz(func(t *testing.T, name string, permissions uint16, number uint32) {
		if !fs.ValidPath(name) || name == "." {
			return
		}
		key, id, mode := workspaceRoot+"/"+name, strings.Repeat("a", 40), snapshot.Mode(permissions&0o7777)
		for _, want := range []node{
			{},
			{Mode: snapshot.File | mode, Kind: stored, ID: id, ModTime: int64(number)},
			{Mode: snapshot.Link | mode, Kind: original, ID: id},
			{Mode: snapshot.Dir | mode, Kind: dependency},
			{Mode: snapshot.File | mode, Kind: notTaken, Stamp: uint64(number)},
		} {
			edit := want.edit(key)
			if slices.ContainsFunc(strings.Split(edit.Path, "/"), func(part string) bool { return strings.EqualFold(part, ".git") }) {
				t.Fatalf("git would refuse %q", edit.Path)
			}
			got, err := decode([]git.TreeEntry{{Path: edit.Path, Entry: git.Entry{ID: edit.ID}}}, tree{key: {ID: id}})
			if n, found := got[key]; err != nil || !found || n != want {
				t.Fatalf("%+v at %q comes back as %+v, %v", want, key, got, err)
			}
		}
	})
}
