//go:build linux

package backends_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestARunGoesOnThroughADroppedLink(t *testing.T) {
	w, link, _ := worldOverSSH(t)
	w.AddConfig(e2e.ScriptedAgents)
	ask := w.KeyedModel("the answer")
	w.Create("far", "clone")
	id := w.Detach("far", "--agent", "as-claude", "--merge", "--check", "test -e a", "--prompt", e2e.AsClaude+`say ready
		n=0; until [ -e /tmp/go ]; do say $((n+=1)); sleep 0.01; done
		say $((n+=1)); echo $n > count; git add count
		answer=$(`+ask+`); say "$answer"
		`+e2e.Commits("a")+"finish")
	following := w.Background("logs", id, "--json", "-f")
	// The test reaches the engine by its own socket, and not over the link.
	found, err := rig.Docker(t).ContainerList(t.Context(),
		container.ListOptions{Filters: filters.NewArgs(filters.Arg("label", "dev.berth.project="+w.Project))})
	rig.Must(t, err)
	docker := func(verb string, args ...string) string {
		return w.Must(w.Program(rig.Tool(t, "docker"), append([]string{"-H", rig.Docker(t).Host, verb, found[0].ID}, args...)...))
	}

	link.pull(true)
	rig.Eventually(t, "the run waits", func() bool { return strings.Contains(w.OK("runs", "--json"), "its sandbox cannot be reached") })
	docker("exec", "touch", "/tmp/go")
	rig.Eventually(t, "the agent's request waits", func() bool { return strings.Contains(docker("top"), "curl -sS -H X-Api-Key") })
	link.pull(false)

	run := w.ReadRun(following())
	run.Want(protocol.RunSucceeded)
	e2e.Equal(t, "its words", run.All(protocol.EventText),
		fmt.Sprintf("ready\n%s\nthe answer", w.Must(w.Program("seq", strings.TrimSpace(w.Read("count"))))))
	e2e.Equal(t, "its retries, and what has landed", run.All(protocol.EventRetry)+w.Read("a"), "a\n")
}
