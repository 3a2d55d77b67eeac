package checkout

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
)

// commitAll commits what is uncommitted, and goes on with the review of the result. That must be the work which was checked.
func (l *lander) commitAll(ctx context.Context, message string) error {
	c := l.live
	expected := map[string]git.Files{}
	// A submodule's commit comes before the one that points to it.
	var moved []*part
	for _, p := range slices.Backward(l.landingParts()) {
		dirty := p.Dirty
		for _, submodule := range moved {
			if l.parentOf(submodule.Path) == p {
				dirty.Names = append(slices.Clone(dirty.Names), l.nameIn(p, submodule))
			}
		}
		if len(p.Uncommitted()) == 0 && len(dirty.Names) == len(p.Dirty.Names) && p.State.Operation == "" {
			continue
		}
		differences, err := p.Git.Differences(ctx, cmp.Or(p.Head, p.Fork), p.Work)
		if err != nil {
			return err
		}
		expected[p.Path] = l.comparable(p, differences)
		if err := c.commitFiles(ctx, p, dirty, cmp.Or(message, c.messageFor(p))); err != nil {
			return err
		}
		moved = append(moved, p)
	}
	if len(moved) == 0 {
		return nil
	}
	before := l.Review
	if err := l.reviewAgain(ctx); err != nil {
		return err
	}
	for _, old := range before.landingParts() {
		i := slices.IndexFunc(l.parts, func(p *part) bool { return p.Path == old.Path })
		if i < 0 {
			return l.errChanged("meanwhile")
		}
		if err := l.checkCommit(ctx, before, old, l.parts[i], expected[old.Path]); err != nil {
			return err
		}
	}
	return l.checkNothingNew(before, whole)
}

// comparable returns the new files of differences, without those that a review cannot foresee.
func (r *Review) comparable(p *part, differences []git.Difference) git.Files {
	_, files := git.Sides(differences)
	maps.DeleteFunc(files, func(name string, _ git.Entry) bool { return p.Dirty.Unread[name] != 0 || r.isSubmodule(p.shown(name)) })
	return files
}

// checkCommit fails unless a repository has gained one commit with exactly the expected files or, if those are nil, none.
func (l *lander) checkCommit(ctx context.Context, before *Review, old, now *part, expected git.Files) error {
	parent := now.Head
	if expected != nil {
		parent, _ = now.Git.Commit(ctx, now.Head+"^") // a first commit has none
	}
	if parent != old.Head {
		return l.errChanged("by another commit")
	}
	if expected == nil {
		return nil
	}
	differences, err := now.Git.Differences(ctx, cmp.Or(old.Head, old.Fork), now.Head)
	if err != nil {
		return err
	}
	got, differ := before.comparable(old, differences), git.Files{}
	for _, files := range []git.Files{expected, got} {
		for name := range files {
			a, wanted := expected[name]
			if b, there := got[name]; a != b || wanted != there {
				differ[name] = a
			}
		}
	}
	if len(differ) > 0 {
		changed := l.errChanged("as it was committed, by a hook or an edit (" + fileset.Summary(old.allShown(differ.Paths())) + ")")
		changed.Paths = old.allShown(differ.Paths())
		return changed
	}
	return nil
}

// commitFiles commits in the sandbox, with its hooks. That also finishes a merge whose conflicts are solved.
func (c *Live) commitFiles(ctx context.Context, p *part, dirty review.Dirty, message string) error {
	tree := c.tree(p.Repo)
	if err := review.Stage(ctx, tree.Git(), dirty); err != nil {
		return err
	}
	err := tree.Porcelain().WithInput(message).Run(ctx, "commit", "--quiet", "--allow-empty", "--cleanup=whitespace", "--file=-")
	if git.Exited(err, 1) {
		return protocol.Errorf(protocol.KindFailed, "nothing was committed in %s, and nothing has landed: %v", c.Name, err).
			WithHint("your hooks run there, and one may have refused; mend what it says, or give a message that it accepts")
	}
	if err == nil && p.State.Operation == review.Stash {
		err = c.dropAutostash(ctx, tree)
	}
	return err
}
