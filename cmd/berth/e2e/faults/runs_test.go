//go:build linux

package faults_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// worker speaks as claude does. It counts its starts in a directory of the test's, and its five turns are those of wantedLog.
const worker = `max_runs = 3
agent = "worker"
[agents.worker]
adapter = "claude"
env = ["TASK"]
command = ["sh", "-ec", '''
cat > /dev/null; echo >> /starts/$TASK; n=$(wc -l < /starts/$TASK)
block() { printf '{"type":"%s","message":{"content":[%s]}}\n' "$1" "$2"; }
result() { printf '{"type":"result",%s,"result":"%s","usage":{"input_tokens":%d00,"output_tokens":1}}\n' "$1" "$2" $n; }
echo '{"type":"system","session_id":"one"}'
until [ -e /starts/go-$TASK ]; do sleep 0.02; done
for i in 1 2 3 4 5 6; do
	block assistant '{"type":"text","text":"line '$n.$i'"},{"type":"tool_use","id":"'$n.$i'","name":"Bash","input":{"command":"call '$n.$i'"}}'
	sleep 0.02
	block user '{"type":"tool_result","tool_use_id":"'$n.$i'","content":"result '$n.$i'"}'
done
echo $n > $TASK-$n; git add $TASK-$n; git commit -qm $TASK-$n
if [ $n = 2 ]; then result '"is_error":true' 'API Error: 529 overloaded'; exit 1; fi
result '"subtype":"success"' "line $n.6"''', "worker"]
`

// workerTurns are the starts of the prompts that the worker gets: in two iterations, a follow-up, a retry and a failed check.
var workerTurns = []string{"do the task", "and one more thing", "You were cut off", "do the task", "The check below failed"}

// wantedLog is what outline gives for a run that no fault has met.
func wantedLog() (lines []string) {
	for i, prompt := range workerTurns {
		turn := i + 1
		if prompt == workerTurns[0] {
			lines = append(lines, fmt.Sprint("iteration ", 1+i/3))
		}
		lines = append(lines, "prompt "+prompt)
		for step := 1; step <= 6; step++ {
			for _, format := range []string{"text line %d.%d", "toolCall call %d.%d", "toolResult result %d.%d"} {
				lines = append(lines, fmt.Sprintf(format, turn, step))
			}
		}
		lines = append(lines, fmt.Sprint("usage ", 100*turn+1))
		if turn == 2 {
			lines = append(lines, "retry")
		}
	}
	return append(lines, "finished")
}

// outline has a line for each event. It leaves out checks, since one that a kill has cut short really does run again,
// and the last hook, which then does not.
func outline(events []protocol.RunEvent) (lines []string) {
	for _, event := range events {
		text := event.Text
		switch event.Type {
		case protocol.EventChecking, protocol.EventCheck:
			continue
		case protocol.EventLog:
			if strings.HasPrefix(text, "host_run_end: ") {
				continue
			}
		case protocol.EventIteration:
			text = fmt.Sprint(event.Iteration)
		case protocol.EventUsage:
			text = fmt.Sprint(event.Usage.Tokens())
		case protocol.EventRetry:
			text = ""
		case protocol.EventPrompt:
			text, _, _ = strings.Cut(text, ".")
		}
		lines = append(lines, strings.TrimSpace(string(event.Type)+" "+text))
	}
	return lines
}

// workerRun is a run of the worker, whose task names its files and its commits.
type workerRun struct {
	id, task string
	// isTask says that it has a worktree in the lasting sandbox, and so no sandbox of its own.
	isTask bool
}

func startWorker(w *e2e.World, starts, task string, isTask bool) workerRun {
	w.AddEnv("TASK=" + task)
	place := []string{"--mount", starts + ":/starts:rw"}
	if isTask {
		place = []string{"lasting", "--branch", task}
	}
	id := w.OK(slices.Concat([]string{"run", "--detach"}, place, []string{
		workerTurns[0], "--max-iterations", "2", "--max-wait", "300ms", "--merge", "--check", "sleep 0.05; test -e " + task + "-5",
	})...)
	e2e.Equal(w, "the run that takes the follow-up", w.OK("send", id, workerTurns[1]), id)
	return workerRun{id: id, task: task, isTask: isTask}
}

// progressOf reads the logs themselves, so that it needs no host. A check that only begins again is no progress.
func progressOf(w *e2e.World, runs []workerRun) (events, finished int) {
	for _, run := range runs {
		log := rig.ReadFile(w, w.State("runs/"+run.id+"/events.jsonl"))
		events += strings.Count(log, "\n") - strings.Count(log, `"type":"checking"`)
		finished += strings.Count(log, `"type":"finished"`)
	}
	return events, finished
}

// killHostDuring kills one host after another, and returns how many of them left a run unfinished.
func killHostDuring(w *e2e.World, random *rand.Rand, runs []workerRun, limit int) (kills int) {
	const usualLife = 400 * time.Millisecond
	for life, before := usualLife, 0; kills < limit; kills++ {
		w.OK("ls")
		host := handleOn(w, w.HostPid())
		time.Sleep(time.Duration(random.Float64() * float64(life)))
		rig.Must(w, host.Kill())
		events, finished := progressOf(w, runs)
		if finished == len(runs) {
			break
		}
		// Hosts live longer while they get nowhere, so that every step can end on a slow machine too.
		life = min(2*life, 3*time.Second)
		if events > before {
			life, before = usualLife, events
		}
	}
	return kills
}

func (r workerRun) judge(w *e2e.World, starts string) {
	w.Helper()
	run := w.Logs(r.id)
	run.Want(protocol.RunSucceeded)
	if got, want := outline(run.Events), wantedLog(); !slices.Equal(got, want) {
		same := 0
		for same < min(len(got), len(want)) && got[same] == want[same] {
			same++
		}
		w.Errorf("after %d events, the log of %s has %q, want %q", same, r.task, got[same:], want[same:])
	}
	e2e.Equal(w, "the tokens, iterations and fixes of "+r.task, fmt.Sprint(run.Usage.Tokens(), run.Iterations, run.Fixes), "1505 2 1")
	e2e.Equal(w, "its agent's starts", len(rig.ReadFile(w, starts+"/"+r.task)), len(workerTurns))
	if len(run.Checks) != 1 || run.Checks[0].ExitCode != 0 || !run.Landed || run.Removed == r.isTask ||
		run.Merge == nil || run.Merge.Outcome == protocol.UpToDate {
		w.Errorf("%s has the checks %+v and the merge %+v; landed: %v, removed: %v", r.task, run.Checks, run.Merge, run.Landed, run.Removed)
	}
	commits := fmt.Sprintf("%[1]s-1 %[1]s-2 %[1]s-3 %[1]s-4 %[1]s-5", r.task)
	own := func(subjects string) string {
		others := func(word string) bool { return !strings.HasPrefix(word, r.task+"-") }
		return strings.Join(slices.DeleteFunc(strings.Fields(subjects), others), " ")
	}
	e2e.Equal(w, "its commits on main", own(w.Git("log", "--reverse", "--topo-order", "--no-merges", "--format=%s", "main")), commits)
	e2e.Equal(w, "its commits in its result", own(run.Subjects()), commits)
	if ends := strings.Count(rig.ReadFile(w, w.Home+"/ends"), r.id); ends > 1 {
		w.Errorf("the hook of %s ran %d times", r.task, ends)
	}
	e2e.Equal(w, "its inputs are kept", rig.Exists(w.State("runs/"+r.id+"/inputs")), false)
}

func TestFaultTheHostIsKilledDuringRuns(t *testing.T) {
	w, starts := e2e.ParallelWorld(t, "native"), rig.TempDir(t)
	w.AddConfig(worker + "[hooks]\nhost_run_end = ['echo $BERTH_RUN >> ~/ends']\n")
	rig.WriteFile(t, w.Home+"/ends", "")
	w.Create("lasting", "clone", "--mount", starts+":/starts:rw")
	random, kills, total := seeded(t), 0, 0
	defer func() {
		t.Logf("%d kills during %d runs", kills, total)
		if t.Failed() {
			t.Logf("the host's log:\n%s", rig.ReadFile(t, w.State("host.log")))
		}
	}()
	for wanted := rounds(15, 200); kills < wanted && !t.Failed(); {
		runs := make([]workerRun, 4)
		for i := range runs {
			total++
			runs[i] = startWorker(w, starts, fmt.Sprint("task", total), i == 1)
		}
		e2e.Equal(t, "the last run", e2e.Decode[protocol.Runs](t, w.OK("runs", "--json")).Runs[0].Status, protocol.RunQueued)
		for _, run := range runs {
			rig.WriteFile(t, starts+"/go-"+run.task, "")
		}
		kills += killHostDuring(w, random, runs, wanted-kills)
		for _, run := range runs {
			run.judge(w, starts)
		}
		e2e.Equal(t, "your tree", w.Git("status", "--porcelain"), "")
		e2e.Equal(t, "the sandboxes", len(w.List()), 1)
		e2e.Equal(t, "the inbox", len(e2e.Decode[protocol.Inbox](t, w.OK("inbox", "--json")).Items), 0)
	}
	w.OK("rm", "lasting")
	for _, removed := range w.List("--removed") {
		w.OK("rm", "--force", removed.ID)
	}
	wantNoTrace(w)
}

func TestFaultARunReportsTheMergeThatOutlivedItsHost(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Create("box", "clone")
	gate := w.NewGate()
	gate.HoldHostGit("update-ref*refs/heads/main")
	id := w.OK("run", "box", "--detach", "--merge", "--check", "test -e a", "--prompt", e2e.Commits("a"))
	gate.AwaitReached()
	w.KillHost()
	gate.Open()
	rig.Eventually(t, "the merge has landed", func() bool { return w.Git("--no-optional-locks", "ls-files", "a") == "a" })
	run := w.Logs(id)
	run.Want(protocol.RunSucceeded)
	e2e.Equal(t, "its merge", fmt.Sprint(run.Merge.Outcome, " ", run.Merge.SHA), "fastForward "+w.Git("rev-parse", "main"))
	e2e.Equal(t, "its checks and commits", fmt.Sprint(len(run.Checks), len(run.Commits)), "1 1")
}
