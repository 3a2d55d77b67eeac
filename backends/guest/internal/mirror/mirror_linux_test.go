package mirror_test

import (
	"os"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/internal/mirror"
)

func TestASecondCopyFollowsTheSourceAndUndoesEdits(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	spec := guest.MirrorSpec{From: from, To: to, Synced: []string{"packages", "missing"}, Added: []string{"new", "own"}}
	// Some managers give every file the same time.
	write := func(name, text string) {
		rig.WriteFile(t, name, text)
		rig.Must(t, os.Chtimes(name, time.Time{}, time.Unix(499162500, 0)))
	}
	for _, name := range []string{"packages/upgraded", "packages/removed", "packages/edited", "packages/becomes-dir", "own"} {
		write(from+"/"+name, "one")
	}
	write(from+"/new", "at "+from+"/src")
	write(to+"/own", "own")
	rig.Must(t, mirror.Run(spec))

	write(from+"/packages/upgraded", "two")
	rig.Must(t, os.Remove(from+"/packages/removed"))
	rig.Must(t, os.Remove(from+"/packages/becomes-dir"))
	write(from+"/packages/becomes-dir/file", "two")
	rig.WriteFile(t, to+"/packages/edited", "bad")
	rig.Must(t, mirror.Run(spec))

	for name, want := range map[string]string{
		"packages/upgraded": "two", "packages/edited": "one", "packages/becomes-dir/file": "two", "own": "own", "new": "at " + to + "/src",
	} {
		if got := rig.ReadFile(t, to+"/"+name); got != want {
			t.Errorf("%s is %q, want %q", name, got, want)
		}
	}
	if rig.Exists(to + "/packages/removed") {
		t.Error("a removed file is left")
	}
}
