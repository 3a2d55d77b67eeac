package checkout

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/landing"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/signing"
)

// lander has the steps that merge, apply and push share. None of them changes anything until all checks have passed.
type lander struct {
	*Review
	protocol.Landing
	// verb names the command. again returns the same request with other options, as a remedy.
	verb  string
	again func(title string, options protocol.Landing, uncommitted choice) protocol.Action
	// choice is what the request has said about uncommitted files.
	choice        choice
	reviewOptions ReviewOptions
	// gate is nil if no checks are to pass.
	gate *Gate
	// userTree is the work tree that the user is in.
	userTree string
	// signs says that the user signs commits, and signing is what that has done to the sandbox's.
	signs   bool
	signing signing.Result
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
	l.enterGate(c)
	l.reviewOptions.Alerts, l.reviewOptions.fresh = true, true
	if l.Review, err = c.Review(ctx, l.reviewOptions); err != nil {
		return err
	}
	if l.astray != nil {
		return l.astray
	}
	if l.main == nil || l.main.host == nil {
		return l.noTarget
	}
	if err := l.gate.checkUnchanged(ctx, l.Review); err != nil {
		return err
	}
	return l.checkShown(l.IfRevision)
}

// reviewAgain goes on with a new review.
func (l *lander) reviewAgain(ctx context.Context) error {
	again, err := l.live.Review(ctx, l.reviewOptions)
	if err == nil {
		l.Review = again
	}
	return err
}

// checkNothingNew fails if a review that was made again would land a file or a commit that an earlier one did not have, as when the
// target has lost commits meanwhile. The last commit is not looked at, since berth may have made it.
func (r *Review) checkNothingNew(before *Review, of side) error {
	shown, _ := git.Sides(of(before.main).Differences)
	for _, d := range r.main.Committed.Differences {
		if !shown.Has(d.Path) && !r.isSubmodule(r.main.shown(d.Path)) {
			return r.errChanged("against the target, in " + r.main.shown(d.Path))
		}
	}
	if len(r.main.Lacking()) > len(before.main.Lacking())+1 {
		return r.errChanged("against the target")
	}
	return nil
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
		WithActions(protocol.ChangesList.Action("Show the changes", protocol.SandboxParams{Sandbox: c.ref()}))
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
	l.warnOfWhatIsLeftOut()
	switch {
	case l.choice.commit:
		if note := l.stillGiven(ctx); note != "" {
			c.Caller.Warn(note)
		}
		return whole, nil
	case len(left) == 0:
	case l.choice.leave || c.SharesUserTree():
		c.warn("not committed, and so left out: %s", fileset.Summary(left))
	default:
		if note := l.stillGiven(ctx); note != "" {
			c.Caller.Warn(note)
		}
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
func (l *lander) describe(ctx context.Context, s scope) (result protocol.Landed, arriving []protocol.Alert, err error) {
	result = protocol.Landed{Revision: l.ID, DryRun: l.DryRun}
	if result.Alerts, err = l.Alerts(ctx); err != nil {
		return result, nil, err
	}
	for _, p := range l.landingParts() {
		arriving = append(arriving, l.live.alertsAmong(p.differencesIn(s), p.found)...)
		result.Conflicts = append(result.Conflicts, p.shownAmong(s.side(p).Conflicts, s.paths)...)
		if s.history {
			arriving = append(arriving, l.buried(p)...)
		}
		if s.commits {
			unfiltered, err := l.unfiltered(ctx, p, s.side(p))
			if err != nil {
				return result, nil, err
			}
			arriving = append(arriving, unfiltered...)
		}
	}
	result.Alerts = sortAlerts(slices.Concat(arriving, result.Alerts))
	if !l.DryRun {
		return result, arriving, nil
	}
	if s.commits {
		result.Commits = commitsOf(l.landingParts())
	}
	result.Changes, err = l.changes(ctx, s.side, l.landingParts())
	selects := found{Repo: Repo{Path: "."}}.selector(s.paths)
	result.Changes = slices.DeleteFunc(result.Changes, func(change protocol.FileChange) bool { return !selects(change.Path) })
	result.Changes = result.Changes[:min(len(result.Changes), maxChanges)]
	return result, arriving, err
}

func (p *part) differencesIn(s scope) []git.Difference {
	selects := p.selector(s.paths)
	return slices.DeleteFunc(slices.Clone(s.side(p).Differences), func(d git.Difference) bool { return !selects(d.Path) })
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
	c, accepted := l.live, protocol.Landing{AcceptAlerts: true, IfRevision: l.ID, NoCheck: l.NoCheck}
	risky := fileset.Errorf(protocol.KindRisky, details, "%s brings what you should look at first: %s", c.Name).
		WithHint("once you have, --accept-alerts lets the %s go ahead", l.verb).
		WithActions(l.again("Accept, and "+l.verb, accepted, l.choice))
	risky.Paths = paths
	return risky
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
		return fileset.Errorf(protocol.KindConflict, p.allShown(t.InTheWay), format, l.verb, tree).
			WithHint("first commit that, stash it or move it away")
	}
	return nil
}

func closeInto(t *landing.Transaction, err *error) { *err = errors.Join(*err, t.Close()) }
