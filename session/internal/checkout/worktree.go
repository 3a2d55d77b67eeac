package checkout

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/layout"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// On the host, a worktree checkout is an ordinary locked linked worktree, and so
// is each submodule in it. Inside, a private git directory is mounted at the path
// that its .git file names, and borrows the objects of its pool, read-only.

func (c *Host) worktree(r Repo) hostrepo.Worktree {
	return hostrepo.Worktree{CommonDir: r.CommonDir, GitDir: r.entry(), Top: c.HostPath, Path: r.Path, Sandbox: c.Name}
}

// entry is the git directory of a worktree on the host. It is at GitDir until the project moves.
func (r Repo) entry() string { return filepath.Join(r.CommonDir, "worktrees", filepath.Base(r.GitDir)) }

// worktreeBranch is the branch that a repository's worktree has checked out on the host, or "" if it is detached.
func (s State) worktreeBranch(r Repo) string {
	if r.Submodule || s.isReleased() {
		return ""
	}
	return s.Branch
}

// Attach does the host's part of a new checkout. Where the layout does not depend
// on the files, they are still being written when it returns, so that the sandbox
// can start meanwhile. The caller must call written, which waits for them.
func (c *Host) Attach(ctx context.Context, o layout.Options) (written func() error, err error) {
	written = func() error { return nil }
	if !c.HasWorktree() {
		return written, nil
	}
	c.Caller.Progress("checking out "+c.Branch, 0)
	if err := c.Worktrees.Prepare(c.HostPath, c.ID); err != nil {
		return written, err
	}
	for i, r := range c.Repos {
		// A submodule's directory is made by the checkout of what holds it.
		if err := written(); err != nil {
			return written, err
		}
		h, err := c.open(ctx, r.CommonDir)
		if err != nil {
			return written, err
		}
		seed, err := hostrepo.NewSeed(ctx, h, r.Tree, r.Base)
		if err != nil {
			return written, err
		}
		worktree, private := c.worktree(r), c.ownPath("git", i)
		if err := errors.Join(os.MkdirAll(private, 0o777), os.MkdirAll(c.TreeOf(r), 0o777)); err != nil {
			return written, err
		}
		link := func(branch string) error { return worktree.Link(ctx, h, branch, r.Base, seed.Sparse) }
		if err := c.linkBranch(ctx, h, r, link); err != nil {
			return written, err
		}
		// Writing the files takes longest and does not depend on seedWorktree, so the two run at once.
		seeded := make(chan struct{})
		written = inBackground(func() error {
			if err := worktree.CheckOut(ctx, h, r.Base, private); err != nil || !h.IsPartial() {
				return err
			}
			<-seeded
			return c.seedPool(ctx, h, i, seed) // the checkout may have fetched files
		})
		err = c.seedWorktree(ctx, h, i, seed)
		close(seeded)
		if err != nil {
			return written, err
		}
	}
	if len(o.Hide)+len(o.Private)+len(o.Mounts) > 0 {
		err = written()
	}
	return written, err
}

// linkBranch calls link with the branch to check out. Checking that the branch is free and checking it out are one step.
func (c *Host) linkBranch(ctx context.Context, h *git.Host, r Repo, link func(branch string) error) error {
	defer hostrepo.Lock(r.CommonDir)()
	branch := c.worktreeBranch(r)
	if branch != "" && !c.OwnBranch {
		if err := hostrepo.CheckFree(ctx, h, branch, c.Tree); err != nil {
			return err
		}
	}
	if err := link(branch); err != nil {
		return err
	}
	return c.worktree(r).UseHooksOf(ctx, h, r.Tree)
}

// seedWorktree makes the branch, the pool and the git directory that the sandbox sees for its i-th repository.
func (c *Host) seedWorktree(ctx context.Context, h *git.Host, i int, seed *hostrepo.Seed) error {
	r := c.Repos[i]
	if err := seed.AddRefs(ctx, h, r.Base, c.branchOf(r), c.Target); err != nil {
		return err
	}
	if err := c.seedPool(ctx, h, i, seed); err != nil {
		return err
	}
	updates := []git.Update{git.Set(c.pins().Synced(i), r.Base)}
	if !r.Submodule && c.OwnBranch {
		updates = append(updates, git.Move(git.Heads+c.Branch, "", r.Base))
	}
	if err := h.UpdateRefs(ctx, "create "+c.Name, updates...); err != nil {
		return err
	}
	return errors.Join(seed.Write(c.ownPath("git", i), r.Stores), os.WriteFile(c.ownPath("gitfile", i), hostrepo.Pointer(r.GitDir), 0o644))
}

// unlink takes the i-th worktree off its repository. With backUp, relink can bring back what the user did there.
func (c *Host) unlink(ctx context.Context, i int, backUp bool) error {
	r := c.Repos[i]
	if backUp && fileset.Exists(filepath.Join(r.entry(), "HEAD")) {
		h, err := c.open(ctx, r.CommonDir)
		if err != nil {
			return err
		}
		needs, err := c.worktree(r).BackUp(ctx, h, c.ownPath("entry", i), c.worktreeBranch(r))
		if err != nil {
			return err
		}
		if err := c.pins().Keep(ctx, h, needs...); err != nil {
			return err
		}
	}
	if err := c.worktree(r).Unlink(); err != nil {
		return err
	}
	return c.worktree(r).ForgetHooks(ctx, func() (*git.Host, error) { return c.open(ctx, r.CommonDir) })
}

// relink makes the i-th repository's directory a worktree again.
func (c *Host) relink(ctx context.Context, i int) error {
	r := c.Repos[i]
	h, err := c.open(ctx, r.CommonDir)
	if err != nil {
		return err
	}
	head, err := h.Commit(ctx, c.pins().Synced(i))
	if err != nil {
		return err
	}
	// A repository that has never known the sandbox starts at its origin, and Sync brings the rest with its usual checks.
	if head == "" {
		head = cmp.Or(r.Origin, r.Base)
		if err := c.giveHost(ctx, h, i, head); err != nil {
			return err
		}
		if err := setRef(ctx, h.Repo, c.pins().Synced(i), head); err != nil {
			return err
		}
	}
	err = c.worktree(r).Unlink()
	switch {
	case err != nil || r.Submodule:
	case c.isReleased():
		head, err = c.claimReleasedBranch(ctx, h)
	default:
		err = c.claimBranch(ctx, h, head)
	}
	if err != nil {
		return err
	}
	// The sparse patterns are those of the user's tree, since the sandbox's own are not to be trusted.
	seed := &hostrepo.Seed{}
	if project.At(r.Tree).CommonDir == h.Dir {
		if seed, err = hostrepo.NewSeed(ctx, h, r.Tree, head); err != nil {
			return err
		}
	}
	if err := c.linkBranch(ctx, h, r, func(branch string) error {
		return c.worktree(r).Restore(ctx, h, c.ownPath("entry", i), branch, head, seed.Sparse)
	}); err != nil {
		return err
	}
	return os.RemoveAll(c.ownPath("entry", i))
}

// makeEmptyWorktree makes the directories of a worktree whose files will come from a checkpoint.
// private are paths in it that are to have volumes, which the layout gives only to what it finds.
func (c *Host) makeEmptyWorktree(private []string) error {
	if err := c.Worktrees.Prepare(c.HostPath, c.ID); err != nil {
		return err
	}
	if err := os.MkdirAll(c.HostPath, 0o777); err != nil {
		return err
	}
	root, err := os.OpenRoot(c.HostPath)
	if err != nil {
		return err
	}
	defer root.Close()
	for _, name := range private {
		err = errors.Join(err, root.MkdirAll(name, 0o777))
	}
	for i, r := range c.Repos {
		err = errors.Join(err, os.MkdirAll(c.ownPath("git", i), 0o777), c.worktree(r).WritePointer(),
			os.WriteFile(c.ownPath("gitfile", i), hostrepo.Pointer(r.GitDir), 0o644))
	}
	return err
}

// refillMarker is a file in a sandbox's own directory, from when its worktree is made anew until that has its files.
func refillMarker(dir string) string { return filepath.Join(dir, "regrowing") }

// AwaitsRefill reports whether the worktree of the sandbox with that directory has been made anew, and has not got its files.
func AwaitsRefill(dir string) bool { return fileset.Exists(refillMarker(dir)) }

// recreateDir makes the directory of a worktree that has been deleted outside berth.
func (c *Host) recreateDir() error {
	if !c.HasWorktree() || fileset.Exists(c.HostPath) {
		return nil
	}
	if err := errors.Join(os.WriteFile(refillMarker(c.Dir), nil, 0o600), c.Worktrees.Prepare(c.HostPath, c.ID)); err != nil {
		return err
	}
	return os.Mkdir(c.HostPath, 0o777)
}

// RecreateWorktree does the host's part of bringing back a worktree that has been deleted outside berth. Refill does the rest.
func (c *Host) RecreateWorktree(ctx context.Context) error {
	err := c.recreateDir()
	for i, r := range c.Repos {
		switch {
		case err != nil || !AwaitsRefill(c.Dir):
		case fileset.Exists(r.entry()):
			err = c.worktree(r).WritePointer()
		default:
			err = c.relink(ctx, i)
		}
	}
	return err
}

// Refill writes such a worktree's files from the sandbox's own index, which has what was staged too.
// It leaves those that the user has put back meanwhile.
func (c *Live) Refill(ctx context.Context) error {
	if !AwaitsRefill(c.Dir) {
		return nil
	}
	for _, r := range c.Repos {
		missing, err := c.inside(r).Output(ctx, "diff-files", "-0", "-z", "--name-only", "--diff-filter=D")
		if err == nil {
			err = c.inside(r).WithInput(missing).Run(ctx, "checkout-index", "--index", "-z", "--stdin")
		}
		if err != nil {
			return err
		}
	}
	c.warn("%s was deleted outside berth, so it has only what was committed or staged; `berth history %s` lists what can be had back",
		c.HostPath, c.Name)
	return os.Remove(refillMarker(c.Dir))
}
