//go:build linux

package upgrade_test

import (
	"archive/zip"
	"debug/elf"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

const module = "github.com/berth/berth"

// maintainer is the world seen from berth's source, with the Go of the tests and its build cache, and no way to download.
func maintainer(w *e2e.World) *e2e.World {
	w.Helper()
	source := rig.Source(".")
	m := w.In(source)
	m.AddEnv("PATH="+goEnv(w, "GOROOT")+"/bin:/usr/bin:/bin", "GOCACHE="+goEnv(w, "GOCACHE"), "GOMODCACHE="+goEnv(w, "GOMODCACHE"),
		"GOPROXY=off", "GOSUMDB=off", "GOTOOLCHAIN=local", "GOFLAGS=-buildvcs=false")
	return m
}

func goEnv(t testing.TB, name string) string {
	t.Helper()
	value, err := exec.Command("go", "env", name).Output()
	rig.Must(t, err)
	return strings.TrimSpace(string(value))
}

// doMainJob has a scripted agent commit in a new sandbox, and takes its work.
func doMainJob(w *e2e.World, name string) {
	w.Helper()
	sandbox := w.Create(name, "worktree")
	run := w.AgentRun(name, "-p", e2e.Commits(name))
	e2e.Equal(w, "the run's exit status", run.Code, 0)
	e2e.Equal(w, "the edit in the worktree", rig.ReadFile(w, filepath.Join(sandbox.HostPath, name)), name+"\n")
	e2e.Equal(w, "the changes", w.Status(name), "created "+name)
	e2e.WantIn(w, w.OK("diff", name), "+"+name)
	w.OK("merge", name)
	e2e.Equal(w, "the merged file", w.Read(name), name+"\n")
	e2e.Equal(w, "the merged commit", w.Git("log", "-1", "--format=%s"), name)
	w.OK("rm", "--force", name)
	w.WantNothingLeft()
}

var machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}

func wantStatic(t testing.TB, program, arch string) {
	t.Helper()
	file, err := elf.Open(program)
	rig.Must(t, err)
	defer file.Close()
	e2e.Equal(t, "the machine of "+program, file.Machine, machines[arch])
	e2e.Equal(t, program+" is dynamic", guest.IsDynamic(program), false)
}

func TestAReleaseArchive(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	if !rig.Exists(rig.Source("editors/vscode/node_modules/@vscode/vsce")) {
		rig.Missing(t, "editors/vscode/node_modules")
	}
	const version = "v0.7.0-rc.1"
	other := map[string]string{"amd64": "arm64", "arm64": "amd64"}[runtime.GOARCH]
	name, companion := "berth-linux-"+runtime.GOARCH, "berth-guest-linux-"+other
	platform := "linux-" + strings.Replace(runtime.GOARCH, "amd64", "x64", 1)

	m, downloads := maintainer(w), w.In(filepath.Join(w.Home, "downloads"))
	m.AddEnv("PATH="+rig.Installed(t, "node/bin")+":"+m.Env.Get("PATH"), "VERSION="+version, "TARGETS=linux/"+runtime.GOARCH)
	rig.WriteFile(t, downloads.File("berth-darwin-arm64.tar.gz"), "from an earlier build")
	m.Must(m.Program(m.File(".ci/dist"), downloads.Project))
	e2e.Equal(t, "the file of an earlier build is there", rig.Exists(downloads.File("berth-darwin-arm64.tar.gz")), false)
	checked := downloads.Must(downloads.Program("sha256sum", "--check", "--strict", "SHA256SUMS"))
	e2e.WantIn(t, checked, name+".tar.gz: OK", "berth-"+platform+".vsix: OK")

	downloads.Must(downloads.Program("tar", "-xzf", name+".tar.gz"))
	unpacked := downloads.File(name)
	e2e.Equal(t, "the archive's files",
		downloads.Must(downloads.Program("sh", "-c", "cd "+name+" && find . -type f -printf '%P %m\n' | LC_ALL=C sort")),
		"berth 755\n"+companion+" 755\ncompletions/_berth 644\ncompletions/berth.bash 644\ncompletions/berth.fish 644")
	wantStatic(t, filepath.Join(unpacked, "berth"), runtime.GOARCH)
	wantStatic(t, filepath.Join(unpacked, companion), other)

	w.Berth = filepath.Join(unpacked, "berth")
	e2e.Equal(t, "the version", w.OK("version"), "berth "+version+" linux/"+runtime.GOARCH)
	for shell, file := range map[string]string{"bash": "berth.bash", "zsh": "_berth", "fish": "berth.fish"} {
		e2e.Equal(t, file, strings.TrimSpace(rig.ReadFile(t, filepath.Join(unpacked, "completions", file))), w.OK("completion", shell))
	}
	doMainJob(w, "unpacked")
	w.OK("host", "stop")

	onPath := filepath.Join(w.Home, ".local/bin")
	rig.Must(t, os.MkdirAll(onPath, 0o755))
	rig.Must(t, os.Symlink(w.Berth, filepath.Join(onPath, "berth")))
	w.AddEnv("PATH=" + onPath + ":" + w.Env.Get("PATH"))
	w.Berth = filepath.Join(w.Home, "by-name")
	rig.WriteFile(t, w.Berth, "#!/bin/sh\nexec berth \"$@\"\n")
	doMainJob(w, "linked")
	found, err := guest.NewBinaries(rig.TempDir(t), filepath.Join(onPath, "berth")).Install(other)
	rig.Must(t, err)
	wantStatic(t, found, other)

	vsix, err := zip.OpenReader(downloads.File("berth-" + platform + ".vsix"))
	rig.Must(t, err)
	defer vsix.Close()
	inVSIX := func(name string) string {
		content, err := fs.ReadFile(vsix, name)
		rig.Must(t, err)
		return string(content)
	}
	e2e.WantIn(t, inVSIX("extension.vsixmanifest"), `Version="`+version[1:]+`"`, `TargetPlatform="`+platform+`"`)
	for _, program := range []string{"berth", companion} {
		e2e.Equal(t, "the .vsix has the archive's "+program,
			inVSIX("extension/bin/"+program) == rig.ReadFile(t, filepath.Join(unpacked, program)), true)
		info, err := fs.Stat(vsix, "extension/bin/"+program)
		rig.Must(t, err)
		e2e.Equal(t, "its mode", info.Mode().Perm(), 0o755)
	}
}

func TestDistRefusesWhatItCannotBuild(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	for setting, complaint := range map[string]string{
		"VERSION=1.2": "is not a version", "VERSION=v1.2.3 -X": "is not a version", "TARGETS=windows/amd64": "is not a target",
	} {
		m, out := maintainer(w), filepath.Join(w.Home, "out")
		m.AddEnv(setting)
		got := m.Finish(m.Program(m.File(".ci/dist"), out))
		e2e.WantIn(t, got.Stderr, complaint)
		e2e.Equal(t, "the status with "+setting, got.Code, 2)
		e2e.Equal(t, "it made the directory", rig.Exists(out), false)
	}
}

func TestThePublishedImageHasEveryBuiltInAgent(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	m := maintainer(w)
	_, packages, _ := strings.Cut(m.Must(m.Program(m.File(".ci/default-dockerfile"), w.Berth)), "RUN npm install --global ")
	packages, _, _ = strings.Cut(packages, `\`)
	agents := e2e.Decode[protocol.Agents](t, w.Editor().Call("agent/list", nil)).Agents
	if len(agents) == 0 || len(strings.Fields(packages)) != len(agents) {
		t.Errorf("the image has %q for the agents %+v", packages, agents)
	}
}

func TestGoInstallFromAGitURL(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	m, remote := maintainer(w), filepath.Join(w.Home, "berth.git")
	// An install reads more go.mod files than a build has downloaded.
	if m.Finish(m.Program(goEnv(t, "GOROOT")+"/bin/go", "mod", "download")).Code != 0 {
		rig.Missing(t, "all of `go mod download`")
	}
	w.Git("init", "-q", "--bare", remote)
	// This takes the files as they are now, committed or not.
	for _, args := range []string{"add --all", "commit -qm Release", "tag v0.7.0"} {
		m.Git(append([]string{"--git-dir", remote, "--work-tree", m.Project}, e2e.Argv(args)...)...)
	}
	w.Git("config", "--global", "url.file://"+remote+".insteadOf", "https://"+module)

	user := m.In(w.Home)
	// With -trimpath the dependencies, though in another module cache, are those that the build cache has.
	user.AddEnv("GOPROXY=file://"+m.Env.Get("GOMODCACHE")+"/cache/download", "GOMODCACHE="+filepath.Join(w.Home, "go/pkg/mod"),
		"GOPRIVATE="+module, "GIT_ALLOW_PROTOCOL=file", "GOFLAGS=-trimpath -modcacherw", "CGO_ENABLED=0")
	user.Must(user.Program(goEnv(t, "GOROOT")+"/bin/go", "install", module+"/cmd/berth@latest"))

	w.Berth = filepath.Join(w.Home, "go/bin/berth")
	wantStatic(t, w.Berth, runtime.GOARCH)
	e2e.Equal(t, "the version", w.OK("version"), "berth v0.7.0 linux/"+runtime.GOARCH)
	doMainJob(w, "installed")
}

// Where there is a C compiler, a plain `go install` makes a dynamic program.
func TestADynamicBerthDoesTheMainJobAndBootsNoMachine(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		w.Berth = rig.DynamicBerth(w)
		w.AddConfig(e2e.ScriptedAgents + e2e.Emulated(rig.MicroVM(w).Kernel))
		doMainJob(w, "dynamic")
		w.Fails(1, e2e.Argv("create --backend microvm"), "dynamically linked", "CGO_ENABLED=0 go install "+module+"/cmd/berth@")
		w.WantNothingLeft()
		e2e.WantIn(w, w.Run("doctor").Stdout, "dynamically linked")
	})
}
