package revision

import (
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
)

// History is how a sandbox's commits stand to the target. It does not depend on uncommitted files.
type History struct {
	// Target and Head are commits, or "" if there is none yet. Fork is the last that they have in common, or else the empty tree.
	Target, Head, Fork string
	// Commits are those whose work the target lacks, newest first.
	Commits []protocol.Commit
	// Copied is the newest commit whose work the target has in commits of its own, as after a squash or a rebase, or "".
	Copied string
	// Unrelated says that the two have no commit in common.
	Unrelated bool

	// own are the differences from Fork to Head.
	own []git.Difference
	// held has the versions of files that the target has from the sandbox's commits, where they differ from Fork's.
	// applied has those that it has from an apply, and forked Fork's version of each of those.
	held, applied, forked git.Files
	// picked says of a commit whether the target has its work on every file, though perhaps not that of the commits before.
	picked map[string]bool
	// committedFiles are the changes of each of Commits. It is nil until it has been asked for.
	committedFiles []git.Difference
}

// Diverged reports whether the target has commits that the sandbox lacks.
func (h *History) Diverged() bool { return h.Target != "" && h.Fork != h.Target && !h.Unrelated }

// readHistory compares the commits. parents are those that a commit in the sandbox would get, and record is that of its applies.
func readHistory(ctx context.Context, repo git.Repo, target string, parents []string, record string) (h *History, err error) {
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
		if err := h.findHeld(ctx, repo, record); err != nil {
			return nil, err
		}
	}
	if h.Head != h.Fork {
		h.Commits, err = review.CommitsSince(ctx, repo, h.Head, []string{target, h.Copied})
		h.Commits = slices.DeleteFunc(h.Commits, func(commit protocol.Commit) bool { return h.picked[commit.SHA] })
	}
	return h, err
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
func (h *History) findHeld(ctx context.Context, repo git.Repo, record string) error {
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
	if err := eachChangeIn(ctx, repo, func(_ string, d git.Difference) {
		if file := files[d.Path]; file != nil {
			file.onTarget = append(file.onTarget, d)
			if len(file.onTarget) == 1 {
				contested = append(contested, d.Path)
			}
		}
	}, "--no-merges", h.Target, "^"+h.Fork, "^"+h.Head); err != nil || len(contested) == 0 {
		return err
	}
	forked, err := repo.FilesAt(ctx, h.Fork, contested)
	if err != nil {
		return err
	}
	for name, entry := range forked {
		files[name].versions[0] = entry
	}
	prints, err := readFingerprints(ctx, repo, files)
	if err != nil {
		return err
	}
	h.held, h.applied, h.forked = git.Files{}, git.Files{}, forked
	for _, name := range contested {
		file := files[name]
		file.held = file.heldAmong(max(file.committed, 1), prints)
		if file.held > 0 {
			h.held[name] = file.versions[file.held]
		}
		if latest := file.heldAmong(len(file.versions), prints); latest > 0 && file.versions[latest] != file.versions[file.held] {
			h.applied[name] = file.versions[latest]
		}
	}
	h.Copied, h.picked = newestCopied(changes, files, h.own), map[string]bool{}
	for _, change := range changes {
		soFar, seen := h.picked[change.commit]
		h.picked[change.commit] = (soFar || !seen) && change.version <= files[change.path].held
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
