//go:build linux

package e2e

import (
	"fmt"
	"strings"

	"github.com/berth/berth/rpc/protocol"
)

// Checkpoint takes one, and returns its id.
func (w *World) Checkpoint(sandbox string) string {
	w.Helper()
	return w.OK("checkpoint", sandbox)
}

// History lists a sandbox's checkpoints.
func (w *World) History(sandbox string) []protocol.Checkpoint {
	w.Helper()
	return Decode[protocol.Checkpoints](w, w.OK("history", sandbox, "--json")).Checkpoints
}

// Rewind rewinds a sandbox without asking.
func (w *World) Rewind(sandbox string, args ...string) protocol.RewindResult {
	w.Helper()
	return Decode[protocol.RewindResult](w, w.OK(append([]string{"rewind", sandbox, "--yes", "--json"}, args...)...))
}

// ExpireSoon has the next prune expire every removed sandbox. It needs a config with no table yet, or one that ends in ScriptedAgents.
func (w *World) ExpireSoon() { w.AddConfig("\n[prune]\nkeep_removed = '1ms'\nautomatic = false\n") }

// Expire removes a sandbox and expires it, after ExpireSoon. It returns what the removal said.
func (w *World) Expire(sandbox string) string {
	w.Helper()
	got := w.Run("rm", sandbox)
	Equal(w, "the status of rm, which said "+got.Stderr, got.Code, 0)
	pruned, kept := w.Prune()
	Equal(w, "what has expired, and what is kept", fmt.Sprint(strings.Contains(pruned, sandbox), kept), "true")
	return got.Stderr
}

// StoreSize is the room that all checkpoints take on the disk, in bytes.
func (w *World) StoreSize() (size int64) {
	w.Helper()
	// A collection may delete files meanwhile, which du reports and passes over.
	if _, err := fmt.Sscan(w.Finish(w.Program("du", "-s", "--block-size=1", w.State("checkpoints"))).Stdout, &size); err != nil {
		w.Fatal(err)
	}
	return size
}
