package checkout

import (
	"cmp"
	"context"
	"path/filepath"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
)

// Each repository that came from the host has a pool of its objects. A worktree borrows from that, checkpoints leave out
// what it has, and it gives the user's repository back what that has lost.

func (c *Host) pool(i int) hostrepo.Pool { return hostrepo.Pool(c.ownPath("pool", i)) }

// OwnPools lists the sandbox's pools, filled or not.
func (c *Host) OwnPools() (pools []hostrepo.Pool) {
	for i := range c.Repos {
		pools = append(pools, c.pool(i))
	}
	return pools
}

// OpenPool returns git on the pool of the i-th repository.
func (c *Host) OpenPool(i int) (*git.Host, error) {
	return git.OpenPrivate(c.Caller, string(c.pool(i)))
}

// storesOf returns a repository's object directories. One that a sandbox can write may lend only what sandboxes see already.
func (c *Host) storesOf(h *git.Host) ([]string, error) {
	return hostrepo.Stores(h, filepath.Join(h.Dir, "objects"), nil, func(dir string) bool {
		return !c.FilesOnHost() || !backends.WithinAny(h.Dir, c.Caller.Untrusted) || backends.WithinAny(dir, c.Mounted)
	})
}

func (c *Host) poolSource(h *git.Host) (hostrepo.PoolSource, error) {
	stores, err := c.storesOf(h)
	format := cmp.Or(h.Config.Get("extensions.objectformat"), "sha1")
	source := hostrepo.PoolSource{Dir: h.Dir, Stores: stores, Format: format, Writable: c.SharesUserTree()}
	if c.Pools != nil {
		source.Siblings = c.Pools()
	}
	return source, err
}

// seedPool fills a new sandbox's i-th pool. Its tips must have been read before, so that the objects are all there.
func (c *Host) seedPool(ctx context.Context, h *git.Host, i int, seed *hostrepo.Seed) error {
	source, err := c.poolSource(h)
	if err != nil {
		return err
	}
	// Only a worktree's pool is mounted. With the older refs, the pack of a fresh clone can be linked as it is.
	if c.HasWorktree() {
		err = c.pool(i).FillReachable(ctx, h, source, slices.Concat(seed.Tips, seed.Older))
	} else {
		err = c.pool(i).Fill(source)
	}
	if err != nil {
		return err
	}
	return c.pool(i).AddSeeds(seed.Tips...)
}

// BorrowsFromHost reports whether git inside reads the objects of the user's own repository, which then must be kept
// anew with each checkpoint.
func (s State) BorrowsFromHost() bool { return s.SharesUserTree() || s.HasWorktree() && !s.Pooled }

// FillPools makes the pools that are missing, and brings up to date those of a sandbox that BorrowsFromHost.
// It passes over a repository that has gone.
func (c *Host) FillPools(ctx context.Context) error { return c.fillPools(ctx, c.BorrowsFromHost()) }

func (c *Host) fillPools(ctx context.Context, again bool) error {
	for i, r := range c.Repos {
		if r.CommonDir == "" || c.pool(i).Exists() && !again || !fileset.Exists(filepath.Join(r.CommonDir, "objects")) {
			continue
		}
		h, pool, source, err := c.openBoth(ctx, i)
		if err != nil {
			return err
		}
		if c.SharesUserTree() {
			err = c.pool(i).Follow(ctx, pool, h, source)
		} else {
			err = c.pool(i).Fill(source)
		}
		if err != nil {
			return err
		}
		if r.Origin == "" && r.Base != "" {
			c.Repos = slices.Clone(c.Repos)
			c.Repos[i].Origin = r.Base
			if err := c.Save(c.State); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *Host) openBoth(ctx context.Context, i int) (h, pool *git.Host, source hostrepo.PoolSource, err error) {
	if h, err = c.open(ctx, c.Repos[i].CommonDir); err != nil {
		return nil, nil, source, err
	}
	if pool, err = c.OpenPool(i); err != nil {
		return nil, nil, source, err
	}
	source, err = c.poolSource(h)
	return h, pool, source, err
}

// giveHost copies commits or trees from the i-th pool into a repository that lacks them.
func (c *Host) giveHost(ctx context.Context, h *git.Host, i int, ids ...string) error {
	has, err := h.Has(ctx, ids)
	missing := slices.DeleteFunc(slices.Clone(ids), func(id string) bool { return slices.Contains(has, id) })
	if err != nil || len(missing) == 0 {
		return err
	}
	pool, err := c.OpenPool(i)
	if err != nil {
		return err
	}
	return pool.Send(ctx, h.Repo, missing, c.allSeeds(ctx))
}

// ResendSeeds gives a repository inside the history that it started with. Checkpoints leave that out, since the pool has it.
func (c *Live) ResendSeeds(ctx context.Context, i int) error {
	pool, err := c.OpenPool(i)
	if err != nil {
		return err
	}
	// Tips that came with an update are in the sandbox's later objects.
	tips, err := pool.Has(ctx, c.pool(i).Seeds())
	if err != nil {
		return err
	}
	return pool.Send(ctx, c.inside(c.Repos[i]), tips, nil)
}

// allSeeds lists the tips that came from the host. What cannot be read is left out, and then counts as the sandbox's work.
func (c *Host) allSeeds(ctx context.Context) []string {
	if c.task != nil {
		return c.task.whole.allSeeds(ctx)
	}
	if c.seeds != nil {
		return c.seeds
	}
	c.seeds = []string{}
	for i := range max(1, len(c.Repos)) {
		if i < len(c.Repos) && !c.Pooled && c.pool(i).Seeds() == nil {
			_ = c.pool(i).AddSeeds(c.pinnedSeeds(ctx, c.Repos[i])...)
		}
		c.seeds = append(c.seeds, c.pool(i).Seeds()...)
	}
	return c.seeds
}

func (c *Host) isSeeded(ctx context.Context, id string) bool {
	return slices.Contains(c.allSeeds(ctx), id)
}

func (c *Host) addSeed(ctx context.Context, i int, tip string) error {
	if c.task != nil {
		return c.task.whole.addSeed(ctx, i, tip)
	}
	c.seeds = append(c.allSeeds(ctx), tip)
	return c.pool(i).AddSeeds(tip)
}
