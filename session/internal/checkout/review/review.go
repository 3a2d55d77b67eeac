// Package review reads the work in one repository of a running sandbox: its changes, its commits and its
// files against a base. All of it runs inside, so its results are untrusted. It changes no ref and no file of the work tree.
package review

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

const maxToolOutput = 16 << 20

// Tree is a work tree in a sandbox.
type Tree struct {
	Guest       *guest.Client
	Dir, GitDir string
	// Base is the commit that its work is measured from. Without one, all of it is new.
	Base string
}

// Git runs git on the work tree, with its real index.
func (t Tree) Git() git.Repo {
	return git.Inside(t.Guest, t.Dir).WithEnv("GIT_DIR="+t.GitDir, "GIT_WORK_TREE="+t.Dir)
}

// copyIndexScript takes the real index, the copy, and the prefix of older copies.
const copyIndexScript = `rm -f "$3"*; cp -p "$1" "$2.new" && mv "$2.new" "$2"`

// withIndexCopy returns git with a copy of the index, and that copy's path, so that a review takes no lock that a running
// git could trip over. The copy is kept until the real one changes, and with it what git learns of unchanged files.
func (t Tree) withIndexCopy(ctx context.Context) (git.Repo, string, error) {
	original := path.Join(t.GitDir, "index")
	prefix := fmt.Sprintf("/tmp/.berth-index-%.6x-", sha256.Sum256([]byte(original)))
	info, err := t.Guest.Stat(ctx, original)
	index := fmt.Sprintf("%s%d-%d", prefix, info.ModTime.UnixNano(), info.Size)
	if protocol.IsKind(err, protocol.KindNotFound) {
		err = nil // git takes a missing index for an empty one
	} else if _, missing := t.Guest.Stat(ctx, index); err == nil && missing != nil {
		_, err = RunTool(ctx, t.Guest, "sh", "-c", copyIndexScript, "sh", original, index, prefix)
	}
	return WithIndex(t.Git(), index).WithEnv("GIT_OPTIONAL_LOCKS=1"), index, err
}

// WithIndex returns git that uses a scratch index.
func WithIndex(repo git.Repo, index string) git.Repo {
	// A split index would write its other half among the real ones, and a hook would run for each write.
	return repo.WithEnv("GIT_INDEX_FILE="+index, "GIT_CONFIG_PARAMETERS='core.splitIndex=false' 'core.hooksPath=/dev/null'")
}

// Uncommitted lists the files that differ from HEAD.
func (t Tree) Uncommitted(ctx context.Context) (git.Status, error) {
	repo, _, err := t.withIndexCopy(ctx)
	if err != nil {
		return git.Status{}, err
	}
	return repo.Status(ctx)
}

// Unmerged lists the files that have conflicts.
func (t Tree) Unmerged(ctx context.Context) (paths []string, err error) {
	entries, err := t.Git().Fields(ctx, "ls-files", "--unmerged", "-z")
	for _, entry := range entries {
		_, name, _ := strings.Cut(entry, "\t")
		paths = append(paths, name)
	}
	return slices.Compact(paths), err
}

// Stage adds the uncommitted files to the index that repo uses.
func Stage(ctx context.Context, repo git.Repo, status git.Status) error {
	names := strings.Join(status.ToStage(), "\x00")
	return repo.WithInput(names).Run(ctx, "update-index", "--add", "--remove", "--replace", "-z", "--stdin")
}

// Snapshot writes the work as two objects in the sandbox. from is where HEAD left the base,
// and to is a tree of the files as they are, without ignored files and nested repositories.
func (t Tree) Snapshot(ctx context.Context) (from, to string, err error) {
	repo, index, err := t.withIndexCopy(ctx)
	if err != nil {
		return "", "", err
	}
	status, err := repo.Status(ctx)
	if err != nil {
		return "", "", err
	}
	scratch := index + ".snapshot"
	const script = `rm -f "$2" "$2.lock"; [ ! -e "$1" ] || cp -p "$1" "$2"`
	if _, err := RunTool(ctx, t.Guest, "sh", "-c", script, "sh", index, scratch); err != nil {
		return "", "", err
	}
	repo = WithIndex(repo, scratch)
	if err := Stage(ctx, repo, status); err != nil {
		return "", "", err
	}
	if to, err = repo.ID(ctx, "write-tree"); err != nil {
		return "", "", err
	}
	from, err = t.forkPoint(ctx)
	return from, to, err
}

// forkPoint is what the work is compared with: where its HEAD left
// the base. It is a tree if there is no base.
func (t Tree) forkPoint(ctx context.Context) (string, error) {
	if t.Base == "" {
		return t.Git().WithInput("").ID(ctx, "hash-object", "-t", "tree", "--stdin") // the empty tree's id depends on the object format
	}
	point, err := t.Git().ID(ctx, "merge-base", t.Base, "HEAD")
	// HEAD may be unborn, or unrelated.
	if errors.As(err, new(*git.Failure)) {
		return t.Base, nil
	}
	return point, err
}

// Diff writes the work as a patch, at paths or else everywhere. Its file names begin with prefix, which may be ".".
func (t Tree) Diff(ctx context.Context, patch io.Writer, prefix string, paths []string) error {
	from, to, err := t.Snapshot(ctx)
	if err != nil {
		return err
	}
	args := []string{"diff-tree", "-p", "--binary", "--no-color", "--no-ext-diff", "--no-textconv", "-M"}
	if prefix != "." {
		// The lines that describe a rename take no prefix.
		args = append(args, "--no-renames", "--src-prefix="+path.Join("a", prefix)+"/", "--dst-prefix="+path.Join("b", prefix)+"/")
	}
	return t.Git().Literal().Stream(ctx, patch, slices.Concat(args, []string{from, to, "--"}, paths)...)
}

// ReadBase reads part of a file as it was at the base, and as git would check it out. It reports false if there was no such file.
func (t Tree) ReadBase(ctx context.Context, name string, offset, length int64) (result protocol.ReadResult, found bool, err error) {
	point, err := t.forkPoint(ctx)
	if err != nil {
		return result, false, err
	}
	if kind, err := t.Git().Line(ctx, "cat-file", "-t", point+":"+name); kind != "blob" {
		if errors.As(err, new(*git.Failure)) {
			err = nil
		}
		return result, false, err
	}
	hash, part := sha256.New(), &excerpt{skip: offset, room: length, data: []byte{}}
	err = t.Git().Stream(ctx, io.MultiWriter(hash, part), "cat-file", "--filters", point+":"+name)
	result = protocol.ReadResult{Data: part.data, EOF: !part.more}
	if offset == 0 {
		result.Hash = hex.EncodeToString(hash.Sum(nil))
	}
	return result, true, err
}

// excerpt keeps one range of what is written to it.
type excerpt struct {
	skip, room int64
	data       []byte
	more       bool
}

func (e *excerpt) Write(p []byte) (int, error) {
	skipped := min(e.skip, int64(len(p)))
	kept := min(e.room, int64(len(p))-skipped)
	e.data, e.more = append(e.data, p[skipped:skipped+kept]...), e.more || skipped+kept < int64(len(p))
	e.skip, e.room = e.skip-skipped, e.room-kept
	return len(p), nil
}

// RunTool runs a program inside and returns its output. A status of 1 is no
// failure: `find` gives it for one directory that it cannot read.
func RunTool(ctx context.Context, client *guest.Client, args ...string) (string, error) {
	p, err := client.Start(ctx, guest.Command{Args: args, Dir: "/"})
	if err != nil {
		return "", err
	}
	defer context.AfterFunc(ctx, func() { _ = p.Close() })()
	stdout, stderr := stream.NewCapped(maxToolOutput), stream.NewCapped(1<<10)
	status, err := p.Wait(stdout, stderr)
	if err == nil && (status.ExitCode > 1 || status.ExitCode == 1 && args[0] != "find" || stdout.Cut) {
		err = fmt.Errorf("%s failed in the sandbox: %s", args[0], strings.TrimSpace(stderr.String()))
	}
	return stdout.String(), err
}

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
	var status git.Status
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() (err error) { status, err = repo.Status(groupCtx); return err })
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

// tracked compares the files that git knows with the base. Its results are those of parseDiff.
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
func CommitsSince(ctx context.Context, repo git.Repo, since []string, paths ...string) ([]protocol.Commit, error) {
	args := []string{"HEAD"}
	for _, id := range since {
		if id != "" {
			args = append(args, "^"+id)
		}
	}
	return Commits(ctx, repo, slices.Concat(args, []string{"--"}, paths)...)
}

// Commits lists the commits that the arguments of `git rev-list` choose, newest first.
func Commits(ctx context.Context, repo git.Repo, args ...string) (commits []protocol.Commit, err error) {
	options := []string{"rev-list", "--ignore-missing", "--format=%s", fmt.Sprint("--max-count=", MaxCommits+1)}
	out, err := repo.Literal().Output(ctx, append(options, args...)...)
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
