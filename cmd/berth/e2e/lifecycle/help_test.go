//go:build linux

package lifecycle_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestUsageCompletionAndDoctor(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Fails(2, e2e.Argv("creat"), "unknown command", "create")
	w.Fails(2, e2e.Argv("host"), "status, restart or stop")
	e2e.WantIn(t, w.OK("version"), "berth ", "linux/")
	w.Create("fix", "shared")
	e2e.WantIn(t, w.OK("__complete", "exec", ""), "fix\trunning")
	e2e.Equal(t, "the path", w.OK("path", "fix"), w.Project)
	e2e.WantIn(t, w.OK("ls"), "NAME", "fix", "running", "native", "shared")
	e2e.WantIn(t, w.OK("inspect", "fix"), "fix.my-project.berth")
	e2e.WantIn(t, w.OK("doctor"), "ok       native", "warning  docker", "start it")
}

func TestSwitchesArePlainAndChoicesAreCompleted(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	if help := w.OK("exec", "--help"); !strings.Contains(help, "--detach  ") || strings.Contains(help, "true|false") {
		t.Error(help)
	}
	can := e2e.Decode[protocol.InitializeResult](t, w.Spawn().Call("initialize", e2e.Obj{"rootUri": w.RootURI()})).Capabilities
	choices := func(flag string) []string {
		words, _, _ := strings.Cut(w.OK("__complete", "create", flag, ""), "\n:")
		return strings.Fields(words)
	}
	e2e.Equal(t, "the backends", strings.Join(choices("--backend"), " "), strings.Join(can.Backends, " "))
	e2e.WantIn(t, w.OK("create", "--help"), append([]string{can.Backends[0] + " (the default)"}, can.Backends...)...)
	e2e.WantIn(t, w.OK("__complete", "login", "add", "--backend", ""), can.Backends...)
	e2e.Equal(t, "the checkouts", fmt.Sprint(slices.Sorted(slices.Values(choices("--checkout")))),
		fmt.Sprint(slices.Sorted(slices.Values(can.Checkouts))))
	e2e.WantIn(t, w.OK("__complete", "run", "--network", ""), "proxy\nnone\ndirect")
}
