//go:build linux

package projects_test

import (
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func writeScript(w *e2e.World, name, text string) {
	rig.WriteFile(w, w.File(name), "#!/bin/sh\n"+text+"\n")
	rig.Must(w, os.Chmod(w.File(name), 0o755))
}

func TestSetupRunsOnceAndTheStartHookAtEveryStart(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.ConfigureProject(`setup = ["test -e README.md && echo setup >> ~/log"]
hooks.start = ["echo $BERTH_HOOK >> ~/log; test ! -e ~/fail; sleep 1000 >/dev/null 2>&1 &", "test ! -e ~/fail"]`)
		log := func() string { return e2e.OneLine(w.Sh("fix", "cat ~/log; : > ~/log")) }
		w.Create("fix", "clone", "--setup", "echo flag >> ~/log")
		e2e.Equal(w, "at creation", log(), "setup flag start")
		e2e.Equal(w, "what the hook left running", w.Sleepers("fix", "1000"), 1)
		w.OK("stop", "fix")
		e2e.Equal(w, "at a start", log(), "start")
		w.KillHost()
		e2e.Equal(w, "with a new host", log(), "")
		w.OK("stop", "fix")
		w.OK("rm", "fix")
		w.OK("restore", "fix")
		e2e.Equal(w, "at a restore", log(), "start")
		w.OK("recreate", "fix")
		e2e.Equal(w, "at a recreate", log(), "setup flag start")

		w.Sh("fix", "touch ~/fail")
		w.OK("stop", "fix")
		got := w.Run(e2e.Argv("exec fix -- printf reached")...)
		e2e.WantIn(w, got.Stdout+got.Stderr, "reached", `the start command "test ! -e ~/fail" exited with 1`)
	})
}

func TestAHookThatFailsFailsTheCreateAndShowsTheEndOfItsOutput(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	before := w.RepoState()
	for config, words := range map[string][]string{
		`setup = ["seq 1000; printf '\\033[31mno such package\\033[m' >&2; exit 3", "never"]`: {
			"exited with 3", "no such package", "| 990\n",
		},
		`setup = [{ run = "echo waiting; sleep 1000", timeout = "200ms" }]`: {"timed out after 200ms", "waiting"},
		"hooks.start = ['false']":                                    {"start command"},
		"hooks.host_ready = ['echo why; exit 4']":                    {"host_ready command", "exited with 4", "why"},
		"hooks = { timeout = '200ms', host_ready = ['sleep 1000'] }": {"timed out"},
		"setup = [{ run = 'true', root = true }]":                    {"no root user"},
	} {
		w.TrustProject(config)
		got := w.Run("create", "fix")
		e2e.Equal(t, "the status", got.Code, 1)
		e2e.WantIn(t, got.Stderr, words...)
		e2e.Equal(t, "it shows the start of the output, or escapes", strings.Contains(got.Stderr, "| 1\n") ||
			strings.Contains(got.Stderr, "\x1b"), false)
	}
	w.WantNothingLeft()
	e2e.Equal(t, "the repository", w.RepoState(), before)

	w.ConfigureProject("setup = ['false']")
	w.OK("create", "fix", "--no-hooks")
	e2e.Equal(t, "drift", w.Inspect("fix").Drift, false)
}

func TestAHooksOutputIsProgressAndItCanBeCancelled(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.ConfigureProject("setup = ['echo installing; sleep 1000']")
	e := w.Editor()
	id := e.Request("sandbox/create", e2e.Obj{"name": "fix", "workDoneToken": "t"})
	e.AwaitProgress("setup: installing")
	e.Notify("$/cancelRequest", e2e.Obj{"id": id})
	e.WantError(id, -32800, protocol.KindCancelled)
	w.WantNothingLeft()
}

func TestRootSetupLastsThroughRestoreAndIsNoChangeByHand(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	const setup = "setup = [{ run = 'id -u > /etc/installed; chmod 0 /etc/installed; cat /etc/installed > /etc/read', root = true }]\n"
	w.TrustProject(setup)
	w.Create("fix", "clone")
	w.OK("rm", "fix")
	w.OK("restore", "fix")
	e2e.Equal(t, "what root set up", w.Sh("fix", "cat /etc/read"), "0")
	w.TrustProject(setup + "env = ['A=1']")
	e2e.Equal(t, "after drift", w.Sh("fix", "echo $A; cat /etc/read"), "1\n0")
}

func TestHostHooksNeverRunWhatASandboxChose(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	marker := w.Home + "/marker"
	writeScript(w, "notify.sh", `echo "$BERTH_HOOK $BERTH_RUN_STATUS $BERTH_BRANCH in $PWD" > ~/marker; echo notified`)
	w.Git("add", ".")
	w.Git("commit", "-qm", "Notify")
	w.ConfigureProject(`hooks.host_ready = ['cp README.md "$BERTH_HOST_PATH/from-host"']` + "\nhooks.host_run_end = ['./notify.sh']")
	w.Fails(1, e2e.Argv("run -p true"), "needs your trust for hooks.host_run_end")
	e2e.WantIn(t, w.OK("trust", "--yes"), "runs this on your machine", "| #!/bin/sh")

	got := w.AgentRun("fix", "-p", "rm from-host; exit 1")
	e2e.Equal(t, "what the hook was told", rig.ReadFile(t, marker), "host_run_end failed berth/fix in "+w.Project+"\n")
	e2e.WantIn(t, got.Stdout, "host_run_end: notified")
	rig.Must(t, os.Remove(marker))

	const change = "echo 'touch ~/marker' >> notify.sh\n"
	got = w.AgentRun("fix", "--merge", "-p", change+"git commit -qam Change")
	e2e.WantIn(t, got.Stdout, "has changed meanwhile")
	w.Fails(1, e2e.Argv("run fix -p true"), "needs your trust")

	w.TrustProject(`hooks.host_run_end = ['pwd > ~/where', 'sh "$BERTH_PROJECT"/notify.sh']`)
	e2e.WantIn(t, w.AgentRun("here", "--checkout", "shared", "-p", "true").Stdout, "a sandbox can write")
	e2e.Equal(t, "where a hook runs while the tree is shared", rig.ReadFile(t, w.Home+"/where"), "/\n")
	e2e.Equal(t, "the script ran", rig.Exists(marker), false)
}

func TestAHostHooksScriptIsKnownHoweverItIsNamed(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	rig.WriteFile(t, w.File("tools/notify"), "the script's text")
	for _, command := range []string{
		"sh -e tools/notify", ". tools/notify", "cd tools && A=b/c ./notify >/dev/null", `bash -c "cd tools; sh notify"`,
		"true\npython3 ~/'my project'/tools/notify",
	} {
		w.ConfigureProject("hooks.host_ready = ['''" + command + "''']")
		e2e.WantIn(t, w.Run("trust").Stdout, "| the script's text")
	}
	for _, script := range []string{"plain", "pipe.sh", "missing/yet"} {
		w.TrustProject(`hooks.host_run_end = ['echo a/b 2>&1 >"$BERTH_HOST_PATH/log"', 'sh "$BERTH_HOST_PATH/` + script + `"']`)
		e2e.WantIn(t, w.AgentRun("fix", "-p", "echo true > plain; mkfifo pipe.sh; true").Stdout, "a sandbox can write", script)
	}
}
