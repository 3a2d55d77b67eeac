//go:build linux

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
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

// AddBranches gives the project that many branches, each with a commit of its own.
func (w *World) AddBranches(count int) {
	var commands strings.Builder
	for i := range count {
		fmt.Fprintf(&commands, "commit refs/heads/many/%d\ncommitter Test <test@example.com> %[1]d +0000\ndata 0\nfrom main^0\n\n", i)
	}
	cmd := w.Program("sh", "-ec", "git fast-import --quiet; git pack-refs --all")
	cmd.Stdin = strings.NewReader(commands.String())
	w.Must(cmd)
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

// Background starts berth, and returns what waits for its outcome.
func (w *World) Background(args ...string) func() Outcome {
	ended := make(chan Outcome, 1)
	cmd := w.Command(args...)
	go func() { ended <- w.Finish(cmd) }()
	return sync.OnceValue(func() Outcome { return <-ended })
}

// Gate holds a script up until the test lets it go on.
type Gate struct {
	w *World
	// Dir holds its files. A sandbox that runs Script needs it mounted.
	Dir, Script string
}

// NewGate returns a gate that is closed.
func (w *World) NewGate() Gate {
	dir := rig.TempDir(w)
	return Gate{w, dir, fmt.Sprintf("touch %[1]s/reached; until [ -e %[1]s/open ]; do sleep 0.02; done", dir)}
}

// AwaitReached returns once the script is waiting.
func (g Gate) AwaitReached() {
	g.w.Helper()
	rig.Eventually(g.w, "the gate to be reached", func() bool { return rig.Exists(g.Dir + "/reached") })
}

// Open lets the script go on, now and in future.
func (g Gate) Open() { rig.WriteFile(g.w, g.Dir+"/open", "") }

// HoldHostGit has the git of the user's later commands wait at the gate whenever its arguments contain word.
func (g Gate) HoldHostGit(word string) {
	bin := rig.TempDir(g.w)
	script := fmt.Sprintf("#!/bin/sh\ncase \"$*\" in *%s*) %s;; esac\nexec %s \"$@\"\n", word, g.Script, rig.Tool(g.w, "git"))
	rig.Must(g.w, os.WriteFile(bin+"/git", []byte(script), 0o755))
	g.w.AddEnv("PATH=" + bin + ":" + g.w.Env.Get("PATH"))
}
