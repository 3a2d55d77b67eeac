//go:build linux

package runs_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// The author commits the prompt that it got, and the reviewer wants to see its own words in the diff.
const recipeAgents = `agent = "author"
[agents.author]
command = ["sh", "-ec", "{ cat; echo; } >> notes; git add notes; git commit -qm \"$(head -n 1 notes)\""]
[agents.reviewer]
command = ["sh", "-ec", "if grep -q '^+Mind the gap'; then echo '<approved/>'; else echo Mind the gap | tee ~/review.md; fi"]
`

func TestTheRecipes(t *testing.T) {
	t.Parallel()
	for _, language := range []string{"shell", "go"} {
		t.Run(language, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			w.AddConfig(recipeAgents)
			bin := rig.TempDir(t)
			rig.Must(t, os.Symlink(w.Berth, filepath.Join(bin, "berth")))
			w.AddEnv("PATH=" + bin + ":/usr/bin:/bin")
			recipe := func(name string, args ...string) string {
				source := rig.Source("docs/recipes/" + name)
				if language == "shell" {
					return w.Must(w.Program("sh", append([]string{source + ".sh"}, args...)...))
				}
				// With the flags of berth's own build, the packages are in the cache.
				build := exec.Command("go", "build", "-trimpath", "-o", bin, source)
				build.Env = append(os.Environ(), "CGO_ENABLED=0")
				w.Must(build)
				return w.Must(w.Program(filepath.Join(bin, name), args...))
			}
			e2e.Equal(t, "runs that succeeded", strings.Count(recipe("parallel", "One", "Two"), "succeeded"), 2)
			e2e.Equal(t, "the branches", w.Git("branch", "--list", "berth/*", "--sort=subject", "--format=%(subject)"),
				"One. Commit your work.\nTwo. Commit your work.")
			recipe("review", "author", "reviewer", "Three")
			e2e.WantIn(t, w.Read("notes"), "Three", "Mind the gap")
			e2e.Equal(t, "commits on main, and the unmerged sandboxes", fmt.Sprint(w.Git("rev-list", "--count", "main"), " ", len(w.List())), "3 2")
		})
	}
}
