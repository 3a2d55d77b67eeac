package checkpoint

import (
	"context"
	"slices"
)

// Written names the files of the workspace that were made or changed from one checkpoint to a later one, the shallowest first.
func (l Live) Written(ctx context.Context, before, after Entry) ([]string, error) {
	if before.Tree == after.Tree {
		return nil, nil
	}
	r, err := l.open(l.Checkout.Host)
	if err != nil {
		return nil, err
	}
	defer r.objects.Close()
	old, err := r.tree(ctx, before.Tree)
	if err != nil {
		return nil, err
	}
	now, err := r.tree(ctx, after.Tree)
	if err != nil {
		return nil, err
	}
	keys := slices.DeleteFunc(differences(old, now), func(key string) bool {
		_, _, inGit := gitFile(key)
		return inGit || rootOf(key) != workspaceRoot || !now[key].Mode.HasContent()
	})
	return l.scope().allShown(briefly(keys)), nil
}
