//go:build linux

package inbox_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestARunGoesOnUnderTheNextHost(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.AddConfig(talker + "[hooks]\nhost_run_end = ['echo $BERTH_RUN_STATUS $MINE >> ~/ends']\n")
		w.AddEnv("MINE=variable")
		script(w, "say one; pause; say two; "+e2e.Commits("a"), "pause; "+e2e.Commits("b")+"done_with '<promise>COMPLETE</promise>'")
		attached := w.Background("run", "box", "do two rounds", "--json", "--max-iterations", "5", "--merge", "--check", "test -e b")
		for round, end := range []func(){
			func() { rig.Must(w, syscall.Kill(w.HostPid(), syscall.SIGKILL)) }, func() { w.OK("host", "restart") },
		} {
			rig.Eventually(w, "the agent pauses", func() bool { return strings.Count(w.Run("logs", "box").Stdout, "ready") > round })
			pid := w.HostPid()
			end()
			rig.Eventually(w, "there is a new host", func() bool { return w.Host().Running && w.Host().Pid != pid })
			w.Sh("box", "touch ~/go")
		}
		run := w.ReadRun(attached())
		run.Want(protocol.RunSucceeded)
		e2e.Equal(w, "its words", run.All(protocol.EventText), "one\nready\ntwo\nDone.\nready\n<promise>COMPLETE</promise>")
		e2e.Equal(w, "the rest", fmt.Sprint(run.Iterations, run.Usage.Tokens(), len(run.Checks), " ", w.Git("ls-files", "?")), "2 220 1 a\nb")
		e2e.Equal(w, "its hook", rig.ReadFile(w, w.Home+"/ends"), "succeeded variable\n")
		e2e.Equal(w, "its inputs are kept", rig.Exists(w.State("runs/"+run.ID+"/inputs")), false)
	})
}

func TestOutputFromWhileNoHostRanIsLoggedOnce(t *testing.T) {
	w := talkingWorld(t)
	tree := w.Create("box", "worktree").HostPath
	// This is more than the guest keeps, before the gap and in it.
	id := w.OK("run", "-d", "box", "--agent", "sh", "seq 2000000; touch half; until [ -e go ]; do sleep 0.02; done; seq 2000001 4000000")
	rig.Eventually(t, "half is printed", func() bool { return rig.Exists(tree + "/half") })
	w.KillHost()
	log, err := os.OpenFile(w.State("runs/"+id+"/events.jsonl"), os.O_WRONLY|os.O_APPEND, 0)
	rig.Must(t, err)
	fmt.Fprint(log, `{"torn`)
	rig.Must(t, log.Close())
	rig.WriteFile(t, tree+"/go", "")
	e2e.Equal(t, "the log is the output", w.Logs(id).All(protocol.EventText) == w.Must(w.Program("seq", "4000000")), true)
}

// useModel serves a model that wants the dummy key, and returns a script that says its answer.
func useModel(w *e2e.World) string {
	rig.Tool(w, "curl")
	model := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		fmt.Fprint(out, map[string]string{e2e.DummyKey: "the first key", "another-dummy-key": "the second key"}[r.Header.Get("X-Api-Key")])
	}))
	w.Cleanup(model.Close)
	w.AddEnv("ANTHROPIC_BASE_URL="+model.URL, "ANTHROPIC_API_KEY="+e2e.DummyKey)
	return `touch asking; say "$(curl -sS -H "X-Api-Key: $ANTHROPIC_API_KEY" "$ANTHROPIC_BASE_URL/v1/messages")"; rm asking`
}

func TestARequestInTheGapWaitsAndAKeyIsLentAgain(t *testing.T) {
	w := talkingWorld(t)
	ask, tree := useModel(w), w.Create("box", "worktree").HostPath
	script(w, "say ready; until [ -e go ]; do sleep 0.02; done; "+ask)
	id := w.Detach("box", "use "+e2e.DummyKey+" well", "--env", "ALSO="+e2e.DummyKey)
	e2e.Equal(t, "files of berth's with the key", w.Finish(w.Program("grep", "-rls", e2e.DummyKey, w.State("runs"))).Stdout, "")
	w.KillHost()
	rig.WriteFile(t, tree+"/go", "")
	rig.Eventually(t, "the agent asks", func() bool { return rig.Exists(tree + "/asking") })

	w.AddEnv("ANTHROPIC_API_KEY=another-dummy-key", "ANTHROPIC_BASE_URL=")
	item := inbox(w)[0]
	e2e.Equal(t, "with another key", fmt.Sprint(item.Activity, " ", getRun(w, id).Status), "needsInput waiting")
	e2e.WantIn(t, item.Message, "needs your ANTHROPIC_API_KEY again")
	w.AddEnv("ANTHROPIC_API_KEY=" + e2e.DummyKey)
	w.OK(item.Next...)
	e2e.Equal(t, "what it heard", w.Logs(id).All(protocol.EventText), "ready\nthe first key\nDone.")
}

func TestAMessageGivesARunANewKey(t *testing.T) {
	w := talkingWorld(t)
	script(w, "pause", useModel(w))
	id := w.Detach("box", "ask the model")
	w.KillHost()
	w.AddEnv("ANTHROPIC_API_KEY=another-dummy-key")
	w.OK("send", "box", "go on")
	e2e.WantIn(t, w.Logs(id).All(protocol.EventText), "the second key")
}

func TestARebootLeavesARunThatSendContinues(t *testing.T) {
	w := talkingWorld(t)
	useModel(w)
	script(w, e2e.Commits("a")+"pause", e2e.Commits("b"))
	id := w.Detach("do the long task")
	w.KillHost()
	for _, pid := range w.Jails() {
		rig.Must(t, syscall.Kill(pid, syscall.SIGKILL))
	}
	rig.Eventually(t, "the sandbox is dead", func() bool { return len(w.Jails()) == 0 })
	w.AddEnv("ANTHROPIC_API_KEY=")
	ended := w.Run("wait", id)
	e2e.WantIn(t, ended.Stdout, "interrupted", "reboot")
	e2e.Equal(t, "the inbox", activities(w), "do-the-long-task failed")
	next := w.Logs(w.OK(printed(w, ended.Stdout, "go on")...))
	e2e.Equal(t, "the work", w.Git("log", "-2", "--format=%s", next.Branch), "b\na")
	e2e.WantIn(t, w.Sh(id, "cat ~/args-2"), "--resume one")
}

func TestARunThatWaitsForAKeyCanBeCancelled(t *testing.T) {
	w := talkingWorld(t)
	useModel(w)
	script(w, "say ready; sleep 983")
	w.Detach("box", "take your time")
	w.KillHost()
	w.AddEnv("ANTHROPIC_API_KEY=")
	e2e.WantIn(t, w.OK("cancel", "box"), "cancelled")
	e2e.Equal(t, "survivors", w.Sleepers("box", "983"), 0)
}

func TestAnOpenInterfaceIsLentItsKeyAgain(t *testing.T) {
	w := talkingWorld(t)
	useModel(w)
	w.AddConfig(`[agents.open]
adapter = "claude"
command = ["sh", "-c", 'while echo listening; read line; do curl -sS -H "X-Api-Key: $ANTHROPIC_API_KEY" "$ANTHROPIC_BASE_URL/"; done >> said']
`)
	tree := w.Create("box", "worktree").HostPath
	said := func(text string) func() bool {
		return func() bool { return rig.Exists(tree+"/said") && strings.Contains(rig.ReadFile(t, tree+"/said"), text) }
	}
	terminal := w.OpenTerminal("agent", "box", "--agent", "open")
	rig.Eventually(t, "it is open", said("listening"))
	terminal.HangUp()
	w.KillHost()
	w.AddEnv("ANTHROPIC_API_KEY=")
	rig.Eventually(t, "the inbox asks for the key", func() bool { return activities(w) == "box needsInput" })
	e2e.WantIn(t, inbox(w)[0].Message, "ANTHROPIC_API_KEY")
	w.AddEnv("ANTHROPIC_API_KEY=" + e2e.DummyKey)
	rig.Eventually(t, "it has the key", func() bool { return activities(w) == "box review" })
	// Opening it again would lend the key in any case.
	w.AddEnv("ANTHROPIC_API_KEY=")
	w.OpenTerminal("agent", "box", "--agent", "open").Send("go\r")
	rig.Eventually(t, "the model answers", said("the first key"))
}
