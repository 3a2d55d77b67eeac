//go:build linux

package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// BenchmarkWatchLatency times a write inside until its notification reaches an editor. The goal is a p95 of 25 ms.
func BenchmarkWatchLatency(b *testing.B) {
	for b.Loop() {
		for _, checkout := range allCheckouts {
			l := newWorld(b, "native").live(checkout)
			l.call("watch/subscribe", obj{"sandbox": "fix"})
			writer := l.start("fix", "cd './"+l.top+"'; while read n; do echo $n > src/main.go; done", obj{})
			times := make([]time.Duration, 200)
			for i := range times {
				line := fmt.Sprintln(i)
				times[i] = median(1, func() {
					l.notify("exec/input", obj{"exec": writer, "data": []byte(line)})
					l.awaitChange(protocol.Change{Path: l.top + "src/main.go", Kind: protocol.Changed, Hash: hashOf(line)})
				})
			}
			slices.Sort(times)
			b.ReportMetric(times[len(times)*95/100].Seconds()*1e3, checkout+"-p95-ms")
		}
	}
	b.ReportMetric(0, "ns/op")
}

// procNumber is the first number after a label in one of a process's files.
func procNumber(t testing.TB, pid int, file, label string) float64 {
	_, rest, _ := strings.Cut(rig.ReadFile(t, fmt.Sprintf("/proc/%d/%s", pid, file)), label)
	n, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
	rig.Must(t, err)
	return n
}

func cpuTicks(t testing.TB, pid int) (ticks float64) {
	_, rest, _ := strings.Cut(rig.ReadFile(t, fmt.Sprintf("/proc/%d/stat", pid)), ") ")
	for _, field := range strings.Fields(rest)[11:13] {
		n, _ := strconv.ParseFloat(field, 64)
		ticks += n
	}
	return ticks
}

// BenchmarkWatchTree compares watch/subscribe with `git status`, and measures the host's memory, its idle
// time, and a switch of branch that changes 10,000 files. The goals are 3, 50 MB at 100,000 files, and zero.
func BenchmarkWatchTree(b *testing.B) {
	for _, files := range []int{10_000, 100_000} {
		b.Run(fmt.Sprint(files, "-files"), func(b *testing.B) {
			w := newWorld(b, "native")
			fill := func(n int, content, commit string) {
				for i := range n {
					rig.WriteFile(b, w.file(fmt.Sprintf("part%d/dir%d/file%d.txt", i/1000, i/20, i)), content)
				}
				w.must(w.program("sh", "-ec", "git add .; git -c gc.auto=0 commit -qm Files; "+commit))
			}
			fill(files, "old", "git switch -qc other")
			fill(10_000, "new", "git switch -q main; sleep 1; git status")
			l := w.live("shared")
			pid := w.host().Pid
			for b.Loop() {
				subscribe := func() { l.call("watch/subscribe", obj{"sandbox": "fix"}) }
				before := procNumber(b, pid, "status", "VmRSS:")
				subscribe()
				b.ReportMetric((procNumber(b, pid, "status", "VmRSS:")-before)/1024, "memory-MB")
				var peer, ours []time.Duration
				for range 7 {
					l.call("watch/unsubscribe", obj{"sandbox": "fix"})
					time.Sleep(2 * time.Second)
					peer, ours = append(peer, median(1, func() { w.git("status") })), append(ours, median(1, subscribe))
				}
				slices.Sort(peer)
				slices.Sort(ours)
				b.ReportMetric(peer[3].Seconds()*1e3, "git-status-ms")
				b.ReportMetric(ours[3].Seconds()*1e3, "ready-ms")
				b.ReportMetric(float64(ours[3])/float64(peer[3]), "ready-ratio")

				time.Sleep(5 * time.Second)
				ticks := cpuTicks(b, pid)
				time.Sleep(5 * time.Second)
				b.ReportMetric((cpuTicks(b, pid)-ticks)*10, "idle-cpu-ms-in-5s")

				w.git("switch", "-q", "other")
				largest, heard := 0, map[string]bool{}
				lag := median(1, func() {
					for len(heard) < 10_000 {
						event := notified(l.editor, protocol.WatchDidChange)
						largest = max(largest, len(event.Changes))
						equal(b, "a resync", event.Resync, false)
						for _, change := range event.Changes {
							if change.Hash == hashOf("new") {
								heard[change.Path] = true
							}
						}
					}
				})
				b.ReportMetric(lag.Seconds()*1e3, "switch-lag-ms")
				b.ReportMetric(float64(largest), "largest-batch")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
