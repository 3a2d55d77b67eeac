//go:build linux

package main

import (
	"cmp"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// rounds is long under `make faults`.
func rounds(short, long int) int {
	if os.Getenv("BERTH_TEST_LONG") != "" {
		return long
	}
	return short
}

func seeded(t testing.TB) *rand.Rand {
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("BERTH_TEST_SEED"), "1"), 10, 64)
	rig.Must(t, err)
	t.Log("the seed is", seed)
	return rand.New(rand.NewPCG(seed, 0))
}

var ordealVerbs = []string{"create", "run", "merge", "recreate", "rm"}

// ordeal is one verb that a fault will meet, on a sandbox that has a commit and an uncommitted file.
type ordeal struct {
	*world
	verb, checkout, name string
	// before is the host's main, and work the sandbox's commit.
	before, work string
}

func (w *world) prepareOrdeal(n int, verb, checkout string) *ordeal {
	w.Helper()
	o := &ordeal{world: w, verb: verb, checkout: checkout, name: fmt.Sprint(verb, n), before: w.git("rev-parse", "main")}
	if verb != "create" {
		w.create(o.name, checkout)
		o.work = w.sh(o.name, commits(o.name)+"echo loose > loose; echo kept > ~/kept; git rev-parse HEAD")
	}
	return o
}

func (o *ordeal) args() []string {
	return append([]string{o.verb, o.name}, map[string][]string{
		"create": {"--checkout", o.checkout},
		"run":    {"--prompt", "sleep 4321 & " + commits(o.name+"-agent") + "kill $!"},
		"merge":  {"--leave-uncommitted", "--rm"},
	}[o.verb]...)
}

// judge checks what must hold after any fault, and then that taking the work and removing the sandbox leaves nothing.
func (o *ordeal) judge(succeeded bool) {
	o.Helper()
	var live, removed []protocol.Sandbox
	defer func() {
		if o.Failed() {
			o.Logf("listed were %+v, and removed %+v\nthe host's log:\n%s", live, removed, rig.ReadFile(o, o.state("host.log")))
		}
	}()
	rig.Eventually(o, "nothing is half done", func() bool {
		live, removed = o.list(), o.list("--removed")
		return len(live)+len(removed) <= 1 && !slices.ContainsFunc(live, func(s protocol.Sandbox) bool {
			return s.State != protocol.StateRunning && s.State != protocol.StateStopped
		}) && o.host().Runs == 0 && o.host().Sandboxes == o.instances() && o.instances() == countRunning(live)
	})
	if stays := o.verb != "rm" && o.verb != "merge"; succeeded && stays != (len(live) == 1) {
		o.Errorf("%s succeeded, and the sandboxes are %+v", o.verb, live)
	}
	if o.verb == "create" && len(live) == 1 {
		equal(o, "the files of a sandbox that is listed", o.sh(o.name, "git status --porcelain; cat README.md"), "# A project")
	} else if o.verb != "create" {
		o.judgeWork(len(live) == 0)
	}
	o.ok("rm", "--force", o.name)
	o.wantNoTrace()
}

func countRunning(sandboxes []protocol.Sandbox) int {
	return len(slices.DeleteFunc(slices.Clone(sandboxes), func(s protocol.Sandbox) bool { return s.State != protocol.StateRunning }))
}

func (o *ordeal) judgeWork(removed bool) {
	o.Helper()
	rig.Eventually(o, "your tree is at one commit", func() bool { return o.git("--no-optional-locks", "status", "--porcelain") == "" })
	if main := o.git("rev-parse", "main"); main != o.before && (o.verb != "merge" || main != o.work) {
		o.Errorf("main has moved to %s", main)
	}
	if removed {
		o.ok("restore", o.name)
	}
	equal(o, "the work", o.sh(o.name, "git merge-base --is-ancestor "+o.work+" HEAD && cat loose ~/kept "+o.name), "loose\nkept\n"+o.name)
	rig.Eventually(o, "the agent has ended", func() bool { return o.sleepers(o.name, "4321") == 0 })
	if runs := decode[protocol.Runs](o, o.ok("runs", "--json")).Runs; o.verb == "run" && len(runs) > 0 && runs[0].Status == protocol.RunRunning {
		o.Errorf("the run goes on: %+v", runs[0])
	}
	// An agent that is killed in the middle of a git command leaves that one's locks, as it would anywhere.
	o.sh(o.name, `find "$(git rev-parse --git-dir)" -name '*.lock' -exec rm {} +`)
	o.ok("merge", o.name, "--leave-uncommitted")
	equal(o, "the merged work", o.read(o.name), o.name+"\n")
}

// instances counts the world's sandboxes that really run.
func (w *world) instances() int {
	if !w.usesDocker() {
		return len(w.jails())
	}
	found, err := w.engine().ContainerList(w.Context(), container.ListOptions{Filters: filters.NewArgs(filters.Arg("label", "dev.berth.project="+w.project))})
	rig.Must(w, err)
	return len(found)
}

func allPids() (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// strays are the processes that work in one of the world's directories, as a git of a killed host would.
func (w *world) strays() (commands []string) {
	for _, pid := range allPids() {
		if dir, _ := os.Readlink(fmt.Sprintf("/proc/%d/cwd", pid)); strings.HasPrefix(dir, filepath.Dir(w.home)+"/") {
			commands = append(commands, commandLine(pid))
		}
	}
	return commands
}

// jails are the guests whose log is in this world, whatever berth has recorded.
func (w *world) jails() (pids []int) {
	for _, pid := range allPids() {
		if commandLine(pid) == "/.berth/berth\x00__guest\x00init\x00" {
			if log, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/2", pid)); strings.HasPrefix(log, w.berthHome) {
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

// wantNoTrace is for a world whose sandboxes have all been merged and purged.
func (w *world) wantNoTrace() {
	w.Helper()
	w.wantNothingLeft()
	rig.Eventually(w, "no process is left", func() bool { return len(w.jails())+len(w.strays()) == 0 })
	equal(w, "the refs", w.git("for-each-ref", "--format=%(refname)"), "refs/heads/main")
	equal(w, "the worktrees", strings.Count(w.git("worktree", "list", "--porcelain"), "worktree "), 1)
	equal(w, "the remotes", w.git("remote"), "")
	equal(w, "git's own check", w.git("fsck", "--no-dangling"), "")
	rig.Must(w, filepath.WalkDir(w.file(".git"), func(name string, _ fs.DirEntry, err error) error {
		if base := filepath.Base(name); strings.HasSuffix(base, ".lock") || strings.HasPrefix(base, "berth-") {
			w.Errorf("%s is left", name)
		}
		return err
	}))
	if mounts := rig.ReadFile(w, "/proc/self/mountinfo"); strings.Contains(mounts, filepath.Dir(w.home)+"/") {
		w.Errorf("a mount is left:\n%s", mounts)
	}
	if w.Failed() {
		w.FailNow()
	}
}
