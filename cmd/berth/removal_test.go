//go:build linux

package main

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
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
			onEachBackend(t, func(w *world) {
				c := w.checkOut(kind)
				c.work(`git switch -qc second; echo 2 > second; git add .; git commit -qm Second; git switch -q -
					echo stashed >> README.md; git stash -q; git switch -q --detach; echo d > detached; git add .; git commit -qm Detached
					echo modified >> README.md; echo untracked > untracked`)
				want := c.work(everything)
				for _, stopped := range []bool{false, true} {
					for _, verb := range []string{"recreate", "rm"} {
						if stopped {
							w.ok("stop", "fix")
						}
						got := w.run(verb, "fix")
						if equal(w, "the exit code", got.code, 0); verb == "rm" {
							if kind != "shared" {
								wantIn(w, got.stderr, "README.md, untracked", "a stash", "the branch second", "a detached HEAD")
								equal(w, "left on the host", w.git("remote")+w.git("branch", "--all")+fmt.Sprint(strings.Count(w.git("worktree", "list"), "\n")), "* main0")
							}
							w.git("gc", "-q", "--prune=now")
							w.ok("restore", "fix")
						}
						equal(w, fmt.Sprint("after ", verb, ", stopped ", stopped), c.work(everything), want)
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
			random, w := rand.New(rand.NewPCG(seed, 0)), parallelWorld(t, "native")
			c := w.checkOut(kind)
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
					w.ok("stop", "fix")
				}
				w.ok("rm", "fix")
				if random.IntN(2) == 0 {
					w.killHost()
				}
				w.must(w.program("sh", "-c", "git reflog expire --expire=now --all && git gc -q --prune=now"))
				w.ok("restore", "fix")
				equal(t, fmt.Sprint("round ", round), c.work(everything), want)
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
				w := parallelWorld(t, "native")
				head := w.checkOut(kind).work("for f in a b; do echo $f > $f; git add .; git commit -qm $f; done; git rev-parse HEAD")
				w.ok("fetch", "fix")
				w.commit("meanwhile", "")
				w.must(w.program("sh", "-ec", script, "sh", tip))
				result := decode[protocol.RemoveResult](t, w.ok("rm", "fix", "--json"))
				want := map[string]string{"not at all": "berth/fix", "in part": "berth/fix"}[how]
				equal(t, "the kept branch", result.KeptBranch+" "+w.git("branch", "--list", "berth/*")+fmt.Sprint(result.Lacks), want+" "+want+"[]")
				w.ok("restore", "fix")
				equal(t, "after a restore", w.sh("fix", "git commit -q --allow-empty -m More; git rev-parse HEAD~1"), head)
				w.ok("fetch", "fix")
				equal(t, "the branch follows again", w.git("log", "-1", "--format=%s", tip), "More")
			})
		}
	}
}

func TestRestoringAfterTheNameAndTheBranchWereTakenAgain(t *testing.T) {
	w := parallelWorld(t, "native")
	w.checkOut("worktree").work("echo old > file")
	w.ok("rm", "fix")
	w.checkOut("worktree").work("git commit -q --allow-empty -m New")
	wantIn(t, w.run("restore", "fix", "--as", "old").stderr, "berth/fix-2")
	w.sh("old", "git add . && git commit -qm Old")
	equal(t, "the branches", w.git("log", "--no-walk=unsorted", "--format=%s", "berth/fix", "berth/fix-2"), "New\nOld")
	equal(t, "the host's status", w.in(w.ok("path", "old")).git("status", "--short", "--branch"), "## berth/fix-2")
}

func TestRemovingWhenTheRepositoryHasGone(t *testing.T) {
	w := parallelWorld(t, "native")
	id := w.create("fix", "worktree").ID
	w.sh("fix", "echo work > file")
	w.ok("stop", "fix")
	rig.Must(t, os.Rename(w.project, w.project+".moved"))
	outside := w.in("/")
	wantIn(t, outside.run("rm", id).stderr, "could not be checked")
	outside.fails(1, []string{"restore", id}, "is gone", "files are in")
	rig.Must(t, os.Rename(w.project+".moved", w.project))
	w.ok("restore", "fix")
	equal(t, "the file", w.sh("fix", "cat file"), "work")
}
