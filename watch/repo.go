package watch

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// maxSmallFile bounds an ignore file, and the other small files of git's that are read.
const maxSmallFile = 1 << 20

// repo is what decides, beside the ignore files in the tree, which paths of a work tree count.
type repo struct {
	// gitDirs may be several, for a work tree that has an index on each side of a sandbox.
	gitDirs  []string
	excludes rules
	// tracked is sorted, and indexStamp tells whether it is current.
	tracked    []string
	indexStamp string
}

// readFile returns the start of a regular file below dir, or nothing. A sandbox may have put anything there.
func readFile(dir *os.Root, name string, limit int64) []byte {
	file, err := dir.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil
	}
	data := make([]byte, min(info.Size(), limit))
	n, _ := io.ReadFull(file, data) // it may have shrunk
	return data[:n]
}

// readIn is readFile for a directory that is named by its path.
func readIn(dir, name string, limit int64) []byte {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil
	}
	defer root.Close()
	return readFile(root, name, limit)
}

// follow returns the path that a pointer file of git's names, or "".
func follow(dir, name, prefix string) string {
	target, ok := strings.CutPrefix(strings.TrimSpace(string(readIn(dir, name, 4096))), prefix)
	if !ok || target == "" {
		return ""
	}
	if filepath.IsAbs(target) {
		return filepath.Clean(target)
	}
	return filepath.Join(dir, target)
}

// gitDirsOf returns the git directories of the work tree at name, and then its common one if that is another.
func (s Spec) gitDirsOf(name string) []string {
	if known := s.GitDirs[name]; known != nil {
		return known
	}
	tree := filepath.Join(s.Root, name)
	switch info, err := os.Lstat(filepath.Join(tree, ".git")); {
	case err != nil:
		return nil
	case info.IsDir():
		return []string{filepath.Join(tree, ".git")}
	case s.OnHost:
		return []string{} // a sandbox may have pointed it anywhere
	}
	dirs := []string{follow(tree, ".git", "gitdir: ")}
	return slices.DeleteFunc(append(dirs, follow(dirs[0], "commondir", "")), func(dir string) bool { return dir == "" })
}

func stampFile(path string) string {
	info, err := os.Lstat(path)
	if err != nil {
		return ";"
	}
	return fmt.Sprint(info.Sys().(*syscall.Stat_t).Ino, info.Size(), info.ModTime().UnixNano(), info.Mode(), ";")
}

// reload reads what has changed. It returns the paths that have joined or left the index.
func (r *repo) reload(global string) (rulesChanged bool, moved []string) {
	text, stamp := global, ""
	for _, dir := range r.gitDirs {
		text += "\n" + string(readIn(dir, "info/exclude", maxSmallFile))
		stamp += stampFile(filepath.Join(dir, "index"))
	}
	rulesChanged = text != r.excludes.text
	if rulesChanged {
		r.excludes = parseRules(text)
	}
	if stamp == r.indexStamp {
		return rulesChanged, nil
	}
	var tracked []string
	for _, dir := range r.gitDirs {
		for _, entry := range ReadIndex(dir) {
			tracked = append(tracked, entry.Name)
		}
	}
	slices.Sort(tracked)
	tracked = slices.Clone(slices.Compact(tracked))
	if r.indexStamp != "" {
		moved = differences(r.tracked, tracked)
	}
	r.tracked, r.indexStamp = tracked, stamp
	return rulesChanged, moved
}

// differences returns what is in only one of two sorted lists.
func differences(a, b []string) (only []string) {
	for len(a) > 0 && len(b) > 0 {
		switch order := strings.Compare(a[0], b[0]); {
		case order < 0:
			only, a = append(only, a[0]), a[1:]
		case order > 0:
			only, b = append(only, b[0]), b[1:]
		default:
			a, b = a[1:], b[1:]
		}
	}
	return slices.Concat(only, a, b)
}

// tracks reports whether the index has a path, or any below a directory.
func (r *repo) tracks(name string, isDir bool) bool {
	_, found := slices.BinarySearch(r.tracked, name)
	i, _ := slices.BinarySearch(r.tracked, name+"/")
	return found || isDir && i < len(r.tracked) && strings.HasPrefix(r.tracked[i], name+"/")
}
