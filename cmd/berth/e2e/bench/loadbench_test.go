//go:build linux

package bench_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// resident is in bytes, and counts the pages of the program that other processes share.
func resident(t testing.TB, pid int) float64 {
	return e2e.ProcNumber(t, pid, "status", "VmRSS:") * 1024
}

// guestPid is that of a native sandbox's process 1.
func guestPid(w *e2e.World, id string) (pid int) {
	w.Helper()
	files, _ := filepath.Glob(w.State("native/" + id + "/*/process"))
	if len(files) != 1 {
		w.Fatalf("the instances of %s: %q", id, files)
	}
	text, _ := os.ReadFile(files[0])
	_, err := fmt.Sscan(string(text), &pid)
	rig.Must(w, err)
	return pid
}

func childOf(t testing.TB, parent int) int {
	for _, pid := range e2e.AllPids() {
		if status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)); strings.Contains(string(status),
			fmt.Sprintf("\nPPid:\t%d\n", parent)) {
			return pid
		}
	}
	t.Fatal("there is no child of", parent)
	return 0
}

func BenchmarkServe(b *testing.B) {
	w := e2e.NewWorld(b, "native")
	for b.Loop() {
		measured(b, "`berth serve` to the reply to `initialize`, with no host", ms(inTurns(21, func() time.Duration {
			var e *e2e.Editor
			defer func() {
				e.Quit()
				w.OK("host", "stop")
			}()
			return e2e.Timed(func() { e = w.Editor() })
		})[0]), atMost(50))
	}
}

func BenchmarkLoad(b *testing.B) {
	const sandboxes, runs, rest = 100, 20, 3 * time.Second
	for b.Loop() {
		w := e2e.NewWorld(b, "native")
		w.Configure(busyAgent)
		e, pid := w.Editor(), w.Host().Pid
		time.Sleep(rest)
		idle := resident(b, pid)
		measured(b, "Memory of an idle host", megabytes(idle), atMost(40))

		first := w.Create("box0", "worktree")
		exec := func() { e.ExecTrue("box0") }
		alone := median(301, exec)
		for i := 1; i < sandboxes; i++ {
			e.Call("sandbox/create", e2e.Obj{"name": fmt.Sprint("box", i)})
		}
		time.Sleep(rest)
		measured(b, "Memory of the host for each of 100 sandboxes", megabytes((resident(b, pid)-idle)/sandboxes), atMost(2))
		measured(b, "Memory of a guest at rest", megabytes(resident(b, guestPid(w, first.ID))), atMost(15))

		for i := range runs {
			w.OK("run", fmt.Sprint("box", 1+i), "--agent", "busy", "--prompt", "Work", "--detach")
		}
		time.Sleep(rest)
		measured(b, "`berth ls`, 100 sandboxes and 20 runs", ms(median(31, func() { w.OK("ls") })), atMost(50))
		compared(b, "`exec/run`, 100 sandboxes and 20 runs", ms(median(1001, exec)), "one sandbox", ms(alone), atMost(2))
		guest := guestPid(w, first.ID)
		measured(b, "Memory of a guest, just after 1,000 commands", megabytes(resident(b, guest)), noGoal)
		measured(b, "Memory of their subreaper, which ends after 30 idle seconds", megabytes(resident(b, childOf(b, guest))), noGoal)
		e2e.Equal(b, "sandboxes", len(w.List()), sandboxes)
		e2e.Equal(b, "runs at work", strings.Count(e.Call("run/list", e2e.Obj{}), `"status":"`+string(protocol.RunRunning)), runs)
	}
}
