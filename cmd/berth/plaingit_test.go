//go:build linux

package main

// These are about berth beside a user who also works with plain git.

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

func (w *world) script(text string) string {
	w.Helper()
	return w.must(w.program("sh", "-ec", text))
}

func TestApplyingInPartsAndAgain(t *testing.T) {
	w := parallelWorld(t, "native")
	withFiles(w)
	c := w.checkOut("clone")
	c.work("sed -i 's/^1$/one/' lines; echo a > a; echo b > b; echo c > c")
	w.ok("apply", "fix", "lines")
	c.work("sed -i 's/^one$/uno/' lines")
	equal(t, "the rest", w.ok("apply", "fix"), "a\nb\nc\nlines")

	c.work("rm a b; sed -i 's/^uno$/eins/' lines")
	w.script("echo mine >> b; rm c")
	w.ok("apply", "fix")
	equal(t, "after work was taken back", w.git("ls-files", "--others")+" "+w.read("b")+w.read("lines")[:4], "b\nc b\nmine\neins")
}

func TestAMergeThatWasUndoneIsMergedAgain(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{"--squash", "--commit"} {
		t.Run(flag, func(t *testing.T) {
			w := parallelWorld(t, "native")
			w.checkOut("worktree").work("echo a > a; git add a; git commit -qm A")
			w.ok("merge", "fix", flag)
			w.git("reset", "-q", "--hard", "HEAD~1")
			equal(t, "the changes", w.status("fix"), "created a")
			w.commit("meanwhile", "")
			w.ok("merge", "fix", "--rm")
			equal(t, "the file", w.read("a"), "a\n")
		})
	}
}

func TestUpdatingAfterASquash(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{"--rebase=false", "--rebase"} {
		t.Run(flag, func(t *testing.T) {
			w := parallelWorld(t, "native")
			c := w.checkOut("worktree")
			c.work("for n in 1 2; do echo $n > a; git add a; git commit -qm $n; done")
			w.commit("before", "")
			w.ok("merge", "fix", "--squash")
			w.commit("after", "")
			c.work("echo 3 > a; git commit -qam 3")
			w.ok("update", "fix", flag)
			equal(t, "inside", c.work("cat a before after")+" "+w.status("fix"), "3 changed a")
			w.ok("merge", "fix", "--squash")
			equal(t, "the file", w.read("a"), "3\n")
		})
	}
}

func TestARebaseOnTheHostMovesTheBase(t *testing.T) {
	w := parallelWorld(t, "native")
	w.checkOut("worktree").work("echo a > a; git add a; git commit -qm A")
	w.commit("other", "")
	w.in(w.ok("path", "fix")).git("rebase", "-q", "main")
	equal(t, "the changes", w.status("fix"), "created a")
}

func TestACommandSeesTheCommitThatTheHostJustMade(t *testing.T) {
	w := parallelWorld(t, "native")
	tree := w.in(w.create("fix", "worktree").HostPath)
	for n := range 4 {
		if n == 3 {
			w.ok("stop", "fix")
		}
		head := tree.commit("file", fmt.Sprint(n))
		equal(t, "the parent", w.sh("fix", "git commit -q --allow-empty -m Inside; git rev-parse HEAD~1"), head)
	}
}

func TestStackedSandboxesKeepTheirWork(t *testing.T) {
	t.Parallel()
	for _, order := range []string{"lower upper", "upper lower"} {
		t.Run(order, func(t *testing.T) {
			w := parallelWorld(t, "native")
			w.create("lower", "worktree")
			w.sh("lower", "echo a > a; git add a; git commit -qm A")
			w.create("upper", "worktree", "--base", "berth/lower")
			w.ok(argv("rm --force " + order)...)
			equal(t, "the branches", w.git("branch", "--list", "berth/*", "--format=%(refname:short) %(subject)"), "berth/lower A")
		})
	}
}

func TestAClonesBranchIsKeptOnlyWhileItIsNeeded(t *testing.T) {
	w := parallelWorld(t, "native")
	before := w.git("branch")
	w.checkOut("clone").work("echo a > a; git add a; git commit -qm A")
	w.ok("rm", "fix")
	w.ok("restore", "fix")
	w.ok("merge", "fix", "--rm")
	w.create("direct", "clone", "--branch", "main")
	w.sh("direct", "echo b > b")
	w.commit("meanwhile", "")
	w.ok("merge", "direct", "--commit", "--rm")
	equal(t, "the branches", w.git("branch"), before)
}

func TestMergedCommitsOfASubmoduleOutlastTheSandbox(t *testing.T) {
	w := parallelWorld(t, "native")
	w.addSubmodule(w.newRepo("library"), "lib")
	for _, name := range []string{"worktree", "clone"} {
		w.create(name, name)
		w.sh(name, "echo "+name+" > lib/new")
		wantIn(t, w.run("merge", name, "--commit").stderr, "submodule lib", "berth/"+name)
		w.ok("rm", "--force", name)
		w.script("git -C lib reflog expire --expire=now --all; git -C lib gc -q --prune=now; git submodule -q update")
		equal(t, "the file", w.read("lib/new"), name+"\n")
	}
}

func TestTheUsersOwnWorkInAWorktreeIsRestored(t *testing.T) {
	w := parallelWorld(t, "native")
	tree := w.in(w.create("fix", "worktree").HostPath)
	const state = "git status --short --branch; git rev-parse HEAD; git show :staged; cat \"$(git rev-parse --git-path modules/own)\""
	for _, step := range []string{
		`echo one > staged; git add staged; echo two > staged; d=$(git rev-parse --git-path modules); mkdir "$d"; echo own > "$d/own"`,
		"git switch -q --detach; git commit -qm Mine",
	} {
		tree.script(step)
		want, said := tree.script(state), w.run("rm", "fix").stderr
		if step[0] == 'g' {
			wantIn(t, said, "your own commits on the detached HEAD")
		}
		w.script("git reflog expire --expire=now --all; git gc -q --prune=now")
		rig.WriteFile(t, tree.file("late"), "saved by an editor")
		wantIn(t, w.run("restore", "fix").stderr, "after the removal")
		equal(t, "the worktree", tree.script(state), want)
	}
	strays, _ := filepath.Glob(filepath.Join(w.state("worktrees"), "*", "late"))
	equal(t, "the files saved late", len(strays), 2)
}

func TestABranchThatIsBeingRebasedOrBisectedIsLeftAlone(t *testing.T) {
	w := parallelWorld(t, "native")
	w.checkOut("worktree").work("echo a > a; git add a; git commit -qm A")
	w.commit("one", "")
	head := w.commit("two", "")
	for doing, steps := range map[string][2]string{
		"rebased": {"git rebase -q --exec false HEAD~1 || true", "git rebase --abort"}, "bisected": {"git bisect start HEAD HEAD~2", "git bisect reset"},
	} {
		w.script(steps[0])
		if doing == "rebased" {
			w.fails(1, argv("merge fix"), "main is being rebased")
		}
		w.fails(1, argv("create other --branch main"), "main is being "+doing)
		equal(t, "the branch", w.git("rev-parse", "main"), head)
		w.script(steps[1])
	}
}

func TestAFileTakenOutOfGitAndIgnoredStaysOut(t *testing.T) {
	w := parallelWorld(t, "native")
	w.commit(".env", "SECRET=old\n")
	w.checkOut("clone").work("git rm -q --cached .env; echo .env > .gitignore; echo SECRET=new > .env")
	wantIn(t, w.ok("diff", "fix"), "deleted file")
	w.ok("merge", "fix", "--commit")
	equal(t, "tracked", w.git("ls-files", ".*"), ".gitignore")
}

func TestAnUpdateWhoseHookHangsCanBeCancelled(t *testing.T) {
	w := parallelWorld(t, "native")
	w.checkOut("worktree").work(`h=$(git rev-parse --git-path hooks/post-merge); printf '#!/bin/sh\ntouch started; exec sleep 987\n' > "$h"; chmod +x "$h"`)
	w.commit("new", "")
	update := w.command("update", "fix")
	rig.Must(t, update.Start())
	started := filepath.Join(w.ok("path", "fix"), "started")
	rig.Eventually(t, "the hook runs", func() bool { _, err := os.Stat(started); return err == nil })
	rig.Must(t, update.Process.Signal(syscall.SIGINT))
	_ = update.Wait()
	w.ok("status", "fix")
	equal(t, "hooks left running", w.sleepers("fix", "987"), 0)
}

func TestTheConfigLockOfAKilledBerthIsCleared(t *testing.T) {
	w := parallelWorld(t, "native")
	gone := w.program("true")
	rig.Must(t, gone.Run())
	rig.Must(t, os.Symlink(fmt.Sprint("held-by-berth-", gone.Process.Pid), w.file(".git/config.lock")))
	w.create("fix", "clone")
	w.git("config", "my.key", "value")

	rig.WriteFile(t, w.file(".git/config.lock"), "")
	w.fails(1, argv("create other --checkout clone"), "another git holds")
	rig.Must(t, os.Remove(w.file(".git/config.lock")))
}
