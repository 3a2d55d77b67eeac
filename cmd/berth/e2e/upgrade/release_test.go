//go:build linux

package upgrade_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/cmd/berth/e2e"
)

// guestIn tells the guests of two versions apart. It fails unless the sandbox still has its file in /tmp.
func guestIn(w *e2e.World, sandbox string) string {
	w.Helper()
	sum, _, _ := strings.Cut(w.Sh(sandbox, "test -f /tmp/note && sha256sum "+guest.Path), " ")
	return sum
}

func TestTheSandboxesOfTheReleaseGetThePresentGuest(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		release := w.In(w.Project)
		release.Berth = rig.ReleasedBerth(w)
		old, present := e2e.HashOf(rig.ReadFile(w, release.Berth)), e2e.HashOf(rig.ReadFile(w, rig.Guest(w)))
		for _, name := range []string{"busy", "idle", "stopped"} {
			release.Create(name, "worktree")
			release.Sh(name, "touch /tmp/note; "+e2e.Commits("in-"+name))
		}
		release.OK("exec", "busy", "--detach", "--", "sleep", "1000")
		release.AwaitSleepers("busy", "1000", 1)
		release.OK("stop", "stopped")
		release.OK("host", "stop")

		before := instances(w)
		wantNoDrift(w)
		e2e.Equal(w, "the guest of the stopped sandbox", guestIn(w, "stopped"), present)
		e2e.Equal(w, "the guest of the idle sandbox", guestIn(w, "idle"), present)

		w.OK("prune")
		e2e.Equal(w, "the guest of the busy sandbox", guestIn(w, "busy"), old)
		e2e.Equal(w, "its changes", w.Status("busy"), "created in-busy")
		w.Fails(1, e2e.Argv("merge busy --rm"), "too old", "`berth stop busy`", "installs the present guest")
		e2e.Equal(w, "its processes", w.Sleepers("busy", "1000"), 1)
		w.OK("stop", "busy")
		e2e.Equal(w, "its guest after a stop", guestIn(w, "busy"), present)

		w.OK("stop", "idle")
		w.OK("prune")
		w.OK("host", "stop")
		e2e.Equal(w, "the guest once the old one is pruned", guestIn(w, "idle"), present)
		wantSameInstances(w, before)
		w.OK("merge", "busy", "--rm")
		e2e.Equal(w, "the merged file", w.Read("in-busy"), "in-busy\n")
	})
}
