//go:build linux

package runs_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

const saysSignal = "echo '<promise>'COMPLETE'</promise>'\n"

func TestAPlainAgentSucceedsOnlyByExiting(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	head := w.Git("rev-parse", "HEAD")
	hung := w.AgentRun("--merge", "--idle-timeout", "1s", "-p", e2e.Commits("a")+"trap 'exit 0' TERM\n"+saysSignal+"sleep 974 & wait")
	hung.Want(protocol.RunFailed, "idle for 1s")
	e2e.Equal(t, "the target, the signal and the work", w.Git("rev-parse", "HEAD")+hung.CompletionSignal+hung.Subjects(), head+"a")

	// It takes longer than an agent that has reported its result may.
	slow := w.AgentRun("--merge", "-p", saysSignal+"sleep 12\n"+e2e.Commits("b"))
	slow.Want(protocol.RunSucceeded)
	e2e.Equal(t, "what was merged", w.Read("b"), "b\n")
}

func TestARunsBranchFollowsItsAgent(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	file := filepath.Join(w.Home, "task")
	rig.WriteFile(t, file, "echo on {{SOURCE_BRANCH}}; git switch -qC side")
	run := w.AgentRun("fix", "--prompt-file", file, "--max-iterations", "2")
	e2e.Equal(t, "the branches", run.All(protocol.EventText)+", "+run.Branch, "on berth/fix\non side, side")
	e2e.Equal(t, "on none", w.AgentRun("fix", "-p", "git switch -q --detach").Branch, "")
	e2e.Equal(t, "back on its own", w.AgentRun("fix", "-p", "git switch -q berth/fix").Branch, "berth/fix")
}

func TestWhatAPromptsCommandStartsEndsWithIt(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	file := filepath.Join(w.Home, "task")
	rig.WriteFile(t, file, "echo !`setsid sleep 975 >/dev/null 2>&1 & until grep -q ^sleep /proc/$!/cmdline; do :; done; echo started`")
	e2e.Equal(t, "its output, and survivors", fmt.Sprint(w.AgentRun("fix", "--prompt-file", file).Text, w.Sleepers("fix", "975")),
		"started0")
}

func TestATokenThatWasJustRenewedReachesNoLog(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	renew := func(value string) string {
		return "mkdir -p ~/.claude; t=dummy-renewed-token-" + value + `; printf '` + e2e.Token("%s") + `' $t > ~/` + e2e.ClaudeLogin +
			"; echo $t"
	}
	const commit = "0123456789abcdef0123456789abcdef01234567"
	run := w.AgentRun("fix", "-p", "for i in 1 2 3 4 5; do "+renew("$i")+"; echo $t >&2; sleep 0.3; done; echo "+commit+"; echo end")
	e2e.Equal(t, "what it said", run.All(protocol.EventText), strings.Repeat("[secret]\n", 5)+commit+"\nend")

	file := filepath.Join(w.Home, "task")
	rig.WriteFile(t, file, "!`"+renew("$$")+" >&2; false`")
	w.AgentRun("fix", "--prompt-file", file).Want(protocol.RunFailed, "exited with 1: [secret]")

	// The file is too large to read, so its token stays unknown.
	unread := w.AgentRun("fix", "-p", "head -c 9000000 /dev/zero > ~/"+e2e.ClaudeLogin+"; echo a dummy-renewed-token-$((7)); exit 1")
	e2e.Equal(t, "without the logins", unread.Text, "a [secret]")
	e2e.Equal(t, "logs with a token", w.Finish(w.Program("grep", "-rlE", "renewed-token-[0-9]", w.State("runs"))).Stdout, "")
}

func TestOldRunsGoAndTheirWorkStays(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	ids := func() (all []string) {
		for _, run := range e2e.Decode[protocol.Runs](t, w.OK("runs", "--json")).Runs {
			all = append(all, run.ID)
		}
		return all
	}
	first, second := w.AgentRun("-p", e2e.Commits("a")), w.AgentRun("fix", "-p", "true")
	rig.Must(t, os.Truncate(first.LogPath, 1<<30))
	third := w.AgentRun("fix", "-p", "true")
	e2e.Equal(t, "with too many bytes", fmt.Sprint(ids(), rig.Exists(filepath.Dir(first.LogPath))),
		fmt.Sprint([]string{third.ID, second.ID}, false))
	e2e.Equal(t, "its work", w.Git("show", first.Branch+":a")+w.Sh(first.Sandbox, "cat a"), "aa")

	w.OK("host", "stop")
	record := rig.ReadFile(t, w.State("runs/"+third.ID+"/run.json"))
	for i := range 999 {
		id := fmt.Sprint("run-", i)
		rig.WriteFile(t, w.State("runs/"+id+"/run.json"), strings.ReplaceAll(record, third.ID, id))
	}
	w.AgentRun("fix", "-p", "true")
	e2e.Equal(t, "with too many runs", len(ids()), 1001)
	w.Fails(1, []string{"logs", second.ID}, "no run")
}

func TestALogHidesSecretsAndKeepsPlainValues(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	const script = `echo $DATABASE_URL $GH_PAT $KEYMAP_STYLE; git commit -q --allow-empty -m "$GH_PAT"; echo $GH_PAT >&2; exit 1`
	run := w.AgentRun("fix", "-p", script, "--env", "DATABASE_URL=postgres://app:dummy-password@db/app", "--env", "GH_PAT=dummy-pat",
		"--env", "KEYMAP_STYLE=standard")
	e2e.Equal(t, "what it said", run.Text, "postgres://app:[secret]@db/app [secret] standard")
	e2e.Equal(t, "records with a secret", w.Finish(w.Program("grep", "-rl", "dummy-pa", w.State("runs"))).Stdout, "")
}
