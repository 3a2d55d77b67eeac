//go:build linux

package main

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func hashOf(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

// live is a sandbox named fix, with an editor, whose repository is at the path top in the workspace.
type live struct {
	*editor
	box protocol.Sandbox
	top string
}

func (w *world) live(checkout string) live {
	w.Helper()
	if checkout != "mountless" {
		return live{box: w.create("fix", checkout), editor: w.editor()}
	}
	return live{box: w.create("fix", checkout, "--repo", w.project), editor: w.editor(), top: filepath.Base(w.project) + "/"}
}

func (l live) do(script string) {
	l.Helper()
	l.sh("fix", "set -e; cd './"+l.top+"'; "+script)
}

var allCheckouts = []string{"shared", "worktree", "clone", "mountless"}

func inEachCheckout(t *testing.T, test func(live)) {
	t.Parallel()
	for _, backend := range []string{"native", "docker"} {
		for _, checkout := range allCheckouts {
			t.Run(backend+"/"+checkout, func(t *testing.T) {
				w := parallelWorld(t, backend)
				w.commit(".gitignore", "ignored/\n*.local.json\n")
				test(w.live(checkout))
			})
		}
	}
}

// editsUntil returns the changes that come before the making of a marker.
func (e *editor) editsUntil(marker string) (all []string) {
	e.Helper()
	for {
		done := false
		for _, change := range notified(e, protocol.WatchDidChange).Changes {
			if done = done || change.Path == marker; change.Path != marker {
				all = append(all, string(change.Kind)+" "+change.Path)
			}
		}
		if done {
			return all
		}
	}
}

func (e *editor) awaitSandbox(wanted func(protocol.Sandbox) bool) {
	e.Helper()
	for {
		if wanted(notified(e, protocol.SandboxDidChange).Sandbox) {
			return
		}
	}
}

func TestLiveEditsAreTheSameInEveryCheckout(t *testing.T) {
	inEachCheckout(t, func(l live) {
		l.call("watch/subscribe", obj{"sandbox": "fix"})
		l.do("mkdir -p ignored/deep; echo x > ignored/deep/file; rm README.md; ln -s /etc zz")
		equal(l, "the edits", fmt.Sprint(l.editsUntil(l.top+"zz")), "[deleted "+l.top+"README.md]")

		saved := decode[protocol.FileInfo](l, l.call("fs/write", obj{"sandbox": "fix", "path": l.top + "src/main.go", "data": []byte("saved")}))
		equal(l, "the hash of an editor's own save", saved.Hash, hashOf("saved"))
		equal(l, "its event", fmt.Sprint(notified(l.editor, protocol.WatchDidChange).Changes), fmt.Sprint([]protocol.Change{{Path: l.top + "src/main.go", Kind: protocol.Changed, Hash: saved.Hash}}))
		if l.box.HostPath != "" {
			rig.WriteFile(l, l.box.HostPath+"/src/host.go", "from the host")
			l.awaitChange(protocol.Change{Path: "src/host.go", Kind: protocol.Created})
		}

		l.do("git add -f ignored")
		l.awaitChange(protocol.Change{Path: l.top + "ignored/deep/file", Kind: protocol.Created})
		l.do("echo tracked > ignored/deep/file")
		l.awaitChange(protocol.Change{Path: l.top + "ignored/deep/file", Kind: protocol.Changed, Hash: hashOf("tracked\n")})

		l.ok("stop", "fix")
		l.ok("start", "fix")
		for l.box.HostPath == "" {
			if notified(l.editor, protocol.WatchDidChange).Resync {
				break
			}
		}
		l.do("mkdir later")
		l.awaitChange(protocol.Change{Path: l.top + "later", Kind: protocol.Created, IsDir: true})
	})
}

func TestACommitOrASwitchIsAnnouncedWithoutASubscription(t *testing.T) {
	inEachCheckout(t, func(l live) {
		for _, step := range []string{"git commit -q --allow-empty -m Inside", "git switch -qc other/branch", "git commit -q --allow-empty -m Again"} {
			l.do(step)
			want := l.sh("fix", "cd './"+l.top+"'; git rev-parse HEAD; git branch --show-current")
			l.awaitSandbox(func(s protocol.Sandbox) bool { return s.Head+"\n"+s.Branch == want })
		}
		if l.box.HostPath != "" {
			l.do("git switch -q -")
			head := l.in(l.box.HostPath).commit("host", "commit")
			l.awaitSandbox(func(s protocol.Sandbox) bool { return s.Head == head })
		}
	})
}

func TestASecondClientCatchesUpFromItsLastNumber(t *testing.T) {
	l := parallelWorld(t, "native").live("clone")
	start := decode[protocol.SubscribeResult](t, l.call("watch/subscribe", obj{"sandbox": "fix"})).Seq
	l.do("mkdir missed")
	missed := notified(l.editor, protocol.WatchDidChange)

	second := l.world.editor()
	second.call("watch/subscribe", obj{"sandbox": "fix", "since": start})
	equal(t, "the replay", fmt.Sprint(notified(second, protocol.WatchDidChange)), fmt.Sprint(missed))

	l.killHost()
	third := l.world.editor()
	third.call("watch/subscribe", obj{"sandbox": "fix", "since": missed.Seq})
	equal(t, "a resync from a new host", notified(third, protocol.WatchDidChange).Resync, true)
}

func TestSavesByRenameUnderALinkedRoot(t *testing.T) {
	w := parallelWorld(t, "native")
	w.commit("a.go", "package a")
	rig.Must(t, os.Symlink(w.project, w.home+"/link"))
	l := w.in(w.home + "/link").live("shared")
	l.call("watch/subscribe", obj{"sandbox": "fix"})
	for i := range 3 {
		l.do(fmt.Sprintf("printf %d > a.go.tmp; mv a.go.tmp a.go", i))
		want := []protocol.Change{{Path: "a.go", Kind: protocol.Changed, Hash: hashOf(fmt.Sprint(i))}}
		equal(t, "the changes", fmt.Sprint(notified(l.editor, protocol.WatchDidChange).Changes), fmt.Sprint(want))
	}
	l.do("mkdir end")
	equal(t, "other changes", len(l.editsUntil("end")), 0)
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
	w := parallelWorld(t, "native")
	w.commit(".gitignore", "ignored/")
	for i := range 20_000 {
		rig.Must(t, os.MkdirAll(w.file(fmt.Sprintf("ignored/%d/%d", i/100, i)), 0o755))
	}
	l := w.live("shared")
	w.create("other", "shared")
	pid := w.host().Pid
	instances, idle := inotifyUse(pid)
	for range 50 {
		l.call("watch/subscribe", obj{"sandbox": "fix"})
		l.call("watch/unsubscribe", obj{"sandbox": "fix"})
	}
	rig.Eventually(t, "the watchers are closed", func() bool {
		i, n := inotifyUse(pid)
		return i == instances && n == idle
	})
	l.call("watch/subscribe", obj{"sandbox": "fix"})
	w.editor().call("watch/subscribe", obj{"sandbox": "other"})
	if i, n := inotifyUse(pid); i != instances+1 || n > idle+10 || idle > 20 {
		t.Errorf("%d watchers with %d watches, and %d with %d before", i, n, instances, idle)
	}
}

func TestAtTheWatchLimitBerthSaysSoAndPolls(t *testing.T) {
	w := parallelWorld(t, "native")
	for i := range 100 {
		rig.Must(t, os.Mkdir(w.file(fmt.Sprint("dir", i)), 0o755))
	}
	w.create("fix", "shared")
	w.ok("stop", "fix")
	w.ok("host", "stop")
	// The limit is that of a user namespace of the host's own.
	limited := *w
	limited.berth = w.home + "/limited"
	rig.WriteFile(t, limited.berth, "#!/bin/sh\nexec unshare -Ur sh -c 'echo 50 > /proc/sys/user/max_inotify_watches; exec \"$@\"' sh '"+w.berth+"' \"$@\"\n")
	rig.Must(t, os.Chmod(limited.berth, 0o755))
	e := limited.editor("--standalone")
	e.call("watch/subscribe", obj{"sandbox": "fix"})
	wantIn(t, notified(e, protocol.ShowMessage).Message, "limit", "polls", "max_user_watches")
	for _, content := range []string{"1", "2"} {
		rig.WriteFile(t, w.file("dir99/file"), content)
		for last := ""; last != hashOf(content); {
			last = notified(e, protocol.WatchDidChange).Changes[0].Hash
		}
	}
	e.quit()
}

func TestWatchPrintsEditsCommitsOverlapsAndAlerts(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "worktree")
	cmd := w.command("watch", "fix")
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
	w.sh("fix", "echo agent >> README.md")
	await(" changed README.md")
	rig.WriteFile(t, w.file("README.md"), "mine")
	await("overlap README.md (changed in fix, your own tree)")
	await(w.sh("fix", "git commit -qam Edit; git rev-parse --short=12 HEAD") + " berth/fix")
	w.sh("fix", "touch .envrc")
	await("warning: .envrc: ")
}

func TestAnEditorReadsAndSavesAnyFileSafely(t *testing.T) {
	inEachCheckout(t, func(l live) {
		at := func(name string, more obj) obj {
			more["sandbox"], more["path"] = "fix", l.top+name
			return more
		}
		read := func(name string, more obj) protocol.ReadResult {
			return decode[protocol.ReadResult](l, l.call("fs/read", at(name, more)))
		}
		part := read("README.md", obj{"length": 3})
		equal(l, "a part, with the hash of the whole", fmt.Sprint(string(part.Data), part.EOF, " ", part.Hash), "# Afalse "+hashOf("# A project\n"))
		const binary = "\x00\xff\r\n"
		l.call("fs/write", at("README.md", obj{"data": []byte(binary), "ifHash": part.Hash}))
		l.wantError(l.request("fs/write", at("README.md", obj{"data": []byte("late"), "ifHash": part.Hash})), -32803, protocol.KindConflict)
		l.wantError(l.request("fs/write", at("README.md", obj{"data": []byte("late"), "ifAbsent": true})), -32803, protocol.KindConflict)
		l.wantError(l.request("fs/write", at("gone/file", obj{"data": []byte("late"), "ifHash": part.Hash})), -32803, protocol.KindConflict)
		l.do("[ ! -e gone ]")
		equal(l, "the file", string(read("README.md", obj{}).Data), binary)
		l.call("fs/mkdir", at("new/dir", obj{}))
		l.call("fs/write", at("new/dir/file", obj{"data": []byte{}, "ifAbsent": true}))
		equal(l, "the status", l.status("fix"), "changed "+l.top+"README.md, created "+l.top+"new/dir/file")

		l.do("git add .; git commit -qm Edit")
		equal(l, "at the base", string(read("README.md", obj{"base": true}).Data), "# A project\n")
		equal(l, "a part of that", string(read("README.md", obj{"base": true, "offset": 4, "length": 4}).Data), "proj")
		for _, name := range []string{"new/dir/file", "src", "../../etc/passwd"} {
			l.wantError(l.request("fs/read", at(name, obj{"base": true})), -32803, protocol.KindNotFound)
		}
	})
}

func TestADirectoryThatCannotBeReadForAWhileLosesNoFile(t *testing.T) {
	l := parallelWorld(t, "native").live("clone")
	l.call("watch/subscribe", obj{"sandbox": "fix"})
	l.do("echo more >> src/main.go; chmod 644 src; mkdir first")
	seen := l.editsUntil("first")
	l.do("chmod 755 src; mkdir zz")
	equal(t, "the edits", fmt.Sprint(slices.Compact(append(seen, l.editsUntil("zz")...))), "[changed src/main.go]")
}

func TestAFileThatOnlyAListingSawIsDeleted(t *testing.T) {
	l := parallelWorld(t, "native").live("worktree")
	l.call("watch/subscribe", obj{"sandbox": "fix"})
	rig.WriteFile(t, l.box.HostPath+"/README.md.tmp", "new")
	wantIn(t, l.call("fs/list", obj{"sandbox": "fix", "path": "."}), "README.md.tmp")
	rig.Must(t, os.Rename(l.box.HostPath+"/README.md.tmp", l.box.HostPath+"/README.md"))
	l.awaitChange(protocol.Change{Path: "README.md.tmp", Kind: protocol.Deleted})
}
