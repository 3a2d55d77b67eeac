package checkout

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/git"
)

// pinnedSeeds reads the seeds of a sandbox of format 1, which has a ref for each.
func (c *Host) pinnedSeeds(ctx context.Context, r Repo) (tips []string) {
	h, err := c.open(ctx, r.CommonDir)
	if err != nil {
		return nil
	}
	refs, _ := h.Refs(ctx, string(c.pins())+"lent-*")
	for _, ref := range refs {
		tips = append(tips, ref.ID)
	}
	return tips
}

// AdoptPools migrates a sandbox of format 1, whose history is held by refs in the user's repository. It comes before a new
// instance, which will have the pools mounted. It waits for a repository that is away.
func (c *Host) AdoptPools(ctx context.Context) error {
	isAway := func(r Repo) bool { return r.CommonDir != "" && !fileset.Exists(r.CommonDir) }
	if c.Pooled || c.SharesUserTree() || slices.ContainsFunc(c.Repos, isAway) {
		return nil
	}
	c.allSeeds(ctx)
	if err := c.fillPools(ctx, true); err != nil {
		return err
	}
	c.Pooled, c.Inode = true, inodeOf(c.CommonDir)
	if err := c.Save(c.State); err != nil {
		return err
	}
	return c.eachHost(ctx, func(h *git.Host) error {
		refs, err := h.Refs(ctx, string(c.pins()))
		var updates []git.Update
		for _, ref := range refs {
			name := strings.TrimPrefix(ref.Name, string(c.pins()))
			applied := slices.ContainsFunc(c.Repos, func(r Repo) bool { return r.Applied == ref.ID })
			if strings.HasPrefix(name, "lent-") || git.IsID(name) && !applied {
				updates = append(updates, git.Delete(ref))
			}
		}
		return cmp.Or(err, h.UpdateRefs(ctx, "remove", updates...))
	})
}
