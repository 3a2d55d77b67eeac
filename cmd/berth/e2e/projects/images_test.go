//go:build linux

package projects_test

import (
	"crypto/rand"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// ownTag is one that no other test has on the engine.
func ownTag() string { return "test-" + strings.ToLower(rand.Text()[:8]) }

func buildImage(w *e2e.World, flags ...string) protocol.Image {
	w.Helper()
	return e2e.Decode[protocol.Image](w, w.OK(append([]string{"image", "build", "--json"}, flags...)...))
}

// baseImage stands in for one of Debian with Node, since the engine has no network. Its installers note what they are asked for.
func baseImage(w *e2e.World) string {
	writeScript(w, "base/installer", `echo "$(basename "$0") $*" >> /installed`)
	rig.WriteFile(w, w.File("base/Dockerfile"), "FROM "+rig.BusyboxImage+"\nCOPY installer /bin/apt-get\nCOPY installer /bin/npm\n")
	return buildImage(w, "--dockerfile", "base/Dockerfile", "--context", "base", "--tag", ownTag()).Image
}

func TestImageBuildAndRemove(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	for name, text := range map[string]string{
		"tools/Dockerfile": "\ufeffFROM " + rig.BusyboxImage + "\r\nARG WORD\r\nCOPY . /context\r\nRUN echo said $WORD | tee /word\r\n",
		".dockerignore":    ".git\ntools\n**/*.log\nsrc\n!src/main.go\n", "a.log": "", "src/other.go": "", ".env": "secret",
	} {
		rig.WriteFile(t, w.File(name), text)
	}
	rig.Must(t, os.Symlink(documents(w), w.File("link")))
	w.AddConfig("hide = ['.env']")
	e, tag := w.Editor(), ownTag()
	e.Call("image/build", e2e.Obj{"dockerfile": "tools/Dockerfile", "tag": tag, "args": e2e.Obj{"WORD": tag}, "workDoneToken": 1})
	e.AwaitProgress(": said " + tag)
	w.Create("fix", "mountless", "--image", tag)
	e2e.Equal(t, "the context", e2e.OneLine(w.Sh("fix", "cd /context; find . ! -type d | sort")), "./README.md ./link ./src/main.go")

	w.Fails(1, e2e.Argv("image rm "+tag), "the sandbox fix")
	w.Fails(2, e2e.Argv("image build --tag UPPER --dockerfile tools/Dockerfile"), "not a tag")
	w.Fails(1, e2e.Argv("image build --dockerfile nowhere"), "read the Dockerfile")
	w.Fails(1, e2e.Argv("image build --dockerfile tools/Dockerfile --context ~"), "refusing to build from", "your home")
	w.Fails(1, e2e.Argv("image pull 127.0.0.1:1/missing:1"), "could not be pulled")
	w.OK("rm", "--force", "fix")
	e2e.Equal(t, "what is removed", w.OK("image", "rm", tag), tag)
	e2e.Equal(t, "what is removed again", w.OK("image", "rm", tag), "")
}

func TestAProjectsDockerfileIsTrustedBuiltOnceAndFollowed(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	w = w.In(w.NewRepo(ownTag()))
	dockerfile := "FROM " + rig.ToolsImage + "\nCOPY README.md /built-from\n"
	rig.WriteFile(t, w.File(".berth/Dockerfile"), dockerfile)
	rig.WriteFile(t, w.File(".dockerignore"), ".env")
	w.Create("native", "worktree", "--backend", "native")
	w.OK("trust", "--yes")
	rig.Must(t, os.Remove(w.File(".dockerignore")))
	w.Fails(1, e2e.Argv("create fix"), "needs your trust for dockerfile")
	e2e.WantIn(t, w.OK("trust", "--yes"), "| COPY README.md")
	warm := e2e.Decode[protocol.Image](t, w.OK("image", "pull", "--json"))
	w.Commit("README.md", "second")
	e2e.Equal(t, "the image", w.Create("fix", "worktree").Image, warm.Image)
	e2e.Equal(t, "what it was built from", w.Sh("fix", "cat /built-from"), "# A project")

	e2e.Equal(t, "the tag of a rebuild", buildImage(w).Image, warm.Image)
	e2e.WantIn(t, w.OK("inspect", "fix"), "drift", warm.Image+" is now sha256:")
	e2e.Equal(t, "after the rebuild", w.Sh("fix", "cat /built-from"), "second")
	w.WantPruned("", "an earlier build of "+strings.Split(warm.Image, ":")[0], "")

	rig.WriteFile(t, w.File(".berth/Dockerfile"), dockerfile+"ENV MORE=yes\n")
	e2e.Equal(t, "before the change is trusted", w.Sh("fix", "echo $MORE"), "")
	w.OK("trust", "--yes")
	e2e.Equal(t, "after that", w.Sh("fix", "echo $MORE"), "yes")
}

func TestADockerfileThatASandboxCanWriteIsNotBuiltUnasked(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	rig.WriteFile(t, w.File("Dockerfile"), "FROM "+rig.ToolsImage+"\n")
	w.Create("fix", "shared", "--dockerfile", "Dockerfile")
	w.Sh("fix", "echo ENV MINE=yes >> Dockerfile")
	got := w.Run("exec", "fix", "--", "sh", "-c", "echo $MINE")
	e2e.Equal(t, "the variable", got.Stdout, "\n")
	e2e.WantIn(t, got.Stderr, "a sandbox can write its Dockerfile")
}

func TestWithNoImageNamedTheBuiltInOneIsBuilt(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	w.Configure("backend = 'docker'\nagent = 'codex'\nbuild.args = ['BASE=" + baseImage(w) + "']")
	e2e.WantIn(t, w.OK("doctor"), "is not here yet", "berth image pull")
	first := w.Create("one", "mountless")
	installed := w.Sh("one", "cat /installed")
	e2e.WantIn(t, installed, "apt-get install", " git ", "ca-certificates", "npm install --global @openai/codex\n")
	e2e.Equal(t, "the hash of a second", w.Create("two", "mountless").SpecHash, first.SpecHash)
}

func TestADevcontainerGivesTheImageEnvironmentPortsAndSetup(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	w.AddEnv("MINE=from the host")
	rig.WriteFile(t, w.File(".devcontainer/beside"), "beside")
	rig.WriteFile(t, w.File(".devcontainer/Dockerfile"), "ARG BASE\nFROM $BASE\nCOPY beside /\n")
	rig.WriteFile(t, w.File(".devcontainer/devcontainer.json"), `{
	// As an editor writes it.
	"build": {"dockerfile": "Dockerfile", "args": {"BASE": "`+rig.ToolsImage+`"}},
	"containerEnv": {"A": "1", "THEIRS": "${localEnv:MINE}"}, "remoteEnv": {"PATH": "${containerEnv:PATH}:${containerWorkspaceFolder}/bin"},
	"forwardPorts": [3000], "postCreateCommand": ["cp", "/beside", "${containerWorkspaceFolder}/a file"],
	"runArgs": ["--privileged"], "initializeCommand": "touch ~/ran",
}`)
	w.Create("native", "worktree", "--backend", "native")
	w.Create("named", "mountless", "--image", rig.BusyboxImage)
	w.Fails(1, e2e.Argv("create fix"), "needs your trust for dockerfile", "env", "ports")
	w.OK("trust", "--yes")
	e2e.WantIn(t, w.Run("create", "fix", "--checkout", "clone").Stderr, "are ignored: initializeCommand, runArgs")
	e2e.Equal(t, "inside", w.Sh("fix", `echo $A $THEIRS ${PATH%%:*} ${PATH##*:} $(cat "a file")`),
		"1 from the host /from/image /workspace/bin beside")
	e2e.Equal(t, "the port", w.Inspect("fix").Ports[0].Port, 3000)
	e2e.Equal(t, "its command for the host ran", rig.Exists(w.Home+"/ran"), false)
}
