// Package worktrees decides where on the host a sandbox's worktree lives, which is ROOT/PROJECT/NAME, and keeps the directories
// above it. Those lie among the user's own files, so a marker in each PROJECT directory names the state directory that made it.
package worktrees

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/project"
)

const marker, removedPrefix = ".berth-owner", ".removed-"

// DefaultRoot is the root for a user whose config names none.
func DefaultRoot(env protocol.Env, configFile string) string {
	if env.Get("BERTH_HOME") != "" || !filepath.IsAbs(env.Get("HOME")) {
		return filepath.Join(filepath.Dir(configFile), "worktrees")
	}
	return filepath.Join(env.Get("HOME"), "berth-worktrees")
}

// Owner is a state directory.
type Owner string

// Legacy is the directory in which earlier versions put every worktree, as NAME-ID.
func (o Owner) Legacy() string { return filepath.Join(string(o), "worktrees") }

// Recorded is the worktree of a sandbox. A removed one keeps its place, since its files and conversations hold that path.
type Recorded struct{ Project, Path string }

// Choose returns a free place for a sandbox's worktree, and makes nothing. A name that is taken, or is among avoid, gets a number.
func (o Owner) Choose(root, projectDir, name string, recorded []Recorded, avoid []string) string {
	dir := o.chooseProjectDir(root, projectDir, recorded)
	return firstFree(filepath.Join(dir, name), func(place string) bool {
		_, err := os.Lstat(place)
		return err != nil && !slices.Contains(avoid, filepath.Base(place)) &&
			!slices.ContainsFunc(recorded, func(other Recorded) bool { return strings.EqualFold(other.Path, place) })
	})
}

func (o Owner) chooseProjectDir(root, projectDir string, recorded []Recorded) string {
	for _, other := range recorded {
		if dir := filepath.Dir(other.Path); other.Project == projectDir && filepath.Dir(dir) == root && o.canUse(dir) {
			return dir
		}
	}
	// Tools skip what lies below a dot directory.
	name := cmp.Or(strings.TrimLeft(strings.TrimSuffix(filepath.Base(projectDir), ".git"), "./"), "project")
	return firstFree(filepath.Join(root, name), func(dir string) bool {
		return o.canUse(dir) &&
			!slices.ContainsFunc(recorded, func(other Recorded) bool { return strings.EqualFold(filepath.Dir(other.Path), dir) })
	})
}

func firstFree(wanted string, isFree func(string) bool) string {
	place := wanted
	for n := 2; !isFree(place); n++ {
		place = fmt.Sprint(wanted, "-", n)
	}
	return place
}

// ownerOf is "" for a directory without a marker.
func ownerOf(dir string) Owner {
	return Owner(strings.TrimSuffix(project.Read(filepath.Join(dir, marker)), "\n"))
}

// canUse reports whether a PROJECT directory is this owner's, or is missing or empty.
func (o Owner) canUse(dir string) bool {
	info, err := os.Lstat(dir)
	if err != nil {
		return true // if it cannot be made either, Prepare says why
	}
	return info.IsDir() && (ownerOf(dir) == o || o.isEmpty(dir))
}

// isEmpty does not count this owner's marker, or one that a full disk or a crash has left blank.
func (o Owner) isEmpty(dir string) bool {
	entries, err := os.ReadDir(dir)
	hasOthers := slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return entry.Name() != marker })
	return err == nil && !hasOthers && cmp.Or(ownerOf(dir), o) == o
}

// IsForeign reports whether another state directory has taken the place of a worktree.
func (o Owner) IsForeign(worktree string) bool {
	owner := ownerOf(filepath.Dir(worktree))
	return owner != "" && owner != o
}

// Prepare makes the directories above a worktree, for the user alone, and records its place under the sandbox's id.
// It can be repeated.
func (o Owner) Prepare(worktree, id string) error {
	dir := filepath.Dir(worktree)
	err := os.MkdirAll(dir, 0o700)
	if err == nil && dir != o.Legacy() && ownerOf(dir) == "" {
		err = errors.Join(os.Chmod(dir, 0o700), o.mark(dir))
	}
	if err != nil {
		return protocol.Errorf(protocol.KindUnavailable, "make a place for the worktree %s: %v", worktree, err).
			WithHint("make room there, or name another directory with `worktrees` in your config")
	}
	if o.IsForeign(worktree) {
		return protocol.Errorf(protocol.KindConflict, "%s has been taken by the berth whose state is in %s", dir, ownerOf(dir)).
			WithHint("give one of the two another directory, with `worktrees` in its config")
	}
	if dir == o.Legacy() {
		return nil
	}
	if err := o.record(worktree, id); err != nil {
		return fmt.Errorf("record the place of the worktree %s: %w", worktree, err)
	}
	return nil
}

// mark leaves alone a marker that another host has just written.
func (o Owner) mark(dir string) error {
	file, err := os.OpenFile(filepath.Join(dir, marker), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	if ownerOf(dir) == "" {
		_, err = file.WriteString(string(o) + "\n")
	}
	return errors.Join(err, file.Close())
}

// Release deletes a PROJECT directory that no record names any more, unless something is left in it.
func (o Owner) Release(dir string) error {
	if dir == o.Legacy() || !o.isEmpty(dir) {
		return nil
	}
	if err := os.Remove(filepath.Join(dir, marker)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.Remove(dir)
}

// Aside is where a removed sandbox's files are kept if its worktree is on another file system than the state directory.
func Aside(worktree, id string) string {
	return filepath.Join(filepath.Dir(worktree), removedPrefix+id)
}
