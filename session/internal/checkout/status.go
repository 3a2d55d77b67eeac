package checkout

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"unicode/utf8"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/checkout/revision"
	"github.com/berth/berth/session/internal/git"
)

const (
	maxChanges = 50_000
	// MaxDiff bounds a patch that is sent as a result.
	MaxDiff = 16 << 20
)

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
	result.Commits, result.Notes = commitsOf(r.parts), r.notes()
	result.Truncated = len(result.Changes) > maxChanges || len(result.Commits) > review.MaxCommits
	result.Changes = result.Changes[:min(len(result.Changes), maxChanges)]
	result.Commits = result.Commits[:min(len(result.Commits), review.MaxCommits)]
	result.Alerts, err = r.Alerts(ctx)
	return result, err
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

func (r *Review) notes() (notes []string) {
	if len(r.parts) == 0 {
		return []string{"there is no git repository in " + r.live.Name}
	}
	total := 0
	for _, p := range r.parts {
		total += len(p.Whole.Differences)
		if len(p.Dirty.Worktrees) > 0 {
			notes = append(notes, "these are git worktrees, whose files do not land: "+fileset.Summary(p.allShown(p.Dirty.Worktrees)))
		}
		if p.State.Stashed {
			notes = append(notes, fmt.Sprintf("uncommitted files%s are stashed until the %s ends", p.where(), p.State.Operation))
		}
	}
	if total > maxTouched {
		notes = append(notes, fmt.Sprintf("overlaps are not counted beyond %d files", maxTouched))
	}
	return notes
}

// HasUncommitted reports whether any of the work is in no commit.
func (r *Review) HasUncommitted() bool {
	return slices.ContainsFunc(r.parts, func(p *part) bool { return len(p.Uncommitted()) > 0 })
}

// View is some trees to compare, for a patch or a list of changes.
type View struct {
	parts []comparison
	// Revision is the one that it shows, if any.
	Revision string
}

type comparison struct {
	found
	revision.Comparison
}

// View returns the revision at paths, or else everywhere. A path must name something that is there or has changed.
func (r *Review) View(ctx context.Context, paths []string) (View, error) {
	view := View{Revision: r.ID}
	for _, p := range r.parts {
		if chosen, wanted := p.choose(paths); wanted {
			view.parts = append(view.parts, comparison{p.found, p.Comparison(chosen)})
			if len(p.Whole.Conflicts) > 0 {
				r.live.warn("these conflict with %s, and are shown with markers: %s", r.target, fileset.Summary(p.allShown(p.Whole.Conflicts)))
			}
		}
	}
	return view, r.checkExist(ctx, r.unchanged(paths))
}

// unchanged returns those of paths at which there is no work.
func (r *Review) unchanged(paths []string) []string {
	return slices.DeleteFunc(slices.Clone(paths), func(name string) bool {
		return slices.ContainsFunc(r.parts, func(p *part) bool { return len(p.changedAt([]string{name})) > 0 })
	})
}

// changedAt lists the files with work that paths choose. Those are as the user sees them.
func (p *part) changedAt(paths []string) []string {
	chosen, wanted := p.choose(paths)
	if !wanted {
		return nil
	}
	files, _ := git.Sides(p.Whole.Differences)
	names := slices.Concat(files.Paths(), p.Whole.Conflicts, p.Uncommitted())
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return !revision.Selects(chosen, name) })
}

func (r *Review) checkExist(ctx context.Context, paths []string) error {
	c := r.live
	missing := slices.DeleteFunc(paths, func(name string) bool {
		if name != "" && !path.IsAbs(name) && (fs.ValidPath(path.Clean(name)) || !c.ComesFromProject()) {
			name = path.Join(c.Workspace, name)
		}
		_, err := c.Guest.Stat(ctx, name)
		return err == nil && c.holderOf(r.all(), name+"/") >= 0 || name == c.Workspace
	})
	if len(missing) > 0 {
		return fileset.Errorf(protocol.KindNotFound, missing, "%s has no file and no change at %s", c.Name)
	}
	return nil
}

func (r *Review) all() (all []found) {
	for _, p := range r.parts {
		all = append(all, p.found)
	}
	return all
}

// Patch writes the view as a patch.
func (v View) Patch(ctx context.Context, out io.Writer) error {
	for _, p := range v.parts {
		p.Prefix = p.Path
		if err := p.Patch(ctx, out); err != nil {
			return err
		}
	}
	return nil
}

// Changes lists the view's files, with their line counts.
func (v View) Changes(ctx context.Context) ([]protocol.FileChange, error) {
	all := []protocol.FileChange{}
	for _, p := range v.parts {
		changes, err := p.Changes(ctx)
		if err != nil {
			return nil, err
		}
		all = append(all, p.shownChanges(changes)...)
	}
	return all, nil
}

// ViewOf compares two trees of the workspace that a repository on the host has.
func ViewOf(repo git.Repo, from, to string) View {
	return View{parts: []comparison{{found{Repo: Repo{Path: "."}}, revision.Comparison{Git: repo, From: from, To: to}}}}
}

// Exported is the project's files as a sandbox would land them, for another sandbox to be compared with.
type Exported struct {
	commonDir, objects, commit string
	unread                     map[string]uint64
}

// result is what an attempt is compared by. Markers would only hide what the sandbox has done.
func (p *part) result() string {
	if len(p.Whole.Conflicts) > 0 {
		return p.Work
	}
	return p.Whole.Tree
}

// Export copies them to an empty directory on the host.
func (r *Review) Export(ctx context.Context, dir string) (Exported, error) {
	if r.main == nil || r.main.Overlay == nil {
		return Exported{}, r.noTarget
	}
	commit, err := r.main.Git.Scaffold(ctx, r.main.result()+"^{tree}", r.tip)
	if err != nil {
		return Exported{}, err
	}
	copied, err := r.main.host.Overlay(dir, "")
	if err != nil {
		return Exported{}, err
	}
	return Exported{r.main.host.Dir, dir, commit, r.main.Dirty.Unread}, copied.Keep(ctx, *r.main.Overlay, []string{commit}, r.tip)
}

// Against returns what leads from another sandbox's result to this one's.
func (r *Review) Against(ctx context.Context, other Exported, paths []string) (View, error) {
	if r.main == nil || r.main.Overlay == nil {
		return View{}, r.noTarget
	}
	if other.commonDir != r.main.host.Dir {
		return View{}, protocol.Errorf(protocol.KindInvalidParams, "the two sandboxes belong to different projects")
	}
	from, err := r.main.host.Overlay(other.objects, "")
	if err != nil {
		return View{}, err
	}
	if err := r.main.Overlay.Keep(ctx, from, []string{other.commit}, r.tip); err != nil {
		return View{}, err
	}
	chosen, wanted := r.main.choose(paths)
	c := r.main.Comparison(chosen)
	c.From, c.To = other.commit, r.main.result()
	if len(c.Unread)+len(other.unread) > 0 {
		r.live.warn("some uncommitted files are too large to compare")
	}
	view := View{parts: []comparison{{r.main.found, c}}}
	if changes, err := view.Changes(ctx); err != nil || wanted && len(changes) > 0 {
		return view, err
	}
	return View{}, r.checkExist(ctx, slices.Clone(paths))
}

// PatchResult returns a patch that has been written.
func PatchResult(patch *stream.Capped) protocol.DiffResult {
	result := protocol.DiffResult{Diff: patch.String(), Truncated: patch.Cut}
	if !utf8.ValidString(result.Diff) {
		result.Raw = []byte(result.Diff)
	}
	return result
}

// ReadBase reads part of a file as it was before the sandbox's work, and as git would check it out. file is absolute.
func (r *Review) ReadBase(ctx context.Context, file string, offset, length int64) (result protocol.ReadResult, err error) {
	var p *part
	var name string
	var base git.Files
	if i := r.live.holderOf(r.all(), file); i >= 0 {
		p = r.parts[i]
		name = file[len(r.live.TreeOf(p.Repo))+1:]
		if base, err = p.BaseAt(ctx, []string{name}); err != nil {
			return result, err
		}
	}
	if !base[name].Exists() || base[name].IsGitlink() {
		return result, protocol.Errorf(protocol.KindNotFound, "there was no file %s at the base", file)
	}
	repo := p.Git
	if p.Overlay != nil {
		repo = p.Overlay.Merger
	}
	hash, part := sha256.New(), &excerpt{skip: offset, room: length, data: []byte{}}
	err = repo.Stream(ctx, io.MultiWriter(hash, part), "cat-file", "--filters", "--path="+name, base[name].ID)
	result = protocol.ReadResult{Data: part.data, EOF: !part.more}
	if offset == 0 {
		result.Hash = hex.EncodeToString(hash.Sum(nil))
	}
	return result, err
}

// excerpt keeps one range of what is written to it.
type excerpt struct {
	skip, room int64
	data       []byte
	more       bool
}

func (e *excerpt) Write(p []byte) (int, error) {
	skipped := min(e.skip, int64(len(p)))
	kept := min(e.room, int64(len(p))-skipped)
	e.data, e.more = append(e.data, p[skipped:skipped+kept]...), e.more || skipped+kept < int64(len(p))
	e.skip, e.room = e.skip-skipped, e.room-kept
	return len(p), nil
}
