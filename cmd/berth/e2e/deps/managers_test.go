//go:build linux

package deps_test

import (
	"archive/zip"
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

func withTools(t *testing.T, dirs ...string) *e2e.World {
	w := e2e.ParallelWorld(t, "native")
	w.AddEnv("PATH=" + strings.Join(dirs, ":") + ":/usr/bin:/bin")
	w.Configure("network.mode = 'none'\n")
	return w
}

// nodeProject depends on a package in a file, whose program prints its version. install writes the lock file.
func nodeProject(t *testing.T, install string) *e2e.World {
	w := withTools(t, rig.Installed(t, "pnpm")+"/bin", rig.Installed(t, "node")+"/bin")
	rig.WriteFile(t, w.Home+"/.npmrc", "audit=false\nupdate-notifier=false\noffline=true\n")
	for _, version := range []string{"1", "2"} {
		rig.WriteFile(t, w.Home+"/package/package.json", `{"name": "dep", "version": "`+version+`.0.0", "bin": "cli.js"}`)
		rig.WriteFile(t, w.Home+"/package/cli.js", "#!/usr/bin/env node\nconsole.log("+version+", __filename)")
		w.Must(w.Program("tar", "czf", "dep-"+version+".tgz", "-C", w.Home, "package"))
	}
	rig.WriteFile(t, w.File(".gitignore"), "node_modules\n.berth\n")
	rig.WriteFile(t, w.File("package.json"), `{"dependencies": {"dep": "file:dep-1.tgz"}}`)
	w.Script(install + "; git add .; git commit -qm Install; echo mine > node_modules/whose")
	return w
}

func whose(w *e2e.World, sandbox string) string {
	w.Helper()
	return w.Sh(sandbox, "cat node_modules/whose 2>/dev/null || ls -d node_modules 2>/dev/null || echo none")
}

func TestWithoutAConfigASandboxStartsFromTheUsersOwn(t *testing.T) {
	for manager, install := range map[string]string{"npm": "npm install", "pnpm": "pnpm install --offline"} {
		t.Run(manager, func(t *testing.T) {
			w := nodeProject(t, install)
			rig.WriteFile(t, w.File("node_modules/.cache/baked"), "secret")
			for _, checkout := range []string{"worktree", "clone"} {
				s := w.Create(checkout, checkout)
				e2e.WantIn(t, w.Sh(checkout, "node_modules/.bin/dep"), "1 "+s.Workspace+"/node_modules/")
				e2e.Equal(t, "the user's paths and caches", w.OK("exec", checkout, "--", "sh", "-c",
					`grep -rlF -e secret -e "$1" node_modules; true`, "sh", w.Project), "")
				e2e.Equal(t, "changes", w.Status(checkout), "")
				w.Sh(checkout, manager+" add --offline ./dep-2.tgz")
				e2e.WantIn(t, w.Sh(checkout, "node_modules/.bin/dep"), "2 ")
			}
			e2e.WantIn(t, w.Script("node_modules/.bin/dep"), "1 ")

			rig.WriteFile(t, w.File("node_modules/whose"), "edited")
			w.Create("later", "worktree")
			e2e.Equal(t, "after an edit by hand", whose(w, "later"), "edited")
			e2e.Equal(t, "what is lost", lacks(w, "later"), "")
		})
	}
}

func TestTheUsersOwnAreLeftWhereTheyDoNotFit(t *testing.T) {
	w := nodeProject(t, "npm install")
	w.Create("private", "worktree", "--private", "node_modules")
	w.ConfigureProject("deps.reuse = false")
	w.Create("unwanted", "worktree")
	w.ConfigureProject("")
	e2e.Equal(t, "what they have", whose(w, "private")+" "+whose(w, "unwanted"), "node_modules none")

	rig.WriteFile(t, w.File("node_modules/dep/.env"), "secret")
	e2e.WantIn(t, w.Run("create", "hidden", "--hide", "**/.env").Stderr, "lacks node_modules/dep/.env, which you hide")
	e2e.Equal(t, "with a hidden file", w.Sh("hidden", "cat node_modules/whose; ls -A node_modules/dep | xargs"), "mine\ncli.js package.json")

	w.Create("old", "worktree")
	w.Script("npm install --package-lock-only ./dep-2.tgz; git commit -qam Upgrade")
	e2e.WantIn(t, w.Run("create", "new").Stderr, "your node_modules is not copied", "dep", "berth init")
	w.OK("update", "old")
	e2e.WantIn(t, w.Sh("old", "node_modules/.bin/dep"), "2 ")
}

func TestWhatASharedSandboxHasWrittenIsNotCopied(t *testing.T) {
	w := nodeProject(t, "npm install")
	w.Create("shared", "shared")
	w.Create("before", "worktree")
	w.Sh("shared", "echo spoilt > node_modules/whose")
	w.OK("rm", "--force", "shared")
	w.OK("host", "stop")
	w.Create("after", "worktree")
	e2e.Equal(t, "what they have", whose(w, "before")+" "+whose(w, "after"), "mine mine")
	e2e.WantIn(t, w.Run("create", "other-options", "--hide", "none").Stderr, "node_modules/whose was changed while a sandbox could write your tree")
	w.Script("npm ci; echo again > node_modules/whose")
	w.Create("reinstalled", "worktree")
	e2e.Equal(t, "after the user's next install", whose(w, "reinstalled"), "again")
}

func TestTrackedPackagesArePartOfTheProject(t *testing.T) {
	w := nodeProject(t, "npm install")
	w.Script("echo .berth > .gitignore; git add .; git commit -qm Vendor")
	w.Create("a", "worktree")
	w.Sh("a", "echo new > node_modules/new.js")
	e2e.Equal(t, "changes", w.Status("a"), "created node_modules/new.js")
}

func TestMendingLeavesNoPackageThatHidesTheRightOne(t *testing.T) {
	w := nodeProject(t, "npm install")
	const member = `echo '{"name": "member", "version": "1.0.0", "dependencies": {"dep": "file:../dep-%d.tgz"}}' > member/package.json; `
	w.Script("mkdir member; npm pkg set 'workspaces[0]=member'; " + fmt.Sprintf(member, 2) + "npm install; git add .; git commit -qm Member")
	w.Create("a", "worktree")
	const run = "cd member; npm exec dep"
	e2e.WantIn(t, w.Sh("a", run), "2 ")
	w.Script(fmt.Sprintf(member, 1) + "rm -r member/node_modules package-lock.json; npm install; git commit -qam Align")
	w.OK("update", "a")
	e2e.WantIn(t, w.Sh("a", run), "1 ")
}

func TestMendingTakesAResultWithGeneratedFiles(t *testing.T) {
	w := nodeProject(t, "npm install")
	w.Script(`npm pkg set 'scripts.postinstall=dep > generated; echo $BERTH_SANDBOX >> generated'; echo generated >> .gitignore
		npm install; git commit -qam Generate`)
	e2e.WantIn(t, w.Run("create", "copied").Stderr, "package.json has a postinstall script", "berth init")
	w.OK("init")
	w.Create("old", "worktree")
	w.Script("npm install ./dep-2.tgz; git commit -qam Upgrade")
	s := w.Create("new", "worktree")
	w.OK("update", "old")
	e2e.Equal(t, "what it has", w.Sh("old", "cat generated"), strings.ReplaceAll(w.Sh("new", "cat generated"), s.Workspace, w.Inspect("old").Workspace))
}

func TestMendingUsesTheUsersOwnWayToInstall(t *testing.T) {
	w := nodeProject(t, "npm install")
	w.ConfigureProject("setup = ['npm ci --ignore-scripts']")
	w.Create("a", "worktree")
	w.Script("npm install ./dep-2.tgz; npm pkg set 'scripts.postinstall=touch ran'; git commit -qam Upgrade")
	w.OK("update", "a")
	e2e.WantIn(t, w.Sh("a", "test ! -e ran && node_modules/.bin/dep"), "2 ")
}

func TestAfterInitASharedSandboxSparesTheUsersOwn(t *testing.T) {
	w := nodeProject(t, "npm install")
	w.OK("init")
	w.Create("copied", "shared")
	e2e.Equal(t, "whose it has", whose(w, "copied"), "mine")
	w.Sh("copied", "echo spoilt > node_modules/whose")
	e2e.Equal(t, "the user's", w.Read("node_modules/whose"), "mine\n")

	w.Script("npm install --package-lock-only ./dep-2.tgz; git commit -qam Upgrade")
	w.Create("installed", "shared")
	e2e.WantIn(t, w.Sh("installed", "node_modules/.bin/dep"), "2 "+w.Project+"/node_modules/")
	e2e.WantIn(t, w.Script("node_modules/.bin/dep"), "1 ")
	e2e.Equal(t, "the latest result", prepared(w)[0].What, "npm ci")
	e2e.Equal(t, "sandboxes and branches", fmt.Sprint(len(w.List()), w.Git("branch")), "2* main")
}

func TestAVirtualEnvironmentWorksAtItsNewPlace(t *testing.T) {
	var wheel bytes.Buffer
	archive := zip.NewWriter(&wheel)
	for name, text := range map[string]string{
		"dep.py":                           "import sys\ndef main():\n    print(sys.prefix)\n",
		"dep-1.dist-info/METADATA":         "Metadata-Version: 2.1\nName: dep\nVersion: 1\n",
		"dep-1.dist-info/WHEEL":            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		"dep-1.dist-info/entry_points.txt": "[console_scripts]\ndep = dep:main\n", "dep-1.dist-info/RECORD": "",
	} {
		file, err := archive.Create(name)
		rig.Must(t, err)
		_, err = file.Write([]byte(text))
		rig.Must(t, err)
	}
	rig.Must(t, archive.Close())
	w := withTools(t, rig.Installed(t, "managers")+"/bin")
	w.AddEnv("UV_OFFLINE=1")
	w.Commit(".gitignore", ".berth\n")
	w.Commit("wheels/dep-1-py3-none-any.whl", wheel.String())
	w.Commit("pyproject.toml", "[project]\nname = 'app'\nversion = '1'\ndependencies = ['dep']\n[tool.uv]\nno-index = true\nfind-links = ['wheels']\n")
	w.Script("uv sync -q; git add uv.lock; git commit -qm Lock; echo 'export KEY=secret' >> .venv/bin/activate")
	wantWorking := func(name string) {
		venv := w.Create(name, "worktree").Workspace + "/.venv"
		e2e.Equal(t, "the environment of "+name, w.Sh(name, `.venv/bin/dep; uv run dep; . .venv/bin/activate; echo "$VIRTUAL_ENV$KEY"; uv pip freeze`),
			strings.Repeat(venv+"\n", 3)+"dep==1")
		e2e.Equal(t, "its changes", w.Status(name), "")
	}
	wantWorking("copied")
	rig.Must(t, os.RemoveAll(w.File(".venv")))
	w.OK("init")
	wantWorking("installed")
	w.OK("rm", "--force", "installed")
	wantWorking("prepared")
}

func TestGoStartsWithAWarmBuildCache(t *testing.T) {
	rig.Slow(t)
	w := withTools(t, strings.TrimSuffix(rig.Tool(t, "go"), "/go"))
	w.Commit("go.mod", "module app\n")
	w.Commit("src/main.go", "package main\n\nfunc main() { println(\"built\") }\n")
	w.OK("init")
	w.Create("first", "worktree")
	w.Create("second", "worktree")
	e2e.Equal(t, "what is compiled", w.Sh("second", "go build -v -o /tmp/app ./src 2>&1; /tmp/app 2>&1"), "app/src\nbuilt")
	w.Create("first-clone", "clone")
	w.Create("second-clone", "clone")
	e2e.Equal(t, "in a clone", w.Sh("second-clone", "go test -exec true -x ./... 2>&1 | grep -c '/compile .*-p '; true"), "0")
	e2e.Equal(t, "what is lost", w.Sh("second", "rm /tmp/app")+lacks(w, "second"), "")
}

func TestCargoRebuildsOnlyTheProjectsOwnCode(t *testing.T) {
	w := withTools(t)
	rig.Tool(t, "cc")
	if !rig.Exists("/usr/bin/cargo") {
		rig.Missing(t, "the system's cargo")
	}
	w.Commit(".gitignore", "target\n.berth\n")
	w.Commit(".cargo/config.toml", "source.crates-io.replace-with = 'local'\nsource.local.directory = '"+w.Home+"/crates'\n")
	for name, text := range map[string]string{
		"Cargo.toml": "[package]\nname = 'dep'\nversion = '1.0.0'\n", "src/lib.rs": "", ".cargo-checksum.json": `{"files": {}}`,
	} {
		rig.WriteFile(t, w.Home+"/crates/dep/"+name, text)
	}
	w.Script("find ~/crates -type f -exec touch -d 2006-07-24 {} +") // as in a published crate
	// LLVM takes the % in the usual path for a part of a temporary name.
	w.AddConfig("mounts = ['~/crates:ro']\nworktrees = '~/worktrees'\n")
	w.Commit("Cargo.toml", "[package]\nname = 'app'\nversion = '1.0.0'\n[dependencies]\ndep = '1'\n")
	w.Commit("src/main.rs", `fn main() { println!("first") }`)
	w.Script("cargo generate-lockfile -q; git add Cargo.lock; git commit -qm Lock")
	w.ConfigureProject("deps = { install = ['cargo fetch'], build = ['cargo build'] }")
	w.Create("first", "worktree")

	// A file that is older than the build, and differs from what was built, must not pass for built.
	w.Commit("src/main.rs", `fn main() { println!("second") }`)
	w.Create("second", "worktree")
	built := w.Sh("second", "touch -d yesterday src/main.rs; cargo run -v 2>&1")
	e2e.WantIn(t, built, "Fresh dep v1.0.0", "Compiling app", "second")
}

func TestGradleStartsWithItsCaches(t *testing.T) {
	rig.Slow(t)
	w := withTools(t, rig.Installed(t, "java")+"/bin")
	w.AddEnv("JAVA_HOME=" + rig.Installed(t, "java") + "/lib/jvm")
	w.Commit(".gitignore", "build\n.gradle\n.berth\n")
	w.Commit("settings.gradle", "rootProject.name = 'app'")
	w.Commit("gradle.properties", "org.gradle.caching=true")
	w.Commit("build.gradle", "plugins { id 'java' }")
	w.Commit("src/main/java/App.java", "class App {}")
	w.OK("init")
	e2e.Equal(t, "warnings", w.Run("create", "first").Stderr, "")
	w.Create("second", "worktree")
	e2e.WantIn(t, w.Sh("second", "rm -r build; gradle --no-daemon --console plain classes"), ":compileJava FROM-CACHE")
}
