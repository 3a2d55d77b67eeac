//go:build linux

package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func TestStopRecreateAndRemoveLoseNothing(t *testing.T) {
	onEachBackend(t, func(w *world) {
		made := w.create("fix", "mountless")
		w.sh("fix", "echo work > file; echo login > ~/login")
		wantWork := func(after string) {
			w.Helper()
			equal(w, "the files after "+after, w.sh("fix", "cat file ~/login"), "work\nlogin")
			now := w.inspect("fix")
			equal(w, "the identity after "+after, now.ID+now.SSHHost, made.ID+made.SSHHost)
		}
		w.ok("stop", "fix")
		equal(w, "the state", w.inspect("fix").State, protocol.StateStopped)
		wantWork("stop")

		w.sh("fix", "touch /tmp/scratch")
		w.ok("recreate", "fix")
		w.sh("fix", "test ! -e /tmp/scratch")
		wantWork("recreate")

		wantIn(w, w.run("rm", "fix").stderr, "berth restore fix")
		equal(w, "listed", len(w.list()), 0)
		w.fails(125, argv("exec fix -- true"), "was removed", "berth restore fix")
		w.ok("rm", "fix", "never-was")
		w.ok("host", "stop")
		equal(w, "the removed one", w.list("--removed")[0].ID, made.ID)
		if w.usesDocker() {
			containers, volumes := w.onEngine()
			equal(w, "containers and volumes", [2]int{containers, volumes}, [2]int{0, 2})
		}
		w.ok("restore", "fix")
		wantWork("restore")

		w.ok("rm", "--force", "fix")
		w.fails(1, argv("restore fix"), "no removed sandbox")
		w.wantNothingLeft()
	})
}

func TestARemovedSandboxFreesItsNameAndKeepsItsWork(t *testing.T) {
	w := parallelWorld(t, "native")
	for _, content := range []string{"first", "second", "third"} {
		w.create("fix", "mountless")
		w.sh("fix", "echo "+content+" > file")
		if content != "third" {
			w.ok("rm", "fix")
		}
	}
	w.fails(1, argv("restore fix"), "already", "--as")
	w.ok("restore", "fix", "--as", "older")
	w.ok("rm", "--force", "fix")
	wantIn(t, w.run("rm", "--force", "fix").stderr, "an earlier fix is kept")
	w.ok("restore", "fix")
	equal(t, "the contents", w.sh("older", "cat file")+" "+w.sh("fix", "cat file"), "second first")
}

func TestTwoProjectsWithTheSameNamesDoNotMeet(t *testing.T) {
	onEachBackend(t, func(w *world) {
		other := w.in(w.newRepo("elsewhere/my project"))
		var made []protocol.Sandbox
		for _, project := range []*world{w, other} {
			project.git("switch", "-qc", "feat/x")
			made = append(made, project.create("fix", "shared"))
			project.sh("fix", "pwd > ~/where")
		}
		equal(w, "the SSH hosts differ", made[0].SSHHost != made[1].SSHHost, true)
		equal(w, "listed here and in all", [2]int{len(w.list()), len(w.list("--all"))}, [2]int{1, 2})
		equal(w, "the other, by id", w.sh(made[1].ID, "cat ~/where"), other.project)
		equal(w, "the other, by -C", w.ok("-C", other.project, "ssh", "fix", "--", "cat ~/where"), other.project)
		w.ok("rm", "--force", "fix")
		w.ok("rm", "--force", "fix")
		equal(w, "the other afterwards", other.sh("fix", "cat ~/where; git branch --show-current"), other.project+"\nfeat/x")
	})
}

func TestLinkedWorktreesAndLinksAreTheSameProject(t *testing.T) {
	w := parallelWorld(t, "native")
	made := w.create("fix", "shared")
	linked, alias := filepath.Join(w.home, "linked"), filepath.Join(w.home, "alias")
	w.git("worktree", "add", "-q", linked)
	rig.Must(t, os.Symlink(w.project, alias))
	for _, dir := range []string{linked, linked + "/src", alias + "/src"} {
		equal(t, "the sandbox from "+dir, w.in(dir).inspect("fix").ID, made.ID)
	}
	plain := w.in(rig.TempDir(t))
	equal(t, "outside a repository", plain.create("fix", "shared").Project, plain.project)
}

func TestATreeCannotClaimToBelongToAnotherProject(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "mountless")
	impostor := w.in(rig.TempDir(t))
	rig.WriteFile(t, impostor.file(".git"), "gitdir: .g\n")
	rig.WriteFile(t, impostor.file(".g/commondir"), w.file(".git"))
	rig.WriteFile(t, impostor.file(".g/gitdir"), impostor.file(".git"))
	equal(t, "sandboxes seen from there", len(impostor.list()), 0)
}

func TestBadCreatesSayOneLineAndLeaveNothing(t *testing.T) {
	w := parallelWorld(t, "native")
	create := func(flags string) []string { return argv("create --checkout shared " + flags) }
	for _, name := range []string{"../x", "a/b", "a b", ".hidden", "a..b", "x.lock", "é", "a\x1b[2J", strings.Repeat("n", 64)} {
		w.fails(2, append(create("--"), name), "not a valid sandbox name")
	}
	w.fails(2, create("--backend vm"), `no backend "vm"`, "native, docker")
	w.fails(2, create("--checkout copy"), `no checkout "copy"`)
	w.fails(2, create("--network open"), `no network "open"`)
	w.fails(2, create("--memory lots"), "not a size")
	w.fails(2, create("--cpus -1"), "cpu limit")
	w.fails(2, create("--env =x"), "cannot be set")
	w.fails(2, create("one two"), `"two"`)
	w.fails(1, create("--network direct"), "native backend has no direct network")
	w.fails(1, create("--memory 1g"), "native backend has no", "limits")
	w.fails(1, create("--image debian"), "native backend has no images")
	w.fails(1, create("--backend docker --image debian"), "no Docker engine answers at", "no-engine.sock")
	w.fails(1, create("-C /no/such/dir"), "/no/such/dir")
	w.in(w.home).fails(1, create(""), "refusing", "your home directory")
	w.in("/").fails(1, create(""), "refusing", "whole file system")
	w.in(w.berthHome).fails(1, create(""), "refusing", "berth's own state")
	rig.Must(t, os.Symlink(w.file("src"), w.home+"/.ssh"))
	w.fails(1, create(""), "refusing", "credentials")
	w.wantNothingLeft()
}

func TestAMountIsCheckedAgainAtEveryStart(t *testing.T) {
	w := parallelWorld(t, "native")
	id := w.create("fix", "shared").ID
	w.ok("stop", "fix")
	rig.Must(t, os.Rename(w.project, w.project+".moved"))
	rig.Must(t, os.Symlink(w.home, w.project))
	outside := w.in("/")
	outside.fails(1, []string{"start", id}, "has become a link")
	equal(t, "the state", outside.inspect(id).State, protocol.StateBroken)
	rig.Must(t, os.Remove(w.project))
	rig.Must(t, os.Rename(w.project+".moved", w.project))
	equal(t, "once it is back", w.sh("fix", "ls src"), "main.go")
}

func TestConfigLiesUnderFlagsAndRecreateReadsItAgain(t *testing.T) {
	w := parallelWorld(t, "native")
	w.setenv("PASSED=dummy-secret")
	w.configure("\ufeffcheckout = 'mountless'\r\nimage = 'only-for-docker'\r\nenv = ['A=config', 'B=config', 'PASSED']\r\n[network]\r\nmode = 'none'\r\n")
	w.ok("create", "fix", "--env", "B=flag")
	const show = `echo "$A $B $PASSED ${https_proxy:-none}"`
	equal(t, "at first", w.sh("fix", show), "config flag dummy-secret none")
	equal(t, "files with the secret", w.must(w.program("grep", "-rl", "dummy-secret", w.state(""))), w.state("sandboxes/"+w.inspect("fix").ID+"/secrets.json"))

	w.configure("env = ['A=changed', 'B=changed', 'PASSED']")
	w.env = w.env[:len(w.env)-1]
	w.ok("stop", "fix")
	equal(t, "after a restart", w.sh("fix", show), "config flag dummy-secret none")
	w.ok("recreate", "fix")
	equal(t, "after recreate", w.sh("fix", show), "changed flag dummy-secret http://127.0.0.1:13128")

	w.configure("\n\nchekout = 'shared'")
	w.fails(1, argv("create"), "config.toml:3", `"chekout"`, `"checkout"`)
	equal(t, "doctor's exit code", w.run("doctor").code, 1)
}

func TestADamagedOrNewerRecordIsLeftAloneAndTheOthersWork(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "shared")
	w.ok("host", "stop")
	rig.WriteFile(t, w.state("sandboxes/damaged/record.json"), `{"format": 1, "id"`)
	rig.WriteFile(t, w.state("sandboxes/newer/record.json"), `{"format": 99, "id": ["newer"]}`)
	equal(t, "listed", len(w.list()), 1)
	wantIn(t, w.run("doctor").stdout, "is damaged", "newer berth")
	equal(t, "the newer record", rig.ReadFile(t, w.state("sandboxes/newer/record.json")), `{"format": 99, "id": ["newer"]}`)
}
