//go:build linux

package main

import (
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func TestBadInputGetsTheRightErrorAndTheConnectionLivesOn(t *testing.T) {
	e := parallelWorld(t, "native").spawn()
	e.wantError(e.request("sandbox/list", nil), -32002, protocol.KindNotInitialized)
	e.wantError(e.request("initialize", obj{"rootUri": "https://example.com/"}), -32602, protocol.KindInvalidParams)
	e.call("initialize", obj{"rootUri": e.rootURI()})
	e.wantError(e.request("initialize", obj{}), -32600, protocol.KindInvalidRequest)

	request := func(rest string) string { return frame(`{"jsonrpc":"2.0","id":"x",` + rest + `}`) }
	for _, c := range []struct {
		input, id string
		kind      protocol.Kind
	}{
		{frame(`{"jsonrpc":`), "null", protocol.KindParseError},
		{frame(``), "null", protocol.KindParseError},
		{"{\"no\": \"header\"}\n", "null", protocol.KindParseError},
		{"Content-Length: many\r\n\r\n", "null", protocol.KindParseError},
		{frame(`[{"jsonrpc":"2.0","id":1,"method":"sandbox/list"}]`), "null", protocol.KindInvalidRequest},
		{frame(`[]`), "null", protocol.KindInvalidRequest},
		{frame(`7`), "null", protocol.KindInvalidRequest},
		{frame(`{"jsonrpc":"2.0","id":{},"method":"sandbox/list"}`), "null", protocol.KindInvalidRequest},
		{frame(`{"id":"x","method":"sandbox/list"}`), `"x"`, protocol.KindInvalidRequest},
		{request(`"params":{}`), `"x"`, protocol.KindInvalidRequest},
		{request(`"method":5`), `"x"`, protocol.KindInvalidRequest},
		{request(`"method":"sandbox/explode"`), `"x"`, protocol.KindUnknownMethod},
		{request(`"method":"sandbox/get"`), `"x"`, protocol.KindInvalidParams},
		{request(`"method":"sandbox/get","params":["fix"]`), `"x"`, protocol.KindInvalidParams},
		{request(`"method":"sandbox/get","params":{"sandbox":1}`), `"x"`, protocol.KindInvalidParams},
		{request(`"method":"sandbox/create","params":{"checkout":"shared","memroy":"1g"}`), `"x"`, protocol.KindInvalidParams},
		{request(`"method":"sandbox/create","params":{"checkout":"shared","memory":"lots"}`), `"x"`, protocol.KindInvalidParams},
		{request(`"method":"sandbox/create","params":{"checkout":"shared","name":"../x"}`), `"x"`, protocol.KindInvalidParams},
		{request(`"method":"exec/run","params":{"sandbox":"a","command":"ls"}`), `"x"`, protocol.KindInvalidParams},
		{request(`"method":"sandbox/get","params":{"sandbox":"none"}`), `"x"`, protocol.KindNotFound},
	} {
		e.write(c.input)
		e.wantError(c.id, int(c.kind.Code()), c.kind)
		e.call("sandbox/list", nil)
	}
	e.notify("no/such", obj{})
	e.wantNothingLeft()
	e.call("shutdown", nil)
	e.wantError(e.request("sandbox/list", nil), -32600, protocol.KindInvalidRequest)
	equal(t, "messages that nothing asked for", len(e.kept), 0)
}

func TestFramingAndIDsAsClientsReallySendThem(t *testing.T) {
	e := parallelWorld(t, "native").editor()
	for i, header := range []string{
		"content-length:%d\r\n\r\n", "CONTENT-LENGTH: %d\n\n",
		"Content-Type: application/vscode-jsonrpc; charset=utf-8\r\nContent-Length: %d\r\n\r\n",
		"Content-Length: %d\r\nContent-Type: application/json\r\n\r\n",
	} {
		// The library's own codec loses the connection when the JSON is 512 bytes and a newline follows.
		body := fmt.Sprintf("%-511s}\n", fmt.Sprintf(`{"jsonrpc":"2.0","id":%d,"method":"sandbox/list","params":[]`, 100+i))
		e.write(fmt.Sprintf(header, len(body)) + body)
		equal(t, header, e.result(100+i), `{"sandboxes":[]}`)
	}
	for _, id := range []string{`0`, `-1`, `1.5`, `18446744073709551616`, `""`, `"a b"`, `"\u0000odd"`} {
		e.write(frame(`{"jsonrpc":"2.0","method":"sandbox/list","id":` + id + `}`))
		equal(t, "the reply to "+id, string(e.reply(id).Result), `{"sandboxes":[]}`)
	}
}

func peakMemory(t *testing.T, pid int) int {
	_, rest, _ := strings.Cut(rig.ReadFile(t, fmt.Sprintf("/proc/%d/status", pid)), "VmHWM:")
	kib, err := strconv.Atoi(strings.Fields(rest)[0])
	rig.Must(t, err)
	return kib << 10
}

type spaces struct{}

func (spaces) Read(p []byte) (int, error) { return copy(p, strings.Repeat(" ", len(p))), nil }

func TestAnOversizedFrameIsRefusedWithoutBeingBuffered(t *testing.T) {
	e := parallelWorld(t, "native").editor()
	const size = 200 << 20
	host := e.host().Pid
	before := peakMemory(t, host) + peakMemory(t, e.cmd.Process.Pid)
	e.write(fmt.Sprintf("Content-Length: %d\r\n\r\n", size))
	e.wantError("null", -32600, protocol.KindInvalidRequest)
	_, err := io.CopyN(e.stdin, spaces{}, size)
	rig.Must(t, err)
	e.call("sandbox/list", nil)
	if grown := peakMemory(t, host) + peakMemory(t, e.cmd.Process.Pid) - before; grown > 60<<20 {
		t.Errorf("memory grew by %d MiB", grown>>20)
	}
}

func TestRequestsAlreadyReadAreAnsweredWhenStdinCloses(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "shared")
	e := w.spawn()
	first := e.request("initialize", obj{"rootUri": w.rootURI()})
	slow := e.request("exec/run", obj{"sandbox": "fix", "command": []string{"sh", "-c", "until test -e go; do sleep 0.02; done; cat"}, "stdin": "late"})
	rig.Must(t, e.stdin.Close())
	e.result(first)
	rig.WriteFile(t, w.file("go"), "")
	equal(t, "the output", decode[protocol.RunResult](t, e.result(slow)).Stdout, "late")
	equal(t, "the exit code", e.exit(), 0)
}

func TestExitWithoutShutdownIsAFailure(t *testing.T) {
	e := parallelWorld(t, "native").editor()
	e.notify("exit", nil)
	equal(t, "the exit code", e.exit(), 1)
}

// lateWriters write a marker once "go" exists: one a plain child, one in a session of its own.
const lateWriters = `w='until test -e go; do sleep 0.05; done; touch marker'
	sh -c "$w" & setsid sh -c "$w" & setsid sleep 1000 & wait`

func (w *world) awaitSleepers(sandbox, seconds string, want int) {
	w.Helper()
	rig.Eventually(w, fmt.Sprint(want, " processes sleep"), func() bool { return w.sleepers(sandbox, seconds) == want })
}

func (w *world) wantNoSurvivor(sandbox string) {
	w.Helper()
	equal(w, "survivors", w.sh(sandbox, "grep -l 'touch mar[k]er' /proc/[0-9]*/cmdline 2>/dev/null; true"), "")
	equal(w, "sleepers", w.sleepers(sandbox, "1000"), 0)
}

func TestCancelLeavesNoSurvivorAndOtherCommandsGoOn(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.create("fix", "shared")
		e := w.editor()
		other := e.request("exec/run", obj{"sandbox": "fix", "command": []string{"sh", "-c", "until test -e go; do sleep 0.05; done; echo on"}})
		doomed := e.request("exec/run", obj{"sandbox": "fix", "command": []string{"sh", "-c", lateWriters}})
		w.awaitSleepers("fix", "1000", 1)
		e.notify("$/cancelRequest", obj{"id": doomed})
		e.wantError(doomed, -32800, protocol.KindCancelled)
		w.wantNoSurvivor("fix")

		timed := decode[protocol.RunResult](w, e.call("exec/run", obj{"sandbox": "fix", "command": []string{"sh", "-c", lateWriters}, "timeoutMs": 1500}))
		equal(w, "after a timeout", timed.ExitStatus, protocol.ExitStatus{ExitCode: 137, Signal: "SIGKILL", TimedOut: true})
		w.wantNoSurvivor("fix")

		rig.WriteFile(w, w.file("go"), "")
		equal(w, "the other command", decode[protocol.RunResult](w, e.result(other)).Stdout, "on\n")
		equal(w, "the marker exists", rig.Exists(w.file("marker")), false)
	})
}

func TestAnEditorThatDiesTakesItsAttachedCommands(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "shared")
	e := w.editor()
	e.request("exec/run", obj{"sandbox": "fix", "command": []string{"sleep", "1000"}})
	e.start("fix", "sleep 1000", obj{})
	w.awaitSleepers("fix", "1000", 2)
	rig.Must(t, e.stdin.Close())
	rig.Must(t, e.stdout.Close())
	w.awaitSleepers("fix", "1000", 0)
}

func TestInputThatIsNeverReadDoesNotHoldUpTheExit(t *testing.T) {
	e := parallelWorld(t, "native").editor()
	e.create("fix", "mountless")
	e.notify("exec/input", obj{"exec": e.start("fix", "sleep 1000", obj{}), "data": make([]byte, 2<<20)})
	e.quit()
	e.awaitSleepers("fix", "1000", 0)
}

func TestInputToOneProcessStaysInOrder(t *testing.T) {
	e := parallelWorld(t, "native").editor()
	e.create("fix", "mountless")
	name := e.start("fix", "cat; echo end >&2; exit 4", obj{})
	var want strings.Builder
	for i := range 2000 {
		line := fmt.Sprintln(i)
		want.WriteString(line)
		if params := (obj{"exec": name, "data": []byte(line)}); i%2 == 0 {
			e.notify("exec/input", params)
		} else {
			e.request("exec/input", params)
		}
	}
	equal(t, "the output is the input", e.awaitOutput("1999\n") == want.String(), true)
	e.call("exec/input", obj{"exec": name, "eof": true})
	equal(t, "the last stream", notified(e, protocol.ExecOutput).Stream, "stderr")
	equal(t, "the exit", notified(e, protocol.ExecExit), protocol.ExitParams{Exec: name, ExitStatus: protocol.ExitStatus{ExitCode: 4}})
	e.wantError(e.request("exec/input", obj{"exec": name, "eof": true}), -32803, protocol.KindNotFound)
}

func TestOutputWaitsForAcknowledgement(t *testing.T) {
	e := parallelWorld(t, "native").editor()
	e.create("fix", "mountless")
	name := e.start("fix", "head -c 20000000 /dev/zero; touch done; echo end", obj{})
	received := 0
	for received < 1<<20 {
		received += len(notified(e, protocol.ExecOutput).Data)
	}
	equal(t, "another command meanwhile", e.exec("fix", "ls").Stdout, "")
	equal(t, "bytes sent ahead", received, 1<<20)
	equal(t, "output past the window", slices.ContainsFunc(e.kept, func(m message) bool { return m.Method == "exec/output" }), false)
	e.notify("exec/ack", obj{"exec": name, "bytes": received})
	equal(t, "bytes in all", received+len(e.awaitOutput("end")), 20000004)

	long := e.exec("fix", "yes | head -c 10000000")
	equal(t, "exec/run cuts long output", fmt.Sprint(len(long.Stdout), long.Truncated), fmt.Sprint(4<<20, true))
}

func TestTerminalResizeAndSignal(t *testing.T) {
	e := parallelWorld(t, "native").editor()
	e.create("fix", "mountless")
	name := e.start("fix", `echo "$TERM $A"; read -r line; stty size; sleep 1000`, obj{"terminal": obj{"rows": 10, "cols": 20}, "env": obj{"A": "b"}})
	e.awaitOutput("xterm-256color b")
	e.call("exec/resize", obj{"exec": name, "rows": 33, "cols": 44})
	e.notify("exec/input", obj{"exec": name, "data": []byte("\r")})
	e.awaitOutput("33 44")
	e.wantError(e.request("exec/signal", obj{"exec": name, "signal": "SIGWHAT"}), -32602, protocol.KindInvalidParams)
	e.notify("exec/signal", obj{"exec": name, "signal": "TERM"})
	equal(t, "the exit", notified(e, protocol.ExecExit).ExitStatus, protocol.ExitStatus{ExitCode: 143, Signal: "SIGTERM"})
}

func TestFilesOverTheProtocol(t *testing.T) {
	e := parallelWorld(t, "native").editor()
	e.create("fix", "mountless")
	at := func(path string, more obj) obj {
		more["sandbox"], more["path"] = "fix", path
		return more
	}
	e.call("fs/write", at("dir/a", obj{"data": []byte("\x00\xffdata")}))
	e.call("fs/rename", at("dir/a", obj{"to": "dir/b"}))
	equal(t, "the listing", decode[protocol.DirListing](t, e.call("fs/list", at("dir", obj{}))).Entries[0].Name, "b")
	equal(t, "a range", string(decode[protocol.ReadResult](t, e.call("fs/read", at("/workspace/dir/b", obj{"offset": 1, "length": 3}))).Data), "\xffda")
	for _, whole := range []string{"", ".", "dir/..", "/"} {
		e.wantError(e.request("fs/remove", at(whole, obj{"recursive": true})), -32803, protocol.KindRefused)
	}
	e.call("fs/remove", at("dir", obj{"recursive": true}))
	e.wantError(e.request("fs/stat", at("dir", obj{})), -32803, protocol.KindNotFound)
}

func TestProgressAndWarnings(t *testing.T) {
	e := parallelWorld(t, "native").editor()
	e.call("sandbox/create", obj{"checkout": "shared", "env": []string{"NOT_SET"}, "workDoneToken": "mine"})
	begin, end := notified(e, protocol.Progress), notified(e, protocol.Progress)
	equal(t, "the progress", fmt.Sprintf("%s %s %s", begin.Token, begin.Value.Kind, end.Value.Kind), `"mine" begin end`)
	wantIn(t, notified(e, protocol.ShowMessage).Message, "NOT_SET")
}

func TestTwoWindowsSeeOneTruthAndOtherProjectsHearNothing(t *testing.T) {
	w := parallelWorld(t, "native")
	first, second, elsewhere := w.editor(), w.in(w.file("src")).editor(), w.in(w.newRepo("other")).editor()
	w.create("fix", "shared")
	for _, e := range []*editor{first, second} {
		e.call("watch/subscribe", obj{"sandbox": "fix"})
	}
	first.call("watch/unsubscribe", obj{"sandbox": "fix"})
	equal(t, "where a command starts", second.exec("fix", "touch new; pwd").Stdout, w.file("src")+"\n")
	second.awaitChange(protocol.Change{Path: "src/new", Kind: protocol.Created})
	first.call("sandbox/stop", obj{"sandbox": "fix"})
	second.awaitState("fix", protocol.StateStopped)
	equal(t, "edits after unsubscribing", slices.ContainsFunc(first.kept, func(m message) bool { return m.Method == "watch/didChange" }), false)

	first.call("watch/subscribe", obj{"sandbox": "fix", "since": 1})
	equal(t, "a resync for an old seq", notified(first, protocol.WatchDidChange).Resync, true)
	equal(t, "the other project's list", elsewhere.call("sandbox/list", nil), `{"sandboxes":[]}`)
	equal(t, "the other project's notifications", len(elsewhere.kept), 0)
}

func TestAPassiveRequestStartsNothingAndIsNoUse(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "clone")
	e, before := w.editor(), w.inspect("fix").LastUsedAt
	requests := map[string]obj{"changes/list": {}, "watch/subscribe": {}, "fs/read": {"path": "README.md"}}
	for method, params := range requests {
		params["sandbox"], params["passive"] = "fix", true
		e.call(method, params)
	}
	equal(t, "the last use", w.inspect("fix").LastUsedAt, before)
	w.ok("stop", "fix")
	for method, params := range requests {
		e.wantError(e.request(method, params), -32803, protocol.KindStopped)
	}
	e.wantError(e.request("sandbox/start", obj{"sandbox": "fix", "passive": true}), -32602, protocol.KindInvalidParams)
	equal(t, "the state", w.inspect("fix").State, protocol.StateStopped)
}
