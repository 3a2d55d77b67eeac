//go:build linux

package main

import (
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func TestClientsThatStartTogetherShareOneHost(t *testing.T) {
	w := parallelWorld(t, "native")
	var clients sync.WaitGroup
	codes := make([]int, 8)
	for i := range codes {
		clients.Go(func() { codes[i] = w.run("create", "same", "--checkout", "shared").code })
	}
	clients.Wait()
	failed := 0
	for _, code := range codes {
		failed += code
	}
	equal(t, "creates that lost the name", failed, 7)
	equal(t, "sandboxes", len(w.list()), 1)
}

func TestTheHostStaysForARunningSandboxAndThenExits(t *testing.T) {
	w := parallelWorld(t, "native")
	equal(t, "a host before any use", w.host().Running, false)
	w.create("fix", "shared")
	pid := w.host().Pid
	// The host of a second world, with nothing to do, shows when the first would have left.
	idle := newWorld(t, "native")
	idle.ok("ls")
	rig.Eventually(t, "the idle host exits", func() bool { return !rig.Exists(idle.state("host.sock")) })
	equal(t, "the host", w.host().Pid, pid)
	w.ok("stop", "fix")
	rig.Eventually(t, "the host exits", func() bool { return !rig.Exists(w.state("host.sock")) })
}

func TestHostStopLeavesSandboxesRunning(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "shared")
	w.ok("exec", "fix", "--detach", "--", "sleep", "1000")
	e := w.editor()
	w.ok("host", "stop")
	equal(t, "the host runs", w.host().Running, false)
	equal(t, "the exit code of the editor's child", e.exit(), 1)
	equal(t, "processes", w.sleepers("fix", "1000"), 1)
}

func TestStandalone(t *testing.T) {
	w := parallelWorld(t, "native")
	e := w.editor("--standalone")
	equal(t, "the host", w.host().Pid, e.cmd.Process.Pid)
	w.create("fix", "shared")
	e.awaitState("fix", protocol.StateRunning)
	w.fails(1, argv("serve --standalone"), "running already", "berth host stop")
	e.quit()
	equal(t, "the host runs", w.host().Running, false)
	equal(t, "the sandbox", w.inspect("fix").State, protocol.StateRunning)
}

func TestANewerBinaryReplacesAnIdleHostAndOtherwiseSaysSo(t *testing.T) {
	old := parallelWorld(t, "native")
	newer := old.in(old.project)
	newer.berth = filepath.Join(rig.TempDir(t), "berth")
	old.must(old.program("cp", rig.Guest(t), newer.berth))
	rig.Must(t, os.Chtimes(newer.berth, time.Time{}, time.Now().Add(time.Hour)))

	old.create("fix", "shared")
	old.ok("exec", "fix", "--detach", "--", "sleep", "1000")
	e, pid := old.editor(), old.host().Pid
	busy := newer.run("ls")
	wantIn(t, busy.stderr, "older berth", "berth host stop")
	wantIn(t, busy.stdout, "fix")
	equal(t, "the busy host", old.host().Pid, pid)

	e.quit()
	equal(t, "the warning once it is idle", newer.run("ls").stderr, "")
	replaced := old.host().Pid
	equal(t, "the host is new", replaced != pid, true)
	equal(t, "processes, by the old binary", old.sleepers("fix", "1000"), 1)
	equal(t, "the host after that", old.host().Pid, replaced)
}

func TestTheHostTakesNothingFromTheClientThatStartedIt(t *testing.T) {
	w := parallelWorld(t, "native")
	starter := w.in(w.newRepo("other"))
	starter.setenv("TOKEN=starters", "ONLY_STARTERS=x")
	// The pipeline ends only if the host does not hold its descriptor 7.
	starter.must(starter.program("sh", "-c", `"$0" create keep --checkout shared 7>&1 >/dev/null | cat`, w.berth))
	w.setenv("TOKEN=callers")
	w.create("fix", "shared", "--env", "TOKEN", "--env", "ONLY_STARTERS")
	equal(t, "the variables", w.sh("fix", `echo "$TOKEN/$ONLY_STARTERS"`), "callers/")
}

func TestStateFollowsTheXDGDirectories(t *testing.T) {
	w := parallelWorld(t, "native")
	w.setenv("BERTH_HOME=", "XDG_CONFIG_HOME="+w.home+"/settings", "XDG_STATE_HOME=relative")
	rig.WriteFile(t, w.home+"/settings/berth/config.toml", "checkout = 'mountless'")
	equal(t, "the checkout", w.inspect(w.ok("create")).Checkout, protocol.CheckoutMountless)
	info, err := os.Stat(w.home + "/.local/state/berth")
	rig.Must(t, err)
	equal(t, "the state directory's mode", info.Mode().Perm(), 0o700)
}

// A user namespace in which no more may be made stands for a kernel that forbids them.
func TestForbiddenUserNamespacesGiveACommandToPaste(t *testing.T) {
	w := parallelWorld(t, "native")
	script := `echo 0 > /proc/sys/user/max_user_namespaces && "$0" doctor; "$0" create fix --checkout shared; code=$?; "$0" host stop; exit $code`
	cmd := w.program("unshare", "-Ur", "sh", "-c", script, w.berth)
	got := w.finish(cmd)
	equal(t, "the exit code", got.code, 1)
	wantIn(t, got.stdout, "failed   native", "sudo sysctl")
	wantIn(t, got.stderr, "needs user namespaces", "\n  echo user.max_user_namespaces=15000 | sudo tee")
	w.wantNothingLeft()
}
