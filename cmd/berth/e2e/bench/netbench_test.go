//go:build linux

package bench_test

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

func BenchmarkProxy(b *testing.B) {
	rig.Tool(b, "curl")
	w := e2e.NewWorld(b, "native")
	chunk := make([]byte, 1<<20)
	address := e2e.ServeBehindProxy(b, func(out http.ResponseWriter, r *http.Request) {
		if out.Header().Set("Connection", "close"); r.URL.Path == "/large" {
			out.Header().Set("Content-Length", fmt.Sprint(1024*len(chunk)))
			for range 1024 {
				_, _ = out.Write(chunk)
			}
		}
	})
	w.Create("box", "shared", "--allow", address)
	middleOf := func(lines string) float64 {
		var values []float64
		for line := range strings.FieldsSeq(lines) {
			value, err := strconv.ParseFloat(line, 64)
			rig.Must(b, err)
			values = append(values, value)
		}
		return middle(values)
	}
	measure := func(run func(script string) string, flags string) (speed, milliseconds float64) {
		curl := "curl -fsS -o /dev/null " + flags
		return middleOf(run(curl + ` -w '%{speed_download}\n' 'http://` + address + `/large?[1-3]'`)),
			middleOf(run(curl+` -w '%{time_total}\n' -H 'Connection: close' 'http://`+address+`/[1-501]'`)) * 1e3
	}
	for b.Loop() {
		speed, delay := measure(func(script string) string { return w.Must(w.Program("sh", "-c", script)) }, "")
		measured(b, "Download by curl on the host", rate(speed), noGoal)
		for _, way := range [][2]string{{"HTTP", ""}, {"CONNECT", "--proxytunnel"}, {"SOCKS5", "-x socks5://127.0.0.1:13128"}} {
			ourSpeed, ourDelay := measure(func(script string) string { return w.Sh("box", script) }, way[1])
			measured(b, "Download through the proxy, "+way[0], rate(ourSpeed), atLeast(150))
			measured(b, "Added to a new connection, "+way[0], amount{ourDelay - delay, "ms"}, atMost(2))
		}
	}
}
