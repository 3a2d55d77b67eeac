package checkout

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/git"
)

// What earlier applies wrote is remembered as one commit on the host, Repo.Applied.
// It and its parent hold only those paths: as they were written, and as the base had them.

// recall returns what was applied before, by path, and the differences that undo
// those of the chosen paths which the sandbox has since put back as they were.
func (a *applying) recall(ctx context.Context, point string, current []git.Difference, chosen []string) (past map[string]git.Difference, withdrawn []git.Difference, err error) {
	if a.Applied == "" {
		return nil, nil, nil
	}
	all, allErr := a.host.Differences(ctx, a.Applied+"^", a.Applied)
	asked, askedErr := a.host.Differences(ctx, a.Applied+"^", a.Applied, chosen...)
	// The base may have taken a path further, which is not the sandbox's doing.
	moved, err := a.host.Differences(ctx, a.Applied+"^", point)
	spoken := byPath(slices.Concat(current, moved))
	for _, d := range asked {
		if _, ok := spoken[d.Path]; !ok {
			withdrawn = append(withdrawn, git.Difference{Path: d.Path, Old: d.New, New: d.Old})
		}
	}
	return byPath(all), withdrawn, cmp.Or(allErr, askedErr, err)
}

func byPath(differences []git.Difference) map[string]git.Difference {
	all := make(map[string]git.Difference, len(differences))
	for _, d := range differences {
		all[d.Path] = d
	}
	return all
}

// remember sets and pins record.
func (a *applying) remember(ctx context.Context, past map[string]git.Difference, current, withdrawn []git.Difference) (err error) {
	earlier := maps.Clone(past)
	for _, d := range slices.Concat(current, withdrawn) {
		delete(earlier, d.Path)
	}
	if _, a.record, err = a.commitSides(ctx, append(slices.Collect(maps.Values(earlier)), current...)); err != nil {
		return err
	}
	return a.pin(ctx, a.host, a.record)
}

// commitSides makes a commit of the old sides of differences, and on it one of the new sides.
func (a *applying) commitSides(ctx context.Context, differences []git.Difference) (before, after string, err error) {
	commit := func(parent string, side func(git.Difference) git.Entry) (string, error) {
		var entries strings.Builder
		for _, d := range differences {
			if entry := side(d); entry.Mode != git.ModeAbsent {
				entries.WriteString(entry.Mode + " " + entry.ID + "\t" + d.Path + "\x00")
			}
		}
		scratch := withIndex(a.host.Repo, a.newIndex(a.host.Dir))
		if err := scratch.WithInput(entries.String()).Run(ctx, dense("update-index", "-z", "--index-info")...); err != nil {
			return "", err
		}
		tree, err := scratch.ID(ctx, dense("write-tree")...)
		if err != nil {
			return "", err
		}
		return a.host.Scaffold(ctx, tree, parent)
	}
	if before, err = commit("", func(d git.Difference) git.Entry { return d.Old }); err == nil {
		after, err = commit(before, func(d git.Difference) git.Entry { return d.New })
	}
	return before, after, err
}
