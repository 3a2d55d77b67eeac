//go:build linux

package main

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

// BenchmarkProxy compares curl through the proxy of a native sandbox with the same curl on the
// host. The goals are 150 MB/s, and less than 2 ms more for a new connection.
func BenchmarkProxy(b *testing.B) {
	w := newWorld(b, "native")
	chunk := make([]byte, 1<<20)
	address := serveBehindProxy(b, func(out http.ResponseWriter, r *http.Request) {
		if out.Header().Set("Connection", "close"); r.URL.Path == "/large" {
			out.Header().Set("Content-Length", fmt.Sprint(1024*len(chunk)))
			for range 1024 {
				_, _ = out.Write(chunk)
			}
		}
	})
	w.create("box", "shared", "--allow", address)
	middle := func(lines string) float64 {
		var values []float64
		for line := range strings.FieldsSeq(lines) {
			value, err := strconv.ParseFloat(line, 64)
			rig.Must(b, err)
			values = append(values, value)
		}
		slices.Sort(values)
		return values[len(values)/2]
	}
	measure := func(run func(script string) string, flags string) (megabytes, milliseconds float64) {
		curl := "curl -fsS -o /dev/null " + flags
		return middle(run(curl+` -w '%{speed_download}\n' 'http://`+address+`/large?[1-3]'`)) / 1e6,
			middle(run(curl+` -w '%{time_total}\n' -H 'Connection: close' 'http://`+address+`/[1-501]'`)) * 1e3
	}
	for b.Loop() {
		speed, delay := measure(func(script string) string { return w.must(w.program("sh", "-c", script)) }, "")
		b.ReportMetric(speed, "direct-MB/s")
		b.ReportMetric(delay, "direct-ms")
		for way, flags := range map[string]string{"http": "", "connect": "--proxytunnel", "socks": "-x socks5://127.0.0.1:13128"} {
			ourSpeed, ourDelay := measure(func(script string) string { return w.sh("box", script) }, flags)
			b.ReportMetric(ourSpeed, way+"-MB/s")
			b.ReportMetric(ourSpeed/speed, way+"-ratio")
			b.ReportMetric(ourDelay-delay, way+"-added-ms")
		}
	}
	b.ReportMetric(0, "ns/op")
}
