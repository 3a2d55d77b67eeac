package filetree

import (
	"os"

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
