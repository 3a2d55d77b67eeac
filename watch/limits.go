package watch

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/fsnotify/fsnotify"
)

const (
	moreWatches, moreInstances = "fs.inotify.max_user_watches=1048576", "fs.inotify.max_user_instances=1024"
	// An editor and a few sandboxes of a large project use up less than these.
	enoughWatches, enoughInstances = 65536, 128
)

// CheckLimits says how well the system can watch dir. remedy is "" if all is well.
func CheckLimits(dir string) (found, remedy string) {
	return checkLimits(dir, "/proc/sys/fs/inotify")
}

func checkLimits(dir, settings string) (found, remedy string) {
	read := func(name string) int {
		text, _ := os.ReadFile(settings + "/" + name) // only Linux has them
		number, _ := strconv.Atoi(strings.TrimSpace(string(text)))
		return number
	}
	raise := func(setting string) string {
		return "run `sudo sysctl " + setting + "`, and put that setting in /etc/sysctl.d"
	}
	watches, instances := read("max_user_watches"), read("max_user_instances")
	found = fmt.Sprintf("inotify allows %d watches and %d instances", watches, instances)
	probe, err := fsnotify.NewWatcher()
	if err != nil {
		return "no more watchers can be made: " + err.Error(), raise(moreInstances)
	}
	_ = probe.Close() // it has watched nothing
	switch system := eventlessFileSystem(dir); {
	case system != "":
		return dir + " is on " + system + ", so a shared checkout there is polled", "use a worktree, or keep the project on a local disk"
	case watches == 0:
		return "the system's events work", ""
	case watches < enoughWatches:
		return found + ", past which berth polls", raise(moreWatches)
	case instances < enoughInstances:
		return found + ", past which berth polls", raise(moreInstances)
	}
	return found, ""
}
