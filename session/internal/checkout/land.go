package checkout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"unicode"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/landing"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/checkout/revision"
	"github.com/berth/berth/session/internal/git"
)

// lander has the steps that merge, apply and push share. None of them changes anything until all checks have passed.
type lander struct {
	*Review
	protocol.Landing
	// verb names the command. again returns the same request with other options, as a remedy.
	verb  string
	again func(title string, options protocol.Landing, uncommitted choice) protocol.Action
	// choice is what the request has said about uncommitted files.
	choice  choice
	options ReviewOptions
	// userTree is the work tree that the user is in.
	userTree string
}

// choice is what becomes of uncommitted files when commits land.
type choice struct{ commit, leave bool }

// start makes the review, and checks that it is the one which the user has seen.
func (l *lander) start(ctx context.Context, c *Live) (err error) {
	if l.choice.commit && l.choice.leave {
		return protocol.Errorf(protocol.KindInvalidParams, "uncommitted files can be committed or left, not both")
	}
	if err := c.RecoverLandings(ctx); err != nil {
		return err
	}
	l.options.Alerts = true
	if l.Review, err = c.Review(ctx, l.options); err != nil {
		return err
	}
	if l.astray != nil {
		return l.astray
	}
	if l.main == nil || l.main.host == nil {
		return l.noTarget
	}
	return l.checkShown(l.IfRevision)
}

func (r *Review) checkShown(shown string) error {
	if shown == "" || shown == r.ID {
		return nil
	}
	return r.errChanged("since it was shown")
}

func (r *Review) errChanged(since string) *protocol.Error {
	c := r.live
	return protocol.Errorf(protocol.KindConflict, "the work of %s has changed %s, and nothing was done", c.Name, since).
		WithHint("look again with `berth status %s`", c.Name).
		WithActions(protocol.ChangesList.Action("Show the changes", protocol.SandboxParams{Sandbox: c.ID}))
}

// side returns the outcome that lands as commits. It refuses uncommitted files that the request says nothing about.
func (l *lander) side(ctx context.Context) (side, error) {
	var left []string
	for _, p := range l.landingParts() {
		if unfinished, err := l.unfinished(ctx, p); unfinished != nil || err != nil {
			return nil, errorOr(unfinished, err)
		}
		if p.State.Operation != "" && !l.choice.commit {
			return nil, l.errOperation(p, nil)
		}
		left = append(left, p.allShown(p.Uncommitted())...)
	}
	c := l.live
	switch {
	case l.choice.commit:
		return whole, nil
	case len(left) == 0:
	case l.choice.leave || c.SharesUserTree():
		c.warn("not committed, and so left out: %s", fileset.Summary(left))
	default:
		l.IfRevision = l.ID
		return nil, fileset.Errorf(protocol.KindUncommitted, left, "%s has files that are not committed: %s", c.Name).
			WithHint("--commit commits them first, and --leave-uncommitted goes on without them").
			WithActions(l.again("Commit them first", l.Landing, choice{commit: true}), l.again("Go on without them", l.Landing, choice{leave: true}))
	}
	return committed, nil
}

// errorOr keeps a nil *Error from becoming an error that is not nil.
func errorOr(problem *protocol.Error, err error) error {
	if problem != nil {
		return problem
	}
	return err
}

// checkFit returns the first problem in a scope.
func (l *lander) checkFit(ctx context.Context, s scope) error {
	problems, err := l.problems(ctx, s)
	if len(problems) > 0 {
		return problems[0]
	}
	return err
}

// errUnchanged adds to a refusal that it has had no effect.
func errUnchanged(err error) error { return fmt.Errorf("%w; nothing was changed", err) }

// describe returns the common part of a result, and the alerts of the files that land.
func (l *lander) describe(ctx context.Context, s scope) (result protocol.Landed, landing []protocol.Alert, err error) {
	result = protocol.Landed{Revision: l.ID, DryRun: l.DryRun}
	if result.Alerts, err = l.Alerts(ctx); err != nil {
		return result, nil, err
	}
	for _, p := range l.landingParts() {
		landing = append(landing, l.live.alertsAmong(p.differencesIn(s), p.found)...)
		result.Conflicts = append(result.Conflicts, p.shownAmong(s.side(p).Conflicts, s.paths)...)
		if s.commits {
			unfiltered, err := l.unfiltered(ctx, p, s.side(p))
			if err != nil {
				return result, nil, err
			}
			landing = append(landing, unfiltered...)
		}
	}
	result.Alerts = sortAlerts(slices.Concat(landing, result.Alerts))
	if !l.DryRun {
		return result, landing, nil
	}
	if s.commits {
		result.Commits = commitsOf(l.landingParts())
	}
	result.Changes, err = l.changes(ctx, s.side, l.landingParts())
	result.Changes = slices.DeleteFunc(result.Changes, func(change protocol.FileChange) bool {
		return len(s.paths) > 0 && !backends.WithinAny(change.Path, cleaned(s.paths)) && !slices.Contains(cleaned(s.paths), ".")
	})
	result.Changes = result.Changes[:min(len(result.Changes), maxChanges)]
	return result, landing, err
}

func cleaned(paths []string) []string {
	clean := make([]string, len(paths))
	for i, name := range paths {
		clean[i] = path.Clean(name)
	}
	return clean
}

func (p *part) differencesIn(s scope) []git.Difference {
	chosen, wanted := p.choose(s.paths)
	return slices.DeleteFunc(slices.Clone(s.side(p).Differences), func(d git.Difference) bool {
		return !wanted || !revision.Selects(chosen, d.Path)
	})
}

// checkAccepted refuses risky files that the user has not accepted.
func (l *lander) checkAccepted(alerts []protocol.Alert) error {
	if len(alerts) == 0 || l.AcceptAlerts || l.DryRun {
		return nil
	}
	var paths, details []string
	for _, alert := range sortAlerts(alerts) {
		paths, details = append(paths, alert.Path), append(details, alert.Path+" ("+alert.Reason+")")
	}
	c, accepted := l.live, protocol.Landing{AcceptAlerts: true, IfRevision: l.ID}
	risky := fileset.Errorf(protocol.KindRisky, details, "%s brings what you should look at first: %s", c.Name).
		WithHint("look with `berth diff %s`; --accept-alerts then lets the %s go ahead", c.Name, l.verb).
		WithActions(l.again("Accept, and "+l.verb, accepted, l.choice))
	risky.Paths = paths
	return risky
}

// commitAll commits what is uncommitted, and goes on with the review of the result. That must be the work which was checked.
func (l *lander) commitAll(ctx context.Context, message string) error {
	c := l.live
	expected := map[string]git.Files{}
	// A submodule's commit comes before the one that points to it.
	var moved []*part
	for _, p := range slices.Backward(l.landingParts()) {
		dirty := p.Dirty
		for _, submodule := range moved {
			if l.parentOf(submodule.Path) == p {
				dirty.Names = append(slices.Clone(dirty.Names), l.nameIn(p, submodule))
			}
		}
		if len(p.Uncommitted()) == 0 && len(dirty.Names) == len(p.Dirty.Names) && p.State.Operation == "" {
			continue
		}
		differences, err := p.Git.Differences(ctx, cmp.Or(p.Head, p.Fork), p.Work)
		if err != nil {
			return err
		}
		expected[p.Path] = l.comparable(p, differences)
		if err := c.commitFiles(ctx, p, dirty, cmp.Or(message, c.messageFor(p))); err != nil {
			return err
		}
		moved = append(moved, p)
	}
	if len(moved) == 0 {
		return nil
	}
	before := l.Review
	if err := l.reviewAgain(ctx); err != nil {
		return err
	}
	for _, old := range before.landingParts() {
		i := slices.IndexFunc(l.parts, func(p *part) bool { return p.Path == old.Path })
		if i < 0 {
			return l.errChanged("meanwhile")
		}
		if err := l.checkCommit(ctx, before, old, l.parts[i], expected[old.Path]); err != nil {
			return err
		}
	}
	return nil
}

func (l *lander) reviewAgain(ctx context.Context) error {
	again, err := l.live.Review(ctx, l.options)
	if err == nil {
		l.Review = again
	}
	return err
}

// comparable returns the new files of differences, without those that a review cannot foresee.
func (r *Review) comparable(p *part, differences []git.Difference) git.Files {
	_, files := git.Sides(differences)
	maps.DeleteFunc(files, func(name string, _ git.Entry) bool { return p.Dirty.Unread[name] != 0 || r.isSubmodule(p.shown(name)) })
	return files
}

// checkCommit fails unless a repository has gained one commit with exactly the expected files or, if those are nil, none.
func (l *lander) checkCommit(ctx context.Context, before *Review, old, now *part, expected git.Files) error {
	parent := now.Head
	if expected != nil {
		parent, _ = now.Git.Commit(ctx, now.Head+"^") // a first commit has none
	}
	if parent != old.Head {
		return l.errChanged("by another commit")
	}
	if expected == nil {
		return nil
	}
	differences, err := now.Git.Differences(ctx, cmp.Or(old.Head, old.Fork), now.Head)
	if err != nil {
		return err
	}
	got, differ := before.comparable(old, differences), git.Files{}
	for _, files := range []git.Files{expected, got} {
		for name := range files {
			a, wanted := expected[name]
			if b, there := got[name]; a != b || wanted != there {
				differ[name] = a
			}
		}
	}
	if len(differ) > 0 {
		changed := l.errChanged("as it was committed, by a hook or an edit (" + fileset.Summary(old.allShown(differ.Paths())) + ")")
		changed.Paths = old.allShown(differ.Paths())
		return changed
	}
	return nil
}

// commitFiles commits in the sandbox, with its hooks. That also finishes a merge whose conflicts are solved.
func (c *Live) commitFiles(ctx context.Context, p *part, dirty review.Dirty, message string) error {
	tree := c.tree(p.Repo)
	if err := review.Stage(ctx, tree.Git(), dirty); err != nil {
		return err
	}
	err := tree.Porcelain().WithInput(message).Run(ctx, "commit", "--quiet", "--allow-empty", "--cleanup=whitespace", "--file=-")
	if err == nil && p.State.Operation == review.Stash {
		err = c.dropAutostash(ctx, tree)
	}
	return err
}

// maxSubject is the length, in characters, at which a subject is cut.
const maxSubject = 72

// subject returns the first line of the task that has words, as a commit's subject, or "".
func (s State) subject() string {
	for line := range strings.Lines(s.Task) {
		words := strings.FieldsFunc(strings.TrimLeft(line, "# \t"), func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) })
		subject := []rune(strings.Join(words, " "))
		if len(subject) > maxSubject {
			subject = subject[:maxSubject-3]
			if end := strings.LastIndex(string(subject), " "); end > maxSubject/2 {
				subject = []rune(string(subject)[:end])
			}
			return string(subject) + "..."
		}
		if len(subject) > 0 {
			return string(subject)
		}
	}
	return ""
}

// messageFor is that of a commit of uncommitted files.
func (s State) messageFor(p *part) string {
	if p.State.Operation == review.Merge {
		return "Merge branch '" + s.Target + "'"
	}
	return cmp.Or(s.subject(), "Change "+namesOf(p.Uncommitted(), "a submodule"))
}

// namesOf names some files briefly, for a subject.
func namesOf(paths []string, none string) string {
	switch len(paths) {
	case 0:
		return none
	case 1, 2:
		return strings.Join(paths, " and ")
	}
	return fmt.Sprintf("%s and %d other files", paths[0], len(paths)-1)
}

// title is the subject for all of the work: the task's, or else that of its first commit.
func (r *Review) title() string {
	first := ""
	if commits := r.main.Commits; len(commits) > 0 {
		first = commits[len(commits)-1].Subject
	}
	return cmp.Or(r.live.subject(), first, r.live.messageFor(r.main))
}

func (c *Host) landingIn(h *git.Host) landing.Destination {
	to := landing.Destination{Host: h, Sandbox: c.Name, ID: c.ID, OwnDir: c.Dir, Worktrees: c.Worktrees, Sharing: c.Sharing}
	if h.Dir == c.CommonDir {
		to.Tree = c.Tree
	}
	to.Save = func(intent landing.Intent, done bool) error {
		c.Landings = slices.DeleteFunc(slices.Clone(c.Landings), func(other landing.Intent) bool { return other.Tree == intent.Tree })
		if !done {
			c.Landings = append(c.Landings, intent)
		}
		c.Repos = slices.Clone(c.Repos)
		for i, r := range c.Repos {
			if done && intent.Record != "" && r.Path == intent.Repo {
				c.Repos[i].Applied = intent.Record
			}
		}
		return c.Save(c.State)
	}
	return to
}

// RecoverLandings ends those that were cut short. One that has not finished by itself is undone.
func (c *Host) RecoverLandings(ctx context.Context) error {
	for _, intent := range c.Landings {
		if !fileset.Exists(intent.CommonDir) {
			continue
		}
		h, err := c.open(ctx, intent.CommonDir)
		if err != nil {
			return err
		}
		undone, err := c.landingIn(h).Recover(ctx, intent)
		if err != nil {
			return fmt.Errorf("undo the landing in %s that was cut short: %w", intent.Tree, err)
		}
		if undone {
			c.warn("the landing of %s in %s was cut short, and has been undone", c.Name, intent.Tree)
		}
	}
	return nil
}

// errInTheWay is for the user's own changes that keep a transaction from going ahead.
func (l *lander) errInTheWay(t *landing.Transaction, p *part, tree string) error {
	c := l.live
	if len(t.Conflicts) > 0 {
		const format = "%s conflicts with the files in %s, and nothing was changed: %s"
		return fileset.Errorf(protocol.KindConflict, p.allShown(slices.Concat(t.Conflicts, t.InTheWay)), format, c.Name, tree).
			WithHint("name the other paths to apply only those, or commit your changes and update the sandbox")
	}
	if len(t.InTheWay) > 0 {
		const format = "the %s would overwrite your own uncommitted work in %s, and nothing was changed: %s"
		return fileset.Errorf(protocol.KindConflict, p.allShown(t.InTheWay), format, l.verb, tree).WithHint("commit or stash that first")
	}
	return nil
}

func closeInto(t *landing.Transaction, err *error) { *err = errors.Join(*err, t.Close()) }
