//go:build linux

package main

import (
	"fmt"
	"io"
	"os/exec"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
)

func (e *editor) execTrue(sandbox string) {
	equal(e, "the result", e.call("exec/run", obj{"sandbox": sandbox, "command": []string{"true"}}), `{"exitCode":0,"stdout":"","stderr":""}`)
}

// running times a whole process.
func (w *world) running(program string, args ...string) func() time.Duration {
	return func() time.Duration {
		cmd := w.program(program, args...)
		return timed(func() { w.must(cmd) })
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
	equal(t, "the bytes", n, want)
}

func BenchmarkExec(b *testing.B) {
	const size = 1 << 30
	w := newWorld(b, "docker")
	container := "berth-" + w.create("docker", "shared").ID + "-1"
	w.create("native", "shared", "--backend", "native")
	e := w.editor()
	for b.Loop() {
		whole := inTurns(31, w.running("docker", "exec", container, "true"), w.running(w.berth, "exec", "native", "--", "true"), w.running(w.berth, "exec", "docker", "--", "true"))
		for i, backend := range []string{"native", "docker"} {
			compared(b, "`exec/run` of `true`, "+backend, ms(median(301, func() { e.execTrue(backend) })), "`docker exec`", ms(whole[0]), atMost(0.05))
			compared(b, "`berth exec NAME -- true`, "+backend, ms(whole[i+1]), "`docker exec`", ms(whole[0]), atMost(0.25))
		}
		bulk := func(program string, args ...string) func() time.Duration {
			return func() time.Duration {
				return timed(func() {
					drain(b, w.program(program, append(args, "head", "-c", fmt.Sprint(size), "/dev/zero")...), size)
				})
			}
		}
		times := inTurns(3, bulk("docker", "exec", container), bulk(w.berth, "exec", "native", "--"))
		compared(b, "Output of `berth exec`, native", rate(size/times[1].Seconds()), "`docker exec`", rate(size/times[0].Seconds()), atLeast(1))
	}
}
