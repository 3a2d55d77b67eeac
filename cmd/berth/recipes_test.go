//go:build linux

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

// The author commits the prompt that it got, and the reviewer wants to see its own words in the diff.
const recipeAgents = `[agents.author]
command = ["sh", "-ec", "cat >> notes; git add notes; git commit -qm \"$(head -n 1 notes)\""]
[agents.reviewer]
command = ["sh", "-ec", "if grep -q '^+Mind the gap'; then echo '<approved/>'; else echo Mind the gap | tee ~/review.md; fi"]
`

func TestTheRecipes(t *testing.T) {
	t.Parallel()
	for _, language := range []string{"shell", "go"} {
		t.Run(language, func(t *testing.T) {
			w := parallelWorld(t, "native")
			w.addConfig(recipeAgents)
			bin := rig.TempDir(t)
			rig.Must(t, os.Symlink(w.berth, filepath.Join(bin, "berth")))
			w.setenv("PATH=" + bin + ":/usr/bin:/bin")
			recipe := func(name string, args ...string) string {
				source, err := filepath.Abs("../../docs/recipes/" + name)
				if rig.Must(t, err); language == "shell" {
					return w.must(w.program("sh", append([]string{source + ".sh"}, args...)...))
				}
				// With the flags of berth's own build, the packages are in the cache.
				build := exec.Command("go", "build", "-trimpath", "-o", bin, source)
				build.Env = append(os.Environ(), "CGO_ENABLED=0")
				w.must(build)
				return w.must(w.program(filepath.Join(bin, name), args...))
			}
			equal(t, "runs that succeeded", strings.Count(recipe("parallel", "author", "One", "Two"), "succeeded"), 2)
			equal(t, "the branches", w.git("branch", "--list", "berth/*", "--sort=subject", "--format=%(subject)"), "One. Commit your work.\nTwo. Commit your work.")
			recipe("review", "author", "reviewer", "Three")
			wantIn(t, w.read("notes"), "Three", "Mind the gap")
			equal(t, "commits on main, and sandboxes", w.git("rev-list", "--count", "main")+w.ok("ls", "--json"), `3{"sandboxes":[]}`)
		})
	}
}
