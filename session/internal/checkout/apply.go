package checkout

import (
	"context"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/hostrepo"
	"github.com/berth/berth/session/internal/checkout/landing"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// treeAt returns the user's work tree for a request from at: that one if it is the project's, and else the sandbox's own origin.
func (c *Host) treeAt(at project.Location) string {
	if at.CommonDir == c.CommonDir && !c.IsSandboxTree(at.Tree) {
		return at.Tree
	}
	return c.Tree
}

// applier is one apply.
type applier struct {
	lander
	scope  scope
	result protocol.ApplyResult
}

// Apply puts the revision in the user's tree, uncommitted and unstaged. It is merged with the files as they are on disk,
// so the user's own changes stay. at is where the user is.
func (c *Live) Apply(ctx context.Context, at project.Location, params protocol.ApplyParams) (protocol.ApplyResult, error) {
	a := &applier{scope: scope{side: whole, paths: params.Paths, conflicts: !params.DryRun}, lander: lander{
		Landing: params.Landing, verb: "apply", userTree: c.treeAt(at),
		again: func(title string, options protocol.Landing, _ choice) protocol.Action {
			return protocol.ChangesApply.Action(title, protocol.ApplyParams{Sandbox: c.ref(), Paths: params.Paths, Landing: options})
		},
	}}
	a.result.Paths = []string{}
	err := a.run(ctx, c)
	return a.result, err
}

func (a *applier) run(ctx context.Context, c *Live) (err error) {
	if err := a.start(ctx, c); err != nil {
		return err
	}
	// A path may also be one at which there is something to take back.
	if a.scope.paths, err = a.changedPaths(a.scope.paths, a.landingParts(), func(p *part) []string {
		return append(p.changedNames(), landing.Remembered(ctx, p.Git, p.Applied).Paths()...)
	}); err != nil {
		return err
	}
	if err := a.readLargeFiles(ctx); err != nil {
		return err
	}
	if err := a.checkFit(ctx, a.scope); err != nil {
		return errUnchanged(err)
	}
	a.warnOfWhatIsLeftOut()
	var alerts []protocol.Alert
	if a.result.Landed, alerts, err = a.describe(ctx, a.scope); err != nil || c.SharesUserTree() || len(a.result.Conflicts) > 0 {
		return err
	}
	parts := slices.DeleteFunc(a.landingParts(), func(p *part) bool {
		_, wanted := p.choose(a.scope.paths)
		return !wanted || p.host == nil || len(p.differencesIn(a.scope)) == 0 && p.Applied == ""
	})
	for _, p := range parts {
		if err := a.checkPointers(p); err != nil {
			return err
		}
		if a.DryRun {
			continue
		}
		if err := c.receiveLFS(ctx, p.host, p.Repo); err != nil {
			return err
		}
	}
	return a.write(ctx, parts, alerts)
}

// readLargeFiles goes on with a review that has no stand-ins, if the chosen files need that.
func (a *applier) readLargeFiles(ctx context.Context) error {
	if a.live.SharesUserTree() || !slices.ContainsFunc(a.landingParts(), func(p *part) bool {
		return slices.ContainsFunc(p.differencesIn(a.scope), func(d git.Difference) bool { return p.Dirty.Unread[d.Path] != 0 })
	}) {
		return nil
	}
	before := a.Review
	a.reviewOptions.complete = true
	if err := a.reviewAgain(ctx); err != nil {
		return err
	}
	same := func(x, y *part) bool { return x.Dirty.Key == y.Dirty.Key }
	if !slices.EqualFunc(before.parts, a.parts, same) {
		return a.errChanged("meanwhile")
	}
	a.ID = before.ID
	return nil
}

// checkPointers refuses a change of a submodule that has no files to stand for it. Only a commit can hold that.
func (a *applier) checkPointers(p *part) error {
	var names []string
	for _, d := range p.differencesIn(a.scope) {
		if (d.Old.IsGitlink() || d.New.IsGitlink()) && !a.isSubmodule(p.shown(d.Path)) {
			names = append(names, p.shown(d.Path))
		}
	}
	if len(names) == 0 {
		return nil
	}
	return fileset.Errorf(protocol.KindUnsupported, names, "%s changes submodules that only a merge can bring: %s", a.live.Name).
		WithHint("merge it, or name the other paths to apply only those")
}

// write works out every repository's part before it writes any.
func (a *applier) write(ctx context.Context, parts []*part, alerts []protocol.Alert) (err error) {
	c := a.live
	unlock, err := hostrepo.LockLandings(ctx, c.CommonDir)
	if err != nil {
		return err
	}
	defer unlock()
	var transactions []*landing.Transaction
	for _, p := range parts {
		tree := a.treeFor(p)
		t, beginErr := c.landingIn(p.host).Begin(ctx, landing.Change{
			Tree: tree, Overlay: *p.Overlay, Target: p.From, Applied: p.Applied, Given: p.Given,
			Differences: slices.DeleteFunc(p.differencesIn(a.scope), func(d git.Difference) bool { return d.Old.IsGitlink() || d.New.IsGitlink() }),
			Replaces:    p.selector(a.scope.paths),
		})
		if beginErr != nil {
			return beginErr
		}
		defer closeInto(t, &err)
		if a.DryRun {
			a.result.Conflicts = append(a.result.Conflicts, p.allShown(slices.Concat(t.Conflicts, t.InTheWay))...)
		} else if err := a.errInTheWay(t, p, tree); err != nil {
			return err
		}
		transactions = append(transactions, t)
		for _, d := range t.Edits {
			a.result.Paths = append(a.result.Paths, p.shown(d.Path))
		}
	}
	// A risky file that the user's tree has already was accepted then.
	written := slices.Sorted(slices.Values(a.result.Paths))
	if err := a.checkAccepted(slices.DeleteFunc(alerts, func(alert protocol.Alert) bool {
		_, isWritten := slices.BinarySearch(written, alert.Path)
		return !isWritten
	})); err != nil || a.DryRun {
		return err
	}
	for i, p := range parts {
		record, err := a.nextRecord(ctx, p, transactions[i].Edits)
		if err != nil {
			return err
		}
		if err := transactions[i].Commit(ctx, "", c.intentPath(p.Repo), record); err != nil {
			return err
		}
		c.warnOfUnsmudged(ctx, p, a.treeFor(p), transactions[i].Edits)
	}
	return nil
}

// treeFor is the user's work tree that takes a repository's part.
func (a *applier) treeFor(p *part) string {
	return a.userTree + strings.TrimPrefix(a.live.TreeOf(p.Repo), a.live.TreeOf(a.main.Repo))
}

// nextRecord returns the record of applies with this one, and keeps it in the user's repository.
func (a *applier) nextRecord(ctx context.Context, p *part, edits []git.Difference) (string, error) {
	if p.index < 0 {
		return "", nil
	}
	// A file that the user's tree had already is theirs, and is never taken back.
	written, _ := git.Sides(edits)
	paths := append(written.Paths(), p.chosen(landing.Remembered(ctx, p.Git, p.Applied).Paths(), a.scope.paths)...)
	before, err := p.BaseAt(ctx, paths)
	if err != nil {
		return "", err
	}
	after, err := p.Git.FilesAt(ctx, p.Work, paths)
	if err != nil {
		return "", err
	}
	record, err := landing.Extend(ctx, *p.Overlay, p.Applied, before, after)
	if err != nil {
		return "", err
	}
	if err := p.host.Keep(ctx, *p.Overlay, []string{record}, p.Applied); err != nil {
		return "", err
	}
	// The last record counts until the files have been written, and stays reachable as a parent.
	return record, setRef(ctx, p.host.Repo, a.live.pins().Applied(p.index)+a.live.taskSuffix(), record)
}
