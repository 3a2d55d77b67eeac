package checkout

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/project"
)

// inodeOf is zero for what is not there.
func inodeOf(name string) uint64 {
	info, err := os.Stat(name)
	if err != nil {
		return 0
	}
	return info.Sys().(*syscall.Stat_t).Ino
}

// IsAway reports whether the project's repository has left its place.
func (s State) IsAway() bool { return s.CommonDir != "" && !fileset.Exists(s.CommonDir) }

// HasMovedTo reports whether a repository that IsAway is now the one at another place. It goes by what berth put there,
// or else by its inode together with its history, since a new directory may get an old inode. Only that takes git.
func (c *Host) HasMovedTo(ctx context.Context, at project.Location) bool {
	if at.CommonDir == "" {
		return false
	}
	mentions := func(file string) bool { return strings.Contains(project.Read(file), c.ID) }
	marked := fileset.Exists(c.entryFor(at.CommonDir, 0)) || fileset.Exists(filepath.Join(at.CommonDir, string(c.pins()))) ||
		slices.ContainsFunc(filesIn(at.CommonDir, "config", "packed-refs"), mentions)
	if marked || c.Inode != inodeOf(at.CommonDir) {
		return marked
	}
	h, err := c.open(ctx, at.CommonDir)
	if err != nil {
		return false
	}
	known := append(c.pool(0).Seeds(), c.ProjectHead)
	for _, r := range c.Repos {
		known = append(known, r.Base, r.Origin)
	}
	has, _ := h.Has(ctx, known)
	return len(has) > 0
}

// Moved returns the state after the project has moved from one directory to another. Paths inside stay as they are,
// except in a shared sandbox.
func (s State) Moved(from, to string) State {
	move := func(paths ...*string) {
		for _, name := range paths {
			if backends.Within(*name, from) {
				*name = to + (*name)[len(from):]
			}
		}
	}
	s.Repos, s.Relied = slices.Clone(s.Repos), slices.Clone(s.Relied)
	move(&s.Tree, &s.CommonDir)
	if s.SharesUserTree() {
		move(&s.Workspace, &s.HostPath)
	}
	s.Inode = inodeOf(s.CommonDir)
	for i := range s.Relied {
		move(&s.Relied[i].CommonDir)
	}
	for i := range s.Repos {
		r := &s.Repos[i]
		move(&r.Tree, &r.CommonDir)
		if !s.SharesUserTree() {
			continue
		}
		r.Stores = slices.Clone(r.Stores)
		move(&r.GitDir)
		for j := range r.Stores {
			move(&r.Stores[j])
		}
	}
	return s
}

// RepairPointers makes the host's git find a worktree's repository where that is now.
func (c *Host) RepairPointers() (err error) {
	for _, r := range c.Repos {
		if c.HasWorktree() && fileset.Exists(c.HostPath) {
			err = errors.Join(err, c.worktree(r).WritePointer())
		}
	}
	return err
}

// isOwnRepository reports whether the place of the i-th repository still holds that, or a clone of it. It is false if git fails.
func (c *Host) isOwnRepository(ctx context.Context, i int) bool {
	r := c.Repos[i]
	h, err := c.open(ctx, r.CommonDir)
	if err != nil {
		return false
	}
	if has, _ := h.Has(ctx, append(c.pool(i).Seeds(), r.Base, r.Origin)); len(has) > 0 {
		return true
	}
	pool, err := c.OpenPool(i)
	if err != nil {
		return false
	}
	roots, _ := pool.Output(ctx, "rev-list", "--max-parents=0", r.Origin, "--")
	has, _ := h.Has(ctx, strings.Fields(roots))
	return len(has) > 0
}

// rejoinHost puts the sandbox's worktree or remote back in a repository that has lost them, as a new clone in the same place has.
func (c *Host) rejoinHost(ctx context.Context) error {
	if !c.HasOwnBranch() || !fileset.Exists(c.CommonDir) {
		return nil
	}
	if len(c.Parked) > 0 {
		if err := c.unpark(ctx); err != nil {
			return err
		}
	}
	if c.HasRemote() {
		h, err := c.open(ctx, c.CommonDir)
		if err != nil || slices.Contains(h.Config.Subsections("remote"), c.Remote) || !c.isOwnRepository(ctx, 0) {
			return err
		}
		return c.addRemote(ctx)
	}
	for i, r := range c.Repos {
		if fileset.Exists(filepath.Join(r.entry(), "HEAD")) || !fileset.Exists(r.CommonDir) || !fileset.Exists(c.HostPath) {
			continue
		}
		if !c.isOwnRepository(ctx, i) {
			return protocol.Errorf(protocol.KindConflict, "%s now holds another repository than the one that %s was made from", r.CommonDir, c.Name).
				WithHint("put that one back, or take the files with `berth cp`")
		}
		if err := c.relink(ctx, i); err != nil {
			return err
		}
	}
	return nil
}
