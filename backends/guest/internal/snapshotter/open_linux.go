package snapshotter

import (
	"os"
	"path/filepath"
	"strings"
)

// stillOpen lists the changed paths whose old files some process can still write, to no effect.
func stillOpen(changes []change) (paths []string) {
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*") // the pattern is valid
	unlinked := map[string]bool{}
	for _, descriptor := range descriptors {
		target, _ := os.Readlink(descriptor) // it may have been closed
		if name, isUnlinked := strings.CutSuffix(target, " (deleted)"); isUnlinked {
			// The link's own permissions say how the file was opened.
			info, err := os.Lstat(descriptor)
			unlinked[name] = unlinked[name] || err == nil && info.Mode()&0o200 != 0
		}
	}
	for _, c := range changes {
		if unlinked[c.Path] {
			paths = append(paths, c.Path)
		}
	}
	return paths[:min(len(paths), maxReported)]
}
