//go:build linux

package inbox_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestAKeyThatTheUserTypesIsNotKept(t *testing.T) {
	w := talkingWorld(t)
	w.Configure("backend = 'native'\nenv = ['DB_PASSWORD=dummyconfigvalue1']\n" + talker)
	w.AddEnv("CI_TOKEN=dummycallervalue1")
	w.Fails(2, []string{"run", "do it", "--check", "T=dummycallervalue1 true"}, "the check `T=[secret] true` has a secret")

	script(w, "pause", e2e.Commits("a"))
	id := w.Detach("use dummyconfigvalue1 now", "--label", "dummycallervalue1")
	w.AddEnv("SHOP_API_KEY=dummysendervalue1")
	w.OK("send", id, "use dummysendervalue1")
	wantNoKey := func(whose string) {
		t.Helper()
		grep := w.Program("grep", "-rlsE", "dummy("+whose+")value1", w.State("runs"))
		e2e.Equal(t, "the files with a key", w.Finish(grep).Stdout, "")
	}
	wantNoKey("caller|sender")
	w.KillHost()
	w.Sh(id, "touch ~/go")
	e2e.Equal(t, "the sandbox", w.Logs(id).Sandbox, "use-secret-now")
	e2e.WantIn(t, w.Sh(id, "cat ~/prompt-2"), "use dummysendervalue1")
	wantNoKey("caller|sender|config")
}

func TestAFollowUpHasTheVariablesOfItsRunApartFromTypedSecrets(t *testing.T) {
	w := talkingWorld(t)
	w.Create("box", "worktree")
	w.AgentRun("box", "--agent", "sh", "--env", "MODE=staging", "--env", "MY_API_KEY=dummytypedvalue1", "echo first")
	w.AddEnv("MY_API_KEY=dummyownvalue123")
	sent := w.Run("send", "box", "echo $MODE ${MY_API_KEY:-none}")
	e2e.WantIn(t, sent.Stderr, "the value of MY_API_KEY was a secret")
	e2e.Equal(t, "what the agent has", w.Logs(strings.TrimSpace(sent.Stdout)).Text, "staging none")
}

func TestAnAgentWithoutAConversationIsToldItsWholeTaskAgain(t *testing.T) {
	w := talkingWorld(t)
	w.AddConfig("[agents.keep]\ncommand = ['sh', '-c', 'cat > ~/prompt']\n")
	w.AgentRun("box", "--agent", "keep", strings.Repeat("word ", 4000)+"last", "--check", "false", "--max-fixes", "1")
	e2e.WantIn(t, w.Sh("box", "cat ~/prompt"), "The check below failed", "word last")
}

func TestAHookCanFollowItsOwnRunUp(t *testing.T) {
	w := talkingWorld(t)
	w.AddConfig("[hooks]\ntimeout = '1m'\nhost_run_end = ['[ -e ~/once ] || { touch ~/once; " + w.Berth + " send $BERTH_RUN more; }']\n")
	first := w.AgentRun("box", "do it")
	e2e.Equal(t, "what the next run follows", w.Logs("box").Follows, first.ID)
}

func TestARunThatWasStoppedBeforeItWroteAnythingCanGoOn(t *testing.T) {
	w := talkingWorld(t)
	id := w.Detach("--agent", "sh", "echo ready; sleep 1000")
	w.OK("stop", "--all")
	e2e.Equal(t, "the follow-up", w.Logs(w.OK("send", id, "echo again")).Text, "again")
}

// workWithoutHost starts a run, and has its agent finish while there is no host.
func workWithoutHost(w *e2e.World, flags ...string) (id string) {
	tree := w.Create("box", "worktree").HostPath
	script(w, "say ready; until [ -e go ]; do sleep 0.02; done; say important; touch finished")
	id = w.Detach(append([]string{"box", "do it"}, flags...)...)
	w.KillHost()
	rig.WriteFile(w, tree+"/go", "")
	rig.Eventually(w, "the agent has finished", func() bool { return rig.Exists(tree + "/finished") })
	return id
}

func TestTheTimeWithoutAHostDoesNotCountAgainstTheTimeout(t *testing.T) {
	const timeout = 15 * time.Second
	w := talkingWorld(t)
	id := workWithoutHost(w, "--timeout", timeout.String())
	time.Sleep(timeout)
	run := w.Logs(id)
	e2e.Equal(t, "the run", fmt.Sprint(run.Status, run.Error), string(protocol.RunSucceeded))
}

func TestARunThatIsCancelledWhileItLacksItsKeyKeepsItsOutput(t *testing.T) {
	w := talkingWorld(t)
	useModel(w)
	id := workWithoutHost(w)
	w.AddEnv("ANTHROPIC_API_KEY=")
	e2e.Equal(t, "the inbox", activities(w), "box needsInput")
	w.OK("cancel", id)
	e2e.Equal(t, "what the log has", w.Logs(id).All(protocol.EventText), "ready\nimportant\nDone.")
}
