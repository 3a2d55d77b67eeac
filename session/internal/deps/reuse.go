package deps

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/deps/filetree"
	"github.com/berth/berth/session/internal/deps/installed"
)

// usersOwn is what the user's tree has installed for one kind of project.
type usersOwn struct {
	installed.Found
	tree *os.Root
	// hide are the globs of the files that must not come along.
	hide      []string
	exposures func() ([]Exposure, error)
}

// stamp changes with any of the files.
type stamp struct {
	sum  uint64
	size int64
	// hidden are the files that are left out for the user's sake.
	hidden []string
}

// findUsers returns a copy of the user's dependencies that fits the sandbox, or nil. That may be one which was made earlier.
// An error says why the user's present ones will not do.
func (j *Job) findUsers(ctx context.Context, kind toolchain.Kind) (*result, error) {
	// A copy that lacks something is better than none, but no substitute for an install.
	family := Digest(j.Project, j.Tree, kind.Manager, j.plan().Tools, j.Instance.Layout.Hide, len(j.plan().Install) > 0)
	r, err := j.copyUsers(ctx, kind, family)
	if r != nil || ctx.Err() != nil {
		return r, ctx.Err()
	}
	// A new sandbox's hooks come from the user's tree, so beside an earlier copy it could lack those that the install sets up.
	if j.Occasion == Created && len(j.plan().Install) > 0 {
		return nil, err
	}
	earlier := j.Store.acquire(func(m *manifest) bool {
		return m.Family == family && j.checkBasis(ctx, m.Basis) == nil && j.checkRoom(ctx, m.Dirs) == nil
	})
	if earlier == nil {
		return nil, err
	}
	return earlier, nil
}

func (j *Job) checkBasis(ctx context.Context, basis map[string]string) error {
	names := slices.Sorted(maps.Keys(basis))
	inside, err := j.digestFiles(ctx, names)
	if differing := slices.DeleteFunc(names, func(name string) bool { return inside[name] == basis[name] }); err == nil && len(differing) > 0 {
		return fmt.Errorf("the sandbox does not have your %s as it is now", fileset.Summary(differing))
	}
	return err
}

func (j *Job) copyUsers(ctx context.Context, kind toolchain.Kind, family string) (*result, error) {
	found, err := installed.Find(j.Tree, kind, j.Caller.Env)
	if err != nil {
		return nil, err
	}
	hasInstall := len(j.plan().Install) > 0
	if found.Partial != "" && hasInstall {
		return nil, errors.New(found.Partial)
	}
	tree, err := os.OpenRoot(j.Tree)
	if err != nil {
		return nil, err
	}
	defer tree.Close()
	own := usersOwn{Found: found, tree: tree, hide: j.Instance.Layout.HiddenGlobs(), exposures: j.exposures}
	m := j.newManifest("your " + fileset.Summary(found.Dirs[:1]))
	m.Family, m.Workspace, m.Moves = family, j.Tree, found.Moves
	for _, dir := range found.Dirs {
		m.Dirs = append(m.Dirs, path.Join(workspaceRoot, dir))
	}
	if err := j.checkRoom(ctx, m.Dirs); err != nil {
		return nil, err
	}
	if m.Basis, err = own.digestBasis(); err != nil {
		return nil, err
	}
	if err := j.checkBasis(ctx, m.Basis); err != nil {
		return nil, err
	}
	now, err := own.stamp(ctx)
	if err != nil {
		return nil, err
	}
	if err := (&budget{limit: m.Limits.MaxSize}).spend(now.size); err != nil {
		return nil, err
	}
	if found.Partial != "" {
		m.Note = fmt.Sprintf("%s is copied, but %s; `berth init` has new sandboxes run the install", m.What, found.Partial)
	}
	if len(now.hidden) > 0 {
		m.Note = fmt.Sprintf("the copy of %s lacks %s, which you hide", m.What, fileset.Summary(now.hidden))
		if hasInstall {
			return nil, errors.New(m.Note)
		}
	}
	m.Key = Digest(family, m.Basis, m.Moves, now.sum, m.Note)
	r, lead, err := j.Store.find(ctx, search{
		key: m.Key, fits: func(other *manifest) bool { return other.Key == m.Key }, caller: j.Caller, mayLead: func() bool { return true },
	})
	if lead == nil {
		return r, err
	}
	defer j.Store.land(lead)
	// The user has installed the same again, or has edited it.
	j.Store.deleteIf(func(old *result) bool { return old.Family == family && maps.Equal(old.Basis, m.Basis) })
	lead.Progress("copying "+m.What, 0)
	return j.Store.add(ctx, m, func(files *os.Root) error { return own.copyTo(ctx, files, now, &budget{limit: m.Limits.MaxSize}) })
}

func (u usersOwn) digestBasis() (map[string]string, error) {
	basis := map[string]string{}
	for _, name := range u.Basis {
		file, err := u.tree.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
		if err != nil {
			return nil, err
		}
		basis[name], err = digestOf(file)
		if err := errors.Join(err, file.Close()); err != nil {
			return nil, fmt.Errorf("read %s: %w", name, err)
		}
	}
	return basis, nil
}

func (u usersOwn) stamp(ctx context.Context) (now stamp, err error) {
	exposures, err := u.exposures()
	var mu sync.Mutex
	for _, dir := range u.Dirs {
		if fileset.Covers(u.hide, dir) {
			return now, installed.ErrNone
		}
		err = errors.Join(err, filetree.Walk(ctx, u.tree, dir, func(parent *os.Root, name string, info fs.FileInfo) error {
			isHidden := fileset.Matches(u.hide, name)
			if !isHidden && (fileset.Matches(u.Omit, name) || slices.Contains(u.Volatile, info.Name())) {
				return fs.SkipDir
			}
			if changedDuring(exposures, info) {
				return fmt.Errorf("%s was changed while a sandbox could write your tree", name)
			}
			if info.IsDir() && !isHidden {
				return nil
			}
			sum := fnv.New64a()
			fmt.Fprintln(sum, name, info.Mode(), info.Size(), info.ModTime().UnixNano())
			mu.Lock()
			defer mu.Unlock()
			if isHidden {
				now.hidden = append(now.hidden, name)
				return fs.SkipDir
			}
			now.sum, now.size = now.sum+sum.Sum64(), now.size+info.Size()+entryCost
			return u.checkLink(parent, name, info)
		}))
	}
	slices.Sort(now.hidden)
	return now, err
}

func changedDuring(exposures []Exposure, info fs.FileInfo) bool {
	return slices.ContainsFunc(exposures, func(e Exposure) bool { return e.covers(filetree.ChangedAt(info)) })
}

// checkLink refuses a package that lies elsewhere on the machine, as after `npm link`. One beside the project is there for a
// sandbox whenever it would be after an install.
func (u usersOwn) checkLink(parent *os.Root, name string, info fs.FileInfo) error {
	if info.Mode().Type() != fs.ModeSymlink {
		return nil
	}
	target, err := parent.Readlink(info.Name())
	tree, reach := u.tree.Name(), u.tree.Name()
	if !filepath.IsAbs(target) {
		target, reach = filepath.Join(tree, path.Dir(name), target), filepath.Dir(tree)
	}
	if err == nil && !backends.Within(target, reach) && fileset.IsDir(target) {
		return fmt.Errorf("%s is a link to %s", name, target)
	}
	return err
}

// copyTo fails unless the files are still as then when it has finished.
func (u usersOwn) copyTo(ctx context.Context, files *os.Root, then stamp, room *budget) error {
	exposures, err := u.exposures()
	if err != nil {
		return err
	}
	admit := func(_ *os.Root, name string, info fs.FileInfo) error {
		// Of the exposed files, the stamp has passed over only those that a tool makes again.
		if fileset.Matches(u.hide, name) || fileset.Matches(u.Omit, name) || changedDuring(exposures, info) {
			return fs.SkipDir
		}
		return room.spend(info.Size())
	}
	for _, dir := range u.Dirs {
		if err := filetree.Copy(ctx, u.tree, dir, files, path.Join(workspaceRoot, dir), admit); err != nil {
			return err
		}
	}
	for _, file := range u.Files {
		if err := files.WriteFile(path.Join(workspaceRoot, file.Name), []byte(file.Text), 0o644); err != nil {
			return err
		}
	}
	now, err := u.stamp(ctx)
	if err == nil && now.sum != then.sum {
		return errors.New("they changed while they were being copied")
	}
	return err
}
