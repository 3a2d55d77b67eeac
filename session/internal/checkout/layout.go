package checkout

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/project"
)

// LayoutOptions are the options that shape a Layout. They are recorded.
type LayoutOptions struct {
	Mounts   []backends.Mount `json:"mounts,omitempty"`
	Hide     []string         `json:"hide,omitempty"`
	Private  []string         `json:"private,omitempty"`
	GitGuard bool             `json:"gitGuard"`
	// Program is berth's own executable, which the host will run again.
	Program string `json:"program,omitempty"`
}

// Layout is what an instance needs to show the checkout.
type Layout struct {
	Mounts  []backends.Mount
	Volumes []backends.Volume
	// Sentinels are to be watched while the instance runs.
	Sentinels []Sentinel
	// Covered are the hidden and private paths, relative to the workspace.
	Covered []string
}

// Sentinel is a host path whose making or replacing takes a guard away. A mount
// over one file is lost when the host renames another into its place.
type Sentinel struct {
	Path   string `json:"path"`
	Reason string `json:"reason"`
}

const untilRestart = " was replaced on the host, so the sandbox can %s it until its next start"

func (l *Layout) mount(source, target string, readOnly bool) {
	l.Mounts = slices.DeleteFunc(l.Mounts, func(m backends.Mount) bool { return m.Target == target })
	l.Mounts = append(l.Mounts, backends.Mount{Source: source, Target: target, ReadOnly: readOnly})
}

func (l *Layout) watch(hostPath, what, verb string) {
	l.Sentinels = append(l.Sentinels, Sentinel{hostPath, what + strings.Replace(untilRestart, "%s", verb, 1)})
}

// Layout looks at the host as it is now. It makes the directories that are to be
// mounted or mounted on, which an engine would make as root.
func (c *Host) Layout(w LayoutOptions) (Layout, error) {
	l := Layout{Volumes: []backends.Volume{{Name: "home", Target: guest.Home}}}
	var err error
	switch {
	case c.SharesUserTree():
		err = c.layOutShared(&l, w)
	case c.HasWorktree():
		err = c.layOutWorktree(&l)
	default:
		l.Volumes = append(l.Volumes, backends.Volume{Name: "workspace", Target: c.Workspace})
	}
	if err == nil && c.FilesOnHost() {
		err = errors.Join(c.hide(&l, w), c.makePrivate(&l, w))
	}
	for _, m := range w.Mounts {
		if err == nil {
			err = c.addMount(&l, m, w)
		}
	}
	guardProgram(&l, w.Program)
	return l, err
}

func (c *Host) layOutShared(l *Layout, w LayoutOptions) error {
	l.mount(c.HostPath, c.Workspace, false)
	if len(c.Repos) == 0 {
		return nil
	}
	top := c.Repos[0]
	if !backends.Within(top.CommonDir, c.HostPath) {
		l.mount(top.CommonDir, top.CommonDir, false)
	}
	for _, r := range c.Repos {
		for _, store := range r.Stores {
			if !backends.WithinAny(store, []string{c.HostPath, top.CommonDir}) {
				l.mount(store, store, true)
			}
		}
	}
	if !w.GitGuard {
		return nil
	}
	return c.guard(l, project.Location{Tree: c.HostPath, GitDir: top.GitDir, CommonDir: top.CommonDir}, func(p string) string { return p })
}

func (c *Host) layOutWorktree(l *Layout) error {
	l.mount(c.HostPath, c.Workspace, false)
	for i, r := range c.Repos {
		l.mount(c.ownPath("git", i), r.GitDir, false)
		l.mount(c.ownPath("gitfile", i), path.Join(c.dir(r), ".git"), true)
		l.watch(path.Join(c.dir(r), ".git"), "the worktree's .git file", "change")
		for _, store := range r.Stores {
			l.mount(store, store, true)
		}
		// git-lfs looks for this beside each store that it borrows from.
		if large := filepath.Join(filepath.Dir(r.Stores[0]), "lfs", "objects"); r.LFS {
			if err := os.MkdirAll(large, 0o777); err != nil {
				return err
			}
			l.mount(large, large, true)
		}
	}
	return nil
}

func (c *Host) addMount(l *Layout, m backends.Mount, w LayoutOptions) error {
	taken := slices.ContainsFunc(l.Mounts, func(other backends.Mount) bool { return other.Target == m.Target }) ||
		slices.ContainsFunc(l.Volumes, func(v backends.Volume) bool { return v.Target == m.Target })
	if taken {
		return protocol.Errorf(protocol.KindInvalidParams, "cannot mount %s at %s, where the sandbox has something already", m.Source, m.Target).
			WithHint("name another place, as in %s:/mnt/%s", m.Source, filepath.Base(m.Source))
	}
	if c.FilesOnHost() && backends.Within(m.Target, c.Workspace) {
		if err := makeMountPoint(c.HostPath, m.Target[len(c.Workspace)+1:], isDir(m.Source)); err != nil {
			return err
		}
	}
	if l.Mounts = append(l.Mounts, m); m.ReadOnly || !w.GitGuard {
		return nil
	}
	// The directory may be a repository, or hold several.
	entries, _ := os.ReadDir(m.Source) // none if it is a file
	trees := []string{m.Source}
	for _, entry := range entries {
		if entry.IsDir() {
			trees = append(trees, filepath.Join(m.Source, entry.Name()))
		}
	}
	for _, tree := range trees {
		if at := project.At(tree); at.GitDir != "" {
			err := c.guard(l, at, func(hostPath string) string {
				if !backends.Within(hostPath, m.Source) {
					return ""
				}
				return m.Target + hostPath[len(m.Source):]
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *Host) hide(l *Layout, w LayoutOptions) error {
	names, err := findGlobs(c.HostPath, w.Hide, w.Private)
	if err != nil || len(names) == 0 {
		return err
	}
	emptyFile, emptyDir := filepath.Join(c.Dir, "empty-file"), filepath.Join(c.Dir, "empty-dir")
	if !exists(emptyFile) {
		if err := errors.Join(os.MkdirAll(emptyDir, 0o755), os.WriteFile(emptyFile, nil, 0o644)); err != nil {
			return err
		}
	}
	for _, name := range names {
		// A link to somewhere outside the workspace leads nowhere inside.
		hidden, _ := filepath.EvalSymlinks(filepath.Join(c.HostPath, name))
		if !backends.Within(hidden, c.HostPath) || hidden == c.HostPath {
			continue
		}
		if isDir(hidden) {
			l.mount(emptyDir, hidden, true)
		} else {
			l.mount(emptyFile, hidden, true)
		}
		l.watch(hidden, "this hidden path", "read")
		l.Covered = append(l.Covered, hidden[len(c.HostPath)+1:])
	}
	return nil
}

func (c *Host) makePrivate(l *Layout, w LayoutOptions) error {
	names, err := findPrivate(c.HostPath, w.Private)
	for _, name := range names {
		if covers(w.Hide, name) {
			continue
		}
		if err := makeMountPoint(c.HostPath, name, true); err != nil {
			return protocol.Errorf(protocol.KindRefused, "cannot make %s private: %v", name, err)
		}
		l.Volumes = append(l.Volumes, backends.VolumeFor(path.Join(c.Workspace, name)))
		l.watch(filepath.Join(c.HostPath, name), "this private directory", "write to")
		l.Covered = append(l.Covered, name)
	}
	return err
}

func makeMountPoint(top, name string, dir bool) error {
	root, err := os.OpenRoot(top)
	if err != nil {
		return err
	}
	defer root.Close()
	switch info, err := root.Lstat(name); {
	case err == nil && (info.IsDir() != dir || info.Mode()&fs.ModeSymlink != 0):
		return errors.New("something of another kind is in its place")
	case err == nil:
		return nil
	case dir:
		return root.MkdirAll(name, 0o777)
	default:
		return errors.Join(root.MkdirAll(path.Dir(name), 0o777), root.WriteFile(name, nil, 0o666))
	}
}

// CheckUntracked refuses to cover files that git tracks. Their history would give
// them away, and a commit inside would record them as emptied.
func (c *Host) CheckUntracked(ctx context.Context, w LayoutOptions) error {
	if len(c.Repos) == 0 || c.Repos[0].Path != "." || c.Tree == c.CommonDir || c.Repos[0].Base == "" {
		return nil
	}
	for _, glob := range slices.Concat(w.Hide, w.Private) {
		h, err := c.open(ctx, c.CommonDir)
		if err != nil {
			return err
		}
		tracked, err := h.Fields(ctx, "ls-tree", "-r", "-z", "--name-only", "--full-tree", c.Repos[0].Base)
		if tracked = slices.DeleteFunc(tracked, func(name string) bool { return !covers([]string{glob}, name) }); len(tracked) > 0 {
			return aboutPaths(protocol.KindRefused, tracked, "%s cannot be hidden or private, because git tracks %s", glob).
				WithHint("the sandbox can read the history; untrack those files, or narrow the glob")
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func isDir(name string) bool {
	info, err := os.Stat(name)
	return err == nil && info.IsDir()
}
