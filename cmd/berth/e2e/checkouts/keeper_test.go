//go:build linux

package checkouts_test

import (
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// onEveryKeeper is OnEachBackend, and also runs the test on native as an ordinary user, who has fewer rights over the jail.
func onEveryKeeper(t *testing.T, test func(*e2e.World)) {
	e2e.OnEachBackend(t, test)
	t.Run("ordinary", func(t *testing.T) {
		rig.Slow(t)
		w := e2e.ParallelWorld(t, "native")
		w.BecomeOrdinary()
		test(w)
	})
}

func startSleeper(w *e2e.World, sandbox string) {
	w.OK("exec", sandbox, "--detach", "--", "sleep", "1000")
	w.AwaitSleepers(sandbox, "1000", 1)
}

// findSleeper returns the pid and the state's letter of a sleep with that argument, as the host sees it, or "" if there is none.
func findSleeper(marker string) (pid int, state string) {
	for _, pid := range e2e.AllPids() {
		if strings.Contains(e2e.CommandLine(pid), marker) {
			stat, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
			if _, rest, found := strings.Cut(string(stat), "(sleep) "); found {
				return pid, rest[:1]
			}
		}
	}
	return 0, ""
}

func TestWhatIsHiddenStaysHiddenWhileTheSandboxRuns(t *testing.T) {
	onEveryKeeper(t, func(w *e2e.World) {
		w.Script("echo first > .env; mkdir conf; echo first > conf/key; echo linked > local.txt; ln -s local.txt alias")
		w.Create("fix", "shared", "--hide", "**/.env", "--hide", " /conf/key ", "--hide", "secrets", "--hide", "alias")
		startSleeper(w, "fix")
		const leaks = "grep -rs -e first -e second -e linked . --exclude-dir=.git; git status --short"
		for _, change := range []string{
			"echo second > ../new; mv ../new .env",
			"mv .env ../old; echo second > .env",
			"echo second | tee .env.swp .env~ > conf/.key.swp",
			"rm .env; echo second > .env; sed -i s/first/second/ conf/key local.txt",
			"mkdir -p a/b/c secrets; echo second | tee a/b/c/.env > secrets/token",
			"mv a/b a/renamed; mkdir a/renamed/d; echo second > a/renamed/d/.env",
		} {
			w.Script(change)
			e2e.Equal(w, "after "+change, w.Sh("fix", leaks), "")
		}
		e2e.Equal(w, "the process that ran all along", w.Sleepers("fix", "1000"), 1)

		before := w.Checkpoint("fix")
		w.Script("echo third > secrets/token; echo third > ../new; mv ../new a/renamed/d/.env")
		w.Rewind("fix", before)
		e2e.Equal(w, "on the host after a rewind", w.Read("secrets/token")+w.Read("a/renamed/d/.env"), "third\nthird\n")

		w.Sh("fix", "mkdir elsewhere; mv conf elsewhere/; chmod 0 elsewhere")
		w.OK("stop", "fix")
		e2e.Equal(w, "a file that the sandbox has moved out of its glob", w.Sh("fix", "chmod 755 elsewhere; cat elsewhere/conf/key; true"), "")
	})
}

func TestAFileThatIsPutInAWorktreeLaterIsHidden(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.ExpireSoon()
	s := w.Create("fix", "worktree", "--hide", "{.env,key}")
	rig.WriteFile(t, s.HostPath+"/.env", "dummy")
	e2e.Equal(t, "inside", w.Sh("fix", "cat .env; git status --short"), "")
	w.OK("rm", "fix")
	e2e.WantIn(t, w.OK("prune", "--json"), "no checkpoint holds .env")
}

func TestCreateSaysWhatHideAndMountsDo(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Script("touch .env; mkdir secrets ../in ../out")
	said := func(flags string) string { return w.Run(e2e.Argv("create " + flags)...).Stderr }
	e2e.Equal(t, "in a worktree", said("--hide /.env"), "")
	e2e.WantIn(t, said("--checkout shared --hide .env"), "worktree or clone")
	e2e.WantIn(t, said("--checkout clone --hide .env,secrets --hide key"), `".env,secrets", so it hides nothing`, "no comma", "**/key")
	for _, mount := range []string{".:/main:ro", "secrets:/mnt:ro"} {
		e2e.WantIn(t, said("--hide secrets --mount "+mount), "refusing to mount", "what secrets hides")
	}
	e2e.WantIn(t, said("--mount ../in:ro --mount ../out"), "/in, and cannot write it", "can write and delete what is in "+w.Home+"/out")
}

func TestTheGitGuardOutlastsWhatTheUsersGitDoes(t *testing.T) {
	onEveryKeeper(t, func(w *e2e.World) {
		w.Commit("package.json", "{}")
		w.Script(addOrigin)
		w.Create("fix", "shared", "--private", "node_modules")
		w.Sh("fix", "echo linux > node_modules/binary")
		startSleeper(w, "fix")
		for _, change := range []string{
			"git config user.name Other",
			"git remote add other https://example.com/other; git branch -q side; git branch -q -u main side",
			"rm -r .git/hooks node_modules; git worktree prune",
			"git sparse-checkout init",
		} {
			w.Script(change)
			e2e.Equal(w, "what can be changed after "+change, w.Sh("fix", tampering), "")
		}
		e2e.Equal(w, "inside", w.Sh("fix", "git config user.name; cat node_modules/binary; ! mkdir .git/worktrees/x 2>/dev/null"), "Other\nlinux")
		e2e.Equal(w, "the process that ran all along", w.Sleepers("fix", "1000"), 1)
		w.Create("clone", "clone")
		w.Sh("clone", e2e.Commits("a"))
		w.OK("push", "clone")

		e := w.Editor()
		w.Git("config", "core.sshCommand", "./ssh")
		e2e.WantIn(w, e2e.Notified(e, protocol.WatchDidAlert).Reason, "core.sshcommand changed")
		e.Quit()
		w.KillHost()
		w.Fails(1, e2e.Argv("push clone"), "fix could have written the config", "core.sshcommand")
		// A sandbox could bring about its own restart or removal.
		w.OK("stop", "fix")
		w.OK("start", "fix")
		w.OK("rm", "--force", "fix")
		w.Fails(1, e2e.Argv("push clone --accept-alerts"), "core.sshcommand", "--accept-config")
		w.OK("push", "clone", "--accept-config")
		w.OK("push", "clone")
	})
}

func TestAChangeThatNoMountCanPreventIsUndoneAndStopsTheSandbox(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Script("mkdir ../hooks; rm -r .git/hooks; ln -s ../../hooks .git/hooks")
		w.Create("fix", "shared")
		e := w.Editor()
		for path, script := range map[string]string{
			".git/commondir": "echo ../elsewhere > .git/commondir", ".git/hooks": "mkdir own; rm .git/hooks; mv -T own .git/hooks",
			".git/config.worktree": "echo > .git/config.worktree",
		} {
			got := w.Run("exec", "fix", "--", "sh", "-c", script+"; sleep 1000")
			e2e.WantIn(w, got.Stderr, "fix was stopped", path)
			e2e.Equal(w, "the alert", e2e.Notified(e, protocol.WatchDidAlert).Path, path)
			e.AwaitState("fix", protocol.StateStopped)
			e2e.WantIn(w, w.Run("start", "fix").Stderr, "had been stopped", path)
		}
		e2e.Equal(w, "the repository", w.Script("readlink .git/hooks; git rev-parse --git-common-dir"), "../../hooks\n.git")
	})
}

func TestASandboxIsPausedWhileNoHostCanKeepItsGuards(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		seconds := map[string]string{}
		for name, flags := range map[string][]string{"hides": {"--hide", ".env"}, "guards": nil} {
			w.Create(name, "shared", flags...)
			seconds[name] = "1000." + strconv.Itoa(int(w.Inspect(name).CreatedAt.UnixNano()))
			w.OK("exec", name, "--detach", "--", "sleep", seconds[name])
			w.AwaitSleepers(name, seconds[name], 1)
		}
		await := func(name, state string) {
			w.Helper()
			rig.Eventually(w, name+" is in state "+state, func() bool {
				_, now := findSleeper(seconds[name])
				return now == state
			})
		}
		w.KillHost()
		await("hides", "T")
		await("guards", "S")
		w.Script("echo dummy > .env; git config user.name Other")
		await("guards", "T")

		e2e.Equal(w, "under the next host", w.Sh("hides", "cat .env")+w.Sh("guards", tampering), "")
		await("hides", "S")
		await("guards", "S")
		e2e.WantIn(w, w.Run("status", "guards").Stderr, ".git/config", "not watching")

		// A process can have a timer continue it.
		w.KillHost()
		await("hides", "T")
		rig.Eventually(w, "a process that does not stay paused is killed", func() bool {
			pid, state := findSleeper(seconds["hides"])
			return state == "" || state == "Z" || syscall.Kill(pid, syscall.SIGCONT) != nil
		})
	})
}

func TestAPauseLeavesAShellsJobsAsTheyWere(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "shared")
	terminal := w.OpenTerminal("exec", "fix", "-t", "--", "bash", "--norc", "-i")
	terminal.Send("sleep 1000 & kill -STOP $!; echo begun$?; sed s/^/got:/\n")
	terminal.Await("begun0")
	for _, word := range []string{"one", "two", "three"} {
		w.Git("config", "user.name", word)
		w.Sh("fix", "true")
		terminal.Send(word + "\n")
		terminal.Await("got:" + word)
	}
	terminal.Send("\x04jobs -s | wc -l | sed s/^/suspended:/\n")
	terminal.Await("suspended:1")
}

func TestASandboxGetsNoCredentialFromGitsConfig(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Git("remote", "add", "origin", "https://user:dummy-1@example.com/repo")
		w.Git("config", "http.https://example.com/.extraheader", "Authorization: dummy-2")
		e2e.WantIn(w, w.Run(e2e.Argv("create early --checkout shared")...).Stderr, "remote.origin.url", "worktree or clone")
		const look = "grep -rs dummy- .git; git config remote.origin.url; "
		e2e.Equal(w, "at first", w.Sh("early", look+tampering), "https://example.com/repo")

		w.Create("reads", "mountless", "--mount", ".:/project:ro")
		e2e.Equal(w, "in a read-only mount", w.Sh("reads", "cd /project; "+look), "https://example.com/repo")
		w.Script("cp .git/config ../good; echo '[half typed' >> .git/config")
		e2e.Equal(w, "in the middle of an edit", w.Sh("early", "cat .git/config"), "")
		w.Script("cat ../good > .git/config")

		w.Script("git remote set-url origin https://example.com/other; git config --remove-section http.https://example.com/")
		w.Create("late", "shared")
		w.Script(`printf '[url "https://dummy-3@example.com/"]\ninsteadOf = gh:\n' >> .git/config`)
		for _, name := range []string{"early", "late"} {
			e2e.Equal(w, "in "+name+", after an edit in place", w.Sh(name, look+tampering), "https://example.com/other")
		}
		w.Git("remote", "set-url", "origin", "https://dummy-4@example.com/third")
		e2e.Equal(w, "after git has replaced it", w.Sh("late", look+tampering), "https://example.com/third")
	})
}

func TestACommitInAWorktreeRunsTheUsersOwnHooks(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Script(`mkdir .githooks; printf '#!/bin/sh\necho own > "$HOME/ran"\n' > .githooks/pre-commit; chmod +x .githooks/*
		git add .; git commit -qm Hooks`)
	early := w.Create("early", "worktree")
	w.Git("config", "core.hooksPath", ".githooks")
	rig.Eventually(t, "berth follows the config", func() bool { return w.In(early.HostPath).Git("config", "core.hooksPath") != ".githooks" })
	before := w.Read(".git/config")
	late := w.Create("late", "worktree")
	w.Create("shared", "shared")
	for _, s := range []protocol.Sandbox{early, late} {
		w.Sh(s.Name, "sed -i s/own/sandbox/ .githooks/pre-commit")
		if s.Name == "late" {
			w.OK("rm", s.Name)
			w.OK("restore", s.Name)
		}
		w.In(s.HostPath).Git("commit", "-qam", "By the user")
		e2e.Equal(t, "the hook that ran in "+s.Name, w.Script("cat ~/ran; rm ~/ran"), "own")
		w.OK("rm", "--force", s.Name)
	}
	e2e.Equal(t, "alerts for berth's own changes", strings.Contains(w.Run("status", "shared").Stderr, ".git/config"), false)
	e2e.Equal(t, "the config afterwards", w.Read(".git/config"), strings.Split(before, "[includeif")[0])
}

const allObjects = "git cat-file --batch-all-objects --batch | grep -a dummy-; true"

func TestAWorktreeReadsOnlyTheHistoryOfItsBranches(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit(".gitignore", ".env\n")
	for i, leave := range []string{
		"echo dummy-1 > .env; git stash -qa; git stash pop -q",
		"echo dummy-2 > .env; git stash -qa; git gc -q; git stash pop -q",
		"echo dummy-3 > staged; git add staged; git commit -qm Mistake; git reset -q --hard HEAD~",
		"echo dummy-4 >> README.md; git stash -q",
	} {
		w.Script(leave)
		w.Commit("file", leave[:6]+strconv.Itoa(i))
		name := "fix" + strconv.Itoa(i)
		w.Create(name, "worktree")
		e2e.Equal(t, "after "+leave, w.Sh(name, "git fsck --no-dangling; "+allObjects), "")
		if i == 0 {
			w.OK("rm", "--force", name)
		}
	}
	w.Commit("mistake", "dummy-5")
	w.Create("sees", "worktree")
	w.Git("reset", "-q", "--hard", "HEAD~")
	w.Create("later", "worktree")
	e2e.Equal(t, "a commit that an earlier sandbox had", w.Sh("later", allObjects), "")
}

func TestASharedSandboxDoesNotRunWhileGitHasWhatIsHidden(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit(".env.example", "KEY=\n")
	w.Script(`echo KEY=theirs > .env; git add .env; git -c user.email=other@example.com commit -qm Fetched
		git reset -q --hard HEAD~; cp .env.example .env`)
	w.Create("fix", "shared", "--hide", ".env")
	e := w.Editor()
	w.Script("echo KEY=dummy-1 > .env; git stash -qa")
	e2e.WantIn(t, e2e.Notified(e, protocol.WatchDidAlert).Reason, "stopped", "git has a copy", ".env")
	w.Git("stash", "pop", "-q")
	w.Fails(1, e2e.Argv("create --checkout shared --hide .env"), "git has a copy", "git gc --prune=now")
	e2e.WantIn(t, w.Run("start", "fix").Stderr, "git has a copy", "git gc --prune=now")
	w.Git("gc", "-q", "--prune=now")
	e2e.Equal(t, "after the remedy", w.Sh("fix", allObjects), "")

	w.Git("add", "--force", ".env")
	got := w.Run("exec", "fix", "--", "git", "show", ":.env")
	e2e.Equal(t, "after it was staged", got.Stdout, "")
	e2e.WantIn(t, got.Stderr, "git has a copy")
}

func TestAFileThatComesToBeTrackedIsNotCommittedAsEmpty(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Configure("hide = ['.env.*']")
	w.Create("fix", "shared")
	w.OK("stop", "fix")
	w.Commit(".env.example", "KEY=\n")
	e2e.WantIn(t, w.Run(e2e.Argv("exec fix -- git commit -am Work")...).Stderr, "tracked", ".env.example", "narrow the glob")
	w.Configure("hide = ['.env.local']")
	w.OK("recreate", "fix")
	e2e.Equal(t, "after the remedy", w.Sh("fix", "cat .env.example; git status --short"), "KEY=")
}

func TestAWorktreeKeepsItsOwnFilesThatHideMatches(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Commit(".env.example", "KEY=\n")
		s := w.Create("fix", "worktree", "--hide", "**/.env", "--setup", "cp .env.example .env; echo PORT=1 >> .env")
		w.Sh("fix", "mkdir -p node_modules/a app; echo x > node_modules/a/.env; ln -s ../README.md app/.env")
		w.Sh("fix", "test -s README.md && test -s node_modules/a/.env && rm -r node_modules")
		for _, restart := range [][]string{{"start", "fix"}, {"stop", "fix"}, {"recreate", "fix"}} {
			w.OK(restart...)
			e2e.Equal(w, "after "+restart[0], w.Sh("fix", "test -s README.md && cat .env"), "KEY=\nPORT=1")
		}
		e := w.Editor()
		w.In(s.HostPath).Script("echo KEY=dummy >> .env")
		e2e.Equal(w, "once the user has written in it", w.Sh("fix", "cat .env"), "")
		e2e.WantIn(w, e2e.Notified(e, protocol.WatchDidAlert).Reason, "sees it as empty")
	})
}

func TestTheGitGuardCoversEveryFileOfTheConfig(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Script(`mkdir conf; git config -f conf/shared include.path ../.git/auth; git config -f .git/auth http.extraheader dummy-1
			git config include.path ../conf/shared; git config extensions.worktreeConfig true
			git config credential.helper 'store --file=.git/store'; echo https://me:dummy-3@example.com > .git/store`)
		w.Create("fix", "shared")
		const look = `for f in .git/config.worktree .git/auth conf/shared; do if (echo >> $f) 2>/dev/null; then echo $f; fi; done
			mv conf moved 2>/dev/null && echo conf; grep -rs dummy- .git; true`
		e2e.Equal(w, "what is open", w.Sh("fix", look), "")
		w.Script("rm .git/config.worktree; git config -f .git/auth http.extraheader dummy-2")
		e2e.Equal(w, "what is open after the user's changes", w.Sh("fix", look), "")
		w.Git("config", "--worktree", "user.name", "Other")
		e2e.Equal(w, "a setting of the work tree", w.Sh("fix", "git config user.name"), "Other")
	})
}

func TestAFileSystemThatIgnoresCase(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	disk := w.Home + "/disk"
	rig.IgnoreCase(t, disk)
	rig.IgnoreCase(t, w.State(""))
	rig.IgnoreCase(t, w.Worktrees())
	t.Cleanup(w.TearDown) // while they are still mounted
	w.Must(w.Program("git", "clone", "-q", w.Project, disk+"/Code/App"))
	rig.WriteFile(t, disk+"/.ssh/id", "dummy")
	rig.WriteFile(t, disk+"/Code/App/.env", "dummy")
	app := w.In(disk + "/code/app")
	app.AddEnv("HOME="+disk, "GIT_CONFIG_GLOBAL="+w.Home+"/.gitconfig")

	app.Fails(1, e2e.Argv("create --checkout shared"), "ignores case", ".GIT", "worktree or clone")
	app.Fails(1, e2e.Argv("create --checkout shared --git-guard=false --hide .env"), "ignores case")
	app.Fails(1, e2e.Argv("create --mount ~/.SSH:ro"), "credentials")
	s := app.Create("fix", "worktree", "--hide", ".env")
	e2e.Equal(t, "the project", s.Project, disk+"/Code/App")
	e2e.Equal(t, "the sandboxes under its other name", len(w.In(disk+"/CODE/APP").List()), 1)
	app.Sh("fix", "for name in .git .GIT .gIt; do if { echo x >> $name || rm $name; } 2>/dev/null; then exit 1; fi; done; "+e2e.Commits("a"))

	rig.WriteFile(t, s.HostPath+"/.env", "dummy")
	got := app.Run("exec", "fix", "--", "cat", ".ENV")
	e2e.Equal(t, "what another spelling reads", got.Stdout, "")
	e2e.WantIn(t, got.Stderr, "ignores case")
	rig.Must(t, os.Remove(s.HostPath+"/.env"))
	app.OK("merge", "fix")
}
