package checkout

import (
	"context"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/layout"
	"github.com/berth/berth/session/internal/project"
)

// Layout looks at the host as it is now. It makes the directories that are to be
// mounted or mounted on, which an engine would make as root.
func (c *Host) Layout(o layout.Options) (layout.Layout, error) {
	b := &layout.Builder{Options: o, HostPath: c.HostPath, Dir: c.Dir, Warn: c.Caller.Warn}
	b.Layout.Volumes = []backends.Volume{{Name: "home", Target: guest.Home}}
	var err error
	switch {
	case c.SharesUserTree():
		err = c.layOutShared(b)
	case c.HasWorktree():
		err = c.layOutWorktree(b)
	default:
		b.Layout.Volumes = append(b.Layout.Volumes, backends.Volume{Name: "workspace", Target: c.Workspace})
	}
	if err == nil {
		err = b.Finish()
	}
	return b.Layout, err
}

func (c *Host) layOutShared(b *layout.Builder) error {
	b.Mount(c.HostPath, c.Workspace, false)
	if len(c.Repos) == 0 {
		return nil
	}
	top := c.Repos[0]
	if !backends.Within(top.CommonDir, c.HostPath) {
		b.Mount(top.CommonDir, top.CommonDir, false)
	}
	for _, r := range c.Repos {
		for _, store := range r.Stores {
			if !backends.WithinAny(store, []string{c.HostPath, top.CommonDir}) {
				b.Mount(store, store, true)
			}
		}
	}
	if !b.Options.GitGuard {
		return nil
	}
	return b.Guard(project.Location{Tree: c.HostPath, GitDir: top.GitDir, CommonDir: top.CommonDir}, func(p string) string { return p })
}

func (c *Host) layOutWorktree(b *layout.Builder) error {
	b.Mount(c.HostPath, c.Workspace, false)
	for i, r := range c.Repos {
		b.Mount(c.ownPath("git", i), r.GitDir, false)
		b.Mount(c.ownPath("gitfile", i), path.Join(c.TreeOf(r), ".git"), true)
		b.Watch(path.Join(c.TreeOf(r), ".git"), "the worktree's .git file", "change")
		for _, store := range r.Stores {
			if c.Pooled {
				b.Mount(c.pool(i).Objects(), store, true)
			} else {
				b.Mount(store, store, true)
			}
		}
		if err := layOutLFS(b, r); err != nil {
			return err
		}
	}
	return nil
}

// layOutLFS shows the host's large files beside the store that a worktree borrows from, which is where git-lfs looks for them.
func layOutLFS(b *layout.Builder, r Repo) error {
	inside := filepath.Dir(r.Stores[0])
	onHost := inside
	if !fileset.Exists(r.Stores[0]) {
		onHost = r.CommonDir // the project has moved
	}
	if !r.LFS || !fileset.Exists(onHost) {
		return nil
	}
	b.Mount(filepath.Join(onHost, "lfs", "objects"), filepath.Join(inside, "lfs", "objects"), true)
	return os.MkdirAll(filepath.Join(onHost, "lfs", "objects"), 0o777)
}

// CheckUntracked refuses to cover files that git tracks. Their history would give
// them away, and a commit inside would record them as emptied.
func (c *Host) CheckUntracked(ctx context.Context, o layout.Options) error {
	globs := slices.Concat(o.Hide, o.Private)
	if len(globs) == 0 || len(c.Repos) == 0 || c.Repos[0].Path != "." || c.Tree == c.CommonDir || c.Repos[0].Base == "" {
		return nil
	}
	h, err := c.open(ctx, c.CommonDir)
	if err != nil {
		return err
	}
	tracked, err := h.Fields(ctx, "ls-tree", "-r", "-z", "--name-only", "--full-tree", c.Repos[0].Base)
	for _, glob := range globs {
		covered := slices.DeleteFunc(slices.Clone(tracked), func(name string) bool { return !fileset.Covers([]string{glob}, name) })
		if len(covered) > 0 {
			return fileset.Errorf(protocol.KindRefused, covered, "%s cannot be hidden or private, because git tracks %s", glob).
				WithHint("the sandbox can read the history; untrack those files, or narrow the glob")
		}
	}
	return err
}
