package rig

import (
	"path/filepath"
	"testing"

	"github.com/berth/berth/backends"
)

// MicroVM returns the settings that boot the installed kernel on any machine, which is under emulation.
func MicroVM(t testing.TB) backends.MicroVMSettings {
	t.Helper()
	Slow(t)
	Tool(t, "qemu-system-x86_64")
	kernels, _ := filepath.Glob(Installed(t, "kernel") + "/boot/vmlinuz-*") // the pattern is well formed
	if len(kernels) == 0 {
		Missing(t, "a kernel in .tools/kernel")
	}
	return backends.MicroVMSettings{Kernel: kernels[0], Accel: backends.AccelTCG}
}
