//go:build linux

package protocol_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func alerts(w *e2e.World, args ...string) string {
	w.Helper()
	var paths []string
	for _, alert := range e2e.Decode[struct{ Alerts []protocol.Alert }](w, w.OK(append(args, "--json")...)).Alerts {
		paths = append(paths, alert.Path)
	}
	return strings.Join(paths, ", ")
}

func awaitAlert(e *e2e.Editor, path string) {
	e.Helper()
	for {
		if alert := e2e.Notified(e, protocol.WatchDidAlert); alert.Path == path && alert.Sandbox == "fix" && alert.Reason != "" {
			return
		}
	}
}

func TestFilesThatTheHostWouldRunArePointedOut(t *testing.T) {
	inEachCheckout(t, func(l e2e.Live) {
		e2e.Equal(l, "at first", alerts(l.World, "status", "fix"), "")
		var paths []string
		for _, name := range []string{".berth/config.toml", ".claude/settings.local.json", ".vscode/tasks.json"} {
			l.Do("mkdir $(dirname " + name + "); echo 'mounts = [\"~/documents\"]' > " + name)
			awaitAlert(l.Editor, l.Top+name)
			paths = append(paths, l.Top+name)
		}
		l.Call("watch/subscribe", e2e.Obj{"sandbox": "fix"})
		l.Do("mkdir -p src/deep; touch src/deep/.envrc")
		awaitAlert(l.Editor, l.Top+"src/deep/.envrc")
		want := strings.Join(append(paths, l.Top+"src/deep/.envrc"), ", ")

		l.Do("git add .; git commit -qm Settings")
		e2e.Equal(l, "by status", alerts(l.World, "status", "fix"), want)
		e2e.WantIn(l, l.Run("status", "fix").Stderr, ".vscode/tasks.json: an editor may run")
		e2e.Equal(l, "by apply", alerts(l.World, "apply", "fix", "--accept-alerts"), want)
		if l.Box.Checkout == protocol.CheckoutShared {
			return
		}
		l.Git("clean", "-fdq")
		l.WantError(l.Request("changes/merge", e2e.Obj{"sandbox": "fix", "unattended": true}), -32803, protocol.KindRisky)
		e2e.Equal(l, "an unattended merge landed", rig.Exists(l.File(".vscode")), false)
		e2e.WantIn(l, l.Run("merge", "fix", "--accept-alerts").Stderr, paths...)
		e2e.Equal(l, "after the merge", alerts(l.World, "status", "fix"), l.Top+".claude/settings.local.json")
	})
}

func TestARunDoesNotMergeWhatTheHostWouldRun(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	run := w.AgentRun("--merge", "-p", e2e.Commits(".envrc"))
	run.Want(protocol.RunFailed, "not merged", ".envrc")
	e2e.Equal(t, "it landed", rig.Exists(w.File(".envrc")), false)
	e2e.Equal(t, "merged by the user", alerts(w, "merge", run.ID, "--accept-alerts"), ".envrc")
}

func TestTheUsersOwnSettingsRaiseNoAlertUntilTheyChange(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit(".vscode/settings.json", "{}")
	w.Commit("tools/hooks/pre-commit", "true")
	w.Commit(".gitignore", ".envrc")
	w.Git("config", "core.hooksPath", "tools/hooks")
	rig.WriteFile(t, w.File(".envrc"), "export A=1")
	for _, name := range []string{"clone", "worktree", "shared"} {
		w.Create(name, name, "--copy", ".envrc")
		e2e.Equal(t, "at first in "+name, alerts(w, "status", name), "")
		w.Sh(name, `touch .vscode/settings.json; echo more >> .envrc; touch -d 2001-01-01 .envrc
			git update-index --assume-unchanged tools/hooks/pre-commit; echo more >> tools/hooks/pre-commit`)
		e2e.Equal(t, "later in "+name, alerts(w, "status", name), ".envrc, tools/hooks/pre-commit")
	}
}

func TestAScriptThatAHookInGitsConfigRunsRaisesAnAlert(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit("tools/lint.sh", "true")
	w.Git("config", "hook.Lint.command", "cd tools && sh lint.sh --staged")
	l := w.Live("worktree")
	l.Do("echo more | tee -a tools/lint.sh tools/other.sh; mkdir bin; echo new > bin/check")
	awaitAlert(l.Editor, "tools/lint.sh")
	w.Git("config", "hook.check.command", "bin/check")
	e2e.Equal(t, "by status", alerts(w, "status", "fix"), "bin/check, tools/lint.sh")
}

func TestNestedRepositoriesAndUnguardedHooksRaiseAlerts(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Configure("git_guard = false")
	l := w.Live("shared")
	for script, path := range map[string]string{
		"git init -q vendor": "vendor/.git", "git config my.key value": ".git/config",
		"touch .git/hooks/post-checkout": ".git/hooks/post-checkout",
	} {
		l.Do(script)
		awaitAlert(l.Editor, path)
	}
	l.Do("git init -q src")
	e2e.Equal(t, "by status", alerts(w, "status", "fix"), ".git/config, .git/hooks/post-checkout, src/.git, vendor/.git")
}

func TestARiskIsFollowedThroughLinksMovesAndNestedRepositories(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit("scripts/env.sh", "")
	w.Commit("config/zed/tasks.json", "{}")
	w.Commit("template/tasks.json", "{}")
	w.Commit("tools/pre-commit", "")
	w.Commit(".gitignore", ".vscode\nnested\n")
	w.Must(w.Program("sh", "-ec",
		"ln -s scripts/env.sh .envrc; ln -s config/zed .zed; git add .; git commit -qm Links; git init -q nested"))
	l := w.Live("worktree")
	l.Do("echo more >> .zed/tasks.json")
	awaitAlert(l.Editor, "config/zed/tasks.json")
	l.Do("echo more >> .envrc; git commit -qam Edit")
	awaitAlert(l.Editor, "scripts/env.sh")
	l.WantError(l.Request("changes/merge", e2e.Obj{"sandbox": "fix", "unattended": true}), -32803, protocol.KindRisky)
	w.Git("config", "core.hooksPath", "tools")
	l.Do("mv template .vscode; echo more >> tools/pre-commit")
	e2e.Equal(t, "by status", alerts(w, "status", "fix"), ".vscode/tasks.json, config/zed/tasks.json, scripts/env.sh, tools/pre-commit")

	w.OK("rm", "--force", "fix")
	l = w.Live("shared")
	w.Git("-C", "nested", "commit", "-q", "--allow-empty", "-m", "Mine")
	e2e.Equal(t, "after the user's own commit", alerts(w, "status", "fix"), "")
	l.Do("touch nested/.git/hooks/post-checkout")
	awaitAlert(l.Editor, "nested/.git")
	e2e.Equal(t, "after a hook", alerts(w, "status", "fix"), "nested/.git")

	l.Do("mkdir -p .claude/skills; cd .claude/skills; touch $(seq 500); sleep 0.3; touch ../../.nvim.lua")
	awaitAlert(l.Editor, ".nvim.lua")
}

func overlaps(w *e2e.World, name string) string {
	w.Helper()
	var all []string
	for _, s := range w.List() {
		for _, overlap := range s.Overlaps {
			if s.Name == name {
				all = append(all, describeOverlap(overlap))
			}
		}
	}
	return strings.Join(all, "; ")
}

func TestTwoSandboxesThatChangeOneFileOverlap(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Create("a", "worktree")
		w.Create("b", "clone")
		w.Create("c", "mountless", "--repo", w.Project)
		e := w.Editor()
		w.Sh("a", "echo a >> README.md; git commit -qam A; echo a > only-a")
		w.Sh("b", "git mv README.md moved.md")
		e2e.Equal(w, "the notification", describeOverlap(e2e.Notified(e, protocol.WatchDidOverlap)), "README.md (changed in a, b)")
		w.Sh("c", "cd */; echo c >> README.md")
		e2e.Equal(w, "with a third", describeOverlap(e2e.Notified(e, protocol.WatchDidOverlap)), "README.md (changed in a, b, c)")
		e2e.WantIn(w, w.OK("status", "a"), "overlap README.md (changed in a, b, c)")
		e2e.WantIn(w, w.OK("ls"), "OVERLAP", "README.md")
		e.Quit()

		w.OK("rm", "--force", "c")
		w.OK("stop", "a")
		w.OK("stop", "b")
		w.OK("host", "stop")
		e2e.Equal(w, "stopped, for a new host", overlaps(w, "b"), "README.md (changed in a, b)")
		e2e.Equal(w, "the state", w.Inspect("b").State, protocol.StateStopped)
		w.Sh("b", "git reset -q --hard")
		rig.Eventually(w, "the overlap has gone", func() bool { return !strings.Contains(w.OK("ls"), "OVERLAP") })
	})
}

func TestStatusFindsANewOverlapAmongManySandboxes(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	for i := range 10 {
		w.Create(fmt.Sprint("box", i), "worktree")
	}
	w.Create("clone", "clone")
	w.Sh("box0", "echo a >> README.md; echo a >> src/main.go; echo a > new; echo a > alone")
	e2e.Equal(t, "an overlap at first", strings.Contains(w.OK("status", "box0"), "overlap"), false)
	for _, step := range [][3]string{
		{"box9", "echo b >> README.md; touch -d 2001-01-01 README.md", "README.md (changed in box0, box9)"},
		{"box8", "git rm -q src/main.go; git commit -qm B", "src/main.go (changed in box0, box8)"},
		{"box7", "echo b > new", "new (changed in box0, box7)"},
		{"clone", "echo c > new", "new (changed in box0, box7, clone)"},
	} {
		w.Sh(step[0], step[1])
		e2e.WantIn(t, w.OK("status", "box0"), "overlap "+step[2])
	}
	w.Sh("box9", "git checkout README.md")
	rig.Eventually(t, "the overlap has gone", func() bool { return !strings.Contains(w.OK("status", "box0"), "overlap README.md") })
}

func TestOverlapWithTheUsersOwnTree(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit(".gitattributes", "*.bat eol=crlf")
	w.Commit("run.bat", "one\r\n")
	w.Create("fix", "worktree")
	w.Sh("fix", `for f in README.md src/main.go run.bat new; do printf "agent\r\n" >> $f; done; ln -s new link`)
	wantOverlaps := func(when, want string) {
		t.Helper()
		w.OK("status", "fix")
		e2e.Equal(t, when, strings.ReplaceAll(overlaps(w, "fix"), " (changed in fix, your own tree)", ""), want)
	}
	wantOverlaps("at first", "")
	w.OK("apply", "fix")
	wantOverlaps("after apply", "")
	w.Sh("fix", "echo again >> README.md")
	wantOverlaps("after more work", "")
	for _, name := range e2e.Argv("dirty dirtier") {
		w.Create(name, "clone", "--include-dirty")
	}
	w.OK("status", "dirty")
	e2e.Equal(t, "between two that brought the same changes", overlaps(w, "dirty"), "README.md (changed in dirtier, dirty, fix)")
	w.OK("rm", "--force", "dirty", "dirtier")
	w.Git("stash", "-qu")
	w.Commit("README.md", "mine")
	rig.WriteFile(t, w.File("new"), "mine")
	rig.Must(t, os.Remove(w.File("src/main.go")))
	wantOverlaps("after the user's edits", "README.md; new; src/main.go")

	w.OK("rm", "--force", "fix")
	w.Create("one", "shared")
	w.Create("two", "shared")
	w.OK("status", "one")
	e2e.Equal(t, "between sandboxes that share it", overlaps(w, "two"), "")
	w.Commit("README.md", "mine again")
	e2e.Equal(t, "what the shared one has changed already", strings.Contains(w.Status("one"), "README.md"), true)
	w.Create("fix", "worktree")
	w.Sh("fix", "echo agent >> README.md")
	wantOverlaps("over a commit that is in its base", "")
	e := w.Editor()
	// A recount that is still due would find the edit by chance, and nothing shows that none is.
	time.Sleep(2 * time.Second)
	w.Sh("one", "echo shared >> README.md")
	e2e.WantIn(t, describeOverlap(e2e.Notified(e, protocol.WatchDidOverlap)), "README.md (changed in fix, one")
}

func describeOverlap(overlap protocol.Overlap) string {
	places := slices.Clone(overlap.Sandboxes)
	if overlap.UserTree {
		places = append(places, "your own tree")
	}
	return overlap.Path + " (changed in " + strings.Join(places, ", ") + ")"
}
