//go:build linux

package lifecycle_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// stoppedWithGatedStart makes the sandbox "fix", whose next start hook waits at the gate and then counts its run in ~/starts.
func stoppedWithGatedStart(w *e2e.World, checkout string) e2e.Gate {
	gate := w.NewGate()
	w.AddConfig(fmt.Sprintf("hooks.start = [%q]\n", gate.Script+"; echo started >> ~/starts"))
	w.Create("fix", checkout, "--no-hooks", "--mount", gate.Dir)
	w.OK("stop", "fix")
	return gate
}

func cancelAtGate(e *e2e.Editor, gate e2e.Gate, method string) {
	id := e.Request(method, e2e.Obj{"sandbox": "fix"})
	gate.AwaitReached()
	e.Notify("$/cancelRequest", e2e.Obj{"id": id})
	e.WantError(id, -32800, protocol.KindCancelled)
}

func TestStartHooksRunThoughTheRequestThatBootedIsCancelled(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	gate := stoppedWithGatedStart(w, "worktree")
	cancelAtGate(w.Editor(), gate, "sandbox/start")
	gate.Open()
	e2e.Equal(t, "the hook's runs", w.Sh("fix", "cat ~/starts"), "started")
}

func TestStartHooksRunAfterACancelledRemovalHasBootedTheSandbox(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	hook, check := stoppedWithGatedStart(w, "worktree"), w.NewGate()
	hook.Open()
	check.HoldHostGit("refs/berth/keep")
	e := w.Editor()
	cancelAtGate(e, check, "sandbox/remove")
	check.Open()
	e2e.Equal(t, "the hook's runs", w.Sh("fix", "cat ~/starts"), "started")
}

func TestStartHooksThatACrashCutShortRunAgain(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	gate := stoppedWithGatedStart(w, "worktree")
	start := w.Background("start", "fix")
	gate.AwaitReached()
	w.KillHost()
	start()
	rig.Eventually(t, "the end of the hook", func() bool {
		return !slices.ContainsFunc(e2e.AllPids(), func(pid int) bool { return strings.Contains(e2e.CommandLine(pid), gate.Dir+"/open") })
	})
	gate.Open()
	e2e.Equal(t, "the hook's runs", w.Sh("fix", "cat ~/starts"), "started")
}

func TestAStopEndsAStartHookThatHangs(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	gate := stoppedWithGatedStart(w, "worktree")
	e := w.Editor()
	cancelAtGate(e, gate, "sandbox/start")
	// This waits for the hook, and is ahead of the stop.
	e.Request("fs/stat", e2e.Obj{"sandbox": "fix", "path": ".", "passive": true})
	w.OK("stop", "fix")
	e2e.Equal(t, "the state", w.Inspect("fix").State, protocol.StateStopped)
}

func TestACancelledSubscriptionEnds(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	gate := stoppedWithGatedStart(w, "clone")
	cancelAtGate(w.Editor(), gate, "watch/subscribe")
	gate.Open()
	w.Sh("fix", "true")
	// A subscription that went on would hold the sandbox.
	w.WantPruned("--max-age 1ms", "fix", "")
}

func TestWhatASandboxCanWriteIsDistrustedWhileItIsSetUp(t *testing.T) {
	for _, verb := range []string{"create", "recreate"} {
		t.Run(verb, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			gate := w.NewGate()
			if verb == "recreate" {
				w.Create("fix", "worktree")
			}
			plant := fmt.Sprintf(`printf '#!/bin/sh\ntouch %[1]s/ran\n' > %[1]s/git; chmod +x %[1]s/git; `, gate.Dir)
			w.AddConfig(fmt.Sprintf("mounts = [%q]\nsetup = [%q]\n", gate.Dir, plant+gate.Script))
			making := w.Background(verb, "fix")
			gate.AwaitReached()
			doctor := w.Command("doctor")
			doctor.Env = w.Env.With("PATH=" + gate.Dir + ":" + w.Env.Get("PATH"))
			e2e.WantIn(t, w.Finish(doctor).Stdout, "git version")
			gate.Open()
			e2e.Equal(t, "the outcome, and whether the planted git ran", fmt.Sprint(making().Code, rig.Exists(gate.Dir+"/ran")), "0 false")
		})
	}
}

func TestAnAutomaticPruneDoesNotWalkAPinnedWorktree(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	pinned := w.Create("pinned", "worktree")
	w.Create("idle", "worktree")
	w.OK("pin", "pinned")
	w.OK("stop", "pinned")
	w.OK("host", "stop")
	opens, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	rig.Must(t, err)
	defer unix.Close(opens)
	_, err = unix.InotifyAddWatch(opens, pinned.HostPath+"/src", unix.IN_OPEN)
	rig.Must(t, err)

	w.AddConfig("prune.idle = '1ms'\n")
	w.Create("next", "shared")
	rig.Eventually(t, "the prune", func() bool { return w.Inspect("idle").State == protocol.StateRemoved })
	if n, _ := unix.Read(opens, make([]byte, 4096)); n > 0 {
		t.Error("a directory of the pinned worktree was opened")
	}
}

func TestBusyNamesWhoHoldsTheSandbox(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	gate := w.NewGate()
	w.Create("fix", "worktree", "--mount", gate.Dir)
	command := w.Background("exec", "fix", "--", "sh", "-c", gate.Script)
	gate.AwaitReached()
	e2e.WantIn(t, w.Run("prune", "--max-age", "1ms").Stderr, "in use by the command sh")
	gate.Open()
	e2e.Equal(t, "the command", command().Code, 0)
}
