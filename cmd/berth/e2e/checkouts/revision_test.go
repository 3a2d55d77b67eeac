//go:build linux

package checkouts_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// onEachKind is onEachCheckout on the native backend alone, for what does not depend on the backend.
func onEachKind(t *testing.T, prepare func(*e2e.World), test func(checkedOut)) {
	t.Parallel()
	for _, kind := range []string{"worktree", "clone", "mountless"} {
		t.Run(kind, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			prepare(w)
			test(checkOut(w, kind))
		})
	}
}

func worktreeWithFiles(t *testing.T) checkedOut {
	w := e2e.ParallelWorld(t, "native")
	withFiles(w)
	return checkOut(w, "worktree")
}

func (c checkedOut) listing() protocol.ChangesResult {
	c.Helper()
	return e2e.Decode[protocol.ChangesResult](c, c.OK("status", "fix", "--json"))
}

// shown is the commits' subjects and the changes with their flags, in one line.
func (c checkedOut) shown() string {
	c.Helper()
	var all []string
	listing := c.listing()
	for _, commit := range listing.Commits {
		all = append(all, "commit "+commit.Subject)
	}
	for _, change := range listing.Changes {
		text := fmt.Sprintf("%s +%d -%d", strings.TrimPrefix(change.Path, c.prefix), change.Added, change.Removed)
		if change.Uncommitted {
			text += " uncommitted"
		}
		if change.Conflicted {
			text += " conflicted"
		}
		all = append(all, text)
	}
	return strings.Join(all, ", ")
}

// userState is the user's branch, index and files.
func (c checkedOut) userState() string {
	c.Helper()
	return c.Script("git rev-parse HEAD; git ls-files -s; git status --short --ignored; git diff; git ls-files -oz | xargs -0r sha1sum 2>&1 || true; ls .git | grep -e lock -e berth || true")
}

// refuses checks that a command fails with these words, and leaves the user's tree as it is.
func (c checkedOut) refuses(command string, words ...string) {
	c.Helper()
	before := c.userState()
	c.Fails(1, e2e.Argv(command), words...)
	e2e.Equal(c, "the user's tree after "+command, c.userState(), before)
}

func TestACommitThatTheUserDroppedIsShownIfItWouldComeBack(t *testing.T) {
	onEachKind(t, func(w *e2e.World) { w.Commit("key", "secret\n") }, func(c checkedOut) {
		key := c.Git("rev-parse", "HEAD")
		c.Script("git reset -q --hard HEAD~1; git reflog expire --expire=now --all")
		c.work(e2e.Commits("other"))
		e2e.Equal(c, "the work", c.shown(), "commit other, commit Write key, key +1 -0, other +1 -0")
		e2e.WantIn(c, c.OK("diff", "fix"), "+secret")

		c.OK("discard", "fix", "--commit", key)
		c.OK("merge", "fix")
		e2e.Equal(c, "what has landed", c.Git("log", "--format=%s", "--", "key", "other"), "other")
	})
}

func TestWorkThatTheTargetHasIsNotShownHoweverItGotThere(t *testing.T) {
	t.Parallel()
	ways := map[string]string{
		"merge":  "git merge -q --no-edit berth/fix",
		"squash": "git merge -q --squash berth/fix >/dev/null; echo own > own; git add .; git commit -qm Squash",
		"rebase": "git cherry-pick main..berth/fix >/dev/null",
		"apply":  "$BERTH apply fix; git add .; git commit -qm Applied",
	}
	for name, way := range ways {
		t.Run(name, func(t *testing.T) {
			c := worktreeWithFiles(t)
			c.work("sed -i s/^1$/draft/ lines; touch tmp; git add .; git commit -qm One; sed -i 's/draft/one/; s/^4$/four/' lines; git rm -q tmp; echo a > a; git add .; git commit -qm Two")
			c.Script("sed -i s/^10$/ten/ lines; git commit -qam Meanwhile; BERTH=" + c.Berth + "; " + way)
			e2e.Equal(t, "after it has landed", c.shown(), "")
			c.Script("echo better > a; git commit -qam Better")
			e2e.Equal(t, "after the user has built on it", c.shown(), "")

			c.work("sed -i 's/one/uno/; s/four/4/' lines; git commit -qam Three")
			e2e.Equal(t, "later work", c.shown(), "commit Three, lines +2 -2")
			c.OK("merge", "fix", "--squash")
			e2e.Equal(t, "the files", e2e.OneLine(c.Read("lines")+c.Read("a")), "uno 2 3 4 5 6 7 8 9 ten better")
			e2e.Equal(t, "the branch that is kept", e2e.Decode[protocol.RemoveResult](t, c.OK("rm", "fix", "--json")).KeptBranch, "")
		})
	}
}

func TestASquashedRenameOfAFileThatTheTargetEditedIsNotShown(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work("git mv lines moved; git commit -qm Move")
	c.Script("sed -i s/^10$/ten/ lines; git commit -qam Meanwhile")
	c.OK("merge", "fix", "--squash")
	e2e.Equal(t, "the work", c.shown(), "")
	c.work("sed -i s/^1$/one/ moved")
	e2e.Equal(t, "later work", c.shown(), "moved +1 -1 uncommitted")
}

func TestASquashThatWasRevertedIsShownAgain(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work("sed -i s/^1$/one/ lines; git commit -qam One")
	c.Script("sed -i s/^10$/ten/ lines; git commit -qam Meanwhile")
	c.OK("merge", "fix", "--squash")
	c.Git("revert", "--no-edit", "HEAD")
	e2e.Equal(t, "the work", c.shown(), "commit One, lines +1 -1")
}

func TestTheSameEditElsewhereInAFileIsOtherWork(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit("code", w.Script(`for name in a b c d; do printf '%s\nif\nwrong\nfi\n' $name; done`))
	c := checkOut(w, "worktree")
	c.work("sed -i 3s/wrong/right/ code; git commit -qam First")
	c.Script("sed -i 11s/wrong/right/ code; git commit -qam Third")
	e2e.Equal(t, "the work", c.shown(), "commit First, code +1 -1")
}

func TestWorkThatAMergeOnTheTargetDroppedIsShown(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work("sed -i s/^1$/one/ lines; git commit -qam One")
	c.Script("git switch -qc side; sed -i s/^1$/one/ lines; git commit -qam Copy; git switch -q main; git merge -q --no-ff --no-edit -s ours side")
	e2e.Equal(t, "the work", c.shown(), "commit One, lines +1 -1")
}

func TestSquashedCommitsStayOutOfSightAndDoNotBringARejectedFile(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work("echo secret > key; echo a > a; git add .; git commit -qm 'commit 0123456789012345678901234567890123456789'")
	e2e.Equal(t, "the commits", len(c.listing().Commits), 1)
	c.OK("discard", "fix", "key")
	c.OK("merge", "fix", "--squash")
	c.work(e2e.Commits("more"))
	c.refuses("merge fix", "key", "as history")
	c.OK("update", "fix")
	e2e.Equal(t, "after an update", c.shown(), "commit Merge branch 'main', commit more, more +1 -0")
	c.refuses("merge fix", "key", "as history")
	c.OK("merge", "fix", "--squash")
	e2e.Equal(t, "the commits with the file", c.Git("log", "--format=%s", "--full-history", "--", "key"), "")
}

func TestACopiedFileStaysOutWhenTheSandboxDropsItsIgnoreRule(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit(".gitignore", ".env\n")
	w.Script("echo SECRET=1 > .env")
	w.Create("fix", "clone", "--copy", ".env")
	w.Sh("fix", "echo '*.pyc' > .gitignore")
	e2e.Equal(t, "the work", w.Status("fix"), "changed .gitignore")
}

func TestAnUpdateMovesSubmodulesAndTheirOldCommitsAreNoWork(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	addSubmodule(w, w.NewRepo("library"), "lib")
	for _, kind := range []string{"worktree", "clone"} {
		w.Create(kind, kind)
		w.Sh(kind, e2e.Commits(kind))
		bumped := w.Script("cd lib; " + e2e.Commits("for-"+kind) + "git rev-parse HEAD; cd ..; git commit -qam Bump")
		w.OK("update", kind)
		e2e.Equal(t, "the submodule inside", w.Sh(kind, "git -C lib rev-parse HEAD"), bumped)
		w.Sh(kind, "git -C lib checkout -q HEAD~1; echo more >> "+kind)
		e2e.Equal(t, "the work", w.Status(kind), "created "+kind)
		w.OK("merge", kind, "--commit")
		e2e.Equal(t, "the target's submodule", w.Git("rev-parse", "HEAD:lib"), bumped)
	}
}

func TestASandboxThatStartsAfreshLeavesWhatTheUserCommitted(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work("sed -i 's/^1$/one/; s/^5$/five/' lines; echo a > a")
	c.OK("apply", "fix")
	c.Script("git add .; git commit -qm Applied")
	c.work("sed -i s/five/5/ lines")
	e2e.Equal(t, "a line that is taken back", c.shown(), "lines +1 -1 uncommitted")
	c.work("git checkout -q .; rm a; sed -i s/^9$/nine/ lines")
	c.OK("merge", "fix", "--commit")
	e2e.Equal(t, "the files", e2e.OneLine(c.Read("lines")+c.Read("a")), "one 2 3 4 five 6 7 8 nine 10 a")
}

func TestASharedSandboxShowsItsCommitsButNotWhatWasPulled(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Script("git clone -q --bare . ../origin; git remote add origin ../origin; git fetch -q; git branch -qu origin/main; git clone -q ../origin ../team")
	c := checkOut(w, "shared")
	c.work(e2e.Commits("own"))
	w.Script("cd ../team; " + e2e.Commits("theirs") + "git push -q; cd -; git pull -q --rebase")
	e2e.Equal(t, "the work", c.shown(), "commit own, own +1 -0")
	c.OK("merge", "fix")
	e2e.Equal(t, "once it has been reviewed", c.shown(), "")
	c.work("git switch -qc side; " + e2e.Commits("more"))
	e2e.WantIn(t, c.Run("merge", "fix").Stderr, "moves main")
	e2e.Equal(t, "the target", w.Git("log", "-1", "--format=%s", "main")+c.shown(), "more")
}

func TestANestedRepositoryLandsAsItsFiles(t *testing.T) {
	const generate = `mkdir -p web/deep; cd web; git init -q; echo built > .gitignore; touch built app.log; echo app > app
		git add .; git commit -qm Generated; git init -q deep; echo inner > deep/inner; cd ..; echo '*.log' > .gitignore`
	const files = ".gitignore\nweb/.gitignore\nweb/app\nweb/deep/inner"
	onEachKind(t, withFiles, func(c checkedOut) {
		c.work(generate)
		e2e.Equal(c, "the work", c.shown(), ".gitignore +1 -0 uncommitted, web/.gitignore +1 -0 uncommitted, web/app +1 -0 uncommitted, web/deep/inner +1 -0 uncommitted")
		c.OK("apply", "fix")
		e2e.Equal(c, "what was applied", c.Git("ls-files", "--others"), files)
		c.Git("clean", "-qfdx")

		c.work("git add . 2>/dev/null; git commit -qm Pointer")
		c.refuses("merge fix", "not committed", "web/app")
		e2e.WantIn(c, c.Run("merge", "fix", "--leave-uncommitted").Stderr, "only a pointer")
		c.OK("merge", "fix", "--commit", "--rm")
		e2e.Equal(c, "what was merged", c.Git("ls-files", ".gitignore", "web")+c.Read("web/deep/inner"), files+"inner\n")
	})
}

func TestAWorktreeInTheWorkspaceIsNotTakenForFiles(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work("git worktree add -q side")
	listing := c.listing()
	e2e.Equal(t, "the changes", len(listing.Changes), 0)
	e2e.WantIn(t, strings.Join(listing.Notes, "\n"), "do not land: side")
	e2e.WantIn(t, c.Run("merge", "fix", "--commit").Stderr, "do not land: side")
}

func TestAChangeThatIsUndoneInTheFileStaysInSight(t *testing.T) {
	onEachKind(t, withFiles, func(c checkedOut) {
		c.work("echo 11 >> lines; git commit -qam More; git show HEAD~1:lines > lines")
		e2e.Equal(c, "the work", c.shown(), "commit More, lines +0 -0 uncommitted")
		c.refuses("merge fix", "not committed", "lines")
		c.work("git checkout -q lines; git rm -q script")
		e2e.Equal(c, "a deletion that is only staged", c.shown(), "commit More, lines +1 -0, script +0 -1 uncommitted")
	})
}

func TestLargeFilesAreOneLineAndAllTextShows(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work("head -c 20000000 /dev/urandom > a.bin; truncate -s 1G huge; seq 3000000 > m.txt; echo last > z.txt")
	patch := c.OK("diff", "fix")
	e2e.WantIn(t, patch, "and b/a.bin differ", "and b/huge differ", "\n+3000000\n", "\n+last")
	e2e.WantIn(t, e2e.OneLine(c.OK("status", "fix")), "a.bin binary", "huge not counted", "m.txt +3000000 -0")
	e2e.WantIn(t, c.OK("diff", "fix", "--json", "a.bin", "z.txt"), "+last")

	before := c.listing().Revision
	c.work("rm a.bin m.txt; truncate -s 70M huge; echo end >> huge")
	c.refuses("apply fix --if-revision "+before, "has changed")
	c.OK("apply", "fix", "--if-revision", c.listing().Revision)
	e2e.Equal(t, "the applied file", c.Script("sha1sum huge"), c.work("sha1sum huge"))
	c.work("echo more >> huge")
	c.OK("merge", "fix", "--commit")
	e2e.Equal(t, "the merged file", c.Script("sha1sum huge; git status --short"), c.work("sha1sum huge"))
}

func TestThousandsOfFilesAreCountedAndCompared(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work("mkdir many; cd many; for n in $(seq 5100); do echo $n > $n; done; cd ..; echo theirs > zz")
	c.Create("other", "worktree")
	c.Sh("other", "echo other > zz")
	listing := c.listing()
	e2e.Equal(t, "the files with one new line", len(slices.DeleteFunc(listing.Changes, func(f protocol.FileChange) bool { return f.Added != 1 })), 5101)
	e2e.Equal(t, "the overlaps", fmt.Sprint(listing.Overlaps), "[{zz [fix other] false}]")
}

func TestPathsAreTakenAsGitTakesThem(t *testing.T) {
	c := worktreeWithFiles(t)
	first := c.Checkpoint("fix")
	c.work("echo top >> README.md; echo inner > src/README.md")
	below := c.In(c.File("src"))
	for typed, want := range map[string]string{"../README.md": "+top", "README.md": "+inner", ":/README.md": "+top", ".": "+inner", c.File("README.md"): "+top"} {
		patch := below.OK("diff", "fix", typed)
		e2e.WantIn(t, patch, want)
		e2e.Equal(t, "the files for "+typed, strings.Count(patch, "diff --git"), 1)
	}
	e2e.Equal(t, "an unchanged file", c.OK("diff", "fix", "lines"), "")
	for _, command := range []string{"diff fix", "diff fix --stat", "diff fix --from " + first, "apply fix", "discard fix"} {
		c.refuses(command+" README.md REDME.md", "REDME.md")
		c.refuses(command+" ../outside", "outside")
	}
	e2e.Equal(t, "from a subdirectory", below.OK("apply", "fix", "../README.md"), "README.md")
	e2e.Equal(t, "with -C", c.OK("-C", "src", "apply", "fix", "README.md"), "src/README.md")
}

func TestDiffCountsComparesAndPages(t *testing.T) {
	c := worktreeWithFiles(t)
	c.Git("branch", "old", "HEAD~1")
	c.Create("other", "clone")
	c.work("echo same > same; echo first > differs; git add .; git commit -qm Work")
	c.Sh("other", "echo same > same; echo second > differs")
	e2e.Equal(t, "the counts", e2e.OneLine(c.OK("diff", "fix", "--stat")), "created differs +1 -0 created same +1 -0 2 files changed, +2 -0")
	_, hunks, _ := strings.Cut(c.OK("diff", "fix", "--against", "other"), "@@ ")
	e2e.Equal(t, "against another sandbox", hunks, "-1 +1 @@\n-second\n+first")
	e2e.WantIn(t, c.OK("diff", "fix", "--against", "old", "--stat"), "script", "differs")
	e2e.WantIn(t, c.OK("diff", "fix", "--against", "main~1", "--stat"), "script", "differs")
	c.Fails(1, e2e.Argv("diff fix --against nothing"), "no sandbox and no branch")

	c.work(`printf '\033]0;title\007\n' > escape`)
	c.Git("config", "--global", "core.pager", "sed s/^/paged:/")
	terminal := c.OpenTerminal("diff", "fix")
	terminal.Await("+same")
	screen, raw := terminal.Shown()
	e2e.WantIn(t, screen, "paged:+first")
	e2e.Equal(t, "a file steers the terminal", strings.Contains(raw, "\033]0;"), false)
	e2e.Equal(t, "a pipe is paged", strings.Contains(c.OK("diff", "fix"), "paged:"), false)
}

func TestLookingLeavesNothingInTheUsersRepository(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	c := checkOut(w, "clone")
	c.work(e2e.Commits("a") + "echo b > b; echo '* -diff' > .gitattributes")
	w.Commit("meanwhile", "")
	const objects = "find .git -type f | sort"
	before := w.Script(objects) + w.RepoState()
	e2e.WantIn(t, w.OK("diff", "fix"), "\n+a\n", "\n+b")
	for _, command := range []string{"status fix", "merge fix --commit --dry-run", "apply fix --dry-run"} {
		w.OK(e2e.Argv(command)...)
	}
	e2e.Equal(t, "the repository", w.Script(objects)+w.RepoState(), before)
	e2e.Equal(t, "the sandbox's commits", c.work("git log -1 --format=%s"), "a")
}

func TestBranchesAreFollowedThroughARenameOrNeedAttention(t *testing.T) {
	c := worktreeWithFiles(t)
	c.Script("git branch -m main trunk; git branch -m berth/fix feature")
	c.work(e2e.Commits("a"))
	e2e.Equal(t, "the renamed branch", c.Git("log", "-1", "--format=%s", "feature"), "a")
	e2e.Equal(t, "the renamed target", c.listing().Target, "trunk")

	lock := c.In(c.OK("path", "fix")).Git("rev-parse", "--absolute-git-dir") + "/index.lock"
	rig.Must(t, os.WriteFile(lock, nil, 0o644))
	for name, breakIt := range map[string]string{"b": "true", "c": "git update-ref -d refs/heads/feature"} {
		c.Script(breakIt)
		c.work(e2e.Commits(name))
		for len(c.listing().Notes) > 0 {
			c.Script(commandsIn(c.listing().Notes[0])[0])
		}
		e2e.Equal(t, "after the remedy", c.Git("log", "-1", "--format=%s", "feature"), name)
	}

	c.Script("git switch -qc other; git branch -qD trunk")
	e2e.WantIn(t, c.shown(), "a +1 -0")
	c.runRemedy(c.listing().Problems[0].Hint, 0)
	e2e.Equal(t, "the new target", c.listing().Target+" "+c.Read("a"), "other a\n")
}
