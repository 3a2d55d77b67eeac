//go:build linux

package main

import (
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func (w *world) writeScript(name, text string) {
	rig.WriteFile(w, w.file(name), "#!/bin/sh\n"+text+"\n")
	rig.Must(w, os.Chmod(w.file(name), 0o755))
}

func TestSetupRunsOnceAndTheStartHookAtEveryStart(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.configureProject(`setup = ["test -e README.md && echo setup >> ~/log"]
hooks.start = ["echo $BERTH_HOOK >> ~/log; test ! -e ~/fail; sleep 1000 >/dev/null 2>&1 &", "test ! -e ~/fail"]`)
		log := func() string { return oneLine(w.sh("fix", "cat ~/log; : > ~/log")) }
		w.create("fix", "clone", "--setup", "echo flag >> ~/log")
		equal(w, "at creation", log(), "setup flag start")
		equal(w, "what the hook left running", w.sleepers("fix", "1000"), 1)
		w.ok("stop", "fix")
		equal(w, "at a start", log(), "start")
		w.killHost()
		equal(w, "with a new host", log(), "")
		w.ok("stop", "fix")
		w.ok("rm", "fix")
		w.ok("restore", "fix")
		equal(w, "at a restore", log(), "start")
		w.ok("recreate", "fix")
		equal(w, "at a recreate", log(), "setup flag start")

		w.sh("fix", "touch ~/fail")
		w.ok("stop", "fix")
		got := w.run(argv("exec fix -- printf reached")...)
		wantIn(w, got.stdout+got.stderr, "reached", `the start command "test ! -e ~/fail" exited with 1`)
	})
}

func TestAHookThatFailsFailsTheCreateAndShowsTheEndOfItsOutput(t *testing.T) {
	w := parallelWorld(t, "native")
	before := w.repoState()
	for config, words := range map[string][]string{
		`setup = ["seq 1000; printf '\\033[31mno such package\\033[m' >&2; exit 3", "never"]`: {"exited with 3", "no such package", "| 990\n"},
		`setup = [{ run = "echo waiting; sleep 1000", timeout = "200ms" }]`:                   {"timed out after 200ms", "waiting"},
		"hooks.start = ['false']":                                    {"start command"},
		"hooks.host_ready = ['echo why; exit 4']":                    {"host_ready command", "exited with 4", "why"},
		"hooks = { timeout = '200ms', host_ready = ['sleep 1000'] }": {"timed out"},
		"setup = [{ run = 'true', root = true }]":                    {"no root user"},
	} {
		w.trustProject(config)
		got := w.run("create", "fix")
		equal(t, "the status", got.code, 1)
		wantIn(t, got.stderr, words...)
		equal(t, "it shows the start of the output, or escapes", strings.Contains(got.stderr, "| 1\n") || strings.Contains(got.stderr, "\x1b"), false)
	}
	w.wantNothingLeft()
	equal(t, "the repository", w.repoState(), before)

	w.configureProject("setup = ['false']")
	w.ok("create", "fix", "--no-hooks")
	equal(t, "drift", w.inspect("fix").Drift, false)
}

func TestAHooksOutputIsProgressAndItCanBeCancelled(t *testing.T) {
	w := parallelWorld(t, "native")
	w.configureProject("setup = ['echo installing; sleep 1000']")
	e := w.editor()
	id := e.request("sandbox/create", obj{"name": "fix", "workDoneToken": "t"})
	e.awaitProgress("setup: installing")
	e.notify("$/cancelRequest", obj{"id": id})
	e.wantError(id, -32800, protocol.KindCancelled)
	w.wantNothingLeft()
}

func TestRootSetupLastsThroughRestoreAndIsNoChangeByHand(t *testing.T) {
	w := parallelWorld(t, "docker")
	const setup = "setup = [{ run = 'id -u > /etc/installed; chmod 0 /etc/installed; cat /etc/installed > /etc/read', root = true }]\n"
	w.trustProject(setup)
	w.create("fix", "clone")
	w.ok("rm", "fix")
	w.ok("restore", "fix")
	equal(t, "what root set up", w.sh("fix", "cat /etc/read"), "0")
	w.trustProject(setup + "env = ['A=1']")
	equal(t, "after drift", w.sh("fix", "echo $A; cat /etc/read"), "1\n0")
}

func TestHostHooksNeverRunWhatASandboxChose(t *testing.T) {
	w := scriptedWorld(t)
	marker := w.home + "/marker"
	w.writeScript("notify.sh", `echo "$BERTH_HOOK $BERTH_RUN_STATUS $BERTH_BRANCH in $PWD" > ~/marker; echo notified`)
	w.git("add", ".")
	w.git("commit", "-qm", "Notify")
	w.configureProject(`hooks.host_ready = ['cp README.md "$BERTH_HOST_PATH/from-host"']` + "\nhooks.host_run_end = ['./notify.sh']")
	w.fails(1, argv("run -p true"), "needs your trust for hooks.host_run_end")
	wantIn(t, w.ok("trust", "--yes"), "runs this on your machine", "| #!/bin/sh")

	got := w.agentRun("fix", "-p", "rm from-host; exit 1")
	equal(t, "what the hook was told", rig.ReadFile(t, marker), "host_run_end failed berth/fix in "+w.project+"\n")
	wantIn(t, got.stdout, "host_run_end: notified")
	rig.Must(t, os.Remove(marker))

	const change = "echo 'touch ~/marker' >> notify.sh\n"
	got = w.agentRun("fix", "--merge", "-p", change+"git commit -qam Change")
	wantIn(t, got.stdout, "has changed meanwhile")
	w.fails(1, argv("run fix -p true"), "needs your trust")

	w.trustProject(`hooks.host_run_end = ['pwd > ~/where', 'sh "$BERTH_PROJECT"/notify.sh']`)
	wantIn(t, w.agentRun("here", "--checkout", "shared", "-p", "true").stdout, "a sandbox can write")
	equal(t, "where a hook runs while the tree is shared", rig.ReadFile(t, w.home+"/where"), "/\n")
	equal(t, "the script ran", rig.Exists(marker), false)
}

func TestAHostHooksScriptIsKnownHoweverItIsNamed(t *testing.T) {
	w := scriptedWorld(t)
	rig.WriteFile(t, w.file("tools/notify"), "the script's text")
	for _, command := range []string{
		"sh -e tools/notify", ". tools/notify", "cd tools && A=b/c ./notify >/dev/null", `bash -c "cd tools; sh notify"`, "true\npython3 ~/'my project'/tools/notify",
	} {
		w.configureProject("hooks.host_ready = ['''" + command + "''']")
		wantIn(t, w.run("trust").stdout, "| the script's text")
	}
	for _, script := range []string{"plain", "pipe.sh", "missing/yet"} {
		w.trustProject(`hooks.host_run_end = ['echo a/b 2>&1 >"$BERTH_HOST_PATH/log"', 'sh "$BERTH_HOST_PATH/` + script + `"']`)
		wantIn(t, w.agentRun("fix", "-p", "echo true > plain; mkfifo pipe.sh; true").stdout, "a sandbox can write", script)
	}
}
