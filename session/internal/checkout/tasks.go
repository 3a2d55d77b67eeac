package checkout

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/landing"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
)

// maxOpenTasks bounds the git worktrees of one sandbox, and maxClosedTasks the tasks that it remembers after their worktrees have gone.
const maxOpenTasks, maxClosedTasks = 100, 200

// TaskTree is a git worktree inside, in which one task has a branch to itself.
type TaskTree struct {
	Branch string `json:"branch"`
	// OwnBranch says that berth made the branch, and so may delete it once it has landed.
	OwnBranch bool `json:"ownBranch,omitempty"`
	// Dir is the worktree, and Main the work tree that it was added to.
	Dir    string `json:"dir"`
	Main   string `json:"main"`
	Target string `json:"target,omitempty"`
	// Repos are the worktree and its submodules, with paths from Dir. There are none while the task is closed.
	Repos []Repo `json:"repos,omitempty"`
	// Populated is when it had got all its files, and zero until then.
	Populated time.Time `json:"populated,omitzero"`
	// StaleDeps says that its lock files may have changed since its dependencies were installed.
	StaleDeps bool `json:"staleDeps,omitempty"`
	// HasWork says that it had work which had not landed when it was last reviewed.
	HasWork bool `json:"hasWork,omitempty"`
	Work
}

// IsOpen reports whether the task has its worktree.
func (t TaskTree) IsOpen() bool { return len(t.Repos) > 0 }

// TaskOn returns the task that has a branch, or the zero value.
func (s State) TaskOn(branch string) TaskTree {
	if i := slices.IndexFunc(s.Tasks, func(t TaskTree) bool { return t.Branch == branch }); i >= 0 {
		return s.Tasks[i]
	}
	return TaskTree{}
}

// OpenTasks lists those that have their worktrees.
func (s State) OpenTasks() []TaskTree {
	return slices.DeleteFunc(slices.Clone(s.Tasks), func(t TaskTree) bool { return !t.IsOpen() })
}

// WorkOf returns what is recorded of a task's work or, for "", of that in the main work tree.
func (s State) WorkOf(task string) Work {
	if task == "" {
		return s.Work
	}
	return s.TaskOn(task).Work
}

// setTask puts a task last, and forgets the closed ones that have gone unused for longest.
func (s *State) setTask(task TaskTree) {
	surplus := len(s.Tasks) - len(s.OpenTasks()) - maxClosedTasks
	others := slices.DeleteFunc(slices.Clone(s.Tasks), func(t TaskTree) bool {
		if t.Branch != task.Branch && !t.IsOpen() && surplus > 0 {
			surplus--
			return true
		}
		return t.Branch == task.Branch
	})
	s.Tasks = append(others, task)
}

// taskView is what a checkout knows when it stands for one task.
type taskView struct {
	TaskTree
	whole *Host
	// ref is how a request names the task.
	ref string
}

// ForTask returns the checkout as one task has it: a clone whose workspace is the task's worktree, on the task's branch.
// So review and landing need not know of tasks. run is the id by which messages and remedies name it. For "" it returns c.
func (c *Live) ForTask(branch, run string) (*Live, error) {
	if branch == "" {
		return c, nil
	}
	if c.TaskOn(branch).Branch == "" {
		return nil, protocol.Errorf(protocol.KindNotFound, "%s has no task on the branch %s", c.Name, branch)
	}
	view := *c.Host
	view.Name, view.task = cmp.Or(run, c.Name), &taskView{whole: c.Host, ref: cmp.Or(run, c.ID)}
	view.loadTask(branch)
	view.Save = func(state State) error {
		view.State = state
		return view.editWhole(func(*State) {})
	}
	view.BeforeOverwrite = func(ctx context.Context, live *Live, what string, paths ...string) (string, error) {
		return c.BeforeOverwrite(ctx, live.Whole(), what, paths...)
	}
	return view.With(c.Guest), nil
}

func (c *Host) loadTask(branch string) {
	t := c.task.whole.TaskOn(branch)
	c.task.TaskTree, c.State = t, c.task.whole.State
	c.Checkout, c.Workspace, c.Repos, c.Populated, c.Work = protocol.CheckoutClone, t.Dir, t.Repos, t.Populated, t.Work
	c.Branch, c.InsideBranch, c.BranchReleased, c.Target, c.Tasks = t.Branch, t.Branch, false, t.Target, nil
}

// Whole returns the checkout of the whole sandbox, also if c stands for a task.
func (c *Live) Whole() *Live {
	if c.task == nil {
		return c
	}
	return c.task.whole.With(c.Guest)
}

// editWhole changes the state of the whole sandbox, and saves it together with that of the task.
func (c *Host) editWhole(change func(*State)) error {
	if c.task == nil {
		change(&c.State)
		return c.Save(c.State)
	}
	t, whole := c.task.TaskTree, c.task.whole
	t.Repos, t.Target, t.Work = c.Repos, c.Target, c.Work
	whole.setTask(t)
	change(&whole.State)
	c.loadTask(t.Branch)
	return whole.Save(whole.State)
}

// ref is how a remedy names what the checkout stands for.
func (c *Host) ref() string {
	if c.task == nil {
		return c.ID
	}
	return c.task.ref
}

// taskSuffix keeps what a task has on the host apart from what the main work tree has.
func (c *Host) taskSuffix() string {
	if c.task == nil {
		return ""
	}
	return "-" + shortDigest(c.task.Branch)
}

func shortDigest(text string) string { return fmt.Sprintf("%.4x", sha256.Sum256([]byte(text))) }

// taskRepositories is repositories for a task. Each has the index of the sandbox's repository that it comes from.
func (c *Live) taskRepositories(ctx context.Context) (all []found, err error) {
	for _, r := range c.Repos {
		if _, ok := c.probeRepo(ctx, r); !ok {
			continue
		}
		tree := path.Join(c.task.Main, r.Path)
		index := slices.IndexFunc(c.task.whole.Repos, func(other Repo) bool { return c.task.whole.TreeOf(other) == tree })
		all = append(all, found{Repo: r, index: index})
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	if len(all) == 0 || all[0].Path != "." {
		return nil, protocol.Errorf(protocol.KindNotFound, "the worktree of %s is gone, as it is once all its work has landed", c.Name).
			WithHint("`berth send %s` brings it back for a follow-up", c.Name)
	}
	return all, nil
}

// treesOfTasks lists the work trees of all tasks, with absolute paths.
func (c *Live) treesOfTasks(ctx context.Context) (all []found) {
	for _, t := range c.OpenTasks() {
		for _, r := range t.Repos {
			r.Path = path.Join(t.Dir, r.Path)
			if f, ok := c.probeRepo(ctx, r); ok {
				all = append(all, f)
			}
		}
	}
	return all
}

// fetchTask is fetch for a task. It leaves the host's refs for the sandbox's other branches as they are.
func (c *Live) fetchTask(ctx context.Context) (protocol.FetchResult, error) {
	result := protocol.FetchResult{Refs: []protocol.FetchedRef{}}
	all, err := c.repositories(ctx)
	if err != nil {
		return result, err
	}
	whole := c.task.whole
	for _, f := range all {
		h, err := c.destination(ctx, f)
		if err != nil {
			return result, err
		}
		head, err := c.inside(f.Repo).Commit(ctx, "HEAD")
		if err != nil {
			return result, err
		}
		if head == "" || f.Submodule && head == f.Base {
			continue
		}
		known, err := c.sharedTips(ctx, h)
		if err != nil {
			return result, err
		}
		if err := c.receive(ctx, h, f.Repo, []string{head}, known); err != nil {
			return result, err
		}
		if err := c.remote().CheckFree(h); err != nil {
			return result, err
		}
		ref := whole.refPrefix(whole.pathOf(path.Join(c.task.Main, f.Path))) + c.Branch
		if err := setRef(ctx, h.Repo, ref, head); err != nil {
			return result, err
		}
		result.Refs = append(result.Refs, protocol.FetchedRef{Ref: ref, SHA: head, Repository: f.label()})
	}
	return result, nil
}

// noteLanding is called once the commits have been merged or pushed. isDone is false if the target still waits for them.
// The caller saves the state.
func (r *Review) noteLanding(isDone bool) {
	c := r.live
	c.LandedAt, c.LeftUncommitted = time.Now().UTC(), r.HasUncommitted()
	if c.task != nil && isDone {
		c.task.HasWork = r.HasUncommitted()
	}
}

// noteWork keeps whether a task has work, for those who must not start the sandbox. Commits that have been pushed count as landed.
func (r *Review) noteWork() error {
	c := r.live
	if c.task == nil || r.options.Into != "" {
		return nil
	}
	isPushed := slices.ContainsFunc(c.Pushed, func(pushed landing.Pushed) bool { return slices.Contains(pushed.Tips, r.parts[0].Head) })
	hasWork := slices.ContainsFunc(r.parts, func(p *part) bool {
		hasCommits := len(p.Commits)+len(p.Whole.Differences)+len(p.Whole.Conflicts) > 0
		return hasCommits && !isPushed || len(p.Uncommitted()) > 0 || p.State.Operation != ""
	})
	if c.task.HasWork == hasWork {
		return nil
	}
	c.task.HasWork = hasWork
	return c.Save(c.State)
}

// EditTask changes what is recorded of a task.
func (c *Host) EditTask(branch string, change func(*TaskTree)) error {
	return c.editWhole(func(s *State) {
		t := s.TaskOn(branch)
		change(&t)
		s.setTask(t)
	})
}

// OpenTask gives a branch its worktree, unless it has that. A new branch starts at base, or else at the target as it is now.
// It can be repeated after a crash: the task is recorded first, and counts as made only once it has its Repos.
func (c *Live) OpenTask(ctx context.Context, branch, base string) (*SideTree, error) {
	if c.FilesOnHost() {
		return nil, protocol.Errorf(protocol.KindUnsupported, "%s is a %s checkout, and only a clone or a mountless one can hold several tasks",
			c.Name, c.Checkout).WithHint("give the task a sandbox of its own, or create one with --checkout clone")
	}
	t := c.TaskOn(branch)
	if t.IsOpen() {
		if _, ok := c.probeRepo(ctx, Repo{Path: t.Dir}); ok {
			return &SideTree{Dir: t.Dir, Source: t.Main, Main: t.Main}, nil
		}
	}
	if len(c.OpenTasks()) >= maxOpenTasks && !t.IsOpen() {
		return nil, protocol.Errorf(protocol.KindRefused, "%s has %d tasks already", c.Name, maxOpenTasks).WithHint("merge some of them first")
	}
	all, err := c.repositories(ctx)
	if err != nil {
		return nil, err
	}
	i, err := c.mainRepo(ctx, all)
	if err != nil {
		return nil, err
	}
	main := all[i]
	start, err := c.planTask(ctx, &t, main, branch, base)
	if err != nil {
		return nil, err
	}
	t.Repos, t.Populated = nil, time.Time{}
	if err := c.editWhole(func(s *State) { s.setTask(t) }); err != nil {
		return nil, err
	}
	side := &SideTree{Dir: t.Dir, Source: t.Main, Main: t.Main}
	if t.Repos, err = c.addWorktree(ctx, side, main, branch, start); err != nil {
		return nil, fmt.Errorf("make a worktree for %s in %s: %w", branch, c.Name, err)
	}
	if t.Repos, err = c.addSubmodules(ctx, side, t.Repos, all); err != nil {
		return nil, fmt.Errorf("give the worktree for %s its submodules: %w", branch, err)
	}
	return side, c.editWhole(func(s *State) { s.setTask(t) })
}

// planTask completes t, and returns the commit at which its branch is to be made, or "" if the sandbox has that branch.
func (c *Live) planTask(ctx context.Context, t *TaskTree, main found, branch, base string) (start string, err error) {
	h, err := c.open(ctx, c.CommonDir)
	if err != nil {
		return "", err
	}
	if branch == "" || branch[0] == '-' || branch == "HEAD" || h.Run(ctx, "check-ref-format", git.Heads+branch) != nil {
		return "", protocol.Errorf(protocol.KindInvalidParams, "%q is not a valid branch name", branch)
	}
	inside := c.inside(main.Repo)
	current, err := inside.Branch(ctx)
	if err != nil {
		return "", err
	}
	if branch == current || branch == c.InsideBranch || branch == c.Target {
		return "", protocol.Errorf(protocol.KindInvalidParams, "%s is the branch or the target of %s itself", branch, c.Name).
			WithHint("choose another name for the task's branch")
	}
	isNew := t.Branch == ""
	if isNew {
		t.Branch, t.Target, t.Main = branch, c.Target, c.TreeOf(main.Repo)
		t.Dir = c.freeTaskDir(branch, path.Base(t.Main))
	}
	existing, err := inside.Commit(ctx, git.Heads+branch)
	if err != nil {
		return "", err
	}
	if start, err = h.Commit(ctx, git.Heads+branch); err != nil {
		return "", err
	}
	isTarget := false
	switch {
	case isNew && base != "" && existing+start != "":
		return "", protocol.Errorf(protocol.KindAlreadyExists, "the branch %s exists, so it cannot start from %s", branch, base).
			WithHint("leave out --base, or choose a new branch")
	case existing != "":
		return "", nil
	case start != "":
	case base != "":
		var named string
		if start, named, err = findBase(ctx, h.Repo, base); err != nil {
			// The base may be the branch of another task.
			start, _ = inside.Commit(ctx, base)
			t.OwnBranch = true
			if start == "" {
				return "", err
			}
			return start, nil
		}
		t.Target = cmp.Or(named, t.Target)
	case t.Target == "":
		start = cmp.Or(c.ProjectHead, main.Base)
	case t.Target == c.Target:
		start, err = c.targetTip(ctx, h)
		t.Target, isTarget = c.Target, true
	default:
		start, err = branchTip(ctx, h, t.Target)
	}
	if err != nil {
		return "", err
	}
	t.OwnBranch = true
	return start, c.sendStart(ctx, h, main, start, isTarget)
}

// sendStart gives the sandbox a commit of the user's for a task to start at.
func (c *Live) sendStart(ctx context.Context, h *git.Host, f found, commit string, isTarget bool) error {
	if err := c.checkUntracked(ctx, c.Hide, commit); err != nil {
		return err
	}
	if isTarget {
		return c.sendTarget(ctx, h, f, commit)
	}
	if err := c.send(ctx, h, f.Repo, commit); err != nil {
		return err
	}
	return c.addSeed(ctx, max(f.index, 0), commit)
}

// freeTaskDir gives each task a directory above its worktree too, so that the worktree has the project's name and its neighbours.
func (s State) freeTaskDir(branch, project string) string {
	name := strings.Trim(notInRefName().ReplaceAllString(branch, "-"), "-")
	dir := path.Join(TasksDir, name, project)
	if name == "" || len(name) > 100 || slices.ContainsFunc(s.Tasks, func(t TaskTree) bool { return path.Dir(t.Dir) == path.Dir(dir) }) {
		return path.Join(TasksDir, fmt.Sprintf("%.40s%s", name, shortDigest(branch)), project)
	}
	return dir
}

// addWorktree takes over a worktree that is there already, as after a crash or a rewind, and overwrites nothing in that.
func (c *Live) addWorktree(ctx context.Context, side *SideTree, main found, branch, start string) ([]Repo, error) {
	repo := c.tree(main.Repo).Porcelain().WithConfig("core.hooksPath=/dev/null")
	if start != "" {
		if err := repo.UpdateRefs(ctx, "task", git.Move(git.Heads+branch, "", start)); err != nil {
			return nil, err
		}
	}
	made, ok := c.probeRepo(ctx, Repo{Path: side.Dir})
	if !ok {
		// Git would keep the branch for a worktree whose directory has been deleted. This fails if there is no such one.
		if _, err := c.Guest.Stat(ctx, side.Dir); protocol.IsKind(err, protocol.KindNotFound) {
			_ = repo.Run(ctx, "worktree", "remove", "--force", "--force", side.Dir)
		}
		if err := repo.Run(ctx, "worktree", "add", "--quiet", "--no-checkout", side.Dir, branch); err != nil {
			return nil, err
		}
		if made, ok = c.probeRepo(ctx, Repo{Path: side.Dir}); !ok {
			return nil, cmp.Or(ctx.Err(), errors.New("git cannot read it"))
		}
	}
	head, err := c.inside(made.Repo).Commit(ctx, "HEAD")
	if err != nil {
		return nil, err
	}
	// Git writes the index last, so without one the files have never been complete.
	if _, err := c.Guest.Stat(ctx, made.GitDir+"/index"); protocol.IsKind(err, protocol.KindNotFound) {
		side.repos = []sideRepo{{c.tree(made.Repo), head}}
	}
	r := Repo{Path: ".", GitDir: made.GitDir, SharedGitDir: main.GitDir, CommonDir: main.CommonDir, Tree: main.Tree, LFS: main.LFS, Base: head}
	return []Repo{r}, side.CheckOut(ctx)
}

// addSubmodules gives a new worktree those submodules that the main work tree has, and returns repos with them.
func (c *Live) addSubmodules(ctx context.Context, side *SideTree, repos []Repo, all []found) ([]Repo, error) {
	placed := State{Workspace: side.Dir}
	for _, f := range all {
		name, below := strings.CutPrefix(c.TreeOf(f.Repo), side.Main+"/")
		if !f.Submodule || !below {
			continue
		}
		parent := repos[0]
		for _, r := range repos {
			if backends.Within(name, r.Path) {
				parent = r // one that lies deeper comes later
			}
		}
		holder := review.Tree{Guest: c.Guest, Dir: placed.TreeOf(parent), GitDir: parent.GitDir}
		inParent := strings.TrimPrefix(name, parent.Path+"/")
		files, err := holder.Git().FilesAt(ctx, "HEAD", []string{inParent})
		if err != nil {
			return nil, err
		}
		if !files[inParent].IsGitlink() {
			continue
		}
		r := Repo{Path: name, CommonDir: f.CommonDir, Tree: f.Tree, Submodule: true, LFS: f.LFS, Base: files[inParent].ID}
		r.GitDir = placed.TreeOf(r) + "/.git"
		if err := c.addSubmodule(ctx, f, placed.TreeOf(r), r.Base); err != nil {
			return nil, err
		}
		repos = append(repos, r)
	}
	return repos, nil
}

func (c *Live) addSubmodule(ctx context.Context, source found, dir, commit string) error {
	if _, err := c.Guest.Stat(ctx, dir+"/.git/index"); !protocol.IsKind(err, protocol.KindNotFound) {
		return err
	}
	has, err := c.inside(source.Repo).Has(ctx, []string{commit})
	if err != nil {
		return err
	}
	if len(has) == 0 {
		h, err := c.destination(ctx, source)
		if err != nil {
			return err
		}
		if err := c.send(ctx, h, source.Repo, commit); err != nil {
			return protocol.AsError(err).WithHint("run `git submodule update --init` in your own tree")
		}
		if err := c.addSeed(ctx, source.index, commit); err != nil {
			return err
		}
	}
	side := &SideTree{Dir: dir}
	if _, err := side.borrow(ctx, c.tree(source.Repo), dir, commit); err != nil {
		return err
	}
	return side.CheckOut(ctx)
}

// CloseTask deletes the worktree of the task that c stands for, if all its work has landed. A checkpoint comes first, for the files
// that git ignores. It returns the work that has not landed, which keeps the worktree unless force is set.
func (c *Live) CloseTask(ctx context.Context, force bool) (unlanded []string, err error) {
	r, err := c.Review(ctx, ReviewOptions{fresh: true})
	if err != nil {
		return nil, err
	}
	if unlanded, err = r.unlanded(ctx); !force && (len(unlanded) > 0 || err != nil) {
		return unlanded, err
	}
	t, whole := c.task.TaskTree, c.Whole()
	if _, err := c.BeforeOverwrite(ctx, c, "put away the worktree for "+t.Branch, path.Dir(t.Dir)); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), finishTimeout)
	defer cancel()
	// The record goes first, so that a crash cannot leave an open task without its worktree. OpenTask takes over what is left of one.
	if err := c.EditTask(t.Branch, func(t *TaskTree) {
		t.Repos, t.HasWork, t.StaleDeps = nil, false, false
		t.Work = Work{LandedAt: t.LandedAt, LeftUncommitted: t.LeftUncommitted, Pushed: t.Pushed}
	}); err != nil {
		return nil, err
	}
	trash := path.Join(ChecksDir, ".closed"+c.taskSuffix())
	if _, err := review.RunTool(ctx, c.Guest, "sh", "-ec", closeScript, "sh", path.Dir(t.Dir), trash, t.Repos[0].GitDir); err != nil {
		return nil, err
	}
	for _, p := range r.parts {
		delete(c.Revisions, p.Path+c.taskSuffix())
		if err := os.RemoveAll(c.revisionDir(p.found)); err != nil {
			return nil, err
		}
	}
	// Without its branch, a follow-up starts from the target as it is then.
	if t.OwnBranch && r.main.State.Branch == t.Branch {
		main := review.Tree{Guest: c.Guest, Dir: t.Main, GitDir: t.Repos[0].SharedGitDir}
		if err := main.Git().UpdateRefs(ctx, "task", git.Delete(git.Ref{Name: git.Heads + t.Branch, ID: r.main.Head})); err != nil {
			return nil, err
		}
		ref := whole.refPrefix(whole.pathOf(t.Main)) + t.Branch
		if err := hostrepo.DeleteRefs(ctx, r.main.host, ref); err != nil {
			return nil, err
		}
	}
	return unlanded, nil
}

// closeScript deletes the directory $1, by way of the name $2, and the worktree's git directory $3.
const closeScript = `rm -rf "$2"; mkdir -p "${2%/*}"; mv "$1" "$2"; rm -rf "$3"; chmod -R u+w "$2" || true; rm -rf "$2"`

// unlanded describes the work in a task's repositories that its target lacks.
func (r *Review) unlanded(ctx context.Context) (work []string, err error) {
	if r.noTarget != nil {
		return nil, r.noTarget
	}
	c := r.live
	for _, p := range r.parts {
		if len(p.Commits)+len(p.Committed.Differences)+len(p.Committed.Conflicts) > 0 {
			work = append(work, "commits"+p.where()+" that "+r.target+" lacks")
		}
		if p.State.Operation != "" {
			work = append(work, "an unfinished "+p.State.Operation+p.where())
		}
		var survey GitSurvey
		survey.files = map[string]bool{}
		if err := c.surveyFiles(ctx, &survey, p.found, r.all()); err != nil {
			return nil, err
		}
		work = append(work, survey.Pending...)
	}
	return work, nil
}

// TaskPaths lists all that belongs to a task alone: its worktree, the git directory of that, and its branch.
func (c *Live) TaskPaths(ctx context.Context) ([]string, error) {
	if _, err := c.repositories(ctx); err != nil {
		return nil, err
	}
	ref := path.Join(c.Repos[0].SharedGitDir, git.Heads+c.Branch)
	if _, err := c.Guest.Stat(ctx, ref); err != nil {
		return nil, protocol.Errorf(protocol.KindRefused, "git keeps the branch of %s in one file with the others, so it cannot go back alone",
			c.Name).WithHint("rewind only its files, with `berth rewind %s -- .`", c.Name)
	}
	return []string{c.Workspace, c.Repos[0].GitDir, ref}, nil
}
