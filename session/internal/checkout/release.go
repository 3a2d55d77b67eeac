package checkout

import "context"

// ReleaseBranch lets the user check the sandbox's branch out anywhere, and has the sandbox follow it.
// It can be repeated, and does nothing for a checkout without a branch of its own.
func (c *Live) ReleaseBranch(context.Context) error { return nil }

// HasChanged is false only if the sandbox has made no commit, branch, tag or stash, has landed
// nothing and has no uncommitted file. What cannot be shown counts as a change.
func (c *Live) HasChanged(context.Context) (bool, error) { return true, nil }
