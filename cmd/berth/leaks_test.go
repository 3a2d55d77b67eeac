//go:build linux

package main

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
)

// holdings are what a host has of each resource.
type holdings struct {
	goroutines, descriptors, watches, files int
	bytes                                   int64
}

func (w *world) holdings() (h holdings) {
	info := w.host()
	descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fdinfo", info.Pid))
	rig.Must(w, err)
	h.goroutines, h.descriptors = info.Goroutines, len(descriptors)
	for _, entry := range descriptors {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/fdinfo/%s", info.Pid, entry.Name()))
		h.watches += strings.Count(string(text), "inotify wd:")
	}
	rig.Must(w, filepath.WalkDir(filepath.Dir(w.home), func(_ string, entry fs.DirEntry, err error) error {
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
	onEachBackend(t, func(w *world) {
		e := w.editor()
		cycle := func(n int) {
			name := fmt.Sprint("box", n)
			e.call("sandbox/create", obj{"name": name, "checkout": allCheckouts[n%len(allCheckouts)]})
			e.call("watch/subscribe", obj{"sandbox": name})
			e.execTrue(name)
			e.call("sandbox/remove", obj{"sandbox": name, "force": true})
			e.kept = nil
		}
		for n := range allCheckouts {
			cycle(n)
		}
		// What is on its way out counts in neither.
		before := w.holdings()
		for next := (holdings{}); next != before; next = w.holdings() {
			before = w.holdings()
			time.Sleep(200 * time.Millisecond)
		}
		for n := range map[bool]int{false: rounds(24, 1000), true: rounds(4, 100)}[w.usesDocker()] {
			cycle(len(allCheckouts) + n)
		}
		var after holdings
		defer func() { w.Logf("before %+v, after %+v", before, after) }()
		rig.Eventually(w, "the host holds no more than before", func() bool {
			after = w.holdings()
			return after.goroutines <= before.goroutines && after.descriptors <= before.descriptors && after.watches <= before.watches &&
				after.files <= before.files && after.bytes <= before.bytes
		})
		w.wantNoTrace()
	})
}
