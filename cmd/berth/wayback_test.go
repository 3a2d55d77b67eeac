//go:build linux

package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// checkedOut is a sandbox named fix that has the project's code.
type checkedOut struct {
	*world
	kind string
	// prefix is the project's place in the workspace.
	prefix string
}

func (w *world) checkOut(kind string) checkedOut {
	if kind != "mountless" {
		w.create("fix", kind)
		return checkedOut{w, kind, ""}
	}
	w.create("fix", kind, "--repo", ".")
	return checkedOut{w, kind, "my project/"}
}

// work runs a script at the top of the project, inside.
func (c checkedOut) work(script string) string {
	c.Helper()
	return c.sh("fix", "set -e; cd './"+c.prefix+"'; "+script)
}

// onEachCheckout runs a test on the checkouts whose work has to come back. prepare comes before the create.
func onEachCheckout(t *testing.T, prepare func(*world), test func(checkedOut)) {
	t.Parallel()
	for _, kind := range []string{"worktree", "clone", "mountless"} {
		t.Run(kind, func(t *testing.T) {
			onEachBackend(t, func(w *world) {
				prepare(w)
				test(w.checkOut(kind))
			})
		})
	}
}

const tenLines = "1\n2\n3\n4\n5\n6\n7\n8\n9\n10\n"

func withFiles(w *world) {
	rig.WriteFile(w, w.file("lines"), tenLines)
	rig.WriteFile(w, w.file("old name"), strings.Repeat("moved\n", 20))
	w.git("add", ".")
	w.commit("script", "echo\n")
}

func TestEveryKindOfChangeSurvivesDiffApplyAndMerge(t *testing.T) {
	onEachCheckout(t, withFiles, func(c checkedOut) {
		c.work(`git mv "old name" "new name"; git rm -q README.md; git commit -qm Move
			chmod +x script; printf 'a\0\377' > binary; printf 'caf\351\n' > latin; ln -s lines link; rm -r src; echo now a file > src; echo 11 >> lines`)
		const describe = `find . -name .git -prune -o ! -type d -printf '%p %y %l ' -executable -printf x -o ! -type d -printf '' | tr ' ' '\n' | sort; cat binary latin lines src "new name"`
		want := c.work(describe)
		result := decode[protocol.ChangesResult](c, c.ok("status", "fix", "--json"))
		var changes []string
		for _, change := range result.Changes {
			changes = append(changes, fmt.Sprint(change.Kind, " ", strings.TrimPrefix(change.Path, c.prefix), " ", change.Added, change.Removed, change.Binary, change.Uncommitted))
		}
		equal(c, "the changes", strings.Join(changes, "\n"), `deleted README.md 0 1 false false
created binary 0 0 true true
created latin 1 0 false true
changed lines 1 0 false true
created link 0 0 false true
renamed new name 0 0 false false
changed script 0 0 false true
created src 1 0 false true
deleted src/main.go 0 1 false true`)
		equal(c, "the commits", fmt.Sprint(len(result.Commits), result.Commits[0].Subject), "1Move")

		reset := func(how string) {
			c.Helper()
			equal(c, "the user's tree after "+how, c.must(c.program("sh", "-c", describe)), want)
			c.must(c.program("sh", "-c", "git reset -q --hard && git clean -qfd"))
		}
		patch := c.program("git", "apply", fmt.Sprint("-p", 1+strings.Count(c.prefix, "/")))
		patch.Stdin = strings.NewReader(c.run("diff", "fix").stdout)
		c.must(patch)
		reset("diff")
		c.ok("apply", "fix")
		equal(c, "what apply staged", c.git("diff", "--cached"), "")
		reset("apply")
		equal(c, "chosen paths", c.ok("apply", "fix", c.prefix+"lines", c.prefix+"link"), c.prefix+"lines\n"+c.prefix+"link")
		c.must(c.program("sh", "-c", "git reset -q --hard && git clean -qfd"))
		c.fails(1, argv("apply fix no/such"), "no change", "no/such")

		c.fails(1, argv("merge fix"), "not committed", "binary", "--commit")
		c.ok("merge", "fix", "--commit", "-m", "The rest")
		equal(c, "the history", c.git("log", "--format=%s", "-2"), "The rest\nMove")
		equal(c, "the commit's id", c.git("rev-parse", "HEAD"), c.work("git rev-parse HEAD"))
		equal(c, "what is left to merge", c.status("fix"), "")
		reset("merge")
	})
}

func TestTheUsersOwnWorkIsNeverOverwritten(t *testing.T) {
	onEachCheckout(t, withFiles, func(c checkedOut) {
		c.work("sed -i 's/^1$/one/' lines; echo theirs > fresh; echo theirs > local.cfg; git add .; git commit -qm Work")
		rig.WriteFile(c, c.file(".git/info/exclude"), "*.cfg\n")
		for name, content := range map[string]string{"lines": "mine\n" + tenLines[2:], "fresh": "mine", "local.cfg": "mine", "fresh/inner": "mine"} {
			rig.WriteFile(c, c.file(name), content)
			before := c.git("status", "--short", "--ignored") + c.git("rev-parse", "HEAD")
			for _, verb := range []string{"merge", "apply"} {
				c.fails(1, []string{verb, "fix"}, "nothing was changed", strings.TrimSuffix(name, "/inner"))
			}
			equal(c, "the user's tree", c.git("status", "--short", "--ignored")+c.git("rev-parse", "HEAD")+c.read(name), before+content)
			c.must(c.program("sh", "-c", "git checkout -q . && git clean -qfdx"))
		}

		rig.WriteFile(c, c.file("lines"), tenLines+"mine\n")
		c.ok("apply", "fix")
		c.work("sed -i 's/^one$/uno/' lines")
		c.ok("apply", "fix")
		equal(c, "after applying twice beside the user's own change", c.read("lines"), "uno\n"+tenLines[2:]+"mine\n")
	})
}

func TestAConflictChangesNothingAndUpdateLeavesItInside(t *testing.T) {
	onEachCheckout(t, withFiles, func(c checkedOut) {
		c.work("sed -i 's/^1$/theirs/' lines; git commit -qam Theirs")
		head := c.commit("lines", "ours\n"+tenLines[2:])
		e := c.editor()
		refused := e.reply(e.request("changes/merge", obj{"sandbox": "fix"})).Error
		equal(c, "the error", fmt.Sprint(refused.Data.Kind, refused.Data.Paths), "conflict[lines]")
		equal(c, "the user's tree", c.git("status", "--short")+c.git("rev-parse", "HEAD"), head)

		got := c.run("update", "fix")
		equal(c, "the update", fmt.Sprint(got.code, " ", got.stdout), "1 conflict "+c.prefix+"lines\n")
		c.fails(1, argv("merge fix --commit"), "not solved")
		c.work("grep -q '<<<<' lines; git checkout -q --theirs lines; echo both >> lines; git commit -qam Solve")
		equal(c, "the work since the update", c.status("fix"), "changed "+c.prefix+"lines")

		c.commit("other", "meanwhile")
		rig.WriteFile(c, c.file("README.md"), "not committed")
		c.ok("merge", "fix")
		equal(c, "the merge", fmt.Sprint(len(strings.Fields(c.git("log", "-1", "--format=%P"))), c.read("lines"), c.read("README.md")), "2ours\n"+tenLines[2:]+"both\nnot committed")

		c.work("echo a > a; git add a; git commit -qm A; echo dirty > b")
		c.ok("update", "fix", "--rebase")
		equal(c, "after a rebase", c.work("git rev-parse HEAD~1; cat other b"), c.git("rev-parse", "HEAD")+"\nmeanwhiledirty")
	})
}

func TestSquashTwiceAndMergeElsewhere(t *testing.T) {
	w := parallelWorld(t, "native")
	withFiles(w)
	w.git("branch", "release")
	c := w.checkOut("worktree")
	for _, word := range []string{"first", "second"} {
		c.work("sed -i '1s/.*/draft/' lines; git commit -qam Draft; sed -i '1s/.*/" + word + "/' lines; git commit -qam Final")
		w.ok("merge", "fix", "--squash", "-m", word)
	}
	equal(t, "the history", w.git("log", "-3", "--format=%s")+" "+w.read("lines")[:6], "second\nfirst\nWrite script second")
	wantIn(t, w.ok("merge", "fix", "--squash"), "already")
	c.work("touch stray")
	wantIn(t, w.run("merge", "fix", "--into", "release", "--leave-uncommitted").stderr, "stray")
	equal(t, "the other branch", w.git("rev-parse", "release"), w.git("rev-parse", "berth/fix"))
	w.fails(1, argv("merge fix --into main~1"), "no branch")
}

func TestMergesThatComeTogetherAllLand(t *testing.T) {
	w := parallelWorld(t, "native")
	var merging sync.WaitGroup
	names := argv("a b c d")
	for _, name := range names {
		w.create(name, "worktree")
		w.sh(name, "touch "+name)
	}
	for _, name := range names {
		merging.Go(func() { equal(t, "the merge of "+name, w.run("merge", name, "--commit", "--rm").code, 0) })
	}
	merging.Wait()
	equal(t, "the files and branches", w.git("ls-files", "?")+w.git("branch"), "a\nb\nc\nd* main")
}

func TestLookingDisturbsNoRunningGit(t *testing.T) {
	w := parallelWorld(t, "native")
	for _, name := range []string{"shared", "worktree"} {
		w.create(name, name)
		const index = `"$(git rev-parse --git-path index)"`
		const identify = "stat -c '%i %y' " + index
		before := w.sh(name, "touch README.md; echo new > new; "+identify)
		equal(t, "the changes", w.status(name), "created new")
		w.ok("diff", name)
		equal(t, "the index", w.sh(name, identify), before)
		w.sh(name, "touch "+index+".lock")
		wantIn(t, w.ok("diff", name), "+new")
		w.sh(name, "rm new "+index+".lock")
	}
}

func TestPlainGitFetchesFromAClone(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.git("config", "my.secret", "dummy")
		rig.WriteFile(w, w.file("untracked"), "")
		before := w.repoState()
		equal(w, "the remote", w.create("fix", "clone").Remote, "berth-fix")
		w.sh("fix", `test ! -e untracked -a ! -e .git/objects/info/alternates -a ! -e '`+w.project+`' && ! git config my.secret`)
		head := w.sh("fix", `git switch -qc side && git commit -q --allow-empty -m Side && git switch -q - && git commit -q --allow-empty -m Own &&
			git merge -q --no-edit side && git rev-parse HEAD`)
		plain := w.in(w.project)
		plain.env = protocol.Env{"HOME=" + w.home, "PATH=/usr/bin:/bin", "GORACE=atexit_sleep_ms=0"}
		plain.git("fetch", "-q", "berth-fix")
		equal(w, "the merge", w.git("rev-parse", "berth-fix/berth/fix"), head)

		head = w.sh("fix", "git commit -q --allow-empty -m Later && git rev-parse HEAD")
		w.ok("stop", "fix")
		w.ok("host", "stop")
		plain.git("fetch", "-q", "berth-fix")
		equal(w, "when it was stopped", w.git("rev-parse", "berth-fix/berth/fix"), head)

		wantIn(w, w.run("rm", "--force", "fix").stderr, "berth/fix has commits that are not merged")
		w.git("branch", "-qD", "berth/fix")
		equal(w, "the repository", w.repoState(), before)
	})
}

func TestACloneNeedsNoPathThatTheEngineCanSee(t *testing.T) {
	w := parallelWorld(t, "docker")
	unseen := w.in(filepath.Join(rig.Docker(t).Unseen, "project"))
	rig.Must(t, os.Rename(w.project, unseen.project))
	unseen.fails(1, argv("create fix"), "cannot see", "clone")
	unseen.create("fix", "clone")
	unseen.sh("fix", "echo more >> README.md")
	unseen.ok("merge", "fix", "--commit")
	equal(t, "the file", unseen.read("README.md"), "# A project\nmore\n")
}

func TestAMountlessSandboxCoversEveryRepositoryAndWorktree(t *testing.T) {
	onEachBackend(t, func(w *world) {
		library := w.in(w.newRepo("library"))
		w.create("fix", "mountless", "--repo", "file://"+w.project, "--repo", "../library")
		w.sh("fix", `set -e; echo a >> "my project/README.md"; cd library; git commit -q --allow-empty -m Library
			git worktree add -q --detach /tmp/side; cd /tmp/side; echo b > b; git add b; git commit -qm Side
			git init -q ~/scratch; cd ~/scratch; echo c > c; git add c; git commit -qm Scratch; echo loose > /workspace/loose`)
		equal(w, "the changes", w.status("fix"), "created /home/agent/scratch/c, created /tmp/side/b, changed my project/README.md")
		wantIn(w, w.ok("diff", "fix"), "b/my project/README.md", "b/tmp/side/b", "b/home/agent/scratch/c")
		w.ok("fetch", "fix")
		equal(w, "in the library", library.git("log", "--no-walk=unsorted", "--format=%s", "berth-fix/library/main", "berth-fix/tmp-side/detached"), "Library\nSide")
		equal(w, "in the project", w.git("log", "--format=%s", "berth-fix/home-agent-scratch/main"), "Scratch")
		wantIn(w, w.run("rm", "fix").stderr, "uncommitted files in my project", "the branch main in library", "a detached HEAD in /tmp/side", "outside any repository: loose")

		w.fails(1, argv("create bad --checkout mountless --repo https://user:dummy@example.com/app"), "https://example.com/app holds a credential")
		w.fails(1, argv("create bad --checkout mountless --repo ./nothing"), "not a git repository")
		w.fails(2, argv("create bad --repo ."), "mountless")
	})
}

// The server is the test's own, on the host's loopback, which the proxy must refuse.
func TestARepositoryURLIsClonedThroughTheSandboxsNetwork(t *testing.T) {
	w := parallelWorld(t, "native")
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	w.fails(1, []string{"create", "--checkout", "mountless", "--env", "no_proxy=", "--env", "NO_PROXY=", "--repo", server.URL + "/app.git"}, "an address of the host itself", "`--allow "+server.Listener.Addr().String()+"`")
	w.wantNothingLeft()
}
