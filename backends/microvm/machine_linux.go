package microvm

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
)

// machine holds the programs and settings with which this host boots a microvm.
type machine struct {
	QEMU      string `json:"qemu"`
	Virtiofsd string `json:"virtiofsd"`
	// Standalone is false for the virtiofsd that came with QEMU until 8.0, which takes other options.
	Standalone bool `json:"standalone,omitempty"`
	// Lacks are those of laterOptions that the standalone one does not know.
	Lacks []string `json:"lacks,omitempty"`
	Mkfs  string   `json:"mkfs"`
	// Programs are what the jail needs to run the first two.
	Programs    toolchain.Tools `json:"programs"`
	Kernel      kernel          `json:"kernel"`
	Accel       string          `json:"accel"`
	BootTimeout time.Duration   `json:"bootTimeout"`
}

// Distributions keep these programs off an ordinary user's PATH.
var offPathDirs = []string{"/usr/libexec", "/usr/lib", "/usr/lib/qemu", "/usr/libexec/virtiofsd", "/usr/sbin", "/sbin"}

// laterOptions are not in every standalone virtiofsd: that of Ubuntu 24.04 lacks the first.
var laterOptions = []string{"--allow-mmap", "--no-announce-submounts"}

var bootTimeouts = map[string]time.Duration{backends.AccelKVM: 30 * time.Second, backends.AccelTCG: 90 * time.Second}

func unavailable(hint, format string, args ...any) error {
	return protocol.Errorf(protocol.KindUnavailable, format, args...).WithHint("%s", hint)
}

func findMachine(ctx context.Context, caller backends.Caller, req backends.Request) (m machine, err error) {
	if runtime.GOARCH != "amd64" {
		return m, protocol.Errorf(protocol.KindUnsupported, "QEMU's microvm machine exists only for amd64").WithHint("use another backend")
	}
	settings := caller.Settings.MicroVM
	m.Accel = cmp.Or(settings.Accel, backends.AccelKVM)
	m.BootTimeout = cmp.Or(settings.BootTimeout.Duration, bootTimeouts[m.Accel])
	wider := caller
	wider.Env = caller.Env.With("PATH=" + caller.Env.Get("PATH") + ":" + strings.Join(offPathDirs, ":"))
	for _, program := range []struct {
		path        *string
		name, which string
	}{{&m.QEMU, "qemu-system-x86_64", "qemu-system-x86"}, {&m.Virtiofsd, "virtiofsd", "virtiofsd"}, {&m.Mkfs, "mkfs.ext4", "e2fsprogs"}} {
		if *program.path, err = wider.LookPath(program.name); err != nil {
			return m, unavailable("install it; its package is usually "+program.which,
				"the microvm backend needs %s, which is not on the PATH", program.name)
		}
	}
	version, err := output(ctx, m.Virtiofsd, "--version")
	if err != nil {
		return m, err
	}
	if m.Standalone = !strings.Contains(version, "QEMU"); m.Standalone {
		help, err := output(ctx, m.Virtiofsd, "--help")
		if err != nil {
			return m, err
		}
		m.Lacks = slices.DeleteFunc(slices.Clone(laterOptions), func(option string) bool { return strings.Contains(help, option) })
	}
	wider.Env = protocol.Env{"HOME=" + caller.Env.Get("HOME"), "PATH=" + filepath.Dir(m.QEMU) + ":" + filepath.Dir(m.Virtiofsd)}
	req.Code = backends.Code{Project: req.Project}
	m.Programs, _ = toolchain.NewSearch(wider.Env, req).Find(caller.Untrusted)
	if m.Kernel, err = findKernel(caller); err != nil || m.Accel == backends.AccelTCG {
		return m, err
	}
	return m, checkKVM("/dev/kvm", "/proc/cpuinfo")
}

func output(ctx context.Context, program string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Env = "/", []string{"PATH=/usr/bin:/bin"}
	said, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", program, err, strings.TrimSpace(string(said)))
	}
	return string(said), nil
}

var virtualises = regexp.MustCompile(`(?m)^flags\s*:.*\b(vmx|svm)\b`)

// checkKVM also asks the processor, since in some virtual machines the device opens and a guest then hangs.
func checkKVM(device, cpuinfo string) error {
	const otherwise = `, or set accel = "tcg" under [microvm] in the config for slow emulation`
	if flags, _ := os.ReadFile(cpuinfo); !virtualises.Match(flags) {
		return unavailable("turn on virtualisation in the firmware, or nested virtualisation"+otherwise,
			"this processor does not offer KVM")
	}
	file, err := os.OpenFile(device, os.O_RDWR, 0)
	if err != nil {
		return unavailable("join the kvm group, log in again and run `berth host stop`"+otherwise, "KVM cannot be used: %v", err)
	}
	return file.Close()
}

// qemuArgs are for the jail, with the link as descriptor 3.
func (m machine) qemuArgs(cpus int, memory int64, disks map[string]bool) []string {
	size := fmt.Sprint(memory>>20, "M")
	// With huge pages always on, each small process clears megabytes, which the host must then give the machine.
	kernelArgs := "console=ttyS0 quiet reboot=t panic=-1 pci=off cryptomgr.notests no_timer_check transparent_hugepage=madvise"
	cpu := "host"
	if m.Accel == backends.AccelTCG {
		// The kernel's own measure of an emulated clock often hangs. An emulated processor has none of the flaws.
		cpu, kernelArgs = "max,la57=off", kernelArgs+fmt.Sprintf(" tsc_early_khz=%d tsc=reliable mitigations=off", clockKHz())
	}
	args := []string{
		m.QEMU, "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none", "-serial", "stdio",
		"-M", "microvm,acpi=on,rtc=on,memory-backend=ram", "-accel", m.Accel, "-cpu", cpu, "-smp", fmt.Sprint(cpus), "-m", size,
		"-object", "memory-backend-memfd,id=ram,share=on,size=" + size, "-global", "virtio-mmio.force-legacy=false",
		"-kernel", bootDir + "/" + kernelFile, "-initrd", bootDir + "/" + initramfsFile,
		"-append", kernelArgs + " rdinit=" + guestPath + " -- " + Verb + " " + roleInit,
		"-chardev", "socket,id=link,fd=3", "-device", "virtio-serial-device,max_ports=2", "-device", "virtserialport,chardev=link,nr=1",
	}
	for _, share := range shares {
		args = append(args, "-chardev", "socket,id="+share+",path="+shareSocket(share),
			"-device", "vhost-user-fs-device,chardev="+share+",tag="+share)
	}
	for _, disk := range slices.Sorted(maps.Keys(disks)) {
		options := map[bool]string{true: "readonly=on", false: "discard=unmap"}[disks[disk]]
		args = append(args, "-drive", "if=none,format=raw,id="+disk+",file="+diskDir+"/"+disk+","+options,
			"-device", "virtio-blk-device,drive="+disk+",serial="+disk)
	}
	return args
}

// virtiofsdArgs are for the jail, with the socket as descriptor 3.
func (m machine) virtiofsdArgs(share string, descriptors uint64) []string {
	args := []string{m.Virtiofsd, "--fd=3", fmt.Sprint("--rlimit-nofile=", descriptors)}
	if m.Standalone {
		// Its own sandboxes need root or a user namespace. The jail is one.
		args = append(args, "--shared-dir=/"+share, "--sandbox=none", "--log-level=error",
			"--inode-file-handles=never", "--no-announce-submounts")
		args = append(args, map[string][]string{ownShare: {"--cache=always"}, liveShare: {"--cache=never", "--allow-mmap"}}[share]...)
		return slices.DeleteFunc(args, func(arg string) bool { return slices.Contains(m.Lacks, arg) })
	}
	// With no cache at all, files could not be mapped. With no timeout, each read asks whether the file has changed.
	cache := map[string]string{ownShare: "cache=always", liveShare: "cache=auto,timeout=0"}[share]
	return append(args, "-o", "source=/"+share+",sandbox=chroot,log_level=err,"+cache)
}
