package revision

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
)

const (
	// maxSearched bounds the commits of either side in which work is looked for that both have.
	maxSearched = 5000
	// maxApplies bounds the earlier applies that are looked for.
	maxApplies = 50
	// maxMerges bounds the sandbox's latest merges that are looked at for one that follows a squash.
	maxMerges = 20
)

// History is how a sandbox's commits stand to the target. It does not depend on uncommitted files.
type History struct {
	// Target and Head are commits, or "" if there is none yet. Fork is the last that they have in common, or else the empty tree.
	Target, Head, Fork string
	// Commits are those whose work the target lacks, newest first.
	Commits []protocol.Commit
	// Copied is the newest commit whose work the target has in commits of its own, as after a squash or a rebase, or "".
	Copied string
	// Buried are files that neither side has, but which are in the commits up to Copied. Those land with any later commit.
	Buried []string
	// Unrelated says that the two have no commit in common.
	Unrelated bool

	// own are the differences from Fork to Head.
	own []git.Difference
	// held has the versions of files that the target has from the sandbox's commits, where they differ from Fork's.
	// applied has those that it has from an apply, and forked Fork's version of each of those.
	held, applied, forked git.Files
	// copies says of a commit whether the target has its work on every file, though perhaps not that of the commits before.
	copies map[string]bool
	// all are the commits that the target lacks, listed or not, newest first.
	all []string
	// committedFiles are the changes of each of those. It is nil until it has been asked for.
	committedFiles []git.Difference
}

// Diverged reports whether the target has commits that the sandbox lacks.
func (h *History) Diverged() bool { return h.Target != "" && h.Fork != h.Target && !h.Unrelated }

// readHistory compares the commits. parents are those that a commit in the sandbox would get, and record is that of its applies.
// overlay is the same as repo, and is only needed if the two may have diverged.
func readHistory(
	ctx context.Context, repo git.Repo, overlay git.Overlay, target string, parents []string, record string,
) (h *History, err error) {
	h = &History{Target: target}
	if len(parents) > 0 {
		h.Head = parents[0]
	}
	if h.Fork, err = findFork(ctx, repo, target, parents); err != nil {
		return nil, err
	}
	if h.Fork == "" {
		h.Unrelated = target != ""
		if h.Fork, err = repo.EmptyTree(ctx); err != nil {
			return nil, err
		}
	}
	if h.Head == "" {
		return h, nil
	}
	if h.own, err = repo.Differences(ctx, h.Fork, h.Head); err != nil {
		return nil, err
	}
	if h.Diverged() {
		if err := h.findHeld(ctx, overlay, record); err != nil {
			return nil, err
		}
	}
	if h.Head != h.Fork || len(parents) > 1 {
		err = h.listCommits(ctx, repo, parents)
	}
	return h, err
}

// listCommits sets Commits and Buried.
func (h *History) listCommits(ctx context.Context, repo git.Repo, parents []string) error {
	args := slices.Concat([]string{"rev-list", "--topo-order", "--parents"}, parents)
	if h.Target != "" {
		args = append(args, "^"+h.Target)
	}
	out, err := repo.Output(ctx, append(args, "--")...)
	if err != nil {
		return err
	}
	var merges [][]string
	for line := range strings.Lines(out) {
		ids := strings.Fields(line)
		if !git.IsID(line[:min(len(line), len(h.Head))]) {
			return fmt.Errorf("git rev-list printed %.80q", line)
		}
		h.all = append(h.all, ids[0])
		if len(ids) == 3 && len(merges) < maxMerges {
			merges = append(merges, ids)
		}
	}
	joined := h.newestJoin(ctx, repo, merges)
	if h.Commits, err = review.CommitsSince(ctx, repo, parents, []string{h.Target, h.Copied, joined}); err != nil {
		return err
	}
	h.Commits = slices.DeleteFunc(h.Commits, func(commit protocol.Commit) bool { return h.copies[commit.SHA] })
	h.Copied = cmp.Or(h.Copied, joined)
	if h.Copied == "" {
		return nil
	}
	return h.findBuried(ctx, repo)
}

// newestJoin returns the last of merges that has exactly the files of a commit of the target. So the target had all the work
// up to there, though history did not say so before. Each merge comes with its two parents.
func (h *History) newestJoin(ctx context.Context, repo git.Repo, merges [][]string) string {
	for _, ids := range merges {
		if slices.Contains(h.all, ids[2]) {
			continue
		}
		trees, _ := repo.Output(ctx, "rev-parse", ids[0]+"^{tree}", ids[2]+"^{tree}") // without an answer, the commits are listed
		if own, other, _ := strings.Cut(strings.TrimSpace(trees), "\n"); own == other && own != "" {
			return ids[0]
		}
	}
	return ""
}

func (h *History) findBuried(ctx context.Context, repo git.Repo) error {
	listed := map[string]bool{}
	for _, commit := range h.Commits {
		listed[commit.SHA] = true
	}
	added := git.Files{}
	hidden := slices.DeleteFunc(slices.Clone(h.all), func(id string) bool { return listed[id] })
	if err := repo.EachChange(ctx, hidden, func(_ string, d git.Difference) {
		if !d.Old.Exists() {
			added[d.Path] = d.New
		}
	}); err != nil {
		return err
	}
	h.Buried = added.Paths()
	for _, commit := range []string{h.Head, h.Target} {
		files, err := repo.FilesAt(ctx, commit, h.Buried)
		if err != nil {
			return err
		}
		h.Buried = slices.DeleteFunc(h.Buried, func(name string) bool { return files[name].Exists() })
	}
	if len(h.Buried) == 0 {
		return nil
	}
	// A file that the target once had is in its history anyway.
	err := eachChangeIn(ctx, repo, func(_ string, d git.Difference) { delete(added, d.Path) }, "--no-merges", h.Target)
	h.Buried = slices.DeleteFunc(h.Buried, func(name string) bool { return !added.Has(name) })
	return err
}

func findFork(ctx context.Context, repo git.Repo, target string, parents []string) (string, error) {
	if target == "" || len(parents) == 0 {
		return "", nil
	}
	if slices.Contains(parents, target) {
		return target, nil
	}
	return repo.MergeBase(ctx, target, parents...)
}

// ownChange is a version of a file in one of the sandbox's commits.
type ownChange struct {
	commit, path string
	// version is its place among the file's versions.
	version int
}

// findHeld finds the version that the target has of each file which the sandbox has changed, however it got there.
func (h *History) findHeld(ctx context.Context, overlay git.Overlay, record string) error {
	repo := overlay.Repo
	files := map[string]*fileHistory{}
	add := func(d git.Difference) *fileHistory {
		if files[d.Path] == nil {
			files[d.Path] = &fileHistory{versions: []git.Entry{{}}}
		}
		files[d.Path].versions = append(files[d.Path].versions, d.New)
		return files[d.Path]
	}
	var changes []ownChange
	if err := eachChangeIn(ctx, repo, func(commit string, d git.Difference) {
		file := add(d)
		file.committed = len(file.versions)
		changes = append(changes, ownChange{commit, d.Path, file.committed - 1})
	}, h.Head, "^"+h.Target); err != nil {
		return err
	}
	// A record that git has lost only means that less is recognised.
	_ = eachApplied(ctx, repo, record, func(_ string, d git.Difference) { add(d) })
	if len(files) == 0 {
		return ctx.Err()
	}
	var contested []string
	if err := eachChangeIn(ctx, repo, func(commit string, d git.Difference) {
		if file := files[d.Path]; file != nil {
			file.onTarget = append(file.onTarget, d)
			if len(file.onTarget) == 1 {
				contested, file.firstOnTarget = append(contested, d.Path), commit
			}
		}
	}, "--no-merges", h.Target, "^"+h.Fork, "^"+h.Head); err != nil || len(contested) == 0 {
		return err
	}
	forked, err := repo.FilesAt(ctx, h.Fork, contested)
	if err != nil {
		return err
	}
	tip, err := repo.FilesAt(ctx, h.Target, contested)
	if err != nil {
		return err
	}
	shared := map[string]*fileHistory{}
	for name, entry := range forked {
		shared[name] = files[name]
		files[name].versions[0], files[name].tip = entry, tip[name]
	}
	if err := matchRenames(ctx, overlay, shared, changes); err != nil {
		return err
	}
	m := matcher{overlay: overlay, complete: map[step]bool{}, absent: map[step]bool{}}
	if m.prints, err = readFingerprints(ctx, repo, shared); err != nil {
		return err
	}
	committed, err := m.heldVersions(ctx, shared, func(file *fileHistory) int { return max(file.committed, 1) })
	if err != nil {
		return err
	}
	latest, err := m.heldVersions(ctx, shared, func(file *fileHistory) int { return len(file.versions) })
	if err != nil {
		return err
	}
	h.held, h.applied, h.forked = git.Files{}, git.Files{}, forked
	for name, file := range shared {
		file.held = committed[name]
		if file.held > 0 {
			h.held[name] = file.versions[file.held]
		}
		if applied := file.versions[latest[name]]; latest[name] > 0 && applied != file.versions[file.held] {
			h.applied[name] = applied
		}
	}
	h.Copied, h.copies = newestCopied(changes, files, h.own), map[string]bool{}
	for _, change := range changes {
		soFar, seen := h.copies[change.commit]
		h.copies[change.commit] = (soFar || !seen) && change.version <= files[change.path].held
	}
	return nil
}

// eachChangeIn visits the changes of the commits that the arguments of `git rev-list` choose, oldest first.
func eachChangeIn(ctx context.Context, repo git.Repo, visit func(commit string, d git.Difference), args ...string) error {
	options := []string{"rev-list", "--topo-order", "--reverse", fmt.Sprint("--max-count=", maxSearched)}
	commits, err := repo.Output(ctx, slices.Concat(options, args, []string{"--"})...)
	if err != nil {
		return err
	}
	return repo.EachChange(ctx, strings.Fields(commits), visit)
}

// eachApplied visits what a record of applies and the records before it have written.
func eachApplied(ctx context.Context, repo git.Repo, record string, visit func(commit string, d git.Difference)) error {
	if record == "" {
		return nil
	}
	out, err := repo.Output(ctx, "rev-list", "--parents", "--min-parents=1", fmt.Sprint("--max-count=", maxApplies), record, "--")
	if err != nil {
		return err
	}
	var pairs []string
	for line := range strings.Lines(out) {
		pairs = append(pairs, strings.Join(strings.Fields(line)[:2], " "))
	}
	return repo.EachChange(ctx, pairs, visit)
}

// newestCopied returns the last commit up to which the target has every file's work. own leads from the fork to the last commit.
func newestCopied(changes []ownChange, files map[string]*fileHistory, own []git.Difference) (copied string) {
	forked, _ := git.Sides(own)
	missing, arrived := map[string]bool{}, false
	for i, change := range changes {
		file := files[change.path]
		has := file.versions[file.held]
		if len(file.onTarget) == 0 {
			// A file that the target never touched is as it was at the fork. If the sandbox's is too, its last version says how.
			entry, changed := forked[change.path]
			has = entry
			if !changed {
				has = file.versions[file.committed-1]
			}
		}
		delete(missing, change.path)
		if change.version > file.held && file.versions[change.version] != has {
			missing[change.path] = true
		}
		arrived = arrived || change.version == file.held
		if i+1 < len(changes) && changes[i+1].commit == change.commit {
			continue
		}
		if arrived && len(missing) == 0 {
			copied, arrived = change.commit, false
		}
	}
	return copied
}
