package checkout

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
)

// This file has what the checkout does for the copies of the user's untracked files for agents.

// UsersUntracked lists what git does not track in the user's tree of a repository, ignored or not. A directory without
// a tracked file is one entry, which ends in a slash.
func (c *Host) UsersUntracked(ctx context.Context, r Repo) ([]string, error) {
	h, err := c.open(ctx, r.CommonDir)
	if err != nil {
		return nil, err
	}
	tree, err := hostrepo.OpenTree(ctx, h, r.Tree, c.Sharing)
	if err != nil {
		return nil, err
	}
	return tree.Fields(ctx, "ls-files", "-z", "--others", "--directory", "--no-empty-directory")
}

// IgnoreUntracked is IgnorePaths for files that may not exist yet. It returns those that git would still show, since it tracks
// them or the project's own rules take them back in.
func (c *Live) IgnoreUntracked(ctx context.Context, names []string) (showing []string, err error) {
	showing = slices.Clone(names)
	for _, r := range c.Repos {
		var own []string
		for _, name := range names {
			if rest, within := strings.CutPrefix("/"+name, strings.TrimSuffix(path.Join("/", r.Path), "/")+"/"); within && !r.Submodule {
				own = append(own, rest)
			}
		}
		if len(own) == 0 {
			continue
		}
		if err := c.IgnorePaths(ctx, own); err != nil {
			return nil, err
		}
		input := "./" + strings.Join(own, "\x00./") + "\x00"
		ignored, err := c.inside(r).WithInput(input).Output(ctx, "check-ignore", "-z", "--stdin")
		// Git ends at a path beyond a link, and the rest count as showing.
		if _, isGits := errors.AsType[*git.Failure](err); err != nil && !isGits && !errors.Is(err, git.ErrNotInside) {
			return nil, err
		}
		for name := range strings.SplitSeq(ignored, "\x00") {
			showing = slices.DeleteFunc(showing, func(other string) bool { return other == path.Join(r.Path, name) })
		}
	}
	return showing, nil
}
