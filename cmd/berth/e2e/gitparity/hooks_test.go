//go:build linux

package gitparity_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// box is the sandbox "fix", with the project in it.
type box struct {
	*e2e.World
	kind, dir string
}

func create(w *e2e.World, kind string, flags ...string) box {
	w.Helper()
	if kind == "mountless" {
		return box{w, kind, w.Create("fix", kind, append(flags, "--repo", ".")...).Workspace + "/my project"}
	}
	return box{w, kind, w.Create("fix", kind, flags...).Workspace}
}

func (b box) try(script string) e2e.Outcome {
	b.Helper()
	return b.Run("exec", "fix", "--", "sh", "-ec", `cd "$0"; `+script, b.dir)
}

func (b box) sh(script string) string {
	b.Helper()
	return b.OK("exec", "fix", "--", "sh", "-ec", `cd "$0"; `+script, b.dir)
}

// wantRefused checks that a script fails, and says so.
func (b box) wantRefused(script, saying string) {
	b.Helper()
	if got := b.try(script); got.Code == 0 || !strings.Contains(got.Stdout+got.Stderr, saying) {
		b.Errorf("%s: got %+v, want a failure with %q", script, got, saying)
	}
}

var everyKind = []string{"worktree", "clone", "mountless", "shared"}

func onKinds(t *testing.T, kinds []string, test func(w *e2e.World, kind string)) {
	t.Parallel()
	for _, kind := range kinds {
		t.Run(kind, func(t *testing.T) { test(e2e.ScriptedWorld(t), kind) })
	}
}

func wantNoWorkAtRemoval(w *e2e.World, name string) {
	w.Helper()
	e2e.Equal(w, "the work of "+name, strings.Join(e2e.Decode[protocol.RemoveResult](w, w.OK("rm", name, "--json")).Lacks, "; "), "")
}

const (
	commit = "git commit -q --allow-empty -m Work"
	// rejecting writes a hook that refuses a commit while there is a file named bad.
	rejecting = `hook() { mkdir -p "${1%/*}"
		printf '#!/bin/sh\n[ ! -e bad ] || { echo rejected by the hook; exit 1; }\n' >"$1"; chmod +x "$1"; }; `
)

func TestTheUsersHooksRunInside(t *testing.T) {
	t.Parallel()
	for name, install := range map[string]string{
		"in the git directory": `hook .git/hooks/pre-commit`,
		"tracked":              `hook .githooks/pre-commit; git add .; git commit -qm Hook; git config core.hooksPath .githooks`,
		"untracked":            `hook tools/pre-commit; git config core.hooksPath "$PWD/tools"`,
		"global": `hook ~/.hooks/lib/check; echo 'exec "${0%/*}/lib/check"' >~/.hooks/pre-commit
			chmod +x ~/.hooks/*; git config --global core.hooksPath '~/.hooks'`,
		"outside": `hook ../team-hooks/pre-commit; git config core.hooksPath ../team-hooks`,
		"a link":  `hook scripts/check; git add .; git commit -qm Hook; ln -s ../../scripts/check .git/hooks/pre-commit`,
		"a link in the tree": `hook scripts/check; git add .; git commit -qm Hook
			mkdir tools; ln -s ../scripts/check tools/pre-commit; git config core.hooksPath tools`,
		"a link to the home": `hook ~/dotfiles/check; ln -s ~/dotfiles/check .git/hooks/pre-commit`,
		"a shim with a path": `hook scripts/check; git add .; git commit -qm Hook
			printf '#!/bin/sh\nexec "%s/scripts/check"\n' "$PWD" >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit`,
	} {
		t.Run(name, func(t *testing.T) {
			onKinds(t, everyKind, func(w *e2e.World, kind string) {
				w.Script(rejecting + install)
				b := create(w, kind)
				b.wantRefused("touch bad; "+commit, "rejected by the hook")
				b.sh("rm bad")
				if kind != "shared" {
					e2e.Equal(w, "the changes", w.Status("fix"), "")
					w.OK("fork", "fix", "forked")
					wantNoWorkAtRemoval(w, "fix")
					w.OK("restore", "fix")
					forked := w.Run("exec", "forked", "--", "sh", "-c", `cd my\ project; touch bad; `+commit)
					e2e.WantIn(w, forked.Stderr, "rejected by the hook")
				}
				b.sh(commit)
			})
		})
	}
}

func TestHooksAreCopiesAndHoldNoSecret(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Script(rejecting + `hook .git/hooks/pre-commit; hook tools/commit-msg; echo TOKEN=1 >tools/.env; echo TOKEN=1 >tools/hidden.sh
			mkdir ~/.ssh; echo KEY >~/.ssh/id; chmod +x ~/.ssh/id; echo NOTES >~/notes; ln -s ~/.ssh/id ~/notes .git/hooks; ln -s ~/notes tools
			git config core.hooksPath tools`)
		before := w.Read(".git/hooks/pre-commit")
		b := create(w, "worktree", "--hide", "tools/hidden.sh")
		b.wantRefused("touch bad; "+commit, "rejected by the hook")
		got := b.sh(`hooks=$(git rev-parse --git-dir)/hooks; ls -A tools; ls -A "$hooks"
			echo changed | tee tools/commit-msg >"$hooks/pre-commit"`)
		e2e.Equal(w, "the files", e2e.OneLine(got), "commit-msg pre-commit")
		e2e.Equal(w, "the user's hooks", w.Read(".git/hooks/pre-commit")+w.Read("tools/commit-msg"), before+before)
	})
}

func TestAForkOfASharedSandboxAndARecreateGetHooks(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	b := create(w, "clone")
	w.Script(rejecting + "hook .git/hooks/pre-commit")
	w.OK("recreate", "fix")
	b.wantRefused("touch bad; "+commit, "rejected by the hook")
	b.sh("rm bad")
	wantNoWorkAtRemoval(w, "fix")
	w.Create("mine", "shared")
	w.OK("fork", "mine", "forked")
	e2e.WantIn(t, w.Run("exec", "forked", "--", "sh", "-c", "touch bad; "+commit).Stderr, "rejected by the hook")
}

func TestBerthsOwnCommitRunsTheHooks(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Script(rejecting + "hook .git/hooks/pre-commit")
	b, before := create(w, "worktree"), w.Git("rev-parse", "HEAD")
	b.sh("touch bad good")
	w.Fails(1, e2e.Argv("merge fix --commit"), "rejected by the hook", "nothing has landed")
	e2e.Equal(t, "the target", w.Git("rev-parse", "HEAD"), before)
	b.sh("rm bad")
	w.OK("merge", "fix", "--commit")
	e2e.Equal(t, "what landed", w.Git("diff", "--name-only", before), "good")
}

// useHusky makes the project one whose `npm ci` runs the real husky, with no registry.
func useHusky(w *e2e.World) {
	w.AddEnv("PATH="+rig.Installed(w, "node")+"/bin:"+w.Env.Get("PATH"), "npm_config_update_notifier=false", "npm_config_offline=true")
	rig.WriteFile(w, w.File("package.json"), `{"name": "app", "scripts": {"prepare": "husky"},
		"devDependencies": {"husky": "file:husky.tgz"}}`)
	w.Must(w.Program("tar", "-czf", "husky.tgz", "-C", rig.Installed(w, "git-hooks")+"/lib/node_modules", "husky"))
	w.Script(rejecting + `npm install --package-lock-only --ignore-scripts --no-audit; echo node_modules >.gitignore
		hook .husky/pre-commit; echo 'echo checked before the push' >.husky/pre-push; git add .; git commit -qm Husky`)
}

func TestAHuskyProjectWorksAfterInit(t *testing.T) {
	onKinds(t, everyKind[:3], func(w *e2e.World, kind string) {
		useHusky(w)
		if kind != "worktree" {
			w.Script("npm ci --no-audit")
		}
		w.OK("init")
		w.Script("git add .; git commit -qm Init")
		b := create(w, kind)
		b.wantRefused("touch bad; "+commit, "rejected by the hook")
		b.sh("rm bad")
		w.OK("fork", "fix", "forked")
		wantNoWorkAtRemoval(w, "forked")

		w.AgentRun("fix", "--merge", "--prompt", "npm ci --offline --no-audit\n"+e2e.Commits("docs.md")).Want(protocol.RunSucceeded)
		e2e.Equal(w, "what landed", w.Read("docs.md"), "docs.md\n")
		failed := w.AgentRun("fix", "--merge", "--prompt", "echo true >> .husky/_/post-merge\n"+e2e.Commits("more.md"))
		failed.Want(protocol.RunFailed, ".husky/_/post-merge")
	})
}

func TestARunInASandboxOfItsOwnMergesInAHuskyProject(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	useHusky(w)
	w.OK("init")
	w.Script("git add .; git commit -qm Init")
	run := w.AgentRun("--merge", "--prompt", e2e.Commits("docs.md"))
	run.Want(protocol.RunSucceeded)
	e2e.Equal(t, "what landed", w.Read("docs.md"), "docs.md\n")
	e2e.Equal(t, "its sandbox is removed, lacking "+strings.Join(run.Lacks, "; "), run.Removed, true)
}

func TestHuskyOnTheHostDoesNotHoldUpAPush(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	useHusky(w)
	w.Script(addOrigin)
	b := create(w, "shared")
	w.Script("npm ci --no-audit")
	b.sh(e2e.Commits("a"))
	got := w.Run("push", "fix")
	e2e.Equal(t, "the status of "+got.Stderr, got.Code, 0)
	e2e.WantIn(t, got.Stderr, "checked before the push")
}

func TestLefthookRunsInside(t *testing.T) {
	onKinds(t, everyKind[:2], func(w *e2e.World, kind string) {
		programs, _ := filepath.Glob(rig.Installed(w, "git-hooks") + "/lib/node_modules/lefthook/node_modules/lefthook-linux-*/bin/lefthook")
		bin := rig.TempDir(w)
		w.Must(w.Program("cp", programs[0], bin))
		w.AddEnv("PATH=" + bin + ":" + w.Env.Get("PATH"))
		w.Script(rejecting + "hook ./check")
		w.Commit("lefthook.yml", "pre-commit:\n  commands:\n    check:\n      run: ./check\n")
		w.Script("git add .; git commit -qm Check; lefthook install")
		create(w, kind).wantRefused("touch bad; git add bad; "+commit, "rejected by the hook")
	})
}

func TestNoHookIsCopiedByWayOfALinkInTheTree(t *testing.T) {
	t.Parallel()
	const hooksPath, linkedDir = "; git config core.hooksPath .githooks", "; rm -rf .git/hooks; ln -s ../.githooks .git/hooks"
	for name, c := range map[string]struct{ install, reported string }{
		"to the project":          {"ln -s .. .githooks/lib" + hooksPath, ".githooks/lib"},
		"to the home":             {"ln -s ~/ops .githooks/lib" + hooksPath, ".githooks/lib"},
		"from the git directory":  {"ln -s ~/ops/deploy.sh ../secrets.sh .githooks; ln -s .. .githooks/lib" + linkedDir, ".githooks/deploy.sh"},
		"as the hooks' directory": {"mv .githooks/* ~/ops; rmdir .githooks; ln -s ~/ops .githooks" + hooksPath, ".githooks"},
		"beside a template":       {"ln -s ~/ops .githooks/lib; git config commit.template .githooks/lib/deploy.sh" + hooksPath, ".githooks/lib"},
		"that is hidden":          {"ln -s ~/ops/deploy.sh hidden.sh; ln -s ../../hidden.sh .git/hooks/lib.sh" + hooksPath, "hidden.sh"},
	} {
		t.Run(name, func(t *testing.T) {
			onKinds(t, everyKind[:2], func(w *e2e.World, kind string) {
				w.Script(rejecting + `hook .githooks/pre-commit; mkdir ~/ops; printf 'secrets.sh\nhidden.sh\n' >.gitignore
					echo PASSWORD=dummy | tee secrets.sh >~/ops/deploy.sh; ` + c.install + "; git add .; git commit -qm Hooks")
				created := w.Run("create", "fix", "--checkout", kind, "--hide", "hidden.sh")
				e2e.Equal(w, "the status of "+created.Stderr, created.Code, 0)
				e2e.WantIn(w, created.Stderr, "behind a link", c.reported)
				e2e.Equal(w, "the copies", w.Sh("fix", `grep -rls PASSWORD=dummy . "$(git rev-parse --git-dir)" ~/.config; true`), "")
				if c.reported != ".githooks" {
					e2e.WantIn(w, w.Run("exec", "fix", "--", "sh", "-c", "touch bad; "+commit).Stderr, "rejected by the hook")
				}
			})
		})
	}
}

func TestAProjectWhoseHookOpensTheGitDirectoryByNameCanCommitAfterInit(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Commit("scripts/verify", "grep -q Work .git/COMMIT_EDITMSG\n")
	w.Script(`mkdir -p .git/hooks; printf '#!/bin/sh\nsh scripts/verify\n' >.git/hooks/commit-msg; chmod +x .git/hooks/commit-msg`)
	w.OK("create", "linked")
	e2e.WantIn(t, w.OK("doctor", "linked"), "scripts/verify takes .git for a directory", `checkout = "clone"`)
	w.OK("init")
	w.OK("create", "fix")
	w.Sh("fix", commit+"; ! git commit -q --allow-empty -m Other")
	e2e.Equal(t, "doctor's warnings", strings.Contains(w.OK("doctor", "fix"), "takes .git"), false)
}

func TestARecreateFollowsTheUsersHooksAndKeepsTheSandboxsOwn(t *testing.T) {
	onKinds(t, []string{"worktree", "clone"}, func(w *e2e.World, kind string) {
		const say = `say() { printf '#!/bin/sh\necho %s >&2\n' "$2" >"$(git rev-parse --git-path hooks)/$1"
			chmod +x "$(git rev-parse --git-path hooks)/$1"; }; `
		w.Script(say + "mkdir -p .git/hooks; say pre-commit old; say commit-msg deleted; say post-commit theirs")
		b := create(w, kind)
		b.sh(say + "say post-commit own")
		e2e.Equal(w, "at first", differences(w), "")
		w.Script(say + "say pre-commit new; rm .git/hooks/commit-msg; say post-commit changed")
		e2e.WantIn(w, differences(w), "you have changed hooks/commit-msg, hooks/pre-commit", "hooks/post-commit of its own")
		w.OK("recreate", "fix")
		e2e.Equal(w, "the hooks that run", e2e.OneLine(b.try(commit).Stderr), "new own")
		b.sh(`rm "$(git rev-parse --git-path hooks)/post-commit"`)
		w.OK("merge", "fix")
		w.OK("recreate", "fix")
		e2e.Equal(w, "in the end", differences(w), "")
		wantNoWorkAtRemoval(w, "fix")
	})
}

func TestDoctorNamesAFileInTheHomeThatAHookReads(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Script(`mkdir -p .git/hooks; echo 'echo from the library >&2' >~/lib.sh
		printf '#!/bin/sh\n. ~/lib.sh\n[ ! -e "$HOME/absent" ]\n' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit`)
	create(w, "worktree")
	e2e.WantIn(t, differences(w), `refers to ~/lib.sh, which the sandbox lacks; dotfiles = ["~/lib.sh"] copies it`)
	w.OK("rm", "fix")
	b := create(w, "worktree", "--dotfile", "~/lib.sh")
	e2e.Equal(t, "with the remedy", differences(w)+b.try(commit).Stderr, "from the library\n")
}

func TestInitGivesACloneToTheSimpleGitHooksThatNeedsOne(t *testing.T) {
	for version, needsOne := range map[string]bool{"2.13.1": true, "2.14.0": false} {
		t.Run(version, func(t *testing.T) {
			w := e2e.ScriptedWorld(t)
			w.Commit("pnpm-lock.yaml", "packages:\n  simple-git-hooks@"+version+": {}\n")
			w.OK("init")
			e2e.Equal(t, "a clone", strings.Contains(w.Read(".berth/config.toml"), `checkout = "clone"`), needsOne)
		})
	}
}

func TestARecreateLeavesHooksInTheTreeThatAreTheSandboxsWork(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Script(rejecting + "hook .githooks/commit-msg; git config core.hooksPath .githooks")
	b := create(w, "worktree")
	b.sh(rejecting + "git add -f .githooks; " + commit + "; hook .githooks/pre-push")
	w.Script(rejecting + "hook .githooks/pre-push")
	w.OK("recreate", "fix")
	w.Script("rm .githooks/*")
	w.OK("recreate", "fix")
	e2e.Equal(t, "the status", b.sh("git status --short"), "?? .githooks/pre-push")
}

func TestARecreateReplacesTheHookThatARewindBroughtBack(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Script(rejecting + "hook .git/hooks/pre-commit")
	b := create(w, "worktree")
	early := w.OK("checkpoint", "fix")
	w.Script("echo 'echo the new one >&2' >>.git/hooks/pre-commit")
	w.OK("recreate", "fix")
	w.OK("rewind", "fix", early)
	w.OK("recreate", "fix")
	e2e.WantIn(t, b.try(commit).Stderr, "the new one")
}
