package watch

import (
	"bytes"
	"encoding/binary"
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
		tracked = append(tracked, indexNames(readIn(dir, "index", maxIndex))...)
		// A split index keeps most of its entries in one of these.
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries[:min(len(entries), 100)] {
			if strings.HasPrefix(entry.Name(), "sharedindex.") {
				tracked = append(tracked, indexNames(readIn(dir, entry.Name(), maxIndex))...)
			}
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

// maxIndex bounds an index file, and the names in it.
const maxIndex = 128 << 20

// indexNames returns the paths in a git index, as gitformat-index(5) describes it,
// or none if it cannot be read. Git's own program is not there to ask, nor safe to.
func indexNames(data []byte) []string {
	// The file does not say which hash it uses.
	for _, hashSize := range []int{20, 32} {
		if names, ok := parseIndex(data, hashSize); ok {
			return names
		}
	}
	return nil
}

func parseIndex(data []byte, hashSize int) (names []string, ok bool) {
	const headerSize, statSize, longName, extended = 12, 40, 0xfff, 0x4000
	if len(data) < headerSize || string(data[:4]) != "DIRC" {
		return nil, false
	}
	version, rest := binary.BigEndian.Uint32(data[4:]), data[headerSize:]
	var all, name []byte
	for range binary.BigEndian.Uint32(data[8:]) {
		at := statSize + hashSize + 2
		if len(rest) < at+4 || len(all) > maxIndex {
			return nil, false
		}
		flags := binary.BigEndian.Uint16(rest[at-2:])
		if flags&extended != 0 {
			at += 2
		}
		// Version 4 says how much to take off the end of the last name.
		drop := len(name)
		if version == 4 {
			drop = int(rest[at] & 0x7f)
			at++
			if rest[at-1]&0x80 != 0 {
				drop, at = (drop+1)<<7|int(rest[at]&0x7f), at+1
			}
		}
		length := bytes.IndexByte(rest[at:], 0)
		if length < 0 || drop > len(name) {
			return nil, false
		}
		name = append(name[:len(name)-drop], rest[at:at+length]...)
		if min(len(name), longName) != int(flags&longName) {
			return nil, false
		}
		at += length + 1
		if version != 4 {
			at = min((at+7)&^7, len(rest))
		}
		all, rest = append(append(all, name...), 0), rest[at:]
	}
	// Read with the wrong size, part of a hash can pass for an entry's flags. Only the right one leaves a checksum after the extensions.
	for len(rest) >= 8+hashSize && int64(binary.BigEndian.Uint32(rest[4:])) <= int64(len(rest)-8-hashSize) {
		rest = rest[8+binary.BigEndian.Uint32(rest[4:]):]
	}
	if len(rest) != hashSize {
		return nil, false
	}
	names = strings.FieldsFunc(string(all), func(r rune) bool { return r == 0 })
	return names, len(names) > 0
}
