package git_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// project is a real repository with one commit, and a user who has a home of their own.
type project struct {
	*testing.T
	home, tree, gitDir string
	env                protocol.Env
}

func newProject(t *testing.T) *project { return newProjectOnPath(t, rig.Path(t)) }

func newProjectOnPath(t *testing.T, path string) *project {
	t.Helper()
	home, err := filepath.EvalSymlinks(t.TempDir())
	rig.Must(t, err)
	p := &project{T: t, home: home, tree: home + "/project", gitDir: home + "/project/.git"}
	p.env = protocol.Env{"HOME=" + home, "PATH=" + path, "GIT_CONFIG_NOSYSTEM=1"}
	rig.WriteFile(t, home+"/.gitconfig", "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n")
	rig.WriteFile(t, p.tree+"/a.txt", "a\n")
	p.sh("git init -q; git add .; git commit -qm Begin")
	return p
}

// sh runs a script in the work tree, as the user would.
func (p *project) sh(script string) string {
	p.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = p.tree, p.env
	output, err := cmd.CombinedOutput()
	if err != nil {
		p.Fatalf("%s: %v\n%s", script, err, output)
	}
	return strings.TrimSpace(string(output))
}

func (p *project) open() *git.Host {
	p.Helper()
	host, err := git.Open(p.Context(), backends.Caller{Env: p.env}, p.gitDir)
	rig.Must(p, err)
	return host
}

func equal(t testing.TB, what string, got, want any) {
	t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("%s: got %q, want %q", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func TestUpdatesHappenTogetherOrNotAtAll(t *testing.T) {
	t.Parallel()
	p := newProject(t)
	first := p.sh("git rev-parse HEAD")
	second := p.sh("git commit -q --allow-empty -m Second; git rev-parse HEAD")
	host := p.open()

	err := host.UpdateRefs(t.Context(), "test", git.Set("refs/heads/new", first), git.Move("refs/heads/main", first, first))
	equal(t, "a move from an old value fails", err != nil, true)
	refs, err := host.Refs(t.Context())
	rig.Must(t, err)
	equal(t, "the refs after that", refs, []git.Ref{{Name: "refs/heads/main", ID: second}})

	rig.Must(t, host.UpdateRefs(t.Context(), "test", git.Move("refs/heads/new", "", second), git.Move("refs/heads/main", second, first)))
	equal(t, "the refs", p.sh("git rev-parse main new"), first+"\n"+second)
}

func TestAnUpdateWaitsForAnotherGitThatHoldsAllRefs(t *testing.T) {
	t.Parallel()
	locks := map[string]string{"files": "packed-refs.lock"}
	if strings.Contains(strings.ToLower(newProject(t).sh("git help --config")), "reftable.locktimeout") {
		locks["reftable"] = "reftable/tables.list.lock"
	}
	for format, lock := range locks {
		t.Run(format, func(t *testing.T) {
			t.Parallel()
			p := newProject(t)
			p.sh("rm -rf .git; GIT_DEFAULT_REF_FORMAT=" + format + " git init -q; git add .; git commit -qm Begin; git branch old")
			old := git.Ref{Name: "refs/heads/old", ID: p.sh("git rev-parse old")}
			host := p.open()
			rig.WriteFile(t, filepath.Join(p.gitDir, lock), "")
			// By itself, git gives up after a second.
			release := time.AfterFunc(1500*time.Millisecond, func() { _ = os.Remove(filepath.Join(p.gitDir, lock)) })
			defer release.Stop()

			rig.Must(t, host.UpdateRefs(t.Context(), "test", git.Delete(old)))
			equal(t, "the branches", p.sh("git branch"), "* main")
		})
	}
}

func TestARevisionThatNamesNothingIsNoError(t *testing.T) {
	t.Parallel()
	p := newProject(t)
	host := p.open()
	for revision, want := range map[string]string{"main": p.sh("git rev-parse HEAD"), "absent": "", "--all": ""} {
		id, err := host.Commit(t.Context(), revision)
		rig.Must(t, err)
		equal(t, revision, id, want)
	}
}

func TestAMergeGivesATreeOrTheConflicts(t *testing.T) {
	t.Parallel()
	p := newProject(t)
	p.sh(`git checkout -qb clean; echo b > b.txt; git add .; git commit -qm B
		git checkout -qb clash main; echo theirs > a.txt; git commit -qam Theirs
		git checkout -q main; echo ours > a.txt; git commit -qam Ours`)
	host, err := p.open().Overlay(p.home+"/overlay", "")
	rig.Must(t, err)

	tree, conflicts, err := host.MergeCommits(t.Context(), "main", "clean")
	rig.Must(t, err)
	equal(t, "the conflicts of a clean merge", len(conflicts), 0)
	differences, err := host.Differences(t.Context(), "main", tree)
	rig.Must(t, err)
	if len(differences) != 1 || differences[0].Path != "b.txt" || differences[0].Old.Exists() {
		t.Errorf("the merge brings %+v", differences)
	}

	_, conflicts, err = host.MergeCommits(t.Context(), "main", "clash")
	rig.Must(t, err)
	equal(t, "the conflicts", conflicts, []string{"a.txt"})
}

func TestStatusStagesNeitherADroppedFileNorARepository(t *testing.T) {
	t.Parallel()
	p := newProject(t)
	p.sh(`echo x > dropped; git add .; git commit -qm More; git rm -q --cached dropped; echo dropped > .git/info/exclude
		echo more >> a.txt; echo new > 'new file'; git init -q nested`)
	status, err := p.open().At(p.gitDir, p.tree).Status(t.Context())
	rig.Must(t, err)
	equal(t, "all", slices.Sorted(slices.Values(status.Paths())), []string{"a.txt", "dropped", "nested/", "new file"})
	equal(t, "to stage", status.ToAdd(), []string{"a.txt", "new file"})
}

func TestHistoryTravelsBothWaysAndIsChecked(t *testing.T) {
	t.Parallel()
	near, far := newProject(t), newProject(t)
	const commit = "echo $HOME > b.txt; git add .; git commit -qm B; git rev-parse HEAD"
	ours, theirs := near.sh(commit), far.sh(commit)
	host, other := near.open(), far.open().Repo

	rig.Must(t, host.Send(t.Context(), other, []string{ours}, nil))
	equal(t, "what was sent", far.sh("git show "+ours+":b.txt"), near.home)
	rig.Must(t, host.Receive(t.Context(), other, []string{theirs}, []string{ours}))
	equal(t, "what was received", near.sh("git show "+theirs+":b.txt"), far.home)

	malformed := far.sh(`git commit-tree -m Bad $(printf '100644 blob %s\t.git\n' $(git rev-parse HEAD:b.txt) | git mktree)`)
	if err := host.Receive(t.Context(), other, []string{malformed}, nil); err == nil || !strings.Contains(err.Error(), "hasDotgit") {
		t.Errorf("a tree that holds .git: %v", err)
	}
}

func TestASectionComesAndGoesWithoutATrace(t *testing.T) {
	t.Parallel()
	p := newProject(t)
	path := p.gitDir + "/config"
	before, err := os.Stat(path)
	rig.Must(t, err)
	text, host := rig.ReadFile(t, path), p.open()

	const value = "a \"quoted\" \\ value\nof two lines"
	rig.Must(t, host.AddSection(t.Context(), git.Config{{"remote.with.dots.url", value}}))
	equal(t, "the value", p.sh("git config remote.with.dots.url"), value)
	for range 2 {
		rig.Must(t, host.RemoveSection(t.Context(), "remote.with.dots"))
	}
	equal(t, "the config", rig.ReadFile(t, path), text)
	after, err := os.Stat(path)
	rig.Must(t, err)
	equal(t, "it is the same file, so a mount on it stays", os.SameFile(before, after), true)
}

func TestManySectionsAreRemovedAtOnce(t *testing.T) {
	t.Parallel()
	p := newProject(t)
	text, host := rig.ReadFile(t, p.gitDir+"/config"), p.open()
	const count = 120
	for i := range count {
		rig.Must(t, host.AddSection(t.Context(), git.Config{{fmt.Sprintf("s.%d.a", i), "b"}}))
	}
	var removing sync.WaitGroup
	for i := range count {
		removing.Go(func() { equal(t, "the error", host.RemoveSection(t.Context(), fmt.Sprint("s.", i)), nil) })
	}
	removing.Wait()
	equal(t, "the config", rig.ReadFile(t, p.gitDir+"/config"), text)
}

func TestARedirectedRepositoryIsRefused(t *testing.T) {
	t.Parallel()
	for _, script := range []string{"echo ../../other > .git/commondir", "mv .git ../moved; ln -s ../moved .git"} {
		p := newProject(t)
		p.sh(script)
		_, err := git.Open(t.Context(), backends.Caller{Env: p.env}, p.gitDir)
		equal(t, "refused after "+script, protocol.IsKind(err, protocol.KindRefused), true)
	}
}
