package deps

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/backends/toolchain/relocate"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/deps/filetree"
	"github.com/berth/berth/session/internal/store"
)

// manifest describes a result. A path in it begins with the name of a root, such as "workspace/node_modules".
type manifest struct {
	Format  int    `json:"format"`
	Project string `json:"project"`
	// What names it for the user.
	What   string           `json:"what"`
	Limits store.DepsLimits `json:"limits"`

	// Key stands for all that has decided its contents, and Family for all but the project's files.
	Key    string `json:"key"`
	Family string `json:"family"`
	// Commit, if it is set, is the only one whose sandboxes may start from it, and Ancestor one that they must have in their history.
	Commit   string `json:"commit,omitempty"`
	Ancestor string `json:"ancestor,omitempty"`
	// Basis has the digests of the files that a copy of the user's dependencies was installed from.
	Basis map[string]string `json:"basis,omitempty"`
	// Given has those of the untracked files that an install has seen, and that a new sandbox must have too.
	Given map[string]string `json:"given,omitempty"`

	// Workspace is where it was installed, and Moves are other directories that have another path in a sandbox.
	Workspace string          `json:"workspace"`
	Moves     []relocate.Move `json:"moves,omitempty"`
	// Mentions are the text files and links that hold one of those paths.
	Mentions snapshot.Paths `json:"mentions,omitempty"`
	// Dirs are its directories of dependencies. Loose has the first of its other files in the workspace.
	Dirs  snapshot.Paths `json:"dirs,omitempty"`
	Loose snapshot.Paths `json:"loose,omitempty"`
	// Replaces are the files that a new sandbox has, and that the install has changed or deleted.
	Replaces snapshot.Paths `json:"replaces,omitempty"`
	// GitConfig has the settings that the install has added to the repository.
	GitConfig string `json:"gitConfig,omitempty"`
	// Note is for the user of each sandbox that starts from it.
	Note string `json:"note,omitempty"`

	// Size is that of its files together, and MainRoot the root that has most of that.
	Size     int64  `json:"size"`
	MainRoot string `json:"mainRoot"`
}

// maxRewritten is the size above which a file is not searched for paths.
const maxRewritten = 4 << 20

const maxLoose = 1000

// outputAge is taken off the times of build output, so that its order stays and every source is newer. A sandbox at another
// commit, whose files may be older than the build, must not take that for current.
const outputAge = 10 * 365 * 24 * time.Hour

var outputGlobs = func() (globs []string) {
	for _, m := range toolchain.Table {
		for _, p := range m.Projects {
			for glob := range strings.FieldsSeq(p.Outputs) {
				globs = append(globs, path.Join(workspaceRoot, glob))
			}
		}
	}
	return globs
}()

// isCommonPath reports whether a workspace has a path such as /app, which packages' own text may hold for other reasons.
func isCommonPath(workspace string) bool { return path.Dir(workspace) == "/" }

// isGenerated reports whether a file is one that managers write, and no part of a package.
func isGenerated(name string) bool {
	return toolchain.Matches("bin .bin", path.Base(path.Dir(name))) ||
		toolchain.Matches("*.pth *.egg-link __editable__* _editable_impl_* direct_url.json pyvenv.cfg .modules.yaml .pnpm-*", path.Base(name))
}

// index completes the manifest from the result's files.
func (m *manifest) index(ctx context.Context, files *os.Root) error {
	m.Format = store.Format
	paths := []string{m.Workspace}
	for _, move := range m.Moves {
		paths = append(paths, move.From)
	}
	// An install's result is used only at such a path, but the user's own tree cannot be copied in any other way.
	onlyGenerated := isCommonPath(m.Workspace) && m.Basis != nil
	var mu sync.Mutex
	sizes := map[string]int64{}
	err := filetree.Walk(ctx, files, ".", func(dir *os.Root, name string, info fs.FileInfo) error {
		if info.IsDir() {
			return nil
		}
		isFile, mentions := info.Mode().IsRegular(), false
		if !isFile || info.Size() <= maxRewritten && (!onlyGenerated || isGenerated(name)) {
			content, err := readEntry(dir, info.Name(), info)
			if err != nil {
				return err
			}
			mentions = isFile && relocate.Mentions(content, paths) || !isFile && backends.WithinAny(string(content), paths)
		}
		mu.Lock()
		root, _, _ := strings.Cut(name, "/")
		m.Size, sizes[root] = m.Size+info.Size(), sizes[root]+info.Size()
		if mentions {
			m.Mentions = append(m.Mentions, name)
		}
		if len(m.Loose) < maxLoose && backends.Within(name, workspaceRoot) && !backends.WithinAny(name, m.Dirs) {
			m.Loose = append(m.Loose, name)
		}
		mu.Unlock()
		if isFile && m.Basis == nil && fileset.Covers(outputGlobs, name) {
			return dir.Chtimes(info.Name(), time.Time{}, info.ModTime().Add(-outputAge))
		}
		return nil
	})
	for root, size := range sizes {
		if size > sizes[m.MainRoot] {
			m.MainRoot = root
		}
	}
	slices.Sort(m.Mentions)
	return err
}

// readEntry returns a file's content, or a link's target.
func readEntry(dir *os.Root, name string, info fs.FileInfo) ([]byte, error) {
	if info.Mode().IsRegular() {
		return dir.ReadFile(name)
	}
	target, err := dir.Readlink(name)
	return []byte(target), err
}

// checkWhole checks a copy of the files that is older than the machine's last start. Copies are not flushed, since that would
// take longer than making them, so a loss of power can leave files empty. It gives the directory the present time.
func (m *manifest) checkWhole(ctx context.Context, dir string) error {
	var uptime unix.Timespec
	info, err := os.Stat(dir)
	if err := errors.Join(err, unix.ClockGettime(unix.CLOCK_MONOTONIC, &uptime)); err != nil {
		return err
	}
	if time.Since(info.ModTime()) < time.Duration(uptime.Nano()) {
		return nil
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	var size atomic.Int64
	err = filetree.Walk(ctx, root, ".", func(_ *os.Root, _ string, info fs.FileInfo) error {
		if !info.IsDir() {
			size.Add(info.Size())
		}
		return nil
	})
	if err != nil || size.Load() != m.Size {
		return errors.Join(err, errors.New("the copy is not whole"))
	}
	return os.Chtimes(dir, time.Time{}, time.Now())
}
