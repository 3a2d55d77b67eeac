// Package review reads the work in one repository of a running sandbox: its changes, its commits and its
// files against a base. All of it runs inside, so its results are untrusted. It changes no ref and no file of the work tree.
package review

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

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
func (t Tree) Uncommitted(ctx context.Context) (git.Dirt, error) {
	repo, _, err := t.withIndexCopy(ctx)
	if err != nil {
		return git.Dirt{}, err
	}
	return repo.Dirt(ctx)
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
func Stage(ctx context.Context, repo git.Repo, status git.Dirt) error {
	names := strings.Join(status.ToStage(), "\x00")
	return repo.WithInput(names).Run(ctx, "update-index", "--add", "--remove", "--replace", "-z", "--stdin")
}

// Snapshot is the work as two objects in the sandbox. From is where HEAD left the base,
// and To a tree of the files as they are, without ignored files and nested repositories.
type Snapshot struct{ From, To string }

// Snapshot writes those objects.
func (t Tree) Snapshot(ctx context.Context) (s Snapshot, err error) {
	repo, index, err := t.withIndexCopy(ctx)
	if err != nil {
		return s, err
	}
	status, err := repo.Dirt(ctx)
	if err != nil {
		return s, err
	}
	scratch := index + ".snapshot"
	const script = `rm -f "$2" "$2.lock"; [ ! -e "$1" ] || cp -p "$1" "$2"`
	if _, err := RunTool(ctx, t.Guest, "sh", "-c", script, "sh", index, scratch); err != nil {
		return s, err
	}
	repo = WithIndex(repo, scratch)
	if err := Stage(ctx, repo, status); err != nil {
		return s, err
	}
	if s.To, err = repo.ID(ctx, "write-tree"); err != nil {
		return s, err
	}
	s.From, err = t.forkPoint(ctx)
	return s, err
}

// forkPoint is what the work is compared with: where its HEAD left
// the base. It is a tree if there is no base.
func (t Tree) forkPoint(ctx context.Context) (string, error) {
	if t.Base == "" {
		return t.Git().EmptyTree(ctx)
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
	work, err := t.Snapshot(ctx)
	if err != nil {
		return err
	}
	args := []string{"diff-tree", "-p", "--binary", "--no-color", "--no-ext-diff", "--no-textconv", "-M"}
	if prefix != "." {
		// The lines that describe a rename take no prefix.
		args = append(args, "--no-renames", "--src-prefix="+path.Join("a", prefix)+"/", "--dst-prefix="+path.Join("b", prefix)+"/")
	}
	return t.Git().WithEnv("GIT_LITERAL_PATHSPECS=1").Stream(ctx, patch, slices.Concat(args, []string{work.From, work.To, "--"}, paths)...)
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
