package checkout

import (
	"errors"
	"slices"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/project"
)

// release has the sandbox commit a and then b, and releases its branch.
func (l *lab) release() {
	l.Helper()
	l.agent("commit a; commit b")
	rig.Must(l, l.live().ReleaseBranch(l.Context()))
}

// wantAt checks the sandbox's history, and that its index and files, and its worktree's, match it.
func (l *lab) wantAt(log string) {
	l.Helper()
	const script = "git status --short; git log --format=%s"
	l.want(l.agent(script), log)
	if l.state.HasWorktree() {
		l.want(l.inWorktree(script), log)
	}
}

func (l *lab) wantNothingLands(parts ...string) {
	l.Helper()
	_, err := l.live().Merge(l.Context(), project.At(l.tree), protocol.MergeParams{Commit: true}, nil)
	l.wantError(err, protocol.KindConflict, parts...)
	_, err = l.apply()
	l.wantError(err, protocol.KindConflict, parts...)
	l.want(l.user("git status --short; git log --format=%s main"), "base")
}

func TestTheBranchLandsAsTheUserLeftIt(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.release()
		rig.Must(l, l.live().ReleaseBranch(l.Context()))
		l.want(l.state.Branch, "berth/box")
		l.want(slices.Contains(l.host().RefDirs(), l.tree+"/.git/refs/heads/berth"), true)
		l.user("git switch -q berth/box")
		for _, step := range [][2]string{
			{"git revert --no-edit HEAD", "a"},
			{"commit c", "a c"},
			{"git mv c d; git commit -q --amend -m d", "a d"},
			{"git reset -q --hard HEAD~2", "a b"},
			{"git switch -q main; commit m; git switch -q -; git rebase -q --onto main HEAD~1", "b"},
		} {
			stamp := l.host().Stamp()
			l.user(step[0])
			l.want(l.host().Stamp() == stamp, false)
			l.want(l.changes(), step[1])
			l.wantAt(l.log("berth/box"))
		}
		l.merge(protocol.MergeParams{})
		l.want(l.log("main"), "b m base")
		l.want(l.unsaved(), "")
		l.want(l.remove(), "")
		l.want(l.branches(), "berth/box main")
	})
}

func TestDiffAndApplyFollowTheBranch(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.release()
		l.user("git worktree add -q ../other berth/box; cd ../other; commit a better")
		diff := l.diff()
		l.wantIn(diff, "+better")
		l.user("cd ../other; git rm -q b; git commit -qm drop")
		paths, err := l.apply()
		rig.Must(l, err)
		l.want(paths+" "+l.user("cat a"), "a better")
	})
}

func TestNewCommitsMoveTheBranchUnlessItIsInUse(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.release()
		stamp := l.host().Stamp()
		l.agent("commit c")
		l.want(l.host().Stamp() == stamp, false)
		l.want(l.sync(), "")
		l.want(l.log("berth/box"), "c b a base")

		l.user("git switch -q berth/box")
		l.agent("commit d")
		l.wantIn(l.sync(), "checked out at "+l.tree, "wait")
		l.want(l.user("git status --short; ls"), "a b base c")
		l.user("GIT_SEQUENCE_EDITOR='echo break >' git rebase -qi HEAD")
		l.wantIn(l.sync(), "being rebased", "wait")
		l.user("git rebase --abort")

		stamp = l.host().Stamp()
		l.user("git switch -q main")
		l.want(l.host().Stamp() == stamp, false)
		l.want(l.sync(), "")
		l.want(l.log("berth/box"), "d c b a base")
	})
}

func TestOnlyNewCommitsInTheWorktreeMoveTheBranch(t *testing.T) {
	l := newLab(t)
	l.create(protocol.CheckoutWorktree, protocol.Source{}, protocol.Options{})
	l.release()
	l.inWorktree("commit c")
	l.want(l.sync(), "")
	l.wantAt("c b a base")
	for _, visit := range []string{"git checkout -q HEAD~2", "git switch -qc mine; commit mine"} {
		l.inWorktree(visit)
		l.want(l.sync(), "")
		l.want(l.log("berth/box"), "c b a base")
		l.inWorktree("git switch -q berth/box")
	}
	l.agent("commit d")
	l.want(l.sync(), "")
	l.wantAt("d c b a base")
	l.want(l.log("berth/box"), "d c b a base")
}

func TestNothingLandsWhileBothSidesHaveMoved(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.release()
		// The sandbox's tip still holds the branch's, but also the commit that the user dropped.
		l.user("git branch -f berth/box berth/box~1")
		l.agent("commit c")
		l.wantNothingLands("both tips are kept", "berth exec box -- git reset --keep host/berth/box")
		l.want(l.log("berth-box/berth/box"), "c b a base")
		l.wantIn(l.unsaved(), "commits on the branch berth/box")
		l.agent("git reset -q --keep host/berth/box")
		l.want(l.sync(), "")

		l.user("git switch -q berth/box; commit d; git switch -q main")
		l.agent("commit e")
		l.wantNothingLands("merge berth-box/berth/box on the host")
		l.user("git switch -q berth/box; git merge -q --no-edit berth-box/berth/box; git switch -q main")
		l.merge(protocol.MergeParams{})
		l.want(l.files("main"), ".gitignore a base d e")
	})
}

func TestNothingLandsWhileUncommittedFilesAreInTheWay(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.release()
		l.agent("echo unsaved >a; echo secret >my.env; touch b")
		l.user("git switch -q berth/box; commit a better; commit b better; commit my.env; git switch -q main")
		l.wantIn(l.sync(), "in the way", "my.env")
		l.want(l.agent("cat a my.env; rm my.env"), "unsaved secret")
		l.wantNothingLands("in the way", "'a'", "berth exec box -- git stash -u")
		l.want(l.agent("cat a; git stash -qu; echo other >base"), "unsaved")
		l.merge(protocol.MergeParams{LeaveUncommitted: true})
		l.want(l.user("cat a b base"), "better better base")
		l.want(l.agent("cat a base"), "better other")
	})
}

func TestNothingLandsFromASandboxThatHasLeftTheBranch(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.release()
		l.agent("git switch -qc side")
		l.user("git switch -q berth/box; commit c; git switch -q main")
		l.wantNothingLands("berth exec box -- git switch berth/box")
		l.agent("git switch -q berth/box")
		l.merge(protocol.MergeParams{})
		l.want(l.log("main"), "c b a base")
	})
}

func TestASubmoduleFollowsTheBranch(t *testing.T) {
	l := newLab(t)
	l.user("git init -q ../lib; (cd ../lib; commit old); git -c protocol.file.allow=always submodule -q add ../lib; git commit -qm lib")
	l.create(protocol.CheckoutWorktree, protocol.Source{}, protocol.Options{})
	l.agent("(cd lib; commit new); git commit -qam bump")
	l.release()
	l.user("git branch -f berth/box main")
	l.want(l.sync(), "")
	l.wantAt("lib base")
	l.want(l.agent("ls lib"), "old")
}

func TestWorkLandsAfterTheUserDeletedTheBranch(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.release()
		l.user("git branch -qD berth/box")
		l.want(l.sync(), "")
		l.want(l.branches(), "main")
		l.wantIn(l.unsaved(), "commits on the branch berth/box")
		l.merge(protocol.MergeParams{Squash: true})
		l.want(l.files("main"), ".gitignore a b base")
		l.want(l.unsaved(), "")

		l.agent("commit c")
		l.want(l.sync(), "")
		l.want(l.log("berth/box"), "c b a base")
	})
}

func TestABranchThatWasMergedByHandGoesWithItsSandbox(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.release()
		l.want(l.host().SeemsMerged(l.Context()), false)
		l.want(l.live().IsMerged(l.Context()), false)
		l.user("git branch -f berth/box berth/box~1; git merge -q berth/box")
		l.want(l.host().SeemsMerged(l.Context()), true)
		l.want(l.live().IsMerged(l.Context()), true)
		kept, err := l.host().Purge(l.Context(), false)
		rig.Must(l, err)
		l.want(kept, "")
		l.want(l.user("git for-each-ref --format='%(refname)'"), "refs/heads/main")
	})
}

func TestARestoredSandboxFollowsItsBranch(t *testing.T) {
	withBranch(t, func(l *lab) {
		// First as a sandbox that was removed with an ordinary branch, and then with a released one.
		l.agent("commit a; commit b")
		for _, name := range []string{"c", "d"} {
			l.want(l.remove(), "berth/box")
			l.user("git switch -q berth/box; git reset -q --hard HEAD~1; commit " + name)
			l.state.BranchReleased = true
			l.restore()
			l.want(l.sync(), "")
			l.wantAt(name + " a base")
			l.want(l.branches(), "berth/box main")
		}
	})
}

func TestARestoredSandboxLeavesAnothersBranchAlone(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.release()
		l.remove()
		l.user("git branch -f berth/box main")
		l.others = []string{"refs/heads/berth/box"}
		l.restore()
		l.want(l.sync(), "")
		l.want(l.state.Branch, "berth/box-2")
		l.wantAt("b a base")
	})
}

func TestACloneIsReleasedBesideABranchOfTheUsers(t *testing.T) {
	l := newLab(t)
	l.user("git branch feature")
	l.create(protocol.CheckoutClone, protocol.Source{Branch: "feature"}, protocol.Options{})
	l.release()
	l.want(l.state.Branch, "feature-2")
	l.want(l.log("feature"), "base")
	l.want(l.log("feature-2"), "b a base")
}

func TestAFailedSaveReleasesNothing(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.agent("commit a")
		const script = "git branch -v; git worktree list"
		before := l.user(script)
		l.failSave = true
		l.want(errors.Is(l.live().ReleaseBranch(l.Context()), errDiskFull), true)
		l.want(l.user(script), before)
	})
}

func TestACheckoutWithoutABranchReleasesNothing(t *testing.T) {
	onKinds(t, []protocol.Checkout{protocol.CheckoutShared, protocol.CheckoutMountless}, func(l *lab) {
		rig.Must(l, l.live().ReleaseBranch(l.Context()))
		l.want(l.state.BranchReleased, false)
		l.want(l.host().Stamp(), "")
	})
}
