//go:build linux

package e2e

import (
	"bufio"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/url"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// Obj is a JSON object.
type Obj = map[string]any

// Message is any JSON-RPC message.
type Message struct {
	ID     json.RawMessage
	Method string
	Params json.RawMessage
	Result json.RawMessage
	Error  *struct {
		Code    int
		Message string
		Data    protocol.ErrorData
	}
}

// Editor spawns `berth serve` and speaks to it with none of berth's own wire code.
type Editor struct {
	*World
	Cmd    *exec.Cmd
	Stdin  io.WriteCloser
	Stdout io.ReadCloser
	stderr strings.Builder
	lastID int
	// incoming is closed at the end of the output; kept holds what was read and not yet asked for.
	incoming chan Message
	Kept     []Message
	Exit     func() int
}

// Spawn starts `berth serve`, and sends nothing yet.
func (w *World) Spawn(flags ...string) *Editor {
	w.Helper()
	e := &Editor{World: w, Cmd: w.Command(append([]string{"serve"}, flags...)...), incoming: make(chan Message, 1<<16)}
	e.Cmd.Dir, e.Cmd.Stderr = "/", &e.stderr
	var err error
	e.Stdin, err = e.Cmd.StdinPipe()
	rig.Must(w, err)
	e.Stdout, err = e.Cmd.StdoutPipe()
	rig.Must(w, err)
	rig.Must(w, e.Cmd.Start())
	read := make(chan struct{})
	go func() {
		defer close(read)
		e.read()
	}()
	e.Exit = sync.OnceValue(func() int {
		<-read
		_ = e.Cmd.Wait()
		return e.Cmd.ProcessState.ExitCode()
	})
	w.Cleanup(func() {
		_ = e.Cmd.Process.Kill()
		e.Exit()
		if strings.Contains(e.stderr.String(), "DATA RACE") {
			w.Error(e.stderr.String())
		}
	})
	return e
}

// Editor starts `berth serve`, and initializes it for the project.
func (w *World) Editor(flags ...string) *Editor {
	w.Helper()
	e := w.Spawn(flags...)
	e.Call("initialize", Obj{"rootUri": w.RootURI(), "processId": 1, "capabilities": []any{}})
	e.Notify("initialized", Obj{})
	return e
}

// RootURI is the project as an editor names it.
func (w *World) RootURI() string { return (&url.URL{Scheme: "file", Path: w.Project}).String() }

func (e *Editor) read() {
	defer close(e.incoming)
	for in := bufio.NewReader(e.Stdout); ; {
		var length int
		if _, err := fmt.Fscanf(in, "Content-Length: %d\r\n\r\n", &length); err != nil {
			return
		}
		body := make([]byte, length)
		var m Message
		if _, err := io.ReadFull(in, body); err != nil || json.Unmarshal(body, &m) != nil {
			return
		}
		e.incoming <- m
	}
}

// Frame puts the header before a message.
func Frame(body string) string { return fmt.Sprintf("Content-Length: %d\r\n\r\n%s", len(body), body) }

// Write sends bytes as they are.
func (e *Editor) Write(text string) {
	e.Helper()
	_, err := io.WriteString(e.Stdin, text)
	rig.Must(e, err)
}

func (e *Editor) send(m Obj) {
	e.Helper()
	m["jsonrpc"] = "2.0"
	body, err := json.Marshal(m)
	rig.Must(e, err)
	e.Write(Frame(string(body)))
}

// Notify sends a notification.
func (e *Editor) Notify(method string, params any) { e.send(Obj{"method": method, "params": params}) }

// Request sends a request, and returns its id without waiting.
func (e *Editor) Request(method string, params any) int {
	e.Helper()
	e.lastID++
	e.send(Obj{"id": e.lastID, "method": method, "params": params})
	return e.lastID
}

// Next returns the first message that is wanted.
func (e *Editor) Next(what string, wanted func(Message) bool) Message {
	e.Helper()
	if i := slices.IndexFunc(e.Kept, wanted); i >= 0 {
		m := e.Kept[i]
		e.Kept = slices.Delete(e.Kept, i, i+1)
		return m
	}
	for timeout := time.After(rig.Timeout); ; {
		select {
		case m, open := <-e.incoming:
			if !open {
				e.Fatalf("berth serve ended with %d before %s: %s", e.Exit(), what, &e.stderr)
			}
			if wanted(m) {
				return m
			}
			e.Kept = append(e.Kept, m)
		case <-timeout:
			e.Fatalf("timed out waiting for %s", what)
		}
	}
}

// Reply waits for the reply to a request, which may be an error.
func (e *Editor) Reply(id any) Message {
	e.Helper()
	return e.Next(fmt.Sprint("the reply to ", id), func(m Message) bool { return m.Method == "" && string(m.ID) == fmt.Sprint(id) })
}

// Result waits for the reply to a request, which must succeed.
func (e *Editor) Result(id int) string {
	e.Helper()
	m := e.Reply(id)
	if m.Error != nil {
		e.Fatalf("request %d failed: %+v", id, *m.Error)
	}
	return string(m.Result)
}

// Call sends a request, and returns its result as JSON.
func (e *Editor) Call(method string, params any) string {
	e.Helper()
	return e.Result(e.Request(method, params))
}

// WantError checks that a request fails in a given way.
func (e *Editor) WantError(id any, code int, kind protocol.Kind) {
	e.Helper()
	if m := e.Reply(id); m.Error == nil || m.Error.Code != code || m.Error.Data.Kind != kind {
		e.Errorf("the reply to %v is %s %+v, want error %d %s", id, m.Result, m.Error, code, kind)
	}
}

// Notified waits for the next notification of a method.
func Notified[P any](e *Editor, method protocol.Notification[P]) P {
	e.Helper()
	return Decode[P](e, string(e.Next(method.Method, func(m Message) bool { return m.Method == method.Method }).Params))
}

// Exec runs a script in a sandbox to its end.
func (e *Editor) Exec(sandbox, script string) protocol.RunResult {
	e.Helper()
	return Decode[protocol.RunResult](e, e.Call("exec/run", Obj{"sandbox": sandbox, "command": []string{"sh", "-c", script}}))
}

// Start starts a script with more parameters of exec/start, and returns the command's id.
func (e *Editor) Start(sandbox, script string, more Obj) string {
	e.Helper()
	more["sandbox"], more["command"] = sandbox, []string{"sh", "-c", script}
	return Decode[protocol.StartResult](e, e.Call("exec/start", more)).Exec
}

// AwaitOutput acknowledges output until text has come, and returns all of it.
func (e *Editor) AwaitOutput(text string) string {
	e.Helper()
	var all []byte
	for !strings.Contains(string(all[max(0, len(all)-1<<17):]), text) {
		out := Notified(e, protocol.ExecOutput)
		all = append(all, out.Data...)
		e.Notify("exec/ack", Obj{"exec": out.Exec, "bytes": len(out.Data)})
	}
	return string(all)
}

// AwaitChange waits to hear of an edit. An empty hash matches any.
func (e *Editor) AwaitChange(want protocol.Change) {
	e.Helper()
	for {
		if slices.ContainsFunc(Notified(e, protocol.WatchDidChange).Changes, func(c protocol.Change) bool {
			return c.Path == want.Path && c.Kind == want.Kind && c.IsDir == want.IsDir && (want.Hash == "" || c.Hash == want.Hash)
		}) {
			return
		}
	}
}

// AwaitState waits to hear that a sandbox is in a state.
func (e *Editor) AwaitState(name string, want protocol.State) {
	e.Helper()
	for {
		if s := Notified(e, protocol.SandboxDidChange).Sandbox; s.Name == name && s.State == want {
			return
		}
	}
}

// AwaitProgress waits for a progress message with a given end.
func (e *Editor) AwaitProgress(end string) {
	e.Helper()
	for {
		if strings.HasSuffix(Notified(e, protocol.Progress).Value.Message, end) {
			return
		}
	}
}

// Quit shuts the server down, and checks that it exits cleanly.
func (e *Editor) Quit() {
	e.Helper()
	Equal(e, "the result of shutdown", e.Call("shutdown", nil), "null")
	e.Notify("exit", nil)
	Equal(e, "the exit code", e.Exit(), 0)
}

// ExecTrue runs the cheapest command there is.
func (e *Editor) ExecTrue(sandbox string) {
	Equal(e, "the result", e.Call("exec/run", Obj{"sandbox": sandbox, "command": []string{"true"}}),
		`{"exitCode":0,"stdout":"","stderr":""}`)
}

// LateWriters write a marker once "go" exists: one a plain child, one in a session of its own.
const LateWriters = `w='until test -e go; do sleep 0.05; done; touch marker'
	sh -c "$w" & setsid sh -c "$w" & setsid sleep 1000 & wait`

// AwaitSleepers waits until Sleepers gives want.
func (w *World) AwaitSleepers(sandbox, seconds string, want int) {
	w.Helper()
	rig.Eventually(w, fmt.Sprint(want, " processes sleep"), func() bool { return w.Sleepers(sandbox, seconds) == want })
}

// WantNoSurvivor checks that no process of LateWriters is left.
func (w *World) WantNoSurvivor(sandbox string) {
	w.Helper()
	Equal(w, "survivors", w.Sh(sandbox, "grep -l 'touch mar[k]er' /proc/[0-9]*/cmdline 2>/dev/null; true"), "")
	Equal(w, "sleepers", w.Sleepers(sandbox, "1000"), 0)
}

// HashOf is a file's hash as a change reports it.
func HashOf(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

// Live is a sandbox named fix, with an editor, whose repository is at the path top in the workspace.
type Live struct {
	*Editor
	Box protocol.Sandbox
	Top string
}

// Live creates a sandbox and an editor for it.
func (w *World) Live(checkout string) Live {
	w.Helper()
	if checkout != "mountless" {
		return Live{Box: w.Create("fix", checkout), Editor: w.Editor()}
	}
	return Live{Box: w.Create("fix", checkout, "--repo", w.Project), Editor: w.Editor(), Top: filepath.Base(w.Project) + "/"}
}

// Do runs a script at the top of the sandbox's repository.
func (l Live) Do(script string) {
	l.Helper()
	l.Sh("fix", "set -e; cd './"+l.Top+"'; "+script)
}

// AllCheckouts names every kind of checkout.
var AllCheckouts = []string{"shared", "worktree", "clone", "mountless"}
