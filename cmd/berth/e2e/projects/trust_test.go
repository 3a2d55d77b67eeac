//go:build linux

package projects_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// documents is a directory outside the project, with one file.
func documents(w *e2e.World) string {
	rig.WriteFile(w, filepath.Join(w.Home, "documents/diary"), "private")
	return filepath.Join(w.Home, "documents")
}

func sees(w *e2e.World, sandbox, path string) bool {
	w.Helper()
	return w.Sh(sandbox, "test -s '"+path+"' && echo yes; true") == "yes"
}

func TestFlagsBeatTheProjectWhichBeatsTheUser(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Configure("checkout = 'worktree'\nenv = ['A=user', 'B=user', 'C=user']\nidle_timeout = '36h'")
	w.ConfigureProject("\ufeffcheckout = 'clone'\r\nenv = [\r\n 'B=project',\r\n 'C=project',\r\n]\r\nports = [3000]\r\n")
	shown := e2e.OneLine(w.OK("config", "show"))
	e2e.WantIn(t, shown, `backend "native" default`, `checkout "clone" .berth/config.toml:1`, `env "C=project" .berth/config.toml:4`,
		`idle_timeout "36h" `+w.BerthHome+"/config.toml:3", `ports "3000" .berth/config.toml:6 (not trusted)`)
	e2e.Equal(t, "what is beaten shows", strings.Contains(shown, `"worktree"`), false)

	w.OK("trust", "--yes")
	w.In(w.File("src")).OK("create", "fix", "-e", "C=flag")
	e2e.Equal(t, "the checkout", w.Inspect("fix").Checkout, protocol.CheckoutClone)
	e2e.Equal(t, "the variables", w.Sh("fix", "echo $A $B $C"), "user project flag")
}

func TestAFaultInTheProjectsConfigGivesFileLineAndCause(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "mountless")
	for text, cause := range map[string]string{
		"setpu = []": `the nearest known key is "setup"`, "profile = 'a b'": "profile", "mounts = [':ro']": "not a mount",
		"hide = ['../x']":  "not a glob",
		"ports = ['http']": "not a port", "env = ['=x']": "variable", "memory = '1k'": "32m", "max_iterations = -1": "iteration",
		"model = '--x'":       "model",
		"dotfiles = ['/etc']": "not in your home", "args = ['x']": "KEY=VALUE", "network.host_ports = [0]": "port",
	} {
		w.ConfigureProject("# Ours.\n" + text)
		w.Fails(1, e2e.Argv("create"), w.File(".berth/config.toml")+":2: ", cause)
	}
	got := w.Run(e2e.Argv("exec fix -- echo works")...)
	e2e.WantIn(t, got.Stdout+got.Stderr, "works", "the config cannot be used")

	rig.Must(t, os.Remove(w.File(".berth/config.toml")))
	rig.Must(t, os.Symlink(documents(w)+"/diary", w.File(".berth/config.toml")))
	w.Fails(1, e2e.Argv("create"), "must be a file in the project")
}

func TestTrustIsTiedToTheContent(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	diary := documents(w) + "/diary"
	const asking = "mounts = ['../documents:ro']\n"
	w.ConfigureProject(asking)
	w.Fails(1, e2e.Argv("create fix"), "needs your trust for mounts", "berth trust")
	w.WantNothingLeft()
	got := w.Run("trust")
	e2e.Equal(t, "the status without a terminal", got.Code, 1)
	e2e.WantIn(t, got.Stdout, `.berth/config.toml:1: mounts = "../documents:ro"`, filepath.Dir(diary))

	e := w.Editor()
	e.WantError(e.Request("sandbox/create", e2e.Obj{}), -32803, protocol.KindUntrusted)
	shown := e2e.Decode[protocol.Trust](t, e.Call("trust/get", nil))
	w.ConfigureProject(asking + "ssh_agent = true")
	e.WantError(e.Request("trust/grant", e2e.Obj{"digest": shown.Digest}), -32803, protocol.KindConflict)
	w.ConfigureProject(strings.ReplaceAll(asking, "\n", "\r\n"))
	e.Call("trust/grant", e2e.Obj{"digest": shown.Digest})
	w.OK("create", "fix")
	e2e.Equal(t, "the mount is granted", sees(w, "fix", diary), true)

	other := w.In(w.NewRepo("other"))
	other.ConfigureProject(asking)
	other.Fails(1, e2e.Argv("create"), "needs your trust")
	w.ConfigureProject(asking + "setup = ['true']")
	w.Fails(1, e2e.Argv("create"), "needs your trust")

	// A path that has come to lead elsewhere is another request.
	rig.WriteFile(t, w.File("data/file"), "")
	w.TrustProject("mounts = ['data:/data']")
	rig.Must(t, os.RemoveAll(w.File("data")))
	rig.Must(t, os.Symlink(documents(w), w.File("data")))
	w.Fails(1, e2e.Argv("create"), "needs your trust")
	w.OK("trust", "--yes")
	w.OK("trust", "--revoke")
	w.Fails(1, e2e.Argv("recreate fix"), "needs your trust")
}

func TestOnATerminalTrustIsAskedFor(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.ConfigureProject("env = ['HOME']")
	for answer, code := range []int{1, 0} {
		terminal := w.OpenTerminal("create", "fix")
		e2e.WantIn(t, terminal.Await("[y/N]"), `env = "HOME"`, "passes a variable")
		terminal.Send([]string{"\n", "y\n"}[answer])
		e2e.Equal(t, "the status", terminal.Exit(), code)
	}
	e2e.Equal(t, "sandboxes", len(w.List()), 1)
}

func TestAnAgentsConfigIsNotGranted(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	diary := documents(w) + "/diary"
	const write = `mkdir -p .berth .vscode; echo {} > .vscode/tasks.json; printf 'mounts = ["~/documents"]\nenv = ["MINE=1"]\n' > .berth/config.toml`
	fix := w.Create("fix", "worktree")
	w.Sh("fix", write+"; git add .; git commit -qm Ask")

	inside := w.In(fix.HostPath)
	inside.OK("recreate", "fix")
	inside.OK("create", "second")
	for _, name := range []string{"fix", "second"} {
		e2e.Equal(t, "what "+name+" has of its checkout's config",
			w.Sh(name, "echo $MINE; ls ~/documents '"+diary+"' 2>/dev/null; true"), "")
	}
	e2e.WantIn(t, w.Run("merge", "fix", "--accept-alerts").Stderr, ".berth/config.toml", ".vscode/tasks.json")
	w.Fails(1, e2e.Argv("recreate fix"), "needs your trust for mounts")
	e2e.Equal(t, "the mount is granted", sees(w, "fix", diary), false)

	w.Git("rm", "-rq", ".berth")
	w.Create("here", "shared")
	w.Sh("here", write)
	got := w.AgentRun("here", "-p", "test ! -e '"+diary+"'")
	e2e.Equal(t, "a run in the sandbox as it was", got.Status, protocol.RunSucceeded)
	e2e.WantIn(t, got.Stderr, "out of date", "berth trust")
}

func TestTheLossOfAGuardNeedsTrust(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	rig.WriteFile(t, w.File(".env"), "secret")
	w.ConfigureProject("hide = ['.env']\nnetwork.mode = 'none'")
	w.Create("fix", "shared")
	w.Sh("fix", "rm -r .berth")
	e2e.Equal(t, "the hidden file shows", sees(w, "fix", ".env"), false)
	for _, args := range []string{"recreate fix", "create other"} {
		w.Fails(1, e2e.Argv(args), "the loss of hide", "the loss of network.mode")
	}
	e2e.WantIn(t, w.OK("trust", "--yes"), `no longer hide = ".env"`)
	e2e.Equal(t, "the file shows once that is trusted", sees(w, "fix", ".env"), true)

	// Having accepted it once does not cover the next time.
	w.ConfigureProject("hide = ['.env']")
	w.Sh("fix", "rm -r .berth")
	e2e.Equal(t, "the file shows again", sees(w, "fix", ".env"), false)
}

func TestTheProjectAndFlagsBeatADevcontainersVariables(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	rig.WriteFile(t, w.File(".devcontainer.json"),
		`{"containerEnv": {"A": "${containerEnv:X:a}", "B": "${containerEnv:X:b}", "C": "${containerEnv:X:c}"}}`)
	w.ConfigureProject("devcontainer = true\nenv = ['A=project']")
	w.Create("fix", "mountless", "-e", "B=flag")
	e2e.Equal(t, "the variables", w.Sh("fix", "echo $A $B $C"), "project flag c")
	e2e.Equal(t, "drift", w.Inspect("fix").Drift, false)
}

func TestVariablesThatARootHookGetsNeedTrust(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Configure("setup = [{ run = 'apt-get update', root = true }]")
	w.ConfigureProject("env = ['APT_CONFIG=apt.conf']")
	e2e.WantIn(t, w.Run("trust").Stdout, "APT_CONFIG", "runs as root")
}

func TestInitDoesNotTrustALinkThatWasThere(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	rig.Must(t, os.Mkdir(w.File(".berth"), 0o777))
	rig.Must(t, os.Symlink(documents(w)+"/diary", w.File(".berth/prompt.md")))
	w.OK("init")
	w.Fails(1, e2e.Argv("run"), "needs your trust for prompt_file")
}

func TestTrustInTheLossOfAGuardGoesNoFurther(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	rig.WriteFile(t, w.File(".env"), "secret")
	w.ConfigureProject("hide = ['.env']")
	w.Create("fix", "shared")
	w.TrustProject("")
	w.ConfigureProject("hide = ['.env']")
	w.Sh("fix", "rm -r .berth")
	e2e.Equal(t, "the file shows after a loss that was undone", sees(w, "fix", ".env"), false)

	other := w.In(filepath.Join(w.Home, "other"))
	w.Git("worktree", "add", "-q", other.Project)
	other.Fails(1, e2e.Argv("create"), "the loss of hide")
	other.OK("trust", "--yes")
	e2e.Equal(t, "the file shows after trust in another tree", sees(w, "fix", ".env"), false)
	other.Create("other", "mountless")
}
