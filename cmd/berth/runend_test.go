//go:build linux

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

const saysSignal = "echo '<promise>'COMPLETE'</promise>'\n"

func TestAPlainAgentSucceedsOnlyByExiting(t *testing.T) {
	w := scriptedWorld(t)
	head := w.git("rev-parse", "HEAD")
	hung := w.agentRun("--merge", "--idle-timeout", "1s", "-p", commits("a")+"trap 'exit 0' TERM\n"+saysSignal+"sleep 974 & wait")
	hung.want(protocol.RunFailed, "idle for 1s")
	equal(t, "the target, the signal and the work", w.git("rev-parse", "HEAD")+hung.CompletionSignal+hung.subjects(), head+"a")

	// It takes longer than an agent that has reported its result may.
	slow := w.agentRun("--merge", "-p", saysSignal+"sleep 12\n"+commits("b"))
	slow.want(protocol.RunSucceeded)
	equal(t, "what was merged", w.read("b"), "b\n")
}

func TestARunsBranchFollowsItsAgent(t *testing.T) {
	w := scriptedWorld(t)
	file := filepath.Join(w.home, "task")
	rig.WriteFile(t, file, "echo on {{SOURCE_BRANCH}}; git switch -qC side")
	run := w.agentRun("fix", "--prompt-file", file, "--max-iterations", "2")
	equal(t, "the branches", run.all(protocol.EventText)+", "+run.Branch, "on berth/fix\non side, side")
	equal(t, "on none", w.agentRun("fix", "-p", "git switch -q --detach").Branch, "")
	equal(t, "back on its own", w.agentRun("fix", "-p", "git switch -q berth/fix").Branch, "berth/fix")
}

func TestWhatAPromptsCommandStartsEndsWithIt(t *testing.T) {
	w := scriptedWorld(t)
	file := filepath.Join(w.home, "task")
	rig.WriteFile(t, file, "echo !`setsid sleep 975 >/dev/null 2>&1 & until grep -q ^sleep /proc/$!/cmdline; do :; done; echo started`")
	equal(t, "its output, and survivors", fmt.Sprint(w.agentRun("fix", "--prompt-file", file).Text, w.sleepers("fix", "975")), "started0")
}

func TestATokenThatWasJustRenewedReachesNoLog(t *testing.T) {
	w := scriptedWorld(t)
	renew := func(value string) string {
		return "mkdir -p ~/.claude; t=dummy-renewed-token-" + value + `; printf '` + token("%s") + `' $t > ~/` + claudeLogin + "; echo $t"
	}
	const commit = "0123456789abcdef0123456789abcdef01234567"
	run := w.agentRun("fix", "-p", "for i in 1 2 3 4 5; do "+renew("$i")+"; echo $t >&2; sleep 0.3; done; echo "+commit+"; echo end")
	equal(t, "what it said", run.all(protocol.EventText), strings.Repeat("[secret]\n", 5)+commit+"\nend")

	file := filepath.Join(w.home, "task")
	rig.WriteFile(t, file, "!`"+renew("$$")+" >&2; false`")
	w.agentRun("fix", "--prompt-file", file).want(protocol.RunFailed, "exited with 1: [secret]")

	// The file is too large to read, so its token stays unknown.
	unread := w.agentRun("fix", "-p", "head -c 9000000 /dev/zero > ~/"+claudeLogin+"; echo a dummy-renewed-token-7; exit 1")
	equal(t, "without the logins", unread.Text, "a [secret]")
	equal(t, "logs with a token", w.finish(w.program("grep", "-rlE", "renewed-token-[0-9]", w.state("runs"))).stdout, "")
}

func TestOldRunsGoAndTheirWorkStays(t *testing.T) {
	w := scriptedWorld(t)
	ids := func() (all []string) {
		for _, run := range decode[protocol.Runs](t, w.ok("runs", "--json")).Runs {
			all = append(all, run.ID)
		}
		return all
	}
	first, second := w.agentRun("-p", commits("a")), w.agentRun("fix", "-p", "true")
	rig.Must(t, os.Truncate(first.LogPath, 1<<30))
	third := w.agentRun("fix", "-p", "true")
	equal(t, "with too many bytes", fmt.Sprint(ids(), rig.Exists(filepath.Dir(first.LogPath))), fmt.Sprint([]string{third.ID, second.ID}, false))
	w.ok("restore", first.Sandbox)
	equal(t, "its work", w.git("show", first.Branch+":a")+w.sh(first.Sandbox, "cat a"), "aa")

	w.ok("host", "stop")
	record := rig.ReadFile(t, w.state("runs/"+third.ID+"/run.json"))
	for i := range 999 {
		id := fmt.Sprint("run-", i)
		rig.WriteFile(t, w.state("runs/"+id+"/run.json"), strings.ReplaceAll(record, third.ID, id))
	}
	w.agentRun("fix", "-p", "true")
	equal(t, "with too many runs", len(ids()), 1001)
	w.fails(1, []string{"logs", second.ID}, "no run")
}
