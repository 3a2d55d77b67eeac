//go:build linux

package upgrade_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/cmd/berth/e2e"
)

// guestIn tells the guests of two versions apart. It fails unless the sandbox still has its file in /tmp.
func guestIn(w *e2e.World, sandbox string) string {
	w.Helper()
	sum, _, _ := strings.Cut(w.Sh(sandbox, "test -f /tmp/note && sha256sum "+guest.Path), " ")
	return sum
}

func TestTheSandboxesOfTheReleaseGetThePresentGuest(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		release := w.In(w.Project)
		release.Berth = rig.ReleasedBerth(w)
		old, present := e2e.HashOf(rig.ReadFile(w, release.Berth)), e2e.HashOf(rig.ReadFile(w, rig.Guest(w)))
		for _, name := range []string{"busy", "idle", "stopped"} {
			release.Create(name, "worktree")
			release.Sh(name, "touch /tmp/note; "+e2e.Commits("in-"+name))
		}
		release.OK("exec", "busy", "--detach", "--", "sleep", "1000")
		release.AwaitSleepers("busy", "1000", 1)
		release.OK("stop", "stopped")
		release.OK("host", "stop")

		before := instances(w)
		wantNoDrift(w)
		e2e.Equal(w, "the guest of the stopped sandbox", guestIn(w, "stopped"), present)
		e2e.Equal(w, "the guest of the idle sandbox", guestIn(w, "idle"), present)

		w.OK("prune")
		e2e.Equal(w, "the guest of the busy sandbox", guestIn(w, "busy"), old)
		e2e.Equal(w, "its changes", w.Status("busy"), "created in-busy")
		w.Fails(1, e2e.Argv("merge busy --rm"), "too old", "`berth stop busy`", "installs the present guest")
		e2e.Equal(w, "its processes", w.Sleepers("busy", "1000"), 1)
		w.OK("stop", "busy")
		e2e.Equal(w, "its guest after a stop", guestIn(w, "busy"), present)

		w.OK("stop", "idle")
		w.OK("prune")
		w.OK("host", "stop")
		e2e.Equal(w, "the guest once the old one is pruned", guestIn(w, "idle"), present)
		wantSameInstances(w, before)
		w.OK("merge", "busy", "--rm")
		e2e.Equal(w, "the merged file", w.Read("in-busy"), "in-busy\n")
	})
}

func TestTheSandboxesOfTheReleaseStopSharingTheirPackageCache(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		release := w.In(w.Project)
		release.Berth = rig.ReleasedBerth(w)
		for _, name := range []string{"running", "stopped"} {
			release.Create(name, "worktree", "--cache")
			release.Sh(name, "echo "+name+" > /tmp/note")
		}
		release.OK("stop", "stopped")
		release.OK("host", "stop")

		w.Sh("running", "touch /var/cache/berth/spoilt")
		e2e.Equal(w, "what the other has", w.Sh("stopped", "cat /tmp/note; ls /var/cache/berth; echo $GOCACHE"), "stopped\n/var/cache/berth/go-build")
		w.OK("stop", "running")
		w.OK("start", "running")
		pruned, _ := w.Prune()
		e2e.WantIn(w, pruned, "cache-")
	})
}

func TestASharedSandboxOfTheReleaseStopsOnceItLosesTheGitGuard(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	release := w.In(w.Project)
	release.Berth = rig.ReleasedBerth(w)
	release.Create("busy", "shared")
	release.OK("exec", "busy", "--detach", "--", "sleep", "1000")
	release.AwaitSleepers("busy", "1000", 1)
	release.OK("host", "stop")
	e2e.Equal(t, "its processes after the upgrade", w.Sleepers("busy", "1000"), 1)
	w.Git("config", "user.name", "Other")
	got := w.Run("exec", "busy", "--", "sh", "-c", "echo >> .git/config")
	e2e.WantIn(t, got.Stderr, "had been stopped", "Read-only")
}

func TestTheSandboxesOfTheReleaseGetCheckpointsAndLoseNothing(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		release := w.In(w.Project)
		release.Berth = rig.ReleasedBerth(w)
		w.Commit(".gitignore", "dev.db\n")
		w.Script("git switch -qc other; " + e2e.Commits("other") + "git switch -q main")
		const work = "echo work | tee loose dev.db ~/note >> README.md; "
		const state = "cat loose dev.db ~/note README.md; git fsck --no-dangling; git log -1 --format=%s other"
		const want = "work work work # A project work other"
		for name, checkout := range map[string]string{"worktree": "worktree", "clone": "clone", "removed": "worktree", "shared": "shared"} {
			release.Create(name, checkout)
		}
		for _, name := range e2e.Argv("worktree clone removed shared") {
			release.Sh(name, work+"touch /tmp/note")
		}
		place := release.OK("path", "worktree")
		release.OK("rm", "removed")
		release.OK("host", "stop")
		w.ExpireSoon()
		e2e.Equal(w, "the place of an existing worktree", w.Sh("worktree", "pwd")+" "+w.OK("path", "worktree"), place+" "+place)

		w.WantPruned("", "", "removed")
		for _, name := range e2e.Argv("worktree clone shared") {
			w.OK("start", name)
			id := w.Checkpoint(name)
			w.Sh(name, "git reset -q --hard; git clean -fdxq; rm -r ~/note src")
			w.Rewind(name, id)
			e2e.Equal(w, "a fork of "+name, e2e.OneLine(w.Sh(w.OK("fork", name, "fork"), state+"; cat src/main.go")), want+" package main")
			w.OK("rm", "--force", "fork")
		}
		w.OK("restore", "removed")
		for _, name := range e2e.Argv("worktree clone removed") {
			w.Expire(name)
		}
		e2e.Equal(w, "berth's refs", w.Git("for-each-ref", "refs/berth"), "")
		w.Script("git branch -qD other; git reflog expire --expire=now --all; git gc -q --prune=now")
		for _, name := range e2e.Argv("worktree clone removed") {
			e2e.Equal(w, "after the expiry of "+name, e2e.OneLine(w.Sh(w.OK("restore", name), state)), want)
		}
		w.Sh("worktree", "test -e /tmp/note")
	})
}

func TestARunOfTheReleaseCanBeRestoredAfterItsMerge(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Configure("agent = 'sh'\n[agents.sh]\ncommand = ['sh']\n")
	w.OK("host", "stop")
	release := w.In(w.Project)
	release.Berth = rig.ReleasedBerth(w)
	run := release.AgentRun("-p", e2e.Commits("work")+"mkdir ~/.claude; echo talk > ~/.claude/talk")
	release.OK("host", "stop")
	w.OK("merge", run.ID)
	e2e.Equal(t, "the conversation", w.Sh(w.OK("restore", run.ID), "cat ~/.claude/talk"), "talk")
}

func TestTheSandboxesOfTheReleaseKeepOnlyTheLoginsThatWereMadeInThem(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	release := w.In(w.Project)
	release.Berth = rig.ReleasedBerth(w)
	release.ImportLogin(".codex/auth.json", `{"OPENAI_API_KEY": "dummy-imported"}`)
	release.ImportLogin(e2e.ClaudeLogin, e2e.Token("dummy-imported"))
	const show = "grep -rho 'dummy-[a-z]*' ~ | sort"
	release.Create("running", "mountless")
	release.Create("stopped", "mountless")
	release.Create("hooked", "mountless", "--setup", show+" > /tmp/seen")
	e2e.Equal(t, "in the release", release.Sh("hooked", "cat /tmp/seen"), "dummy-imported\ndummy-imported")
	// The profile gets this login without the server's name.
	release.WriteInHome("stopped", ".pi/agent/auth.json",
		`{"github-copilot": {"type": "oauth", "refresh": "the-refresh-token", "enterpriseUrl": "corp.example"}}`)
	release.OK("stop", "stopped")
	release.OK("exec", "running", "--detach", "--", "sleep", "1000")
	release.OK("host", "stop")
	// No host hears of these logins.
	homes, err := filepath.Glob(w.State("native/*/volumes/home"))
	rig.Must(t, err)
	e2e.Equal(t, "homes", len(homes), 3)
	for _, home := range homes {
		rig.WriteFile(t, filepath.Join(home, e2e.ClaudeLogin), e2e.Token("dummy-own"))
	}

	w.OK("recreate", "hooked")
	e2e.Equal(t, "what set-up saw", w.Sh("hooked", "cat /tmp/seen"), "")
	for _, name := range e2e.Argv("running stopped hooked") {
		e2e.Equal(t, "the logins in "+name, w.Sh(name, show), "dummy-own")
	}
	e2e.WantIn(t, w.Sh("stopped", "cat ~/.pi/agent/auth.json"), "the-refresh-token", "corp.example")
	e2e.Equal(t, "its copies", w.Sh("running", "grep -rl the-refresh-token ~; true"), "")
	e2e.Equal(t, "the profile has changed", strings.Contains(rig.ReadFile(t, w.State("logins/default.json")), "dummy-own"), false)
}
