package checkout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/git"
)

// GitSurvey is what git says of a sandbox's repositories. It can only clear files of being work: whatever a checkpoint holds
// that git does not speak for counts as work, wherever it is.
type GitSurvey struct {
	// Pending describes the work that a commit, a merge or a push has yet to take, and any check that failed.
	Pending []string
	// Dropped describes commits that only a reflog holds.
	Dropped []string

	// files has the absolute paths of those that are committed or named in Pending, and gitDirs the repositories that were read.
	files   map[string]bool
	gitDirs []string
	// uncommitted has the absolute paths of those in Pending.
	uncommitted []string
}

// bookkeeping matches the parts of a git directory that mean no more than its refs, reflogs and index do.
var bookkeeping = strings.Fields(`objects refs logs reftable lfs packed-refs HEAD index sharedindex.* ORIG_HEAD FETCH_HEAD AUTO_MERGE
	REBASE_HEAD COMMIT_EDITMSG MERGE_RR rr-cache shallow gc.* info/refs`)

// SpeaksFor reports whether the survey has dealt with a file, given by its absolute path.
func (s GitSurvey) SpeaksFor(file string) bool {
	return s.files[file] || slices.ContainsFunc(s.gitDirs, func(dir string) bool {
		return backends.Within(file, dir) && file != dir && fileset.Covers(bookkeeping, file[len(dir)+1:])
	})
}

// HasUncommittedBelow reports whether git status names a file in a directory.
func (s GitSurvey) HasUncommittedBelow(dir string) bool {
	return slices.ContainsFunc(s.uncommitted, func(file string) bool { return backends.Within(file, dir) })
}

// Unchecked describes a check for work that failed, as an item of a list of work.
func Unchecked(err error) string {
	causes := slices.Compact(slices.Sorted(strings.SplitSeq(err.Error(), "\n")))
	return "perhaps work that could not be checked (" + strings.Join(causes, "; ") + ")"
}

// SurveyGit fetches the commits that belong on the host, records them as Relied, and surveys the repositories.
func (c *Live) SurveyGit(ctx context.Context) GitSurvey {
	s := GitSurvey{files: map[string]bool{}}
	if c.SharesUserTree() {
		return s
	}
	c.Relied = nil
	_, err := c.fetch(ctx, false, func(f found) bool { return c.related(ctx, f) })
	all, findErr := c.repositories(ctx)
	errs := []error{cmp.Or(findErr, err)}
	all = append(all, c.treesOfTasks(ctx)...)
	for _, f := range all {
		err := errors.Join(c.surveyFiles(ctx, &s, f, all), c.surveyRefs(ctx, &s, f))
		isTask := isSideTree(c.TreeOf(f.Repo))
		if err == nil && (f.index >= 0 || isTask) {
			s.gitDirs = append(s.gitDirs, f.GitDir)
		}
		if isTask && f.linked {
			s.files[c.TreeOf(f.Repo)+"/.git"], s.files[f.GitDir+"/gitdir"], s.files[f.GitDir+"/commondir"] = true, true, true
		}
		errs = append(errs, err)
	}
	// Without git nothing is cleared, so the files speak for themselves.
	errs = slices.DeleteFunc(errs, func(err error) bool { return errors.Is(err, git.ErrNotInside) })
	if err := errors.Join(append(errs, c.Save(c.State))...); err != nil {
		s.Pending = append(s.Pending, Unchecked(err))
	}
	return s
}

// uncommitted returns what is uncommitted in a repository, without the other repositories that lie in it.
func (c *Live) uncommitted(ctx context.Context, f found, all []found) (git.Status, error) {
	status, err := c.tree(f.Repo).Uncommitted(ctx)
	status.Untracked = slices.DeleteFunc(status.Untracked, f.isOneOf(all))
	return status, err
}

func (f found) where() string {
	if f.Path == "." {
		return ""
	}
	return " in " + f.Path
}

func (c *Live) surveyFiles(ctx context.Context, s *GitSurvey, f found, all []found) error {
	status, err := c.uncommitted(ctx, f, all)
	if err != nil {
		return err
	}
	if paths := status.Paths(); len(paths) > 0 {
		s.Pending = append(s.Pending, "uncommitted files"+f.where()+": "+fileset.Summary(paths))
	}
	for _, name := range status.Paths() {
		file := path.Join(c.TreeOf(f.Repo), name)
		s.files[file], s.uncommitted = true, append(s.uncommitted, file)
	}
	// A letter other than H means that git was told not to look at the file.
	entries, err := c.inside(f.Repo).Fields(ctx, "ls-files", "-v", "-z")
	for _, entry := range entries {
		if name, looksAtIt := strings.CutPrefix(entry, "H "); looksAtIt {
			s.files[c.TreeOf(f.Repo)+"/"+name] = true
		}
	}
	return err
}

func (c *Live) surveyRefs(ctx context.Context, s *GitSurvey, f found) error {
	repo := c.inside(f.Repo)
	tips, _, err := c.tips(ctx, f)
	if err != nil {
		return err
	}
	h, _ := c.destination(ctx, f) // without one, the host has nothing
	for _, tip := range tips {
		if c.isSeeded(ctx, tip.ID) || isPushed(ctx, repo, tip.ID) || c.relyOnHost(ctx, h, f, tip) {
			continue
		}
		name := "the branch " + tip.Name
		if tip.Name == "detached" {
			name = "a detached HEAD"
		}
		s.Pending = append(s.Pending, fmt.Sprintf("commits on %s%s (%.12s)", name, f.where(), tip.ID))
	}
	if f.linked {
		return nil // the rest is that of the main work tree
	}
	if h != nil && c.HasWorktree() {
		s.Pending = append(s.Pending, c.surveyEntry(ctx, h, f, tips)...)
	}
	if err := c.surveyOtherRefs(ctx, s, h, f); err != nil {
		return err
	}
	seeds := "^" + strings.Join(append(c.allSeeds(ctx), "HEAD"), "\n^") + "\n" + c.replacedBySigned()
	dropped, err := repo.WithInput(seeds).Line(ctx, "rev-list", "-1", "--ignore-missing", "--reflog", "--stdin", "--not", "--all")
	if dropped != "" {
		s.Dropped = append(s.Dropped, fmt.Sprintf("commits that were amended or reset away%s (%.12s)", f.where(), dropped))
	}
	return err
}

// isPushed reports whether a remote has a commit. It is false if git fails.
func isPushed(ctx context.Context, repo git.Repo, id string) bool {
	holders, _ := repo.Refs(ctx, "--count=1", "--contains="+id, "refs/remotes/")
	return len(holders) > 0
}

// relyOnHost reports whether a tip is safe for now, because it is or will be on one of the host's branches. h may be nil.
func (c *Live) relyOnHost(ctx context.Context, h *git.Host, f found, tip git.Ref) bool {
	if h == nil {
		return false
	}
	c.Relied = append(c.Relied, Reliance{h.Dir, tip.ID})
	own := tip.Name == c.branchOf(f.Repo)
	if own && c.followsBranch() {
		if at, _ := h.Commit(ctx, git.Heads+c.Branch); at == tip.ID {
			return true
		}
	}
	// Removal copies a clone's own branch to the host. A released one may have been merged and deleted.
	return tip.ID == f.Base || own && !c.followsBranch() || hostrepo.OnBranch(ctx, h, tip.ID) ||
		(!own || c.isReleased()) && c.isMerged(ctx, h, tip.ID)
}

// surveyOtherRefs names the refs that are no branch, of whatever kind, unless the host has the same. h may be nil.
func (c *Live) surveyOtherRefs(ctx context.Context, s *GitSurvey, h *git.Host, f found) error {
	repo := c.inside(f.Repo)
	refs, err := repo.Refs(ctx)
	refs = slices.DeleteFunc(refs, func(ref git.Ref) bool {
		return strings.HasPrefix(ref.Name, git.Heads) || strings.HasPrefix(ref.Name, "refs/remotes/")
	})
	known := map[git.Ref]bool{}
	if h != nil && len(refs) > 0 {
		tags, _ := h.Refs(ctx, "refs/tags/") // what cannot be shown is work
		for _, tag := range tags {
			known[tag] = true
		}
	}
	// A repository that was cloned from a URL got from there the tags of the commits that its remotes have.
	if f.CommonDir == "" && len(refs) > 0 {
		remotes, _ := repo.Refs(ctx, "--count=200", "refs/remotes/")
		args := []string{"refs/tags/"}
		for _, remote := range remotes {
			args = append(args, "--merged="+remote.ID)
		}
		if tags, err := repo.Refs(ctx, args...); err == nil && len(remotes) > 0 {
			for _, tag := range tags {
				known[tag] = true
			}
		}
	}
	var names []string
	for _, ref := range refs {
		switch {
		case ref.Name == stashRef:
			s.Pending = append(s.Pending, "a stash"+f.where())
		case !known[ref]:
			names = append(names, strings.TrimPrefix(ref.Name, "refs/"))
		}
	}
	if len(names) > 0 {
		s.Pending = append(s.Pending, "refs"+f.where()+": "+fileset.Summary(names))
	}
	return err
}

// surveyEntry describes what the user has done with git in the sandbox's worktree, on the host.
func (c *Live) surveyEntry(ctx context.Context, h *git.Host, f found, tips []git.Ref) (work []string) {
	dir := c.Repos[f.index].entry()
	if !fileset.Exists(path.Join(dir, "HEAD")) {
		return nil
	}
	entry := h.At(dir, "")
	head, err := entry.Commit(ctx, "HEAD")
	if err != nil {
		return []string{Unchecked(err)}
	}
	if head == "" {
		return nil
	}
	judged := slices.ContainsFunc(tips, func(tip git.Ref) bool { return tip.ID == head })
	if !judged && !f.Submodule && !hostrepo.OnBranch(ctx, h, head) {
		work = append(work, fmt.Sprintf("your own commits on the detached HEAD of its worktree (%.12s)", head))
	}
	staged, err := entry.Fields(ctx, "diff-index", "--cached", "--name-only", "-z", head, "--")
	if err != nil {
		return append(work, Unchecked(err))
	}
	if len(staged) > 0 {
		work = append(work, "what you have staged in its worktree"+f.where()+": "+fileset.Summary(staged))
	}
	return work
}
