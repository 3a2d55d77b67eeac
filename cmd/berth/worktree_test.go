//go:build linux

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func TestGitWorksInAWorktreeAndTheHostSeesEachCommit(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.git("remote", "add", "origin", "https://user:dummy-token@example.com/app.git")
		linked := w.in(filepath.Join(w.home, "linked"))
		w.git("worktree", "add", "-qb", "side", linked.project)
		for name, from := range map[string]*world{"fix": w, "from-linked": linked} {
			s := decode[protocol.Sandbox](w, from.ok("create", name, "--json"))
			equal(w, "the defaults", fmt.Sprint(s.Checkout, " ", s.Branch, " ", s.Target), "worktree berth/"+name+" "+from.git("branch", "--show-current"))
			equal(w, "the remote inside", w.sh(name, "git remote get-url origin"), "https://example.com/app.git")
			equal(w, "where a command starts", from.in(from.file("src")).sh(name, "pwd"), s.Workspace+"/src")
			tree := w.in(s.HostPath)
			for _, script := range []string{
				"echo one >> README.md && git status --short | grep README && git commit -qam One",
				"echo two > two && git add . && git commit -q --amend -m Amended",
				"git commit -q --allow-empty -m Gone && git rebase -q --onto HEAD~1 HEAD",
			} {
				head := w.sh(name, "{ "+script+"; } >/dev/null && git rev-parse HEAD")
				equal(w, "the host's branch after "+script, w.git("rev-parse", s.Branch), head)
				equal(w, "the host's status", tree.git("status", "--short"), "")
			}
			equal(w, "the author", tree.git("log", "-1", "--format=%an %ae %s"), "Test test@example.com Amended")
		}
		w.git("fsck", "--strict")
	})
}

func TestCommitsTravelBothWaysWithNobodyAsking(t *testing.T) {
	onEachBackend(t, func(w *world) {
		s := w.create("fix", "worktree")
		tree := w.in(s.HostPath)
		script := `until [ -e ~/go ]; do sleep 0.02; done; git commit -q --allow-empty -m Background
			until git log --format=%s | grep -q 'Write host'; do sleep 0.02; done; git status --short > ~/status; mv ~/status seen`
		w.ok("exec", "fix", "--detach", "--", "sh", "-c", script)
		w.editor().call("fs/write", obj{"sandbox": "fix", "path": "~/go", "data": ""})
		rig.Eventually(w, "the commit reaches the host", func() bool { return w.git("log", "-1", "--format=%s", s.Branch) == "Background" })
		tree.commit("host", "by the user")
		rig.Eventually(w, "the host's commit arrives inside", func() bool { return rig.Exists(tree.file("seen")) })
		equal(w, "the status inside", tree.read("seen"), "")

		w.ok("stop", "fix")
		head := tree.commit("later", "while it was stopped")
		w.ok("start", "fix")
		w.ok("status", "fix")
		equal(w, "inside, after a start", w.sh("fix", "git rev-parse HEAD"), head)
	})
}

func TestWhenBothSidesMoveBothTipsAreKept(t *testing.T) {
	w := parallelWorld(t, "native")
	tree := w.in(w.create("fix", "worktree").HostPath)
	w.ok("exec", "fix", "--detach", "--", "sh", "-c", "until [ -e go ]; do sleep 0.02; done; git commit -q --allow-empty -m Inside; mv go done")
	w.ok("host", "stop")
	rig.WriteFile(t, tree.file("go"), "")
	rig.Eventually(t, "the commit is made inside", func() bool { return rig.Exists(tree.file("done")) })
	tree.git("commit", "-q", "--allow-empty", "-m", "Outside")

	wantIn(t, w.run("exec", "fix", "--", "true").stderr, "both tips are kept", "berth-fix/berth/fix")
	equal(t, "the tips on the host", w.git("log", "--no-walk=unsorted", "--format=%s", "berth/fix", "berth-fix/berth/fix"), "Outside\nInside")
	merged := w.sh("fix", "git merge -q --no-edit host/berth/fix && git rev-parse HEAD")
	equal(t, "after merging inside", w.git("rev-parse", "berth/fix"), merged)
	equal(t, "the warning afterwards", w.run("exec", "fix", "--", "true").stderr, "")
}

func TestWhatGitDestroysInsideStaysInside(t *testing.T) {
	onEachBackend(t, func(w *world) {
		mine := w.in(filepath.Join(w.home, "mine"))
		w.git("worktree", "add", "-qb", "mine", mine.project)
		w.create("wild", "worktree")
		w.create("other", "worktree")
		w.sh("other", "echo work > file && git add . && git commit -qm Work")
		before := w.repoState()
		w.sh("wild", `git worktree prune && git branch -qD main mine && git config user.name Other && git reflog expire --expire=now --all &&
			git gc -q --prune=now && git fsck && ! rm -rf "$(cat "$(git rev-parse --git-dir)/objects/info/alternates")" 2>/dev/null`)
		equal(w, "the host's repository", w.repoState(), before)
		w.git("fsck", "--strict")
		equal(w, "the user's worktree", mine.git("status", "--short", "--branch"), "## mine")
		equal(w, "the other sandbox", w.sh("other", "git fsck 2>/dev/null; git log --format=%s"), "Work\nBegin")
	})
}

func TestEightCreatesAtOnceAndOneThatFails(t *testing.T) {
	onEachBackend(t, func(w *world) {
		before := w.repoState()
		clients := []*editor{w.editor(), w.editor()}
		var ids [8]int
		for i := range ids {
			ids[i] = clients[i%2].request("sandbox/create", obj{})
		}
		// This fails late, when the branch and the worktree have been made.
		doomed := clients[0].request("sandbox/create", obj{"name": "doomed", "private": []string{"README.md/inner"}})
		branches := map[string]bool{}
		for i, id := range ids {
			branches[decode[protocol.Sandbox](w, clients[i%2].result(id)).Branch] = true
		}
		clients[0].wantError(doomed, -32803, protocol.KindRefused)
		equal(w, "branches", len(branches), 8)
		equal(w, "branches on the host", strings.Count(w.git("branch"), "berth/"), 8)
		var removing sync.WaitGroup
		for _, s := range w.list() {
			removing.Go(func() { equal(w, "removing", w.run("rm", "--force", s.Name).code, 0) })
		}
		removing.Wait()
		equal(w, "the repository", w.repoState(), before)
		w.wantNothingLeft()
	})
}

func TestChoosingTheBranchAndTheBase(t *testing.T) {
	onEachBackend(t, func(w *world) {
		first := w.git("rev-parse", "HEAD")
		w.git("branch", "release")
		w.git("branch", "berth/taken")
		w.commit("newer", "")
		const odd = "féat/a'b$x;y"
		w.git("branch", odd, first)
		equal(w, "an existing branch", w.create("a", "worktree", "--branch", odd).Branch, odd)
		equal(w, "what it has", w.sh("a", "git commit -q --allow-empty -m A; git rev-parse HEAD~1"), first)
		equal(w, "on the host", w.git("log", "-1", "--format=%s", odd), "A")
		equal(w, "the target of a base", w.create("b", "worktree", "--base", "release").Target, "release")
		equal(w, "a generated name that is taken", w.create("taken", "worktree").Branch, "berth/taken-2")

		before := w.repoState()
		w.fails(1, argv("create c --branch main"), "checked out at "+w.project)
		w.fails(1, []string{"create", "c", "--branch", odd}, "checked out at", "/worktrees/a-")
		w.fails(1, argv("create c --branch release/x"), "refs/heads/release")
		w.fails(1, argv("create c --base nowhere"), `"nowhere"`)
		w.fails(1, argv("create c --base=--all"), `"--all"`)
		w.fails(2, argv("create c --branch a..b"), "not a valid branch name")
		w.fails(2, argv("create c --checkout shared --branch x"), "worktree and clone")
		w.in(rig.TempDir(w)).fails(1, argv("create c"), "not in a git repository", "--checkout shared")
		empty := w.in(rig.TempDir(w))
		empty.git("init", "-q")
		empty.fails(1, argv("create c"), "no commit", "--checkout shared")
		equal(w, "the repository", w.repoState(), before)

		w.ok("rm", "--force", "a", "b")
		equal(w, "the branches", w.git("branch", "--format=%(refname:short)"), "berth/taken\nberth/taken-2\n"+odd+"\nmain\nrelease")
	})
}

func TestUncommittedChangesAreWarnedOfOrBroughtAlong(t *testing.T) {
	w := parallelWorld(t, "native")
	w.commit("turns", "a file")
	w.must(w.program("sh", "-c", "echo more >> README.md; git rm -q src/main.go; rm turns; mkdir turns; echo in > turns/dir; echo new > new; chmod +x new; ln -s new link"))
	before := w.git("status", "--short")
	wantIn(t, w.run("create", "plain").stderr, "README.md", "--include-dirty")
	equal(t, "without them", w.status("plain"), "")
	for _, checkout := range []string{"worktree", "clone"} {
		equal(t, "the warning", w.run("create", checkout, "--checkout", checkout, "--include-dirty").stderr, "")
		equal(t, "with them", w.status(checkout), "changed README.md, created link, created new, deleted src/main.go, deleted turns, created turns/dir")
		w.sh(checkout, "test -x new -a -L link")
	}
	equal(t, "the user's tree", w.git("status", "--short"), before)
}

func (w *world) addSubmodule(source, path string) {
	w.git("-c", "protocol.file.allow=always", "submodule", "--quiet", "add", source, path)
	w.git("-c", "protocol.file.allow=always", "submodule", "--quiet", "update", "--init", "--recursive")
	w.git("commit", "-qm", "Add "+path)
}

func TestNestedSubmodules(t *testing.T) {
	onEachBackend(t, func(w *world) {
		middle := w.in(w.newRepo("middle"))
		middle.addSubmodule(w.newRepo("inner"), "deep")
		w.addSubmodule(middle.project, "libs/middle")
		inner := w.in(w.file("libs/middle/deep"))
		before := w.repoState() + inner.repoState()
		for _, name := range []string{"worktree", "clone"} {
			s := w.create(name, name)
			equal(w, "at first", w.sh(name, "cat libs/middle/deep/README.md; git status --short")+w.status(name), "# A project")
			w.sh(name, "echo edit >> libs/middle/deep/README.md")
			equal(w, "the edit", w.status(name), "changed libs/middle/deep/README.md")
			wantIn(w, w.ok("diff", name), "+++ b/libs/middle/deep/README.md", "+edit")
			wantIn(w, w.run("rm", name).stderr, "uncommitted files in libs/middle/deep: README.md")
			w.ok("restore", name)
			equal(w, "applying it", w.ok("apply", name), "libs/middle/deep/README.md")
			inner.git("checkout", "-q", ".")

			head := w.sh(name, "cd libs/middle/deep && git commit -qam Edit && cd .. && git commit -qam Bump && cd .. && git commit -qam Bump; git -C middle/deep rev-parse HEAD")
			w.ok("fetch", name)
			equal(w, "the commit in the user's submodule", inner.git("log", "-1", "--format=%s", head), "Edit")
			if s.HostPath != "" {
				equal(w, "the host's status", w.in(s.HostPath).git("status", "--short"), "")
			}
			w.ok("rm", "--force", name)
			for _, repo := range []*world{w, w.in(w.file("libs/middle")), inner} {
				repo.git("branch", "-qD", s.Branch)
			}
		}
		equal(w, "the repositories", w.repoState()+inner.repoState(), before)
	})
}

// useLFS commits a large file, and returns its content.
func (w *world) useLFS() string {
	rig.Tool(w, "git-lfs")
	w.git("lfs", "install", "--skip-repo")
	w.commit(".gitattributes", "*.bin filter=lfs diff=lfs merge=lfs -text\n")
	w.commit("big.bin", "real\x00bytes")
	return "real\x00bytes"
}

func TestLargeFiles(t *testing.T) {
	onEachBackend(t, func(w *world) {
		content := w.useLFS()
		for _, name := range []string{"worktree", "clone"} {
			equal(w, "the warnings", w.run("create", name, "--checkout", name).stderr, "")
			equal(w, "the file", w.sh(name, "cat big.bin; git status --short"), content)
			w.sh(name, "echo from "+name+" > "+name+".bin && git add . && git commit -qm Large")
			w.ok("merge", name)
			equal(w, "the merged file", w.read(name+".bin"), "from "+name+"\n")
			wantIn(w, w.git("show", "HEAD:"+name+".bin"), "oid sha256:")
		}

		// A PATH with git alone stands for a host without git-lfs.
		bin := rig.TempDir(w)
		rig.Must(w, os.Symlink(rig.Tool(w, "git"), bin+"/git"))
		without := w.in(w.project)
		without.setenv("PATH=" + bin)
		wantIn(w, without.run("create", "plain").stderr, "git-lfs is not installed")
		wantIn(w, w.sh("plain", "cat big.bin"), "oid sha256:")
	})
}

func TestASparseCheckoutStaysSparse(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.commit("a/file", "a\n")
		w.commit("b/file", "b\n")
		w.git("sparse-checkout", "set", "a")
		for _, name := range []string{"worktree", "clone"} {
			s := w.create(name, name)
			w.sh(name, "echo "+name+" > a/"+name+" && git add -A && git commit -qm A && echo more >> a/"+name+" && test ! -e b")
			w.ok("rm", name)
			w.ok("restore", name)
			equal(w, "the changes", w.status(name), "created a/"+name)
			equal(w, "b in the diff", strings.Contains(w.ok("diff", name), "b/b/file"), false)
			equal(w, "what was applied", w.ok("apply", name), "a/"+name)
			if s.HostPath != "" {
				equal(w, "the host's status", w.in(s.HostPath).git("status", "--short"), "M a/worktree")
			}
		}
		equal(w, "the user's tree", fmt.Sprint(w.git("status", "--short"), rig.Exists(w.file("b"))), "?? a/clone\n?? a/worktreefalse")
	})
}

func TestIgnoredFilesAreCopiedOnlyWhenNamed(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.commit(".gitignore", ".env\n*.pem\nfixtures/\n")
		w.commit(".worktreeinclude", ".env\n")
		for _, name := range []string{".env", "key.pem", "fixtures/a/b", "fixtures/secret", "notes [1].txt"} {
			rig.WriteFile(w, w.file(name), name)
		}
		rig.Must(w, os.Chmod(w.file(".env"), 0o600))
		for _, name := range []string{"worktree", "clone"} {
			w.create(name, name, "--copy", "fixtures", "--copy", "*.txt", "--hide", "fixtures/secret")
			equal(w, "the files", w.sh(name, "stat -c %a .env; cat fixtures/a/b *.txt; test ! -e key.pem -a ! -e fixtures/secret"), "600\nfixtures/a/bnotes [1].txt")
			equal(w, "in a diff", w.status(name)+w.ok("diff", name)+w.sh(name, "git add . && git status --short"), "")
		}
		w.create("mountless", "mountless", "--copy", "src/**/*.go")
		equal(w, "in a mountless sandbox", w.sh("mountless", "find . -type f"), "./src/main.go")
	})
}

func TestTheHostRunsNothingThatTheSandboxSetUp(t *testing.T) {
	onEachBackend(t, func(w *world) {
		content := w.useLFS()
		marker := filepath.Join(w.home, "marker")
		// The user's own config names a script in the tree, which a sandbox can rewrite.
		w.commit("tool", "#!/bin/sh\ncat")
		w.git("config", "filter.mine.smudge", "./tool")
		w.git("config", "merge.mine.driver", "./tool")
		rig.WriteFile(w, w.file(".git/hooks/post-merge"), "#!/bin/sh\n./tool")
		for _, name := range []string{"worktree", "clone"} {
			w.create(name, name)
			w.sh(name, `printf '#!/bin/sh\ntouch "`+marker+`" 2>/dev/null; cat' > tool; echo '*.txt filter=mine merge=mine' >> .gitattributes
				echo text > `+name+`.txt; echo large > `+name+`.bin; git add . && git commit -qm Work
				for key in core.fsmonitor diff.external filter.mine.clean; do git config $key "$PWD/tool"; done
				for hook in post-merge post-checkout reference-transaction; do cp tool "$(git rev-parse --git-path hooks)/$hook"; done`)
			if name == "worktree" {
				w.sh(name, "! { echo 'gitdir: elsewhere' > .git || rm .git || mv .git moved; } 2>/dev/null")
			}
			for _, verb := range []string{"status", "diff", "merge", "rm"} {
				w.ok(verb, name)
			}
			equal(w, "the large files", w.read("big.bin")+w.read(name+".bin"), content+"large\n")
		}
		equal(w, "the marker exists", rig.Exists(marker), false)
	})
}

func TestANewNestedRepositoryWaitsForFetch(t *testing.T) {
	w := parallelWorld(t, "native")
	base := w.git("rev-parse", "HEAD")
	w.create("fix", "worktree")
	got := w.run("exec", "fix", "--", "sh", "-c", "git init -q nested && git -C nested commit -q --allow-empty -m N && git add nested 2>/dev/null && git commit -qm Nest")
	wantIn(t, got.stderr, "nested repository nested", "berth fetch fix")
	w.git("branch", "other")
	w.ok("merge", "fix", "--into", "other")
	wantIn(t, w.run("rm", "fix").stderr, "nested repository nested")
	w.ok("restore", "fix")
	equal(t, "the host's branch", w.git("rev-parse", "berth/fix"), base)
	w.ok("fetch", "fix")
	equal(t, "after the fetch", w.git("log", "-1", "--format=%s", "berth/fix"), "Nest")
}

func TestAMalformedObjectDoesNotReachTheHost(t *testing.T) {
	w := parallelWorld(t, "native")
	base := w.git("rev-parse", "HEAD")
	w.create("fix", "worktree")
	got := w.run("exec", "fix", "--", "sh", "-c",
		`git update-ref HEAD "$(git commit-tree -m Bad "$(printf '100644 blob %s\t.git\n' "$(git rev-parse HEAD:README.md)" | git mktree)")"`)
	wantIn(t, got.stderr, "not in step", "hasDotgit")
	equal(t, "the host's branch", w.git("rev-parse", "berth/fix"), base)
	wantIn(t, w.run("rm", "fix").stderr, "could not be checked")
}

func TestAHostGCDoesNotBreakASandbox(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.git("switch", "-qc", "side")
		w.commit("side", "only on side")
		w.git("tag", "-am", "Tag", "v1")
		w.git("switch", "-qc", "base", "main")
		w.commit("base", "only on base")
		w.create("fix", "worktree")
		w.sh("fix", "git commit -q --allow-empty -m Kept && git branch kept && git reset -q --hard HEAD~1 && git reset -q --hard kept")
		w.sh("fix", "git reset -q --hard main && git gc -q --prune=now")
		w.git("switch", "-q", "main")
		w.must(w.program("sh", "-c", "git branch -qD base side && git tag -d v1 && git reflog expire --expire=now --all && git gc -q --prune=now"))
		equal(w, "the history", w.sh("fix", "git fsck --full >/dev/null && git show kept:base v1:side"), "only on baseonly on side")
	})
}

func TestEveryKindOfRepository(t *testing.T) {
	t.Parallel()
	// Each script makes the repository "it" beside "origin", and may leave its directory in a file.
	for kind, script := range map[string]string{
		"sha256":            "git init -q --object-format=sha256 it && cp -r origin/* it && cd it && git add . && git commit -qm Begin",
		"shallow":           `git clone -q --depth 1 "file://$PWD/origin" it`,
		"partial":           `git -C origin config uploadpack.allowFilter true && git clone -q --filter=blob:none "file://$PWD/origin" it`,
		"borrowing":         "git clone -q --shared origin middle && git clone -q --shared middle it",
		"bare":              "git clone -q --bare origin it",
		"worktree of bare":  "git clone -q --bare origin bare.git && git -C bare.git worktree add -q ../it main",
		"separate git dir":  "git clone -q --separate-git-dir=elsewhere origin it",
		"a submodule":       "git init -q super && cd super && git -c protocol.file.allow=always submodule -q add ../origin sub && ln -s super/sub ../it",
		"split index, CRLF": "git clone -q -c core.splitIndex=true -c core.autocrlf=true -c feature.manyFiles=true origin it",
		"odd path":          `git clone -q origin "$(printf 'a b:c,d"e\\f#é')" && ln -s a\ b* it`,
		"branch berth":      "git clone -q origin it && git -C it branch berth",
		"mid-bisect":        "git clone -q origin it && git -C it bisect start",
	} {
		t.Run(kind, func(t *testing.T) {
			w := parallelWorld(t, "native")
			w.in(w.newRepo("origin")).commit("README.md", "second\n")
			w.must(w.in(w.home).program("sh", "-c", script))
			it := w.in(filepath.Join(w.home, "it"))
			config := it.git("config", "--list", "--local")
			for _, name := range []string{"worktree", "clone"} {
				it.create(name, name)
				it.sh(name, `test -z "$(git status --short)" && echo new > "-`+name+` é*" && git add . && git commit -qm New && git fsck >/dev/null`)
				equal(t, "the changes", it.status(name), "created -"+name+" é*")
				it.ok("merge", name, "--rm")
				equal(t, "on main", it.git("cat-file", "-p", "main:-"+name+" é*"), "new")
				it.ok("restore", name)
				it.ok("rm", "--force", name)
			}
			if kind != "bare" {
				it.create("shared", "shared")
				equal(t, "shared", it.sh("shared", "git status --short; git commit -q --allow-empty -m Shared; git log -1 --format=%s"), "Shared")
			}
			it.git("fsck")
			equal(t, "the config", it.git("config", "--list", "--local"), config)
			equal(t, "berth's refs", it.git("for-each-ref", "refs/berth", "refs/heads/berth/", "refs/heads/berth-*", "refs/remotes/berth-*/**"), "")
		})
	}
}
