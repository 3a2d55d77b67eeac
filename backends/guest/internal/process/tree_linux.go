package process

import (
	"bytes"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/guest"
)

// StopGrace is how long processes get to end in good order.
const StopGrace = 3 * time.Second

// killTimeout bounds the wait for a process that is stuck in the kernel.
const killTimeout = 5 * time.Second

// killDescendants kills everything below a subreaper, going round again for
// whatever was forked meanwhile, and returns when all of it is dead.
func killDescendants(root int) {
	for deadline := time.Now().Add(killTimeout); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if killRound(root, unix.SIGKILL) == 0 {
			return
		}
	}
}

// endDescendants is killDescendants after a chance to end in good order.
func endDescendants(root int) {
	killRound(root, unix.SIGTERM)
	for deadline := time.Now().Add(StopGrace); killRound(root, 0) > 0 && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	killDescendants(root)
}

// descendants lists the processes below root, parents before their children.
func descendants(root int) (all []processStat) {
	children := map[int][]processStat{}
	// Not every kernel has /proc/PID/task/TID/children.
	for _, stat := range listProcesses() {
		children[stat.parent] = append(children[stat.parent], stat)
	}
	for queue := children[root]; len(queue) > 0; queue = queue[1:] {
		all, queue = append(all, queue[0]), append(queue, children[queue[0].pid]...)
		delete(children, queue[0].pid)
	}
	return all
}

// ownProcesses lists the sandbox's processes, parents before their children.
// A guest that is not process 1 leaves out those that it did not start.
func ownProcesses() []processStat {
	if os.Getpid() == 1 {
		return descendants(0) // the parent of those that came from outside the pid namespace
	}
	return descendants(os.Getpid())
}

// killRound signals each descendant once, and returns how many descendants were alive.
func killRound(root int, signal unix.Signal) (alive int) {
	for _, stat := range descendants(root) {
		// A group dies as one, so a process that keeps forking cannot stay ahead.
		// Every group here is the command's own, because it began a session.
		if stat.group > 1 && stat.group != root && signal == unix.SIGKILL {
			_ = unix.Kill(-stat.group, unix.SIGKILL)
		}
		_ = unix.Kill(stat.pid, signal)
		if stat.alive {
			alive++
		}
	}
	return alive
}

type processStat struct {
	pid, parent, group, session int
	// state is the letter that ps shows.
	state byte
	alive bool
	// leadsTerminal is set for the leader of a session that has a terminal.
	leadsTerminal bool
}

func listProcesses() (all []processStat) {
	entries, _ := os.ReadDir("/proc") // as many as can be read
	for _, entry := range entries {
		if stat, ok := readStat(entry.Name()); ok {
			all = append(all, stat)
		}
	}
	return all
}

func readStat(name string) (stat processStat, ok bool) {
	pid, err := strconv.Atoi(name)
	if err != nil {
		return stat, false
	}
	text, err := os.ReadFile("/proc/" + name + "/stat")
	// The fields follow the program's name, which may hold anything.
	fields := bytes.Fields(text[bytes.LastIndexByte(text, ')')+1:])
	if err != nil || len(fields) < 18 {
		return stat, false
	}
	parent, _ := strconv.Atoi(string(fields[1]))
	group, _ := strconv.Atoi(string(fields[2]))
	session, _ := strconv.Atoi(string(fields[3]))
	// A process whose first thread has ended shows as a zombie while the others run.
	dead := string(fields[0]) == "Z" && string(fields[17]) == "1"
	leads := session == pid && string(fields[4]) != "0"
	return processStat{pid: pid, parent: parent, group: group, session: session, state: fields[0][0], alive: !dead, leadsTerminal: leads}, true
}

// Names names the programs that run, apart from berth's own. Those that a hook has started count only withHooks.
func Names(withHooks bool) (names []string) {
	for _, stat := range ownProcesses() {
		read := func(name string) string {
			text, _ := os.ReadFile("/proc/" + strconv.Itoa(stat.pid) + "/" + name) // root's environment is closed, and so counts
			return string(text)
		}
		own := stat.pid == 1 || strings.HasPrefix(read("cmdline"), guest.Path+"\x00"+guest.Verb+"\x00")
		if stat.alive && !own && (withHooks || !strings.Contains("\x00"+read("environ"), "\x00"+guest.HookVariable+"=")) {
			if name := strings.TrimSpace(read("comm")); name != "" && !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	return names
}

// EndAll asks every process of the sandbox to end. It reports whether the guest's children did so before the deadline.
// childless is the channel that ReapChildren was given.
func EndAll(childless <-chan struct{}, deadline <-chan time.Time) bool {
	// These fail only if there is nobody to signal.
	if os.Getpid() == 1 {
		_ = unix.Kill(-1, unix.SIGTERM)
	} else {
		killRound(os.Getpid(), unix.SIGTERM)
	}
	for _, p := range ownProcesses() {
		// An interactive shell ignores SIGTERM.
		if p.leadsTerminal {
			_ = unix.Kill(p.pid, unix.SIGHUP)
		}
	}
	for HasChildren() {
		select {
		case <-childless:
		case <-deadline:
			return false
		}
	}
	return true
}

// KillAll kills every process that the guest has started.
func KillAll() { killRound(os.Getpid(), unix.SIGKILL) }
