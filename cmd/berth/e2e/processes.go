//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

// ProcNumber is the first number after a label in one of a process's files.
func ProcNumber(t testing.TB, pid int, file, label string) float64 {
	_, rest, _ := strings.Cut(rig.ReadFile(t, fmt.Sprintf("/proc/%d/%s", pid, file)), label)
	n, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
	rig.Must(t, err)
	return n
}

// AllPids lists the machine's processes.
func AllPids() (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// Emulated is the config that boots a kernel without KVM.
func Emulated(kernel string) string {
	return fmt.Sprintf("[microvm]\nkernel = '%s'\naccel = 'tcg'\n", kernel)
}

// CommandLine is "" for a process that has ended.
func CommandLine(pid int) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return string(text)
}

// Jails are the guests whose log is in this world, whatever berth has recorded.
func (w *World) Jails() (pids []int) {
	for _, pid := range AllPids() {
		if CommandLine(pid) == "/.berth/berth\x00__guest\x00init\x00" {
			if log, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/2", pid)); strings.HasPrefix(log, w.BerthHome) {
				pids = append(pids, pid)
			}
		}
	}
	return pids
}
