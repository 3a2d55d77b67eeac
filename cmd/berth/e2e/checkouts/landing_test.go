//go:build linux

package checkouts_test

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestAMergeStopsIfTheWorkHasChangedSinceItWasShown(t *testing.T) {
	onEachKind(t, withFiles, func(c checkedOut) {
		c.work(e2e.Commits("a"))
		shown := c.listing().Revision
		for _, change := range []string{"git commit -q --allow-empty -m Unseen", "git commit -q --amend -m Other", "echo b > b"} {
			head := c.work("git rev-parse HEAD; " + change)
			c.refuses("merge fix --commit --if-revision "+shown, "has changed since it was shown")
			c.refuses("apply fix --if-revision "+shown, "has changed since it was shown")
			c.work("git reset -q --hard " + head + "; git clean -qf")
		}
		c.Fails(2, []string{"merge", "fix", "--if-revision", ""}, "empty")
		c.Commit("elsewhere", "")
		c.OK("merge", "fix", "--if-revision", shown)
	})
}

func TestAHookThatChangesTheCommitStopsTheMerge(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work(`echo a > a; hook=$(git rev-parse --git-path hooks)/pre-commit; mkdir -p "${hook%/*}"
		printf '#!/bin/sh\necho unseen > unseen; git add unseen\n' > "$hook"; chmod +x "$hook"`)
	c.refuses("merge fix --commit", "by a hook", "unseen")
}

func TestAMergeStopsIfTheTargetLosesACommitMeanwhile(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit("key", "secret\n")
	gate := w.NewGate()
	w.Create("fix", "worktree", "--mount", gate.Dir)
	w.Sh("fix", `echo a > a; hook=$(git rev-parse --git-path hooks)/pre-commit; mkdir -p "${hook%/*}"; echo '`+gate.Script+`' > "$hook"; chmod +x "$hook"`)
	merge := w.Background("merge", "fix", "--commit")
	gate.AwaitReached()
	w.Git("reset", "-q", "--hard", "HEAD~1")
	gate.Open()
	e2e.WantIn(t, merge().Stderr, "has changed against the target, in key")
	e2e.Equal(t, "the file is back", rig.Exists(w.File("key")), false)
}

func TestAFileThatTheUserHadBeforeAnApplyIsNeverTakenBack(t *testing.T) {
	c := worktreeWithFiles(t)
	c.Script("echo mine > notes")
	c.work("echo mine > notes; echo a > a; echo b > b")
	c.OK("apply", "fix")
	c.OK("discard", "fix", "notes", "b")
	e2e.WantIn(t, c.Run("merge", "fix", "--commit").Stderr, "takes back what was applied to b")
	e2e.Equal(t, "the user's tree", c.Git("status", "--short"), "?? notes")
}

func TestEncryptionRulesAreTheTargetsAndTheUsersLatest(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Git("branch", "older")
	w.Commit(".gitattributes", "vault filter=git-crypt\n")
	c := checkOut(w, "clone")
	c.work("git config filter.git-crypt.clean cat; " + e2e.Commits("vault") + e2e.Commits("later"))
	w.Git("switch", "-q", "older")
	e2e.Equal(t, "the files in clear", fmt.Sprint(c.listing().Problems[0].Paths), "[vault]")
	w.Script("echo 'later filter=git-crypt' > .git/info/attributes")
	e2e.Equal(t, "with a new rule", fmt.Sprint(c.listing().Problems[0].Paths), "[later vault]")
}

func TestADryRunShowsTheResultWithItsConflicts(t *testing.T) {
	onEachKind(t, withFiles, func(c checkedOut) {
		c.work("sed -i s/^1$/one/ lines; git commit -qam One; echo a > a")
		before := c.userState()
		e2e.WantIn(c, c.OK("merge", "fix", "--commit", "--rm", "--dry-run"), "One", "lines", "main would be fast-forwarded")
		e2e.WantIn(c, c.OK("apply", "fix", "--dry-run"), "would write "+c.prefix+"a")
		e2e.Equal(c, "the two sides", c.userState()+c.shown(), before+"commit One, a +1 -0 uncommitted, lines +1 -1")
		for _, mine := range []string{"sed -i s/^1$/mine/ lines", "git commit -qam Mine"} {
			c.Script(mine)
			for _, command := range []string{"merge fix --commit --dry-run", "apply fix --dry-run"} {
				got := c.Run(e2e.Argv(command)...)
				e2e.WantIn(c, fmt.Sprint(got.Stdout, "status ", got.Code), "\nconflict "+c.prefix+"lines\nstatus 1")
			}
		}
		c.refuses("merge fix --commit", "conflicts with main")
		e2e.Equal(c, "the work", c.shown(), "commit One, a +1 -0 uncommitted, lines +4 -0 conflicted")
	})
}

func TestARiskyFileLandsOnlyOnceItIsAccepted(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work(e2e.Commits(".envrc"))
	c.refuses("merge fix", ".envrc", "--accept-alerts")
	c.refuses("apply fix", ".envrc", "--accept-alerts")
	for _, answer := range [][2]string{{"n", "nothing was changed"}, {"late", "has changed"}, {"y", "fast-forwarded"}} {
		terminal := c.OpenTerminal("merge", "fix")
		e2e.WantIn(t, terminal.Await("[y/N]"), ".envrc")
		e2e.Equal(t, "it has landed before the answer", rig.Exists(c.File(".envrc")), false)
		if answer[0] == "late" {
			c.work(e2e.Commits("late"))
			answer[0] = "y"
		}
		terminal.Send(answer[0] + "\n")
		terminal.Await(answer[1])
	}
}

func TestAppliesThatComeTogetherTakeTurns(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("a", "worktree")
	w.Create("b", "clone")
	for round := range 4 {
		file := fmt.Sprint("file", round)
		var applying sync.WaitGroup
		codes := make([]int, 2)
		for _, name := range []string{"a", "b"} {
			w.Sh(name, "echo "+name+" > "+file)
		}
		for i, name := range []string{"a", "b"} {
			applying.Go(func() { codes[i] = w.Run("apply", name, file).Code })
		}
		applying.Wait()
		if got := fmt.Sprint(codes, w.Read(file)); got != "[0 1]a\n" && got != "[1 0]b\n" {
			t.Errorf("the exit codes and the file: %q", got)
		}
	}
}

func TestALineThatTheSandboxPutsBackIsPutBack(t *testing.T) {
	onEachKind(t, withFiles, func(c checkedOut) {
		c.work("sed -i 's/^1$/one/; s/^5$/five/' lines")
		c.OK("apply", "fix")
		c.Script("sed -i s/^10$/mine/ lines")
		c.work("sed -i s/five/5/ lines")
		c.OK("apply", "fix")
		e2e.Equal(c, "the file", e2e.OneLine(c.Read("lines")), "one 2 3 4 5 6 7 8 9 mine")

		c.work("sed -i s/one/uno/ lines; echo a > a")
		c.OK("merge", "fix", "--commit")
		e2e.Equal(c, "after the merge", e2e.OneLine(c.Read("lines")+c.Git("status", "--short")+" "+c.Git("show", "HEAD:lines")),
			"uno 2 3 4 5 6 7 8 9 mine M lines uno 2 3 4 5 6 7 8 9 10")
	})
}

func TestWhatWasAppliedIsNotInTheWayOfAMerge(t *testing.T) {
	onEachKind(t, withFiles, func(c checkedOut) {
		c.work("sed -i s/^1$/one/ lines; echo a > a; echo b > b; rm script; git add a; git commit -qm A")
		c.OK("apply", "fix")
		c.OK("merge", "fix", "--leave-uncommitted")
		e2e.Equal(c, "what is only applied", e2e.OneLine(c.Git("status", "--short")), "M lines D script ?? b")
		c.Git("add", "lines")
		c.work("rm b; echo 11 >> lines")
		c.OK("merge", "fix", "--commit")
		e2e.Equal(c, "the user's tree", c.Git("status", "--short")+c.Git("rev-parse", "HEAD"), c.work("git rev-parse HEAD"))
	})
}

func TestWorkOnTheUsersUncommittedFilesLandsAndTakesNoneAway(t *testing.T) {
	t.Parallel()
	for command, status := range map[string]string{"apply fix": "M lines ?? notes ?? plan", "merge fix --commit": "M lines ?? notes"} {
		t.Run(command, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			withFiles(w)
			w.Script("sed -i 's/^1$/dirty/; s/^9$/kept/' lines; echo mine > notes; echo mine > plan")
			w.Create("fix", "clone", "--include-dirty")
			w.Sh("fix", "sed -i 's/dirty/better/' lines; rm notes; echo better > plan")
			w.OK("apply", "fix", "lines")
			w.Sh("fix", "echo mine > notes")
			e2e.WantIn(t, w.Run("status", "fix").Stderr, "your own uncommitted changes, which fix started with: notes")
			w.Sh("fix", "rm notes")
			w.Sh("fix", "sed -i s/kept/9/ lines; sed -i s/better/dirty/ lines; sed -i s/^5$/five/ lines")
			w.OK(e2e.Argv(command)...)
			e2e.Equal(t, "the files", e2e.OneLine(w.Script("cat lines notes plan; git status --short")), "dirty 2 3 4 five 6 7 8 kept 10 mine better "+status)
		})
	}
}

func TestAFileThatGitWasToldNotToLookAtIsStillTheUsers(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work("sed -i s/^1$/one/ lines; git commit -qam One")
	for _, flag := range []string{"assume-unchanged", "skip-worktree"} {
		c.Script("git update-index --" + flag + " lines; sed -i s/^1$/mine/ lines")
		c.refuses("merge fix", "lines")
		c.refuses("apply fix", "lines")
		c.Script("git update-index --no-" + flag + " lines; git checkout -q lines")
	}
	c.work("echo more >> script; git commit -qam More")
	c.Script("git update-index --skip-worktree lines; git update-index --assume-unchanged script; echo private >> lines")
	c.OK("apply", "fix", "lines")
	c.OK("merge", "fix")
	e2e.Equal(t, "the flags and the file", c.Script("git ls-files -v lines script; git status --short; sed -n '1p;$p' lines"), "S lines\nh script\none\nprivate")
}

func TestAFileThatShouldBeEncryptedDoesNotLandInClear(t *testing.T) {
	onEachKind(t, func(w *e2e.World) {
		rig.Tool(w, "git-crypt")
		w.Script(`git-crypt init 2>/dev/null; echo 'vault/** filter=git-crypt diff=git-crypt' > .gitattributes; mkdir vault; echo old > vault/old.env
			git add .; git commit -qm Vault; git init -q --bare ../origin; git remote add origin ../origin; git push -q origin main`)
	}, func(c checkedOut) {
		e2e.WantIn(c, c.work("touch vault/old.env; git add -u; echo KEY=new > vault/new.env; ! git add . 2>&1"), "vault/new.env would be stored unencrypted")
		e2e.Equal(c, "the work", c.shown(), "vault/new.env +1 -0 uncommitted")
		c.refuses("merge fix --commit", "in clear", "vault/new.env")

		c.work("rm .gitattributes; git add vault/new.env .gitattributes; git commit -qm Clear")
		c.refuses("merge fix", "in clear")
		c.OK("apply", "fix", c.prefix+"vault")
		e2e.WantIn(c, c.Script("git add vault; git cat-file blob :vault/new.env; git reset -q; rm vault/new.env"), "GITCRYPT")
		c.work("git revert --no-edit HEAD >/dev/null")
		c.refuses("push fix", "in clear")
	})
}

func TestFilesAndRefsGetTheCallersUmask(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Script("umask 000; " + w.Berth + " create fix; " + w.Berth + " exec fix -- sh -c 'mkdir new; echo a > new/a; echo b > b; git add new; git commit -qm A'")
	w.Script("umask 077; " + w.Berth + " merge fix --leave-uncommitted; " + w.Berth + " apply fix")
	e2e.Equal(t, "the modes", e2e.OneLine(w.Script("stat -c %a new new/a b .git/refs/heads/main .git/index")), "700 600 600 600 600")
}

func TestASlowHookDelaysNobodyAndItsMergeCanBeCancelled(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	gate := w.NewGate()
	w.Create("fix", "worktree")
	w.Sh("fix", e2e.Commits("a"))
	for _, hook := range []string{"pre-commit", "post-merge", "post-index-change"} {
		rig.Must(t, os.WriteFile(w.File(".git/hooks/"+hook), []byte("#!/bin/sh\n[ "+hook+" = pre-commit ] || exit 0\n"+gate.Script), 0o755))
	}
	w.Create("shared", "shared", "--mount", gate.Dir)
	w.Sh("shared", "echo b > b")
	merge := w.Command("merge", "shared", "--commit")
	rig.Must(t, merge.Start())
	gate.AwaitReached()
	w.Create("meanwhile", "worktree")
	rig.Must(t, merge.Process.Signal(os.Interrupt))
	e2e.Equal(t, "the cancelled merge has failed", merge.Wait() != nil, true)
	w.OK("merge", "fix")
	e2e.Equal(t, "the history", w.Git("log", "-1", "--format=%s"), "a")
}

// The stand-in for git stops as the files are being written: it has written one, deleted one and cut one short.
func TestALandingThatIsKilledIsWholeOrNotBegun(t *testing.T) {
	t.Parallel()
	for _, verb := range []string{"merge", "apply"} {
		for _, victims := range []string{"host", "host and git"} {
			t.Run(verb+", "+victims, func(t *testing.T) {
				c := worktreeWithFiles(t)
				c.work("echo new > a; sed -i s/^1$/one/ lines; echo changed > script; git add .; git commit -qm Work")
				c.Script("echo mine >> README.md")
				before, gate, bin := c.userState(), c.NewGate(), rig.TempDir(t)
				halfway := "true"
				if victims != "host" {
					halfway = `git update-ref "$7" "$8" 2>/dev/null || true; echo new > a; rm script; echo one > lines`
				}
				rig.Must(t, os.WriteFile(bin+"/git", fmt.Appendf(nil, "#!/bin/sh\ncase \"$*\" in *'mv -f'*) (shift 3; %s); echo $$ > %s/pid; (%s) >/dev/null;; esac\nexec %s \"$@\"\n",
					halfway, bin, gate.Script, rig.Tool(t, "git")), 0o755))
				held := c.In(c.Project)
				held.AddEnv("PATH=" + bin + ":" + c.Env.Get("PATH"))
				landing := held.Background(verb, "fix")
				gate.AwaitReached()
				c.KillHost()
				landing()
				if victims != "host" {
					rig.Must(t, syscall.Kill(e2e.Decode[int](t, rig.ReadFile(t, bin+"/pid")), syscall.SIGKILL))
				}
				gate.Open()
				c.OK("status", "fix")
				if victims != "host" {
					e2e.Equal(t, "the user's tree", c.userState(), before)
					c.OK(verb, "fix")
				}
				e2e.Equal(t, "the files", e2e.OneLine(c.Script("head -qn1 a lines script; ls .git | grep -c -e lock -e berth || true")), "new one changed 0")
				c.work("git rm -q a; git commit -qm Less")
				c.OK(verb, "fix")
				e2e.Equal(t, "it has been recorded", rig.Exists(c.File("a")), false)
			})
		}
	}
}

func TestALandingThatCannotWriteAFileIsUndone(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	withFiles(w)
	w.BecomeOrdinary()
	c := checkOut(w, "worktree")
	c.work("echo a > a; echo 11 >> lines; echo b > src/b; git add .; git commit -qm Work")
	c.Script("chmod a-w src")
	c.refuses("merge fix", "nothing was changed", "src/b")
	c.refuses("apply fix", "nothing was changed", "src/b")
	c.Script("chmod u+w src")
	c.OK("merge", "fix")
}

func TestARunThatNeverGivesItsSignalIsNotMerged(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	head := w.Git("rev-parse", "HEAD")
	const prompt = "echo a >> a; git add a; git commit -qm A # When it is done, say <promise>COMPLETE</promise>"
	w.AgentRun("--merge", "--max-iterations", "2", "-p", prompt).Want(protocol.RunFailed, "completion signal", "not merged")
	e2e.Equal(t, "the target", w.Git("rev-parse", "HEAD"), head)
}

func TestAMergedRunSaysWhereTheTargetIs(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	got := w.Run("run", "--merge", "-p", e2e.Commits("a"))
	e2e.WantIn(t, got.Stdout+got.Stderr, "main is fast-forwarded to "+w.Git("rev-parse", "--short=12", "HEAD"))
}

func TestCommitsTakeTheirSubjectFromTheTask(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	subject := func() string { return w.Git("log", "-1", "--format=%s") }
	for flags, task := range map[string]string{"--squash": "Fix the login", "--commit": "Add a `test` for $HOME", "--commit --squash": strings.Repeat("Long task ", 20)} {
		name := fmt.Sprint("file", len(task))
		script := e2e.Commits(name) + e2e.Commits(name+"b")
		if flags != "--squash" {
			script += "echo left > " + name
		}
		run := w.AgentRun("-p", "\n# "+task+"\n"+script)
		w.OK(append([]string{"merge", run.ID}, e2e.Argv(flags)...)...)
		if len(task) > 72 {
			task = strings.Repeat("Long task ", 6) + "Long..."
		}
		e2e.Equal(t, "the subject with "+flags, subject(), task)
	}
	w.Create("fix", "worktree")
	w.Sh("fix", e2e.Commits("first")+e2e.Commits("second"))
	w.OK("merge", "fix", "--squash")
	e2e.Equal(t, "without a task", w.Git("log", "-1", "--format=%B"), "first\n\n* second")
}
