package worktrees

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/session/internal/project"
)

const placeFormat = 1

// place records where a sandbox's worktree is. It lies apart from the sandbox's own record, so that it outlasts the loss of that.
type place struct {
	Format int    `json:"format"`
	Path   string `json:"path"`
}

// placesDir has a file for each place, named by the sandbox's id.
func (o Owner) placesDir() string { return filepath.Join(string(o), "places") }

// placeOf is "" without a record that can be read.
func (o Owner) placeOf(id string) string {
	var p place
	if json.Unmarshal([]byte(project.Read(filepath.Join(o.placesDir(), id))), &p) != nil || p.Format != placeFormat {
		return ""
	}
	return p.Path
}

func (o Owner) record(worktree, id string) error {
	if o.placeOf(id) == worktree {
		return nil
	}
	text, err := json.Marshal(place{placeFormat, worktree})
	if err != nil {
		return err
	}
	if err := os.MkdirAll(o.placesDir(), 0o700); err != nil {
		return err
	}
	file := filepath.Join(o.placesDir(), id)
	if err := os.WriteFile(file+".new", text, 0o600); err != nil {
		return err
	}
	return os.Rename(file+".new", file)
}

// Forget drops the record of a sandbox's place once its files have left. Whatever is put there later is the user's.
func (o Owner) Forget(id string) error {
	file := filepath.Join(o.placesDir(), id)
	for _, name := range []string{file + ".new", file} {
		if err := os.Remove(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// Made returns the directories that the owner has recorded for sandboxes and that are still theirs, each with its sandbox's id.
func (o Owner) Made() map[string]string {
	made := map[string]string{}
	entries, _ := os.ReadDir(o.placesDir()) // there may be none
	for _, entry := range entries {
		id := entry.Name()
		tree := o.placeOf(id)
		if tree == "" || ownerOf(filepath.Dir(tree)) != o {
			continue
		}
		if aside := Aside(tree, id); isDir(aside) {
			made[aside] = id
		} else if isDir(tree) && isWorktreeOf(tree, id) {
			made[tree] = id
		}
	}
	return made
}

// isWorktreeOf is false if the user has put a directory of their own at a recorded place.
func isWorktreeOf(tree, id string) bool {
	return strings.HasSuffix(project.Read(filepath.Join(tree, ".git")), "/worktrees/berth-"+id+"-0\n")
}

func isDir(name string) bool {
	info, err := os.Lstat(name)
	return err == nil && info.IsDir()
}
