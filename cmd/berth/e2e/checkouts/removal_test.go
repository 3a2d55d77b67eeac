//go:build linux

package checkouts_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

// everything prints all the work that a repository can hold.
const everything = `git symbolic-ref -q HEAD || true; git rev-parse HEAD; git for-each-ref refs/heads; git stash list --format=%H
	git ls-files --stage; git status --short; git fsck --full >/dev/null
	find . -name .git -prune -o -type f -print | sort | while read -r f; do echo "$f $(stat -c %a "$f") $(sha256sum < "$f")"; done`

func TestEveryKindOfWorkCanBeHadBack(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"shared", "worktree", "clone", "mountless"} {
		t.Run(kind, func(t *testing.T) {
			e2e.OnEachBackend(t, func(w *e2e.World) {
				c := checkOut(w, kind)
				c.work(`git switch -qc second; echo 2 > second; git add .; git commit -qm Second; git switch -q -
					echo stashed >> README.md; git stash -q; git switch -q --detach; echo d > detached; git add .; git commit -qm Detached
					echo modified >> README.md; echo untracked > untracked`)
				want := c.work(everything)
				for _, stopped := range []bool{false, true} {
					for _, verb := range []string{"recreate", "rm"} {
						if stopped {
							w.OK("stop", "fix")
						}
						got := w.Run(verb, "fix")
						if e2e.Equal(w, "the exit code", got.Code, 0); verb == "rm" {
							if kind != "shared" {
								e2e.WantIn(w, got.Stderr, "README.md, untracked", "a stash", "the branch second", "a detached HEAD")
								e2e.Equal(w, "left on the host", w.Git("remote")+w.Git("branch", "--all")+
									fmt.Sprint(strings.Count(w.Git("worktree", "list"), "\n")), "* main0")
							}
							w.Git("gc", "-q", "--prune=now")
							w.OK("restore", "fix")
						}
						e2e.Equal(w, fmt.Sprint("after ", verb, ", stopped ", stopped), c.work(everything), want)
					}
				}
			})
		})
	}
}

func TestRandomWorkSurvivesRemoveAndRestore(t *testing.T) {
	t.Parallel()
	for seed := range uint64(6) {
		kind := []string{"worktree", "clone", "mountless"}[seed%3]
		t.Run(fmt.Sprint(kind, " seed ", seed), func(t *testing.T) {
			random, w := rand.New(rand.NewPCG(seed, 0)), e2e.ParallelWorld(t, "native")
			c := checkOut(w, kind)
			steps := []string{
				"echo N >> F", "echo N >> F", "mkdir -p d; echo N > d/F", "rm -f F", "chmod +x F", "mv F movedN", "git add F", "git add -A",
				"git commit -qam N", "git add -A; git commit -qm N", "git commit -q --amend -m N", "git reset -q HEAD~1", "git stash -qu",
				"git stash pop -q", "git switch -qc bN", "git switch -q --detach", "git switch -q berth/fix", "git gc -q --prune=now",
			}
			for round := range 4 {
				// A step that does not fit the state fails, which is as good as any other outcome.
				for step := range 4 {
					script := ""
					for n := range 4 {
						fill := strings.NewReplacer("N", fmt.Sprintf("%d%d%d", round, step, n), "F", fmt.Sprint("f", random.IntN(3)))
						script += "{ " + fill.Replace(steps[random.IntN(len(steps))]) + "; } >/dev/null 2>&1 || true; "
					}
					c.work(script)
				}
				want := c.work(everything)
				if random.IntN(2) == 0 {
					w.OK("stop", "fix")
				}
				w.OK("rm", "fix")
				if random.IntN(2) == 0 {
					w.KillHost()
				}
				w.Must(w.Program("sh", "-c", "git reflog expire --expire=now --all && git gc -q --prune=now"))
				w.OK("restore", "fix")
				e2e.Equal(t, fmt.Sprint("round ", round), c.work(everything), want)
			}
		})
	}
}

func TestABranchGoesQuietlyOnlyIfItsWorkIsMerged(t *testing.T) {
	t.Parallel()
	const later = "; echo later > a; git commit -qam Later"
	for how, script := range map[string]string{
		"not at all":           "true",
		"in part":              "git cherry-pick $1~1",
		"merged":               "git merge --no-edit $1",
		"into another branch":  "git branch other $1",
		"squashed":             "git merge --squash $1; git commit -qm Squashed",
		"squashed and changed": "git merge --squash $1; git commit -qm Squashed" + later,
		"rebased and changed":  "git cherry-pick $1~1 $1" + later,
	} {
		for kind, tip := range map[string]string{"worktree": "berth/fix", "clone": "berth-fix/berth/fix"} {
			t.Run(kind+" "+how, func(t *testing.T) {
				w := e2e.ParallelWorld(t, "native")
				head := checkOut(w, kind).work("for f in a b; do echo $f > $f; git add .; git commit -qm $f; done; git rev-parse HEAD")
				w.OK("fetch", "fix")
				w.Commit("meanwhile", "")
				w.Must(w.Program("sh", "-ec", script, "sh", tip))
				result := e2e.Decode[protocol.RemoveResult](t, w.OK("rm", "fix", "--json"))
				want := map[string]string{"not at all": "berth/fix", "in part": "berth/fix"}[how]
				e2e.Equal(t, "the kept branch", result.KeptBranch+" "+w.Git("branch", "--list", "berth/*")+fmt.Sprint(result.Lacks),
					want+" "+want+"[]")
				w.OK("restore", "fix")
				e2e.Equal(t, "after a restore", w.Sh("fix", "git commit -q --allow-empty -m More; git rev-parse HEAD~1"), head)
				w.OK("fetch", "fix")
				e2e.Equal(t, "the branch follows again", w.Git("log", "-1", "--format=%s", tip), "More")
			})
		}
	}
}

func TestRestoringAfterTheNameAndTheBranchWereTakenAgain(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	checkOut(w, "worktree").work("echo old > file")
	w.OK("rm", "fix")
	checkOut(w, "worktree").work("git commit -q --allow-empty -m New")
	e2e.WantIn(t, w.Run("restore", "fix", "--as", "old").Stderr, "berth/fix-2")
	w.Sh("old", "git add . && git commit -qm Old")
	e2e.Equal(t, "the branches", w.Git("log", "--no-walk=unsorted", "--format=%s", "berth/fix", "berth/fix-2"), "New\nOld")
	e2e.Equal(t, "the host's status", w.In(w.OK("path", "old")).Git("status", "--short", "--branch"), "## berth/fix-2")
}

func TestRemovingWhenTheRepositoryHasGone(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	id := w.Create("fix", "worktree").ID
	w.Sh("fix", "echo work > file")
	w.OK("stop", "fix")
	rig.Must(t, os.Rename(w.Project, w.Project+".moved"))
	outside := w.In("/")
	e2e.WantIn(t, outside.Run("rm", id).Stderr, "could not be checked")
	e2e.WantIn(t, outside.Run("restore", id).Stderr, "stay inside until that is back")
	e2e.Equal(t, "the file", outside.Sh(id, e2e.Commits("meanwhile")+"cat file"), "work")
	rig.Must(t, os.Rename(w.Project+".moved", w.Project))
	w.OK("merge", "fix", "--commit")
	e2e.Equal(t, "what has landed", w.Read("file")+w.Read("meanwhile"), "work\nmeanwhile\n")
}
