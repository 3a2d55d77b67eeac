//go:build linux

package checkpoints_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// wholeState prints all that a sandbox holds, as find and git see it. It leaves out berth's own files, and the directories
// that lead to its mounts. It names no place where work might be: it walks everything, and asks every repository that it meets.
// Of HEAD it has the commit, and not the name that git status finds for that in the reflog.
const wholeState = `
describe() {
	find . \( -name .git -o -name '.berth-[eim]*' -o -name 'berth-rig*' -o -path ./.config \) -prune -o ! -name . -print | sort | while IFS= read -r f; do
		if [ -L "$f" ]; then echo "$f -> $(readlink "$f")"
		elif [ -d "$f" ]; then echo "$f/ $(stat -c %a "$f")"
		else echo "$f $(stat -c %a "$f") $(cksum < "$f")"; fi
	done
	find . -name 'berth-rig*' -prune -o -name .git -prune -print | sort | while IFS= read -r g; do (
		cd "$(dirname "$g")" && echo "repository $g"
		git symbolic-ref -q HEAD; git rev-parse -q --verify HEAD; git for-each-ref refs/heads refs/tags refs/notes
		git stash list --format='%H %gs'; git ls-files --stage
		git --no-optional-locks status | grep -v '^Your branch\|^HEAD detached'
		git fsck --no-dangling --no-progress
	) 2>&1; done
}
for top in . ~ /tmp; do (cd "$top" && echo "== top" && describe); done; true`

func stateOf(w *e2e.World, sandbox string) string {
	w.Helper()
	return w.Sh(sandbox, wholeState)
}

func wantState(w *e2e.World, what, got, want string) {
	w.Helper()
	only := func(these, others string) string {
		lines := strings.Split(others, "\n")
		return strings.Join(slices.DeleteFunc(strings.Split(these, "\n"), func(line string) bool { return slices.Contains(lines, line) }), "\n")
	}
	if got != want {
		w.Fatalf("%s, the state has gained:\n%s\nand lost:\n%s", what, only(got, want), only(want, got))
	}
}

// In a step, F and G are files, D is a directory, and N is a number that no other step has.
var (
	fileSteps = []string{
		"echo N >> F", "echo N > F", "mkdir -p D; echo N > D/F", "mkdir -p D/D", "rm -rf F", "rm -rf D", "mv F G", "mv D movedN", "chmod +x F",
		"chmod 600 F", "chmod 400 F", "chmod 700 D", "mkdir -p lockedN; echo N > lockedN/F; chmod 555 lockedN", "ln -sfn G F", "ln -s D G",
		"rm -rf F; mkdir F; echo N > F/G", "rm -rf D; echo N > D", ": > F", "head -c 70000 /dev/urandom > F", "echo N > \"$(printf 'odd \\377\"N')\"",
		"ln F linkedN",
	}
	gitSteps = []string{
		"git add -A", "git add F", "git commit -qam N", "git add -A; git commit -qm N", "git commit -q --amend -m N", "git reset -q HEAD~1",
		"git reset -q --hard", "git clean -fdxq", "git stash -qu", "git stash pop -q", "git switch -qc bN", "git switch -q --detach", "git switch -q -",
		"git tag tN", "git tag -a aN -m N", "git notes add -m N", "git gc -q --prune=now", "git reflog expire --expire=now --all", "echo D >> .gitignore",
		"git update-index --assume-unchanged README.md; echo N >> README.md", "git rm -q --cached F", "git init -q D", "git init -q nestedN",
		"git switch -qc xN; echo x > clash; git add clash; git commit -qm x; git switch -q -; echo N > clash; git add clash; git commit -qm y; git merge xN",
		"git merge --abort",
	}
)

// randomWork does steps in the workspace, the home, /tmp and the repositories in them. One that does not fit the state fails.
func randomWork(w *e2e.World, random *rand.Rand, sandbox string) {
	w.Helper()
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	script := ""
	for range 25 {
		place, step := pick(".", ".", ".", "~", "/tmp", "d0", "src"), pick(fileSteps...)
		if random.IntN(5) < 2 {
			place, step = pick(".", ".", ".", "d0", "~/d1"), pick(gitSteps...)
		}
		files := []string{"f0", "f1", "f2", "README.md", "main.go"}
		fill := strings.NewReplacer("README", "README", "HEAD", "HEAD",
			"N", strconv.Itoa(random.IntN(1e6)), "F", pick(files...), "G", pick(files...), "D", pick("d0", "d1", "src"))
		script += fmt.Sprintf("(cd %s && { %s; }) </dev/null >/dev/null 2>&1\n", place, fill.Replace(step))
	}
	w.Sh(sandbox, script+"echo always >> ~/unlanded")
}

// trial is one sandbox that random things happen to.
type trial struct {
	*e2e.World
	random   *rand.Rand
	checkout string
	// usual is how long each verb took when it was not killed.
	usual map[string]time.Duration
}

// run runs berth, and half of the time kills its host at a random moment. It reports whether the verb succeeded.
func (c *trial) run(args ...string) bool {
	c.Helper()
	usual, known := c.usual[args[0]]
	if known = known && c.random.IntN(2) == 0; !known {
		c.usual[args[0]] = e2e.Timed(func() { c.OK(args...) })
		return true
	}
	// A host with no running sandbox soon ends, unless it has a client.
	editor := c.Editor()
	host, err := os.FindProcess(c.HostPid())
	rig.Must(c, err)
	delay, outcome := time.Duration(c.random.Float64()*float64(usual)), c.Background(args...)
	time.Sleep(delay)
	rig.Must(c, host.Kill())
	got := outcome()
	_ = editor.Cmd.Process.Kill() // it may have ended with its host
	c.Logf("killed %v into %q, which ended with %d", delay, args, got.Code)
	rig.Eventually(c, "nothing is half done", func() bool {
		return !slices.ContainsFunc(c.List(), func(s protocol.Sandbox) bool {
			return s.State != protocol.StateRunning && s.State != protocol.StateStopped
		})
	})
	return got.Code == 0
}

func (c *trial) rewind() {
	earlier, id := stateOf(c.World, "fix"), c.Checkpoint("fix")
	randomWork(c.World, c.random, "fix")
	later := stateOf(c.World, "fix")
	// A rewind that was killed is finished, or never began.
	if !c.run("rewind", "fix", id, "--yes") && stateOf(c.World, "fix") == later {
		return
	}
	wantState(c.World, "after a rewind", stateOf(c.World, "fix"), earlier)
	history := c.History("fix")
	undo := history[slices.IndexFunc(history, func(at protocol.Checkpoint) bool { return at.Label == "rewind to "+id })]
	c.Rewind("fix", undo.ID)
	wantState(c.World, "after undoing a rewind", stateOf(c.World, "fix"), later)
}

func (c *trial) fork() {
	want, id := stateOf(c.World, "fix"), c.Checkpoint("fix")
	randomWork(c.World, c.random, "fix")
	later := stateOf(c.World, "fix")
	if !c.run("fork", "fix", "twin", "--from", id) && len(c.List()) == 1 {
		c.OK("fork", "fix", "twin", "--from", id)
	}
	got := stateOf(c.World, "twin")
	if c.checkout == "shared" {
		// The fork of a shared sandbox is on a branch of its own, beside the user's as they are now.
		comparable := func(state string) string {
			return strings.Join(slices.DeleteFunc(strings.Split(state, "\n"), func(line string) bool {
				return strings.Contains(line, "refs/") || strings.HasPrefix(line, "On branch") || strings.Contains(line, "detached") ||
					strings.HasPrefix(line, "Not currently on")
			}), "\n")
		}
		got, want = comparable(got), comparable(want)
	}
	sorted := func(state string) string { return strings.Join(slices.Sorted(strings.SplitSeq(state, "\n")), "\n") }
	rename := strings.NewReplacer("berth/twin", "berth/fix")
	wantState(c.World, "in a fork", sorted(rename.Replace(got)), sorted(want))
	randomWork(c.World, c.random, "twin")
	c.OK("rm", "--force", "twin")
	c.Finish(c.Program("git", "branch", "-D", "berth/twin"))
	wantState(c.World, "beside a fork", stateOf(c.World, "fix"), later)
}

func (c *trial) recreate() {
	want := stateOf(c.World, "fix")
	c.run("recreate", "fix")
	wantState(c.World, "after a recreate", stateOf(c.World, "fix"), want)
}

func (c *trial) expire() {
	want := stateOf(c.World, "fix")
	if !c.run("rm", "fix") {
		c.OK("rm", "fix")
	}
	if !c.run("prune") {
		c.OK("prune")
	}
	rig.Eventually(c, "it has expired", func() bool { c.OK("prune"); return c.List("--removed")[0].Expired })
	if c.checkout != "shared" {
		c.Script("git branch -q -D berth/fix 2>/dev/null || true; git reflog expire --expire=now --all; git gc -q --prune=now")
	}
	if !c.run("restore", "fix") && len(c.List()) == 0 {
		c.OK("restore", "fix")
	}
	wantState(c.World, "after an expiry and a restore", stateOf(c.World, "fix"), want)
}

func TestRandomWorkSurvivesWhateverHappensToItsSandbox(t *testing.T) {
	t.Parallel()
	first, err := strconv.ParseUint(cmp.Or(os.Getenv("BERTH_TEST_SEED"), "1"), 10, 64)
	rig.Must(t, err)
	rounds := 8
	if os.Getenv("BERTH_TEST_LONG") != "" {
		rounds = 32
	}
	for i, which := range []string{"worktree native", "clone native", "mountless native", "shared native", "worktree docker", "clone docker"} {
		checkout, backend, _ := strings.Cut(which, " ")
		seed := first*100 + uint64(i)
		t.Run(fmt.Sprint(which, " seed ", seed), func(t *testing.T) {
			w := e2e.ParallelWorld(t, backend)
			w.ExpireSoon()
			if checkout == "mountless" {
				w.Create("fix", checkout, "--repo", ".")
			} else {
				w.Create("fix", checkout)
			}
			c := &trial{w, rand.New(rand.NewPCG(seed, 0)), checkout, map[string]time.Duration{}}
			verbs := []func(){c.rewind, c.fork, c.recreate, c.expire}
			for round := range map[string]int{"native": rounds, "docker": rounds / 2}[backend] {
				// Each verb comes once in every four rounds.
				if round%len(verbs) == 0 {
					c.random.Shuffle(len(verbs), func(i, j int) { verbs[i], verbs[j] = verbs[j], verbs[i] })
				}
				randomWork(w, c.random, "fix")
				if c.random.IntN(3) == 0 {
					w.OK("stop", "fix")
				}
				verbs[round%len(verbs)]()
			}
		})
	}
}
