// Package oom decides whom the kernel kills first when memory runs out, and tells when it has killed.
package oom

import (
	"bytes"
	"os"
	"strconv"
	"strings"
	"syscall"
)

// The values of oom_score_adj. The kernel adds to each the thousandths of the memory that a process uses, and kills the highest.
// A desktop's programs have from 0 to 300.
const (
	// Guest leaves room below Command, so that a guest outlives its commands even where it is the largest under a small limit.
	Guest   = 500
	Command = 1000
)

// Raise lifts the score of a process, named as in /proc, unless it is as high already. If the caller has CAP_SYS_RESOURCE on
// the host, the kernel also makes that the lowest score that the process and its descendants may choose.
func Raise(process string, score int) error {
	name := "/proc/" + process + "/oom_score_adj"
	text, err := os.ReadFile(name)
	if err != nil {
		return err
	}
	if now, err := strconv.Atoi(strings.TrimSpace(string(text))); err != nil || now >= score {
		return err
	}
	return os.WriteFile(name, []byte(strconv.Itoa(score)), 0)
}

// Kills is a count of processes that were killed for memory.
type Kills struct {
	Count int
	// Own says that it counts the sandbox's alone, and not the whole machine's.
	Own bool
}

// CountKills reads the count of the sandbox's cgroup, of either version, or else the machine's. It is zero if there is none.
func CountKills() Kills {
	const machine = "/proc/vmstat"
	for _, name := range []string{"/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", machine} {
		if _, rest, found := strings.Cut(readCounters(name), "\noom_kill "); found {
			number, _, _ := strings.Cut(rest, "\n")
			count, _ := strconv.Atoi(number)
			return Kills{Count: count, Own: name != machine}
		}
	}
	return Kills{}
}

// readCounters is "" for a file that is missing. Every command waits for it, and the kernel adds its counters up again
// for each of the small reads that os.ReadFile would make.
func readCounters(name string) string {
	fd, err := syscall.Open(name, syscall.O_RDONLY|syscall.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer syscall.Close(fd)
	var text []byte
	for buf := make([]byte, 8<<10); !bytes.Contains(text, []byte("\noom_kill ")) || !bytes.HasSuffix(text, []byte("\n")); {
		n, err := syscall.Read(fd, buf)
		if n <= 0 || err != nil {
			break
		}
		text = append(text, buf[:n]...)
	}
	return string(text)
}
