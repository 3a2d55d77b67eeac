package revision

import (
	"bytes"
	"context"
	"hash/maphash"
	"io"
	"maps"
	"slices"

	"github.com/berth/berth/session/internal/git"
)

// maxFingerprinted is the size of the largest file whose lines are compared. A larger one is only recognised as a whole.
const maxFingerprinted = 4 << 20

// fileHistory is what both sides have done to one file since their histories forked.
type fileHistory struct {
	// versions are the fork's, those of the sandbox's commits in order, and from the place committed on those that were applied.
	versions  []git.Entry
	committed int
	// onTarget are the target's changes, in order.
	onTarget []git.Difference
	// firstOnTarget is the commit of the first of those.
	firstOnTarget string
	// tip is the target's file now.
	tip git.Entry
	// held is the place of the committed version that the target has.
	held int
}

// step is a claim that a change on the target took it from one of the sandbox's versions of a file to another.
type step struct {
	path     string
	from, to git.Entry
	// file is the target's after that change.
	file git.Entry
}

// matcher finds which of the sandbox's versions the target has. Fingerprints only propose a step, and git's merge decides.
type matcher struct {
	overlay git.Overlay
	prints  fingerprints
	// complete says of a step whether its file has all of its edit, and absent whether it has none.
	complete, absent map[step]bool
}

// heldVersions returns, for each file, the place of the version that the target has among the first count(file). The merges
// that this takes are made in rounds, one for all files together.
func (m *matcher) heldVersions(ctx context.Context, files map[string]*fileHistory, count func(*fileHistory) int) (map[string]int, error) {
	held := map[string]int{}
	for open := slices.Collect(maps.Keys(files)); len(open) > 0; {
		var maybeComplete, maybeAbsent []step
		open = slices.DeleteFunc(open, func(name string) bool {
			file := files[name]
			trail, unproven := m.follow(name, file, count(file))
			if unproven != nil {
				maybeComplete = append(maybeComplete, *unproven)
				return false
			}
			held[name], unproven = m.lastThatStands(name, file, trail)
			if unproven != nil {
				maybeAbsent = append(maybeAbsent, *unproven)
			}
			return unproven == nil
		})
		if err := m.judge(ctx, maybeComplete, m.complete, false); err != nil {
			return nil, err
		}
		if err := m.judge(ctx, maybeAbsent, m.absent, true); err != nil {
			return nil, err
		}
	}
	return held, nil
}

// follow returns the versions that the target's changes took it through, or a step that must be judged first. A change leads to a
// version if it makes the file exactly that, or if it is the same edit as the one from the version that the target had.
func (m *matcher) follow(name string, file *fileHistory, count int) (trail []int, unproven *step) {
	trail = []int{0}
	for _, change := range file.onTarget {
		from := file.versions[trail[len(trail)-1]]
		wanted := m.prints.of(from) + m.prints.of(change.New) - m.prints.of(change.Old)
		for i, version := range slices.Backward(file.versions[:count]) {
			if version != change.New && m.prints.of(version) != wanted {
				continue
			}
			s := step{name, from, version, change.New}
			proven, judged := m.complete[s]
			if version != change.New && !judged {
				return nil, &s
			}
			if version == change.New || proven {
				trail = append(trail, i)
				break
			}
		}
	}
	return trail, nil
}

// lastThatStands goes back over the steps of which the target's tip has nothing, as after a merge that dropped them.
func (m *matcher) lastThatStands(name string, file *fileHistory, trail []int) (held int, unproven *step) {
	for n := len(trail) - 1; n > 0 && file.versions[trail[n]] != file.versions[0]; n-- {
		s := step{name, file.versions[trail[n-1]], file.versions[trail[n]], file.tip}
		absent, judged := m.absent[s]
		if s.to != s.file && !judged {
			return 0, &s
		}
		if s.to == s.file || !absent {
			return trail[n], nil
		}
	}
	return 0, nil
}

// judge records for each step whether making its edit, or undoing it, would leave its file as it is.
func (m *matcher) judge(ctx context.Context, steps []step, verdicts map[step]bool, undo bool) error {
	base, ours, theirs := git.Files{}, git.Files{}, git.Files{}
	for _, s := range steps {
		base[s.path], ours[s.path], theirs[s.path] = s.from, s.file, s.to
	}
	if undo {
		base, theirs = theirs, base
	}
	merged, err := m.overlay.MergeFiles(ctx, ours.Paths(), base, ours, theirs)
	for _, s := range steps {
		result, clean := merged[s.path]
		verdicts[s] = clean && result == s.file
	}
	return err
}

// maxRenameMerges bounds the merges that matchRenames tries.
const maxRenameMerges = 20

// matchRenames is for a file that both sides have added with different content. That may be the sandbox's rename, landed together
// with the target's edits to the old name. If a merge of the sandbox's commit gives that file, the target got that commit's version.
func matchRenames(ctx context.Context, overlay git.Overlay, files map[string]*fileHistory, changes []ownChange) error {
	asked := map[[2]string][]ownChange{}
	var pairs [][2]string
	for _, change := range slices.Backward(changes) {
		file := files[change.path]
		if file == nil || file.onTarget[0].Old.Exists() || slices.Contains(file.versions, file.onTarget[0].New) {
			continue
		}
		pair := [2]string{file.firstOnTarget + "^", change.commit}
		if asked[pair] == nil {
			pairs = append(pairs, pair)
		}
		asked[pair] = append(asked[pair], change)
	}
	for _, pair := range pairs[:min(len(pairs), maxRenameMerges)] {
		tree, _, err := overlay.MergeCommits(ctx, pair[0], pair[1])
		if err != nil {
			continue // the target's commit may have no parent
		}
		var paths []string
		for _, change := range asked[pair] {
			paths = append(paths, change.path)
		}
		merged, err := overlay.FilesAt(ctx, tree, paths)
		if err != nil {
			return err
		}
		for _, change := range asked[pair] {
			if file := files[change.path]; merged[change.path] == file.onTarget[0].New {
				file.onTarget[0].New = file.versions[change.version]
			}
		}
	}
	return ctx.Err()
}

// fingerprints has, for some blobs, the sum of the hashes of each line together with the one before it. So the difference between
// two of them stands for an edit with a line of context, whatever else is in the file. That is as close as two edits can
// be and still merge.
type fingerprints map[string]uint64

var seed = maphash.MakeSeed()

func (p fingerprints) of(entry git.Entry) uint64 {
	content, known := p[entry.ID]
	if !known {
		content = maphash.String(seed, entry.ID)
	}
	return content + maphash.String(seed, entry.Mode)
}

// readFingerprints reads the files that the target has changed to something other than one of the sandbox's versions.
func readFingerprints(ctx context.Context, repo git.Repo, files map[string]*fileHistory) (fingerprints, error) {
	var ids []string
	for _, file := range files {
		if !slices.ContainsFunc(file.onTarget, func(d git.Difference) bool { return !slices.Contains(file.versions, d.New) }) {
			continue
		}
		entries := slices.Clone(file.versions)
		for _, d := range file.onTarget {
			entries = append(entries, d.Old, d.New)
		}
		for _, entry := range entries {
			if entry.IsFile() {
				ids = append(ids, entry.ID)
			}
		}
	}
	prints := fingerprints{}
	return prints, repo.EachBlob(ctx, ids, maxFingerprinted, func(id string, content io.Reader) error {
		text, err := io.ReadAll(content)
		prints[id] = fingerprint(text)
		return err
	})
}

func fingerprint(text []byte) (sum uint64) {
	var previous uint64
	for line := range bytes.Lines(text) {
		hash := maphash.Bytes(seed, line)
		sum += maphash.Comparable(seed, [2]uint64{previous, hash})
		previous = hash
	}
	return sum + maphash.Comparable(seed, [2]uint64{previous, 0})
}
