package checkout

import (
	"bytes"
	"cmp"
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
	"github.com/berth/berth/watch"
)

const (
	maxChanges = 50_000
	maxCommits = 1000
	maxDiff    = 16 << 20
	// Lines are counted in the first maxCounted untracked files, up to maxCountedSize each.
	maxCounted     = 2000
	maxCountedSize = 8 << 20
)

// Work is what a sandbox has done since its base.
type Work struct {
	protocol.ChangesResult
	Touched Touched

	repositories []found
}

// Changes lists the work since the base, with its alerts.
func (c *Live) Changes(ctx context.Context) (Work, error) {
	if _, err := c.followBranch(ctx); err != nil {
		return Work{}, err
	}
	var written watch.Findings
	scanned := inBackground(func() (err error) {
		written, err = c.scan(ctx)
		return err
	})
	work, err := c.work(ctx, false)
	if err := cmp.Or(err, scanned()); err != nil {
		return work, err
	}
	c.linked = written.Linked
	work.Alerts = c.filterRisks(ctx, written.Risks, work)
	work.Truncated = len(work.Changes) > maxChanges || len(work.Commits) > maxCommits
	work.Changes, work.Commits = work.Changes[:min(len(work.Changes), maxChanges)], work.Commits[:min(len(work.Commits), maxCommits)]
	return work, nil
}

// work leaves out commits and line counts if it is to be brief.
func (c *Live) work(ctx context.Context, brief bool) (Work, error) {
	all, err := c.repositories(ctx)
	result := Work{protocol.ChangesResult{Changes: []protocol.FileChange{}, Commits: []protocol.Commit{}}, Touched{}, all}
	for _, f := range all {
		if err == nil {
			err = c.addChanges(ctx, &result, f, brief)
		}
	}
	if len(all) == 0 {
		result.Notes = []string{"there is no git repository in " + c.Name}
	}
	slices.SortFunc(result.Changes, func(a, b protocol.FileChange) int { return cmp.Compare(a.Path, b.Path) })
	return result, err
}

func (c *Live) addChanges(ctx context.Context, result *Work, f found, brief bool) error {
	repo, _, err := c.look(ctx, f.Repo)
	if err != nil {
		return err
	}
	var dirt git.Dirt
	var changes []protocol.FileChange
	var bases map[string]string
	var commits []protocol.Commit
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() (err error) { dirt, err = repo.Dirt(groupCtx); return err })
	group.Go(func() (err error) { changes, bases, err = c.tracked(groupCtx, repo, f.Repo, brief); return err })
	if !brief {
		group.Go(func() (err error) {
			commits, err = commitsSince(groupCtx, repo, f.label(), []string{f.Base})
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return fmt.Errorf("look at %s: %w", c.dir(f.Repo), err)
	}
	dirt = withoutRepos(dirt, f, result.repositories)
	position := map[string]int{}
	for i, change := range changes {
		position[change.Path] = i
	}
	for _, name := range dirt.Changed {
		if i, ok := position[name]; ok {
			changes[i].Uncommitted = true
		}
	}
	for n, name := range dirt.Untracked {
		change := protocol.FileChange{Path: name, Kind: protocol.Created, Uncommitted: true}
		if n < maxCounted && !brief {
			change.Added, change.Binary = c.countLines(ctx, path.Join(c.dir(f.Repo), name))
		}
		// A file that was only taken out of the index is still there.
		if i, ok := position[name]; ok {
			change.Kind, change.Removed = protocol.Changed, changes[i].Removed
			changes[i] = change
		} else {
			changes = append(changes, change)
		}
	}
	for _, change := range changes {
		for _, name := range []string{change.Path, change.From} {
			if name != "" && bases[name] != git.ModeGitlink {
				c.addTouch(result.Touched, f, name, bases[name])
			}
		}
		if change.Path = f.shown(change.Path); change.From != "" {
			change.From = f.shown(change.From)
		}
		result.Changes = append(result.Changes, change)
	}
	result.Commits = append(result.Commits, commits...)
	return ctx.Err()
}

// tracked compares the files that git knows with the base. It also returns what parseDiff does.
func (c *Live) tracked(ctx context.Context, repo git.Repo, r Repo, brief bool) ([]protocol.FileChange, map[string]string, error) {
	diff := func(against ...string) ([]string, error) {
		if !brief {
			against = append([]string{"--numstat"}, against...)
		}
		return repo.Fields(ctx, slices.Concat([]string{
			"-c", "diff.autoRefreshIndex=true", "diff", "--raw", "--no-abbrev", "-z", "-M", "--no-ext-diff", "--no-textconv", "--no-relative",
			"--ignore-submodules=dirty",
		}, against, []string{"--"})...)
	}
	// This finds the fork point without a process of its own, unless there is none.
	fields, err := diff("--merge-base", r.Base)
	if errors.As(err, new(*git.Failure)) {
		var point string
		if point, err = c.forkPoint(ctx, r); err == nil {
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
			if bases[change.Path] = parts[2]; parts[0] == ":"+git.ModeGitlink || parts[1] == git.ModeGitlink {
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
	position := map[string]int{}
	for i, change := range changes {
		position[change.Path] = i
	}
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

func commitsSince(ctx context.Context, repo git.Repo, label string, since []string, paths ...string) (commits []protocol.Commit, err error) {
	args := []string{"rev-list", "--ignore-missing", "--format=%s", fmt.Sprint("--max-count=", maxCommits+1), "HEAD"}
	for _, id := range since {
		if id != "" {
			args = append(args, "^"+id)
		}
	}
	out, err := repo.WithEnv("GIT_LITERAL_PATHSPECS=1").Output(ctx, slices.Concat(args, []string{"--"}, paths)...)
	for line := range strings.Lines(out) {
		line = strings.TrimSuffix(line, "\n")
		if id, ok := strings.CutPrefix(line, "commit "); ok && git.IsID(id) {
			commits = append(commits, protocol.Commit{SHA: id, Repository: label})
		} else if len(commits) > 0 {
			commits[len(commits)-1].Subject = line[:min(len(line), 1000)]
		}
	}
	return commits, err
}

// countLines is zero for what is not a readable file.
func (c *Live) countLines(ctx context.Context, file string) (lines int, binary bool) {
	if info, err := c.Guest.Stat(ctx, file); err != nil || info.Type != protocol.FileRegular {
		return 0, false
	}
	content, _ := c.Guest.Read(ctx, file, 0, maxCountedSize)
	data := content.Data
	// This is git's own test.
	if bytes.IndexByte(data[:min(len(data), 8000)], 0) >= 0 {
		return 0, true
	}
	if lines = bytes.Count(data, []byte("\n")); len(data) > 0 && data[len(data)-1] != '\n' {
		lines++
	}
	return lines, false
}
