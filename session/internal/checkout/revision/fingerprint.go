package revision

import (
	"bytes"
	"context"
	"hash/maphash"
	"io"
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
	// held is the place of the committed version that the target has.
	held int
}

// heldAmong follows the target's changes, and returns which of the first n versions it has in the end. A change takes the target
// to a version if it makes the file exactly that, or if it is the same edit as the one from the version that the target had.
func (f *fileHistory) heldAmong(n int, prints fingerprints) (held int) {
	for _, change := range f.onTarget {
		wanted := prints.of(f.versions[held]) + prints.of(change.New) - prints.of(change.Old)
		for i, version := range slices.Backward(f.versions[:n]) {
			if version == change.New || prints.of(version) == wanted {
				held = i
				break
			}
		}
	}
	if f.versions[held] == f.versions[0] {
		return 0
	}
	return held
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
