package checkout

import (
	"errors"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/project"
)

func TestAWorktreeSyncsBothWays(t *testing.T) {
	l := newLab(t)
	l.create(protocol.CheckoutWorktree, protocol.Source{}, protocol.Options{})
	stamp := l.host().Stamp()
	l.agent("commit a")
	l.want(l.host().Stamp() == stamp, false)
	l.want(l.sync(), "")
	l.want(l.inWorktree("git status --short; git log --format=%s"), "a base")

	l.inWorktree("commit b")
	l.want(l.sync(), "")
	l.want(l.agent("git status --short; git log --format=%s"), "b a base")

	l.inWorktree("commit c")
	l.agent("commit d")
	l.wantIn(l.sync(), "both tips are kept", "berth-box/berth/box")
	l.want(l.log("berth/box"), "c b a base")
	l.want(l.log("berth-box/berth/box"), "d b a base")
}

func TestMergeLandsCommitsAndChangesNothingOnAConflict(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.agent("commit a; echo b >b")
		_, err := l.live().Merge(l.Context(), project.At(l.tree), protocol.MergeParams{}, nil)
		l.wantError(err, protocol.KindUncommitted, ": b")
		l.merge(protocol.MergeParams{Commit: true})
		l.want(l.user("git status --short; cat a b"), "a b")
		l.want(l.changes(), "")

		l.agent("commit a theirs")
		l.user("commit a ours")
		before := l.log("main")
		_, err = l.live().Merge(l.Context(), project.At(l.tree), protocol.MergeParams{}, nil)
		l.wantError(err, protocol.KindConflict, ": a", "berth update box")
		l.want(l.log("main"), before)

		result, err := l.live().Update(l.Context(), protocol.UpdateParams{})
		rig.Must(l, err)
		l.want(len(result.Conflicts), 1)
		l.agent("commit a solved")
		l.merge(protocol.MergeParams{})
		l.want(l.user("cat a"), "solved")
	})
}

func TestApplyKeepsTheUsersEditsAndUndoesWhatTheSandboxUndid(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.agent("commit a; echo b >b")
		l.user("echo mine >base; echo mine >b")
		_, err := l.apply()
		l.wantError(err, protocol.KindConflict, ": b")
		l.want(l.user("ls"), "b base")

		l.user("rm b")
		paths, err := l.apply()
		rig.Must(l, err)
		l.want(paths, "a b")
		l.want(l.user("git diff --cached --name-only; cat a b base"), "a b mine")

		l.agent("rm b")
		_, err = l.apply()
		rig.Must(l, err)
		l.want(l.user("ls"), "a base")
	})
}

func TestDetachKeepsUnmergedWorkAndReattachBringsAllBack(t *testing.T) {
	withBranch(t, func(l *lab) {
		l.agent("commit a; echo b >b")
		l.want(l.unsaved(), "uncommitted files: b")
		l.want(l.remove(), "berth/box")
		l.want(l.log("berth/box"), "a base")
		l.want(l.user("git remote; git worktree list --porcelain | grep -c ^worktree"), "1")

		l.restore()
		l.want(l.changes(), "a b")
		l.merge(protocol.MergeParams{Commit: true})
		l.want(l.remove(), "")
		_, err := l.host().Purge(l.Context(), true)
		rig.Must(l, err)
		l.want(l.user("git for-each-ref --format='%(refname)'"), "refs/heads/main")
	})
}

func TestAFailedSaveMakesNoBranchAtARemoval(t *testing.T) {
	l := newLab(t)
	l.create(protocol.CheckoutClone, protocol.Source{}, protocol.Options{})
	l.agent("commit a")
	l.want(l.unsaved(), "")
	l.failSave = true
	_, err := l.host().Detach(l.Context())
	l.want(errors.Is(err, errDiskFull), true)
	l.want(l.branches(), "main")

	l.failSave = false
	l.want(l.remove(), "berth/box")
}

func TestAFailedSaveMakesNoBranchAtARestore(t *testing.T) {
	l := newLab(t)
	l.create(protocol.CheckoutWorktree, protocol.Source{}, protocol.Options{})
	l.agent("commit a")
	l.remove()
	l.user("git branch -f berth/box main")
	c := l.host()
	c.Save = func(state State) error {
		if state.Branch != l.state.Branch {
			return errDiskFull
		}
		return nil
	}
	err := c.Reattach(l.Context(), false, nil)
	l.wantError(err, protocol.KindFailed, errDiskFull.Error())
	l.want(l.branches(), "berth/box main")

	l.restore()
	l.want(l.state.Branch, "berth/box-2")
	l.want(l.log("berth/box-2"), "a base")
}
