package checkout

import (
	"context"
	"io"
	"slices"
	"unicode/utf8"

	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/revision"
	"github.com/berth/berth/session/internal/git"
)

// MaxDiff bounds a patch that is sent as a result.
const MaxDiff = 16 << 20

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
	paths, unchanged, err := matchPaths(paths, r.parts, (*part).changedNames)
	if err != nil {
		return View{}, err
	}
	r.warnOfWhatIsLeftOut()
	view := View{Revision: r.ID}
	for _, p := range r.parts {
		if chosen, wanted := p.choose(paths); wanted {
			view.parts = append(view.parts, comparison{p.found, p.Comparison(chosen)})
			if len(p.Whole.Conflicts) > 0 {
				r.live.warn("these conflict with %s, and are shown with markers: %s", r.target, fileset.Summary(p.allShown(p.Whole.Conflicts)))
			}
		}
	}
	return view, r.checkExist(ctx, unchanged)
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
