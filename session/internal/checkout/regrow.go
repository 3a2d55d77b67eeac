package checkout

import (
	"context"
	"errors"
	"os"
	"path/filepath"
)

// refillMarker is a file that is there from when a worktree's directory is made anew until it has its files.
func (c *Host) refillMarker() string { return filepath.Join(c.Dir, "regrowing") }

// AwaitsRefill reports whether the worktree of the sandbox with that directory has been made anew, and has not got its files.
func AwaitsRefill(dir string) bool { return exists((&Host{Dir: dir}).refillMarker()) }

// recreateDir makes the directory of a worktree that has been deleted outside berth, and reports whether it is still empty.
func (c *Host) recreateDir() (bool, error) {
	if !c.HasWorktree() || exists(c.HostPath) {
		return exists(c.refillMarker()), nil
	}
	return true, errors.Join(os.WriteFile(c.refillMarker(), nil, 0o600), os.MkdirAll(c.Worktrees, 0o700), os.Mkdir(c.HostPath, 0o777))
}

// RecreateWorktree does the host's part of bringing back a worktree that has been deleted outside berth. Refill does the rest.
func (c *Host) RecreateWorktree(ctx context.Context) error {
	empty, err := c.recreateDir()
	for i, r := range c.Repos {
		switch {
		case err != nil || !empty:
		case exists(r.GitDir):
			err = c.writePointer(r)
		default:
			err = c.relink(ctx, i, r)
		}
	}
	return err
}

// Refill writes such a worktree's files from the sandbox's own index, which has what was staged too.
// It leaves those that the user has put back meanwhile.
func (c *Live) Refill(ctx context.Context) error {
	if !exists(c.refillMarker()) {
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
	c.warn("%s was deleted outside berth, so it has only what was committed or staged", c.HostPath)
	return os.Remove(c.refillMarker())
}
