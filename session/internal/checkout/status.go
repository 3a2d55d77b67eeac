package checkout

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/checkout/revision"
)

const maxChanges = 50_000

// Status lists the revision, with all that needs the user's attention.
func (r *Review) Status(ctx context.Context) (result protocol.ChangesResult, err error) {
	result.Revision = r.ID
	if r.noTarget == nil {
		result.Target = r.target
	}
	if result.Changes, err = r.changes(ctx, whole, r.parts); err != nil {
		return result, err
	}
	if result.Operation, err = r.Operation(ctx); err != nil {
		return result, err
	}
	problems, err := r.problems(ctx, scope{side: whole, commits: true, conflicts: true})
	if err != nil {
		return result, err
	}
	for _, problem := range problems {
		result.Problems = append(result.Problems, *problem)
	}
	result.Commits, result.Notes = commitsOf(r.parts), r.notes(ctx)
	result.Truncated = len(result.Changes) > maxChanges || len(result.Commits) > review.MaxCommits
	result.Changes = result.Changes[:min(len(result.Changes), maxChanges)]
	result.Commits = result.Commits[:min(len(result.Commits), review.MaxCommits)]
	result.Alerts, err = r.Alerts(ctx)
	return result, err
}

// Files lists those that landing all the work would change.
func (r *Review) Files(ctx context.Context) ([]protocol.FileChange, error) {
	return r.changes(ctx, whole, r.parts)
}

// side picks one of a revision's two outcomes.
type side func(*part) *revision.Outcome

func whole(p *part) *revision.Outcome     { return p.Whole }
func committed(p *part) *revision.Outcome { return p.Committed }

func (r *Review) changes(ctx context.Context, of side, parts []*part) ([]protocol.FileChange, error) {
	all := []protocol.FileChange{}
	for _, p := range parts {
		changes, err := p.Changes(ctx, of(p))
		if err != nil {
			return nil, err
		}
		all = append(all, p.shownChanges(changes)...)
	}
	slices.SortStableFunc(all, func(a, b protocol.FileChange) int { return cmp.Compare(a.Path, b.Path) })
	return all, nil
}

func (f found) shownChanges(changes []protocol.FileChange) []protocol.FileChange {
	for i := range changes {
		changes[i].Path = f.shown(changes[i].Path)
		if changes[i].From != "" {
			changes[i].From = f.shown(changes[i].From)
		}
	}
	return changes
}

func commitsOf(parts []*part) []protocol.Commit {
	all := []protocol.Commit{}
	for _, p := range parts {
		all = append(all, p.labelled(slices.Clone(p.Commits))...)
	}
	return all
}

func (r *Review) notes(ctx context.Context) []string {
	if len(r.parts) == 0 {
		return []string{"there is no git repository in " + r.live.Name}
	}
	notes, total := r.leftOut(), 0
	for _, p := range r.parts {
		total += len(p.Whole.Differences)
	}
	if total > maxTouched {
		notes = append(notes, fmt.Sprintf("overlaps are not counted beyond %d files", maxTouched))
	}
	if note := r.stillGiven(ctx); note != "" {
		notes = append(notes, note)
	}
	return notes
}

// leftOut describes the files in the sandbox that are not part of the revision, though one would expect them to be.
func (r *Review) leftOut() (notes []string) {
	for _, p := range r.parts {
		if len(p.Dirty.Worktrees) > 0 {
			notes = append(notes, "these are git worktrees, whose files do not land: "+fileset.Summary(p.allShown(p.Dirty.Worktrees)))
		}
		if p.State.Stashed {
			notes = append(notes, fmt.Sprintf("uncommitted files%s are stashed until the %s ends", p.where(), p.State.Operation))
		}
	}
	return notes
}

func (r *Review) warnOfWhatIsLeftOut() {
	for _, note := range r.leftOut() {
		r.live.Caller.Warn(note)
	}
}

// HasUncommitted reports whether any of the work is in no commit.
func (r *Review) HasUncommitted() bool {
	return slices.ContainsFunc(r.parts, func(p *part) bool { return len(p.Uncommitted()) > 0 })
}
