package git_test

import (
	"fmt"
	"os"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

// These are config files that name the program ~/tool.
const (
	configuredHook = `[hook %q]
		command = ~/tool
		event = post-merge
		event = post-checkout
		event = post-index-change
		event = reference-transaction
		`
	configuredFilter = "[filter %q]\nclean = ~/tool\nsmudge = ~/tool\n"
)

// places are scripts that make the file ~/settings count in the worktree ~/linked, whose branch is side.
var places = map[string]string{
	"the user's config":        "cat ~/settings >> ~/.gitconfig",
	"the repository's config":  "cat ~/settings >> .git/config",
	"the worktree's config":    "git config extensions.worktreeConfig true; cp ~/settings .git/worktrees/linked/config.worktree",
	"an include":               "git config include.path ~/settings",
	"an include for a branch":  "git config --global includeIf.onbranch:side.path settings",
	"an include for worktrees": "git config --global 'includeIf.gitdir:**/worktrees/**.path' settings",
}

// wantToolNeverRuns does in a linked worktree what berth does on the host. afterOpen is a script that runs once the
// repository is open. Plain git must run the tool, or the test would show nothing.
func (p *project) wantToolNeverRuns(place, afterOpen string) {
	p.Helper()
	rig.WriteFile(p, p.home+"/tool", "#!/bin/sh\ntouch ~/ran; cat\n")
	p.sh(`git checkout -qb work; echo b > b.txt; git add b.txt; git commit -qm B; git checkout -q main
		git worktree add -qb side ~/linked; ` + place)
	repo := p.open().At(p.gitDir+"/worktrees/linked", p.home+"/linked")
	p.sh(afterOpen)
	for _, args := range [][]string{
		{"merge", "--ff-only", "work"}, {"read-tree", "--reset", "-u", "main"}, {"update-ref", "HEAD", "main"}, {"hash-object", "a.txt"},
	} {
		rig.Must(p, repo.Run(p.Context(), args...))
		if os.Remove(p.home+"/ran") == nil {
			p.Errorf("git %s ran the tool", args[0])
		}
	}
	p.sh("git -C ~/linked merge --ff-only work")
	equal(p, "the user's own git runs the tool", rig.Exists(p.home+"/ran"), true)
}

// wantDisarmed tries a kind of setting in every place, and under names that are easy to overlook.
func wantDisarmed(t *testing.T, path, settings string) {
	t.Parallel()
	try := func(what, name, place, afterOpen string) {
		t.Run(what, func(t *testing.T) {
			t.Parallel()
			p := newProjectOnPath(t, path)
			rig.WriteFile(t, p.home+"/settings", fmt.Sprintf(settings, name))
			rig.WriteFile(t, p.gitDir+"/info/attributes", "*.txt filter="+name+"\n")
			p.wantToolNeverRuns(place, afterOpen)
		})
	}
	for what, place := range places {
		try(what, "mine", place, "")
	}
	for _, name := range []string{"", "With.Dots=and"} {
		try("the name "+name, name, places["the repository's config"], "")
	}
	try("an included file that arrives later, as by a merge", "mine", "git config include.path ../team", "cp ~/settings team")
}

func TestNoHookOfTheConfigRuns(t *testing.T) {
	// Git has had these hooks since 2.54.
	wantDisarmed(t, rig.PathWithGit(t, "newest"), configuredHook)
}

func TestNoFilterRuns(t *testing.T) { wantDisarmed(t, rig.Path(t), configuredFilter) }

func TestNoHookFileOrMonitorRuns(t *testing.T) {
	t.Parallel()
	const hooks = "mkdir -p hooks; for hook in post-merge post-index-change reference-transaction; do cp ~/tool hooks/$hook; done"
	for _, place := range []string{
		"cd .git; " + hooks, "git config core.hooksPath ~/hooks; cd; " + hooks, "git config core.fsmonitor ~/tool",
	} {
		newProject(t).wantToolNeverRuns(place, "")
	}
}

func TestAMergeDriverIsReplacedByGitsOwn(t *testing.T) {
	t.Parallel()
	p := newProject(t)
	p.sh(`seq 9 > a.txt; git commit -qam Lines; git checkout -qb side; seq 10 > a.txt; git commit -qam End
		git checkout -q main; seq 0 9 > a.txt; git commit -qam Start
		echo '* merge=mine' > .git/info/attributes; git config merge.mine.driver 'touch ~/ran'`)
	overlay, err := p.open().Overlay(p.home+"/overlay", "")
	rig.Must(t, err)
	tree, _, err := overlay.MergeCommits(t.Context(), "main", "side")
	rig.Must(t, err)
	merged, err := overlay.Line(t.Context(), "cat-file", "blob", tree+":a.txt")
	rig.Must(t, err)
	equal(t, "the driver ran", rig.Exists(p.home+"/ran"), false)
	equal(t, "the merged file", merged, p.sh("seq 0 10"))
}
