//go:build linux

package backends_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestTheJourneyInAMicroVM(t *testing.T) {
	rig.Tool(t, "curl")
	w := e2e.ParallelWorld(t, "native")
	kernel := rig.MicroVM(t).Kernel
	w.Configure("cache = true\nsetup = [{ run = 'id -u > /run/../etc/installed', root = true }]\n" + e2e.Emulated(kernel))
	e := w.Editor()
	vm := w.Create("vm", "worktree", "--backend", "microvm", "--cpus", "1", "--port", "3000", "--allow", "allowed.example")
	if release := w.Sh("vm", "uname -r"); release == w.Must(w.Program("uname", "-r")) || !strings.HasSuffix(kernel, release) {
		t.Errorf("the kernel inside is %s", release)
	}

	e2e.Equal(t, "what root has set up, and the cache", w.Sh("vm", "cat /etc/installed; echo $GOCACHE"), "0\n/var/cache/berth/go-build")

	e.Call("watch/subscribe", e2e.Obj{"sandbox": "vm"})
	w.Sh("vm", "echo '// edited' >> src/main.go")
	e.AwaitChange(protocol.Change{Path: "src/main.go", Kind: protocol.Changed})
	rig.WriteFile(w, vm.HostPath+"/from-host", "fresh")
	e2e.Equal(t, "the host's edit", w.Sh("vm", "cat from-host && git commit -qam Edit"), "fresh")

	there := "cd '" + strings.ReplaceAll(vm.Workspace, "'", `'\''`) + "'"
	e2e.Equal(t, "over SSH", w.Must(w.SSHConfig()("ssh", vm.SSHHost, there+" && git log -1 --format=%s")), "Edit")
	w.Serve("vm", "tcp4 :3000")
	rig.Eventually(t, "it listens", func() bool { return len(w.Inspect("vm").Listening) > 0 })
	w.WantAnswer("from the machine", vm.Ports[0].URL)
	e2e.Equal(t, "a host that is not allowed", w.Sh("vm", "curl -s -o /dev/null -w '%{http_code}' http://other.example"), "403")

	before := w.Checkpoint("vm")
	w.Sh("vm", "git reset -q --hard HEAD~1; git clean -fdxq; touch ~/later /tmp/later")
	w.Rewind("vm", before)
	const state = "git log -1 --format=%s; cat from-host; ls ~/later /tmp/later 2>/dev/null; true"
	e2e.Equal(t, "after a rewind", w.Sh("vm", state), "Edit\nfresh")
	w.OK("fork", "vm", "other")
	e2e.Equal(t, "in a fork", w.Sh("other", state), "Edit\nfresh")

	const leftovers = "ls /run/root.pid /tmp/user.pid $XDG_RUNTIME_DIR/* /tmp/work 2>/dev/null; true"
	w.OK("exec", "other", "--root", "--", "sh", "-c", "echo 1 > /run/root.pid")
	w.Sh("other", "for file in /tmp/user.pid $XDG_RUNTIME_DIR/file /tmp/work; do echo 1 > $file; done")
	w.OK("stop", "other")
	e2e.Equal(t, "what is left after a start", w.Sh("other", leftovers), "/tmp/work")

	w.KillHost()
	e2e.Equal(t, "root, under the next host", w.OK("exec", "vm", "--root", "--", "sh", "-c", "id -u; rm from-host"), "0")
	w.OK("merge", "vm", "--rm")
	e2e.Equal(t, "the merged file", w.Read("src/main.go"), "package main\n// edited\n")
}

func TestAnOrdinaryUsersMicroVM(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	// The user must be able to read the kernel, wherever the project lies.
	w.Must(w.Program("cp", "-r", rig.Installed(t, "kernel"), w.Home))
	_, kernel, _ := strings.Cut(rig.MicroVM(t).Kernel, "/.tools")
	w.Configure(e2e.Emulated("~" + kernel))
	w.BecomeOrdinary()
	w.Create("vm", "shared", "--backend", "microvm", "--cpus", "1")
	w.OK("exec", "vm", "--root", "--", "sh", "-c", "echo root | tee by-root >> /etc/ld.so.cache")
	e2e.Equal(t, "what root has written", w.Sh("vm", "touch by-agent; tail -c 5 /etc/ld.so.cache"), "root")
	e2e.Equal(t, "their owners on the host", w.Must(w.Program("stat", "-c", "%u", "by-root", "by-agent")), "1234\n1234")

	w.Git("config", "user.name", "Other")
	e2e.Equal(t, "the git guard, after git has replaced the config", w.Sh("vm", "! git config user.name Own 2>/dev/null && git config user.name"), "Other")
}

func TestUnpackingAnImageSurvivesCancelsAndLeavesNoMachine(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	w.AddConfig("cpus = 1\n" + e2e.Emulated(rig.MicroVM(t).Kernel))
	e := w.Editor()
	create := func(name string) int {
		return e.Request("sandbox/create", e2e.Obj{
			"name": name, "backend": "microvm", "checkout": "mountless", "image": rig.BusyboxImage, "workDoneToken": name,
		})
	}
	first := create("first")
	e.AwaitProgress("making a disk of " + rig.BusyboxImage)
	create("second")
	e.AwaitState("second", protocol.StateCreating)
	e.Notify("$/cancelRequest", e2e.Obj{"id": first})
	e.WantError(first, -32800, protocol.KindCancelled)
	e.AwaitProgress("making a disk of " + rig.BusyboxImage)

	pid := 0
	rig.Eventually(t, "the second has a machine for it", func() bool {
		entries, _ := os.ReadDir(w.State("microvm/images"))
		for _, entry := range entries {
			text, _ := os.ReadFile(w.State("microvm/images/" + entry.Name() + "/process"))
			_, _ = fmt.Sscan(string(text), &pid)
		}
		return pid != 0 && strings.Contains(e2e.CommandLine(pid), "supervisor")
	})
	w.KillHost()
	rig.Eventually(t, "that machine has ended", func() bool { return e2e.CommandLine(pid) == "" })
}

func TestThreeBackendsInOneProject(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	w.AddConfig("env = ['A=1']\n" + e2e.Emulated(rig.MicroVM(t).Kernel))
	for name, checkout := range map[string]string{"native": "worktree", "docker": "mountless", "microvm": "clone"} {
		w.Create(name, checkout, "--backend", name)
		w.Sh(name, "echo "+name+" > work")
	}
	listed := func() (rows []string) {
		for _, s := range w.List() {
			rows = append(rows, fmt.Sprint(s.Backend, " ", s.State, " ", s.Drift))
		}
		return slices.Sorted(slices.Values(rows))
	}
	e2e.Equal(t, "the list", fmt.Sprint(listed()), "[docker running false microvm running false native running false]")
	w.OK("stop", "microvm")
	config := rig.ReadFile(t, w.BerthHome+"/config.toml")
	w.Configure(strings.Replace(config, "'tcg'", "'kvm'", 1))
	e2e.Equal(t, "with another accelerator", fmt.Sprint(listed()), "[docker running false microvm stopped true native running false]")
	w.Configure(strings.Replace(config, "A=1", "A=2", 1))
	e2e.Equal(t, "with another variable", fmt.Sprint(listed()), "[docker running true microvm stopped true native running true]")

	w.WantPruned("--idle 1ms", "docker microvm native", "")
	w.OK("restore", "microvm")
	e2e.Equal(t, "what was restored", w.Sh("microvm", "cat work; echo $A $FROM_IMAGE"), "microvm\n2 yes")
}
