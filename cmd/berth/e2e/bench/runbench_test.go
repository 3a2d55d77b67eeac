//go:build linux

package bench_test

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// cpuOf is the CPU time that some running processes have used, without their children's.
func cpuOf(t testing.TB, pids ...int) (total time.Duration) {
	for _, pid := range pids {
		// This is the clock that clock_getcpuclockid(3) names. The times in /proc are in steps of 10 ms.
		var used unix.Timespec
		rig.Must(t, unix.ClockGettime(int32(^pid<<3|2), &used))
		total += time.Duration(used.Nano())
	}
	return total
}

// testLog is like what a test suite prints: short lines with quotes, tabs, addresses and words that are as long as a token.
func testLog(size int) string {
	var log strings.Builder
	for i := 0; log.Len() < size; i++ {
		fmt.Fprintf(&log, "=== RUN   TestSettingsAreMerged/case_%d\n", i)
		fmt.Fprintf(&log, "    settings_test.go:%d:\tgot \"%x\" from the config, as expected\n", i%900, i*i)
		if i%20 == 0 {
			fmt.Fprintf(&log, "    ✓ the server answers at http://localhost:%d/health\n", 3000+i%1000)
		}
	}
	return log.String()
}

// claudeStream has the form of Claude Code's output: a remark, a tool's call and its result, again and again.
func claudeStream(t testing.TB, size int) string {
	var stream strings.Builder
	add := func(kind string, block e2e.Obj) {
		rig.Must(t, json.NewEncoder(&stream).Encode(e2e.Obj{"type": kind, "message": e2e.Obj{"content": []any{block}}}))
	}
	for i, result := 0, testLog(8<<10); stream.Len() < size; i++ {
		add("assistant", e2e.Obj{"type": "text", "text": strings.Repeat("TestSettingsAreMerged still fails, so I will look at it again. ", 4)})
		add("assistant", e2e.Obj{"type": "tool_use", "name": "Bash", "input": e2e.Obj{"command": fmt.Sprint("go test -v ./part", i)}})
		add("user", e2e.Obj{"type": "tool_result", "content": result})
	}
	return stream.String() + `{"type":"result","subtype":"success","result":"Done"}` + "\n"
}

func BenchmarkRunOutput(b *testing.B) {
	const size = 10e6
	w := e2e.NewWorld(b, "native")
	files := rig.TempDir(b)
	rig.WriteFile(b, files+"/plain", testLog(size))
	rig.WriteFile(b, files+"/stream", claudeStream(b, size))
	rig.WriteFile(b, files+"/claude", "#!/bin/sh\nexec cat "+files+"/stream\n")
	w.Configure("agents.silent.command = ['true']\nagents.plain.command = ['cat', '" + files + "/plain']\n")
	w.AddEnv("DEPLOY_TOKEN=s3cr3t-0f-the-benchmark")
	box := w.Create("box", "worktree", "--mount", files+":"+files+":ro", "--env", "DEPLOY_TOKEN", "--env", "PATH="+files+":/usr/bin:/bin")
	lasting := []int{w.HostPid(), guestPid(w, box.ID)}
	cpu := func(args ...string) func() time.Duration {
		return func() time.Duration {
			cmd, before := w.Command(args...), cpuOf(b, lasting...)
			cmd.Stdout = struct{ io.Writer }{io.Discard}
			rig.Must(b, cmd.Run())
			return cpuOf(b, lasting...) - before + cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
		}
	}
	run := func(agent string) func() time.Duration {
		return cpu("run", "box", "--agent", agent, "--prompt", "Work")
	}
	for b.Loop() {
		t := inTurns(11, cpu("exec", "box", "--", "cat", files+"/plain"), run("plain"), run("claude"), run("silent"))
		compared(b, "CPU of `berth run`, for 10 MB of plain text", ms(t[1]), "`berth exec`", ms(t[0]), atMost(3))
		compared(b, "The same for 10 MB of Claude Code's JSON", ms(t[2]), "`berth exec`", ms(t[0]), atMost(3))
		measured(b, "The same with no output", ms(t[3]), noGoal)
	}
}
