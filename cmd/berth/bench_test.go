//go:build linux

package main

import (
	"slices"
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
