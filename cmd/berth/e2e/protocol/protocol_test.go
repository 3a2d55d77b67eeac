//go:build linux

package protocol_test

import (
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestBadInputGetsTheRightErrorAndTheConnectionLivesOn(t *testing.T) {
	e := e2e.ParallelWorld(t, "native").Spawn()
	e.WantError(e.Request("sandbox/list", nil), -32002, protocol.KindNotInitialized)
	e.WantError(e.Request("initialize", e2e.Obj{"rootUri": "https://example.com/"}), -32602, protocol.KindInvalidParams)
	e.Call("initialize", e2e.Obj{"rootUri": e.RootURI()})
	e.WantError(e.Request("initialize", e2e.Obj{}), -32600, protocol.KindInvalidRequest)

	request := func(rest string) string { return e2e.Frame(`{"jsonrpc":"2.0","id":"x",` + rest + `}`) }
	for _, c := range []struct {
		input, id string
		kind      protocol.Kind
	}{
		{e2e.Frame(`{"jsonrpc":`), "null", protocol.KindParseError},
		{e2e.Frame(``), "null", protocol.KindParseError},
		{"{\"no\": \"header\"}\n", "null", protocol.KindParseError},
		{"Content-Length: many\r\n\r\n", "null", protocol.KindParseError},
		{e2e.Frame(`[{"jsonrpc":"2.0","id":1,"method":"sandbox/list"}]`), "null", protocol.KindInvalidRequest},
		{e2e.Frame(`[]`), "null", protocol.KindInvalidRequest},
		{e2e.Frame(`7`), "null", protocol.KindInvalidRequest},
		{e2e.Frame(`{"jsonrpc":"2.0","id":{},"method":"sandbox/list"}`), "null", protocol.KindInvalidRequest},
		{e2e.Frame(`{"id":"x","method":"sandbox/list"}`), `"x"`, protocol.KindInvalidRequest},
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
		e.Write(c.input)
		e.WantError(c.id, int(c.kind.Code()), c.kind)
		e.Call("sandbox/list", nil)
	}
	e.Notify("no/such", e2e.Obj{})
	e.WantNothingLeft()
	e.Call("shutdown", nil)
	e.WantError(e.Request("sandbox/list", nil), -32600, protocol.KindInvalidRequest)
	e2e.Equal(t, "messages that nothing asked for", len(e.Kept), 0)
}

func TestFramingAndIDsAsClientsReallySendThem(t *testing.T) {
	e := e2e.ParallelWorld(t, "native").Editor()
	for i, header := range []string{
		"content-length:%d\r\n\r\n", "CONTENT-LENGTH: %d\n\n",
		"Content-Type: application/vscode-jsonrpc; charset=utf-8\r\nContent-Length: %d\r\n\r\n",
		"Content-Length: %d\r\nContent-Type: application/json\r\n\r\n",
	} {
		// The library's own codec loses the connection when the JSON is 512 bytes and a newline follows.
		body := fmt.Sprintf("%-511s}\n", fmt.Sprintf(`{"jsonrpc":"2.0","id":%d,"method":"sandbox/list","params":[]`, 100+i))
		e.Write(fmt.Sprintf(header, len(body)) + body)
		e2e.Equal(t, header, e.Result(100+i), `{"sandboxes":[]}`)
	}
	for _, id := range []string{`0`, `-1`, `1.5`, `18446744073709551616`, `""`, `"a b"`, `"\u0000odd"`} {
		e.Write(e2e.Frame(`{"jsonrpc":"2.0","method":"sandbox/list","id":` + id + `}`))
		e2e.Equal(t, "the reply to "+id, string(e.Reply(id).Result), `{"sandboxes":[]}`)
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
	e := e2e.ParallelWorld(t, "native").Editor()
	const size = 200 << 20
	host := e.Host().Pid
	before := peakMemory(t, host) + peakMemory(t, e.Cmd.Process.Pid)
	e.Write(fmt.Sprintf("Content-Length: %d\r\n\r\n", size))
	e.WantError("null", -32600, protocol.KindInvalidRequest)
	_, err := io.CopyN(e.Stdin, spaces{}, size)
	rig.Must(t, err)
	e.Call("sandbox/list", nil)
	if grown := peakMemory(t, host) + peakMemory(t, e.Cmd.Process.Pid) - before; grown > 60<<20 {
		t.Errorf("memory grew by %d MiB", grown>>20)
	}
}

func TestRequestsAlreadyReadAreAnsweredWhenStdinCloses(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "shared")
	e := w.Spawn()
	first := e.Request("initialize", e2e.Obj{"rootUri": w.RootURI()})
	slow := e.Request("exec/run", e2e.Obj{
		"sandbox": "fix", "command": []string{"sh", "-c", "until test -e go; do sleep 0.02; done; cat"}, "stdin": "late",
	})
	rig.Must(t, e.Stdin.Close())
	e.Result(first)
	rig.WriteFile(t, w.File("go"), "")
	e2e.Equal(t, "the output", e2e.Decode[protocol.RunResult](t, e.Result(slow)).Stdout, "late")
	e2e.Equal(t, "the exit code", e.Exit(), 0)
}

func TestExitWithoutShutdownIsAFailure(t *testing.T) {
	e := e2e.ParallelWorld(t, "native").Editor()
	e.Notify("exit", nil)
	e2e.Equal(t, "the exit code", e.Exit(), 1)
}

func TestCancelLeavesNoSurvivorAndOtherCommandsGoOn(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Create("fix", "shared")
		e := w.Editor()
		other := e.Request("exec/run", e2e.Obj{
			"sandbox": "fix", "command": []string{"sh", "-c", "until test -e go; do sleep 0.05; done; echo on"},
		})
		doomed := e.Request("exec/run", e2e.Obj{"sandbox": "fix", "command": []string{"sh", "-c", e2e.LateWriters}})
		w.AwaitSleepers("fix", "1000", 1)
		e.Notify("$/cancelRequest", e2e.Obj{"id": doomed})
		e.WantError(doomed, -32800, protocol.KindCancelled)
		w.WantNoSurvivor("fix")

		timed := e2e.Decode[protocol.RunResult](w, e.Call("exec/run", e2e.Obj{
			"sandbox": "fix", "command": []string{"sh", "-c", e2e.LateWriters}, "timeoutMs": 1500,
		}))
		e2e.Equal(w, "after a timeout", timed.ExitStatus, protocol.ExitStatus{ExitCode: 137, Signal: "SIGKILL", TimedOut: true})
		w.WantNoSurvivor("fix")

		rig.WriteFile(w, w.File("go"), "")
		e2e.Equal(w, "the other command", e2e.Decode[protocol.RunResult](w, e.Result(other)).Stdout, "on\n")
		e2e.Equal(w, "the marker exists", rig.Exists(w.File("marker")), false)
	})
}

func TestAnEditorThatDiesTakesItsAttachedCommands(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "shared")
	e := w.Editor()
	e.Request("exec/run", e2e.Obj{"sandbox": "fix", "command": []string{"sleep", "1000"}})
	e.Start("fix", "sleep 1000", e2e.Obj{})
	w.AwaitSleepers("fix", "1000", 2)
	rig.Must(t, e.Stdin.Close())
	rig.Must(t, e.Stdout.Close())
	w.AwaitSleepers("fix", "1000", 0)
}

func TestInputThatIsNeverReadDoesNotHoldUpTheExit(t *testing.T) {
	e := e2e.ParallelWorld(t, "native").Editor()
	e.Create("fix", "mountless")
	e.Notify("exec/input", e2e.Obj{"exec": e.Start("fix", "sleep 1000", e2e.Obj{}), "data": make([]byte, 2<<20)})
	e.Quit()
	e.AwaitSleepers("fix", "1000", 0)
}

func TestInputToOneProcessStaysInOrder(t *testing.T) {
	e := e2e.ParallelWorld(t, "native").Editor()
	e.Create("fix", "mountless")
	name := e.Start("fix", "cat; echo end >&2; exit 4", e2e.Obj{})
	var want strings.Builder
	for i := range 2000 {
		line := fmt.Sprintln(i)
		want.WriteString(line)
		if params := (e2e.Obj{"exec": name, "data": []byte(line)}); i%2 == 0 {
			e.Notify("exec/input", params)
		} else {
			e.Request("exec/input", params)
		}
	}
	e2e.Equal(t, "the output is the input", e.AwaitOutput("1999\n") == want.String(), true)
	e.Call("exec/input", e2e.Obj{"exec": name, "eof": true})
	e2e.Equal(t, "the last stream", e2e.Notified(e, protocol.ExecOutput).Stream, "stderr")
	e2e.Equal(t, "the exit", e2e.Notified(e, protocol.ExecExit),
		protocol.ExitParams{Exec: name, ExitStatus: protocol.ExitStatus{ExitCode: 4}})
	e.WantError(e.Request("exec/input", e2e.Obj{"exec": name, "eof": true}), -32803, protocol.KindNotFound)
}

func TestOutputWaitsForAcknowledgement(t *testing.T) {
	e := e2e.ParallelWorld(t, "native").Editor()
	e.Create("fix", "mountless")
	name := e.Start("fix", "head -c 20000000 /dev/zero; touch done; echo end", e2e.Obj{})
	received := 0
	for received < 1<<20 {
		received += len(e2e.Notified(e, protocol.ExecOutput).Data)
	}
	e2e.Equal(t, "another command meanwhile", e.Exec("fix", "ls").Stdout, "")
	e2e.Equal(t, "bytes sent ahead", received, 1<<20)
	e2e.Equal(t, "output past the window", slices.ContainsFunc(e.Kept, func(m e2e.Message) bool {
		return m.Method == "exec/output"
	}), false)
	e.Notify("exec/ack", e2e.Obj{"exec": name, "bytes": received})
	e2e.Equal(t, "bytes in all", received+len(e.AwaitOutput("end")), 20000004)

	long := e.Exec("fix", "yes | head -c 10000000")
	e2e.Equal(t, "exec/run cuts long output", fmt.Sprint(len(long.Stdout), long.Truncated), fmt.Sprint(4<<20, true))
}

func TestTerminalResizeAndSignal(t *testing.T) {
	e := e2e.ParallelWorld(t, "native").Editor()
	e.Create("fix", "mountless")
	name := e.Start("fix", `echo "$TERM $A"; read -r line; stty size; sleep 1000`,
		e2e.Obj{"terminal": e2e.Obj{"rows": 10, "cols": 20}, "env": e2e.Obj{"A": "b"}})
	e.AwaitOutput("xterm-256color b")
	e.Call("exec/resize", e2e.Obj{"exec": name, "rows": 33, "cols": 44})
	e.Notify("exec/input", e2e.Obj{"exec": name, "data": []byte("\r")})
	e.AwaitOutput("33 44")
	e.WantError(e.Request("exec/signal", e2e.Obj{"exec": name, "signal": "SIGWHAT"}), -32602, protocol.KindInvalidParams)
	e.Notify("exec/signal", e2e.Obj{"exec": name, "signal": "TERM"})
	e2e.Equal(t, "the exit", e2e.Notified(e, protocol.ExecExit).ExitStatus, protocol.ExitStatus{ExitCode: 143, Signal: "SIGTERM"})
}

func TestFilesOverTheProtocol(t *testing.T) {
	e := e2e.ParallelWorld(t, "native").Editor()
	e.Create("fix", "mountless")
	at := func(path string, more e2e.Obj) e2e.Obj {
		more["sandbox"], more["path"] = "fix", path
		return more
	}
	e.Call("fs/write", at("dir/a", e2e.Obj{"data": []byte("\x00\xffdata")}))
	e.Call("fs/rename", at("dir/a", e2e.Obj{"to": "dir/b"}))
	e2e.Equal(t, "the listing", e2e.Decode[protocol.DirListing](t, e.Call("fs/list", at("dir", e2e.Obj{}))).Entries[0].Name, "b")
	e2e.Equal(t, "a range",
		string(e2e.Decode[protocol.ReadResult](t, e.Call("fs/read", at("/workspace/dir/b", e2e.Obj{"offset": 1, "length": 3}))).Data),
		"\xffda")
	for _, whole := range []string{"", ".", "dir/..", "/"} {
		e.WantError(e.Request("fs/remove", at(whole, e2e.Obj{"recursive": true})), -32803, protocol.KindRefused)
	}
	e.Call("fs/remove", at("dir", e2e.Obj{"recursive": true}))
	e.WantError(e.Request("fs/stat", at("dir", e2e.Obj{})), -32803, protocol.KindNotFound)
}

func TestProgressAndWarnings(t *testing.T) {
	e := e2e.ParallelWorld(t, "native").Editor()
	e.Call("sandbox/create", e2e.Obj{"checkout": "shared", "env": []string{"NOT_SET"}, "workDoneToken": "mine"})
	begin, end := e2e.Notified(e, protocol.Progress), e2e.Notified(e, protocol.Progress)
	e2e.Equal(t, "the progress", fmt.Sprintf("%s %s %s", begin.Token, begin.Value.Kind, end.Value.Kind), `"mine" begin end`)
	e2e.WantIn(t, e2e.Notified(e, protocol.ShowMessage).Message, "NOT_SET")
}

func TestTwoWindowsSeeOneTruthAndOtherProjectsHearNothing(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	first, second, elsewhere := w.Editor(), w.In(w.File("src")).Editor(), w.In(w.NewRepo("other")).Editor()
	w.Create("fix", "shared")
	for _, e := range []*e2e.Editor{first, second} {
		e.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})
	}
	first.Call("watch/unsubscribe", e2e.Obj{"sandbox": "fix"})
	e2e.Equal(t, "where a command starts", second.Exec("fix", "touch new; pwd").Stdout, w.File("src")+"\n")
	second.AwaitChange(protocol.Change{Path: "src/new", Kind: protocol.Created})
	first.Call("sandbox/stop", e2e.Obj{"sandbox": "fix"})
	second.AwaitState("fix", protocol.StateStopped)
	e2e.Equal(t, "edits after unsubscribing", slices.ContainsFunc(first.Kept, func(m e2e.Message) bool {
		return m.Method == "watch/didChange"
	}), false)

	first.Call("watch/subscribe", e2e.Obj{"sandbox": "fix", "since": 1})
	e2e.Equal(t, "a resync for an old seq", e2e.Notified(first, protocol.WatchDidChange).Resync, true)
	e2e.Equal(t, "the other project's list", elsewhere.Call("sandbox/list", nil), `{"sandboxes":[]}`)
	e2e.Equal(t, "the other project's notifications", len(elsewhere.Kept), 0)
}

func TestAPassiveRequestStartsNothingAndIsNoUse(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "clone")
	e, before := w.Editor(), w.Inspect("fix").LastUsedAt
	requests := map[string]e2e.Obj{"changes/list": {}, "watch/subscribe": {}, "fs/read": {"path": "README.md"}}
	for method, params := range requests {
		params["sandbox"], params["passive"] = "fix", true
		e.Call(method, params)
	}
	e2e.Equal(t, "the last use", w.Inspect("fix").LastUsedAt, before)
	w.OK("stop", "fix")
	for method, params := range requests {
		e.WantError(e.Request(method, params), -32803, protocol.KindStopped)
	}
	e.WantError(e.Request("sandbox/start", e2e.Obj{"sandbox": "fix", "passive": true}), -32602, protocol.KindInvalidParams)
	e2e.Equal(t, "the state", w.Inspect("fix").State, protocol.StateStopped)
}
