//go:build linux

package main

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

func TestMain(m *testing.M) { rig.Main(m) }

// world is one user's machine: a home, a berth with its state, and a git repository.
type world struct {
	testing.TB
	berth, home, berthHome, project string
	env                             protocol.Env
	user                            *syscall.Credential
	// ownEngine is set where the world does not use the package's.
	ownEngine *rig.Engine
}

func newWorld(t testing.TB, backend string) *world {
	t.Helper()
	return newWorldIn(t, rig.TempDir(t), backend)
}

func newWorldIn(t testing.TB, root, backend string) *world {
	t.Helper()
	w := &world{TB: t, berth: rig.Berth(t), home: filepath.Join(root, "home")}
	w.berthHome = filepath.Join(root, "berth's 100% \"own\" home, with a name that is far too long for the address of a socket")
	w.env = protocol.Env{
		"HOME=" + w.home, "BERTH_HOME=" + w.berthHome, "PATH=/usr/bin:/bin", "GORACE=atexit_sleep_ms=0", "GIT_CONFIG_NOSYSTEM=1",
		"DOCKER_HOST=unix://" + filepath.Join(root, "no-engine.sock"),
	}
	rig.WriteFile(t, filepath.Join(w.home, ".gitconfig"), "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n")
	w.configure("")
	if backend == "docker" {
		w.setenv("DOCKER_HOST=" + rig.Docker(t).Host)
		w.configure("backend = 'docker'\nimage = '" + rig.ToolsImage + "'\n")
	}
	w.project = w.newRepo("my project")
	t.Cleanup(w.tearDown)
	return w
}

func onEachBackend(t *testing.T, test func(*world)) {
	t.Parallel()
	for _, backend := range []string{"native", "docker"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			test(newWorld(t, backend))
		})
	}
}

func parallelWorld(t *testing.T, backend string) *world {
	t.Parallel()
	return newWorld(t, backend)
}

func (w *world) tearDown() {
	w.project = "/"
	for _, which := range [][]string{{"--all"}, {"--all", "--removed"}} {
		for _, s := range w.list(which...) {
			w.ok("rm", "--force", s.ID)
		}
	}
	w.ok("host", "stop")
	if log, _ := os.ReadFile(w.state("host.log")); bytes.Contains(log, []byte("DATA RACE")) || bytes.Contains(log, []byte("panic")) {
		w.Errorf("the host's log:\n%s", log)
	}
}

func (w *world) state(name string) string { return filepath.Join(w.berthHome, "state", name) }
func (w *world) file(name string) string  { return filepath.Join(w.project, name) }
func (w *world) setenv(entries ...string) { w.env = w.env.With(entries...) }

func (w *world) configure(text string) {
	rig.WriteFile(w, filepath.Join(w.berthHome, "config.toml"), text)
}

// in is the same world seen from another directory.
func (w *world) in(dir string) *world {
	other := *w
	other.project = dir
	return &other
}

func (w *world) newRepo(name string) string {
	repo := w.in(filepath.Join(w.home, name))
	rig.WriteFile(w, repo.file("README.md"), "# A project\n")
	rig.WriteFile(w, repo.file("src/main.go"), "package main\n")
	repo.git("init", "-q")
	repo.git("add", ".")
	repo.git("commit", "-qm", "Begin")
	return repo.project
}

// becomeOrdinary gives the world to a user with no account and no rights.
func (w *world) becomeOrdinary() {
	rig.NeedRoot(w)
	w.must(w.program("chown", "-R", "1234:1234", filepath.Dir(w.home)))
	w.user = &syscall.Credential{Uid: rig.OrdinaryID, Gid: rig.OrdinaryID}
}

func (w *world) program(name string, args ...string) *exec.Cmd {
	if !filepath.IsAbs(name) {
		name = rig.Tool(w, name)
	}
	cmd := exec.Command(name, args...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = w.project, w.env, &syscall.SysProcAttr{Credential: w.user}
	return cmd
}

func (w *world) command(args ...string) *exec.Cmd { return w.program(w.berth, args...) }

type outcome struct {
	code           int
	stdout, stderr string
}

func (w *world) finish(cmd *exec.Cmd) outcome {
	w.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		w.Fatal(err)
	}
	return outcome{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func (w *world) must(cmd *exec.Cmd) string {
	w.Helper()
	got := w.finish(cmd)
	if got.code != 0 {
		w.Fatalf("%q: %+v", cmd.Args, got)
	}
	return strings.TrimSpace(got.stdout)
}

func (w *world) run(args ...string) outcome {
	w.Helper()
	return w.finish(w.command(args...))
}

func (w *world) ok(args ...string) string {
	w.Helper()
	return w.must(w.command(args...))
}

func (w *world) git(args ...string) string {
	w.Helper()
	return w.must(w.program("git", args...))
}

// sh runs a script in a sandbox.
func (w *world) sh(sandbox, script string) string {
	w.Helper()
	return w.ok("exec", sandbox, "--", "sh", "-c", script)
}

// fails checks that berth exits with code, and says just one line that has every one of words.
func (w *world) fails(code int, args []string, words ...string) {
	w.Helper()
	got := w.run(args...)
	lacks := slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(got.stderr, word) })
	if got.code != code || got.stdout != "" || strings.Count(got.stderr, "\n") != 1 || lacks {
		w.Errorf("berth %q: %+v\nwant status %d and one line with %q", args, got, code, words)
	}
}

var argv = strings.Fields

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

func decode[T any](t testing.TB, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in %q", err, text)
	}
	return value
}

func (w *world) create(name, checkout string, flags ...string) protocol.Sandbox {
	w.Helper()
	return decode[protocol.Sandbox](w, w.ok(append([]string{"create", name, "--checkout", checkout, "--json"}, flags...)...))
}

// commit writes a file on the host and commits it.
func (w *world) commit(name, content string) string {
	w.Helper()
	rig.WriteFile(w, w.file(name), content)
	w.git("add", "--", name)
	w.git("commit", "-qm", "Write "+name)
	return w.git("rev-parse", "HEAD")
}

func (w *world) read(name string) string {
	w.Helper()
	return rig.ReadFile(w, w.file(name))
}

// status is a sandbox's changes, as "kind path" in one line.
func (w *world) status(sandbox string) string {
	w.Helper()
	var all []string
	for _, change := range decode[protocol.ChangesResult](w, w.ok("status", sandbox, "--json")).Changes {
		all = append(all, string(change.Kind)+" "+change.Path)
	}
	return strings.Join(all, ", ")
}

// repoState is all of a repository that a sandbox could leave a trace in.
func (w *world) repoState() string {
	w.Helper()
	config := rig.ReadFile(w, w.git("rev-parse", "--path-format=absolute", "--git-path", "config"))
	return w.git("for-each-ref") + w.git("worktree", "list", "--porcelain") + config
}

func (w *world) inspect(name string) protocol.Sandbox {
	w.Helper()
	return decode[protocol.Sandbox](w, w.ok("inspect", name, "--json"))
}

func (w *world) list(flags ...string) []protocol.Sandbox {
	w.Helper()
	return decode[protocol.ListResult](w, w.ok(append([]string{"ls", "--json"}, flags...)...)).Sandboxes
}

func (w *world) host() protocol.HostInfo {
	w.Helper()
	return decode[protocol.HostInfo](w, w.ok("host", "status", "--json"))
}

// hostPid is never zero, which to kill would mean the tests' own process group.
func (w *world) hostPid() int {
	w.Helper()
	info := w.host()
	if !info.Running || info.Pid <= 0 {
		w.Fatal("there is no host")
	}
	return info.Pid
}

func (w *world) killHost() {
	w.Helper()
	rig.Must(w, syscall.Kill(w.hostPid(), syscall.SIGKILL))
	rig.Eventually(w, "the host is dead", func() bool { return !w.host().Running })
}

// sleepers counts a sandbox's processes that sleep for a given number of seconds.
func (w *world) sleepers(sandbox, seconds string) int {
	w.Helper()
	return strings.Count(w.sh(sandbox, "cat /proc/[0-9]*/cmdline; true"), "sleep\x00"+seconds+"\x00")
}

func (w *world) engine() *rig.Engine {
	if w.ownEngine != nil {
		return w.ownEngine
	}
	return rig.Docker(w)
}

// onEngine counts the project's containers and volumes.
func (w *world) onEngine() (containers, volumes int) {
	w.Helper()
	engine, ours := w.engine(), filters.NewArgs(filters.Arg("label", "dev.berth.project="+w.project))
	c, err := engine.ContainerList(w.Context(), container.ListOptions{All: true, Filters: ours})
	rig.Must(w, err)
	v, err := engine.VolumeList(w.Context(), volume.ListOptions{Filters: ours})
	rig.Must(w, err)
	return len(c), len(v.Volumes)
}

func (w *world) usesDocker() bool {
	return strings.Contains(rig.ReadFile(w, filepath.Join(w.berthHome, "config.toml")), "docker")
}

func (w *world) wantNothingLeft() {
	w.Helper()
	equal(w, "sandboxes", len(w.list("--all"))+len(w.list("--all", "--removed")), 0)
	for _, dir := range []string{"sandboxes", "native", "worktrees"} {
		if entries, _ := os.ReadDir(w.state(dir)); len(entries) > 0 {
			w.Errorf("%s still holds %v", dir, entries)
		}
	}
	if w.usesDocker() {
		containers, volumes := w.onEngine()
		equal(w, "containers and volumes", containers+volumes, 0)
	}
}

func wantIn(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}
