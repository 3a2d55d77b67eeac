//go:build linux

package faults_test

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// holdings are what a host has of each resource.
type holdings struct {
	goroutines, descriptors, watches, files int
	bytes                                   int64
}

func holdingsOf(w *e2e.World) (h holdings) {
	info := w.Host()
	descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fdinfo", info.Pid))
	rig.Must(w, err)
	h.goroutines, h.descriptors = info.Goroutines, len(descriptors)
	for _, entry := range descriptors {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/fdinfo/%s", info.Pid, entry.Name()))
		h.watches += strings.Count(string(text), "inotify wd:")
	}
	rig.Must(w, filepath.WalkDir(filepath.Dir(w.Home), func(_ string, entry fs.DirEntry, err error) error {
		if info, _ := entry.Info(); err == nil && info != nil {
			if h.files++; !entry.IsDir() {
				h.bytes += info.Size()
			}
		}
		return nil
	}))
	return h
}

func TestFaultCyclesLeakNothing(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		e := w.Editor()
		cycle := func(n int) {
			name := fmt.Sprint("box", n)
			e.Call("sandbox/create", e2e.Obj{"name": name, "checkout": e2e.AllCheckouts[n%len(e2e.AllCheckouts)]})
			e.Call("watch/subscribe", e2e.Obj{"sandbox": name})
			e.ExecTrue(name)
			e.Call("sandbox/remove", e2e.Obj{"sandbox": name, "force": true})
			e.Kept = nil
		}
		for n := range e2e.AllCheckouts {
			cycle(n)
		}
		// What is on its way out counts in neither.
		before := holdingsOf(w)
		for next := (holdings{}); next != before; next = holdingsOf(w) {
			before = holdingsOf(w)
			time.Sleep(200 * time.Millisecond)
		}
		for n := range map[bool]int{false: rounds(24, 1000), true: rounds(4, 100)}[w.UsesDocker()] {
			cycle(len(e2e.AllCheckouts) + n)
		}
		var after holdings
		defer func() { w.Logf("before %+v, after %+v", before, after) }()
		rig.Eventually(w, "the host holds no more than before", func() bool {
			after = holdingsOf(w)
			return after.goroutines <= before.goroutines && after.descriptors <= before.descriptors && after.watches <= before.watches &&
				after.files <= before.files && after.bytes <= before.bytes
		})
		wantNoTrace(w)
	})
}
