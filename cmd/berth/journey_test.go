//go:build linux

package main

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func TestTheMainJob(t *testing.T) {
	onEachBackend(t, func(w *world) {
		e := w.editor()
		shared := decode[protocol.Sandbox](w, e.call("sandbox/create", obj{"name": "fix", "checkout": "shared"}))
		equal(w, "the workspace", shared.Workspace, w.project)
		e.awaitState("fix", protocol.StateCreating)
		e.awaitState("fix", protocol.StateRunning)

		e.call("watch/subscribe", obj{"sandbox": "fix"})
		edit := e.exec("fix", "echo '// edited' >> src/main.go && mkdir -p a/b && echo new > a/b/c && git status --short src")
		equal(w, "the edit", edit, protocol.RunResult{Stdout: " M src/main.go\n"})
		e.awaitChange(protocol.Change{Path: "src/main.go", Kind: protocol.Changed})
		e.exec("fix", "rm README.md")
		e.awaitChange(protocol.Change{Path: "README.md", Kind: protocol.Deleted})
		equal(w, "the file on the host", rig.ReadFile(w, w.file("src/main.go")), "package main\n// edited\n")

		e.call("sandbox/create", obj{"name": "remote", "checkout": "mountless"})
		target := decode[protocol.SSHTargetResult](w, e.call("ssh/target", obj{"sandbox": "remote"}))
		equal(w, "the SSH host", target.Host, "remote.my-project.berth")
		sent, received := filepath.Join(w.home, "sent"), filepath.Join(w.home, "received")
		content := make([]byte, 3<<20)
		_, _ = rand.Read(content)
		rig.Must(w, os.WriteFile(sent, content, 0o644))
		// An editor's ssh has neither the user's directory nor berth's variables.
		outside := w.in("/")
		outside.env = protocol.Env{"GORACE=atexit_sleep_ms=0"}
		ssh := func(script string) string {
			return w.must(outside.program("ssh", "-F", target.ConfigFile, target.Host, script))
		}
		w.must(outside.program("scp", "-F", target.ConfigFile, sent, target.Host+":"+target.Workspace+"/copy"))
		equal(w, "the workspace over SSH", ssh("ls "+target.Workspace+"; test ! -e '"+w.project+"'"), "copy")
		w.must(outside.program("scp", "-F", target.ConfigFile, target.Host+":"+target.Workspace+"/copy", received))
		equal(w, "the file came back whole", rig.ReadFile(w, received) == string(content), true)

		e.call("exec/run", obj{"sandbox": "remote", "command": []string{"sleep", "1000"}, "detach": true})
		e.quit()
		equal(w, "processes after the editor left", w.sleepers("remote", "1000"), 1)
		w.killHost()
		equal(w, "over SSH, with no host running", ssh("ls "+target.Workspace), "copy")
		equal(w, "processes after the host was killed", w.sleepers("remote", "1000"), 1)
		for _, s := range decode[protocol.ListResult](w, w.editor().call("sandbox/list", nil)).Sandboxes {
			equal(w, "the state of "+s.Name, s.State, protocol.StateRunning)
		}
	})
}

func TestAnOrdinaryUserWhomTheImageDoesNotKnow(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.becomeOrdinary()
		rig.WriteFile(w, w.file("roots"), "")
		w.create("fix", "shared")
		got := w.sh("fix", "echo a > new && echo b > ~/b && git add new && git -c user.name=A -c user.email=a@example.com commit -qm New && id -un")
		equal(w, "the user's name", got, "agent")
		equal(w, "the commit on the host", w.git("log", "-1", "--format=%s"), "New")
		equal(w, "files that are not the user's", w.must(w.program("find", ".", "!", "-uid", "1234")), "./roots")

		rig.Must(w, os.Remove(w.file("roots")))
		for _, name := range []string{"worktree", "clone"} {
			w.create(name, name, "--private", "deps", "--mount", "README.md:/mnt/readme:ro")
			w.sh(name, "mkdir -p deps "+name+"/locked && echo a > deps/a && touch "+name+"/locked/a && git add . && git commit -qm Work && chmod 555 "+name+"/locked")
			w.ok("merge", name, "--rm")
			w.ok("restore", name)
		}
		equal(w, "files in the project or a worktree that are not the user's", w.must(w.program("find", ".", w.state("worktrees"), "!", "-uid", "1234")), "")
	})
}

func TestTheDemo(t *testing.T) {
	w := parallelWorld(t, "native")
	rig.Tool(t, "ssh")
	script, err := filepath.Abs("../../docs/demo.sh")
	rig.Must(t, err)
	scratch := rig.TempDir(t)
	w.setenv("TMPDIR=" + scratch)
	wantIn(t, w.must(w.program("sh", script, w.berth)), `"method":"watch/didChange"`, `"path":"greeting.txt"`, "hello over ssh", "(scripted agent)", "Say farewell")
	left, err := os.ReadDir(scratch)
	rig.Must(t, err)
	equal(t, "files left behind", len(left), 0)
}
