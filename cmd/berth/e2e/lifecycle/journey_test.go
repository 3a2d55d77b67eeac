//go:build linux

package lifecycle_test

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestTheMainJob(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		e := w.Editor()
		shared := e2e.Decode[protocol.Sandbox](w, e.Call("sandbox/create", e2e.Obj{"name": "fix", "checkout": "shared"}))
		e2e.Equal(w, "the workspace", shared.Workspace, w.Project)
		e.AwaitState("fix", protocol.StateCreating)
		e.AwaitState("fix", protocol.StateRunning)

		e.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})
		edit := e.Exec("fix", "echo '// edited' >> src/main.go && mkdir -p a/b && echo new > a/b/c && git status --short src")
		e2e.Equal(w, "the edit", edit, protocol.RunResult{Stdout: " M src/main.go\n"})
		e.AwaitChange(protocol.Change{Path: "src/main.go", Kind: protocol.Changed})
		e.Exec("fix", "rm README.md")
		e.AwaitChange(protocol.Change{Path: "README.md", Kind: protocol.Deleted})
		e2e.Equal(w, "the file on the host", rig.ReadFile(w, w.File("src/main.go")), "package main\n// edited\n")

		e.Call("sandbox/create", e2e.Obj{"name": "remote", "checkout": "mountless"})
		target := e2e.Decode[protocol.SSHTargetResult](w, e.Call("ssh/target", e2e.Obj{"sandbox": "remote"}))
		e2e.Equal(w, "the SSH host", target.Host, "remote.my-project.berth")
		sent, received := filepath.Join(w.Home, "sent"), filepath.Join(w.Home, "received")
		content := make([]byte, 3<<20)
		_, _ = rand.Read(content)
		rig.Must(w, os.WriteFile(sent, content, 0o644))
		// An editor's ssh has neither the user's directory nor berth's variables.
		outside := w.In("/")
		outside.Env = protocol.Env{"GORACE=atexit_sleep_ms=0"}
		ssh := func(script string) string {
			return w.Must(outside.Program("ssh", "-F", target.ConfigFile, target.Host, script))
		}
		w.Must(outside.Program("scp", "-F", target.ConfigFile, sent, target.Host+":"+target.Workspace+"/copy"))
		e2e.Equal(w, "the workspace over SSH", ssh("ls "+target.Workspace+"; test ! -e '"+w.Project+"'"), "copy")
		w.Must(outside.Program("scp", "-F", target.ConfigFile, target.Host+":"+target.Workspace+"/copy", received))
		e2e.Equal(w, "the file came back whole", rig.ReadFile(w, received) == string(content), true)

		e.Call("exec/run", e2e.Obj{"sandbox": "remote", "command": []string{"sleep", "1000"}, "detach": true})
		e.Quit()
		e2e.Equal(w, "processes after the editor left", w.Sleepers("remote", "1000"), 1)
		w.KillHost()
		e2e.Equal(w, "over SSH, with no host running", ssh("ls "+target.Workspace), "copy")
		e2e.Equal(w, "processes after the host was killed", w.Sleepers("remote", "1000"), 1)
		for _, s := range e2e.Decode[protocol.ListResult](w, w.Editor().Call("sandbox/list", nil)).Sandboxes {
			e2e.Equal(w, "the state of "+s.Name, s.State, protocol.StateRunning)
		}
	})
}

func TestAnOrdinaryUserWhomTheImageDoesNotKnow(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.BecomeOrdinary()
		rig.WriteFile(w, w.File("roots"), "")
		w.Create("fix", "shared")
		got := w.Sh("fix", "echo a > new && echo b > ~/b && git add new && git -c user.name=A -c user.email=a@example.com commit -qm New && id -un")
		e2e.Equal(w, "the user's name", got, "agent")
		e2e.Equal(w, "the commit on the host", w.Git("log", "-1", "--format=%s"), "New")
		e2e.Equal(w, "files that are not the user's", w.Must(w.Program("find", ".", "!", "-uid", "1234")), "./roots")

		rig.Must(w, os.Remove(w.File("roots")))
		for _, name := range []string{"worktree", "clone"} {
			w.Create(name, name, "--private", "deps", "--mount", "README.md:/mnt/readme:ro")
			w.Sh(name, "mkdir -p deps "+name+"/locked && echo a > deps/a && touch "+name+
				"/locked/a && git add . && git commit -qm Work && chmod 555 "+name+"/locked")
			w.OK("merge", name, "--rm")
			w.OK("restore", name)
		}
		e2e.Equal(w, "files in the project or a worktree that are not the user's",
			w.Must(w.Program("find", ".", w.Worktrees(), "!", "-uid", "1234")), "")
	})
}

func TestTheDemo(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	rig.Tool(t, "ssh")
	script := rig.Source("docs/demo.sh")
	scratch := rig.TempDir(t)
	w.AddEnv("TMPDIR=" + scratch)
	e2e.WantIn(t, w.Must(w.Program("sh", script, w.Berth)), `"method":"watch/didChange"`, `"path":"greeting.txt"`, "hello over ssh",
		"(scripted agent)", "Say farewell")
	left, err := os.ReadDir(scratch)
	rig.Must(t, err)
	e2e.Equal(t, "files left behind", len(left), 0)
}
