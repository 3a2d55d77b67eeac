package revision

import (
	"context"
	"io"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
)

// Flaws are the files that make an outcome unfit to land.
type Flaws struct {
	// Markers have gained the lines that git writes around a conflict.
	Markers []string
	// Clear should have been encrypted by a filter, in the outcome or in one of the commits.
	Clear []string
	// Unfiltered have missed another filter of the user's config.
	Unfiltered []string
}

// Flaws checks the files of an outcome. filtered says that git in the sandbox runs all the user's filters, and running names
// those that it runs otherwise.
func (r *Revision) Flaws(ctx context.Context, o *Outcome, filtered bool, running []string) (*Flaws, error) {
	if o.flaws == nil {
		flaws := &Flaws{}
		changed := slices.DeleteFunc(slices.Clone(o.Differences), func(d git.Difference) bool { return !d.New.IsFile() })
		written, err := r.everWritten(ctx, changed)
		if err != nil {
			return nil, err
		}
		attributes, err := r.readAttributes(ctx, o, slices.Concat(written, o.Differences))
		if err != nil {
			return nil, err
		}
		if flaws.Markers, err = r.findMarkers(ctx, o, changed, attributes); err != nil {
			return nil, err
		}
		if err := r.findUnfiltered(ctx, flaws, written, attributes, filtered, running); err != nil {
			return nil, err
		}
		o.flaws = flaws
	}
	return o.flaws, nil
}

// everWritten adds to the changes those of each commit, since the history lands too.
func (r *Revision) everWritten(ctx context.Context, changed []git.Difference) ([]git.Difference, error) {
	written := slices.Clone(changed)
	if r.committedFiles == nil {
		files := []git.Difference{}
		if err := r.Git.EachChange(ctx, r.all, func(_ string, d git.Difference) { files = append(files, d) }); err != nil {
			return nil, err
		}
		r.committedFiles = files
	}
	return append(written, r.committedFiles...), nil
}

// attributes are those of a file that decide whether it is fit to land.
type attributes struct {
	filter     string
	markerSize int
	// ownMerge says that git does not merge it as text, and so writes no markers.
	ownMerge bool
}

func (a attributes) with(attribute, value string) attributes {
	size, _ := strconv.Atoi(value)
	switch {
	case value == "unspecified":
	case attribute == "filter" && !git.Encrypts(a.filter):
		a.filter = value
	case attribute == "merge":
		a.ownMerge = value != "set" && value != "text"
	case attribute == "conflict-marker-size" && size > 0:
		a.markerSize = size
	}
	return a
}

// readAttributes asks the user's tree and the target, so that a sandbox cannot drop a rule, and the outcome if that has other rules.
func (r *Revision) readAttributes(ctx context.Context, o *Outcome, files []git.Difference) (map[string]attributes, error) {
	found := map[string]attributes{}
	if len(files) == 0 {
		return found, nil
	}
	_, names := git.Sides(files)
	ask := func(repo git.Repo, options ...string) error {
		args := slices.Concat([]string{"check-attr", "-z", "--stdin"}, options, []string{"filter", "conflict-marker-size", "merge"})
		var answer []string
		return repo.WithInput(strings.Join(names.Paths(), "\x00")).EachField(ctx, func(field string) error {
			answer = append(answer, field)
			if len(answer) < 3 {
				return nil
			}
			name, attribute, value := answer[0], answer[1], answer[2]
			answer = answer[:0]
			found[name] = found[name].with(attribute, value)
			return nil
		}, args...)
	}
	if r.Overlay == nil {
		return found, ask(r.Git)
	}
	if err := ask(r.Overlay.Merger); err != nil {
		return nil, err
	}
	isRules := func(d git.Difference) bool { return path.Base(d.Path) == ".gitattributes" }
	if r.Overlay.HasTree && r.treeHasTarget && !slices.ContainsFunc(o.Differences, isRules) {
		return found, nil
	}
	for _, tree := range []string{r.From, o.Tree} {
		if err := r.Overlay.WithTree(ctx, tree, func(repo git.Repo) error { return ask(repo, "--cached") }); err != nil {
			return nil, err
		}
	}
	return found, nil
}

// CommitThatWrites returns the newest commit that the target lacks and that gives one of the files new content, or "".
func (r *Revision) CommitThatWrites(ctx context.Context, paths []string) (newest string) {
	wanted := toSet(paths)
	_ = r.Git.EachChange(ctx, r.all, func(commit string, d git.Difference) { // without an answer there is none
		if newest == "" && d.New.Exists() && wanted[d.Path] {
			newest = commit
		}
	})
	return newest
}

// Lacking lists the ids of all the commits that the target lacks, also those whose work it has.
func (h *History) Lacking() []string { return h.all }

// gitCryptHeader begins every file that git-crypt has encrypted.
const gitCryptHeader = "\x00GITCRYPT\x00"

func (r *Revision) findUnfiltered(
	ctx context.Context, f *Flaws, written []git.Difference, of map[string]attributes, filtered bool, running []string,
) error {
	if r.Overlay == nil {
		return nil
	}
	// A file that only moves or changes its mode stays as the filter made it.
	original := map[string]bool{}
	for _, d := range slices.Concat(r.own, r.Committed.Differences, r.Whole.Differences) {
		if of[d.Path].filter != "" {
			original[d.Old.ID] = true
		}
	}
	var ids []string
	var secret []git.Difference
	for _, d := range written {
		switch filter := of[d.Path].filter; {
		case !d.New.IsFile() || original[d.New.ID] || filter == "lfs":
		case git.Encrypts(filter) && (!filtered || strings.HasPrefix(filter, "git-crypt")):
			ids, secret = append(ids, d.New.ID), append(secret, d)
		case !filtered && !slices.Contains(running, filter) && cleans(r.Overlay.Config, filter):
			f.Unfiltered = append(f.Unfiltered, d.Path)
		}
	}
	encrypted := map[string]bool{}
	err := r.Git.EachBlob(ctx, ids, review.MaxShown, func(id string, content io.Reader) error {
		start, err := io.ReadAll(io.LimitReader(content, int64(len(gitCryptHeader))))
		encrypted[id] = string(start) == gitCryptHeader
		return err
	})
	for _, d := range secret {
		if !encrypted[d.New.ID] {
			f.Clear = append(f.Clear, d.Path)
		}
	}
	f.Clear, f.Unfiltered = slices.Compact(slices.Sorted(slices.Values(f.Clear))), slices.Compact(slices.Sorted(slices.Values(f.Unfiltered)))
	return err
}

// cleans reports whether a filter has a say in what the user's git stages.
func cleans(config git.Config, filter string) bool {
	key := "filter." + filter
	return config.Bool(key+".required") || config.Get(key+".clean") != "" || config.Get(key+".process") != ""
}

// Pointers lists the changed pointers to repositories whose files would not arrive. That is all but those of submodules
// whose commit a remote has, and a new one must also be clean.
func (r *Revision) Pointers(ctx context.Context, o *Outcome) (pointers []string) {
	for _, d := range o.Differences {
		if !d.New.IsGitlink() {
			continue
		}
		nested := review.Tree{Guest: r.tree.Guest, Dir: r.tree.Dir + "/" + d.Path, GitDir: r.tree.Dir + "/" + d.Path + "/.git"}.Git()
		remotes, _ := nested.Refs(ctx, "--count=1", "--contains="+d.New.ID, "refs/remotes/") // what cannot be shown is not there
		status, err := nested.Status(ctx)
		isNested := slices.Contains(r.Dirty.Nested, d.Path) || slices.Contains(r.Dirty.Worktrees, d.Path)
		// The commit of a submodule that is not checked out cannot have been made here.
		if d.AddsGitlink() && (isNested || err != nil || len(status.Paths()) > 0) || err == nil && len(remotes) == 0 {
			pointers = append(pointers, d.Path)
		}
	}
	return pointers
}
