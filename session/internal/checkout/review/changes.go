package review

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

const (
	// MaxCommits bounds a list of commits. One more is returned, to show that it was cut.
	MaxCommits = 1000
	// Lines are counted in the first maxCounted untracked files, up to maxCountedSize each.
	maxCounted     = 2000
	maxCountedSize = 8 << 20
)

// Work is what a work tree has gained since its base. Its paths are relative to that tree.
type Work struct {
	Changes []protocol.FileChange
	Commits []protocol.Commit
	// Bases gives each changed path's blob at the base, or git.ModeGitlink for a submodule.
	Bases map[string]string
}

// Work lists the changes, committed or not, without the untracked paths that skip reports.
// If it is to be brief, it leaves out commits and line counts.
func (t Tree) Work(ctx context.Context, brief bool, skip func(name string) bool) (work Work, err error) {
	repo, _, err := t.withIndexCopy(ctx)
	if err != nil {
		return work, err
	}
	var status git.Dirt
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() (err error) { status, err = repo.Dirt(groupCtx); return err })
	group.Go(func() (err error) { work.Changes, work.Bases, err = t.tracked(groupCtx, repo, brief); return err })
	if !brief {
		group.Go(func() (err error) { work.Commits, err = CommitsSince(groupCtx, repo, []string{t.Base}); return err })
	}
	if err := group.Wait(); err != nil {
		return Work{}, fmt.Errorf("look at %s: %w", t.Dir, err)
	}
	position := positions(work.Changes)
	for _, name := range status.Changed {
		if i, ok := position[name]; ok {
			work.Changes[i].Uncommitted = true
		}
	}
	for n, name := range slices.DeleteFunc(status.Untracked, skip) {
		change := protocol.FileChange{Path: name, Kind: protocol.Created, Uncommitted: true}
		if n < maxCounted && !brief {
			change.Added, change.Binary = t.countLines(ctx, path.Join(t.Dir, name))
		}
		// A file that was only taken out of the index is still there.
		if i, ok := position[name]; ok {
			change.Kind, change.Removed = protocol.Changed, work.Changes[i].Removed
			work.Changes[i] = change
		} else {
			work.Changes = append(work.Changes, change)
		}
	}
	return work, ctx.Err()
}

func positions(changes []protocol.FileChange) map[string]int {
	position := map[string]int{}
	for i, change := range changes {
		position[change.Path] = i
	}
	return position
}

// tracked compares the files that git knows with the base. It also returns what parseDiff does.
func (t Tree) tracked(ctx context.Context, repo git.Repo, brief bool) ([]protocol.FileChange, map[string]string, error) {
	diff := func(against ...string) ([]string, error) {
		if !brief {
			against = append([]string{"--numstat"}, against...)
		}
		return repo.Fields(ctx, slices.Concat([]string{
			"-c", "diff.autoRefreshIndex=true", "diff", "--raw", "--no-abbrev", "-z", "-M", "--no-ext-diff",
			"--no-textconv", "--no-relative", "--ignore-submodules=dirty",
		}, against, []string{"--"})...)
	}
	// This finds the fork point without a process of its own, unless there is none.
	fields, err := diff("--merge-base", t.Base)
	if errors.As(err, new(*git.Failure)) {
		var point string
		if point, err = t.forkPoint(ctx); err == nil {
			fields, err = diff(point)
		}
	}
	if err != nil {
		return nil, nil, err
	}
	return parseDiff(fields)
}

// parseDiff reads the raw entries of `git diff -z`, and then as many counts in the same order.
// bases gives each path's old blob, or the mode of a gitlink.
func parseDiff(fields []string) (changes []protocol.FileChange, bases map[string]string, err error) {
	bases = map[string]string{}
	next := func() (field string) {
		if len(fields) == 0 {
			err = errors.New("git diff stopped in the middle of an entry")
			return ""
		}
		field, fields = fields[0], fields[1:]
		return field
	}
	for len(fields) > 0 && fields[0][0] == ':' {
		raw := next()
		change := protocol.FileChange{Path: next(), Kind: protocol.Changed}
		if parts := strings.Fields(raw); len(parts) == 5 {
			bases[change.Path] = parts[2]
			if parts[0] == ":"+git.ModeGitlink || parts[1] == git.ModeGitlink {
				bases[change.Path] = git.ModeGitlink
			}
		}
		switch status := raw[strings.LastIndex(raw, " ")+1:]; {
		case status == "A":
			change.Kind = protocol.Created
		case status == "D":
			change.Kind = protocol.Deleted
		case strings.HasPrefix(status, "R"):
			change.Kind, change.From, change.Path = protocol.Renamed, change.Path, next()
		}
		changes = append(changes, change)
	}
	position := positions(changes)
	for len(fields) > 0 {
		added, rest, _ := strings.Cut(next(), "\t")
		removed, name, _ := strings.Cut(rest, "\t")
		if name == "" {
			_, name = next(), next()
		}
		if i, ok := position[name]; ok {
			plus, _ := strconv.ParseUint(added, 10, 31) // "-" for a binary file
			minus, _ := strconv.ParseUint(removed, 10, 31)
			changes[i].Added, changes[i].Removed, changes[i].Binary = int(plus), int(minus), added == "-"
		}
	}
	return changes, bases, err
}

// CommitsSince lists the commits of HEAD that none of since has, newest first. With paths, only those that touch them.
func CommitsSince(ctx context.Context, repo git.Repo, since []string, paths ...string) (commits []protocol.Commit, err error) {
	args := []string{"rev-list", "--ignore-missing", "--format=%s", fmt.Sprint("--max-count=", MaxCommits+1), "HEAD"}
	for _, id := range since {
		if id != "" {
			args = append(args, "^"+id)
		}
	}
	out, err := repo.WithEnv("GIT_LITERAL_PATHSPECS=1").Output(ctx, slices.Concat(args, []string{"--"}, paths)...)
	for line := range strings.Lines(out) {
		line = strings.TrimSuffix(line, "\n")
		if id, ok := strings.CutPrefix(line, "commit "); ok && git.IsID(id) {
			commits = append(commits, protocol.Commit{SHA: id})
		} else if len(commits) > 0 {
			commits[len(commits)-1].Subject = line[:min(len(line), 1000)]
		}
	}
	return commits, err
}

// countLines is zero for what is not a readable file.
func (t Tree) countLines(ctx context.Context, file string) (lines int, binary bool) {
	if info, err := t.Guest.Stat(ctx, file); err != nil || info.Type != protocol.FileRegular {
		return 0, false
	}
	content, _ := t.Guest.Read(ctx, file, 0, maxCountedSize)
	data := content.Data
	// Git too calls a file binary if it has a NUL in its first 8000 bytes.
	if bytes.IndexByte(data[:min(len(data), 8000)], 0) >= 0 {
		return 0, true
	}
	lines = bytes.Count(data, []byte("\n"))
	if len(data) > 0 && data[len(data)-1] != '\n' {
		lines++
	}
	return lines, false
}
