//go:build linux

package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func emulated(kernel string) string {
	return fmt.Sprintf("[microvm]\nkernel = '%s'\naccel = 'tcg'\n", kernel)
}

func TestTheJourneyInAMicroVM(t *testing.T) {
	w := parallelWorld(t, "native")
	kernel := rig.MicroVM(t).Kernel
	w.configure("cache = true\nsetup = [{ run = 'id -u > /run/../etc/installed', root = true }]\n" + emulated(kernel))
	w.fails(1, argv("create vm --backend microvm --cache"), "has no package cache")
	e := w.editor()
	vm := w.create("vm", "worktree", "--backend", "microvm", "--cpus", "1", "--port", "3000", "--allow", "allowed.example")
	if release := w.sh("vm", "uname -r"); release == w.must(w.program("uname", "-r")) || !strings.HasSuffix(kernel, release) {
		t.Errorf("the kernel inside is %s", release)
	}

	equal(t, "what root has set up, and no cache", w.sh("vm", "cat /etc/installed; echo $GOCACHE"), "0")

	e.call("watch/subscribe", obj{"sandbox": "vm"})
	w.sh("vm", "echo '// edited' >> src/main.go")
	e.awaitChange(protocol.Change{Path: "src/main.go", Kind: protocol.Changed})
	rig.WriteFile(w, vm.HostPath+"/from-host", "fresh")
	equal(t, "the host's edit", w.sh("vm", "cat from-host && git commit -qam Edit"), "fresh")

	there := "cd '" + strings.ReplaceAll(vm.Workspace, "'", `'\''`) + "'"
	equal(t, "over SSH", w.must(w.sshConfig()("ssh", vm.SSHHost, there+" && git log -1 --format=%s")), "Edit")
	w.serve("vm", "TCP-LISTEN:3000")
	rig.Eventually(t, "it listens", func() bool { return len(w.inspect("vm").Listening) > 0 })
	w.wantAnswer("from the machine", vm.Ports[0].URL)
	equal(t, "a host that is not allowed", w.sh("vm", "curl -s -o /dev/null -w '%{http_code}' http://other.example"), "403")

	w.killHost()
	equal(t, "root, under the next host", w.ok("exec", "vm", "--root", "--", "sh", "-c", "id -u; rm from-host"), "0")
	w.ok("merge", "vm", "--rm")
	equal(t, "the merged file", w.read("src/main.go"), "package main\n// edited\n")
}

func TestAnOrdinaryUsersMicroVM(t *testing.T) {
	w := parallelWorld(t, "native")
	// The user must be able to read the kernel, wherever the project lies.
	w.must(w.program("cp", "-r", rig.Installed(t, "kernel"), w.home))
	_, kernel, _ := strings.Cut(rig.MicroVM(t).Kernel, "/.tools")
	w.configure(emulated("~" + kernel))
	w.becomeOrdinary()
	w.create("vm", "shared", "--backend", "microvm", "--cpus", "1")
	w.ok("exec", "vm", "--root", "--", "sh", "-c", "echo root | tee by-root >> /etc/ld.so.cache")
	equal(t, "what root has written", w.sh("vm", "touch by-agent; tail -c 5 /etc/ld.so.cache"), "root")
	equal(t, "their owners on the host", w.must(w.program("stat", "-c", "%u", "by-root", "by-agent")), "1234\n1234")
}

func TestUnpackingAnImageSurvivesCancelsAndLeavesNoMachine(t *testing.T) {
	w := parallelWorld(t, "docker")
	w.addConfig("cpus = 1\n" + emulated(rig.MicroVM(t).Kernel))
	e := w.editor()
	create := func(name string) int {
		return e.request("sandbox/create", obj{"name": name, "backend": "microvm", "checkout": "mountless", "image": rig.BusyboxImage, "workDoneToken": name})
	}
	first := create("first")
	e.awaitProgress("making a disk of " + rig.BusyboxImage)
	create("second")
	e.awaitState("second", protocol.StateCreating)
	e.notify("$/cancelRequest", obj{"id": first})
	e.wantError(first, -32800, protocol.KindCancelled)
	e.awaitProgress("making a disk of " + rig.BusyboxImage)

	pid := 0
	rig.Eventually(t, "the second has a machine for it", func() bool {
		entries, _ := os.ReadDir(w.state("microvm/images"))
		for _, entry := range entries {
			text, _ := os.ReadFile(w.state("microvm/images/" + entry.Name() + "/process"))
			_, _ = fmt.Sscan(string(text), &pid)
		}
		return pid != 0 && strings.Contains(commandLine(pid), "supervisor")
	})
	w.killHost()
	rig.Eventually(t, "that machine has ended", func() bool { return commandLine(pid) == "" })
}

// commandLine is "" for a process that has ended.
func commandLine(pid int) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return string(text)
}

func TestThreeBackendsInOneProject(t *testing.T) {
	w := parallelWorld(t, "docker")
	w.addConfig("env = ['A=1']\n" + emulated(rig.MicroVM(t).Kernel))
	for name, checkout := range map[string]string{"native": "worktree", "docker": "mountless", "microvm": "clone"} {
		w.create(name, checkout, "--backend", name)
		w.sh(name, "echo "+name+" > work")
	}
	listed := func() (rows []string) {
		for _, s := range w.list() {
			rows = append(rows, fmt.Sprint(s.Backend, " ", s.State, " ", s.Drift))
		}
		return slices.Sorted(slices.Values(rows))
	}
	equal(t, "the list", fmt.Sprint(listed()), "[docker running false microvm running false native running false]")
	w.ok("stop", "microvm")
	config := rig.ReadFile(t, w.berthHome+"/config.toml")
	w.configure(strings.Replace(config, "'tcg'", "'kvm'", 1))
	equal(t, "with another accelerator", fmt.Sprint(listed()), "[docker running false microvm stopped true native running false]")
	w.configure(strings.Replace(config, "A=1", "A=2", 1))
	equal(t, "with another variable", fmt.Sprint(listed()), "[docker running true microvm stopped true native running true]")

	w.wantPruned("--idle 1ms", "docker microvm native", "")
	w.ok("restore", "microvm")
	equal(t, "what was restored", w.sh("microvm", "cat work; echo $A $FROM_IMAGE"), "microvm\n2 yes")
}

// BenchmarkMicroVM has for its peer the same machine less its devices, and a busybox that ends at once.
func BenchmarkMicroVM(b *testing.B) {
	w := newWorld(b, "native")
	kernel := rig.MicroVM(b).Kernel
	w.configure("backend = 'microvm'\ncpus = 1\nmemory = '512m'\n" + emulated(kernel))
	initramfs := w.home + "/initramfs"
	w.must(w.program("sh", "-c", `cd "${1%/*}" && echo busybox | ./busybox cpio -o -H newc > "$2"`, "sh", rig.Tool(b, "busybox"), initramfs))
	khz := w.must(w.program("awk", `/^cpu MHz/ { printf "%d", $4 * 1000; exit }`, "/proc/cpuinfo"))
	bare := append(argv("-nodefaults -no-user-config -no-reboot -display none -serial stdio -M microvm,acpi=on,rtc=on -accel tcg -cpu max,la57=off -m 512M"),
		"-kernel", kernel, "-initrd", initramfs, "-append", "console=ttyS0 quiet reboot=t panic=-1 pci=off cryptomgr.notests no_timer_check tsc=reliable mitigations=off "+
			"transparent_hugepage=madvise tsc_early_khz="+khz+" rdinit=/busybox -- echo booted")
	for b.Loop() {
		t := inTurns(7, func() time.Duration {
			return timed(func() { wantIn(b, w.must(w.program("qemu-system-x86_64", bare...)), "booted") })
		}, w.creating("shared"))
		compared(b, "Create and first exec, microvm, emulated", ms(t[1]), "a bare boot", ms(t[0]), atMost(1.5))
	}
}
