//go:build linux

package upgrade_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestANewerBuildTakesOverARunOnlyWithItsKey(t *testing.T) {
	old := e2e.ScriptedWorld(t)
	rig.Tool(t, "curl")
	ask := old.KeyedModel("the answer")
	newer := old.In(old.Project)
	newer.Berth = filepath.Join(rig.TempDir(t), "berth")
	old.Must(old.Program("cp", rig.Guest(t), newer.Berth))
	rig.Must(t, os.Chtimes(newer.Berth, time.Time{}, time.Now().Add(time.Hour)))
	id := old.Detach("box", "--agent", "as-claude", "--merge", "--check", "test -e a", "--prompt",
		e2e.AsClaude+`say ready; until [ -e ~/go ]; do sleep 0.02; done; answer=$(`+ask+`); say "$answer"; `+e2e.Commits("a")+"finish")
	pid := old.HostPid()

	for _, key := range []string{"", "another-dummy-key"} {
		newer.AddEnv("ANTHROPIC_API_KEY=" + key)
		listed := newer.Run("runs")
		e2e.WantIn(t, listed.Stderr, "older berth", "berth host restart")
		e2e.WantIn(t, listed.Stdout, "running")
		e2e.Equal(t, "the host, after a client without the key", old.HostPid(), pid)
	}

	newer.AddEnv("ANTHROPIC_API_KEY=" + e2e.DummyKey)
	e2e.Equal(t, "the warning for a client with the key", newer.Run("ls").Stderr, "")
	e2e.Equal(t, "the host is new", newer.HostPid() != pid, true)
	newer.Sh("box", "touch ~/go")
	run := newer.Logs(id)
	run.Want(protocol.RunSucceeded)
	e2e.Equal(t, "its words", run.All(protocol.EventText), "ready\nthe answer")
	e2e.Equal(t, "its checks", len(run.Checks), 1)
	e2e.Equal(t, "what has landed", newer.Read("a"), "a\n")
}
