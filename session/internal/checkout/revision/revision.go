// Package revision works out what landing the work in one repository of a sandbox would do to the target as it is now.
// Status, diff, overlaps, merge, apply, push and discard all take that one value, so they cannot disagree.
//
// The sandbox only supplies objects, which are checked. The comparison and the merge are the host's, in an overlay of the
// user's repository. Only a repository that has nowhere to land is compared inside.
package revision

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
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

// Outcome is a tree that the target would get.
type Outcome struct {
	// Tree has markers in the files that conflict.
	Tree        string
	Conflicts   []string
	Differences []git.Difference

	listing *listing
	// flaws is nil until it has been asked for.
	flaws *Flaws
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
			if err := overlay.Receive(ctx, repo, state.Parents, known); err != nil {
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

func (r *Revision) findOutcomes(ctx context.Context) (err error) {
	r.From = cmp.Or(r.Target, r.Fork)
	if r.base, err = r.chooseBase(ctx); err != nil {
		return err
	}
	if r.Whole, err = r.outcomeOf(ctx, r.Work, r.base); err != nil {
		return err
	}
	// The commits alone mean nothing in the middle of a merge, since they lack the other side.
	if r.Work == r.Head || len(r.State.Parents) > 1 {
		r.Committed = r.Whole
		return nil
	}
	// What was applied from an uncommitted file says nothing about that file's commits.
	base := maps.Clone(r.base)
	for _, name := range r.Dirty.Paths() {
		if held, ok := r.held[name]; ok {
			base[name] = held
		} else {
			delete(base, name)
		}
	}
	r.Committed, err = r.outcomeOf(ctx, cmp.Or(r.Head, r.From), base)
	return err
}

// chooseBase adds to the versions that the target has from commits those that it has from an apply, if the sandbox's file
// still has some of that change. A sandbox that has started afresh does not undo what the user has committed.
func (r *Revision) chooseBase(ctx context.Context) (git.Files, error) {
	if len(r.applied) == 0 {
		return r.held, nil
	}
	paths := r.applied.Paths()
	files, err := r.Git.FilesAt(ctx, r.Work, paths)
	if err != nil {
		return nil, err
	}
	before, base := maps.Clone(r.forked), maps.Clone(r.held)
	maps.Copy(before, r.held)
	without, err := r.Overlay.MergeFiles(ctx, paths, r.applied, files, before)
	for _, name := range paths {
		if entry, clean := without[name]; !clean || entry != files[name] {
			base[name] = r.applied[name]
		}
	}
	return base, err
}

func (r *Revision) outcomeOf(ctx context.Context, work string, base git.Files) (o *Outcome, err error) {
	o = &Outcome{Tree: work}
	switch {
	case !r.Diverged() && work == r.Head && !r.Unrelated:
		o.Differences = r.own
		return o, nil
	case !r.Diverged():
	case work == r.Fork:
		o.Tree = r.Target
	default:
		if o.Tree, o.Conflicts, err = r.merge(ctx, *r.Overlay, work, base); err != nil {
			return nil, err
		}
	}
	o.Differences, err = r.Git.Differences(ctx, r.From, o.Tree)
	return o, err
}

// merge returns the target's tree with the work that leads up to a commit.
func (h *History) merge(ctx context.Context, overlay git.Overlay, work string, base git.Files) (string, []string, error) {
	if len(base) == 0 {
		return overlay.MergeCommits(ctx, h.Target, work)
	}
	tree, err := overlay.EditTree(ctx, h.Fork, base)
	if err != nil {
		return "", nil, err
	}
	return overlay.MergeTrees(ctx, tree, h.Target, work)
}

// BaseAt returns the versions that the sandbox's work on some files starts from.
func (r *Revision) BaseAt(ctx context.Context, paths []string) (git.Files, error) {
	files, err := r.Git.FilesAt(ctx, r.Fork, paths)
	for _, name := range paths {
		if entry, held := r.base[name]; held {
			files[name] = entry
		}
	}
	return files, err
}

// Bases is BaseAt for every path that the whole outcome changes, or that conflicts.
func (r *Revision) Bases(ctx context.Context) (bases git.Files, err error) {
	if r.bases != nil {
		return r.bases, nil
	}
	bases, _ = git.Sides(r.Whole.Differences)
	if r.Diverged() {
		if bases, err = r.BaseAt(ctx, slices.Concat(bases.Paths(), r.Whole.Conflicts)); err != nil {
			return nil, err
		}
	}
	r.bases = bases
	return bases, nil
}

// Uncommitted lists the paths at which the commits alone would land something else than the whole.
func (r *Revision) Uncommitted() []string {
	if r.Whole == r.Committed {
		return nil
	}
	_, whole := git.Sides(r.Whole.Differences)
	_, committed := git.Sides(r.Committed.Differences)
	differ := map[string]bool{}
	for _, files := range []git.Files{whole, committed} {
		for name := range files {
			a, inWhole := whole[name]
			b, inCommitted := committed[name]
			differ[name] = a != b || inWhole != inCommitted
		}
	}
	// The markers in a file that conflicts name the commits that were merged, and so differ anyway.
	dirty := toSet(r.Dirty.Paths())
	for _, name := range slices.Concat(r.Whole.Conflicts, r.Committed.Conflicts) {
		differ[name] = dirty[name]
	}
	maps.DeleteFunc(differ, func(_ string, differs bool) bool { return !differs })
	return slices.Sorted(maps.Keys(differ))
}

func toSet(names []string) map[string]bool {
	set := make(map[string]bool, len(names))
	for _, name := range names {
		set[name] = true
	}
	return set
}

// Digest differs whenever the changes or the commits do. It stays if the target moves on in other files.
func (r *Revision) Digest() []byte {
	hash := sha256.New()
	conflicts := toSet(r.Whole.Conflicts)
	for _, d := range r.Whole.Differences {
		if stamp, unread := r.Dirty.Unread[d.Path]; unread {
			fmt.Fprintf(hash, "%q %v %d\n", d.Path, d.Old, stamp)
		} else if !conflicts[d.Path] {
			fmt.Fprintf(hash, "%q %v %v\n", d.Path, d.Old, d.New)
		}
	}
	if len(conflicts) > 0 {
		fmt.Fprintf(hash, "%q %s\n", r.Whole.Conflicts, r.Work)
	}
	for _, commit := range r.Commits {
		fmt.Fprintln(hash, commit.SHA)
	}
	fmt.Fprintf(hash, "%s %q", r.State.Operation, r.Uncommitted())
	return hash.Sum(nil)
}

// HoldsWork reports whether target has the work up to tip, by merge, squash, rebase or cherry-pick. It is false if git fails.
// dir is for scratch files.
func HoldsWork(ctx context.Context, h *git.Host, dir, target, tip string) bool {
	if merged, err := h.IsAncestor(ctx, tip, target); merged || err != nil {
		return merged
	}
	overlay, err := h.Overlay(dir, "")
	if err != nil {
		return false
	}
	defer os.RemoveAll(dir)
	history, err := readHistory(ctx, overlay.Repo, overlay, target, []string{tip}, "")
	// Commits that add up to no change cannot be found in the target by their content.
	if err != nil || len(history.own) == 0 || !history.Diverged() {
		return false
	}
	tree, conflicts, err := history.merge(ctx, overlay, tip, history.held)
	if err != nil || len(conflicts) > 0 {
		return false
	}
	differences, err := overlay.Differences(ctx, target, tree)
	return err == nil && len(differences) == 0
}
