//go:build linux

package inbox_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestAMessageGoesOnWithTheConversation(t *testing.T) {
	w := talkingWorld(t)
	script(w, e2e.Commits("a"), e2e.Commits("b"))
	first := w.AgentRun("write the file", "--merge")
	second := w.ReadRun(w.Run("send", first.Sandbox, "one more", "--comment", "dir:x/a.go:12: this can be nil", "--follow", "--json"))
	second.Want(protocol.RunSucceeded)
	e2e.Equal(t, "the follow-up", fmt.Sprint(second.Title, "|", second.Follows == first.ID, "|", w.Read("b")), "write the file|true|b\n")
	e2e.Equal(t, "its prompt", second.All(protocol.EventPrompt), "one more\n\nComments on your changes:\n\ndir:x/a.go:12: this can be nil")
	w.OK("restore", first.Sandbox)
	e2e.WantIn(t, w.Sh(first.Sandbox, "cat ~/args-2"), "--resume one")

	w.Create("new", "worktree")
	w.Fails(1, e2e.Argv("send new hello"), "has had no run")
	w.Fails(2, []string{"send", first.ID, " "}, "empty")
}

func TestAMessageWaitsForTheTurnAndComesBeforeTheMerge(t *testing.T) {
	w := talkingWorld(t)
	script(w, e2e.Commits("wrong")+"pause", "git rm -q wrong; "+e2e.Commits("right"))
	id := w.Detach("box", "write the file", "--merge")
	w.Fails(1, []string{"run", "box", "another task"}, "berth send "+id)
	e2e.Equal(t, "the run that takes them", w.OK("send", "box", "not that one")+w.OK("send", id, "the other"), id+id)
	e2e.Equal(t, "queued", getRun(w, id).Queued, 2)
	w.KillHost()
	w.Sh("box", "touch ~/go")
	run := w.Logs(id)
	run.Want(protocol.RunSucceeded)
	e2e.Equal(t, "the second prompt", w.Sh("box", "cat ~/prompt-2"), "not that one\n\nthe other")
	e2e.Equal(t, "how often main has moved", strings.Count(w.Git("reflog", "main"), "berth")+len(w.Git("ls-files", "wrong")), 1)
}

func TestAMessageInterruptsOrIsKeptInTheLog(t *testing.T) {
	w := talkingWorld(t)
	script(w, "say ready; sleep 982", e2e.Commits("a"), "say ready; sleep 982")
	id := w.Detach("box", "go the wrong way")
	w.OK("send", "box", "--now", "stop, go left")
	run := w.Logs(id)
	run.Want(protocol.RunSucceeded)
	e2e.Equal(t, "prompts and work", run.All(protocol.EventPrompt)+"|"+run.Subjects(), "go the wrong way\nstop, go left|a")
	e2e.Equal(t, "survivors", w.Sleepers("box", "982"), 0)

	id = w.Detach("--resume", id, "once more please")
	w.OK("send", "box", "my careful words")
	w.OK("cancel", "box")
	e2e.WantIn(t, w.Logs(id).All(protocol.EventNotice), "did not get this message: my careful words")
}

func TestAnAgentThatHadNoAnswerGetsItsPromptAgain(t *testing.T) {
	w := talkingWorld(t)
	script(w, "echo ready >&2; sleep 982")
	id := w.Detach("box", "the task")
	w.OK("send", "box", "--now", "and this")
	w.OK("wait", id)
	e2e.Equal(t, "the prompt", w.Sh("box", "cat ~/prompt-2; grep -c resume ~/args-2 || true"), "the task\n\nand this0")
}

func TestAPlainAgentGetsTheMessageAlone(t *testing.T) {
	w := talkingWorld(t)
	w.AgentRun("box", "--agent", "sh", "echo one")
	next := w.Logs(w.OK("send", "box", "echo two"))
	e2e.Equal(t, "what it said", next.Text, "two")
	e2e.WantIn(t, next.All(protocol.EventNotice), "keeps no conversation")
}

func TestARetryResumesTheConversation(t *testing.T) {
	w := talkingWorld(t)
	script(w, "say 'half of it'; fail 'API Error: 529 overloaded'")
	run := w.AgentRun("box", "do it all", "--max-wait", "1s")
	run.Want(protocol.RunSucceeded)
	e2e.WantIn(t, w.Sh("box", "cat ~/args-2 ~/prompt-2"), "--resume one", "go on with the task")
}

func TestAnAgentThatKeepsRetryingWaitsAndThenFails(t *testing.T) {
	w := talkingWorld(t)
	const retry = `echo '{"type":"system","subtype":"api_retry","error_status":529,"error":"overloaded"}'; `
	script(w, retry+"until [ -e ~/go ]; do sleep 0.02; done; say back; while :; do "+retry+"sleep 0.1; done")
	id := w.OK("run", "-d", "box", "ask the model", "--max-wait", "1s")
	awaitStatus(w, id, protocol.RunWaiting)
	w.Sh("box", "touch ~/go")
	run := w.Logs(id)
	e2e.Equal(t, "the end", fmt.Sprint(run.Status, " ", run.Text), "failed back")
	e2e.WantIn(t, run.Error+run.Hint, "could not reach its model: 529", "within 1s")
}
