package checkout

import (
	"context"
	"fmt"
	"slices"

	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/landing"
	"github.com/berth/berth/session/internal/git"
)

func (c *Host) landingIn(h *git.Host) landing.Destination {
	to := landing.Destination{Host: h, Sandbox: c.Name, ID: c.ID, OwnDir: c.Dir, IsSandboxTree: c.IsSandboxTree, Sharing: c.Sharing}
	if h.Dir == c.CommonDir {
		to.Tree = c.Tree
	}
	to.Save = func(intent landing.Intent, done bool) error {
		c.Landings = slices.DeleteFunc(slices.Clone(c.Landings), func(other landing.Intent) bool { return other.Tree == intent.Tree })
		if !done {
			c.Landings = append(c.Landings, intent)
		}
		c.Repos = slices.Clone(c.Repos)
		for i, r := range c.Repos {
			if done && intent.Record != "" && r.Path == intent.Repo {
				c.Repos[i].Applied = intent.Record
			}
		}
		return c.Save(c.State)
	}
	return to
}

// RecoverLandings ends those that were cut short. One that has not finished by itself is undone.
func (c *Host) RecoverLandings(ctx context.Context) error {
	for _, intent := range c.Landings {
		if !fileset.Exists(intent.CommonDir) {
			continue
		}
		h, err := c.open(ctx, intent.CommonDir)
		if err != nil {
			return err
		}
		undone, err := c.landingIn(h).Recover(ctx, intent)
		if err != nil {
			return fmt.Errorf("undo the landing in %s that was cut short: %w", intent.Tree, err)
		}
		if undone {
			c.warn("the landing of %s in %s was cut short, and has been undone", c.Name, intent.Tree)
		}
	}
	return nil
}
