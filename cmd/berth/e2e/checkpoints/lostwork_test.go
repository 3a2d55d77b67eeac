//go:build linux

package checkpoints_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func expiringWorld(t *testing.T) *e2e.World {
	w := e2e.ScriptedWorld(t)
	w.ExpireSoon()
	return w
}

func TestAnEditInAnAutostashOutlivesItsSandbox(t *testing.T) {
	w := expiringWorld(t)
	w.Create("fix", "worktree")
	w.Sh("fix", e2e.Commits("clash")+"echo uncommitted >> README.md")
	w.Commit("clash", "theirs\n")
	w.Run("update", "fix", "--rebase")
	w.Sh("fix", "echo solved > clash; git add clash")
	w.Fails(1, e2e.Argv("merge fix --commit --rm"), "in the middle of git rebase")
	w.OK("rm", "fix")
	w.WantPruned("", "fix", "")
	w.OK("restore", "fix")
	e2e.WantIn(t, w.Sh("fix", `git show "$(cat "$(git rev-parse --git-dir)/rebase-merge/autostash")":README.md`), "uncommitted")
}

func TestCommitsOutliveARemovalWhileTheProjectIsAway(t *testing.T) {
	w := expiringWorld(t)
	id := w.Create("fix", "clone").ID
	w.Sh("fix", e2e.Commits("work"))
	rig.Must(t, os.Rename(w.Project, w.Project+".away"))
	w.In("/").OK("rm", id)
	rig.Must(t, os.Rename(w.Project+".away", w.Project))
	w.WantPruned("", "fix", "")
	w.OK("restore", "fix")
	w.OK("merge", "fix")
	e2e.Equal(t, "the file", w.Read("work"), "work\n")
}

func TestWorkAnywhereIsNamedAndOutlivesExpiry(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ work, named, check string }{
		"a tag": {"git switch -q --detach; " + e2e.Commits("work") + "git tag mark; git switch -q -", "tags/mark", "git show mark:work"},
		"a nested repository": {
			"git init -q ignored/lib; cd ignored/lib; " + e2e.Commits("work") + "rm work", "ignored/lib/.git", "git -C ignored/lib show HEAD:work",
		},
		"a linked worktree": {
			"git worktree add -q --detach ignored/side; echo work > ignored/side/file", "ignored/side/file", "cd ignored/side; git diff && cat file",
		},
		"a copied file":    {"echo work > .env", ".env", "cat .env"},
		"the home":         {"echo work > ~/notes.md", "~/notes.md", "cat ~/notes.md"},
		"an ignored file":  {"echo work > dev.db", "dev.db", "cat dev.db"},
		"a private file":   {"echo work > own/file", "own/file", "cat own/file"},
		"a file in /tmp":   {"echo work > /tmp/report.md", "/tmp/report.md", "cat /tmp/report.md"},
		"a hidden edit":    {"git update-index --skip-worktree README.md; echo work > README.md", "README.md", "cat README.md"},
		"a dropped commit": {e2e.Commits("work") + "git reset -q --hard HEAD~", "reset away", "git show 'HEAD@{1}:work'"},
		"a hook":           {`cd "$(git rev-parse --git-dir)"; echo work > hooks/mine`, ".git/hooks", `cat "$(git rev-parse --git-dir)/hooks/mine"`},
		"an unreadable file": {
			"mkdir ~/shut; echo work > ~/shut/f; chmod 0 ~/shut/f ~/shut", "~/shut/f",
			"stat -c %a ~/shut | grep -qx 0 && chmod u+x ~/shut && chmod u+r ~/shut/f && cat ~/shut/f",
		},
	} {
		for _, checkout := range []string{"worktree", "clone"} {
			t.Run(name+" in a "+checkout, func(t *testing.T) {
				w := expiringWorld(t)
				w.Commit(".gitignore", "ignored\ndev.db\nown\n")
				rig.WriteFile(t, w.File(".env"), "given\n")
				made := w.Create("fix", checkout, "--copy", ".env", "--private", "own")
				w.Sh("fix", "set -e; mkdir -p own; "+c.work)
				e2e.WantIn(t, w.Expire("fix"), c.named)
				e2e.Equal(t, "its volumes are there", rig.Exists(w.State("native/"+made.ID)), false)
				w.OK("restore", "fix")
				e2e.Equal(t, "the work", w.Sh("fix", c.check), "work")
				e2e.WantIn(t, w.Run("rm", "--force", "fix").Stderr, "deleted with it", c.named)
				w.WantNothingLeft()
			})
		}
	}
}

func TestASandboxWhoseWorkHasLandedExpiresWholly(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.ExpireSoon()
		rig.WriteFile(w, w.File(".env"), "given\n")
		w.Commit(".gitignore", "node_modules\nbuilt\n.env\n")
		for _, checkout := range []string{"worktree", "clone", "shared", "mountless"} {
			w.Create("fix", checkout, "--copy", ".env", "--setup", "echo 1 | tee built ~/built > /tmp/built")
			w.Sh("fix", "mkdir -p node_modules ~/.cache ~/.claude; echo 1 | tee node_modules/a ~/.cache/a ~/.claude/talk > ~/.bash_history")
			if checkout != "mountless" {
				w.Sh("fix", e2e.Commits(checkout))
				w.OK("merge", "fix", "--squash="+fmt.Sprint(checkout == "clone"))
			}
			e2e.Equal(w, "work is named in a "+checkout, strings.Contains(w.Expire("fix"), "not landed"), false)
			w.WantNothingLeft()
		}
		e2e.Equal(w, "the refs", w.Git("for-each-ref", "--format=%(refname)"), "refs/heads/main")
	})
}

func TestARemovedSandboxExpiresWithNoRuleInTheConfig(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "worktree")
	w.Sh("fix", "echo work > file")
	w.OK("rm", "fix")
	w.Configure("prune.keep_removed = '1ms'")
	w.OK("host", "stop")
	w.Create("next", "mountless")
	rig.Eventually(t, "the expiry", func() bool { return w.Inspect("fix").Expired })
}

func TestACommitMadeAsTheSandboxStopsIsKept(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.ExpireSoon()
		w.Create("fix", "clone")
		w.OK("exec", "fix", "--detach", "--", "sh", "-c", "trap '"+e2e.Commits("last")+"exit' TERM; touch ~/ready; sleep 1000 & wait")
		w.Sh("fix", "until rm ~/ready; do sleep 0.02; done")
		w.Expire("fix")
		e2e.Equal(w, "the kept branch", w.Git("show", "berth/fix:last"), "last")
		w.Git("branch", "-D", "berth/fix")
		w.OK("restore", "fix")
		e2e.Equal(w, "the commit", w.Sh("fix", "git log -1 --format=%s"), "last")
	})
}

func TestSetUpRunsAgainOnlyIfItChangedAndAfterACheckpoint(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		const setup = "setup = ['cp .env.example .env; echo x >> ~/setups']\n"
		w.Commit(".env.example", "example\n")
		w.ConfigureProject(setup)
		w.Create("fix", "worktree")
		w.OK("exec", "fix", "--detach", "--", "sleep", "1234")
		w.Sh("fix", "echo edited > .env; echo kept > /tmp/note")
		state := func() string { return e2e.OneLine(w.Sh("fix", "echo $A; cat .env /tmp/note ~/setups")) }

		w.ConfigureProject(setup + "env = ['A=one']")
		e2e.Equal(w, "with a new variable", state(), "one edited kept x")
		e2e.Equal(w, "the running command, and the drift", fmt.Sprint(w.Sleepers("fix", "1234"), w.Inspect("fix").Drift), "1 false")
		w.OK("stop", "fix")
		w.ConfigureProject(setup + "env = ['A=two']\nhide = ['secret']")
		e2e.Equal(w, "in a new instance", state(), "two edited kept x")

		w.ConfigureProject(strings.Replace(setup, "echo x", "echo y", 1) + "hide = ['secret']")
		e2e.Equal(w, "with another setup", state(), "example kept x y")
		history := w.History("fix")
		w.Rewind("fix", history[len(history)-1].ID, "--", ".env")
		e2e.Equal(w, "the edit", w.Sh("fix", "cat .env"), "edited")
	})
}

func TestARestoreFromACheckpointRunsSetUpForTheDependenciesAlone(t *testing.T) {
	w := expiringWorld(t)
	w.Commit(".gitignore", "node_modules\ngone\n.env\n")
	w.Create("fix", "worktree", "--setup", "mkdir -p node_modules; touch node_modules/a gone; echo example > .env; head -c 3000000 /dev/urandom > ~/tool")
	w.Sh("fix", "echo edited > .env; rm gone")
	w.Expire("fix")
	e2e.Equal(t, "the store holds what set-up downloaded", w.StoreSize() > 1e6, false)
	for _, args := range []string{"restore fix", "fork fix twin"} {
		name := w.OK(e2e.Argv(args)...)
		e2e.Equal(t, "after "+args, e2e.OneLine(w.Sh(name, "cat .env; ls . node_modules; wc -c < ~/tool")),
			"edited .: README.md node_modules src node_modules: a 3000000")
		e2e.Equal(t, "the work after "+args, strings.Count(w.Run("rm", name).Stderr, "no commit holds: .env\n"), 1)
	}
}

func TestWhatAMergedRunLeftInTmpComesBack(t *testing.T) {
	w := expiringWorld(t)
	run := w.AgentRun("--merge", "-p", e2e.Commits("a")+"echo report > /tmp/report.md")
	e2e.Equal(t, "the sandbox is removed", run.Removed, true)
	w.WantPruned("", run.Sandbox, "")
	w.OK("restore", run.ID)
	e2e.Equal(t, "the report", w.Sh(run.ID, "cat /tmp/report.md"), "report")
}

func TestAnEditShowsThoughTheUsersGitIgnoresTimes(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Git("config", "core.ignoreStat", "true")
	w.Create("fix", "worktree")
	w.Sh("fix", "echo edited > README.md")
	e2e.Equal(t, "the status", w.Status("fix"), "changed README.md")
	w.OK("merge", "fix", "--commit")
	e2e.Equal(t, "the merged file", w.Git("show", "main:README.md"), "edited")
}

func TestWhatTheUserStagedStaysWhenACommitArrives(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	worktree := w.In(w.Create("fix", "worktree").HostPath)
	worktree.Script("echo staged | tee a > b; git add a b; echo later > b")
	w.Sh("fix", e2e.Commits("a"))
	e2e.Equal(t, "the index", worktree.Git("show", ":a", ":b"), "a\nstaged")
}

func TestSandboxesFollowAProjectThatHasMoved(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.AddConfig(e2e.ScriptedAgents)
		w.ExpireSoon()
		for _, name := range e2e.Argv("expired removed running stopped") {
			w.Create(name, "worktree")
		}
		w.Create("clone", "clone")
		w.Create("mountless", "mountless", "--repo", ".")
		names := e2e.Argv("expired removed running stopped clone")
		for _, name := range names {
			w.AgentRun(name, "-p", e2e.Commits(name))
		}
		w.Create("shared", "shared")
		w.Sh("shared", "echo kept > /tmp/note; echo first > loose")
		before := w.Checkpoint("shared")
		w.Expire("expired")
		w.OK("rm", "removed")
		w.OK("stop", "stopped")
		w.OK("exec", "running", "--detach", "--", "sleep", "1000")

		rig.Must(w, os.Rename(w.Project, w.Project+" moved"))
		w.Project += " moved"
		e2e.Equal(w, "the sandboxes and runs", fmt.Sprint(len(w.List()), len(w.List("--removed")), strings.Count(w.OK("runs"), "succeeded")), "5 2 5")
		w.OK("restore", "expired")
		w.OK("restore", "removed")
		for _, name := range names {
			w.OK("merge", name)
			e2e.Equal(w, "the file of "+name, w.Read(name), name+"\n")
		}
		e2e.Equal(w, "git in a worktree on the host", w.In(w.OK("path", "running")).Git("status", "-sb"), "## berth/running")
		e2e.Equal(w, "the shared one", w.Sh("shared", "echo second > loose; cat /tmp/note; pwd"), "kept\n"+w.Project)
		w.Rewind("shared", before, "--", "loose")
		e2e.Equal(w, "its history", w.Read("loose"), "first\n")
	})
}

func TestSandboxesRejoinANewCloneOfTheirProject(t *testing.T) {
	w := expiringWorld(t)
	w.Git("clone", "-q", "--bare", ".", "../origin.git")
	w.Commit("unpushed", "only in the first clone\n")
	names := e2e.Argv("expired removed worktree clone")
	for _, name := range names {
		w.Create(name, map[bool]string{true: "clone", false: "worktree"}[name == "clone"])
		w.Sh(name, e2e.Commits(name))
	}
	w.Expire("expired")
	w.OK("rm", "removed")
	rig.Must(t, os.RemoveAll(w.Project))
	w.In(w.Home).Git("clone", "-q", "--no-local", "origin.git", w.Project)

	w.OK("restore", "expired")
	w.OK("restore", "removed")
	for _, name := range names {
		// The first merge brings back the commit that the new clone lacks.
		e2e.Equal(t, "the changes of "+name, w.Status(name), "created "+name+map[bool]string{true: ", created unpushed"}[name == names[0]])
		w.OK("merge", name)
		e2e.Equal(t, "the file of "+name, w.Read(name), name+"\n")
	}
	w.Git("fetch", "-q", "berth-clone")
	e2e.Equal(t, "git in a worktree on the host", w.In(w.OK("path", "worktree")).Git("status", "-sb"), "## berth/worktree")
	w.Git("fsck", "--no-dangling")
}

func TestAnUnrelatedRepositoryInTheProjectsPlaceGetsNothing(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "worktree")
	rig.Must(t, os.RemoveAll(w.Project))
	rig.WriteFile(t, w.File("other"), "another project")
	w.Script("git init -q; git add .; git commit -qm Other")
	before := w.RepoState()
	e2e.WantIn(t, w.Run("exec", "fix", "--", "sh", "-c", e2e.Commits("work")).Stderr, "another repository")
	e2e.Equal(t, "the repository", w.RepoState(), before)
}

func TestHistoryInsideDoesNotDependOnTheUsersGC(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Script("git switch -qc early; " + e2e.Commits("early") + "git switch -q main")
	w.Create("fix", "worktree")
	w.Script("git switch -qc late; " + e2e.Commits("late") + "git switch -q main; git bundle create -q ../late.bundle late")
	w.OK("cp", w.Home+"/late.bundle", "fix:/tmp/")
	w.Sh("fix", "git fetch -q /tmp/late.bundle late:late; git switch -qc side late; git merge -q --no-edit early; git switch -q -")
	before := w.Checkpoint("fix")
	w.Sh("fix", "rm -r src")
	w.Script("git branch -qD early late; git reflog expire --expire=now --all; git gc -q --prune=now")

	w.Rewind("fix", before)
	e2e.Equal(t, "the history", w.Sh("fix", "git fsck --no-dangling; git merge -q side; cat early late src/main.go"), "early\nlate\npackage main")
	w.OK("merge", "fix")
	e2e.Equal(t, "what has landed", w.Read("early")+w.Read("late"), "early\nlate\n")
}

func TestARunSaysWhatItDroppedAndARewindBringsThatBack(t *testing.T) {
	t.Parallel()
	for _, checkout := range []string{"worktree", "clone", "shared"} {
		t.Run(checkout, func(t *testing.T) {
			w := e2e.ScriptedWorld(t)
			w.Commit(".gitignore", "ignored\n")
			first := w.AgentRun("fix", "--checkout", checkout, "-p", e2e.Commits("a")+e2e.Commits("b")+e2e.Commits("c"))
			w.Sh("fix", "echo mine | tee untracked ignored >> README.md")
			e2e.Equal(t, "what the first run dropped", len(first.Dropped), 0)
			want := stateOf(w, "fix")

			const reckless = "git reset -q --hard HEAD~3; git clean -fdxq; "
			for script, said := range map[string]string{
				reckless: " a\ndropped       files: README.md, ignored, untracked\n",
				reckless + "git reflog expire --expire=now --all; git gc -q --prune=now": "commits: " + first.Commits[2].SHA[:12],
			} {
				second := w.AgentRun("fix", "-p", script)
				e2e.WantIn(t, w.OK("wait", second.ID), said, "berth rewind "+second.ID+" "+second.Undo)
				w.Rewind("fix")
				wantState(w, "after the rewind", stateOf(w, "fix"), want)
			}
		})
	}
}

func TestASharedRunThatOnlyDeletedCanBeUndoneAfterItsSandboxHasGone(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	rig.WriteFile(t, w.File("untracked"), "mine")
	run := w.AgentRun("--checkout", "shared", "-p", "git clean -fdxq")
	w.WantPruned("", run.Sandbox, "")
	w.Rewind(run.ID, run.Undo)
	e2e.Equal(t, "the file", w.Read("untracked"), "mine")
}

func TestASandboxPinsNoOtherBranchAndNoDroppedCommit(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Script("for i in $(seq 40); do git branch b$i $(git commit-tree -p HEAD -m $i HEAD^{tree}); done; git init -q --bare ../mirror.git")
	before := w.RepoState()
	w.AgentRun("-e", "SECRET=value", "-p", "true")
	w.WantNothingLeft()
	e2e.Equal(t, "the repository after a run that did nothing", w.RepoState(), before)

	for _, checkout := range []string{"worktree", "clone"} {
		w.Create(checkout, checkout)
		secret := w.Sh(checkout, e2e.Commits("secret-"+checkout)+"git rev-parse HEAD")
		w.OK("fetch", checkout)
		w.Sh(checkout, "git reset -q --hard HEAD~")
		w.OK("fetch", checkout)
		w.Git("push", "-q", "--mirror", "../mirror.git")
		e2e.Equal(t, "the dropped commit was pushed", w.Finish(w.Program("git", "-C", "../mirror.git", "cat-file", "-e", secret)).Code == 0, false)
	}
	e2e.Equal(t, "berth's refs", len(strings.Fields(w.Git("for-each-ref", "--format=%(refname)", "refs/berth"))), 1)
	w.OK("rm", "worktree", "clone")
	e2e.Equal(t, "the repository after the removals", w.RepoState(), before)
}

func TestRemovalRunsNoMoreGitWithManyBranches(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	bin := rig.TempDir(t)
	rig.Must(t, os.WriteFile(bin+"/git", fmt.Appendf(nil, "#!/bin/sh\necho >> %s/calls\nexec %s \"$@\"\n", bin, rig.Tool(t, "git")), 0o755))
	calls := func(name string) int {
		w.Create(name, "worktree")
		w.Sh(name, e2e.Commits(name))
		counting := w.In(w.Project)
		counting.AddEnv("PATH=" + bin + ":" + w.Env.Get("PATH"))
		rig.WriteFile(t, bin+"/calls", "")
		e2e.Equal(t, "the work that is named", len(e2e.Decode[protocol.RemoveResult](t, counting.OK("rm", name, "--json")).Lacks), 0)
		return len(rig.ReadFile(t, bin+"/calls"))
	}
	few := calls("few")
	w.AddBranches(600)
	if many := calls("many"); many > few {
		t.Errorf("git ran %d times with 600 branches, and %d times with none", many, few)
	}
}

func TestWorkComesBackAfterItsVolumesWerePruned(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	for _, checkout := range []string{"clone", "worktree"} {
		made := w.Create(checkout, checkout, "--private", "own", "--setup", "mkdir -p ~/.cache; echo ready > ~/.cache/tool; echo example > .env")
		w.Sh(checkout, e2e.Commits("committed")+"mkdir -p own; echo work | tee loose .env own/file ~/note > /tmp/note")
		want := stateOf(w, checkout)
		w.OK("rm", checkout)
		w.RemoveVolumes(made.ID)
		e2e.Equal(t, "what the restore says", w.Run("restore", checkout), e2e.Outcome{Stdout: checkout + "\n"})
		wantState(w, "in a "+checkout, stateOf(w, checkout), want)
	}
}

func TestWhatTheUserWroteInAnImageComesBack(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	w.ExpireSoon()
	w.TrustProject("setup = [{ run = 'mkdir -p /srv/app; chmod 777 /srv/app', root = true }]")
	w.Create("fix", "mountless")
	w.Sh("fix", "echo work > /srv/app/data")
	w.OK("recreate", "fix")
	e2e.WantIn(t, w.Expire("fix"), "no commit holds: /srv/app/data\n")
	for range 2 {
		e2e.Equal(t, "what the restore says", w.Run("restore", "fix"), e2e.Outcome{Stdout: "fix\n"})
		e2e.Equal(t, "the file", w.Sh("fix", "cat /srv/app/data"), "work")
		w.OK("rm", "fix")
	}
}

func TestAWorktreeWithANameThatIsNotUTF8StartsInAContainer(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	w.Create("fix", "worktree")
	w.Sh("fix", `rm -r ./*; echo work > "$(printf 'odd \377')"`)
	w.OK("stop", "fix")
	e2e.Equal(t, "the file", w.Sh("fix", "cat odd*"), "work")
}
