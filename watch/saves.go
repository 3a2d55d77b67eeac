package watch

import (
	"crypto/sha256"
	"encoding/hex"
	"io"
	"os"
	"path"
	"strings"
	"syscall"

	"github.com/fsnotify/fsnotify"
)

// maxHashed is the size up to which a change comes with a hash.
const maxHashed = 8 << 20

// hashFile returns "" for what is not a regular file of a fitting size.
func hashFile(root *os.Root, name string, buf []byte) string {
	if info, err := root.Lstat(name); err != nil || !info.Mode().IsRegular() || info.Size() > maxHashed {
		return ""
	}
	file, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return ""
	}
	defer file.Close()
	hash := sha256.New()
	if n, err := io.CopyBuffer(hash, io.LimitReader(file, maxHashed+1), buf); err != nil || n > maxHashed {
		return ""
	}
	return hex.EncodeToString(hash.Sum(nil))
}

// isOwnTemporary knows the names under which the guest writes a file before it renames it.
func isOwnTemporary(base string) bool {
	random, ok := strings.CutPrefix(base, ".berth-")
	return ok && len(random) == 10 && strings.Trim(random, "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567") == ""
}

// looksTemporary knows the names that editors, sed and libraries save under, and any that adds to a neighbour's.
func looksTemporary(base string, in *directory) bool {
	lower := strings.ToLower(base)
	if strings.Contains(lower, "tmp") || strings.Contains(lower, ".temp") || strings.HasSuffix(base, "~") || base == "4913" ||
		strings.HasPrefix(base, "sed") && len(base) == 9 || strings.Contains(base, "___jb_") || strings.HasPrefix(base, ".goutputstream") {
		return true
	}
	for end := len(base) - 1; end > 0; end-- {
		if base[end] == '.' && (in.entries[base[:end]].isFile() || in.entries[strings.TrimPrefix(base[:end], ".")].isFile()) {
			return true
		}
	}
	return false
}

// maxSaveSteps is more paths than a few saves touch.
const maxSaveSteps = 256

// midSave reports whether a save seems to be halfway: a temporary file is new, or
// a known file has gone while there is one, or while events still come.
func (t *tree) midSave(dirty map[string]fsnotify.Op, quiet bool) bool {
	if len(dirty) > maxSaveSteps {
		return false
	}
	gone, temporary := false, false
	for name, op := range dirty {
		parent, base := t.dirs[path.Dir(name)], path.Base(name)
		if parent == nil || op&replaced == 0 {
			continue
		}
		info, err := t.root.Lstat(name)
		if old, known := parent.entries[base]; known {
			gone = gone || err != nil && old.isFile()
		} else if err == nil && !info.IsDir() && looksTemporary(base, parent) {
			if _, counts := parent.classify(name, false); counts {
				return true
			}
			temporary = true
		}
	}
	return gone && (temporary || !quiet)
}
