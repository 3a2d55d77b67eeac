//go:build linux

package toolchains_test

import (
	"archive/zip"
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func zipOf(t testing.TB, files map[string]string) string {
	var data bytes.Buffer
	archive := zip.NewWriter(&data)
	for name, text := range files {
		file, err := archive.Create(name)
		rig.Must(t, err)
		_, err = file.Write([]byte(text))
		rig.Must(t, err)
	}
	rig.Must(t, archive.Close())
	return data.String()
}

// wheelOf is a package with a module and a program, both of its name.
func wheelOf(t testing.TB, name, version string) string {
	info := name + "-" + version + ".dist-info/"
	return zipOf(t, map[string]string{
		name + ".py":              "VERSION = '" + version + "'\ndef main():\n    import app\n    print(VERSION, app.WHO)\n",
		info + "METADATA":         "Metadata-Version: 2.1\nName: " + name + "\nVersion: " + version + "\n",
		info + "WHEEL":            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		info + "entry_points.txt": "[console_scripts]\n" + name + " = " + name + ":main\n",
		info + "RECORD":           name + ".py,,\n" + info + "METADATA,,\n" + info + "WHEEL,,\n" + info + "entry_points.txt,,\n" + info + "RECORD,,\n",
	})
}

// pythonProject has the package app, which setuptools installs through a .pth file, or else through a module that finds it.
func (u user) pythonProject(dir string) {
	u.Commit(".gitignore", ".venv\n*.egg-info\n__pycache__\n")
	u.Commit(dir+"/app/__init__.py", "WHO = 'user'\n")
	u.Commit("pyproject.toml", "[project]\nname = 'app'\nversion = '1'\n[tool.setuptools]\npackages = ['app']\n"+
		map[string]string{"src": "package-dir = {'' = 'src'}", "code": "package-dir = {app = 'code/app'}"}[dir]+"\n")
	for _, version := range []string{"1", "2"} {
		u.Commit("wheels/dep-"+version+"-py3-none-any.whl", wheelOf(u, "dep", version))
	}
}

func TestAnActiveVirtualEnvironmentImportsTheSandboxsCode(t *testing.T) {
	for _, c := range []struct{ name, venv, layout, checkout string }{
		{"in the project", "my project/.venv", "src", "worktree"},
		{"in a clone", "my project/.venv", "code", "clone"},
		{"outside", ".virtualenvs/app", "code", "worktree"},
	} {
		t.Run(c.name, func(t *testing.T) {
			u := newUser(t)
			u.pythonProject(c.layout)
			venv := u.home(c.venv)
			u.Must(u.Program(rig.Installed(t, "managers")+"/bin/python", "-m", "venv", "--system-site-packages", venv))
			u.AddEnv("VIRTUAL_ENV=" + venv)
			u.prependPath(venv + "/bin")
			const install = "python -m pip install -q --disable-pip-version-check --no-index --no-build-isolation "
			u.onHost(install + "-e . wheels/dep-1-*")
			u.onHost(`echo 'export KEY=hunter2' | tee -a "$VIRTUAL_ENV/bin/activate" "$VIRTUAL_ENV/bin/postactivate"`)
			u.Create("a", c.checkout)
			e2e.Equal(t, "the scripts", u.Sh("a", `grep -rls hunter2 "`+venv+`/bin" "$VIRTUAL_ENV/bin"; . "$VIRTUAL_ENV/bin/activate"; dep`), "1 user")
			e2e.Equal(t, "changes", u.Status("a"), "")
			u.Sh("a", `echo "WHO = 'sandbox'" > `+c.layout+"/app/__init__.py")
			e2e.Equal(t, "the program", u.Sh("a", "cd / && dep"), "1 sandbox")
			e2e.Equal(t, "after an upgrade", u.Sh("a", install+"wheels/dep-2-* 2>/dev/null && python -c 'import dep; dep.main()'"), "2 sandbox")
			e2e.Equal(t, "the user's", u.onHost("dep"), "1 user")
			u.OK("fork", "a", "b")
			u.Sh("b", `echo "WHO = 'the fork'" > `+c.layout+"/app/__init__.py")
			e2e.WantIn(t, u.Sh("b", "cd / && dep"), " the fork")
		})
	}
}

func TestInitsSetUpKeepsAnActiveVirtualEnvironment(t *testing.T) {
	u := newUser(t)
	u.Commit(".gitignore", ".venv\n")
	u.Commit("requirements.txt", "")
	venv := u.home("my project/.venv")
	u.Must(u.Program(rig.Installed(t, "managers")+"/bin/python", "-m", "venv", "--system-site-packages", venv))
	u.AddEnv("VIRTUAL_ENV="+venv, "PIP_NO_INDEX=1")
	u.prependPath(venv + "/bin")
	u.OK("init")
	e2e.Equal(t, "the warnings", strings.Contains(u.Run("create", "a").Stderr, "warning"), false)
	u.wantSame("a", "python -B -c 'import poetry.core as it; print(it.__file__)'")
	e2e.Equal(t, "what is lost", strings.Join(e2e.Decode[protocol.RemoveResult](t, u.OK("rm", "a", "--json")).Lacks, "; "), "")
}

func TestTheUsersOwnPackagesAreThereAndPipInstallsBesideThem(t *testing.T) {
	u := newUser(t)
	u.pythonProject("src")
	u.prependPath(u.home(".local/bin"), rig.Installed(t, "managers")+"/bin")
	const install = "python -m pip install -q --disable-pip-version-check --root-user-action ignore --no-index --no-build-isolation "
	u.onHost(install + "--user -e . wheels/dep-1-*")
	u.Create("a", "worktree")
	u.Sh("a", `echo "WHO = 'sandbox'" > src/app/__init__.py`)
	e2e.Equal(t, "the program", u.Sh("a", "dep"), "1 sandbox")
	e2e.Equal(t, "after an upgrade", u.Sh("a", install+"wheels/dep-2-* 2>/dev/null && dep"), "2 sandbox")
	e2e.Equal(t, "the user's", u.onHost("dep"), "1 user")
}

func TestUvInASharedSandboxLeavesTheUsersEnvironmentAlone(t *testing.T) {
	u := newUser(t)
	u.install("managers", "uv")
	u.Commit(".gitignore", ".venv\nuv.lock\n")
	u.Commit("pyproject.toml", "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.8'\n")
	// This Python is on no PATH.
	u.onHost("uv sync -q --offline --python " + rig.Installed(t, "managers") + "/bin/python; touch .venv/mine")
	before, err := os.Readlink(filepath.Join(u.Project, ".venv/bin/python"))
	rig.Must(t, err)
	u.Create("a", "shared")
	u.wantSame("a", "uv run --offline python --version")
	e2e.Equal(t, "the environment", u.onHost("ls .venv/mine; readlink .venv/bin/python"), ".venv/mine\n"+before)
}

func TestADirectoryOfPackagesIsNotSwappedForAPublicRegistry(t *testing.T) {
	for name, settings := range map[string]string{
		"an address": "index-url = file://HOME/my%20wheels", "a path": "no-index = true\nfind-links = ~/wheels/dep",
	} {
		t.Run(name, func(t *testing.T) {
			u := newUser(t)
			u.prependPath(rig.Installed(t, "managers") + "/bin")
			for _, dir := range []string{"my wheels", "wheels"} {
				u.write(dir+"/dep/dep-1-py3-none-any.whl", wheelOf(t, "dep", "1"))
			}
			u.write("my wheels/dep/index.html", `<a href="dep-1-py3-none-any.whl">dep</a>`)
			u.write(".config/pip/pip.conf", "[global]\n"+strings.ReplaceAll(settings, "HOME", u.Home)+"\n")
			u.Commit("requirements.txt", "dep\n")
			_, line, _ := strings.Cut(u.Run("create", "a", "--network", "none").Stderr, "outside the project; in the config, ")
			mount, _, _ := strings.Cut(line, " shows it")
			e2e.WantIn(t, u.differences("a"), "paths: pip takes packages from "+u.Home, mount)

			u.TrustProject(mount)
			u.Create("b", "worktree", "--network", "none")
			e2e.WantIn(t, u.Sh("b", "python3 -m pip install -q --target ~/lib dep; ls ~/lib"), "dep.py")
		})
	}
}

func TestAnImageHasAVirtualEnvironmentApartFromTheUsers(t *testing.T) {
	rig.Slow(t)
	u := user{e2e.ParallelWorld(t, "docker")}
	u.Commit(".gitignore", ".venv\n")
	u.Must(u.Program(rig.Installed(t, "managers")+"/bin/python", "-m", "venv", "--without-pip", ".venv"))
	u.Create("a", "shared")
	// This is what uv and Poetry do with an environment whose Python they lack.
	u.Sh("a", "rm -rf .venv/*; echo other > .venv/pyvenv.cfg")
	e2e.Equal(t, "the user's", u.onHost(".venv/bin/python -c 'print(42)'"), "42")
}
