// Package stale clears away what the processes of an earlier start have left to say that they are running: sockets, pipes, pid
// files and locks. A machine does that by emptying /tmp and /run as it boots. A sandbox keeps its /tmp, which may hold work, and
// its pids begin at 1 each time, so that an old pid file soon names some other process.
package stale

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/moby/sys/mountinfo"

	"github.com/berth/berth/backends/guest"
)

// The bounds keep a start quick whatever is stored there. The shallowest files are looked at first.
const maxEntries, maxDepth, maxSize = 20_000, 4, 1 << 10

var (
	lockName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?i)(^|[._-])(pid|lock|lck)(file)?$`) })
	// A file goes only if it has nothing but a pid, or is PostgreSQL's, which goes on with a directory, a time and a port.
	onlyPid = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^\s*(\d{0,7})(?:\s*$|\n/.*\n\d{9,}\n\d+\n)`) })
)

// Clear leaves alone what is mounted, what is in a repository, and what it may not remove. It is for the beginning of a start,
// when few pids are taken. Any mount may be the host's, apart from those at own.
func Clear(own ...string) {
	// A virtual machine mounts /proc only after it has been cleared, as it does the host's directories.
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return // without the list, it could stray into a directory of the host
	}
	mounted := map[string]bool{}
	for _, mount := range mounts {
		mounted[mount.Mountpoint] = !slices.Contains(own, mount.Mountpoint)
	}
	left := maxEntries
	dirs := slices.DeleteFunc([]string{"/run", "/tmp", "/var/tmp", "/var/run", "/var/lock"}, func(dir string) bool {
		return mounted[dir] || strings.HasPrefix(dir, "/var/") && mounted["/var"]
	})
	for range maxDepth {
		var deeper []string
		for _, dir := range dirs {
			entries := list(dir, left)
			left -= len(entries)
			for _, entry := range entries {
				switch name := filepath.Join(dir, entry.Name()); {
				case mounted[name]:
				case isStale(name, entry) && os.Remove(name) == nil:
				case entry.IsDir():
					deeper = append(deeper, name)
				}
			}
		}
		dirs = deeper
	}
}

// list is empty for a link, and for a repository, where a file that looks stale may be a test's sample.
func list(dir string, most int) []fs.DirEntry {
	if _, err := os.Lstat(filepath.Join(dir, ".git")); err == nil || most <= 0 {
		return nil
	}
	file, err := os.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY|syscall.O_NOFOLLOW, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	entries, _ := file.ReadDir(most) // as many as can be read
	return entries
}

// isStale also looks for the living, since in some sandboxes the image's own services start before the guest.
func isStale(name string, entry fs.DirEntry) bool {
	switch entry.Type() {
	case fs.ModeSocket:
		conn, err := net.Dial("unix", name)
		if err == nil {
			_ = conn.Close()
		}
		return errors.Is(err, syscall.ECONNREFUSED)
	case fs.ModeNamedPipe:
		pipe, err := os.OpenFile(name, os.O_WRONLY|syscall.O_NONBLOCK, 0)
		if err == nil {
			_ = pipe.Close()
		}
		return errors.Is(err, syscall.ENXIO)
	case fs.ModeDir:
		// Only an empty one can be removed. /run/lock itself is no lock.
		return lockName().MatchString(entry.Name()) && len(entry.Name()) > len("lock")
	case 0:
		if !lockName().MatchString(entry.Name()) {
			return false
		}
		if info, err := entry.Info(); err != nil || info.Size() > maxSize {
			return false
		}
		text, err := os.ReadFile(name)
		found := onlyPid().FindSubmatch(text)
		return err == nil && found != nil && !isRunning(string(found[1]))
	}
	return false
}

// isRunning is false for the guest's own processes and threads, which take the first pids of every start.
func isRunning(pid string) bool {
	if pid == "" {
		return false
	}
	command, err := os.ReadFile("/proc/" + pid + "/cmdline")
	return err == nil && len(command) > 0 && !strings.HasPrefix(string(command), guest.Path+"\x00")
}
