//go:build linux

package main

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
	"github.com/berth/berth/rpc/protocol"
)

const module = "github.com/berth/berth"

// maintainer is the world seen from berth's source, with the Go of the tests and its build cache, and no way to download.
func (w *world) maintainer() *world {
	w.Helper()
	source, err := filepath.Abs("../..")
	rig.Must(w, err)
	m := w.in(source)
	m.setenv("PATH="+goEnv(w, "GOROOT")+"/bin:/usr/bin:/bin", "GOCACHE="+goEnv(w, "GOCACHE"), "GOMODCACHE="+goEnv(w, "GOMODCACHE"),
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
func (w *world) doMainJob(name string) {
	w.Helper()
	sandbox := w.create(name, "worktree")
	run := w.agentRun(name, "-p", commits(name))
	equal(w, "the run's exit status", run.code, 0)
	equal(w, "the edit in the worktree", rig.ReadFile(w, filepath.Join(sandbox.HostPath, name)), name+"\n")
	equal(w, "the changes", w.status(name), "created "+name)
	wantIn(w, w.ok("diff", name), "+"+name)
	w.ok("merge", name)
	equal(w, "the merged file", w.read(name), name+"\n")
	equal(w, "the merged commit", w.git("log", "-1", "--format=%s"), name)
	w.ok("rm", "--force", name)
	w.wantNothingLeft()
}

var machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}

func wantStatic(t testing.TB, program, arch string) {
	t.Helper()
	file, err := elf.Open(program)
	rig.Must(t, err)
	defer file.Close()
	equal(t, "the machine of "+program, file.Machine, machines[arch])
	equal(t, program+" is dynamic", guest.IsDynamic(program), false)
}

func TestAReleaseArchive(t *testing.T) {
	w := scriptedWorld(t)
	if !rig.Exists("../../editors/vscode/node_modules/@vscode/vsce") {
		rig.Missing(t, "editors/vscode/node_modules")
	}
	const version = "v0.7.0-rc.1"
	other := map[string]string{"amd64": "arm64", "arm64": "amd64"}[runtime.GOARCH]
	name, companion := "berth-linux-"+runtime.GOARCH, "berth-guest-linux-"+other
	platform := "linux-" + strings.Replace(runtime.GOARCH, "amd64", "x64", 1)

	m, downloads := w.maintainer(), w.in(filepath.Join(w.home, "downloads"))
	m.setenv("PATH="+rig.Installed(t, "node/bin")+":"+m.env.Get("PATH"), "VERSION="+version, "TARGETS=linux/"+runtime.GOARCH)
	rig.WriteFile(t, downloads.file("berth-darwin-arm64.tar.gz"), "from an earlier build")
	m.must(m.program(m.file(".ci/dist"), downloads.project))
	equal(t, "the file of an earlier build is there", rig.Exists(downloads.file("berth-darwin-arm64.tar.gz")), false)
	checked := downloads.must(downloads.program("sha256sum", "--check", "--strict", "SHA256SUMS"))
	wantIn(t, checked, name+".tar.gz: OK", "berth-"+platform+".vsix: OK")

	downloads.must(downloads.program("tar", "-xzf", name+".tar.gz"))
	unpacked := downloads.file(name)
	equal(t, "the archive's files", downloads.must(downloads.program("sh", "-c", "cd "+name+" && find . -type f -printf '%P %m\n' | LC_ALL=C sort")),
		"berth 755\n"+companion+" 755\ncompletions/_berth 644\ncompletions/berth.bash 644\ncompletions/berth.fish 644")
	wantStatic(t, filepath.Join(unpacked, "berth"), runtime.GOARCH)
	wantStatic(t, filepath.Join(unpacked, companion), other)

	w.berth = filepath.Join(unpacked, "berth")
	equal(t, "the version", w.ok("version"), "berth "+version+" linux/"+runtime.GOARCH)
	for shell, file := range map[string]string{"bash": "berth.bash", "zsh": "_berth", "fish": "berth.fish"} {
		equal(t, file, strings.TrimSpace(rig.ReadFile(t, filepath.Join(unpacked, "completions", file))), w.ok("completion", shell))
	}
	w.doMainJob("unpacked")
	w.ok("host", "stop")

	onPath := filepath.Join(w.home, ".local/bin")
	rig.Must(t, os.MkdirAll(onPath, 0o755))
	rig.Must(t, os.Symlink(w.berth, filepath.Join(onPath, "berth")))
	w.setenv("PATH=" + onPath + ":" + w.env.Get("PATH"))
	w.berth = filepath.Join(w.home, "by-name")
	rig.WriteFile(t, w.berth, "#!/bin/sh\nexec berth \"$@\"\n")
	w.doMainJob("linked")
	found, err := guest.NewBinaries(rig.TempDir(t), filepath.Join(onPath, "berth")).Install(other)
	rig.Must(t, err)
	wantStatic(t, found, other)

	vsix, err := zip.OpenReader(downloads.file("berth-" + platform + ".vsix"))
	rig.Must(t, err)
	defer vsix.Close()
	inVSIX := func(name string) string {
		content, err := fs.ReadFile(vsix, name)
		rig.Must(t, err)
		return string(content)
	}
	wantIn(t, inVSIX("extension.vsixmanifest"), `Version="`+version[1:]+`"`, `TargetPlatform="`+platform+`"`)
	for _, program := range []string{"berth", companion} {
		equal(t, "the .vsix has the archive's "+program, inVSIX("extension/bin/"+program) == rig.ReadFile(t, filepath.Join(unpacked, program)), true)
		info, err := fs.Stat(vsix, "extension/bin/"+program)
		rig.Must(t, err)
		equal(t, "its mode", info.Mode().Perm(), 0o755)
	}
}

func TestDistRefusesWhatItCannotBuild(t *testing.T) {
	w := parallelWorld(t, "native")
	for setting, complaint := range map[string]string{"VERSION=1.2": "is not a version", "VERSION=v1.2.3 -X": "is not a version", "TARGETS=windows/amd64": "is not a target"} {
		m, out := w.maintainer(), filepath.Join(w.home, "out")
		m.setenv(setting)
		got := m.finish(m.program(m.file(".ci/dist"), out))
		wantIn(t, got.stderr, complaint)
		equal(t, "the status with "+setting, got.code, 2)
		equal(t, "it made the directory", rig.Exists(out), false)
	}
}

func TestThePublishedImageHasEveryBuiltInAgent(t *testing.T) {
	w := parallelWorld(t, "native")
	m := w.maintainer()
	_, packages, _ := strings.Cut(m.must(m.program(m.file(".ci/default-dockerfile"), w.berth)), "RUN npm install --global ")
	packages, _, _ = strings.Cut(packages, `\`)
	agents := decode[protocol.Agents](t, w.editor().call("agent/list", nil)).Agents
	if len(agents) == 0 || len(strings.Fields(packages)) != len(agents) {
		t.Errorf("the image has %q for the agents %+v", packages, agents)
	}
}

func TestGoInstallFromAGitURL(t *testing.T) {
	w := scriptedWorld(t)
	m, remote := w.maintainer(), filepath.Join(w.home, "berth.git")
	w.git("init", "-q", "--bare", remote)
	// This takes the files as they are now, committed or not.
	for _, args := range []string{"add --all", "commit -qm Release", "tag v0.7.0"} {
		m.git(append([]string{"--git-dir", remote, "--work-tree", m.project}, argv(args)...)...)
	}
	w.git("config", "--global", "url.file://"+remote+".insteadOf", "https://"+module)

	user := m.in(w.home)
	// With -trimpath the dependencies, though in another module cache, are those that the build cache has.
	user.setenv("GOPROXY=file://"+m.env.Get("GOMODCACHE")+"/cache/download", "GOMODCACHE="+filepath.Join(w.home, "go/pkg/mod"),
		"GOPRIVATE="+module, "GIT_ALLOW_PROTOCOL=file", "GOFLAGS=-trimpath -modcacherw", "CGO_ENABLED=0")
	user.must(user.program(goEnv(t, "GOROOT")+"/bin/go", "install", module+"/cmd/berth@latest"))

	w.berth = filepath.Join(w.home, "go/bin/berth")
	wantStatic(t, w.berth, runtime.GOARCH)
	equal(t, "the version", w.ok("version"), "berth v0.7.0 linux/"+runtime.GOARCH)
	w.doMainJob("installed")
}

// Where there is a C compiler, a plain `go install` makes a dynamic program.
func TestADynamicBerthDoesTheMainJobAndBootsNoMachine(t *testing.T) {
	onEachBackend(t, func(w *world) {
		w.berth = rig.DynamicBerth(w)
		w.addConfig(scriptedAgents + emulated(rig.MicroVM(w).Kernel))
		w.doMainJob("dynamic")
		w.fails(1, argv("create --backend microvm"), "dynamically linked", "CGO_ENABLED=0 go install "+module+"/cmd/berth@")
		w.wantNothingLeft()
		wantIn(w, w.run("doctor").stdout, "dynamically linked")
	})
}
