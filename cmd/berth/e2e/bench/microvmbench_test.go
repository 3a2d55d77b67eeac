//go:build linux

package bench_test

import (
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

func BenchmarkMicroVM(b *testing.B) {
	w := e2e.NewWorld(b, "native")
	kernel := rig.MicroVM(b).Kernel
	w.Configure("backend = 'microvm'\ncpus = 1\nmemory = '512m'\n" + e2e.Emulated(kernel))
	initramfs := w.Home + "/initramfs"
	w.Must(w.Program("sh", "-c", `cd "${1%/*}" && echo busybox | ./busybox cpio -o -H newc > "$2"`, "sh", rig.Tool(b, "busybox"),
		initramfs))
	khz := w.Must(w.Program("awk", `/^cpu MHz/ { printf "%d", $4 * 1000; exit }`, "/proc/cpuinfo"))
	bare := append(e2e.Argv("-nodefaults -no-user-config -no-reboot -display none -serial stdio -M microvm,acpi=on,rtc=on -accel tcg -cpu max,la57=off -m 512M"),
		"-kernel", kernel, "-initrd", initramfs, "-append",
		"console=ttyS0 quiet reboot=t panic=-1 pci=off cryptomgr.notests no_timer_check tsc=reliable mitigations=off "+
			"transparent_hugepage=madvise tsc_early_khz="+khz+" rdinit=/busybox -- echo booted")
	for b.Loop() {
		t := inTurns(7, func() time.Duration {
			return e2e.Timed(func() { e2e.WantIn(b, w.Must(w.Program("qemu-system-x86_64", bare...)), "booted") })
		}, creating(w, "shared"))
		compared(b, "Create and first exec, microvm, emulated", ms(t[1]), "a bare boot", ms(t[0]), noGoal)
	}
}
