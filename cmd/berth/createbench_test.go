//go:build linux

package main

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
)

func (w *world) commitFiles(files int) {
	for i := range files {
		rig.WriteFile(w, w.file(fmt.Sprintf("dir%d/file%d.txt", i/20, i)), strings.Repeat(fmt.Sprintln("line", i), 100))
	}
	w.must(w.program("sh", "-ec", "git add .; git -c gc.auto=0 commit -qm Files; git gc -q"))
}

// creating times `berth create` and a first `berth exec`, as whole processes.
func (w *world) creating(checkout string, flags ...string) func() time.Duration {
	return func() time.Duration {
		defer w.ok("rm", "--force", "box")
		return timed(func() { w.ok("exec", w.create("box", checkout, flags...).Name, "--", "true") })
	}
}

// peerImage is the tools image, with the lasting command and the home that the peers expect.
const peerImage = "berth-test/peer:1"

// sandcastleScript prints the milliseconds for a sandbox and a command. It leaves out the start of Node and the imports.
const sandcastleScript = `
const [, cwd, provider, imageName, branch] = process.argv;
const { createSandbox } = await import("@ai-hero/sandcastle");
const make = (await import("@ai-hero/sandcastle/sandboxes/" + provider))[provider];
const began = performance.now();
const box = await createSandbox({ cwd, branch, sandbox: make({ imageName }) });
const { exitCode, stderr } = await box.exec("true");
const took = performance.now() - began;
await box.close();
console.log(stderr, took + "ms");
process.exit(exitCode);
`

func BenchmarkCreate(b *testing.B) {
	w := newWorld(b, "docker")
	peers, node := rig.Installed(b, "peers"), rig.Installed(b, "node")+"/bin/node"
	w.must(w.program("sh", "-ec", `docker run --name peer --entrypoint mkdir "$1" -p /home/agent
		docker export peer | docker import -c 'CMD ["sh", "-c", "trap exit TERM; sleep infinity & wait"]' - "$2"; docker rm peer`, "sh", rig.ToolsImage, peerImage))
	w.commitFiles(2000)
	w.configure("backend = 'docker'\nimage = '" + peerImage + "'\n")
	e, n := w.editor(), 0
	overProtocol := func(checkout, backend string) func() time.Duration {
		return func() time.Duration {
			defer w.ok("rm", "--force", "box")
			return timed(func() {
				e.call("sandbox/create", obj{"name": "box", "checkout": checkout, "backend": backend})
				e.execTrue("box")
			})
		}
	}
	sandcastle := func(provider string) func() time.Duration {
		return func() time.Duration {
			n++
			cmd := w.program(node, "--input-type=module", "-e", sandcastleScript, w.project, provider, peerImage, fmt.Sprint("peer", n))
			cmd.Dir, cmd.Env = peers, w.env.With("PATH=/usr/bin:/bin:"+rig.Installed(b, "bubblewrap")+"/bin")
			said := strings.Fields(w.must(cmd))
			took, err := time.ParseDuration(said[len(said)-1])
			rig.Must(b, err)
			return took
		}
	}
	plain := w.in(w.newRepo("plain"))
	rig.WriteFile(b, plain.file(".devcontainer.json"), `{"image": "`+peerImage+`"}`)
	devcontainer := func() time.Duration {
		cli := peers + "/node_modules/.bin/devcontainer"
		var up struct{ ContainerID string }
		defer func() { w.must(w.program("docker", "rm", "-f", up.ContainerID)) }()
		return timed(func() {
			up = decode[struct{ ContainerID string }](b, w.must(w.program(node, cli, "up", "--workspace-folder", plain.project)))
			w.must(w.program(node, cli, "exec", "--workspace-folder", plain.project, "true"))
		})
	}
	for b.Loop() {
		beside := func(work, checkout, backend, peer string, theirs func() time.Duration, wanted goal) {
			t := inTurns(15, theirs, overProtocol(checkout, backend), w.creating(checkout, "--backend", backend))
			compared(b, "Create and first exec, "+backend+", "+work, ms(t[1]), peer, ms(t[0]), wanted)
			compared(b, "The same as two `berth` processes", ms(t[2]), peer, ms(t[0]), wanted)
		}
		run := w.running("docker", "run", "--rm", peerImage, "true")
		beside("shared", "shared", "native", "`docker run --rm`", run, atMost(0.15))
		beside("shared", "shared", "docker", "`docker run --rm`", run, atMost(1))
		beside("worktree of 2,000 files", "worktree", "native", "sandcastle, bwrap", sandcastle("bwrap"), atMost(0.5))
		beside("worktree of 2,000 files", "worktree", "docker", "sandcastle, docker", sandcastle("docker"), atMost(0.5))
		t := inTurns(5, devcontainer, w.creating("shared"))
		compared(b, "`berth create` and `exec`, docker, shared", ms(t[1]), "`devcontainer up` and `exec`", ms(t[0]), noGoal)
	}
}

func BenchmarkWorktree(b *testing.B) {
	for _, thousands := range []int{2, 20} {
		b.Run(fmt.Sprint(thousands, "k-files"), func(b *testing.B) {
			w, size := newWorld(b, "native"), fmt.Sprintf(", %d,000 files", thousands)
			w.commitFiles(1000 * thousands)
			e := w.editor()
			e.call("sandbox/create", obj{"name": "warm"})
			for n := 0; b.Loop(); {
				t := inTurns(9, func() time.Duration {
					n++
					return timed(func() { w.git("worktree", "add", "-q", fmt.Sprint("../tree", n)) })
				}, func() time.Duration {
					return timed(func() { e.call("sandbox/create", obj{"name": fmt.Sprint("box", n)}) })
				})
				compared(b, "`sandbox/create`, worktree"+size, ms(t[1]), "`git worktree add`", ms(t[0]), atMost(1.25))

				const edit = "echo a >> README.md; git commit -qam A; for i in 1 2 3; do echo b >> dir0/file$i.txt; echo c > new$i; done"
				tree := w.in(w.home + "/tree1")
				w.must(tree.program("sh", "-ec", edit))
				w.sh("box1", edit)
				t = inTurns(31, tree.running("git", "status"), func() time.Duration {
					return timed(func() { e.execTrue("box1") })
				}, func() time.Duration {
					return timed(func() { wantIn(b, e.call("changes/list", obj{"sandbox": "box1"}), "new3") })
				})
				compared(b, "`changes/list` less one exec"+size, ms(t[2]-t[1]), "`git status`", ms(t[0]), atMost(2))
			}
		})
	}
}
