// Package layout works out the mounts and volumes that show a checkout in a sandbox,
// and those that hide or guard parts of it.
package layout

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/project"
)

// Options shape a Layout. They are stored in the sandbox's record.
type Options struct {
	Mounts   []backends.Mount `json:"mounts,omitempty"`
	Hide     []string         `json:"hide,omitempty"`
	Private  []string         `json:"private,omitempty"`
	GitGuard bool             `json:"gitGuard"`
	// Program is berth's own executable, which the host will run again.
	Program string `json:"program,omitempty"`
}

// Sentinel is a host path that takes a guard away if it is created or replaced. A mount
// over one file is lost when the host renames another into its place.
type Sentinel struct {
	Path   string `json:"path"`
	Reason string `json:"reason"`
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

// Builder collects a Layout. The caller adds the checkout's own mounts, and then calls Finish.
type Builder struct {
	Layout  Layout
	Options Options
	// HostPath is the workspace, if that is a host directory. It has the same path inside.
	HostPath string
	// Dir is the sandbox's own directory on the host.
	Dir  string
	Warn func(string)
}

// Mount adds a mount, in place of any other at its target.
func (b *Builder) Mount(source, target string, readOnly bool) {
	others := slices.DeleteFunc(b.Layout.Mounts, func(m backends.Mount) bool { return m.Target == target })
	b.Layout.Mounts = append(others, backends.Mount{Source: source, Target: target, ReadOnly: readOnly})
}

// Watch adds a Sentinel. what names the path for the user, and verb is what the sandbox could do to it.
func (b *Builder) Watch(hostPath, what, verb string) {
	reason := what + " was replaced on the host, so the sandbox can " + verb + " it until its next start"
	b.Layout.Sentinels = append(b.Layout.Sentinels, Sentinel{hostPath, reason})
}

// Finish adds what the options ask for.
func (b *Builder) Finish() error {
	if b.HostPath != "" {
		if err := b.hide(); err != nil {
			return err
		}
		if err := b.makePrivate(); err != nil {
			return err
		}
	}
	for _, m := range b.Options.Mounts {
		if err := b.addMount(m); err != nil {
			return err
		}
	}
	b.guardProgram(b.Options.Program)
	return nil
}

func (b *Builder) addMount(m backends.Mount) error {
	taken := slices.ContainsFunc(b.Layout.Mounts, func(other backends.Mount) bool { return other.Target == m.Target }) ||
		slices.ContainsFunc(b.Layout.Volumes, func(v backends.Volume) bool { return v.Target == m.Target })
	if taken {
		return protocol.Errorf(protocol.KindInvalidParams, "cannot mount %s at %s, where the sandbox has something already",
			m.Source, m.Target).
			WithHint("name another place, as in %s:/mnt/%s", m.Source, filepath.Base(m.Source))
	}
	if b.HostPath != "" && backends.Within(m.Target, b.HostPath) {
		if err := makeMountPoint(b.HostPath, m.Target[len(b.HostPath)+1:], fileset.IsDir(m.Source)); err != nil {
			return err
		}
	}
	b.Layout.Mounts = append(b.Layout.Mounts, m)
	if m.ReadOnly || !b.Options.GitGuard {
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
			err := b.Guard(at, func(hostPath string) string {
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

func (b *Builder) hide() error {
	names, err := fileset.Find(b.HostPath, b.Options.Hide, b.Options.Private)
	if err != nil || len(names) == 0 {
		return err
	}
	emptyFile, emptyDir := filepath.Join(b.Dir, "empty-file"), filepath.Join(b.Dir, "empty-dir")
	if !fileset.Exists(emptyFile) {
		if err := errors.Join(os.MkdirAll(emptyDir, 0o755), os.WriteFile(emptyFile, nil, 0o644)); err != nil {
			return err
		}
	}
	for _, name := range names {
		// A link to somewhere outside the workspace leads nowhere inside.
		hidden, _ := filepath.EvalSymlinks(filepath.Join(b.HostPath, name))
		if !backends.Within(hidden, b.HostPath) || hidden == b.HostPath {
			continue
		}
		if fileset.IsDir(hidden) {
			b.Mount(emptyDir, hidden, true)
		} else {
			b.Mount(emptyFile, hidden, true)
		}
		b.Watch(hidden, "this hidden path", "read")
		b.Layout.Covered = append(b.Layout.Covered, hidden[len(b.HostPath)+1:])
	}
	return nil
}

func (b *Builder) makePrivate() error {
	names, err := fileset.FindPrivate(b.HostPath, b.Options.Private)
	for _, name := range names {
		if fileset.Covers(b.Options.Hide, name) {
			continue
		}
		if err := makeMountPoint(b.HostPath, name, true); err != nil {
			return protocol.Errorf(protocol.KindRefused, "cannot make %s private: %v", name, err)
		}
		b.Layout.Volumes = append(b.Layout.Volumes, backends.VolumeFor(path.Join(b.HostPath, name)))
		b.Watch(filepath.Join(b.HostPath, name), "this private directory", "write to")
		b.Layout.Covered = append(b.Layout.Covered, name)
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
	}
	if err := root.MkdirAll(path.Dir(name), 0o777); err != nil {
		return err
	}
	return root.WriteFile(name, nil, 0o666)
}

// Guard keeps a sandbox from the parts of a writable repository that make the
// host's git run programs. Each git directory becomes a mount point, so that it
// cannot be moved aside. inside gives a host path's place in the sandbox, or "".
func (b *Builder) Guard(at project.Location, inside func(string) string) error {
	g := guardian{b, inside}
	if at.GitDir != filepath.Join(at.Tree, ".git") && !at.IsBare() {
		g.makeReadOnly(filepath.Join(at.Tree, ".git"))
	}
	if inside(at.CommonDir) == "" {
		return nil
	}
	if err := g.gitDir(at.CommonDir); err != nil {
		return err
	}
	// Other worktrees look deleted from inside, and a prune there would drop them.
	worktrees := filepath.Join(at.CommonDir, "worktrees")
	if err := os.MkdirAll(worktrees, 0o777); err != nil {
		return err
	}
	g.makeReadOnly(worktrees)
	if at.GitDir == at.CommonDir {
		return nil
	}
	g.fixInPlace(at.GitDir)
	for _, name := range []string{"commondir", "gitdir", "config.worktree"} {
		g.makeReadOnly(filepath.Join(at.GitDir, name))
	}
	return g.modules(filepath.Join(at.GitDir, "modules"))
}

type guardian struct {
	*Builder
	inside func(string) string
}

func (g guardian) gitDir(dir string) error {
	g.fixInPlace(dir)
	if err := os.MkdirAll(filepath.Join(dir, "hooks"), 0o777); err != nil && !fileset.Exists(filepath.Join(dir, "hooks")) {
		return err
	}
	for _, name := range []string{"hooks", "config", "config.worktree"} {
		g.makeReadOnly(filepath.Join(dir, name))
	}
	g.Layout.Sentinels = append(g.Layout.Sentinels, Sentinel{
		filepath.Join(dir, "commondir"),
		"this file sends the host's git to another directory for its config and hooks; delete it before you run git",
	})
	return g.modules(filepath.Join(dir, "modules"))
}

// modules guards the git directories of submodules, whose names may have slashes.
func (g guardian) modules(dir string) error {
	if info, err := os.Lstat(dir); err != nil || !info.IsDir() {
		return nil //nolint:nilerr // there are none
	}
	if fileset.Exists(filepath.Join(dir, "HEAD")) && fileset.Exists(filepath.Join(dir, "config")) {
		return g.gitDir(dir)
	}
	g.fixInPlace(dir)
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if err == nil {
			err = g.modules(filepath.Join(dir, entry.Name()))
		}
	}
	return err
}

// fixInPlace makes a directory a mount point, which cannot be renamed.
func (g guardian) fixInPlace(dir string) { g.Mount(dir, g.inside(dir), false) }

func (g guardian) makeReadOnly(hostPath string) {
	switch info, err := os.Lstat(hostPath); {
	case err != nil || g.inside(hostPath) == "":
	case info.Mode()&fs.ModeSymlink != 0:
		g.Warn(hostPath + " is a link, so the git guard cannot protect it")
	default:
		g.Mount(hostPath, g.inside(hostPath), true)
		g.Watch(hostPath, "this guarded part of the repository", "change")
	}
}

// guardProgram makes berth's own executable read-only where a sandbox could
// otherwise replace it: ssh and git are told to run it.
func (b *Builder) guardProgram(program string) {
	for _, m := range b.Layout.Mounts {
		if m.ReadOnly || !backends.Within(program, m.Source) || !fileset.Exists(program) {
			continue
		}
		for dir := filepath.Dir(program); len(dir) > len(m.Source); dir = filepath.Dir(dir) {
			b.Mount(dir, m.Target+dir[len(m.Source):], false)
		}
		b.Mount(program, m.Target+program[len(m.Source):], true)
		b.Watch(program, "berth's own program", "change")
		return
	}
}
