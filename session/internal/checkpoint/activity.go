package checkpoint

import (
	"context"
	"slices"

	"github.com/berth/berth/rpc/protocol"
)

// Activity is what has happened in a sandbox since its first checkpoint, or since its work last landed.
type Activity struct {
	// Committed says that a ref or its log has changed. The rest of a repository changes when it is merely read.
	Committed bool
	// SetUpOverwrote says that the first checkpoint has the user's tree from before set-up changed it.
	SetUpOverwrote bool
	// InHome says that files there have changed. InWorkspace and Elsewhere name the first few that have changed in other places.
	InHome                 bool
	InWorkspace, Elsewhere []string
}

// SinceSettled compares a checkpoint with that earlier state.
func (l Live) SinceSettled(ctx context.Context, t Taken) (a Activity, err error) {
	r, err := l.open(l.Checkout.Host)
	if err != nil {
		return a, err
	}
	defer r.objects.Close()
	if a.SetUpOverwrote, err = l.setUpOverwrote(ctx, r); err != nil || r.list.Settled == t.Tree {
		return a, err
	}
	k := t.look
	settled, err := r.tree(ctx, r.list.Settled)
	var inWorkspace, elsewhere []string
	for _, key := range differences(settled, k.now) {
		_, name, isGit := gitFile(key)
		switch root := rootOf(key); {
		case !settled[key].Mode.HasContent() && !k.now[key].Mode.HasContent() && k.now[key].Kind != notTaken:
		case k.isAsSetUp(key) && root == workspaceRoot:
		case isGit || key == refsKey:
			a.Committed = a.Committed || key == refsKey || slices.Contains([]string{"refs", "logs", "packed-refs", "reftable"}, rootOf(name))
		case root == homeRoot || isTrace(k.scope.abs(key)):
			a.InHome = true
		case root == workspaceRoot:
			inWorkspace = append(inWorkspace, key)
		default:
			elsewhere = append(elsewhere, key)
		}
	}
	a.InWorkspace, a.Elsewhere = k.scope.allShown(briefly(inWorkspace)), k.scope.allShown(briefly(elsewhere))
	return a, err
}

func (l Live) setUpOverwrote(ctx context.Context, r *reader) (bool, error) {
	if len(r.list.Checkpoints) == 0 || r.list.Checkpoints[0].Reason != protocol.CheckpointBeforeOverwrite {
		return false, nil
	}
	first, err := r.tree(ctx, r.list.Checkpoints[0].Tree)
	if err != nil {
		return false, err
	}
	settled, err := r.tree(ctx, r.list.Settled)
	return slices.ContainsFunc(differences(first, settled), func(key string) bool {
		return rootOf(key) == workspaceRoot && first[key].Mode.HasContent()
	}), err
}
