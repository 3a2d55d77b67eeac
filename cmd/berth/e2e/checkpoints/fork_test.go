//go:build linux

package checkpoints_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestAForkIsIndependentAndLandsOnItsOwnBranch(t *testing.T) {
	t.Parallel()
	for _, checkout := range []string{"worktree", "clone", "shared"} {
		t.Run(checkout, func(t *testing.T) {
			w := e2e.ParallelWorld(t, "native")
			source := w.Create("fix", checkout, "--env", "FLAG=kept")
			w.OK("net", "deny", "fix", "denied.example")
			w.Sh("fix", e2e.Commits("both")+`echo staged > staged; git add staged; ln -s "$PWD/both" ~/link`)
			id := w.Checkpoint("fix")
			w.Sh("fix", "git commit -qm Later")

			twin := e2e.Decode[protocol.Sandbox](t, w.OK("fork", "fix", "twin", "--from", id, "--json"))
			e2e.Equal(t, "its origin", *twin.ForkedFrom, protocol.ForkOrigin{Sandbox: "fix", SandboxID: source.ID, Checkpoint: id})
			e2e.Equal(t, "its branch and target", twin.Branch+" "+twin.Target, "berth/twin main")
			w.Fails(1, e2e.Argv("fork fix twin"), "already")
			if checkout == "shared" {
				w.Git("reset", "-q", "--hard", "HEAD~")
			}
			w.OK("rm", "--force", "fix")
			e2e.Equal(t, "what it has", e2e.OneLine(w.Sh("twin", "git status -sb; cat ~/link; echo $FLAG")), "## berth/twin A staged both kept")
			e2e.WantIn(t, w.OK("net", "deny", "twin"), "denied.example")
			w.Sh("twin", "git commit -qm Twin")
			w.OK("merge", "twin")
			e2e.Equal(t, "what has landed", w.Git("log", "--format=%s"), "Twin\nboth\nBegin")
			w.Rewind("twin", w.History("twin")[0].ID)
			e2e.Equal(t, "as it was forked", w.Sh("twin", "git status --short"), "A  staged")
		})
	}
}

func TestAForkOnAnotherBackend(t *testing.T) {
	w := e2e.ParallelWorld(t, "docker")
	for _, checkout := range []string{"worktree", "clone"} {
		w.Create(checkout, checkout, "--backend", "native")
		w.Sh(checkout, e2e.Commits("work")+"echo loose | tee loose ~/note > /tmp/note")
		boxed := w.OK("fork", checkout, "--backend", "docker")
		back := w.OK("fork", boxed, "--backend", "native")
		for name, backend := range map[string]string{boxed: "docker", back: "native"} {
			e2e.Equal(t, "the fork on "+backend, w.Inspect(name).Backend+" "+w.Status(name)+" "+w.Sh(name, "cat ~/note /tmp/note"),
				backend+" created loose, created work loose\nloose")
		}
	}
}

func TestAForkInTheMiddleOfARebaseCanFinishIt(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	w.Create("fix", "worktree")
	w.Sh("fix", e2e.Commits("clash")+"git worktree add -q --detach side")
	w.Commit("clash", "theirs\n")
	w.Run("update", "fix", "--rebase")
	w.OK("fork", "fix", "twin")
	w.OK("rm", "--force", "fix")
	w.Sh("twin", "git worktree remove side && echo solved > clash && git add clash && GIT_EDITOR=true git rebase --continue")
	e2e.Equal(t, "the host's branch", w.Git("show", "berth/twin:clash"), "solved")
}

func TestAForkOfAnExpiredSandboxWithSubmodules(t *testing.T) {
	w := expiringWorld(t)
	w.Git("-c", "protocol.file.allow=always", "submodule", "add", "-q", w.NewRepo("library"), "lib")
	w.Git("commit", "-qm", "Add a library")
	for _, checkout := range []string{"worktree", "clone"} {
		w.Create("fix", checkout)
		w.Sh("fix", "cd lib; "+e2e.Commits(checkout)+"echo loose > loose; cd ..; git commit -qam Newer")
		want := w.Sh("fix", "git log -1 --format=%H; git submodule status; git -C lib status --short")
		w.Expire("fix")
		for _, args := range []string{"fork fix twin", "restore fix"} {
			name := w.OK(e2e.Argv(args)...)
			got := w.Sh(name, "git log -1 --format=%H; git submodule status; git -C lib status --short")
			e2e.Equal(t, "after "+args, strings.Fields(got)[1]+got[strings.LastIndex(got, "\n"):], strings.Fields(want)[1]+"\n?? loose")
		}
		w.OK("rm", "--force", "fix", "twin")
	}
}

func TestAForkGetsNeitherHiddenFilesNorAnotherSandboxsCheckpoints(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	rig.WriteFile(t, w.File("secret"), "the user's")
	w.Create("here", "shared")
	id := w.Checkpoint("here")
	w.ConfigureProject("hide = ['secret']")
	w.OK("fork", "here", "twin", "--from", id)
	e2e.Equal(t, "the hidden file", w.Sh("twin", "cat secret 2>/dev/null; true"), "")
	w.Fails(1, []string{"rewind", "twin", id}, "twin has no checkpoint")
	e2e.Equal(t, "the store, from inside", w.Run("exec", "twin", "--", "ls", w.State("checkpoints")).Code != 0, true)
}

func TestAForkOfADirectoryThatIsNoRepository(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	plain := w.In(w.Home + "/plain")
	rig.WriteFile(t, plain.File("file"), "mine")
	plain.Create("here", "shared")
	twin := plain.Inspect(plain.OK("fork", "here"))
	e2e.Equal(t, "the fork", fmt.Sprint(twin.Checkout, " ", plain.Sh(twin.Name, "cat file")), "mountless mine")
}

func TestAForkFromBeforeAnUpdateOrAMergeHasTheBaseOfThatTime(t *testing.T) {
	w := e2e.ParallelWorld(t, "native")
	for _, checkout := range []string{"worktree", "clone"} {
		w.Create(checkout, checkout)
		w.Sh(checkout, "touch loose")
		id := w.Checkpoint(checkout)
		w.Commit("theirs-"+checkout, "text\n")
		w.OK("update", checkout)
		e2e.Equal(t, "after an update", w.Status(w.OK("fork", checkout, "--from", id)), "created loose")
		w.Sh(checkout, "rm loose; "+e2e.Commits("ours-"+checkout))
		w.OK("merge", checkout)
		e2e.Equal(t, "after a merge", w.Status(w.OK("fork", checkout, "--from", id)), "created loose")
	}
}
