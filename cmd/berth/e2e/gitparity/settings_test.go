//go:build linux

package gitparity_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestHarmlessSettingsHoldInsideAndSecretsDoNot(t *testing.T) {
	onKinds(t, everyKind, func(w *e2e.World, kind string) {
		w.Script(`put() { git config --global "$@"; }
			put pull.rebase true; put alias.last 'log -1 --format=%s'; put merge.conflictStyle diff3; put rerere.enabled true
			echo 'From the template' >~/template; put commit.template '~/template'; put core.pager no-such-pager
			put merge.far.name Far; put merge.far.driver no-such-driver; put core.safecrlf true; put diff.external no-such-diff
			put includeIf.gitdir:"$PWD"/.path ~/work
			git config -f ~/work user.email work@example.com; git config -f ~/work diff.algorithm patience
			git config merge.conflictStyle zdiff3
			put credential.helper '!echo password=hunter2'; put http.extraHeader 'Authorization: Bearer hunter2'; put github.token hunter2
			put url.https://me:hunter2@example.com/.insteadOf ex:; put alias.ping '!curl -H "Authorization: token hunter2" example.com'
			put sendemail.smtpPass hunter2; git remote add origin ex:app`)
		b := create(w, kind)
		got := b.sh(`for key in pull.rebase merge.conflictStyle rerere.enabled user.email diff.algorithm; do git config $key; done
			echo more >>README.md; git diff | tail -1; GIT_EDITOR='sed -i s/the/my/' git commit -qa; git last; git remote get-url origin`)
		e2e.Equal(w, "inside", e2e.OneLine(got), "true zdiff3 true work@example.com patience +more From my template https://example.com/app")
		e2e.Equal(w, "a driver that is not there", b.sh("git config --get-regexp far || true"), "")
		b.sh(`echo '* text' >.gitattributes; printf 'a\r\nb\n' >mixed`)
		e2e.WantIn(w, w.Status("fix"), "mixed")
		e2e.Equal(w, "secrets", b.sh(`{ git config --list; env; grep -rs . ~; } | grep hunter2 || true`), "")
	})
}

func TestAttributesHoldInside(t *testing.T) {
	onKinds(t, everyKind, func(w *e2e.World, kind string) {
		w.Script(`mkdir -p ~/.config/git; echo '*.bat text eol=crlf' >~/.config/git/attributes; git config --global core.autocrlf input
			printf '*.u16 working-tree-encoding=UTF-16LE\n*.id ident\n' >.git/info/attributes
			printf 'a\r\n' >old.bat; printf 'a\0\n\0' >old.u16; echo '$Id$' >old.id
			git add .; git commit -qm Files; rm old.*; git checkout -q .`)
		b := create(w, kind)
		const look = "cat old.* | od -c; git status --short"
		e2e.Equal(w, "the files", b.sh(look), w.Script(look))
		b.sh(`for kind in bat u16 id; do cp old.$kind new.$kind; done; printf 'a\r\n' >new.txt; git add .; git commit -qm New`)
		w.OK("merge", "fix")
		e2e.Equal(w, "what is stored", w.Git("show", ":new.bat", ":new.u16", ":new.id", ":new.txt"), "a\na\n$Id$\na")
		e2e.Equal(w, "the user's files", w.Script("cat new.bat new.id new.u16 | od -c"), w.Script("cat old.* | od -c"))
	})
}

func TestAFilterRunsInsideOrItsFilesAreRefused(t *testing.T) {
	onKinds(t, everyKind, func(w *e2e.World, kind string) {
		w.Script(`printf '*.nb filter=strip\n*.rot filter=rot\n*.far filter=far\n*.conf filter=fill\n' >.gitattributes
			echo 'tr a-z n-za-m' >rot; printf '#!/bin/sh\ntr -d 0-9\n' >~/far; chmod +x ~/far
			git config --global filter.strip.clean "sed '/^output/d'"; git config filter.far.clean ~/far
			git config filter.rot.clean "sh '$PWD/rot'"; git config filter.rot.smudge 'sh rot'
			git config --global filter.fill.clean 'sed s/hunter2/X/'; git config --global filter.fill.smudge 'sed s/X/hunter2/'
			echo plain >a.rot; echo old >old.far; touch -d yesterday a.rot; git add .; git commit -qm Filters`)
		b := create(w, kind)
		e2e.Equal(w, "a file that is smudged", b.sh("touch old.far a.rot; cat a.rot; git status --short; ! grep -rs hunter2 ~"), "plain")
		b.sh(`printf 'code\noutput\n' >a.nb; echo more >>a.rot; git add .; git commit -qm Work; echo new1 >new.far; echo new >new.conf`)
		b.wantRefused("git add new.far", "new.far needs a filter")
		b.wantRefused("git add new.conf", "new.conf needs a filter")
		e2e.WantIn(w, w.Status("fix"), "new.far")
		e2e.WantIn(w, w.Run("merge", "fix", "--commit", "--accept-alerts").Stderr, "needs a filter")
		b.sh("rm new.*")
		merged := w.Run("merge", "fix")
		if _, remedy, found := strings.Cut(merged.Stderr, "to run rot: `"); found {
			w.Script(strings.TrimSuffix(remedy, "`\n"))
		}
		e2e.Equal(w, "the user's file after "+merged.Stderr, w.Read("a.rot")+w.Git("status", "--short"), "plain\nmore\n")
		e2e.Equal(w, "what is stored", w.Git("show", ":a.nb", ":a.rot"), "code\ncynva\nzber")
	})
}

func TestAFilterThatTheUserAddsLaterStopsALanding(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	b := create(w, "worktree")
	w.Script(`echo '*.nb filter=strip' >.git/info/attributes; git config filter.strip.clean "sed /^output/d"`)
	w.Commit(".gitattributes", "*.up filter=up\n")
	w.Script("git config filter.up.clean 'tr a-z A-Z'")
	b.sh(e2e.Commits("a.nb") + e2e.Commits("a.up"))
	w.OK("recreate", "fix")
	w.Fails(1, e2e.Argv("merge fix"), "a.nb", "a.up", "filter")
}

func TestRemotesResolveAsInTheUsersSSHConfig(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		rig.WriteFile(w, w.Home+"/.ssh/config", `Host work
  HostName git.example.com
  User forge
  Port 2222
  IdentityFile ~/.ssh/hunter2
  ProxyJump gate
Host gate
  HostName gate.example.com
Host unrelated
  HostName hunter2.example.com
`)
		w.Script("git config --global url.work:team/.insteadOf team:; git remote add origin team:app")
		for _, kind := range []string{"worktree", "shared"} {
			got := create(w, kind).sh(`git remote get-url origin; ssh -G work | grep -E '^(hostname|user|port|proxyjump) '
				ssh -G gate | grep ^hostname; ! grep -rs hunter2 ~`)
			e2e.Equal(w, "in a "+kind, e2e.OneLine(got),
				"work:team/app user forge hostname git.example.com port 2222 proxyjump gate hostname gate.example.com")
			wantNoWorkAtRemoval(w, "fix")
		}
	})
}

// differences returns what doctor says of git in the sandbox "fix".
func differences(w *e2e.World) (found string) {
	for _, check := range e2e.Decode[protocol.DoctorResult](w, w.OK("doctor", "fix", "--json")).Checks {
		if strings.HasPrefix(check.Name, "git") && check.Status != protocol.CheckOK {
			found += check.Name + ": " + check.Detail + "; " + check.Hint + "\n"
		}
	}
	return found
}

func TestARecreateBringsNewRulesAndFilters(t *testing.T) {
	onKinds(t, everyKind, func(w *e2e.World, kind string) {
		w.Script(`mkdir -p ~/.config/git .git/info; echo '*.once' >~/.config/git/ignore; echo '# none' >.git/info/exclude`)
		b := create(w, kind)
		b.sh("echo '*.own' >>~/.config/git/ignore")
		w.Script(`echo '*.mine' >~/.config/git/ignore; echo '*.log' >>.git/info/exclude
			echo '*.up filter=up' >.git/info/attributes; git config --global filter.up.clean 'tr a-z A-Z'`)
		found := differences(w)
		e2e.WantIn(w, found, "your ignore rules have changed")
		e2e.Equal(w, "the repository's are named in "+found, strings.Contains(found, "info/attributes, info/exclude"), kind != "shared")
		w.OK("recreate", "fix")
		e2e.Equal(w, "after a recreate", differences(w), "")
		got := b.sh("touch a.once a.mine a.log a.own; echo abc >a.up; git add -A; git commit -qm Work; git show --format= --name-only HEAD :a.up")
		e2e.Equal(w, "what is committed", e2e.OneLine(got), "a.once a.up ABC")
	})
}

func TestARepositorysOwnFileOfIgnoreRulesHoldsInside(t *testing.T) {
	onKinds(t, everyKind, func(w *e2e.World, kind string) {
		w.Script(`printf '*.mine' >~/rules; git config core.excludesFile '~/rules'`)
		e2e.Equal(w, "the status", create(w, kind).sh("touch a.mine; git status --short"), "")
	})
}

func TestDoctorNamesWhatDiffersInGitAndARecreateMendsIt(t *testing.T) {
	onKinds(t, everyKind, func(w *e2e.World, kind string) {
		w.Script(rejecting + "hook .git/hooks/commit-msg")
		create(w, kind)
		e2e.Equal(w, "at first", differences(w), "")
		w.Script(rejecting + "hook .git/hooks/pre-commit; git config --global pull.rebase true")
		found := differences(w)
		e2e.WantIn(w, found, "git settings", "berth recreate fix")
		e2e.Equal(w, "the hook is named in "+found, strings.Contains(found, "pre-commit"), kind != "shared")
		w.OK("recreate", "fix")
		e2e.Equal(w, "after a recreate", differences(w), "")
	})
}

func TestASharedSandboxSwitchesToARemoteBranch(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Script(addOrigin + " main:theirs")
	got := create(w, "shared").try("git switch -q theirs; git branch --show-current")
	e2e.Equal(t, "the outcome", got, e2e.Outcome{Stdout: "theirs\n"})
}

func TestAnotherUsersRepositoryIsTakenAsGitTakesIt(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		rig.NeedRoot(w)
		w.Script("chown -R 4321:4321 .; chmod -R a+rwX .")
		for _, flags := range []string{"", "--checkout shared", "--checkout mountless --repo ."} {
			w.Fails(1, e2e.Argv("create "+flags), "belongs to another user", "safe.directory")
		}
		w.Git("config", "--global", "safe.directory", w.Project)
		for _, kind := range everyKind {
			e2e.Equal(w, "in a "+kind, create(w, kind).sh("git status --short; git log --format=%s"), "Begin")
			w.OK("rm", "--force", "fix")
		}
	})
}

func TestGitWorksOnAMountThatShowsAsAnothersAndForRoot(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	theirs := w.NewRepo("theirs")
	w.Must(w.Program("chown", "-R", "4321:4321", theirs))
	w.Create("fix", "clone", "--mount", theirs+":/theirs:ro", "--dotfile", "~/.gitconfig")
	const look = "git -C /theirs log --format=%s; git log --format=%s"
	e2e.Equal(t, "for the user", w.Sh("fix", look), "Begin\nBegin")
	e2e.Equal(t, "for root", w.OK("exec", "fix", "--root", "--", "sh", "-c", look), "Begin\nBegin")
}

func TestAnUpdateBringsTheTagsThatAVersionComesFrom(t *testing.T) {
	for _, checkout := range []string{"worktree", "clone"} {
		t.Run(checkout, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			w.Create("a", checkout)
			w.Sh("a", "git tag taken; git tag v1")
			own := w.Sh("a", "git rev-parse taken")
			w.Git("tag", "--annotate", "--message=Unmerged", "elsewhere", w.Git("commit-tree", "-m", "Apart", "HEAD^{tree}"))
			w.Commit("released", "2")
			w.Git("tag", "--annotate", "--message=Release", "v2")
			w.Git("tag", "taken")
			w.Git("tag", "v1/beta")
			w.OK("update", "a")
			e2e.Equal(t, "the version", w.Sh("a", "git describe; git fsck --no-dangling --no-progress"), "v2")
			e2e.Equal(t, "the tags", w.Sh("a", "git tag"), "taken\nv1\nv2")
			e2e.Equal(t, "the sandbox's own tag", w.Sh("a", "git rev-parse taken"), own)
			w.OK("recreate", "a")
			e2e.Equal(t, "the version after a recreate", w.Sh("a", "git describe"), "v2")
			w.Sh("a", "git tag --delete taken v1")
			e2e.Equal(t, "work that has not landed", strings.Contains(w.Run("rm", "a").Stderr, "not landed"), false)
		})
	}
}
