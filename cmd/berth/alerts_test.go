//go:build linux

package main

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func (w *world) alerts(args ...string) string {
	w.Helper()
	var paths []string
	for _, alert := range decode[struct{ Alerts []protocol.Alert }](w, w.ok(append(args, "--json")...)).Alerts {
		paths = append(paths, alert.Path)
	}
	return strings.Join(paths, ", ")
}

func (e *editor) awaitAlert(path string) {
	e.Helper()
	for {
		if alert := notified(e, protocol.WatchDidAlert); alert.Path == path && alert.Sandbox == "fix" && alert.Reason != "" {
			return
		}
	}
}

func TestFilesThatTheHostWouldRunArePointedOut(t *testing.T) {
	inEachCheckout(t, func(l live) {
		equal(l, "at first", l.alerts("status", "fix"), "")
		var paths []string
		for _, name := range []string{".berth/config.toml", ".claude/settings.local.json", ".vscode/tasks.json"} {
			l.do("mkdir $(dirname " + name + "); echo 'mounts = [\"~/documents\"]' > " + name)
			l.awaitAlert(l.top + name)
			paths = append(paths, l.top+name)
		}
		l.call("watch/subscribe", obj{"sandbox": "fix"})
		l.do("mkdir -p src/deep; touch src/deep/.envrc")
		l.awaitAlert(l.top + "src/deep/.envrc")
		want := strings.Join(append(paths, l.top+"src/deep/.envrc"), ", ")

		l.do("git add .; git commit -qm Settings")
		equal(l, "by status", l.alerts("status", "fix"), want)
		wantIn(l, l.run("status", "fix").stderr, ".vscode/tasks.json: an editor may run")
		equal(l, "by apply", l.alerts("apply", "fix"), want)
		if l.box.Checkout == protocol.CheckoutShared {
			return
		}
		l.git("clean", "-fdq")
		l.wantError(l.request("changes/merge", obj{"sandbox": "fix", "unattended": true}), -32803, protocol.KindRisky)
		equal(l, "an unattended merge landed", rig.Exists(l.file(".vscode")), false)
		wantIn(l, l.run("merge", "fix").stderr, paths...)
		equal(l, "after the merge", l.alerts("status", "fix"), l.top+".claude/settings.local.json")
	})
}

func TestARunDoesNotMergeWhatTheHostWouldRun(t *testing.T) {
	w := scriptedWorld(t)
	run := w.agentRun("--merge", "-p", commits(".envrc"))
	run.want(protocol.RunFailed, "not merged", ".envrc")
	equal(t, "it landed", rig.Exists(w.file(".envrc")), false)
	equal(t, "merged by the user", w.alerts("merge", run.ID), ".envrc")
}

func TestTheUsersOwnSettingsRaiseNoAlertUntilTheyChange(t *testing.T) {
	w := parallelWorld(t, "native")
	w.commit(".vscode/settings.json", "{}")
	w.commit("tools/hooks/pre-commit", "true")
	w.commit(".gitignore", ".envrc")
	w.git("config", "core.hooksPath", "tools/hooks")
	rig.WriteFile(t, w.file(".envrc"), "export A=1")
	for _, name := range []string{"clone", "worktree", "shared"} {
		w.create(name, name, "--copy", ".envrc")
		equal(t, "at first in "+name, w.alerts("status", name), "")
		w.sh(name, `touch .vscode/settings.json; echo more >> .envrc; touch -d 2001-01-01 .envrc
			git update-index --assume-unchanged tools/hooks/pre-commit; echo more >> tools/hooks/pre-commit`)
		equal(t, "later in "+name, w.alerts("status", name), ".envrc, tools/hooks/pre-commit")
	}
}

func TestNestedRepositoriesAndUnguardedHooksRaiseAlerts(t *testing.T) {
	w := parallelWorld(t, "native")
	w.configure("git_guard = false")
	l := w.live("shared")
	for script, path := range map[string]string{
		"git init -q vendor": "vendor/.git", "git config my.key value": ".git/config", "touch .git/hooks/post-checkout": ".git/hooks/post-checkout",
	} {
		l.do(script)
		l.awaitAlert(path)
	}
	l.do("git init -q src")
	equal(t, "by status", w.alerts("status", "fix"), ".git/config, .git/hooks/post-checkout, src/.git, vendor/.git")
}

func TestARiskIsFollowedThroughLinksMovesAndNestedRepositories(t *testing.T) {
	w := parallelWorld(t, "native")
	w.commit("scripts/env.sh", "")
	w.commit("config/zed/tasks.json", "{}")
	w.commit("template/tasks.json", "{}")
	w.commit("tools/pre-commit", "")
	w.commit(".gitignore", ".vscode\nnested\n")
	w.must(w.program("sh", "-ec", "ln -s scripts/env.sh .envrc; ln -s config/zed .zed; git add .; git commit -qm Links; git init -q nested"))
	l := w.live("worktree")
	l.do("echo more >> .zed/tasks.json")
	l.awaitAlert("config/zed/tasks.json")
	l.do("echo more >> .envrc; git commit -qam Edit")
	l.awaitAlert("scripts/env.sh")
	l.wantError(l.request("changes/merge", obj{"sandbox": "fix", "unattended": true}), -32803, protocol.KindRisky)
	w.git("config", "core.hooksPath", "tools")
	l.do("mv template .vscode; echo more >> tools/pre-commit")
	equal(t, "by status", w.alerts("status", "fix"), ".vscode/tasks.json, config/zed/tasks.json, scripts/env.sh, tools/pre-commit")

	w.ok("rm", "--force", "fix")
	l = w.live("shared")
	w.git("-C", "nested", "commit", "-q", "--allow-empty", "-m", "Mine")
	equal(t, "after the user's own commit", w.alerts("status", "fix"), "")
	l.do("touch nested/.git/hooks/post-checkout")
	l.awaitAlert("nested/.git")
	equal(t, "after a hook", w.alerts("status", "fix"), "nested/.git")

	l.do("mkdir -p .claude/skills; cd .claude/skills; touch $(seq 500); sleep 0.3; touch ../../.nvim.lua")
	l.awaitAlert(".nvim.lua")
}

func (w *world) overlaps(name string) string {
	w.Helper()
	var all []string
	for _, s := range w.list() {
		for _, overlap := range s.Overlaps {
			if s.Name == name {
				all = append(all, describeOverlap(overlap))
			}
		}
	}
	return strings.Join(all, "; ")
}

func TestTwoSandboxesThatChangeOneFileOverlap(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.create("a", "worktree")
		w.create("b", "clone")
		w.create("c", "mountless", "--repo", w.project)
		e := w.editor()
		w.sh("a", "echo a >> README.md; git commit -qam A; echo a > only-a")
		w.sh("b", "git mv README.md moved.md")
		equal(w, "the notification", describeOverlap(notified(e, protocol.WatchDidOverlap)), "README.md (changed in a, b)")
		w.sh("c", "cd */; echo c >> README.md")
		equal(w, "with a third", describeOverlap(notified(e, protocol.WatchDidOverlap)), "README.md (changed in a, b, c)")
		wantIn(w, w.ok("status", "a"), "overlap README.md (changed in a, b, c)")
		wantIn(w, w.ok("ls"), "OVERLAP", "README.md")
		e.quit()

		w.ok("rm", "--force", "c")
		w.ok("stop", "a")
		w.ok("stop", "b")
		w.ok("host", "stop")
		equal(w, "stopped, for a new host", w.overlaps("b"), "README.md (changed in a, b)")
		equal(w, "the state", w.inspect("b").State, protocol.StateStopped)
		w.sh("b", "git reset -q --hard")
		rig.Eventually(w, "the overlap has gone", func() bool { return !strings.Contains(w.ok("ls"), "OVERLAP") })
	})
}

func TestOverlapWithTheUsersOwnTree(t *testing.T) {
	w := parallelWorld(t, "native")
	w.commit(".gitattributes", "*.bat eol=crlf")
	w.commit("run.bat", "one\r\n")
	w.create("fix", "worktree")
	w.sh("fix", `for f in README.md src/main.go run.bat new; do printf "agent\r\n" >> $f; done; ln -s new link`)
	wantOverlaps := func(when, want string) {
		t.Helper()
		w.ok("status", "fix")
		equal(t, when, strings.ReplaceAll(w.overlaps("fix"), " (changed in fix, your own tree)", ""), want)
	}
	wantOverlaps("at first", "")
	w.ok("apply", "fix")
	wantOverlaps("after apply", "")
	w.sh("fix", "echo again >> README.md")
	wantOverlaps("after more work", "")
	for _, name := range argv("dirty dirtier") {
		w.create(name, "clone", "--include-dirty")
	}
	w.ok("status", "dirty")
	equal(t, "between two that brought the same changes", w.overlaps("dirty"), "README.md (changed in dirtier, dirty, fix)")
	w.ok("rm", "--force", "dirty", "dirtier")
	w.git("stash", "-qu")
	w.commit("README.md", "mine")
	rig.WriteFile(t, w.file("new"), "mine")
	rig.Must(t, os.Remove(w.file("src/main.go")))
	wantOverlaps("after the user's edits", "README.md; new; src/main.go")

	w.ok("rm", "--force", "fix")
	w.create("one", "shared")
	w.create("two", "shared")
	w.ok("status", "one")
	equal(t, "between sandboxes that share it", w.overlaps("two"), "")
	w.commit("README.md", "mine again")
	equal(t, "what the shared one has changed already", strings.Contains(w.status("one"), "README.md"), true)
	w.create("fix", "worktree")
	w.sh("fix", "echo agent >> README.md")
	wantOverlaps("over a commit that is in its base", "")
	e := w.editor()
	// A recount that is still due would find the edit by chance, and nothing shows that none is.
	time.Sleep(2 * time.Second)
	w.sh("one", "echo shared >> README.md")
	wantIn(t, describeOverlap(notified(e, protocol.WatchDidOverlap)), "README.md (changed in fix, one")
}
