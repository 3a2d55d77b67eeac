//go:build linux

package bench_test

import (
	"fmt"
	"io"
	"os/exec"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// running times a whole process.
func running(w *e2e.World, program string, args ...string) func() time.Duration {
	return func() time.Duration {
		cmd := w.Program(program, args...)
		return e2e.Timed(func() { w.Must(cmd) })
	}
}

// drain reads a command's output through a pipe.
func drain(t testing.TB, cmd *exec.Cmd, want int64) {
	out, err := cmd.StdoutPipe()
	rig.Must(t, err)
	rig.Must(t, cmd.Start())
	n, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{out}, make([]byte, 1<<20))
	rig.Must(t, err)
	rig.Must(t, cmd.Wait())
	e2e.Equal(t, "the bytes", n, want)
}

func BenchmarkExec(b *testing.B) {
	const size = 1 << 30
	w := e2e.NewWorld(b, "docker")
	container := "berth-" + w.Create("docker", "shared").ID + "-1"
	w.Create("native", "shared", "--backend", "native")
	e := w.Editor()
	for b.Loop() {
		whole := inTurns(31, running(w, "docker", "exec", container, "true"), running(w, w.Berth, "exec", "native", "--", "true"),
			running(w, w.Berth, "exec", "docker", "--", "true"))
		for i, backend := range []string{"native", "docker"} {
			compared(b, "`exec/run` of `true`, "+backend, ms(median(301, func() { e.ExecTrue(backend) })), "`docker exec`", ms(whole[0]),
				atMost(0.02))
			compared(b, "`berth exec NAME -- true`, "+backend, ms(whole[i+1]), "`docker exec`", ms(whole[0]), atMost(0.25))
		}
		bulk := func(program string, args ...string) func() time.Duration {
			return func() time.Duration {
				return e2e.Timed(func() {
					drain(b, w.Program(program, append(args, "head", "-c", fmt.Sprint(size), "/dev/zero")...), size)
				})
			}
		}
		times := inTurns(3, bulk("docker", "exec", container), bulk(w.Berth, "exec", "native", "--"))
		compared(b, "Output of `berth exec`, native", rate(size/times[1].Seconds()), "`docker exec`", rate(size/times[0].Seconds()),
			atLeast(1))
	}
}
