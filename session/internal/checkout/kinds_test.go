package checkout

import (
	"testing"

	"github.com/berth/berth/rpc/protocol"
)

func TestEveryKindHasItsProperties(t *testing.T) {
	type row struct{ onHost, userTree, worktree, branch, remote, project bool }
	want := map[protocol.Checkout]row{
		protocol.CheckoutWorktree:  {onHost: true, worktree: true, branch: true, project: true},
		protocol.CheckoutShared:    {onHost: true, userTree: true, project: true},
		protocol.CheckoutClone:     {branch: true, remote: true, project: true},
		protocol.CheckoutMountless: {},
	}
	if len(Kinds) != len(want) || len(properties) != len(want) {
		t.Errorf("there are %d kinds and %d rows, want %d", len(Kinds), len(properties), len(want))
	}
	for _, kind := range Kinds {
		s := State{Checkout: kind}
		got := row{s.FilesOnHost(), s.SharesUserTree(), s.HasWorktree(), s.HasOwnBranch(), s.HasRemote(), s.ComesFromProject()}
		if got != want[kind] {
			t.Errorf("%s has %+v, want %+v", kind, got, want[kind])
		}
	}
}
