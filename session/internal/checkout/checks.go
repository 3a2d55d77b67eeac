package checkout

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/git"
)

// maxChecked bounds the revisions whose results a sandbox remembers.
const maxChecked = 4

// Checked is how the checks went on one revision. It holds no output.
type Checked struct {
	// Key stands for the resulting files and the commands.
	Key     string                 `json:"key"`
	Results []protocol.CheckResult `json:"results"`
}

// ErrUnchecked stops a landing that has nothing against it but checks which are due. Those take too long to run while the
// checkout is held, so the caller runs them and then repeats the landing with the same Gate.
var ErrUnchecked = errors.New("the revision has not passed its checks")

// Gate lets only a revision through that has passed its checks. It lasts for one request, through all its attempts.
type Gate struct {
	Commands []string
	// Queue names the branch that a stopped merge would move. HasTurn says that the merges ahead of it there have ended.
	Queue   string
	HasTurn bool
	// Remedies has the stopped request without its checks.
	Remedies []protocol.Action
	// OnTarget says that the target has commits of the work already, since the sandbox shares the user's tree.
	OnTarget bool
	Intent   MergeIntent

	options ReviewOptions
	// commitsOnly leaves uncommitted files out of the revision, and allowsConflicts has work that conflicts checked as it is.
	commitsOnly, allowsConflicts bool
	// stopped is the review at which a landing last stopped, of which only what is in memory can still be used.
	stopped *Review
	// work identifies what was in the sandbox then. watchesFiles says that this covers the uncommitted files.
	work         string
	watchesFiles bool
	// hasCommitted says that an earlier attempt has committed the uncommitted files.
	hasCommitted bool
	warned       map[string]bool
}

// NewGate returns a gate for all the work, until a landing narrows that.
func NewGate(commands []string) *Gate {
	return &Gate{Commands: commands, options: ReviewOptions{complete: true}, warned: map[string]bool{}}
}

func (g *Gate) isOpen() bool { return g == nil || len(g.Commands) == 0 }

func (g *Gate) side() side {
	if g.commitsOnly {
		return committed
	}
	return whole
}

// onceReporter keeps each attempt from repeating the warnings of the last.
type onceReporter struct {
	backends.Reporter
	warned map[string]bool
}

func (r onceReporter) Warn(message string) {
	if !r.warned[message] {
		r.warned[message] = true
		r.Reporter.Warn(message)
	}
}

// enterGate comes before a landing's review, and has it go on from where an earlier attempt stopped.
func (l *lander) enterGate(c *Live) {
	g := l.gate
	if g.isOpen() {
		return
	}
	if c.Caller.Reporter != nil {
		c.Caller.Reporter = onceReporter{c.Caller.Reporter, g.warned}
	}
	if g.hasCommitted {
		l.choice = choice{leave: true}
		if l.IfRevision != "" {
			l.IfRevision = g.stopped.ID
		}
	}
	// The stand-in of a large file would make another tree than the one that lands.
	l.reviewOptions.complete = l.choice.commit && !l.DryRun
}

// checkUnchanged fails if the work is no longer that at which a landing stopped.
func (g *Gate) checkUnchanged(ctx context.Context, r *Review) error {
	if g.isOpen() || g.stopped == nil {
		return nil
	}
	work, err := r.identify(ctx, g.watchesFiles)
	if err != nil {
		return err
	}
	if work != g.work {
		return r.errChanged("while it was checked")
	}
	return r.checkNothingNew(g.stopped, g.side())
}

// identify returns a text that differs whenever the commits do or, with files, the uncommitted files. The target has no part in it.
func (r *Review) identify(ctx context.Context, files bool) (string, error) {
	var ids []string
	for _, p := range r.landingParts() {
		ids = append(ids, p.Head)
		if !files {
			continue
		}
		tree, err := p.treeOf(ctx, p.Work)
		if err != nil {
			return "", err
		}
		ids = append(ids, tree)
	}
	return strings.Join(ids, " "), nil
}

func (p *part) treeOf(ctx context.Context, id string) (string, error) {
	return p.Git.ID(ctx, "rev-parse", "--verify", id+"^{tree}")
}

// passGate returns the checks that the commits, or else all the work, have passed. It returns ErrUnchecked if they are due.
func (l *lander) passGate(ctx context.Context, commitsOnly bool) (_ []protocol.CheckResult, err error) {
	c, g := l.live, l.gate
	if g.isOpen() || l.DryRun {
		return nil, nil
	}
	g.commitsOnly, g.options = commitsOnly, ReviewOptions{Into: l.reviewOptions.Into, complete: l.reviewOptions.complete}
	key, err := l.checksKey(ctx, g)
	if err != nil {
		return nil, err
	}
	if results := c.checked(key); g.HasTurn && havePassed(results) {
		return results, nil
	}
	g.hasCommitted = g.hasCommitted || commitsOnly && l.choice.commit
	g.watchesFiles = !commitsOnly || l.choice == choice{} && !c.SharesUserTree()
	g.OnTarget = l.onTarget && len(l.main.Commits) > 0
	g.stopped, g.Queue = l.Review, l.main.host.Dir+"\x00"+l.target
	if g.work, err = l.identify(ctx, g.watchesFiles); err != nil {
		return nil, err
	}
	unchecked := protocol.Landing{NoCheck: true, AcceptAlerts: l.AcceptAlerts, IfRevision: l.ID}
	g.Remedies = []protocol.Action{l.again("Skip the checks, and "+l.verb, unchecked, l.choice)}
	return nil, ErrUnchecked
}

// checkedParts are the repository whose files the checks get, and its submodules. There is none unless one is the main repository.
func (r *Review) checkedParts() []*part {
	if r.main == nil && len(r.parts) == 1 {
		return r.parts
	}
	return r.landingParts()
}

// resultOf returns a tree or a commit with the files that a repository would have after the landing.
func (g *Gate) resultOf(p *part) string {
	switch outcome := g.side()(p); {
	case len(outcome.Conflicts) == 0:
		return outcome.Tree
	case g.commitsOnly:
		return p.Head
	}
	return p.Work
}

// hasOwnResult is false for a submodule whose files follow from the pointer in its parent.
func (g *Gate) hasOwnResult(r *Review, p *part) bool {
	return p == r.checkedParts()[0] || !g.commitsOnly && len(p.Uncommitted()) > 0
}

// checksKey differs whenever the resulting files or the commands do. It is "" if the work is in no one repository.
func (r *Review) checksKey(ctx context.Context, g *Gate) (string, error) {
	if len(r.checkedParts()) == 0 {
		return "", nil
	}
	hash := sha256.New()
	fmt.Fprintf(hash, "%q", g.Commands)
	for _, p := range r.checkedParts() {
		if !g.hasOwnResult(r, p) {
			continue
		}
		tree, err := p.treeOf(ctx, g.resultOf(p))
		if err != nil {
			return "", err
		}
		fmt.Fprintf(hash, "%q %s", p.Path, tree)
	}
	return fmt.Sprintf("%.16x", hash.Sum(nil)), nil
}

func (s State) checked(key string) []protocol.CheckResult {
	if i := slices.IndexFunc(s.Checked, func(c Checked) bool { return c.Key == key }); i >= 0 {
		return s.Checked[i].Results
	}
	return nil
}

// havePassed relies on the checks having stopped at the first that failed.
func havePassed(results []protocol.CheckResult) bool {
	return len(results) > 0 && results[len(results)-1].ExitCode == 0
}

// RecordChecks remembers how the checks went on the revision of a CheckPlan.
func (c *Host) RecordChecks(key string, results []protocol.CheckResult) error {
	if key == "" {
		return nil
	}
	results = slices.Clone(results)
	for i := range results {
		results[i].Output = ""
	}
	others := slices.DeleteFunc(slices.Clone(c.Checked), func(other Checked) bool { return other.Key == key })
	c.Checked = append(others[max(0, len(others)-maxChecked+1):], Checked{key, results})
	return c.Save(c.State)
}

// DescribeChecks adds to a status how the checks have gone on this revision, or that they have not run.
func (r *Review) DescribeChecks(ctx context.Context, commands []string, status *protocol.ChangesResult) error {
	if len(commands) == 0 || len(status.Changes)+len(status.Commits) == 0 {
		return nil
	}
	key, err := r.checksKey(ctx, NewGate(commands))
	if err != nil {
		return err
	}
	status.Checks = r.live.checked(key)
	if len(status.Checks) == 0 {
		status.Unchecked = commands
	}
	return nil
}

// CheckPlan says where the checks of one revision are to run.
type CheckPlan struct {
	// Key is for RecordChecks. Passed is set if the revision has passed already, and nothing is to run.
	Key    string
	Passed []protocol.CheckResult
	// Tree has been sent the revision. It is nil if the work is in no one repository, and is checked where it is.
	Tree *SideTree
}

// PlanChecks works out the revision that a gate asks for. The caller must have ChecksDir to itself until the checks have ended.
func (c *Live) PlanChecks(ctx context.Context, g *Gate) (plan CheckPlan, err error) {
	if c.ComesFromProject() && len(c.Repos) == 0 {
		return plan, nil
	}
	r, err := c.Review(ctx, g.options)
	if err != nil {
		return plan, err
	}
	if err := g.checkUnchanged(ctx, r); err != nil {
		return plan, err
	}
	if err := r.refuseConflicts(ctx, g); err != nil {
		return plan, err
	}
	if plan.Key, err = r.checksKey(ctx, g); err != nil || plan.Key == "" {
		return plan, err
	}
	if results := c.checked(plan.Key); havePassed(results) {
		plan.Passed = results
		return plan, nil
	}
	plan.Tree, err = r.sendResult(ctx, g)
	return plan, err
}

// refuseConflicts fails if there is no result that could be checked.
func (r *Review) refuseConflicts(ctx context.Context, g *Gate) error {
	for _, p := range r.checkedParts() {
		unfinished, err := r.unfinished(ctx, p)
		if unfinished != nil || err != nil {
			return errorOr(unfinished, err)
		}
		if names := g.side()(p).Conflicts; len(names) > 0 && !g.allowsConflicts {
			return r.errConflict(p.allShown(names))
		}
	}
	return nil
}

// ConflictsWithTarget reports whether an error is a conflict that an update leaves in the sandbox, or has left there, to be solved.
func ConflictsWithTarget(err error) bool {
	isUpdate := func(action protocol.Action) bool { return action.Method == protocol.ChangesUpdate.Method }
	return protocol.IsKind(err, protocol.KindConflict) && slices.ContainsFunc(protocol.AsError(err).Actions, isUpdate)
}

// sendResult gives the repositories in ChecksDir the commits that they are to check out.
func (r *Review) sendResult(ctx context.Context, g *Gate) (*SideTree, error) {
	c, parts := r.live, r.checkedParts()
	if r.tip != "" && !c.SharesUserTree() {
		if err := c.checkUntracked(ctx, c.Hide, r.tip); err != nil {
			return nil, err
		}
	}
	t := &SideTree{Source: c.TreeOf(parts[0].Repo)}
	t.Main = t.Source
	if c.task != nil {
		t.Main = c.task.Main
	}
	t.Dir = path.Join(ChecksDir, path.Base(t.Main))
	commits := map[*part]string{}
	for _, p := range parts {
		commit, err := r.resultCommit(ctx, g, p, commits)
		if err != nil {
			return nil, err
		}
		if commit == "" {
			continue
		}
		commits[p] = commit
		tree, err := t.borrow(ctx, c.tree(p.Repo), t.Dir+strings.TrimPrefix(c.TreeOf(p.Repo), t.Source), commit)
		if err != nil {
			return nil, err
		}
		if err := r.sendCommit(ctx, p, tree.Git(), commit); err != nil {
			return nil, fmt.Errorf("send the revision%s to its checks: %w", p.where(), err)
		}
		if p.host == nil || p.Target == "" || c.FilesOnHost() {
			continue
		}
		if err := c.sendLFS(ctx, p.host, Repo{GitDir: tree.GitDir, LFS: p.LFS && p.Diverged()}, p.Target); err != nil {
			return nil, err
		}
	}
	return t, nil
}

// resultCommit returns a commit with a repository's resulting files, or "" for a submodule that the result lacks.
// commits has those of the repositories that hold it.
func (r *Review) resultCommit(ctx context.Context, g *Gate, p *part, commits map[*part]string) (string, error) {
	if g.hasOwnResult(r, p) {
		result := g.resultOf(p)
		if result == p.Head {
			return result, nil
		}
		parents := strings.Fields(p.Head)
		if p.Diverged() {
			parents = append([]string{p.Target}, parents...)
		}
		return p.Git.Scaffold(ctx, result+"^{tree}", parents...)
	}
	parent := r.parentOf(p.Path)
	if commits[parent] == "" {
		return "", nil
	}
	name := r.nameIn(parent, p)
	files, err := parent.Git.FilesAt(ctx, commits[parent], []string{name})
	if err != nil || !files[name].IsGitlink() {
		return "", err
	}
	return files[name].ID, nil
}

func (r *Review) sendCommit(ctx context.Context, p *part, to git.Repo, commit string) error {
	if has, err := to.Has(ctx, []string{commit}); err != nil || len(has) > 0 {
		return err
	}
	if p.Overlay == nil {
		return p.Git.SendWithin(ctx, to, commit, p.State.Parents)
	}
	known := slices.Concat(p.State.Parents, r.live.allSeeds(ctx), strings.Fields(cmp.Or(p.Target, p.Base)))
	return p.Overlay.Send(ctx, to, []string{commit}, known)
}
