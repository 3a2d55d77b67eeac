//go:build linux

package checkouts_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestGitWorksInAWorktreeAndTheHostSeesEachCommit(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Git("remote", "add", "origin", "https://user:dummy-token@example.com/app.git")
		linked := w.In(filepath.Join(w.Home, "linked"))
		w.Git("worktree", "add", "-qb", "side", linked.Project)
		for name, from := range map[string]*e2e.World{"fix": w, "from-linked": linked} {
			s := e2e.Decode[protocol.Sandbox](w, from.OK("create", name, "--json"))
			e2e.Equal(w, "the defaults", fmt.Sprint(s.Checkout, " ", s.Branch, " ", s.Target),
				"worktree berth/"+name+" "+from.Git("branch", "--show-current"))
			e2e.Equal(w, "the remote inside", w.Sh(name, "git remote get-url origin"), "https://example.com/app.git")
			e2e.Equal(w, "where a command starts", from.In(from.File("src")).Sh(name, "pwd"), s.Workspace+"/src")
			tree := w.In(s.HostPath)
			for _, script := range []string{
				"echo one >> README.md && git status --short | grep README && git commit -qam One",
				"echo two > two && git add . && git commit -q --amend -m Amended",
				"git commit -q --allow-empty -m Gone && git rebase -q --onto HEAD~1 HEAD",
			} {
				head := w.Sh(name, "{ "+script+"; } >/dev/null && git rev-parse HEAD")
				e2e.Equal(w, "the host's branch after "+script, w.Git("rev-parse", s.Branch), head)
				e2e.Equal(w, "the host's status", tree.Git("status", "--short"), "")
			}
			e2e.Equal(w, "the author", tree.Git("log", "-1", "--format=%an %ae %s"), "Test test@example.com Amended")
		}
		w.Git("fsck", "--strict")
	})
}

func TestCommitsTravelBothWaysWithNobodyAsking(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		s := w.Create("fix", "worktree")
		tree := w.In(s.HostPath)
		script := `until [ -e ~/go ]; do sleep 0.02; done; git commit -q --allow-empty -m Background
			until git log --format=%s | grep -q 'Write host'; do sleep 0.02; done; git status --short > ~/status; mv ~/status seen`
		w.OK("exec", "fix", "--detach", "--", "sh", "-c", script)
		w.Editor().Call("fs/write", e2e.Obj{"sandbox": "fix", "path": "~/go", "data": ""})
		rig.Eventually(w, "the commit reaches the host", func() bool { return w.Git("log", "-1", "--format=%s", s.Branch) == "Background" })
		tree.Commit("host", "by the user")
		rig.Eventually(w, "the host's commit arrives inside", func() bool { return rig.Exists(tree.File("seen")) })
		e2e.Equal(w, "the status inside", tree.Read("seen"), "")

		w.OK("stop", "fix")
		head := tree.Commit("later", "while it was stopped")
		w.OK("start", "fix")
		w.OK("status", "fix")
		e2e.Equal(w, "inside, after a start", w.Sh("fix", "git rev-parse HEAD"), head)
	})
}

func TestWhenBothSidesMoveBothTipsAreKept(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	tree := w.In(w.Create("fix", "worktree").HostPath)
	w.OK("exec", "fix", "--detach", "--", "sh", "-c",
		"until [ -e go ]; do sleep 0.02; done; git commit -q --allow-empty -m Inside; mv go done")
	w.OK("host", "stop")
	rig.WriteFile(t, tree.File("go"), "")
	rig.Eventually(t, "the commit is made inside", func() bool { return rig.Exists(tree.File("done")) })
	tree.Git("commit", "-q", "--allow-empty", "-m", "Outside")

	e2e.WantIn(t, w.Run("exec", "fix", "--", "true").Stderr, "both tips are kept", "berth-fix/berth/fix")
	e2e.Equal(t, "the tips on the host", w.Git("log", "--no-walk=unsorted", "--format=%s", "berth/fix", "berth-fix/berth/fix"),
		"Outside\nInside")
	merged := w.Sh("fix", "git merge -q --no-edit host/berth/fix && git rev-parse HEAD")
	e2e.Equal(t, "after merging inside", w.Git("rev-parse", "berth/fix"), merged)
	e2e.Equal(t, "the warning afterwards", w.Run("exec", "fix", "--", "true").Stderr, "")
}

func TestWhatGitDestroysInsideStaysInside(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		mine := w.In(filepath.Join(w.Home, "mine"))
		w.Git("worktree", "add", "-qb", "mine", mine.Project)
		w.Create("wild", "worktree")
		w.Create("other", "worktree")
		w.Sh("other", "echo work > file && git add . && git commit -qm Work")
		before := w.RepoState()
		w.Sh("wild", `git worktree prune && git branch -qD main mine && git config user.name Other && git reflog expire --expire=now --all &&
			git gc -q --prune=now && git fsck && ! rm -rf "$(cat "$(git rev-parse --git-dir)/objects/info/alternates")" 2>/dev/null`)
		e2e.Equal(w, "the host's repository", w.RepoState(), before)
		w.Git("fsck", "--strict")
		e2e.Equal(w, "the user's worktree", mine.Git("status", "--short", "--branch"), "## mine")
		e2e.Equal(w, "the other sandbox", w.Sh("other", "git fsck 2>/dev/null; git log --format=%s"), "Work\nBegin")
	})
}

func TestEightCreatesAtOnceAndOneThatFails(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		before := w.RepoState()
		clients := []*e2e.Editor{w.Editor(), w.Editor()}
		var ids [8]int
		for i := range ids {
			ids[i] = clients[i%2].Request("sandbox/create", e2e.Obj{})
		}
		// This fails late, when the branch and the worktree have been made.
		doomed := clients[0].Request("sandbox/create", e2e.Obj{"name": "doomed", "private": []string{"README.md/inner"}})
		branches := map[string]bool{}
		for i, id := range ids {
			branches[e2e.Decode[protocol.Sandbox](w, clients[i%2].Result(id)).Branch] = true
		}
		clients[0].WantError(doomed, -32803, protocol.KindRefused)
		e2e.Equal(w, "branches", len(branches), 8)
		e2e.Equal(w, "branches on the host", strings.Count(w.Git("branch"), "berth/"), 8)
		var removing sync.WaitGroup
		for _, s := range w.List() {
			removing.Go(func() { e2e.Equal(w, "removing", w.Run("rm", "--force", s.Name).Code, 0) })
		}
		removing.Wait()
		e2e.Equal(w, "the repository", w.RepoState(), before)
		w.WantNothingLeft()
	})
}

func TestChoosingTheBranchAndTheBase(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		first := w.Git("rev-parse", "HEAD")
		w.Git("branch", "release")
		w.Git("branch", "berth/taken")
		w.Commit("newer", "")
		const odd = "féat/a'b$x;y"
		w.Git("branch", odd, first)
		e2e.Equal(w, "an existing branch", w.Create("a", "worktree", "--branch", odd).Branch, odd)
		e2e.Equal(w, "what it has", w.Sh("a", "git commit -q --allow-empty -m A; git rev-parse HEAD~1"), first)
		e2e.Equal(w, "on the host", w.Git("log", "-1", "--format=%s", odd), "A")
		e2e.Equal(w, "the target of a base", w.Create("b", "worktree", "--base", "release").Target, "release")
		e2e.Equal(w, "a generated name that is taken", w.Create("taken", "worktree").Branch, "berth/taken-2")

		before := w.RepoState()
		w.Fails(1, e2e.Argv("create c --branch main"), "checked out at "+w.Project)
		w.Fails(1, []string{"create", "c", "--branch", odd}, "checked out at", "/worktrees/my project/a")
		w.Fails(1, e2e.Argv("create c --branch release/x"), "refs/heads/release")
		w.Fails(1, e2e.Argv("create c --base nowhere"), `"nowhere"`)
		w.Fails(1, e2e.Argv("create c --base=--all"), `"--all"`)
		w.Fails(2, e2e.Argv("create c --branch a..b"), "not a valid branch name")
		w.Fails(2, e2e.Argv("create c --checkout shared --branch x"), "worktree and clone")
		w.In(rig.TempDir(w)).Fails(1, e2e.Argv("create c"), "not in a git repository", "--checkout shared")
		empty := w.In(rig.TempDir(w))
		empty.Git("init", "-q")
		empty.Fails(1, e2e.Argv("create c"), "no commit", "--checkout shared")
		e2e.Equal(w, "the repository", w.RepoState(), before)

		w.OK("rm", "--force", "a", "b")
		e2e.Equal(w, "the branches", w.Git("branch", "--format=%(refname:short)"), "berth/taken\nberth/taken-2\n"+odd+"\nmain\nrelease")
	})
}

func TestUncommittedChangesAreWarnedOfOrBroughtAlong(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit("turns", "a file")
	w.Must(w.Program("sh", "-c",
		"echo more >> README.md; git rm -q src/main.go; rm turns; mkdir turns; echo in > turns/dir; echo new > new; chmod +x new; "+
			"ln -s new link"))
	before := w.Git("status", "--short")
	e2e.WantIn(t, w.Run("create", "plain").Stderr, "README.md", "--include-dirty")
	e2e.Equal(t, "without them", w.Status("plain"), "")
	for _, checkout := range []string{"worktree", "clone"} {
		e2e.Equal(t, "the warning", w.Run("create", checkout, "--checkout", checkout, "--include-dirty").Stderr, "")
		e2e.Equal(t, "with them", w.Status(checkout),
			"changed README.md, created link, created new, deleted src/main.go, deleted turns, created turns/dir")
		w.Sh(checkout, "test -x new -a -L link")
	}
	e2e.Equal(t, "the user's tree", w.Git("status", "--short"), before)
}

func addSubmodule(w *e2e.World, source, path string) {
	w.Git("-c", "protocol.file.allow=always", "submodule", "--quiet", "add", source, path)
	w.Git("-c", "protocol.file.allow=always", "submodule", "--quiet", "update", "--init", "--recursive")
	w.Git("commit", "-qm", "Add "+path)
}

func TestNestedSubmodules(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		middle := w.In(w.NewRepo("middle"))
		addSubmodule(middle, w.NewRepo("inner"), "deep")
		addSubmodule(w, middle.Project, "libs/middle")
		inner := w.In(w.File("libs/middle/deep"))
		before := w.RepoState() + inner.RepoState()
		for _, name := range []string{"worktree", "clone"} {
			s := w.Create(name, name)
			e2e.Equal(w, "at first", w.Sh(name, "cat libs/middle/deep/README.md; git status --short")+w.Status(name), "# A project")
			w.Sh(name, "echo edit >> libs/middle/deep/README.md")
			e2e.Equal(w, "the edit", w.Status(name), "changed libs/middle/deep/README.md")
			e2e.WantIn(w, w.OK("diff", name), "+++ b/libs/middle/deep/README.md", "+edit")
			e2e.WantIn(w, w.Run("rm", name).Stderr, "uncommitted files in libs/middle/deep: README.md")
			w.OK("restore", name)
			e2e.Equal(w, "applying it", w.OK("apply", name), "libs/middle/deep/README.md")
			inner.Git("checkout", "-q", ".")

			head := w.Sh(name, "cd libs/middle/deep && git commit -qam Edit && cd .. && git commit -qam Bump && cd .. "+
				"&& git commit -qam Bump; git -C middle/deep rev-parse HEAD")
			w.OK("fetch", name)
			e2e.Equal(w, "the commit in the user's submodule", inner.Git("log", "-1", "--format=%s", head), "Edit")
			if s.HostPath != "" {
				e2e.Equal(w, "the host's status", w.In(s.HostPath).Git("status", "--short"), "")
			}
			w.OK("rm", "--force", name)
			for _, repo := range []*e2e.World{w, w.In(w.File("libs/middle")), inner} {
				repo.Git("branch", "-qD", s.Branch)
			}
		}
		e2e.Equal(w, "the repositories", w.RepoState()+inner.RepoState(), before)
	})
}

// useLFS commits a large file, and returns its content.
func useLFS(w *e2e.World) string {
	rig.Tool(w, "git-lfs")
	w.Git("lfs", "install", "--skip-repo")
	w.Commit(".gitattributes", "*.bin filter=lfs diff=lfs merge=lfs -text\n")
	w.Commit("big.bin", "real\x00bytes")
	return "real\x00bytes"
}

func TestLargeFiles(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		content := useLFS(w)
		for _, name := range []string{"worktree", "clone"} {
			e2e.Equal(w, "the warnings", w.Run("create", name, "--checkout", name).Stderr, "")
			e2e.Equal(w, "the file", w.Sh(name, "cat big.bin; git status --short"), content)
			w.Sh(name, "echo from "+name+" > "+name+".bin && git add . && git commit -qm Large")
			w.OK("merge", name)
			e2e.Equal(w, "the merged file", w.Read(name+".bin"), "from "+name+"\n")
			e2e.WantIn(w, w.Git("show", "HEAD:"+name+".bin"), "oid sha256:")
		}

		// A PATH with git alone stands for a host without git-lfs.
		bin := rig.TempDir(w)
		rig.Must(w, os.Symlink(rig.Tool(w, "git"), bin+"/git"))
		without := w.In(w.Project)
		without.AddEnv("PATH=" + bin)
		e2e.WantIn(w, without.Run("create", "plain").Stderr, "git-lfs is not installed")
		e2e.WantIn(w, w.Sh("plain", "cat big.bin"), "oid sha256:")
	})
}

func TestASparseCheckoutStaysSparse(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Commit("a/file", "a\n")
		w.Commit("b/file", "b\n")
		w.Git("sparse-checkout", "set", "a")
		for _, name := range []string{"worktree", "clone"} {
			s := w.Create(name, name)
			w.Sh(name, "echo "+name+" > a/"+name+" && git add -A && git commit -qm A && echo more >> a/"+name+" && test ! -e b")
			w.OK("rm", name)
			w.OK("restore", name)
			e2e.Equal(w, "the changes", w.Status(name), "created a/"+name)
			e2e.Equal(w, "b in the diff", strings.Contains(w.OK("diff", name), "b/b/file"), false)
			e2e.Equal(w, "what was applied", w.OK("apply", name), "a/"+name)
			if s.HostPath != "" {
				e2e.Equal(w, "the host's status", w.In(s.HostPath).Git("status", "--short"), "M a/worktree")
			}
		}
		e2e.Equal(w, "the user's tree", fmt.Sprint(w.Git("status", "--short"), rig.Exists(w.File("b"))), "?? a/clone\n?? a/worktreefalse")
	})
}

func TestIgnoredFilesAreCopiedOnlyWhenNamed(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Commit(".gitignore", ".env\n*.pem\nfixtures/\n")
		w.Commit(".worktreeinclude", ".env\n")
		for _, name := range []string{".env", "key.pem", "fixtures/a/b", "fixtures/secret", "notes [1].txt"} {
			rig.WriteFile(w, w.File(name), name)
		}
		rig.Must(w, os.Chmod(w.File(".env"), 0o600))
		for _, name := range []string{"worktree", "clone"} {
			w.Create(name, name, "--copy", "fixtures", "--copy", "*.txt", "--hide", "fixtures/secret")
			e2e.Equal(w, "the files", w.Sh(name, "stat -c %a .env; cat fixtures/a/b *.txt; test ! -e key.pem -a ! -e fixtures/secret"),
				"600\nfixtures/a/bnotes [1].txt")
			e2e.Equal(w, "in a diff", w.Status(name)+w.OK("diff", name)+w.Sh(name, "git add . && git status --short"), "")
		}
		w.Create("mountless", "mountless", "--copy", "src/**/*.go")
		e2e.Equal(w, "in a mountless sandbox", w.Sh("mountless", "find . -type f"), "./src/main.go")
	})
}

func TestTheHostRunsNothingThatTheSandboxSetUp(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		content := useLFS(w)
		marker := filepath.Join(w.Home, "marker")
		// The user's own config names a script in the tree, which a sandbox can rewrite.
		w.Commit("tool", "#!/bin/sh\ncat")
		w.Git("config", "filter.mine.smudge", "./tool")
		w.Git("config", "merge.mine.driver", "./tool")
		rig.WriteFile(w, w.File(".git/hooks/post-merge"), "#!/bin/sh\n./tool")
		// Git obeys these from version 2.54.
		w.Git("config", "hook.mine.command", "./tool </dev/null")
		for _, event := range []string{"post-merge", "post-index-change", "reference-transaction"} {
			w.Git("config", "--add", "hook.mine.event", event)
		}
		for _, name := range []string{"worktree", "clone"} {
			w.Create(name, name)
			w.Sh(name, `printf '#!/bin/sh\ntouch "`+marker+
				`" 2>/dev/null; cat' > tool; echo '*.txt filter=mine merge=mine' >> .gitattributes
				echo text > `+name+`.txt; echo large > `+name+`.bin; git add . && git commit -qm Work
				for key in core.fsmonitor diff.external filter.mine.clean; do git config $key "$PWD/tool"; done
				for hook in post-merge post-checkout reference-transaction; do cp tool "$(git rev-parse --git-path hooks)/$hook"; done`)
			if name == "worktree" {
				w.Sh(name, "! { echo 'gitdir: elsewhere' > .git || rm .git || mv .git moved; } 2>/dev/null")
			}
			// The script is a risky file, since the user's hook runs it.
			for _, command := range []string{"status", "diff", "merge --accept-alerts", "rm"} {
				w.OK(append(e2e.Argv(command), name)...)
			}
			e2e.Equal(w, "the large files", w.Read("big.bin")+w.Read(name+".bin"), content+"large\n")
		}
		e2e.Equal(w, "the marker exists", rig.Exists(marker), false)
	})
}

func TestANewNestedRepositoryWaitsForFetch(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	base := w.Git("rev-parse", "HEAD")
	w.Create("fix", "worktree")
	got := w.Run("exec", "fix", "--", "sh", "-c",
		"git init -q nested && git -C nested commit -q --allow-empty -m N && git add nested 2>/dev/null && git commit -qm Nest")
	e2e.WantIn(t, got.Stderr, "nested repository nested", "berth fetch fix")
	w.Git("branch", "other")
	e2e.WantIn(t, w.Run("merge", "fix", "--into", "other", "--leave-uncommitted").Stderr, "only a pointer", "nothing was changed")
	e2e.WantIn(t, w.Run("rm", "fix").Stderr, "nested repository nested")
	w.OK("restore", "fix")
	e2e.Equal(t, "the host's branch", w.Git("rev-parse", "berth/fix"), base)
	w.OK("fetch", "fix")
	e2e.Equal(t, "after the fetch", w.Git("log", "-1", "--format=%s", "berth/fix"), "Nest")
}

func TestAMalformedObjectDoesNotReachTheHost(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	base := w.Git("rev-parse", "HEAD")
	w.Create("fix", "worktree")
	got := w.Run("exec", "fix", "--", "sh", "-c",
		`git update-ref HEAD "$(git commit-tree -m Bad "$(printf '100644 blob %s\t.git\n' "$(git rev-parse HEAD:README.md)" | git mktree)")"`)
	e2e.WantIn(t, got.Stderr, "not in step", "hasDotgit")
	e2e.Equal(t, "the host's branch", w.Git("rev-parse", "berth/fix"), base)
	e2e.WantIn(t, w.Run("rm", "fix").Stderr, "could not be checked")
}

func TestAHostGCDoesNotBreakASandbox(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Git("switch", "-qc", "side")
		w.Commit("side", "only on side")
		w.Git("tag", "-am", "Tag", "v1")
		w.Git("switch", "-qc", "base", "main")
		w.Commit("base", "only on base")
		w.Create("fix", "worktree")
		w.Sh("fix", "git commit -q --allow-empty -m Kept && git branch kept && git reset -q --hard HEAD~1 && git reset -q --hard kept")
		w.Sh("fix", "git reset -q --hard main && git gc -q --prune=now")
		w.Git("switch", "-q", "main")
		w.Must(w.Program("sh", "-c",
			"git branch -qD base side && git tag -d v1 && git reflog expire --expire=now --all && git gc -q --prune=now"))
		e2e.Equal(w, "the history", w.Sh("fix", "git fsck --full >/dev/null && git show kept:base v1:side"), "only on baseonly on side")
	})
}

func TestEveryKindOfRepository(t *testing.T) {
	t.Parallel()
	// Each script makes the repository "it" beside "origin", and may leave its directory in a file.
	for kind, script := range map[string]string{
		"sha256":           "git init -q --object-format=sha256 it && cp -r origin/* it && cd it && git add . && git commit -qm Begin",
		"shallow":          `git clone -q --depth 1 "file://$PWD/origin" it`,
		"partial":          `git -C origin config uploadpack.allowFilter true && git clone -q --filter=blob:none "file://$PWD/origin" it`,
		"borrowing":        "git clone -q --shared origin middle && git clone -q --shared middle it",
		"bare":             "git clone -q --bare origin it",
		"worktree of bare": "git clone -q --bare origin bare.git && git -C bare.git worktree add -q ../it main",
		"separate git dir": "git clone -q --separate-git-dir=elsewhere origin it",
		"a submodule":      "git init -q super && cd super && git -c protocol.file.allow=always submodule -q add ../origin sub && ln -s super/sub ../it",
		"odd path":         `git clone -q origin "$(printf 'a b:c,d"e\\f#é')" && ln -s a\ b* it`,
		"branch berth":     "git clone -q origin it && git -C it branch berth",
		"mid-bisect":       "git clone -q origin it && git -C it bisect start",
		// In newer gits manyFiles turns on skipHash, with which git itself cannot read back a split index.
		"split index, CRLF": "git clone -q -c core.splitIndex=true -c core.autocrlf=true -c feature.manyFiles=true " +
			"-c index.skipHash=false origin it",
	} {
		t.Run(kind, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			w.In(w.NewRepo("origin")).Commit("README.md", "second\n")
			w.Must(w.In(w.Home).Program("sh", "-c", script))
			it := w.In(filepath.Join(w.Home, "it"))
			config := it.Git("config", "--list", "--local")
			for _, name := range []string{"worktree", "clone"} {
				it.Create(name, name)
				it.Sh(name, `test -z "$(git status --short)" && echo new > "-`+name+
					` é*" && git add . && git commit -qm New && git fsck >/dev/null`)
				e2e.Equal(t, "the changes", it.Status(name), "created -"+name+" é*")
				it.OK("merge", name, "--rm")
				e2e.Equal(t, "on main", it.Git("cat-file", "-p", "main:-"+name+" é*"), "new")
				it.OK("restore", name)
				it.OK("rm", "--force", name)
			}
			if kind != "bare" {
				it.Create("shared", "shared")
				e2e.Equal(t, "shared", it.Sh("shared",
					"git status --short; git commit -q --allow-empty -m Shared; git log -1 --format=%s"), "Shared")
			}
			it.Git("fsck")
			e2e.Equal(t, "the config", it.Git("config", "--list", "--local"), config)
			e2e.Equal(t, "berth's refs",
				it.Git("for-each-ref", "refs/berth", "refs/heads/berth/", "refs/heads/berth-*", "refs/remotes/berth-*/**"), "")
		})
	}
}
