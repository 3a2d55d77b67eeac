//go:build linux

package checkouts_test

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
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// checkedOut is a sandbox named fix that has the project's code.
type checkedOut struct {
	*e2e.World
	kind string
	// prefix is the project's place in the workspace.
	prefix string
}

func checkOut(w *e2e.World, kind string) checkedOut {
	if kind != "mountless" {
		w.Create("fix", kind)
		return checkedOut{w, kind, ""}
	}
	w.Create("fix", kind, "--repo", ".")
	return checkedOut{w, kind, "my project/"}
}

// work runs a script at the top of the project, inside.
func (c checkedOut) work(script string) string {
	c.Helper()
	return c.Sh("fix", "set -e; cd './"+c.prefix+"'; "+script)
}

// onEachCheckout runs a test on the checkouts whose work has to come back. prepare comes before the create.
func onEachCheckout(t *testing.T, prepare func(*e2e.World), test func(checkedOut)) {
	t.Parallel()
	for _, kind := range []string{"worktree", "clone", "mountless"} {
		t.Run(kind, func(t *testing.T) {
			e2e.OnEachBackend(t, func(w *e2e.World) {
				prepare(w)
				test(checkOut(w, kind))
			})
		})
	}
}

const tenLines = "1\n2\n3\n4\n5\n6\n7\n8\n9\n10\n"

func withFiles(w *e2e.World) {
	rig.WriteFile(w, w.File("lines"), tenLines)
	rig.WriteFile(w, w.File("old name"), strings.Repeat("moved\n", 20))
	w.Git("add", ".")
	w.Commit("script", "echo\n")
}

func TestEveryKindOfChangeSurvivesDiffApplyAndMerge(t *testing.T) {
	onEachCheckout(t, withFiles, func(c checkedOut) {
		c.work(`git mv "old name" "new name"; git rm -q README.md; git commit -qm Move
			chmod +x script; printf 'a\0\377' > binary; printf 'caf\351\n' > latin; ln -s lines link; rm -r src; echo now a file > src; echo 11 >> lines`)
		const describe = `find . -name .git -prune -o ! -type d -printf '%p %y %l ' -executable -printf x -o ! -type d -printf '' | tr ' ' '\n' | sort; cat binary latin lines src "new name"`
		want := c.work(describe)
		result := e2e.Decode[protocol.ChangesResult](c, c.OK("status", "fix", "--json"))
		var changes []string
		for _, change := range result.Changes {
			changes = append(changes, fmt.Sprint(change.Kind, " ", strings.TrimPrefix(change.Path, c.prefix), " ", change.Added,
				change.Removed, change.Binary, change.Uncommitted))
		}
		e2e.Equal(c, "the changes", strings.Join(changes, "\n"), `deleted README.md 0 1 false false
created binary 0 0 true true
created latin 1 0 false true
changed lines 1 0 false true
created link 1 0 false true
renamed new name 0 0 false false
changed script 0 0 false true
created src 1 0 false true
deleted src/main.go 0 1 false true`)
		e2e.Equal(c, "the commits", fmt.Sprint(len(result.Commits), result.Commits[0].Subject), "1Move")

		reset := func(how string) {
			c.Helper()
			e2e.Equal(c, "the user's tree after "+how, c.Must(c.Program("sh", "-c", describe)), want)
			c.Must(c.Program("sh", "-c", "git reset -q --hard && git clean -qfd"))
		}
		patch := c.Program("git", "apply", fmt.Sprint("-p", 1+strings.Count(c.prefix, "/")))
		patch.Stdin = strings.NewReader(c.Run("diff", "fix").Stdout)
		c.Must(patch)
		reset("diff")
		c.OK("apply", "fix")
		e2e.Equal(c, "what apply staged", c.Git("diff", "--cached"), "")
		reset("apply")
		e2e.Equal(c, "chosen paths", c.OK("apply", "fix", c.prefix+"lines", c.prefix+"link"), c.prefix+"lines\n"+c.prefix+"link")
		c.Must(c.Program("sh", "-c", "git reset -q --hard && git clean -qfd"))
		c.Fails(1, e2e.Argv("apply fix no/such"), "no change", "no/such")

		c.Fails(1, e2e.Argv("merge fix"), "not committed", "binary", "--commit")
		c.OK("merge", "fix", "--commit", "-m", "The rest")
		e2e.Equal(c, "the history", c.Git("log", "--format=%s", "-2"), "The rest\nMove")
		e2e.Equal(c, "the commit's id", c.Git("rev-parse", "HEAD"), c.work("git rev-parse HEAD"))
		e2e.Equal(c, "what is left to merge", c.Status("fix"), "")
		reset("merge")
	})
}

func TestTheUsersOwnWorkIsNeverOverwritten(t *testing.T) {
	onEachCheckout(t, withFiles, func(c checkedOut) {
		c.work("sed -i 's/^1$/one/' lines; echo theirs > fresh; echo theirs > local.cfg; git add .; git commit -qm Work")
		rig.WriteFile(c, c.File(".git/info/exclude"), "*.cfg\n")
		for name, content := range map[string]string{
			"lines": "mine\n" + tenLines[2:], "fresh": "mine", "local.cfg": "mine", "fresh/inner": "mine",
		} {
			rig.WriteFile(c, c.File(name), content)
			before := c.Git("status", "--short", "--ignored") + c.Git("rev-parse", "HEAD")
			for _, verb := range []string{"merge", "apply"} {
				c.Fails(1, []string{verb, "fix"}, "nothing was changed", strings.TrimSuffix(name, "/inner"))
			}
			e2e.Equal(c, "the user's tree", c.Git("status", "--short", "--ignored")+c.Git("rev-parse", "HEAD")+c.Read(name), before+content)
			c.Must(c.Program("sh", "-c", "git checkout -q . && git clean -qfdx"))
		}

		rig.WriteFile(c, c.File("lines"), tenLines+"mine\n")
		c.OK("apply", "fix")
		c.work("sed -i 's/^one$/uno/' lines")
		c.OK("apply", "fix")
		e2e.Equal(c, "after applying twice beside the user's own change", c.Read("lines"), "uno\n"+tenLines[2:]+"mine\n")
	})
}

func TestAConflictChangesNothingAndUpdateLeavesItInside(t *testing.T) {
	onEachCheckout(t, withFiles, func(c checkedOut) {
		c.work("sed -i 's/^1$/theirs/' lines; git commit -qam Theirs")
		head := c.Commit("lines", "ours\n"+tenLines[2:])
		e := c.Editor()
		refused := e.Reply(e.Request("changes/merge", e2e.Obj{"sandbox": "fix"})).Error
		e2e.Equal(c, "the error", fmt.Sprint(refused.Data.Kind, refused.Data.Paths), "conflict[lines]")
		e2e.Equal(c, "the user's tree", c.Git("status", "--short")+c.Git("rev-parse", "HEAD"), head)

		got := c.Run("update", "fix")
		e2e.Equal(c, "the update", fmt.Sprint(got.Code, " ", got.Stdout), "1 conflict "+c.prefix+"lines\n")
		c.Fails(1, e2e.Argv("merge fix --commit"), "not solved")
		c.work("grep -q '<<<<' lines; git checkout -q --theirs lines; echo both >> lines; git commit -qam Solve")
		e2e.Equal(c, "the work since the update", c.Status("fix"), "changed "+c.prefix+"lines")

		c.Commit("other", "meanwhile")
		rig.WriteFile(c, c.File("README.md"), "not committed")
		c.OK("merge", "fix")
		e2e.Equal(c, "the merge", fmt.Sprint(len(strings.Fields(c.Git("log", "-1", "--format=%P"))), c.Read("lines"), c.Read("README.md")),
			"2ours\n"+tenLines[2:]+"both\nnot committed")

		c.work("echo a > a; git add a; git commit -qm A; echo dirty > b")
		c.OK("update", "fix", "--rebase")
		e2e.Equal(c, "after a rebase", c.work("git rev-parse HEAD~1; cat other b"), c.Git("rev-parse", "HEAD")+"\nmeanwhiledirty")
	})
}

func TestSquashTwiceAndMergeElsewhere(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	withFiles(w)
	w.Git("branch", "release")
	c := checkOut(w, "worktree")
	for _, word := range []string{"first", "second"} {
		c.work("sed -i '1s/.*/draft/' lines; git commit -qam Draft; sed -i '1s/.*/" + word + "/' lines; git commit -qam Final")
		w.OK("merge", "fix", "--squash", "-m", word)
	}
	e2e.Equal(t, "the history", w.Git("log", "-3", "--format=%s")+" "+w.Read("lines")[:6], "second\nfirst\nWrite script second")
	e2e.WantIn(t, w.OK("merge", "fix", "--squash"), "already")
	c.work("touch stray")
	e2e.WantIn(t, w.Run("merge", "fix", "--into", "release", "--leave-uncommitted").Stderr, "stray")
	e2e.Equal(t, "the other branch", w.Git("rev-parse", "release"), w.Git("rev-parse", "berth/fix"))
	w.Fails(1, e2e.Argv("merge fix --into main~1"), "no branch")
}

func TestMergesThatComeTogetherAllLand(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	var merging sync.WaitGroup
	names := e2e.Argv("a b c d")
	for _, name := range names {
		w.Create(name, "worktree")
		w.Sh(name, "touch "+name)
	}
	for _, name := range names {
		merging.Go(func() { e2e.Equal(t, "the merge of "+name, w.Run("merge", name, "--commit", "--rm").Code, 0) })
	}
	merging.Wait()
	e2e.Equal(t, "the files and branches", w.Git("ls-files", "?")+w.Git("branch"), "a\nb\nc\nd* main")
}

func TestLookingDisturbsNoRunningGit(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	for _, name := range []string{"shared", "worktree"} {
		w.Create(name, name)
		const index = `"$(git rev-parse --git-path index)"`
		const identify = "stat -c '%i %y' " + index
		before := w.Sh(name, "touch README.md; echo new > new; "+identify)
		e2e.Equal(t, "the changes", w.Status(name), "created new")
		w.OK("diff", name)
		e2e.Equal(t, "the index", w.Sh(name, identify), before)
		w.Sh(name, "touch "+index+".lock")
		e2e.WantIn(t, w.OK("diff", name), "+new")
		w.Sh(name, "rm new "+index+".lock")
	}
}

func TestPlainGitFetchesFromAClone(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Git("config", "my.secret", "dummy")
		rig.WriteFile(w, w.File("untracked"), "")
		before := w.RepoState()
		e2e.Equal(w, "the remote", w.Create("fix", "clone").Remote, "berth-fix")
		w.Sh("fix", `test ! -e untracked -a ! -e .git/objects/info/alternates -a ! -e '`+w.Project+`' && ! git config my.secret`)
		head := w.Sh("fix", `git switch -qc side && git commit -q --allow-empty -m Side && git switch -q - && git commit -q --allow-empty -m Own &&
			git merge -q --no-edit side && git rev-parse HEAD`)
		plain := w.In(w.Project)
		plain.Env = protocol.Env{"HOME=" + w.Home, "PATH=/usr/bin:/bin", "GORACE=atexit_sleep_ms=0"}
		plain.Git("fetch", "-q", "berth-fix")
		e2e.Equal(w, "the merge", w.Git("rev-parse", "berth-fix/berth/fix"), head)

		head = w.Sh("fix", "git commit -q --allow-empty -m Later && git rev-parse HEAD")
		w.OK("stop", "fix")
		w.OK("host", "stop")
		plain.Git("fetch", "-q", "berth-fix")
		e2e.Equal(w, "when it was stopped", w.Git("rev-parse", "berth-fix/berth/fix"), head)

		e2e.WantIn(w, w.Run("rm", "--force", "fix").Stderr, "berth/fix has commits that are not merged")
		w.Git("branch", "-qD", "berth/fix")
		e2e.Equal(w, "the repository", w.RepoState(), before)
	})
}

func TestOnlyASharedCheckoutNeedsAProjectThatTheEngineCanSee(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	unseen := w.In(filepath.Join(rig.Docker(t).Unseen, "project"))
	rig.Must(t, os.Rename(w.Project, unseen.Project))
	unseen.Fails(1, e2e.Argv("create fix --checkout shared"), "cannot see", "clone")
	for _, checkout := range []string{"clone", "worktree"} {
		unseen.Create(checkout, checkout)
		unseen.Sh(checkout, "echo "+checkout+" >> README.md")
		unseen.OK("merge", checkout, "--commit")
	}
	e2e.Equal(t, "the file", unseen.Read("README.md"), "# A project\nclone\nworktree\n")
}

func TestAMountlessSandboxCoversEveryRepositoryAndWorktree(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		library := w.In(w.NewRepo("library"))
		w.Create("fix", "mountless", "--repo", "file://"+w.Project, "--repo", "../library")
		w.Sh("fix", `set -e; echo a >> "my project/README.md"; cd library; git commit -q --allow-empty -m Library
			git worktree add -q --detach /tmp/side; cd /tmp/side; echo b > b; git add b; git commit -qm Side
			git init -q ~/scratch; cd ~/scratch; echo c > c; git add c; git commit -qm Scratch; echo loose > /workspace/loose`)
		e2e.Equal(w, "the changes", w.Status("fix"), "created /home/agent/scratch/c, created /tmp/side/b, changed my project/README.md")
		e2e.WantIn(w, w.OK("diff", "fix"), "b/my project/README.md", "b/tmp/side/b", "b/home/agent/scratch/c")
		w.OK("fetch", "fix")
		e2e.Equal(w, "in the library", library.Git("log", "--no-walk=unsorted", "--format=%s", "berth-fix/library/main",
			"berth-fix/tmp-side/detached"), "Library\nSide")
		e2e.Equal(w, "in the project", w.Git("log", "--format=%s", "berth-fix/home-agent-scratch/main"), "Scratch")
		e2e.WantIn(w, w.Run("rm", "fix").Stderr, "uncommitted files in my project", "the branch main in library",
			"a detached HEAD in /tmp/side", "no commit holds: library/.git/worktrees, loose")

		w.Fails(1, e2e.Argv("create bad --checkout mountless --repo https://user:dummy@example.com/app"),
			"https://example.com/app holds a credential")
		w.Fails(1, e2e.Argv("create bad --checkout mountless --repo ./nothing"), "not a git repository")
		w.Fails(2, e2e.Argv("create bad --repo ."), "mountless")
	})
}

// The server is the test's own, on the host's loopback, which the proxy must refuse.
func TestARepositoryURLIsClonedThroughTheSandboxsNetwork(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	w.Fails(1, []string{
		"create", "--checkout", "mountless", "--env", "no_proxy=", "--env", "NO_PROXY=", "--repo", server.URL + "/app.git",
	}, "an address of the host itself", "`--allow "+server.Listener.Addr().String()+"`")
	w.WantNothingLeft()
}
