package checkout

import (
	"context"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/git"
)

// ParkedRef is a ref that belongs in the host's copy of the sandbox's Repo-th repository.
type ParkedRef struct {
	git.Ref
	Repo int `json:"repo"`
}

// park takes a removed sandbox's refs out of the user's repositories, once its pools have what they point to.
func (c *Host) park(ctx context.Context) error {
	if c.SharesUserTree() || !c.Pooled {
		return nil
	}
	if err := c.fillPools(ctx, true); err != nil {
		return err
	}
	return c.eachHost(ctx, func(h *git.Host) error {
		i := slices.IndexFunc(c.Repos, func(r Repo) bool { return r.CommonDir == h.Dir })
		refs, err := h.Refs(ctx, string(c.pins()))
		if err != nil || i < 0 || len(refs) == 0 {
			return err
		}
		var updates []git.Update
		c.Parked = slices.Clone(c.Parked)
		for _, ref := range refs {
			c.Parked = slices.DeleteFunc(c.Parked, func(old ParkedRef) bool { return old.Repo == i && old.Name == ref.Name })
			c.Parked = append(c.Parked, ParkedRef{ref, i})
			updates = append(updates, git.Delete(ref))
		}
		if err := c.Save(c.State); err != nil {
			return err
		}
		return h.UpdateRefs(ctx, "remove", updates...)
	})
}

// unpark undoes park, in those repositories that are there.
func (c *Host) unpark(ctx context.Context) error {
	for i, r := range c.Repos {
		var ids []string
		var updates []git.Update
		for _, ref := range c.Parked {
			if ref.Repo != i {
				continue
			}
			// A ref that is named after its object served only the backup of a worktree's entry.
			if ids = append(ids, ref.ID); !strings.HasSuffix(ref.Name, "/"+ref.ID) || ref.ID == r.Applied {
				updates = append(updates, git.Set(ref.Name, ref.ID))
			}
		}
		if len(ids) == 0 || !c.isOwnRepository(ctx, i) {
			continue
		}
		h, err := c.open(ctx, r.CommonDir)
		if err != nil {
			return err
		}
		if err := c.giveHost(ctx, h, i, ids...); err != nil {
			return err
		}
		if err := h.UpdateRefs(ctx, "restore", updates...); err != nil {
			return err
		}
		c.Parked = slices.DeleteFunc(slices.Clone(c.Parked), func(ref ParkedRef) bool { return ref.Repo == i })
		if err := c.Save(c.State); err != nil {
			return err
		}
	}
	return nil
}
