package backends

import (
	"fmt"
	"hash/fnv"
	"os"
)

// DirStamp tells whether an entry has been added to, removed from or replaced in some directories of the host.
type DirStamp struct {
	Dirs []string `json:"read,omitempty"`
	Sum  string   `json:"stamp,omitempty"`
}

// StampDirs takes a stamp of directories as they are now. They need not exist.
func StampDirs(dirs []string) DirStamp {
	sum := fnv.New64a()
	for _, dir := range dirs {
		if info, err := os.Stat(dir); err == nil {
			fmt.Fprintln(sum, dir, info.ModTime().UnixNano())
		}
	}
	return DirStamp{Dirs: dirs, Sum: fmt.Sprintf("%x", sum.Sum64())}
}

// Changed is false for a stamp of no directories.
func (s DirStamp) Changed() bool { return len(s.Dirs) > 0 && StampDirs(s.Dirs).Sum != s.Sum }
