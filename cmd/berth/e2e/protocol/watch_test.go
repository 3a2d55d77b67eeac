//go:build linux

package protocol_test

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func inEachCheckout(t *testing.T, test func(e2e.Live)) {
	t.Parallel()
	for _, backend := range []string{"native", "docker"} {
		for _, checkout := range e2e.AllCheckouts {
			t.Run(backend+"/"+checkout, func(t *testing.T) {
				w := e2e.ParallelWorld(t, backend)
				w.Commit(".gitignore", "ignored/\n*.local.json\n")
				test(w.Live(checkout))
			})
		}
	}
}

// editsUntil returns the changes that come before the making of a marker.
func editsUntil(e *e2e.Editor, marker string) (all []string) {
	e.Helper()
	for {
		done := false
		for _, change := range e2e.Notified(e, protocol.WatchDidChange).Changes {
			if done = done || change.Path == marker; change.Path != marker {
				all = append(all, string(change.Kind)+" "+change.Path)
			}
		}
		if done {
			return all
		}
	}
}

func awaitSandbox(e *e2e.Editor, wanted func(protocol.Sandbox) bool) {
	e.Helper()
	for {
		if wanted(e2e.Notified(e, protocol.SandboxDidChange).Sandbox) {
			return
		}
	}
}

func TestLiveEditsAreTheSameInEveryCheckout(t *testing.T) {
	inEachCheckout(t, func(l e2e.Live) {
		l.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})
		l.Do("mkdir -p ignored/deep; echo x > ignored/deep/file; rm README.md; ln -s /etc zz")
		e2e.Equal(l, "the edits", fmt.Sprint(editsUntil(l.Editor, l.Top+"zz")), "[deleted "+l.Top+"README.md]")

		saved := e2e.Decode[protocol.FileInfo](l, l.Call("fs/write", e2e.Obj{
			"sandbox": "fix", "path": l.Top + "src/main.go", "data": []byte("saved"),
		}))
		e2e.Equal(l, "the hash of an editor's own save", saved.Hash, e2e.HashOf("saved"))
		e2e.Equal(l, "its event", fmt.Sprint(e2e.Notified(l.Editor, protocol.WatchDidChange).Changes),
			fmt.Sprint([]protocol.Change{{Path: l.Top + "src/main.go", Kind: protocol.Changed, Hash: saved.Hash}}))
		if l.Box.HostPath != "" {
			rig.WriteFile(l, l.Box.HostPath+"/src/host.go", "from the host")
			l.AwaitChange(protocol.Change{Path: "src/host.go", Kind: protocol.Created})
		}

		l.Do("git add -f ignored")
		l.AwaitChange(protocol.Change{Path: l.Top + "ignored/deep/file", Kind: protocol.Created})
		l.Do("echo tracked > ignored/deep/file")
		l.AwaitChange(protocol.Change{Path: l.Top + "ignored/deep/file", Kind: protocol.Changed, Hash: e2e.HashOf("tracked\n")})

		l.OK("stop", "fix")
		l.OK("start", "fix")
		for l.Box.HostPath == "" {
			if e2e.Notified(l.Editor, protocol.WatchDidChange).Resync {
				break
			}
		}
		l.Do("mkdir later")
		l.AwaitChange(protocol.Change{Path: l.Top + "later", Kind: protocol.Created, IsDir: true})
	})
}

func TestACommitOrASwitchIsAnnouncedWithoutASubscription(t *testing.T) {
	inEachCheckout(t, func(l e2e.Live) {
		for _, step := range []string{
			"git commit -q --allow-empty -m Inside", "git switch -qc other/branch", "git commit -q --allow-empty -m Again",
		} {
			l.Do(step)
			want := l.Sh("fix", "cd './"+l.Top+"'; git rev-parse HEAD; git branch --show-current")
			awaitSandbox(l.Editor, func(s protocol.Sandbox) bool { return s.Head+"\n"+s.Branch == want })
		}
		if l.Box.HostPath != "" {
			l.Do("git switch -q -")
			head := l.In(l.Box.HostPath).Commit("host", "commit")
			awaitSandbox(l.Editor, func(s protocol.Sandbox) bool { return s.Head == head })
		}
	})
}

func TestASecondClientCatchesUpFromItsLastNumber(t *testing.T) {
	l := e2e.ParallelWorld(t, "native").Live("clone")
	start := e2e.Decode[protocol.SubscribeResult](t, l.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})).Seq
	l.Do("mkdir missed")
	missed := e2e.Notified(l.Editor, protocol.WatchDidChange)

	second := l.World.Editor()
	second.Call("watch/subscribe", e2e.Obj{"sandbox": "fix", "since": start})
	e2e.Equal(t, "the replay", fmt.Sprint(e2e.Notified(second, protocol.WatchDidChange)), fmt.Sprint(missed))

	l.KillHost()
	third := l.World.Editor()
	third.Call("watch/subscribe", e2e.Obj{"sandbox": "fix", "since": missed.Seq})
	e2e.Equal(t, "a resync from a new host", e2e.Notified(third, protocol.WatchDidChange).Resync, true)
}

func TestSavesByRenameUnderALinkedRoot(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit("a.go", "package a")
	rig.Must(t, os.Symlink(w.Project, w.Home+"/link"))
	l := w.In(w.Home + "/link").Live("shared")
	l.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})
	for i := range 3 {
		l.Do(fmt.Sprintf("printf %d > a.go.tmp; mv a.go.tmp a.go", i))
		want := []protocol.Change{{Path: "a.go", Kind: protocol.Changed, Hash: e2e.HashOf(fmt.Sprint(i))}}
		e2e.Equal(t, "the changes", fmt.Sprint(e2e.Notified(l.Editor, protocol.WatchDidChange).Changes), fmt.Sprint(want))
	}
	l.Do("mkdir end")
	e2e.Equal(t, "other changes", len(editsUntil(l.Editor, "end")), 0)
}

// inotifyUse counts a process's watchers and their watches.
func inotifyUse(pid int) (instances, watches int) {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, link := range links {
		if target, _ := os.Readlink(link); target == "anon_inode:inotify" {
			info, _ := os.ReadFile(strings.Replace(link, "/fd/", "/fdinfo/", 1))
			instances, watches = instances+1, watches+strings.Count(string(info), "inotify wd:")
		}
	}
	return instances, watches
}

func TestIgnoredTreesCostNoWatchesAndNoneLeak(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit(".gitignore", "ignored/")
	for i := range 20_000 {
		rig.Must(t, os.MkdirAll(w.File(fmt.Sprintf("ignored/%d/%d", i/100, i)), 0o755))
	}
	l := w.Live("shared")
	w.Create("other", "shared")
	pid := w.Host().Pid
	instances, idle := inotifyUse(pid)
	for range 50 {
		l.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})
		l.Call("watch/unsubscribe", e2e.Obj{"sandbox": "fix"})
	}
	rig.Eventually(t, "the watchers are closed", func() bool {
		i, n := inotifyUse(pid)
		return i == instances && n == idle
	})
	l.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})
	w.Editor().Call("watch/subscribe", e2e.Obj{"sandbox": "other"})
	if i, n := inotifyUse(pid); i != instances+1 || n > idle+10 || idle > 20 {
		t.Errorf("%d watchers with %d watches, and %d with %d before", i, n, instances, idle)
	}
}

func TestAtTheWatchLimitBerthSaysSoAndPolls(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	for i := range 100 {
		rig.Must(t, os.Mkdir(w.File(fmt.Sprint("dir", i)), 0o755))
	}
	w.Create("fix", "shared")
	w.OK("stop", "fix")
	w.OK("host", "stop")
	// The limit is that of a user namespace of the host's own.
	limited := *w
	limited.Berth = w.Home + "/limited"
	rig.WriteFile(t, limited.Berth,
		"#!/bin/sh\nexec unshare -Ur sh -c 'echo 50 > /proc/sys/user/max_inotify_watches; exec \"$@\"' sh '"+w.Berth+"' \"$@\"\n")
	rig.Must(t, os.Chmod(limited.Berth, 0o755))
	e := limited.Editor("--standalone")
	e.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})
	e2e.WantIn(t, e2e.Notified(e, protocol.ShowMessage).Message, "limit", "polls", "max_user_watches")
	for _, content := range []string{"1", "2"} {
		rig.WriteFile(t, w.File("dir99/file"), content)
		for last := ""; last != e2e.HashOf(content); {
			last = e2e.Notified(e, protocol.WatchDidChange).Changes[0].Hash
		}
	}
	e.Quit()
}

func TestWatchPrintsEditsCommitsOverlapsAndAlerts(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "worktree")
	cmd := w.Command("watch", "fix")
	out, err := cmd.StdoutPipe()
	rig.Must(t, err)
	cmd.Stderr = cmd.Stdout
	rig.Must(t, cmd.Start())
	defer func() { _, _ = cmd.Process.Signal(syscall.SIGINT), cmd.Wait() }()
	lines := make(chan string, 100)
	go func() {
		for scanner := bufio.NewScanner(out); scanner.Scan(); {
			lines <- scanner.Text()
		}
	}()
	await := func(text string) {
		rig.Eventually(t, "watch prints "+text, func() bool {
			for len(lines) > 0 {
				if strings.Contains(<-lines, text) {
					return true
				}
			}
			return false
		})
	}
	await("watching fix")
	w.Sh("fix", "echo agent >> README.md")
	await(" changed README.md")
	rig.WriteFile(t, w.File("README.md"), "mine")
	await("overlap README.md (changed in fix, your own tree)")
	await(w.Sh("fix", "git commit -qam Edit; git rev-parse --short=12 HEAD") + " berth/fix")
	w.Sh("fix", "touch .envrc")
	await("warning: .envrc: ")
}

func TestAnEditorReadsAndSavesAnyFileSafely(t *testing.T) {
	inEachCheckout(t, func(l e2e.Live) {
		at := func(name string, more e2e.Obj) e2e.Obj {
			more["sandbox"], more["path"] = "fix", l.Top+name
			return more
		}
		read := func(name string, more e2e.Obj) protocol.ReadResult {
			return e2e.Decode[protocol.ReadResult](l, l.Call("fs/read", at(name, more)))
		}
		part := read("README.md", e2e.Obj{"length": 3})
		e2e.Equal(l, "a part, with the hash of the whole", fmt.Sprint(string(part.Data), part.EOF, " ", part.Hash),
			"# Afalse "+e2e.HashOf("# A project\n"))
		const binary = "\x00\xff\r\n"
		l.Call("fs/write", at("README.md", e2e.Obj{"data": []byte(binary), "ifHash": part.Hash}))
		l.WantError(l.Request("fs/write", at("README.md", e2e.Obj{"data": []byte("late"), "ifHash": part.Hash})), -32803,
			protocol.KindConflict)
		l.WantError(l.Request("fs/write", at("README.md", e2e.Obj{"data": []byte("late"), "ifAbsent": true})), -32803,
			protocol.KindConflict)
		l.WantError(l.Request("fs/write", at("gone/file", e2e.Obj{"data": []byte("late"), "ifHash": part.Hash})), -32803,
			protocol.KindConflict)
		l.Do("[ ! -e gone ]")
		e2e.Equal(l, "the file", string(read("README.md", e2e.Obj{}).Data), binary)
		l.Call("fs/mkdir", at("new/dir", e2e.Obj{}))
		l.Call("fs/write", at("new/dir/file", e2e.Obj{"data": []byte{}, "ifAbsent": true}))
		e2e.Equal(l, "the status", l.Status("fix"), "changed "+l.Top+"README.md, created "+l.Top+"new/dir/file")

		l.Do("git add .; git commit -qm Edit")
		e2e.Equal(l, "at the base", string(read("README.md", e2e.Obj{"base": true}).Data), "# A project\n")
		e2e.Equal(l, "a part of that", string(read("README.md", e2e.Obj{"base": true, "offset": 4, "length": 4}).Data), "proj")
		for _, name := range []string{"new/dir/file", "src", "../../etc/passwd"} {
			l.WantError(l.Request("fs/read", at(name, e2e.Obj{"base": true})), -32803, protocol.KindNotFound)
		}
	})
}

func TestADirectoryThatCannotBeReadForAWhileLosesNoFile(t *testing.T) {
	l := e2e.ParallelWorld(t, "native").Live("clone")
	l.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})
	l.Do("echo more >> src/main.go; chmod 644 src; mkdir first")
	seen := editsUntil(l.Editor, "first")
	l.Do("chmod 755 src; mkdir zz")
	e2e.Equal(t, "the edits", fmt.Sprint(slices.Compact(append(seen, editsUntil(l.Editor, "zz")...))), "[changed src/main.go]")
}

func TestAFileThatOnlyAListingSawIsDeleted(t *testing.T) {
	l := e2e.ParallelWorld(t, "native").Live("worktree")
	l.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})
	rig.WriteFile(t, l.Box.HostPath+"/README.md.tmp", "new")
	e2e.WantIn(t, l.Call("fs/list", e2e.Obj{"sandbox": "fix", "path": "."}), "README.md.tmp")
	rig.Must(t, os.Rename(l.Box.HostPath+"/README.md.tmp", l.Box.HostPath+"/README.md"))
	l.AwaitChange(protocol.Change{Path: "README.md.tmp", Kind: protocol.Deleted})
}
