//go:build linux

package bench_test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func BenchmarkWatchLatency(b *testing.B) {
	for b.Loop() {
		for _, checkout := range e2e.AllCheckouts {
			l := e2e.NewWorld(b, "native").Live(checkout)
			l.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})
			writer := l.Start("fix", "cd './"+l.Top+"'; while read n; do echo $n > src/main.go; done", e2e.Obj{})
			times := make([]time.Duration, 200)
			for i := range times {
				line := fmt.Sprintln(i)
				times[i] = e2e.Timed(func() {
					l.Notify("exec/input", e2e.Obj{"exec": writer, "data": []byte(line)})
					l.AwaitChange(protocol.Change{Path: l.Top + "src/main.go", Kind: protocol.Changed, Hash: e2e.HashOf(line)})
				})
			}
			slices.Sort(times)
			measured(b, "From an edit to its notification, p95, "+checkout, ms(times[len(times)*95/100]), atMost(25))
		}
	}
}

func cpuTicks(t testing.TB, pid int) (ticks float64) {
	_, rest, _ := strings.Cut(rig.ReadFile(t, fmt.Sprintf("/proc/%d/stat", pid)), ") ")
	for _, field := range strings.Fields(rest)[11:13] {
		n, _ := strconv.ParseFloat(field, 64)
		ticks += n
	}
	return ticks
}

func BenchmarkWatchTree(b *testing.B) {
	for _, files := range []int{10_000, 100_000} {
		b.Run(fmt.Sprint(files, "-files"), func(b *testing.B) {
			w, size := e2e.NewWorld(b, "native"), fmt.Sprintf(", %d,000 files", files/1000)
			fill := func(n int, content, commit string) {
				for i := range n {
					rig.WriteFile(b, w.File(fmt.Sprintf("part%d/dir%d/file%d.txt", i/1000, i/20, i)), content)
				}
				w.Must(w.Program("sh", "-ec", "git add .; git -c gc.auto=0 commit -qm Files; "+commit))
			}
			fill(files, "old", "git switch -qc other")
			fill(10_000, "new", "git switch -q main; sleep 1; git status")
			l := w.Live("shared")
			pid := w.Host().Pid
			for b.Loop() {
				subscribe := func() { l.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"}) }
				before := resident(b, pid)
				subscribe()
				measured(b, "Memory for a watch"+size, megabytes(resident(b, pid)-before), atMost(50))
				t := inTurns(7, func() time.Duration {
					l.Call("watch/unsubscribe", e2e.Obj{"sandbox": "fix"})
					time.Sleep(2 * time.Second)
					return e2e.Timed(func() { w.Git("status") })
				}, func() time.Duration { return e2e.Timed(subscribe) })
				compared(b, "`watch/subscribe`"+size, ms(t[1]), "`git status`", ms(t[0]), atMost(3))

				time.Sleep(5 * time.Second)
				ticks := cpuTicks(b, pid)
				time.Sleep(5 * time.Second)
				measured(b, "CPU of a watch in five idle seconds"+size, amount{(cpuTicks(b, pid) - ticks) * 10, "ms"}, atMost(0))

				w.Git("switch", "-q", "other")
				largest, heard := 0, map[string]bool{}
				lag := e2e.Timed(func() {
					for len(heard) < 10_000 {
						event := e2e.Notified(l.Editor, protocol.WatchDidChange)
						largest = max(largest, len(event.Changes))
						e2e.Equal(b, "a resync", event.Resync, false)
						for _, change := range event.Changes {
							if change.Hash == e2e.HashOf("new") {
								heard[change.Path] = true
							}
						}
					}
				})
				measured(b, "Last notification after a switch of 10,000"+size, ms(lag), noGoal)
				measured(b, "Largest batch in that switch"+size, amount{float64(largest), "changes"}, atMost(1000))
			}
		})
	}
}
