//go:build linux

package lifecycle_test

import (
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestClientsThatStartTogetherShareOneHost(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	var clients sync.WaitGroup
	codes := make([]int, 8)
	for i := range codes {
		clients.Go(func() { codes[i] = w.Run("create", "same", "--checkout", "shared").Code })
	}
	clients.Wait()
	failed := 0
	for _, code := range codes {
		failed += code
	}
	e2e.Equal(t, "creates that lost the name", failed, 7)
	e2e.Equal(t, "sandboxes", len(w.List()), 1)
}

func TestTheHostStaysForARunningSandboxAndThenExits(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	e2e.Equal(t, "a host before any use", w.Host().Running, false)
	w.Create("fix", "shared")
	pid := w.Host().Pid
	// The host of a second world, with nothing to do, shows when the first would have left.
	idle := e2e.NewWorld(t, "native")
	idle.OK("ls")
	rig.Eventually(t, "the idle host exits", func() bool { return !rig.Exists(idle.State("host.sock")) })
	e2e.Equal(t, "the host", w.Host().Pid, pid)
	w.OK("stop", "fix")
	rig.Eventually(t, "the host exits", func() bool { return !rig.Exists(w.State("host.sock")) })
}

func TestHostStopLeavesSandboxesRunning(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "shared")
	w.OK("exec", "fix", "--detach", "--", "sleep", "1000")
	// Each one is dropped by itself, and so is another chance for a race.
	var editors []*e2e.Editor
	for range 30 {
		editors = append(editors, w.Editor())
	}
	w.OK("host", "stop")
	e2e.Equal(t, "the host runs", w.Host().Running, false)
	for _, e := range editors {
		e2e.Equal(t, "the exit code of the editor's child", e.Exit(), 1)
	}
	e2e.Equal(t, "processes", w.Sleepers("fix", "1000"), 1)
}

func TestStandalone(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	e := w.Editor("--standalone")
	e2e.Equal(t, "the host", w.Host().Pid, e.Cmd.Process.Pid)
	w.Create("fix", "shared")
	e.AwaitState("fix", protocol.StateRunning)
	w.Fails(1, e2e.Argv("serve --standalone"), "running already", "berth host stop")
	e.Quit()
	e2e.Equal(t, "the host runs", w.Host().Running, false)
	e2e.Equal(t, "the sandbox", w.Inspect("fix").State, protocol.StateRunning)
}

func TestANewerBinaryReplacesAnIdleHostAndOtherwiseSaysSo(t *testing.T) {
	old := e2e.ParallelWorld(t, "native")
	newer := old.In(old.Project)
	newer.Berth = filepath.Join(rig.TempDir(t), "berth")
	old.Must(old.Program("cp", rig.Guest(t), newer.Berth))
	rig.Must(t, os.Chtimes(newer.Berth, time.Time{}, time.Now().Add(time.Hour)))

	old.Create("fix", "shared")
	old.OK("exec", "fix", "--detach", "--", "sleep", "1000")
	e, pid := old.Editor(), old.Host().Pid
	busy := newer.Run("ls")
	e2e.WantIn(t, busy.Stderr, "older berth", "berth host restart")
	e2e.WantIn(t, busy.Stdout, "fix")
	e2e.Equal(t, "the busy host", old.Host().Pid, pid)

	e.Quit()
	e2e.Equal(t, "the warning once it is idle", newer.Run("ls").Stderr, "")
	replaced := old.Host().Pid
	e2e.Equal(t, "the host is new", replaced != pid, true)
	e2e.Equal(t, "processes, by the old binary", old.Sleepers("fix", "1000"), 1)
	e2e.Equal(t, "the host after that", old.Host().Pid, replaced)
}

func TestTheHostTakesNothingFromTheClientThatStartedIt(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	starter := w.In(w.NewRepo("other"))
	starter.AddEnv("TOKEN=starters", "ONLY_STARTERS=x")
	// The pipeline ends only if the host does not hold its descriptor 7.
	starter.Must(starter.Program("sh", "-c", `"$0" create keep --checkout shared 7>&1 >/dev/null | cat`, w.Berth))
	w.AddEnv("TOKEN=callers")
	w.Create("fix", "shared", "--env", "TOKEN", "--env", "ONLY_STARTERS")
	e2e.Equal(t, "the variables", w.Sh("fix", `echo "$TOKEN/$ONLY_STARTERS"`), "callers/")
}

func TestStateFollowsTheXDGDirectories(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.AddEnv("BERTH_HOME=", "XDG_CONFIG_HOME="+w.Home+"/settings", "XDG_STATE_HOME=relative")
	rig.WriteFile(t, w.Home+"/settings/berth/config.toml", "checkout = 'mountless'")
	e2e.Equal(t, "the checkout", w.Inspect(w.OK("create")).Checkout, protocol.CheckoutMountless)
	info, err := os.Stat(w.Home + "/.local/state/berth")
	rig.Must(t, err)
	e2e.Equal(t, "the state directory's mode", info.Mode().Perm(), 0o700)
}

// A user namespace in which no more may be made stands for a kernel that forbids them.
func TestForbiddenUserNamespacesGiveACommandToPaste(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	script := `echo 0 > /proc/sys/user/max_user_namespaces && "$0" doctor; "$0" create fix --checkout shared; code=$?; "$0" host stop; exit $code`
	cmd := w.Program("unshare", "-Ur", "sh", "-c", script, w.Berth)
	got := w.Finish(cmd)
	e2e.Equal(t, "the exit code", got.Code, 1)
	e2e.WantIn(t, got.Stdout, "failed   native", "sudo sysctl")
	e2e.WantIn(t, got.Stderr, "needs user namespaces", "\n  echo user.max_user_namespaces=15000 | sudo tee")
	w.WantNothingLeft()
}
