//go:build linux

package bench_test

import (
	"fmt"
	"io"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

func BenchmarkDiff(b *testing.B) {
	for _, work := range []struct{ name, before, edit string }{
		{"6,000 changed files", "", `for f in $(git ls-files 'dir*' | head -6000); do echo "$N" >> $f; done`},
		{"a text file of 50 MB", "echo > big", `seq -f "line %.0f of the text number $N, which is about as long as one of a log" 700000 > big`},
	} {
		b.Run(work.name, func(b *testing.B) {
			w := e2e.NewWorld(b, "native")
			w.Script(work.before)
			w.CommitFiles(20_000)
			tree := w.In(w.Create("box", "worktree").HostPath)
			var client float64
			timed := func(cmd func() *exec.Cmd) func() time.Duration {
				return func() time.Duration {
					run := cmd()
					run.Stdout = struct{ io.Writer }{io.Discard} // through a pipe
					took := e2e.Timed(func() { rig.Must(b, run.Run()) })
					if run.Path == w.Berth {
						client = max(client, float64(run.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)*1024)
					}
					return took
				}
			}
			git := timed(func() *exec.Cmd { return tree.Program("git", "diff") })
			berth := timed(func() *exec.Cmd { return w.Command("diff", "box") })
			for n := 0; b.Loop(); {
				t := inTurns(7, func() time.Duration {
					n++
					tree.Script(fmt.Sprint("N=", n, "; ", work.edit, "; sleep 0.1"))
					return git()
				}, berth, berth)
				compared(b, "`berth diff` of "+work.name+", just written", ms(t[1]), "`git diff`", ms(t[0]), atMost(3))
				compared(b, "The same again", ms(t[2]), "`git diff`", ms(t[0]), atMost(3))
				host := e2e.ProcNumber(b, w.HostPid(), "status", "VmHWM:") * 1024
				measured(b, "Peak memory of the host and the client together", megabytes(host+client), atMost(200))
			}
		})
	}
}
