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

func (w *world) configureProject(text string) { rig.WriteFile(w, w.file(".berth/config.toml"), text) }

func (w *world) trustProject(text string) {
	w.Helper()
	w.configureProject(text)
	w.ok("trust", "--yes")
}

// documents is a directory outside the project, with one file.
func (w *world) documents() string {
	rig.WriteFile(w, filepath.Join(w.home, "documents/diary"), "private")
	return filepath.Join(w.home, "documents")
}

func (w *world) sees(sandbox, path string) bool {
	w.Helper()
	return w.sh(sandbox, "test -s '"+path+"' && echo yes; true") == "yes"
}

func TestFlagsBeatTheProjectWhichBeatsTheUser(t *testing.T) {
	w := parallelWorld(t, "native")
	w.configure("checkout = 'worktree'\nenv = ['A=user', 'B=user', 'C=user']\nidle_timeout = '36h'")
	w.configureProject("\ufeffcheckout = 'clone'\r\nenv = [\r\n 'B=project',\r\n 'C=project',\r\n]\r\nports = [3000]\r\n")
	shown := oneLine(w.ok("config", "show"))
	wantIn(t, shown, `backend "native" default`, `checkout "clone" .berth/config.toml:1`, `env "C=project" .berth/config.toml:4`,
		`idle_timeout "36h" `+w.berthHome+"/config.toml:3", `ports "3000" .berth/config.toml:6 (not trusted)`)
	equal(t, "what is beaten shows", strings.Contains(shown, `"worktree"`), false)

	w.ok("trust", "--yes")
	w.in(w.file("src")).ok("create", "fix", "-e", "C=flag")
	equal(t, "the checkout", w.inspect("fix").Checkout, protocol.CheckoutClone)
	equal(t, "the variables", w.sh("fix", "echo $A $B $C"), "user project flag")
}

func TestAFaultInTheProjectsConfigGivesFileLineAndCause(t *testing.T) {
	w := parallelWorld(t, "native")
	w.create("fix", "mountless")
	for text, cause := range map[string]string{
		"setpu = []": `the nearest known key is "setup"`, "profile = 'a b'": "profile", "mounts = [':ro']": "not a mount", "hide = ['../x']": "not a glob",
		"ports = ['http']": "not a port", "env = ['=x']": "variable", "memory = '1k'": "32m", "max_iterations = -1": "iteration", "model = '--x'": "model",
		"dotfiles = ['/etc']": "not in your home", "args = ['x']": "KEY=VALUE", "network.host_ports = [0]": "port",
	} {
		w.configureProject("# Ours.\n" + text)
		w.fails(1, argv("create"), w.file(".berth/config.toml")+":2: ", cause)
	}
	got := w.run(argv("exec fix -- echo works")...)
	wantIn(t, got.stdout+got.stderr, "works", "the config cannot be used")

	rig.Must(t, os.Remove(w.file(".berth/config.toml")))
	rig.Must(t, os.Symlink(w.documents()+"/diary", w.file(".berth/config.toml")))
	w.fails(1, argv("create"), "must be a file in the project")
}

func TestTrustIsTiedToTheContent(t *testing.T) {
	w := parallelWorld(t, "native")
	diary := w.documents() + "/diary"
	const asking = "mounts = ['../documents:ro']\n"
	w.configureProject(asking)
	w.fails(1, argv("create fix"), "needs your trust for mounts", "berth trust")
	w.wantNothingLeft()
	got := w.run("trust")
	equal(t, "the status without a terminal", got.code, 1)
	wantIn(t, got.stdout, `.berth/config.toml:1: mounts = "../documents:ro"`, filepath.Dir(diary))

	e := w.editor()
	e.wantError(e.request("sandbox/create", obj{}), -32803, protocol.KindUntrusted)
	shown := decode[protocol.Trust](t, e.call("trust/get", nil))
	w.configureProject(asking + "ssh_agent = true")
	e.wantError(e.request("trust/grant", obj{"digest": shown.Digest}), -32803, protocol.KindConflict)
	w.configureProject(strings.ReplaceAll(asking, "\n", "\r\n"))
	e.call("trust/grant", obj{"digest": shown.Digest})
	w.ok("create", "fix")
	equal(t, "the mount is granted", w.sees("fix", diary), true)

	other := w.in(w.newRepo("other"))
	other.configureProject(asking)
	other.fails(1, argv("create"), "needs your trust")
	w.configureProject(asking + "setup = ['true']")
	w.fails(1, argv("create"), "needs your trust")

	// A path that has come to lead elsewhere is another request.
	rig.WriteFile(t, w.file("data/file"), "")
	w.trustProject("mounts = ['data:/data']")
	rig.Must(t, os.RemoveAll(w.file("data")))
	rig.Must(t, os.Symlink(w.documents(), w.file("data")))
	w.fails(1, argv("create"), "needs your trust")
	w.ok("trust", "--yes")
	w.ok("trust", "--revoke")
	w.fails(1, argv("recreate fix"), "needs your trust")
}

func TestOnATerminalTrustIsAskedFor(t *testing.T) {
	w := parallelWorld(t, "native")
	w.configureProject("env = ['HOME']")
	for answer, code := range []int{1, 0} {
		terminal := w.openTerminal("create", "fix")
		wantIn(t, terminal.await("[y/N]"), `env = "HOME"`, "passes a variable")
		terminal.send([]string{"\n", "y\n"}[answer])
		equal(t, "the status", terminal.exit(), code)
	}
	equal(t, "sandboxes", len(w.list()), 1)
}

func TestAnAgentsConfigIsNotGranted(t *testing.T) {
	w := scriptedWorld(t)
	diary := w.documents() + "/diary"
	const write = `mkdir -p .berth .vscode; echo {} > .vscode/tasks.json; printf 'mounts = ["~/documents"]\nenv = ["MINE=1"]\n' > .berth/config.toml`
	fix := w.create("fix", "worktree")
	w.sh("fix", write+"; git add .; git commit -qm Ask")

	inside := w.in(fix.HostPath)
	inside.ok("recreate", "fix")
	inside.ok("create", "second")
	for _, name := range []string{"fix", "second"} {
		equal(t, "what "+name+" has of its checkout's config", w.sh(name, "echo $MINE; ls ~/documents '"+diary+"' 2>/dev/null; true"), "")
	}
	wantIn(t, w.run("merge", "fix").stderr, ".berth/config.toml", ".vscode/tasks.json")
	w.fails(1, argv("recreate fix"), "needs your trust for mounts")
	equal(t, "the mount is granted", w.sees("fix", diary), false)

	w.git("rm", "-rq", ".berth")
	w.create("here", "shared")
	w.sh("here", write)
	got := w.agentRun("here", "-p", "test ! -e '"+diary+"'")
	equal(t, "a run in the sandbox as it was", got.Status, protocol.RunSucceeded)
	wantIn(t, got.stderr, "out of date", "berth trust")
}

func TestTheLossOfAGuardNeedsTrust(t *testing.T) {
	w := parallelWorld(t, "native")
	rig.WriteFile(t, w.file(".env"), "secret")
	w.configureProject("hide = ['.env']\nnetwork.mode = 'none'")
	w.create("fix", "shared")
	w.sh("fix", "rm -r .berth")
	equal(t, "the hidden file shows", w.sees("fix", ".env"), false)
	for _, args := range []string{"recreate fix", "create other"} {
		w.fails(1, argv(args), "the loss of hide", "the loss of network.mode")
	}
	wantIn(t, w.ok("trust", "--yes"), `no longer hide = ".env"`)
	equal(t, "the file shows once that is trusted", w.sees("fix", ".env"), true)

	// Having accepted it once does not cover the next time.
	w.configureProject("hide = ['.env']")
	w.sh("fix", "rm -r .berth")
	equal(t, "the file shows again", w.sees("fix", ".env"), false)
}

func TestTheProjectAndFlagsBeatADevcontainersVariables(t *testing.T) {
	w := parallelWorld(t, "native")
	rig.WriteFile(t, w.file(".devcontainer.json"), `{"containerEnv": {"A": "${containerEnv:X:a}", "B": "${containerEnv:X:b}", "C": "${containerEnv:X:c}"}}`)
	w.configureProject("devcontainer = true\nenv = ['A=project']")
	w.create("fix", "mountless", "-e", "B=flag")
	equal(t, "the variables", w.sh("fix", "echo $A $B $C"), "project flag c")
	equal(t, "drift", w.inspect("fix").Drift, false)
}

func TestVariablesThatARootHookGetsNeedTrust(t *testing.T) {
	w := parallelWorld(t, "native")
	w.configure("setup = [{ run = 'apt-get update', root = true }]")
	w.configureProject("env = ['APT_CONFIG=apt.conf']")
	wantIn(t, w.run("trust").stdout, "APT_CONFIG", "runs as root")
}

func TestInitDoesNotTrustALinkThatWasThere(t *testing.T) {
	w := parallelWorld(t, "native")
	rig.Must(t, os.Mkdir(w.file(".berth"), 0o777))
	rig.Must(t, os.Symlink(w.documents()+"/diary", w.file(".berth/prompt.md")))
	w.ok("init")
	w.fails(1, argv("run"), "needs your trust for prompt_file")
}

func TestTrustInTheLossOfAGuardGoesNoFurther(t *testing.T) {
	w := parallelWorld(t, "native")
	rig.WriteFile(t, w.file(".env"), "secret")
	w.configureProject("hide = ['.env']")
	w.create("fix", "shared")
	w.trustProject("")
	w.configureProject("hide = ['.env']")
	w.sh("fix", "rm -r .berth")
	equal(t, "the file shows after a loss that was undone", w.sees("fix", ".env"), false)

	other := w.in(filepath.Join(w.home, "other"))
	w.git("worktree", "add", "-q", other.project)
	other.fails(1, argv("create"), "the loss of hide")
	other.ok("trust", "--yes")
	equal(t, "the file shows after trust in another tree", w.sees("fix", ".env"), false)
	other.create("other", "mountless")
}
