//go:build linux

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// CommitFiles commits that many files, for a repository of some size.
func (w *World) CommitFiles(files int) {
	for i := range files {
		rig.WriteFile(w, w.File(fmt.Sprintf("dir%d/file%d.txt", i/20, i)), strings.Repeat(fmt.Sprintln("line", i), 100))
	}
	w.Must(w.Program("sh", "-ec", "git add .; git -c gc.auto=0 commit -qm Files; git gc -q"))
}

// Script runs a script on the host, in the project.
func (w *World) Script(text string) string {
	w.Helper()
	return w.Must(w.Program("sh", "-ec", text))
}

// Prune returns the names of what went and of what is kept.
func (w *World) Prune(flags ...string) (pruned, kept string) {
	w.Helper()
	result := Decode[protocol.PruneResult](w, w.OK(append([]string{"prune", "--json"}, flags...)...))
	names := func(all []protocol.Pruned) string {
		var names []string
		for _, p := range all {
			names = append(names, p.Name)
		}
		slices.Sort(names)
		return strings.Join(names, " ")
	}
	return names(result.Pruned), names(result.Kept)
}

// WantPruned checks what Prune returns.
func (w *World) WantPruned(flags, pruned, kept string) {
	w.Helper()
	gotPruned, gotKept := w.Prune(Argv(flags)...)
	Equal(w, "pruned by "+flags, gotPruned, pruned)
	Equal(w, "kept by "+flags, gotKept, kept)
}

// Timed returns how long work takes.
func Timed(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

// ConfigureProject writes the project's config, and does not trust it.
func (w *World) ConfigureProject(text string) { rig.WriteFile(w, w.File(".berth/config.toml"), text) }

// TrustProject writes the project's config and trusts it.
func (w *World) TrustProject(text string) {
	w.Helper()
	w.ConfigureProject(text)
	w.OK("trust", "--yes")
}
