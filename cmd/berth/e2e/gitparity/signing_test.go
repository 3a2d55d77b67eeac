//go:build linux

package gitparity_test

import (
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

const addOrigin = `git init -q --bare ../origin.git; git remote add origin ../origin.git; git push -q origin main`

// signBySSH has the user sign with a key in ~/.ssh.
func signBySSH(w *e2e.World, scope string) {
	w.Script(`mkdir -p ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/signing
		echo "test@example.com $(cat ~/.ssh/signing.pub)" >~/.ssh/signers
		put() { git config ` + scope + ` "$@"; }; put gpg.format ssh; put user.signingKey '~/.ssh/signing'
		put commit.gpgSign true; put tag.gpgSign true
		put gpg.ssh.allowedSignersFile '~/.ssh/signers'`)
}

func signByGPG(w *e2e.World, scope string) {
	rig.Tool(w, "gpg")
	w.AddEnv("GNUPGHOME=" + rig.TempDir(w))
	stopAgent := w.Program("gpgconf", "--kill", "gpg-agent")
	w.Cleanup(func() { _ = stopAgent.Run() })
	w.Script(`chmod 700 "$GNUPGHOME"; gpg -q --batch --passphrase '' --quick-generate-key 'Test <test@example.com>' ed25519
		git config ` + scope + ` commit.gpgSign true`)
}

// wantSigned checks that the user's git finds a good signature on each of that many commits.
func wantSigned(w *e2e.World, commits string, count int) {
	w.Helper()
	e2e.Equal(w, "the signatures of "+commits, strings.ReplaceAll(w.Git("log", "--format=%G?", commits), "\n", ""), strings.Repeat("G", count))
}

func TestWhatLandsIsSigned(t *testing.T) {
	t.Parallel()
	const described = "--format=%T %an %ae %ad %cd %B"
	for name, sign := range map[string]func(*e2e.World, string){"ssh": signBySSH, "gpg": signByGPG} {
		t.Run(name, func(t *testing.T) {
			onKinds(t, everyKind, func(w *e2e.World, kind string) {
				w.Script(addOrigin + "; git tag start")
				sign(w, "--local")
				b := create(w, kind)
				b.sh(e2e.Commits("a") + `echo b >b; git add b
					git commit -q --author 'Änn Other <ann@example.com>' --date '2001-02-03 04:05 +0530' \
					--cleanup=verbatim -m 'Title  ' -m '# kept'`)
				shown := b.sh("git log -2 '" + described + "'")
				w.OK("merge", "fix")
				wantSigned(w, "start..main", 2)
				e2e.Equal(w, "the commits", w.Git("log", "-2", described), shown)
				e2e.Equal(w, "the sandbox's commit", b.sh("git rev-parse HEAD"), w.Git("rev-parse", "main"))
				e2e.Equal(w, "what is left to land", w.Status("fix")+w.Git("status", "--short"), "")

				b.sh(e2e.Commits("c"))
				w.OK("push", "fix", "--accept-alerts")
				wantSigned(w, "start..origin/berth/fix", 3)
				pushed := w.Git("rev-parse", "origin/berth/fix")
				w.Commit("mine", "mine\n")
				w.OK("merge", "fix")
				w.Git("merge-base", "--is-ancestor", pushed, "main")
				wantSigned(w, "start..main", map[bool]int{true: 4, false: 5}[kind == "shared"])
				wantNoWorkAtRemoval(w, "fix")
				e2e.Equal(w, "the branches", w.Git("branch", "--format=%(refname:short)"), "main")
			})
		})
	}
}

func TestASquashAndARunsMergeAreSigned(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Git("tag", "start")
	signByGPG(w, "--global")
	create(w, "worktree").sh(e2e.Commits("a") + e2e.Commits("b"))
	w.OK("merge", "fix", "--squash")
	wantSigned(w, "start..main", 1)
	run := w.AgentRun("--merge", "--prompt", e2e.Commits("c")+e2e.Commits("d"))
	run.Want(protocol.RunSucceeded)
	e2e.Equal(t, "its sandbox is removed, lacking "+strings.Join(run.Lacks, "; "), run.Removed, true)
	wantSigned(w, "start..main", 3)
}

func TestOnlyTheSandboxsOwnCommitsAreSigned(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Script(addOrigin + "; git switch -qc theirs; " + e2e.Commits("theirs") + "git push -q origin theirs; git switch -q main")
	signBySSH(w, "--global")
	b := create(w, "clone")
	b.sh(`ssh-keygen -q -t ed25519 -N '' -f /tmp/key; echo a >a; git add a; git -c gpg.format=ssh -c user.signingKey=/tmp/key commit -S -qm a
		git merge -q --no-edit origin/theirs`)
	w.OK("merge", "fix")
	e2e.Equal(t, "the colleague's commit", w.Git("rev-parse", "main^2"), w.Git("rev-parse", "theirs"))
	wantSigned(w, "theirs..main", 2)
}

func TestNothingLandsIfTheKeyFails(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	signBySSH(w, "--global")
	b, before := create(w, "worktree"), w.Git("rev-parse", "main")
	head := b.sh(e2e.Commits("a") + "git rev-parse HEAD")
	w.Script("rm ~/.ssh/signing")
	w.Fails(1, e2e.Argv("merge fix"), "could not sign", "unlock")
	e2e.Equal(t, "both sides", w.Git("rev-parse", "main")+w.Git("status", "--short")+b.sh("git rev-parse HEAD"), before+head)
}

func TestTheHostSignsWithNoProgramOfASandbox(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	signBySSH(w, "--global")
	w.Script(`printf '#!/bin/sh\ntouch ~/ran; exec ssh-keygen "$@"\n' >sign; chmod +x sign; cp sign ~/sign; git add sign; git commit -qm Sign`)
	create(w, "worktree").sh(e2e.Commits("a"))
	w.Create("mine", "shared", "--git-guard=false")
	for _, setting := range [][2]string{{"--global", w.File("sign")}, {"--global", "./sign"}, {"--local", w.Home + "/sign"}} {
		w.Git("config", setting[0], "gpg.ssh.program", setting[1])
		w.Fails(1, e2e.Argv("merge fix"), "gpg.ssh.program", "a sandbox could have written")
	}
	e2e.Equal(t, "it ran", rig.Exists(w.Home+"/ran"), false)
	w.OK("rm", "--force", "mine")
	w.OK("merge", "fix")
	e2e.Equal(t, "the user's own program ran", rig.Exists(w.Home+"/ran"), true)
}

func TestWithALentAgentCommitsInsideAreSigned(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		signBySSH(w, "--local")
		w.StartSSHAgent()
		w.Create("locked", "clone", "--ssh-agent")
		e2e.Equal(w, "without the key in the agent", w.Sh("locked", commit+"; git log -1 --format=%G?"), "N")
		w.Script("ssh-add -q ~/.ssh/signing")
		for _, kind := range []string{"worktree", "shared"} {
			b := create(w, kind, "--ssh-agent")
			head := b.sh(e2e.Commits(kind) + "git verify-commit HEAD; git tag -m Tag " + kind + "; ! grep -rs PRIVATE ~; git rev-parse HEAD")
			w.OK("merge", "fix")
			e2e.Equal(w, "what landed", w.Git("log", "-1", "--format=%H %G?"), head+" G")
			w.OK("rm", "--force", "fix")
		}
	})
}

func TestWorkThatGoesOnDuringASignedLandingLandsOnce(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Git("tag", "start")
	signByGPG(w, "--global")
	gate := w.NewGate()
	rig.Must(t, os.WriteFile(w.Home+"/slow", []byte("#!/bin/sh\n"+gate.Script+`; exec gpg "$@"`), 0o755))
	w.Git("config", "--global", "gpg.program", w.Home+"/slow")
	b := create(w, "clone")
	b.sh(e2e.Commits("a"))
	merged := w.Background("merge", "fix")
	gate.AwaitReached()
	b.sh(e2e.Commits("b"))
	gate.Open()
	e2e.WantIn(t, merged().Stderr, "keeps its unsigned commits")
	e2e.Equal(t, "what is left to land", w.Status("fix"), "created b")
	w.OK("merge", "fix")
	e2e.Equal(t, "the commits", w.Git("log", "--topo-order", "--no-merges", "--format=%s %G?", "start..main"), "b G\na G")
	wantNoWorkAtRemoval(w, "fix")
}

func TestAFinishedRunIsSignedWhenItIsMergedLater(t *testing.T) {
	onKinds(t, everyKind[:2], func(w *e2e.World, kind string) {
		w.Git("tag", "start")
		signBySSH(w, "--global")
		run := w.AgentRun("--checkout", kind, "--prompt", e2e.Commits("a"))
		w.Commit("mine", "mine\n")
		w.OK("merge", run.ID)
		wantSigned(w, "start..main", 3)
		e2e.Equal(w, "the sandboxes", len(w.List()), 0)
		e2e.Equal(w, "the branches", w.Git("branch", "--format=%(refname:short)"), "main")
	})
}

// byColleague has the git commands of a script run as someone else.
func byColleague(script string) string {
	return "(export GIT_COMMITTER_NAME=Ann GIT_COMMITTER_EMAIL=ann@example.com; git() { command git -c commit.gpgSign=false \"$@\"; }\n" +
		script + "\n)\n"
}

// wantMerged merges the sandbox "fix", and checks what berth says beside the result.
func wantMerged(w *e2e.World, saying ...string) {
	w.Helper()
	got := w.Run("merge", "fix")
	e2e.Equal(w, "the status of "+got.Stderr, got.Code, 0)
	e2e.WantIn(w, got.Stderr, saying...)
}

func TestASandboxsRefsDoNotKeepItsCommitsUnsigned(t *testing.T) {
	onKinds(t, everyKind, func(w *e2e.World, kind string) {
		w.Script(addOrigin + "; git branch -qu origin/main; git tag start")
		signBySSH(w, "--global")
		create(w, kind).sh(e2e.Commits("a") + "git update-ref refs/remotes/origin/x HEAD; git update-ref refs/remotes/origin/main HEAD")
		if kind == "shared" { // its refs are the host's
			wantMerged(w, "left 1 commit without your signature")
			return
		}
		wantMerged(w, "replaced 1 commit")
		wantSigned(w, "start..main", 1)
	})
}

func TestSigningLeavesTheCommitsOfAnotherBranch(t *testing.T) {
	onKinds(t, everyKind[:2], func(w *e2e.World, kind string) {
		w.Script("git switch -qc feat; " + byColleague(e2e.Commits("theirs")) + e2e.Commits("mine") + "git switch -q main")
		signBySSH(w, "--global")
		create(w, kind).sh(e2e.Commits("a") + "git merge -q --no-edit " + w.Git("rev-parse", "feat"))
		w.OK("fork", "fix", "forked")
		wantMerged(w, "replaced 2 commits", "left 2 commits without your signature")
		w.Git("merge-base", "--is-ancestor", "feat", "main")
		wantSigned(w, "feat..main", 2)
	})
}

func TestSigningLeavesAColleaguesCommitOnTheSandboxsBranch(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.Script("git switch -qc feat; " + byColleague(e2e.Commits("theirs")) + "git switch -q main")
	theirs := w.Git("rev-parse", "feat")
	signBySSH(w, "--global")
	create(w, "worktree", "--branch", "feat").sh(e2e.Commits("a"))
	wantMerged(w, "replaced 1 commit", "left 1 commit without your signature")
	e2e.Equal(t, "the colleague's commit", w.Git("rev-parse", "main^"), theirs)
	wantSigned(w, theirs+"..main", 1)
}

func TestASharedSandboxSignsOnlyTheUsersCommits(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	signBySSH(w, "--global")
	b := create(w, "shared")
	b.sh(e2e.Commits("a"))
	w.Script(byColleague(e2e.Commits("theirs")))
	theirs := w.Git("rev-parse", "main")
	b.sh(e2e.Commits("b"))
	wantMerged(w, "replaced 1 commit", "left 2 commits without your signature")
	e2e.Equal(t, "the colleague's commit", w.Git("rev-parse", "main^"), theirs)
	wantSigned(w, theirs+"..main", 1)
}

func TestASandboxDoesNotTurnSigningOffInSilence(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	signBySSH(w, "--global")
	create(w, "shared", "--git-guard=false").sh(e2e.Commits("a") + "git config commit.gpgSign false")
	wantMerged(w, "nothing is signed")
}

func TestASigningProgramIsRefusedByItsPlace(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	signBySSH(w, "--global")
	bin := rig.TempDir(t)
	w.AddEnv("PATH=" + bin + ":" + w.Env.Get("PATH"))
	rig.Must(t, os.Symlink(w.File("missing"), bin+"/sign"))
	rig.Must(t, os.Symlink(w.File("."), bin+"/project"))
	create(w, "shared").sh(e2e.Commits("a"))
	for _, program := range []string{w.File("missing"), w.File("no/such/sign"), bin + "/project/missing", bin + "/sign", "sign"} {
		w.Git("config", "--global", "gpg.ssh.program", program)
		w.Fails(1, e2e.Argv("merge fix"), "gpg.ssh.program", "a sandbox could have written")
	}
}

func TestSignaturesAreCheckedInsideWithoutAnAgent(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	signBySSH(w, "--global")
	w.Script(commit)
	e2e.Equal(t, "the user's commit", create(w, "worktree").sh("git log -1 --format=%G?"), "G")
}
