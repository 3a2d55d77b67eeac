package filetree

import (
	"io/fs"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// clone has nothing to do, since an ordinary copy makes a reflink.
func clone(*os.File, *os.Root, string) bool { return false }

// LowerPriority lets a process group have the cores and the disk only while others leave them free.
func LowerPriority(group int) error {
	const whoIsGroup, idleClass = 2, 3 << 13 // from linux/ioprio.h
	if _, _, errno := unix.Syscall(unix.SYS_IOPRIO_SET, whoIsGroup, uintptr(group), idleClass); errno != 0 {
		return errno
	}
	return unix.Setpriority(unix.PRIO_PGRP, group, 19)
}

// ChangedAt is when anything about a file was last changed. No program can choose that time.
func ChangedAt(info fs.FileInfo) time.Time {
	return time.Unix(info.Sys().(*syscall.Stat_t).Ctim.Unix())
}
