//go:build linux

package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/docker/docker/api/types/container"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func TestAStaleSandboxIsRecreatedOnItsNextUse(t *testing.T) {
	onEachBackend(t, func(w *world) {
		const setup = "setup = ['echo x >> ~/setups']\n"
		w.setenv("TOKEN=one")
		w.trustProject(setup + "env = ['A=old', 'TOKEN']\nhide = ['a', 'b']")
		made := w.create("fix", "worktree")
		w.sh("fix", "echo work > uncommitted; echo notes > ~/notes")
		equal(w, "the hash of a twin", w.create("twin", "worktree").SpecHash, made.SpecHash)

		w.setenv("TOKEN=two")
		w.trustProject("# Reordered.\nhide = ['b', './a']\nenv = ['TOKEN', 'A=old']\nagent = 'claude'\n" + setup)
		equal(w, "drift from the same spec", w.inspect("fix").Drift, false)

		w.trustProject(setup + "env = ['A=new', 'TOKEN']\nhide = ['a', 'b', 'c']")
		wantIn(w, w.ok("ls"), "drift")
		equal(w, "the changes", fmt.Sprint(w.inspect("fix").Changed), "[env: another value for A hide: now with c]")
		w.ok("stop", "twin")
		var uses sync.WaitGroup
		for _, name := range argv("fix fix fix twin") {
			uses.Go(func() { equal(w, "the variable in "+name, w.sh(name, "echo $A"), "new") })
		}
		uses.Wait()
		equal(w, "what is kept", oneLine(w.sh("fix", "cat uncommitted ~/notes ~/setups")), "work notes x x")
		equal(w, "drift afterwards", w.inspect("fix").Drift, false)
	})
}

func TestAStaleSandboxStaysWhereRecreatingWouldCostSomething(t *testing.T) {
	w := parallelWorld(t, "docker")
	w.configureProject("env = ['A=old']")
	for name, checkout := range map[string]string{"inside": "mountless", "rooted": "shared", "busy": "shared", "reached": "shared"} {
		w.create(name, checkout)
	}
	w.ok("exec", "rooted", "--root", "--", "touch", "/etc/by-hand")
	server := w.ok("exec", "busy", "--detach", "--", "sleep", "1000")
	hangUp := w.holdSSH("reached")
	w.configureProject("env = ['A=new']")
	for name, reason := range map[string]string{"inside": "mountless", "rooted": "root commands", "busy": "running processes (sleep)", "reached": "a connection open"} {
		got := w.run("exec", name, "--", "sh", "-c", "echo $A")
		equal(t, "the variable in "+name, got.stdout, "old\n")
		wantIn(t, got.stderr, "out of date", reason, "berth recreate "+name)
	}
	equal(t, "a second notice", w.run(argv("exec inside -- true")...).stderr, "")

	wantIn(t, w.ok("recreate", "busy", "--dry-run"), "another value for A", "running processes (sleep)")
	equal(t, "after a dry run", w.sleepers("busy", "1000"), 1)
	wantIn(t, w.run("recreate", "rooted").stderr, "loses what root commands")
	w.ok("cancel", server)
	hangUp()
	for _, name := range argv("rooted busy reached") {
		rig.Eventually(t, name+" is renewed", func() bool { return w.sh(name, "echo $A") == "new" })
	}
}

// holdSSH opens a connection that runs nothing.
func (w *world) holdSSH(sandbox string) (hangUp func()) {
	target := decode[protocol.SSHTargetResult](w, w.editor().call("ssh/target", obj{"sandbox": sandbox}))
	ready := w.home + "/ssh-" + sandbox
	ssh := w.program("ssh", "-F", target.ConfigFile, "-N", "-o", "PermitLocalCommand=yes", "-o", "LocalCommand=touch "+ready, target.Host)
	rig.Must(w, ssh.Start())
	hangUp = sync.OnceFunc(func() { _, _ = ssh.Process.Kill(), ssh.Wait() })
	w.Cleanup(hangUp)
	rig.Eventually(w, "ssh is connected", func() bool { return rig.Exists(ready) })
	return hangUp
}

func TestARecreateThatFailsLeavesTheOldSandboxWorking(t *testing.T) {
	w := parallelWorld(t, "docker")
	w.create("fix", "clone")
	w.sh("fix", "echo old > /tmp/instance")
	rig.WriteFile(t, w.file("Dockerfile"), "FROM "+rig.BusyboxImage+"\nRUN echo the reason && false\n")
	for config, cause := range map[string]string{
		"image = '127.0.0.1:1/missing:1'": "could not be pulled", "dockerfile = 'Dockerfile'": "the reason", "setup = ['echo x >> ~/tries; exit 9']": "exited with 9",
	} {
		w.trustProject(config)
		got := w.run("recreate", "fix")
		equal(t, "the status", got.code, 1)
		wantIn(t, got.stderr, cause)
		got = w.run(argv("exec fix -- cat /tmp/instance")...)
		equal(t, "the instance", got.stdout, "old\n")
		wantIn(t, got.stderr, "recreating it failed", cause)
		w.sh("fix", "true")
	}
	equal(t, "tries of setup, by hand and unasked", w.sh("fix", "wc -l < ~/tries"), "2")
	containers, _ := w.onEngine()
	equal(t, "containers", containers, 1)
}

func TestASandboxDeletedBehindBerthsBack(t *testing.T) {
	onEachBackend(t, func(w *world) {
		stopped, tree, doomed := w.create("stopped", "clone"), w.create("tree", "worktree"), w.create("doomed", "worktree")
		w.sh("stopped", "echo kept > file")
		w.ok("stop", "stopped")
		if w.usesDocker() {
			rig.Must(w, rig.Docker(w).ContainerRemove(w.Context(), "berth-"+stopped.ID+"-1", container.RemoveOptions{}))
		} else {
			rig.Must(w, os.RemoveAll(w.state("native/"+stopped.ID+"/instance-1")))
		}
		w.sh("tree", commits("committed")+"echo staged > staged; git add staged")
		rig.Must(w, os.RemoveAll(tree.HostPath))
		w.git("worktree", "remove", "--force", "--force", doomed.HostPath)
		equal(w, "broken ones", strings.Count(w.ok("ls"), "broken"), 3)
		w.fails(125, argv("exec tree -- true"), "deleted outside berth", "berth recreate tree")

		w.ok("recreate", "stopped")
		equal(w, "the clone's file", w.sh("stopped", "cat file"), "kept")
		w.ok("recreate", "tree")
		equal(w, "the worktree", w.status("tree"), "created committed, created staged")
		equal(w, "its branch on the host", w.in(tree.HostPath).git("branch", "--show-current"), "berth/tree")
		w.ok("rm", "doomed")
		w.ok("restore", "doomed")
		equal(w, "one that was removed and restored", w.sh("doomed", "git status --short; cat README.md"), "# A project")
	})
}

func TestAWorktreeThatIsHalfRebuiltIsBrokenAndKeepsWhatIsPutBack(t *testing.T) {
	w := parallelWorld(t, "native")
	tree := w.create("fix", "worktree")
	w.sh("fix", commits("committed"))
	rig.Must(t, os.RemoveAll(tree.HostPath))
	w.configureProject("env = ['A=1']")
	w.fails(125, argv("exec fix -- true"), "deleted outside berth")

	// This is what a host leaves that dies before the new instance has started.
	rig.WriteFile(t, w.state("sandboxes/"+tree.ID+"/regrowing"), "")
	rig.WriteFile(t, tree.HostPath+"/README.md", "put back")
	equal(t, "the state", w.inspect("fix").State, protocol.StateBroken)
	w.ok("recreate", "fix")
	equal(t, "the files", w.status("fix"), "changed README.md, created committed")
}

func TestARestoreWhoseImageHasGoneFollowsTheWholeConfig(t *testing.T) {
	w := parallelWorld(t, "docker")
	rig.WriteFile(t, w.file(".berth/Dockerfile"), "FROM "+rig.BusyboxImage+"\nENV OF="+rand.Text()+"\n")
	w.trustProject("")
	w.create("fix", "shared")
	w.ok("rm", "fix")
	w.ok("image", "rm")
	w.trustProject("setup = ['echo done > ~/setup', 'exit 9']\nports = [3000]")
	wantIn(t, w.run("restore", "fix").stderr, "exited with 9")
	equal(t, "what setup wrote", w.sh("fix", "cat ~/setup"), "done")
	equal(t, "ports", len(w.inspect("fix").Ports), 1)
}

func TestACallerWithAnotherEnvironmentTakesNothingFromASandbox(t *testing.T) {
	w := parallelWorld(t, "native")
	w.setenv("BERTH_HOME=", "XDG_STATE_HOME="+w.home+"/state", "XDG_CONFIG_HOME="+w.home+"/config")
	t.Cleanup(func() { w.run("rm", "--force", "fix"); w.run("host", "stop") })
	rig.WriteFile(t, w.home+"/config/berth/config.toml", "env = ['A=mine']\n[services.openai]")
	terminal, elsewhere := w.in(w.project), w.in(w.project)
	terminal.setenv("OPENAI_BASE_URL=http://127.0.0.1:1", "OPENAI_API_KEY=for-the-gateway")
	made := terminal.create("fix", "shared")

	elsewhere.setenv("XDG_CONFIG_HOME=" + w.home + "/other")
	got := elsewhere.run(argv("exec fix -- printenv A")...)
	wantIn(t, got.stdout+got.stderr, "mine\n", "it was made with the config")

	w.configureProject("env = ['B=1']")
	equal(t, "after drift", w.sh("fix", "echo $B"), "1")
	kept := w.home + "/state/berth/sandboxes/" + made.ID
	wantIn(t, rig.ReadFile(t, kept+"/record.json")+rig.ReadFile(t, kept+"/secrets.json"), "http://127.0.0.1:1", "for-the-gateway")
}

func TestOneSandboxCannotHaveItsSetupRunWhereTheUsersKeysAre(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("lent", "worktree", "--git-credential", "git.example")
	w.create("here", "shared")
	w.sh("here", `mkdir .berth; echo 'setup = ["touch ~/ran"]' > .berth/config.toml`)
	got := w.run("exec", "lent", "--", "sh", "-c", "test ! -e ~/ran")
	equal(t, "the status", got.code, 0)
	wantIn(t, got.stderr, "another sandbox can write")
}
