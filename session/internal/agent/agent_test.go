package agent_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/login"
	"github.com/berth/berth/watch"
)

func TestEveryAgentNamesThePathsToGuard(t *testing.T) {
	spec := watch.Spec{AgentPaths: agent.RiskyPaths()}
	for _, a := range agent.BuiltIn {
		guarded := slices.ContainsFunc(a.Logins, func(file login.File) bool { return slices.Contains(a.Credentials, file.Path) })
		if !guarded || len(a.Risky) == 0 {
			t.Errorf("%s has the credentials %q and the risky paths %q", a.Name, a.Credentials, a.Risky)
		}
		for _, risky := range a.Risky {
			if spec.Reason(risky, false) == "" || spec.Reason("deep/"+strings.ToUpper(risky), false) == "" {
				t.Errorf("a change of %s's %s raises no alert", a.Name, risky)
			}
		}
	}
	for name, want := range map[string]bool{".claude": true, ".pi/extensions/a/b.js": true, ".claude/notes.md": false, "hooks": false} {
		if got := spec.Reason(name, false) != ""; got != want {
			t.Errorf("%s is risky: %v", name, got)
		}
	}
}
