//go:build linux

package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
)

func median(runs int, work func()) time.Duration {
	times := make([]time.Duration, runs)
	for i := range times {
		start := time.Now()
		work()
		times[i] = time.Since(start)
	}
	slices.Sort(times)
	return times[runs/2]
}

// BenchmarkExec compares exec/run of `true`, as an editor sees it through `berth
// serve`, with `docker exec` of the same program. The goal is a ratio of 0.05.
func BenchmarkExec(b *testing.B) {
	w := newWorld(b, "docker")
	container := "berth-" + w.create("docker", "shared").ID + "-1"
	w.create("native", "shared", "--backend", "native")
	rig.Tool(b, "docker")
	e := w.editor()
	for b.Loop() {
		peer := median(30, func() { w.must(w.program("docker", "exec", container, "true")) })
		b.ReportMetric(peer.Seconds()*1e3, "docker-exec-ms")
		for _, backend := range []string{"native", "docker"} {
			ours := median(300, func() {
				equal(b, "the result", e.call("exec/run", obj{"sandbox": backend, "command": []string{"true"}}), `{"exitCode":0,"stdout":"","stderr":""}`)
			})
			b.ReportMetric(ours.Seconds()*1e3, backend+"-ms")
			b.ReportMetric(float64(ours)/float64(peer), backend+"-ratio")
		}
	}
	b.ReportMetric(0, "ns/op")
}

// BenchmarkWorktree compares sandbox/create of a native worktree with `git worktree
// add`, and changes/list with `git status` plus one exec/run. The goals are 1.25, and 2 of the former plus the latter.
func BenchmarkWorktree(b *testing.B) {
	for _, files := range []int{2000, 20000} {
		b.Run(fmt.Sprint(files, "-files"), func(b *testing.B) {
			w := newWorld(b, "native")
			for i := range files {
				rig.WriteFile(b, w.file(fmt.Sprintf("dir%d/file%d.txt", i/20, i)), strings.Repeat(fmt.Sprintln("line", i), 100))
			}
			w.must(w.program("sh", "-ec", "git add .; git -c gc.auto=0 commit -qm Files; git gc -q"))
			e := w.editor()
			e.call("sandbox/create", obj{"name": "warm"})
			for n := 0; b.Loop(); {
				// The two take turns, so that both meet the disk in the same state.
				var peer, ours []time.Duration
				for range 7 {
					n++
					peer = append(peer, median(1, func() { w.git("worktree", "add", "-q", fmt.Sprint("../tree", n)) }))
					ours = append(ours, median(1, func() { e.call("sandbox/create", obj{"name": fmt.Sprint("box", n)}) }))
				}
				slices.Sort(peer)
				slices.Sort(ours)
				b.ReportMetric(peer[3].Seconds()*1e3, "git-worktree-add-ms")
				b.ReportMetric(ours[3].Seconds()*1e3, "create-ms")
				b.ReportMetric(float64(ours[3])/float64(peer[3]), "create-ratio")

				const edit = "echo a >> README.md; git commit -qam A; for i in 1 2 3; do echo b >> dir0/file$i.txt; echo c > new$i; done"
				tree := w.in(w.home + "/tree1")
				w.must(tree.program("sh", "-ec", edit))
				w.sh("box1", edit)
				status := median(31, func() { tree.git("status") })
				exec := median(31, func() { e.call("exec/run", obj{"sandbox": "box1", "command": []string{"true"}}) })
				list := median(31, func() { wantIn(b, e.call("changes/list", obj{"sandbox": "box1"}), "new3") })
				b.ReportMetric(status.Seconds()*1e3, "git-status-ms")
				b.ReportMetric(list.Seconds()*1e3, "status-ms")
				b.ReportMetric(float64(list-exec)/float64(status), "status-less-exec-ratio")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
