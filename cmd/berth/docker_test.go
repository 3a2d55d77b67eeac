//go:build linux

package main

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/docker/docker/api/types/container"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// front puts a proxy between berth and the real engine.
func (w *world) front(intercept func(http.ResponseWriter, *http.Request) bool) {
	w.setenv("DOCKER_HOST=" + rig.Docker(w).Front(w, intercept))
	w.Cleanup(w.tearDown) // while the proxy is still there
}

// holdAt makes the first matching request wait. It then goes on to the engine unless its client has gone.
func (w *world) holdAt(method, pathEnd string, armed *atomic.Bool) (reached <-chan struct{}, release func()) {
	arrived, released := make(chan struct{}), make(chan struct{})
	release = sync.OnceFunc(func() { close(released) })
	w.front(func(_ http.ResponseWriter, r *http.Request) bool {
		if r.Method == method && strings.HasSuffix(r.URL.Path, pathEnd) && armed.CompareAndSwap(true, false) {
			close(arrived)
			<-released
		}
		return false
	})
	w.Cleanup(release)
	return arrived, release
}

func TestTheCurrentContextPicksTheEngineAndTheSandboxStaysWithIt(t *testing.T) {
	w := parallelWorld(t, "docker")
	for name, host := range map[string]string{"mine": rig.Docker(t).Host, "dead": "unix://" + w.home + "/dead.sock"} {
		rig.WriteFile(t, fmt.Sprintf("%s/.docker/contexts/meta/%x/meta.json", w.home, sha256.Sum256([]byte(name))),
			fmt.Sprintf(`{"Name":%q,"Metadata":{},"Endpoints":{"docker":{"Host":%q,"SkipTLSVerify":false}}}`, name, host))
	}
	use := func(name string) { rig.WriteFile(t, w.home+"/.docker/config.json", `{"currentContext":"`+name+`"}`) }
	w.setenv("DOCKER_HOST=")
	use("mine")
	w.create("fix", "mountless")
	w.sh("fix", "echo kept > file")

	use("dead")
	w.ok("host", "stop")
	w.ok("recreate", "fix")
	equal(t, "the file", w.sh("fix", "cat file"), "kept")
	w.fails(1, argv("create new --checkout mountless"), "dead.sock")
	w.setenv("DOCKER_CONTEXT=missing")
	w.fails(1, argv("create new --checkout mountless"), `context "missing"`)
}

func TestAnEngineThatCannotSeeTheWorkspace(t *testing.T) {
	w := parallelWorld(t, "docker")
	for _, name := range []string{"empty", "absent"} {
		unseen := w.in(filepath.Join(rig.Docker(t).Unseen, name))
		rig.WriteFile(t, unseen.file("main.go"), "package main\n")
		unseen.fails(1, argv("create fix --checkout shared"), unseen.project, "clone")
		unseen.wantNothingLeft()
	}
}

func TestALocalImageIsNeverPulled(t *testing.T) {
	w := parallelWorld(t, "docker")
	var pulls atomic.Int32
	w.front(func(_ http.ResponseWriter, r *http.Request) bool {
		if strings.HasSuffix(r.URL.Path, "/images/create") || strings.Contains(r.URL.Path, "/distribution/") {
			pulls.Add(1)
		}
		return false
	})
	w.create("fix", "shared", "--network", "none")
	for _, verb := range []string{"stop", "start", "recreate", "rm", "restore"} {
		w.ok(verb, "fix")
	}
	equal(t, "as root", w.ok("exec", "fix", "--root", "--", "id", "-u"), "0")
	equal(t, "pulls", pulls.Load(), 0)
}

func TestAMissingImage(t *testing.T) {
	w := parallelWorld(t, "docker")
	const missing = "127.0.0.1:1/missing:1" // on the engine's own loopback
	w.fails(1, argv("create --checkout shared --image "+missing), missing, "could not be pulled")
	w.fails(2, argv("create --checkout shared --image UPPER"), "not an image name")
	w.wantNothingLeft()

	w.create("fix", "mountless")
	w.ok("exec", "fix", "--detach", "--", "sleep", "1000")
	w.configure("backend = 'docker'\nimage = '" + missing + "'")
	w.fails(1, argv("recreate fix"), missing)
	equal(t, "the old sandbox's processes", w.sleepers("fix", "1000"), 1)
}

func TestARefusedRemovalIsAnErrorAndTheRecordStays(t *testing.T) {
	w := parallelWorld(t, "docker")
	var refuse atomic.Bool
	w.front(func(out http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodDelete || !refuse.Load() {
			return false
		}
		out.Header().Set("Content-Type", "application/json")
		out.WriteHeader(http.StatusInternalServerError)
		fmt.Fprint(out, `{"message":"device or resource busy"}`)
		return true
	})
	w.create("fix", "mountless")
	w.sh("fix", "echo kept > file")
	refuse.Store(true)
	w.fails(1, argv("rm fix"), "device or resource busy")
	w.fails(1, argv("rm --force fix"), "device or resource busy")
	refuse.Store(false)
	w.ok("host", "stop")
	equal(t, "listed", len(w.list()), 1)
	equal(t, "the file", w.sh("fix", "cat file"), "kept")
}

func TestASlowCreateBlocksNothingAndCanBeCancelled(t *testing.T) {
	w := parallelWorld(t, "docker")
	var armed atomic.Bool
	reached, release := w.holdAt(http.MethodPost, "/containers/create", &armed)
	e := w.editor()
	w.create("quick", "mountless")
	armed.Store(true)
	slow := e.request("sandbox/create", obj{"name": "slow", "checkout": "mountless"})
	<-reached

	equal(t, "the slow one", decode[protocol.ListResult](t, e.call("sandbox/list", nil)).Sandboxes[1].State, protocol.StateCreating)
	equal(t, "exec on the same connection", e.exec("quick", "echo hi").Stdout, "hi\n")
	w.ok("rm", "--force", "quick")

	e.notify("$/cancelRequest", obj{"id": slow})
	e.call("sandbox/list", nil)
	release()
	e.wantError(slow, -32800, protocol.KindCancelled)
	w.wantNothingLeft()
}

func TestTheNextHostFinishesOrUndoesWhatAKilledOneBegan(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		verb, method, path string
		want               protocol.State
	}{
		{"create new --checkout mountless", "POST", "/start", protocol.StateRunning},
		{"create new --checkout worktree", "POST", "/exec", protocol.StateRunning},
		{"recreate fix", "POST", "/stop", protocol.StateRunning},
		{"recreate fix", "POST", "/exec", protocol.StateStopped},
		{"recreate fix", "DELETE", "", protocol.StateRunning},
		{"rm fix", "DELETE", "", protocol.StateRemoved},
		{"restore fix", "POST", "/start", protocol.StateRemoved},
	} {
		t.Run(c.verb+" at "+c.method+c.path, func(t *testing.T) {
			w := parallelWorld(t, "docker")
			var armed atomic.Bool
			reached, _ := w.holdAt(c.method, c.path, &armed)
			w.create("fix", "worktree")
			w.sh("fix", "echo kept > file")
			before := w.repoState()
			if c.verb == "restore fix" {
				w.ok("rm", "fix")
			}
			armed.Store(true)
			cmd := w.command(argv(c.verb)...)
			rig.Must(t, cmd.Start())
			<-reached
			w.killHost()
			equal(t, "the client reports a failure", cmd.Wait() != nil, true)

			rig.Eventually(t, "the new host lists the truth", func() bool { return len(w.list()) <= 1 && w.inspect("fix").State == c.want })
			if c.want == protocol.StateRemoved {
				w.ok("restore", "fix")
			}
			equal(t, "the file", w.sh("fix", "cat file"), "kept")
			containers, volumes := w.onEngine()
			equal(t, "containers and volumes", [2]int{containers, volumes}, [2]int{1, 1})
			equal(t, "the repository", withoutPins(w.repoState()), withoutPins(before))
		})
	}
}

func TestAContainerKilledOrDeletedOutsideBerth(t *testing.T) {
	w := parallelWorld(t, "docker")
	name := "berth-" + w.create("fix", "mountless", "--env", "TOKEN=dummy-secret").ID + "-1"
	w.sh("fix", "echo kept > file")
	engine, e := rig.Docker(t), w.editor()
	_, described, err := engine.ContainerInspectWithRaw(t.Context(), name, false)
	rig.Must(t, err)
	equal(t, "the engine knows the secret", strings.Contains(string(described), "dummy-secret"), false)

	rig.Must(t, engine.ContainerKill(t.Context(), name, "KILL"))
	e.awaitState("fix", protocol.StateStopped)
	w.ok("start", "fix")
	rig.Must(t, engine.ContainerRemove(t.Context(), name, container.RemoveOptions{Force: true}))
	w.fails(125, argv("exec fix -- true"), "deleted outside berth", "berth recreate")
	e.awaitState("fix", protocol.StateBroken)
	w.ok("recreate", "fix")
	equal(t, "the file", w.sh("fix", "cat file"), "kept")
}

func TestADynamicBerthSaysHowToBuildItStatic(t *testing.T) {
	w := parallelWorld(t, "docker")
	w.berth = rig.DynamicBerth(t)
	w.fails(1, argv("create --checkout shared --image "+rig.BusyboxImage), "dynamically linked", "CGO_ENABLED=0")
	w.wantNothingLeft()
	w.create("fix", "shared", "--backend", "native")
	equal(t, "on native, where its libraries are", w.sh("fix", "echo works"), "works")
}

func withoutPins(state string) string {
	return regexp.MustCompile(`(?m)^.*refs/berth/keep/.*\n`).ReplaceAllString(state, "")
}
