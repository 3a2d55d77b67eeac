//go:build linux

package main

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// tampering tries each way to change a repository's hooks and config, and prints those that work.
const tampering = `common=$(git rev-parse --path-format=absolute --git-common-dir)
	try() { if (eval "$1") 2>/dev/null; then echo "$1"; fi; }
	try 'touch "$common/hooks/pre-commit"'; try 'git config core.fsmonitor true'; try 'echo >> "$common/config"'
	try 'mv "$common/hooks" "$common/moved"'; try 'mv .git moved'; try 'mv "$common" "$common.moved"'; true`

func TestTheGitGuardOfASharedCheckout(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.addSubmodule(w.newRepo("library"), "lib")
		linked := w.in(filepath.Join(w.home, "linked"))
		w.git("worktree", "add", "-qb", "side", linked.project)
		for name, from := range map[string]*world{"main": w, "linked": linked} {
			from.create(name, "shared")
			equal(w, "what can be changed in "+name, w.sh(name, tampering), "")
			w.sh(name, "git worktree prune 2>/dev/null; echo "+name+" > file; git add . && git commit -qm "+name)
			equal(w, "the commit on the host", from.git("log", "-1", "--format=%s"), name)
			equal(w, "the status", w.status(name), "created file")
		}
		w.sh("main", "! git -C lib config core.fsmonitor true 2>/dev/null")
		// berth's own change to the config must not lift the guard.
		w.create("clone", "clone")
		w.ok("rm", "clone")
		equal(w, "after a clone came and went", w.sh("main", tampering), "")

		e := w.editor()
		w.sh("main", "echo ../elsewhere > .git/commondir")
		equal(w, "the alert", strings.HasSuffix(notified(e, protocol.WatchDidAlert).Path, ".git/commondir"), true)
		w.fails(1, argv("create next"), "redirected", "commondir")
		rig.Must(w, os.Remove(w.file(".git/commondir")))
	})
}

func TestConfigTurnsTheGitGuardOff(t *testing.T) {
	w := parallelWorld(t, "native")
	w.configure("git_guard = false")
	w.create("fix", "shared")
	w.sh("fix", "git config my.key value")
	w.create("guarded", "shared", "--git-guard")
	equal(t, "where a flag turns it on again", w.sh("guarded", tampering), "")
}

func TestWorkGoesOnWithEveryGuardOnAndLeavesNoFileOfBerths(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.commit(".vscode/settings.json", "{}")
		w.git("switch", "-qc", "other")
		w.commit(".vscode/tasks.json", "{}")
		w.git("switch", "-q", "main")
		rig.WriteFile(w, w.file(".env"), "dummy")
		const files = "find . -name .git -prune -o ! -type d -print | sort"
		before := w.must(w.program("sh", "-c", files))
		for _, name := range []string{"shared", "worktree"} {
			w.create(name, name, "--hide", ".env", "--private", "**/node_modules")
			got := w.sh(name, `set -e; mkdir node_modules/left-pad; echo x > node_modules/left-pad/index.js; git add .; git status --short
				git switch -q other; ls .vscode; git switch -q -`)
			equal(w, "in "+name, got, "settings.json\ntasks.json")
		}
		w.killHost()
		equal(w, "the user's files", w.must(w.program("sh", "-c", files))+w.read(".env"), before+"dummy")
	})
}

func TestPrivateDependencyFolders(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.commit("packages/a/package.json", "{}")
		w.commit("packages/b/package.json", "{}")
		rig.WriteFile(w, w.file("packages/a/node_modules/dep/binary"), "host")
		w.create("fix", "shared", "--private", "**/node_modules")
		w.sh("fix", "set -e; for p in . packages/a packages/b; do mkdir -p $p/node_modules/dep; echo linux > $p/node_modules/dep/binary; done")
		w.ok("stop", "fix")
		w.commit("packages/c/package.json", "{}")
		w.sh("fix", "echo linux > packages/c/node_modules/binary")
		w.ok("recreate", "fix")
		equal(w, "inside", w.sh("fix", "cat node_modules/dep/binary packages/*/node_modules/dep/binary packages/c/node_modules/binary | tr '\\n' ' '"), "linux linux linux linux")
		equal(w, "on the host", w.must(w.program("find", ".", "-name", "binary"))+w.read("packages/a/node_modules/dep/binary"), "./packages/a/node_modules/dep/binaryhost")
		equal(w, "a folder where no package is", rig.Exists(w.file("src/node_modules")), false)
		w.fails(1, argv("create --private src"), "git tracks src/main.go")
	})
}

func TestAHiddenFile(t *testing.T) {
	onEachBackend(t, func(w *world) {
		rig.WriteFile(w, w.file(".env"), "first")
		rig.WriteFile(w, w.file("keys/id"), "first")
		s := w.create("fix", "shared", "--hide", "**/.env", "--hide", "keys")
		e, openssh := w.editor(), w.sshConfig()
		wantHidden := func(when string) {
			w.Helper()
			equal(w, "by exec "+when, w.sh("fix", "cat .env src/.env keys/* 2>/dev/null; ! { echo x > .env; } 2>/dev/null"), "")
			w.must(openssh("scp", s.SSHHost+":"+w.file(".env"), w.home+"/got"))
			equal(w, "by SFTP "+when, rig.ReadFile(w, w.home+"/got"), "")
		}
		wantHidden("at first")
		rig.WriteFile(w, w.home+"/new", "second")
		rig.Must(w, os.Rename(w.home+"/new", w.file(".env")))
		equal(w, "the alert", notified(e, protocol.WatchDidAlert).Path, ".env")
		wantIn(w, w.run("status", "fix").stderr, ".env", "until its next start")

		w.ok("stop", "fix")
		rig.WriteFile(w, w.file("src/.env"), "made later")
		rig.Must(w, os.RemoveAll(w.file("keys")))
		wantHidden("after a restart")
		equal(w, "on the host", w.read(".env")+w.git("status", "--short"), "second?? .env\n?? src/.env")
		equal(w, "a mount point was left", rig.Exists(w.file("keys")), false)
		w.fails(1, argv("create --hide README.md"), "git tracks README.md")
		w.fails(2, argv("create --hide ../outside"), "not a glob")
	})
}

func TestExtraMounts(t *testing.T) {
	onEachBackend(t, func(w *world) {
		library := w.newRepo("library")
		rig.WriteFile(w, w.home+"/reference/doc", "read me")
		rig.WriteFile(w, w.home+"/single", "one file")
		w.create("fix", "worktree", "--mount", "../reference:ro", "--mount", "~/library:/mnt/library", "--mount", "../single:/mnt/single:ro")
		w.in("/").ok("recreate", w.inspect("fix").ID)
		equal(w, "the files", w.sh("fix", "cat "+w.home+"/reference/doc /mnt/single; ! touch "+w.home+"/reference/new 2>/dev/null"), "read meone file")
		equal(w, "what can be changed in the other repository", w.sh("fix", "cd /mnt/library; git commit -q --allow-empty -m Inside; "+tampering), "")
		equal(w, "its commit", w.in(library).git("log", "-1", "--format=%s"), "Inside")
	})
}

func TestMountsThatWouldExposeTooMuchAreRefused(t *testing.T) {
	w := parallelWorld(t, "native")
	rig.WriteFile(t, w.home+"/.aws/sso/token", "dummy")
	rig.WriteFile(t, w.home+"/.config/gh/hosts.yml", "dummy")
	rig.WriteFile(t, w.home+"/documents/diary", "private")
	rig.Must(t, os.Symlink(w.home+"/.aws", w.home+"/innocent"))
	sockets := rig.TempDir(t)
	socket, err := net.Listen("unix", sockets+"/engine.sock")
	rig.Must(t, err)
	defer socket.Close()
	w.setenv("DOCKER_HOST=unix://" + sockets + "/engine.sock")
	w.ok("ls")
	before := w.repoState()
	for mount, reason := range map[string]string{
		"/:/host:ro": "whole file system", "~": "home directory", filepath.Dir(w.home): "home directory", "~/.aws:ro": "credentials",
		"~/.aws/sso": "credentials", "~/.config": "credentials", "~/innocent": "credentials", sockets: "engine's socket",
		sockets + "/engine.sock": "a socket", w.berthHome: "berth's own state", w.state("host.log"): "berth's own state", "~/absent": "does not exist",
	} {
		w.fails(1, []string{"create", "--mount", mount}, reason)
	}
	w.fails(2, argv("create --mount src:/.berth"), "the sandbox needs")
	w.fails(2, argv("create --checkout clone --mount src:/workspace"), "something already")
	w.wantNothingLeft()
	equal(t, "the repository", w.repoState(), before)

	w.create("shared", "shared")
	w.sh("shared", "ln -s "+w.home+"/documents docs")
	w.fails(1, argv("create --mount docs"), "could have made the link")
	w.sh("shared", "echo "+w.home+"/documents > .git/objects/info/alternates")
	w.fails(1, argv("create"), "redirected", "documents")
}

func TestASandboxCannotReplaceTheBerthThatLiesInItsDirectory(t *testing.T) {
	w := parallelWorld(t, "native")
	rig.Must(t, os.Mkdir(w.file("bin"), 0o755))
	w.must(w.program("cp", rig.Guest(t), w.file("bin/berth")))
	w.berth = w.file("bin/berth")
	w.create("fix", "shared")
	w.sh("fix", "! { rm bin/berth || mv bin moved || chmod 0 bin/berth; } 2>/dev/null")
}
