package snapshotter

import (
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/watch"
)

// index is the part of a git index that lies below one directory.
type index struct {
	entries []watch.IndexEntry
	// depth is the length of the directory's part of each name.
	depth int
	// writtenAt is the time of the index file. Git cannot vouch for a file that is as new as that.
	writtenAt int64
}

func readIndex(tree string) index {
	gitDir := path.Join(tree, ".git")
	if target, isPointer := strings.CutPrefix(strings.TrimRight(readStart(gitDir), "\r\n"), "gitdir: "); isPointer {
		gitDir = target
		if !path.IsAbs(target) {
			gitDir = path.Join(tree, target)
		}
	}
	info, err := os.Stat(path.Join(gitDir, "index"))
	if err != nil {
		return index{}
	}
	return index{entries: watch.ReadIndex(gitDir), writtenAt: info.ModTime().UnixNano()}
}

func (x index) search(name string) (int, bool) {
	return slices.BinarySearchFunc(x.entries, name, func(entry watch.IndexEntry, name string) int {
		return strings.Compare(entry.Name[x.depth:], name)
	})
}

func (x index) enter(dir string) index {
	first, _ := x.search(dir + "/")
	end, _ := x.search(dir + "0") // the character after the slash
	return index{x.entries[first:end], x.depth + len(dir) + 1, x.writtenAt}
}

// blob returns the id of a file's blob if the file is as git last saw it. It ignores the flags that tell git not to look.
func (x index) blob(name string, stat *unix.Stat_t) (id string, isTracked bool) {
	i, found := x.search(name)
	if !found {
		return "", false
	}
	entry := x.entries[i]
	if entry.ChangedAt != stat.Ctim.Nano() || entry.ModifiedAt != stat.Mtim.Nano() || entry.Size != uint32(stat.Size) ||
		entry.ChangedAt >= x.writtenAt {
		return "", true
	}
	return string(entry.ID), true
}
