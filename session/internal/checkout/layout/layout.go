// Package layout works out the mounts and volumes that show a checkout in a sandbox,
// and those that hide or guard parts of it.
package layout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/guard"
	"github.com/berth/berth/session/internal/project"
	"github.com/berth/berth/session/internal/spelling"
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

// HiddenGlobs is Hide, with the names under which Vim and Emacs keep copies of those files for as long as they are edited.
func (o Options) HiddenGlobs() []string {
	globs := slices.Clone(o.Hide)
	for _, glob := range o.Hide {
		for _, plain := range fileset.ExpandBraces(glob) {
			if dir, name := path.Split(plain); !strings.HasSuffix(name, "*") {
				globs = append(globs, plain+"~", dir+"#"+name+"#", dir+"."+strings.TrimPrefix(name, ".")+".sw[a-p]")
			}
		}
	}
	return globs
}

// Unsearched are the globs of the directories in which nothing is hidden. In a worktree the sandbox installs the dependencies,
// so their files count only for a glob that names their folder.
func (o Options) Unsearched(inWorktree bool) []string {
	globs := slices.Clone(o.Private)
	for _, folder := range []string{"node_modules", "site-packages"} {
		if inWorktree && !slices.ContainsFunc(o.Hide, func(glob string) bool { return strings.Contains(glob, folder) }) {
			globs = append(globs, "**/"+folder)
		}
	}
	return globs
}

// Layout is what an instance needs to show the checkout.
type Layout struct {
	Mounts  []backends.Mount
	Volumes []backends.Volume
	// Guards are to be kept while the instance runs. Hidden paths are not among them, since those come and go.
	Guards []guard.Rule
	// Notes are what the user should know of a new sandbox.
	Notes []string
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
	Dir    string
	Caller backends.Caller
	// Tree is the user's own, which may be HostPath.
	Tree       string
	SetUpFiles guard.SetUpFiles

	// shown are the mounts of the user's directories, in which there may be something to guard.
	shown []backends.Mount
}

// Mount adds a mount, in place of any other at its target.
func (b *Builder) Mount(source, target string, readOnly bool) {
	others := slices.DeleteFunc(b.Layout.Mounts, func(m backends.Mount) bool { return m.Target == target })
	b.Layout.Mounts = append(others, backends.Mount{Source: source, Target: target, ReadOnly: readOnly})
}

// Show is Mount for a directory of the user's.
func (b *Builder) Show(source, target string, readOnly bool) {
	b.Mount(source, target, readOnly)
	b.shown = append(b.shown, backends.Mount{Source: source, Target: target, ReadOnly: readOnly})
}

// ruleFor places a host path in the latest mount that holds it. It reports whether there is one, which is writable.
func (b *Builder) ruleFor(kind guard.Kind, hostPath string) (_ guard.Rule, writable bool) {
	for _, m := range slices.Backward(b.shown) {
		if backends.Within(hostPath, m.Source) {
			return guard.Rule{Kind: kind, Path: hostPath, Top: m.Source, Target: m.Target + hostPath[len(m.Source):]}, !m.ReadOnly
		}
	}
	return guard.Rule{}, false
}

func (b *Builder) mountCover(cover backends.Cover, hostPath string) {
	b.Mount(cmp.Or(cover.Source, hostPath), cover.Target, cover.ReadOnly)
}

func (b *Builder) note(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(b.Layout.Notes, note) {
		b.Layout.Notes = append(b.Layout.Notes, note)
	}
}

// gapAtSave is the one thing that no backend can prevent: an editor, or git, first writes the new content under another name.
const gapAtSave = "a program that keeps looking could read it in the moment that you save it; " +
	"worktree or clone is the checkout for such a secret"

// ShowPointer shows a file of berth's in place of a worktree's .git file, which the user's git obeys.
func (b *Builder) ShowPointer(source, hostPath string) {
	paths := []string{hostPath}
	// A name this short can be covered in every case, so a worktree also works where the file system ignores that.
	if dir := filepath.Dir(hostPath); spelling.Other(hostPath, dir) != "" {
		for _, name := range spelling.OtherCases(filepath.Base(hostPath)) {
			paths = append(paths, filepath.Join(dir, name))
		}
	}
	for _, each := range paths {
		rule, _ := b.ruleFor(guard.Pointer, each)
		rule.Source = source
		b.Layout.Guards = append(b.Layout.Guards, rule)
		b.mountCover(rule.Cover(), each)
	}
}

// Finish adds what the options ask for.
func (b *Builder) Finish(ctx context.Context) error {
	if b.HostPath != "" {
		if err := b.hide(); err != nil {
			return err
		}
		if err := b.makePrivate(); err != nil {
			return err
		}
	}
	for _, m := range b.Options.Mounts {
		if err := b.addMount(ctx, m); err != nil {
			return err
		}
	}
	return b.guardProgram(b.Options.Program)
}

func (b *Builder) addMount(ctx context.Context, m backends.Mount) error {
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
	if err := b.checkShowsNoHidden(m); err != nil {
		return err
	}
	b.Show(m.Source, m.Target, m.ReadOnly)
	switch info, err := os.Stat(m.Source); {
	case m.ReadOnly:
		b.note("the sandbox can read %s, and cannot write it", m.Source)
	case err == nil && info.Mode().Type() == fs.ModeSocket:
		b.note("the sandbox can connect to %s in every network mode, and that is not logged", m.Source)
	default:
		b.note("the sandbox can write and delete what is in %s, and no checkpoint undoes that; `:ro` after a mount makes it read-only",
			m.Source)
	}
	if !b.Options.GitGuard {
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
			if err := b.GuardRepo(ctx, at); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkShowsNoHidden refuses a second view of the user's tree, since only the workspace has masks.
func (b *Builder) checkShowsNoHidden(m backends.Mount) error {
	if b.HostPath == b.Tree && m.Target == m.Source || !fileset.IsDir(m.Source) {
		return nil
	}
	dir, isBelow := strings.CutPrefix(m.Source, b.Tree+"/")
	for _, glob := range b.Options.Hide {
		globs := []string{glob}
		if backends.Within(b.Tree, m.Source) || isBelow && (fileset.LeadsInto(globs, dir) || fileset.Covers(globs, dir)) {
			return protocol.Errorf(protocol.KindRefused, "refusing to mount %s: it could show what %s hides in %s", m.Source, glob, b.Tree).
				WithHint("mount only the directories that the sandbox needs, or narrow the glob")
		}
	}
	return nil
}

func (b *Builder) hide() error {
	if len(b.Options.Hide) == 0 {
		return nil
	}
	if b.HostPath == b.Tree {
		if spelling.IgnoresCase(b.HostPath) {
			return protocol.Errorf(protocol.KindRefused, "%s cannot be hidden in %s: its file system ignores case, and a mount covers one spelling",
				fileset.Summary(b.Options.Hide), b.HostPath).WithHint("use the worktree or clone checkout, which leave those files out")
		}
		b.note("what matches %s stays hidden, but %s", fileset.Summary(b.Options.Hide), gapAtSave)
	}
	inWorktree := b.HostPath != b.Tree
	names, err := fileset.Find(b.HostPath, b.Options.HiddenGlobs(), b.Options.Unsearched(inWorktree))
	if err != nil || len(names) == 0 {
		return err
	}
	if len(names) > guard.MaxHidden {
		return guard.ErrTooManyHidden
	}
	masks := guard.Masks(b.Dir)
	for _, name := range names {
		// A link to somewhere outside the workspace leads nowhere inside.
		hidden, _ := filepath.EvalSymlinks(filepath.Join(b.HostPath, name))
		isOwn := inWorktree && (hidden != filepath.Join(b.HostPath, name) || b.SetUpFiles.Has(b.HostPath, name))
		if isOwn || !backends.Within(hidden, b.HostPath) || hidden == b.HostPath {
			continue
		}
		b.mountCover(masks.Over(hidden, fileset.IsDir(hidden)), hidden)
		b.Layout.Covered = append(b.Layout.Covered, hidden[len(b.HostPath)+1:])
	}
	return masks.Make()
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
		rule, _ := b.ruleFor(guard.Private, path.Join(b.HostPath, name))
		b.Layout.Guards = append(b.Layout.Guards, rule)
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

// guardProgram makes berth's own executable read-only where a sandbox could
// otherwise replace it: ssh and git are told to run it.
func (b *Builder) guardProgram(program string) error {
	file, writable := b.ruleFor(guard.ReadOnly, program)
	if !writable || !fileset.Exists(program) {
		return nil
	}
	if refusal := guard.CheckSpelling(program, file.Top); refusal != nil {
		return refusal.WithHint("install berth outside the directories that sandboxes can write")
	}
	b.pinAbove(file)
	b.Layout.Guards = append(b.Layout.Guards, file)
	b.mountCover(file.Cover(), program)
	return nil
}

// pinAbove keeps the directories that lead to a guarded file from being moved aside with it.
func (b *Builder) pinAbove(file guard.Rule) {
	for dir := filepath.Dir(file.Path); len(dir) > len(file.Top); dir = filepath.Dir(dir) {
		if pinned, _ := b.ruleFor(guard.Pinned, dir); !b.isGuarded(pinned.Target) {
			b.Layout.Guards = append(b.Layout.Guards, pinned)
			b.mountCover(pinned.Cover(), dir)
		}
	}
}

func (b *Builder) isGuarded(target string) bool {
	return slices.ContainsFunc(b.Layout.Guards, func(rule guard.Rule) bool { return rule.Target == target })
}
