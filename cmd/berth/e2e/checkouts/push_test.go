//go:build linux

package checkouts_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/forgemock"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

const addOrigin = "git init -q --bare ../origin; git remote add origin ../origin; git push -qu origin main"

func onOrigin(w *e2e.World, args ...string) string {
	return w.Git(append([]string{"-C", "../origin"}, args...)...)
}

func TestPushRunsTheUsersHookAndNeverTheSandboxs(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"worktree", "clone", "mountless", "shared"} {
		t.Run(kind, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			w.Script(`mkdir hooks; printf '#!/bin/sh\nexec sh ./check\n' > hooks/pre-push; chmod +x hooks/pre-push
				echo 'echo user >> ~/ran; echo "$VERDICT"; [ -z "$VERDICT" ]' > check; git add .; git commit -qm Hook; ` + addOrigin + "; git config core.hooksPath hooks")
			c := checkOut(w, kind)
			head := c.work(`echo 'echo sandbox >> ` + w.Home + `/ran' | tee check > hooks/pre-push; git commit -qam Work; git rev-parse HEAD`)
			e2e.WantIn(t, w.OK("push", "fix", "--dry-run"), "Work", "origin/berth/fix")
			e2e.WantIn(t, w.Run("push", "fix").Stderr, "hooks/pre-push", "--accept-alerts")
			strict := w.In(w.Project)
			strict.AddEnv("VERDICT=the tests fail")
			e2e.WantIn(t, strict.Run("push", "fix", "--accept-alerts").Stderr, "the tests fail")
			e2e.Equal(t, "the remote's branches", onOrigin(w, "branch", "--format=%(refname:short)"), "main")
			w.OK("push", "fix", "--accept-alerts")
			e2e.Equal(t, "the pushed branch", onOrigin(w, "rev-parse", "berth/fix"), head)
			e2e.Equal(t, "the hooks that ran", rig.ReadFile(t, w.Home+"/ran"), "user\nuser\n")
		})
	}
}

func TestThePrePushHookIsRunAsGitWouldRunIt(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"worktree", "clone", "shared"} {
		t.Run(kind, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			w.Script(addOrigin + `; git config --global includeIf.gitdir:"$PWD"/.path ~/work; git config -f ~/work my.place work
				printf '#!/bin/sh\nread ref rest; echo "${ref%%/*} at $(git config my.place) with ${GIT_DIR-none}${GIT_WORK_TREE-}"\n' > .git/hooks/pre-push; chmod +x .git/hooks/pre-push`)
			checkOut(w, kind).work(e2e.Commits("a"))
			branches := w.Git("branch")
			e2e.WantIn(t, w.Run("push", "fix").Stderr, "refs/heads", "at work with none\n")
			e2e.Equal(t, "the user's branches", w.Git("branch"), branches)
		})
	}
}

func TestAHookNeverCallsWhatASharedSandboxHasCommitted(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Commit("check", "echo user > ~/ran")
	w.Script(addOrigin + `; printf '#!/bin/sh\nsh ./check\n' > .git/hooks/pre-push; chmod +x .git/hooks/pre-push`)
	w.Create("shared", "shared")
	w.Sh("shared", "sed -i s/user/sandbox/ check; git commit -qam Check")
	checkOut(w, "worktree").work(e2e.Commits("a"))
	w.OK("push", "fix", "--accept-alerts")
	e2e.Equal(t, "the script that ran", rig.ReadFile(t, w.Home+"/ran"), "user\n")
}

func TestPushWaitsForASubmodulesCommitsToBePublished(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	addSubmodule(w, w.NewRepo("library"), "lib")
	w.Script(addOrigin)
	c := checkOut(w, "clone")
	commit := c.work("cd lib; " + e2e.Commits("a") + "git rev-parse HEAD; cd ..; git commit -qam Bump")
	c.Fails(1, e2e.Argv("push fix"), "no remote has", "lib", "`berth fetch fix`")
	w.OK("fetch", "fix")
	w.Git("-C", "lib", "push", "-q", "origin", commit+":refs/heads/new")
	w.OK("push", "fix")
}

func TestPushOverwritesOnlyWhatItPushed(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Script(addOrigin + "; git tag -am Private private; git config push.followTags true")
	c := checkOut(w, "worktree")
	c.refuses("push fix", "nothing to push")
	c.work(e2e.Commits("a") + "echo b > b")
	c.refuses("push fix", "not committed")
	c.refuses("push fix --commit --remote nowhere", "nowhere", "origin")
	w.OK("push", "fix", "--commit")
	head := c.work("git reset -q --hard HEAD~1; git commit -q --amend -m Better; git rev-parse HEAD")
	w.OK("push", "fix")
	e2e.Equal(t, "after an amend", onOrigin(w, "rev-parse", "berth/fix")+onOrigin(w, "tag"), head)

	theirs := w.Script("git clone -q -b berth/fix ../origin ../team; cd ../team; " + e2e.Commits("theirs") + "git push -q; git rev-parse HEAD")
	w.Git("fetch", "-q")
	c.work(e2e.Commits("c"))
	c.refuses("push fix", "did not push")
	w.In(w.OK("path", "fix")).Git("merge", "-q", "--no-edit", theirs)
	w.OK("push", "fix")
	c.work("git reset -q --hard " + head)
	c.refuses("push fix", "did not push")
	e2e.WantIn(t, onOrigin(w, "rev-list", "berth/fix"), theirs)
}

func TestPushNeitherPublishesTheUsersCommitsUnaskedNorLetsTheSandboxNameTheBranch(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Script(addOrigin)
	public := w.Git("rev-parse", "HEAD")
	w.Commit("private", "")
	c := checkOut(w, "clone")
	c.work("git switch -q main; " + e2e.Commits("a"))
	c.refuses("push fix", "commits of yours", "Write private")
	w.OK("push", "fix", "--accept-alerts")
	e2e.Equal(t, "the remote", onOrigin(w, "rev-parse", "main")+onOrigin(w, "log", "-1", "--format=%s", "berth/fix"), public+"a")
}

func TestPushRefusesAConfigOrAHookThatASandboxCouldHaveWritten(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Script(addOrigin + "; mkdir .generated; printf '#!/bin/sh\n' > .generated/pre-push; chmod +x .generated/*; echo .generated >> .git/info/exclude; git config core.hooksPath .generated")
	c := checkOut(w, "worktree")
	c.work(e2e.Commits("a"))
	w.Create("guarded", "shared")
	c.refuses("push fix", "can write your hook")
	w.OK("rm", "--force", "guarded")
	w.AddConfig("git_guard = false\n")
	w.Create("open", "shared")
	c.refuses("push fix", "open could have written the config")
	w.OK("rm", "--force", "open")
	w.OK("push", "fix")
}

func TestPushOpensAndUpdatesAPullRequest(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	rig.Tool(t, "gh")
	github := forgemock.GitHub(t)
	w.Script(addOrigin + "; git config remote.origin.pushurl ../origin; git remote set-url origin " + github.RemoteURL(forgemock.Upstream))
	w.Create("fix", "worktree")
	w.AgentRun("fix", "-p", "# --web: greet $(people)\n"+e2e.Commits("a")+"echo 'All done, @everyone. Fixes #1'")
	w.AddEnv(github.Env()...)
	url := w.OK("push", "fix", "--pr", "--draft")
	w.Sh("fix", e2e.Commits("later"))
	e2e.Equal(t, "the second time", w.OK("push", "fix", "--pr"), url)
	pulls := github.PullRequests()
	e2e.Equal(t, "the pull requests", fmt.Sprintln(len(pulls), pulls[0].URL, pulls[0].Head, pulls[0].Base, pulls[0].Draft, pulls[0].Title),
		"1 "+url+" berth/fix main true --web: greet $(people)\n")
	e2e.WantIn(t, pulls[0].Body, "greet $(people)", "All done", "later")
	e2e.Equal(t, "a mention is live", strings.Contains(pulls[0].Body, "@everyone"), false)

	bin := rig.TempDir(t)
	rig.Must(t, os.Symlink(rig.Tool(t, "git"), bin+"/git"))
	w.Sh("fix", e2e.Commits("unpushed"))
	without := w.In(w.Project)
	without.AddEnv("PATH=" + bin)
	without.Fails(1, e2e.Argv("push fix --pr"), "gh")
	e2e.Equal(t, "without gh", onOrigin(w, "log", "-1", "--format=%s", "berth/fix"), "later")
}
