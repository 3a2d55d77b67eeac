//go:build linux

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// procNumber is the first number after a label in one of a process's files.
func procNumber(t testing.TB, pid int, file, label string) float64 {
	_, rest, _ := strings.Cut(rig.ReadFile(t, fmt.Sprintf("/proc/%d/%s", pid, file)), label)
	n, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
	rig.Must(t, err)
	return n
}

// resident is in bytes, and counts the pages of the program that other processes share.
func resident(t testing.TB, pid int) float64 { return procNumber(t, pid, "status", "VmRSS:") * 1024 }

// guestPid is that of a native sandbox's process 1.
func (w *world) guestPid(id string) (pid int) {
	w.Helper()
	files, _ := filepath.Glob(w.state("native/" + id + "/*/process"))
	if len(files) != 1 {
		w.Fatalf("the instances of %s: %q", id, files)
	}
	text, _ := os.ReadFile(files[0])
	_, err := fmt.Sscan(string(text), &pid)
	rig.Must(w, err)
	return pid
}

func childOf(t testing.TB, parent int) int {
	for _, pid := range allPids() {
		if status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)); strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", parent)) {
			return pid
		}
	}
	t.Fatal("there is no child of", parent)
	return 0
}

func BenchmarkServe(b *testing.B) {
	w := newWorld(b, "native")
	for b.Loop() {
		measured(b, "`berth serve` to the reply to `initialize`, with no host", ms(inTurns(21, func() time.Duration {
			var e *editor
			defer func() {
				e.quit()
				w.ok("host", "stop")
			}()
			return timed(func() { e = w.editor() })
		})[0]), atMost(50))
	}
}

func BenchmarkLoad(b *testing.B) {
	const sandboxes, runs, rest = 100, 20, 3 * time.Second
	for b.Loop() {
		w := newWorld(b, "native")
		w.configure("[agents.busy]\ncommand = ['sh', '-c', 'while :; do echo at work; date >> notes; sleep 1; done']\n")
		e, pid := w.editor(), w.host().Pid
		time.Sleep(rest)
		idle := resident(b, pid)
		measured(b, "Memory of an idle host", megabytes(idle), atMost(40))

		first := w.create("box0", "worktree")
		exec := func() { e.execTrue("box0") }
		alone := median(301, exec)
		for i := 1; i < sandboxes; i++ {
			e.call("sandbox/create", obj{"name": fmt.Sprint("box", i)})
		}
		time.Sleep(rest)
		measured(b, "Memory of the host for each of 100 sandboxes", megabytes((resident(b, pid)-idle)/sandboxes), atMost(2))
		measured(b, "Memory of a guest at rest", megabytes(resident(b, w.guestPid(first.ID))), atMost(15))

		for i := range runs {
			w.ok("run", fmt.Sprint("box", 1+i), "--agent", "busy", "--prompt", "Work", "--detach")
		}
		time.Sleep(rest)
		measured(b, "`berth ls`, 100 sandboxes and 20 runs", ms(median(31, func() { w.ok("ls") })), atMost(50))
		compared(b, "`exec/run`, 100 sandboxes and 20 runs", ms(median(1001, exec)), "one sandbox", ms(alone), atMost(2))
		guest := w.guestPid(first.ID)
		measured(b, "Memory of a guest, just after 1,000 commands", megabytes(resident(b, guest)), atMost(15))
		measured(b, "Memory of their keeper, which ends after 30 idle seconds", megabytes(resident(b, childOf(b, guest))), noGoal)
		equal(b, "sandboxes", len(w.list()), sandboxes)
		equal(b, "runs at work", strings.Count(e.call("run/list", obj{}), `"status":"`+string(protocol.RunRunning)), runs)
	}
}
