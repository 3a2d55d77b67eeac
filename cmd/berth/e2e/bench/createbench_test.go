//go:build linux

package bench_test

import (
	"crypto/rand"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// creating times `berth create` and a first `berth exec`, as whole processes.
func creating(w *e2e.World, checkout string, flags ...string) func() time.Duration {
	return func() time.Duration {
		defer w.OK("rm", "--force", "box")
		return e2e.Timed(func() { w.OK("exec", w.Create("box", checkout, flags...).Name, "--", "true") })
	}
}

// peerImage is the tools image, with the lasting command and the home that the peers expect.
const peerImage = "berth-test/peer:1"

// sandcastleScript prints the milliseconds for a sandbox and a command. It leaves out the start of Node and the imports.
const sandcastleScript = `
const [, cwd, provider, imageName, branch, command, ...dirs] = process.argv;
const { createSandbox } = await import("@ai-hero/sandcastle");
const make = (await import("@ai-hero/sandcastle/sandboxes/" + provider))[provider];
const began = performance.now();
const mounts = dirs.map((dir) => ({ hostPath: dir, sandboxPath: dir }));
const hooks = command && { sandbox: { onSandboxReady: [{ command, timeoutMs: 300000 }] } };
const box = await createSandbox({ cwd, branch, hooks, sandbox: make({ imageName, mounts }) });
const { exitCode, stderr } = await box.exec(command ? "test -d node_modules/typescript" : "true");
const took = performance.now() - began;
await box.close();
console.log(stderr, took + "ms");
process.exit(exitCode);
`

// sandcastle times that peer. install is a command for its hook, and the directories to mount for that.
func sandcastle(w *e2e.World, provider string, install ...string) func() time.Duration {
	tools := rig.Installed(w, "node") + "/bin"
	return func() time.Duration {
		args := []string{"--input-type=module", "-e", sandcastleScript, w.Project, provider, peerImage, "peer-" + rand.Text()}
		cmd := w.Program(tools+"/node", append(args, install...)...)
		cmd.Dir, cmd.Env = rig.Installed(w, "peers"), w.Env.With("PATH="+tools+":/usr/bin:/bin:"+rig.Installed(w, "bubblewrap")+"/bin")
		said := strings.Fields(w.Must(cmd))
		took, err := time.ParseDuration(said[len(said)-1])
		rig.Must(w, err)
		return took
	}
}

func BenchmarkCreate(b *testing.B) {
	w := e2e.NewWorld(b, "docker")
	peers, node := rig.Installed(b, "peers"), rig.Installed(b, "node")+"/bin/node"
	w.Must(w.Program("sh", "-ec", `docker run --name peer --entrypoint mkdir "$1" -p /home/agent
		docker export peer | docker import -c 'CMD ["sh", "-c", "trap exit TERM; sleep infinity & wait"]' - "$2"; docker rm peer`, "sh",
		rig.ToolsImage, peerImage))
	w.CommitFiles(2000)
	w.Configure("backend = 'docker'\nimage = '" + peerImage + "'\n")
	e := w.Editor()
	overProtocol := func(checkout, backend string) func() time.Duration {
		return func() time.Duration {
			defer w.OK("rm", "--force", "box")
			return e2e.Timed(func() {
				e.Call("sandbox/create", e2e.Obj{"name": "box", "checkout": checkout, "backend": backend})
				e.ExecTrue("box")
			})
		}
	}
	plain := w.In(w.NewRepo("plain"))
	rig.WriteFile(b, plain.File(".devcontainer.json"), `{"image": "`+peerImage+`"}`)
	devcontainer := func() time.Duration {
		cli := peers + "/node_modules/.bin/devcontainer"
		var up struct{ ContainerID string }
		defer func() { w.Must(w.Program("docker", "rm", "-f", up.ContainerID)) }()
		return e2e.Timed(func() {
			up = e2e.Decode[struct{ ContainerID string }](b, w.Must(w.Program(node, cli, "up", "--workspace-folder", plain.Project)))
			w.Must(w.Program(node, cli, "exec", "--workspace-folder", plain.Project, "true"))
		})
	}
	for b.Loop() {
		beside := func(work, checkout, backend, peer string, theirs func() time.Duration, wanted, ofProcesses goal) {
			t := inTurns(15, theirs, overProtocol(checkout, backend), creating(w, checkout, "--backend", backend))
			compared(b, "Create and first exec, "+backend+", "+work, ms(t[1]), peer, ms(t[0]), wanted)
			compared(b, "The same as two `berth` processes", ms(t[2]), peer, ms(t[0]), ofProcesses)
		}
		run := running(w, "docker", "run", "--rm", peerImage, "true")
		beside("shared", "shared", "native", "`docker run --rm`", run, atMost(0.06), atMost(0.1))
		beside("shared", "shared", "docker", "`docker run --rm`", run, atMost(1), atMost(1))
		beside("worktree of 2,000 files", "worktree", "native", "sandcastle, bwrap", sandcastle(w, "bwrap"), atMost(0.5), atMost(0.5))
		beside("worktree of 2,000 files", "worktree", "docker", "sandcastle, docker", sandcastle(w, "docker"), atMost(0.5), atMost(0.5))
		t := inTurns(5, devcontainer, creating(w, "shared"))
		compared(b, "`berth create` and `exec`, docker, shared", ms(t[1]), "`devcontainer up` and `exec`", ms(t[0]), noGoal)
	}
}

func BenchmarkWorktree(b *testing.B) {
	for _, thousands := range []int{2, 20} {
		limit := map[int]float64{2: 1, 20: 1.25}[thousands]
		b.Run(fmt.Sprint(thousands, "k-files"), func(b *testing.B) {
			w, size := e2e.NewWorld(b, "native"), fmt.Sprintf(", %d,000 files", thousands)
			w.CommitFiles(1000 * thousands)
			e := w.Editor()
			e.Call("sandbox/create", e2e.Obj{"name": "warm"})
			for n := 0; b.Loop(); {
				t := inTurns(9, func() time.Duration {
					n++
					return e2e.Timed(func() { w.Git("worktree", "add", "-q", fmt.Sprint("../tree", n)) })
				}, func() time.Duration {
					// The host indexes a sandbox soon after a command, which must not fall into the next turn.
					defer time.Sleep(time.Second / 2)
					return e2e.Timed(func() {
						e.Call("sandbox/create", e2e.Obj{"name": fmt.Sprint("box", n)})
						e.ExecTrue(fmt.Sprint("box", n))
					})
				})
				compared(b, "Create and first exec, worktree"+size, ms(t[1]), "`git worktree add`", ms(t[0]), atMost(limit))

				const edit = "echo a >> README.md; git commit -qam A; for i in 1 2 3; do echo b >> dir0/file$i.txt; echo c > new$i; done"
				tree := w.In(w.Home + "/tree1")
				w.Must(tree.Program("sh", "-ec", edit))
				w.Sh("box1", edit)
				box := w.Inspect("box1")
				t = inTurns(31, running(tree, "git", "status"), func() time.Duration {
					return e2e.Timed(func() { e.ExecTrue("box1") })
				}, func() time.Duration {
					return e2e.Timed(func() { e2e.WantIn(b, e.Call("changes/list", e2e.Obj{"sandbox": "box1"}), "new3") })
				})
				compared(b, "`changes/list` less one exec"+size, ms(t[2]-t[1]), "`git status`", ms(t[0]), atMost(2))

				t = inTurns(31, running(tree, "git", "status"), func() time.Duration {
					return e2e.Timed(func() { e.ExecTrue("box1") })
				}, func() time.Duration {
					rig.WriteFile(b, box.HostPath+"/new3", time.Now().String())
					return e2e.Timed(func() { e.Call("changes/list", e2e.Obj{"sandbox": "box1"}) })
				})
				compared(b, "The same just after an edit"+size, ms(t[2]-t[1]), "`git status`", ms(t[0]), atMost(2))
			}
		})
	}
}
