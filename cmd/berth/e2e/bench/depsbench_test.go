//go:build linux

package bench_test

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// depsProject is a project whose new sandboxes get their dependencies. Its commands are for a shell.
type depsProject struct {
	*e2e.World
	b    *testing.B
	name string
	// clean undoes what install has done in the home, apart from downloads.
	clean, install, test string
}

func (p depsProject) prepared() protocol.Prepared {
	return e2e.Decode[protocol.ListResult](p, p.OK("ls", "--size", "--json")).Prepared[0]
}

// rest waits until the work that is done ahead of time is over, so that it takes no part in another's figure.
func (p depsProject) rest() {
	for deadline := time.Now().Add(2 * time.Minute); p.prepared().Spares < 3; time.Sleep(300 * time.Millisecond) {
		if time.Now().After(deadline) {
			p.Fatal("the spares are not made")
		}
	}
	p.Script("sync")
}

// creating times some creates at once, each followed by script unless that is "".
func (p depsProject) creating(count int, script string, flags ...string) func() time.Duration {
	return func() time.Duration {
		p.rest()
		took := e2e.Timed(func() {
			var all sync.WaitGroup
			for i := range count {
				all.Go(func() {
					p.OK(append([]string{"create", fmt.Sprint("box", i)}, flags...)...)
					if script != "" {
						p.Sh(fmt.Sprint("box", i), script)
					}
				})
			}
			all.Wait()
		})
		for i := range count {
			p.OK("rm", "--force", fmt.Sprint("box", i))
		}
		p.rest()
		return took
	}
}

// installing times an install in a fresh clone, as a new task would need.
func (p depsProject) installing() time.Duration {
	p.Script("rm -rf ~/clone; git clone -q . ~/clone; " + p.clean)
	return running(p.In(p.Home+"/clone"), "sh", "-ec", p.install)()
}

// prepare makes the project's first sandbox, which stays to keep the host running.
func (p depsProject) prepare(flags ...string) time.Duration {
	p.Run("rm", "--force", "first")
	return e2e.Timed(func() { p.OK(append([]string{"create", "first"}, flags...)...) })
}

func (p depsProject) measureFirstTest(work string, flags ...string) {
	p.Script(p.test)
	t := inTurns(3, running(p.World, "sh", "-ec", p.test), p.creating(1, p.test, flags...))
	compared(p.b, work, ms(t[1]), "that test in the warm tree", ms(t[0]), atMost(1.5))
}

func (p depsProject) measure(rounds int) {
	first := p.prepare()
	p.rest()
	t := inTurns(rounds, p.installing, p.creating(1, ""), p.creating(3, ""))
	const peer = "an offline install"
	compared(p.b, "`berth create`, "+p.name, ms(t[1]), peer, ms(t[0]), atMost(0.05))
	compared(p.b, "Three at once, from rest", ms(t[2]), peer, ms(t[0]), atMost(0.35))
	compared(p.b, "The project's first", ms(first), peer, ms(t[0]), noGoal)
	p.measureFirstTest("Create and the first test result")

	result := p.prepared()
	spare := p.Command("__copy", p.State("deps/"+result.ID+"/files"), p.Home+"/spare")
	p.Must(spare)
	measured(p.b, "CPU for a spare", ms(spare.ProcessState.UserTime()+spare.ProcessState.SystemTime()), noGoal)
	measured(p.b, "Disk for a result and its three spares", megabytes(float64(4*result.Size)), noGoal)
	p.Script("rm -r ~/spare")
}

func (p depsProject) commitAll() { p.Script("git add .; git commit -qm Project") }

func BenchmarkDeps(b *testing.B) {
	b.Run("npm", func(b *testing.B) {
		const install = "npm ci --offline --no-audit --no-fund"
		p := depsProject{e2e.NewWorld(b, "native"), b, "npm, from your tree", "", install, "npx tsc"}
		p.AddEnv("PATH=" + rig.Installed(b, "node") + "/bin:/usr/bin:/bin")
		p.Must(p.Program("sh", "-ec", `cd "$1"; tar c --exclude node_modules . | tar x -C "$OLDPWD"; cd -
			cp -r "$2" ~/.npm; echo node_modules > .gitignore`,
			"sh", rig.Source("editors/vscode"), rig.Installed(b, "npm-cache")))
		p.Script(install)
		p.commitAll()
		for b.Loop() {
			p.measure(5)
			hook := fmt.Sprintf("PATH=%s/bin:$PATH %s --cache %s/.npm", rig.Installed(b, "node"), install, p.Home)
			t := inTurns(3, sandcastle(p.World, "bwrap", hook, p.Home+"/.npm", rig.Installed(b, "node")), p.creating(1, ""))
			compared(b, "`berth create`, npm", ms(t[1]), "sandcastle, bwrap, with its install hook", ms(t[0]), noGoal)
			p.Configure(fmt.Sprintf("mounts = ['~/.npm:/cache:ro']\ndeps.install = ['cp -r /cache ~/.npm; %s']\n", install))
			p.name = "npm, from an install"
			p.measure(5)
		}
	})
	b.Run("uv", func(b *testing.B) {
		p := depsProject{e2e.NewWorld(b, "native"), b, "uv", "", "uv sync -q --frozen", "uv run -q python -m unittest -q"}
		p.AddEnv("PATH="+rig.Installed(b, "managers")+"/bin:/usr/bin:/bin", "UV_OFFLINE=1")
		p.Must(p.Program(rig.Installed(b, "managers")+"/bin/python", "-c", repackWheels))
		rig.WriteFile(b, p.File("test_app.py"), pythonTest)
		rig.WriteFile(b, p.File(".gitignore"), "__pycache__\n.berth\n")
		rig.WriteFile(b, p.File("pyproject.toml"), fmt.Sprintf("[project]\nname = 'app'\nversion = '1'\nrequires-python = '==3.12.*'\n"+
			"dependencies = ['poetry', 'numpy', 'pydantic']\n[tool.uv]\nno-index = true\nfind-links = [%q]\n"+
			"environments = [\"sys_platform == 'linux'\"]\n", p.Home+"/wheels"))
		p.Script("uv lock -q")
		p.commitAll()
		p.Configure("mounts = ['~/wheels:ro']\n")
		p.OK("init")
		p.Script(p.install + "; " + p.test)
		for b.Loop() {
			p.measure(5)
		}
	})
	b.Run("go", func(b *testing.B) {
		const tested = "./session/internal/git"
		p := depsProject{
			e2e.NewWorld(b, "native"), b, "Go", "go clean -cache -modcache",
			"go mod download; go test -exec true " + tested, "go test -count=1 " + tested,
		}
		modules, goRoot := goEnv(b, "GOMODCACHE")+"/cache/download", goEnv(b, "GOROOT")
		p.AddEnv("PATH="+goRoot+"/bin:/usr/bin:/bin", "GOPROXY=file://"+modules, "GONOSUMDB=*", "GOFLAGS=-modcacherw")
		p.Must(p.Program("sh", "-ec", `rm -r src; git -C "$1" archive HEAD | tar x`, "sh", rig.Source(".")))
		p.commitAll()
		p.Configure(fmt.Sprintf("mounts = [%q]\ndeps = { install = ['go mod download'], build = ['go test -exec true %s'] }\n", modules+":ro", tested))
		for b.Loop() {
			p.measure(3)
			p.prepare("--checkout", "clone")
			p.measureFirstTest("The same in a clone", "--checkout", "clone")
		}
	})
}

func goEnv(b *testing.B, name string) string {
	w := &e2e.World{TB: b, Env: os.Environ()}
	return strings.TrimSpace(w.Must(w.Program("go", "env", name)))
}

// repackWheels packs each package of the Python that runs it as a wheel, since the benchmarks use no index.
const repackWheels = `
import importlib.metadata, os, re, zipfile
os.mkdir(os.path.expanduser("~/wheels"))
for package in importlib.metadata.distributions():
    name = re.sub(r"[-.]+", "_", package.name)
    files = [f for f in package.files or [] if f.parts[0] != ".." and f.suffix != ".pyc" and f.locate().is_file()]
    with zipfile.ZipFile(os.path.expanduser(f"~/wheels/{name}-{package.version}-py3-none-any.whl"), "w") as wheel:
        for file in files:
            if file.name not in ("INSTALLER", "REQUESTED", "direct_url.json"):
                wheel.write(file.locate(), file)
`

const pythonTest = `
import unittest, pydantic, poetry.factory
from poetry.core.constraints.version import parse_constraint, Version

class Release(pydantic.BaseModel):
    version: str

class Constraints(unittest.TestCase):
    def test_each_version_is_within_its_caret(self):
        for i in range(40000):
            release = Release(version=f"{i // 200}.{i % 200}.0")
            self.assertTrue(parse_constraint("^" + release.version).allows(Version.parse(release.version)))
`
