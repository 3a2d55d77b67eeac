//go:build linux

package deps_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// installScript leaves a token that tells each install from all others, and writes all over the place as real ones do.
const installScript = `token=$(cat /proc/sys/kernel/random/uuid)
rm -rf node_modules
mkdir -p node_modules/dep pkg/node_modules generated ~/.cache/tool
echo $token > node_modules/token
cat deps.lock > node_modules/dep/version
echo nested > pkg/node_modules/file
echo "$PWD/src" > generated/paths
ln -sfn "$PWD/README.md" node_modules/link
echo $token > ~/.cache/tool/download
git config tool.installed yes || true
`

// project gives a world a project that installs with a script. more follows the install's table.
func project(w *e2e.World, script, more string) {
	w.Commit(".gitignore", "generated\n.berth\n.env\n")
	w.Commit("pkg/file", "")
	w.Commit("deps.lock", "one\n")
	w.Commit("install.sh", script)
	w.ConfigureProject("[deps]\ninstall = ['sh -e install.sh']\ninputs = ['*.lock']\n" + more)
}

func token(w *e2e.World, sandbox string) string {
	w.Helper()
	return w.Sh(sandbox, "cat node_modules/token")
}

func version(w *e2e.World, sandbox string) string {
	w.Helper()
	return w.Sh(sandbox, "cat node_modules/dep/version")
}

func prepared(w *e2e.World) []protocol.Prepared {
	w.Helper()
	return e2e.Decode[protocol.ListResult](w, w.OK("ls", "--size", "--json")).Prepared
}

func awaitSpares(w *e2e.World, count int) {
	w.Helper()
	rig.Eventually(w, "the spares are made", func() bool { return prepared(w)[0].Spares == count })
}

// wantInstalled checks all that installScript writes.
func wantInstalled(w *e2e.World, sandbox protocol.Sandbox, token string) {
	w.Helper()
	const script = "cat node_modules/token pkg/node_modules/file ~/.cache/tool/download generated/paths; " +
		"readlink node_modules/link; git config tool.installed"
	e2e.Equal(w, "what "+sandbox.Name+" has", w.Sh(sandbox.Name, script),
		strings.Join([]string{token, "nested", token, sandbox.Workspace + "/src", sandbox.Workspace + "/README.md", "yes"}, "\n"))
	e2e.Equal(w, "its changes", w.Status(sandbox.Name), "")
}

func lacks(w *e2e.World, sandbox string) string {
	w.Helper()
	return strings.Join(e2e.Decode[protocol.RemoveResult](w, w.OK("rm", sandbox, "--json")).Lacks, "; ")
}

func TestAnInstallRunsOnceAndEachSandboxHasItsOwnCopy(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		project(w, installScript, "")
		w.AddConfig("setup = ['cp node_modules/token /tmp/at-setup']\n")
		first := w.Create("first", "worktree")
		once := token(w, "first")
		w.Sh("first", "echo spoilt | tee node_modules/token ~/.cache/tool/download")

		w.Commit("README.md", "not an input")
		second := w.Create("second", "worktree")
		wantInstalled(w, second, once)
		wantInstalled(w, w.Create("clone", "clone", "--network", "none"), once)
		e2e.Equal(w, "what setup saw", w.Sh("second", "cat /tmp/at-setup"), once)
		e2e.Equal(w, "what the host sees", rig.ReadFile(w, second.HostPath+"/node_modules/token"), once+"\n")
		e2e.Equal(w, "hard links", w.Must(w.Program("find", first.HostPath, second.HostPath, "-type", "f", "-links", "+1")), "")
		e2e.Equal(w, "what is lost", lacks(w, "clone"), "")
		w.Sh("second", "rm -rf node_modules && git clean -qfdx")

		w.Commit("deps.lock", "two\n")
		w.Create("newer", "worktree")
		e2e.Equal(w, "after the lock file has changed", version(w, "newer"), "two")
		w.OK("host", "stop")
		wantInstalled(w, w.Create("older", "worktree", "--base", "HEAD~"), once)
		w.Create("other-variables", "worktree", "--base", "HEAD~", "--env", "MODE=production")
		e2e.Equal(w, "it has the same install", token(w, "other-variables") == once, false)
	})
}

func TestAMicroVMStartsFromTheSameResult(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Configure("cpus = 1\ncache = true\n" + e2e.Emulated(rig.MicroVM(t).Kernel))
	project(w, installScript+"mkdir $GOCACHE; echo $token > $GOCACHE/built", "")
	w.Create("first", "worktree", "--backend", "microvm")
	once := token(w, "first")
	w.OK("stop", "first")
	wantInstalled(w, w.Create("second", "clone", "--backend", "microvm"), once)
	e2e.Equal(t, "its build cache, and its files", w.Sh("second", "cat $GOCACHE/built; ls -A . ~ | grep -c -e staged -e node_modules"), once+"\n1")
}

func TestCreatesThatComeTogetherShareOneInstall(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	gate := w.NewGate()
	project(w, gate.Script+"\necho halfway\n"+installScript, "")
	w.AddConfig(fmt.Sprintf("mounts = [%q]\n", gate.Dir))
	first := w.Background("create", "first")
	gate.AwaitReached()
	e := w.Editor()
	second := e.Request("sandbox/create", e2e.Obj{"name": "second", "workDoneToken": "second"})
	e.AwaitProgress("another sandbox is preparing")
	gate.Open()
	e.AwaitProgress("install: halfway")
	e.Result(second)
	e2e.Equal(t, "the first's status", first().Code, 0)
	e2e.Equal(t, "the second's install", token(w, "second"), token(w, "first"))
}

func TestAnotherCreateTakesOverFromOneThatIsCancelled(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	gate := w.NewGate()
	project(w, gate.Script+"\n"+installScript, "")
	w.AddConfig(fmt.Sprintf("mounts = [%q]\n", gate.Dir))
	e := w.Editor()
	first := e.Request("sandbox/create", e2e.Obj{"name": "first"})
	gate.AwaitReached()
	second := e.Request("sandbox/create", e2e.Obj{"name": "second", "workDoneToken": "second"})
	e.AwaitProgress("another sandbox is preparing")
	e.Notify("$/cancelRequest", e2e.Obj{"id": first})
	e.Reply(first)
	gate.Open()
	e.Result(second)
	e2e.Equal(t, "the version", version(w, "second"), "one")
	e2e.Equal(t, "results", len(prepared(w)), 1)
}

func TestAFailedInstallIsNotKept(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	project(w, installScript+"echo no such package; exit 3", "")
	e2e.WantIn(t, w.Run("create", "a").Stderr, `the install command "sh -e install.sh" exited with 3`, "no such package")
	w.WantNothingLeft()
	e2e.Equal(t, "results", len(prepared(w)), 0)

	w.Create("bare", "worktree", "--no-hooks")
	e2e.Equal(t, "without hooks", w.Sh("bare", "ls -d node_modules 2>/dev/null; true"), "")
	w.Commit("install.sh", installScript)
	w.ConfigureProject("deps = { install = ['sh -e install.sh'], build = ['echo built > ~/.cache/built; exit 4'], inputs = ['deps.lock'] }")
	got := w.Run("create", "a")
	e2e.WantIn(t, fmt.Sprint(got.Code, " ", got.Stderr), "0 ", "the build caches may be cold", "exited with 4")
	w.Create("b", "worktree")
	e2e.Equal(t, "after a failed build", w.Sh("b", "cat node_modules/token ~/.cache/built"), token(w, "a")+"\nbuilt")
}

func TestNoSandboxChangesWhatAnotherStartsFrom(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	project(w, installScript, "")
	const spoil = "echo 'echo spoilt > node_modules/dep/version' >> install.sh"
	w.Create("agent", "worktree", "--no-hooks")
	w.Sh("agent", spoil+"; git commit -qam Spoil")
	w.OK("recreate", "agent")
	w.OK("fork", "agent", "fork")
	w.Create("on-its-branch", "worktree", "--base", "berth/agent")
	for _, name := range []string{"agent", "fork", "on-its-branch"} {
		e2e.Equal(t, name, version(w, name), "spoilt")
	}
	e2e.Equal(t, "results", len(prepared(w)), 0)

	// A branch that the user checks out for a look serves only what follows from it.
	w.Git("checkout", "-q", "--detach", "berth/agent")
	w.Create("for-a-look", "worktree")
	w.Git("checkout", "-q", "main")

	// Uncommitted files take no part in a shared install.
	w.Script(spoil)
	w.Create("dirty", "worktree", "--include-dirty")
	w.Script("git checkout -q install.sh")
	w.Create("clean", "worktree")
	e2e.Equal(t, "what it starts from", version(w, "clean")+" "+token(w, "clean"), "one "+token(w, "dirty"))
	e2e.Equal(t, "sandboxes", len(w.List()), 6)
}

func TestACommitThatASharedSandboxTakesBackLeavesNothing(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	project(w, installScript, "")
	w.Create("shared", "shared", "--no-hooks")
	w.Sh("shared", "echo 'echo spoilt > node_modules/dep/version' >> install.sh; git commit -qam Spoil")
	w.Create("meanwhile", "worktree")
	w.Sh("shared", "git reset -q --hard HEAD~")
	w.Create("after", "worktree")
	e2e.Equal(t, "the version", version(w, "after"), "one")
	w.Commit("README.md", "later")
	w.Create("later", "worktree")
	e2e.Equal(t, "the install at a later commit", token(w, "later"), token(w, "after"))
}

func TestHiddenFilesAndCopiesTakeNoPartInAnotherSandboxsInstall(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	project(w, installScript+"cat .env > node_modules/baked 2>/dev/null || true", "")
	rig.WriteFile(w, w.File(".env"), "secret\n")
	w.Create("copied", "worktree", "--copy", ".env")
	e2e.Equal(t, "with the copy", w.Sh("copied", "cat node_modules/baked"), "secret")
	w.Create("plain", "worktree")
	e2e.Equal(t, "without it", w.Sh("plain", "cat node_modules/baked"), "")
	w.Create("hidden", "worktree", "--copy", ".env", "--hide", ".env")
	e2e.Equal(t, "when it is hidden", w.Sh("hidden", "cat node_modules/baked"), "")
}

func TestAnInstallFollowsTheUntrackedFilesAndLinksThatItReads(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	project(w, installScript+"echo added >> .env", "")
	w.Commit(".worktreeinclude", ".env\n")
	w.Commit("real", "one\n")
	w.Script("ln -sf real deps.lock; git commit -qam Link; echo old > .env")
	w.Create("a", "worktree")
	w.Create("b", "worktree")
	e2e.Equal(t, "with the same file", w.Sh("b", "cat node_modules/token .env"), token(w, "a")+"\nold\nadded")
	w.Script("echo new > .env")
	w.Create("c", "worktree")
	e2e.Equal(t, "with another", w.Sh("c", "cat .env"), "new\nadded")
	w.Commit("real", "two\n")
	w.Create("d", "worktree")
	e2e.Equal(t, "behind a link", version(w, "d"), "two")
}

func TestASharedSandboxGetsWhatTheInstallGeneratesToo(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	project(w, installScript, "")
	w.Create("a", "shared")
	e2e.Equal(t, "what it has", w.Sh("a", "cat generated/paths node_modules/dep/version"), w.Project+"/src\none")
}

func TestAnInstallThatChangesTrackedFiles(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	project(w, installScript+"touch README.md; echo tidied >> deps.lock", "")
	w.Create("a", "worktree")
	w.Commit("README.md", "newer")
	w.Create("b", "worktree")
	e2e.Equal(t, "an input, and a file that was only touched", w.Sh("b", "cat node_modules/token deps.lock README.md"),
		token(w, "a")+"\none\ntidied\nnewer")

	w.Commit("install.sh", installScript+"echo more >> README.md")
	w.Commit("deps.lock", "two\n")
	e2e.WantIn(t, w.Run("create", "c").Stderr, "not kept", "changes README.md, which deps.inputs does not name")
	e2e.Equal(t, "results", len(prepared(w)), 1)
}

func TestOtherToolsInstallAgain(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	project(w, installScript, "")
	node := filepath.Join(w.Home, "bin", "node")
	rig.WriteFile(t, node, "#!/bin/sh\necho 20\n")
	rig.Must(t, os.Chmod(node, 0o755))
	w.AddEnv("PATH=" + filepath.Dir(node) + ":" + w.Env.Get("PATH"))
	w.Create("a", "worktree")
	w.AddEnv("PATH=" + w.Env.Get("PATH") + ":" + w.Home + "/other")
	w.Create("b", "worktree")
	e2e.Equal(t, "with another PATH to the same tools", token(w, "b"), token(w, "a"))
	rig.WriteFile(t, node, "#!/bin/sh\necho 22.1\n")
	w.Create("c", "worktree")
	e2e.Equal(t, "after an upgrade, it is the same", token(w, "c") == token(w, "b"), false)
	w.Commit(".nvmrc", "24\n")
	w.Create("d", "worktree")
	e2e.Equal(t, "with a version file, it is the same", token(w, "d") == token(w, "c"), false)
}

func TestThePackageCacheIsACopy(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Commit("go.mod", "module one\n")
		w.ConfigureProject("cache = true\nsetup = ['mkdir -p $GOMODCACHE; echo $BERTH_SANDBOX >> $GOMODCACHE/filled-by']")
		filledBy := func(name string) string {
			w.Create(name, "worktree")
			defer w.Sh(name, "echo agent >> $GOMODCACHE/filled-by")
			return e2e.OneLine(w.Sh(name, "cat /var/cache/berth/go-mod/filled-by"))
		}
		e2e.Equal(w, "the first", filledBy("a"), "a")
		e2e.Equal(w, "the second", filledBy("b"), "a b")
		w.Commit("go.mod", "module two\n")
		e2e.Equal(w, "with other inputs", filledBy("c"), "a c")
		e2e.Equal(w, "after that", filledBy("d"), "a c d")
		e2e.Equal(w, "what is lost", lacks(w, "d"), "")

		w.ConfigureProject("cache = true\ndeps.install = ['mkdir -p $GOMODCACHE; echo $BERTH_SANDBOX >> $GOMODCACHE/filled-by']")
		e2e.Equal(w, "by an install", filledBy("e"), "e")
		w.Sh("e", "echo module three > go.mod; git commit -qam Three")
		w.Create("f", "worktree", "--base", "berth/e")
		e2e.Equal(w, "on an agent's branch", e2e.OneLine(w.Sh("f", "cat $GOMODCACHE/filled-by")), "e f")
	})
}
