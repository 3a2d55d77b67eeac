//go:build linux

package gitparity_test

import (
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// withoutBerthHome has berth use its usual places, in the world's home.
func withoutBerthHome(w *e2e.World) {
	w.AddEnv("BERTH_HOME=")
	w.BerthHome = w.Home + "/.config/berth"
}

func TestWorktreesLiveOutsideDotDirectories(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	withoutBerthHome(w)
	root := w.Home + "/berth-worktrees/"
	wantAt := func(s protocol.Sandbox, place string) {
		t.Helper()
		e2e.Equal(t, "the worktree of "+s.Name, s.HostPath, root+place)
		e2e.Equal(t, "its path inside", w.Sh(s.ID, "pwd; cat README.md"), root+place+"\n# A project")
	}
	first := w.Create("fix", "worktree")
	wantAt(first, "my project/fix")
	wantAt(w.In(w.NewRepo("other/my project")).Create("fix", "worktree"), "my project-2/fix")
	wantAt(e2e.Decode[protocol.Sandbox](t, w.OK("fork", "fix", "forked", "--json")), "my project/forked")

	// A removed sandbox keeps its place, and the user's own directories are theirs.
	w.Sh("fix", "echo kept >note")
	w.OK("rm", "fix")
	wantAt(w.Create("fix", "worktree"), "my project/fix-2")
	w.OK("restore", "fix", "--as", "old")
	e2e.Equal(t, "the restored file", rig.ReadFile(t, first.HostPath+"/note"), "kept\n")
	rig.WriteFile(t, root+"my project/notes/mine", "")
	rig.WriteFile(t, root+"hidden/mine", "")
	wantAt(w.Create("notes", "worktree"), "my project/notes-2")
	wantAt(w.In(w.NewRepo(".hidden")).Create("fix", "worktree"), "hidden-2/fix")

	for _, s := range w.List("--all") {
		w.OK("rm", "--force", s.ID)
	}
	w.OK("prune", "--force")
	e2e.Equal(t, "what is left", e2e.OneLine(w.In(root).Script("find . -mindepth 1 ! -name .berth-owner | sort")),
		"./hidden ./hidden/mine ./my project ./my project/notes ./my project/notes/mine")
}

func TestExpressSendsAFileOfTheWorktree(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	withoutBerthHome(w)
	modules := rig.Installed(t, "verdaccio") + "/lib/node_modules/verdaccio/node_modules"
	w.AddEnv("PATH=" + rig.Installed(t, "node") + "/bin:" + rig.Installed(t, "verdaccio") + "/bin:" + w.Env.Get("PATH"))
	// Verdaccio brings Express 4, and the option is the default of Express 5.
	w.Commit("app.js", `const app = require(process.argv[2] + "/express")()
		app.get("/", (_, reply) => reply.sendFile(__dirname + "/README.md", {dotfiles: "ignore"}))
		const server = app.listen(0, "127.0.0.1", () =>
			require("http").get({host: "127.0.0.1", port: server.address().port}, reply => { console.log(reply.statusCode); process.exit() }))`)
	w.Create("fix", "worktree")
	e2e.Equal(t, "the status", w.OK("exec", "fix", "--", "node", "app.js", modules), "200")
}

func TestTwoStateDirectoriesKeepTheirWorktreesApart(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	root := rig.TempDir(t)
	w.Configure("worktrees = '" + root + "'")
	other := *w
	other.BerthHome = rig.TempDir(t)
	other.AddEnv("BERTH_HOME=" + other.BerthHome)
	other.Configure("worktrees = '" + root + "'")
	t.Cleanup(other.TearDown)
	lost := w.Create("fix", "worktree")
	e2e.Equal(t, "the second", other.Create("fix", "worktree").HostPath, root+"/my project-2/fix")

	// Prune finds a worktree whose record has gone, and only its own.
	w.OK("stop", "fix")
	w.OK("host", "stop")
	rig.Must(t, os.Remove(w.State("sandboxes/"+lost.ID+"/record.json")))
	_, kept := w.Prune()
	e2e.WantIn(t, kept, lost.HostPath)
	w.OK("prune", "--force")
	e2e.Equal(t, "the lost worktree is there", rig.Exists(lost.HostPath), false)
	e2e.Equal(t, "the other's file", other.Sh("fix", "cat README.md"), "# A project")
}

func TestPruneLeavesACopyOfAWorktree(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	withoutBerthHome(w)
	tree := w.Create("s3", "worktree").HostPath
	beside := w.In(filepath.Dir(tree))
	beside.Script("cp -r s3 s3-backup; mkdir .removed-notes; cp -r . ../copy")
	w.OK("rm", "--force", "s3")
	beside.Script("cp -r s3-backup s3")
	w.WantPruned("", "", "")
	w.WantPruned("--force", "", "")
	beside.Script("ls -d s3/README.md s3-backup/README.md .removed-notes ../copy/s3/README.md")
}

func TestNoSandboxReachesAnothersWorktree(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	root := rig.TempDir(t)
	w.Create("mounted", "mountless", "--mount", root+":ro")
	w.Configure("worktrees = '" + root + "'")
	w.Fails(1, e2e.Argv("create fix"), "mounted could reach", "`worktrees`")
	w.OK("rm", "--force", "mounted")
	tree := w.Create("fix", "worktree").HostPath
	for _, source := range []string{root, tree, tree + "/src"} {
		w.Fails(1, []string{"create", "--checkout", "mountless", "--mount", source}, "the worktrees of sandboxes")
	}
	// A config that the sandbox has written is not read, also from a repository that it has made.
	w.Sh("fix", `git init -q nested; for dir in . nested; do mkdir $dir/.berth; echo 'env = ["PLANTED=1"]' >$dir/.berth/config.toml; done`)
	for _, dir := range []string{tree, tree + "/nested"} {
		e2e.Equal(t, "its config is read in "+dir, strings.Contains(w.In(dir).OK("config", "show"), "PLANTED"), false)
	}
	w.ConfigureProject("worktrees = '../elsewhere'")
	w.Fails(1, e2e.Argv("create"), "trust")
}

func TestAWorktreeOnAnotherFileSystemIsRemovedAndRestored(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	rig.NeedRoot(t)
	root := rig.TempDir(t)
	w.Must(w.Program("mount", "-t", "tmpfs", "none", root))
	unmount := w.Program("umount", "--lazy", root)
	t.Cleanup(func() { w.Must(unmount) })
	w.Configure("worktrees = '" + root + "'")
	tree := w.Create("fix", "worktree").HostPath
	w.Sh("fix", "mkdir node_modules; echo kept >node_modules/note")
	w.OK("rm", "fix")
	e2e.Equal(t, "the worktree is there", rig.Exists(tree), false)
	w.OK("restore", "fix")
	e2e.Equal(t, "the file", w.Sh("fix", "cat node_modules/note"), "kept")
	w.OK("rm", "fix")
	w.OK("rm", "--force", w.List("--removed")[0].ID)
	left, _ := filepath.Glob(root + "/*")
	e2e.Equal(t, "what is left", strings.Join(left, " "), "")
}

func TestARelativePathLeadsToAMountedSibling(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w = w.In(w.NewRepo("code/apps/app"))
		lib := w.NewRepo("code/apps/lib")
		rig.WriteFile(w, w.Home+"/code/far/file", "far\n")
		for _, kind := range []string{"worktree", "clone", "shared"} {
			w.Create("lib", kind, "--mount", lib, "--mount", "../../far:ro")
			const look = "cat ../lib/README.md ../../far/file; ! touch ../../far/new ../lib/.git/hooks/new; ls ../../far; touch ../lib/new"
			e2e.Equal(w, "in a "+kind, w.Sh("lib", look), "# A project\nfar\nfile")
			e2e.Equal(w, "a hook was written", rig.Exists(lib+"/.git/hooks/new"), false)
			e2e.Equal(w, "the changes", w.Status("lib"), "")
			w.OK("fork", "lib", "forked")
			e2e.Equal(w, "in its fork", w.Sh("forked", "cat ../../far/file"), "far")
			wantNoWorkAtRemoval(w, "lib")
			w.OK("restore", "lib")
			e2e.Equal(w, "after a restore", w.Sh("lib", "cat ../../far/file"), "far")
			w.OK("rm", "--force", "lib")
			w.OK("rm", "--force", "forked")
		}
	})
}

func TestGoBuildsWithAModuleBesideTheProject(t *testing.T) {
	onKinds(t, everyKind[:2], func(w *e2e.World, kind string) {
		w.AddEnv("PATH=" + runtime.GOROOT() + "/bin:" + w.Env.Get("PATH")) //nolint:staticcheck // the tests run where they were built
		rig.WriteFile(w, w.Home+"/lib/go.mod", "module lib\n")
		rig.WriteFile(w, w.Home+"/lib/lib.go", "package lib\n\nconst Answer = 42\n")
		w.Commit("go.mod", "module app\n\nrequire lib v0.0.0\n\nreplace lib => ../lib\n")
		w.Commit("app.go", "package app\n\nimport \"lib\"\n\nconst Answer = lib.Answer\n")
		create(w, kind).wantRefused("go build .", "../lib")
		w.OK("rm", "--force", "fix")
		create(w, kind, "--mount", "../lib:ro").sh("go build .")
	})
}

func TestSetUpAndRunsStartInTheOnlyRepository(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	w.ConfigureProject("setup = ['pwd >~/setup']")
	create(w, "mountless")
	w.AgentRun("fix", "--prompt", "pwd >~/run").Want(protocol.RunSucceeded)
	e2e.Equal(t, "with one", w.Sh("fix", "cat ~/setup ~/run"), "/workspace/my project\n/workspace/my project")
	w.Create("two", "mountless", "--repo", ".", "--repo", w.NewRepo("other"))
	e2e.Equal(t, "with two", w.Sh("two", "cat ~/setup"), "/workspace")
}
