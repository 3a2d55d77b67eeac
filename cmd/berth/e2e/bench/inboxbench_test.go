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

const busyAgent = "[agents.busy]\ncommand = ['sh', '-c', 'while :; do echo at work; date >> notes; sleep 1; done']\n"

func p95(times []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(times))[len(times)*95/100]
}

// awaitActivity returns when the editor has heard that a sandbox has an activity.
func awaitActivity(e *e2e.Editor, name string, want protocol.Activity) time.Time {
	for {
		if s := e2e.Notified(e, protocol.SandboxDidChange).Sandbox; s.Name == name && s.Activity == want {
			return time.Now()
		}
	}
}

// activityTimes are how long each kind of change of activity has taken to reach a client.
type activityTimes struct{ start, send, review, failed, end []time.Duration }

// follow does a run that edits a file and succeeds, and a follow-up that fails. The agent's last words are the time.
func (times *activityTimes) follow(e *e2e.Editor, name string) {
	run := func(method string, params e2e.Obj, end protocol.Activity) (toBegin, toEnd time.Duration) {
		e.Kept = nil
		sent := time.Now()
		request := e.Request(method, params)
		toBegin = awaitActivity(e, name, protocol.ActivityWorking).Sub(sent)
		heard := awaitActivity(e, name, end)
		id := e2e.Decode[protocol.Run](e, e.Result(request)).ID
		ended := e2e.Decode[protocol.Run](e, e.Call("run/wait", e2e.Obj{"run": id}))
		times.end = append(times.end, heard.Sub(ended.EndedAt))
		exited, err := strconv.ParseInt(strings.TrimSpace(ended.Text), 10, 64)
		rig.Must(e, err)
		return toBegin, heard.Sub(time.Unix(0, exited))
	}
	begin, end := run("run/start", e2e.Obj{"sandbox": name, "prompt": "date +%N >> notes; date +%s%N"}, protocol.ActivityReview)
	times.start, times.review = append(times.start, begin), append(times.review, end)
	begin, end = run("run/send", e2e.Obj{"sandbox": name, "text": "date +%s%N; exit 1"}, protocol.ActivityFailed)
	times.send, times.failed = append(times.send, begin), append(times.failed, end)
}

func BenchmarkInbox(b *testing.B) {
	const working, finished, resting = 20, 200, 20
	for b.Loop() {
		w, small := e2e.NewWorld(b, "native"), e2e.NewWorld(b, "native")
		small.Create("only", "worktree")
		w.Configure("max_runs = 100\n" + e2e.ScriptedAgents + busyAgent)
		for i := range finished {
			w.OK("run", fmt.Sprint("done", i%resting), "--prompt", e2e.Commits(fmt.Sprint("file", i)))
		}
		for i := range working {
			w.OK("run", fmt.Sprint("busy", i), "--agent", "busy", "--prompt", "Work", "--detach")
		}
		time.Sleep(3 * time.Second)
		e2e.Equal(b, "runs at work", strings.Count(w.OK("runs"), string(protocol.RunRunning)), working)
		e2e.Equal(b, "items", len(e2e.Decode[protocol.Inbox](w, w.OK("inbox", "--json")).Items), resting)
		timed := func(w *e2e.World, verb string) func() time.Duration {
			return func() time.Duration { return e2e.Timed(func() { w.OK(verb) }) }
		}
		t := inTurns(51, timed(w, "inbox"), timed(small, "ls"))
		compared(b, "`berth inbox`, 20 runs at work and 200 finished", ms(t[0]), "`berth ls` of one sandbox", ms(t[1]), atMost(2))

		e := w.Editor()
		var times activityTimes
		for i := range 60 {
			times.follow(e, fmt.Sprint("done", i%resting))
		}
		measured(b, "From sending `run/start` to `working` at a client, p95", ms(p95(times.start)), atMost(100))
		measured(b, "From sending `run/send` to `working`, p95", ms(p95(times.send)), atMost(100))
		measured(b, "From a run's end to `review` or `failed`, p95", ms(p95(times.end)), atMost(100))
		measured(b, "From the agent's last output to `review`, p95", ms(p95(times.review)), atMost(100))
		measured(b, "From the agent's last output to `failed`, p95", ms(p95(times.failed)), atMost(100))
	}
}
