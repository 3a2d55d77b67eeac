package revision

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"slices"

	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
)

// defaultMarkerSize is git's.
const defaultMarkerSize = 7

func (r *Revision) findMarkers(ctx context.Context, o *Outcome, changed []git.Difference, of map[string]attributes) ([]string, error) {
	conflicts := toSet(o.Conflicts)
	changed = slices.DeleteFunc(slices.Clone(changed), func(d git.Difference) bool { return conflicts[d.Path] })
	before, after := git.Sides(changed)
	now, err := countMarkers(ctx, r.Git, after, of)
	if err != nil || len(now) == 0 {
		return nil, err
	}
	// A file may have had such lines all along, also under another name.
	suspects := git.Files{}
	for name := range now {
		suspects[name] = before[name]
	}
	changes, err := r.Changes(ctx, o)
	if err != nil {
		return nil, err
	}
	old, _ := git.Sides(o.Differences)
	for _, change := range changes {
		if _, suspect := suspects[change.Path]; suspect && change.From != "" {
			suspects[change.Path] = old[change.From]
		}
	}
	earlier, err := countMarkers(ctx, r.Git, suspects, of)
	return slices.DeleteFunc(suspects.Paths(), func(name string) bool { return now[name] <= earlier[name] }), err
}

// countMarkers counts the lines that begin or end a conflict in each text file that has any.
func countMarkers(ctx context.Context, repo git.Repo, files git.Files, of map[string]attributes) (map[string]int, error) {
	counts, err := scanMarkers(ctx, repo, files, of)
	maps.DeleteFunc(counts, func(_ string, count int) bool { return count <= 0 })
	return counts, err
}

// scanMarkers counts the lines that begin or end a conflict in each text file. The result lacks the other files.
func scanMarkers(ctx context.Context, repo git.Repo, files git.Files, of map[string]attributes) (map[string]int, error) {
	named := map[string][]string{}
	for name, entry := range files {
		if entry.IsFile() {
			named[entry.ID] = append(named[entry.ID], name)
		}
	}
	counts, lines := map[string]int{}, bufio.NewReaderSize(nil, 64<<10)
	return counts, repo.EachBlob(ctx, slices.Collect(maps.Keys(named)), review.MaxShown, func(id string, content io.Reader) error {
		lines.Reset(content)
		if start, _ := lines.Peek(binaryProbe); bytes.IndexByte(start, 0) >= 0 {
			return nil
		}
		bySize, err := markersBySize(lines)
		for _, name := range named[id] {
			counts[name] = bySize[cmp.Or(of[name].markerSize, defaultMarkerSize)]
		}
		return err
	})
}

// markersBySize counts the lines that are a run of < or of >, a space and a label, by the length of that run.
func markersBySize(lines *bufio.Reader) (map[int]int, error) {
	var counts map[int]int
	for continued := false; ; {
		line, err := lines.ReadSlice('\n')
		if !continued && len(line) > 0 && (line[0] == '<' || line[0] == '>') {
			if rest := bytes.TrimLeft(line, string(line[:1])); bytes.HasPrefix(rest, []byte(" ")) {
				if counts == nil {
					counts = map[int]int{}
				}
				counts[len(line)-len(rest)]++
			}
		}
		continued = errors.Is(err, bufio.ErrBufferFull)
		if errors.Is(err, io.EOF) {
			return counts, nil
		}
		if err != nil && !continued {
			return nil, err
		}
	}
}

// Unsolved lists the files of an unfinished operation that still conflict. One that had markers is solved once it has no more
// than a side had. For another, git has left one side in place, so it is solved once it is something else, or has been staged.
func (r *Revision) Unsolved(ctx context.Context) ([]string, error) {
	if r.unsolved != nil || len(r.State.Unmerged) == 0 {
		return r.unsolved, nil
	}
	var names []string
	var differences []git.Difference
	ours, theirs := git.Files{}, git.Files{}
	for _, u := range r.State.Unmerged {
		names, differences = append(names, u.Path), append(differences, git.Difference{Path: u.Path})
		ours[u.Path], theirs[u.Path] = u.Ours, u.Theirs
	}
	files, err := r.Git.FilesAt(ctx, r.Work, names)
	if err != nil {
		return nil, err
	}
	of, err := r.readAttributes(ctx, r.Whole, differences)
	if err != nil {
		return nil, err
	}
	var markers [3]map[string]int
	for i, side := range []git.Files{files, ours, theirs} {
		if markers[i], err = scanMarkers(ctx, r.Git, side, of); err != nil {
			return nil, err
		}
	}
	r.unsolved = []string{}
	for _, u := range r.State.Unmerged {
		inOurs, oursIsText := markers[1][u.Path]
		inTheirs, theirsIsText := markers[2][u.Path]
		hadMarkers := oursIsText && theirsIsText && u.Ours.ID != u.Theirs.ID && !of[u.Path].ownMerge
		untouched := files[u.Path].Exists() && (files[u.Path].ID == u.Ours.ID || !u.Ours.Exists() && files[u.Path] == u.Theirs)
		if markers[0][u.Path] > max(inOurs, inTheirs) || untouched && !hadMarkers {
			r.unsolved = append(r.unsolved, u.Path)
		}
	}
	return r.unsolved, nil
}
