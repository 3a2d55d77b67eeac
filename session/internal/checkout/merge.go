package checkout

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/landing"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// maxMergeTries bounds the times that a merge starts again because another has moved the target first.
const maxMergeTries = 100

// finishTimeout bounds the steps that must follow a write even if the request has been cancelled.
const finishTimeout = 5 * time.Minute

// MergeIntent is for a caller that repeats a merge after a crash, and must then learn what the first one did. It may be zero.
type MergeIntent struct {
	// Save gets the result just before the target moves.
	Save func(protocol.MergeResult)
	// Saved is what an earlier merge gave to Save. If that has landed and nothing more is left to, it is the result of this one.
	Saved *protocol.MergeResult
}

// merger is one merge.
type merger struct {
	lander
	params protocol.MergeParams
	result protocol.MergeResult
	// checks are those that the revision has passed.
	checks []protocol.CheckResult
	// shown is the revision at the start.
	shown  string
	intent MergeIntent
	// signed is the sandbox's last commit as it has landed, if its history has.
	signed string
}

// Merge lands the sandbox's commits on a branch on the host. at is where the user is. gate may be nil.
func (c *Live) Merge(ctx context.Context, at project.Location, params protocol.MergeParams, gate *Gate) (protocol.MergeResult, error) {
	m := &merger{params: params, lander: lander{
		Landing: params.Landing, verb: "merge", userTree: c.treeAt(at), gate: gate,
		choice: choice{params.Commit, params.LeaveUncommitted}, reviewOptions: ReviewOptions{Into: params.Into},
		again: func(title string, options protocol.Landing, uncommitted choice) protocol.Action {
			again := params
			again.Sandbox, again.Landing, again.Commit, again.LeaveUncommitted = c.ref(), options, uncommitted.commit, uncommitted.leave
			again.Unattended = false
			return protocol.ChangesMerge.Action(title, again)
		},
	}}
	if gate != nil {
		m.intent = gate.Intent
	}
	err := m.run(ctx, c)
	if err == nil && m.hasLandedBefore(ctx) {
		return *m.intent.Saved, nil
	}
	return m.describeResult(), err
}

func (m *merger) describeResult() protocol.MergeResult {
	result := m.result
	result.Revision, result.Checks = m.shown, m.checks
	return result
}

func (m *merger) hasLandedBefore(ctx context.Context) bool {
	saved := m.intent.Saved
	if saved == nil || m.result.Outcome != protocol.UpToDate {
		return false
	}
	landed, _ := m.main.host.IsAncestor(context.WithoutCancel(ctx), saved.SHA, m.tip) // a commit that never landed may be gone
	return landed
}

func (m *merger) run(ctx context.Context, c *Live) error {
	if err := m.start(ctx, c); err != nil {
		return err
	}
	if m.noTarget != nil && (!m.onTarget || !m.choice.commit || m.target == "") {
		return m.noTarget
	}
	side, err := m.side(ctx)
	if err != nil {
		return err
	}
	m.shown = m.ID
	if m.DryRun || m.choice.commit {
		// Nothing is committed in the sandbox for a merge that would then be refused.
		if _, err := m.attempt(ctx, side, false); err != nil || m.DryRun {
			return err
		}
		if err := m.commitAll(ctx, m.params.Message); err != nil {
			return err
		}
	}
	if err := m.fetchCommits(ctx); err != nil {
		return err
	}
	for try, head := 1, m.main.Head; ; try++ {
		overtaken, err := m.attempt(ctx, committed, true)
		if err != nil {
			return err
		}
		if !overtaken {
			if err := m.signOnTarget(ctx); err != nil {
				return err
			}
			m.reportSigning()
			return m.finish(context.WithoutCancel(ctx))
		}
		if try == maxMergeTries {
			return protocol.Errorf(protocol.KindBusy, "%s keeps moving, and nothing was changed", m.target).WithHint("try again")
		}
		before := m.Review
		m.signed = ""
		if err := m.reviewAgain(ctx); err != nil {
			return err
		}
		if m.noTarget != nil {
			return m.noTarget
		}
		if m.main.Head != head {
			return m.errChanged("by another commit")
		}
		if err := m.checkNothingNew(before, committed); err != nil {
			return err
		}
	}
}

// fetchCommits brings them to the user's repositories, with their large files.
func (r *Review) fetchCommits(ctx context.Context) error {
	c := r.live
	if r.main.Head == "" {
		return protocol.Errorf(protocol.KindNotFound, "%s has no commit", c.Name)
	}
	if _, err := c.fetch(ctx, false, r.lands); err != nil {
		return err
	}
	return c.receive(ctx, r.main.host, r.main.Repo, []string{r.main.Head}, []string{r.tip})
}

// attempt checks the merge of one outcome and, if write is set, makes it. It reports whether the target has moved since the review.
func (m *merger) attempt(ctx context.Context, side side, write bool) (overtaken bool, err error) {
	s := scope{side: side, commits: true, conflicts: !m.DryRun, history: !m.params.Squash}
	if err := m.checkFit(ctx, s); err != nil {
		return false, errUnchanged(err)
	}
	var alerts []protocol.Alert
	m.result = protocol.MergeResult{Into: m.target, SHA: m.tip}
	if m.result.Landed, alerts, err = m.describe(ctx, s); err != nil {
		return false, err
	}
	m.result.Outcome = m.outcome(side)
	switch {
	case m.params.Unattended:
		if err := m.refuseDropped(ctx); err != nil {
			return false, err
		}
		alerts = m.result.Alerts
	case m.live.SharesUserTree():
		alerts = nil // the files are in the user's tree already
	}
	if m.result.Outcome == protocol.UpToDate || m.result.Outcome == protocol.Conflicted {
		if err := m.checkAccepted(alerts); err != nil || !m.onTarget || len(m.main.Commits)+len(side(m.main).Differences) == 0 {
			return false, err
		}
		// Commits to the target have landed already, but the merge is what accepts them.
		m.checks, err = m.passGate(ctx, write)
		return false, err
	}
	unlock, err := hostrepo.LockLandings(ctx, m.main.host.Dir)
	if err != nil {
		return false, err
	}
	defer unlock()
	if tip, err := branchTip(ctx, m.main.host, m.target); err != nil || tip != m.tip && write {
		return true, err
	}
	return false, m.move(ctx, side, alerts, write)
}

// maxPastTips bounds the entries of the target's reflog that are read.
const maxPastTips = "1000"

// refuseDropped fails if the merge would bring back a commit that the user has taken off the target, as by a reset or an amend.
func (m *merger) refuseDropped(ctx context.Context) error {
	if m.onTarget || len(m.main.Commits) == 0 {
		return nil
	}
	reflog, err := m.main.host.Output(ctx, "log", "--walk-reflogs", "-n", maxPastTips, "--format=%H %gs", git.Heads+m.target, "--")
	if err != nil {
		return err
	}
	// Entries above the reviewed tip are newer than the review, and what berth has undone the user has not dropped.
	past, isPast, isUndone := map[string]bool{}, false, false
	for line := range strings.Lines(reflog) {
		id, message, _ := strings.Cut(line, " ")
		past[id] = past[id] || isPast && !isUndone
		isPast, isUndone = isPast || id == m.tip, strings.HasPrefix(message, landing.UndoMessage)
	}
	dropped := slices.DeleteFunc(slices.Clone(m.main.Commits), func(c protocol.Commit) bool { return !past[c.SHA] })
	if len(dropped) == 0 {
		return nil
	}
	return protocol.Errorf(protocol.KindRefused, "it would bring back what you have dropped from %s: %s", m.target, DescribeCommits(dropped)).
		WithHint("`berth status %s` shows that, and `berth merge %[1]s` lands it all the same", m.live.ref())
}

func (m *merger) outcome(side side) protocol.MergeOutcome {
	o, commits := side(m.main), m.main.Commits
	switch {
	case len(m.result.Conflicts) > 0:
		return protocol.Conflicted
	case m.onTarget || len(o.Differences) == 0 && (len(commits) == 0 || m.params.Squash):
		return protocol.UpToDate
	case m.params.Squash:
		return protocol.Squashed
	case m.main.Diverged():
		return protocol.Merged
	}
	return protocol.FastForward
}

// move checks the user's files and the alerts and, if write is set, moves the branch.
func (m *merger) move(ctx context.Context, side side, alerts []protocol.Alert, write bool) (err error) {
	c, p := m.live, m.main
	to, move := c.landingIn(p.host), landing.Move{Branch: m.target, Old: m.tip}
	tree, err := to.TreeOf(ctx, m.target)
	if err != nil {
		return err
	}
	var t *landing.Transaction
	if tree != "" {
		if t, err = to.Begin(ctx, m.change(side, tree, move)); err != nil {
			return err
		}
		defer closeInto(t, &err)
		if m.DryRun && len(t.InTheWay) > 0 {
			m.result.Outcome, m.result.Conflicts = protocol.Conflicted, p.allShown(t.InTheWay)
		} else if err := m.errInTheWay(t, p, tree); err != nil {
			return err
		}
	}
	if err := m.checkAccepted(alerts); err != nil {
		return err
	}
	if m.checks, err = m.passGate(ctx, write); err != nil {
		return err
	}
	if write || m.DryRun {
		m.warnOfSideEffects(side, tree, t)
	}
	if !write {
		return nil
	}
	if move.New, err = m.newCommit(ctx); err != nil {
		return err
	}
	if m.intent.Save != nil {
		intended := m.describeResult()
		intended.SHA = move.New
		m.intent.Save(intended)
	}
	if t == nil {
		err = to.MoveBranch(ctx, move)
	} else {
		err = t.Commit(ctx, move.New, "", "")
	}
	if err == nil {
		m.result.SHA = move.New
	}
	if err == nil && t != nil && !c.SharesUserTree() {
		c.warnOfUnsmudged(ctx, p, tree, t.Edits)
	}
	return err
}

// warnOfSideEffects names what the merge does that its diff does not show. t is nil if no tree has the branch checked out.
func (m *merger) warnOfSideEffects(side side, tree string, t *landing.Transaction) {
	c := m.live
	if tree != m.userTree {
		c.warn("the merge moves %s, which is not the branch that you have checked out here", m.target)
	}
	if t == nil {
		return
	}
	_, changed := git.Sides(side(m.main).Differences)
	edited, _ := git.Sides(t.Edits)
	if undone := slices.DeleteFunc(edited.Paths(), changed.Has); len(undone) > 0 {
		c.warn("the merge takes back what was applied to %s", fileset.Summary(undone))
	}
	if slices.ContainsFunc(changed.Paths(), func(name string) bool { return changed[name].IsGitlink() }) {
		c.warn("the merge moves a submodule; `git submodule update` then checks it out")
	}
}

func (m *merger) change(side side, tree string, move landing.Move) landing.Change {
	p := m.main
	// What has been applied from a file that stays uncommitted is not replaced by what lands.
	left := map[string]bool{}
	if side(p) != p.Whole {
		for _, name := range p.Uncommitted() {
			left[name] = true
		}
	}
	differences := slices.DeleteFunc(slices.Clone(side(p).Differences), func(d git.Difference) bool {
		return side(p) != p.Committed && p.Dirty.Unread[d.Path] != 0 // it is checked once it has been committed
	})
	return landing.Change{
		Tree: tree, Overlay: *p.Overlay, Target: m.tip, Differences: differences, Applied: p.Applied, Given: p.Given, Move: move,
		Replaces: func(name string) bool { return !left[name] },
	}
}

// newCommit returns the one that the branch moves to, which the user's repository then has.
func (m *merger) newCommit(ctx context.Context) (commit string, err error) {
	p, tree := m.main, m.main.Committed.Tree+"^{tree}"
	signer, err := m.signer(ctx)
	if err == nil && m.result.Outcome != protocol.Squashed {
		m.signed, err = m.signedHead(ctx, signer)
	}
	if err != nil {
		return "", err
	}
	// A copy that an earlier push has made may not build on what the target has gained since.
	if m.result.Outcome == protocol.FastForward && m.signed != p.Head {
		if follows, _ := p.Git.IsAncestor(ctx, m.tip, m.signed); !follows {
			m.result.Outcome = protocol.Merged
		}
	}
	switch m.result.Outcome {
	case protocol.FastForward:
		return m.signed, nil
	case protocol.Squashed:
		message, err := m.squashMessage(ctx)
		if err != nil {
			return "", err
		}
		if commit, err = signer.NewCommit(ctx, p.Git, tree, cmp.Or(m.params.Message, message), m.tip); err != nil {
			return "", err
		}
	default:
		message := fmt.Sprintf("Merge branch '%s' into %s", cmp.Or(m.live.Branch, m.live.Name), m.target)
		if subject := m.live.subject(); subject != "" {
			message = subject + "\n\n" + message
		}
		if commit, err = signer.NewCommit(ctx, p.Git, tree, cmp.Or(m.params.Message, message), m.tip, m.signed); err != nil {
			return "", err
		}
	}
	return commit, p.host.Keep(ctx, *p.Overlay, []string{commit}, m.tip, p.Head)
}

// signOnTarget signs what a shared sandbox has committed straight to the target, unless another branch has it by now.
func (m *merger) signOnTarget(ctx context.Context) error {
	if !m.onTarget || m.main.Head == m.main.Base {
		return nil
	}
	signer, err := m.signer(ctx)
	if err != nil {
		return err
	}
	if m.signed, err = m.signedHead(ctx, signer); err != nil {
		return err
	}
	if m.signed != m.main.Head {
		m.result.SHA = m.signed
	}
	return m.adoptSigned(ctx, m.signed)
}

// squashMessage is the title with the commits' subjects. Without a task, a single commit keeps its own.
func (m *merger) squashMessage(ctx context.Context) (string, error) {
	commits := m.main.Commits
	if len(commits) == 1 && m.live.subject() == "" {
		object, err := m.main.Git.Line(ctx, "cat-file", "commit", commits[0].SHA)
		_, message, _ := strings.Cut(object, "\n\n")
		return message, err
	}
	var list []string
	for _, commit := range slices.Backward(commits) {
		if commit.Subject != m.title() && !strings.HasPrefix(commit.Subject, "Merge branch '") {
			list = append(list, "* "+commit.Subject)
		}
	}
	return strings.TrimSpace(m.title() + "\n\n" + strings.Join(list, "\n")), nil
}

// finish records the merge.
func (m *merger) finish(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, finishTimeout)
	defer cancel()
	c := m.live
	if err := m.keepSubmodules(ctx); err != nil {
		return err
	}
	if !m.onTarget {
		m.adoptLanded(ctx, m.signed)
	}
	if _, err := c.targetTip(ctx, m.main.host); c.Target == "" || protocol.IsKind(err, protocol.KindNotFound) {
		c.Target = m.target
	}
	m.noteLanding(m.target == c.Target)
	if m.target != c.Target {
		return c.Save(c.State)
	}
	c.Landed, c.Repos = m.result.SHA, slices.Clone(c.Repos)
	for _, p := range m.landingParts() {
		if p.index >= 0 && c.SharesUserTree() {
			c.Repos[p.index].Base = p.Head
			if p == m.main {
				c.Repos[p.index].Base = cmp.Or(m.signed, p.Head)
			}
		}
	}
	if !m.HasUncommitted() {
		c.Task, c.Summary, c.Required = "", "", nil
	}
	return c.Save(c.State)
}
