package deps

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/backends/toolchain/relocate"
	"github.com/berth/berth/session/internal/checkout/fileset"
)

// maxGitConfig bounds what is read of a repository's config.
const maxGitConfig = 1 << 20

// placement puts a private copy of one result in a sandbox.
type placement struct {
	Sandbox
	store    *Store
	result   *result
	occasion Occasion
	// only is the one root to place, or "" for all.
	only string
}

// part is a directory of a result that lies within one mount.
type part struct {
	name  string
	mount backends.Mount
}

func (p placement) run(ctx context.Context) error {
	if err := p.makeRoom(ctx); err != nil {
		return err
	}
	files := p.result.files()
	if p.canRename() {
		p.store.askForSpares(p.result)
		var err error
		if files, err = p.store.take(ctx, p.result); err != nil {
			return err
		}
		defer p.store.discard(files)
	}
	root, err := os.OpenRoot(files)
	if err != nil {
		return err
	}
	defer root.Close()
	originals, err := os.OpenRoot(p.result.files())
	if err != nil {
		return err
	}
	defer originals.Close()
	// A file that the sandbox has already is not replaced, and so must not be rewritten either.
	rewrites, err := p.rewrites(ctx, originals)
	if err != nil {
		return err
	}
	for _, each := range p.parts() {
		if err := p.placePart(ctx, root, each); err != nil {
			return err
		}
	}
	if err := p.apply(ctx, rewrites); err != nil {
		return err
	}
	return p.configureGit(ctx)
}

// canRename reports whether most of the result goes to the store's own file system, so that a spare saves time.
func (p placement) canRename() bool {
	device := func(dir string) any {
		if info, err := os.Stat(dir); err == nil {
			return info.Sys().(*syscall.Stat_t).Dev
		}
		return nil
	}
	return slices.ContainsFunc(p.parts(), func(each part) bool {
		return backends.Within(each.name, p.result.MainRoot) && each.mount.Source != "" && device(each.mount.Source) == device(p.store.dir)
	})
}

// covers reports whether a path of the result is to be placed.
func (p placement) covers(name string) bool {
	_, isOwn := p.ownMount(p.abs(name))
	return isOwn && (p.only == "" || backends.Within(name, p.only))
}

func (p placement) makeRoom(ctx context.Context) error {
	dirs := slices.DeleteFunc(slices.Clone(p.result.Dirs), func(name string) bool { return !p.covers(name) })
	if err := p.removeDependencies(ctx, dirs, nil); err != nil {
		return err
	}
	// All else that a sandbox has stays. A stale one has its own versions of the files that it was given, and an earlier install's output.
	var replaced []string
	switch p.occasion {
	case Created:
		replaced = p.result.Replaces
	case Stale:
		replaced = slices.DeleteFunc(slices.Clone(p.result.Loose), func(name string) bool { return slices.Contains(p.result.Replaces, name) })
	}
	var removals []change
	for _, name := range replaced {
		if p.covers(name) {
			removals = append(removals, change{Entry: snapshot.Entry{Path: p.abs(name)}})
		}
	}
	return p.apply(ctx, removals)
}

// parts lists the roots and the mounts within them, the innermost first.
func (p placement) parts() (parts []part) {
	for root, dir := range p.roots() {
		targets := []string{dir}
		for _, volume := range p.Instance.Spec.Volumes {
			if volume.Target != dir && backends.Within(volume.Target, dir) {
				targets = append(targets, volume.Target)
			}
		}
		for _, target := range targets {
			if name := root + target[len(dir):]; p.covers(name) {
				mount, _ := p.ownMount(target)
				parts = append(parts, part{name, mount})
			}
		}
	}
	slices.SortFunc(parts, func(a, b part) int { return cmp.Compare(len(b.name), len(a.name)) })
	return parts
}

// placePart brings a part to the top of its mount under a new name, and has the guest move the files to their places.
// So the host follows no path that the sandbox could have changed, and a virtual machine's caches stay true.
func (p placement) placePart(ctx context.Context, files *os.Root, each part) error {
	// An install may have made a link on the way, which a rename would follow out of the copy.
	source := filepath.Join(files.Name(), each.name)
	if resolved, _, _ := backends.Trace(source); resolved != source || !fileset.IsDir(source) {
		return nil
	}
	name := snapshot.StagedPrefix + "deps-" + rand.Text()[:8]
	staged := path.Join(each.mount.Target, name)
	isPrivateCopy := files.Name() != p.result.files()
	if !isPrivateCopy || each.mount.Source == "" || os.Rename(source, filepath.Join(each.mount.Source, name)) != nil {
		if _, err := p.Guest.CopyIn(ctx, archive.Place{Root: files, Path: each.name}, staged, ""); err != nil {
			return err
		}
	}
	return p.Guest.Merge(ctx, staged, p.abs(each.name))
}

func (p placement) moves() []relocate.Move {
	return append(slices.Clone(p.result.Moves), relocate.Move{From: p.result.Workspace, To: p.Workspace})
}

// rewrites returns the files that hold a path which is another in this sandbox, with their new contents.
func (p placement) rewrites(ctx context.Context, files *os.Root) (changes []change, err error) {
	if p.result.Workspace == p.Workspace && len(p.result.Moves) == 0 {
		return nil, nil
	}
	var names, paths []string
	for _, name := range p.result.Mentions {
		if p.covers(name) {
			names, paths = append(names, name), append(paths, p.abs(name))
		}
	}
	there, err := p.Guest.StatFiles(ctx, paths)
	if err != nil {
		return nil, err
	}
	for i, name := range names {
		if there[i].Mode != 0 {
			continue
		}
		info, err := files.Lstat(name)
		if err != nil {
			return nil, err
		}
		entry := snapshot.Entry{Path: paths[i], Mode: snapshot.Link | 0o777, ModTime: info.ModTime().UnixNano()}
		if info.Mode().IsRegular() {
			entry.Mode = snapshot.File | snapshot.Mode(info.Mode().Perm())
		}
		changes = append(changes, change{entry, func() ([]byte, error) {
			content, err := readEntry(files, name, info)
			if info.Mode().IsRegular() {
				return relocate.File(entry.Path, content, p.moves()), err
			}
			return []byte(relocate.Link(string(content), p.moves())), err
		}})
	}
	return changes, nil
}

// configureGit is for a new repository alone. Any other has the settings, or has dropped them.
func (p placement) configureGit(ctx context.Context) error {
	if p.result.GitConfig == "" || p.occasion != Created || p.only != "" || p.gitDir() == "" {
		return nil
	}
	old, err := p.readGitConfig(ctx)
	if err != nil {
		return err
	}
	added := relocate.File("config", []byte(p.result.GitConfig), p.moves())
	_, err = p.Guest.Write(ctx, p.gitDir()+"/config", strings.NewReader(old+"\n"+string(added)))
	return err
}

func (s Sandbox) readGitConfig(ctx context.Context) (string, error) {
	read, err := s.Guest.Read(ctx, s.gitDir()+"/config", 0, maxGitConfig)
	if err == nil && !read.EOF {
		err = errors.New("the repository's config is too long")
	}
	return string(read.Data), err
}
