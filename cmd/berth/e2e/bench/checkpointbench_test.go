//go:build linux

package bench_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// installDependencies writes 10,000 files in node_modules.
const installDependencies = `for p in $(seq 500); do mkdir -p node_modules/p$p; for f in $(seq 20); do echo $p $f > node_modules/p$p/f$f.js; done; done`

func BenchmarkCheckpoints(b *testing.B) {
	w := e2e.NewWorld(b, "native")
	w.Commit(".gitignore", "node_modules\n")
	w.CommitFiles(20_000)
	w.Script(installDependencies)
	e := w.Editor()
	status := running(w, "git", "status")
	checkpoint := func(sandbox string) (id string, took time.Duration) {
		took = e2e.Timed(func() {
			id = e2e.Decode[protocol.Checkpoint](b, e.Call("checkpoint/create", e2e.Obj{"sandbox": sandbox})).ID
		})
		return id, took
	}
	edits := 0
	// editTen gives ten files, each in another directory, 1,000 new bytes that do not compress.
	editTen := func() {
		e.Exec("fix", fmt.Sprintf(`for i in $(seq %d %d); do head -c 1000 /dev/urandom > dir$((i %% 1000))/file$((i %% 1000 * 20 + i / 1000)).txt; done`,
			edits, edits+9))
		edits += 10
	}
	for b.Loop() {
		w.Create("fix", "worktree", "--setup", installDependencies)
		checkpoint("fix")
		t := inTurns(100, status, func() time.Duration {
			editTen()
			_, took := checkpoint("fix")
			return took
		})
		compared(b, "A checkpoint after ten edits, 20,000 files", ms(t[1]), "`git status`", ms(t[0]), atMost(3))
		compared(b, "The store after 100 of those", megabytes(float64(w.StoreSize())), "1.2 x the bytes that changed, and 5 MB",
			megabytes(1.2*float64(edits*1000)+5e6), atMost(1))

		t = inTurns(15, status, func() time.Duration {
			id, _ := checkpoint("fix")
			editTen()
			return e2e.Timed(func() {
				e2e.WantIn(b, e.Call("checkpoint/rewind", e2e.Obj{"sandbox": "fix", "checkpoint": id}), `"changed":10`)
			})
		})
		compared(b, "Rewinding those ten", ms(t[1]), "`git status`", ms(t[0]), atMost(5))
		w.OK("rm", "--force", "fix")

		// Each sandbox is new, and starts from a commit that no other has had, so nothing is known of it yet.
		t = inTurns(9, status, func() time.Duration {
			w.Git("commit", "-q", "--allow-empty", "-m", "Next")
			w.Create("run", "worktree")
			e.Exec("run", installDependencies)
			defer w.OK("rm", "--force", "run")
			_, before := checkpoint("run")
			e.Exec("run", "echo edit >> README.md")
			_, after := checkpoint("run")
			return before + after
		})
		compared(b, "The two checkpoints of a new sandbox's turn that changes one file", ms(t[1]), "150 ms or 2 x `git status`",
			ms(max(150*time.Millisecond, 2*t[0])), atMost(1))
	}
}

func BenchmarkRemoveAmongBranches(b *testing.B) {
	few, many := e2e.NewWorld(b, "native"), e2e.NewWorld(b, "native")
	many.AddBranches(5000)
	n := 0
	removing := func(w *e2e.World) func() time.Duration {
		w.Editor() // this keeps the host running
		return func() time.Duration {
			n++
			name := w.Create(fmt.Sprint("box", n), "worktree").Name
			w.Sh(name, e2e.Commits(name))
			return e2e.Timed(func() { w.OK("rm", name) })
		}
	}
	for b.Loop() {
		t := inTurns(9, removing(few), removing(many))
		compared(b, "`berth rm` of a sandbox with a commit, 5,000 branches on the host", ms(t[1]), "with none", ms(t[0]), atMost(3))
	}
}
