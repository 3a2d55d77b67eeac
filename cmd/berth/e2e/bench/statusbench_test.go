//go:build linux

package bench_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/berth/berth/cmd/berth/e2e"
)

// BenchmarkStatus has two hosts, so that they can take turns. Each sandbox has changed a file of its own, and one that all have.
func BenchmarkStatus(b *testing.B) {
	among := func(sandboxes int) (atRest, afterCommands func() time.Duration) {
		w := e2e.NewWorld(b, "native")
		w.CommitFiles(200)
		inEach := func(script string) {
			for i := range sandboxes {
				w.Sh(fmt.Sprint("box", i), script)
			}
		}
		for i := range sandboxes {
			w.Create(fmt.Sprint("box", i), "worktree")
		}
		inEach("echo more >> README.md; echo new > $(hostname)")
		atRest = func() time.Duration {
			return e2e.Timed(func() { e2e.WantIn(b, w.OK("status", "box0"), "overlap README.md") })
		}
		atRest()
		return atRest, func() time.Duration {
			inEach("echo more >> README.md")
			time.Sleep(time.Second)
			return atRest()
		}
	}
	fewAtRest, fewAfterCommands := among(5)
	manyAtRest, manyAfterCommands := among(50)
	for b.Loop() {
		t := inTurns(21, fewAtRest, manyAtRest)
		compared(b, "`berth status` of one sandbox among 50", ms(t[1]), "among 5", ms(t[0]), atMost(2))
		t = inTurns(7, fewAfterCommands, manyAfterCommands)
		compared(b, "The same, a second after an edit in each", ms(t[1]), "among 5", ms(t[0]), atMost(2))
	}
}
