//go:build linux

package upgrade_test

import (
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

func TestASandboxThatTheReleaseLeftRunningIsNotRecreated(t *testing.T) {
	e2e.OnEachBackend(t, func(w *e2e.World) {
		release := w.In(w.Project)
		release.Berth = rig.ReleasedBerth(w)
		release.Create("fix", "worktree")
		release.Sh("fix", "echo kept > /tmp/note")
		release.OK("host", "stop")

		before := instances(w)
		wantNoDrift(w)
		e2e.Equal(w, "the file in /tmp", w.Sh("fix", "cat /tmp/note"), "kept")
		wantSameInstances(w, before)
	})
}
