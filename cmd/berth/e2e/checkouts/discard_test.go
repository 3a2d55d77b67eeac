//go:build linux

package checkouts_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestDiscardingFilesTakesThemOutOfTheWorkAndCanBeUndone(t *testing.T) {
	onEachCheckout(t, withFiles, func(c checkedOut) {
		c.work(`git mv "old name" moved; echo 11 >> lines; mkdir new; echo a > new/a; git rm -q script; git add .; git commit -qm Work
			echo 12 >> lines; echo b > new/b; echo kept > kept; git add kept`)
		before := c.shown()
		result := e2e.Decode[protocol.DiscardResult](c, c.OK("discard", "fix", "--json", c.prefix+"lines", c.prefix+"new", c.prefix+"moved", c.prefix+"script"))
		e2e.Equal(c, "what is left", c.shown(), "commit Discard the changes to lines and 4 other files, commit Work, kept +1 -0 uncommitted")
		e2e.Equal(c, "inside", e2e.OneLine(c.work("git status --short; ls")), "A kept README.md kept lines old name script src")
		c.Rewind("fix", result.Undo)
		e2e.Equal(c, "after the rewind", c.shown(), before)
	})
}

func TestDiscardingHunksAsksAboutEach(t *testing.T) {
	onEachKind(t, func(w *e2e.World) { w.Commit("numbers", w.Script("seq 40")+"\n") }, func(c checkedOut) {
		c.work(`sed -i 's/^2$/a/; s/^12$/b/' numbers; git commit -qam Work; sed -i 's/^22$/c/; s/^32$/d/' numbers; printf 'caf\351\n' > zz`)
		c.Script("sed -i 1i0 numbers; git commit -qam Meanwhile")
		discard := c.Command("discard", "fix", "--patch")
		discard.Stdin = strings.NewReader("n\ny\ny\nn\ny\n")
		e2e.WantIn(c, c.Must(discard), "+b")
		e2e.Equal(c, "inside", e2e.OneLine(c.work("grep '[a-z]' numbers; git show HEAD:numbers | grep '[a-z]'; git status --short")), "a d a M numbers")
		c.OK("merge", "fix", "--commit")
		e2e.Equal(c, "what has landed", e2e.OneLine(c.Script("grep -e '[a-z]' -e ^0 numbers")), "0 a d")
		c.Fails(2, e2e.Argv("discard fix"), "needs paths")
	})
}

func TestDiscardingACommitTakesItOutOfTheHistory(t *testing.T) {
	onEachKind(t, withFiles, func(c checkedOut) {
		bad := c.work(e2e.Commits("a") + "sed -i s/^1$/bad/ lines; " + strings.Replace(e2e.Commits("key"), "add key", "add .", 1) + "git rev-parse HEAD")
		c.Commit("meanwhile", "")
		c.OK("update", "fix")
		c.work("sed -i s/^5$/five/ lines; git commit -qam Five; sed -i s/bad/worse/ lines")
		c.refuses("discard fix --commit "+bad, "builds on that", "lines")
		c.refuses("discard fix --commit "+c.Git("rev-parse", "HEAD"), "no commit")
		c.work("sed -i 's/worse/bad/; s/^9$/nine/' lines")
		c.OK("discard", "fix", "--commit", bad[:7])
		e2e.Equal(c, "the work", c.shown(), "commit Five, commit Merge branch 'main', commit a, a +1 -0, lines +2 -2 uncommitted")
		c.OK("merge", "fix", "--commit")
		e2e.Equal(c, "what has landed", c.Git("log", "--format=%s", "--full-history", "--", "key")+e2e.OneLine(c.Read("lines")), "1 2 3 4 five 6 7 8 nine 10")
	})
}

func TestAFileWhoseNameIsNotUTF8CanBeNamed(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work(`echo a > "$(printf 'caf\351')"; echo b > b`)
	c.OK("discard", "fix", "caf\xe9")
	e2e.Equal(t, "what is left", c.Status("fix"), "created b")
}

func TestDiscardingInASharedCheckoutAndASubmodule(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	addSubmodule(w, w.NewRepo("library"), "lib")
	for _, kind := range []string{"clone", "shared"} {
		w.Create(kind, kind)
		w.Sh(kind, "echo a >> README.md; cd lib; echo b > b; "+e2e.Commits("c")+"cd ..; git commit -qm Pointer lib")
		w.OK("discard", kind, "README.md", "lib/b")
		e2e.Equal(t, "the work", w.Status(kind), "changed lib, created lib/c")
		w.OK("discard", kind, "lib")
		e2e.Equal(t, "without the submodule's", w.Status(kind)+w.Sh(kind, "git status --short"), "")
	}
}

func TestRemovingARunDiscardsItsBranchAndRestoreBringsItBack(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"worktree", "clone"} {
		t.Run(kind, func(t *testing.T) {
			w := e2e.ScriptedWorld(t)
			w.ExpireSoon()
			run := w.AgentRun("--checkout", kind, "-p", e2e.Commits("a"))
			tip := w.Git("rev-parse", run.Branch)
			e2e.WantIn(t, w.Run("rm", run.ID).Stderr, "berth restore")
			e2e.Equal(t, "the branches", w.Git("branch"), "* main")
			w.Script("git reflog expire --expire=now --all; git gc -q --prune=now")
			w.Expire(run.Sandbox)
			w.OK("restore", run.ID)
			e2e.Equal(t, "the branch", w.Git("rev-parse", run.Branch), tip)
			w.OK("merge", run.ID)
			e2e.Equal(t, "it has landed", rig.Exists(w.File("a")), true)
		})
	}
}
