//go:build linux

package backends_test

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
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// front puts a proxy between berth and the real engine.
func front(w *e2e.World, intercept func(http.ResponseWriter, *http.Request) bool) {
	w.AddEnv("DOCKER_HOST=" + rig.Docker(w).Front(w, intercept))
	w.Cleanup(w.TearDown) // while the proxy is still there
}

// holdAt makes the first matching request wait. It then goes on to the engine unless its client has gone.
func holdAt(w *e2e.World, method, pathEnd string, armed *atomic.Bool) (reached <-chan struct{}, release func()) {
	arrived, released := make(chan struct{}), make(chan struct{})
	release = sync.OnceFunc(func() { close(released) })
	front(w, func(_ http.ResponseWriter, r *http.Request) bool {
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
	w := e2e.ParallelWorld(t, "docker")
	for name, host := range map[string]string{"mine": rig.Docker(t).Host, "dead": "unix://" + w.Home + "/dead.sock"} {
		rig.WriteFile(t, fmt.Sprintf("%s/.docker/contexts/meta/%x/meta.json", w.Home, sha256.Sum256([]byte(name))),
			fmt.Sprintf(`{"Name":%q,"Metadata":{},"Endpoints":{"docker":{"Host":%q,"SkipTLSVerify":false}}}`, name, host))
	}
	use := func(name string) { rig.WriteFile(t, w.Home+"/.docker/config.json", `{"currentContext":"`+name+`"}`) }
	w.AddEnv("DOCKER_HOST=")
	use("mine")
	w.Create("fix", "mountless")
	w.Sh("fix", "echo kept > file")

	use("dead")
	w.OK("host", "stop")
	w.OK("recreate", "fix")
	e2e.Equal(t, "the file", w.Sh("fix", "cat file"), "kept")
	w.Fails(1, e2e.Argv("create new --checkout mountless"), "dead.sock")
	w.AddEnv("DOCKER_CONTEXT=missing")
	w.Fails(1, e2e.Argv("create new --checkout mountless"), `context "missing"`)
}

func TestAnEngineThatCannotSeeTheWorkspace(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	for _, name := range []string{"empty", "absent"} {
		unseen := w.In(filepath.Join(rig.Docker(t).Unseen, name))
		rig.WriteFile(t, unseen.File("main.go"), "package main\n")
		unseen.Fails(1, e2e.Argv("create fix --checkout shared"), unseen.Project, "clone")
		unseen.WantNothingLeft()
	}
}

func TestALocalImageIsNeverPulled(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	var pulls atomic.Int32
	front(w, func(_ http.ResponseWriter, r *http.Request) bool {
		if strings.HasSuffix(r.URL.Path, "/images/create") || strings.Contains(r.URL.Path, "/distribution/") {
			pulls.Add(1)
		}
		return false
	})
	w.Create("fix", "shared", "--network", "none")
	for _, verb := range []string{"stop", "start", "recreate", "rm", "restore"} {
		w.OK(verb, "fix")
	}
	e2e.Equal(t, "as root", w.OK("exec", "fix", "--root", "--", "id", "-u"), "0")
	e2e.Equal(t, "pulls", pulls.Load(), 0)
}

func TestAMissingImage(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	const missing = "127.0.0.1:1/missing:1" // on the engine's own loopback
	w.Fails(1, e2e.Argv("create --checkout shared --image "+missing), missing, "could not be pulled")
	w.Fails(2, e2e.Argv("create --checkout shared --image UPPER"), "not an image name")
	w.WantNothingLeft()

	w.Create("fix", "mountless")
	w.OK("exec", "fix", "--detach", "--", "sleep", "1000")
	w.Configure("backend = 'docker'\nimage = '" + missing + "'")
	w.Fails(1, e2e.Argv("recreate fix"), missing)
	e2e.Equal(t, "the old sandbox's processes", w.Sleepers("fix", "1000"), 1)
}

func TestARefusedRemovalIsAnErrorAndTheRecordStays(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	var refuse atomic.Bool
	front(w, func(out http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodDelete || !refuse.Load() {
			return false
		}
		out.Header().Set("Content-Type", "application/json")
		out.WriteHeader(http.StatusInternalServerError)
		fmt.Fprint(out, `{"message":"device or resource busy"}`)
		return true
	})
	w.Create("fix", "mountless")
	w.Sh("fix", "echo kept > file")
	refuse.Store(true)
	w.Fails(1, e2e.Argv("rm fix"), "device or resource busy")
	w.Fails(1, e2e.Argv("rm --force fix"), "device or resource busy")
	refuse.Store(false)
	w.OK("host", "stop")
	e2e.Equal(t, "listed", len(w.List()), 1)
	e2e.Equal(t, "the file", w.Sh("fix", "cat file"), "kept")
}

func TestASlowCreateBlocksNothingAndCanBeCancelled(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	var armed atomic.Bool
	reached, release := holdAt(w, http.MethodPost, "/containers/create", &armed)
	e := w.Editor()
	w.Create("quick", "mountless")
	armed.Store(true)
	slow := e.Request("sandbox/create", e2e.Obj{"name": "slow", "checkout": "mountless"})
	<-reached

	e2e.Equal(t, "the slow one", e2e.Decode[protocol.ListResult](t, e.Call("sandbox/list", nil)).Sandboxes[1].State, protocol.StateCreating)
	e2e.Equal(t, "exec on the same connection", e.Exec("quick", "echo hi").Stdout, "hi\n")
	w.OK("rm", "--force", "quick")

	e.Notify("$/cancelRequest", e2e.Obj{"id": slow})
	e.Call("sandbox/list", nil)
	release()
	e.WantError(slow, -32800, protocol.KindCancelled)
	w.WantNothingLeft()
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
			w := e2e.ParallelWorld(t, "docker")
			var armed atomic.Bool
			reached, _ := holdAt(w, c.method, c.path, &armed)
			w.Create("fix", "worktree")
			w.Sh("fix", "echo kept > file")
			before := w.RepoState()
			if c.verb == "restore fix" {
				w.OK("rm", "fix")
			}
			armed.Store(true)
			cmd := w.Command(e2e.Argv(c.verb)...)
			rig.Must(t, cmd.Start())
			<-reached
			w.KillHost()
			e2e.Equal(t, "the client reports a failure", cmd.Wait() != nil, true)

			rig.Eventually(t, "the new host lists the truth", func() bool { return len(w.List()) <= 1 && w.Inspect("fix").State == c.want })
			if c.want == protocol.StateRemoved {
				w.OK("restore", "fix")
			}
			e2e.Equal(t, "the file", w.Sh("fix", "cat file"), "kept")
			containers, volumes := w.OnEngine()
			e2e.Equal(t, "containers and volumes", [2]int{containers, volumes}, [2]int{1, 1})
			e2e.Equal(t, "the repository", withoutPins(w.RepoState()), withoutPins(before))
		})
	}
}

func TestAContainerKilledOrDeletedOutsideBerth(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	name := "berth-" + w.Create("fix", "mountless", "--env", "TOKEN=dummy-secret").ID + "-1"
	w.Sh("fix", "echo kept > file")
	engine, e := rig.Docker(t), w.Editor()
	_, described, err := engine.ContainerInspectWithRaw(t.Context(), name, false)
	rig.Must(t, err)
	e2e.Equal(t, "the engine knows the secret", strings.Contains(string(described), "dummy-secret"), false)

	rig.Must(t, engine.ContainerKill(t.Context(), name, "KILL"))
	e.AwaitState("fix", protocol.StateStopped)
	w.OK("start", "fix")
	rig.Must(t, engine.ContainerRemove(t.Context(), name, container.RemoveOptions{Force: true}))
	w.Fails(125, e2e.Argv("exec fix -- true"), "deleted outside berth", "berth recreate")
	e.AwaitState("fix", protocol.StateBroken)
	w.OK("recreate", "fix")
	e2e.Equal(t, "the file", w.Sh("fix", "cat file"), "kept")
}

func TestADynamicBerthSaysHowToBuildItStatic(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	w.Berth = rig.DynamicBerth(t)
	w.Fails(1, e2e.Argv("create --checkout shared --image "+rig.BusyboxImage), "dynamically linked", "CGO_ENABLED=0")
	w.WantNothingLeft()
	w.Create("fix", "shared", "--backend", "native")
	e2e.Equal(t, "on native, where its libraries are", w.Sh("fix", "echo works"), "works")
}

func withoutPins(state string) string {
	return regexp.MustCompile(`(?m)^.*refs/berth/keep/.*\n`).ReplaceAllString(state, "")
}
