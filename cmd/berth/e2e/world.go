//go:build linux

// Package e2e is what the scenarios below it share: a user's machine with a built berth, and the editors,
// terminals and SSH clients that drive it. Only tests import it. Each directory here holds the scenarios of one area.
package e2e

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	"github.com/docker/docker/api/types/volume"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// World is one user's machine: a home, a berth with its state, and a git repository.
type World struct {
	testing.TB
	Berth, Home, BerthHome, Project string
	Env                             protocol.Env
	User                            *syscall.Credential
	// ownEngine is set where the world does not use the package's.
	OwnEngine *rig.Engine
}

// NewWorld makes a world whose default backend is "native" or "docker". It is cleared up with the test.
func NewWorld(t testing.TB, backend string) *World {
	t.Helper()
	return NewWorldIn(t, rig.TempDir(t), backend)
}

// NewWorldIn is NewWorld in a given directory.
func NewWorldIn(t testing.TB, root, backend string) *World {
	t.Helper()
	w := &World{TB: t, Berth: rig.Berth(t), Home: filepath.Join(root, "home")}
	w.BerthHome = filepath.Join(root, "berth's 100% \"own\" home, with a name that is far too long for the address of a socket")
	w.Env = protocol.Env{
		"HOME=" + w.Home, "BERTH_HOME=" + w.BerthHome, "PATH=" + rig.Path(t), "GORACE=atexit_sleep_ms=0", "GIT_CONFIG_NOSYSTEM=1",
		"DOCKER_HOST=unix://" + filepath.Join(root, "no-engine.sock"),
	}
	rig.WriteFile(t, filepath.Join(w.Home, ".gitconfig"), "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n")
	w.Configure("")
	if backend == "docker" {
		w.AddEnv("DOCKER_HOST=" + rig.Docker(t).Host)
		w.Configure("backend = 'docker'\nimage = '" + rig.ToolsImage + "'\n")
	}
	w.Project = w.NewRepo("my project")
	t.Cleanup(w.TearDown)
	return w
}

// OnEachBackend runs a test in parallel on native and on docker.
func OnEachBackend(t *testing.T, test func(*World)) {
	t.Parallel()
	for _, backend := range []string{"native", "docker"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			test(NewWorld(t, backend))
		})
	}
}

// ParallelWorld is NewWorld for a test that runs beside others.
func ParallelWorld(t *testing.T, backend string) *World {
	t.Parallel()
	return NewWorld(t, backend)
}

// TearDown deletes every sandbox, stops the host, and checks its log for races and panics.
func (w *World) TearDown() {
	w.Project = "/"
	for _, which := range [][]string{{"--all"}, {"--all", "--removed"}} {
		for _, s := range w.List(which...) {
			w.OK("rm", "--force", s.ID)
		}
	}
	w.OK("host", "stop")
	if log, _ := os.ReadFile(w.State("host.log")); bytes.Contains(log, []byte("DATA RACE")) || bytes.Contains(log, []byte("panic")) {
		w.Errorf("the host's log:\n%s", log)
	}
}

// State is a path in berth's state directory.
func (w *World) State(name string) string { return filepath.Join(w.BerthHome, "state", name) }

// Worktrees is the directory below which new worktrees are made.
func (w *World) Worktrees() string { return filepath.Join(w.BerthHome, "worktrees") }

// File is a path in the project.
func (w *World) File(name string) string { return filepath.Join(w.Project, name) }

// AddEnv sets variables for the user's later commands.
func (w *World) AddEnv(entries ...string) { w.Env = w.Env.With(entries...) }

// Configure replaces the user's config.
func (w *World) Configure(text string) {
	rig.WriteFile(w, filepath.Join(w.BerthHome, "config.toml"), text)
}

// In is the same world seen from another directory.
func (w *World) In(dir string) *World {
	other := *w
	other.Project = dir
	return &other
}

// NewRepo makes a repository with one commit in the home, and returns its path.
func (w *World) NewRepo(name string) string {
	repo := w.In(filepath.Join(w.Home, name))
	rig.WriteFile(w, repo.File("README.md"), "# A project\n")
	rig.WriteFile(w, repo.File("src/main.go"), "package main\n")
	repo.Git("init", "-q")
	repo.Git("add", ".")
	repo.Git("commit", "-qm", "Begin")
	return repo.Project
}

// BecomeOrdinary gives the world to a user with no account and no rights.
func (w *World) BecomeOrdinary() {
	rig.NeedRoot(w)
	w.Must(w.Program("chown", "-R", "1234:1234", filepath.Dir(w.Home)))
	w.User = &syscall.Credential{Uid: rig.OrdinaryID, Gid: rig.OrdinaryID}
}

// Program makes a command of the user's. If the machine lacks the program, the test is skipped.
func (w *World) Program(name string, args ...string) *exec.Cmd {
	if !filepath.IsAbs(name) {
		name = rig.Tool(w, name)
	}
	cmd := exec.Command(name, args...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = w.Project, w.Env, &syscall.SysProcAttr{Credential: w.User}
	return cmd
}

// Command is Program for berth.
func (w *World) Command(args ...string) *exec.Cmd { return w.Program(w.Berth, args...) }

// Outcome is how a command ended.
type Outcome struct {
	Code           int
	Stdout, Stderr string
}

// Finish runs a command, which may fail.
func (w *World) Finish(cmd *exec.Cmd) Outcome {
	w.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		w.Fatal(err)
	}
	return Outcome{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// Must runs a command that must succeed, and returns its trimmed output.
func (w *World) Must(cmd *exec.Cmd) string {
	w.Helper()
	got := w.Finish(cmd)
	if got.Code != 0 {
		w.Fatalf("%q: %+v", cmd.Args, got)
	}
	return strings.TrimSpace(got.Stdout)
}

// Run is Finish for berth.
func (w *World) Run(args ...string) Outcome {
	w.Helper()
	return w.Finish(w.Command(args...))
}

// OK is Must for berth.
func (w *World) OK(args ...string) string {
	w.Helper()
	return w.Must(w.Command(args...))
}

// Git is Must for the host's git.
func (w *World) Git(args ...string) string {
	w.Helper()
	return w.Must(w.Program("git", args...))
}

// Sh runs a script in a sandbox.
func (w *World) Sh(sandbox, script string) string {
	w.Helper()
	return w.OK("exec", sandbox, "--", "sh", "-c", script)
}

// Fails checks that berth exits with code, and says just one line that has every one of words.
func (w *World) Fails(code int, args []string, words ...string) {
	w.Helper()
	got := w.Run(args...)
	lacks := slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(got.Stderr, word) })
	if got.Code != code || got.Stdout != "" || strings.Count(got.Stderr, "\n") != 1 || lacks {
		w.Errorf("berth %q: %+v\nwant status %d and one line with %q", args, got, code, words)
	}
}

// Argv splits a command line at spaces.
var Argv = strings.Fields

// Equal checks a value, and lets the test go on.
func Equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

// Decode parses JSON.
func Decode[T any](t testing.TB, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in %q", err, text)
	}
	return value
}

// Create creates a sandbox.
func (w *World) Create(name, checkout string, flags ...string) protocol.Sandbox {
	w.Helper()
	return Decode[protocol.Sandbox](w, w.OK(append([]string{"create", name, "--checkout", checkout, "--json"}, flags...)...))
}

// Commit writes a file on the host and commits it.
func (w *World) Commit(name, content string) string {
	w.Helper()
	rig.WriteFile(w, w.File(name), content)
	w.Git("add", "--", name)
	w.Git("commit", "-qm", "Write "+name)
	return w.Git("rev-parse", "HEAD")
}

// Read returns a file of the project.
func (w *World) Read(name string) string {
	w.Helper()
	return rig.ReadFile(w, w.File(name))
}

// Status is a sandbox's changes, as "kind path" in one line.
func (w *World) Status(sandbox string) string {
	w.Helper()
	var all []string
	for _, change := range Decode[protocol.ChangesResult](w, w.OK("status", sandbox, "--json")).Changes {
		all = append(all, string(change.Kind)+" "+change.Path)
	}
	return strings.Join(all, ", ")
}

// RepoState is all of a repository that a sandbox could leave a trace in.
func (w *World) RepoState() string {
	w.Helper()
	config := rig.ReadFile(w, w.Git("rev-parse", "--path-format=absolute", "--git-path", "config"))
	return w.Git("for-each-ref") + w.Git("worktree", "list", "--porcelain") + config
}

// Inspect describes a sandbox.
func (w *World) Inspect(name string) protocol.Sandbox {
	w.Helper()
	return Decode[protocol.Sandbox](w, w.OK("inspect", name, "--json"))
}

// List returns what `berth ls` lists.
func (w *World) List(flags ...string) []protocol.Sandbox {
	w.Helper()
	return Decode[protocol.ListResult](w, w.OK(append([]string{"ls", "--json"}, flags...)...)).Sandboxes
}

// Host describes the host, without starting one.
func (w *World) Host() protocol.HostInfo {
	w.Helper()
	return Decode[protocol.HostInfo](w, w.OK("host", "status", "--json"))
}

// HostPid is never zero, which to kill would mean the tests' own process group.
func (w *World) HostPid() int {
	w.Helper()
	info := w.Host()
	if !info.Running || info.Pid <= 0 {
		w.Fatal("there is no host")
	}
	return info.Pid
}

// KillHost ends the host as a crash would.
func (w *World) KillHost() {
	w.Helper()
	rig.Must(w, syscall.Kill(w.HostPid(), syscall.SIGKILL))
	rig.Eventually(w, "the host is dead", func() bool { return !w.Host().Running })
}

// Sleepers counts a sandbox's processes that sleep for a given number of seconds.
func (w *World) Sleepers(sandbox, seconds string) int {
	w.Helper()
	return strings.Count(w.Sh(sandbox, "cat /proc/[0-9]*/cmdline; true"), "sleep\x00"+seconds+"\x00")
}

// Engine returns the world's Docker engine, and starts it if need be.
func (w *World) Engine() *rig.Engine {
	if w.OwnEngine != nil {
		return w.OwnEngine
	}
	return rig.Docker(w)
}

// OnEngine counts the project's containers and volumes.
func (w *World) OnEngine() (containers, volumes int) {
	w.Helper()
	engine, ours := w.Engine(), filters.NewArgs(filters.Arg("label", "dev.berth.project="+w.Project))
	c, err := engine.ContainerList(w.Context(), container.ListOptions{All: true, Filters: ours})
	rig.Must(w, err)
	v, err := engine.VolumeList(w.Context(), volume.ListOptions{Filters: ours})
	rig.Must(w, err)
	return len(c), len(v.Volumes)
}

// RemoveVolumes deletes the volumes of a removed sandbox behind berth's back, as `docker volume prune --all` would.
func (w *World) RemoveVolumes(id string) {
	w.Helper()
	found, err := w.Engine().VolumeList(w.Context(), volume.ListOptions{Filters: filters.NewArgs(filters.Arg("name", id))})
	rig.Must(w, err)
	Equal(w, "it has volumes", len(found.Volumes) > 0, true)
	for _, v := range found.Volumes {
		rig.Must(w, w.Engine().VolumeRemove(w.Context(), v.Name, false))
	}
}

// UsesDocker reports whether the user's config names docker.
func (w *World) UsesDocker() bool {
	return strings.Contains(rig.ReadFile(w, filepath.Join(w.BerthHome, "config.toml")), "docker")
}

// WantNothingLeft checks that no sandbox has left a record, a directory, a container or a volume.
func (w *World) WantNothingLeft() {
	w.Helper()
	Equal(w, "sandboxes", len(w.List("--all"))+len(w.List("--all", "--removed")), 0)
	for _, dir := range []string{w.State("sandboxes"), w.State("native"), w.State("worktrees"), w.Worktrees()} {
		if entries, _ := os.ReadDir(dir); len(entries) > 0 {
			w.Errorf("%s still holds %v", dir, entries)
		}
	}
	// The last removal deletes a project's store, or has that done as soon as nothing else uses it.
	rig.Eventually(w, "no checkpoint is left", func() bool {
		stores, _ := os.ReadDir(w.State("checkpoints"))
		return len(stores) == 0
	})
	// A flag or the project's config can choose docker too, so the engine is asked whenever one runs.
	if w.OwnEngine != nil || rig.DockerRuns() {
		containers, volumes := w.OnEngine()
		Equal(w, "containers and volumes", containers+volumes, 0)
	}
}

// WantIn checks that text has each of parts.
func WantIn(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

// OneLine joins the words of text with single spaces.
func OneLine(text string) string { return strings.Join(strings.Fields(text), " ") }
