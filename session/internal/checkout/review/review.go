// Package review reads one repository of a running sandbox: its state, its commits and a snapshot of its files.
// All of it runs inside, so its results are untrusted. Reading changes no ref and no file of the work tree.
package review

import (
	"context"
	"crypto/sha256"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

const (
	maxToolOutput = 16 << 20
	// MaxCommits bounds a list of commits. One more is returned, to show that it was cut.
	MaxCommits = 1000
	// ReadOnly is set for a git that only looks, so that a filter which refuses to stage a file lets it pass.
	ReadOnly = "BERTH_GIT_READ_ONLY"
)

// Tree is a work tree in a sandbox.
type Tree struct {
	Guest       *guest.Client
	Dir, GitDir string
}

// Git runs git on the work tree, with its real index.
func (t Tree) Git() git.Repo {
	return git.Inside(t.Guest, t.Dir).WithEnv("GIT_DIR="+t.GitDir, "GIT_WORK_TREE="+t.Dir)
}

// Porcelain is Git for a command that runs hooks or enters submodules, which must not inherit GIT_DIR.
func (t Tree) Porcelain() git.Repo { return git.Inside(t.Guest, t.Dir) }

// scratch begins the names of the tree's temporary files of one kind.
func (t Tree) scratch(kind string) string {
	return fmt.Sprintf("/tmp/.berth-index-%.6x-%s", sha256.Sum256([]byte(t.GitDir)), kind)
}

// copyIndexScript takes the real index, the copy, and the prefix of older copies.
const copyIndexScript = `rm -f "$3"*; cp -p "$1" "$2.new" && mv "$2.new" "$2"`

// withIndexCopy returns git with a copy of the index, and that copy's path, so that a review takes no lock that a running
// git could trip over. The copy is kept until the real one changes, and with it what git learns of unchanged files.
func (t Tree) withIndexCopy(ctx context.Context) (git.Repo, string, error) {
	original, prefix := path.Join(t.GitDir, "index"), t.scratch("copy-")
	info, err := t.Guest.Stat(ctx, original)
	index := fmt.Sprintf("%s%d-%d", prefix, info.ModTime.UnixNano(), info.Size)
	if protocol.IsKind(err, protocol.KindNotFound) {
		err = nil // git takes a missing index for an empty one
	} else if _, missing := t.Guest.Stat(ctx, index); err == nil && missing != nil {
		_, err = RunTool(ctx, t.Guest, "sh", "-c", copyIndexScript, "sh", original, index, prefix)
	}
	// The user's git may refuse to stage a file for its line ends, which is no reason not to look at it.
	return t.Git().WithIndex(index).WithConfig("core.safecrlf=false").WithEnv("GIT_OPTIONAL_LOCKS=1", ReadOnly+"=1"), index, err
}

// Uncommitted lists the files that differ from HEAD.
func (t Tree) Uncommitted(ctx context.Context) (git.Status, error) {
	repo, _, err := t.withIndexCopy(ctx)
	if err != nil {
		return git.Status{}, err
	}
	return repo.Status(ctx)
}

// State is where a work tree stands.
type State struct {
	git.Status
	// Operation is the kind of command that has stopped halfway, or "".
	Operation string
	// Parents are those that a commit would get now.
	Parents []string
	// Stashed says that the operation has put uncommitted work aside until it ends.
	Stashed bool
}

// The operations that a plain commit finishes.
const (
	Merge = "merge"
	// Stash stands for conflicts that belong to no other operation. They come from putting stashed work back.
	Stash = "stash"
)

// operations are known by a file in the git directory. The first that matches counts, since a rebase is made of the others.
var operations = [][2]string{
	{"rebase-merge", "rebase"}, {"rebase-apply", "rebase"}, {"MERGE_HEAD", Merge},
	{"REVERT_HEAD", "revert"}, {"CHERRY_PICK_HEAD", "cherry-pick"}, {"sequencer", "cherry-pick"}, {"BISECT_LOG", "bisect"},
}

// State runs git status, and looks for an unfinished operation.
func (t Tree) State(ctx context.Context) (state State, err error) {
	if state.Status, err = t.Uncommitted(ctx); err != nil {
		return state, fmt.Errorf("look at %s: %w", t.Dir, err)
	}
	if state.Head != "" {
		state.Parents = []string{state.Head}
	}
	listing, err := t.Guest.List(ctx, t.GitDir)
	if err != nil {
		return state, err
	}
	has := func(name string) bool {
		return slices.ContainsFunc(listing.Entries, func(entry protocol.FileInfo) bool { return entry.Name == name })
	}
	exists := func(name string) bool {
		_, err := t.Guest.Stat(ctx, path.Join(t.GitDir, name))
		return err == nil
	}
	if i := slices.IndexFunc(operations, func(operation [2]string) bool { return has(operation[0]) }); i >= 0 {
		state.Operation = operations[i][1]
		state.Stashed = has("MERGE_AUTOSTASH") || exists(operations[i][0]+"/autostash")
	}
	if has("rebase-apply") && exists("rebase-apply/applying") {
		state.Operation = "am"
	}
	if state.Operation == "" && len(state.Unmerged) > 0 {
		state.Operation = Stash
	}
	if state.Operation == Merge {
		heads, err := t.Guest.Read(ctx, t.GitDir+"/MERGE_HEAD", 0, 4096)
		if err != nil {
			return state, err
		}
		isJunk := func(word string) bool { return !git.IsID(word) }
		state.Parents = append(state.Parents, slices.DeleteFunc(strings.Fields(string(heads.Data)), isJunk)...)
	}
	return state, nil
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

// CommitsSince lists the commits of heads that none of since has, newest first. With paths, only those that touch them.
func CommitsSince(ctx context.Context, repo git.Repo, heads, since []string, paths ...string) ([]protocol.Commit, error) {
	args := slices.Clone(heads)
	for _, id := range since {
		if id != "" {
			args = append(args, "^"+id)
		}
	}
	return Commits(ctx, repo, slices.Concat(args, []string{"--"}, paths)...)
}

// Commits lists the commits that the arguments of `git rev-list` choose, newest first.
func Commits(ctx context.Context, repo git.Repo, args ...string) (commits []protocol.Commit, err error) {
	options := []string{"rev-list", "--ignore-missing", "--format=-%s", fmt.Sprint("--max-count=", MaxCommits+1)}
	out, err := repo.Literal().Output(ctx, append(options, args...)...)
	for line := range strings.Lines(out) {
		line = strings.TrimSuffix(line, "\n")
		if id, ok := strings.CutPrefix(line, "commit "); ok && git.IsID(id) {
			commits = append(commits, protocol.Commit{SHA: id})
		} else if subject, ok := strings.CutPrefix(line, "-"); ok && len(commits) > 0 {
			commits[len(commits)-1].Subject = subject[:min(len(subject), 1000)]
		}
	}
	return commits, err
}
