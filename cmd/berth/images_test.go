//go:build linux

package main

import (
	"crypto/rand"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// ownTag is one that no other test has on the engine.
func ownTag() string { return "test-" + strings.ToLower(rand.Text()[:8]) }

func (w *world) buildImage(flags ...string) protocol.Image {
	w.Helper()
	return decode[protocol.Image](w, w.ok(append([]string{"image", "build", "--json"}, flags...)...))
}

// baseImage stands in for one of Debian with Node, since the engine has no network. Its installers note what they are asked for.
func (w *world) baseImage() string {
	w.writeScript("base/installer", `echo "$(basename "$0") $*" >> /installed`)
	rig.WriteFile(w, w.file("base/Dockerfile"), "FROM "+rig.BusyboxImage+"\nCOPY installer /bin/apt-get\nCOPY installer /bin/npm\n")
	return w.buildImage("--dockerfile", "base/Dockerfile", "--context", "base", "--tag", ownTag()).Image
}

func TestImageBuildAndRemove(t *testing.T) {
	w := parallelWorld(t, "docker")
	for name, text := range map[string]string{
		"tools/Dockerfile": "\ufeffFROM " + rig.BusyboxImage + "\r\nARG WORD\r\nCOPY . /context\r\nRUN echo said $WORD | tee /word\r\n",
		".dockerignore":    ".git\ntools\n**/*.log\nsrc\n!src/main.go\n", "a.log": "", "src/other.go": "", ".env": "secret",
	} {
		rig.WriteFile(t, w.file(name), text)
	}
	rig.Must(t, os.Symlink(w.documents(), w.file("link")))
	w.addConfig("hide = ['.env']")
	e, tag := w.editor(), ownTag()
	e.call("image/build", obj{"dockerfile": "tools/Dockerfile", "tag": tag, "args": obj{"WORD": tag}, "workDoneToken": 1})
	e.awaitProgress(": said " + tag)
	w.create("fix", "mountless", "--image", tag)
	equal(t, "the context", oneLine(w.sh("fix", "cd /context; find . ! -type d | sort")), "./README.md ./link ./src/main.go")

	w.fails(1, argv("image rm "+tag), "the sandbox fix")
	w.fails(2, argv("image build --tag UPPER --dockerfile tools/Dockerfile"), "not a tag")
	w.fails(1, argv("image build --dockerfile nowhere"), "read the Dockerfile")
	w.fails(1, argv("image build --dockerfile tools/Dockerfile --context ~"), "refusing to build from", "your home")
	w.fails(1, argv("image pull 127.0.0.1:1/missing:1"), "could not be pulled")
	w.ok("rm", "--force", "fix")
	equal(t, "what is removed", w.ok("image", "rm", tag), tag)
	equal(t, "what is removed again", w.ok("image", "rm", tag), "")
}

func TestAProjectsDockerfileIsTrustedBuiltOnceAndFollowed(t *testing.T) {
	w := parallelWorld(t, "docker")
	w = w.in(w.newRepo(ownTag()))
	dockerfile := "FROM " + rig.ToolsImage + "\nCOPY README.md /built-from\n"
	rig.WriteFile(t, w.file(".berth/Dockerfile"), dockerfile)
	rig.WriteFile(t, w.file(".dockerignore"), ".env")
	w.create("native", "worktree", "--backend", "native")
	w.ok("trust", "--yes")
	rig.Must(t, os.Remove(w.file(".dockerignore")))
	w.fails(1, argv("create fix"), "needs your trust for dockerfile")
	wantIn(t, w.ok("trust", "--yes"), "| COPY README.md")
	warm := decode[protocol.Image](t, w.ok("image", "pull", "--json"))
	w.commit("README.md", "second")
	equal(t, "the image", w.create("fix", "worktree").Image, warm.Image)
	equal(t, "what it was built from", w.sh("fix", "cat /built-from"), "# A project")

	equal(t, "the tag of a rebuild", w.buildImage().Image, warm.Image)
	wantIn(t, w.ok("inspect", "fix"), "drift", warm.Image+" is now sha256:")
	equal(t, "after the rebuild", w.sh("fix", "cat /built-from"), "second")
	w.wantPruned("", "an earlier build of "+strings.Split(warm.Image, ":")[0], "")

	rig.WriteFile(t, w.file(".berth/Dockerfile"), dockerfile+"ENV MORE=yes\n")
	equal(t, "before the change is trusted", w.sh("fix", "echo $MORE"), "")
	w.ok("trust", "--yes")
	equal(t, "after that", w.sh("fix", "echo $MORE"), "yes")
}

func TestADockerfileThatASandboxCanWriteIsNotBuiltUnasked(t *testing.T) {
	w := parallelWorld(t, "docker")
	rig.WriteFile(t, w.file("Dockerfile"), "FROM "+rig.ToolsImage+"\n")
	w.create("fix", "shared", "--dockerfile", "Dockerfile")
	w.sh("fix", "echo ENV MINE=yes >> Dockerfile")
	got := w.run("exec", "fix", "--", "sh", "-c", "echo $MINE")
	equal(t, "the variable", got.stdout, "\n")
	wantIn(t, got.stderr, "a sandbox can write its Dockerfile")
}

func TestWithNoImageNamedTheBuiltInOneIsBuilt(t *testing.T) {
	w := parallelWorld(t, "docker")
	w.configure("backend = 'docker'\nagent = 'codex'\nbuild.args = ['BASE=" + w.baseImage() + "']")
	wantIn(t, w.ok("doctor"), "is not here yet", "berth image pull")
	first := w.create("one", "mountless")
	installed := w.sh("one", "cat /installed")
	wantIn(t, installed, "apt-get install", " git ", "ca-certificates", "npm install --global @openai/codex\n")
	equal(t, "the hash of a second", w.create("two", "mountless").SpecHash, first.SpecHash)
}

func TestADevcontainerGivesTheImageEnvironmentPortsAndSetup(t *testing.T) {
	w := parallelWorld(t, "docker")
	w.setenv("MINE=from the host")
	rig.WriteFile(t, w.file(".devcontainer/beside"), "beside")
	rig.WriteFile(t, w.file(".devcontainer/Dockerfile"), "ARG BASE\nFROM $BASE\nCOPY beside /\n")
	rig.WriteFile(t, w.file(".devcontainer/devcontainer.json"), `{
	// As an editor writes it.
	"build": {"dockerfile": "Dockerfile", "args": {"BASE": "`+rig.ToolsImage+`"}},
	"containerEnv": {"A": "1", "THEIRS": "${localEnv:MINE}"}, "remoteEnv": {"PATH": "${containerEnv:PATH}:${containerWorkspaceFolder}/bin"},
	"forwardPorts": [3000], "postCreateCommand": ["cp", "/beside", "${containerWorkspaceFolder}/a file"],
	"runArgs": ["--privileged"], "initializeCommand": "touch ~/ran",
}`)
	w.create("native", "worktree", "--backend", "native")
	w.create("named", "mountless", "--image", rig.BusyboxImage)
	w.fails(1, argv("create fix"), "needs your trust for dockerfile", "env", "ports")
	w.ok("trust", "--yes")
	wantIn(t, w.run("create", "fix", "--checkout", "clone").stderr, "are ignored: initializeCommand, runArgs")
	equal(t, "inside", w.sh("fix", `echo $A $THEIRS ${PATH%%:*} ${PATH##*:} $(cat "a file")`), "1 from the host /from/image /workspace/bin beside")
	equal(t, "the port", w.inspect("fix").Ports[0].Port, 3000)
	equal(t, "its command for the host ran", rig.Exists(w.home+"/ran"), false)
}
