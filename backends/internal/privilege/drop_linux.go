// Package privilege gives up a process's privileges for good. It knows nothing
// of what runs afterwards.
package privilege

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// User is an account to become.
type User struct{ UID, GID int }

// Drop empties every capability set of all but kept, forbids gaining privileges and, if user is
// not nil, becomes that user. It acts on the calling thread alone, which must be
// locked and must exec next: that leaves no thread with the old rights.
func Drop(user *User, kept ...uintptr) error {
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("forbid new privileges: %w", err)
	}
	for capability := uintptr(0); ; capability++ {
		if slices.Contains(kept, capability) {
			continue
		}
		err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0)
		if errors.Is(err, unix.EINVAL) {
			break // past the last one that this kernel knows
		}
		if err != nil {
			return fmt.Errorf("drop capability %d: %w", capability, err)
		}
	}
	if user != nil {
		if err := become(*user); err != nil {
			return fmt.Errorf("become uid %d: %w", user.UID, err)
		}
	}
	// What leaves these sets leaves the ambient set too.
	var sets [2]unix.CapUserData
	for _, capability := range kept {
		set := &sets[capability/32]
		set.Permitted |= 1 << (capability % 32)
		set.Effective, set.Inheritable = set.Permitted, set.Permitted
	}
	if err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return fmt.Errorf("drop capabilities: %w", err)
	}
	return nil
}

func become(user User) error {
	uid, gid := uintptr(user.UID), uintptr(user.GID)
	for _, call := range [][4]uintptr{
		{unix.SYS_SETGROUPS, 0, 0, 0},
		{unix.SYS_SETRESGID, gid, gid, gid},
		{unix.SYS_SETRESUID, uid, uid, uid},
	} {
		if _, _, errno := unix.RawSyscall(call[0], call[1], call[2], call[3]); errno != 0 {
			return errno
		}
	}
	return nil
}
