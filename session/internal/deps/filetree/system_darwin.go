package filetree

import (
	"io/fs"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// clone reports whether it has made a reflink, which only APFS can.
func clone(source *os.File, to *os.Root, as string) bool {
	dir, err := to.Open(".")
	if err != nil {
		return false
	}
	defer dir.Close()
	return unix.Fclonefileat(int(source.Fd()), int(dir.Fd()), as, unix.CLONE_NOOWNERCOPY) == nil
}

// LowerPriority lets a process group have the cores only while others leave them free.
func LowerPriority(group int) error { return unix.Setpriority(unix.PRIO_PGRP, group, 19) }

// ChangedAt is when anything about a file was last changed. No program can choose that time.
func ChangedAt(info fs.FileInfo) time.Time {
	return time.Unix(info.Sys().(*syscall.Stat_t).Ctimespec.Unix())
}
