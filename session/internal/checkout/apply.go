package checkout

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// Apply puts the work since the base in the user's tree, uncommitted and
// unstaged. It is merged with the files as they are on disk, so the user's own
// changes stay, and a conflict changes nothing. at is where the user is.
func (c *Live) Apply(ctx context.Context, at project.Location, paths []string) (protocol.ApplyResult, error) {
	result := protocol.ApplyResult{Paths: []string{}}
	main, all, err := c.mainRepo(ctx)
	if err == nil {
		result.Alerts, err = c.Alerts(ctx)
	}
	if err != nil || c.SharesUserTree() {
		return result, err
	}
	top := c.Tree
	if at.CommonDir == c.CommonDir && !backends.Within(at.Tree, c.Worktrees) {
		top = at.Tree
	}
	// Every repository's part is worked out before any is written.
	var steps []*applying
	for _, f := range all {
		chosen, wanted := f.choose(paths)
		if below, ok := strings.CutPrefix(c.dir(f.Repo), c.dir(main.Repo)); wanted && (below == "" || f.Submodule && below[0] == '/') && ok {
			a := &applying{Live: c, found: f, tree: top + below}
			defer a.cleanUp()
			if err := a.prepare(ctx, chosen); err != nil {
				return result, err
			}
			steps = append(steps, a)
		}
	}
	if len(paths) > 0 && !slices.ContainsFunc(steps, func(a *applying) bool { return len(a.differences) > 0 }) {
		return result, aboutPaths(protocol.KindNotFound, paths, "%s has no change to %s", c.Name)
	}
	c.Repos = slices.Clone(c.Repos)
	for _, a := range steps {
		written, err := a.write(context.WithoutCancel(ctx))
		if result.Paths = append(result.Paths, written...); err != nil {
			return result, err
		}
		if result.Alerts = tidy(append(result.Alerts, c.alertsAmong(a.differences, a.found)...)); a.index >= 0 && len(a.differences) > 0 {
			c.Repos[a.index].Applied = a.record
		}
	}
	return result, c.Save(c.State)
}

// applying is one repository's part. Its trees hold only the paths that the sandbox changed.
type applying struct {
	*Live
	found
	tree string

	host        *git.Host
	differences []git.Difference
	// work is a commit of the sandbox's files, and record the next value of Applied.
	work, record string
	// disk is git on the user's tree, with a scratch index that holds the tree onDisk.
	disk           git.Repo
	scratch        []string
	onDisk, wanted string
	// edits lead from the one to the other.
	edits []git.Difference
}

func (a *applying) cleanUp() {
	for _, index := range a.scratch {
		_ = os.Remove(index) // git may never have written it
	}
}

// newIndex is in the git directory, which a sandbox that shares the tree sees too.
func (a *applying) newIndex(gitDir string) string {
	a.scratch = append(a.scratch, filepath.Join(gitDir, "berth-index-"+rand.Text()))
	return a.scratch[len(a.scratch)-1]
}

func (a *applying) prepare(ctx context.Context, chosen []string) (err error) {
	if a.host, err = a.destination(ctx, a.found); err != nil {
		return err
	}
	point, err := a.snapshotToHost(ctx)
	if err != nil {
		return err
	}
	differences, err := a.host.Differences(ctx, point, a.work, chosen...)
	if err != nil {
		return err
	}
	differences = slices.DeleteFunc(differences, func(d git.Difference) bool { return d.Old.Mode == git.ModeGitlink || d.New.Mode == git.ModeGitlink })
	past, withdrawn, err := a.recall(ctx, point, differences, chosen)
	if a.differences = slices.Concat(differences, withdrawn); err != nil || len(a.differences) == 0 {
		return err
	}
	if err := errors.Join(a.remember(ctx, past, differences, withdrawn), a.readDisk(ctx)); err != nil {
		return err
	}
	conflicts, err := a.merge(ctx)
	if conflicts != nil && len(past) > 0 {
		for i, d := range a.differences {
			switch earlier, ok := past[d.Path]; {
			case !ok || !slices.Contains(conflicts, d.Path):
			case i < len(differences):
				// What was applied before is on disk, and conflicts with later work on the same lines.
				a.differences[i].Old = earlier.New
			default:
				// The user has built on what the sandbox took back.
				a.differences[i].New = d.Old
			}
		}
		conflicts, err = a.merge(ctx)
	}
	for i, name := range conflicts {
		conflicts[i] = a.shown(name)
	}
	if conflicts != nil {
		return aboutPaths(protocol.KindConflict, conflicts, "%s conflicts with the files in %s, and nothing was changed: %s", a.Name, a.tree).
			WithHint("name the other paths to apply only those, or commit your changes and run `berth update %s`", a.Name)
	}
	if err == nil {
		a.edits, err = a.host.Differences(ctx, a.onDisk, a.wanted)
	}
	if err != nil {
		return err
	}
	return checkRoom(ctx, a.host, a.tree, a.host.Dir, a.edits)
}

// snapshotToHost brings a snapshot to the host, and returns what to compare it with.
func (a *applying) snapshotToHost(ctx context.Context) (point string, err error) {
	inside := a.inside(a.Repo)
	tree, treeErr := a.snapshot(ctx, a.Repo)
	point, pointErr := a.forkPoint(ctx, a.Repo)
	if err := errors.Join(treeErr, pointErr); err != nil {
		return "", err
	}
	parent := point
	if a.Base == "" {
		parent = ""
	}
	if a.work, err = inside.Scaffold(ctx, tree, parent); err != nil {
		return "", err
	}
	return point, a.receive(ctx, a.host, a.Repo, []string{a.work}, []string{parent})
}

// readDisk makes a tree of what the user has at the changed paths, ignored or not, and of whatever is in their way.
func (a *applying) readDisk(ctx context.Context) error {
	repo, at, err := a.userTree(ctx, a.host, a.tree)
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(a.tree)
	if err != nil {
		return err
	}
	defer root.Close()
	var present []string
	for _, d := range a.differences {
		name, info := obstacle(root, d.Path)
		if info != nil && !info.IsDir() {
			present = append(present, name)
		} else if info != nil {
			err = errors.Join(err, fs.WalkDir(root.FS(), name, func(name string, entry fs.DirEntry, err error) error {
				if err == nil && !entry.IsDir() {
					present = append(present, name)
				}
				return err
			}))
		}
	}
	a.disk = withIndex(repo, a.newIndex(at.GitDir))
	if err := cmp.Or(err, a.disk.WithInput(strings.Join(present, "\x00")).Run(ctx, dense("update-index", "--add", "-z", "--stdin")...)); err != nil {
		return err
	}
	a.onDisk, err = a.disk.ID(ctx, dense("write-tree")...)
	return err
}

// obstacle returns what is at a path, or the first thing above it that is not a directory.
func obstacle(root *os.Root, name string) (string, fs.FileInfo) {
	if parent := path.Dir(name); parent != "." {
		if above, info := obstacle(root, parent); info == nil || !info.IsDir() {
			return above, info
		}
	}
	info, _ := root.Lstat(name) // nil if nothing is there
	return name, info
}

// dense keeps the rules of a sparse checkout from a scratch index.
func dense(args ...string) []string {
	return append([]string{"-c", "core.sparseCheckout=false"}, args...)
}

// merge sets wanted to the three-way merge of the disk and the differences.
func (a *applying) merge(ctx context.Context) (conflicts []string, err error) {
	base, work, err := a.commitSides(ctx, a.differences)
	if err != nil {
		return nil, err
	}
	ours, err := a.host.Scaffold(ctx, a.onDisk, base)
	if err != nil {
		return nil, err
	}
	// These trees are too partial to tell a renamed directory by.
	merger := a.merger(a.host).WithEnv("GIT_CONFIG_PARAMETERS='merge.directoryRenames=false'")
	a.wanted, conflicts, err = merger.MergeTree(ctx, ours, work)
	for i, name := range conflicts {
		// Git names the file that a directory displaced after the side that it came from.
		if end := strings.LastIndex(name, "~"); end > 0 && git.IsID(name[end+1:]) {
			conflicts[i] = name[:end]
		}
	}
	return conflicts, err
}

// write fails, and changes nothing, if a file is no longer as readDisk found it.
func (a *applying) write(ctx context.Context) (written []string, err error) {
	if len(a.differences) == 0 {
		return nil, nil
	}
	if err := a.disk.Run(ctx, dense("read-tree", "-m", "-u", a.onDisk, a.wanted)...); err != nil {
		return nil, err
	}
	for _, d := range a.edits {
		written = append(written, a.shown(d.Path))
	}
	return written, nil
}
