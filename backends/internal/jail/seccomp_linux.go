package jail

import (
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// denied lists calls that no development tool needs and that reach parts of the
// kernel which namespaces do not divide, or which have a record of flaws.
var denied = []uint32{
	unix.SYS_ACCT, unix.SYS_BPF, unix.SYS_CHROOT, unix.SYS_CLOCK_SETTIME, unix.SYS_DELETE_MODULE,
	unix.SYS_FANOTIFY_INIT, unix.SYS_FINIT_MODULE, unix.SYS_FSCONFIG, unix.SYS_FSMOUNT, unix.SYS_FSOPEN,
	unix.SYS_FSPICK, unix.SYS_INIT_MODULE, unix.SYS_KEXEC_LOAD, unix.SYS_LOOKUP_DCOOKIE, unix.SYS_MOUNT,
	unix.SYS_MOUNT_SETATTR, unix.SYS_MOVE_MOUNT, unix.SYS_OPEN_BY_HANDLE_AT, unix.SYS_OPEN_TREE,
	unix.SYS_PERF_EVENT_OPEN, unix.SYS_PIVOT_ROOT, unix.SYS_QUOTACTL, unix.SYS_QUOTACTL_FD, unix.SYS_REBOOT,
	unix.SYS_SETNS, unix.SYS_SETTIMEOFDAY, unix.SYS_SWAPOFF, unix.SYS_SWAPON, unix.SYS_SYSLOG,
	unix.SYS_UMOUNT2, unix.SYS_USERFAULTFD, unix.SYS_VHANGUP,
}

// absent lists calls that are denied as if the kernel lacked them, which makes
// programs fall back. A filter cannot read the flags of clone3; the key calls
// would reach the host session's keyring.
var absent = []uint32{
	unix.SYS_CLONE3, unix.SYS_IO_URING_SETUP, unix.SYS_IO_URING_ENTER, unix.SYS_IO_URING_REGISTER,
	unix.SYS_ADD_KEY, unix.SYS_KEYCTL, unix.SYS_REQUEST_KEY,
}

const (
	// lastReviewed is the newest call that these lists take into account. Later
	// ones are absent, and so is the whole x32 range.
	lastReviewed = unix.SYS_REMOVEXATTRAT

	newNamespaces = unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET |
		unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP

	// Offsets in struct seccomp_data. An argument's is that of its low half, which
	// is all that the kernel reads of the ones tested here.
	offsetCall, offsetArch, offsetArg0, offsetArg1 = 0, 4, 16, 24
)

var auditArch = map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}

type program []bpf.Instruction

var allow = bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}

func fail(errno unix.Errno) bpf.Instruction {
	return bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(errno)}
}

func load(offset uint32) bpf.Instruction { return bpf.LoadAbsolute{Off: offset, Size: 4} }

// when runs then, which must return, if the loaded value passes the test.
func (p program) when(test bpf.JumpTest, value uint32, then ...bpf.Instruction) program {
	return append(append(p, bpf.JumpIf{Cond: test, Val: value, SkipFalse: uint8(len(then))}), then...)
}

func filter(arch uint32, fileServer bool) program {
	// Another ABI has other call numbers, and would slip past everything below.
	p := program{load(offsetArch)}.when(bpf.JumpNotEqual, arch, bpf.RetConstant{Val: unix.SECCOMP_RET_KILL_PROCESS})
	p = append(p, load(offsetCall)).when(bpf.JumpGreaterThan, lastReviewed, fail(unix.ENOSYS))

	namespaces := append(program{load(offsetArg0)}.when(bpf.JumpBitsSet, newNamespaces, fail(unix.EPERM)), allow)
	p = p.when(bpf.JumpEqual, unix.SYS_CLONE, namespaces...).when(bpf.JumpEqual, unix.SYS_UNSHARE, namespaces...)

	// These two type into a terminal.
	p = p.when(bpf.JumpEqual, unix.SYS_IOCTL, append(program{load(offsetArg1)}.
		when(bpf.JumpEqual, unix.TIOCSTI, fail(unix.EPERM)).
		when(bpf.JumpEqual, unix.TIOCLINUX, fail(unix.EPERM)), allow)...)

	// Some families, such as vsock, lead out of a network namespace.
	families := program{load(offsetArg0)}
	for _, family := range []uint32{unix.AF_UNIX, unix.AF_INET, unix.AF_INET6, unix.AF_NETLINK} {
		families = families.when(bpf.JumpEqual, family, allow)
	}
	families = append(families, fail(unix.EAFNOSUPPORT))
	p = p.when(bpf.JumpEqual, unix.SYS_SOCKET, families...).when(bpf.JumpEqual, unix.SYS_SOCKETPAIR, families...)

	if fileServer {
		p = p.when(bpf.JumpEqual, unix.SYS_CHROOT, allow).when(bpf.JumpEqual, unix.SYS_SETRESUID, fail(0)).
			when(bpf.JumpEqual, unix.SYS_SETRESGID, fail(0))
	}
	for _, call := range denied {
		p = p.when(bpf.JumpEqual, call, fail(unix.EPERM))
	}
	for _, call := range absent {
		p = p.when(bpf.JumpEqual, call, fail(unix.ENOSYS))
	}
	return append(p, allow)
}

// loadFilter acts on the calling thread.
func loadFilter(fileServer bool) error {
	arch, ok := auditArch[runtime.GOARCH]
	if !ok {
		return fmt.Errorf("there is none for %s", runtime.GOARCH)
	}
	raw, err := bpf.Assemble(filter(arch, fileServer))
	if err != nil {
		return err
	}
	code := make([]unix.SockFilter, len(raw))
	for i, in := range raw {
		code[i] = unix.SockFilter{Code: in.Op, Jt: in.Jt, Jf: in.Jf, K: in.K}
	}
	prog := unix.SockFprog{Len: uint16(len(code)), Filter: &code[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&prog))); errno != 0 {
		return errno
	}
	return nil
}
