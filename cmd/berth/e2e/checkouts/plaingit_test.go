//go:build linux

package checkouts_test

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

func TestApplyingInPartsAndAgain(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	withFiles(w)
	c := checkOut(w, "clone")
	c.work("sed -i 's/^1$/one/' lines; echo a > a; echo b > b; echo c > c")
	w.OK("apply", "fix", "lines")
	c.work("sed -i 's/^one$/uno/' lines")
	e2e.Equal(t, "the rest", w.OK("apply", "fix"), "a\nb\nc\nlines")

	c.work("rm a b; sed -i 's/^uno$/eins/' lines")
	w.Script("echo mine >> b; rm c")
	w.OK("apply", "fix")
	e2e.Equal(t, "after work was taken back", w.Git("ls-files", "--others")+" "+w.Read("b")+w.Read("lines")[:4], "b\nc b\nmine\neins")
}

func TestAMergeThatWasUndoneIsMergedAgain(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{"--squash", "--commit"} {
		t.Run(flag, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			checkOut(w, "worktree").work("echo a > a; git add a; git commit -qm A")
			w.OK("merge", "fix", flag)
			w.Git("reset", "-q", "--hard", "HEAD~1")
			e2e.Equal(t, "the changes", w.Status("fix"), "created a")
			w.Commit("meanwhile", "")
			w.OK("merge", "fix", "--rm")
			e2e.Equal(t, "the file", w.Read("a"), "a\n")
		})
	}
}

func TestUpdatingAfterASquash(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{"--rebase=false", "--rebase"} {
		t.Run(flag, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			c := checkOut(w, "worktree")
			c.work("for n in 1 2; do echo $n > a; git add a; git commit -qm $n; done")
			w.Commit("before", "")
			w.OK("merge", "fix", "--squash")
			w.Commit("after", "")
			c.work("echo 3 > a; git commit -qam 3")
			w.OK("update", "fix", flag)
			e2e.Equal(t, "inside", c.work("cat a before after")+" "+w.Status("fix"), "3 changed a")
			w.OK("merge", "fix", "--squash")
			e2e.Equal(t, "the file", w.Read("a"), "3\n")
		})
	}
}

func TestARebaseOnTheHostMovesTheBase(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	checkOut(w, "worktree").work("echo a > a; git add a; git commit -qm A")
	w.Commit("other", "")
	w.In(w.OK("path", "fix")).Git("rebase", "-q", "main")
	e2e.Equal(t, "the changes", w.Status("fix"), "created a")
}

func TestACommandSeesTheCommitThatTheHostJustMade(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	tree := w.In(w.Create("fix", "worktree").HostPath)
	for n := range 4 {
		if n == 3 {
			w.OK("stop", "fix")
		}
		head := tree.Commit("file", fmt.Sprint(n))
		e2e.Equal(t, "the parent", w.Sh("fix", "git commit -q --allow-empty -m Inside; git rev-parse HEAD~1"), head)
	}
}

func TestStackedSandboxesKeepTheirWork(t *testing.T) {
	t.Parallel()
	for _, order := range []string{"lower upper", "upper lower"} {
		t.Run(order, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			w.Create("lower", "worktree")
			w.Sh("lower", "echo a > a; git add a; git commit -qm A")
			w.Create("upper", "worktree", "--base", "berth/lower")
			w.OK(e2e.Argv("rm --force " + order)...)
			e2e.Equal(t, "the branches", w.Git("branch", "--list", "berth/*", "--format=%(refname:short) %(subject)"), "berth/lower A")
		})
	}
}

func TestAClonesBranchIsKeptOnlyWhileItIsNeeded(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	before := w.Git("branch")
	checkOut(w, "clone").work("echo a > a; git add a; git commit -qm A")
	w.OK("rm", "fix")
	w.OK("restore", "fix")
	w.OK("merge", "fix", "--rm")
	w.Create("direct", "clone", "--branch", "main")
	w.Sh("direct", "echo b > b")
	w.Commit("meanwhile", "")
	w.OK("merge", "direct", "--commit", "--rm")
	e2e.Equal(t, "the branches", w.Git("branch"), before)
}

func TestMergedCommitsOfASubmoduleOutlastTheSandbox(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	addSubmodule(w, w.NewRepo("library"), "lib")
	for _, name := range []string{"worktree", "clone"} {
		w.Create(name, name)
		w.Sh(name, "echo "+name+" > lib/new")
		e2e.WantIn(t, w.Run("merge", name, "--commit").Stderr, "submodule lib", "berth/"+name)
		w.OK("rm", "--force", name)
		w.Script("git -C lib reflog expire --expire=now --all; git -C lib gc -q --prune=now; git submodule -q update")
		e2e.Equal(t, "the file", w.Read("lib/new"), name+"\n")
	}
}

func TestTheUsersOwnWorkInAWorktreeIsRestored(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	tree := w.In(w.Create("fix", "worktree").HostPath)
	const state = "git status --short --branch; git rev-parse HEAD; git show :staged; cat \"$(git rev-parse --git-path modules/own)\""
	for _, step := range []string{
		`echo one > staged; git add staged; echo two > staged; d=$(git rev-parse --git-path modules); mkdir "$d"; echo own > "$d/own"`,
		"git switch -q --detach; git commit -qm Mine",
	} {
		tree.Script(step)
		want, said := tree.Script(state), w.Run("rm", "fix").Stderr
		if step[0] == 'g' {
			e2e.WantIn(t, said, "your own commits on the detached HEAD")
		}
		w.Script("git reflog expire --expire=now --all; git gc -q --prune=now")
		rig.WriteFile(t, tree.File("late"), "saved by an editor")
		e2e.WantIn(t, w.Run("restore", "fix").Stderr, "after the removal")
		e2e.Equal(t, "the worktree", tree.Script(state), want)
	}
	strays, _ := filepath.Glob(filepath.Join(w.Worktrees(), "*", "*", "late"))
	e2e.Equal(t, "the files saved late", len(strays), 2)
}

func TestABranchThatIsBeingRebasedOrBisectedIsLeftAlone(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	checkOut(w, "worktree").work("echo a > a; git add a; git commit -qm A")
	w.Commit("one", "")
	head := w.Commit("two", "")
	for doing, steps := range map[string][2]string{
		"rebased":  {"git rebase -q --exec false HEAD~1 || true", "git rebase --abort"},
		"bisected": {"git bisect start HEAD HEAD~2", "git bisect reset"},
	} {
		w.Script(steps[0])
		if doing == "rebased" {
			w.Fails(1, e2e.Argv("merge fix"), "main is being rebased")
		}
		w.Fails(1, e2e.Argv("create other --branch main"), "main is being "+doing)
		e2e.Equal(t, "the branch", w.Git("rev-parse", "main"), head)
		w.Script(steps[1])
	}
}

func TestAFileTakenOutOfGitAndIgnoredStaysOut(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit(".env", "SECRET=old\n")
	checkOut(w, "clone").work("git rm -q --cached .env; echo .env > .gitignore; echo SECRET=new > .env")
	e2e.WantIn(t, w.OK("diff", "fix"), "deleted file")
	w.OK("merge", "fix", "--commit")
	e2e.Equal(t, "tracked", w.Git("ls-files", ".*"), ".gitignore")
}

func TestAnUpdateWhoseHookHangsCanBeCancelled(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	checkOut(w, "worktree").work(`h=$(git rev-parse --git-path hooks/post-merge); printf '#!/bin/sh\ntouch started; exec sleep 987\n' > "$h"; chmod +x "$h"`)
	w.Commit("new", "")
	update := w.Command("update", "fix")
	rig.Must(t, update.Start())
	started := filepath.Join(w.OK("path", "fix"), "started")
	rig.Eventually(t, "the hook runs", func() bool { _, err := os.Stat(started); return err == nil })
	rig.Must(t, update.Process.Signal(syscall.SIGINT))
	_ = update.Wait()
	w.OK("status", "fix")
	e2e.Equal(t, "hooks left running", w.Sleepers("fix", "987"), 0)
}

func TestTheConfigLockOfAKilledBerthIsCleared(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	gone := w.Program("true")
	rig.Must(t, gone.Start())
	for _, name := range []string{"unreaped", "reaped"} {
		rig.Must(t, os.Symlink(fmt.Sprint("held-by-berth-", gone.Process.Pid), w.File(".git/config.lock")))
		w.Create(name, "clone")
		w.Git("config", "my.key", name)
		_ = gone.Wait() // the second time it has nothing to wait for
	}

	rig.WriteFile(t, w.File(".git/config.lock"), "")
	w.Fails(1, e2e.Argv("create other --checkout clone"), "another git holds")
	rig.Must(t, os.Remove(w.File(".git/config.lock")))
}
