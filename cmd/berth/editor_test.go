//go:build linux

package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/url"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

type obj = map[string]any

type message struct {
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

// editor spawns `berth serve` and speaks to it with none of berth's own wire code.
type editor struct {
	*world
	cmd    *exec.Cmd
	stdin  io.WriteCloser
	stdout io.ReadCloser
	stderr strings.Builder
	lastID int
	// incoming is closed at the end of the output; kept holds what was read and not yet asked for.
	incoming chan message
	kept     []message
	exit     func() int
}

func (w *world) spawn(flags ...string) *editor {
	w.Helper()
	e := &editor{world: w, cmd: w.command(append([]string{"serve"}, flags...)...), incoming: make(chan message, 1<<16)}
	e.cmd.Dir, e.cmd.Stderr = "/", &e.stderr
	var err error
	e.stdin, err = e.cmd.StdinPipe()
	rig.Must(w, err)
	e.stdout, err = e.cmd.StdoutPipe()
	rig.Must(w, err)
	rig.Must(w, e.cmd.Start())
	read := make(chan struct{})
	go func() {
		defer close(read)
		e.read()
	}()
	e.exit = sync.OnceValue(func() int {
		<-read
		_ = e.cmd.Wait()
		return e.cmd.ProcessState.ExitCode()
	})
	w.Cleanup(func() {
		_ = e.cmd.Process.Kill()
		if e.exit(); strings.Contains(e.stderr.String(), "DATA RACE") {
			w.Error(e.stderr.String())
		}
	})
	return e
}

func (w *world) editor(flags ...string) *editor {
	w.Helper()
	e := w.spawn(flags...)
	e.call("initialize", obj{"rootUri": w.rootURI(), "processId": 1, "capabilities": []any{}})
	e.notify("initialized", obj{})
	return e
}

func (w *world) rootURI() string { return (&url.URL{Scheme: "file", Path: w.project}).String() }

func (e *editor) read() {
	defer close(e.incoming)
	for in := bufio.NewReader(e.stdout); ; {
		var length int
		if _, err := fmt.Fscanf(in, "Content-Length: %d\r\n\r\n", &length); err != nil {
			return
		}
		body := make([]byte, length)
		var m message
		if _, err := io.ReadFull(in, body); err != nil || json.Unmarshal(body, &m) != nil {
			return
		}
		e.incoming <- m
	}
}

func frame(body string) string { return fmt.Sprintf("Content-Length: %d\r\n\r\n%s", len(body), body) }

func (e *editor) write(text string) {
	e.Helper()
	_, err := io.WriteString(e.stdin, text)
	rig.Must(e, err)
}

func (e *editor) send(m obj) {
	e.Helper()
	m["jsonrpc"] = "2.0"
	body, err := json.Marshal(m)
	rig.Must(e, err)
	e.write(frame(string(body)))
}

func (e *editor) notify(method string, params any) { e.send(obj{"method": method, "params": params}) }

func (e *editor) request(method string, params any) int {
	e.Helper()
	e.lastID++
	e.send(obj{"id": e.lastID, "method": method, "params": params})
	return e.lastID
}

// next returns the first message that is wanted.
func (e *editor) next(what string, wanted func(message) bool) message {
	e.Helper()
	if i := slices.IndexFunc(e.kept, wanted); i >= 0 {
		m := e.kept[i]
		e.kept = slices.Delete(e.kept, i, i+1)
		return m
	}
	for timeout := time.After(rig.Patience); ; {
		select {
		case m, open := <-e.incoming:
			if !open {
				e.Fatalf("berth serve ended with %d before %s: %s", e.exit(), what, &e.stderr)
			}
			if wanted(m) {
				return m
			}
			e.kept = append(e.kept, m)
		case <-timeout:
			e.Fatalf("timed out waiting for %s", what)
		}
	}
}

func (e *editor) reply(id any) message {
	e.Helper()
	return e.next(fmt.Sprint("the reply to ", id), func(m message) bool { return m.Method == "" && string(m.ID) == fmt.Sprint(id) })
}

func (e *editor) result(id int) string {
	e.Helper()
	m := e.reply(id)
	if m.Error != nil {
		e.Fatalf("request %d failed: %+v", id, *m.Error)
	}
	return string(m.Result)
}

func (e *editor) call(method string, params any) string {
	e.Helper()
	return e.result(e.request(method, params))
}

func (e *editor) wantError(id any, code int, kind protocol.Kind) {
	e.Helper()
	if m := e.reply(id); m.Error == nil || m.Error.Code != code || m.Error.Data.Kind != kind {
		e.Errorf("the reply to %v is %s %+v, want error %d %s", id, m.Result, m.Error, code, kind)
	}
}

func notified[P any](e *editor, method protocol.Notification[P]) P {
	e.Helper()
	return decode[P](e, string(e.next(method.Method, func(m message) bool { return m.Method == method.Method }).Params))
}

func (e *editor) exec(sandbox, script string) protocol.RunResult {
	e.Helper()
	return decode[protocol.RunResult](e, e.call("exec/run", obj{"sandbox": sandbox, "command": []string{"sh", "-c", script}}))
}

func (e *editor) start(sandbox, script string, more obj) string {
	e.Helper()
	more["sandbox"], more["command"] = sandbox, []string{"sh", "-c", script}
	return decode[protocol.StartResult](e, e.call("exec/start", more)).Exec
}

// awaitOutput acknowledges output until text has come, and returns all of it.
func (e *editor) awaitOutput(text string) string {
	e.Helper()
	var all []byte
	for !strings.Contains(string(all[max(0, len(all)-1<<17):]), text) {
		out := notified(e, protocol.ExecOutput)
		all = append(all, out.Data...)
		e.notify("exec/ack", obj{"exec": out.Exec, "bytes": len(out.Data)})
	}
	return string(all)
}

func (e *editor) awaitChange(want protocol.Change) {
	e.Helper()
	for {
		if slices.ContainsFunc(notified(e, protocol.WatchDidChange).Changes, func(c protocol.Change) bool {
			return c.Path == want.Path && c.Kind == want.Kind && c.IsDir == want.IsDir && (want.Hash == "" || c.Hash == want.Hash)
		}) {
			return
		}
	}
}

func (e *editor) awaitState(name string, want protocol.State) {
	e.Helper()
	for {
		if s := notified(e, protocol.SandboxDidChange).Sandbox; s.Name == name && s.State == want {
			return
		}
	}
}

func (e *editor) awaitProgress(end string) {
	e.Helper()
	for {
		if strings.HasSuffix(notified(e, protocol.Progress).Value.Message, end) {
			return
		}
	}
}

func (e *editor) quit() {
	e.Helper()
	equal(e, "the result of shutdown", e.call("shutdown", nil), "null")
	e.notify("exit", nil)
	equal(e, "the exit code", e.exit(), 0)
}
