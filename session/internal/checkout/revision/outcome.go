package revision

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/berth/berth/session/internal/git"
)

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
