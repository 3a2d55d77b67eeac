package files

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
)

// WrittenSince returns those of dirs that hold a file newer than marker. "/" stands for every writable mount. It compares
// change times, which a program cannot set back. Without the marker everything counts as written, and so does what cannot be read.
func WrittenSince(marker string, dirs, except []string) (written []string, err error) {
	var since unix.Stat_t
	if unix.Stat(marker, &since) != nil {
		return dirs, nil //nolint:nilerr // this is the safe answer
	}
	except = append(except, guest.OwnDir, "/proc", "/sys", "/dev")
	for _, dir := range dirs {
		roots, skipped := []string{dir}, except
		if dir == "/" {
			if roots, skipped, err = writableMounts(except); err != nil {
				return nil, err
			}
		}
		if slices.ContainsFunc(roots, func(root string) bool { return holdsNewer(root, skipped, since.Ctim.Nano()) }) {
			written = append(written, dir)
		}
	}
	return written, nil
}

// writableMounts lists those that are not below a path in except. skipped has except and every mount, so that no walk enters another.
func writableMounts(except []string) (writable, skipped []string, err error) {
	table, err := os.ReadFile("/proc/self/mounts")
	// The kernel writes these characters of a path in octal.
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)
	skipped = slices.Clone(except)
	for line := range strings.Lines(string(table)) {
		if fields := strings.Split(line, " "); len(fields) > 3 {
			point := unescape.Replace(fields[1])
			skipped = append(skipped, point)
			if strings.HasPrefix(fields[3], "rw") && !backends.WithinAny(point, except) {
				writable = append(writable, point)
			}
		}
	}
	return writable, skipped, err
}

func holdsNewer(root string, skipped []string, since int64) bool {
	return filepath.WalkDir(root, func(path string, entry fs.DirEntry, readErr error) error {
		var stat unix.Stat_t
		if path != root && slices.Contains(skipped, path) || strings.HasPrefix(path, "/tmp/.berth-") {
			if entry.IsDir() {
				return fs.SkipDir
			}
			return nil
		}
		switch err := unix.Lstat(path, &stat); {
		case errors.Is(err, fs.ErrNotExist):
			return nil
		case err != nil:
			return err
		case readErr != nil && int(stat.Uid) == os.Getuid():
			return readErr
		// A directory counts only if it cannot be read, since a file that came and went changes it too.
		case stat.Ctim.Nano() > since && (readErr != nil || entry.Type()&^fs.ModeSymlink == 0):
			return fs.ErrExist
		}
		return nil
	}) != nil
}
