package backends

import (
	"fmt"
	"hash/fnv"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// ToolReporter is a backend whose instances may show the user's tools, as those were at the instance's start.
type ToolReporter interface {
	// ShownTools describes those of a running instance. It is empty if nothing is known of them.
	ShownTools(spec Spec) ShownTools
}

// ShownTools is what a start has found of the user's tools.
type ShownTools struct {
	// The stamp is of the directories of programs and of versions, and Entries stands for what was in them.
	DirStamp
	Entries string `json:"entries"`
	// Lost has the directories of the instance's PATH that the user has deleted since it was created.
	Lost []string `json:"lost,omitempty"`
}

// DescribeTools describes directories of tools as they are now.
func DescribeTools(dirs []string) ShownTools {
	shown, sum := ShownTools{DirStamp: StampDirs(dirs)}, fnv.New64a()
	for _, dir := range dirs {
		entries, _ := os.ReadDir(dir) // what cannot be listed is not shown
		for _, entry := range entries {
			// Managers keep their locks and temporary files here too.
			if !strings.HasPrefix(entry.Name(), ".") && !strings.HasPrefix(entry.Name(), "_tmp") {
				fmt.Fprintln(sum, dir, entry.Name(), identityOf(dir, entry))
			}
		}
	}
	shown.Entries = fmt.Sprintf("%x", sum.Sum64())
	return shown
}

// identityOf changes when an upgrade replaces an entry. A manager may write the same shims again for each new shell.
func identityOf(dir string, entry fs.DirEntry) string {
	if entry.Type() == fs.ModeSymlink {
		target, _ := os.Readlink(filepath.Join(dir, entry.Name())) // it has just gone
		return target
	}
	info, err := entry.Info()
	if err != nil || filepath.Base(dir) == "shims" {
		return ""
	}
	// The instance's mount keeps the old inode from being used again.
	return fmt.Sprint(info.Sys().(*syscall.Stat_t).Ino)
}

// DirStamp tells cheaply that nothing has been added to, removed from or replaced in some directories of the host.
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
