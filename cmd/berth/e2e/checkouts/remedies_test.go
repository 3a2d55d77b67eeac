//go:build linux

package checkouts_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

var printedCommand = regexp.MustCompile("`((?:berth|git|rm) [^`]*)`")

func commandsIn(text string) (commands []string) {
	for _, match := range printedCommand.FindAllStringSubmatch(text, -1) {
		commands = append(commands, match[1])
	}
	return commands
}

// runRemedy runs the n-th command of a hint in a shell, from a subdirectory.
func (c checkedOut) runRemedy(hint string, n int) e2e.Outcome {
	c.Helper()
	return c.Finish(c.Program("sh", "-c", `cd src; berth() { "$0" "$@"; }; `+commandsIn(hint)[n], c.Berth))
}

const (
	clash    = "sed -i s/^1$/theirs/ lines; git commit -qam Theirs; echo a > a; git add a; git commit -qm A; "
	userSide = "sed -i s/^1$/ours/ lines; echo user > user; git add .; git commit -qm Ours"
)

// A remedy must work as it is printed and as data, and must leave the sandbox out of the state that it was offered for.
func TestEveryRemedyWorks(t *testing.T) {
	t.Parallel()
	for name, state := range map[string]struct{ user, inside, berth, then, request string }{
		"a conflict":          {user: userSide, inside: clash},
		"a merge":             {user: userSide, inside: clash, berth: "update fix"},
		"a solved merge":      {user: userSide, inside: clash, berth: "update fix", then: "echo solved > lines"},
		"a rebase":            {user: userSide, inside: clash, berth: "update fix --rebase"},
		"a solved rebase":     {user: userSide, inside: clash, berth: "update fix --rebase", then: "echo solved > lines"},
		"a stash":             {user: userSide, inside: "sed -i s/^1$/theirs/ lines", berth: "update fix"},
		"a cherry-pick":       {inside: clash + "echo 0 > lines; git commit -qam Zero; ! git cherry-pick HEAD~2"},
		"a bisection":         {inside: clash + "git bisect start HEAD HEAD~2"},
		"markers":             {inside: `printf '<<<<<<< HEAD\n=======\n>>>>>>> main\n' > "it's here"; git add .; git commit -qm Markers`},
		"a submodule":         {inside: "git init -q ~/lib; git -C ~/lib commit -q --allow-empty -m L; git -c protocol.file.allow=always submodule -q add ~/lib lib; cd lib; " + e2e.Commits("new") + "cd ..; git commit -qam Lib"},
		"a secret":            {user: "echo '*.env filter=git-crypt' > .git/info/attributes", inside: e2e.Commits("a.env")},
		"uncommitted files":   {inside: e2e.Commits("a") + "echo b > b"},
		"a risky file":        {inside: e2e.Commits(".envrc")},
		"a lost target":       {user: "git switch -qc other; git branch -qD main", inside: e2e.Commits("a")},
		"a file in the way":   {user: userSide, inside: "echo mine > user", request: "update"},
		"a changed revision":  {inside: e2e.Commits("a"), request: "merge --if-revision 0"},
		"another's branch":    {user: "git init -q --bare ../origin; git remote add origin ../origin; git push -q origin main $(git commit-tree -p HEAD -m Other HEAD^{tree}):refs/heads/berth/fix", inside: e2e.Commits("a"), request: "push"},
		"a mistyped path":     {inside: e2e.Commits("a"), request: "discard nothing"},
		"an unrelated branch": {inside: "git checkout -q --orphan new; git commit -qm New"},
	} {
		t.Run(name, func(t *testing.T) {
			c := worktreeWithFiles(t)
			c.work(state.inside + "\ntrue")
			c.Script(state.user)
			if state.berth != "" {
				c.Run(e2e.Argv(state.berth)...)
				c.work(state.then + "\ntrue")
			}
			verb, flags, _ := strings.Cut(state.request, " ")
			params := map[string]e2e.Obj{"--if-revision 0": {"ifRevision": "0"}, "nothing": {"paths": []string{"nothing"}}, "": {}}[flags]
			params["sandbox"] = "fix"
			method := "changes/" + map[bool]string{true: "merge", false: verb}[verb == ""]
			e, start, head := c.Editor(), c.Checkpoint("fix"), c.Git("rev-parse", "HEAD")
			refuse := func() (string, protocol.ErrorData) {
				refused := e.Reply(e.Request(method, params)).Error
				if refused == nil {
					return "", protocol.ErrorData{}
				}
				return refused.Message, refused.Data
			}
			message, data := refuse()
			if len(commandsIn(data.Hint))+len(data.Actions) == 0 {
				t.Fatalf("%q has no remedy", message)
			}
			check := func(remedy string) {
				onlyLooks := regexp.MustCompile("status|diff|list|fetch|apply|[pP]ush|without them").MatchString(remedy)
				if now, _ := refuse(); now == message && !onlyLooks {
					t.Errorf("after %s: still %s", remedy, now)
				}
				c.Script("git reset -q --hard " + head + "; git clean -qfd")
				c.Rewind("fix", start)
			}
			for n, command := range commandsIn(data.Hint) {
				if got := c.runRemedy(data.Hint, n); got.Code != 0 && !strings.HasPrefix(got.Stdout, "conflict ") {
					t.Errorf("%s: %+v", command, got)
				}
				check(command)
			}
			for _, action := range data.Actions {
				e.Call(action.Method, action.Params)
				check(action.Method + ": " + action.Title)
			}
		})
	}
}

func TestEveryRemedyOfARunThatCouldNotMergeWorks(t *testing.T) {
	t.Parallel()
	for name, prompt := range map[string]string{
		"uncommitted": e2e.Commits("a") + "echo b > b", "risky": e2e.Commits(".envrc"), "no signal": e2e.Commits("a") + "# <promise>COMPLETE</promise>",
	} {
		t.Run(name, func(t *testing.T) {
			c := checkedOut{World: e2e.ScriptedWorld(t)}
			for n, commands := 0, 1; n < commands; n++ {
				head := c.Git("rev-parse", "HEAD")
				run := c.AgentRun("--merge", "-p", prompt)
				commands = len(commandsIn(run.Hint))
				e2e.Equal(t, "the status of "+commandsIn(run.Hint)[n], c.runRemedy(run.Hint, n).Code, 0)
				c.Git("reset", "-q", "--hard", head)
			}
		})
	}
}

func TestAnUnfinishedOperationIsShownAndNeverLands(t *testing.T) {
	w := e2e.ScriptedWorld(t)
	withFiles(w)
	head := w.Git("rev-parse", "HEAD")
	run := w.AgentRun("--merge", "-p", e2e.Commits("a")+e2e.Commits("b")+e2e.Commits("c")+"git rebase -q --exec false HEAD~3 2>/dev/null || true")
	run.Want(protocol.RunFailed, "not merged", "rebase")
	e2e.Equal(t, "the operation", w.Inspect(run.ID).Operation.Kind, "rebase")
	for _, verb := range []string{"merge", "apply"} {
		w.Fails(1, []string{verb, run.ID})
	}
	e2e.Equal(t, "the target", w.Git("rev-parse", "HEAD")+w.Git("status", "--short"), head)
	w.OK("update", run.ID, "--abort")
	e2e.Equal(t, "after the abort", fmt.Sprint(w.Inspect(run.ID).Operation, w.Status(run.ID)), "<nil>created a, created b, created c")
	w.Sh(run.ID, "git bisect start")
	rig.Eventually(t, "the operation that a command has left", func() bool { return w.Inspect(run.ID).Operation != nil })
}

func TestAConflictHasOnePathFromStartToEnd(t *testing.T) {
	onEachKind(t, withFiles, func(c checkedOut) {
		c.work(clash + "echo dirty >> script")
		c.Script(userSide)
		before := c.work("git rev-parse HEAD; git status --short; cat lines")
		for _, flag := range []string{"--rebase", "--rebase=false"} {
			c.Run("update", "fix", flag)
			c.work("echo half-solved >> lines")
			c.OK("update", "fix", "--abort")
			e2e.Equal(c, "after an abort", c.work("git rev-parse HEAD; git status --short; cat lines"), before)
		}
		c.refuses("update fix --abort", "not in the middle")

		c.Run("update", "fix")
		e2e.Equal(c, "the operation", fmt.Sprint(*c.listing().Operation), "{merge ["+c.prefix+"lines]}")
		e2e.Equal(c, "the work", c.shown(), "commit A, commit Theirs, a +1 -0, lines +4 -0 conflicted")
		c.refuses("merge fix --commit", "not solved")
		c.refuses("apply fix", "not solved")
		c.work("sed -i '/^[<=>]/d' lines")
		e2e.Equal(c, "once the markers are gone", c.shown(), "commit A, commit Theirs, a +1 -0, lines +1 -0")
		c.Fails(1, e2e.Argv("merge fix --commit"), "`berth update fix` finishes it") // the stashed edit would be missing
		c.OK("update", "fix")
		c.OK("merge", "fix", "--commit")
		e2e.Equal(c, "the files", c.Read("lines")[:12]+c.Read("script")+c.shown(), "theirs\nours\necho\ndirty\n")
	})
}

func TestAFileWithoutMarkersIsSolvedForAMerge(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work(clash)
	c.Script(userSide)
	c.Run("update", "fix")
	c.work("sed -i '/^[<=>]/d' lines")
	c.OK("merge", "fix", "--commit")
	e2e.Equal(t, "the file", c.Read("lines")[:12], "theirs\nours\n")
}

func TestAbortingTheAgentsOwnOperationLeavesItsOtherWork(t *testing.T) {
	c := worktreeWithFiles(t)
	c.Commit("meanwhile", "")
	c.OK("update", "fix")
	c.work("git switch -qc side; sed -i s/^1$/side/ lines; git commit -qam Side; git switch -q -; " + e2e.Commits("later"))
	before := c.work("git rev-parse HEAD; sed -i s/^1$/dirty/ lines; git merge -q --no-edit --autostash side >/dev/null 2>&1 || true")
	c.OK("update", "fix", "--abort")
	e2e.Equal(t, "the commit before the merge", c.work("git rev-parse HEAD~1; git stash clear; git reset -q --hard HEAD~1"), before)

	c.work("sed -i s/^1$/own/ lines; git commit -qam Own; echo dirty >> script; ! git merge side >/dev/null")
	e2e.WantIn(t, c.Run("update", "fix", "--abort").Stderr, "berth rewind fix")
	e2e.Equal(t, "what is uncommitted", c.work("git status --short"), "M script")
}

func TestCommittedMarkersDoNotLandButTheirLookalikesDo(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work(clash)
	c.Commit("fixture", "<<<<<<< a\n=======\n>>>>>>> b\n"+tenLines)
	c.Script(userSide)
	c.Run("update", "fix")
	c.work("git commit -qam Solved")
	c.refuses("merge fix", "markers", "lines")
	c.refuses("apply fix", "markers", "lines")
	c.work(`sed -i '/^[<=>]/d' lines; git mv fixture moved; echo 11 >> moved; printf 'Heading\n=======\n>>>>>>>\n' > doc.rst
		cp moved sample; echo 'sample conflict-marker-size=32' > .gitattributes`)
	c.OK("merge", "fix", "--commit")
}

func TestAConflictWithoutMarkersIsNotSolvedByItself(t *testing.T) {
	t.Parallel()
	for name, sides := range map[string][2]string{
		"deleted":      {clash, "git rm -q lines; git commit -qm Gone"},
		"binary":       {`printf 'a\0' > lines`, userSide},
		"never merged": {"echo 'lines -merge' > .gitattributes; git add .; " + clash, userSide},
	} {
		t.Run(name, func(t *testing.T) {
			c := worktreeWithFiles(t)
			c.work(sides[0] + "\ntrue")
			c.Script(sides[1])
			c.Run("update", "fix")
			c.refuses("merge fix --commit", "not solved", "lines")
			c.work("echo solved > lines")
			c.OK("merge", "fix", "--commit")
		})
	}
}

func TestAnUpdateKeepsUncommittedWorkThroughItsConflicts(t *testing.T) {
	c := worktreeWithFiles(t)
	c.work("sed -i s/^1$/theirs/ lines; echo user > user")
	c.Script(userSide)
	head := c.work("git rev-parse HEAD")
	e2e.Equal(t, "the update", c.Run("update", "fix").Stdout, "conflict lines\n")
	c.OK("update", "fix", "--abort")
	e2e.Equal(t, "after an abort", c.work("git rev-parse HEAD; head -1 lines; git stash list"), head+"\ntheirs")
	c.Run("update", "fix")
	c.work("sed -i '/^[<=>]/d' lines")
	c.OK("update", "fix")
	e2e.Equal(t, "after it is solved", c.shown()+c.work("git stash list"), "lines +1 -0 uncommitted")
}
