//go:build linux

package faults_test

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
	"github.com/berth/berth/cmd/berth/e2e"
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
	*e2e.World
	verb, checkout, name string
	// before is the host's main, and work the sandbox's commit.
	before, work string
}

func prepareOrdeal(w *e2e.World, n int, verb, checkout string) *ordeal {
	w.Helper()
	o := &ordeal{World: w, verb: verb, checkout: checkout, name: fmt.Sprint(verb, n), before: w.Git("rev-parse", "main")}
	if verb != "create" {
		w.Create(o.name, checkout)
		o.work = w.Sh(o.name, e2e.Commits(o.name)+"echo loose > loose; echo kept > ~/kept; git rev-parse HEAD")
	}
	return o
}

func (o *ordeal) args() []string {
	return append([]string{o.verb, o.name}, map[string][]string{
		"create": {"--checkout", o.checkout},
		"run":    {"--prompt", "sleep 4321 & " + e2e.Commits(o.name+"-agent") + "kill $!"},
		"merge":  {"--leave-uncommitted", "--rm"},
	}[o.verb]...)
}

// judge checks what must hold after any fault, and then that taking the work and removing the sandbox leaves nothing.
func (o *ordeal) judge(succeeded bool) {
	o.Helper()
	var live, removed []protocol.Sandbox
	defer func() {
		if o.Failed() {
			o.Logf("listed were %+v, and removed %+v\nthe host's log:\n%s", live, removed, rig.ReadFile(o, o.State("host.log")))
		}
	}()
	rig.Eventually(o, "nothing is half done", func() bool {
		live, removed = o.List(), o.List("--removed")
		return len(live)+len(removed) <= 1 && !slices.ContainsFunc(live, func(s protocol.Sandbox) bool {
			return s.State != protocol.StateRunning && s.State != protocol.StateStopped
		}) && o.Host().Runs == 0 && o.Host().Sandboxes == instances(o.World) && instances(o.World) == countRunning(live)
	})
	if stays := o.verb != "rm" && o.verb != "merge"; succeeded && stays != (len(live) == 1) {
		o.Errorf("%s succeeded, and the sandboxes are %+v", o.verb, live)
	}
	if o.verb == "create" && len(live) == 1 {
		e2e.Equal(o, "the files of a sandbox that is listed", o.Sh(o.name, "git status --porcelain; cat README.md"), "# A project")
	} else if o.verb != "create" {
		o.judgeWork(len(live) == 0)
	}
	o.OK("rm", "--force", o.name)
	wantNoTrace(o.World)
}

func countRunning(sandboxes []protocol.Sandbox) int {
	return len(slices.DeleteFunc(slices.Clone(sandboxes), func(s protocol.Sandbox) bool { return s.State != protocol.StateRunning }))
}

func (o *ordeal) judgeWork(removed bool) {
	o.Helper()
	rig.Eventually(o, "your tree is at one commit", func() bool { return o.Git("--no-optional-locks", "status", "--porcelain") == "" })
	if main := o.Git("rev-parse", "main"); main != o.before && (o.verb != "merge" || main != o.work) {
		o.Errorf("main has moved to %s", main)
	}
	if removed {
		o.OK("restore", o.name)
	}
	e2e.Equal(o, "the work", o.Sh(o.name, "git merge-base --is-ancestor "+o.work+" HEAD && cat loose ~/kept "+o.name),
		"loose\nkept\n"+o.name)
	rig.Eventually(o, "the agent has ended", func() bool { return o.Sleepers(o.name, "4321") == 0 })
	if runs := e2e.Decode[protocol.Runs](o, o.OK("runs", "--json")).Runs; o.verb == "run" && len(runs) > 0 &&
		runs[0].Status == protocol.RunRunning {
		o.Errorf("the run goes on: %+v", runs[0])
	}
	// An agent that is killed in the middle of a git command leaves that one's locks, as it would anywhere.
	o.Sh(o.name, `find "$(git rev-parse --git-dir)" -name '*.lock' -exec rm {} +`)
	o.OK("merge", o.name, "--leave-uncommitted")
	e2e.Equal(o, "the merged work", o.Read(o.name), o.name+"\n")
}

// instances counts the world's sandboxes that really run.
func instances(w *e2e.World) int {
	if !w.UsesDocker() {
		return len(w.Jails())
	}
	found, err := w.Engine().ContainerList(w.Context(),
		container.ListOptions{Filters: filters.NewArgs(filters.Arg("label", "dev.berth.project="+w.Project))})
	rig.Must(w, err)
	return len(found)
}

// strays are the processes that work in one of the world's directories, as a git of a killed host would.
func strays(w *e2e.World) (commands []string) {
	for _, pid := range e2e.AllPids() {
		if dir, _ := os.Readlink(fmt.Sprintf("/proc/%d/cwd", pid)); strings.HasPrefix(dir, filepath.Dir(w.Home)+"/") {
			commands = append(commands, e2e.CommandLine(pid))
		}
	}
	return commands
}

// wantNoTrace is for a world whose sandboxes have all been merged and purged.
func wantNoTrace(w *e2e.World) {
	w.Helper()
	w.WantNothingLeft()
	rig.Eventually(w, "no process is left", func() bool { return len(w.Jails())+len(strays(w)) == 0 })
	e2e.Equal(w, "the refs", w.Git("for-each-ref", "--format=%(refname)"), "refs/heads/main")
	e2e.Equal(w, "the worktrees", strings.Count(w.Git("worktree", "list", "--porcelain"), "worktree "), 1)
	e2e.Equal(w, "the remotes", w.Git("remote"), "")
	e2e.Equal(w, "git's own check", w.Git("fsck", "--no-dangling"), "")
	rig.Must(w, filepath.WalkDir(w.File(".git"), func(name string, _ fs.DirEntry, err error) error {
		if base := filepath.Base(name); strings.HasSuffix(base, ".lock") || strings.HasPrefix(base, "berth-") {
			w.Errorf("%s is left", name)
		}
		return err
	}))
	if mounts := rig.ReadFile(w, "/proc/self/mountinfo"); strings.Contains(mounts, filepath.Dir(w.Home)+"/") {
		w.Errorf("a mount is left:\n%s", mounts)
	}
	if w.Failed() {
		w.FailNow()
	}
}
