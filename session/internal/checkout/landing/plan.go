package landing

import (
	"context"
	"maps"
	"slices"

	"github.com/berth/berth/session/internal/git"
)

// Change is what is to land in a work tree.
type Change struct {
	Tree string
	// Overlay has its objects. Differences lead from the commit or tree Target to the outcome.
	Overlay     git.Overlay
	Target      string
	Differences []git.Difference
	// Applied is the record of earlier applies, and Given that of the uncommitted files which the sandbox started with.
	Applied, Given string
	// Replaces reports whether the change at a path takes the place of what was applied there, and so takes that back.
	Replaces func(path string) bool
	// Move is that of the branch which the tree has checked out. Without it nothing is staged or committed.
	Move Move
}

// plan is the three-way merge of a change with the user's files.
type plan struct {
	Change
	// Each of these has the same paths, except that applied and given have only those that a record knows.
	target, outcome, applied, given git.Files
}

// newPlan adds to the changed paths those at which something was applied that the sandbox has since taken back.
func newPlan(ctx context.Context, change Change) (*plan, error) {
	p := &plan{Change: change}
	p.target, p.outcome = git.Sides(change.Differences)
	before, after := readRecord(ctx, p.Overlay.Repo, p.Applied)
	undone := slices.DeleteFunc(after.Paths(), func(name string) bool { return p.target.Has(name) || !p.Replaces(name) })
	unchanged, err := p.Overlay.FilesAt(ctx, p.Target, undone)
	if err != nil {
		return nil, err
	}
	maps.Copy(p.target, unchanged)
	maps.Copy(p.outcome, unchanged)
	if p.applied, err = p.onTarget(ctx, before, after); err != nil {
		return nil, err
	}
	before, after = readRecord(ctx, p.Overlay.Repo, p.Given)
	p.given, err = p.onTarget(ctx, before, after)
	return p, err
}

// onTarget returns the target's files with a record's changes, as far as those still fit there.
func (p *plan) onTarget(ctx context.Context, before, after git.Files) (git.Files, error) {
	return p.Overlay.MergeFiles(ctx, among(p.target.Paths(), after), before, p.target, after)
}

// among returns those of paths that are among files.
func among(paths []string, files git.Files) []string {
	return slices.DeleteFunc(slices.Clone(paths), func(name string) bool { return !files.Has(name) })
}

// merge returns what each file should become, and leaves out those that conflict.
//
// What was applied before is taken off first, so that the file ends up with exactly the present change. What the user
// gave to the sandbox is their own: it stays, unless the sandbox has changed those same lines.
func (p *plan) merge(ctx context.Context, disk git.Files) (git.Files, error) {
	own := maps.Clone(p.target)
	maps.Copy(own, p.given)
	replaced := slices.DeleteFunc(p.applied.Paths(), func(name string) bool { return !p.Replaces(name) })
	withoutApplied, err := p.Overlay.MergeFiles(ctx, replaced, p.applied, disk, own)
	if err != nil {
		return nil, err
	}
	start := maps.Clone(disk)
	for _, name := range replaced {
		delete(start, name)
	}
	maps.Copy(start, withoutApplied)

	wanted := git.Files{}
	for _, attempt := range []struct{ base, ours git.Files }{{p.target, start}, {p.given, start}, {p.applied, disk}} {
		open := slices.DeleteFunc(among(attempt.base.Paths(), attempt.ours), wanted.Has)
		merged, err := p.Overlay.MergeFiles(ctx, open, attempt.base, attempt.ours, p.outcome)
		if err != nil {
			return nil, err
		}
		maps.Copy(wanted, merged)
	}
	for name, entry := range p.target {
		// The user has built on a change that the sandbox has taken back, so it stays.
		if !wanted.Has(name) && entry == p.outcome[name] {
			wanted[name] = disk[name]
		}
	}
	return wanted, nil
}

// blocksMove reports whether the user's own work at a path is in the way of a merge, as it would be for git.
// What berth has written or was given is not.
func (p *plan) blocksMove(name string, staged, onDisk git.Entry) bool {
	if p.Move.Branch == "" || p.target[name] == p.outcome[name] {
		return false
	}
	known := []git.Entry{p.target[name], p.outcome[name]}
	for _, record := range []git.Files{p.applied, p.given} {
		if entry, remembered := record[name]; remembered && entry != p.target[name] {
			known = append(known, entry, onDisk)
		}
	}
	return !slices.Contains(known, onDisk) || !slices.Contains(known, staged)
}
