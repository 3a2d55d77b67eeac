// Package revision works out what landing the work in one repository of a sandbox would do to the target as it is now.
// Status, diff, overlaps, merge, apply, push and discard all take that one value, so they cannot disagree.
//
// The sandbox only supplies objects, which are checked. The comparison and the merge are the host's, in an overlay of the
// user's repository. Only a repository that has nowhere to land is compared inside.
package revision

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
)

// Source says whose revision is wanted.
type Source struct {
	Tree review.Tree
	// Host is the repository that the work lands in, or nil. UserTree is its work tree.
	Host     *git.Host
	UserTree string
	// Target is the commit that the work lands on. Without one, all of it is new.
	Target string
	// Dir is a directory on the host for this repository's objects. Borrowed are others that hold some of its history.
	Dir      string
	Borrowed []string
	// Known are commits that both sides may have.
	Known []string
	// Applied is the record of earlier applies, or "".
	Applied string
	// Complete has every file read, however large. That is needed for uncommitted files to land.
	Complete bool
	// Fresh has the files read and merged again, even if no stamp has changed.
	Fresh bool
	// TreeHasTarget says that UserTree has the target checked out, and so has its attributes. Rules differs when those or the config may.
	TreeHasTarget bool
	Rules         string
	// Behind are the submodules whose checkout has not followed their pointer, which is no work.
	Behind []string
}

// Revision is the work in one repository, against its target. Its paths are relative to the work tree.
// It can be used until the next one of that repository is computed.
type Revision struct {
	*History
	State review.State
	Dirty review.Dirty
	// Whole is the outcome of all the work, and Committed that of the commits alone.
	Whole, Committed *Outcome
	// From is the tree that both would change. Work is a commit of the sandbox's files.
	From, Work string
	// Git can read all of these. Overlay is the same, unless the revision was computed inside.
	Git     git.Repo
	Overlay *git.Overlay

	tree          review.Tree
	treeHasTarget bool
	// base has the versions that the sandbox's files are measured from, where they are not those of Fork.
	base git.Files
	// complete says that no file has a stand-in.
	complete bool
	// These are nil until they have been asked for.
	unsolved []string
	bases    git.Files
}

// Cache holds the last revision of one repository. While its inputs stay the same, the next costs only a git status.
type Cache struct {
	historyKey, key string
	history         *History
	pointers        []string
	revision        *Revision
}

// maxTries bounds the attempts at a revision. A file may go while it is read, and the user's git may drop an object that was borrowed.
const maxTries = 3

// Compute returns the revision. state is that of the work tree, as it has just been read.
func (c *Cache) Compute(ctx context.Context, s Source, state review.State) (r *Revision, err error) {
	for try := 1; ; try++ {
		r, err = c.compute(ctx, s, state)
		if err == nil {
			return r, nil
		}
		*c = Cache{}
		if try == maxTries || !errors.As(err, new(*git.Failure)) {
			return nil, err
		}
		if err := os.RemoveAll(s.Dir); err != nil {
			return nil, err
		}
		if state, err = s.Tree.State(ctx); err != nil {
			return nil, err
		}
	}
}

func (c *Cache) compute(ctx context.Context, s Source, state review.State) (*Revision, error) {
	_, missing := os.Stat(s.Dir)
	key := fmt.Sprint(s.Target, state.Parents, s.Applied, s.Host == nil)
	if s.Host != nil {
		key += s.Host.Dir
	}
	if key != c.historyKey || s.Host != nil && missing != nil {
		if err := c.readHistory(ctx, s, state); err != nil {
			return nil, err
		}
		c.historyKey, c.key = key, ""
	}
	pointers, err := undeclared(ctx, s.Tree, slices.Concat(c.pointers, state.Gitlinks))
	if err != nil {
		return nil, err
	}
	dirty, err := s.Tree.Dirty(ctx, state, pointers, s.Behind)
	if err != nil {
		return nil, err
	}
	// A revision that was computed inside lasts only as long as the sandbox's temporary files.
	if !s.Fresh && dirty.Key+s.Rules == c.key && s.Host != nil && c.revision.complete == (s.Complete || len(dirty.Unread) == 0) {
		return c.revision, c.revision.rebind(s)
	}
	c.key = ""
	r := &Revision{History: c.history, State: state, Dirty: dirty, complete: s.Complete || len(dirty.Unread) == 0}
	if err := os.RemoveAll(s.workDir()); err != nil {
		return nil, err
	}
	if err := r.rebind(s); err != nil {
		return nil, err
	}
	if err := r.takeSnapshot(ctx); err != nil {
		return nil, err
	}
	if err := r.findOutcomes(ctx); err != nil {
		return nil, err
	}
	if dirty.Settled {
		c.key = dirty.Key + s.Rules
	}
	c.revision = r
	return r, nil
}

// The sandbox's commits are kept from one revision to the next, and its uncommitted files are not.
func (s Source) historyDir() string { return filepath.Join(s.Dir, "history") }
func (s Source) workDir() string    { return filepath.Join(s.Dir, "work") }

// rebind has the revision use the git and the guest of the present request.
func (r *Revision) rebind(s Source) error {
	r.tree, r.treeHasTarget = s.Tree, s.TreeHasTarget
	if s.Host == nil {
		r.Git = s.Tree.Git()
		return nil
	}
	overlay, err := s.Host.Overlay(s.workDir(), s.UserTree, append([]string{s.historyDir()}, s.Borrowed...)...)
	r.Overlay, r.Git = &overlay, overlay.Repo
	return err
}

func (c *Cache) readHistory(ctx context.Context, s Source, state review.State) (err error) {
	repo, target := s.Tree.Git(), s.Target
	var overlay git.Overlay
	if s.Host == nil {
		// Nothing is merged inside, so the work is measured from where it left the target.
		fork, err := findFork(ctx, repo, target, state.Parents)
		if err != nil {
			return err
		}
		target = cmp.Or(fork, target)
	} else {
		if overlay, err = s.Host.Overlay(s.historyDir(), "", s.Borrowed...); err != nil {
			return err
		}
		known := append(slices.Clone(s.Known), target)
		if c.history != nil {
			known = append(known, c.history.Head)
		}
		known = slices.DeleteFunc(known, func(id string) bool { return id == "" })
		if slices.ContainsFunc(state.Parents, func(id string) bool { return id != target }) {
			if err := overlay.ReceiveHistory(ctx, repo, state.Parents, known); err != nil {
				return fmt.Errorf("read the commits in %s: %w", s.Tree.Dir, err)
			}
		}
		repo = overlay.Repo
	}
	c.historyKey, c.pointers = "", nil
	if c.history, err = readHistory(ctx, repo, overlay, target, state.Parents, s.Applied); err != nil {
		return err
	}
	for _, d := range c.history.own {
		if d.AddsGitlink() {
			c.pointers = append(c.pointers, d.Path)
		}
	}
	return nil
}

// undeclared returns those of the pointers to repositories that .gitmodules does not name, and whose directories are there.
func undeclared(ctx context.Context, tree review.Tree, pointers []string) ([]string, error) {
	if len(pointers) == 0 {
		return nil, nil
	}
	// Git fails if there is no such file, or no such setting.
	settings, _ := tree.Git().Fields(ctx, "config", "-z", "--file", ".gitmodules", "--get-regexp", `^submodule\..*\.path$`)
	slices.Sort(pointers)
	return slices.DeleteFunc(slices.Compact(pointers), func(name string) bool {
		_, err := tree.Guest.Stat(ctx, tree.Dir+"/"+name)
		return err != nil || slices.ContainsFunc(settings, func(setting string) bool { return strings.HasSuffix(setting, "\n"+name) })
	}), ctx.Err()
}

func (r *Revision) takeSnapshot(ctx context.Context) error {
	r.Work = r.Head
	if len(r.State.Changed)+len(r.Dirty.Paths()) == 0 && len(r.State.Parents) == 1 {
		return nil
	}
	snapshot, err := r.tree.Snapshot(ctx, r.State, r.Dirty, r.complete)
	if err != nil {
		return err
	}
	r.Work = snapshot.Commit
	if r.Overlay == nil {
		r.Git = snapshot.Git
		return nil
	}
	defer r.tree.Drop(ctx)
	return r.Overlay.ReceiveScratch(ctx, snapshot.Git, r.Work, r.State.Parents)
}
